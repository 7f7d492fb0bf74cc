"""A comparison in words, rows and overlaid curves."""

import math
from typing import TYPE_CHECKING

from ...render import result_view, units
from ...render.plots import COLOURS, Chart, Line, Panel
from ...render.renderers import svg_lines
from ...render.sheet import Sheet
from ..base import Row
from ..repeats import power_curves, repeat_view
from ..repeats.repeat import Repeated
from ..statistics import Ratio

if TYPE_CHECKING:
    from .compare import Comparison, ComparisonEntry

_SINGLE_RUNS = (
    "A single run cannot show run-to-run scatter, so a difference may not hold. "
    "To find out, measure with --precision 1%, or ge.repeat()."
)


def units_done(repeated: Repeated, unit: str | None) -> float:
    return repeated.work.count if unit is not None and repeated.work else 1.0


def sentences(comparison: "Comparison", with_ratios: bool = False) -> list[str]:
    base, *others = comparison.entries
    basis = f" for the same {comparison.unit}" if comparison.unit else ""
    return [
        _sentence(entry, base, basis)
        + f" The ratio is {_ratio(entry.energy_ratio).removeprefix('× ')}."
        * (with_ratios and entry.energy_ratio is not None)
        for entry in others
    ]


def _sentence(entry: "ComparisonEntry", base: "ComparisonEntry", basis: str) -> str:
    ratio = entry.energy_ratio
    if ratio is None:
        return f"{entry.name} cannot be compared with {base.name}: energy is missing."
    if entry.verdict == "within_noise":
        return f"The difference between {entry.name} and {base.name}{basis} is within the noise."
    single = min(len(one.result.runs) for one in (entry, base)) == 1
    amount = f"{abs(ratio.value - 1):.0%} {entry.verdict} energy than"
    if ratio.value >= 2:
        amount = f"{units.significant(ratio.value, 2)} times the energy of"
    elif ratio.value < 0.05:
        amount = f"1/{1 / ratio.value:.0f} of the energy of"
    return f"{entry.name} used {amount} {base.name}{basis}{', in a single run' * single}."


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    if ratio.low is None or ratio.high is None or ratio.high <= ratio.low:
        return f"× {units.significant(ratio.value, 2 + (ratio.value >= 1))}"
    places = max(-math.floor(math.log10((ratio.high - ratio.low) / 3)), 0)
    step = 10.0**-places
    low, high = math.floor(ratio.low / step) * step, math.ceil(ratio.high / step) * step
    return f"× {ratio.value:.{places}f} ({low:.{places}f} to {high:.{places}f})"


def _time_ratio(ratio: Ratio | None) -> str:
    level = ratio is not None and ratio.low is not None and not ratio.excludes_one
    return _ratio(ratio) + ", noise" * level


def sheet(comparison: "Comparison") -> Sheet:
    unit, entries = comparison.unit, comparison.entries
    header = ["", "Runs", "Time", "Mean", "Energy", *([f"Energy / {unit}"] if unit else [])]
    rows = [
        [
            entry.name,
            str(len(entry.result.runs)),
            repeat_view.time_text(entry.result),
            units.quantity(entry.result.mean_power_w, "W"),
            repeat_view.energy_text(entry.result),
            *(
                [repeat_view.energy_text(entry.result, units_done(entry.result, unit))]
                if unit
                else []
            ),
            _time_ratio(entry.duration_ratio),
            _ratio(entry.energy_ratio) + ", noise" * (entry.verdict == "within_noise"),
        ]
        for entry in entries
    ]
    rows[0][-2:] = ["baseline"] * 2
    said = sentences(comparison)
    single = any(len(entry.result.runs) == 1 for entry in entries)
    return Sheet(
        lead=said[0].removesuffix(".") if len(said) == 1 else f"Compared with {entries[0].name}",
        simulated=comparison.simulated,
        context=shared_hardware([entry.result for entry in entries]),
        table=result_view.Table([*header, "Time ratio", "Energy ratio"], rows),
        notes=[*(said if len(said) > 1 else []), _SINGLE_RUNS * single],
        warnings=comparison.warnings,
        small_print="Figures are for one execution, with 95% intervals."
        + f" Ratios are for equal {unit}." * bool(unit),
    )


def shared_hardware(repeats: list[Repeated]) -> list[str]:
    kinds = {result_view.hardware(repeated.runs[0].gpus) for repeated in repeats} - {""}
    return list(kinds) if len(kinds) == 1 else []


def rows(comparison: "Comparison") -> list[Row]:
    return [
        {"name": entry.name, "verdict": entry.verdict}
        | {
            f"{name}{suffix}": getattr(getattr(entry, name), end, None)
            for name in ("energy_ratio", "duration_ratio")
            for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high"))
        }
        | repeat_view.row(entry.result)
        for entry in comparison.entries
    ]


def figure(comparison: "Comparison", ink: str) -> str | None:
    """Power through one execution of each, so that the area under a curve is its energy."""
    drawn = {
        entry.name: power_curves.one_execution(entry.result)
        for entry in comparison.entries
        if entry.result.energy_j and entry.result.duration_s
    }
    if not drawn:
        return None
    longest_s = max(float(time_s[-1]) for time_s, _ in drawn.values())
    unit, size_s = repeat_view.time_unit(longest_s)
    lines = [
        Line(time_s / size_s, power_w, units.shortened(name, 40), colour, filled=True)
        for (name, (time_s, power_w)), colour in zip(drawn.items(), COLOURS * 4, strict=False)
    ]
    chart = Chart(
        [Panel("Power", "W", lines, height_px=200)],
        x_title=f"Time in one execution ({unit})",
        x_range=(0.0, 1.02 * longest_s / size_s),
        mark="SIMULATED" * comparison.simulated,
        description="Power through one execution of each",
    )
    return svg_lines.draw(chart, ink=ink)
