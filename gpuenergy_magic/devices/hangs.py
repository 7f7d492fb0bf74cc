"""Calling a driver that may never answer. A call cannot be interrupted, only abandoned."""

import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, TypeVar

from ..system import clock
from .protocol import MeterError

T = TypeVar("T")

PATIENCE_S = 0.1
"""How long one GPU may keep the others waiting. An H100's slowest read takes 24 ms."""
HUNG = "The driver hangs on this GPU. Check `nvidia-smi` and the kernel log."
_OPENING_S = 3.0  # Without persistence mode, opening a healthy GPU can take a second or two.
_WHOLE_DRIVER_S = 15.0  # How long to wait while no GPU at all has answered.


class DriverThread(threading.Thread):
    """Makes one call at a time for another thread: `begin`, `wait` until True, then `answer`."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.done = threading.Lock()
        self.done.acquire()
        self._busy = False
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._answer: object = None
        self.start()

    def run(self) -> None:
        while function := self._calls.get():
            try:
                self._answer = function()
            except Exception as error:
                self._answer = error
            self.done.release()

    def begin(self, function: Callable[[], object]) -> None:
        self._busy = True
        self._calls.put(function)

    def wait(self, timeout_s: float) -> bool:
        """Wait at most this long for the call, and return whether it has finished."""
        self._busy = self._busy and not clock.wait(self.done, timeout_s)
        return not self._busy

    def answer(self) -> Any:
        """Return what the call returned, or raise what it raised."""
        if isinstance(self._answer, Exception):
            raise self._answer
        return self._answer

    def end(self) -> None:
        """End the thread once its call has finished."""
        self._calls.put(None)


def ask_each(calls: Iterable[Callable[[], T]], grace_s: float = _OPENING_S) -> list[T | MeterError]:
    """Make a call for each GPU, and return each one's answer or error.

    A call counts as hung if it still runs `grace_s` after the last answer from another GPU. While
    no GPU has answered, the whole driver may just be slow, so the wait is longer.
    """
    threads = []
    for call in calls:
        threads.append(thread := DriverThread())
        thread.begin(call)
        thread.end()
        thread.wait(PATIENCE_S)
    waiting, deadline_s = threads, clock.now_s() + _WHOLE_DRIVER_S
    while waiting and clock.now_s() < deadline_s:
        waiting[0].wait(PATIENCE_S)
        late = [thread for thread in waiting if not thread.wait(0.0)]
        if len(late) < len(waiting):
            waiting, deadline_s = late, clock.now_s() + grace_s
    return list(map(_outcome, threads))


def _outcome(thread: DriverThread) -> Any:
    if not thread.wait(0.0):
        return MeterError(HUNG)
    thread.join()
    try:
        return thread.answer()
    except MeterError as error:
        return error
