"""Counts each moment of a device once, where several results cover it.

Several functions pass intervals as `edges`: one sorted array of start, end, start, end and so on.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Flags, Floats, running_total, runs_of
from .cpu_energy import CpuResult
from .result import GpuResult

Interval = tuple[float, float]

SAME_MOMENT_S = 0.002
"""Some starts are saved to the millisecond, so results that follow each other seem to overlap."""
_MAX_POINTS = 1000
_STEADY_S = 0.5
"""Power is taken as steady in a step of a series that is no longer than this, unless the series is
an outline. An outline has only means, and says so with an `is_reading` of 0 throughout."""


@dataclass(eq=False, slots=True)
class DeviceCoverage:
    """What one result saw of one device, and how much of that counts in the sum."""

    time_s: Floats
    used_j: Floats
    """The energy from the result's start until each time."""
    known_s: list[Interval]
    """The intervals that have readings."""
    kept_s: list[Interval]
    """The intervals that count: all of `known_s`, until `count_once` removes the overlaps."""
    peak_w: float
    steady_s: float
    """The longest step within which the power is known to be steady."""
    slack_s: float = SAME_MOMENT_S
    """How far rounding may have moved the result's start. A shorter overlap is ignored."""

    @classmethod
    def of(
        cls, whole: GpuResult | CpuResult, duration_s: float, exact_s: Floats
    ) -> "DeviceCoverage | None":
        """Spread a device's energy over time by its series, or evenly if the series has no power.

        A long series is thinned, but stays exact at the times in `exact_s`. Returns None if the
        energy is unknown.
        """
        if whole.energy_j is None:
            return None
        if isinstance(whole, GpuResult):
            time_s, peak_w = whole.series.time_s, whole.peak_power_w or 0.0
            steps_j = whole.series.corrected_w[:-1] * np.diff(time_s)
            steady_s = 0.0 if (whole.series.is_reading == 0).all() else _STEADY_S
        else:  # a CPU's energy has no interval to widen
            time_s, steps_j = np.array(whole.time_s), np.diff(whole.used_j)
            peak_w, steady_s = 0.0, np.inf
        known = np.isfinite(steps_j)
        used_j = running_total(np.fmax(np.where(known, steps_j, 0.0), 0.0))
        edges_s = np.array([0.0, duration_s])
        if not used_j[-1] > 0:
            time_s, used_j = edges_s, np.array([0.0, 1.0])
        elif not whole.complete:
            edges_s = time_s[runs_of(known).ravel()]
        if len(time_s) > _MAX_POINTS:
            even_s = np.linspace(time_s[0], time_s[-1], _MAX_POINTS)
            nodes_s = np.unique(np.concatenate([even_s, edges_s, exact_s]))
            time_s, used_j = nodes_s, np.interp(nodes_s, time_s, used_j)
        known_s = [(start_s, end_s) for start_s, end_s in edges_s.reshape(-1, 2).tolist()]
        used_j = used_j * (whole.energy_j / used_j[-1])
        return cls(time_s, used_j, known_s, known_s, peak_w, steady_s)

    def shift(self, offset_s: float) -> None:
        """Move the times from the result's own clock to the clock that all the results share."""
        self.time_s = self.time_s + offset_s
        self.known_s = [(start_s + offset_s, end_s + offset_s) for start_s, end_s in self.known_s]
        self.kept_s = self.known_s

    @property
    def is_cut(self) -> bool:
        return self.kept_s != self.known_s

    @property
    def kept_j(self) -> float:
        return float(self.kept_until_j(self.time_s[-1:])[0] if self.is_cut else self.used_j[-1])

    def until_j(self, times_s: Sequence[float] | Floats) -> Floats:
        """Return the energy from the start until each time."""
        until_j: Floats = np.interp(times_s, self.time_s, self.used_j)
        return until_j

    def kept_until_j(self, times_s: Floats) -> Floats:
        """Return the energy that counts, from the start until each time."""
        return length_before(self.until_j(np.ravel(self.kept_s)), self.until_j(times_s))

    def _cut_steps(self) -> Iterator[tuple[float, float, float]]:
        """Yield each time at which an interval was cut, between the nearest known energies.

        Those are at the ends of the series' step, or at the cut itself if the step is steady.
        """
        for cut_s in set(np.ravel(self.kept_s)) - set(np.ravel(self.known_s)):
            after = int(np.searchsorted(self.time_s, cut_s).clip(1, len(self.time_s) - 1))
            before_s, after_s = self.time_s[after - 1 : after + 1]
            is_steady = after_s - before_s <= self.steady_s
            yield (cut_s, cut_s, cut_s) if is_steady else (before_s, cut_s, after_s)

    @property
    def cut_uncertainty_j(self) -> float:
        """How far `kept_j` may be off because an interval was cut inside a step.

        The shorter side of the cut may have had no power at all, or the peak power.
        """
        total_j = 0.0
        for before_s, cut_s, after_s in self._cut_steps():
            sides_j = abs(np.diff(self.until_j([before_s, cut_s, after_s])))
            most_j = min(self.peak_w * min(cut_s - before_s, after_s - cut_s), sides_j.sum())
            total_j += float(max(sides_j.min(), most_j - sides_j.min()))
        return total_j

    def outline(self, exact_s: Floats) -> tuple[Floats, Floats]:
        """Return the fewest times that give the same sum and interval, and the power after each."""
        edges_s = [time_s for interval in self.known_s for time_s in interval]
        for before_s, _, after_s in self._cut_steps():
            edges_s += [before_s, after_s]
        time_s = np.array(sorted({self.time_s[0], *edges_s, *exact_s, self.time_s[-1]}))
        power_w = np.append(np.diff(self.until_j(time_s)) / np.diff(time_s), np.nan)
        return time_s, np.where(_within(np.ravel(self.known_s), time_s), power_w, np.nan)


