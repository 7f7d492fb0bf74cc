"""The statistics of a repeat: from several runs to the figures for one execution.

All intervals are at 95%.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from ..arrays import Z95
from ..notices import Notice, one_of_each_kind
from ..report import methods
from ..results.counts import Counts, add_counts, work_in
from ..results.gpu_summary import GpuWarning
from ..results.result import GpuResult, LabelUsage, Result
from ..results.usage import add_energies
from .study import StudyWarning

STARTS_TO_COVER_A_CYCLE = 5
"""This many runs with shifted starts sample the whole of the sensor's update cycle."""
_INTEGRAL_ERROR = 0.003
"""The share of a run's energy by which a fast sensor may be off, away from the run's ends."""
_NOTABLE_DRIFT = 0.01
_NOTABLE_HEATING_C = 2.0
_SLOW_FIRST_RUN_RATIO = 1.5
_NOTABLE_UNLABELLED_SHARE = 0.1
_MAX_WARNINGS = 8
_STUDENT_T_TABLE = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


def student_t(degrees: int) -> float:
    """Return Student's t at the 97.5th percentile. Beyond the table, it is good to 0.1%."""
    series = Z95 + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3
    return _STUDENT_T_TABLE.get(degrees, series)


@dataclass(frozen=True)
class Spread:
    """The mean of a figure over some runs, and how the runs vary around it."""

    mean: float
    scatter: float = 0.0
    """Half the width of the mean's interval, if the runs are independent."""
    drift: float = 0.0
    """The change along a fitted line, from the first run to the last."""
    drift_is_clear: bool = False

    @property
    def half_width(self) -> float:
        """Half the interval, from scatter and drift. More runs do not make up for a drift."""
        return math.hypot(self.scatter, self.drift / 2)


def spread_of(values: Sequence[float]) -> Spread:
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return Spread(mean)
    deviations = np.subtract(values, mean)
    scatter = student_t(count - 1) * float(deviations.std(ddof=1)) / math.sqrt(count)
    if count < 3:
        return Spread(mean, scatter)
    positions = np.arange(count) - (count - 1) / 2
    slope = float(positions @ deviations / (positions @ positions))
    residuals = deviations - slope * positions
    slope_error = math.sqrt(residuals @ residuals / (count - 2) / (positions @ positions))
    is_clear = abs(slope) > student_t(count - 2) * slope_error
    return Spread(mean, scatter, slope * (count - 1), is_clear)


@dataclass(frozen=True)
class PooledRuns:
    """The mean and spread of some runs. The figures are for a whole run, not one execution."""

    used: list[Result]
    energy_j: Spread | None
    duration_s: Spread
    sensor_j: float = 0.0
    """The part of the sensor's error that every run may share, and so does not average out."""
    systematic_j: float = 0.0
    """What `sensor_j` would be if the runs' starts covered the sensor's cycle."""
    covers_cycle: bool = False

    @property
    def uncertainty_j(self) -> float | None:
        return math.hypot(self.energy_j.half_width, self.sensor_j) if self.energy_j else None

    def reaches(self, precision: float) -> bool:
        """Return whether the interval is within this share of the energy."""
        if self.energy_j is None or len(self.used) < 2:
            return False
        return (self.uncertainty_j or 0.0) <= precision * self.energy_j.mean


def usable(runs: Sequence[Result]) -> list[Result]:
    """Leave out runs with readings missing, which would lower the mean, unless all are such."""
    known = [run for run in runs if run.energy_j is not None]
    return [run for run in known if run.complete] or known or list(runs)


def pool(runs: Sequence[Result], shifted: bool) -> PooledRuns:
    """Return the mean of some runs, with its interval.

    `shifted` says that the runs' starts were spread over the sensor's cycle.
    """
    used = usable(runs)
    duration_s = spread_of([run.duration_s for run in used])
    if used[0].energy_j is None:
        return PooledRuns(used, None, duration_s)
    energy_j = spread_of([run.energy_j or 0.0 for run in used])
    sensor_j = systematic_j = fmean(run.uncertainty_j or 0.0 for run in used)
    # A run that may hold no whole reading is wrong in the same way each time, with no scatter.
    sensors = [gpu.profile for run in used for gpu in run.gpus if gpu.profile]
    if is_seen := all(duration_s.mean >= one.period_s + one.response_s for one in sensors):
        systematic_j = fmean(sum(map(_systematic_error_j, run.gpus)) for run in used)
    if covers_cycle := shifted and is_seen and len(used) >= STARTS_TO_COVER_A_CYCLE:
        sensor_j = systematic_j
    return PooledRuns(used, energy_j, duration_s, sensor_j, systematic_j, covers_cycle)


def _systematic_error_j(gpu: GpuResult) -> float:
    """Return the part of a run's interval that shifted starts do not turn into scatter.

    What a fast sensor misses between its readings shows as scatter, once the starts cover its
    cycle. Its errors at the two ends of a run, and in its integral, remain.
    """
    error_j, profile = gpu.uncertainty_j or 0.0, gpu.profile
    if not (profile and gpu.complete and (gpu.counter is None or gpu.counter.agrees)):
        return error_j
    if profile.response_s >= profile.period_s or np.isnan(gpu.series.raw_w).all():
        return error_j
    swing_w = float(np.nanmax(gpu.series.raw_w) - np.nanmin(gpu.series.raw_w))
    timing_error_s = math.hypot(profile.timing_error_s, profile.period_s / 8)
    ends_j = Z95 * math.sqrt(2) * timing_error_s * swing_w
    return min(error_j, math.hypot(ends_j, _INTEGRAL_ERROR * (gpu.energy_j or 0.0)))


