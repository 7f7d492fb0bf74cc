"""`SessionReport`: the cells of a session, ranked by energy, and the time between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..cost import Priced
from ..report import methods, phrases, units
from ..report.model import Cells, Report, Row, Table
from ..report.plots import Bar, Bars
from ..results.usage import Energy, HasEnergy, add_energies
from ..version import __version__
from .study import NOTHING_MEASURED, Study, columns_of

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


def add_cells(cells: Sequence[Cell], adjective: str) -> Cell:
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
    cells: list[Cell]

    def methods(self) -> str:
        if self.energy_j is None:
            return NOTHING_MEASURED
        mark = "These figures are SIMULATED. " if self.simulated else ""
        return units.printable(
            f"{mark}The GPU energy of {self._count_text()} was measured from NVML's power readings "
            f"with gpuenergy {__version__} on {' or '.join(self.hardware)}, corrected for the "
            f"sensor's response. They used {units.energy_of(self)} (a 95% interval for timing and "
            f"sampling) in {units.duration(self.duration_s)}. The {units.duration(self.idle_s)} "
            f"between cells is not counted. {methods.GAIN}"
        )

    def _count_text(self) -> str:
        return units.counted(sum(cell.count for cell in self.cells), "cell")

    def _ranked_cells(self) -> list[Cell]:
        """Return the cells that used most, and one row for all the rest."""
        ranked = sorted(self.cells, key=lambda cell: (cell.count > 1, -(cell.energy_j or 0.0)))
        if len(ranked) > _TABLE_ROWS:
            ranked[_TABLE_ROWS - 1 :] = [add_cells(ranked[_TABLE_ROWS - 1 :], "other")]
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
            footnotes=[] if self.energy_j is None else [phrases.INTERVAL_NOTE],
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
