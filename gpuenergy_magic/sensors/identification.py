"""Choosing the sensor model for one log, and the other models that its interval must cover.

The grid in `model_grid.py` identifies the model. It needs clean steps, so two checks that need
none can still reject a model that is too slow for the readings.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Floats, rows_at
from .model_grid import infer_sensor_model
from .power_log import PowerLog
from .profile import LONGEST_MEAN_S, SensorProfile
from .readings import step_response
from .steps import find_steps

_CANDIDATE_MEANS_S = (0.1, 0.3, LONGEST_MEAN_S)  # What an unknown sensor may be, with no steps.
_LEAP_SHARE = 0.6  # No lag or mean covers this share of a step...
_LEAP_RESPONSES = 0.35  # ...within this share of its response time.
_GUESS_ERROR_SHARE = 1 / 3  # The timing error of a guessed mean, as a share of its window.
_MOST_GUESS_ERROR_S = 0.1  # The period of most sensors.


@dataclass(frozen=True)
class SensorChoice:
    profile: SensorProfile
    candidates: Sequence[SensorProfile] = ()  # Other models that are not ruled out.
    overruled: bool = False  # The readings contradict a profile that was more than a guess.
    checked: bool = False  # Steps in the readings, now or earlier, support the profile.


def choose_sensor(log: PowerLog, profile: SensorProfile, edges_s: Floats) -> SensorChoice:
    """Correct a profile by the log's own steps, as far as the profile is uncertain."""
    if profile.established and not profile.slow:
        return SensorChoice(profile, checked=True)
    inferred = infer_sensor_model(profile, find_steps(log, profile, edges_s))
    guessed = profile.provenance == "assumed"
    if inferred is None:
        if profile.cautious or (guessed and profile.slow):
            return SensorChoice(profile, [guessed_mean(profile, s) for s in _CANDIDATE_MEANS_S])
        return SensorChoice(profile)
    if guessed or inferred.rules_out_start:
        overruled = inferred.rules_out_start and not profile.cautious
        found = _from_the_samples(inferred.profile)
        return SensorChoice(found, inferred.candidates, overruled, checked=True)
    if profile.slow and not profile.established and inferred.profile.kind == profile.kind:
        # Cards of one generation differ, and correcting a slow sensor magnifies the difference.
        profile = replace(profile, response_s=inferred.profile.response_s)
    return SensorChoice(profile, checked=True)


def guessed_mean(profile: SensorProfile, window_s: float) -> SensorProfile:
    """Return a moving mean, to use in place of a profile that may be wrong."""
    error_s = min(_GUESS_ERROR_SHARE * max(profile.period_s, window_s), _MOST_GUESS_ERROR_S)
    mean = replace(profile, kind="average", response_s=window_s, delay_s=0.0)
    return _from_the_samples(replace(mean, timing_error_s=error_s, cautious=False))


def _from_the_samples(profile: SensorProfile) -> SensorProfile:
    name = f"{profile.short_name}, from the samples"
    return replace(profile, name=name, provenance="assumed", reference="")


def too_slow_for_range(profile: SensorProfile, log: PowerLog) -> bool:
    """Return whether the readings cross most of their range in far less than the response time."""
    soon_w = log.power_w[rows_at(log.time_s, log.time_s + _LEAP_RESPONSES * profile.response_s)]
    return bool(np.abs(soon_w - log.power_w).max() > _LEAP_SHARE * np.ptp(log.power_w))


def too_slow_for_any_load(profile: SensorProfile, log: PowerLog, ceiling_w: float) -> bool:
    """Return whether a reading changes by more than a step of `ceiling_w` could explain."""
    since_s = profile.delay_s + np.diff(log.time_s) + profile.period_s / 2
    return bool((np.abs(np.diff(log.power_w)) > ceiling_w * step_response(profile, since_s)).any())
