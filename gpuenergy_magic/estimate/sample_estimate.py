"""Corrected power and its error, from one source's readings and one model of its sensor.

A part-time sensor averages over only a part of each period. What it may have missed is added here.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import Z95, Flags, Floats, range_maxima, running_total
from ..sensors.model_grid import SLACK_SHARE
from ..sensors.power_log import INTEGRATION_ERROR, PowerLog
from ..sensors.profile import SensorProfile
from .power_curve import PowerCurve
from .power_estimate import Estimate
from .step_fit import FitOptions

_MAX_CLOSE_EDGES = 6  # With more edges close together, their errors could bias the total.
_WORST_PERIOD_S = 0.1  # The published sensor that misses the most is a Quadro RTX 8000's...
_WORST_WINDOW_S = 0.02  # ...which sees only this much of each period.

# A restless load is one that changes faster than a part-time sensor can follow.
_CONTEXT_S = 5.0  # Readings this close to a window tell what kind of load it had.
_MOVE_W = 3.0  # A change between two readings is not noise if it is larger than this...
_MOVE_SHARE = 0.03  # ...and than this share of the power.
_SMOOTH_STEPS = 0.2  # A step over two updates has 1/4 of a sharp step's variance. A ramp has less.
_EDGE_PERIODS = 1.5  # An edge explains the changes this close to it, if no other edge is as close.
_RESTLESS_MOVES = 6  # A load is restless if this many changes have no edge to explain them...
_RESTLESS_SHARE = 0.15  # ...and they are this share of the readings.
# When the missed energy begins to average out. Chosen on simulated loads.
_AVERAGING_CYCLES = 4  # After this many slow cycles of the readings...
_LEAST_AVERAGING_PERIODS = 16  # ...within these bounds.
_MOST_AVERAGING_PERIODS = 100


def estimate_from_samples(
    log: PowerLog, profile: SensorProfile, windows_s: Floats, options: FitOptions
) -> Estimate:
    """Estimate windows, given as rows of (start, end). The first row is the whole."""
    estimate = _estimate(log, profile, windows_s, options)
    close = np.diff(np.unique(windows_s)) < 2 * profile.settle_s
    if options.max_blocks and close.sum() > _MAX_CLOSE_EDGES:
        return _scaled_to(estimate, _estimate(log, profile, windows_s[:1], options))
    return estimate


def _scaled_to(labelled: Estimate, whole: Estimate) -> Estimate:
    """Scale the phases to a total that was estimated without their edges.

    Labels that are slightly early on every step would otherwise bias the total.
    """
    if not labelled.energy_j[0] > 0:
        return labelled
    scale = float(whole.energy_j[0] / labelled.energy_j[0])
    widened_j2 = labelled.variance_j2 + np.nan_to_num((scale - 1) * labelled.energy_j / Z95) ** 2
    return replace(
        labelled,
        corrected_w=labelled.corrected_w * scale,
        variance_j2=np.where(labelled.is_whole, whole.variance_j2[0], widened_j2),
        missable_j2=whole.missable_j2,
        impossible=whole.impossible,
    )


def _estimate(
    log: PowerLog, profile: SensorProfile, windows_s: Floats, options: FitOptions
) -> Estimate:
    curve = PowerCurve(log, profile, windows_s, options)
    logged_j = log.total_at(log.logged_j, windows_s, profile.mean_lag_s)
    fitted = Estimate(
        windows_s=windows_s,
        nodes_s=curve.nodes_s,
        raw_w=log.reading_at(curve.nodes_s),
        corrected_w=curve.energy_j / curve.spans_s,
        highest_w=curve.peak_w,
        uncorrected_j=np.diff(logged_j)[:, 0],
        variance_j2=curve.edge_variance_j2(),
        systematic_j=np.zeros(len(windows_s)),
        read_s=log.time_s,
        blurred_s=profile.settle_s,
        impossible=curve.impossible,
    )
    mean_w = fitted.energy_j / np.maximum(fitted.known_s, 1e-9)
    missed = _missed(profile, log, windows_s, mean_w, options)
    variance_j2 = fitted.variance_j2 + fitted.sum_over_windows(curve.variance_j2)
    if not options.idle:
        variance_j2 = np.maximum(variance_j2, curve.least_variance_j2(mean_w))
    return replace(
        fitted,
        uncorrected_j=np.where(fitted.has_energy, fitted.uncorrected_j, np.nan),
        variance_j2=np.maximum(variance_j2, missed.least_j2) + missed.restless_j2,
        missable_j2=float(missed.unfitted_j2[0]),
        systematic_j=Z95 * INTEGRATION_ERROR * np.nan_to_num(fitted.energy_j),
        restless=bool(missed.restless_j2.any()),
    )


class _Missed(NamedTuple):
    """Each window's variance from power that a part-time sensor did not see."""

    restless_j2: Floats  # From a restless load. It adds to the fit's variance.
    least_j2: Floats  # From unseen steps and bursts. The fit's variance is raised to it.
    unfitted_j2: Floats  # All that a plain sum of the readings, which knows no edges, may miss.


