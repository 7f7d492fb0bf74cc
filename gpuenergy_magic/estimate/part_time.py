"""How much energy a sensor that watches only part of each period may have missed."""

import numpy as np

from .arrays import Floats, range_maxima, running_total
from .power_log import PowerLog
from .sensor_belief import SLACK_SHARE
from .sensor_profile import SensorProfile

_CONTEXT_S = 5.0
"""Readings this close to a window tell what kind of load it had."""
_MOVE_W, _MOVE_SHARE = 3.0, 0.03
"""A change between two readings that is more than both of these is not noise."""
_LEAST_MOVES, _LEAST_MOVING_SHARE = 6, 0.15
"""A load is restless if this many of the readings move. A lone burst moves two to four."""
_BEAT_PERIODS = 100
"""Over more updates than this, the misses begin to average out. Chosen on simulated loads."""


def unseen_energy_j(
    profile: SensorProfile, log: PowerLog, windows_s: Floats, mean_w: Floats
) -> Floats:
    """Half a 95% interval for what was missed in each window. It is zero under a steady load.

    A load that repeats near the sensor's period makes the readings wander slowly between its
    extremes. So what gives it away is many changes close to the window, of any speed.
    """
    time_s, power_w = log.time_s, log.power_w
    if profile.kind != "part_time" or len(time_s) < 3:
        return np.zeros(len(windows_s))
    first = np.searchsorted(time_s, windows_s[:, 0] - _CONTEXT_S)
    stop = np.searchsorted(time_s, windows_s[:, 1] + _CONTEXT_S)
    last = np.maximum(stop - 1, first).clip(max=len(time_s) - 1)
    high_w, low_w = range_maxima(log.peak_w, first, stop), -range_maxima(-power_w, first, stop)
    moved = np.abs(np.diff(power_w)) > np.maximum(_MOVE_W, _MOVE_SHARE * power_w[1:])
    moves = running_total(moved.astype(float))
    count = moves[last] - moves[np.minimum(first, last)]
    restless = (count >= _LEAST_MOVES) & (count >= _LEAST_MOVING_SHARE * (last - first))
    duration_s = windows_s[:, 1] - windows_s[:, 0]
    exposed_s = np.minimum(duration_s, np.sqrt(duration_s * _BEAT_PERIODS * profile.period_s))
    blind = max(1 - profile.response_s / profile.period_s, 0)
    worst_w = np.fmax(high_w - mean_w, mean_w - low_w)
    unseen_j: Floats = np.nan_to_num(np.where(restless, blind * exposed_s * worst_w, 0.0))
    return unseen_j


def glimpsed_energy_j(
    profile: SensorProfile, windows_s: Floats, headroom_w: Floats, hidden_work: bool
) -> Floats:
    """Half a 95% interval for a burst that a look only grazed, or that fell between two looks.

    That can happen in any window shorter than a period, and has happened if there was
    `hidden_work`. `headroom_w` is how much more than its estimate each window could have drawn.
    """
    if profile.kind != "part_time":
        return np.zeros(len(windows_s))
    duration_s = windows_s[:, 1] - windows_s[:, 0]
    unseen_s = max(profile.period_s - profile.response_s, profile.response_s)
    exposed_s = duration_s * np.clip((profile.period_s - duration_s) / unseen_s, 0, 1)
    if hidden_work:
        exposed_s = np.minimum(duration_s, unseen_s)
    glimpsed_j: Floats = np.nan_to_num(exposed_s * np.maximum(headroom_w, 0))
    return glimpsed_j


def untimed_variance_j2(profile: SensorProfile, log: PowerLog, windows_s: Floats) -> Floats:
    """The variance from steps inside each window, each at any time between two looks.

    A step that may be an edge's counts only as often as work keeps away from its edges.
    """
    if profile.kind != "part_time":
        return np.zeros(len(windows_s))
    unseen_s = max(profile.period_s - profile.response_s, 0)
    totals_j2 = running_total((np.diff(log.power_w) * unseen_s) ** 2 / 12)
    first, stop = np.searchsorted(log.time_s - profile.mean_lag_s, windows_s.T)
    inside_j2, with_edges_j2 = (
        np.diff(totals_j2[np.array([first - more, stop - 1 + more]).clip(0, len(totals_j2) - 1)].T)
        for more in (0, 1)
    )
    inside_j2 = np.maximum(inside_j2, 0)
    variance_j2: Floats = (inside_j2 + SLACK_SHARE * (with_edges_j2 - inside_j2))[:, 0]
    return variance_j2
