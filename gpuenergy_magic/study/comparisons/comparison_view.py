"""A comparison in the report model: sentences, a table and overlaid curves."""

import math

from ...render import units
from ...render.plots import COLOURS, Chart, Line, Panel
from ...render.report import Report, Row, Table
from ..repeats import power_curves, repeat_view
from ..statistics import Ratio
from .comparison_figures import STATE_SHARE, ComparisonEntry, ComparisonFigures

_SINGLE_RUNS = (
    "A single run cannot show run-to-run scatter, so a difference may not hold. "
    "To find out, measure with --precision 1%, or ge.repeat()."
)


def methods_paragraph(comparison: ComparisonFigures) -> str:
    said = []
    for entry in comparison.entries[1:]:
        said.append(_sentence(entry, comparison))
        if entry.energy_ratio is not None:
            said.append(f"The ratio is {_ratio(entry.energy_ratio).removeprefix('× ')}.")
    said.append(f"Intervals of ratios allow a further {STATE_SHARE:.0%} for the card's state.")
    return repeat_view.protocol([entry.result for entry in comparison.entries], " ".join(said))


def _sentence(entry: ComparisonEntry, comparison: ComparisonFigures) -> str:
    base, ratio = comparison.entries[0], entry.energy_ratio
    basis = f" for the same {comparison.unit}" if comparison.unit else ""
    if ratio is None:
        return f"{entry.name} cannot be compared with {base.name}: energy is missing."
    if entry.verdict == "within_noise":
        return f"The difference between {entry.name} and {base.name}{basis} is within the noise."
    if min(len(one.result.runs) for one in (entry, base)) == 1:
        basis += ", in a single run"
    amount = f"{abs(ratio.value - 1):.0%} {entry.verdict} energy than"
    if ratio.value >= 2:
        amount = f"{units.significant(ratio.value, 2)} times the energy of"
    elif ratio.value < 0.05:
        amount = f"1/{1 / ratio.value:.0f} of the energy of"
    return f"{entry.name} used {amount} {base.name}{basis}."


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    if ratio.low is None or ratio.high is None or ratio.high <= ratio.low:
        return f"× {units.significant(ratio.value, 3 if ratio.value >= 1 else 2)}"
    places = max(-math.floor(math.log10((ratio.high - ratio.low) / 3)), 0)
    step = 10.0**-places
    low, high = math.floor(ratio.low / step) * step, math.ceil(ratio.high / step) * step
    return f"× {ratio.value:.{places}f} ({low:.{places}f} to {high:.{places}f})"


def _time_ratio(ratio: Ratio | None) -> str:
    level = ratio is not None and ratio.low is not None and not ratio.excludes_one
    return f"{_ratio(ratio)}, noise" if level else _ratio(ratio)


def _row(entry: ComparisonEntry, unit: str | None) -> list[str]:
    cells = [entry.name, *repeat_view.cells(entry.result, unit)]
    if entry.verdict == "baseline":
        return [*cells, "baseline", "baseline"]
    energy = _ratio(entry.energy_ratio)
    if entry.verdict == "within_noise":
        energy += ", noise"
    return [*cells, _time_ratio(entry.duration_ratio), energy]


def summary(comparison: ComparisonFigures) -> Report:
    unit, entries = comparison.unit, comparison.entries
    notes = [_sentence(entry, comparison) for entry in entries[1:]]
    lead = notes.pop().removesuffix(".") if len(notes) == 1 else f"Compared with {entries[0].name}"
    if any(len(entry.result.runs) == 1 for entry in entries):
        notes.append(_SINGLE_RUNS)
    basis = f" Ratios are for equal {unit}." if unit else ""
    header = ["", *repeat_view.header(unit), "Time ratio", "Energy ratio"]
    return Report(
        simulated=comparison.simulated,
        lead=lead,
        context=repeat_view.shared_hardware([entry.result for entry in entries]),
        lead_table=Table(header, [_row(entry, unit) for entry in entries]),
        notes=notes,
        warnings=comparison.warnings,
        footnotes=[f"Figures are for one execution, with 95% intervals.{basis}"],
    )


def rows(comparison: ComparisonFigures) -> list[Row]:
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


def plot(comparison: ComparisonFigures) -> Chart | None:
    """Power through one execution of each, so that the area under a curve is its energy."""
    drawn = {
        entry.name: power_curves.one_execution(entry.result)
        for entry in comparison.entries
        if entry.result.energy_j and entry.result.duration_s
    }
    if not drawn:
        return None
    longest_s = max(float(time_s[-1]) for time_s, _ in drawn.values())
    unit, size_s = units.time_unit(longest_s)
    lines = [
        Line(time_s / size_s, power_w, units.shortened(name, 40), colour, filled=True)
        for (name, (time_s, power_w)), colour in zip(drawn.items(), COLOURS * 4, strict=False)
    ]
    return Chart(
        [Panel("Power", "W", lines, height_px=200)],
        x_title=f"Time in one execution ({unit})",
        x_range=(0.0, 1.02 * longest_s / size_s),
        simulated=comparison.simulated,
        description="Power through one execution of each",
    )
