"""Putting repeats side by side, for comparisons and sweeps: ratios, warnings and tables."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..notices import Notice, group, prefixed, short_id
from ..report import methods, phrases, units
from ..report.model import Details, Row, Table
from ..report.names import shortened_apart
from ..results.counts import work_in
from .repeat_report import Repeated, at_equal_work, runs_in_mean, runs_of
from .study import StudyWarning, columns_of, notices_of

Verdict = Literal["baseline", "less", "more", "within_noise", "unknown"]

CARD_STATE_ERROR = 0.01
"""Two repeats of the same work differ by up to this share, as the card's temperature changes."""
GAIN_ERROR = 0.05
"""A board's sensor may read this share too high or too low."""
_SINGLE_RUN_ERROR = 0.07
"""One run cannot show its scatter. A decision then takes its figures as known to this share."""
_MAX_NAME_LENGTH = 48


@dataclass(frozen=True)
class Ratio:
    """A ratio with its 95% interval."""

    value: float
    low: float | None = None
    high: float | None = None
    """Both are None if the noise is unknown. `high` is None if the divisor may be zero."""

    @property
    def excludes_one(self) -> bool:
        return (self.low or 0) > 1 or (self.high is not None and self.high < 1)


def ratio_of(top: float, top_error: float, bottom: float, bottom_error: float) -> Ratio:
    """Return `top / bottom` with Fieller's interval, which is right even for large errors."""
    top_2, bottom_2 = top**2 - top_error**2, bottom**2 - bottom_error**2
    root = math.sqrt(max((top * bottom_error) ** 2 + top_error**2 * bottom_2, 0.0))
    low = top_2 / (top * bottom + root) if top_2 > 0 else 0.0
    high = (top * bottom + root) / bottom_2 if bottom_2 > 0 else None
    return Ratio(top / bottom, low, high)


@dataclass(frozen=True, kw_only=True, eq=False)
class ComparisonEntry:
    """One side of a comparison. Its ratios are to the baseline, which has none itself."""

    name: str
    verdict: Verdict
    """How its energy compares with the baseline's."""
    energy_ratio: Ratio | None = None
    duration_ratio: Ratio | None = None
    result: Repeated


class Figures:
    """A repeat's energy and time for one `unit` of work, or else for one execution.

    The energy includes that of a host which draws `host_w` for that time.
    """

    def __init__(self, name: str, result: Repeated, unit: str | None, host_w: float = 0.0) -> None:
        self.name, self.result, self.boards = name, result, boards_of(result)
        result = at_equal_work(result, unit)
        done, error_s = units_done(result, unit), result.duration_uncertainty_s
        self.is_complete = bool(result.energy_j and result.complete)
        self.duration_s, self.error_s = result.duration_s / done, error_s and error_s / done
        self.energy_j = (result.energy_j or math.nan) / done + host_w * self.duration_s
        self.error_j = (result.uncertainty_j or 0.0) / done + host_w * (self.error_s or 0.0)

    def energy_against(self, base: "Figures") -> Ratio | None:
        if not (self.is_complete and base.is_complete):
            return None
        gain = GAIN_ERROR if self.boards != base.boards else 0.0
        error_j = math.hypot(self.error_j, gain * self.energy_j, CARD_STATE_ERROR * self.energy_j)
        base_error_j = math.hypot(base.error_j, gain * base.energy_j)
        return ratio_of(self.energy_j, error_j, base.energy_j, base_error_j)

    def time_against(self, base: "Figures") -> Ratio:
        """Return the ratio of the times, with an interval even for single runs, to decide by."""
        error_s, base_error_s = (
            _SINGLE_RUN_ERROR * one.duration_s if one.error_s is None else one.error_s
            for one in (self, base)
        )
        error_s = math.hypot(error_s, CARD_STATE_ERROR * self.duration_s)
        return ratio_of(self.duration_s, error_s, base.duration_s, base_error_s)

    def is_clearly_faster(self, base: "Figures") -> bool:
        return (ratio := self.time_against(base)).value < 1 and ratio.excludes_one

    def may_tie_with(self, base: "Figures") -> bool:
        """Return whether the two may use the same energy, if they were measured again."""
        is_near = abs(self.energy_j / base.energy_j - 1) < _SINGLE_RUN_ERROR
        has_single_run = None in (self.error_s, base.error_s)
        return (is_near and has_single_run) or self.verdict_against(base) == "within_noise"

    def verdict_against(self, base: "Figures") -> Verdict:
        if (ratio := self.energy_against(base)) is None:
            return "unknown"
        if ratio.excludes_one:
            return "less" if ratio.value < 1 else "more"
        return "within_noise"

    def entry_against(self, base: "Figures") -> ComparisonEntry:
        duration_ratio = self.time_against(base) if base.duration_s else None
        if duration_ratio and None in (self.error_s, base.error_s):
            duration_ratio = Ratio(duration_ratio.value)  # its interval was not measured
        return ComparisonEntry(
            name=self.name,
            verdict=self.verdict_against(base),
            energy_ratio=self.energy_against(base),
            duration_ratio=duration_ratio,
            result=self.result,
        )


def boards_of(repeated: Repeated) -> frozenset[tuple[str, str]]:
    """Return the UUID and name of every GPU that a run counted."""
    return frozenset((gpu.uuid, gpu.name) for run in repeated.runs for gpu in run.gpus)


def common_unit(repeats: Iterable[Repeated]) -> str | None:
    """Return the first unit in which all counted their work, if there is one."""
    first, *others = [one.counts for one in repeats] or [{}]
    return next((unit for unit in first if all(one.get(unit) for one in (first, *others))), None)


def units_done(repeated: Repeated, unit: str | None) -> float:
    """Return the work of one execution, or 1 where there is no common unit."""
    return 1.0 if unit is None else repeated.counts[unit]


