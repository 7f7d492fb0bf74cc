"""When each reading was really taken, and how well that is known."""

import numpy as np

from .arrays import Floats
from .power_log import PowerLog
from .sensor_profile import SensorProfile
from .step_fit import Readings

# The first four are from recordings of an H100's buffer around the ends of bursts.
_ON_GRID_PERIODS = 0.03
"""A stamp this close to its place on the grid is on time."""
_LEAST_ON_GRID = 0.3
"""The share of stamps that must be on time for there to be a grid. Chance gives about 0.1."""
_STAMP_SHARE, _LATE_ERROR = 0.6, 0.4
"""Most late samples were taken on time and only stamped late. So on average this share of the
lateness is the stamp's alone, with the second share as its standard deviation."""
JITTER_PERIODS = 0.125
"""The standard deviation of an update's time where no grid shows."""
SLOW_JITTER_PERIODS = 0.5
"""Undoing a slow sensor magnifies any unevenness of its updates, and real ones are uneven."""


def timed_readings(profile: SensorProfile, log: PowerLog, rows: slice) -> Readings:
    """Some of a log's readings, each at its likeliest time."""
    time_s, error_s = _on_grid(profile, log, log.time_s[rows])
    return Readings(time_s, np.hypot(error_s, log.jitter_s), log.power_w[rows])


def _on_grid(profile: SensorProfile, log: PowerLog, stamps_s: Floats) -> tuple[Floats, Floats]:
    """Times and their errors. A buffer is filled on a strict grid, but a busy driver is late."""
    period_s = profile.period_s
    tolerance_s = _ON_GRID_PERIODS * period_s
    if not log.jitter_s:  # or else the stamps are our own polls'
        late_s = (stamps_s - stamps_s[:, None] + tolerance_s) % period_s - tolerance_s
        late_s = late_s[late_s.sum(axis=1).argmin()]
        if np.mean(late_s < tolerance_s) > _LEAST_ON_GRID:
            late_s = np.maximum(late_s, 0)
            return stamps_s - _STAMP_SHARE * late_s, np.hypot(tolerance_s / 2, _LATE_ERROR * late_s)
    return stamps_s, np.full(len(stamps_s), JITTER_PERIODS * period_s)
