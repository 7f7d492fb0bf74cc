"""The one rule that weighs the energy counter against the samples, for every front end.

1. Where there are no samples, the counter gives the energy, unless it may have restarted.
2. Where the two contradict each other, the samples stand and the interval covers both.
3. Otherwise the counter gives a second estimate of the whole. If that is the better of the two,
   they are averaged with weights inverse to their variances.
4. The interval narrows only as far as the readings show that the counter has the samples' scale,
   and that it sees the power which a part-time sensor misses.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .arrays import Z95, range_swings
from .counter_check import CounterCheck, CounterEvidence, Gain
from .counter_comparison import AGREEMENT, CounterComparison
from .counter_estimate import Counted, counted_energy
from .counter_gaps import bridge_gaps
from .power_estimate import Estimate
from .sensor_profile import SensorProfile

_STEADY_PART = 0.02
"""Steady power takes this much of a correction, beside power that changes by all its range."""


class Weighed(NamedTuple):
    estimate: Estimate
    check: CounterCheck | None
    evidence: CounterEvidence
    """What these readings alone showed."""


def weigh_counter(
    estimate: Estimate,
    comparison: CounterComparison,
    earlier: CounterEvidence,
    other_edges: Sequence[tuple[float, bool]] = (),
) -> Weighed:
    """Apply the rule to an estimate that was made from the samples alone."""
    profile, window_s = comparison.profile, estimate.windows_s[0]
    bridged = bridge_gaps(estimate, comparison.log, comparison.counter, profile.mean_lag_s)
    check = comparison.check(float(np.nan_to_num(estimate.uncertainty_j[0])))
    if check is None:
        return Weighed(bridged, None, CounterEvidence())
    evidence = comparison.evidence(earlier, float(window_s[1]))
    known, measured = earlier + evidence, profile.counter_tick_s is not None
    gain = Gain(1.0, 0.0) if measured else known.gain
    apart_j = abs(check.counter_j - check.sampled_j)
    # Under a load with pauses, a sound counter should differ from a sensor that misses some.
    if not (check.agrees or (gain and gain.ratio == 1 and comparison.patchy.any())):
        return Weighed(_widened(estimate, apart_j, check), check, CounterEvidence())

    estimate = bridged
    check = replace(check, agrees=True, sees_more=measured or known.sees_more)
    # A counter that only adds up the readings is as late as they are. Step 4 covers a blind one's.
    lag_s = 0.0 if check.sees_more or comparison.blind else profile.memory_s
    counted = counted_energy(comparison, window_s, gain.ratio if gain else 1, lag_s, other_edges)
    if counted and not check.restarted and not np.isnan(estimate.corrected_w).any():
        estimate, weight = _average(estimate, counted, gain, comparison, check.sees_more)
        check = replace(check, weight=weight)
    if not check.weight and apart_j > comparison.slack_j:
        estimate = _widened(estimate, apart_j - comparison.slack_j, check)
    return Weighed(estimate, check, evidence)


def _widened(estimate: Estimate, apart_j: float, check: CounterCheck) -> Estimate:
    """Cover a difference, which may be one of scale, or all in a window briefer than the check."""
    energy_j = np.nan_to_num(estimate.energy_j)
    more_j = apart_j * energy_j / max(min(check.sampled_j, energy_j[0]), 1e-9)
    return replace(estimate, systematic_j=np.hypot(estimate.systematic_j, more_j))


def _average(
    estimate: Estimate,
    counted: Counted,
    gain: Gain | None,
    comparison: CounterComparison,
    sees_more: bool,
) -> tuple[Estimate, float]:
    """Steps 3 and 4: the weighted mean of the two estimates, and the counter's weight in it."""
    apart_j, alone_j2 = counted.energy_j - float(estimate.energy_j[0]), estimate.variance_j2[0]
    if gain is None:
        scale_j = max(abs(apart_j), AGREEMENT * counted.energy_j)
    else:
        scale_j = gain.error * counted.energy_j
    counter_j2, samples_j2 = counted.variance_j2 + (scale_j / Z95) ** 2, float(alone_j2)
    if comparison.blind:
        # What the sensor missed may put the samples further off than their scatter shows.
        explained_j2 = counted.variance_j2 if gain is None else counter_j2
        samples_j2 = max(samples_j2, apart_j**2 - Z95**2 * explained_j2)
    if counter_j2 >= samples_j2:
        return estimate, 0.0
    weight = samples_j2 / (samples_j2 + counter_j2)
    variance_j2 = weight**2 * counted.variance_j2 + (1 - weight) ** 2 * samples_j2
    trusted = sees_more or not comparison.blind
    if not trusted:  # so it may miss what the samples do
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
    """Put energy that the samples missed, or overstated, where the power was changing."""
    nodes_s, power_w = estimate.nodes_s, estimate.corrected_w
    first = np.searchsorted(nodes_s[1:], nodes_s[:-1] - profile.settle_s)
    stop = np.searchsorted(nodes_s[:-1], nodes_s[1:] + profile.settle_s)
    changing = range_swings(power_w, first, stop) / power_w.max() + _STEADY_PART
    # A dot product this long would wake BLAS threads, which then spin.
    shares_w = changing * power_w / (changing * estimate.pieces_j).sum()
    power_w = np.maximum(power_w + more_j * shares_w, 0)
    # Lifting a piece to zero must not change the total.
    power_w *= (estimate.energy_j[0] + more_j) / (power_w * estimate.spans_s).sum()
    return replace(estimate, corrected_w=power_w)
