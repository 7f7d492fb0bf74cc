"""Bar charts of energy, with the idle part of each bar set off."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta

from gpuenergy_magic.render import units
from gpuenergy_magic.render.plots import COLOURS, ticks
from gpuenergy_magic.render.renderers import html

from ..figures.consumption import Consumption

_WIDTH_PX, _NAMES_PX, _FIGURES_PX, _ROW_PX = 900, 190, 190, 22
_AXIS_PX, _HEIGHT_PX = 62, 150
_MOST_BARS, _MOST_DAYS, _MOST_DATES = 15, 190, 8
_BUSY, _IDLE = COLOURS[:2]


def ranking(amounts: Sequence[tuple[str, Consumption]], whole: Consumption) -> list[str]:
    """The largest users of energy."""
    known = [(name, a, a.energy_j) for name, a in amounts if a.energy_j]
    top = sorted(known, key=lambda entry: -entry[2])[:_MOST_BARS]
    if not top:
        return []
    px_per_j = (_WIDTH_PX - _NAMES_PX - _FIGURES_PX) / top[0][2]
    parts = []
    for place, (name, amount, energy_j) in enumerate(top):
        y, length = 26 + place * _ROW_PX, energy_j * px_per_j
        idle = min(amount.idle_energy_j or 0, energy_j) * px_per_j
        figure = units.energy(energy_j, complete=amount.complete) + " (estimate)" * amount.shared
        parts += [
            _text(_NAMES_PX - 8, y + 12, units.shortened(name, 26), "end"),
            _box(_NAMES_PX, y, length - idle, 16, _BUSY),
            _box(_NAMES_PX + length - idle, y, idle, 16, _IDLE),
            _text(_NAMES_PX + length + 6, y + 12, figure, "start"),
        ]
    title = f"The {len(top)} largest of {len(amounts):,}" if len(known) > len(top) else "Energy"
    return [_svg(title, parts, 30 + len(top) * _ROW_PX, whole)]


def calendar(days: Mapping[date, tuple[float, float]], whole: Consumption) -> list[str]:
    """Energy by day, or by month over a long period."""
    if len(days) < 2:
        return []
    first, count = min(days), (max(days) - min(days)).days + 1
    period, pattern = ("day", "%Y-%m-%d") if count <= _MOST_DAYS else ("month", "%Y-%m")
    bins: dict[str, list[float]] = {}
    for day in (first + timedelta(offset) for offset in range(count)):
        sums = bins.setdefault(day.strftime(pattern), [0.0, 0.0])
        sums[:] = map(sum, zip(sums, days.get(day, (0.0, 0.0)), strict=True))
    top_j = max(energy_j for energy_j, _ in bins.values()) or 1.0
    unit, size_j = units.energy_unit(top_j)
    px_per_j, base = _HEIGHT_PX / top_j, 32 + _HEIGHT_PX
    step = (_WIDTH_PX - _AXIS_PX - 36) / len(bins)
    parts = []
    for value in ticks(0, top_j / size_j, 5):
        y = base - value * size_j * px_per_j
        parts.append(f'<g opacity="0.15">{_box(_AXIS_PX, y, step * len(bins), 1, "inherit")}</g>')
        parts.append(_text(_AXIS_PX - 6, y + 4, f"{value:,.10g}", "end"))
    for place, (name, (energy_j, idle_j)) in enumerate(bins.items()):
        x, height = _AXIS_PX + (place + 0.1) * step, energy_j * px_per_j
        idle = min(idle_j * px_per_j, height)
        parts.append(_box(x, base - height + idle, step * 0.8, height - idle, _BUSY))
        parts.append(_box(x, base - height, step * 0.8, idle, _IDLE))
        if place % -(-len(bins) // _MOST_DATES) == 0:
            parts.append(_text(x + step * 0.4, base + 16, name, "middle"))
    title = f"Energy by the {period} that jobs ended ({'at least, ' * (not whole.complete)}{unit})"
    return [_svg(title, parts, base + 24, whole)]


def _svg(title: str, parts: list[str], height_px: int, whole: Consumption) -> str:
    key = [_text(0, 13, title + " · SIMULATED" * whole.simulated, "start", bold=True)]
    if whole.idle_energy_j is not None:
        key.append(_box(_WIDTH_PX - 170, 3, 12, 12, _IDLE))
        key.append(_text(_WIDTH_PX - 152, 13, "Allocated but idle", "start"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH_PX}" height="{height_px}" '
        f'viewBox="0 0 {_WIDTH_PX} {height_px}" role="img" font-size="12" fill="currentColor">'
        f"<title>{html.escape(title)}</title>{''.join(key + parts)}</svg>"
    )


def _text(x: float, y: float, text: str, anchor: str, *, bold: bool = False) -> str:
    style = f'text-anchor="{anchor}"' + ' font-weight="bold"' * bold
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{html.escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'
