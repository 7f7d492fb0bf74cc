"""Measuring every step of a script or cell of a notebook, and ranking them by energy."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..cost import Priced, configured_factors
from ..devices.selection import GpuChoice, parse_choice
from ..measurement import Measurement
from ..notices import Notice, one_of_each_kind, to_stored
from ..recording.recording import Recording
from ..report import methods, phrases, units
from ..report.model import Cells, Report, Row, Table
from ..report.plots import Bar, Bars
from ..results.combine import Combination, combine
from ..results.result import GpuResult, Result
from ..results.usage import Energy, HasEnergy, add_energies
from ..system.clock import sleep
from ..system.threads import ProcessLock, in_background, run_off_main_thread, run_uninterruptible
from .study import Study, StudyWarning, columns_of

MAX_CELLS = 10_000
_MAX_PENDING = 500
_MAX_WARNINGS = 8
_MAX_HARDWARE_PHRASES = 8
_PENDING_POLL_S = 0.005
_TABLE_ROWS = 15


@dataclass(frozen=True, kw_only=True)
class Cell(Energy):
    """A cell of a notebook, or a block of a script."""

    name: str
    count: int = 1
    """More than 1 for the row that stands for the smallest cells of a long session."""
    started_at: str | None = None
    duration_s: float
    idle_before_s: float


def supports_a_mean(usage: HasEnergy) -> bool:
    """Return whether an energy is precise enough for a mean power. Over milliseconds it is not."""
    return (usage.uncertainty_j or 0.0) < 0.2 * (usage.energy_j or 0.0)


def _add_cells(cells: Sequence[Cell], adjective: str) -> Cell:
    """Return one row that stands for several cells, with a name such as "12 other cells"."""
    count = sum(cell.count for cell in cells)
    return Cell(
        name=f"{count:,} {adjective} cells",
        count=count,
        duration_s=sum(cell.duration_s for cell in cells),
        idle_before_s=sum(cell.idle_before_s for cell in cells),
        **vars(add_energies(cells)),
    )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SessionReport(Energy, Study, Priced):
    """The energy and duration of a session's cells. `cells` are in the order that they ran."""

    _FORMAT = "gpuenergy-session"
    _TITLE = "GPU energy of a session"

    duration_s: float
    idle_s: float
    """Time between cells, in which nothing was measured."""
    idle_power_w: float | None
    hardware: list[str]
    sources: list[str] | None = None
    """A sentence on each source of readings. Files from before 0.4.0 have none."""
    cells: list[Cell]

    def methods(self) -> str:
        if self.energy_j is None:
            return methods.NOTHING_MEASURED
        release = methods.release(is_older=self.sources is None)
        paragraph = methods.joined(
            methods.SIMULATED if self.simulated else "",
            f"GPU energy was measured with {release} on {' or '.join(self.hardware)}.",
            *(self.sources or ()),
            f"In all, {self._count_text()} used {units.energy_of(self)} (a 95% interval for "
            f"timing and sampling) in {units.duration(self.duration_s)}.",
            f"The {units.duration(self.idle_s)} between cells is not counted.",
            methods.scope(self.warning_codes),
        )
        return units.printable(paragraph)

    def _count_text(self) -> str:
        return units.counted(sum(cell.count for cell in self.cells), "cell")

    def _ranked_cells(self) -> list[Cell]:
        """Return the cells that used most, and one row for all the rest."""
        ranked = sorted(self.cells, key=lambda cell: (cell.count > 1, -(cell.energy_j or 0.0)))
        if len(ranked) > _TABLE_ROWS:
            ranked[_TABLE_ROWS - 1 :] = [_add_cells(ranked[_TABLE_ROWS - 1 :], "other")]
        return ranked

    def _summary(self) -> Report:
        if not self.cells:
            return Report(lead="No cell has been measured yet", simulated=self.simulated)
        return Report(
            simulated=self.simulated,
            lead=phrases.energy_in(self, self._count_text()),
            context=[f"{units.duration(self.duration_s)} running", *self.hardware],
            lead_table=Table.of(map(self._table_row, self._ranked_cells())),
            notes=[self._idle_note(), phrases.cost_line(self)],
            warnings=self.warnings,
            footnotes=[] if self.energy_j is None else [phrases.interval_note(self.warning_codes)],
        )

    def _table_row(self, cell: Cell) -> Cells:
        used_j = cell.energy_j
        has_mean = cell.complete and cell.duration_s and supports_a_mean(cell)
        return {
            "Cell": cell.name,
            "Energy": units.energy_of(cell),
            "Share": units.share(used_j, self.energy_j),
            "Time": units.duration(cell.duration_s),
            "Mean": units.quantity(used_j / cell.duration_s, "W") if used_j and has_mean else "",
            "Idle before": units.duration(cell.idle_before_s),
        }

    def _idle_note(self) -> str:
        if not self.idle_s:
            return ""
        share = self.idle_s / (self.idle_s + self.duration_s)
        note = f"Idle between cells: {units.duration(self.idle_s)}, {share:.0%} of the time."
        if self.idle_power_w is None:
            return f"{note} It is not in the total."
        idle_j = self.idle_s * self.idle_power_w
        return (
            f"{note} It is not in the total: at the {units.quantity(self.idle_power_w, 'W')} of "
            f"idle power last seen, it would add about {units.rounded_energy(idle_j, idle_j / 10)}."
        )

    def _rows(self) -> list[Row]:
        names = ["name", "count", "started_at", "duration_s", "idle_before_s"]
        names += ["energy_j", "uncertainty_j", "complete"]
        return [columns_of(cell, *names) | {"simulated": self.simulated} for cell in self.cells]

    def _plot(self) -> Bars | None:
        bars = [
            Bar(cell.name, cell.energy_j, units.energy_of(cell))
            for cell in self._ranked_cells()
            if cell.energy_j is not None
        ]
        return Bars("Energy of each cell", bars, self.simulated) if bars else None


