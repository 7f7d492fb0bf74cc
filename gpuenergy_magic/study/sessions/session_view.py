"""A session's cells, ranked by energy, and the time between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...analysis.usage import Usage
from ...render import cost, methods, result_view, units
from ...render.renderers import svg_scatter
from ...render.sheet import Sheet
from ...version import __version__
from ..base import Row, Study

_TABLE_ROWS = 15


@dataclass(frozen=True, kw_only=True, slots=True)
class Cell:
    name: str
    count: int = 1
    """More than 1 for the row that stands for the smallest cells of a long session."""
    started_at: str | None = None
    duration_s: float
    idle_before_s: float
    energy_j: float | None
    uncertainty_j: float | None
    complete: bool


def supports_a_mean(usage: Cell | Usage) -> bool:
    """Over a few milliseconds, the energy is too rough to be divided by the time."""
    return (usage.uncertainty_j or 0.0) < 0.2 * (usage.energy_j or 0.0)


def total_of(cells: Sequence[Cell]) -> Cell:
    """Cells share the sensor model's error, so their intervals add."""
    known = [cell for cell in cells if cell.energy_j is not None]
    return Cell(
        name="",
        count=sum(cell.count for cell in cells),
        duration_s=sum(cell.duration_s for cell in cells),
        idle_before_s=sum(cell.idle_before_s for cell in cells),
        energy_j=sum(cell.energy_j or 0.0 for cell in known) if known else None,
        uncertainty_j=sum(cell.uncertainty_j or 0.0 for cell in known) if known else None,
        complete=bool(known) and all(cell.complete for cell in cells),
    )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SessionReport(Study):
    """Energy and duration are the cells' alone. `cells` are in the order that they ran."""

    _FORMAT, _TITLE = "gpuenergy-session", "GPU energy of a session"

    energy_j: float | None
    uncertainty_j: float | None
    complete: bool
    duration_s: float
    idle_s: float
    """Time between cells, in which nothing was measured."""
    idle_power_w: float | None
    simulated: bool
    hardware: list[str]
    warnings: list[str]
    cells: list[Cell]

    def methods(self) -> str:
        if self.energy_j is None:
            return "No GPU energy was measured."
        return units.printable(
            "These figures are SIMULATED. "
            * self.simulated
            + f"The GPU energy of {self._count()} was measured from NVML's power readings with "
            f"gpuenergy {__version__} on {' or '.join(self.hardware)}, corrected for the sensor's "
            f"response. They used {_energy(total_of(self.cells))} (a 95% interval for timing and "
            f"sampling) in {units.duration(self.duration_s)}. The {units.duration(self.idle_s)} "
            f"between cells is not counted. {methods.GAIN}"
        )

    def _count(self) -> str:
        count = sum(cell.count for cell in self.cells)
        return f"{count:,} cell{'s' * (count != 1)}"

    def _ranked(self) -> list[Cell]:
        """Those that used most, and one row for all the rest."""
        ranked = sorted(self.cells, key=lambda cell: (cell.count > 1, -(cell.energy_j or 0.0)))
        if len(ranked) <= _TABLE_ROWS:
            return ranked
        rest = total_of(ranked[_TABLE_ROWS - 1 :])
        return [*ranked[: _TABLE_ROWS - 1], replace(rest, name=f"{rest.count:,} other cells")]

    def _sheet(self) -> Sheet:
        if not self.cells:
            return Sheet(lead="No cell has been measured yet", simulated=self.simulated)
        header = ("Cell", "Energy", "Share", "Time", "Mean", "Idle before")
        energy = "Energy unknown," if self.energy_j is None else _energy(total_of(self.cells))
        return Sheet(
            lead=f"{energy} in {self._count()}",
            simulated=self.simulated,
            context=[f"{units.duration(self.duration_s)} running", *self.hardware],
            table=result_view.Table(header, [self._table_row(cell) for cell in self._ranked()]),
            notes=[self._idle_note(), cost.line(self)],
            warnings=self.warnings,
            small_print=result_view.INTERVAL_NOTE * (self.energy_j is not None),
        )

    def _table_row(self, cell: Cell) -> list[str]:
        energy_j, timed = cell.energy_j, cell.complete and cell.duration_s and supports_a_mean(cell)
        return [
            units.shortened(cell.name, 56),
            _energy(cell),
            f"{energy_j / self.energy_j:.0%}" if energy_j is not None and self.energy_j else "",
            units.duration(cell.duration_s),
            units.quantity(energy_j / cell.duration_s, "W") if energy_j and timed else "",
            units.duration(cell.idle_before_s),
        ]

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

    def _figure(self, ink: str) -> str | None:
        bars = [
            svg_scatter.Bar(cell.name, cell.energy_j, _energy(cell))
            for cell in self._ranked()
            if cell.energy_j is not None
        ]
        mark = "SIMULATED" * self.simulated
        return svg_scatter.bars(bars, "Energy of each cell", mark=mark, ink=ink) if bars else None

    def _rows(self) -> list[Row]:
        return [
            {name: getattr(cell, name) for name in Cell.__slots__} | {"simulated": self.simulated}
            for cell in self.cells
        ]


def _energy(cell: Cell) -> str:
    return units.energy(cell.energy_j, cell.uncertainty_j, cell.complete)
