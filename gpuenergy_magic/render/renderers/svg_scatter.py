"""Figures made of marks rather than lines, as SVG: points with intervals, and ranked bars."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from .. import units
from ..plots import COLOURS, ticks

_WIDTH_PX, _CHARACTER_PX = 760, 6.8
_LEFT_PX, _RIGHT_PX, _TOP_PX, _BOTTOM_PX = 70, 740, 28, 328
_LOG_FROM = 8.0
"""An axis whose values span this factor is logarithmic."""

Box = tuple[float, float, float, float]


class Dot(NamedTuple):
    name: str
    x: float
    x_half: float
    y: float
    y_half: float
    best: bool


class Bar(NamedTuple):
    name: str
    length: float
    caption: str


def scatter(dots: Sequence[Dot], x_title: str, y_title: str, *, mark: str, ink: str) -> str:
    """The best dots are filled and joined. Values must be above zero."""
    x, x_ticks = _axis([(dot.x, dot.x_half) for dot in dots], _LEFT_PX, _RIGHT_PX)
    y, y_ticks = _axis([(dot.y, dot.y_half) for dot in dots], _BOTTOM_PX, _TOP_PX)
    grid = "".join(f"M{x(value)} {_TOP_PX}V{_BOTTOM_PX}" for value in x_ticks)
    grid += "".join(f"M{_LEFT_PX} {y(value)}H{_RIGHT_PX}" for value in y_ticks)
    front = " ".join(f"{x(dot.x)},{y(dot.y)}" for dot in sorted(dots, key=_by_x) if dot.best)
    upright = _text(-(_TOP_PX + _BOTTOM_PX) / 2, 14, y_title, "middle")
    parts = [
        f'<path d="{grid}" stroke="{ink}" opacity="0.14"/>',
        f'<path d="M{_LEFT_PX} {_TOP_PX}V{_BOTTOM_PX}H{_RIGHT_PX}" stroke="{ink}" fill="none"/>',
        *(_text(x(value), _BOTTOM_PX + 16, f"{value:g}", "middle") for value in x_ticks),
        *(_text(_LEFT_PX - 6, y(value) + 4, f"{value:g}", "end") for value in y_ticks),
        _text((_LEFT_PX + _RIGHT_PX) / 2, _BOTTOM_PX + 34, x_title, "middle"),
        f'<g transform="rotate(-90)">{upright}</g>',
        f'<polyline points="{front}" fill="none" stroke="{COLOURS[2]}" stroke-dasharray="4 3"/>',
        _circle(_LEFT_PX + 5, 10, best=True),
        _text(_LEFT_PX + 15, 14, "best trade-off: nothing else is both faster and cheaper"),
    ]
    taken = [(x(dot.x) - 5, y(dot.y) - 5, x(dot.x) + 5, y(dot.y) + 5) for dot in dots]
    for dot in sorted(dots, key=lambda dot: not dot.best):
        x_px, y_px = x(dot.x), y(dot.y)
        whiskers = f"M{x(dot.x - dot.x_half)} {y_px}H{x(dot.x + dot.x_half)}"
        whiskers += f"M{x_px} {y(dot.y - dot.y_half)}V{y(dot.y + dot.y_half)}"
        parts.append(f'<path d="{whiskers}" stroke="{ink}"/>')
        parts += [_circle(x_px, y_px, dot.best, dot.name), _label(dot.name, x_px, y_px, taken)]
    return _document(parts, _BOTTOM_PX + 42, f"{y_title} against {x_title}", mark, ink)


def bars(entries: Sequence[Bar], title: str, *, mark: str, ink: str) -> str:
    longest = max(bar.length for bar in entries) or 1.0
    names = [units.shortened(bar.name, 44) for bar in entries]
    left_px = round(12 + _CHARACTER_PX * max(map(len, names)))
    room_px = _WIDTH_PX - left_px - 12 - _CHARACTER_PX * max(len(bar.caption) for bar in entries)
    parts = [_text(left_px, 14, title)]
    for row, (name, bar) in enumerate(zip(names, entries, strict=True)):
        y_px, length_px = 24 + 20 * row, round(room_px * bar.length / longest, 1)
        parts += [
            _text(0, y_px + 11, name),
            f'<path d="M{left_px} {y_px}h{length_px}v14H{left_px}z" fill="{COLOURS[0]}"/>',
            _text(left_px + length_px + 5, y_px + 11, bar.caption),
        ]
    return _document(parts, 28 + 20 * len(entries), title, mark, ink)


def _by_x(dot: Dot) -> float:
    return dot.x


def _axis(
    values: list[tuple[float, float]], from_px: float, to_px: float
) -> tuple[Callable[[float], float], list[float]]:
    """Where a value goes, and the values to write along the axis."""
    low = min(max(value - half, value / 2) for value, half in values)
    high = max(value + half for value, half in values)
    warp: Callable[[float], float] = float
    if high >= _LOG_FROM * low:
        warp, margin = math.log, (high / low) ** 0.08
        low, high = low / margin, high * margin
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
        steps = (1, 2, 5) if len(decades) <= 4 else (1,)
        marked = [v for n in decades for step in steps if low <= (v := step * 10.0**n) <= high]
    else:
        margin = max(0.1 * (high - low), 0.01 * high)
        low, high = max(low - margin, 0.0), high + margin
        marked = ticks(low, high, 8)

    def place(value: float) -> float:
        share = (warp(max(value, low)) - warp(low)) / (warp(high) - warp(low))
        return round(from_px + share * (to_px - from_px), 1)

    return place, marked


def _label(name: str, x_px: float, y_px: float, taken: list[Box]) -> str:
    """Beside its dot, at the first place that is free. With none, the dot's tooltip must do."""
    name = units.shortened(name, 48)
    width_px = _CHARACTER_PX * len(name)
    for rise_px in (-6, 8, 0, -18, 20, -30, 32):
        for left_px, anchor in ((x_px + 8, "start"), (x_px - 8 - width_px, "end")):
            box = (left_px, y_px + rise_px - 6, left_px + width_px, y_px + rise_px + 6)
            inside = box[0] > _LEFT_PX and box[2] < _WIDTH_PX and 20 < box[1] < _BOTTOM_PX - 12
            if inside and not any(_overlap(box, other) for other in taken):
                taken.append(box)
                return _text(box[0 if anchor == "start" else 2], box[3] - 2, name, anchor)
    return ""


def _overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def _circle(x_px: float, y_px: float, best: bool, name: str = "") -> str:
    paint = f'fill="{COLOURS[2]}"' if best else f'fill-opacity="0" stroke="{COLOURS[0]}"'
    return (
        f'<circle cx="{x_px}" cy="{y_px}" r="4.5" stroke-width="1.5" {paint}>'
        f"<title>{escape(units.printable(name))}</title></circle>"
    )


def _text(x_px: float, y_px: float, text: str, anchor: str = "start") -> str:
    content = escape(units.printable(text))
    return f'<text x="{x_px:g}" y="{y_px:g}" text-anchor="{anchor}">{content}</text>'


def _document(parts: list[str], height_px: int, title: str, mark: str, ink: str) -> str:
    stamp = f'<g font-weight="bold" fill="#c98500">{_text(_RIGHT_PX, 14, mark, "end")}</g>'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH_PX} {height_px}" '
        f'width="{_WIDTH_PX}" height="{height_px}" role="img" fill="{ink}" font-size="11.5" '
        f'font-family="Helvetica,Arial,sans-serif"><title>{escape(units.printable(title))}</title>'
        f"{''.join(parts)}{stamp if mark else ''}</svg>"
    )
