"""`sweep`: repeating a body over settings, to find the best trade-offs of time and energy."""

import itertools
import math
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import TypeVar

from ..devices.selection import GpuChoice
from ..errors import GpuEnergyError
from ..limits.hold import checked_watts
from ..notices import to_stored
from ..recording.marks import encodable
from ..recording.selected_gpus import select_gpus
from ..report import units
from ..report.model import Report, Row, Table, Value
from ..report.names import shortened_apart
from ..report.plots import Dot, Scatter
from ..system.arguments import parse_rise
from ..system.redaction import redact_text
from . import side_by_side
from .repeat import checked_work, make_plan, refuse_lazy, run_plan
from .repeat_report import Repeated, repeat_methods, shared_hardware
from .side_by_side import Figures, first_few, short_names, unique_name
from .study import ShowProgress, Study, StudyWarning, notices_of, progress_line
from .trade_offs import Choice, Point, best_of, choose_among, ties_with, trade_offs

_T = TypeVar("_T")

MAX_POINTS = 1000
_MAX_ERROR_LENGTH = 500
_MAX_WINNER_LENGTH = 200
_LIBRARY_FILE = re.compile(r"/(gpuenergy_magic|lib/python[^/]*)/|^<frozen")
_BEST_LEGEND = "best trade-off: the least energy for its speed"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sweep(Study):
    """A repeat for each combination of settings. `best` lists the best trade-offs."""

    _FORMAT = "gpuenergy-sweep"
    _TITLE = "GPU energy against time"

    label: str = ""
    unit: str | None
    """Set if every point counted work in this unit. They are then judged for equal work."""
    interrupted: bool = False
    points: list[Point]

    @property
    def best(self) -> list[Point]:
        """The best trade-offs, from the cheapest to the fastest."""
        best = {point.name: point for point in self.points if point.best}
        return [best[one.name] for one in trade_offs(list(best.values()), self.unit)]

    def choose(self, max_slowdown: float | str | None = None, host_w: float = 0.0) -> Choice:
        """Return the point of least energy that is fast enough. Print it to see what it saves.

        max_slowdown: how much longer than the fastest point it may take, as 0.05 or "5%".
        host_w: the power of the rest of the machine, which a slower point keeps on for longer.
        """
        limit = math.inf if max_slowdown is None else parse_rise(max_slowdown)
        if not (isinstance(host_w, Real) and 0 <= float(host_w) < math.inf):
            raise GpuEnergyError(f"host_w is a power of 0 watts or more, not {host_w!r}.")
        return choose_among(self.points, self.unit, limit, float(host_w), notices_of(self))

    def methods(self) -> str:
        lead, notes = self._advice(trade_offs(self.points, self.unit))
        repeats = [point.result for point in self.points if point.result]
        return repeat_methods(repeats, " ".join([f"{lead}.", *notes]))

    def _summary(self) -> Report:
        unit, known = self.unit, trade_offs(self.points, self.unit)
        lead, notes = self._advice(known)
        if unit is None and any(point.values for point in self.points):
            notes.append(
                "Points are judged for one execution. If their work differs, use ge.count()."
            )
        header = ["", "Verdict", *side_by_side.figure_header(unit)]
        repeats = {point.name: point.result for point in self.points if point.result}
        verdicts = {point.name: "best for its speed" for point in self.points if point.best}
        best = [one for one in known if one.name in verdicts]
        for one in best:
            for tie in ties_with(one, known):
                if not (tie in best or tie.is_clearly_faster(one)):
                    verdicts[tie.name] = verdicts[one.name] = "tied, within the noise"
        rows = [
            [name, verdicts.get(name, ""), *side_by_side.figure_cells(repeats[name], unit)]
            if name in repeats
            else [name, "failed", "", ""]
            for name in (point.name for point in self.points)
        ]
        return Report(
            lead=lead,
            simulated=self.simulated,
            label=self.label,
            context=shared_hardware(one.result for one in known),
            lead_table=Table(header, rows, name_columns=2),
            notes=notes,
            warnings=self.warnings,
            details=side_by_side.execution_details(repeats, unit) if repeats else None,
            footnotes=[side_by_side.figure_note(unit)] if known else [],
        )

    def _advice(self, known: list[Figures]) -> tuple[str, list[str]]:
        """Return the lead, which names the cheapest point, and the sentences that qualify it."""
        if not known:
            return "No point's energy is known in full", []
        names, cheapest = short_names(point.name for point in self.points), best_of(known)[0]
        in_full = shortened_apart(names, _MAX_WINNER_LENGTH)
        basis = f" for the same {self.unit}" if self.unit else ""
        lead = f"Least energy{basis}: {in_full[cheapest.name]}"
        if len({len(one.boards) for one in known}) > 1:
            return f"{lead}, but the points count different GPUs", []
        if not (others := [one for one in known if one is not cheapest]):
            return lead, []
        fastest = min(others, key=lambda one: one.duration_s)
        notes = [_speed_note(cheapest, fastest, names[fastest.name], basis)]
        ties = [one for one in others if one.may_tie_with(cheapest)]
        if ties:
            lead += ", but not clearly"
            listed = first_few([names[one.name] for one in ties])
            notes.append(f"Within the noise of its energy: {listed}.")
        return lead, notes

    def _rows(self) -> list[Row]:
        return [
            {"name": point.name}
            | {f"value_{name}": value for name, value in point.values.items()}
            | {"power_limit_w": point.power_limit_w, "best": point.best, "error": point.error}
            | side_by_side.repeat_columns(point.result, self.unit)
            for point in self.points
        ]

    def _row_results(self) -> list[Repeated | None]:
        return [point.result for point in self.points]

    def _named_rows(self) -> dict[str, Row]:
        return {
            point.name: side_by_side.repeat_columns(point.result, self.unit) | {"best": point.best}
            for point in self.points
        }

    def _plot(self) -> Scatter | None:
        if not (known := trade_offs(self.points, self.unit)):
            return None
        time_unit, unit_s = units.time_unit(max(one.duration_s for one in known))
        energy_unit, unit_j = units.energy_unit(max(one.energy_j for one in known))
        best, dots = {point.name for point in self.points if point.best}, []
        for one in known:
            x, x_half = one.duration_s / unit_s, (one.error_s or 0.0) / unit_s
            y, y_half = one.energy_j / unit_j, one.error_j / unit_j
            dots.append(Dot(one.name, x, x_half, y, y_half, one.name in best))
        basis = units.per(self.unit)
        titles = f"Time {basis} ({time_unit})", f"Energy {basis} ({energy_unit})"
        names, shown = short_names(point.name for point in self.points), {dot.name for dot in dots}
        missing = [
            f"{names[point.name]} ({'readings missing' if point.result else 'failed'})"
            for point in self.points
            if point.name not in shown
        ]
        note = f"Not shown: {first_few(missing, most=8)}." if missing else ""
        return Scatter(dots, *titles, _BEST_LEGEND, self.simulated, note)


