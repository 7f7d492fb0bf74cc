"""The power of labels that repeat, by Bayesian least squares over all the readings of a loop.

The readings are `y = X p + level + noise`. `p` holds a power for each part of each label, and `X`
the share of each reading that the part makes up. The fit is averaged over a grid of the sensor's
timing, and of how much a label's parts differ, each weighted by how well it explains the readings.
Each loop's energy is then divided by those powers. The equations are in `docs/how-it-works.md`.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Z95, Flags, Floats, running_total
from ..sensors.power_log import PowerLog
from ..sensors.profile import LONGEST_MEAN_S, SensorProfile
from ..sensors.readings import noise_w2
from .loop_design import TIMING_REACH, Design, Loops, Parts
from .step_fit import response_error, variance_of_sums

# The priors. The range is the most that a label may draw, and spreads are shares of it.
_RANGE_OF_CEILING = 0.55  # The range is about the card's limit, which is this share of the ceiling.
_RANGE_OF_MEAN = 8.0  # The range is at most this many times the loops' mean.
_LABEL_SPREAD = 0.6  # The standard deviation between labels.
_PART_SPREADS = np.array([0.015, 0.04, 0.1, 0.2, 0.4])  # Those tried between one label's parts.
_FLOOR_OF_MEAN = 0.08  # No label draws less: an H100's idle power is a tenth of its limit.
_UNSEEN_S = 0.0005  # No reading shows a briefer kind, such as the time between two `with` blocks.

# The noise.
_LEAST_READINGS = 8  # Fewer are not fitted.
_CLEARLY_BETTER = 0.8  # Phases have overruns if that leaves under this share of the misfit.
_MODEL_ERROR = 0.0005  # No sensor follows its model better, however long the loop.
_LEAST_DRIFT = 0.005  # A card's power moves by this share as it warms.
_INDEPENDENT_MISFITS = 8  # The model's error recurs in every pass, so it counts as this many.

# The grid of the sensor's timing.
_LEAST_DELAYS = 9
_MOST_DELAYS = 41
_RESPONSES = 7
_TIMING_SHARE = 0.5**0.5  # The delay and the response share the variance of the mean lag equally.
_RULED_OUT = 8.0  # A timing this far below the best log likelihood is left out of the fine grid.

# The intervals.
_SECTIONS = 8  # The loop is cut into this many sections of time, to see whether they agree.
_STUDENT_FACTOR = 2.36 / Z95  # Student's t for their seven degrees of freedom.
_EDGE_S = 0.0001  # Work starts and stops this far from where the readings and the label put it.
_IN_STEP_FACTOR = 3.0  # A loop is in step if evenly spread readings would cut a variance so much.
_GOLDEN = (5**0.5 - 1) / 2  # Multiples of this, modulo 1, are evenly spread.
_UNSTEADY_SHARE = 0.08  # Larger residuals show unsteady labels. A card at its limit has half this.
_UNSTEADY_PART = 0.25  # A label is named as unsteady if it causes this share of the residuals.
_UNSTEADY_BIAS = 0.25  # This share of a reading's residual energy may cross an edge in every pass.

_CHUNK_PHASES = 50_000  # Phases are cut into parts this many at a time, to bound the memory.


@dataclass(frozen=True)
class LoopEnergy:
    """The loops' energy, divided among their phases."""

    energy_j: Floats  # For each phase. NaN is unknown.
    uncertainty_w: Floats
    """For each kind, half the 95% interval of its mean power, given the loops' own energy."""
    systematic_w: Floats  # The part of `uncertainty_w` that repeating the loop would not reduce.
    single_w: Floats  # For each kind, how far one phase may be from the kind's mean, unnoticed.
    range_w: float  # How far a label may be from the mean of a kind that it shares with others.
    in_step: bool  # The loops keep step with the sensor, so the readings see them unevenly.
    whole_j: float  # The error that being in step adds to the loops' own energy.
    unsteady: Flags  # For each kind, whether its power varies much from phase to phase.


