"""The one rule that weighs the energy counter against the samples, for every front end.

1. Where there are no samples, the counter gives the energy, unless it may have restarted.
2. Where the two contradict each other, the samples stand and the interval covers both.
3. Otherwise the counter gives a second estimate of the whole. If that is the better of the two,
   they are averaged with weights inverse to their variances.
4. The interval narrows only as far as the readings show that the counter has the samples' scale,
   and that it sees the power which a part-time sensor misses.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ..arrays import Z95, Floats, between, integral_at, range_swings, rows_at, runs_of
from ..devices.protocol import COUNTER_LAG_S, COUNTER_TICK_S
from ..sensors.evidence import CounterEvidence
from ..sensors.power_log import INTEGRATION_ERROR, PowerLog
from ..sensors.profile import SensorProfile
from .counter import (
    AGREEMENT,
    CounterCheck,
    CounterComparison,
    CounterLog,
    Gain,
    gain_of,
    tick_variance_j2,
)
from .power_estimate import Estimate

_STEADY_WEIGHT = 0.02  # Steady power's weight in a correction. Power that swings fully has 1.

# Filling gaps.
_REACH_SHARE = 0.1  # The counter's mean power holds beyond its reads for this share of their span.
_LEAST_REACH_S = 0.3
_MOST_REACH_S = 2.0
_BESIDE_GAP_S = 0.3  # A reading this close to the end of a gap gives the power just outside it.
_SHORTEST_PIECE_S = 1.0  # Over less time, the ticks would show as false steps in a filled gap.

# The counter's estimate of the whole window.
_EARLY_READ_S = 0.01  # A read this soon after the start holds none of the work.
_FIRST_POLL_S = 0.025  # The first poll follows that read, and shows power from before the start.
_LATE_READING_S = 0.05  # A reading may show the work this much later than its profile allows.
_CONTEXT_S = 0.25  # Readings this close to a span tell whether power was steady in it.
_REST_REACH_S = 2.0  # The lowest reading this close to an edge is the power of an unseen pause.
_LEVEL_ERROR = 0.02  # The deviation of the power beside a window, as a few readings give it.
_LOSSY_SHARE = 0.025  # A counter whose scale is known no better may lose energy at a read...
_READ_LOSS_S = 0.013  # ...as much as an RTX 3080 Ti draws in this time.
_LONG_WINDOW_S = 1.0  # Over this time, the slowest sensor has had two readings.
_READ_STALL_S = 0.002
"""A read while power rises costs an H100's counter this much of the step, give or take as much."""
_STEP_TIMING_S = 0.005
"""An H100's counter adds up samples too, so each change in power gives it an error of the change
times this. From its differences with the buffer under quickly changing loads."""


class _CountedEnergy(NamedTuple):
    energy_j: float
    variance_j2: float  # Without the error of the counter's scale.


def weigh_counter(
    estimate: Estimate, comparison: CounterComparison, earlier: CounterEvidence
) -> tuple[Estimate, CounterCheck | None, CounterEvidence]:
    """Apply the rule to an estimate from the samples. The evidence returned omits `earlier`."""
    profile, window_s = comparison.profile, estimate.windows_s[0]
    bridged = bridge_gaps(estimate, comparison.log, comparison.counter, profile.mean_lag_s)
    check = comparison.check(float(np.nan_to_num(estimate.uncertainty_j[0])))
    if check is None or (check.agrees and comparison.is_held):
        return bridged, check, CounterEvidence()
    evidence = comparison.evidence(earlier, float(window_s[1]))
    known, measured = earlier + evidence, profile.counter_tick_s is not None
    gain = Gain(1.0, 0.0) if measured else _learnt_gain(known, comparison, check, window_s)
    apart_j = abs(check.counter_j - check.sampled_j)
    # Under a load with pauses, a sound counter should differ from a sensor that misses some.
    may_differ = gain and gain.ratio == 1 and comparison.missed_pauses.any()
    if not (check.agrees or may_differ):
        return _widened(estimate, apart_j, check), check, CounterEvidence()

    estimate = bridged
    check = replace(check, agrees=True, sees_more=measured or known.sees_more)
    counted = _counted_energy(comparison, window_s, gain, check.sees_more)
    if counted and not check.restarted and not np.isnan(estimate.corrected_w).any():
        estimate, weight = _average(estimate, counted, gain, comparison, check.sees_more)
        check = replace(check, weight=weight)
    if not check.weight and apart_j > comparison.slack_j:
        estimate = _widened(estimate, apart_j - comparison.slack_j, check)
    return estimate, check, evidence


