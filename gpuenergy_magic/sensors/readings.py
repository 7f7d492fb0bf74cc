"""What a sensor's readings mean: their noise, their true times, and how often they update."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Floats
from .power_log import PowerLog, PowerReducer
from .profile import SensorProfile

# Noise, as standard deviations. From an H100's buffer at idle and under steady loads.
_LEAST_NOISE_W = 0.5
_MOST_NOISE_W = 2.0  # Larger changes are taken to be the load's.
_NOISE_SHARE = 0.004  # Further noise, as a share of the power.
_QUARTILE_DEVIATIONS = 0.45  # A quarter of the differences between noisy readings are smaller.

# Timestamps. From recordings of an H100's buffer around the ends of bursts.
_ON_GRID_PERIODS = 0.03  # A stamp this close to its place on the grid is on time.
_LEAST_ON_GRID = 0.3  # There is a grid if this share of stamps is on time. Chance gives 0.1.
_STAMP_SHARE = 0.6  # A late stamp is moved back by this share: most samples were taken on time.
_STAMP_SHARE_ERROR = 0.4  # The standard deviation of that share.

_JITTER_PERIODS = 0.125  # The standard deviation of an update's time where no grid shows...
_MOST_JITTER_S = 0.0125  # ...up to this: a sensor that is refreshed less often is no less punctual.
SLOW_JITTER_PERIODS = 0.5  # The same for a slow sensor, whose correction magnifies any jitter.

# Measuring the period.
_LEAST_VALUES = 4  # Fewer different values may be the levels of a load, with no noise to go by.
_SHORT_QUANTILE = 0.1  # Long spans hide updates that repeated a value, so a short one is used.
_NEXT_READING_INTERVALS = 1.4  # A change within this many intervals came at the next reading.
_CHANGING_SHARE = 0.15  # If this share of the changes did, every reading is an update.
_LATE_PERIODS = 0.15  # An update may come this far from its time.
_LEAST_SINGLE_SHARE = 0.3  # There is a period if this share of the spans are one period long...
_LEAST_REGULAR_SHARE = 0.85  # ...and this share are a whole number of periods long.
_LONGEST_PERIOD_S = 1.2  # Values that last longer show a steady load, and not a period.
_REPEATING_READINGS = 1.8  # A log with this many readings for each update holds repeats.


@dataclass(frozen=True)
class Readings:
    """Readings of power, and the standard deviation of each one's time."""

    time_s: Floats
    time_error_s: Floats
    power_w: Floats


def step_response(profile: SensorProfile, since_s: Floats) -> Floats:
    """Return the share of a step in power that a reading shows `since_s` after the step."""
    progress = np.maximum(since_s - profile.delay_s, 0) / profile.response_s
    return -np.expm1(-progress) if profile.kind == "lag" else np.minimum(progress, 1)


