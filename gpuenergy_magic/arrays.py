"""Array types and helpers for series of readings."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]

Z95 = 1.96  # Half of a 95% interval, in standard deviations.
SHORTEST_MEAN_S = 1e-4  # Over less time, rounding would spoil a mean.


def between(times_s: Floats, start_s: float, end_s: float) -> slice:
    """Return the rows of sorted times that lie from `start_s` up to, but not at, `end_s`."""
    return slice(*np.searchsorted(times_s, (start_s, end_s)))


def rows_at(times_s: Floats, at_s: Floats | float) -> Indices:
    """Return the last row of sorted times that is not after each of `at_s`, or else row 0."""
    rows: Indices = np.maximum(np.searchsorted(times_s, at_s, "right") - 1, 0)
    return rows


def runs_of(flags: Flags) -> Indices:
    """Return a row of (first, stop) for each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def running_total(values: Floats, start: float = 0.0) -> Floats:
    """Return the sum before each value, and then the sum of all: one more than `values`."""
    totals = np.empty(len(values) + 1)
    totals[0] = 0.0
    np.cumsum(values, out=totals[1:])
    totals += start
    return totals


def integral_at(nodes_s: Floats, values: Floats, at_s: Floats) -> Floats:
    """Return the integral, up to some times, of values that each hold between two nodes."""
    return np.interp(at_s, nodes_s, running_total(values * np.diff(nodes_s)))


def curve_at(curve: Floats, at_s: Floats) -> Floats:
    """Return a curve at other times. Its first row is the times, and the rest are interpolated."""
    return np.array([at_s, *(np.interp(at_s, curve[0], row) for row in curve[1:])])


def places_in_runs(counts: Indices) -> Indices:
    """Count from 0 for each of `counts` in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    places: Indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return places


def sums_by(groups: Indices, values: Floats, size: int = 0) -> Floats:
    """Return the sum of each group's values, for at least `size` groups."""
    return np.bincount(groups, values, size).astype(float, copy=False)


def within(times_s: Floats, ranges_s: Floats) -> Flags:
    """Return which of some sorted times lie in any row of (start, end) ranges."""
    marks = np.bincount(np.searchsorted(times_s, ranges_s[:, 0]), minlength=len(times_s) + 1)
    marks -= np.bincount(np.searchsorted(times_s, ranges_s[:, 1], "right"), minlength=len(marks))
    inside: Flags = np.cumsum(marks[:-1]) > 0
    return inside


def range_maxima(values: Floats, first: Indices, stop: Indices) -> Floats:
    """Return each maximum of `values[first:stop]`, ignoring NaN, or `values[first]` if empty."""
    bounds = np.column_stack([first, stop]).ravel()
    maxima: Floats = np.fmax.reduceat(np.append(values, np.nan), bounds)[::2]
    return maxima


def range_swings(values: Floats, first: Indices, stop: Indices) -> Floats:
    """Return each maximum minus minimum of `values[first:stop]`."""
    return range_maxima(values, first, stop) + range_maxima(-values, first, stop)


def swings_near(time_s: Floats, values: Floats, at_s: Floats, reach_s: float) -> Floats:
    """Return how far values move within `reach_s` of each time, and one row further each way."""
    first = (np.searchsorted(time_s, at_s - reach_s) - 1).clip(min=0)
    stop = (np.searchsorted(time_s, at_s + reach_s) + 1).clip(max=len(time_s))
    return range_swings(values, first, stop)
