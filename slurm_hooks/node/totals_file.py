"""`tally.json`: each board's running total of the readings that are no longer on disk."""

from typing import Annotated, Any

import msgspec

from gpuenergy_magic.devices.possible import PLAUSIBLE_POWER_W
from gpuenergy_magic.devices.protocol import Source, ZoneKind
from gpuenergy_magic.estimate.status_log import Idle
from gpuenergy_magic.notices import Notice, from_stored, to_stored
from gpuenergy_magic.results.cpu_energy import ZoneTotal
from gpuenergy_magic.results.running_total import RunningTotal
from gpuenergy_magic.results.usage import PowerLimit, Usage
from gpuenergy_magic.sensors.evidence import CounterEvidence
from gpuenergy_magic.system.stored import UnreadableFile, as_stored, version_of

from ..records.job_warnings import coded_notices
from .energy_curve import Point
from .state_files import StateFile, Versioned, decode_state

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class JobBoardTotal(msgspec.Struct):
    """One board's running total for a job."""

    total: RunningTotal = msgspec.field(default_factory=RunningTotal)
    share: Share | None = None
    """The part of the board's energy that is the job's now, if that is known."""
    crowded: bool = False
    """Another job has held the board too."""
    uncharged: bool = False
    """For some time the share was unknown, and nothing was charged."""
    idle_since_s: float | None = None
    """When utilisation fell to 0, in seconds from the job's start, if it has stayed there."""
    idle_since_energy_j: float = 0.0
    confirmed: RunningTotal | None = None
    """The total when the job was last known to run, if it has gone past that time."""
    idle_shift_w: float = 0.0
    """What is added to the job's share now. See `Handover.idle_shifts_w`."""
    energy_curve: list[Point] = []
    """How the job's energy on this board grew."""

    def __post_init__(self) -> None:
        rows = self.total.curve
        if len(rows) != 3 or len(set(map(len, rows))) > 1 or not rows[0]:
            raise ValueError("the curve needs three rows of one length")

    def most_energy_j(self, duration_s: float) -> float:
        """Return the most that the board can use in a time for which there are no samples."""
        return duration_s * (
            (self.total.limit and self.total.limit.allowed_max) or PLAUSIBLE_POWER_W
        )


class TotalsFile(msgspec.Struct):
    boards: dict[str, JobBoardTotal]
    """By UUID."""
    zones: list[ZoneTotal] = []
    """The node's CPUs and DRAM, if the job has it alone."""

    @classmethod
    def decode(cls, content: bytes) -> "TotalsFile":
        try:
            return msgspec.convert(StoredTotals.decode(content), cls, from_attributes=True)
        except msgspec.ValidationError as error:
            raise UnreadableFile(f"It is damaged: {error}.") from None

    def stored(self) -> "StoredTotals":
        boards = {uuid: _stored_board(board) for uuid, board in self.boards.items()}
        zones = [as_stored(one, _ZoneTotal, zone=as_stored(one.zone, _Zone)) for one in self.zones]
        return StoredTotals(boards, zones)


class _Total(msgspec.Struct):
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

    @property
    def notices(self) -> list[Notice]:
        return from_stored(self.warnings, self.warning_codes)


class _BoardTotal(msgspec.Struct):
    total: _Total
    share: Share | None = None
    crowded: bool = False
    uncharged: bool = False
    idle_since_s: float | None = None
    idle_since_energy_j: float = 0.0
    confirmed: _Total | None = None
    idle_shift_w: float = 0.0
    energy_curve: list[Point] = []


class _Zone(msgspec.Struct):
    name: str
    kind: ZoneKind
    range_j: float


class _ZoneTotal(msgspec.Struct):
    zone: _Zone
    start_s: float
    first_s: float
    last: tuple[float, float] | None
    known_s: float
    has_gap: bool
    seen_j: float
    seen_s: float
    time_s: list[float]
    used_j: list[float]


class StoredTotals(Versioned, tag=2):
    """Version 2 of the file. `gpuenergy_magic/system/stored.py` says how to rename a field."""

    boards: dict[str, _BoardTotal]
    zones: list[_ZoneTotal] = msgspec.field(default_factory=list)


def _stored_board(board: JobBoardTotal) -> _BoardTotal:
    confirmed = board.confirmed and _stored_total(board.confirmed)
    return as_stored(board, _BoardTotal, total=_stored_total(board.total), confirmed=confirmed)


def _stored_total(total: RunningTotal) -> _Total:
    return as_stored(total, _Total, **to_stored(total.notices))


_MEANS = (
    "graphics_clock_mhz",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "utilization_pct",
    "enforced_limit_w",
)
"""Version 1 stores each of these as a weighted sum, beside "<name> weight"."""
_AS_STORED = (
    "peak_power_w",
    "peak_temperature_c",
    "peak_memory_mib",
    "power_throttled_s",
    "thermal_throttled_s",
)


class _BoardTotalV1(msgspec.Struct):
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


def decode_totals(content: bytes, start_s: float = 0.0) -> TotalsFile:
    """Decode either version of the file, for a job that began at `start_s`."""
    if version_of(content) != 1:
        return TotalsFile.decode(content)
    old_boards = decode_state(content, dict[str, _BoardTotalV1])
    try:
        return TotalsFile({uuid: _migrated(old, start_s) for uuid, old in old_boards.items()})
    except ValueError as error:
        raise UnreadableFile(f"It is damaged: {error}.") from None


def _migrated(old: _BoardTotalV1, start_s: float) -> JobBoardTotal:
    sums = old.sums
    total = RunningTotal(
        until_s=old.until_s - start_s,
        source=old.source,
        board=_board_usage(old) if sums else None,
        energy_j=sums.get("energy_j"),
        uncorrected_energy_j=sums.get("uncorrected_energy_j"),
        idle_energy_j=sums.get("idle_energy_j", 0.0),
        # That release added up the uncertainties of its parts, as is done for a systematic error.
        systematic_j=sums.get("uncertainty_j", 0.0),
        charged_s=sums.get("paid_s", 0.0),
        known_s=sums.get("known_s", 0.0),
        unsampled_s=sums.get("unsampled_s", 0.0),
        watched_s=sums.get("watched_s", 0.0),
        idle_s=sums.get("idle_s"),
        idle=old.idle,
        limit=old.limit,
        curve=old.curve,
        notices=coded_notices(old.warnings),
    )
    return JobBoardTotal(total, old.share, old.crowded)


def _board_usage(old: _BoardTotalV1) -> Usage:
    figures: dict[str, Any] = {name: old.sums.get(name) for name in _AS_STORED}
    for name in _MEANS:
        if name in old.sums and (weight_s := old.sums.get(f"{name} weight")):
            figures[name] = old.sums[name] / weight_s
    return Usage(energy_j=old.sums.get("board_energy_j"), complete=old.complete, **figures)


TOTALS = StateFile("tally.json", decode_totals)