class Session:
    """Measures the steps of a script, as `%gpuenergy_session on` does the cells of a notebook.

    `gpus` and `sync` are as for `measure`.
    """

    def __init__(self, gpus: GpuChoice = None, *, sync: bool = True) -> None:
        self._gpus, self._sync, self._ledger = parse_choice(gpus), sync, Ledger()
        self._lock = ProcessLock()
        self._open: list[Recording] = []

    @contextmanager
    def measure(self, label: str) -> Iterator[Measurement]:
        """Measure a `with` block as one cell. Leaving the block does not wait for the figures.

        Where blocks overlap on a GPU, the report gives that time to the one that began first.
        """
        recording = Recording(self._gpus, label=label, sync=self._sync)
        with self._lock():
            measurement = Measurement(recording).start()
            if self._open:
                self._ledger.warn(StudyWarning.BLOCKS_OVERLAP())
            self._open.append(recording)
        try:
            yield measurement
        finally:
            try:
                measurement.stop()
            finally:
                with self._lock():
                    # An earlier block that is still open covers all of this one.
                    if self._open[0] is recording:
                        self._ledger.add(recording)
                    self._open.remove(recording)

    def report(self) -> SessionReport:
        """Return the cells that have ended. This waits for their figures."""
        return self._ledger.report()


class _PendingCell(NamedTuple):
    """A cell that has ended, and whose figures have yet to be worked out."""

    recording: Recording
    inner: Recording | None
    gap_s: float
    """The time from the end of the cell before. It is negative if the two overlap."""
    on_result: Callable[[Result], None] | None


