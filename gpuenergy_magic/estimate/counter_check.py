"""Comparing the energy counter with the samples: whether they agree, and what the counter sees."""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from ..meters.protocol import COUNTER_TICK_S
from .arrays import Z95, Flags, Floats, range_maxima, range_swings
from .counter_log import CounterLog, tick_variance_j2
from .power_log import PowerLog
from .sensor_profile import SensorProfile

AGREEMENT = 0.05
"""The share by which the two may differ unremarked. It is the typical error of a sensor's gain."""
_STEADY_SHARE, _STEADY_W = 0.06, 2.0
"""Readings that move less than this are steady. An H100's idle power falls 4% as it cools."""
_LEVEL_ERROR = 0.01
"""How well the few steady readings of one tick give its energy, as a standard deviation."""
_ALIGNED_S = 0.01
"""Reads that are within this of a whole number of ticks apart count that many ticks."""
_BRIEF_TICKS, _TICK_TOLERANCE = 4, 0.25
"""An interval of fewer ticks than this is left out if it is off by about one whole tick."""
_HIDING_S = 1.0
"""In less time than this, one burst between a sensor's looks would spoil the counter's scale."""
_IDLE_DRIFT_SHARE = 0.02
"""Idle power that drifts between two reads can make the scales seem this far apart."""
_RESTART_SHARE = 1 / 3
"""If more of the intervals than this are far too short, the counter's scale is at fault."""
_CLEAR_DEVIATIONS = 3.0
_FLUKE_SHARE = 0.03
"""A difference in fewer of the intervals than this may be a faulty reading."""


@dataclass(frozen=True)
class CounterCheck:
    """The counter's rise and the samples' integral over a span a little wider than the window."""

    counter_j: float
    sampled_j: float
    agrees: bool
    restarted: bool
    weight: float = 0.0
    """The counter's part in the energy, from 0 to 1."""
    sees_more: bool = False
    """It is known to see the power between the sensor's looks."""


class Gain(NamedTuple):
    ratio: float
    """What the counter adds for each joule of the samples."""
    error: float
    """Half a 95% interval, as a share of the ratio."""


@dataclass(frozen=True)
class CounterEvidence:
    """What readings have shown of a counter. Evidence from several traces adds up."""

    scale_sum: float = 0.0
    """Its rise over the samples' integral, summed over intervals of steady power with weights."""
    scale_weight: float = 0.0
    """The sum of those weights, each the inverse of its ratio's variance."""
    differences: float = 0.0
    """How often it differed from changing samples by more than a sum of them could."""
    chances: float = 0.0
    """How many intervals had changing samples."""

    def __add__(self, other: "CounterEvidence") -> "CounterEvidence":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return CounterEvidence(*(mine + theirs for mine, theirs in pairs))

    @property
    def sees_more(self) -> bool:
        """Whether it has shown that it is more than a sum of the sensor's readings."""
        return self.differences >= max(1.0, _FLUKE_SHARE * self.chances)

    @property
    def gain(self) -> Gain | None:
        """Its scale beside the samples', which is 1 unless it clearly is not. None if untested."""
        if self.scale_weight <= 0:
            return None
        ratio, error = self.scale_sum / self.scale_weight, Z95 / math.sqrt(self.scale_weight)
        if abs(ratio - 1) < error + _IDLE_DRIFT_SHARE:
            return Gain(1.0, abs(ratio - 1) + error)
        # Most of the evidence is from idle power, where an offset would look like a gain.
        return Gain(ratio, (abs(ratio - 1) / 2 + error) / ratio)


