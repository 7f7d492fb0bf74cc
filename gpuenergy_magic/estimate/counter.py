"""The energy counter's readings, whether they agree with the samples, and what the counter sees.

An interval is the time between two reads of the counter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..arrays import (
    Z95,
    Flags,
    Floats,
    between,
    integral_at,
    range_maxima,
    range_swings,
    rows_at,
    runs_of,
)
from ..devices.protocol import COUNTER_TICK_S, FULL_PCT, READ_LOSS_S
from ..sensors.evidence import CounterEvidence
from ..sensors.power_log import PowerLog
from ..sensors.profile import SensorProfile
from .status_log import StatusLog

AGREEMENT = 0.05  # The two agree within this share, which is the typical error of a sensor's gain.
_CLEAR_DEVIATIONS = 3.0  # A difference of this many standard deviations is not chance.
_RESTART_SHARE = 1 / 3  # If more intervals are far too low, the scale is wrong: it is no restart.
_READ_JITTER_S = 0.002  # How well the time of a read is known. One takes 3.5 ms on an H100.
_STALE_S = 0.4  # Utilisation tells of work up to this much earlier.

# Finding the counter's scale.
_STEADY_SHARE = 0.06  # Steady readings move less: an H100's idle power falls 4% as it cools.
_STEADY_W = 2.0  # Steady readings may move this much beyond that share.
_TICK_ERROR = 0.01  # The deviation of one tick's energy, as a few steady readings give it.
_ALIGNED_S = 0.01  # Reads within this of a whole number of ticks apart hold that many ticks.
_BRIEF_TICKS = 4  # An interval of fewer ticks is left out if it is off by one whole tick...
_TICK_TOLERANCE = 0.25  # ...give or take this share of a tick.
_IDLE_DRIFT_SHARE = 0.02  # Idle power that drifts between two reads can change a ratio this much.
_STALLED_RATIO = 0.5  # A counter that adds less for each sampled joule has stalled.

# Testing whether the counter only adds up the readings.
_LEAST_RUN = 5  # The test takes this many ticks in a row.
_RUN_ERROR_S = 0.013  # A sum matches within the swing times this: twice the error of 25 ms polls.
_AGES_S = np.linspace(-0.03, 0.15, 37)  # How old such a sum may be when it is read.
_MOST_POLLING_SHARE = 0.1  # If polling causes more of the sampling variance, we missed readings.


@dataclass(frozen=True)
class CounterLog:
    """Readings of the counter. Where `epoch` changes, the counter may have restarted."""

    time_s: Floats
    energy_j: Floats
    epoch: Floats

    def __post_init__(self) -> None:
        if not self.time_s.shape == self.energy_j.shape == self.epoch.shape == (self.time_s.size,):
            raise ValueError("the arrays of a counter's readings differ in length")

    @classmethod
    def empty(cls) -> "CounterLog":
        return cls(np.empty(0), np.empty(0), np.empty(0))

    @property
    def counted_s(self) -> Floats:
        """The time up to which each reading holds the energy: on average, half a tick earlier."""
        return self.time_s - COUNTER_TICK_S / 2

    def unbroken(self, first: int, last: int) -> bool:
        """Return whether there is no sign of a restart between two readings."""
        rising = bool((np.diff(self.energy_j[first : last + 1]) >= 0).all())
        return rising and self.epoch[first] == self.epoch[last]


def tick_variance_j2(apart_s: Floats, first_w: Floats, last_w: Floats) -> Floats:
    """Return the variance of the counter's rise between two reads, as its ticks are not seen.

    A reading lacks the energy since the last tick: its age times the power. The earlier read's age
    is uniform over a tick, and the later one's follows from it. Reads that are a whole number of
    ticks apart have the same age, so at equal power their errors cancel.
    """
    jitter = _READ_JITTER_S / COUNTER_TICK_S
    fraction = np.clip(apart_s / COUNTER_TICK_S % 1, jitter, 1 - jitter)
    variance_w2: Floats = (last_w - first_w) ** 2 / 12
    variance_w2 += first_w * last_w * fraction * (1 - fraction)
    return variance_w2 * COUNTER_TICK_S**2


@dataclass(frozen=True)
class CounterCheck:
    """The counter's rise and the samples' integral over a span a little wider than the window."""

    counter_j: float
    sampled_j: float
    agrees: bool
    restarted: bool
    weight: float = 0.0  # The counter's part in the energy, from 0 to 1.
    sees_more: bool = False  # The counter is known to include power that the sensor misses.


class Gain(NamedTuple):
    ratio: float  # What the counter adds for each joule of the samples.
    error: float  # Half a 95% interval, as a share of the ratio.


def gain_of(evidence: CounterEvidence) -> Gain | None:
    """Return the counter's scale, which is 1 unless it clearly differs. None if it is untested."""
    weight = evidence.scale_weight
    if weight <= 0 or evidence.scale_sum <= _STALLED_RATIO * weight:
        return None
    ratio, error = evidence.scale_sum / weight, Z95 / math.sqrt(weight)
    if abs(ratio - 1) < error + _IDLE_DRIFT_SHARE:
        return Gain(1.0, abs(ratio - 1) + error)
    # Most of the evidence is from idle power, where an offset would look like a gain.
    return Gain(ratio, (abs(ratio - 1) / 2 + error) / ratio)


