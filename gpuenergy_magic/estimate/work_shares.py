"""Dividing a GPU's energy among overlapping requests, by the work done for each.

Each piece of work is spread evenly over the period in which it was done. Each moment's energy
then goes to the requests in proportion to their work in it, so a request that waits pays nothing.
"""

import numpy as np

from ..arrays import Floats, integral_at, range_maxima, running_total, sums_by

Periods = Floats  # Three rows: starts, ends, and the amount of work that was done between them.

SAME_STEP_S = 0.002  # Counts that are this close together come from one step of the server.
PROMPT_WEIGHT = 0.25
"""A prompt's token against one of the answer. Fits on an H200 gave about 8 mJ and 30 mJ."""
_QUICKEST = 0.1  # The share of the requests that are taken not to have waited.
_SAME_BATCH = 0.02
"""Periods are of one batch if their ends differ by less than this share of their length."""
_LEAST_RATE = 1e-9
"""A share of the highest rate. A lower rate would be lost to rounding in the running totals."""


def quickest_pace_s(work: Periods, *, in_turn: bool) -> float:
    """Return the time that one unit takes with no waiting, from the larger pieces of work.

    in_turn: the server does one piece after another, as it does with prompts.
    """
    start_s, end_s, amount = work
    if in_turn:
        ends_s = np.append(-np.inf, np.sort(end_s))
        start_s = np.maximum(start_s, ends_s[np.searchsorted(ends_s, end_s - SAME_STEP_S) - 1])
    paces_s = np.maximum(end_s - start_s, SAME_STEP_S) / amount
    return float(np.quantile(paces_s[amount >= np.median(amount)], _QUICKEST, method="lower"))


def without_waiting(work: Periods, pace_s: float) -> Periods:
    """Shorten each period to the time that its work takes. The time before that was waiting."""
    start_s, end_s, amount = work
    # Each request of a batch takes as long as the largest.
    order, near_s = np.argsort(end_s), np.maximum(_SAME_BATCH * amount * pace_s, SAME_STEP_S)
    first, stop = np.searchsorted(end_s[order], [(end_s - near_s)[order], (end_s + near_s)[order]])
    largest = range_maxima(amount[order], first, stop)[np.argsort(order)]
    return np.array([np.maximum(start_s, end_s - largest * pace_s), end_s, amount])


def running_work(work: Periods, times_s: Floats) -> Floats:
    """Return the work that was done up to each of some times."""
    edges_s = np.union1d(work[:2], times_s)
    return integral_at(edges_s, _sum_over(edges_s, work, _rates(work)), times_s)


def _rates(work: Periods) -> Floats:
    rates: Floats = work[2] / np.maximum(work[1] - work[0], 1e-9)
    return rates


def _sum_over(edges_s: Floats, periods: Floats, values: Floats | None = None) -> Floats:
    """Return, between each two edges, the number of periods that cover it or their values' sum."""
    first, stop = np.searchsorted(edges_s, periods[:2])
    values, size = np.ones(len(first)) if values is None else values, len(edges_s)
    return np.cumsum(sums_by(first, values, size) - sums_by(stop, values, size))[:-1]


class Division:
    """What a GPU's energy comes to for each request. The shares add up to the whole.

    A request that counts no work gets an equal share. When no request is at work, all that are
    open get equal shares.
    """

    def __init__(
        self, time_s: Floats, energy_j: Floats, opened: Floats, uncounted: Floats, work: Periods
    ) -> None:
        """`opened` has rows of all the requests' starts and ends, and `uncounted` of some."""
        rates = _rates(work)
        self._least_rate = _LEAST_RATE * rates.max(initial=1e-200)
        self.edges_s = edges_s = np.unique(np.concatenate([time_s, *opened, *work[:2]]))
        self.open_counts = _sum_over(edges_s, opened)
        others, at_work = _sum_over(edges_s, uncounted), _sum_over(edges_s, work) > 0
        rate = _sum_over(edges_s, work, np.maximum(rates, self._least_rate))
        steps_j = np.diff(np.interp(edges_s, time_s, energy_j))
        equal_j = steps_j / np.where(at_work | (others == 0), self.open_counts, others).clip(min=1)
        self._open_j = running_total(equal_j * (~at_work & (others == 0)))
        self._uncounted_j = running_total(equal_j)
        rest_j = (steps_j - others * equal_j) * at_work
        self._per_rate_j = running_total(rest_j / np.maximum(rate, self._least_rate))

    def of_time(self, times_s: Floats, *, uncounted: bool) -> Floats:
        """Return the running total that a request gets only for being open."""
        return np.interp(times_s, self.edges_s, self._uncounted_j if uncounted else self._open_j)

    def of_work(self, work: Periods, times_s: Floats) -> Floats:
        """Return the energy of each period up to some times, with a row for each time."""
        first_j, last_j = np.interp(work[:2], self.edges_s, self._per_rate_j)
        until_j = np.interp(times_s, self.edges_s, self._per_rate_j)[:, None]
        rates = np.maximum(_rates(work), self._least_rate)
        energies_j: Floats = rates * (until_j.clip(first_j, last_j) - first_j)
        return energies_j
