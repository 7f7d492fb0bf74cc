"""Inferring a sensor's model from steps in power, by Bayes' rule over a grid of models.

A model has a shape, which is a first-order lag or a moving mean of some length, and a delay. Arrays
over the grid have a row for each shape and a column for each delay. The equations are in
`docs/how-it-works.md`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from ..arrays import Flags, Floats
from ..devices.possible import PLAUSIBLE_STEP_W
from .evidence import SeenStep, Side
from .profile import PART_TIME_SHARE, SensorKind, SensorProfile
from .readings import noise_w2, update_jitter_s
from .steps import EARLIEST_S, LATEST_S

# A lag's window is twice its time constant, so that it has the mean lag of a mean over that window.
_LAG_WINDOWS_S = np.geomspace(0.004, 2.4, 56)
_MEAN_WINDOWS_S = np.geomspace(0.004, 1.5, 56)
_WINDOWS_S = np.concatenate([_LAG_WINDOWS_S, _MEAN_WINDOWS_S])
_IS_LAG = np.arange(len(_WINDOWS_S)) < len(_LAG_WINDOWS_S)
_IS_SLOWER = _WINDOWS_S[:, None] <= _WINDOWS_S  # For each shape, which are at least as slow.
# The delays are 1 ms apart near zero, and a sixth of their size apart beyond this scale.
_DELAY_SCALE_S = 0.006
_DELAYS_S = _DELAY_SCALE_S * np.sinh(
    np.linspace(math.asinh(EARLIEST_S / _DELAY_SCALE_S), math.asinh(LATEST_S / _DELAY_SCALE_S), 48)
)
_DELAY_WIDTHS_S = np.gradient(_DELAYS_S)

# All that follow were chosen on two recordings of an H100, and on random simulated sensors.
# The likelihood of a step:
_LOAD_ERROR = {"rise": 0.08, "fall": 0.025, "untimed": 0.04}
"""A real load's error beside a clean step, as a share. It ramps at its start, and ends cleanly."""
_GRID_ERROR = 0.006  # The nearest model's error beside the sensor, as a share of the step.
_MOST_DEGREES = 6  # Of freedom. A load's errors last for several readings, so more do not help.
_WORST_MISFIT = 9.0  # A step is left out if no model's squared error is under this many expected.
_LOAD_EDGE_S = 0.001  # How closely work usually follows its edge: an H100's time to full power.
SLACK_SHARE = 0.3  # The share of programs that do something else between an edge and the work.
_SLACK_S = 0.05  # How long such programs usually take between the two.
_OUTSIDE_SHARE = 0.03  # The share whose work lies outside its edges, as when it is not waited for.
_MISTIMED_SHARE = 0.2  # The share of steps that come at another time than most.
_RAMP_SHARE = 0.05  # The share that look slow because the load ramps.
_FAULT_SHARE = 1e-5  # The share that look like anything because a reading is faulty.

# The prior:
_PROFILE_SHARE = 0.8  # The chance that a card is like the others of its generation.
_PROFILE_SPREAD = 0.25  # How much such cards differ: the deviation of the log of their windows.
_ONE_PERIOD_SHARE = 0.25  # The chance of a mean over one period, as half the published sensors are.
_ONE_PERIOD_SHARE_OF_MEANS = 0.8  # Cards with a longer mean have that one on some drivers.
_USUAL_DELAY_S = 0.02  # The scale of the Cauchy prior on the delay. An H100's delay is 3.5 ms.

# Reading the posterior:
_RULED_OUT = 0.025  # Models with less than this chance in all are outside a 95% interval.
_SIMILAR = math.exp(-2)  # The similarity of a window that is two spreads from a profile's.
_NEAR_DELAY_ERRORS = 3.0  # A delay within this many timing errors matches a profile's.
_SURE_OF_KIND = 0.9  # A model is sure if its kind has this chance...
_SURE_SPREAD = 0.35  # ...and the deviation of the log of its window is under this.
_CANDIDATE_SPREAD = 0.15  # Under this deviation, the fit allows for the error without candidates.
_GRID_TIMING_SHARE = 0.016  # Windows are 11% apart, so the lag's deviation is this share of one.
_LEAST_TIMING_JITTERS = 0.64  # Polls or stamps in step with the updates hide when those come.