@dataclass(frozen=True)
class _LoopFit:
    """The power of each part, as `Parts` numbers them, and the covariances of those powers."""

    power_w: Floats
    sampled_w2: Floats  # The covariance if the sensor's timing were known.
    timing_w2: Floats  # What not knowing the timing adds.
    prior_pull_w2: Floats  # The part of `sampled_w2` that is due to the prior, and so recurs.
    even_w2: Floats  # What `sampled_w2` would be with readings spread evenly over the loop.
    scatter_w2: Floats  # The covariance by the disagreement between sections of the loop.
    unsteady_w2: Floats  # For each kind, the readings' variance from its changing between phases.
    time_s: Floats  # The true times of `residual_w`.
    residual_w: Floats  # The power that the labels leave unexplained.
    noise_w: float  # The root mean square of one reading's error.


def divide_loops(
    log: PowerLog,
    profile: SensorProfile | None,
    loops: Loops,
    loops_j: Floats,
    known_s: Floats,
    ceiling_w: float,
    idle_w: float | None = None,
) -> LoopEnergy:
    """Divide each loop's energy among its phases. `known_s` is each phase's time with readings."""
    mean_w = float(np.nansum(loops_j) / max(known_s.sum(), 1e-9))
    range_w = max(mean_w, min(_RANGE_OF_CEILING * ceiling_w, _RANGE_OF_MEAN * mean_w), 1.0)
    parts, fit = _fit_loop(loops, log, profile, mean_w, range_w)
    floors_w, ceilings_w = _bounds_w(log, loops, mean_w, idle_w or 0.0, max(ceiling_w, range_w))
    fit = replace(fit, power_w=_within_bounds_w(fit, parts, floors_w, ceilings_w))
    energy_j, parts_s = _modelled(fit, loops, parts)
    energy_j *= known_s / np.maximum(loops.lengths_s, 1e-12)
    energy_j = _adding_up_j(energy_j, floors_w[loops.kinds] * known_s, loops, loops_j)
    energy_j[(known_s <= 0) & (loops.lengths_s > 0)] = np.nan

    # Weights that turn the parts' powers into each kind's mean power, and into the loops' mean.
    to_kinds = parts.of_kinds * (parts_s + 1e-12)
    to_kinds /= to_kinds.sum(axis=1, keepdims=True)
    to_whole = parts_s[None] / max(parts_s.sum(), 1e-12)
    kinds_w, usual_s = to_kinds @ fit.power_w, loops.usual_s + 1e-9

    def variance_w2(covariance_w2: Floats) -> Floats:
        # The loops' energy is given, so only a kind's difference from their mean is uncertain.
        return variance_of_sums(to_kinds - to_whole, covariance_w2)

    sampled_w2 = variance_w2(fit.sampled_w2)
    in_step = bool((sampled_w2 > _IN_STEP_FACTOR * variance_w2(fit.even_w2) + 1e-9).any())
    random_w2 = np.maximum(sampled_w2, _STUDENT_FACTOR**2 * variance_w2(fit.scatter_w2))
    unsteady = fit.unsteady_w2 > _UNSTEADY_PART * fit.unsteady_w2.sum()
    unsteady &= fit.unsteady_w2.sum() > (_UNSTEADY_SHARE * mean_w) ** 2
    lasting_w2 = variance_w2(fit.timing_w2) + _edge_error_w(loops, kinds_w) ** 2
    reading_s = profile.response_s + profile.period_s if profile else 0.0
    if unsteady.any():
        crossing_w = _UNSTEADY_BIAS * fit.noise_w * reading_s / usual_s
        lasting_w2 += np.minimum(crossing_w, range_w / Z95) ** 2
    if profile and profile.cautious:
        # An unknown sensor may be as slow as any, and then labels differ more than they seem to.
        room_w = max(range_w - float(np.ptp(kinds_w)), 0.0) / Z95
        hidden_w = room_w * np.minimum(LONGEST_MEAN_S / 2 / usual_s, 1)[parts.kinds]
        same_kind = parts.kinds[:, None] == parts.kinds
        lasting_w2 += variance_w2(np.outer(hidden_w, hidden_w) * same_kind)
    whole_w = Z95 * np.sqrt(variance_of_sums(to_whole, fit.sampled_w2 + fit.timing_w2))[0]
    phases_per_reading = np.maximum(reading_s / usual_s, 1)
    return LoopEnergy(
        energy_j=energy_j,
        uncertainty_w=Z95 * np.sqrt(lasting_w2 + random_w2),
        systematic_w=Z95 * np.sqrt(lasting_w2 + variance_w2(fit.prior_pull_w2)),
        single_w=np.minimum(Z95 * fit.noise_w * phases_per_reading, range_w),
        range_w=range_w,
        in_step=in_step,
        whole_j=float(whole_w * known_s.sum()) if in_step else 0.0,
        unsteady=unsteady,
    )


