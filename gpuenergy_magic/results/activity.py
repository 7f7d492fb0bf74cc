"""Tells work from rest: whether a GPU is idle now, and when it was active."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..estimate.status_log import Idle, highest_idle_w
from .result import Active, GpuResult
from .trace import Trace

_LEAST_TOLERANCE_W = 0.25
"""Stable power may always move this far. The value is K20Power's."""
_TOLERANCE_NOISES = 3.0
"""On a noisy sensor, stable power may move this many standard deviations."""
_MOST_TOLERANCE_SHARE = 0.05
"""Power that moves by more than this share of itself is a changing load, and not noise."""
_DEVIATIONS_PER_STEP = 1.05
"""The standard deviation of normal noise, divided by its median step between readings."""
# An active GPU is above idle by all three of these margins. An H100's idle power varies by 3%.
_LEAST_MARGIN_W = 5.0
_MARGIN_SHARE = 0.1
_MARGIN_NOISES = 6.0
_RAISED_CLOCK = 1.2
"""A GPU that idles with its clock at this many times its lowest has a CUDA context."""
_LEAST_RAISED_S = 0.2
_WARM_SHARE = 0.03
"""After work, a warm chip draws about this share more at idle, for minutes."""


class Recent(NamedTuple):
    """The last few seconds of one GPU."""

    means_w: Floats
    """The mean power in each second."""
    noise_w: float
    busy: bool

    @property
    def tolerance_w(self) -> float:
        """How far stable power may move."""
        most_w = _MOST_TOLERANCE_SHARE * float(self.means_w.min())
        return max(_LEAST_TOLERANCE_W, min(_TOLERANCE_NOISES * self.noise_w, most_w))

    @property
    def stable(self) -> bool:
        return not self.busy and float(np.ptp(self.means_w)) < self.tolerance_w

    def idle(self) -> Idle:
        return Idle(float(self.means_w[-1]), self.noise_w, None, "before")

    def back_to(self, idle: Idle) -> bool:
        """Return whether the GPU has come back to an idle level that was seen earlier."""
        noise_w = _TOLERANCE_NOISES * idle.noise_w
        margin_w = max(2 * _LEAST_TOLERANCE_W, noise_w, _WARM_SHARE * idle.power_w)
        return not self.busy and float(self.means_w.max()) < idle.power_w + margin_w


def recent(trace: Trace, seconds: int, after_s: float) -> Recent | None:
    """Return the last `seconds` of readings, or None if they have a gap or precede `after_s`."""
    if not trace.channels or not len((log := trace.channels[0].power).time_s):
        return None
    edges_s = log.time_s[-1] - np.arange(seconds, -1.0, -1.0)
    first = int(np.searchsorted(log.time_s, edges_s[0], "right")) - 1
    if first < 0 or edges_s[0] < after_s or log.missing_s[-1] > log.missing_s[first]:
        return None
    # A drift or a single jump hardly changes the median step.
    noise_w = _DEVIATIONS_PER_STEP * float(np.median(np.abs(np.diff(log.power_w[first:]))))
    busy = bool((trace.status.at("utilization_pct", log.time_s[first:]) > 0).any())
    return Recent(np.diff(np.interp(edges_s, log.time_s, log.area_j)), noise_w, busy)


def _idle_with_context_w(gpu: GpuResult, idle: Idle) -> float:
    """Return the idle power with clocks that a CUDA context has raised, or 0 if not seen."""
    series = gpu.series
    resting = (series.utilization_pct == 0) & (series.corrected_w < highest_idle_w(idle.power_w))
    resting &= series.sm_clock_mhz > _RAISED_CLOCK * np.fmin.reduce(series.sm_clock_mhz)
    if np.diff(series.time_s)[resting[:-1]].sum() < _LEAST_RAISED_S:
        return 0.0
    return float(np.median(series.corrected_w[resting]))


def thresholds_w(
    gpus: Sequence[GpuResult], waited: Mapping[str, Idle], above_w: float | None
) -> list[float] | None:
    """Return the power above which each GPU is clearly active, or None if an idle is unknown.

    `waited` has the idle levels that were measured before the start. `above_w` overrides them all.
    """
    if above_w is not None:
        return [above_w] * len(gpus)
    found_w = []
    for gpu in gpus:
        if (idle := waited.get(gpu.uuid, gpu.idle)) is None:
            return None
        level_w = max(idle.power_w, _idle_with_context_w(gpu, idle))
        margin_w = max(_LEAST_MARGIN_W, _MARGIN_SHARE * level_w, _MARGIN_NOISES * idle.noise_w)
        found_w.append(level_w + margin_w)
    return found_w


def active(gpus: Sequence[GpuResult], above_w: Sequence[float]) -> Active:
    """Return the time in which any GPU was above its threshold, and each one's energy then."""
    energy_j, periods_s = 0.0, []
    for gpu, watts in zip(gpus, above_w, strict=True):
        time_s, power_w = gpu.series.time_s, gpu.series.corrected_w[:-1]
        is_active = power_w > watts
        energy_j += float(power_w[is_active] @ np.diff(time_s)[is_active])
        periods_s.append(np.array([time_s[:-1][is_active], time_s[1:][is_active]]))
    starts_s, ends_s = np.sort(np.hstack(periods_s))
    # With starts and ends sorted apart, each period adds only what lies after the previous end.
    begun_s = np.maximum(starts_s, np.append(-np.inf, ends_s[:-1]))
    duration_s = float((ends_s - begun_s).sum())
    return Active(duration_s=duration_s, energy_j=energy_j, threshold_w=max(above_w))
