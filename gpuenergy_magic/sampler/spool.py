"""A sampler's directory under TMPDIR, and the files in it. They last as long as the program."""

import math
import os
import re
import shutil
import stat
import struct
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import get_args

import msgspec

from ..devices.protocol import LimitState, Source, Status, Zone
from ..system.clock import boot_id, now_s
from ..system.files import lock
from ..system.processes import Helper
from .messages import Event, Incident, Limit, Lost, Seen, StoodIn, decode_lines, encode_line

OWNER = "gpuenergy-owner"
"""The file that marks a directory as a sampler's. It names the program's process id namespace.
The sampler keeps it locked, and touches it while it records."""
_NAME = re.compile(r"gpuenergy-([0-9]+)-\w+(\.ended)?")
_ABANDONED_S = 60.0
"""For a program in another namespace, whose id we cannot look up. A living one would have
replaced its sampler long before this."""


def directory_prefix(pid: int) -> str:
    """Return the start of the name of a process's directory. Its workers search for that."""
    return f"gpuenergy-{pid}-"


def make_directory() -> str:
    """Make the directory of this process's sampler, and return its path."""
    directory = tempfile.mkdtemp(prefix=directory_prefix(os.getpid()))
    try:
        mark_directory(directory)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    return directory


def mark_directory(directory: str) -> None:
    with open(os.path.join(directory, OWNER), "w") as file:
        file.write(_pid_namespace())


def claim_directory(directory: str) -> None:
    """Make a directory again if it was removed. Raise if someone else has taken its name."""
    os.makedirs(directory, 0o700, exist_ok=True)
    if not _is_our_directory(directory):
        raise PermissionError(f"{directory} belongs to someone else.")


def hold_lock(descriptor: int) -> None:
    """Show that a directory is in use, until this descriptor of its `OWNER` file is closed."""
    with suppress(OSError):  # without locks, the file's age shows it
        lock(descriptor, shared=True, timeout_s=0)


def sweep_directories() -> None:
    """Remove this user's directories whose program and sampler have both ended."""
    with suppress(OSError):
        root = tempfile.gettempdir()
        for match in filter(None, map(_NAME.fullmatch, os.listdir(root))):
            directory = os.path.join(root, match[0])
            with suppress(OSError):
                if _is_our_directory(directory) and _is_abandoned(directory, match[1]):
                    shutil.rmtree(directory)


def _is_abandoned(directory: str, pid: str) -> bool:
    with open(os.path.join(directory, OWNER), "rb+") as file:
        try:
            lock(file.fileno(), timeout_s=0)
        except TimeoutError:  # a sampler holds it
            return False
        except OSError:  # the file system has no locks
            pass
        if file.read() != _pid_namespace().encode():
            return time.time() > os.fstat(file.fileno()).st_mtime + _ABANDONED_S
    return Helper(int(pid)).ended


def _is_our_directory(path: str) -> bool:
    status = os.lstat(path)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _pid_namespace() -> str:
    """Return text that is equal for two processes only if they number all processes alike."""
    namespace = f"unknown to {os.getpid()}"
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{boot_id()} {namespace}"


EVENTS, COMMANDS = "events.jsonl", "commands.jsonl"
OLDER = "-older"
"""Ends the name of the file that holds a stream's older readings, thinned."""
MOST_BYTES = {"best": 5e6, "power": 1e6, "status": 1e6, "counter": 1e5, "zone": 1e5}
"""A stream's older half is thinned when its file gets this large. The best source's lasts 2.3 h."""
MOST_EVENT_BYTES = 2_000_000
CROWDED_S = 0.15
"""A window is crowded if it opens this soon after another. It gets no extra reads of its own.
The sampler always checks for commands again this long after a window opens."""
POWER = struct.Struct("<df")
STATUS = struct.Struct(f"<d{len(Status._fields)}f")
COUNTER = struct.Struct("<ddd")
_RECENT_SAMPLES = 200
_CHANGES = 3
"""It takes this many changes of a value to show how often it is refreshed."""
_SAME_SAMPLE_S = 0.002
"""Two samplers date the same sample of a buffer at most this far apart."""
_KEPT_WINDOWS = 12
"""Readings are not thinned at the edges of this many open windows, and as many closed ones."""
_THIN_AGAIN_S = 60.0

