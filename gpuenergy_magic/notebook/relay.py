"""The kernel's side of the painter: a thread that asks for frames and passes them on.

Working out a frame takes milliseconds for each GPU. In the kernel that time would hold the GIL,
and so slow the very code that is being measured. A process of its own does it instead.
"""

import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from ..recording.watch import WatchAddress
from ..spawn import python_command

MAX_LABELS = 200
_GRACE_S = 0.1
"""A cell that is over by then needs no painter."""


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
    """A request to the painter, sent as one line of JSON.

    The answer is a line too: seconds to wait, a space, and the frame.
    """

    subject: Subject | None = None
    """Given when it has changed."""
    labels: list[tuple[float, str]] = field(default_factory=list)
    """Those since the last request."""


class Relay:
    """Asks a painter for frames, and shows them. `ask` gives None while there is nothing yet."""

    def __init__(self, ask: Callable[[], FrameRequest | None], show: Callable[[str], None]) -> None:
        self._ask, self._show = ask, show
        self._stopped, self._showing = threading.Event(), threading.Lock()
        self._painter: subprocess.Popen[bytes] | None = None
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
        with suppress(OSError), _start_painter() as painter:
            self._painter = painter
            try:
                self._pass_frames(painter)
            finally:
                painter.kill()
        notice = "The live plot has stopped. This does not affect what is measured."
        self._show_unless_stopped(msgspec.json.encode({"html": notice}))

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
            wait, _, frame = painter.stdout.readline().partition(b" ")
            if not frame.endswith(b"\n"):
                return
            self._show_unless_stopped(frame)
            wait_s = float(wait)

    def _show_unless_stopped(self, frame: bytes) -> None:
        with self._showing:
            if not self._stopped.is_set():
                self._show(frame.decode())


def _start_painter() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        python_command(f"{__package__}.painter"),
        bufsize=1 << 18,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # out of reach of the kernel's interrupts
    )
