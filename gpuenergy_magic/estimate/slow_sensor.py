"""Letting the readings adjust a slow sensor's response, within its profile's stated doubt."""

from dataclasses import replace

import numpy as np

from .arrays import Floats, range_maxima
from .power_log import PowerLog
from .sensor_profile import SensorProfile
from .step_fit import fit_power

_DEVIATIONS = np.arange(-4, 5) * 0.4
_CONVINCING = 3.0
"""The gain in log likelihood that it takes to leave the profile's own value."""
_MAX_SPREAD = 0.4


def refine_response(profile: SensorProfile, log: PowerLog, edges_s: Floats) -> SensorProfile:
    """Cards of one generation differ. The largest step at an edge shows how this one responds."""
    if not profile.slow or profile.provenance in ("measured", "calibrated"):
        return profile
    first, stop = (np.searchsorted(log.time_s, edges_s + after) for after in (0, profile.settle_s))
    high_w, low_w = range_maxima(log.power_w, first, stop), -range_maxima(-log.power_w, first, stop)
    swing_w = np.nan_to_num(high_w - low_w)
    best = int((swing_w > 0.8 * swing_w.max()).argmax())
    around_s = edges_s[best] + profile.settle_s * np.array([-1, 2])
    readings = slice(*np.searchsorted(log.time_s, around_s))
    time_s = log.time_s[readings]
    if len(time_s) < 12 or swing_w[best] < 0.3 * high_w[best]:
        return profile
    if not log.whole(readings):
        return profile
    span_s = (time_s[0] - profile.memory_s, time_s[-1])
    spread = min(2 * profile.timing_error_s / profile.response_s, _MAX_SPREAD)
    responses_s = profile.response_s * np.exp(spread * _DEVIATIONS)
    # Only this edge is free to jump. Any other could stand in for a wrong response.
    edge_s, power_w = edges_s[best : best + 1], log.power_w[readings]
    fits = (
        fit_power(
            replace(profile, response_s=response_s), time_s, power_w, edge_s, span_s, log.jitter_s
        )
        for response_s in responses_s
    )
    scores = np.array([fit.log_likelihood for fit in fits]) - _DEVIATIONS**2 / 2
    if scores.max() < scores[_DEVIATIONS == 0][0] + _CONVINCING:
        return profile
    response_s = np.average(responses_s, weights=np.exp(scores - scores.max()))
    return replace(profile, response_s=round(float(response_s), 4))
