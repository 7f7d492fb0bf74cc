"""The driver's energy counter: its readings, and how they compare with the samples."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Floats
from ..devices.protocol import COUNTER_TICK_S

_READ_JITTER_S = 0.002  # How well the time of a read is known. One takes 3.5 ms on an H100.


@dataclass(frozen=True)
class CounterLog:
    """Readings of the counter. Where `epoch` changes, the counter may have restarted."""

    time_s: Floats
    energy_j: Floats
    epoch: Floats

    def __post_init__(self) -> None:
        if not self.time_s.shape == self.energy_j.shape == self.epoch.shape == (self.time_s.size,):
            raise ValueError("the arrays of a counter's readings differ in length")

    @classmethod
    def empty(cls) -> "CounterLog":
        return cls(np.empty(0), np.empty(0), np.empty(0))

    @property
    def counted_s(self) -> Floats:
        """The time up to which each reading holds the energy: on average, half a tick earlier."""
        return self.time_s - COUNTER_TICK_S / 2

    def unbroken(self, first: int, last: int) -> bool:
        """Return whether there is no sign of a restart between two readings."""
        rising = bool((np.diff(self.energy_j[first : last + 1]) >= 0).all())
        return rising and self.epoch[first] == self.epoch[last]


def tick_variance_j2(apart_s: Floats, first_w: Floats, last_w: Floats) -> Floats:
    """Return the variance of the counter's rise between two reads, as its ticks are not seen.

    A reading lacks the energy since the last tick: its age times the power. The earlier read's age
    is uniform over a tick, and the later one's follows from it. Reads that are a whole number of
    ticks apart have the same age, so at equal power their errors cancel.
    """
    jitter = _READ_JITTER_S / COUNTER_TICK_S
    fraction = np.clip(apart_s / COUNTER_TICK_S % 1, jitter, 1 - jitter)
    variance_w2: Floats = (last_w - first_w) ** 2 / 12
    variance_w2 += first_w * last_w * fraction * (1 - fraction)
    return variance_w2 * COUNTER_TICK_S**2


@dataclass(frozen=True)
class CounterCheck:
    """The counter's rise and the samples' integral over a span a little wider than the window."""

    counter_j: float
    sampled_j: float
    agrees: bool
    restarted: bool
    weight: float = 0.0  # The counter's part in the energy, from 0 to 1.
    sees_more: bool = False  # The counter is known to include power that the sensor misses.