@dataclass(frozen=True)
class InferredModel:
    profile: SensorProfile
    """The likeliest model. Its timing error is the deviation of the mean lag over all models."""
    candidates: Sequence[SensorProfile]  # The most different models that are not ruled out.
    steps: int  # How many steps were informative.
    sure: bool  # The kind is clear, and the window is well known.
    rules_out_start: bool  # The steps contradict the profile that the inference started from.


def infer_sensor_model(start: SensorProfile, steps: Sequence[SeenStep]) -> InferredModel | None:
    """Update the profile `start` with some steps. Return None if none of them is informative."""
    likelihoods = [(step.side, one) for step in steps if (one := _likelihood(step)) is not None]
    if not likelihoods:
        return None
    posterior = _prior(start)
    for side in ("rise", "fall", "untimed"):
        if of_side := [likelihood for its_side, likelihood in likelihoods if its_side == side]:
            logs = np.log(of_side).sum(axis=0)
            posterior = posterior * (np.exp(logs - logs.max()) @ _apparent_delays(side))
            posterior /= posterior.sum()
    kinds = _shapes_of_kinds(start.period_s)
    chances = {kind: float(posterior[shapes].sum()) for kind, shapes in kinds.items()}
    likeliest = max(chances, key=lambda kind: chances[kind])
    profile, spread = _mean_model(start, likeliest, kinds[likeliest], posterior)
    candidates = [
        _mean_model(start, kind, kinds[kind], posterior)[0]
        for kind, chance in chances.items()
        if kind != likeliest and chance > _RULED_OUT
    ]
    if spread > _CANDIDATE_SPREAD or candidates:
        candidates += _extreme_models(start, posterior, kinds)
    return InferredModel(
        profile,
        candidates,
        steps=len(likelihoods),
        sure=chances[likeliest] > _SURE_OF_KIND and spread < _SURE_SPREAD,
        rules_out_start=float(posterior[_similarity(start) > _SIMILAR].sum()) < _RULED_OUT,
    )


def is_informative(step: SeenStep) -> bool:
    """Return whether any model fits a step."""
    return _likelihood(step) is not None


def contradicts(profile: SensorProfile, step: SeenStep) -> bool:
    """Return whether one step speaks clearly against a profile."""
    if (likelihood := _likelihood(step)) is None:
        return False
    by_true_delay = likelihood @ _apparent_delays(step.side)
    away_s = np.abs(_DELAYS_S - profile.delay_s) - _DELAY_WIDTHS_S
    near_delays = away_s <= _NEAR_DELAY_ERRORS * profile.timing_error_s
    near_profile = by_true_delay[_similarity(profile) > _SIMILAR][:, near_delays]
    return bool(near_profile.max() < _RULED_OUT * by_true_delay.max())


@lru_cache(maxsize=128)
def _likelihood(step: SeenStep) -> Floats | None:
    """Return a step's likelihood for each shape and apparent delay, or None if no model fits."""
    misfit = _misfits(step)
    degrees = max(len(step.time_s) - len(step.edges_s) - 1, 1)
    scale = max(float(misfit.min()) / min(degrees, _MOST_DEGREES), 1.0)
    if scale > _WORST_MISFIT:
        return None
    error_s = np.hypot(min(*step.time_error_s, update_jitter_s(step.period_s)), _LOAD_EDGE_S / 2)
    clean = np.exp((misfit.min() - misfit) / (2 * scale)) @ _smoothing(round(float(error_s), 4))
    any_delay = (clean @ _DELAY_WIDTHS_S / _DELAY_WIDTHS_S.sum())[:, None]
    any_slower = _IS_SLOWER @ any_delay / _IS_SLOWER.sum(axis=1, keepdims=True)
    likelihood: Floats = (
        (1 - _MISTIMED_SHARE) * clean
        + _MISTIMED_SHARE * any_delay
        + _RAMP_SHARE * any_slower
        + _FAULT_SHARE * any_delay.max()
    )
    return likelihood