def _bounds_w(
    log: PowerLog, loops: Loops, mean_w: float, idle_w: float, ceiling_w: float
) -> tuple[Floats, Floats]:
    """Return the least and the most power that each kind can draw."""
    lowest_w, highest_w = log.power_w.min(initial=mean_w), log.peak_w.max(initial=mean_w)
    floor_w = max(_FLOOR_OF_MEAN * mean_w, min(idle_w, lowest_w))
    unseen = loops.usual_s < _UNSEEN_S
    return np.where(unseen, lowest_w, floor_w), np.where(unseen, highest_w, ceiling_w)


def _within_bounds_w(fit: _LoopFit, parts: Parts, floors_w: Floats, ceilings_w: Floats) -> Floats:
    """Return the likeliest powers, given that each kind's mean is within its bounds."""
    to_kinds = parts.of_kinds / parts.of_kinds.sum(axis=1, keepdims=True)
    power_w, covariance_w2 = fit.power_w, fit.sampled_w2 + fit.timing_w2
    for _ in range(len(to_kinds)):
        moves_w = (to_kinds @ power_w).clip(floors_w, ceilings_w) - to_kinds @ power_w
        worst = np.abs(moves_w).argmax()
        if abs(moves_w[worst]) <= 1e-6:
            break
        # Condition the Gaussian on that kind's being at its bound.
        along_w2 = covariance_w2 @ to_kinds[worst]
        variance_w2 = to_kinds[worst] @ along_w2
        power_w = power_w + along_w2 * moves_w[worst] / variance_w2
        covariance_w2 = covariance_w2 - np.outer(along_w2, along_w2) / variance_w2
    return power_w


def _adding_up_j(energy_j: Floats, floors_j: Floats, loops: Loops, loops_j: Floats) -> Floats:
    """Lift the phases to their floors, keeping each kind's sum. Then scale them to `loops_j`."""
    above_j, kinds = np.maximum(energy_j - floors_j, 0), loops.kinds
    kinds_j = np.maximum(np.bincount(kinds, energy_j - floors_j), 0)
    above_j = above_j * (kinds_j / (np.bincount(kinds, above_j) + 1e-12))[kinds] + 1e-9 * energy_j
    loop = np.repeat(np.arange(len(loops_j)), np.diff(loops.firsts, append=len(kinds)))
    # A loop whose own mean is under the floors has them lowered.
    floors_j = floors_j * np.minimum(loops_j / (np.bincount(loop, floors_j) + 1e-12), 1)[loop]
    left_j = np.maximum(loops_j - np.bincount(loop, floors_j), 0)
    lifted_j: Floats = floors_j + above_j * (left_j / (np.bincount(loop, above_j) + 1e-30))[loop]
    return lifted_j


def _modelled(fit: _LoopFit, loops: Loops, parts: Parts) -> tuple[Floats, Floats]:
    """Return each phase's energy, with the residual that lies in it, and each part's total time."""
    energy_j, parts_s = np.empty(len(loops.kinds)), np.zeros(len(parts.kinds))
    time_s = np.concatenate([loops.windows_s[:1, 0] - 1, fit.time_s, loops.windows_s[-1:, 1] + 1])
    residual_w = np.pad(fit.residual_w, 1, "edge" if len(fit.residual_w) else "constant")
    residual_j = running_total(np.diff(time_s) * (residual_w[1:] + residual_w[:-1]) / 2)
    for first in range(0, len(energy_j), _CHUNK_PHASES):
        phases = np.arange(first, min(first + _CHUNK_PHASES, len(energy_j)))
        start_s, end_s, columns = parts.of(phases)
        parts_s += np.bincount(columns, end_s - start_s, len(parts_s))
        owners = np.repeat(phases - first, parts.counts(phases))
        energy_j[phases] = np.bincount(owners, (end_s - start_s) * fit.power_w[columns])
        energy_j[phases] += np.diff(np.interp(loops.windows_s[phases], time_s, residual_j))[:, 0]
    return np.maximum(energy_j, 1e-12), parts_s