class CounterComparison:
    """The counter's rise beside the samples' integral, for each interval between two reads."""

    def __init__(self, log: PowerLog, counter: CounterLog, profile: SensorProfile) -> None:
        self._log, self._counter, self._profile = log, counter, profile
        self._counted_j = np.diff(counter.energy_j)
        self._sampled_j = np.diff(log.total_at(log.area_j, counter.counted_s))
        self.slack_j = (COUNTER_TICK_S + 2 * profile.mean_lag_s) * float(log.peak_w.max())
        """How far the two may differ only because we do not know when the counter ticked."""
        seen = np.diff(np.interp(counter.counted_s, log.time_s, log.missing_s)) == 0
        seen &= (np.diff(counter.epoch) == 0) & (self._sampled_j > 0)
        seen &= counter.time_s[:-1] >= log.time_s[0] - COUNTER_TICK_S
        seen &= counter.time_s[1:] <= log.time_s[-1] + COUNTER_TICK_S
        # A restart that has since passed the old value shows as a few intervals far too short.
        short = seen & (self._counted_j < self._sampled_j / 2 - self.slack_j)
        restarts = (self._counted_j < 0) | (short & (short.sum() < _RESTART_SHARE * seen.sum()))
        self._restarted = bool(restarts.any())
        self._usable: Flags = seen & ~restarts

    def check(self, sampling_error_j: float) -> CounterCheck | None:
        """Compare the totals, given the samples' own interval. None if nothing can be compared."""
        usable = np.flatnonzero(self._usable)
        if not len(usable):
            return CounterCheck(0.0, 0.0, True, True) if self._restarted else None
        counted_j, sampled_j = (float(j[usable].sum()) for j in (self._counted_j, self._sampled_j))
        stretches = 1 + int((np.diff(usable) > 1).sum())
        allowed_j = AGREEMENT * sampled_j + stretches * self.slack_j
        allowed_j += _CLEAR_DEVIATIONS / Z95 * sampling_error_j
        agrees = bool(abs(counted_j - sampled_j) <= allowed_j)
        return CounterCheck(counted_j, sampled_j, agrees, self._restarted)

    def evidence(self, earlier: CounterEvidence, unseen_end_s: float) -> CounterEvidence:
        """What these intervals show of the counter. `earlier` helps to judge its scale.

        `unseen_end_s` is the end of a window whose work the samples may have missed.
        """
        log, read_s = self._log, self._counter.time_s
        first = (np.searchsorted(log.time_s, read_s - COUNTER_TICK_S, "right") - 1).clip(min=0)
        stop = np.searchsorted(log.time_s, read_s + self._profile.memory_s) + 1
        stop = stop.clip(max=len(log.time_s))
        level_w = np.interp(read_s, log.time_s, log.power_w)
        swing_w = range_swings(log.power_w, first[:-1], stop[1:])
        steady = swing_w < _STEADY_SHARE * level_w[1:] + _STEADY_W
        hiding = (read_s[:-1] < unseen_end_s + COUNTER_TICK_S) & (read_s[1:] > unseen_end_s)
        hiding &= np.diff(read_s) < _HIDING_S
        scale = self._scale(self._usable & steady & ~hiding, level_w)

        # A counter that adds up the sensor's readings is off by its ticks and our polling alone.
        gain = (earlier + scale).gain
        if gain is None:
            return scale
        until = np.maximum(np.searchsorted(log.time_s, read_s, "right"), first + 1)
        behind_j = range_maxima(log.power_w, first, until) * self._tick_or_period_s
        polling_j2 = np.diff(np.interp(read_s, log.time_s, log.sampling_j2)) * self._polling_share
        allowed_j = np.maximum(behind_j[:-1], behind_j[1:]) + gain.error * self._sampled_j
        allowed_j += _CLEAR_DEVIATIONS * np.sqrt(polling_j2)
        apart_j = np.abs(self._counted_j / gain.ratio - self._sampled_j)
        differs = self._usable & ~steady & (apart_j > allowed_j)
        chances = float((self._usable & ~steady).sum())
        return scale + CounterEvidence(differences=float(differs.sum()), chances=chances)

    def _scale(self, steady: Flags, level_w: Floats) -> CounterEvidence:
        apart_s = np.diff(self._counter.time_s)
        ticks_s = np.round(apart_s / COUNTER_TICK_S) * COUNTER_TICK_S
        aligned = (np.abs(apart_s - ticks_s) < _ALIGNED_S) & (ticks_s > 0)
        brief = aligned & (ticks_s < _BRIEF_TICKS * COUNTER_TICK_S)
        sampled_j = self._sampled_j * np.where(brief, ticks_s / np.maximum(apart_s, 1e-9), 1)
        off_ticks = np.abs(self._counted_j - sampled_j) / (level_w[1:] * COUNTER_TICK_S + 1e-9)
        steady = steady & ~(brief & (np.abs(off_ticks - 1) < _TICK_TOLERANCE))
        variance_j2 = (_LEVEL_ERROR * level_w[1:]) ** 2 * COUNTER_TICK_S * apart_s
        variance_j2 += ~brief * tick_variance_j2(apart_s, level_w[:-1], level_w[1:])
        counted_j, sampled_j = self._counted_j[steady], sampled_j[steady]
        weights = sampled_j**2 / variance_j2[steady]
        return CounterEvidence(float(weights @ (counted_j / sampled_j)), float(weights.sum()))

    @property
    def _tick_or_period_s(self) -> float:
        return max(COUNTER_TICK_S, self._profile.period_s)

    @property
    def _polling_share(self) -> float:
        """The share of the sampling variance that comes from polling late, or too seldom."""
        log, period_s = self._log, self._profile.period_s
        interval_s = max(float(np.ptp(log.time_s) / np.ptp(log.number)), period_s)
        return 2 * (log.jitter_s / interval_s) ** 2 + 1 - period_s / interval_s
