"""How often a sensor really updates, from the times at which its readings change."""

from dataclasses import replace

import numpy as np

from .arrays import Floats
from .power_log import PowerLog, PowerReducer
from .sensor_profile import SensorProfile

_LEAST_CHANGES = 4
_SHORT_QUANTILE = 0.3
"""An update that repeats the last value goes unseen, so only the shorter intervals count."""
_SAME_PERIOD, _OTHER_PERIOD = 0.45, 0.2
"""Intervals within the first share are of one period. A period off by the second is another."""
_NEXT_READING, _CHANGING_SHARE = 1.4, 0.15
"""If this share of the changes come within this many intervals, each reading is an update."""
_REGULAR_SHARE = 0.6
"""Changes that are less regular than this are those of steady power, rounded."""
_REPEATS = 1.8
"""A log with this many readings for each update holds repeats."""


def update_period_s(changed_s: Floats) -> float:
    """The period of a sensor whose value changed at these times."""
    spans_s = np.diff(changed_s)
    guess_s = np.quantile(spans_s, _SHORT_QUANTILE, method="lower")
    return float(spans_s[np.abs(spans_s / guess_s - 1) < _SAME_PERIOD].mean())


def as_updates(log: PowerLog, profile: SensorProfile) -> tuple[PowerLog, SensorProfile]:
    """A log with each of the sensor's updates once, and the profile with their period.

    A buffer may be filled more often than its sensor updates, and an unknown sensor's period is
    only a guess.
    """
    if log.thinned or len(log.time_s) <= _LEAST_CHANGES:
        return log, profile
    interval_s = float(np.median(np.diff(log.time_s)))
    if profile.cautious or profile.provenance == "assumed":
        profile = _with_measured_period(log, profile, interval_s)
    if profile.period_s < _REPEATS * interval_s:
        return log, profile
    reducer = PowerReducer(interval_s=interval_s, update_s=profile.period_s)
    reducer.add(log.time_s, log.power_w)
    return reducer.log(), profile


def _with_measured_period(
    log: PowerLog, profile: SensorProfile, interval_s: float
) -> SensorProfile:
    changed_s = log.time_s[1:][np.diff(log.power_w) != 0]
    if len(changed_s) < _LEAST_CHANGES:
        return profile
    spans_s = np.diff(changed_s)
    if np.mean(spans_s < _NEXT_READING * interval_s) > _CHANGING_SHARE:
        period_s = interval_s
        # Polling seldom makes a period look longer than it is.
        if log.jitter_s and period_s > profile.period_s:
            return profile
    else:
        # Each change is seen at the next reading, so the spans fall on either side of the period.
        usual = (
            spans_s
            < np.quantile(spans_s, _SHORT_QUANTILE, method="lower") + _NEXT_READING * interval_s
        )
        if usual.mean() < _REGULAR_SHARE:
            return profile
        period_s = float(spans_s[usual].mean())
    if abs(period_s / profile.period_s - 1) < _OTHER_PERIOD:
        return profile
    return replace(profile, period_s=min(max(round(period_s, 3), 1e-3), 60.0))