def _edge_error_w(loops: Loops, kinds_w: Floats) -> Floats:
    """Return the error of each kind's mean power if the work is `_EDGE_S` from its edges."""
    steps_w = np.abs(np.diff(kinds_w[loops.kinds]))
    both_edges_w = np.append(0, steps_w) + np.append(steps_w, 0)
    errors_j = np.bincount(loops.kinds, both_edges_w) * _EDGE_S / 2**0.5
    durations_s = np.bincount(loops.kinds, loops.lengths_s)
    error_w: Floats = np.minimum(errors_j / (durations_s + 1e-9), np.ptp(kinds_w))
    return error_w


@dataclass(frozen=True)
class _Noise:
    variance_w2: Floats  # Of each reading.
    level_w2: float  # The variance of each block's level.
    redundancy: float  # For finding the timing, this many readings are worth one independent one.


def _priors_w2(parts: Parts, range_w: float, common_spread: float) -> Floats:
    """Return a covariance for each of `_PART_SPREADS`. All parts may be off by `common_spread`."""
    same_kind = parts.kinds[:, None] == parts.kinds
    of_parts = _PART_SPREADS[:, None, None] ** 2 * np.eye(len(same_kind))
    of_parts += _LABEL_SPREAD**2 * np.diag(parts.is_overrun)
    priors_w2: Floats = range_w**2 * (common_spread**2 + _LABEL_SPREAD**2 * same_kind + of_parts)
    return priors_w2


