"""Finding the power that a GPU draws when it does nothing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..sensor import SensorProfile
from .arrays import Floats, range_maxima
from .samples import PowerLog
from .status import StatusLog

_BUSY_SHARE_OF_LIMIT = 0.45
_UTILIZATION_S = 0.15
"""A reading of utilisation covers at least this much of the past."""


@dataclass(frozen=True)
class Idle:
    """An idle level. It is much higher once a CUDA context has raised the clocks."""

    power_w: float
    noise_w: float
    sm_clock_mhz: float | None
    seen: Literal["before", "during", "after", "earlier"]
    """When, relative to the measurement. "earlier" is in a previous one."""


def find_idle(
    log: PowerLog, status: StatusLog, profile: SensorProfile, start_s: float, end_s: float
) -> Idle | None:
    """The level just before the start or, failing that, the first one after it."""
    time_s, power_w = log.time_s, log.power_w
    if len(time_s) < 3:
        return None
    length_s = max(0.25, 3 * profile.period_s, profile.response_s / 2)
    stop = np.arange(1, len(time_s) + 1)
    first = np.minimum(np.searchsorted(time_s, time_s - length_s), (stop - 3).clip(min=0))
    low_w = -range_maxima(-power_w, first, stop)
    high_w = np.fmax(range_maxima(log.peak_w, first + 1, stop), power_w[first])
    quiet = (time_s - time_s[0] >= length_s) & (stop - first >= 3)
    quiet &= high_w - low_w < np.maximum(3.0, 0.04 * low_w)
    quiet &= log.missing_s == log.missing_s[first]
    # Steady power may be a steady load. Utilisation tells, but it lags, so the limit must agree.
    # The look at the start tells only of the moments before it.
    utilization_pct = status.at("utilization_pct", time_s)
    if np.isnan(utilization_pct).all():
        quiet &= (high_w < 1.25 * power_w.min() + 3) & (log.peak_w.max() > 1.3 * high_w)
    else:
        quiet &= (utilization_pct == 0) & (time_s > status.time_s[0] - _UTILIZATION_S)
        quiet &= ~(high_w > _BUSY_SHARE_OF_LIMIT * status.at("enforced_limit_w", time_s))
        quiet &= high_w < 2.5 * power_w.min() + 10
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
