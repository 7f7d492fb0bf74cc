"""The kernel's side of the painter: a thread that asks for frames and passes them on.

Working out a frame takes milliseconds for each GPU. In the kernel that time would hold the GIL,
and so slow the very code that is being measured. A process of its own does it instead.
"""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

import msgspec

from ..detached import Helper, launch
from ..recording.watch import WatchAddress

MAX_LABELS = 200
_GRACE_S = 0.1
"""A cell that is over by then needs no painter."""
_END_TIMEOUT_S = 1.0


@dataclass(frozen=True, kw_only=True)
class Subject:
    """An open watch, and how to show it."""

    address: WatchAddress
    label: str = ""
    raw: bool = False
    rolling_s: float | None = None
    """Show only this much of the past, and the present state in place of a total."""


@dataclass(frozen=True)
class FrameRequest:
    """A request to the painter, sent as one line of JSON."""

    subject: Subject | None = None
    """Given when it has changed."""
    labels: list[tuple[float, str]] = field(default_factory=list)
    """Those since the last request."""


class Frame(msgspec.Struct):
    """The painter's answer, which is a line of JSON too."""

    line: str
    """The figures as text that stays true, however long it is left standing."""
    drawing: msgspec.Raw
    """For the widget. The kernel passes it on unread."""
    wait_s: float = 0.0
    last: bool = False


class Relay:
    """Asks a painter for frames, and shows them. `ask` gives None while there is nothing yet."""

    def __init__(
        self, ask: Callable[[], FrameRequest | None], show: Callable[[Frame], None]
    ) -> None:
        self._ask, self._show = ask, show
        self._stopped, self._showing = threading.Event(), threading.Lock()
        self._painter: Helper | None = None
        threading.Thread(target=self._run, name="gpuenergy-live", daemon=True).start()

    def stop(self) -> None:
        """Stop showing frames, without waiting for the painter."""
        with self._showing:
            self._stopped.set()
        if self._painter is not None:
            self._painter.kill()

    def _run(self) -> None:
        if self._stopped.wait(_GRACE_S):
            return
        # A write to a painter that has ended must not kill a kernel with SIGPIPE at its default.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with suppress(OSError), _launch_painter() as (painter, pipes):
            self._painter = painter
            try:
                self._pass_frames(pipes)
            finally:
                painter.kill()
                painter.ring_until_ended(_END_TIMEOUT_S)
        notice = "The live plot has stopped. This does not affect what is measured."
        drawing = msgspec.Raw(msgspec.json.encode({"html": notice}))
        self._show_unless_stopped(Frame(notice, drawing, last=True))

    def _pass_frames(self, painter: "subprocess.Popen[bytes]") -> None:
        assert painter.stdin is not None
        assert painter.stdout is not None
        wait_s = 0.0
        while not self._stopped.wait(wait_s):
            if (request := self._ask()) is None:
                wait_s = _GRACE_S
                continue
            painter.stdin.write(msgspec.json.encode(request) + b"\n")
            painter.stdin.flush()
            if not (answer := painter.stdout.readline()).endswith(b"\n"):
                return
            self._show_unless_stopped(frame := msgspec.json.decode(answer, type=Frame))
            wait_s = frame.wait_s

    def _show_unless_stopped(self, frame: Frame) -> None:
        with self._showing:
            if not self._stopped.is_set():
                self._show(frame)


def _launch_painter() -> AbstractContextManager[tuple[Helper, "subprocess.Popen[bytes]"]]:
    return launch(
        f"{__package__}.painter",
        bufsize=1 << 18,
        stdin=subprocess.PIPE,
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
