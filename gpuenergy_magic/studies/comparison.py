"""`compare`: whether one way of doing the work is really cheaper, and the regression gate."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from warnings import warn

from ..arrays import Floats
from ..errors import GpuEnergyError
from ..measurement import Measurement
from ..notices import to_stored
from ..recording.marks import encodable
from ..report import units
from ..report.model import Report, Row, Table
from ..report.plots import Chart, Line, Panel, Plot, nth_colour
from ..report.timeline import one_execution
from ..results.counts import work_in
from ..system.arguments import parse_rise
from . import gate, side_by_side
from .repeat import make_plan, run_plan
from .repeat_report import Repeated, repeat_methods, runs_in_mean, runs_of, shared_hardware
from .side_by_side import ComparisonEntry, Figures, Ratio, boards_of, short_names, unique_name
from .study import Study, StudyWarning, progress_line
from .total import Total, as_result

MAX_ENTRIES = 32
_MAX_FILLED = 4
"""With more curves than this, their filled areas would hide each other's colours."""
_OPTIONS = ("number", "runs", "precision", "budget_s", "per", "gpus", "sync", "quiet")
_SINGLE_RUNS = (
    "A single run cannot show run-to-run scatter, so a difference may not hold. "
    "To find out, measure with --precision 1%, or ge.repeat()."
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison(Study):
    """Measurements side by side. `comparison["bf16"]` and `comparison[1]` give an entry."""

    _FORMAT = "gpuenergy-comparison"
    _TITLE = "GPU energy compared"

    different: bool
    """Some entry's energy differs from the baseline's by more than the noise."""
    unit: str | None
    """Set if all counted work in this unit. Ratios are then for equal work."""
    entries: list[ComparisonEntry]
    """The first is the baseline."""
    in_turns: bool = False
    """The entries were measured together, with their runs in turns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.entries) < 2:
            raise ValueError("a comparison has at least two entries")

    def __getitem__(self, key: int | str) -> ComparisonEntry:
        if isinstance(key, str):
            return {entry.name: entry for entry in self.entries}[key]
        return self.entries[key]

    def fail_above(
        self, rise: float | str, *, max_slowdown: float | str | None = None
    ) -> gate.Outcome:
        """Raise `GpuEnergyError` if an entry's energy rose by more than this, as "5%" or 0.05.

        It also raises if the time rose by more than `max_slowdown` (50% by default), if the work
        left the GPU, or if an energy is unknown or a lower bound. Otherwise it returns "passed",
        or warns and returns "cannot tell" if the noise hides which side of a limit an entry is on.
        """
        slowdown = None if max_slowdown is None else parse_rise(max_slowdown)
        finding = check_rise(self, parse_rise(rise), slowdown)
        if finding.outcome == "cannot tell":
            warn(str(finding), stacklevel=2)
        return finding.outcome

    def methods(self) -> str:
        full_names = {entry.name: entry.name for entry in self.entries}
        sentences = []
        for entry in self.entries[1:]:
            sentences.append(self._finding(entry, full_names))
            if entry.energy_ratio is not None:
                ratio = _ratio_text(entry.energy_ratio).removeprefix("× ")
                sentences.append(f"The ratio is {ratio}.")
        if self.in_turns:
            sentences.append("Their runs were made in turns.")
        allowance = f"{side_by_side.CARD_STATE_ERROR:.0%} for the card's state"
        if len({boards_of(entry.result) for entry in self.entries}) > 1:
            allowance += f", and {side_by_side.GAIN_ERROR:.0%} for the gain of each different board"
        sentences.append(f"Intervals of ratios allow a further {allowance}.")
        return repeat_methods([entry.result for entry in self.entries], " ".join(sentences))

    def _finding(self, entry: ComparisonEntry, names: Mapping[str, str]) -> str:
        """Return a sentence on how an entry's energy compares with the baseline's."""
        base, ratio = self.entries[0], entry.energy_ratio
        name, base_name = names[entry.name], names[base.name]
        if ratio is None:
            return f"{name} cannot be compared with {base_name}: energy is missing."
        basis = f" for the same {self.unit}" if self.unit else ""
        if len(boards_of(entry.result)) != len(boards_of(base.result)):
            basis += ", on a different number of GPUs"
        if entry.verdict == "within_noise":
            return f"The difference between {name} and {base_name}{basis} is within the noise."
        if 1 in (runs_in_mean(entry.result), runs_in_mean(base.result)):
            basis += ", in a single run"
        if ratio.value >= 2:
            amount = f"{units.significant(ratio.value, 2)} times the energy of"
        elif ratio.value < 0.05:
            amount = f"1/{1 / ratio.value:.0f} of the energy of"
        else:
            amount = f"{abs(ratio.value - 1):.0%} {entry.verdict} energy than"
        return f"{name} used {amount} {base_name}{basis}."

    def _colours(self) -> list[str]:
        return [nth_colour(index) for index in range(len(self.entries))]

    def _summary(self) -> Report:
        unit, entries = self.unit, self.entries
        repeats = {entry.name: entry.result for entry in entries}
        names = short_names(repeats)
        notes = [self._finding(entry, names) for entry in entries[1:]]
        lead = f"Compared with {names[entries[0].name]}"
        if len(notes) == 1:
            lead = notes.pop().removesuffix(".")
        if any(one.energy_j and runs_in_mean(one) == 1 for one in repeats.values()):
            notes.append(_SINGLE_RUNS)
        header = ["", "Energy ratio", "Time ratio", *side_by_side.figure_header(unit)]
        rows = [
            [entry.name, *ratio_cells(entry), *side_by_side.figure_cells(entry.result, unit)]
            for entry in entries
        ]
        return Report(
            simulated=self.simulated,
            lead=lead,
            context=shared_hardware(repeats.values()),
            lead_table=Table(header, rows, colours=self._colours()),
            notes=notes,
            warnings=self.warnings,
            details=side_by_side.execution_details(repeats, unit),
            footnotes=[side_by_side.figure_note(unit)],
        )

    def _rows(self) -> list[Row]:
        return [
            {"name": entry.name, "verdict": entry.verdict}
            | _ratio_columns("energy_ratio", entry.energy_ratio)
            | _ratio_columns("duration_ratio", entry.duration_ratio)
            | side_by_side.repeat_columns(entry.result, self.unit)
            for entry in self.entries
        ]

    def _row_results(self) -> list[Repeated]:
        return [entry.result for entry in self.entries]

    def _named_rows(self) -> dict[str, Row]:
        return {str(row["name"]): row for row in Comparison._rows(self)}

    def _plot(self) -> Plot | None:
        """Return the power through one execution of each. The area under a curve is its energy."""
        curves = {
            entry.name: typical_curve(entry.result)
            for entry in self.entries
            if entry.result.energy_j and entry.result.duration_s
        }
        if not curves:
            return None
        longest_s = max(float(time_s[-1]) for time_s, _ in curves.values())
        unit, unit_s = units.time_unit(longest_s)
        names = short_names(entry.name for entry in self.entries)
        colours = dict(zip(names, self._colours(), strict=False))
        lines = [
            Line(time_s / unit_s, power_w, name, colours[name], filled=len(curves) <= _MAX_FILLED)
            for name, (time_s, power_w) in curves.items()
        ]
        missing = side_by_side.first_few([names[name] for name in names if name not in curves])
        return Chart(
            [Panel("Power", "W", lines, height_px=200)],
            x_title=f"Time in one execution ({unit})",
            x_range=(0.0, 1.02 * longest_s / unit_s),
            simulated=self.simulated,
            description="Power through one execution of each",
            note=f"Not shown, for lack of energy readings: {missing}." if missing else "",
        )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class StepWithParts(Study):
    """A repeat that is divided into parts: a profile. It is compared by its `step`."""

    step: Repeated

    @abstractmethod
    def _with_parts_compared(self, steps: Comparison, others: Sequence[object]) -> Comparison:
        """Add what changed in the parts to a comparison of this result's step with the others'."""


Comparable = Measurement | Repeated | Total | StepWithParts


def compare(*results: Comparable | Callable[[], object], **named: Any) -> Comparison:
    """Compare two or more results with the first, as in `compare(fp32=a, bf16=b)`.

    A result without a name goes by its label. If the results counted several units of work, `per`
    names the one to compare by.

    Functions are measured now, with their runs in turns. They take `repeat`'s `number`, `runs`,
    `precision`, `budget_s`, `per`, `gpus`, `sync` and `quiet`.

    Two profiles also give `operators` and `modules`, with the largest change first.
    """
    options = {}
    if any(map(_is_function, [*results, *named.values()])):
        given = [name for name in _OPTIONS if name in named and not callable(named[name])]
        options = {name: named.pop(name) for name in given}
    elif isinstance(named.get("per", ""), str | None):
        options = {"per": named.pop("per", None)}
    return compare_named([*((None, result) for result in results), *named.items()], **options)


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, Measurement)  # which is a decorator too


def compare_named(
    results: Sequence[tuple[str | None, object]], per: Any = None, **options: Any
) -> Comparison:
    """Compare results that are given as (name or None, result)."""
    if not 2 <= len(results) <= MAX_ENTRIES:
        raise GpuEnergyError(f"Give 2 to {MAX_ENTRIES} results to compare, not {len(results)}.")
    in_turns = False
    if any(_is_function(result) for _, result in results):
        bodies: dict[str, Any] = {}
        for name, body in results:
            if not _is_function(body):
                raise GpuEnergyError(
                    f"{name or 'An argument'} is of type {type(body).__name__}. Beside a function, "
                    f"give only functions, and the options {', '.join(_OPTIONS)}."
                )
            bodies[unique_name(name or str(getattr(body, "__name__", "function")), bodies)] = body
        gpus = options.pop("gpus", None)
        with progress_line(options.pop("quiet", False)) as show:
            measured = run_plan(bodies, make_plan(per=per, **options), show, gpus)
        results = list(zip(bodies, measured, strict=True))
        in_turns = len(measured[0].runs) > 1
    repeats: dict[str, Repeated] = {}
    for position, (name, result) in enumerate(results, 1):
        repeated = _as_repeat(result, name or f"Argument {position}")
        name = encodable(name or repeated.label or f"#{position}")
        if isinstance(per, str):
            if not repeated.counts.get(per):
                raise GpuEnergyError(f"{name} counted no {per}, so it has no figure per that unit.")
            repeated = replace(repeated, work=work_in(repeated.counts, per))
        repeats[unique_name(name, repeats)] = repeated
    unit = side_by_side.common_unit(repeats.values())
    base, *others = (Figures(name, result, unit) for name, result in repeats.items())
    entries = [ComparisonEntry(name=base.name, verdict="baseline", result=base.result)]
    entries += [one.entry_against(base) for one in others]
    by_short_name = {short: repeats[name] for name, short in short_names(repeats).items()}
    notices = side_by_side.side_by_side_notices(by_short_name, StudyWarning.ENTRY_UNITS_DIFFER())
    comparison = Comparison(
        different=any(entry.verdict in ("less", "more") for entry in entries),
        unit=unit,
        simulated=any(result.simulated for result in repeats.values()),
        entries=entries,
        in_turns=in_turns,
        **to_stored(notices),
    )
    first, *rest = (result for _, result in results)
    if isinstance(first, StepWithParts):
        return first._with_parts_compared(comparison, rest)
    return comparison


def _as_repeat(result: object, name: str) -> Repeated:
    if isinstance(result, Repeated):
        return result
    if isinstance(result, StepWithParts):
        return result.step
    if isinstance(result, Measurement | Total):
        return Repeated.from_runs([as_result(result) if isinstance(result, Total) else result])
    raise GpuEnergyError(
        f"{name} is of type {type(result).__name__}. Compare what "
        "%%gpuenergy -v, measure(), repeat(), profile(), total() or load() gives, "
        "or only functions."
    )


def typical_curve(repeated: Repeated) -> tuple[Floats, Floats]:
    """Return the times and powers of one execution, from the run that is nearest the mean."""
    mean_j = (repeated.energy_j or 0.0) * repeated.number
    known = [run for run in runs_of(repeated) if run.energy_j is not None and run.duration_s]
    typical = min(known, key=lambda run: abs((run.energy_j or 0.0) - mean_j))
    return one_execution(typical, repeated.number)


def _ratio_text(ratio: Ratio | None) -> str:
    """Return text such as "× 0.82 (0.80 to 0.84)", with the interval rounded outwards."""
    if ratio is None:
        return ""
    if ratio.low is None or ratio.high is None:
        least = f" ({math.floor(10 * ratio.low) / 10} or more)" if ratio.low else ""
        return f"× {units.significant(ratio.value, 3 if ratio.value >= 1 else 2)}{least}"
    places = max(-math.floor(math.log10((ratio.high - ratio.low) / 3)), 0)
    step = 10.0**-places
    low, high = math.floor(ratio.low / step) * step, math.ceil(ratio.high / step) * step
    return f"× {ratio.value:.{places}f} ({low:.{places}f} to {high:.{places}f})"


def ratio_cells(entry: ComparisonEntry) -> list[str]:
    if entry.verdict == "baseline":
        return ["baseline", "baseline"]
    energy, time = _ratio_text(entry.energy_ratio), _ratio_text(entry.duration_ratio)
    if entry.verdict == "within_noise":
        energy += ", noise"
    if (ratio := entry.duration_ratio) and ratio.low is not None and not ratio.excludes_one:
        time += ", noise"
    return [energy, time]


def _ratio_columns(name: str, ratio: Ratio | None) -> Row:
    values = (ratio.value, ratio.low, ratio.high) if ratio else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def check_rise(comparison: Comparison, max_rise: float, max_slowdown: float | None) -> gate.Finding:
    """Raise if any entry fails the regression gate. Otherwise return the outcome, and why."""
    base, *others = comparison.entries
    limits = comparison.unit, max_rise, max_slowdown
    finding = gate.worst(one for entry in others for one in gate.check(entry, base, *limits))
    if finding.outcome == "failed":
        raise GpuEnergyError(str(finding))
    return finding