def _learnt_gain(
    known: CounterEvidence, comparison: CounterComparison, check: CounterCheck, window_s: Floats
) -> Gain | None:
    """Return the counter's scale, or None if it is unknown or may be a loss at each read."""
    gain = None if comparison.loses_at_reads else gain_of(known)
    if gain is None or gain.ratio >= 1:
        return gain
    # Such a loss looks like a low scale in brief intervals, but not over a long window.
    nearer_the_samples = check.counter_j > (1 + gain.ratio) / 2 * check.sampled_j
    return None if nearer_the_samples and np.ptp(window_s) > _LONG_WINDOW_S else gain


def _widened(estimate: Estimate, apart_j: float, check: CounterCheck) -> Estimate:
    """Widen the intervals to cover a difference between the counter and the samples.

    The difference may be one of scale. If the whole is shorter than the span that was checked, all
    of the difference may lie in the whole.
    """
    energy_j = np.nan_to_num(estimate.energy_j)
    more_j = apart_j * energy_j / max(min(check.sampled_j, energy_j[0]), 1e-9)
    return replace(estimate, systematic_j=np.hypot(estimate.systematic_j, more_j))


def _average(
    estimate: Estimate,
    counted: _CountedEnergy,
    gain: Gain | None,
    comparison: CounterComparison,
    sees_more: bool,
) -> tuple[Estimate, float]:
    """Return the weighted mean of the two estimates, and the counter's weight (steps 3 and 4)."""
    apart_j, alone_j2 = counted.energy_j - float(estimate.energy_j[0]), estimate.variance_j2[0]
    if gain is None:
        scale_j = max(abs(apart_j), AGREEMENT * counted.energy_j)
    else:
        scale_j = gain.error * counted.energy_j
    counter_j2, samples_j2 = counted.variance_j2 + (scale_j / Z95) ** 2, float(alone_j2)
    if comparison.misses_power:
        # What the sensor missed may put the samples further off than their scatter shows.
        explained_j2 = counted.variance_j2 if gain is None else counter_j2
        samples_j2 = max(samples_j2, apart_j**2 - Z95**2 * explained_j2)
    if counter_j2 >= samples_j2:
        return estimate, 0.0
    weight = samples_j2 / (samples_j2 + counter_j2)
    variance_j2 = weight**2 * counted.variance_j2 + (1 - weight) ** 2 * samples_j2
    trusted = sees_more or not comparison.misses_power
    if not trusted:  # The counter may miss the same power as the samples.
        moved_j2 = (weight * apart_j / Z95) ** 2
        variance_j2 = min(variance_j2 + estimate.missable_j2, max(alone_j2, moved_j2, variance_j2))
    estimate = _with_more_energy(estimate, weight * apart_j, comparison.profile)
    systematic_j = np.hypot(estimate.systematic_j[0], weight * scale_j)
    narrowed = replace(
        estimate,
        variance_j2=np.where(estimate.is_whole, variance_j2, estimate.variance_j2),
        systematic_j=np.where(estimate.is_whole, systematic_j, estimate.systematic_j),
        restless=estimate.restless and not (trusted and estimate.is_whole.all()),
    )
    return narrowed, weight