def _speed_note(cheapest: Figures, fastest: Figures, name: str, basis: str) -> str:
    """Compare the cheapest point's time with that of the fastest other one, which has this name."""
    entry = fastest.entry_against(cheapest)
    ratio = entry.duration_ratio
    if ratio is None or ratio.low is None:
        return "A single run cannot show whether a difference in time is real."
    if not ratio.excludes_one:
        return f"No point is clearly faster{basis}, and {name} is as fast within the noise."
    if ratio.value > 1:
        return f"It is also the fastest{basis}."
    effect = f"takes {cheapest.duration_s / fastest.duration_s - 1:.0%} longer{basis}"
    if entry.verdict != "within_noise":
        effect = f"saves {1 - cheapest.energy_j / fastest.energy_j:.0%} of the energy and {effect}"
    return f"Against the fastest, {name}, it {effect}."


def sweep(
    body: Callable[..., object],
    over: Mapping[str, Iterable[object]] | None = None,
    *,
    power_limits_w: Iterable[float] | None = None,
    setup: Callable[..., object] | None = None,
    number: int | None = None,
    runs: int | None = None,
    precision: float | None = None,
    budget_s: float | None = None,
    per: tuple[float, str] | str | Callable[..., tuple[float, str]] | None = None,
    gpus: GpuChoice = None,
    label: str = "",
    sync: bool = True,
    quiet: bool = False,
) -> Sweep:
    """Repeat `body(**values)` for every combination, as in `sweep(step, {"batch": [8, 32]})`.

    power_limits_w: try each combination at each of these limits. Setting one takes root.
    setup: called with the same values before each point, and not measured.
    per: as for `repeat`, or a function of the values that gives the work of one execution.

    The rest are as for `repeat`, and hold for each point. A point that fails is reported among the
    others. An interrupt ends the sweep, which returns its finished points.
    """
    if not callable(body) or not (setup is None or callable(setup)):
        raise GpuEnergyError("sweep() takes functions as its body and its setup.")
    refuse_lazy(body)
    plan = make_plan(number, runs, precision, budget_s, None if callable(per) else per, sync)
    planned = _planned_points({} if over is None else over, power_limits_w)
    gpus = select_gpus(gpus).choice
    names, label = short_names(point.name for point, _ in planned), encodable(str(label))

    def measure(point: Point, values: dict[str, object], show: ShowProgress) -> Point:
        heading = f"{len(points) + 1} of {len(planned)}, {names[point.name]}"
        try:
            if setup is not None:
                setup(**values)
            work = checked_work(per(**values)) if callable(per) else plan.work
            own_plan = replace(plan, work=work, limit_w=point.power_limit_w)
            bodies = {point.name: partial(body, **values)}
            [result] = run_plan(bodies, own_plan, lambda text: show(f"{heading}: {text}"), gpus)
        except Exception as error:
            # Keep only text, since the exception's frames would hold on to their GPU memory.
            return replace(point, error=encodable(_error_text(error)))
        return replace(point, result=result)

    points: list[Point] = []
    with progress_line(quiet) as show:
        try:
            for point, values in planned:
                points.append(measure(point, values, show))
                if (result := points[-1].result) and result.stopped == "interrupt":
                    raise KeyboardInterrupt  # the repeat caught it, to keep its finished runs
        except KeyboardInterrupt:
            if not points:
                raise
            return sweep_of(points, label, len(planned))
    return sweep_of(points, label)


