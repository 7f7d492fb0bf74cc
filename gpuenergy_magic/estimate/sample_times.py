"""When each reading was really taken."""

import numpy as np

from .arrays import Floats
from .sensor_profile import SensorProfile

_JITTER_PERIODS = 0.125
_ON_GRID_PERIODS = 0.03
_LATE_DOUBT = 0.4


def reading_times(profile: SensorProfile, stamps_s: Floats) -> tuple[Floats, Floats]:
    """The likeliest time of each reading, and its standard deviation.

    The driver's buffer is filled on a strict grid, except that a busy driver is late, and by up to
    most of a period. A late reading was taken somewhere between its place and its stamp.
    """
    period_s = profile.period_s
    tolerance_s = _ON_GRID_PERIODS * period_s
    if profile.counter_tick_s is not None:
        late_s = (stamps_s - stamps_s[:, None] + tolerance_s) % period_s - tolerance_s
        late_s = late_s[late_s.sum(axis=1).argmin()]
        if np.mean(late_s < tolerance_s) > 0.3:
            late_s = np.maximum(late_s, 0)
            return stamps_s - late_s / 2, np.hypot(tolerance_s, _LATE_DOUBT * late_s)
    return stamps_s, np.full(len(stamps_s), _JITTER_PERIODS * period_s)
