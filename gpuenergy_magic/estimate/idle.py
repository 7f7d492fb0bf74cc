"""Finding the power that a GPU draws when it does nothing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .arrays import Floats, range_maxima
from .fit_options import Busy
from .power_log import PowerLog
from .sensor_profile import SensorProfile
from .status_log import COLUMNS, StatusLog
from .step_fit import noise_w2

# All of these were chosen on recordings of an H100, and on simulated cards of other sizes.
_STEADY_S, _STEADY_READINGS = 0.25, 3
"""An idle level lasts at least this long."""
_STEADY_W, _STEADY_SHARE = 3.0, 0.04
"""It moves by less than the larger of these."""
_BUSY_SHARE_OF_LIMIT = 0.45
_CONTEXT_FACTOR, _CONTEXT_W = 2.5, 10.0
"""A CUDA context raises idle power by up to this much: from 75 W to 120 W on an H100."""
_NEAR_FACTOR, _NEAR_W = 1.25, 5.0
"""Power this close to a known idle level is idle, whatever utilisation said a moment earlier."""
_LOAD_FACTOR = 1.3
"""With no utilisation to go by, a level is idle only if power elsewhere is this much higher."""
_NOISE_RANGE = 6.0
"""Noise alone spans this many deviations."""
_BUSY_PCT = 50.0
"""A GPU that is busy for more of the time than this would have moved any sensor's readings."""
_NEXT_LOOK_S = 1.0
"""No sampler looks at the status less often."""
_UTILIZATION_S = 0.2
"""A reading of utilisation covers this much of the past, and is renewed as often."""


@dataclass(frozen=True)
class Idle:
    """An idle level. It is much higher once a CUDA context has raised the clocks."""

    power_w: float
    noise_w: float
    sm_clock_mhz: float | None
    seen: Literal["before", "during", "after", "earlier"]
    """When, relative to the measurement. "earlier" is in a previous one."""


def highest_idle_w(lowest_w: float) -> float:
    """The most that a card with this lowest idle level may draw while it does nothing."""
    return _CONTEXT_FACTOR * lowest_w + _CONTEXT_W


def find_idle(
    log: PowerLog, status: StatusLog, profile: SensorProfile, start_s: float, end_s: float
) -> Idle | None:
    """Find steady power at no utilisation: just before the start or, failing that, after it."""
    time_s, power_w = log.time_s, log.power_w
    if len(time_s) < _STEADY_READINGS:
        return None
    length_s = max(_STEADY_S, _STEADY_READINGS * profile.period_s, profile.response_s / 2)
    stop = np.arange(1, len(time_s) + 1)
    first = np.minimum(
        np.searchsorted(time_s, time_s - length_s), (stop - _STEADY_READINGS).clip(min=0)
    )
    low_w = -range_maxima(-power_w, first, stop)
    high_w = np.fmax(range_maxima(log.peak_w, first + 1, stop), power_w[first])
    quiet = (time_s - time_s[0] >= length_s) & (stop - first >= _STEADY_READINGS)
    quiet &= high_w - low_w < np.maximum(_STEADY_W, _STEADY_SHARE * low_w)
    quiet &= log.missing_s == log.missing_s[first]
    # Steady power may be a steady load. Utilisation tells, but it lags, so the limit must agree.
    # The look at the start tells only of the moments before it.
    utilization_pct = status.at("utilization_pct", time_s)
    if np.isnan(utilization_pct).all():
        quiet &= (high_w < _NEAR_FACTOR * power_w.min() + _STEADY_W) & (
            log.peak_w.max() > _LOAD_FACTOR * high_w
        )
    else:
        quiet &= (utilization_pct == 0) & (time_s > status.time_s[0] - _UTILIZATION_S)
        quiet &= ~(high_w > _BUSY_SHARE_OF_LIMIT * status.at("enforced_limit_w", time_s))
        quiet &= high_w < highest_idle_w(float(power_w.min()))
    found = np.flatnonzero(quiet)
    if not len(found):
        return None
    before = found[time_s[found] <= start_s]
    best = before[-1] if len(before) else found[0]
    level_w: Floats = power_w[first[best] : stop[best]]
    clock_mhz = float(status.at("sm_clock_mhz", time_s[best : best + 1])[0])
    return Idle(
        power_w=float(level_w.mean()),
        noise_w=float(level_w.std()),
        sm_clock_mhz=None if np.isnan(clock_mhz) else clock_mhz,
        seen="before" if len(before) else "during" if time_s[best] <= end_s else "after",
    )


def idle_pieces(status: StatusLog, level: Idle | None, time_s: Floats, power_w: Floats) -> Floats:
    """1 at each time when the GPU was idle, 0 when it was not, and NaN when nobody looked.

    Between a look that found work and one that found none, the power decides.
    """
    before = status.at("utilization_pct", time_s)
    after = status.at("utilization_pct", time_s + _NEXT_LOOK_S)
    after = np.where(np.isnan(after), before, after)
    idle = (before == 0) & (after == 0)
    if level is not None:
        low = (power_w < _NEAR_FACTOR * level.power_w + _NEAR_W) & ((before == 0) | (after == 0))
        idle = np.where(idle, power_w < highest_idle_w(level.power_w), low)
    return np.where(np.isnan(before), np.nan, idle)


def how_busy(log: PowerLog, status: StatusLog, profile: SensorProfile, window_s: Floats) -> Busy:
    """What utilisation and the readings together say of the work in a window."""
    start_s, end_s = window_s
    power_w = log.power_w[max(int(np.searchsorted(log.time_s, start_s)) - 1, 0) :]
    noise_w = _NOISE_RANGE * float(np.sqrt(noise_w2(log.power_w).min())) if len(power_w) > 2 else 0
    moved = np.ptp(power_w) > max(_STEADY_W, _STEADY_SHARE * power_w.min(), noise_w)
    utilization_pct = status.values[:, COLUMNS.index("utilization_pct")]
    looks = (status.time_s >= start_s - _UTILIZATION_S) & ~np.isnan(utilization_pct)
    steady = not moved and log.time_s[-1] >= end_s + profile.mean_lag_s
    if utilization_pct[looks].any():
        return "hidden" if steady and utilization_pct[looks].mean() < _BUSY_PCT else "busy"
    if not (steady and looks.any()):
        return "unknown"
    # Only utilisation tells of a burst between a part-time sensor's looks, and it does so late.
    seen = not profile.misses_power or status.time_s[looks][-1] >= end_s + _UTILIZATION_S
    return "idle" if seen else "unknown"
