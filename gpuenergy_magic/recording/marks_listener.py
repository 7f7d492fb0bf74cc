"""Reading a command's marks as it writes them, since a plain line is dated when it is read."""

import math
import os
import select
import threading
from contextlib import suppress

from ..clock import now_s
from .marks import Marks
from .marks_file import MAX_LINE_BYTES, LineReader, enclosing_path, send

_IN_MODIFY = 2
_POLL_S = 0.005


class Listener:
    """Carries out each line appended to `path`, and passes it on to any `run` above.

    `directory` is a sampler's, so that the file goes even if this process is killed.
    """

    def __init__(self, directory: str, marks: Marks) -> None:
        self._reader, self._enclosing = LineReader(marks, marks), enclosing_path()
        self._end_s, self._dating = math.inf, threading.Lock()
        # A command that drops root must be able to write, so it is the name that keeps others out.
        os.chmod(directory, 0o711)
        self.path = os.path.join(directory, os.urandom(16).hex())
        self._file = os.open(self.path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600)
        os.fchmod(self._file, 0o622)
        self._pending = self._last_read = b""
        self._watch = _watch(self.path)
        self._closing = os.pipe()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._closing[0], select.POLLIN)
        if self._watch is not None:
            poller.register(self._watch, select.POLLIN)
        while True:
            ready = dict(poller.poll(_POLL_S * 1e3 if self._watch is None else None))
            if self._watch is not None and self._watch in ready:
                os.read(self._watch, 4096)
            self._read()
            if self._closing[0] in ready:
                return

    def _read(self) -> None:
        with self._dating:
            seen_s = min(now_s(), self._end_s)
        size = os.fstat(self._file).st_size
        last_at = os.lseek(self._file, 0, os.SEEK_CUR) - len(self._last_read)
        if os.pread(self._file, len(self._last_read), last_at) != self._last_read:
            os.lseek(self._file, 0, os.SEEK_SET)  # a writer used > for >>
            self._pending = self._last_read = b""
        while os.lseek(self._file, 0, os.SEEK_CUR) < size and (piece := os.read(self._file, 65536)):
            *lines, pending = (self._pending + piece).split(b"\n")
            self._pending, self._last_read = pending[:MAX_LINE_BYTES], piece
            for line in lines:
                self._take(line[:MAX_LINE_BYTES], seen_s)

    def _take(self, line: bytes, seen_s: float) -> None:
        passed_on = self._reader.take(line, seen_s)
        if self._enclosing:
            send(self._enclosing, passed_on)

    def close(self) -> float:
        """Take all that has been written, and return the time that no line is dated after."""
        with self._dating:
            if self._end_s < math.inf:
                return self._end_s
            self._end_s = now_s()
        os.write(self._closing[1], b"\n")
        self._thread.join()
        if self._pending:
            self._take(self._pending, self._end_s)
        with suppress(OSError):
            os.unlink(self.path)
        for descriptor in (self._file, *self._closing):
            os.close(descriptor)
        if self._watch is not None:
            # The kernel takes some 20 ms over this, and nothing need wait for it.
            threading.Thread(target=os.close, args=[self._watch], daemon=True).start()
        return self._end_s


def _watch(path: str) -> int | None:
    """An inotify descriptor that wakes us at each write, if the user's quota has one left."""
    import ctypes

    libc = ctypes.CDLL(None)
    descriptor: int = libc.inotify_init1(os.O_CLOEXEC) if hasattr(libc, "inotify_init1") else -1
    if descriptor < 0:
        return None
    if libc.inotify_add_watch(descriptor, os.fsencode(path), _IN_MODIFY) < 0:
        os.close(descriptor)
        return None
    return descriptor