def _with_more_energy(estimate: Estimate, more_j: float, profile: SensorProfile) -> Estimate:
    """Add energy that the samples missed (or remove some), mostly where the power was changing."""
    nodes_s, power_w = estimate.nodes_s, estimate.corrected_w
    first = np.searchsorted(nodes_s[1:], nodes_s[:-1] - profile.settle_s)
    stop = np.searchsorted(nodes_s[:-1], nodes_s[1:] + profile.settle_s)
    weights = range_swings(power_w, first, stop) / power_w.max() + _STEADY_WEIGHT
    # A dot product this long would wake BLAS threads, which then spin.
    watts_per_joule = weights * power_w / (weights * estimate.pieces_j).sum()
    power_w = np.maximum(power_w + more_j * watts_per_joule, 0)
    # Lifting a piece to zero must not change the total.
    power_w *= (estimate.energy_j[0] + more_j) / (power_w * estimate.spans_s).sum()
    return replace(estimate, corrected_w=power_w)


def _counted_energy(
    comparison: CounterComparison, window_s: Floats, gain: Gain | None, sees_more: bool
) -> _CountedEnergy | None:
    """Return the counter's rise, minus the energy between its reads and the window's edges.

    Return None if no two reads serve.
    """
    log, counter, (start_s, end_s) = comparison.log, comparison.counter, window_s
    # A counter that only adds up the readings is as late as they are. A sensor that misses power
    # needs the counter too much to assume that, so there the reads must show it.
    lag_s = 0.0 if sees_more or comparison.misses_power else comparison.profile.memory_s
    first, start_w, start_error_w = _read_for_edge(comparison, start_s, "start", lag_s)
    last, end_w, end_error_w = _read_for_edge(comparison, end_s, "end", lag_s)
    if first >= last or not counter.unbroken(first, last):
        return None
    first_s, last_s = counter.time_s[[first, last]]
    rise_j = float(counter.energy_j[last] - counter.energy_j[first]) / (gain.ratio if gain else 1)
    if not sees_more and comparison.is_late_sum(rise_j, first, last, end_s):
        return None
    levels_w, errors_w = np.array([start_w, end_w]), np.array([start_error_w, end_error_w])
    if comparison.misses_power:
        # Of another measurement between a read and its edge, the sensor may have seen only the
        # work, or only the pauses.
        earliest_s, middle_s = first_s - COUNTER_TICK_S - COUNTER_LAG_S, window_s.mean()
        has_neighbour = [
            any(
                earliest_s < time_s < middle_s and not began
                for time_s, began in comparison.other_edges
            ),
            any(middle_s < time_s < last_s and began for time_s, began in comparison.other_edges),
        ]
        mean_w = rise_j / (last_s - first_s)
        errors_w = np.where(has_neighbour, np.maximum(errors_w, mean_w / 2), errors_w)
        levels_w = np.where(has_neighbour, mean_w, levels_w)
    away_s = window_s - counter.counted_s[[first, last]]
    energy_j = rise_j + levels_w[1] * away_s[1] - levels_w[0] * away_s[0]
    duration_s = end_s - start_s
    if comparison.profile.counter_tick_s and 0 < first_s - start_s < _EARLY_READ_S < duration_s:
        energy_j += _READ_STALL_S * max(energy_j / duration_s - levels_w[0], 0)

    errors_j = errors_w * np.abs(away_s).clip(min=max(COUNTER_TICK_S / 2, lag_s))
    swing_w = np.ptp(log.power_w)
    changes_w = np.diff(log.power_w[between(log.time_s, first_s, last_s)])
    beyond_edges_w2 = max((changes_w**2).sum() - 2 * swing_w**2, 0)
    variance_j2 = (
        errors_j @ errors_j
        + (_READ_STALL_S * swing_w) ** 2
        + _STEP_TIMING_S**2 * beyond_edges_w2
        + tick_variance_j2(last_s - first_s, levels_w[0], levels_w[1])
    )
    if gain and gain.error > _LOSSY_SHARE:
        variance_j2 += (_READ_LOSS_S * log.peak_w.max() / Z95) ** 2
    return _CountedEnergy(float(energy_j), float(variance_j2)) if energy_j > 0 else None


