"""`Repeated`: what a repeat found, and how it is shown."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Literal

from ..cost import Priced, configured_factors
from ..errors import GpuEnergyError
from ..measurement import Measurement, result_of
from ..notices import to_stored
from ..report import methods, phrases, units
from ..report.model import Details, Report, Row, Table
from ..report.plots import Chart
from ..report.result_view import label_table
from ..report.timeline import runs_chart
from ..results.counts import first_work
from ..results.result import LabelUsage, PerUnit, Result, Work
from ..results.usage import add_over_time
from . import pooling
from .study import Study, columns_of

Stopped = Literal["count", "precision", "budget", "interrupt", "unmeasured"]

MAX_NUMBER = 10**9
MAX_RUNS = 10_000
_MAX_RUNS_SHOWN = 30
_INTERVAL_COVERS = "scatter and drift between runs, and the sensor's timing and sampling"
_INTERVAL_METHOD = (
    "Intervals are at 95%, and combine the standard error of the runs (Student's t), half of any "
    "linear drift over them, and the sensor's timing and sampling error."
)
_ONE_RUN = "One run cannot show run-to-run scatter, so the interval covers the sensor alone."


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Repeated(Study, Priced, PerUnit):
    """Figures for one execution, from several runs of `number` executions each."""

    _FORMAT = "gpuenergy-repeat"
    _TITLE = "GPU energy of repeated runs"

    label: str = ""
    energy_j: float | None
    uncertainty_j: float | None
    """Half the width of a 95% interval: scatter, drift, and the sensor's timing and sampling."""
    duration_s: float
    duration_uncertainty_s: float | None
    complete: bool
    work: Work | None = None
    counts: dict[str, float] = field(default_factory=dict)
    by_label: dict[str, LabelUsage] = field(default_factory=dict)
    number: int
    warm_up_s: float = 0.0
    stopped: Stopped = "count"
    runs: list[Measurement]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.runs or self.number < 1:
            raise ValueError("a repeat has at least one run, of at least one execution")

    @classmethod
    def from_runs(cls, results: Iterable[Measurement | Result], number: int = 1) -> "Repeated":
        """Pool measurements of the same work, given in the order that they ran."""
        runs = [result_of(one) if isinstance(one, Measurement) else one for one in results]
        if not runs or not all(isinstance(run, Result) for run in runs):
            raise GpuEnergyError("from_runs() takes one or more finished measurements.")
        check_counts(number, len(runs))
        return pool_runs(runs, number, shifted=False)

    @property
    def mean_power_w(self) -> float | None:
        if self.energy_j is None or not self.complete or not self.duration_s:
            return None
        return self.energy_j / self.duration_s

    def methods(self) -> str:
        finding = f"One execution used {units.energy_of(self)} in {self._time_text()}"
        if self.work and self.work.count:
            each = units.energy_of(at_equal_work(self, self.work.unit), self.work.count)
            finding += f", or {each} for each of {self.work.count:.12g} {self.work.unit}"
        return repeat_methods([self], f"{finding}.")

    def _time_text(self) -> str:
        return units.duration_with_interval(self.duration_s, self.duration_uncertainty_s)

    def _summary(self) -> Report:
        runs, run_count = runs_of(self), runs_in_mean(self)
        loops = f" of {units.counted(self.number, 'loop')}" if self.number > 1 else ""
        context = [units.counted(run_count, "run") + loops]
        if self.mean_power_w is not None:
            context.append(f"mean {units.quantity(self.mean_power_w, 'W')}")
        work = [
            phrases.work_rate(at_equal_work(self, unit), count, unit)
            for unit, count in self.counts.items()
        ]
        usage = add_over_time((run, run.duration_s) for run in runs)
        throttling = " ".join(phrases.throttling([(usage, sum(run.duration_s for run in runs))]))
        interval = phrases.interval_note(self.warning_codes, _INTERVAL_COVERS)
        return Report(
            lead=phrases.energy_in(self, f"{self._time_text()} per {'loop' if loops else 'run'}"),
            simulated=self.simulated,
            label=self.label,
            context=[*context, phrases.hardware(runs[0].gpus)],
            notes=[*work, throttling, phrases.cost_line(self), runs[0].coverage],
            warnings=self.warnings,
            tables=[label_table(self.by_label, self.energy_j, self.duration_s)],
            details=Details(_run_table(runs)),
            footnotes=[] if self.energy_j is None else [interval if run_count > 1 else _ONE_RUN],
        )

    def _rows(self) -> list[Row]:
        """Return a row for each run, with the figures of the whole run."""
        names = ["energy_j", "uncertainty_j", "duration_s", "mean_power_w", "sm_clock_mhz"]
        names += ["peak_temperature_c", "complete", "simulated", "label"]
        return [
            {"run": position, "number": self.number} | columns_of(run, *names)
            for position, run in enumerate(self.runs, 1)
        ]

    def _row_results(self) -> list[Measurement]:
        return self.runs

    def _plot(self) -> Chart | None:
        """Return the power through all the runs, in which a drift or an odd run shows."""
        return runs_chart(runs_of(self)) if self.energy_j else None


