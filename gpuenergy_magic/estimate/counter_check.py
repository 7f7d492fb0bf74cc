"""What a result says of its energy counter, and what readings have shown of one."""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

from .arrays import Z95

_IDLE_DRIFT_SHARE = 0.02
"""Idle power that drifts between two reads can make the scales seem this far apart."""
_LEAST_RATIO = 0.5
"""A counter that adds less than this for each joule has stalled, which is no matter of scale."""
_FLUKE_SHARE = 0.03
"""A difference in fewer of the intervals than this may be a faulty reading."""


@dataclass(frozen=True)
class CounterCheck:
    """The counter's rise and the samples' integral over a span a little wider than the window."""

    counter_j: float
    sampled_j: float
    agrees: bool
    restarted: bool
    weight: float = 0.0
    """The counter's part in the energy, from 0 to 1."""
    sees_more: bool = False
    """It is known to see the power between the sensor's looks."""


class Gain(NamedTuple):
    ratio: float
    """What the counter adds for each joule of the samples."""
    error: float
    """Half a 95% interval, as a share of the ratio."""


@dataclass(frozen=True)
class CounterEvidence:
    """What readings have shown of a counter. Evidence from several traces adds up."""

    scale_sum: float = 0.0
    """Its rise over the samples' integral, summed over intervals of steady power with weights."""
    scale_weight: float = 0.0
    """The sum of those weights, each the inverse of its ratio's variance."""
    differences: float = 0.0
    """How often it differed from changing samples by more than a sum of them could."""
    chances: float = 0.0
    """How many intervals had changing samples."""

    def __add__(self, other: "CounterEvidence") -> "CounterEvidence":
        pairs = zip(astuple(self), astuple(other), strict=True)
        return CounterEvidence(*(mine + theirs for mine, theirs in pairs))

    @property
    def sees_more(self) -> bool:
        """Whether it has shown that it is more than a sum of the sensor's readings."""
        return self.differences >= max(1.0, _FLUKE_SHARE * self.chances)

    @property
    def gain(self) -> Gain | None:
        """Its scale beside the samples', which is 1 unless it clearly is not. None if untested."""
        if self.scale_sum <= _LEAST_RATIO * self.scale_weight or self.scale_weight <= 0:
            return None
        ratio, error = self.scale_sum / self.scale_weight, Z95 / math.sqrt(self.scale_weight)
        if abs(ratio - 1) < error + _IDLE_DRIFT_SHARE:
            return Gain(1.0, abs(ratio - 1) + error)
        # Most of the evidence is from idle power, where an offset would look like a gain.
        return Gain(ratio, (abs(ratio - 1) / 2 + error) / ratio)
