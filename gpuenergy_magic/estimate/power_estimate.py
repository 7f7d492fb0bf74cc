"""An estimate of true power over time, and the energy and interval that it gives each window."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..arrays import (
    SHORTEST_MEAN_S,
    Z95,
    Flags,
    Floats,
    Indices,
    places_in_runs,
    range_maxima,
    rows_at,
    running_total,
    swings_near,
)
from ..sensors.profile import SensorProfile
from .step_fit import SPAN_DEVIATIONS, unfitted_error_s


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Power as constant pieces between `nodes_s`. NaN is unknown.

    Every edge of a window is a node, so windows that tile a span add up to it. The first window is
    the whole. A window's error has two parts, since they add up differently over time.
    """

    windows_s: Floats  # A row of (start, end) for each window.
    nodes_s: Floats
    raw_w: Floats  # The sensor's own reading at each node.
    corrected_w: Floats  # For each piece.
    highest_w: Floats  # For each piece, the highest reading that thinning dropped from it.
    uncorrected_j: Floats  # For each window.
    variance_j2: Floats  # For each window, the error that is independent from one time to another.
    systematic_j: Floats  # For each window, the error that may persist, as half a 95% interval.
    read_s: Floats = field(default_factory=lambda: np.empty(0))  # When the sensor was read.
    blurred_s: float = 0.0  # Within a briefer phase, the readings do not show how power moved.
    missable_j2: float = 0.0  # The whole's variance from power that the sensor may have missed.
    bridged_s: float = 0.0  # The time without samples whose energy came from the counter.
    impossible: bool = False  # No real load gives these readings: the profile is too slow.
    restless: bool = False  # A part-time sensor met a load that changes faster than it can follow.

    @classmethod
    def unknown(cls, windows_s: Floats, more_nodes_s: Floats) -> "Estimate":
        """Return the estimate for when there are no readings of power."""
        nodes_s = np.unique(np.append(more_nodes_s.clip(*windows_s[0]), windows_s))
        return cls(
            windows_s=windows_s,
            nodes_s=nodes_s,
            raw_w=np.full(len(nodes_s), np.nan),
            corrected_w=np.full(len(nodes_s) - 1, np.nan),
            highest_w=np.full(len(nodes_s) - 1, np.nan),
            uncorrected_j=np.full(len(windows_s), np.nan),
            variance_j2=np.zeros(len(windows_s)),
            systematic_j=np.zeros(len(windows_s)),
        )

    @cached_property
    def spans_s(self) -> Floats:
        return np.diff(self.nodes_s)

    @cached_property
    def pieces_j(self) -> Floats:
        """Each piece's energy, with 0 for one that is unknown."""
        pieces_j: Floats = np.nan_to_num(self.corrected_w) * self.spans_s
        return pieces_j

    @cached_property
    def known_s(self) -> Floats:
        return self.sum_over_windows(self.spans_s * ~np.isnan(self.corrected_w))

    @cached_property
    def energy_j(self) -> Floats:
        return np.where(self.has_energy, self.sum_over_windows(self.pieces_j), np.nan)

    @property
    def uncertainty_j(self) -> Floats:
        """Half the width of each window's 95% interval."""
        half_j = np.hypot(Z95 * np.sqrt(np.maximum(self.variance_j2, 0)), self.systematic_j)
        return np.where(self.has_energy, half_j, np.nan)

    @property
    def peak_w(self) -> Floats:
        """Each window's highest power, as far as the readings support it."""
        highest_w = np.fmax(np.minimum(self.corrected_w, self._supported_w()), self.highest_w)
        peak_w = range_maxima(highest_w, *self._pieces_of_windows)
        mean_w = self.energy_j / np.where(self.known_s > SHORTEST_MEAN_S, self.known_s, np.nan)
        return np.where(self.has_energy, np.fmax(peak_w, mean_w), np.nan)

    def _supported_w(self) -> Floats:
        """Return the highest power that the readings support for each piece.

        A fit may move energy between brief phases. So a brief phase's power may exceed the highest
        reading only as far as the low end of the phase's interval does.
        """
        supported_w = np.full(len(self.corrected_w), np.inf)
        durations_s = np.diff(self.windows_s)[:, 0]
        brief = np.flatnonzero((durations_s > 0) & (durations_s < self.blurred_s) & ~self.is_whole)
        if len(brief):
            least_w = (self.energy_j - self.uncertainty_j)[brief] / durations_s[brief]
            first, stop = (places[brief] for places in self._pieces_of_windows)
            pieces = np.repeat(first, stop - first) + places_in_runs(stop - first)
            most_w = np.fmax(least_w, np.fmax.reduce(self.raw_w))
            np.fmin.at(supported_w, pieces, np.repeat(most_w, stop - first))
        return supported_w

    @cached_property
    def has_energy(self) -> Flags:
        """Which windows have known power. An empty window does if there are any readings."""
        empty = self.windows_s[:, 0] == self.windows_s[:, 1]
        readings = bool(np.isfinite(self.raw_w).any() or np.isfinite(self.corrected_w).any())
        known: Flags = (self.known_s > 0) | (empty & readings)
        return known

    @property
    def is_whole(self) -> Flags:
        """Which windows cover everything."""
        whole: Flags = (self.windows_s == self.windows_s[0]).all(axis=1)
        return whole

    @cached_property
    def _pieces_of_windows(self) -> tuple[Indices, Indices]:
        first, stop = np.searchsorted(self.nodes_s, self.windows_s.T)
        return first, stop

    def sum_over_windows(self, pieces: Floats) -> Floats:
        """Add up, for each window, a quantity that is given for each piece."""
        totals, (first, stop) = running_total(pieces), self._pieces_of_windows
        sums: Floats = totals[stop] - totals[first]
        return sums

    def split_at(self, times_s: Floats) -> "Estimate":
        """Return the same estimate with more nodes."""
        nodes_s = np.unique(np.append(self.nodes_s, times_s.clip(*self.nodes_s[[0, -1]])))
        pieces = rows_at(self.nodes_s, nodes_s[:-1])
        return replace(
            self,
            nodes_s=nodes_s,
            raw_w=np.interp(nodes_s, self.nodes_s, self.raw_w),
            corrected_w=self.corrected_w[pieces],
            highest_w=self.highest_w[pieces],
        )


