"""`label` and `count`: what a program tells the measurements around it."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from ..errors import GpuEnergyError
from ..system.clock import now_s
from . import marks_file
from .marks import Ids, LabelBlock, Mark, Marks, encodable
from .ownership import receivers
from .queued_work import wait_for_gpu, when_reached
from .worker_marks import files_above

Sync = bool | Literal["events"]
F = TypeVar("F", bound=Callable[..., Any])


class _PhaseStart:
    """The start of a phase, as marked in our recordings and in the files of processes above us."""

    def __init__(self, sync: Sync, paths: list[str], waits: bool) -> None:
        if waits and sync and sync != "events":
            wait_for_gpu()
        self.time_s, self.paths, self.waits = now_s(), paths, waits
        self.marks: list[tuple[Marks, Mark]] = []

    def send(self, line: Callable[..., str], *arguments: object) -> None:
        for path in self.paths:
            marks_file.send(path, line(*arguments))

    def reached(self, time_s: float) -> None:
        for _, mark in self.marks:
            mark.reached_s = time_s
        self.send(marks_file.change_line, "reached", self.time_s, time_s)


class Label:
    """What `label` returns. As a `with` block or a decorator, it ends its phase too."""

    def __init__(self, text: str, sync: Sync) -> None:
        self._text, self._sync = text, sync
        self._pending = self._start()
        """The phase that `label` began, until a `with` block or a decorator takes it over."""
        self._blocks: list[tuple[_PhaseStart, list[tuple[Marks, LabelBlock]]] | None] = []

    def _start(self) -> _PhaseStart | None:
        recordings, paths = receivers(), files_above()
        if not (recordings or paths):
            return None
        waits = not recordings or any(recording.waits_for_gpu for recording in recordings)
        start = _PhaseStart(self._sync, paths, waits)
        start.marks = [(one.marks, one.marks.add(start.time_s, self._text)) for one in recordings]
        start.send(marks_file.label_line, start.time_s, self._text)
        if self._sync == "events":
            when_reached(start.reached)
        return start

    def __enter__(self) -> None:
        # A block takes over the phase that `label` began, if that is in the same recordings.
        start, self._pending = self._pending, None
        if not start or [marks for marks, _ in start.marks] != [one.marks for one in receivers()]:
            start = self._start()
        time_s = now_s()
        blocks = [(marks, marks.hold(mark, time_s)) for marks, mark in start.marks] if start else []
        self._blocks.append((start, blocks) if start else None)
        if start:
            start.send(marks_file.change_line, "hold", start.time_s, time_s)

    def __exit__(self, *_exception: object) -> None:
        if not (entered := self._blocks.pop()):
            return
        start, blocks = entered
        end = _PhaseStart(self._sync, start.paths, start.waits)
        for marks, block in blocks:
            if restored := marks.release(block, end.time_s):
                end.marks.append((marks, restored))
        end.send(marks_file.change_line, "release", start.time_s, end.time_s)
        if self._sync == "events":
            when_reached(end.reached)

    def __call__(self, function: F) -> F:
        # Defining a function starts no phase.
        start, self._pending = self._pending, None
        if start:
            for marks, mark in start.marks:
                marks.withdraw(mark)
            start.send(marks_file.change_line, "withdraw", start.time_s)
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        return cast(F, functools.wraps(function)(_labelled(function, self._text, self._sync)))

    def __bool__(self) -> bool:
        """False, so that `label("a") or work()` goes on to the work."""
        return False

    def _ipython_display_(self) -> None:
        """A cell that ends in a label shows nothing."""


def _labelled(function: Callable[..., Any], text: str, sync: Sync) -> Callable[..., Any]:
    def plain(*arguments: object, **keywords: object) -> Any:
        with Label(text, sync):
            return function(*arguments, **keywords)

    async def coroutine(*arguments: object, **keywords: object) -> Any:
        with Label(text, sync):
            return await function(*arguments, **keywords)

    if inspect.isclass(function):
        raise GpuEnergyError("label() cannot decorate a class. Decorate its methods.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise GpuEnergyError(
            "label() cannot decorate a generator, whose work is done after the call returns. "
            "Put a `with` block inside it."
        )
    return coroutine if inspect.iscoroutinefunction(function) else plain


def _refuse_in_one_graph() -> None:
    """Raise under `torch.compile(fullgraph=True)`, where no Python runs at each call."""
    if (tracer := sys.modules.get("torch._dynamo.symbolic_convert")) is None:
        return
    if getattr(getattr(getattr(tracer, "tls", None), "current_tx", None), "one_graph", False):
        raise GpuEnergyError(
            "gpuenergy's label() and count() cannot run inside torch.compile(fullgraph=True), "
            "since a compiled graph runs no Python. Call them outside the compiled function."
        )


# What `torch.compiler.assume_constant_result` sets: the compiler calls it, and does not trace it.
_refuse_in_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def label(text: str, *, sync: Sync = True) -> Label:
    """Start a phase in the open measurements. It lasts until the next label or the end.

    As a `with` block or a decorator, it restores the earlier label at its end. If a thread or task
    has a measurement of its own, the label goes only to that one and to those around it. A label
    also reaches a `gpuenergy run` around this program, and the measurements of a worker's parent.

    sync: True waits for queued GPU work, unless the measurements say not to. "events" dates the
        label when the GPU reaches it, with no wait. False dates it now.
    """
    _refuse_in_one_graph()
    if isinstance(sync, str) and sync != "events":
        raise GpuEnergyError(f'sync is True, False or "events", and not {sync!r}.')
    return Label(str(text), sync)


def count(amount: float, unit: str = "units") -> None:
    """Count work that was done, as in `count(4096, "tokens")`, to get the energy for each unit.

    The count goes to the same measurements as a `label` here would, and to their current label.
    """
    _refuse_in_one_graph()
    recordings, paths = receivers(), files_above()
    if not (recordings or paths):
        return
    try:
        number = float(amount)
    except Exception:  # each framework has an error of its own for a tensor of several values
        number = math.nan
    unit = unit if type(unit) is str and unit.isascii() else encodable(str(unit))
    counted: Ids = ()
    for path in paths:
        if marks_file.send(path, marks_file.count_line(number, unit, now_s(), counted)):
            counted += marks_file.ids_of(path)
    for recording in recordings:
        if recording.marks.count(number, unit, counted):
            counted += (recording.id,)