def unique_name(name: str, taken: Collection[str]) -> str:
    """Return the name, followed by its position if it is taken."""
    while name in taken:
        name += f" #{len(taken) + 1}"
    return name


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Map the names of entries or points to names that are short enough for a sentence."""
    return shortened_apart(names, _MAX_NAME_LENGTH)


def first_few(names: Sequence[str], separator: str = "; ", most: int = 4) -> str:
    """List the first few names, and count the rest."""
    more = f", and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more


def side_by_side_notices(
    repeats: Mapping[str, Repeated], units_differ: Notice, *, limits_vary: bool = False
) -> list[Notice]:
    """Return warnings of what makes the named repeats unfair to compare, and then their own.

    `limits_vary` says that their power limits were meant to differ.
    """
    measured = {name: one for name, one in repeats.items() if one.energy_j is not None}
    notices = []
    if len({one.simulated for one in measured.values()}) > 1:
        notices.append(StudyWarning.SIMULATED_AND_REAL())
    if len({len(boards_of(one)) for one in measured.values()}) > 1:
        notices.append(StudyWarning.GPU_COUNTS_DIFFER(values=_differences(measured, _gpu_numbers)))
    elif len({boards_of(one) for one in measured.values()}) > 1:
        gpus = _differences(measured, _gpu_identities)
        notices.append(StudyWarning.GPUS_DIFFER(values=gpus, gain=GAIN_ERROR))
    if not limits_vary and (limits := _differences(measured, _limits)):
        notices.append(StudyWarning.LIMITS_DIFFER(values=limits))
    if drivers := _differences(measured, lambda one: one.runs[0].driver_version or "unknown"):
        notices.append(StudyWarning.DRIVERS_DIFFER(values=drivers))
    if common_unit(repeats.values()) is None and any(one.work for one in repeats.values()):
        notices.append(units_differ)
    return notices + _own_notices(repeats)


def _own_notices(repeats: Mapping[str, Repeated]) -> list[Notice]:
    """Return each warning once, with the names that it concerns unless that is all of them."""
    found = ((name, notice) for name, one in repeats.items() for notice in notices_of(one))
    return [
        notice if len(names) == len(repeats) > 1 else prefixed(first_few(names), notice)
        for notice, names in group(found)
    ]


def _differences(repeats: Mapping[str, Repeated], describe: Callable[[Repeated], str]) -> str:
    """Return text such as "a, 700 W; b and c, 300 W", or "" if all have the same description."""
    alike = defaultdict(list)
    for name, one in repeats.items():
        alike[describe(one)].append(name)
    parts = [f"{first_few(names, ' and ')}, {value}" for value, names in alike.items()]
    return first_few(parts, most=8) if len(parts) > 1 else ""


def _gpu_numbers(repeated: Repeated) -> str:
    return " + ".join(dict.fromkeys(gpu.known_as for run in repeated.runs for gpu in run.gpus))


def _gpu_identities(repeated: Repeated) -> str:
    """Name the GPUs with their UUIDs too, since two hosts both have a GPU 0."""
    uuids = sorted(short_id(uuid) for uuid, _ in boards_of(repeated))
    names = dict.fromkeys((_gpu_numbers(repeated), " + ".join(uuids)))
    return f"{methods.hardware(runs_of(repeated)[0])} ({', '.join(names)})"


def _limits(repeated: Repeated) -> str:
    limits_w = methods.limits_w(gpu for run in repeated.runs for gpu in run.gpus)
    return " and ".join(f"{watts:g} W" for watts in limits_w) or "unknown"


def figure_header(unit: str | None) -> list[str]:
    basis = f" {units.per(unit)}" if unit else ""
    return [f"Energy{basis}", f"Time{basis}"]


def figure_cells(repeated: Repeated, unit: str | None) -> list[str]:
    """Return the cells under `figure_header`: per unit of work, or else per execution."""
    repeated = at_equal_work(repeated, unit)
    done, error_s = units_done(repeated, unit), repeated.duration_uncertainty_s
    return [
        units.energy_of(repeated, done),
        units.duration_with_interval(repeated.duration_s / done, error_s and error_s / done),
    ]


def figure_note(unit: str | None) -> str:
    return f"Figures are {units.per(unit)}, with 95% intervals."


def execution_details(repeats: Mapping[str, Repeated], unit: str | None) -> Details:
    """Return the folded table of each repeat's power, runs, and figures for one execution."""
    header = ["", "Mean", "Runs × loops"]
    rows = [
        [name, units.quantity(one.mean_power_w, "W"), f"{runs_in_mean(one):,} × {one.number:,}"]
        for name, one in repeats.items()
    ]
    if unit:
        header += [f"{unit} per loop", "Energy per loop", "Time per loop", f"{unit} per joule"]
        for row, one in zip(rows, repeats.values(), strict=True):
            rate = one.units_per_j and phrases.units_per_joule(one.units_per_j, one.complete)
            row += [units.count(units_done(one, unit)), *figure_cells(one, None), rate or "unknown"]
    return Details(Table(header, rows))


def repeat_columns(repeated: Repeated | None, unit: str | None) -> Row:
    """Return the figures for one execution, as part of a row. Work is in the common `unit`."""
    if repeated and unit:
        repeated = replace(repeated, work=work_in(repeated.counts, unit))
    names = ["energy_j", "uncertainty_j", "duration_s", "duration_uncertainty_s", "mean_power_w"]
    names += ["energy_per_unit_j", "complete", "simulated", "number"]
    work = repeated and repeated.work
    return columns_of(repeated, *names) | {
        "runs": len(repeated.runs) if repeated else 0,
        "work_count": work.count if work else None,
        "work_unit": work.unit if work else None,
    }