def _read_for_edge(
    comparison: CounterComparison, edge_s: float, side: Literal["start", "end"], lag_s: float
) -> tuple[int, float, float]:
    """Return the best read for an edge, the power between the two, and that power's error."""
    log, profile, read_s = comparison.log, comparison.profile, comparison.counter.time_s
    # A clear read holds none of the work, or all of it. Then only power outside must be judged.
    if side == "start":
        clear = read_s <= edge_s + _EARLY_READ_S
        outside = log.time_s <= edge_s + _EARLY_READ_S
        outside[0] |= log.time_s[0] <= edge_s + _FIRST_POLL_S
    else:
        clear = read_s >= edge_s + COUNTER_TICK_S + COUNTER_LAG_S + lag_s
        late_s = min(2 * profile.timing_error_s, _LATE_READING_S)
        outside = log.time_s >= edge_s + profile.memory_s + late_s
    # The nearest read wins, but a clear one may be `_CONTEXT_S` further away.
    read = int((np.abs(read_s - edge_s) - _CONTEXT_S * clear).argmin())
    earlier_s, later_s = sorted((edge_s, float(comparison.counter.counted_s[read])))
    reach_s = max(_CONTEXT_S, profile.period_s)
    near = (log.time_s > earlier_s - reach_s) & (log.time_s < later_s + profile.memory_s + reach_s)
    away_s = np.abs(log.time_s - edge_s)
    if clear[read] and (near & outside).any():
        readings_w = log.power_w[near & outside]
        # Work just outside the window may have had pauses that the sensor did not see.
        lowest_w = log.power_w[away_s < _REST_REACH_S].min(initial=readings_w.min())
        level_w = float(readings_w.mean())
    else:
        near[away_s.argmin()] = True
        readings_w = log.power_w[near]
        lowest_w = readings_w.min()
        between_s = np.linspace(earlier_s, later_s, 5) + profile.mean_lag_s
        level_w = float(np.interp(between_s, log.time_s, log.power_w).mean())
    return read, level_w, float(np.hypot((readings_w.max() - lowest_w) / 2, _LEVEL_ERROR * level_w))


def bridge_gaps(
    estimate: Estimate, log: PowerLog, counter: CounterLog, lag_s: float = 0.0
) -> Estimate:
    """Fill each span of unknown power with what the counter adds to the samples (step 1).

    `lag_s` is the mean lag of the sensor behind the log.
    """
    for gap_s in estimate.nodes_s[runs_of(np.isnan(estimate.corrected_w))]:
        reads = _reads_across(counter, *gap_s)
        if reads and (power_w := _gap_power_w(log, counter, reads, gap_s, lag_s)) is not None:
            estimate = _filled(estimate, log, gap_s, counter.counted_s[reads], power_w)
    return estimate


def _reads_across(counter: CounterLog, start_s: float, end_s: float) -> list[int]:
    """Return the reads on either side of a gap and some within it, or none if they cannot serve."""
    read_s = counter.time_s
    if len(read_s) < 2:
        return []
    reach_s = np.clip(_REACH_SHARE * np.ptp(read_s), _LEAST_REACH_S, _MOST_REACH_S)
    if read_s[0] > start_s + reach_s or read_s[-1] < end_s - reach_s:
        return []
    first = int(rows_at(read_s, start_s + COUNTER_TICK_S))
    last = min(max(int(np.searchsorted(read_s, end_s)), first + 1), len(read_s) - 1)
    if first >= last or not counter.unbroken(first, last):
        return []
    reads = [first]
    for read in range(first + 1, last):
        room_s = min(read_s[read] - max(read_s[reads[-1]], start_s), end_s - read_s[read])
        if room_s > _SHORTEST_PIECE_S:
            reads.append(read)
    return [*reads, last]


