"""True power over a short time, by iteratively reweighted Bayesian least squares.

Power is a sum of steps `a` at knots, and the readings are `y = H a + U b + noise`. `H` holds the
sensor's response to each step, and `U` the effect of an error `b` in its delay and response time.
Steps at the edges of windows have a wide prior. The others, on a grid, start with a narrow one,
which each round widens only where the readings ask for it. The equations are in
`docs/how-it-works.md`. Fits are made in blocks around the edges; a plain integral serves elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from ..arrays import Floats
from ..devices.possible import PLAUSIBLE_STEP_W
from ..sensors.profile import SensorProfile
from ..sensors.readings import Readings, noise_w2, step_response

# Limits on the time that the fits take.
MAX_BLOCKS = 2000
_BLOCK_KNOTS = 60
_BLOCK_EDGES = 400
_MAX_EDGE_STEPS = 80
_ROUNDS = 5  # More rounds change a 100 ms burst on an H100 by under 0.1%.

_LEVEL_PERIODS = 3  # To find the level beside its block, a fit reads this much further...
_LEVEL_S = 0.25  # ...or this much, if that is more.
_IDLE_HISTORY_S = 3.0  # More than the 2.4 s that the driver's buffer holds from before a start.
SPAN_DEVIATIONS = 4.0  # A time that may be anywhere in a span gets the span as its 95% interval.

# The knots.
_KNOTS_PER_PERIOD = 2
_KNOTS_PER_RESPONSE = 10
_CLEARANCE_SPACINGS = 0.55  # A knot of the grid that is this close to an edge is left out.
_LEVEL_KNOT_MEMORIES = 10  # The first knot sets the level, so it lies long before the readings.

# The priors. The swing is the highest reading minus the lowest.
_LEVEL_PRIOR_W2 = 1e8  # So wide that the level is free.
_DRIFT_SHARE = 0.01  # A card that warms or changes its clocks may step by this share anywhere...
_DRIFT_W = 0.1  # ...plus this.
_FIRST_GRID_SWINGS = 0.05  # A step on the grid, in the first round.
_NEIGHBOUR_WEIGHTS = (0.25, 0.5, 0.25)  # A step between two knots needs both to be allowed it.
_EDGE_SWINGS = 3.0  # The least for a step at an edge, which leaves its size to the readings.
_UNSEEN_SHARE = 0.01  # A phase was not seen if no reading shows more than this share of it.
_UNSEEN_LEVELS = 5.0  # An unseen phase may draw this many times the lowest reading.
_MOVED_VARIANCES = 30.0  # Readings moved if their squared swing is this many times the noise's.
_MAX_RESPONSE_ERROR = 0.4  # As a share of the response. Cards of one generation differ by less.

Busy = Literal["idle", "hidden", "busy", "unknown"]
"""What utilisation says of a window. "hidden" is a little work that one reading or none shows."""


@dataclass(frozen=True)
class FitOptions:
    """How much to fit, and what is known besides the readings."""

    max_blocks: int = MAX_BLOCKS
    """The most fits to make. With 0, the readings are only moved back by the sensor's lag."""
    cuts_s: Sequence[float] = ()
    """Edges that only divide a longer span. Power does not jump there, and errors cancel."""
    other_edges: Sequence[tuple[float, bool]] = ()
    """When other measurements began (True) and ended. Power may jump there too."""
    busy: Busy = "unknown"
    ceiling_w: float = PLAUSIBLE_STEP_W  # The most that the card could draw.

    @property
    def other_edges_s(self) -> list[float]:
        return [time_s for time_s, _ in self.other_edges]

    @property
    def idle(self) -> bool:
        """Whether the GPU did no work, so that no burst hides between two readings."""
        return self.busy == "idle"


@dataclass(frozen=True)
class FitBlock:
    """Energy from `start_s` to `end_s` comes from one fit, which reads `margin_s` further."""

    start_s: float
    end_s: float
    margin_s: float

    @property
    def read_span_s(self) -> tuple[float, float]:
        return self.start_s - self.margin_s, self.end_s + self.margin_s


