"""Labels and counts of other processes, as lines appended to a file.

A plain file, unlike a pipe, neither waits for its reader nor sends SIGPIPE.

    text                        a label, dated when it is read
    @T "text"                   a label at a time. The next four lines name it by that time.
    @hold T START               it starts a `with` block
    @release T END              that block has ended
    @withdraw T                 it was only a decorator
    @reached T AT               the GPU got there at this time
    @count N [T] [+ID] "unit"   work done, and each measurement that has counted it already

The lines that we write begin with a byte of their own, so that a torn line spoils no other.
"""

import json
import math
import os
import re
import select
import stat
import threading
from collections import OrderedDict, deque
from contextlib import ExitStack, suppress

from ..system.clock import now_s
from ..system.files import lock, locked
from ..system.platforms import MEASURABLE
from ..system.threads import ProcessLock
from .marks import Ids, LabelBlock, Mark, Marks, encodable

VARIABLE = "GPUENERGY_MARKS"
ENCLOSING_PATH = os.environ.get(VARIABLE) if MEASURABLE else None
"""The file of the `gpuenergy run` above us, if there is one."""
_MAX_LABEL_BYTES = 4096
_MAX_LINE_BYTES = 8 * _MAX_LABEL_BYTES
"""JSON writes a byte as up to six."""
_EMPTIED_AT_BYTES = 1 << 18
_REMEMBERED = 8192
"""A line can name any of this many of the latest labels."""
_MOST_RUNS = 12
"""The ids of this many nested runs fit in a file's name."""
_LOST = stat.S_IXUSR
"""A writer that fails sets this bit of the file's mode, which takes no room on a full disk."""
_IN_MODIFY = 2
"""From <sys/inotify.h>."""
_POLL_MS = 5
"""How often a `Listener` reads without inotify."""

_OURS = b"\x1e"
_BETWEEN_LINES = re.compile(rb"\n|(?<=[^\n])(?=%s)" % _OURS)
_TIME = rb"([0-9]{1,12}\.[0-9]+)"
_STAMPED = re.compile(rb'@%s (".*")' % _TIME)
_COUNTED = re.compile(rb'@count ([0-9.e+-]+|nan|-?inf)(?: %s)?((?: \+\w+)*) (".*")' % _TIME)
_CHANGED = re.compile(rb"@(hold|release|withdraw|reached) %s(?: %s)?" % (_TIME, _TIME))


def ids_of(path: str) -> Ids:
    """Return the ids of the measurements that a file serves. Its name ends in "+ID" for each."""
    return tuple(path.rpartition("/")[2].split("+")[1:])


def _stamp(time_s: float) -> str:
    """Write a time that ends in the process's id, so that the lines of ranks can be told apart."""
    return f"{time_s:.7f}{os.getpid():07}"


def _writer(stamp: bytes) -> bytes:
    """Return the process's id in a `_stamp`, or nothing for a time that another program wrote."""
    return stamp[-7:] if stamp[-15:-14] == b"." else b""


def label_line(time_s: float, text: str) -> str:
    return f"@{_stamp(time_s)} {json.dumps(_shortened(text))}"


def change_line(change: str, *times_s: float) -> str:
    return " ".join([f"@{change}", *map(_stamp, times_s)])


def count_line(amount: float, unit: str, time_s: float, also_in: Ids = ()) -> str:
    ids = " +".join(("", *also_in))
    return f"@count {amount!r} {_stamp(time_s)}{ids} {json.dumps(_shortened(unit))}"


def send(path: str, line: str) -> bool:
    """Append a line, and return whether it got there. Its reader may have ended."""
    data, written = _OURS + f"{line}\n".encode(), 0
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        try:
            with suppress(OSError):  # without locks, the reader never empties the file
                lock(descriptor, shared=True)
            written = os.write(descriptor, data)
        finally:
            try:
                if written < len(data):
                    os.fchmod(descriptor, os.fstat(descriptor).st_mode | _LOST)
            finally:
                os.close(descriptor)
    return written == len(data)


