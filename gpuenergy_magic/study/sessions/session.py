"""`Session`: the energy of every step of a script."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...measurement import Measurement
from ...meters.selection import GpuChoice, parse_choice
from ...recording.window import Window
from ...threads import ProcessLock
from ..study_warnings import StudyWarning
from .ledger import Ledger
from .session_report import SessionReport


class Session:
    """Measures the steps of a script, as `%gpuenergy_session on` does the cells of a notebook.

    `gpus` and `sync` are as for `measure`.
    """

    def __init__(self, gpus: GpuChoice = None, *, sync: bool = True) -> None:
        self._gpus, self._sync, self._ledger = parse_choice(gpus), sync, Ledger()
        self._lock = ProcessLock()
        self._open: list[Window] = []
        self._counted: Window | None = None

    @contextmanager
    def measure(self, label: str) -> Iterator[Measurement]:
        """Measure a `with` block as one cell. Leaving it does not wait for the figures.

        Where blocks nest or overlap, the report gives the time to the one that began first.
        """
        window = Window(self._gpus, label=label, sync=self._sync)
        with self._lock():
            measurement = Measurement(window).start()
            self._open.append(window)
            if self._counted is None:
                self._counted = window
            else:
                self._ledger.warn(StudyWarning.BLOCKS_OVERLAP())
        try:
            yield measurement
        finally:
            try:
                measurement.stop()
            finally:
                self._leave(window)

    def _leave(self, window: Window) -> None:
        with self._lock():
            was_first = self._open[0] is window
            self._open.remove(window)
            if was_first and (ended := self._counted):
                ended.stop()
                self._counted = None
                if self._open:  # the rest of the next block is a cell of its own
                    self._counted = Window(self._gpus, label=self._open[0].label, sync=False)
                    self._counted.start()
                self._ledger.add(ended)

    def report(self) -> SessionReport:
        """The cells that have ended, once their figures have settled."""
        return self._ledger.report()
