"""`tally.json`: each board's running total of the readings that are no longer on disk."""

from typing import Annotated, Any

import msgspec

from gpuenergy_magic.devices.protocol import Source
from gpuenergy_magic.estimate.status_log import Idle
from gpuenergy_magic.notices import to_stored
from gpuenergy_magic.results.cpu_energy import ZoneTotal
from gpuenergy_magic.results.running_total import RunningTotal
from gpuenergy_magic.results.usage import PowerLimit, Usage
from gpuenergy_magic.sensors.evidence import CounterEvidence
from gpuenergy_magic.system.stored import UnreadableFile, as_stored, version_of

from ..records.job_warnings import coded_notices
from .energy_curve import Point
from .state_files import StateFile, Versioned, decode_state

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class StoredTotal(msgspec.Struct):
    """A `RunningTotal`. `gpuenergy_magic/system/stored.py` says how to rename a field."""

    until_s: float = 0.0
    source: Source | None = None
    board: Usage | None = None
    energy_j: float | None = None
    uncorrected_energy_j: float | None = None
    idle_energy_j: float = 0.0
    variance_j2: float = 0.0
    systematic_j: float = 0.0
    charged_s: float = 0.0
    known_s: float = 0.0
    unsampled_s: float = 0.0
    watched_s: float = 0.0
    idle_s: float | None = None
    idle: Idle | None = None
    limit: PowerLimit | None = None
    counter_evidence: CounterEvidence = CounterEvidence()
    curve: list[list[float]] = []
    warnings: list[str] = []
    warning_codes: list[str] = []

    def __post_init__(self) -> None:
        if len(self.curve) != 3 or len(set(map(len, self.curve))) > 1 or not self.curve[0]:
            raise ValueError("the curve needs three rows of one length")

    @classmethod
    def of(cls, total: RunningTotal) -> "StoredTotal":
        return as_stored(total, cls, **to_stored(total.notices))

    def running_total(self) -> RunningTotal:
        fields = msgspec.structs.asdict(self)
        notices = coded_notices(fields.pop("warnings"), fields.pop("warning_codes"))
        return RunningTotal(**fields, notices=notices)


class StoredBoard(msgspec.Struct):
    """What a `JobBoard` has added up."""

    total: StoredTotal
    share: Share | None = None
    """The part of the board's energy that is the job's now, if that is known."""
    crowded: bool = False
    """Another job has held the board too."""
    uncharged: bool = False
    """For some time the share was unknown, and nothing was charged."""
    idle_since_s: float | None = None
    """When utilisation fell to 0, in seconds from the job's start, if it has stayed there."""
    idle_since_energy_j: float = 0.0
    confirmed: StoredTotal | None = None
    """The total when the job was last known to run, if it has gone past that time."""
    idle_shift_w: float = 0.0
    """What is added to the job's share now. See `Handover.idle_shifts_w`."""
    energy_curve: list[Point] = []
    """How the job's energy on this board grew."""


class TotalsFile(Versioned, tag=2):
    boards: dict[str, StoredBoard]
    """By UUID."""
    zones: list[ZoneTotal] = msgspec.field(default_factory=list)
    """The node's CPUs and DRAM, if the job has it alone."""


_UNCHANGED_SUMS = (
    *("energy_j", "uncorrected_energy_j", "idle_energy_j"),
    *("known_s", "unsampled_s", "watched_s", "idle_s"),
)


class _BoardV1(msgspec.Struct):
    """A board in version 1 of the file, which release 0.1.0 wrote."""

    until_s: float
    """Seconds since the boot."""
    source: Source | None
    share: Share | None
    crowded: bool
    complete: bool
    sums: dict[str, float]
    """A figure that was never known has no entry."""
    idle: Idle | None
    limit: PowerLimit | None
    curve: list[list[float]]
    warnings: list[str]

    def migrated(self, start_s: float) -> StoredBoard:
        sums: dict[str, Any] = {key: self.sums[key] for key in self.sums.keys() & _UNCHANGED_SUMS}
        total = StoredTotal(
            **sums,
            until_s=self.until_s - start_s,
            source=self.source,
            board=self._usage() if self.sums else None,
            # That release added up its parts' uncertainties, as is done for a systematic error.
            systematic_j=self.sums.get("uncertainty_j", 0.0),
            charged_s=self.sums.get("paid_s", 0.0),
            idle=self.idle,
            limit=self.limit,
            curve=self.curve,
            warnings=self.warnings,
        )
        return StoredBoard(total, self.share, self.crowded)

    def _usage(self) -> Usage:
        """Return the whole board's figures. A mean is a weighted sum, beside "<name> weight"."""
        figures: dict[str, Any] = {}
        for name, value in self.sums.items():
            if name.startswith("peak_") or name.endswith("_throttled_s"):
                figures[name] = value
            elif weight_s := self.sums.get(f"{name} weight"):
                figures[name] = value / weight_s
        return Usage(energy_j=self.sums.get("board_energy_j"), complete=self.complete, **figures)


def decode_totals(content: bytes, start_s: float = 0.0) -> TotalsFile:
    """Decode either version of the file, for a job that began at `start_s`."""
    if version_of(content) != 1:
        return TotalsFile.decode(content)
    old_boards = decode_state(content, dict[str, _BoardV1])
    try:
        return TotalsFile({uuid: old.migrated(start_s) for uuid, old in old_boards.items()})
    except (TypeError, ValueError) as error:
        raise UnreadableFile(f"It is damaged: {error}.") from None


TOTALS = StateFile("tally.json", decode_totals)