class MarksReader:
    """Makes a marks file and applies its lines: labels to `labels`, and counts to `counts`."""

    _forward_to: str | None = None

    def __init__(self, path: str, labels: Marks, counts: Marks) -> None:
        self.path, self._labels, self._counts = path, labels, counts
        self._pid, self._lock, self._closed = os.getpid(), ProcessLock(), False
        self._end_s = math.inf
        self._position = 0
        self._unlocked_until = 0
        """The end of the last line from another program, which writes without the lock."""
        self._last_read = self._unfinished = b""
        self._lines: deque[bytes] = deque()
        self._own_labels: dict[bytes, str | None] = {}
        """The label that each process has given, which its counts go to. Ranks may lag."""
        # Each of these comes with the label that its process had before.
        self._latest: OrderedDict[bytes, tuple[Mark, str | None]] = OrderedDict()
        self._held: dict[bytes, tuple[LabelBlock, str | None]] = {}
        self._create()

    def _create(self) -> None:
        with suppress(OSError):  # the next read finds it missing
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))

    def read(self) -> None:
        """Apply the lines that have come since the last call."""
        with self._lock():
            if self._closed or os.getpid() != self._pid:
                return
            seen_s = min(now_s(), self._end_s)
            try:
                status = os.stat(self.path)
                if status.st_size or self._position:  # most files stay empty
                    with open(self.path, "r+b", buffering=0) as file:
                        self._fetch(file.fileno())
                if status.st_mode & _LOST:
                    self._counts.note_loss()
            except FileNotFoundError:
                if self._may_have_writers():
                    self._counts.note_loss()
                self._create()
            except OSError:  # out of descriptors, say: the lines can wait
                pass
            while self._lines:
                self._apply(self._lines.popleft()[:_MAX_LINE_BYTES], seen_s)

    def finish(self) -> None:
        """Apply the last lines, and remove the file."""
        self._end_s = min(now_s(), self._end_s)
        with self._lock():
            self.read()
            self._closed = True
            if last := self._unfinished:
                self._unfinished = b""
                self._apply(last, self._end_s)
        with suppress(OSError):
            os.unlink(self.path)

    def _may_have_writers(self) -> bool:
        return True

    def _fetch(self, file: int) -> None:
        """Queue the file's new lines, and empty it if it has grown large."""
        known = self._last_read
        if os.pread(file, len(known), self._position - len(known)) != known:
            self._position, self._unfinished = 0, b""  # a writer used > for >>
        with ExitStack() as stack:
            may_empty = False
            if os.fstat(file).st_size > self._unlocked_until + _EMPTIED_AT_BYTES:
                with suppress(OSError):
                    stack.enter_context(locked(file, timeout_s=0))
                    may_empty = True
            data = os.pread(file, max(os.fstat(file).st_size - self._position, 0), self._position)
            self._last_read = data[-_MAX_LABEL_BYTES:] or known[: self._position]
            self._position += len(data)
            if data.count(b"\n") > data.count(_OURS):
                self._unlocked_until = self._position
            elif may_empty:
                os.ftruncate(file, 0)
                self._position, self._unlocked_until, self._last_read = 0, 0, b""
        *lines, unfinished = _BETWEEN_LINES.split(self._unfinished + data)
        self._unfinished = unfinished[:_MAX_LINE_BYTES]
        self._lines += lines

    def _apply(self, line: bytes, seen_s: float) -> None:
        text = line.removeprefix(_OURS)
        with suppress(ValueError):
            if parts := _COUNTED.fullmatch(text):
                amount, unit = float(parts[1]), _shortened(json.loads(parts[4]))
                also_in = (*self._forward(text.decode()), *parts[3].decode().split(" +")[1:])
                return self._count(amount, unit, also_in, parts[2] or b"%f" % seen_s)
            if parts := _STAMPED.fullmatch(text):
                label = _shortened(json.loads(parts[2]))
                self._forward(text.decode())
                return self._begin(parts[1], self._labels.add(float(parts[1]), label), label)
        if parts := _CHANGED.fullmatch(text):
            self._forward(text.decode())
            return self._change(parts[1], parts[2], parts[3] or b"%f" % seen_s)
        if text != line:  # one of our own lines, cut short
            return self._counts.note_loss()
        label = _shortened(text[:_MAX_LABEL_BYTES].decode(errors="replace").strip())
        self._forward(label_line(seen_s, label))
        self._labels.add(seen_s, label)
        return None

    def _forward(self, line: str) -> Ids:
        """Pass a line on to the `run` above, and return the measurements that it reached."""
        return ids_of(self._forward_to) if self._forward_to and send(self._forward_to, line) else ()

    def _count(self, amount: float, unit: str, also_in: Ids, stamp: bytes) -> None:
        label = self._own_labels.get(_writer(stamp)) if len(self._own_labels) > 1 else None
        if label is None and (label := self._labels.current.text) is None:
            label = self._counts.label_at(float(stamp))
        self._counts.count(amount, unit, also_in, label, float(stamp))

    def _begin(self, stamp: bytes, mark: Mark | None, own_label: str | None) -> None:
        """Note a process's new label, and the mark that began a phase for it, if one did."""
        if mark is not None:
            self._latest[stamp] = mark, self._own_labels.get(_writer(stamp))
            if len(self._latest) > _REMEMBERED:
                self._latest.popitem(last=False)
        if writer := _writer(stamp):
            self._own_labels[writer] = own_label

    def _change(self, change: bytes, stamp: bytes, later: bytes) -> None:
        if change == b"release" and stamp in self._held:
            block, before = self._held.pop(stamp)
            self._begin(later, self._labels.release(block, float(later)), before)
        elif stamp in self._latest:
            mark, before = self._latest[stamp]
            if change == b"hold":
                block = self._labels.hold(mark, float(later))
                self._held[stamp], self._latest[stamp] = (block, before), (block.start, before)
            elif change == b"withdraw":
                self._labels.withdraw(mark)
                self._begin(stamp, None, before)
            elif change == b"reached":
                mark.reached_s = float(later)


