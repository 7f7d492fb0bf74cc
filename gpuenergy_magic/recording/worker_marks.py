"""Labels and counts from the workers of a process that is measuring.

While it measures, it keeps a marks file in its sampler's directory. Workers look that up by its
process id, so it reaches a pool that was started earlier too.
"""

import glob
import os
import sys
import tempfile
import threading
from contextlib import suppress

from ..platforms import MEASURABLE
from ..sampling.client import directory_prefix
from .marks import Marks
from .marks_file import MAX_LINE_BYTES, LineReader

_NAME = "worker-marks"


class Inbox:
    """The lines that workers write while one window is open."""

    def __init__(self, directory: str, whole: Marks) -> None:
        self._whole, whole.workers, whole.fetch_workers = whole, Marks(), self.read
        self._path, self._reader = os.path.join(directory, _NAME), LineReader(whole.workers, whole)
        self._position, self._reading = 0, threading.Lock()
        with suppress(OSError), open(self._path, "ab") as file:
            self._position = file.tell()

    def read(self) -> None:
        """Take what has come since the last call."""
        if not self._reading.acquire(blocking=False):
            return
        try:
            with suppress(OSError):
                if os.stat(self._path).st_size > self._position:
                    self._read_lines()
        finally:
            self._reading.release()

    def _read_lines(self) -> None:
        with open(self._path, "rb") as file:
            file.seek(self._position)
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                self._position += len(line)
                self._reader.take(line[:-1], 0.0)

    def close(self, *, last: bool) -> None:
        """Take the rest. After the `last` open window, workers have nowhere to write."""
        self.read()
        self._whole.fetch_workers = None
        if last:
            with suppress(OSError):
                os.unlink(self._path)


class _Parent:
    """The sampler's directory of the process whose `multiprocessing` worker this is."""

    def __init__(self) -> None:
        self._directories: list[str] = []
        self._searched: object = None

    def inboxes(self) -> list[str]:
        multiprocessing = sys.modules.get("multiprocessing.process")
        if not (MEASURABLE and multiprocessing and (parent := multiprocessing.parent_process())):
            return []
        with suppress(OSError):
            self._search(parent.pid, tempfile.gettempdir())
        return [os.path.join(directory, _NAME) for directory in self._directories]

    def _search(self, pid: int, root: str) -> None:
        status = os.stat(root)
        if (state := (pid, status.st_mtime_ns, status.st_nlink)) != self._searched:
            found = glob.glob(os.path.join(glob.escape(root), f"{directory_prefix(pid)}*"))
            # Anyone can make a directory of that name.
            self._directories = [path for path in found if os.lstat(path).st_uid == os.geteuid()]
            self._searched = state


parents_inboxes = _Parent().inboxes
