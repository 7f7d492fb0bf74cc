"""`tally.json`: each board's running total of the readings that are no longer on disk."""

from typing import Annotated

import msgspec

from gpuenergy_magic.analysis.cpu_energy import ZoneTotal
from gpuenergy_magic.analysis.running_total import RunningTotal

from .versioned_files import Versioned

TALLY_NAME = "tally.json"
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Tally(msgspec.Struct):
    """One board's running total for a job."""

    total: RunningTotal = msgspec.field(default_factory=RunningTotal)
    share: Share | None = None
    """The part of the board's energy that is the job's now, if that is known."""
    crowded: bool = False
    """Another job has held the board too."""
    uncharged: bool = False
    """For some time the share was unknown, and nothing was charged."""
    idle_since_s: float | None = None
    """Seconds from the job's start, if utilisation has read 0 ever since."""
    idle_since_energy_j: float = 0.0
    confirmed: RunningTotal | None = None
    """The total when the job was last known to run, if it has gone past that time."""

    def __post_init__(self) -> None:
        rows = self.total.curve
        if len(rows) != 3 or len(set(map(len, rows))) > 1 or not rows[0]:
            raise ValueError("the curve needs three rows of one length")


class TallyFile(Versioned, tag=2):
    """Only whoever folds the job reads it, so unlike the other files it may change its shape."""

    boards: dict[str, Tally]
    """By UUID."""
    zones: list[ZoneTotal] = msgspec.field(default_factory=list)
    """The node's CPUs and DRAM, if the job has it alone."""