def _missed(
    profile: SensorProfile, log: PowerLog, windows_s: Floats, mean_w: Floats, options: FitOptions
) -> _Missed:
    hidden_work = options.busy == "hidden"
    if profile.cautious and hidden_work:  # Flat readings do not show their period.
        profile = replace(
            profile, kind="part_time", period_s=_WORST_PERIOD_S, response_s=_WORST_WINDOW_S
        )
    if profile.kind != "part_time" or options.idle or len(log.time_s) < 2:
        return _Missed(*np.zeros((3, len(windows_s))))
    edges_s = np.union1d(np.setdiff1d(windows_s, options.cuts_s), options.other_edges_s)
    restless_j2 = (_restless_j(profile, log, windows_s, mean_w, edges_s) / Z95) ** 2
    headroom_w = np.nan_to_num(np.maximum(options.ceiling_w - mean_w, 0))
    burst_j2 = (_unseen_burst_s(profile, windows_s, hidden_work) * headroom_w / Z95) ** 2
    inside_j2, at_edges_j2 = _unseen_steps_j2(profile, log, windows_s)
    return _Missed(
        restless_j2,
        np.maximum(burst_j2, inside_j2 + SLACK_SHARE * at_edges_j2),
        restless_j2 + np.maximum(burst_j2, inside_j2 + at_edges_j2),
    )


def _restless_j(
    profile: SensorProfile, log: PowerLog, windows_s: Floats, mean_w: Floats, edges_s: Floats
) -> Floats:
    """Return half a 95% interval for the missed energy of a restless load, and 0 for other loads.

    A load that repeats near the sensor's period makes the readings wander slowly between its
    extremes. So the sign of a restless load is many changes near the window, fast or slow.
    """
    time_s, power_w = log.time_s, log.power_w
    first = np.searchsorted(time_s, windows_s[:, 0] - _CONTEXT_S).clip(max=len(time_s) - 1)
    stop = np.searchsorted(time_s, windows_s[:, 1] + _CONTEXT_S)
    last = np.maximum(stop - 1, first)
    readings = last - first

    def count_near_windows(flags: Flags | Floats) -> Floats:
        totals = running_total(flags.astype(float))
        counts: Floats = totals[last] - totals[first]
        return counts

    moved = np.abs(np.diff(power_w)) > np.maximum(_MOVE_W, _MOVE_SHARE * power_w[1:])
    unexplained = moved * _far_from_edges(profile, time_s[1:], edges_s)
    moves = count_near_windows(unexplained * _moving_share(log))
    restless = (moves >= _RESTLESS_MOVES) & (moves >= _RESTLESS_SHARE * readings)
    # The readings cross their mean twice in each cycle.
    crossings = count_near_windows(np.diff(power_w > np.nan_to_num(mean_w[0])))
    periods = _AVERAGING_CYCLES * 2 * readings / np.maximum(crossings, 1)
    periods = periods.clip(_LEAST_AVERAGING_PERIODS, _MOST_AVERAGING_PERIODS)
    # The error grows with the duration until it begins to average out, and then with its root.
    duration_s = windows_s[:, 1] - windows_s[:, 0]
    exposed_s = np.minimum(duration_s, np.sqrt(duration_s * periods * profile.period_s))
    unseen_share = max(1 - profile.response_s / profile.period_s, 0)
    high_w, low_w = range_maxima(log.peak_w, first, stop), -range_maxima(-power_w, first, stop)
    worst_w = np.fmax(high_w - mean_w, mean_w - low_w)
    unseen_j: Floats = np.nan_to_num(np.where(restless, unseen_share * exposed_s * worst_w, 0.0))
    return unseen_j