def mean_counts(runs: Sequence[Result], number: int) -> Counts:
    """Return the mean work of one execution, in each unit that every run counted."""
    means = add_counts((run.counts for run in runs), number * len(runs))
    return {unit: mean for unit, mean in means.items() if all(unit in run.counts for run in runs)}


def mean_by_label(runs: Sequence[Result], number: int, unit: str | None) -> dict[str, LabelUsage]:
    """Return each label's figures for one execution. A run without a label used nothing in it."""
    absent = LabelUsage(count=0, duration_s=0, energy_j=0.0, complete=True)
    labels = dict.fromkeys(label for run in runs for label in run.by_label)
    return {
        label: _mean_usage([run.by_label.get(label, absent) for run in runs], number, unit)
        for label in labels
    }


def _mean_usage(runs: Sequence[LabelUsage], number: int, unit: str | None) -> LabelUsage:
    executions = number * len(runs)
    duration_s = sum(run.duration_s for run in runs)
    counts = add_counts((run.counts for run in runs), executions)
    usage = LabelUsage(
        count=sum(run.count for run in runs) / executions,
        duration_s=duration_s / executions,
        pooled=any(run.pooled for run in runs),
        work=work_in(counts, unit),
        counts=counts,
    )
    if any(run.energy_j is None for run in runs):
        return usage
    spread = spread_of([run.energy_j or 0.0 for run in runs])
    systematic_j = fmean(run.systematic_j or 0.0 for run in runs)
    # A few runs may agree by chance, so their own intervals set a floor.
    own_j2 = fmean((run.uncertainty_j or 0.0) ** 2 - (run.systematic_j or 0.0) ** 2 for run in runs)
    random_j = max(spread.half_width, math.sqrt(max(own_j2, 0) / len(runs)))
    complete = add_energies(runs).complete
    return replace(
        usage,
        energy_j=spread.mean / number,
        uncertainty_j=math.hypot(random_j, systematic_j) / number,
        systematic_j=systematic_j / number,
        complete=complete,
        mean_power_w=spread.mean * len(runs) / duration_s if complete and duration_s else None,
    )


def notices_of_runs(runs: Sequence[Result], pooled: PooledRuns, number: int) -> list[Notice]:
    """Return warnings about how the runs differ, and then one of each kind of their own."""
    notices = [StudyWarning.COMMAND_FAILED()] if any(run.exit_status for run in runs) else []
    if _label_carries_over(runs[0], number):
        notices.append(StudyWarning.LABEL_CARRIES_OVER())
    if left_out := len(runs) - len(pooled.used):
        notices.append(StudyWarning.RUNS_LEFT_OUT(left_out=left_out, runs=len(runs)))
    first_s, *others_s = (run.duration_s for run in pooled.used)
    if len(others_s) > 1 and first_s > _SLOW_FIRST_RUN_RATIO * max(others_s) > 0:
        notices.append(StudyWarning.SLOW_FIRST_RUN(ratio=first_s / fmean(others_s)))
    elif drift := _drift_notice(pooled):
        notices.append(drift)
    if len({tuple(gpu.uuid for gpu in run.gpus) for run in pooled.used}) > 1:
        notices.append(StudyWarning.RUN_GPUS_DIFFER())
    if len({tuple(methods.limits_w(run.gpus)) for run in pooled.used}) > 1:
        notices.append(StudyWarning.RUN_LIMITS_DIFFER())
    own = one_of_each_kind(notice for run in runs for notice in run.notices)
    if pooled.covers_cycle:  # a part-time sensor has then seen every part of the work
        own = [notice for notice in own if notice.code != GpuWarning.PART_TIME.code]
    if len(own) > _MAX_WARNINGS:
        own[_MAX_WARNINGS:] = [StudyWarning.MORE_RUN_WARNINGS(count=len(own) - _MAX_WARNINGS)]
    return notices + own


def _label_carries_over(run: Result, number: int) -> bool:
    """Return whether only the run's first execution began with no label.

    The later executions then began under the last label of the execution before.
    """
    unlabelled = run.by_label.get("")
    if unlabelled is None or unlabelled.count > 1 or number < 2 or run.phases[0].label:
        return False
    return unlabelled.duration_s > _NOTABLE_UNLABELLED_SHARE * run.duration_s / number


def _drift_notice(pooled: PooledRuns) -> Notice | None:
    energy_j = pooled.energy_j
    if not energy_j or not energy_j.drift_is_clear:
        return None
    if abs(energy_j.drift) <= _NOTABLE_DRIFT * energy_j.mean:
        return None
    share = abs(energy_j.drift) / energy_j.mean
    first_c, last_c = pooled.used[0].peak_temperature_c, pooled.used[-1].peak_temperature_c
    # A hotter card leaks more, so heating can explain only a rise.
    if energy_j.drift > 0 and first_c and last_c and last_c - first_c >= _NOTABLE_HEATING_C:
        return StudyWarning.RUNS_HEAT_UP(share=share, first_c=first_c, last_c=last_c)
    return StudyWarning.RUNS_DRIFT(direction="rose" if energy_j.drift > 0 else "fell", share=share)
