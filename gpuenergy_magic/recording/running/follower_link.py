"""The program's side of a follower: starting it, telling it of labels, and reading its figures."""

import math
import os
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ...clock import now_s, sleep
from ...detached import Helper, launch
from ...threads import atomically
from ..marks import Marks
from ..watch import WatchAddress
from . import messages
from .log_labels import LogLabels
from .messages import NOTES, SETUP, SO_FAR, Notes, SoFar, next_samples_s

if TYPE_CHECKING:
    from .log_lines import Heading
    from .running_boards import RunningBoards

_POST_S = 0.2
_ADDING_TAKES_S = 0.015
"""The follower has new figures this long after new samples, as a rule."""
_END_TIMEOUT_S, _POLL_S = 10.0, 0.02


class FollowerLink:
    """With a `path` and a `heading`, the follower also writes a log."""

    def __init__(
        self,
        address: WatchAddress,
        marks: Marks,
        path: str | None = None,
        heading: "Heading | None" = None,
    ) -> None:
        self._address, self._marks, self._logs = address, marks, path is not None
        self.stem = os.path.join(address.directory, f"follower-{address.key}")
        self._labels = LogLabels(marks)
        self._ending, self._posted = Notes(), Notes()
        self._helper: Helper | None = None
        self._launching = True
        self._closed = threading.Event()
        self._so_far: SoFar | None = None
        self._due_s = -math.inf
        self._own: RunningBoards | None = None
        self._heard = False
        self.setup = address, path, heading
        self._start()

    def _start(self) -> None:
        try:
            threading.Thread(target=self._attend, name="gpuenergy-follower", daemon=True).start()
        except RuntimeError:  # an exit handler may start no thread
            self._launch()

    def _attend(self) -> None:
        # The program gets going first. If it only reads, it may even end before a follower helps.
        if not self._closed.wait(_POLL_S if self._logs else _POST_S):
            self._launch()
        while not self._closed.wait(self._rest_s()):
            self.post()
            if self._heard:  # so that a read seldom has to open a file
                self._refresh(now_s())
        messages.discard(self.stem)

    def _rest_s(self) -> float:
        time_s = now_s()
        return min(next_samples_s(time_s - _ADDING_TAKES_S) + _ADDING_TAKES_S - time_s, _POST_S)

    def _launch(self) -> None:
        messages.send(self.stem + SETUP, self.setup)
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # the cores are the program's
        module = f"{__package__}.follower"
        with suppress(OSError), launch(module, self.stem, env=environment) as (helper, _pipes):
            self._helper = helper
        self._launching = False

    def post(self, *, always: bool = False) -> None:
        """Tell the follower the labels and the work, if they have changed."""
        work = self._marks.work  # which also takes in the workers' counts, for `read`
        if not self._logs:
            return
        labels, count = self._labels.newest(self._ending.end_s or now_s())
        is_read = self._so_far is not None
        notes = self._ending._replace(labels=labels, label_count=count, work=work, is_read=is_read)
        if always or notes != self._posted:
            self._posted = notes
            messages.send(self.stem + NOTES, notes)

    def so_far(self) -> SoFar:
        """The follower's latest figures. Until it has any, they are worked out here."""
        time_s = now_s()
        if self._so_far is not None and time_s < self._due_s + 2 * _ADDING_TAKES_S:
            return self._so_far
        return self._refresh(time_s)

    def _refresh(self, time_s: float) -> SoFar:
        if self._so_far is None or time_s >= self._due_s:
            if (heard := self._listen()) is not None:
                self._so_far, self._heard, self._own = heard, True, None
            elif self._so_far is None or not self._heard:
                self._so_far = atomically(partial(self._work_out, time_s))
            self._due_s = next_samples_s(self._so_far.made_s)
        return self._so_far

    def _listen(self) -> SoFar | None:
        figures = messages.receive(self.stem + SO_FAR)
        return None if figures is None else SoFar(*figures)

    def _work_out(self, time_s: float) -> SoFar:
        from .running_boards import RunningBoards

        own = self._own = self._own or RunningBoards(self._address)
        own.advance(counted := own.counted(), time_s)
        return own.so_far(counted, time_s)

    def note_end(self, end_s: float, exit_status: int | None) -> None:
        self._ending = Notes(end_s=end_s, exit_status=exit_status)
        self.post()

    def close_log(self) -> str | None:
        """Have the log's end written, once the sensors have settled. It returns why it is not."""
        self._ending = self._ending._replace(settled=True)
        deadline_s = now_s() + _END_TIMEOUT_S
        while now_s() < deadline_s and not self._closed.is_set():
            runs = self._launching or (self._helper is not None and self._helper.running)
            so_far = self._listen()
            if so_far is not None and so_far.log_closed:
                return so_far.log_problem
            if not runs:
                return "the process that wrote it was ended, or could not start"
            self.post(always=True)
            if self._helper is not None:
                self._helper.ring()
            sleep(_POLL_S)
        # Another thread may have stopped the window meanwhile.
        return None if self._closed.is_set() else "the process that writes it does not answer"

    def close(self) -> None:
        self._closed.set()
        messages.discard(self.stem)
