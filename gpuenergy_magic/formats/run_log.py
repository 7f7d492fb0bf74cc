"""A run log's lines, and appending them to a file that others share and whose disk may fail.

docs/reference/formats.md describes the lines.
"""

import errno
import os
import socket
import stat
import threading
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from ..cost import UsedFactors
from ..errors import GpuEnergyError
from ..notices import WarningCode
from ..system.files import locked
from ..system.platforms import MEASURABLE

FORMAT, VERSION = "gpuenergy-log", 2
MANY_LABELS = "(many labels)"
_OPENING = f'{{"format":"{FORMAT}"'.encode()
_DISK_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG, errno.ESTALE}
"""Errors that may pass. Any other error means that the file's name cannot be used."""
_MAX_WAITING_LINES = 20_000
"""About half a day of lines. Each holds totals, so dropping the oldest loses no energy."""
_CHECKED_BYTES = 1 << 16


class RunLogWarning(WarningCode):
    LOG_NOT_WRITTEN = "The log {path} lacks the end of this measurement: {problem}."
    LOG_UNFINISHED = (
        "{which} has no end in the log: it was killed, or still runs. Its last seconds are missing."
    )
    LOG_DAMAGED = (
        "{lines} of the log could not be read, the first being line {first}. Lines hold totals, so "
        "later ones make up for them."
    )


class WorkTotal(msgspec.Struct, array_like=True, frozen=True):
    """The work so far for one label, one unit and one set of outer measurements."""

    label: str
    unit: str
    count: float
    also_in: list[str]
    """The ids of the outer measurements, which counted the same work."""


class Heading(msgspec.Struct, kw_only=True):
    """All that is known of one attempt. Its latest heading replaces the earlier ones."""

    format: str = FORMAT
    version: int = VERSION
    attempt: str
    """The measurement's id, which the attempt's steps repeat."""
    host: str
    started_at: str
    started_unix_s: float | None = None
    label: str = ""
    command: list[str] | None = None
    simulated: bool = False
    driver_version: str | None = None
    ended: bool = False
    exit_status: int | None = None
    duration_s: float = 0.0
    unit: str = ""
    """The unit of work, in version 1 only."""
    work: list[WorkTotal] = []
    work_complete: bool = True
    """False if labels or counts from other processes may have been lost."""
    by_label: dict[str, Any] = {}
    """As in a saved measurement. Only the heading that ends an attempt has it."""
    warnings: list[str] = []
    warning_codes: list[str] = []
    gpus: list[dict[str, Any]] = []
    """The GPUs that count, as in a saved measurement, each with the `place` that steps use."""
    cpus: list[Any] = []
    host_coverage: str = ""
    factors: UsedFactors | None = None


BoardStep = tuple[int, float, float, float | None, float | None, float | None]
"""A place, the energy and the time missing so far, and the figures in `STATUS`."""
STATUS = ("sm_clock_mhz", "temperature_c", "utilization_pct")


class Step(msgspec.Struct, array_like=True, gc=False):
    """An attempt's totals up to a time."""

    attempt: str
    time_s: float
    label: str | None
    """The phase that began at the step before, if one did."""
    work: list[WorkTotal] | float | None
    """The totals that have changed. In version 1, all the work so far."""
    boards: list[BoardStep]
    label_count: int | None = None
    """How many labels there have been, with this one. Version 1 does not say."""


class Logged(msgspec.Struct, tag=True):
    """How much of an attempt is in its log."""

    until_s: float = 0.0
    label_count: int = 0


class LogUpdate(msgspec.Struct):
    """What the program knows about an attempt, for whichever process writes the next lines."""

    heading: Heading
    logged: Logged
    labels: list[tuple[float, str]]
    """The labels that follow `logged`, each with its time in seconds from the start."""
    work: list[WorkTotal]


class LogFile:
    """Writes on a thread of its own, so that a stalled disk holds nobody up.

    Lines that cannot be written are kept for the next `flush`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._waiting: deque[bytes] = deque(maxlen=_MAX_WAITING_LINES)
        self._heading = b""
        self._thread: threading.Thread | None = None
        self._error: OSError | None = None

    @property
    def written(self) -> bool:
        """Whether every line that was added is in the file."""
        return not self._waiting and not (self._thread and self._thread.is_alive())

    def add(self, line: Heading | Step) -> None:
        encoded = msgspec.json.encode(line, enc_hook=float) + b"\n"  # numpy's numbers too
        self._waiting.append(encoded)
        if isinstance(line, Heading):
            self._heading = encoded

    def begin(self, line: Heading, timeout_s: float) -> None:
        """Write a first line. Raise if the name cannot be used, but not if the disk fails."""
        self.add(line)
        self.flush(timeout_s)
        if (error := self._error) is not None and error.errno not in _DISK_FAULTS:
            raise GpuEnergyError(f"Cannot log to {self.path}: {error.strerror}.")

    def flush(self, timeout_s: float = 0.0) -> str | None:
        """Start writing and wait up to `timeout_s`. Return the problem if lines are unwritten."""
        if self._thread is not None:
            self._thread.join(timeout_s)
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._write, name="gpuenergy-log", daemon=True)
            try:
                self._thread.start()
                self._thread.join(timeout_s)
            except RuntimeError:  # from Python 3.12, an exit handler may start no thread
                self._thread = None
                self._write()
        if self._thread is not None and self._thread.is_alive():
            return "the disk does not answer"
        return self._error.strerror if self._error else None

    def _write(self) -> None:
        try:
            if self._waiting:
                with open(self.path, "ab", buffering=0) as file:
                    with self._lock(file.fileno()):
                        self._append(file.fileno())
                    with suppress(OSError):  # not every kind of file can
                        os.fsync(file.fileno())
            self._error = None
        except OSError as error:
            self._error = error

    def _append(self, descriptor: int) -> None:
        before = self._lead_in(os.fstat(descriptor))
        while self._waiting:
            line = self._waiting.popleft()
            try:
                if os.write(descriptor, before + line) < len(before + line):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            except OSError:
                self._waiting.appendleft(line)
                raise
            before = b""

    def _lead_in(self, state: os.stat_result) -> bytes:
        """Return what to write first: a line break after a cut line, or an empty file's heading."""
        if not stat.S_ISREG(state.st_mode):
            return b""
        if not state.st_size:
            return b"" if self._waiting[0].startswith(_OPENING) else self._heading
        with open(self.path, "rb") as file:
            start = file.read(_CHECKED_BYTES)
            file.seek(state.st_size - 1)
            last = file.read(1)
        if FORMAT.encode() not in start and not _OPENING.startswith(start.split(b"\n")[0]):
            raise FileExistsError(errno.EEXIST, "it holds something else. Choose another name")
        return b"" if last == b"\n" else b"\n"

    def _lock(self, descriptor: int) -> ExitStack:
        """Lock the log, as appends from several hosts to one NFS file can overwrite each other."""
        held = ExitStack()
        try:
            if MEASURABLE:
                held.enter_context(locked(descriptor))
        except OSError as error:
            if (host := socket.gethostname()) not in os.path.basename(self.path):
                raise OSError(
                    errno.ENOLCK,
                    f"it cannot be locked ({error.strerror}), so hosts could overwrite each "
                    f"other's lines. Put this host's name, {host}, in the file's name",
                ) from None
        return held