def estimate_from_series(
    time_s: Floats,
    raw_w: Floats,
    corrected_w: Floats,
    whole_uncertainty_j: float,
    profile: SensorProfile | None,
    windows_s: Floats,
) -> Estimate:
    """Estimate windows from power that is already corrected, when a file holds no readings to fit.

    Each value holds until the next time. The first window is the whole. The others get their share
    of its variance, plus the error of unfitted edges. Without a profile the intervals are unknown.
    """
    unknown = Estimate.unknown(windows_s, time_s)
    if len(time_s) < 2:
        return unknown
    nodes_s = unknown.nodes_s
    covered = (nodes_s[:-1] >= time_s[0]) & (nodes_s[:-1] < time_s[-1])
    pieces_w = np.where(covered, corrected_w[rows_at(time_s, nodes_s[:-1])], np.nan)
    estimate = replace(unknown, raw_w=np.interp(nodes_s, time_s, raw_w), corrected_w=pieces_w)
    raw_j = np.nan_to_num(estimate.raw_w[1:] + estimate.raw_w[:-1]) / 2 * estimate.spans_s
    has_raw = estimate.has_energy & np.isfinite(raw_w).any()
    uncorrected_j = np.where(has_raw, estimate.sum_over_windows(raw_j), np.nan)
    estimate = replace(estimate, uncorrected_j=uncorrected_j)
    if profile is None:
        return replace(estimate, variance_j2=np.full(len(windows_s), np.nan))

    edges_s = windows_s.ravel()
    pieces = (np.searchsorted(time_s, edges_s) - 1).clip(0, len(time_s) - 2)
    # The energy up to each time is known, so an edge close to such a time has a small error.
    nearest_s = np.minimum(abs(edges_s - time_s[pieces]), abs(time_s[pieces + 1] - edges_s))
    piece_s = np.minimum(np.diff(time_s)[pieces], SPAN_DEVIATIONS * nearest_s)
    error_s = np.hypot(unfitted_error_s(profile, piece_s), profile.timing_error_s)
    edges_j = np.nan_to_num(swings_near(time_s, corrected_w, edges_s, profile.settle_s) * error_s)
    edges_j[np.isin(edges_s, windows_s[0])] = 0.0
    share = np.diff(windows_s)[:, 0] / np.diff(windows_s[0])
    variance_j2 = (whole_uncertainty_j / Z95) ** 2 * share + (edges_j.reshape(-1, 2) ** 2).sum(1)
    return replace(estimate, blurred_s=profile.settle_s, variance_j2=variance_j2)