def plan_blocks(
    profile: SensorProfile, edges_s: Floats, max_blocks: int, everywhere: bool = False
) -> list[FitBlock]:
    """Return blocks around sorted edges or, with `everywhere`, from the first edge to the last.

    If that would take more than `max_blocks`, only the two ends are fitted.
    """
    if not max_blocks:
        return []
    reach_s = profile.settle_s
    margin_s = reach_s + max(_LEVEL_PERIODS * profile.period_s, _LEVEL_S)
    length_s = max(_BLOCK_KNOTS * _knot_spacing_s(profile), 2 * reach_s)
    first_s, last_s = float(edges_s[0]), float(edges_s[-1])
    breaks = np.flatnonzero(np.diff(edges_s) > 2 * reach_s)
    starts_s = np.append(first_s, edges_s[breaks + 1] - reach_s)
    ends_s = np.append(edges_s[breaks] + reach_s, last_s)
    if everywhere and (last_s - first_s) / length_s <= max_blocks:
        starts_s, ends_s = starts_s[:1], ends_s[-1:]
    elif np.ceil((ends_s - starts_s) / length_s).sum() > max_blocks:
        reach_s = min(reach_s, (last_s - first_s) / 3)
        starts_s = np.array([first_s, last_s - reach_s])
        ends_s = np.array([first_s + reach_s, last_s])
    blocks = []
    for start_s, end_s in zip(starts_s, ends_s, strict=True):
        bounds_s = np.linspace(start_s, end_s, int(np.ceil((end_s - start_s) / length_s)) + 1)
        edge_counts = np.diff(np.searchsorted(edges_s, bounds_s))
        for (from_s, to_s), count in zip(pairwise(bounds_s.tolist()), edge_counts, strict=True):
            if count <= _BLOCK_EDGES:
                blocks.append(FitBlock(from_s, to_s, margin_s))
    return blocks


def ranges_to_keep_s(
    profile: SensorProfile, windows_s: Floats, max_blocks: int = MAX_BLOCKS
) -> Floats:
    """Return the ranges in which a `PowerReducer` must keep every reading for these windows."""
    edges_s = np.unique(windows_s)
    blocks = plan_blocks(profile, edges_s, max_blocks)
    fitted_s = np.reshape([block.read_span_s for block in blocks], (-1, 2))
    lagged_s = edges_s + profile.mean_lag_s
    plain_s = np.column_stack([lagged_s - profile.period_s, lagged_s + profile.period_s])
    history_s = (edges_s[0] - _IDLE_HISTORY_S, edges_s[0])
    return np.vstack([fitted_s, plain_s, history_s])


def unfitted_error_s(profile: SensorProfile, interval_s: Floats) -> Floats:
    """Return the deviation of an unfitted step's time, given the interval between readings."""
    return (profile.response_s + np.maximum(profile.period_s, interval_s)) / SPAN_DEVIATIONS


@dataclass(frozen=True)
class StepFit:
    """Steps of `steps_w` at `knots_s`. The first knot is so early that it sets the level."""

    knots_s: Floats
    steps_w: Floats
    covariance_w2: Floats
    unexplained_j: float  # How far the readings' integral is from the one that the fit predicts.

    def energy_weights_s(self, origin_s: float, times_s: Floats) -> Floats:
        """Return rows of weights that turn the steps into energy from `origin_s` to each time."""
        since_s = np.maximum(times_s[:, None] - self.knots_s, 0)
        weights_s: Floats = since_s - np.maximum(origin_s - self.knots_s, 0)
        return weights_s

    def variance_j2(self, weights_s: Floats) -> Floats:
        """Return the variance of the energy that each row of weights gives."""
        return variance_of_sums(weights_s, self.covariance_w2)


def variance_of_sums(weights: Floats, covariance: Floats) -> Floats:
    """Return the variance of a weighted sum for each row of `weights`."""
    variances: Floats = ((weights @ covariance) * weights).sum(axis=1)
    return np.maximum(variances, 0)


