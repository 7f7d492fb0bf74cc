"""The one rule that weighs the energy counter against the samples, for every front end.

1. Where there are no samples, the counter gives the energy, unless it may have restarted.
2. Where the two contradict each other, the samples stand and the interval covers both.
3. Otherwise the counter gives a second estimate of the whole: its rise between the reads nearest
   to the edges, less the energy between those reads and the edges. If that is the better of the
   two, they are averaged with weights inverse to their variances.
4. The interval narrows only as far as the readings show that the counter has the samples' scale,
   and that it sees the power which a part-time sensor misses.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..meters.protocol import COUNTER_LAG_S, COUNTER_TICK_S
from .arrays import Z95, range_swings
from .counter_check import AGREEMENT, CounterCheck, CounterComparison, CounterEvidence, Gain
from .counter_gaps import bridge_gaps
from .counter_log import CounterLog, tick_variance_j2
from .power_estimate import Estimate
from .power_log import PowerLog
from .sensor_profile import SensorProfile

_EARLY_READ_S = 0.01
"""A read this soon after a window's start is taken to hold none of its work."""
_FIRST_POLL_S = 0.025
"""The first poll follows that read, and most likely returns an update from before the start."""
_LATE_S = 0.05
"""A reading may still show the work this long after its profile says that it cannot."""
_READ_STALL_S = 0.002
"""A read while power rises costs an H100's counter this much of the step, give or take as much."""
_REST_REACH_S = 2.0
"""The lowest reading this close to an edge is what the GPU may have drawn in an unseen pause."""
_CONTEXT_S = 0.25
"""Readings this close to a stretch tell whether power was steady in it."""
_LEVEL_ERROR = 0.02
"""How well a few steady readings give the power beside a window, as a standard deviation."""


class Weighed(NamedTuple):
    estimate: Estimate
    check: CounterCheck | None
    evidence: CounterEvidence
    """What these readings alone showed."""


def weigh_counter(
    estimate: Estimate,
    log: PowerLog,
    profile: SensorProfile,
    counter: CounterLog,
    earlier: CounterEvidence,
    blind: bool,
) -> Weighed:
    """Apply the rule to an estimate that was made from the samples alone.

    `blind` says that the sensor may miss some of the power between its updates.
    """
    if len(counter.time_s) < 2:
        return Weighed(estimate, None, CounterEvidence())
    bridged = bridge_gaps(estimate, log, counter, profile.mean_lag_s)
    if len(log.time_s) < 2:
        return Weighed(bridged, None, CounterEvidence())
    comparison = CounterComparison(log, counter, profile)
    check = comparison.check(float(np.nan_to_num(estimate.uncertainty_j[0])))
    if check is None:
        return Weighed(bridged, None, CounterEvidence())
    apart_j = abs(check.counter_j - check.sampled_j)
    if not check.agrees:
        return Weighed(_widened(estimate, apart_j / check.sampled_j), check, CounterEvidence())

    estimate = bridged
    evidence = comparison.evidence(earlier, float(estimate.windows_s[0, 1]) if blind else -np.inf)
    known, measured = earlier + evidence, profile.counter_tick_s is not None
    check = replace(check, sees_more=measured or known.sees_more)
    if not check.restarted:
        gain = Gain(1.0, 0.0) if measured else known.gain
        scaled = replace(counter, energy_j=counter.energy_j / gain.ratio) if gain else counter
        # A counter that only adds up the sensor's readings is as late as they are.
        lag_s = 0.0 if check.sees_more else profile.memory_s
        edges = [_counter_at(estimate, log, profile, scaled, side, lag_s) for side in (0, 1)]
        averaged, weight = _average(estimate, log, profile, counter, edges, gain, blind)
        if blind and not check.sees_more:  # so the counter may miss the same power
            moved_j2 = (
                (averaged.energy_j[0] - estimate.energy_j[0]) / Z95
            ) ** 2 * estimate.is_whole
            estimate = replace(
                estimate,
                corrected_w=averaged.corrected_w,
                variance_j2=np.maximum(estimate.variance_j2, moved_j2),
            )
        else:
            estimate = averaged
        check = replace(check, weight=weight)
    if not check.weight and apart_j > comparison.slack_j:
        estimate = _widened(estimate, (apart_j - comparison.slack_j) / check.sampled_j)
    return Weighed(estimate, check, evidence)


def _widened(estimate: Estimate, share: float) -> Estimate:
    more_j = share * np.nan_to_num(estimate.energy_j)
    return replace(estimate, systematic_j=np.hypot(estimate.systematic_j, more_j))


class _Edge(NamedTuple):
    """The counter's value as it would have been at an edge of the window."""

    read: int
    energy_j: float
    variance_j2: float
    level_w: float
    """The power at the read."""


