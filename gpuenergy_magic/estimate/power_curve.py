"""Corrected power as constant pieces between nodes, each piece with its energy and variance."""

from dataclasses import replace

import numpy as np

from ..arrays import Flags, Floats, Indices, between, range_swings, running_total, swings_near
from ..sensors.power_log import PowerLog
from ..sensors.profile import SensorProfile
from ..sensors.readings import SLOW_JITTER_PERIODS, timed_readings, without_spikes
from .step_fit import (
    SPAN_DEVIATIONS,
    FitBlock,
    FitOptions,
    StepFit,
    fit_power,
    plan_blocks,
    unfitted_error_s,
)

# Chosen on recordings of an H100, on metered logs of four other cards, and on simulated sensors.
_MOVED_SHARE = 0.3  # Readings that swing by this share of the lowest one show a load.
_IMPOSSIBLE_SHARE = 0.03  # A fit is impossible if this much energy is negative or unexplained.
_IMPOSSIBLE_FITS = 1 / 3  # A model is impossible if this share of its fits are.
_HANDOVER_LAGS = 1 / 3  # Where a fit meets the plain integral, a change may be this far off.
_STRAY_REACH_PERIODS = 1.5  # A step of the grid that is this close to an edge...
_STRAY_ERROR_PERIODS = 0.1  # ...may be placed this far off.
_SAME_EDGE_PERIODS = 0.04  # Edges this close are one, as when two measurements wrap one block.
_CROWDED_PHASES = 4  # A fit cannot tell this many phases apart...
_CROWDED_PERIODS = 1.5  # ...if they pass within this many periods, or response times.
_BRIEF_PHASES_FACTOR = 2.0  # Between brief phases, a label's own pause doubles an edge's variance.
_FLOOR_OF_HIGHEST = 1 / 15  # Idle power is seldom under this share of a load's...
_FLOOR_OF_LOWEST = 0.8  # ...and also under this share of the lowest reading.
_UNSEEN_DIP_PERIODS = 0.25  # A shorter phase cannot be shown to dip below the lowest reading.
_SPIKE_FACTOR = 1.1  # Power this far above a quick sensor's highest reading is a spike.
_SMOOTHING_PERIODS = (1, 2, 3, 5)  # A spike is averaged over each of these until it is gone.
_LOAD_SWINGS = 3.0  # A load that the sensor barely saw may be this many times the readings' swing.
_LAUNCH_S = 0.00045  # The deviation of how late work begins after its edge.
_UNEVEN_S = 1.25e-5  # Kernels differ in power, which adds this variance for each second...
_UNEVEN_UNTIL_S = 0.1  # ...of a window, up to this length.