def check_counts(number: int | None, runs: int | None) -> None:
    """Refuse a number of executions in a run, or of runs, that cannot be used."""
    for name, count, most in (("loops", number, MAX_NUMBER), ("runs", runs, MAX_RUNS)):
        if count is not None and not (isinstance(count, Integral) and 1 <= count <= most):
            raise GpuEnergyError(
                f"The number of {name} must be a whole number from 1 to {most:,}, not {count!r}."
            )


def pool_runs(runs: list[Result], number: int, shifted: bool) -> Repeated:
    """Return the figures for one execution. `shifted` is as for `pooling.pool`."""
    pooled = pooling.pool(runs, shifted)
    energy_j, uncertainty_j = pooled.energy_j, pooled.uncertainty_j
    has_scatter, counts = len(pooled.used) > 1, pooling.mean_counts(pooled.used, number)
    return Repeated(
        label=runs[0].label,
        energy_j=None if energy_j is None else energy_j.mean / number,
        uncertainty_j=None if uncertainty_j is None else uncertainty_j / number,
        duration_s=pooled.duration_s.mean / number,
        duration_uncertainty_s=pooled.duration_s.half_width / number if has_scatter else None,
        complete=all(run.complete for run in pooled.used),
        simulated=any(run.simulated for run in runs),
        work=first_work(counts),
        counts=counts,
        factors=runs[0].factors or configured_factors(),
        by_label=pooling.mean_by_label(pooled.used, number, next(iter(counts), None)),
        number=number,
        runs=[Measurement(run) for run in runs],
        **to_stored(pooling.notices_of_runs(runs, pooled, number)),
    )


def runs_of(repeated: Repeated) -> list[Result]:
    return list(map(result_of, repeated.runs))


def runs_in_mean(repeated: Repeated) -> int:
    """Return how many runs the figures come from."""
    return len(pooling.usable(runs_of(repeated)))


def at_equal_work(repeated: Repeated, unit: str | None) -> Repeated:
    """Return the repeat with the intervals that hold for its figures per unit of work.

    If the runs did different amounts of work, their scatter is taken around a line through zero.
    """
    runs = pooling.usable(runs_of(repeated))
    work = [run.counts.get(unit or "", 0.0) for run in runs]
    if len(set(work)) == 1 or repeated.uncertainty_j is None:
        return repeated

    def half_width(values: list[float], expected: list[float]) -> float:
        rate = sum(values) / sum(expected)
        misses = [value - rate * one for value, one in zip(values, expected, strict=True)]
        return pooling.spread_of(misses).half_width / repeated.number

    energies_j = [run.energy_j or 0.0 for run in runs]
    sensor_j2 = repeated.uncertainty_j**2 - half_width(energies_j, [1.0] * len(runs)) ** 2
    return replace(
        repeated,
        uncertainty_j=math.sqrt(max(sensor_j2, 0.0) + half_width(energies_j, work) ** 2),
        duration_uncertainty_s=half_width([run.duration_s for run in runs], work),
    )


def shared_hardware(repeats: Iterable[Repeated]) -> list[str]:
    """Return the phrase that names the GPUs if it is the same for all, and otherwise nothing."""
    kinds = {phrases.hardware(repeated.runs[0].gpus) for repeated in repeats} - {""}
    return list(kinds) if len(kinds) == 1 else []


def repeat_methods(repeats: Sequence[Repeated], finding: str = "") -> str:
    """Return the methods paragraph for one or more repeats, with `finding` in its middle."""
    repeats = [repeated for repeated in repeats if repeated.energy_j is not None]
    if not repeats:
        return methods.NOTHING_MEASURED
    several = len(repeats) > 1
    used = [pooling.usable(runs_of(repeated)) for repeated in repeats]
    run_counts = list(map(len, used))
    executions = _count_range([repeated.number for repeated in repeats], "execution")
    source = f"{_count_range(run_counts, 'run')} of {executions}"
    if warm_up_s := min(repeated.warm_up_s for repeated in repeats):
        source += f", after a warm-up of {'at least ' if several else ''}"
        source += units.duration(warm_up_s)
    sentences = [
        f"{'Each figure' if several else 'The figure'} is from {source}.",
        finding,
        _INTERVAL_METHOD if max(run_counts) > 1 else "",
        _ONE_RUN if min(run_counts) == 1 else "",
    ]
    return methods.compose([run for runs in used for run in runs], methods.joined(*sentences))


def _count_range(counts: list[int], noun: str) -> str:
    """Return "3 runs", or "3 to 5 runs" if the counts differ."""
    most = units.counted(max(counts), noun)
    return f"{min(counts):,} to {most}" if min(counts) < max(counts) else most


def _run_table(runs: list[Result]) -> Table:
    rows = [
        {
            "Run": str(position),
            "Energy": units.energy_of(run),
            "Time": units.duration(run.duration_s),
            "Mean": units.quantity(run.mean_power_w, "W"),
            "SM clock": units.quantity(run.sm_clock_mhz, "MHz"),
            "Hottest": units.quantity(run.peak_temperature_c, "°C"),
        }
        for position, run in enumerate(runs[:_MAX_RUNS_SHOWN], 1)
    ]
    if len(runs) > len(rows):
        rows.append({"Run": f"{len(runs) - len(rows)} more"})
    return Table.of(rows)