Thin = Callable[[str, str, int, Sequence[float]], None]
"""Adds a stream's first records to its file of older readings. It takes the stream's path and
name, the number of records, and the times around which all are kept."""


def stream_path(directory: str, uuid: str, stream: str) -> str:
    return os.path.join(directory, f"{uuid}.{stream}")


def zone_id(zone: Zone) -> str:
    """Return what takes the place of a UUID in the name of a CPU zone's file."""
    return zone.name.replace("/", "-")


class Appender:
    """A file of whole records. A full disk costs samples, which then show as a gap."""

    def __init__(self, path: str, record_bytes: int = 1) -> None:
        self.path, self.record_bytes, self._lock = path, record_bytes, threading.Lock()
        self.descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        # An earlier sampler may have been killed in the middle of a record.
        self.size = os.fstat(self.descriptor).st_size // record_bytes * record_bytes
        os.ftruncate(self.descriptor, self.size)

    def write(self, records: bytes) -> None:
        with self._lock, suppress(OSError):
            if os.write(self.descriptor, records) == len(records):
                self.size += len(records)
            else:
                os.ftruncate(self.descriptor, self.size)

    def read(self, first: int = 0) -> bytes:
        """Return the content from one byte on, even if the file has been removed."""
        return os.pread(self.descriptor, self.size - first, first)

    def rewrite(self, head: bytes = b"", in_place_of: int = 0) -> None:
        """Replace the file in one step, with `head` in place of its first `in_place_of` bytes."""
        draft = f"{self.path}-draft"
        with self._lock, open(draft, "ab+") as file:
            try:
                file.truncate(0)
                size = file.write(head + self.read(in_place_of))
                file.flush()
                os.replace(draft, self.path)
            except OSError:
                os.unlink(draft)
                raise
            os.dup2(file.fileno(), self.descriptor, inheritable=False)
            self.size = size