def _error_text(error: Exception) -> str:
    """Describe an error, with the last line of the user's code that led to it."""
    if isinstance(error, GpuEnergyError):
        return str(error)
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not _LIBRARY_FILE.search(frame.filename):
            source = f": {redact_text(frame.line)}" if frame.line else ""
            return f"{text} (line {frame.lineno}{source})"
    return text


def _planned_points(
    over: Mapping[str, Iterable[object]], power_limits_w: Iterable[float] | None
) -> list[tuple[Point, dict[str, object]]]:
    """Return a point for each combination, with the values to pass to the body."""
    if not isinstance(over, Mapping) or not (over or power_limits_w is not None):
        raise GpuEnergyError(
            'Give something to sweep over: values, as in {"batch": [8, 32]}, or power limits.'
        )
    axes = [_as_list(name, values) for name, values in over.items()]
    limits_w: list[float | None] = [None]
    if power_limits_w is not None:
        limits_w = [checked_watts(watts) for watts in _as_list("the power limit", power_limits_w)]
    if math.prod(map(len, axes)) * len(limits_w) > MAX_POINTS:
        raise GpuEnergyError(f"A sweep may have at most {MAX_POINTS} points. Give fewer values.")
    planned: dict[str, tuple[Point, dict[str, object]]] = {}
    for combination, limit_w in itertools.product(itertools.product(*axes), limits_w):
        values = dict(zip(over, combination, strict=True))
        stored = {encodable(str(key)): _storable(value) for key, value in values.items()}
        parts = [f"{key}={value}" for key, value in stored.items()]
        name = ", ".join(parts if limit_w is None else [*parts, f"{limit_w:g} W"])
        name = unique_name(name, planned)  # two values, such as two models, may print alike
        planned[name] = Point(name=name, values=stored, power_limit_w=limit_w), values
    return list(planned.values())


def _as_list(name: str, values: Iterable[_T]) -> list[_T]:
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    if several and (listed := list(itertools.islice(values, MAX_POINTS + 1))):
        return listed
    raise GpuEnergyError(f"Give a list of one or more values for {name}, not {values!r}.")


def _storable(value: object) -> Value:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real) and math.isfinite(value):
        return int(value) if isinstance(value, Integral) else float(value)
    return encodable(str(getattr(value, "__name__", value)).removeprefix("torch."))


def sweep_of(points: list[Point], label: str = "", planned: int | None = None) -> Sweep:
    """Mark the best of some measured points, and gather their warnings.

    `planned` is given only if the sweep was interrupted. It is how many points it was to have.
    """
    names = short_names(point.name for point in points)
    repeats = {names[point.name]: point.result for point in points if point.result}
    unit = side_by_side.common_unit(repeats.values())
    best = {one.name for one in best_of(trade_offs(points, unit))}
    notices = [StudyWarning.SWEEP_INTERRUPTED(done=len(points), planned=planned)] if planned else []
    failures: dict[str, list[str]] = {}
    for point in points:
        if point.error is not None:
            failures.setdefault(point.error, []).append(names[point.name])
    for error, failed in failures.items():
        shown = units.shortened(error, _MAX_ERROR_LENGTH)
        notices.append(StudyWarning.POINT_FAILED(names=first_few(failed), error=shown))
    notices += side_by_side.side_by_side_notices(
        repeats,
        StudyWarning.POINT_UNITS_DIFFER(),
        limits_vary=any(point.power_limit_w for point in points),
    )
    return Sweep(
        label=label,
        unit=unit,
        simulated=any(result.simulated for result in repeats.values()),
        interrupted=bool(planned),
        points=[replace(point, best=point.name in best) for point in points],
        **to_stored(notices),
    )
