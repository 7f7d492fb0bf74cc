"""Counting each moment of a device once, where several results cover it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...estimate.arrays import Floats, running_total

_SAME_MOMENT_S = 0.002
"""Starts are saved to the millisecond, so results that follow each other may seem to overlap."""
_MAX_POINTS = 1000
_FINE_S = 0.5
"""Over a longer step than this, power may have been far from steady."""


@dataclass(eq=False)
class Use:
    """What one result saw of one device, and how much of that counts. Times are the result's."""

    time_s: Floats
    used_j: Floats
    """The energy from the start until each time."""
    known_s: list[tuple[float, float]]
    """The stretches that have readings."""
    kept_s: list[tuple[float, float]] = field(default_factory=list)
    """The stretches that count."""

    @classmethod
    def of_power(
        cls, time_s: Floats, power_w: Floats, energy_j: float, duration_s: float, complete: bool
    ) -> "Use":
        """Spread an energy over time by a series of powers, or evenly if that holds none."""
        steps_j = power_w[:-1] * np.diff(time_s)
        known = np.isfinite(steps_j)
        used_j = running_total(np.where(known, steps_j, 0.0).clip(min=0))
        if not used_j[-1] > 0:
            return cls(np.array([0.0, duration_s]), np.array([0.0, energy_j]), [(0.0, duration_s)])
        edges_s = time_s[np.flatnonzero(np.diff(known, prepend=False, append=False))]
        if complete:
            edges_s = np.array([0.0, duration_s])
        nodes_s = time_s
        if len(time_s) > _MAX_POINTS:
            nodes_s = np.union1d(np.linspace(time_s[0], time_s[-1], _MAX_POINTS), edges_s)
        used_j = np.interp(nodes_s, time_s, used_j) * (energy_j / used_j[-1])
        return cls(nodes_s, used_j, [(a, b) for a, b in edges_s.reshape(-1, 2).tolist()])

    @property
    def kept_j(self) -> float:
        if self.kept_s == self.known_s:
            return float(self.used_j[-1])
        return sum(float(np.diff(self.until_j(stretch))[0]) for stretch in self.kept_s)

    @property
    def cut_doubt_j(self) -> float:
        """How far `kept_j` may be off because a stretch was cut within a long step."""
        doubt_j, whole_s = 0.0, {time_s for stretch in self.known_s for time_s in stretch}
        for cut_s in {time_s for stretch in self.kept_s for time_s in stretch} - whole_s:
            after = int(np.searchsorted(self.time_s, cut_s).clip(1, len(self.time_s) - 1))
            before_s, after_s = self.time_s[after - 1 : after + 1]
            if after_s - before_s > _FINE_S:
                doubt_j += float(abs(np.diff(self.until_j([before_s, cut_s, after_s]))).min())
        return doubt_j

    def until_j(self, times_s: Sequence[float] | Floats) -> Floats:
        until_j: Floats = np.interp(times_s, self.time_s, self.used_j)
        return until_j

    def outline(self) -> tuple[Floats, Floats, Floats]:
        """The fewest times that give the same count again, and the energy and power at each."""
        stretches_s = [*self.known_s, *self.kept_s]
        time_s = np.unique([self.time_s[0], *np.ravel(stretches_s), self.time_s[-1]])
        used_j = self.until_j(time_s)
        power_w = np.append(np.diff(used_j) / np.diff(time_s), np.nan)
        known = np.searchsorted(np.ravel(self.known_s), time_s, "right") % 2 == 1
        return time_s, used_j, np.where(known, power_w, np.nan)


def count_once(wholes: Sequence[tuple[float, Use]], shares: Sequence[tuple[float, Use]]) -> None:
    """Fill in `kept_s` for the uses of one device, each of which comes with its start.

    A moment goes to the stretch that began first. Shares are parts of the device's energy, so they
    do not displace each other, and count wherever no whole does.
    """
    stretches = [
        (start_s + first_s, start_s + last_s, start_s, (first_s, last_s), use)
        for start_s, use in wholes
        for first_s, last_s in use.known_s
    ]
    covered_s: list[float] = []
    for from_s, until_s, start_s, own, use in sorted(stretches, key=lambda s: (s[0], -s[1])):
        reach_s = covered_s[-1] if covered_s else -np.inf
        if from_s >= reach_s - _SAME_MOMENT_S and until_s > reach_s:
            use.kept_s.append(own)
        elif until_s > reach_s:
            use.kept_s.append((reach_s - start_s, own[1]))
        else:
            continue
        covered_s += [max(from_s, reach_s), until_s]
    free_s = np.array([-np.inf, *covered_s, np.inf]).reshape(-1, 2)
    free_from_s, free_until_s = free_s[free_s[:, 1] > free_s[:, 0]].T.copy()
    for start_s, use in shares:
        for first_s, last_s in use.known_s:
            first = np.searchsorted(free_until_s, start_s + first_s, "right")
            stop = np.searchsorted(free_from_s, start_s + last_s)
            use.kept_s += [
                (max(float(from_s) - start_s, first_s), min(float(until_s) - start_s, last_s))
                for from_s, until_s in zip(
                    free_from_s[first:stop], free_until_s[first:stop], strict=True
                )
            ]


def covered_time_s(stretches: Sequence[tuple[float | None, float]]) -> float:
    """The time in which any of some starts and durations ran. One with no start counts whole."""
    total_s = sum(duration_s for start_s, duration_s in stretches if start_s is None)
    reach_s = -np.inf
    for start_s, duration_s in sorted((s, d) for s, d in stretches if s is not None):
        total_s += max(duration_s - max(reach_s - start_s, 0.0), 0.0)
        reach_s = max(reach_s, start_s + duration_s)
    return total_s
