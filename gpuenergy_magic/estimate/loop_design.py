"""The design matrix of a loop's fit: how much of each reading comes from each part of a label.

A loop is a run of phases whose labels repeat. A kind is a label, or several that are fitted as one.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..arrays import Floats, Indices, places_in_runs, sums_by
from ..sensors.power_log import PowerLog
from ..sensors.profile import SensorProfile
from ..sensors.readings import Readings, step_response, timed_readings

# Limits on the fit's time and memory.
_MOST_READINGS = 4800
_MOST_PAIRS = 200_000  # Of a reading and a part that it shows.
_MOST_COLUMNS = 192

TIMING_REACH = 2.5  # The sensor's timing is searched this many standard deviations either way.
_MEMORIES = 1.5  # A lag still shows 2% of what happened one memory ago, and 0.25% at this many.
_BLOCK_READINGS = 24  # This many readings in a row share a level, which absorbs slow warming.
_LEAST_PARTS = 3
_MOST_PARTS = 6
_UNCUT_S = 0.001  # A briefer phase is one part, as a card takes this long to change its power.
_PART_PERIODS = 1 / 6  # The length of the parts at a phase's edges.
_PART_GROWTH = 3.0  # Each part further from the edge is this many times longer.
_GROUP_QUANTILES = (0.3, 0.6, 0.85)  # A kind's phases are grouped by length at these quantiles...
_LEAST_GROUPED = 40  # ...if there are this many.
_PROMPT_QUANTILE = 0.05  # A phase this short, among those of its kind, had no overrun.


@dataclass(frozen=True)
class Loops:
    """Phases in order of time. Within one loop, each begins where the one before it ends."""

    windows_s: Floats  # A row of (start, end) for each phase.
    kinds: Indices  # Each phase's kind, from 0. Phases of one kind are taken to draw alike.
    usual_s: Floats  # Each kind's median duration.
    firsts: Indices  # The first phase of each loop.

    @cached_property
    def lengths_s(self) -> Floats:
        return self.windows_s[:, 1] - self.windows_s[:, 0]

    @property
    def extents_s(self) -> Floats:
        """A row of (start, end) for each loop."""
        lasts = np.append(self.firsts[1:], len(self.kinds)) - 1
        return np.column_stack([self.windows_s[self.firsts, 0], self.windows_s[lasts, 1]])


class Parts:
    """Cuts phases into parts, since power may change within a phase. Each part is a column.

    Where a kind's phases differ in length, the short, usual and long ones are groups with parts of
    their own. A long one has often stalled, or done other work.

    With `overruns`, the work is instead taken to be the same in every phase, and to begin with it.
    The rest of the phase is one more part. That is so on a busy host, which is late to see the end.
    """

    def __init__(self, loops: Loops, period_s: float, *, overruns: bool = False) -> None:
        self._loops, self._finest_s, self._overruns = loops, _PART_PERIODS * period_s, overruns
        self._groups, self._usual_s, kinds = _prompt(loops) if overruns else _grouped(loops)
        most = int(np.clip(_MOST_COLUMNS // len(kinds), 1, _MOST_PARTS))
        least = np.where(self._usual_s > _UNCUT_S, _LEAST_PARTS, 1)
        wanted = np.maximum(np.round(self._usual_s / self._finest_s), least)
        self._counts: Indices = np.minimum(wanted, most).astype(int) + overruns
        self._first_columns = np.cumsum(self._counts) - self._counts
        self.kinds: Indices = np.repeat(kinds, self._counts)  # Each column's kind.
        self.of_kinds: Floats = (self.kinds == np.arange(len(loops.usual_s))[:, None]).astype(float)
        """A row for each kind, with 1 in its columns."""
        self.is_overrun = overruns & (np.diff(self.kinds, append=-1) != 0)  # For each column.

    def counts(self, phases: Indices | slice) -> Indices:
        """Return how many parts each of some phases has."""
        return self._counts[self._groups[phases]]

    def of(self, phases: Indices) -> tuple[Floats, Floats, Indices]:
        """Return the start, end and column of each part of some phases, in order."""
        counts = self.counts(phases)
        owners, place = np.repeat(phases, counts), places_in_runs(counts)
        columns = self._first_columns[self._groups[owners]] + place
        return self._cut_s(owners, place), self._cut_s(owners, place + 1), columns

    def _cut_s(self, phases: Indices, place: Indices) -> Floats:
        """Return when part number `place` of each phase begins.

        Cuts lie at fixed times from the phase's edges, so that a stall lengthens only its middle.
        """
        start_s, end_s = self._loops.windows_s[phases].T
        count, length_s = self.counts(phases), end_s - start_s
        work_s = np.minimum(length_s, self._usual_s[self._groups[phases]])
        if self._overruns:
            at_s: Floats = np.where(place == count, end_s, start_s + work_s * place / (count - 1))
            return at_s
        from_edge = np.minimum(place, count - place)
        growing_s = self._finest_s * _PART_GROWTH**from_edge / 2
        near_s = np.minimum(work_s * from_edge / count, growing_s)
        inside_s = np.where(2 * place == count, length_s / 2, near_s)
        cut_s: Floats = np.where(from_edge == place, start_s + inside_s, end_s - inside_s)
        return cut_s


def _prompt(loops: Loops) -> tuple[Indices, Floats, Indices]:
    """As `_grouped`, with one group for each kind, and the length of its work."""
    lengths_s, kinds = loops.lengths_s, np.arange(len(loops.usual_s))
    work_s = [np.quantile(lengths_s[loops.kinds == kind], _PROMPT_QUANTILE) for kind in kinds]
    return loops.kinds, np.array(work_s), kinds


def _grouped(loops: Loops) -> tuple[Indices, Floats, Indices]:
    """Return each phase's group, each group's median length, and each group's kind."""
    if len(loops.usual_s) * _MOST_PARTS * (len(_GROUP_QUANTILES) + 1) > _MOST_COLUMNS:
        return loops.kinds, loops.usual_s, np.arange(len(loops.usual_s))
    groups = np.empty_like(loops.kinds)
    usual_s: list[float] = []
    kinds: list[int] = []
    for kind in range(len(loops.usual_s)):
        phases = np.flatnonzero(loops.kinds == kind)
        lengths_s = loops.lengths_s[phases]
        bounds_s = np.quantile(lengths_s, _GROUP_QUANTILES)
        alike = np.ptp(bounds_s) < _UNCUT_S or len(phases) < _LEAST_GROUPED
        ranks = np.zeros(len(phases)) if alike else np.searchsorted(bounds_s, lengths_s)
        for rank in np.unique(ranks):
            groups[phases[ranks == rank]] = len(kinds)
            usual_s.append(float(np.median(lengths_s[ranks == rank])))
            kinds.append(kind)
    return groups, np.array(usual_s), np.array(kinds)