def _moving_share(log: PowerLog) -> Floats:
    """Estimate what share of the updates moved, between each two readings that differ.

    It is 1 unless readings were thinned. One step among many dropped updates is no restless load.
    """
    updates = np.maximum(np.diff(log.number), 1)
    swing_w = log.peak_w[1:] - np.minimum(log.power_w[1:], log.power_w[:-1])
    # A lone step of that size adds this much to the sampling variance.
    step_j2 = (swing_w * np.diff(log.time_s) / updates) ** 2 / 3
    steps = np.diff(log.sampling_j2) / np.where(step_j2 > 0, step_j2, np.inf)
    share: Floats = np.where(steps < _SMOOTH_STEPS, 1.0, np.clip(steps, 1, updates) / updates)
    return share


def _far_from_edges(profile: SensorProfile, time_s: Floats, edges_s: Floats) -> Flags:
    """Return at which times no edge can explain a change in the readings."""
    reach_s = _EDGE_PERIODS * profile.period_s
    # One window's end and the next one's start are one edge. Crowded edges explain nothing.
    edges_s = edges_s[np.diff(edges_s, prepend=-np.inf) > profile.response_s]
    apart = np.diff(edges_s, prepend=-np.inf, append=np.inf) > reach_s
    edges_s = np.append(-np.inf, edges_s[apart[:-1] & apart[1:]])
    since_s = time_s - edges_s[np.searchsorted(edges_s, time_s) - 1]
    return since_s > reach_s + profile.memory_s


def _unseen_burst_s(profile: SensorProfile, windows_s: Floats, hidden_work: bool) -> Floats:
    """Return the longest burst in each window that the sensor may have partly or wholly missed.

    That can happen in any window shorter than a period, and has happened if there was hidden work.
    """
    duration_s = windows_s[:, 1] - windows_s[:, 0]
    unseen_s = max(profile.period_s - profile.response_s, profile.response_s)
    exposed_s: Floats = duration_s * np.clip((profile.period_s - duration_s) / unseen_s, 0, 1)
    return np.minimum(duration_s, unseen_s) if hidden_work else exposed_s


def _unseen_steps_j2(
    profile: SensorProfile, log: PowerLog, windows_s: Floats
) -> tuple[Floats, Floats]:
    """Return the variance from the unseen times of steps: inside each window, and at its edges."""
    unseen_s = max(profile.period_s - profile.response_s, 0)
    totals_j2 = running_total((np.diff(log.power_w) * unseen_s) ** 2 / 12)
    first, stop = np.searchsorted(log.time_s - profile.mean_lag_s, windows_s.T)
    inside_j2 = totals_j2.take(stop - 1, mode="clip") - totals_j2.take(first, mode="clip")
    all_j2 = totals_j2.take(stop, mode="clip") - totals_j2.take(first - 1, mode="clip")
    inside_j2 = np.maximum(inside_j2, 0)
    return inside_j2, all_j2 - inside_j2
