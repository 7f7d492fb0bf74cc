"""What readings have shown of a sensor and of its counter, in the form in which files keep it.

To rename a field, keep its key with `msgspec.field(name=...)`. This module must not import numpy.
"""

from typing import Literal

import msgspec
from msgspec.structs import astuple

MAX_READINGS = 36  # Of one step. This and the next bound the time that inference takes.
MAX_EDGES = 3
_FAULTY_SHARE = 0.03  # Differences in fewer of the intervals than this may be faulty readings.

Side = Literal["rise", "fall", "untimed"]


class SeenStep(msgspec.Struct, frozen=True):
    """The readings around one step, or around a burst too short to have a level of its own."""

    side: Side  # Work begins after its edge and ends before it, so the two sides bound the delay.
    period_s: float
    edges_s: tuple[float, ...]
    """When power may have changed. For an untimed step, this is the last reading before it."""
    time_s: tuple[float, ...]
    time_error_s: tuple[float, ...]
    power_w: tuple[float, ...]

    def __post_init__(self) -> None:
        lengths = {len(self.time_s), len(self.time_error_s), len(self.power_w)}
        if len(lengths) > 1 or not 2 < len(self.time_s) <= MAX_READINGS:
            raise ValueError(f"a step has 3 to {MAX_READINGS} readings, each with its time")
        if not (0 < len(self.edges_s) <= MAX_EDGES and 1e-4 <= self.period_s <= 60):
            raise ValueError(f"a step has 1 to {MAX_EDGES} edges, and a period of up to 60 s")


class CounterEvidence(msgspec.Struct, frozen=True):
    """What the intervals between reads have shown of a counter. Evidence can be added up."""

    scale_sum: float = 0.0
    """The weighted sum of (counter's rise / samples' integral) over intervals of steady power."""
    scale_weight: float = 0.0  # The sum of the weights. Each is 1 / the variance of its ratio.
    differences: float = 0.0  # Intervals in which the counter cannot be a sum of the samples.
    chances: float = 0.0  # Intervals that could have shown that, because the power changed.

    def __add__(self, other: "CounterEvidence") -> "CounterEvidence":
        return CounterEvidence(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def sees_more(self) -> bool:
        """Whether the counter has shown that it is more than a sum of the sensor's readings."""
        return self.differences >= max(1.0, _FAULTY_SHARE * self.chances)