class PowerCurve:
    """The readings moved back by the sensor's mean lag, with fits in their place near edges."""

    def __init__(
        self, log: PowerLog, profile: SensorProfile, windows_s: Floats, options: FitOptions
    ) -> None:
        self._log, self._profile, self._options, self._windows_s = log, profile, options, windows_s
        self._edges_s = edges_s = np.unique(windows_s)
        self._window_edges: Indices = np.searchsorted(edges_s, windows_s)
        self._by_start: Indices = np.argsort(windows_s[:, 0], kind="stable")
        self._sorted_starts_s = windows_s[self._by_start, 0]
        self._is_cut = np.isin(edges_s, options.cuts_s)
        blocks, gaps_s = self._blocks(), self._gaps_s()
        bounds_s = np.ravel([(block.start_s, block.end_s) for block in blocks])
        nodes_s = np.concatenate([log.time_s, edges_s, bounds_s, gaps_s.ravel()])
        self.nodes_s = np.unique(nodes_s.clip(edges_s[0], edges_s[-1]))
        self.spans_s = np.diff(self.nodes_s)

        # For each piece, at first from the plain integral:
        lagged_s, last_row = self.nodes_s + profile.mean_lag_s, len(log.time_s) - 1
        totals_j = log.total_at(log.area_j, lagged_s, profile.mean_lag_s)
        self.energy_j = np.maximum(np.diff(totals_j), 0)
        self.variance_j2 = np.diff(np.interp(lagged_s, log.time_s, log.sampling_j2))
        self.peak_w = log.peak_w[np.searchsorted(log.time_s, lagged_s[1:]).clip(max=last_row)]
        self.peak_w[np.isin(self.nodes_s[1:], edges_s) | (not log.thinned)] = np.nan

        # For each edge, at first as if it were not fitted:
        reach_s = profile.settle_s + 2 * profile.timing_error_s
        self._swing_w = swings_near(log.time_s, log.power_w, edges_s, reach_s)
        self._timing_j2 = (self._swing_w * profile.timing_error_s) ** 2
        after = np.searchsorted(log.time_s, edges_s).clip(max=last_row)
        thinned_s = (log.time_s[after] - log.time_s[(after - 1).clip(min=0)]) * log.thinned
        unfitted_s = unfitted_error_s(profile, thinned_s)
        self._before_j2 = (self._swing_w * unfitted_s) ** 2  # For a window that ends there.
        self._after_j2 = self._before_j2.copy()  # For a window that starts there.

        self._within_j2 = np.full(len(windows_s), np.nan)  # For each window inside one block.
        self._impossible: list[bool] = []  # For each fit in which the power moved.
        crowded = self._crowded_edges()
        jumps_s = self._with_other_edges(edges_s[~crowded & ~self._is_cut])
        for block in blocks:
            self._fit(block, jumps_s[between(jumps_s, *block.read_span_s)])
        if profile.slow:
            self._widen_handovers(bounds_s)
        if not options.idle:
            level_w = np.interp(edges_s, log.time_s, log.power_w)
            self._timing_j2 += crowded * (level_w * unfitted_s) ** 2
        for start_s, end_s in gaps_s:
            self._mark_gap(start_s, end_s)

    def _blocks(self) -> list[FitBlock]:
        """Return the blocks to fit: all for a slow sensor, else those with more than cuts."""
        everywhere = self._profile.slow and not self._log.thinned
        blocks = plan_blocks(self._profile, self._edges_s, self._options.max_blocks, everywhere)
        if everywhere or not self._options.cuts_s:
            return blocks
        return [block for block in blocks if not self._is_cut[self._edges_in(block)].all()]

    def _crowded_edges(self) -> Flags:
        """Return which edges lie among phases that pass too quickly for a fit to tell apart."""
        profile, edges_s = self._profile, self._edges_s
        least_s = _CROWDED_PERIODS * max(profile.period_s, profile.response_s)
        begins_crowd = edges_s[_CROWDED_PHASES:] - edges_s[:-_CROWDED_PHASES] < least_s
        crowded = np.zeros(len(edges_s), bool)
        for offset in range(1, _CROWDED_PHASES):
            crowded[offset : offset + len(begins_crowd)] |= begins_crowd
        return crowded

    def _with_other_edges(self, edges_s: Floats) -> Floats:
        """Add the edges of other measurements to sorted edges, except where they coincide."""
        same_s = _SAME_EDGE_PERIODS * self._profile.period_s
        for time_s in self._options.other_edges_s:
            if np.abs(edges_s - time_s).min(initial=np.inf) > same_s:
                edges_s = np.insert(edges_s, np.searchsorted(edges_s, time_s), time_s)
        return edges_s

    def _gaps_s(self) -> Floats:
        """Return a row of (start, end), in true time, for each span that no reading covers."""
        log, lag_s = self._log, self._profile.mean_lag_s
        gaps_s = [log.gaps_s() - lag_s]
        if self._edges_s[0] < log.time_s[0] - log.gap_s:
            gaps_s.insert(0, np.array([[self._edges_s[0], log.time_s[0] - lag_s]]))
        if self._edges_s[-1] > log.time_s[-1] + log.gap_s:
            gaps_s.append(np.array([[log.time_s[-1] - lag_s, self._edges_s[-1]]]))
        return np.vstack(gaps_s)

    def _fit(self, block: FitBlock, jumps_s: Floats) -> None:
        """Fit a block, if its readings are complete. Power may jump at `jumps_s`."""
        log, profile = self._log, self._profile
        rows = between(log.time_s, *block.read_span_s)
        time_s = log.time_s[rows]
        if len(time_s) < 3 or not log.is_complete(rows):
            return
        if time_s[0] > block.start_s + log.gap_s or time_s[-1] < block.end_s - log.gap_s:
            return
        interval_s = max(profile.period_s, float(np.median(np.diff(time_s))))
        power_w = without_spikes(profile, log.power_w[rows])
        readings = replace(timed_readings(profile, log, rows), power_w=power_w)
        if profile.slow and log.jitter_s:  # A buffer's own stamps show how punctual it is.
            error_s = np.maximum(readings.time_error_s, SLOW_JITTER_PERIODS * profile.period_s)
            readings = replace(readings, time_error_s=error_s)
        fit = fit_power(profile, readings, jumps_s, block.read_span_s, self._options.busy)
        whole_j2 = self._set_pieces(block, fit, power_w)
        self._set_timing_errors(block, fit, jumps_s, interval_s)
        self._set_edge_variances(block, fit, whole_j2)

    def _set_pieces(self, block: FitBlock, fit: StepFit, power_w: Floats) -> float:
        """Replace the block's pieces by the fit's. Return the variance of their sum."""
        first, last = np.searchsorted(self.nodes_s, (block.start_s, block.end_s))
        weights_s = fit.energy_weights_s(block.start_s, self.nodes_s[first : last + 1])
        pieces = slice(first, last)
        floor_j = self._floor_w(pieces, power_w) * self.spans_s[pieces]
        above_j = np.diff(weights_s @ fit.steps_w) - floor_j
        kept_j, lacking_j = np.maximum(above_j, 0), -float(np.minimum(above_j, 0).sum())
        unexplained_j = fit.unexplained_j if self._profile.slow else 0.0
        # Lifting a dip to the floor must not create energy, so the other pieces give it back.
        self.energy_j[pieces] = floor_j + kept_j * max(1 - lacking_j / (kept_j.sum() + 1e-12), 0)
        if not self._profile.slow:
            self._smooth_spikes(first, last, _SPIKE_FACTOR * float(power_w.max()))
        if np.ptp(power_w) > _MOVED_SHARE * power_w.min():
            self._impossible.append(lacking_j + unexplained_j > _IMPOSSIBLE_SHARE * kept_j.sum())
        self.peak_w[pieces] = np.nan
        whole_j2 = float(fit.variance_j2(weights_s[-1:])[0])
        shares = self.spans_s[pieces] / (block.end_s - block.start_s)
        self.variance_j2[pieces] = (whole_j2 + unexplained_j**2) * shares
        return whole_j2

    def _smooth_spikes(self, first: int, last: int, highest_w: float) -> None:
        """Spread out any peak that the readings do not support, within its own phase.

        The grid is finer than the readings, so a fit may put a step's energy into too little time.
        """
        pieces = slice(first, last)
        spikes = first + np.flatnonzero(self.energy_j[pieces] > highest_w * self.spans_s[pieces])
        for phase in np.unique(np.searchsorted(self._edges_s, self.nodes_s[spikes], "right")):
            low, high = np.searchsorted(self.nodes_s, self._edges_s[[phase - 1, phase]])
            low, high = max(low, first), min(high, last)
            nodes_s, spans_s = self.nodes_s[low : high + 1], self.spans_s[low:high]
            totals_j = running_total(self.energy_j[low:high])
            for periods in _SMOOTHING_PERIODS:
                steps = max(int(np.ptp(nodes_s) / (periods * self._profile.period_s)), 1)
                grid_s = np.linspace(nodes_s[0], nodes_s[-1], steps + 1)
                energy_j = np.diff(np.interp(nodes_s, grid_s, np.interp(grid_s, nodes_s, totals_j)))
                self.energy_j[low:high] = energy_j
                if steps == 1 or (energy_j <= highest_w * spans_s).all():
                    break

    def _widen_handovers(self, bounds_s: Floats) -> None:
        """Add the error where a fit ends: the plain integral is exact only at steady power."""
        log, lag_s = self._log, self._profile.mean_lag_s
        times_s, blocks = np.unique(bounds_s, return_counts=True)
        times_s = times_s[(blocks == 1) & ~np.isin(times_s, self._edges_s)]
        first, stop = (np.searchsorted(log.time_s, times_s + after_s) for after_s in (0, 2 * lag_s))
        swing_w = range_swings(log.power_w, first, stop)
        pieces = np.searchsorted(self.nodes_s, times_s)
        self.variance_j2[pieces] += (np.nan_to_num(swing_w) * _HANDOVER_LAGS * lag_s) ** 2

    def _edges_in(self, block: FitBlock) -> slice:
        first = np.searchsorted(self._edges_s, block.start_s)
        return slice(first, np.searchsorted(self._edges_s, block.end_s, "right"))

    def _set_timing_errors(
        self, block: FitBlock, fit: StepFit, jumps_s: Floats, interval_s: float
    ) -> None:
        """Set each edge's error from the shape of the load near it, which the fit cannot see."""
        profile, inside = self._profile, self._edges_in(block)
        away_s = np.abs(fit.knots_s - self._edges_s[inside, None])
        jump_w = np.maximum(np.abs((away_s < 1e-9) @ fit.steps_w), self._swing_w[inside])
        # A real load ramps and overshoots, but a brief burst beside a rest has less time for that.
        phase_lengths = np.diff(self._edges_s, prepend=-np.inf, append=np.inf) / profile.settle_s
        shorter, longer = np.sort([phase_lengths[:-1][inside], phase_lengths[1:][inside]], axis=0)
        factor = np.where(longer < 1, _BRIEF_PHASES_FACTOR, np.minimum(shorter, 1))
        # Readings further apart than the sensor's period hide when a change came.
        sparse_s = (interval_s - profile.period_s) / SPAN_DEVIATIONS
        timing_s = np.hypot(profile.timing_error_s * np.sqrt(factor), sparse_s)
        # A step close to an edge, such as the end of earlier work, may be placed on its wrong side.
        close = (away_s < _STRAY_REACH_PERIODS * profile.period_s) & ~np.isin(fit.knots_s, jumps_s)
        stray_j = close @ np.abs(fit.steps_w) * _STRAY_ERROR_PERIODS * profile.period_s
        self._timing_j2[inside] = (jump_w * timing_s) ** 2 + stray_j**2

    def _set_edge_variances(self, block: FitBlock, fit: StepFit, whole_j2: float) -> None:
        """Set the fit's variance on each side of each edge, minus what the pieces already hold."""
        inside = self._edges_in(block)
        times_s = np.append(self._edges_s[inside], block.end_s)
        weights_s = fit.energy_weights_s(block.start_s, times_s)
        to_edge_s = weights_s[:-1]
        share = (times_s[:-1] - block.start_s) / (block.end_s - block.start_s)
        self._before_j2[inside] = fit.variance_j2(to_edge_s) - whole_j2 * share
        self._after_j2[inside] = fit.variance_j2(weights_s[-1] - to_edge_s) - whole_j2 * (1 - share)

        windows = self._by_start[between(self._sorted_starts_s, block.start_s, block.end_s)]
        windows = windows[self._windows_s[windows, 1] <= block.end_s]
        start, end = (self._window_edges[windows] - inside.start).T
        self._within_j2[windows] = fit.variance_j2(to_edge_s[end] - to_edge_s[start])
        self._within_j2[windows] -= whole_j2 * (share[end] - share[start])

    def _floor_w(self, pieces: slice, power_w: Floats) -> Floats:
        """Return the least power that each piece can have had."""
        after = np.searchsorted(self._edges_s, self.nodes_s[pieces], "right")
        phase_s = self._edges_s[after] - self._edges_s[after - 1]
        lowest_w = float(power_w.min())
        idle_w = min(_FLOOR_OF_LOWEST * lowest_w, _FLOOR_OF_HIGHEST * float(power_w.max()))
        return np.where(phase_s < _UNSEEN_DIP_PERIODS * self._profile.period_s, lowest_w, idle_w)

    def _mark_gap(self, start_s: float, end_s: float) -> None:
        pieces = between(self.nodes_s[:-1], start_s, end_s)
        spans_s = self.spans_s[pieces]
        if len(spans_s):
            self.energy_j[pieces] = self.peak_w[pieces] = np.nan
            # The power just before and after the gap is uncertain too.
            error_j = float(self._log.peak_w.max()) * self._profile.settle_s / 2
            self.variance_j2[pieces] = error_j**2 * spans_s / spans_s.sum()

    @property
    def impossible(self) -> bool:
        """Whether many of the fits in which power moved would need negative power."""
        return sum(self._impossible) >= _IMPOSSIBLE_FITS * max(len(self._impossible), 1)

    def least_variance_j2(self, mean_w: Floats) -> Floats:
        """Return each window's variance from the load's shape, however well the readings fit."""
        swing_w = np.where(self._is_cut, 0.0, self._swing_w)[self._window_edges]
        load_w = np.fmin(mean_w, _LOAD_SWINGS * swing_w.max(axis=1))
        duration_s = np.diff(self._windows_s)[:, 0]
        variance_s2 = _LAUNCH_S**2 + _UNEVEN_S * np.minimum(duration_s, _UNEVEN_UNTIL_S)
        return np.where(duration_s > 0, load_w**2 * variance_s2, 0.0)

    def edge_variance_j2(self) -> Floats:
        """Return each window's variance from its edges, which adds to that of its pieces."""
        start, end = self._window_edges.T
        of_edges_j2 = [self._after_j2, self._before_j2, self._timing_j2]
        after_j2, before_j2, timing_j2 = np.where(self._is_cut, 0.0, of_edges_j2)
        apart_j2 = after_j2[start] + before_j2[end]
        fitted_j2 = np.where(np.isnan(self._within_j2), apart_j2, self._within_j2)
        return np.where(start == end, 0.0, fitted_j2 + timing_j2[start] + timing_j2[end])