def count_once(coverages: Iterable[tuple[str | None, DeviceCoverage]]) -> bool:
    """Set `kept_s` in the coverages of one device, and return whether share groups overlapped.

    Each coverage comes with its share group, or with None if it measured the whole device. A
    moment goes to the measurement of the whole device that began first. If there is none, the
    moment goes to the shares of one group.
    """
    groups: defaultdict[str | None, list[DeviceCoverage]] = defaultdict(list)
    for group, coverage in coverages:
        coverage.kept_s = []
        groups[group].append(coverage)
    intervals = [(*known, one) for one in groups.pop(None, []) for known in one.known_s]
    intervals.sort(key=lambda row: (row[0], -row[1]))
    taken_until_s = -np.inf
    for start_s, end_s, coverage in intervals:
        if end_s > taken_until_s:
            overlaps = start_s < taken_until_s - coverage.slack_s
            coverage.kept_s.append((taken_until_s if overlaps else start_s, end_s))
            taken_until_s = end_s
    taken_s = union((start_s, end_s) for start_s, end_s, _ in intervals)
    return bool(groups) and _count_shares(list(groups.values()), taken_s)


def _count_shares(groups: list[list[DeviceCoverage]], taken_s: Floats) -> bool:
    """Give each moment outside `taken_s` to the group that has the most energy at that moment.

    Each group divided all of the device's energy. So a group has less than another only if some of
    its shares are missing. Returns whether any groups overlapped.
    """
    open_s = [union(known for one in group for known in one.known_s) for group in groups]
    # Between two of these times, the same groups are open throughout.
    times_s = np.unique(np.concatenate([taken_s, *open_s]))
    is_free = ~_within(taken_s, times_s[:-1])
    owners, most_j = np.full(len(is_free), -1), np.full(len(is_free), -np.inf)
    overlapped = False
    for number, (group, edges_s) in enumerate(zip(groups, open_s, strict=True)):
        steps = np.arange(*np.searchsorted(times_s, edges_s[[0, -1]]))
        steps = steps[is_free[steps] & _within(edges_s, times_s[steps])]
        energy_j = np.zeros(len(steps))
        if len(groups) > 1:
            curve = energy_curve((one, known) for one in group for known in one.known_s)
            energy_j = np.interp(times_s[steps + 1], *curve) - np.interp(times_s[steps], *curve)
        overlapped |= bool((owners[steps] >= 0).any())
        wins = energy_j > most_j[steps]
        owners[steps[wins]], most_j[steps[wins]] = number, energy_j[wins]

    changes = np.flatnonzero(np.diff(owners, prepend=-2, append=-2))
    turns_s, owners = times_s[changes], owners[changes[:-1]]
    for number, group in enumerate(groups):
        for share in group:
            for start_s, end_s in share.known_s:
                turns = range(
                    turns_s.searchsorted(start_s, "right") - 1, turns_s.searchsorted(end_s)
                )
                share.kept_s += [
                    (max(start_s, float(turns_s[turn])), min(end_s, float(turns_s[turn + 1])))
                    for turn in turns
                    if owners[turn] == number
                ]
    return overlapped


def union(intervals: Iterable[Interval]) -> Floats:
    """Return the edges of the time that any of the intervals covers."""
    edges_s: list[float] = []
    for start_s, end_s in sorted(intervals):
        if edges_s and start_s <= edges_s[-1]:
            edges_s[-1] = max(edges_s[-1], end_s)
        else:
            edges_s += [start_s, end_s]
    return np.array(edges_s)


def _within(edges_s: Floats, times_s: Floats) -> Flags:
    within: Flags = np.searchsorted(edges_s, times_s, "right") % 2 == 1
    return within


def length_before(edges: Floats, points: Floats) -> Floats:
    """Return how much of some intervals lies before each point."""
    if not len(edges):
        return np.zeros(points.shape)
    lengths = np.diff(edges)
    lengths[1::2] = 0.0  # the gaps between the intervals
    before: Floats = np.interp(points, edges, running_total(lengths))
    return before


def energy_curve(pieces: Iterable[tuple[DeviceCoverage, Interval]]) -> tuple[Floats, Floats]:
    """Add up intervals of coverages, and return times and the total energy until each time."""
    times_s, changes_w = [np.zeros(1)], [np.zeros(1)]
    for coverage, (start_s, end_s) in pieces:
        inside = (coverage.time_s > start_s) & (coverage.time_s < end_s)
        time_s = np.concatenate([[start_s], coverage.time_s[inside], [end_s]])
        power_w = np.zeros(len(time_s) + 1)  # zero before the piece and after it
        power_w[1:-1] = np.diff(coverage.until_j(time_s)) / np.maximum(np.diff(time_s), 1e-9)
        times_s.append(time_s)
        changes_w.append(np.diff(power_w))
    time_s, places = np.unique(np.concatenate(times_s), return_inverse=True)
    power_w = np.bincount(places, np.concatenate(changes_w)).cumsum().clip(min=0)
    return time_s, running_total(power_w[:-1] * np.diff(time_s))


def covered_time_s(periods: Iterable[tuple[float, float, float]]) -> float:
    """Return the time that any period covers.

    A period is a start, a duration, and the fraction of that duration which counts.
    """
    total_s, covered_until_s = 0.0, -np.inf
    for start_s, duration_s, fraction in sorted(periods):
        overlap_s = max(covered_until_s - start_s, 0.0)
        total_s += fraction * max(duration_s - overlap_s, 0.0)
        covered_until_s = max(covered_until_s, start_s + duration_s)
    return total_s
