"""A sweep in the report model: advice, a table and a plot of energy against time."""

from ...render import phrases, units
from ...render.plots import Dot, Scatter
from ...render.report import Report, Row, Table
from ..comparisons.comparison_figures import judge
from ..repeats import repeat_view
from ..repeats.repeat_figures import units_done
from .sweep_figures import Placed, Point, SweepFigures, placed

_MAX_TIES = 4
_BASIS = "Time and energy are for one execution, with 95% intervals."
_BEST = "best trade-off: nothing else is both faster and cheaper"


def summary(sweep: SweepFigures) -> Report:
    unit, known = sweep.unit, placed(sweep.points, sweep.unit)
    header = ["", *repeat_view.header(unit), *([f"{unit} per joule"] if unit else [])]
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
        lead = f"Least energy{basis}: {cheapest.point.name}"
        if ties:
            lead += ", but not clearly"
        notes = _advice(cheapest, known, ties)
    if unit is None and any(point.values for point in sweep.points):
        notes.append("Points are judged for one execution. If their work differs, use ge.count().")
    return Report(
        lead=lead,
        simulated=sweep.simulated,
        label=sweep.label,
        context=repeat_view.shared_hardware([one.result for one in known]),
        lead_table=Table([*header, "Trade-off"], rows),
        notes=notes,
        warnings=sweep.warnings,
        footnotes=[_BASIS] if known else [],
    )


def _cells(point: Point, unit: str | None) -> list[str]:
    if (result := point.result) is None:
        return [point.name, "0", "failed"]
    cells = [point.name, *repeat_view.cells(result, unit)]
    if unit:
        rate = result.units_per_j
        cells.append("unknown" if rate is None else phrases.units_per_joule(rate, result.complete))
    return [*cells, "best" if point.best else ""]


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


def methods_paragraph(sweep: SweepFigures) -> str:
    return repeat_view.protocol([point.result for point in sweep.points if point.result])


def rows(sweep: SweepFigures) -> list[Row]:
    return [
        {"name": point.name}
        | {f"value_{name}": value for name, value in point.values.items()}
        | {"power_limit_w": point.power_limit_w, "best": point.best, "error": point.error}
        | repeat_view.row(point.result)
        for point in sweep.points
    ]


def plot(sweep: SweepFigures) -> Scatter | None:
    if not (known := placed(sweep.points, sweep.unit)):
        return None
    time_unit, size_s = units.time_unit(max(one.duration_s for one in known))
    energy_unit, size_j = units.energy_unit(max(one.energy_j for one in known))
    dots = [
        Dot(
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
    return Scatter(dots, *titles, _BEST, sweep.simulated)