def _misfits(step: SeenStep) -> Floats:
    """Fit a level and the step's heights under each model. Return the weighted squared errors."""
    time_s, power_w = np.array(step.time_s), np.array(step.power_w)
    slopes_w_s = np.abs(np.diff(power_w)) / np.maximum(np.diff(time_s), step.period_s / 2)
    steepest_w_s = np.maximum(np.append(slopes_w_s, 0), np.append(0, slopes_w_s))
    timing_w = steepest_w_s * np.array(step.time_error_s)
    load_w = _LOAD_ERROR[step.side] * (power_w - power_w.min())
    grid_w = _GRID_ERROR * float(np.ptp(power_w))
    weights = 1 / (noise_w2(power_w) + timing_w**2 + load_w**2 + grid_w**2)

    # The axes are shape, delay, edge and reading.
    since_s = np.maximum(time_s - np.array(step.edges_s)[:, None] - _DELAYS_S[:, None, None], 0)
    lags = -np.expm1(-2 * since_s / _LAG_WINDOWS_S[:, None, None, None])
    means = np.minimum(since_s / _MEAN_WINDOWS_S[:, None, None, None], 1)
    responses = np.concatenate([lags, means])
    # Subtracting the weighted means fits the level.
    responses -= (responses @ weights / weights.sum())[..., None]
    power_w = power_w - power_w @ weights / weights.sum()
    weighted = responses * weights
    precision = weighted @ responses.swapaxes(-1, -2)
    precision += np.eye(len(step.edges_s)) / PLAUSIBLE_STEP_W**2
    projected = weighted @ power_w
    heights_w = np.linalg.solve(precision, projected[..., None])[..., 0]
    misfit: Floats = power_w**2 @ weights - (heights_w * projected).sum(axis=-1)
    return misfit


@cache
def _smoothing(error_s: float) -> Floats:
    """Return a matrix that averages over the delays, with a Gaussian of deviation `error_s`."""
    kernel = _gaussian(_DELAYS_S[:, None] - _DELAYS_S, error_s) * _DELAY_WIDTHS_S[:, None]
    smoothing: Floats = kernel / kernel.sum(axis=0)
    return smoothing


def _gaussian(distance: Floats, deviation: Floats | float) -> Floats:
    return np.exp(-((distance / deviation) ** 2) / 2)


@cache
def _apparent_delays(side: Side) -> Floats:
    """Return the chance that a step shows each delay (rows), given each true delay (columns)."""
    widths_s = _DELAY_WIDTHS_S[:, None]
    if side == "untimed":
        return np.tile(widths_s / widths_s.sum(), len(_DELAYS_S))
    # Work that lies inside its window makes a rise look late, and a fall look early.
    inside_s = (_DELAYS_S[:, None] - _DELAYS_S) * (-1 if side == "fall" else 1)
    shares = np.where(inside_s > 0, SLACK_SHARE, _OUTSIDE_SHARE)
    with_slack: Floats = shares * np.exp(-np.abs(inside_s) / _SLACK_S) / _SLACK_S * widths_s
    return with_slack + (1 - SLACK_SHARE - _OUTSIDE_SHARE) * _smoothing(_LOAD_EDGE_S)


