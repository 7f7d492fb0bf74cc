"""A standing view of the GPUs, outside any measurement."""

import threading
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from ..engine.clock import now_s
from ..engine.errors import GpuEnergyError
from . import output

if TYPE_CHECKING:
    from ..engine.devices import GpuChoice
    from ..engine.recording import Recording
    from .live import LivePlot
    from .relay import Request, Subject

SPAN_S = 60.0
_RENEW_S = 30.0


class Monitor:
    """Made by `monitor()`. It keeps the sampler reading, but takes no labels or counts."""

    def __init__(self, shell: InteractiveShell | None, gpus: "GpuChoice") -> None:
        self._gpus, self._lock = gpus, threading.RLock()
        self._plot: LivePlot | None = None
        self._unsent: Subject | None = None
        self._found, self._checked_s = self._find_gpus(), now_s()
        if self._found.failure:
            output.complain(f"there is nothing to monitor. {self._found.failure}")
        elif shell is None or not output.is_watched(shell):
            output.complain("the monitor shows only in a notebook that is open in a browser.")
        else:
            from . import live

            self._plot = live.LivePlot(shell, on_stop=self.stop)
            self._open_window()
            self._plot.run(self._ask)

    def stop(self) -> None:
        """Stop it. A second call does nothing."""
        with self._lock:
            plot, self._plot = self._plot, None
            if plot is not None:
                self._close_window()
                plot.close("The GPU monitor has stopped.")

    def __repr__(self) -> str:
        return f"<GPU monitor, {'stopped' if self._plot is None else 'running'}>"

    def _find_gpus(self) -> "Recording":
        """A recording that is never started, for its sampler, boards and profiles."""
        from ..engine.recording import Recording

        recording = Recording(self._gpus)
        recording.prepare()
        self._gpus = recording.choice  # an iterator would not last
        return recording

    def _open_window(self) -> None:
        from .live import subject_of

        assert self._found.sampler is not None
        uuids = [board.uuid for board in self._found.boards]
        self._key = self._found.sampler.open_window(uuids)
        subject = subject_of(self._found, self._key, now_s())
        self._unsent = replace(subject, choice=[*uuids], rolling_s=SPAN_S)

    def _close_window(self) -> None:
        sampler, self._found.sampler = self._found.sampler, None
        if sampler is not None:
            sampler.close_window(self._key, now_s())

    def _ask(self) -> "Request":
        from .relay import Request

        with self._lock:
            if self._plot is not None and now_s() > self._checked_s + _RENEW_S:
                with suppress(GpuEnergyError):  # the GPUs on show say that their power is unknown
                    self._follow_sampler()
            subject, self._unsent = self._unsent, None
            return Request(subject)

    def _follow_sampler(self) -> None:
        """The sampler is replaced when its files grow large. Holding on would keep them."""
        self._checked_s = now_s()
        found = self._find_gpus()
        if found.sampler is not None and found.sampler is not self._found.sampler:
            self._close_window()
            self._found = found
            self._open_window()


def monitor(gpus: "GpuChoice" = None) -> Monitor:
    """Show the last minute of the GPUs' power, clocks and utilisation in a notebook, live.

    It runs, while other cells do, until `stop()` is called or its Stop button is pressed.
    gpus: CUDA ordinals, UUIDs or "all". By default, all that CUDA shows this process.
    """
    return Monitor(get_ipython(), gpus)
