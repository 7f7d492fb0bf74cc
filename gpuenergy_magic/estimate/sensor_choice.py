"""Which model of its sensor a log is estimated with, and which others the interval allows for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .arrays import Floats
from .power_log import PowerLog
from .profile_checks import LONGEST_MEAN_S, moving_mean, without_spikes
from .seen_steps import SeenStep, seen_steps
from .sensor_belief import believe
from .sensor_profile import SensorProfile

_MOST_STEPS = 4
_RIVAL_MEANS_S = (0.1, 0.3, LONGEST_MEAN_S)
"""With no step to go by, a sensor that nobody has measured may be any of these."""


@dataclass(frozen=True)
class SensorChoice:
    profile: SensorProfile
    rivals: Sequence[SensorProfile] = ()
    overruled: bool = False
    """The readings contradict a profile that was more than a guess."""
    checked: bool = False
    """Steps in the readings, now or earlier, bear the profile out."""


def steps_in(log: PowerLog, profile: SensorProfile, edges_s: Floats) -> list[SeenStep]:
    """The steps from which a log's sensor is judged."""
    cleaned = replace(log, power_w=without_spikes(profile, log.power_w))
    return seen_steps(cleaned, profile, edges_s, _MOST_STEPS)


def choose_sensor(log: PowerLog, profile: SensorProfile, edges_s: Floats) -> SensorChoice:
    """Let a log's own steps correct its profile, as far as that is in doubt."""
    if profile.established and not profile.slow:
        return SensorChoice(profile, checked=True)
    belief = believe(profile, steps_in(log, profile, edges_s))
    guessed = profile.provenance == "assumed"
    if belief is None:
        if not (profile.cautious or (guessed and profile.slow)):
            return SensorChoice(profile)
        means = (moving_mean(profile, window_s) for window_s in _RIVAL_MEANS_S)
        return SensorChoice(profile, list(means))
    if guessed or belief.contradicts:
        found = replace(
            belief.profile,
            name=f"{belief.profile.short_name}, from the samples",
            provenance="assumed",
            reference="",
        )
        return SensorChoice(found, belief.rivals, belief.contradicts and not profile.cautious, True)
    if profile.slow and not profile.established and belief.profile.kind == profile.kind:
        # Cards of one generation differ, and undoing a slow sensor magnifies the difference.
        profile = replace(profile, response_s=belief.profile.response_s)
    return SensorChoice(profile, checked=True)
