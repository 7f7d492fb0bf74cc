"""The follower: a process that adds up one window as it goes, and writes its log.

In a process of its own it neither takes the program's GIL nor waits for it, and a disk that
stalls it stalls nothing else. `follower_link` is the program's side.
"""

import math
import os
from contextlib import suppress

from ...clock import now_s
from ...helper_side import block_signals, program_runs, wait_for_bell
from ...meters.protocol import Pace
from . import messages
from .log_file import LogFile
from .log_writer import LogWriter
from .messages import DRAIN_TAKES_S, NOTES, SETUP, SO_FAR, Notes, next_samples_s
from .running_boards import RunningBoard, RunningBoards

_LABELS_LATE_S = 0.5
"""The log stays this far behind, so that the program's labels reach it in time."""
_LOOK_AGAIN_S = 0.1
"""If the sampler is late, it is looked at again for this long."""
_END_WAIT_S, _LAST_WAIT_S = 1.0, 30.0
"""For the disk: while the program waits for us, and once nobody does."""


class Follower:
    """Call `step` at the time that it returns, until that is infinity. Then `close` it."""

    def __init__(self, stem: str) -> None:
        self._stem = stem
        address, path, heading = messages.receive(stem + SETUP)
        self._running = RunningBoards(address)
        self._log = LogWriter(LogFile(path), heading, self._running) if path else None
        self._counted: list[RunningBoard] = []
        self._ended = False

    def step(self, time_s: float) -> float:
        if not os.path.exists(self._stem + SETUP):
            return math.inf
        running, log, due_s = self._running, self._log, next_samples_s(time_s)
        notes = messages.receive(self._stem + NOTES) or Notes()
        if self._ended or (notes.end_s is not None and not notes.settled):
            return due_s
        logged_s = time_s - running.address.start_s - _LABELS_LATE_S
        if log is not None:
            log.note(notes)
            # If nobody reads, only the log's lines are worth the work.
            if not (notes.is_read or notes.settled or logged_s > log.due_s):
                return due_s
        before_s, counted = running.until_s, running.counted()
        running.advance(counted, time_s, notes.end_s)
        self._ended = notes.settled
        if running.until_s == before_s and not self._ended:
            late = time_s < due_s - Pace.drain_s + _LOOK_AGAIN_S
            return time_s + DRAIN_TAKES_S if late else due_s
        self._counted, so_far = counted, running.so_far(counted, time_s)
        if log is not None:
            until_s = min(running.until_s, logged_s)
            if self._ended:
                log.write(counted, running.until_s, ended=True)
                so_far = so_far._replace(log_closed=True, log_problem=log.file.flush(_END_WAIT_S))
            elif until_s > log.due_s:
                log.write(counted, until_s)
                log.file.flush()
        if log is None or notes.is_read or self._ended:
            messages.send(self._stem + SO_FAR, tuple(so_far))  # the quickest to unpickle
        return due_s

    def close(self) -> None:
        """Write whatever was seen while the program lived."""
        messages.discard(self._stem)
        if self._log is not None:
            if self._counted and not self._ended:
                self._log.write(self._counted, self._running.until_s)
            self._log.file.flush(_LAST_WAIT_S)


def main(stem: str) -> None:
    block_signals()
    follower = Follower(stem)
    # The time is taken first, so that nothing after the program's death is counted.
    while (time_s := now_s()) and program_runs():
        due_s = next_samples_s(time_s)
        with suppress(Exception):  # one stretch that cannot be worked out must not end a week's log
            due_s = follower.step(time_s)
        if due_s == math.inf:
            break
        wait_for_bell(max(due_s - now_s(), 0.0))
    follower.close()
