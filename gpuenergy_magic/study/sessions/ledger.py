"""Keeping the figures of a session's cells, in bounded memory."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ...analysis.result import Result
from ...notices import Notice, one_of_each_kind, to_stored
from ...recording.window import Window
from ...render import phrases, units
from ..study_warnings import StudyWarning
from .session_figures import Cell, total_of
from .session_report import SessionReport

MAX_CELLS = 10_000
_MAX_UNSETTLED, _MAX_WARNINGS, _NAME_LENGTH = 500, 8, 120


class Ledger:
    """Takes ended windows, and settles them on a thread of its own, so that nobody waits."""

    def __init__(self, max_cells: int = MAX_CELLS) -> None:
        self._max_cells = max_cells
        self._worker = ThreadPoolExecutor(1, "gpuenergy-session")
        self._room = threading.Semaphore(_MAX_UNSETTLED)
        self._last_end_s: float | None = None
        # The rest is the worker's alone.
        self._cells: list[Cell] = []
        self._folded: list[Cell] = []
        self._notices: list[Notice] = []
        self._hardware: dict[str, None] = {}
        self._idle_w: float | None = None
        self._simulated = False

    def add(self, window: Window, on_settled: Callable[[Result], None] | None = None) -> None:
        start_s, end_s = window.start_s or 0.0, window.end_s or 0.0
        idle_s = max(start_s - (self._last_end_s or start_s), 0.0)
        self._last_end_s = end_s
        self._room.acquire()
        self._worker.submit(self._settle, window, idle_s, on_settled)

    def pause(self) -> None:
        """Leave the time until the next window out of the idle time, as nobody watched it."""
        self._last_end_s = None

    def warn(self, notice: Notice) -> None:
        self._worker.submit(self._keep, [notice])

    def wait(self) -> None:
        self._worker.submit(lambda: None).result()

    def report(self) -> SessionReport:
        return self._worker.submit(self._report).result()

    def _settle(
        self, window: Window, idle_s: float, on_settled: Callable[[Result], None] | None
    ) -> None:
        try:
            result = window.result()
        except Exception as error:  # on this thread, nobody else would ever see it
            result = Result(
                duration_s=window.duration_s,
                label=window.label,
                notices=[StudyWarning.FIGURES_FAILED(error=repr(error))],
            )
        self._room.release()
        self.note(result, idle_s)
        if on_settled is not None:
            on_settled(result)

    def note(self, result: Result, idle_s: float) -> None:
        self._cells.append(
            Cell(
                name=units.shortened(result.label, _NAME_LENGTH),
                started_at=result.started_at,
                duration_s=result.duration_s,
                idle_before_s=idle_s,
                energy_j=result.energy_j,
                uncertainty_j=result.uncertainty_j,
                complete=result.complete,
            )
        )
        if len(self._cells) > self._max_cells:
            self._fold()
        self._simulated |= result.simulated
        if result.gpus and all(gpu.idle for gpu in result.gpus):
            self._idle_w = sum(gpu.idle.power_w for gpu in result.gpus if gpu.idle)
        if result.gpus:
            self._hardware[phrases.hardware(result.gpus)] = None
        while len(self._hardware) > _MAX_WARNINGS:
            del self._hardware[next(iter(self._hardware))]
        self._keep(result.notices)

    def _keep(self, notices: list[Notice]) -> None:
        self._notices = one_of_each_kind([*self._notices, *notices])[-_MAX_WARNINGS:]

    def _fold(self) -> None:
        """Merge the half of the cells that used least into one row. Totals stay exact."""
        ranked = sorted(self._cells, key=lambda cell: cell.energy_j or 0.0)
        least = ranked[: len(ranked) // 2]
        gone = set(map(id, least))
        self._cells = [cell for cell in self._cells if id(cell) not in gone]
        self._folded = [total_of([*self._folded, *least])]

    def _report(self) -> SessionReport:
        folded = [replace(row, name=f"{row.count:,} smaller cells") for row in self._folded]
        total = total_of([*self._cells, *folded])
        return SessionReport(
            energy_j=total.energy_j,
            uncertainty_j=total.uncertainty_j,
            complete=total.complete,
            duration_s=total.duration_s,
            idle_s=total.idle_before_s,
            idle_power_w=self._idle_w,
            simulated=self._simulated,
            hardware=list(self._hardware),
            cells=[*self._cells, *folded],
            **to_stored(self._notices),
        )
