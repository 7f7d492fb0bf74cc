"""Repeating a body over settings, to find the best trade-offs between time and energy."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import TypeVar

from ...errors import GpuEnergyError
from ...limits.hold import checked_watts
from ...meters.selection import GpuChoice
from ...recording.host import find_host
from ...render import units
from ...render.sheet import Sheet
from ..base import Row, Study
from ..comparisons.compare import common_unit, warnings_by_name
from ..progress import Display, progress_line
from ..repeats import repeat_view
from ..repeats.plan import checked_work, make_plan, refuse_lazy
from ..repeats.repeat import Repeated, run_plan
from . import sweep_view

Value = str | int | float | bool | None
_T = TypeVar("_T")

MAX_POINTS = 1000


@dataclass(frozen=True, kw_only=True, eq=False)
class Point:
    name: str
    values: dict[str, Value]
    """A value that is not a number, such as a dtype, is kept as its text."""
    power_limit_w: float | None = None
    best: bool = False
    """No other point is both faster and cheaper."""
    error: str | None = None
    result: Repeated | None = None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sweep(Study):
    _FORMAT, _TITLE = "gpuenergy-sweep", "GPU energy against time"

    label: str = ""
    unit: str | None
    """Set if every point counted work in this unit. They are then judged for equal work."""
    simulated: bool
    interrupted: bool = False
    warnings: list[str]
    points: list[Point]

    @property
    def best(self) -> list[Point]:
        """The best trade-offs, from the cheapest to the fastest."""
        placed = sweep_view.placed(self.points, self.unit)
        return [one.point for one in sorted(placed, key=lambda one: one.energy_j) if one.point.best]

    def methods(self) -> str:
        return repeat_view.protocol([point.result for point in self.points if point.result])

    def _sheet(self) -> Sheet:
        return sweep_view.sheet(self)

    def _figure(self, ink: str) -> str | None:
        return sweep_view.figure(self, ink)

    def _rows(self) -> list[Row]:
        return sweep_view.rows(self)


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
    per: tuple[float, str] | None = None,
    gpus: GpuChoice = None,
    label: str = "",
    sync: bool = True,
    quiet: bool = False,
) -> Sweep:
    """Repeat `body(**values)` for every combination, as in `sweep(step, {"batch": [8, 32]})`.

    power_limits_w: try each combination at each of these limits. Setting one takes root.
    setup: called with the same values before each point, and not measured.

    The rest are as for `repeat`, and hold for each point. A point that fails is reported among the
    others. An interrupt ends the sweep, which returns its finished points.
    """
    if not callable(body) or not (setup is None or callable(setup)):
        raise GpuEnergyError("sweep() takes functions as its body and its setup.")
    refuse_lazy(body)
    plan, work = make_plan(number, runs, precision, budget_s), checked_work(per)
    settings = _settings({} if over is None else over, power_limits_w)
    gpus = find_host(gpus).choice

    def measure(values: dict[str, object], limit_w: float | None, show: Display) -> Point:
        point = _blank_point(values, limit_w)
        if any(earlier.name == point.name for earlier in points):  # as two models may print alike
            point = replace(point, name=f"{point.name} #{len(points) + 1}")
        heading = f"{len(points) + 1} of {len(settings)}, {point.name}"
        try:
            if setup is not None:
                setup(**values)
            result = run_plan(
                partial(body, **values),
                plan,
                work,
                lambda text: show(f"{heading}: {text}"),
                gpus=gpus,
                label=point.name,
                sync=sync,
                limit_w=limit_w,
            )
        except Exception as error:
            # As text, since the exception's frames would keep their GPU memory.
            kind = "" if isinstance(error, GpuEnergyError) else f"{type(error).__name__}: "
            return replace(point, error=units.shortened(f"{kind}{error}", 500))
        return replace(point, result=result)

    points: list[Point] = []
    interrupted = False
    with progress_line(quiet) as show:
        try:
            for values, limit_w in settings:
                points.append(point := measure(values, limit_w, show))
                if interrupted := bool(point.result and point.result.stopped == "interrupt"):
                    break
        except KeyboardInterrupt:
            if not points:
                raise
            interrupted = True
    return _judged(points, str(label), len(settings) if interrupted else None)


def _settings(
    over: Mapping[str, Iterable[object]], power_limits_w: Iterable[float] | None
) -> list[tuple[dict[str, object], float | None]]:
    if not isinstance(over, Mapping) or not (over or power_limits_w is not None):
        raise GpuEnergyError(
            'Give something to sweep over: values, as in {"batch": [8, 32]}, or power limits.'
        )
    axes = [_listed(name, values) for name, values in over.items()]
    limits_w: list[float | None] = [None]
    if power_limits_w is not None:
        limits_w = [checked_watts(watts) for watts in _listed("the power limit", power_limits_w)]
    if math.prod(map(len, axes)) * len(limits_w) > MAX_POINTS:
        raise GpuEnergyError(f"A sweep may have at most {MAX_POINTS} points. Give fewer values.")
    grid = [dict(zip(over, values, strict=True)) for values in itertools.product(*axes)]
    return list(itertools.product(grid, limits_w))


def _listed(name: str, values: Iterable[_T]) -> list[_T]:
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    if several and (listed := list(itertools.islice(values, MAX_POINTS + 1))):
        return listed
    raise GpuEnergyError(f"Give a list of one or more values for {name}, not {values!r}.")


def _blank_point(values: dict[str, object], limit_w: float | None) -> Point:
    plain = {name: _plain(value) for name, value in values.items()}
    parts = [f"{name}={value}" for name, value in plain.items()]
    parts += [] if limit_w is None else [f"{limit_w:g} W"]
    return Point(name=", ".join(parts), values=plain, power_limit_w=limit_w)


def _plain(value: object) -> Value:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real) and math.isfinite(value):
        return int(value) if isinstance(value, Integral) else float(value)
    return units.shortened(str(getattr(value, "__name__", value)).removeprefix("torch."), 60)


def _judged(points: list[Point], label: str, interrupted_of: int | None) -> Sweep:
    repeats = {point.name: point.result for point in points if point.result}
    unit = common_unit(list(repeats.values()))
    placed = sweep_view.placed(points, unit)
    best = [one.point for one in placed if not any(other.beats(one) for other in placed)]
    failures: dict[str, list[str]] = {}
    for point in points:
        if point.error is not None:
            failures.setdefault(point.error, []).append(point.name)
    warnings = [f"{'; '.join(names)} failed. {error}" for error, names in failures.items()]
    if interrupted_of:
        warnings.insert(0, f"Interrupted after {len(points)} of {interrupted_of} points.")
    if unit is None and any(result.work for result in repeats.values()):
        warnings.append("Not all counted work in one unit, so they are judged for one execution.")
    return Sweep(
        label=label,
        unit=unit,
        simulated=any(result.simulated for result in repeats.values()),
        interrupted=bool(interrupted_of),
        warnings=warnings + warnings_by_name(repeats),
        points=[replace(point, best=point in best) for point in points],
    )
