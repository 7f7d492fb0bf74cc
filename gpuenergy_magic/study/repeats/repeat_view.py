"""A repeat in words, rows and a figure. Comparisons and sweeps word their repeats alike."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...analysis.result import Result
from ...measurement import result_of
from ...render import cost, methods, result_view, units
from ...render.plots import NEUTRAL_INK, Band, Chart, Line, Panel
from ...render.renderers import svg_lines
from ...render.sheet import Sheet
from ..base import Row
from . import power_curves
from .pacing import RunProgress
from .plan import Plan

if TYPE_CHECKING:
    from .repeat import Repeated

INTERVAL_NOTE = (
    "± is a 95% interval for scatter and drift between runs, and the sensor's timing and sampling. "
    "The sensor's gain error, typically about 5%, comes on top."
)
_INTERVAL = (
    "Intervals are at 95%, and combine the standard error of the runs (Student's t), half of any "
    "linear drift over them, and the sensor's timing and sampling error."
)
_ONE_RUN = "One run cannot show run-to-run scatter, so the interval covers the sensor alone."
_MAX_RUN_ROWS = 30


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def counts(repeated: "Repeated") -> str:
    loops = f" of {counted(repeated.number, 'loop')}" if repeated.number > 1 else ""
    return counted(len(repeated.runs), "run") + loops


def results_of(*repeats: "Repeated") -> list[Result]:
    return [result_of(run) for repeated in repeats for run in repeated.runs]


def time_unit(duration_s: float) -> tuple[str, float]:
    """The unit to show a time in, and its size in seconds."""
    scales = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
    return next((scale for scale in scales if duration_s >= scale[1]), ("ns", 1e-9))


def time_text(repeated: "Repeated", units_done: float = 1.0) -> str:
    unit, size_s = time_unit(repeated.duration_s / units_done)
    value, half = (
        (seconds or 0.0) / units_done / size_s
        for seconds in (repeated.duration_s, repeated.duration_uncertainty_s)
    )
    return f"{units.with_interval(value, half and max(half, value / 3000))} {unit}"


def energy_text(repeated: "Repeated", units_done: float = 1.0) -> str:
    energy_j, half_j = (j and j / units_done for j in (repeated.energy_j, repeated.uncertainty_j))
    return units.energy(energy_j, half_j, repeated.complete)


def progress_text(progress: RunProgress, plan: Plan) -> str:
    if not progress.planned_runs:
        return "Warming up…"
    text = f"Run {progress.runs + 1} of {progress.planned_runs}, {counted(progress.number, 'loop')}"
    if plan.precision is None:
        return f"{text}…"
    so_far = f", at {progress.reached:.1%} so far" if progress.reached else ""
    return f"{text}, aiming for {plan.precision * 100:g}%{so_far}…"


def sheet(repeated: "Repeated") -> Sheet:
    results = results_of(repeated)
    context = [counts(repeated)]
    if repeated.mean_power_w is not None:
        context.append(f"mean {units.quantity(repeated.mean_power_w, 'W')}")
    context += [result_view.hardware(results[0].gpus)] if results[0].gpus else []
    energy = "Energy unknown," if repeated.energy_j is None else energy_text(repeated)
    measured = repeated.energy_j is not None
    return Sheet(
        lead=f"{energy} in {time_text(repeated)} per {'loop' if repeated.number > 1 else 'run'}",
        simulated=repeated.simulated,
        label=repeated.label,
        context=context,
        notes=[_work(repeated), _throttling(results), cost.line(repeated), results[0].coverage],
        warnings=repeated.warnings,
        details=_run_table(results),
        small_print=(INTERVAL_NOTE if len(results) > 1 else _ONE_RUN) * measured,
    )


def _work(repeated: "Repeated") -> str:
    work, per_j = repeated.work, repeated.units_per_j
    if work is None or per_j is None:
        return ""
    ceiling = "" if repeated.complete else "at most "
    return (
        f"{units.count(work.count)} {work.unit}: {energy_text(repeated, work.count)} each, "
        f"{ceiling}{units.significant(per_j)} {work.unit} per joule."
    )


def _throttling(results: list[Result]) -> str:
    total_s = sum(result.duration_s for result in results)
    held_s = {
        "the power limit": sum(result.power_throttled_s or 0.0 for result in results),
        "heat": sum(result.thermal_throttled_s or 0.0 for result in results),
    }
    return " ".join(
        f"Held back by {cause} for {min(time_s / total_s, 1):.0%} of the time."
        for cause, time_s in held_s.items()
        if time_s > 0.01 * total_s > 0
    )


def _run_table(results: list[Result]) -> result_view.Table:
    rows = [
        [
            str(place),
            result_view.total(result),
            units.duration(result.duration_s),
            units.quantity(result.mean_power_w, "W"),
            units.quantity(result.sm_clock_mhz, "MHz"),
            units.quantity(result.peak_temperature_c, "°C"),
        ]
        for place, result in enumerate(results[:_MAX_RUN_ROWS], 1)
    ]
    if len(results) > len(rows):
        rows.append([f"{len(results) - len(rows)} more", *[""] * 5])
    return result_view.Table(("Run", "Energy", "Time", "Mean", "SM clock", "Hottest"), rows)


def rows(repeated: "Repeated") -> list[Row]:
    """A row for each run, with the figures of the whole run."""
    names = ["energy_j", "uncertainty_j", "duration_s", "mean_power_w", "sm_clock_mhz"]
    names += ["peak_temperature_c", "complete", "simulated", "label"]
    return [
        {"run": place, "number": repeated.number} | {name: getattr(run, name) for name in names}
        for place, run in enumerate(repeated.runs, 1)
    ]


def row(repeated: "Repeated | None") -> Row:
    """The figures for one execution, as a row of a larger table."""
    names = ["energy_j", "uncertainty_j", "duration_s", "duration_uncertainty_s", "mean_power_w"]
    names += ["energy_per_unit_j", "complete", "simulated", "number"]
    work = repeated and repeated.work
    return {name: getattr(repeated, name, None) for name in names} | {
        "runs": len(repeated.runs) if repeated else 0,
        "work_count": work.count if work else None,
        "work_unit": work.unit if work else None,
    }


def figure(repeated: "Repeated", ink: str) -> str | None:
    """Power through the runs, in which a drift or an odd run shows."""
    if not repeated.energy_j:
        return None
    results = results_of(repeated)
    time_s, power_w = power_curves.end_to_end(results)
    unit, size_s = time_unit(time_s[-1])
    edges = np.cumsum([0.0, *(result.duration_s / size_s for result in results)])
    shades = itertools.cycle((NEUTRAL_INK, "none"))
    bands = [
        Band(edges[n], edges[n + 1], f"run {n + 1}", next(shades)) for n in range(len(results))
    ]
    chart = Chart(
        [Panel("Power", "W", [Line(time_s / size_s, power_w, filled=True)], height_px=110)],
        x_title=f"Time in the runs ({unit})",
        x_range=(0.0, edges[-1]),
        bands=bands if len(bands) <= _MAX_RUN_ROWS else (),
        mark="SIMULATED" * repeated.simulated,
        description="Power through the runs",
    )
    return svg_lines.draw(chart, ink=ink)


def paragraph(repeated: "Repeated") -> str:
    work = repeated.work
    finding = f"One execution used {energy_text(repeated)} in {time_text(repeated)}"
    if work and work.count:
        finding += (
            f", or {energy_text(repeated, work.count)} for each of {work.count:.12g} {work.unit}"
        )
    return protocol([repeated], f"{finding}.")


def protocol(repeats: Sequence["Repeated"], finding: str = "") -> str:
    """The methods paragraph for any number of repeats."""
    repeats = [repeated for repeated in repeats if repeated.energy_j is not None]
    if not repeats:
        return "No GPU energy was measured."
    runs = _span([len(repeated.runs) for repeated in repeats], "run")
    loops = _span([repeated.number for repeated in repeats], "execution")
    warm_up_s = min(repeated.warm_up_s for repeated in repeats)
    several = len(repeats) > 1
    warm_up = f", after a warm-up of {'at least ' * several}{units.duration(warm_up_s)}"
    sentences = [
        f"{'Each figure' if several else 'The figure'} is from {runs} of {loops}"
        f"{warm_up if warm_up_s else ''}.",
        finding,
        _INTERVAL if any(len(repeated.runs) > 1 for repeated in repeats) else "",
        _ONE_RUN if any(len(repeated.runs) == 1 for repeated in repeats) else "",
    ]
    known = [result for result in results_of(*repeats) if result.energy_j is not None]
    if all(repeated.complete for repeated in repeats):
        known = [result for result in known if result.complete]
    return methods.compose(known, " ".join(filter(None, sentences)))


def _span(values: list[int], noun: str) -> str:
    return (f"{min(values):,} to " if min(values) < max(values) else "") + counted(
        max(values), noun
    )