class Listener(MarksReader):
    """The reader of `gpuenergy run`. It wakes at each write, to date plain lines.

    `directory` is a sampler's, so that the file goes even if this process is killed.
    """

    def __init__(self, directory: str, marks: Marks, recording_id: str) -> None:
        ids = (*ids_of(ENCLOSING_PATH or ""), recording_id)[-_MOST_RUNS:]
        # A command that drops root must be able to write, so it is the name that keeps others out.
        os.chmod(directory, 0o711)
        path = os.path.join(directory, "+".join((os.urandom(16).hex(), *ids)))
        super().__init__(path, marks, marks)
        self._forward_to, self._closing = ENCLOSING_PATH, os.pipe()
        threading.Thread(target=self._listen, args=[_inotify(path)], daemon=True).start()

    def _create(self) -> None:
        super()._create()
        with suppress(OSError):
            os.chmod(self.path, 0o622)

    def _listen(self, inotify: int | None) -> None:
        poller = select.poll()
        poller.register(self._closing[0], select.POLLIN)
        if inotify is not None:
            poller.register(inotify, select.POLLIN)
        # A file that was removed and made again is not watched, so the wait always has an end.
        while not self._closed:
            ready = dict(poller.poll(_POLL_MS if inotify is None else 1000))
            if inotify is not None and inotify in ready:
                os.read(inotify, 4096)
            self.read()
        for descriptor in filter(None, (self._closing[0], inotify)):
            os.close(descriptor)

    def close(self) -> float:
        """Apply all that has been written. Return the time that plain lines end at."""
        if not self._closed:
            self.finish()
            os.close(self._closing[1])
        return self._end_s


def _inotify(path: str) -> int | None:
    """Return an inotify descriptor that wakes us at each write, if the quota allows one."""
    import ctypes

    libc = ctypes.CDLL(None)
    descriptor: int = libc.inotify_init1(os.O_CLOEXEC) if hasattr(libc, "inotify_init1") else -1
    if descriptor < 0:
        return None
    if libc.inotify_add_watch(descriptor, os.fsencode(path), _IN_MODIFY) < 0:
        os.close(descriptor)
        return None
    return descriptor


def _shortened(text: str) -> str:
    return encodable(text[:_MAX_LABEL_BYTES]).encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")