def fit_power(
    profile: SensorProfile,
    readings: Readings,
    edges_s: Floats,
    span_s: tuple[float, float],
    busy: Busy,
) -> StepFit:
    """Fit steps at the edges, and on a grid over `span_s`, to the readings."""
    time_s, power_w = readings.time_s, readings.power_w
    edges_s = edges_s[:: len(edges_s) // _MAX_EDGE_STEPS + 1]
    knots_s = _knots_s(profile, edges_s, span_s)
    # The unknowns are the level, the steps at edges, those on the grid, and the model's errors.
    knots = len(knots_s)
    at_edges, on_grid = slice(1, len(edges_s) + 1), slice(len(edges_s) + 1, knots)
    since_s = time_s[:, None] - knots_s
    responses = step_response(profile, since_s)
    error_s = readings.time_error_s[:, None]
    early, late = (step_response(profile, since_s + side * error_s) for side in (-1, 1))
    by_time_error = (late - early) / 2
    by_model_error = _model_errors(profile, since_s)

    steady_w2 = noise_w2(power_w)
    drift_w2 = (_DRIFT_SHARE * float(power_w.min()) + _DRIFT_W) ** 2
    prior_w2 = np.ones(knots + len(by_model_error))
    prior_w2[0] = _LEVEL_PRIOR_W2
    edge_steps_w = _edge_steps_w(responses[:, at_edges], power_w, steady_w2, busy)
    prior_w2[at_edges] = edge_steps_w**2 + drift_w2
    prior_w2[on_grid] = (_FIRST_GRID_SWINGS * float(np.ptp(power_w))) ** 2 + drift_w2
    slopes_w_s = np.diff(power_w) / np.maximum(np.diff(time_s), profile.period_s / 2)
    slope_at_reading_w_s = (np.append(slopes_w_s, 0) + np.append(0, slopes_w_s)) / 2
    error_w2 = steady_w2 + (slope_at_reading_w_s * readings.time_error_s) ** 2
    design = np.hstack([responses, np.zeros((len(time_s), len(by_model_error)))])
    for _ in range(_ROUNDS):
        weighted = design.T / error_w2
        precision = weighted @ design + np.diag(1 / prior_w2)
        covariance_w2 = np.linalg.inv(precision).astype(float)
        solution = covariance_w2 @ (weighted @ power_w)
        residual_w, steps_w = power_w - design @ solution, solution[:knots]
        error_w2 = steady_w2 + (by_time_error @ steps_w) ** 2
        design[:, knots:] = (by_model_error @ steps_w).T
        wanted_w2 = (solution**2 + np.diag(covariance_w2) / 2)[on_grid]
        prior_w2[on_grid] = np.convolve(wanted_w2, _NEIGHBOUR_WEIGHTS)[1:-1] + drift_w2
    unexplained_j = abs(float(np.gradient(time_s) @ residual_w))
    return StepFit(knots_s, steps_w, covariance_w2[:knots, :knots], unexplained_j)


def _knot_spacing_s(profile: SensorProfile) -> float:
    """Return the time between knots of the grid: as fine as the sensor can tell apart."""
    return max(profile.period_s / _KNOTS_PER_PERIOD, profile.response_s / _KNOTS_PER_RESPONSE)


def _knots_s(profile: SensorProfile, edges_s: Floats, span_s: tuple[float, float]) -> Floats:
    """Return the knot that sets the level, then the edges, then the grid."""
    spacing_s = _knot_spacing_s(profile)
    grid_s = np.arange(span_s[0], span_s[1], spacing_s)
    from_edge_s = np.abs(grid_s[:, None] - edges_s).min(axis=1, initial=np.inf)
    level_s = span_s[0] - _LEVEL_KNOT_MEMORIES * profile.memory_s
    grid_s = grid_s[from_edge_s > _CLEARANCE_SPACINGS * spacing_s]
    return np.concatenate([[level_s], edges_s, grid_s])


def response_error(profile: SensorProfile) -> float:
    """Return one standard deviation of the response time, as a share of that time."""
    return min(profile.timing_error_s / (profile.window_s / 2), _MAX_RESPONSE_ERROR)


def _model_errors(profile: SensorProfile, since_s: Floats) -> Floats:
    """Return the responses' change for one deviation of the delay, and of the response time."""
    error_s, share = profile.timing_error_s, response_error(profile)
    by_delay = step_response(profile, since_s - error_s) - step_response(profile, since_s + error_s)
    after_delay_s = since_s - profile.delay_s
    slower = step_response(profile, after_delay_s / (1 + share) + profile.delay_s)
    faster = step_response(profile, after_delay_s / (1 - share) + profile.delay_s)
    return np.array([by_delay, slower - faster]) / 2


def _edge_steps_w(responses: Floats, power_w: Floats, steady_w2: Floats, busy: Busy) -> Floats:
    """Return how large a step to expect at each edge. `responses` has a column for each edge."""
    swing_w = float(np.ptp(power_w))
    # The most that any reading shows of each phase, and the lesser of the two beside each edge.
    phase_shown = np.abs(np.diff(responses, axis=1)).max(axis=0, initial=0)
    shown = np.minimum(np.append(phase_shown, 1), np.append(1, phase_shown))[: responses.shape[1]]
    moved = swing_w**2 > _MOVED_VARIANCES * steady_w2.min()
    worked = moved if busy == "unknown" else busy != "idle"
    # The less the readings show of a phase with work, the larger its step may have been.
    steps_w: Floats = swing_w * (_EDGE_SWINGS + worked / np.maximum(shown, _UNSEEN_SHARE))
    if busy != "idle":  # Quiet readings prove nothing about a phase that none of them shows.
        unseen = shown < _UNSEEN_SHARE
        steps_w[unseen] = np.maximum(steps_w[unseen], _UNSEEN_LEVELS * power_w.min())
    return np.minimum(steps_w, max(PLAUSIBLE_STEP_W, _EDGE_SWINGS * swing_w))