class Ledger:
    """Keeps the figures of a session's cells, in bounded memory.

    The figures are worked out in the background, so that no cell waits. `report` finishes whatever
    is pending itself, so it works in a forked child and at exit, where that thread may be gone.
    """

    def __init__(self, max_cells: int = MAX_CELLS) -> None:
        self._max_cells = max_cells
        self._pending: deque[_PendingCell] = deque()
        self._lock = ProcessLock()
        self._last_end_s: float | None = None
        self._own_notices: dict[Notice, None] = {}
        # The rest is changed and read only in `run_uninterruptible`.
        self._recent: list[Result] = []
        """The results that the next one may overlap."""
        self._cells: list[Cell] = []
        self._merged: list[Cell] = []
        """Empty, or one row that stands for the smallest cells."""
        self._notices: list[Notice] = []
        self._hardware: dict[str, None] = {}
        self._last_gpus: dict[object, GpuResult] = {}
        """The latest result of each model of GPU and source of readings."""
        self._idle_w: float | None = None
        self._simulated = False

    def add(
        self,
        recording: Recording,
        on_result: Callable[[Result], None] | None = None,
        inner: Recording | None = None,
    ) -> None:
        """Add a finished cell, which began and ended after the one before.

        `inner` is what a magic in the cell measured. If it covers every GPU, it is the cell's row.
        """
        start_s = recording.start_s or 0.0
        gap_s = start_s - (self._last_end_s or start_s)
        self._last_end_s = recording.end_s
        self._pending.append(_PendingCell(recording, inner, gap_s, on_result))
        in_background(self._process_unless_busy)
        while len(self._pending) > _MAX_PENDING:
            sleep(_PENDING_POLL_S)

    def pause(self) -> None:
        """Do not count the time until the next cell as idle, since the session is switched off."""
        self._last_end_s = None

    def warn(self, notice: Notice) -> None:
        self._own_notices[notice] = None

    def wait(self) -> None:
        """Wait until every cell that was added has its figures."""
        run_off_main_thread(self._process_pending)

    def report(self) -> SessionReport:
        self.wait()
        return run_uninterruptible(self._report)

    def _process_unless_busy(self) -> None:
        while self._pending and self._lock().acquire(blocking=False):
            try:
                self._process_pending()
            finally:
                self._lock().release()

    def _process_pending(self) -> None:
        with self._lock():
            while self._pending:
                cell = self._pending[0]
                result = _result_of(cell.recording, cell.inner)
                run_uninterruptible(partial(self._finish_oldest, result))
                if cell.on_result is not None:
                    with suppress(Exception):  # a footer that cannot be shown must not stop us
                        cell.on_result(result)

    def _finish_oldest(self, result: Result) -> None:
        """Give the oldest pending cell its row, less the energy that earlier cells counted."""
        cell = self._pending.popleft()
        # Place results by the monotonic clock, since the wall clock may be set between cells.
        start_s = cell.recording.start_s or 0.0
        result = replace(result, started_unix_s=start_s, attempts=[])
        earlier = [r for r in self._recent if (r.started_unix_s or 0) + r.duration_s > start_s]
        self._recent = [*earlier, result]
        if cell.gap_s < 0:
            together = Combination(self._recent)
            own = next(part for part in together.parts if part.result.id == result.id)
            notices = [notice for part, notice in together.part_notices() if part is own]
            duration_s = max(result.duration_s + cell.gap_s, 0.0)
            result = replace(result, **vars(own.kept), duration_s=duration_s, notices=notices)
        self.add_result(result, idle_before_s=max(cell.gap_s, 0.0))

    def add_result(self, result: Result, idle_before_s: float) -> None:
        self._cells.append(
            Cell(
                name=result.label,
                started_at=result.started_at,
                duration_s=result.duration_s,
                idle_before_s=idle_before_s,
                **vars(add_energies([result])),
            )
        )
        if len(self._cells) > self._max_cells:
            self._merge_smallest()
        self._simulated |= result.simulated
        self._last_gpus |= {(gpu.name, gpu.source): gpu for gpu in result.gpus}
        if result.gpus and all(gpu.idle for gpu in result.gpus):
            self._idle_w = sum(gpu.idle.power_w for gpu in result.gpus if gpu.idle)
        if result.gpus:
            self._hardware[phrases.hardware(result.gpus)] = None
        while len(self._hardware) > _MAX_HARDWARE_PHRASES:
            del self._hardware[next(iter(self._hardware))]
        self._notices = one_of_each_kind([*self._notices, *result.notices])[-_MAX_WARNINGS:]

    def _merge_smallest(self) -> None:
        """Merge the half of the cells that used least into one row. Totals stay exact."""
        ranked = sorted(self._cells, key=lambda cell: cell.energy_j or 0.0)
        smallest = ranked[: len(ranked) // 2]
        merged_ids = set(map(id, smallest))
        self._cells = [cell for cell in self._cells if id(cell) not in merged_ids]
        self._merged = [_add_cells([*self._merged, *smallest], "smaller")]

    def _report(self) -> SessionReport:
        cells = [*self._cells, *self._merged]
        return SessionReport(
            **vars(add_energies(cells)),
            duration_s=sum(cell.duration_s for cell in cells),
            idle_s=sum(cell.idle_before_s for cell in cells),
            idle_power_w=self._idle_w,
            simulated=self._simulated,
            factors=configured_factors(),
            hardware=list(self._hardware),
            sources=methods.corrections(self._last_gpus.values()),
            cells=cells,
            **to_stored([*self._own_notices, *self._notices]),
        )


def _result_of(recording: Recording, inner: Recording | None) -> Result:
    """Return a cell's result. An error becomes a warning, as nobody sees a background thread's."""
    try:
        result = recording.result()
        if inner is not None:
            own = inner.result()
            covers_all = {gpu.uuid for gpu in own.gpus} >= {gpu.uuid for gpu in result.gpus}
            result = own if covers_all else combine([result, own])
        return replace(result, label=recording.label)
    except Exception as error:
        notices = [StudyWarning.FIGURES_FAILED(error=repr(error))]
        return Result(
            duration_s=recording.duration_s, id=recording.id, label=recording.label, notices=notices
        )
