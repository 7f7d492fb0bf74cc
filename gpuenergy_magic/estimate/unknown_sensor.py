"""A sensor that nobody has measured may be any moving mean that its readings allow.

Readings alone cannot tell a brief burst through a slow sensor from a long, weak one through a quick
sensor. So each is tried, and the interval covers all that could have given these readings.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .arrays import Z95, Floats, range_swings
from .power_estimate import Estimate
from .power_log import PowerLog
from .profile_checks import LONGEST_MEAN_S, leaps, moving_mean
from .sensor_profile import SensorProfile
from .step_fit import fit_power

_WINDOWS_S = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, LONGEST_MEAN_S)
_TRIAL_BLOCKS = 8
_CONVINCING, _DECISIVE = 6.0, 20.0
"""The gains in log likelihood that it takes to prefer one model, and to rule another out."""


def is_guess(profile: SensorProfile) -> bool:
    return profile.cautious or (profile.provenance == "assumed" and profile.slow)


def among_rivals(
    profile: SensorProfile,
    log: PowerLog,
    edges_s: Floats,
    estimate: Callable[[SensorProfile, int], Estimate],
    max_blocks: int,
) -> tuple[SensorProfile, Estimate]:
    """The profile, or a rival that the readings clearly prefer, and its widened estimate."""
    models = [profile]
    for window_s in _WINDOWS_S:
        rival = moving_mean(profile, window_s)
        models.append(
            replace(rival, timing_error_s=min(rival.timing_error_s, profile.timing_error_s))
        )
    scores = _scores(models, log, edges_s)
    likely = scores >= scores.max() - _CONVINCING
    best = 0 if likely[0] else int(scores.argmax())
    chosen = estimate(models[best], max_blocks)
    own_j2 = chosen.variance_j2
    # No step tells, or no mean explains it: readings that leap are then best taken as they are.
    if chosen.impossible and models[best].slow and leaps(log, models[best]):
        best, chosen = 1, estimate(models[1], max_blocks)
        own_j2 = np.fmax(own_j2, chosen.variance_j2)
    contenders = np.flatnonzero(scores >= scores.max() - _DECISIVE)
    trials = {i: estimate(models[i], min(max_blocks, _TRIAL_BLOCKS)) for i in contenders}
    energies_j = np.array([t.energy_j for i, t in trials.items() if likely[i] or not t.impossible])
    apart_j = np.fmax.reduce(np.abs(energies_j - chosen.energy_j), initial=0)
    return models[best], replace(chosen, variance_j2=own_j2 + (apart_j / Z95) ** 2)


def _scores(models: list[SensorProfile], log: PowerLog, edges_s: Floats) -> Floats:
    """How simply each explains the readings around the edge at which they move most.

    All are 0 if no edge tells.
    """
    first, stop = (np.searchsorted(log.time_s, edges_s + s) for s in (0, LONGEST_MEAN_S))
    swings_w = np.nan_to_num(range_swings(log.power_w, first, stop))
    edge_s = edges_s[swings_w.argmax()]
    readings = slice(*np.searchsorted(log.time_s, edge_s + LONGEST_MEAN_S * np.array([-1.2, 2.5])))
    time_s, power_w = log.time_s[readings], log.power_w[readings]
    if len(time_s) < 8 or not log.whole(readings) or swings_w.max() < 3 + 0.03 * power_w.min():
        return np.zeros(len(models))
    span_s = (time_s[0] - LONGEST_MEAN_S, time_s[-1])
    near_s = edges_s[slice(*np.searchsorted(edges_s, span_s))]
    fits = (fit_power(model, time_s, power_w, near_s, span_s, log.jitter_s) for model in models)
    return np.array([fit.log_likelihood for fit in fits])
