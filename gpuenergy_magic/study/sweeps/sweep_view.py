"""A sweep in words, rows and a plot of energy against time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...render import result_view, units
from ...render.renderers import svg_scatter
from ...render.sheet import Sheet
from ..base import Row
from ..comparisons.compare import judge
from ..comparisons.comparison_view import shared_hardware, units_done
from ..repeats import repeat_view
from ..repeats.repeat import Repeated

if TYPE_CHECKING:
    from .sweep import Point, Sweep

_MAX_TIES = 4


class Placed(NamedTuple):
    """A point's time and energy for one unit of work, or else for one execution."""

    point: "Point"
    result: Repeated
    duration_s: float
    energy_j: float

    def beats(self, other: "Placed") -> bool:
        return self.duration_s < other.duration_s and self.energy_j < other.energy_j


def placed(points: Sequence["Point"], unit: str | None) -> list[Placed]:
    """A point whose energy is only a lower bound would look cheap, so it has no place."""
    return [
        Placed(point, result, result.duration_s / done, result.energy_j / done)
        for point in points
        if (result := point.result) and result.energy_j and result.complete
        for done in [units_done(result, unit)]
    ]


def sheet(sweep: "Sweep") -> Sheet:
    unit, known = sweep.unit, placed(sweep.points, sweep.unit)
    header = ["", "Runs", "Time", "Mean", "Energy"]
    header += [f"Energy / {unit}", f"{unit} per joule"] if unit else []
    rows = [_cells(point, unit) for point in sweep.points]
    rows = [[*row, *[""] * (len(header) + 1 - len(row))] for row in rows]
    lead, notes = "No energy was measured", []
    if known:
        cheapest = min(known, key=lambda one: one.energy_j)
        ties = [
            one.point.name
            for one in known
            if one is not cheapest
            and judge("", one.result, cheapest.result, unit).verdict == "within_noise"
        ]
        basis = f" for the same {unit}" if unit else ""
        lead = f"Least energy{basis}: {cheapest.point.name}{', but not clearly' * bool(ties)}"
        notes = _advice(cheapest, known, ties)
    if unit is None and any(point.values for point in sweep.points):
        notes.append("Points are judged for one execution. If their work differs, use ge.count().")
    return Sheet(
        lead=lead,
        simulated=sweep.simulated,
        label=sweep.label,
        context=shared_hardware([one.result for one in known]),
        table=result_view.Table([*header, "Trade-off"], rows),
        notes=notes,
        warnings=sweep.warnings,
        small_print="Time and energy are for one execution, with 95% intervals." * bool(known),
    )


def _cells(point: "Point", unit: str | None) -> list[str]:
    if (result := point.result) is None:
        return [point.name, "0", "failed"]
    cells = [
        point.name,
        str(len(result.runs)),
        repeat_view.time_text(result),
        units.quantity(result.mean_power_w, "W"),
        repeat_view.energy_text(result),
    ]
    if unit:
        per_j, ceiling = result.units_per_j, "" if result.complete else "at most "
        cells.append(repeat_view.energy_text(result, units_done(result, unit)))
        cells.append("unknown" if per_j is None else ceiling + units.significant(per_j))
    return [*cells, "best" * point.best]


def _advice(cheapest: Placed, known: list[Placed], ties: list[str]) -> list[str]:
    fastest = min(known, key=lambda one: one.duration_s)
    notes = ["It is also the fastest."]
    if fastest is not cheapest:
        notes = [
            f"Against the fastest, {fastest.point.name}, it saves "
            f"{1 - cheapest.energy_j / fastest.energy_j:.0%} of the energy and takes "
            f"{cheapest.duration_s / fastest.duration_s - 1:.0%} longer."
        ]
    if ties:
        more = f", and {len(ties) - _MAX_TIES} more" if len(ties) > _MAX_TIES else ""
        notes.append(f"Within the noise of its energy: {'; '.join(ties[:_MAX_TIES])}{more}.")
    return notes if len(known) > 1 else []


def rows(sweep: "Sweep") -> list[Row]:
    return [
        {"name": point.name}
        | {f"value_{name}": value for name, value in point.values.items()}
        | {"power_limit_w": point.power_limit_w, "best": point.best, "error": point.error}
        | repeat_view.row(point.result)
        for point in sweep.points
    ]


def figure(sweep: "Sweep", ink: str) -> str | None:
    if not (known := placed(sweep.points, sweep.unit)):
        return None
    time_unit, size_s = repeat_view.time_unit(max(one.duration_s for one in known))
    energy_unit, size_j = units.energy_unit(max(one.energy_j for one in known))
    dots = [
        svg_scatter.Dot(
            one.point.name,
            one.duration_s / size_s,
            (one.result.duration_uncertainty_s or 0.0) / done / size_s,
            one.energy_j / size_j,
            (one.result.uncertainty_j or 0.0) / done / size_j,
            one.point.best,
        )
        for one in known
        for done in [units_done(one.result, sweep.unit)]
    ]
    basis = f"/ {sweep.unit}" if sweep.unit else "per execution"
    titles = f"Time {basis} ({time_unit})", f"Energy {basis} ({energy_unit})"
    return svg_scatter.scatter(dots, *titles, mark="SIMULATED" * sweep.simulated, ink=ink)