@dataclass
class CounterComparison:
    """The counter's rise beside the samples' integral, for each interval."""

    log: PowerLog
    profile: SensorProfile
    misses_power: bool  # The sensor may miss some of the power between its updates.
    counter: CounterLog
    status: StatusLog
    other_edges: Sequence[tuple[float, bool]] = ()  # As in `FitOptions`.
    loses_at_reads: bool = False  # `evidence` has found that each read costs the counter energy.

    def __post_init__(self) -> None:
        log, profile, counter = self.log, self.profile, self.counter
        self._counted_j = np.diff(counter.energy_j)
        self._sampled_j = np.diff(log.total_at(log.area_j, counter.counted_s))
        self._tick_s = tick_s = max(COUNTER_TICK_S, profile.period_s)
        self.slack_j = (tick_s + 2 * profile.mean_lag_s) * float(log.peak_w.max())
        """How far the two may differ only because we do not know when the counter ticked."""
        seen = np.diff(np.interp(counter.counted_s, log.time_s, log.missing_s)) == 0
        seen &= (np.diff(counter.epoch) == 0) & (self._sampled_j > 0) & (len(log.time_s) > 1)
        seen &= counter.time_s[:-1] >= log.time_s[0] - COUNTER_TICK_S
        seen &= counter.time_s[1:] <= log.time_s[-1] + tick_s
        self._utilization_pct = np.full(len(seen), np.nan)  # It matters only if power is missed.
        if self.misses_power and len(seen):
            spans_s = np.column_stack([counter.time_s[:-1], counter.time_s[1:] + _STALE_S])
            self._utilization_pct = self.status.means("utilization_pct", spans_s)
        self.missed_pauses = (self._utilization_pct > 0) & (self._utilization_pct < FULL_PCT)
        """Which intervals had work and pauses, of which the sensor may have seen only one."""
        # A restart that has since passed the old value shows as a few intervals far too low.
        low = seen & (self._counted_j < self._sampled_j / 2 - self.slack_j) & ~self.missed_pauses
        restarts = (self._counted_j < 0) | (low & (low.sum() < _RESTART_SHARE * seen.sum()))
        self._restarted = bool(restarts.any())
        self._usable: Flags = seen & ~restarts

    @property
    def is_held(self) -> bool:
        """Whether the counter seems to be refreshed as seldom as a slow sensor."""
        apart_s = np.diff(self.counter.time_s)
        brief = (apart_s > COUNTER_TICK_S - _ALIGNED_S) & (apart_s < self.profile.period_s / 2)
        odd = (self._counted_j == 0) | (self._counted_j > 2 * self._sampled_j)
        return bool((brief & odd & self._usable).any())

    def check(self, sampling_error_j: float) -> CounterCheck | None:
        """Compare the totals, given the samples' own uncertainty. Return None if we cannot."""
        usable = np.flatnonzero(self._usable)
        if not len(usable):
            return CounterCheck(0.0, 0.0, agrees=True, restarted=True) if self._restarted else None
        counted_j, sampled_j = (float(j[usable].sum()) for j in (self._counted_j, self._sampled_j))
        unbroken_runs = 1 + int((np.diff(usable) > 1).sum())
        allowed_j = AGREEMENT * sampled_j + unbroken_runs * self.slack_j
        allowed_j += _CLEAR_DEVIATIONS / Z95 * sampling_error_j
        agrees = bool(abs(counted_j - sampled_j) <= allowed_j)
        return CounterCheck(counted_j, sampled_j, agrees, self._restarted)

    def is_late_sum(self, rise_j: float, first: int, last: int, end_s: float) -> bool:
        """Return whether a rise is like a sum of readings that had yet to show the work's end."""
        first_s, last_s = self.counter.counted_s[[first, last]]
        shown_s = max(end_s + self.profile.settle_s, last_s)
        summed_j, later_j = self._summed_j(np.array([first_s, last_s, shown_s]))
        later_j -= np.interp(shown_s, self.log.time_s, self.log.power_w) * (shown_s - last_s)
        return bool(abs(rise_j - summed_j) < later_j / 2)

    def _summed_j(self, times_s: Floats) -> Floats:
        """Return the energy between some times, if each reading counts until the next."""
        log = self.log
        held_s = np.r_[log.time_s[0] - log.gap_s, log.time_s[1:], log.time_s[-1] + log.gap_s]
        return np.diff(integral_at(held_s, log.power_w, times_s))

    def evidence(self, earlier: CounterEvidence, end_s: float) -> CounterEvidence:
        """Return what these intervals show of the counter. `earlier` helps to judge its scale."""
        log, read_s = self.log, self.counter.time_s
        # The readings that show the tick before each read.
        first = rows_at(log.time_s, read_s - COUNTER_TICK_S)
        stop = np.searchsorted(log.time_s, read_s + self.profile.memory_s) + 1
        stop = stop.clip(max=len(log.time_s))
        level_w = np.interp(read_s, log.time_s, log.power_w)
        swing_w = range_swings(log.power_w, first[:-1], stop[1:])
        steady = swing_w < _STEADY_SHARE * level_w[1:] + _STEADY_W
        # After the window's end, utilisation that shows pauses is only out of date.
        steady &= ~self.missed_pauses | (read_s[:-1] > end_s + COUNTER_TICK_S)
        scale = self._scale(self._usable & steady, level_w, gain_of(earlier))

        # A counter that adds up the sensor's readings is off by its ticks and our polling alone.
        gain = gain_of(earlier + scale)
        changing = self._usable & ~steady
        if gain is None or not changing.any():
            return scale
        behind_j = range_maxima(log.power_w, first, rows_at(log.time_s, read_s) + 1) * self._tick_s
        polling_j2 = np.diff(np.interp(read_s, log.time_s, log.sampling_j2)) * self._polling_share
        allowed_j = np.maximum(behind_j[:-1], behind_j[1:]) + gain.error * self._sampled_j
        allowed_j += _CLEAR_DEVIATIONS * np.sqrt(polling_j2)
        sums_j = np.array([self._sampled_j, self._summed_j(self.counter.counted_s)])
        differs = np.abs(self._counted_j / gain.ratio - sums_j).min(axis=0) > allowed_j
        for run in self._runs_of_ticks():
            differs[run] |= not self._is_sum_of_readings(run, gain)
        return scale + CounterEvidence(
            differences=float((differs & changing).sum()), chances=float(changing.sum())
        )

    def _runs_of_ticks(self) -> list[slice]:
        """Return the runs of intervals that each hold one tick, if we saw every reading."""
        if self.log.thinned or self._polling_share > _MOST_POLLING_SHARE:
            return []
        single = np.abs(np.diff(self.counter.time_s) - COUNTER_TICK_S) < _ALIGNED_S
        runs = [slice(*run) for run in runs_of(single & self._usable) if np.ptp(run) >= _LEAST_RUN]
        # An interval with no rise means that the reads came at the very moment of the ticks.
        return [run for run in runs if self._counted_j[run].all()]

    def _is_sum_of_readings(self, run: slice, gain: Gain) -> bool:
        """Return whether each tick of a run could be a sum of the readings, all equally late."""
        log, read_s = self.log, self.counter.time_s[run.start : run.stop + 1]
        ticks_s = read_s[0] + COUNTER_TICK_S * np.arange(len(read_s)) - _AGES_S[:, None]
        if ticks_s.min() < log.time_s[0] or ticks_s.max() > log.time_s[-1]:
            return True
        counted_j = self._counted_j[run] / gain.ratio
        errors_j = self._summed_j(ticks_s) - counted_j
        rows = between(log.time_s, ticks_s.min() - self.profile.period_s, read_s[-1])
        allowed_j = _RUN_ERROR_S * np.ptp(log.power_w[rows])
        allowed_j += (gain.error + _TICK_ERROR) * counted_j.mean()
        return bool(np.sqrt((errors_j**2).mean(axis=1)).min() < allowed_j)

    def _scale(self, steady: Flags, level_w: Floats, known: Gain | None) -> CounterEvidence:
        """Return what the steady intervals show of the scale. `level_w` is at each read."""
        apart_s = np.diff(self.counter.time_s)
        ticks_s = np.round(apart_s / COUNTER_TICK_S) * COUNTER_TICK_S
        aligned = (np.abs(apart_s - ticks_s) < _ALIGNED_S) & (ticks_s > 0)
        brief = aligned & (ticks_s < _BRIEF_TICKS * COUNTER_TICK_S)
        sampled_j = self._sampled_j * np.where(brief, ticks_s / np.maximum(apart_s, 1e-9), 1)
        lacking_s = (sampled_j - self._counted_j) / (level_w[1:] + 1e-9)
        off_by_tick = np.abs(np.abs(lacking_s) / COUNTER_TICK_S - 1) < _TICK_TOLERANCE
        # What a read may have lost says nothing of the counter's scale over longer times.
        lost_by_read = (lacking_s > READ_LOSS_S[0]) & (lacking_s < READ_LOSS_S[1])
        tests = steady & brief
        self.loses_at_reads = bool(2 * (tests & lost_by_read).sum() > tests.sum())
        steady = steady & ~(brief & (off_by_tick | lost_by_read)) & (not self.loses_at_reads)
        variance_j2 = (_TICK_ERROR * level_w[1:]) ** 2 * COUNTER_TICK_S * apart_s
        variance_j2 += np.where(brief, 0.0, tick_variance_j2(apart_s, level_w[:-1], level_w[1:]))
        if known:
            # A burst that both the sensor and utilisation missed would look like a higher scale.
            most_j = sampled_j * known.ratio * (1 + known.error + AGREEMENT)
            more = self._counted_j > most_j + _CLEAR_DEVIATIONS * np.sqrt(variance_j2)
            steady &= ~(more & (self._utilization_pct == 0))
        counted_j, sampled_j = self._counted_j[steady], sampled_j[steady]
        weights = sampled_j**2 / variance_j2[steady]
        return CounterEvidence(float(weights @ (counted_j / sampled_j)), float(weights.sum()))

    @property
    def _polling_share(self) -> float:
        """The share of the sampling variance that comes from polling late, or too seldom."""
        log, period_s = self.log, self.profile.period_s
        interval_s = max(float(np.ptp(log.time_s) / np.ptp(log.number)), period_s)
        return 2 * (log.jitter_s / interval_s) ** 2 + 1 - period_s / interval_s