def _gap_power_w(
    log: PowerLog, counter: CounterLog, reads: list[int], gap_s: Floats, lag_s: float
) -> Floats | None:
    """Return a gap's mean power between each two reads, or None if the reads are implausible."""
    counted_s = counter.counted_s[reads]
    rise_j, unseen_s, lowest_w = np.diff(counter.energy_j[reads]), np.diff(counted_s), 0.0
    if len(log.time_s):
        rise_j -= np.diff(np.interp(counted_s, log.time_s, log.area_j))
        unseen_s, lowest_w = _unseen_s(log, counted_s), float(log.power_w.min())
        # The reads may reach past the window, where the power need not be the gap's.
        before_s, _, after_s = _unseen_s(
            log, np.array([counted_s[0], *gap_s + lag_s, counted_s[-1]])
        )
        for side, outside_s in ((0, before_s), (-1, after_s)):
            away_s = np.abs(log.time_s - gap_s[side])
            if max(outside_s, away_s.min()) < _BESIDE_GAP_S and 0 < outside_s < unseen_s[side] / 2:
                rise_j[side] -= outside_s * log.power_w[away_s.argmin()]
                unseen_s[side] -= outside_s
    # Under half the lowest reading, the counter has restarted or stood still.
    plausible = (unseen_s > 0).all() and (rise_j > unseen_s * lowest_w / 2).all()
    return rise_j / unseen_s if plausible else None


def _unseen_s(log: PowerLog, times_s: Floats) -> Floats:
    """Return how much of the time between each two of `times_s` has no readings."""
    beyond_s = times_s - times_s.clip(log.time_s[0], log.time_s[-1])
    unseen_s: Floats = np.diff(beyond_s + np.interp(times_s, log.time_s, log.missing_s))
    return unseen_s


def _filled(
    estimate: Estimate, log: PowerLog, gap_s: Floats, known_at_s: Floats, power_w: Floats
) -> Estimate:
    """Fill a gap with the power between some times at which the energy is known. Add the errors."""
    bounds_s = np.concatenate([gap_s[:1], known_at_s[1:-1], gap_s[1:]])
    # With samples between a read and the gap, the energy is known up to the gap.
    if (log.time_s[:1] < gap_s[0]).any():
        known_at_s[0] = max(known_at_s[0], gap_s[0])
    if (log.time_s[-1:] > gap_s[1]).any():
        known_at_s[-1] = min(known_at_s[-1], gap_s[1])
    estimate = estimate.split_at(bounds_s)
    pieces = between(estimate.nodes_s, bounds_s[0], bounds_s[-1])
    corrected_w = estimate.corrected_w.copy()
    corrected_w[pieces] = power_w[rows_at(bounds_s, estimate.nodes_s[pieces])]

    # The counter says nothing of how energy divides between two of its reads.
    highest_w = max(float(power_w.max()), float(log.peak_w.max(initial=0)))
    edges_s = estimate.windows_s.clip(bounds_s[0], bounds_s[-1])
    after = np.searchsorted(known_at_s, edges_s).clip(1, len(known_at_s) - 1)
    away_s = np.minimum(abs(edges_s - known_at_s[after - 1]), abs(edges_s - known_at_s[after]))
    edges_j2 = highest_w**2 * ((away_s / 2) ** 2 + COUNTER_TICK_S**2 / 12).sum(axis=1)
    inside_j = np.diff(integral_at(bounds_s, power_w, edges_s))
    return replace(
        estimate,
        corrected_w=corrected_w,
        variance_j2=estimate.variance_j2 + edges_j2 * (edges_s[:, 1] > edges_s[:, 0]),
        systematic_j=estimate.systematic_j + Z95 * INTEGRATION_ERROR * inside_j[:, 0],
        bridged_s=estimate.bridged_s + float(np.ptp(bounds_s)),
    )
