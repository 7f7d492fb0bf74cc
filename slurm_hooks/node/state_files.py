"""The files of a node's state: what each holds, and the table of their names at the end.

Each file has a version, and one that names none is version 1.
docs/reference/formats.md lists them too.
Times are seconds since the boot, unless a field says otherwise.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, NamedTuple, TypeVar

import msgspec

from gpuenergy_magic.devices.protocol import BOARD_COLUMNS, LimitState, Source, Status, Zone
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.notices import Notice, to_stored
from gpuenergy_magic.system.clock import boot_id, now_s, wall_s
from gpuenergy_magic.system.files import replace_file
from gpuenergy_magic.system.stored import UNDECODABLE, UnreadableFile, check_version, version_of

from ..records.job_record import Record
from ..records.job_warnings import coded_notices
from ..site.gpu_mapping import HeldBoard
from ..site.job_request import JobRequest, read_request
from . import processes

T = TypeVar("T")
V = TypeVar("V", bound="Versioned")

LATE_S = 2.0
"""An epilog that comes this long after its job ended is late."""
_CLOCK_STEP_S = 1.0
"""A smaller change is only the delay between reading two clocks on a busy node."""
# Up to release 0.3.0, a row ended before the memory's power.
_StatusRow = Annotated[
    list[float | None], msgspec.Meta(min_length=BOARD_COLUMNS, max_length=len(Status._fields))
]


class Versioned(msgspec.Struct, tag_field="version", tag=1):
    """The content of a state file. It is written with `"version": tag`."""

    @classmethod
    def decode(cls: type[V], content: bytes) -> V:
        return decode_state(content, cls, version=int(cls.__struct_config__.tag or 1))


def decode_state(content: bytes, kind: type[T], version: int = 1) -> T:
    """Decode JSON as `kind`, which has the given version, or raise `UnreadableFile`."""
    try:
        return msgspec.json.decode(content, type=kind)
    except UNDECODABLE as error:
        check_version("It", version_of(content), version)
        raise UnreadableFile(f"It is damaged: {error}.") from None


def write_state(path: Path, content: object, *, durable: bool = False) -> None:
    """Replace a state file in one step, with bytes as they are or with anything else as JSON."""
    encoded = content if isinstance(content, bytes) else msgspec.json.encode(content)
    replace_file(path, [encoded], mode=0o600, durable=durable, draft_name=f".{path.name}")


class Process(NamedTuple):
    """A process that is never mistaken for a later one with the same id."""

    pid: int
    birth: str
    """The boot and the start time. Empty if the process had ended already."""

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, processes.birth(pid))

    @classmethod
    def own(cls) -> "Process":
        return cls.of(processes.own_pid())

    @property
    def alive(self) -> bool:
        return bool(self.birth) and self == Process.of(self.pid)

    def stop(self, number: int, timeout_s: float = 0.0) -> None:
        """Signal another process, and wait for it to end. `KILL` goes to its children too."""
        if self.alive and self != Process.own():
            with suppress(ProcessLookupError):
                target = -self.pid if number == processes.KILL else self.pid
                processes.send_signal(target, number)
            processes.wait_until(lambda: not self.alive, timeout_s)


class JobState(Versioned, kw_only=True):
    """A job, its boards, and its end once that is known."""

    name: str
    """The name of its folder: the job's id, and the prolog's time in milliseconds since 1970."""
    request: JobRequest
    simulate: str
    boot: str
    wall_offset_s: float
    """The time of the boot since 1970, by the clock as it stood at the prolog."""
    start_s: float
    hook: Process
    """The last hook to work on this job."""
    end_s: float | None = None
    abandoned: bool = False
    """The job was ended without its epilog."""
    driver_version: str | None = None
    gpus: list[HeldBoard] = msgspec.field(default_factory=list)
    part_missing: bool = False
    """Measuring began late, or one of the job's GPUs was not found."""
    has_node: bool = False
    """No other job has been on the node, so the energy of its CPUs and DRAM is this job's."""
    displaces: list[str] = msgspec.field(default_factory=list)
    """The jobs that held this job's boards when it came, and may or may not have been over."""
    warnings: list[str] = msgspec.field(default_factory=list)
    warning_codes: list[str] = msgspec.field(default_factory=list)

    @property
    def running(self) -> bool:
        """Whether the job has not ended, and the node has not restarted since it began."""
        return self.end_s is None and self.boot == boot_id()

    @property
    def had_epilog(self) -> bool:
        return self.end_s is not None and not self.abandoned

    @property
    def prolog_ms(self) -> int:
        return int(self.name.partition(".")[2])

    def offset_s(self) -> float:
        """Return what to add to the job's times to get seconds since 1970.

        If the node's clock was set during the job, the new setting is used.
        """
        present_s = wall_s() - now_s()
        stepped = self.boot == boot_id() and abs(present_s - self.wall_offset_s) > _CLOCK_STEP_S
        return present_s if stepped else self.wall_offset_s

    @property
    def notices(self) -> list[Notice]:
        return coded_notices(self.warnings, self.warning_codes)

    def warn(self, notice: Notice) -> None:
        stored = to_stored([*self.notices, notice])
        self.warnings, self.warning_codes = stored["warnings"], stored["warning_codes"]