class Spool:
    """A sampler's files. `maintain` restores removed ones, and keeps their size bounded."""

    def __init__(self, directory: str, thin: Thin) -> None:
        self.directory, self._thin = directory, thin
        self._owner = Appender(os.path.join(directory, OWNER))
        hold_lock(self._owner.descriptor)
        self._events = Appender(os.path.join(directory, EVENTS))
        self._events.write(b"\n")  # ends any line that an earlier sampler left unfinished
        self._streams: dict[Appender, str] = {}
        self._older: dict[Appender, Appender] = {}
        self.best: set[Appender] = set()
        """The file of each GPU's best source."""
        self.open_edges_s: dict[int, float] = {}
        self.closed_edges_s: deque[float] = deque(maxlen=2 * _KEPT_WINDOWS)
        self._thin_due_s = -math.inf

    @property
    def used(self) -> bool:
        """Whether any window has been opened."""
        return bool(self.open_edges_s or self.closed_edges_s)

    def stream(self, uuid: str, name: str, record: struct.Struct) -> Appender:
        """Open the file of one kind of readings, and carry on from an earlier sampler's."""
        file = Appender(stream_path(self.directory, uuid, name), record.size)
        self._streams[file] = name
        if os.path.exists(file.path + OLDER):
            self._older[file] = Appender(file.path + OLDER)
        return file

    def announce(self, event: Event) -> None:
        self._events.write(encode_line(event))

    def maintain(self) -> None:
        """Restore and trim the files. Call it regularly from one thread: it retries what failed."""
        with suppress(OSError):
            self._restore()
            os.utime(self._owner.path)
            if self._events.size > MOST_EVENT_BYTES:
                self._drop_old_events()
            for file, name in list(self._streams.items()):
                kind = "best" if file in self.best else name
                most_bytes = MOST_BYTES.get(kind, MOST_BYTES["power"])
                if file.size > most_bytes and now_s() >= self._thin_due_s:
                    self._thin_older_half(file, name)

    def _restore(self) -> None:
        """Write any removed file again. We still have it open, so nothing is lost."""
        claim_directory(self.directory)
        names = set(os.listdir(self.directory))
        files = [self._owner, *self._older.values(), *self._streams, self._events]
        if removed := [file for file in files if os.path.basename(file.path) not in names]:
            self.announce(Incident(now_s(), "restored"))
            for file in removed:
                file.rewrite()
            hold_lock(self._owner.descriptor)

    def _drop_old_events(self) -> None:
        """In the older half of the events, keep only the latest of each kind and subject."""
        content = self._events.read()
        cut = content.rfind(b"\n", 0, len(content) - MOST_EVENT_BYTES // 2) + 1
        latest: dict[object, Event] = {}
        for event in decode_lines(content[:cut].split(b"\n"), msgspec.json.Decoder(Event)):
            if not isinstance(event, Seen) or event.window in self.open_edges_s:
                subject = [getattr(event, name, None) for name in ("uuid", "window", "kind")]
                latest.pop(key := (type(event), *subject), None)  # keeps them in order of time
                latest[key] = event
        self._events.rewrite(b"".join(map(encode_line, latest.values())), cut)

    def _thin_older_half(self, file: Appender, name: str) -> None:
        records = file.size // file.record_bytes // 2
        edges_s = [*list(self.open_edges_s.values())[:_KEPT_WINDOWS], *self.closed_edges_s.copy()]
        try:
            self._thin(file.path, name, records, edges_s)
            self._older[file] = Appender(file.path + OLDER)
            file.rewrite(in_place_of=records * file.record_bytes)
        except Exception as error:  # sampling must go on, and the result will show the fault
            self.announce(Incident(now_s(), "failed", f"old readings were not thinned: {error}"))
            self._thin_due_s = now_s() + _THIN_AGAIN_S


class SpoolSink:
    """One GPU's readings, on their way to disk."""

    def __init__(self, spool: Spool, uuid: str) -> None:
        self._uuid, self._spool = uuid, spool
        self._power = {source: spool.stream(uuid, source, POWER) for source in get_args(Source)}
        self._status = spool.stream(uuid, "status", STATUS)
        self._counter = spool.stream(uuid, "counter", COUNTER)
        self.best: Source | None = None
        self.recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)
        """The last readings of the best source."""
        self.changed_s = deque([-math.inf] * _CHANGES, maxlen=_CHANGES)
        """The last few times at which its value changed."""
        self.newest_s = self.status_s = self.counter_s = -math.inf
        """The times of the last power, status and counter readings."""
        self.utilization_pct = math.nan
        # The driver's buffer still holds samples that an earlier sampler wrote.
        self._written_s = -math.inf
        if (buffer := self._power["buffer"]).size:
            self._written_s = POWER.unpack(buffer.read(buffer.size - POWER.size))[0]

    def power(self, source: Source, samples: list[tuple[float, float]]) -> None:
        file, after_s = self._power[source], self._written_s + _SAME_SAMPLE_S
        file.write(b"".join([POWER.pack(*sample) for sample in samples if sample[0] > after_s]))
        if source == self.best:
            self._spool.best.add(file)
            pairs = pairwise([self.recent[-1], *samples] if self.recent else samples)
            self.changed_s += [later[0] for earlier, later in pairs if later[1] != earlier[1]]
            self.recent += samples
            self.newest_s = samples[-1][0]
        else:
            self._spool.best.discard(file)

    def status(self, time_s: float, status: Status) -> None:
        self._status.write(STATUS.pack(time_s, *status))
        self.status_s, self.utilization_pct = time_s, status.utilization_pct

    def counter(self, time_s: float, energy_j: float, epoch: int) -> None:
        self._counter.write(COUNTER.pack(time_s, energy_j, epoch))
        self.counter_s = time_s

    def limit(self, time_s: float, state: LimitState) -> None:
        self._spool.announce(Limit(self._uuid, time_s, state))

    def lost(self, time_s: float, message: str) -> None:
        self._spool.announce(Lost(self._uuid, time_s, message))

    def stood_in(self, time_s: float, uncertainty_j: float) -> None:
        self._spool.announce(StoodIn(self._uuid, time_s, uncertainty_j))


class CpuSpoolSink:
    """The CPU counters' readings, on their way to disk."""

    def __init__(self, spool: Spool, zones: Sequence[Zone]) -> None:
        self._files = {zone: spool.stream(zone_id(zone), "zone", COUNTER) for zone in zones}

    def zone_counter(self, zone: Zone, time_s: float, counter_j: float) -> None:
        self._files[zone].write(COUNTER.pack(time_s, counter_j, zone.range_j))
