"""How much to fit, and what is known besides the readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .fit_blocks import MAX_BLOCKS
from .step_fit import MOST_STEP_W

Busy = Literal["idle", "hidden", "busy", "unknown"]
"""What utilisation says of a window. "hidden" is a little work that moved no reading."""


@dataclass(frozen=True)
class FitOptions:
    max_blocks: int = MAX_BLOCKS
    """The most fits. With 0, the readings are only moved back by the sensor's lag."""
    cuts_s: Sequence[float] = ()
    """Edges that only divide a longer span. Power does not jump there, and errors cancel."""
    other_edges: Sequence[tuple[float, bool]] = ()
    """When other measurements began (True) and ended. Power may jump there too."""
    busy: Busy = "unknown"
    ceiling_w: float = MOST_STEP_W
    """The most that the card could draw."""

    @property
    def other_edges_s(self) -> list[float]:
        return [time_s for time_s, _ in self.other_edges]

    @property
    def idle(self) -> bool:
        """Whether the GPU did no work, so that no burst hides between two readings."""
        return self.busy == "idle"

    @property
    def worked(self) -> bool | None:
        """Whether the GPU did any work, if that is known."""
        return None if self.busy == "unknown" else not self.idle
