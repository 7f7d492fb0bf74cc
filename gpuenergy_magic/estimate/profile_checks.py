"""Cases in which the readings cannot be taken as the profile describes them."""

from dataclasses import replace

import numpy as np

from .arrays import Floats
from .power_log import PowerLog
from .sensor_profile import SensorProfile
from .step_fit import step_response

LONGEST_MEAN_S = 1.0
"""No card is known to average for longer."""
_LEAP_SHARE, _LEAP_RESPONSES = 0.6, 0.35
"""No lag or mean covers the first share of a step within the second of its response time."""
_GUESS_SHARE, _MOST_TIMING_ERROR_S = 1 / 3, 0.1
"""The timing error of a guessed mean is this share of it, up to the period of most sensors."""


def leaps(log: PowerLog, profile: SensorProfile) -> bool:
    """Whether the readings ever cover most of their range in far less than the response time."""
    later = (
        np.searchsorted(log.time_s, log.time_s + _LEAP_RESPONSES * profile.response_s, "right") - 1
    )
    return bool(np.abs(log.power_w[later] - log.power_w).max() > _LEAP_SHARE * np.ptp(log.power_w))


def outruns(log: PowerLog, profile: SensorProfile, ceiling_w: float) -> bool:
    """Whether a reading changes by more than any possible load could make this sensor's."""
    since_s = profile.delay_s + np.diff(log.time_s) + profile.period_s / 2
    return bool((np.abs(np.diff(log.power_w)) > ceiling_w * step_response(profile, since_s)).any())


def moving_mean(profile: SensorProfile, window_s: float) -> SensorProfile:
    """A moving mean, to stand in for a profile that the readings contradict."""
    return replace(
        profile,
        name=f"{window_s * 1e3:.0f} ms mean, from the samples",
        kind="average",
        response_s=window_s,
        delay_s=0.0,
        timing_error_s=min(_GUESS_SHARE * max(profile.period_s, window_s), _MOST_TIMING_ERROR_S),
        provenance="assumed",
        reference="",
        cautious=False,
    )


def without_spikes(profile: SensorProfile, power_w: Floats) -> Floats:
    """The readings of a slow sensor without any that leap and return, as an H100's rarely do."""
    if not profile.slow or not profile.established:
        return power_w
    padded_w = np.pad(power_w, 1, "edge")
    middle_w: Floats = np.median([padded_w[:-2], power_w, padded_w[2:]], axis=0)
    return np.where(np.abs(power_w - middle_w) > middle_w / 2, middle_w, power_w)