class Design:
    """The readings that show only loops, in blocks. A long run gives evenly spread blocks."""

    def __init__(self, log: PowerLog, profile: SensorProfile, loops: Loops, parts: Parts) -> None:
        slack_s = TIMING_REACH * profile.timing_error_s + profile.period_s / 2
        back_s, ahead_s = _MEMORIES * profile.memory_s + slack_s, slack_s - profile.delay_s
        extents_s = loops.extents_s
        blocks = _blocks(log, extents_s + np.array([profile.memory_s, profile.delay_s]))
        parts_per_s = parts.counts(slice(None)).sum() / (np.diff(extents_s).sum() + back_s)
        most = min(_MOST_READINGS, _MOST_PAIRS / (1 + parts_per_s * (back_s + ahead_s)))
        self.has_all = not log.thinned and sum(one.stop - one.start for one in blocks) <= most
        if len(blocks) * _BLOCK_READINGS > most and not self.has_all:
            chosen = np.linspace(0, len(blocks) - 1, int(most / _BLOCK_READINGS))
            blocks = [blocks[number] for number in np.unique(chosen.astype(int))]
        timed = [timed_readings(profile, log, rows) for rows in blocks]
        self.blocks: Indices = np.repeat(np.arange(len(timed)), [len(one.time_s) for one in timed])
        """Each reading's block."""
        columns = [np.array([one.time_s, one.time_error_s, one.power_w]) for one in timed]
        self.readings = Readings(*np.hstack([np.empty((3, 0)), *columns]))
        self._width = len(parts.kinds)
        self._pair_up(loops, parts, back_s, ahead_s)

    def _pair_up(self, loops: Loops, parts: Parts, back_s: float, ahead_s: float) -> None:
        """Pair each reading with the parts from `back_s` before it to `ahead_s` after it."""
        time_s = self.readings.time_s
        first = np.searchsorted(loops.windows_s[:, 1], time_s - back_s)
        counts = np.searchsorted(loops.windows_s[:, 0], time_s + ahead_s) - first
        phases = np.repeat(first, counts) + places_in_runs(counts)
        start_s, _, columns = parts.of(phases)
        pairs = parts.counts(phases)
        self._rows = np.repeat(np.repeat(np.arange(len(time_s)), counts), pairs)
        self._since_s = time_s[self._rows] - start_s
        self._cells = self._rows * self._width + columns
        self._oldest = np.diff(self._rows, prepend=-1) > 0

    def matrix(self, profile: SensorProfile, later_s: Floats | None = None) -> Floats:
        """Return each part's share of each reading. `later_s` moves the readings in time."""
        since_s = self._since_s if later_s is None else self._since_s + later_s[self._rows]
        # A part's share is the response to its start minus the response to the next one's start.
        shown = np.where(self._oldest, 1.0, step_response(profile, since_s))
        shares = shown - np.append(np.where(self._oldest, 0.0, shown)[1:], 0.0)
        count = len(self.blocks)
        return sums_by(self._cells, shares, count * self._width).reshape(count, self._width)


def _blocks(log: PowerLog, ranges_s: Floats) -> list[slice]:
    """Cut the readings within each row of (start, end) into blocks of about equal size."""
    blocks: list[slice] = []
    for first, stop in np.searchsorted(log.time_s, ranges_s).tolist():
        if stop > first:
            count = math.ceil((stop - first) / _BLOCK_READINGS)
            bounds = np.linspace(first, stop, count + 1).astype(int).tolist()
            blocks += [slice(*pair) for pair in pairwise(bounds)]
    return blocks