class BoardReadings(Versioned, omit_defaults=True):
    """Some readings of one board, each with its time first. It is the `Sink` of a job's meters."""

    uuid: str
    source: Source | None = None
    powers: list[tuple[float, float]] = msgspec.field(default_factory=list)
    statuses: list[tuple[float, _StatusRow]] = msgspec.field(default_factory=list)
    counters: list[tuple[float, float, int]] = msgspec.field(default_factory=list)
    limits: list[tuple[float, LimitState]] = msgspec.field(default_factory=list)
    losses: list[tuple[float, str]] = msgspec.field(default_factory=list)
    stand_ins: list[tuple[float, float]] = msgspec.field(default_factory=list)
    zones: list[tuple[float, Zone, float]] = msgspec.field(default_factory=list)

    def zone_counter(self, zone: Zone, time_s: float, counter_j: float) -> None:
        self.zones.append((time_s, zone, counter_j))

    def power(self, source: Source, samples: list[tuple[float, float]]) -> None:
        """Keep samples of the first source that gives any. A job uses only one source."""
        self.source = self.source or source
        if source == self.source:
            self.powers += samples

    def stood_in(self, time_s: float, uncertainty_j: float) -> None:
        self.stand_ins.append((time_s, uncertainty_j))

    def status(self, time_s: float, status: Status) -> None:
        self.statuses.append((time_s, list(status)))

    def counter(self, time_s: float, energy_j: float, epoch: int) -> None:
        self.counters.append((time_s, energy_j, epoch))

    def limit(self, time_s: float, state: LimitState) -> None:
        self.limits.append((time_s, state))

    def lost(self, time_s: float, message: str) -> None:
        self.losses.append((time_s, message))

    @property
    def streams(self) -> tuple[list, ...]:  # type: ignore[type-arg]
        of_board = self.powers, self.statuses, self.counters, self.limits, self.losses
        return *of_board, self.stand_ins, self.zones

    @classmethod
    def joined(cls, uuid: str, pieces: Iterable["BoardReadings"]) -> "BoardReadings":
        """Return those of some readings that are of one board, in order of time."""
        whole = cls(uuid)
        for piece in (piece for piece in pieces if piece.uuid == uuid):
            whole.source = whole.source or piece.source
            for stream, more in zip(whole.streams, piece.streams, strict=True):
                stream += more
        for stream in whole.streams:
            stream.sort(key=lambda row: row[0])
        return whole

    def drop_before(self, time_s: float) -> None:
        """Forget old readings, except for the power limit that is still in force."""
        in_force = [row for row in self.limits if row[0] < time_s][-1:]
        for stream in self.streams:
            stream[:] = [row for row in stream if row[0] >= time_s]
        self.limits[:0] = in_force


class Handover(Versioned):
    """A moment at which a job took some boards or gave them up, with the hook's readings."""

    time_s: float
    readings: list[BoardReadings]
    shares: dict[str, float] = msgspec.field(default_factory=dict)
    """For each board, the part of its energy that is this job's from now on."""
    crowded: list[str] = msgspec.field(default_factory=list)
    """The boards that another job holds too."""
    idle_shifts_w: dict[str, float] = msgspec.field(default_factory=dict)
    """Watts to add to the job's share of a board, so that all pay equally for its idle power."""

    def path(self, folder: Path) -> Path:
        return HANDOVER.path(folder, f"{self.time_s:.6f}")

    def save(self, folder: Path) -> None:
        write_state(self.path(folder), self)