def _prior(start: SensorProfile) -> Floats:
    """Return the prior: any shape with a short delay, and more weight near a known profile."""
    delays = _DELAY_WIDTHS_S / (1 + (_DELAYS_S / _USUAL_DELAY_S) ** 2)
    delays *= np.exp(np.minimum(_DELAYS_S, 0) / (2 * _LOAD_EDGE_S))  # A delay is rarely negative.

    def grid(by_shape: Floats, by_delay: Floats) -> Floats:
        return np.outer(by_shape / by_shape.sum(), by_delay / by_delay.sum())

    any_shape = grid(np.ones(len(_WINDOWS_S)), delays)
    mean_over_period = replace(start, kind="average", response_s=start.period_s)
    known_mean = start.kind == "average" and not start.cautious
    share = _ONE_PERIOD_SHARE_OF_MEANS if known_mean else _ONE_PERIOD_SHARE
    unknown = (1 - share) * any_shape + share * grid(_similarity(mean_over_period), delays)
    if start.cautious:
        return unknown
    error_s = np.hypot(start.timing_error_s, _DELAY_WIDTHS_S)
    near_start = grid(_similarity(start), _gaussian(_DELAYS_S - start.delay_s, error_s) * delays)
    return _PROFILE_SHARE * near_start + (1 - _PROFILE_SHARE) * unknown


def _similarity(profile: SensorProfile) -> Floats:
    """Return how much each shape resembles a profile's, from 0 to 1."""
    log_ratios = np.log(_WINDOWS_S / np.clip(profile.window_s, _WINDOWS_S[0], _WINDOWS_S[-1]))
    if profile.kind == "part_time":  # So brief a window shows neither its shape nor its length.
        return _gaussian(log_ratios, 2 * _PROFILE_SPREAD)
    same_kind = _IS_LAG if profile.kind == "lag" else ~_IS_LAG
    return _gaussian(log_ratios, _PROFILE_SPREAD) * same_kind


def _shapes_of_kinds(period_s: float) -> dict[SensorKind, Flags]:
    """Return which shapes are of each kind, for a sensor with this period."""
    brief = PART_TIME_SHARE * period_s > _WINDOWS_S
    return {"part_time": brief, "lag": _IS_LAG & ~brief, "average": ~_IS_LAG & ~brief}


def _mean_model(
    start: SensorProfile, kind: SensorKind, shapes: Flags, posterior: Floats
) -> tuple[SensorProfile, float]:
    """Return the posterior mean of some shapes, and the deviation of the log of their windows."""
    chances = posterior * shapes[:, None]
    chances /= chances.sum()
    by_shape = chances.sum(axis=1)
    mean_log = float(by_shape @ np.log(_WINDOWS_S))
    spread = float(np.sqrt(by_shape @ (np.log(_WINDOWS_S) - mean_log) ** 2))
    window_s = math.exp(mean_log)
    lag_s = float((chances * (_WINDOWS_S[:, None] / 2 + _DELAYS_S)).sum())
    # The candidates cover windows that are over twice as long or short, so those are clipped here.
    lags_s = np.clip(_WINDOWS_S, window_s / 2, 2 * window_s)[:, None] / 2 + _DELAYS_S
    variance_s2 = float((posterior * (lags_s - lag_s) ** 2).sum())
    timing_s = math.sqrt(variance_s2 + _LOAD_EDGE_S**2 + (_GRID_TIMING_SHARE * window_s) ** 2)
    timing_s = max(timing_s, _LEAST_TIMING_JITTERS * update_jitter_s(start.period_s))
    profile = replace(
        start,
        kind=kind,
        response_s=round(window_s / 2 if kind == "lag" else window_s, 4),
        delay_s=round(max(lag_s - window_s / 2, EARLIEST_S), 4) + 0.0,  # Never -0.0.
        timing_error_s=round(timing_s, 4),
        cautious=False,
    )
    return profile, spread


def _extreme_models(
    start: SensorProfile, posterior: Floats, kinds: dict[SensorKind, Flags]
) -> list[SensorProfile]:
    """Return the quickest and the slowest model that are not ruled out."""
    order = np.argsort(_WINDOWS_S)
    cumulative = np.cumsum(posterior.sum(axis=1)[order])
    extremes = []
    for shape in order[np.searchsorted(cumulative, (_RULED_OUT, 1 - _RULED_OUT))]:
        kind = next(kind for kind, shapes in kinds.items() if shapes[shape])
        only = np.arange(len(_WINDOWS_S)) == shape
        given_shape = posterior * only[:, None] / posterior[shape].sum()
        extremes.append(_mean_model(start, kind, only, given_shape)[0])
    return extremes