def _average(
    estimate: Estimate,
    log: PowerLog,
    profile: SensorProfile,
    counter: CounterLog,
    edges: Sequence[_Edge],
    gain: Gain | None,
    blind: bool,
) -> tuple[Estimate, float]:
    """Step 3: the weighted mean of the two estimates, and the counter's weight in it."""
    start, end = edges
    complete = not np.isnan(estimate.corrected_w).any()
    if not (complete and start.read < end.read and counter.unbroken(start.read, end.read)):
        return estimate, 0.0
    counted_j, sampled_j = end.energy_j - start.energy_j, float(estimate.energy_j[0])
    read_s, (start_s, end_s) = counter.time_s[[start.read, end.read]], estimate.windows_s[0]
    if profile.counter_tick_s and 0 < read_s[0] - start_s < _EARLY_READ_S < end_s - start_s:
        counted_j += _READ_STALL_S * max(counted_j / (end_s - start_s) - start.level_w, 0)
    ticks_j2 = tick_variance_j2(np.diff(read_s), np.array(start.level_w), np.array(end.level_w))
    stall_j = _READ_STALL_S * float(np.ptp(log.power_w))
    random_j2 = start.variance_j2 + end.variance_j2 + float(ticks_j2[0]) + stall_j**2
    if gain is None:
        scale_j = max(abs(counted_j - sampled_j), AGREEMENT * counted_j)
    else:
        scale_j = gain.error * counted_j
    counter_j2, samples_j2 = random_j2 + (scale_j / Z95) ** 2, float(estimate.variance_j2[0])
    if gain is not None and blind:
        # A load in step with the sensor puts the samples further off than their scatter shows.
        samples_j2 = max(samples_j2, (counted_j - sampled_j) ** 2 - Z95**2 * counter_j2)
    if counted_j <= 0 or counter_j2 >= samples_j2:
        return estimate, 0.0
    weight = samples_j2 / (samples_j2 + counter_j2)
    estimate = _with_more_energy(estimate, weight * (counted_j - sampled_j), profile)
    variance_j2 = weight**2 * random_j2 + (1 - weight) ** 2 * samples_j2
    systematic_j = np.hypot(estimate.systematic_j[0], weight * scale_j)
    narrowed = replace(
        estimate,
        variance_j2=np.where(estimate.is_whole, variance_j2, estimate.variance_j2),
        systematic_j=np.where(estimate.is_whole, systematic_j, estimate.systematic_j),
        restless=estimate.restless and not estimate.is_whole.all(),
    )
    return narrowed, weight


def _counter_at(
    estimate: Estimate,
    log: PowerLog,
    profile: SensorProfile,
    counter: CounterLog,
    side: int,
    lag_s: float,
) -> _Edge:
    """Carry the best read to the window's start (side 0) or end (side 1), along the samples.

    `lag_s` is how long energy may take to reach the counter.
    """
    edge_s, read_s = float(estimate.windows_s[0, side]), counter.time_s
    # A read that holds none of the work, or all of it, leaves only power outside to be judged.
    if side == 0:
        clear = read_s <= edge_s + _EARLY_READ_S
        outside = log.time_s <= edge_s + _EARLY_READ_S
        outside[0] |= log.time_s[0] <= edge_s + _FIRST_POLL_S
    else:
        clear = read_s >= edge_s + COUNTER_TICK_S + COUNTER_LAG_S + lag_s
        outside = log.time_s >= edge_s + profile.memory_s + min(2 * profile.timing_error_s, _LATE_S)
    read = int((np.abs(read_s - edge_s) - _CONTEXT_S * clear).argmin())
    counted_s = float(counter.counted_s[read])
    earlier_s, later_s = sorted((edge_s, counted_s))
    near = (log.time_s > earlier_s - _CONTEXT_S) & (
        log.time_s < later_s + profile.memory_s + _CONTEXT_S
    )
    if clear[read] and (near & outside).any():
        readings_w = log.power_w[near & outside]
        # Work just outside the window may have had pauses that the sensor did not see.
        lowest_w = float(
            log.power_w[np.abs(log.time_s - edge_s) < _REST_REACH_S].min(initial=np.inf)
        )
        swing_w = float(readings_w.max()) - min(lowest_w, float(readings_w.min()))
    else:
        near[np.abs(log.time_s - edge_s).argmin()] = True
        readings_w = log.power_w[near]
        swing_w = float(np.ptp(readings_w))
    level_w = float(readings_w.mean())
    error_w = np.hypot(swing_w / 2, _LEVEL_ERROR * level_w)
    return _Edge(
        read,
        float(counter.energy_j[read]) + level_w * (edge_s - counted_s),
        float(error_w * max(later_s - earlier_s, COUNTER_TICK_S / 2, lag_s)) ** 2,
        level_w,
    )


def _with_more_energy(estimate: Estimate, more_j: float, profile: SensorProfile) -> Estimate:
    """Put energy that the samples missed, or overstated, where the power was changing."""
    nodes_s, power_w = estimate.nodes_s, estimate.corrected_w
    first = np.searchsorted(nodes_s[1:], nodes_s[:-1] - profile.settle_s)
    stop = np.searchsorted(nodes_s[:-1], nodes_s[1:] + profile.settle_s)
    changing = range_swings(power_w, first, stop) / power_w.max() + _LEVEL_ERROR
    # A dot product this long would wake BLAS threads, which then spin.
    shares_w = changing * power_w / (changing * estimate.pieces_j).sum()
    power_w = np.maximum(power_w + more_j * shares_w, 0)
    # Lifting a piece to zero must not change the total.
    power_w *= (estimate.energy_j[0] + more_j) / (power_w * estimate.spans_s).sum()
    return replace(estimate, corrected_w=power_w)
