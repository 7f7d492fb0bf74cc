"""Phases marked and work counted by other processes, as lines appended to a file.

A plain file, unlike a pipe, can neither block its writer nor send it SIGPIPE.
"""

import json
import os
import re
import select
import threading
from collections.abc import Callable
from contextlib import suppress

from ..clock import now_s
from ..platforms import MEASURABLE

VARIABLE = "GPUENERGY_MARKS"
LEAD, COMMAND, TAIL = "(idle before)", "(command)", "(tail)"
"""The phases that `gpuenergy run` itself marks."""
_MAX_LABEL_BYTES = 4096
_STAMPED = re.compile(rb'@([0-9]{1,12}\.[0-9]+) (".*")')
_COUNTED = re.compile(rb'@count ([0-9.e+-]+|nan|-?inf) (".*")')
_IN_MODIFY = 2
_POLL_S = 0.005


def enclosing_path() -> str | None:
    """The file of the `gpuenergy run` above us, if there is one."""
    return os.environ.get(VARIABLE) if MEASURABLE else None


def send(path: str, time_s: float, text: str) -> None:
    _append(path, f"@{time_s:.6f}", text)


def send_count(path: str, amount: float, unit: str) -> None:
    _append(path, f"@count {amount!r}", unit)


def _append(path: str, head: str, text: str) -> None:
    """Tell the `gpuenergy run` above us. It may have ended, or be on another node."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        try:
            os.write(descriptor, f"{head} {json.dumps(text[:300])}\n".encode())
        finally:
            os.close(descriptor)


def _parse(form: re.Pattern[bytes], line: bytes) -> tuple[float, str] | None:
    if parts := form.fullmatch(line):
        with suppress(ValueError):
            return float(parts[1]), json.loads(parts[2])
    return None


class Listener:
    """Passes each line appended to `path` to `label(time_s, text)` or `count(amount, unit)`.

    `directory` is a sampler's, so that the file goes even if this process is killed.
    """

    def __init__(
        self,
        directory: str,
        label: Callable[[float, str], None],
        count: Callable[[float, str], None],
    ) -> None:
        self._label, self._count = label, count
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
        seen_s, size = now_s(), os.fstat(self._file).st_size
        last_at = os.lseek(self._file, 0, os.SEEK_CUR) - len(self._last_read)
        if os.pread(self._file, len(self._last_read), last_at) != self._last_read:
            os.lseek(self._file, 0, os.SEEK_SET)  # a writer used > for >>
            self._pending = self._last_read = b""
        while os.lseek(self._file, 0, os.SEEK_CUR) < size and (piece := os.read(self._file, 65536)):
            *lines, pending = (self._pending + piece).split(b"\n")
            self._pending, self._last_read = pending[:_MAX_LABEL_BYTES], piece
            for line in lines:
                self._take(line[:_MAX_LABEL_BYTES], seen_s)

    def _take(self, line: bytes, seen_s: float) -> None:
        if counted := _parse(_COUNTED, line):
            self._count(*counted)
        elif stamped := _parse(_STAMPED, line):
            self._label(*stamped)
        else:
            self._label(seen_s, line.decode(errors="replace").strip())

    def close(self) -> None:
        os.write(self._closing[1], b"\n")
        self._thread.join()
        with suppress(OSError):
            os.unlink(self.path)
        for descriptor in (self._file, *self._closing):
            os.close(descriptor)
        if self._watch is not None:
            # The kernel takes some 20 ms over this, and nothing need wait for it.
            threading.Thread(target=os.close, args=[self._watch], daemon=True).start()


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