class _LeastSquares:
    """The least squares problem of one design. Its powers are differences from the loops' mean."""

    def __init__(self, design: Design, parts: Parts, mean_w: float, range_w: float) -> None:
        self._design, self._parts, self._mean_w = design, parts, mean_w
        self._power_w = design.readings.power_w - mean_w
        priors_w2 = _priors_w2(parts, range_w, common_spread=1.0)
        self._precisions = np.linalg.inv(priors_w2)
        self._log_determinants = np.linalg.slogdet(priors_w2)[1]
        self._block_starts = np.flatnonzero(np.diff(design.blocks, prepend=-1))

    def misfit_w2(self, profile: SensorProfile) -> float:
        """Return the variance that a quick fit, at the profile's timing, leaves in a reading."""
        matrix, power_w = self._design.matrix(profile), np.zeros(len(self._parts.kinds))
        for _ in range(2):
            power_w = self._solve(self._whiten(matrix, self._noise(profile, power_w, 0.0)))[1][-1]
        return float(np.mean((self._power_w - matrix @ power_w) ** 2))

    def fit(self, profile: SensorProfile, briefest_s: float) -> _LoopFit:
        """Fit on a coarse grid of the sensor's timing, and then on a finer one."""
        design = self._design
        noise = self._noise(profile, np.zeros(len(self._parts.kinds)), 0.0)
        best, power_w = profile, self._solve(self._whiten(design.matrix(profile), noise))[1][-1]
        ranges = np.array([[-TIMING_REACH, TIMING_REACH]] * 2)
        for _ in ("coarse", "fine"):
            grid, spacing = _timing_grid(ranges, profile, briefest_s)
            noise = self._noise(best, power_w, spacing[0] * profile.timing_error_s / 3)
            sensors = [_with_timing(profile, *point) for point in grid]
            solved = [self._solve(self._whiten(design.matrix(one), noise))[:2] for one in sensors]
            # These have a row for each timing, and a column for each of `_PART_SPREADS`.
            likelihoods, powers_w = (np.array(column) for column in zip(*solved, strict=True))
            logs = likelihoods - (grid**2).sum(axis=1, keepdims=True) / 2
            by_timing = likelihoods.max(axis=1, keepdims=True)
            cautious = logs - by_timing + by_timing / noise.redundancy
            timing, spread = np.unravel_index(logs.argmax(), logs.shape)
            best, power_w = sensors[timing], powers_w[timing, spread]
            likely = grid[cautious.max(axis=1) > cautious.max() - _RULED_OUT]
            lows, highs = likely.min(axis=0) - spacing / 2, likely.max(axis=0) + spacing / 2
            ranges = np.column_stack([lows, highs]).clip(-TIMING_REACH, TIMING_REACH)
        return self._average(best, noise, _chances(logs), _chances(cautious), powers_w)

    def _average(
        self, best: SensorProfile, noise: _Noise, chances: Floats, cautious: Floats, fits_w: Floats
    ) -> _LoopFit:
        """Average the grid's fits by `chances`, and find their spread by the `cautious` chances."""
        design, readings, by_spread = self._design, self._design.readings, chances.sum(axis=0)
        power_w = np.tensordot(chances, fits_w, 2)
        apart_w = (fits_w - power_w).reshape(chances.size, -1)
        matrix = design.matrix(best)
        whitened = self._whiten(matrix, noise)
        offsets_s = (np.arange(len(matrix)) * _GOLDEN % 1 - 0.5) * best.period_s
        evenly_spread = self._whiten(design.matrix(best, offsets_s), noise)
        sampled_w2, even_w2 = (
            np.tensordot(by_spread, np.linalg.inv(self._solve(rows)[2]), 1)
            for rows in (whitened, evenly_spread)
        )
        # The jackknife: fit again without each section in turn.
        sections = np.arange(len(matrix)) * _SECTIONS // len(matrix)
        refits_w = np.array(
            [by_spread @ self._solve(whitened[sections != out])[1] for out in range(_SECTIONS)]
        )
        refits_w -= refits_w.mean(axis=0)

        residual_w = self._power_w - matrix @ power_w
        levels_w = self._block_means_w(residual_w)[design.blocks]
        squares_w2 = (residual_w - levels_w) ** 2
        expected_w2 = noise_w2(readings.power_w)
        expected_w2 += self._timing_w2(best, power_w, readings.time_error_s)
        # A label whose power varies shows in the squared residuals of the readings that it makes.
        shown = (matrix @ self._parts.of_kinds.T) ** 2
        varying_w2 = np.linalg.lstsq(shown, squares_w2 - expected_w2, rcond=0.05)[0]
        return _LoopFit(
            power_w=power_w + self._mean_w,
            sampled_w2=sampled_w2,
            timing_w2=(apart_w.T * cautious.ravel()) @ apart_w,
            prior_pull_w2=sampled_w2 @ self._precisions[by_spread.argmax()] @ sampled_w2,
            even_w2=even_w2,
            scatter_w2=refits_w.T @ refits_w * (_SECTIONS - 1) / _SECTIONS,
            unsteady_w2=np.maximum(varying_w2, 0) * shown.mean(axis=0),
            time_s=readings.time_s - best.mean_lag_s,
            residual_w=residual_w if design.has_all else levels_w,
            noise_w=float(np.sqrt(np.mean(squares_w2 + expected_w2))),
        )

    def _whiten(self, matrix: Floats, noise: _Noise) -> Floats:
        """Append the readings as a column, and scale so that the noise is independent and 1."""
        rows = np.column_stack([matrix, self._power_w])
        weights, blocks = 1 / noise.variance_w2, self._design.blocks
        totals = np.add.reduceat(weights, self._block_starts)
        means = np.add.reduceat(rows * weights[:, None], self._block_starts) / totals[:, None]
        # Subtracting this share of each block's mean removes the noise of the block's level.
        shares = 1 - (1 + noise.level_w2 * totals) ** -0.5
        whitened: Floats = (rows - (shares[:, None] * means)[blocks]) * np.sqrt(weights)[:, None]
        return whitened

    def _solve(self, whitened: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the log likelihood, the powers and their precision, for each part spread."""
        gram = whitened.T @ whitened
        precisions, projected = self._precisions + gram[:-1, :-1], gram[-1, :-1]
        right_sides = np.tile(projected[:, None], (len(precisions), 1, 1))
        powers_w = np.linalg.solve(precisions, right_sides)[..., 0].astype(float)
        log_determinants = np.linalg.slogdet(precisions)[1] + self._log_determinants
        return (powers_w @ projected - gram[-1, -1] - log_determinants) / 2, powers_w, precisions

    def _block_means_w(self, residual_w: Floats) -> Floats:
        blocks = self._design.blocks
        return np.bincount(blocks, residual_w) / np.bincount(blocks)

    def _noise(self, profile: SensorProfile, power_w: Floats, error_s: float) -> _Noise:
        """Return the noise that a fit leaves. `error_s` is how far its timing may be off."""
        design, readings = self._design, self._design.readings
        residual_w = self._power_w - design.matrix(profile) @ power_w
        levels_w, count = self._block_means_w(residual_w), len(residual_w)
        timing_w2 = self._timing_w2(profile, power_w, np.hypot(readings.time_error_s, error_s))
        steady_w2 = noise_w2(readings.power_w) + count * (_MODEL_ERROR * self._mean_w) ** 2
        degrees = max(count - len(levels_w) - min(len(power_w), count // 2), 1)
        seen_w2 = ((residual_w - levels_w[design.blocks]) ** 2).sum() / degrees
        misfit_w2 = max(seen_w2 - timing_w2.mean(), 0.0)
        variance_w2 = steady_w2 + timing_w2 + misfit_w2
        level_w2 = float(np.mean(levels_w**2)) + (_LEAST_DRIFT * self._mean_w) ** 2
        misfit_share = float(misfit_w2 / variance_w2.mean())
        return _Noise(variance_w2, level_w2, 1 + misfit_share * count / _INDEPENDENT_MISFITS)

    def _timing_w2(self, profile: SensorProfile, power_w: Floats, error_s: Floats) -> Floats:
        """Return each reading's variance from having been taken `error_s` earlier or later."""
        early, on_time, late = (
            self._design.matrix(profile, side * error_s) @ power_w for side in (-1, 0, 1)
        )
        variance_w2: Floats = ((early - on_time) ** 2 + (late - on_time) ** 2) / 2
        return variance_w2


def _fit_loop(
    loops: Loops, log: PowerLog, profile: SensorProfile | None, mean_w: float, range_w: float
) -> tuple[Parts, _LoopFit]:
    """Cut the phases and fit the parts. With too few readings, every label gets the loops' mean."""
    parts = Parts(loops, profile.period_s if profile else 1.0)
    if profile and mean_w > 0:
        design = Design(log, profile, loops, parts)
        if len(design.blocks) >= _LEAST_READINGS:
            problem = _LeastSquares(design, parts, mean_w, range_w)
            late = Parts(loops, profile.period_s, overruns=True)
            other = _LeastSquares(Design(log, profile, loops, late), late, mean_w, range_w)
            if other.misfit_w2(profile) < _CLEARLY_BETTER * problem.misfit_w2(profile):
                parts, problem = late, other
            return parts, problem.fit(profile, max(float(loops.usual_s.min()), 1e-4))
    prior_w2 = _priors_w2(parts, range_w, common_spread=0.0)[-1]
    return parts, _LoopFit(
        power_w=np.full(len(prior_w2), mean_w),
        sampled_w2=prior_w2,
        timing_w2=np.zeros_like(prior_w2),
        prior_pull_w2=prior_w2,
        even_w2=prior_w2,
        scatter_w2=np.zeros_like(prior_w2),
        unsteady_w2=np.zeros(len(parts.of_kinds)),
        time_s=np.empty(0),
        residual_w=np.empty(0),
        noise_w=range_w,
    )


def _chances(logs: Floats) -> Floats:
    """Turn logs of weights into chances that add up to 1."""
    chances: Floats = np.exp(logs - logs.max())
    return chances / float(chances.sum())


def _timing_grid(
    ranges: Floats, profile: SensorProfile, briefest_s: float
) -> tuple[Floats, Floats]:
    """Return rows of (delay, response), and the spacing of each, in standard deviations."""
    delay_range, response_range = ranges
    wanted_spacing_s = min(briefest_s, profile.response_s) / 4
    wanted = np.ptp(delay_range) * profile.timing_error_s / wanted_spacing_s
    count = int(np.clip(wanted, _LEAST_DELAYS, _MOST_DELAYS))
    delays = np.linspace(delay_range[0], delay_range[1], count)
    responses = np.linspace(response_range[0], response_range[1], _RESPONSES)
    spacing = np.ptp(ranges, axis=1) / (count - 1, _RESPONSES - 1)
    return np.dstack(np.meshgrid(delays, responses)).reshape(-1, 2), spacing


def _with_timing(profile: SensorProfile, delay: float, response: float) -> SensorProfile:
    """Move the delay and the response by some standard deviations, within a profile's bounds."""
    delay_s = profile.delay_s + _TIMING_SHARE * delay * profile.timing_error_s
    response_s = profile.response_s * np.exp(_TIMING_SHARE * response * response_error(profile))
    return replace(
        profile,
        delay_s=float(np.clip(delay_s, -1, 10)),
        response_s=float(np.clip(response_s, 1e-4, 60)),
    )
