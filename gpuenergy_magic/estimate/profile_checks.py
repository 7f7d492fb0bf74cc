"""Cases in which the readings cannot be taken as the profile describes them."""

from dataclasses import replace

import numpy as np

from .arrays import Floats, range_swings
from .power_log import PowerLog
from .sensor_profile import SensorProfile

LONGEST_MEAN_S = 1.0
"""No card is known to average for longer."""


def believe_samples(profile: SensorProfile, log: PowerLog) -> SensorProfile:
    """The profile, or a faster one if the readings hold a step too quick for it.

    A short burst also moves a slow mean quickly, but the mean then falls back. So the step must
    run from one lasting level to another.
    """
    time_s, power_w = log.time_s, log.power_w
    quick_s = 0.4 * profile.response_s * (2 if profile.kind == "lag" else 1)
    if len(time_s) < 8 or quick_s < 2 * profile.period_s:
        return profile
    start = np.flatnonzero(np.diff(log.number) == 1)
    end = np.searchsorted(time_s, time_s[start] + quick_s, "right") - 1
    step_w = np.abs(power_w[end] - power_w[start])
    large = step_w > np.maximum(10.0, 0.3 * np.maximum(power_w[start], power_w[end]))
    start, end, step_w = start[large], end[large], step_w[large]
    lasting_s = 1.2 * max(profile.response_s, LONGEST_MEAN_S * profile.cautious)
    before = np.searchsorted(time_s, time_s[start] - lasting_s)
    after = np.searchsorted(time_s, time_s[end] + lasting_s)
    steady = (after < len(time_s)) & (before > 0) & (end > start)
    if not steady.any():
        return profile
    for first, stop in ((before, start + 1), (end, np.minimum(after + 1, len(time_s)))):
        swing_w = range_swings(power_w, first, stop)
        steady &= swing_w < 0.1 * step_w
    steady &= log.missing_s[np.minimum(after, len(time_s) - 1)] == log.missing_s[before]
    if not steady.any():
        return profile
    # Readings caught on their way tell the window: a mean spends that long between the levels.
    rises_s = []
    for i, j in zip(start[steady][:200], end[steady][:200], strict=True):
        progress = (power_w[i : j + 1] - power_w[i]) / (power_w[j] - power_w[i])
        rises_s.append(
            float(np.dot(np.diff(time_s[i : j + 1]), 6 * (progress * (1 - progress))[1:]))
        )
    return moving_mean(profile, float(np.clip(np.median(rises_s), profile.period_s, quick_s)))


def leaps(log: PowerLog, profile: SensorProfile) -> bool:
    """Whether the readings ever cover most of their range in far less than the response time."""
    later = np.searchsorted(log.time_s, log.time_s + 0.35 * profile.response_s, "right") - 1
    return bool(np.abs(log.power_w[later] - log.power_w).max() > 0.6 * np.ptp(log.power_w))


def moving_mean(profile: SensorProfile, window_s: float) -> SensorProfile:
    """A moving mean, to stand in for a profile that the readings contradict."""
    return replace(
        profile,
        name=f"{window_s * 1e3:.0f} ms mean, from the samples",
        kind="average",
        response_s=window_s,
        delay_s=0.0,
        timing_error_s=max(profile.period_s, window_s) / 3,
        provenance="assumed",
        reference="",
        cautious=False,
    )


def without_spikes(profile: SensorProfile, power_w: Floats) -> Floats:
    """A sensor known to be slow cannot leap and return. An H100's mean does, rarely, by a fault."""
    if not profile.slow or profile.provenance not in ("measured", "calibrated"):
        return power_w
    padded_w = np.pad(power_w, 1, "edge")
    middle_w: Floats = np.median([padded_w[:-2], power_w, padded_w[2:]], axis=0)
    return np.where(np.abs(power_w - middle_w) > middle_w / 2, middle_w, power_w)