def noise_w2(power_w: Floats) -> Floats:
    """Return each reading's variance at steady power, judged by the smallest changes."""
    quartile_w = float(np.sort(np.abs(np.diff(power_w)))[len(power_w) // 4])
    noise_w = min(max(quartile_w / _QUARTILE_DEVIATIONS, _LEAST_NOISE_W), _MOST_NOISE_W)
    return noise_w**2 + (_NOISE_SHARE * power_w) ** 2


def without_spikes(profile: SensorProfile, power_w: Floats) -> Floats:
    """Remove single wild readings, which an H100's mean rarely gives, from a known slow sensor."""
    if not profile.slow or not profile.established:
        return power_w
    padded_w = np.pad(power_w, 1, "edge")
    median_w: Floats = np.median([padded_w[:-2], power_w, padded_w[2:]], axis=0)
    return np.where(np.abs(power_w - median_w) > median_w / 2, median_w, power_w)


def update_jitter_s(period_s: float) -> float:
    """Return the standard deviation of an update's time."""
    return min(_JITTER_PERIODS * period_s, _MOST_JITTER_S)


def timed_readings(profile: SensorProfile, log: PowerLog, rows: slice) -> Readings:
    """Return some of a log's readings, each at the time when it was most likely taken.

    A buffer is filled on a strict grid, but a busy driver stamps some samples late.
    """
    time_s, period_s = log.time_s[rows], profile.period_s
    error_s = np.full(len(time_s), update_jitter_s(period_s))
    if not log.jitter_s:  # A log with jitter was polled, so its stamps are ours.
        tolerance_s = _ON_GRID_PERIODS * period_s
        # Try a grid through each stamp, and keep the grid with the least lateness.
        late_s = (time_s - time_s[:, None] + tolerance_s) % period_s - tolerance_s
        late_s = late_s[late_s.sum(axis=1).argmin()]
        if np.mean(late_s < tolerance_s) > _LEAST_ON_GRID:
            late_s = np.maximum(late_s, 0)
            time_s = time_s - _STAMP_SHARE * late_s
            error_s = np.hypot(tolerance_s / 2, _STAMP_SHARE_ERROR * late_s)
    return Readings(time_s, np.hypot(error_s, log.jitter_s), log.power_w[rows])


def update_period_s(changed_s: Floats) -> float:
    """Return the period of a sensor whose value changed at these exact times."""
    spans_s = np.diff(changed_s)
    short_s = np.quantile(spans_s, _LEAST_SINGLE_SHARE, method="lower")
    return float(spans_s[np.abs(spans_s / short_s - 1) < 3 * _LATE_PERIODS].mean())


def measured_period_s(time_s: Floats, power_w: Floats, polled_s: float = np.inf) -> float | None:
    """Return the time between a sensor's updates, or None if the readings do not show it.

    Polls that each find a new value show only that the period is no longer than their interval.
    That is news if it is under `polled_s`, the period that was expected of a polled sensor.
    """
    changes = np.flatnonzero(np.diff(power_w)) + 1
    if len(np.unique(np.append(power_w[changes], power_w[:1]))) < _LEAST_VALUES:
        return None
    spans_s, interval_s = np.diff(time_s[changes]), float(np.median(np.diff(time_s)))
    next_reading_s = _NEXT_READING_INTERVALS * interval_s
    if np.mean(spans_s < next_reading_s) > _CHANGING_SHARE:
        return min(max(round(interval_s, 3), 1e-3), 60.0) if interval_s < polled_s else None
    # Each change is seen at the next reading, so the spans fall on either side of the period.
    short_s = float(np.quantile(spans_s, _SHORT_QUANTILE, method="lower"))
    slack_s = max(next_reading_s, _LATE_PERIODS * short_s)
    single = np.abs(spans_s - short_s) < slack_s
    period_s = float(spans_s[single].mean())
    regular = np.abs(spans_s - np.maximum(np.round(spans_s / period_s), 1) * period_s) < slack_s
    if single.mean() < _LEAST_SINGLE_SHARE or regular.mean() < _LEAST_REGULAR_SHARE:
        return None
    return max(round(period_s, 3), 1e-3) if period_s < _LONGEST_PERIOD_S else None


def repeat_interval_s(time_s: Floats, period_s: float | None) -> float | None:
    """Return the time between readings, if they hold each update of a sensor several times."""
    if len(time_s) < 2 or period_s is None:
        return None
    interval_s = float(np.median(np.diff(time_s)))
    return interval_s if period_s >= _REPEATING_READINGS * interval_s else None


def as_updates(log: PowerLog, profile: SensorProfile) -> PowerLog:
    """Return a log that holds each update once. A buffer may be filled more often than that."""
    if log.thinned or not (interval_s := repeat_interval_s(log.time_s, profile.period_s)):
        return log
    reducer = PowerReducer(interval_s=interval_s, update_s=profile.period_s)
    reducer.add(log.time_s, log.power_w)
    return reducer.log()