class Confirmation(Versioned):
    """When a job was last known to run.

    A job whose epilog never comes is charged only until then, as its boards may be another job's.
    """

    time_s: float
    ended: bool = False
    """The job ended at that time, so a late epilog adds nothing."""


class StepTimes(Versioned):
    """When the job's latest steps began or ended on this node."""

    times_s: list[float]


class PendingRecord(Versioned):
    """A record on the node's own disk: a final one that awaits delivery, or a provisional one."""

    record: Record
    unless_known: bool = False
    """It was made without the job's state, so the job may have a better record already."""


class Delivery(Versioned):
    """The node's last delivery. `flush` learns the cluster's name from it."""

    cluster: str = ""
    time: float | None = None
    """Seconds since 1970."""


class HeldLimit(Versioned, kw_only=True):
    """A job's power limit as release 0.3.0 stored it. It is now moved into the limits' journal."""

    job: str
    """The name of the job's folder."""
    limit_w: float
    earlier_w: float
    boot: str
    simulate: str


def decode_samples(content: bytes) -> tuple[list[BoardReadings], list[UnreadableFile]]:
    """Return the lines of readings that can be decoded, and an error for each of the others.

    A line that a kill or a full disk cut short is not an error, only a gap in the readings.
    """
    found, errors = [], []
    for line in filter(None, content.splitlines()):
        try:
            found.append(BoardReadings.decode(line))
        except UnreadableFile as error:
            if line.count(b"{") <= line.count(b"}"):
                errors.append(error)
    return found, errors


def _decode_all_samples(content: bytes) -> list[BoardReadings]:
    found, errors = decode_samples(content)
    if errors:
        raise errors[0]
    return found


def _decode_note(content: bytes) -> JobRequest:
    """Decode `version` and some of the epilog's variables, each as NAME=value and a NUL."""
    pairs = (entry.partition("=") for entry in os.fsdecode(content).split("\0"))
    variables = {name: value for name, _, value in pairs}
    if (version := variables.get("version", "")[:9]).isdecimal():
        check_version("It", int(version))
    return read_request(variables)


@dataclass(frozen=True)
class StateFile(Generic[T]):
    """A kind of state file. Where a folder has several, `{}` in the name stands for their key."""

    name: str
    decode: Callable[[bytes], T]

    def path(self, folder: Path, key: str = "") -> Path:
        return folder / self.name.format(key)

    def paths(self, folder: Path, keys: str = "*") -> list[Path]:
        """Return the files whose keys match a glob pattern, without drafts."""
        found = folder.glob(self.name.format(keys))
        return sorted(path for path in found if not path.name.startswith("."))

    def peek(self, path: Path) -> T | None:
        """Return a file's content, or None if it has gone or is damaged. It changes nothing."""
        try:
            return self.decode(path.read_bytes())
        except PermissionError:
            raise GpuEnergyError(f"{path} is closed to this user. Run this as root.") from None
        except (OSError, GpuEnergyError):
            return None


# In the state directory. An epilog's script writes this note first. Its key is <job id>.<node>.
NOTE = StateFile("epilog.{}", _decode_note)

# In a node's directory.
JOB_FOLDERS = "[0-9]*.[0-9]*"
UNREADABLE_FOLDER = "unreadable"
PENDING_FOLDER = "pending"
PENDING = StateFile(PENDING_FOLDER + "/{}.json", PendingRecord.decode)  # by the job's name
LIMIT = StateFile("limits/{}.json", HeldLimit.decode)  # by the board's UUID
DELIVERY = StateFile("delivery.json", Delivery.decode)

# In a job's folder. `totals_file.TOTALS` belongs here too, but needs numpy.
JOB = StateFile("job.json", JobState.decode)
SAMPLER = StateFile("sampler.json", lambda content: decode_state(content, Process))
HANDOVER = StateFile("edge.{}.json", Handover.decode)  # by its time
SAMPLES = StateFile("samples.jsonl", _decode_all_samples)
CONFIRMED = StateFile("confirmed.json", Confirmation.decode)
STEPS = StateFile("steps.json", StepTimes.decode)
PROVISIONAL = StateFile("running.json", PendingRecord.decode)
