"""True power over a short stretch, found by fitting the sensor's model to its readings.

Power is a sum of steps. Steps at the edges of windows are expected. Others, on a grid, start out
unlikely, and each is allowed to grow as far as the readings ask for it.
"""

from dataclasses import dataclass

import numpy as np

from .arrays import Floats
from .sample_times import reading_times
from .sensor_profile import SensorProfile

_ROUNDS = 5
_NOISE_W, _NOISE_FRACTION = 0.5, 0.004
_DRIFT_FRACTION = 0.01
"""Steps of this fraction of the power level may happen anywhere."""
_FIRST_GUESS = 0.05
"""The size first allowed to a step on the grid, as a fraction of the readings' swing."""
_BLIND = 0.01
_MAX_EDGE_STEPS = 80


@dataclass(frozen=True)
class Fit:
    """Steps of `steps_w` at `knots_s`. The first knot is so early that it sets the level."""

    knots_s: Floats
    steps_w: Floats
    covariance_w2: Floats
    log_likelihood: float
    """How well the sensor's model explains the readings, with few steps. For comparing models."""
    unexplained_j: float
    """How far the readings' integral is from the one that the fit would give."""

    def energy_weights_s(self, origin_s: float, times_s: Floats) -> Floats:
        """Rows that turn the steps into the energy from `origin_s` to each time."""
        since_s = np.maximum(times_s[:, None] - self.knots_s, 0)
        weights_s: Floats = since_s - np.maximum(origin_s - self.knots_s, 0)
        return weights_s

    def variance_j2(self, weights_s: Floats) -> Floats:
        variance_j2: Floats = ((weights_s @ self.covariance_w2) * weights_s).sum(axis=1)
        return np.maximum(variance_j2, 0)


def step_response(profile: SensorProfile, since_s: Floats) -> Floats:
    """The share of a step in power that a reading shows, this long after it."""
    progress = np.maximum(since_s - profile.delay_s, 0) / profile.response_s
    return -np.expm1(-progress) if profile.kind == "lag" else np.minimum(progress, 1)


def knot_spacing_s(profile: SensorProfile) -> float:
    return max(profile.period_s / 2, profile.response_s / 10)


def fit_power(
    profile: SensorProfile,
    time_s: Floats,
    power_w: Floats,
    edges_s: Floats,
    span_s: tuple[float, float],
    polling_jitter_s: float = 0.0,
) -> Fit:
    """Fit the readings, with knots over `span_s`."""
    first_slope = np.gradient(power_w, time_s)
    time_s, jitter_s = reading_times(profile, time_s)
    jitter_s = np.hypot(jitter_s, polling_jitter_s)
    spacing_s = knot_spacing_s(profile)
    edges_s = edges_s[:: len(edges_s) // _MAX_EDGE_STEPS + 1]
    grid_s = np.arange(span_s[0], span_s[1], spacing_s)
    if len(edges_s):
        grid_s = grid_s[np.abs(grid_s[:, None] - edges_s).min(axis=1) > spacing_s / 2]
    knots_s = np.concatenate([[span_s[0] - 10 * profile.memory_s], edges_s, grid_s])
    on_grid = np.arange(len(knots_s)) > len(edges_s)

    since_s = time_s[:, None] - knots_s
    design = step_response(profile, since_s)
    slopes = step_response(profile, since_s + jitter_s[:, None])
    slopes -= step_response(profile, since_s - jitter_s[:, None])
    noise_w2 = _NOISE_W**2 + (_NOISE_FRACTION * power_w) ** 2
    swing_w = float(np.ptp(power_w))
    floor_w2 = (_DRIFT_FRACTION * float(power_w.min()) + 0.1) ** 2

    prior_w2 = np.full(len(knots_s), (_FIRST_GUESS * swing_w) ** 2 + floor_w2)
    at_edges = slice(1, len(edges_s) + 1)
    prior_w2[at_edges] = _edge_steps_w(design[:, at_edges], power_w, noise_w2) ** 2 + floor_w2
    prior_w2[0] = 1e8

    error_w2 = noise_w2 + (first_slope * jitter_s) ** 2
    for _ in range(_ROUNDS):
        weighted = design.T / error_w2
        covariance_w2 = np.linalg.inv(weighted @ design + np.diag(1 / prior_w2)).astype(float)
        steps_w = covariance_w2 @ (weighted @ power_w)
        error_w2 = noise_w2 + (slopes @ steps_w / 2) ** 2
        wanted_w2 = (steps_w**2 + np.diag(covariance_w2) / 2)[on_grid]
        # A step between two knots needs both, so neighbours share what they are allowed.
        prior_w2[on_grid] = np.convolve(wanted_w2, [0.25, 0.5, 0.25])[1:-1] + floor_w2
    expected_w2 = (design * prior_w2) @ design.T + np.diag(error_w2)
    misfit = np.linalg.slogdet(expected_w2)[1] + power_w @ np.linalg.solve(expected_w2, power_w)
    unexplained_j = np.gradient(time_s) @ (power_w - design @ steps_w)
    return Fit(knots_s, steps_w, covariance_w2, -float(misfit) / 2, abs(float(unexplained_j)))


def _edge_steps_w(responses: Floats, power_w: Floats, noise_w2: Floats) -> Floats:
    """How large a step to expect at each edge. `responses` has a column for each, in order."""
    swing_w = float(np.ptp(power_w))
    # The most that any reading shows of the phase between two edges, and so of those by an edge.
    shown = np.abs(np.diff(responses, axis=1)).max(axis=0, initial=0)
    shown = np.minimum(np.append(shown, 1), np.append(1, shown))[: responses.shape[1]]
    moved = swing_w**2 > 30 * noise_w2.min()
    seen_w = swing_w * (3 + moved / np.maximum(shown, _BLIND))
    # Of a phase that falls between the sensor's looks, quiet readings prove nothing.
    steps_w: Floats = np.where(shown < _BLIND, np.maximum(seen_w, 5 * power_w.min()), seen_w)
    return steps_w
