"""`measure` as a decorator: a fresh measurement around each call, whatever kind of function."""

import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, contextmanager
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar, cast

KEPT_CALLS = 1000
"""A server's memory must not grow with its requests."""

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
M = TypeVar("M")


class MeasuredFunction(Protocol[P, T_co, M]):
    measurements: deque[M]
    """The measurements of the latest calls, in the order that they ended."""

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> T_co: ...

    def __get__(self, instance: object, owner: object = None) -> Any: ...


def measured(function: Callable[P, Any], fresh: Callable[[], M]) -> MeasuredFunction[P, Any, M]:
    """Wrap a function so that each call is measured.

    The wrapper is of the same kind as the function. For a generator or a coroutine, the work is
    then measured, and not just the creation of the object.
    """
    measurements: deque[M] = deque(maxlen=KEPT_CALLS)

    @contextmanager
    def kept() -> Iterator[Any]:
        """Yield a new measurement, and keep it once it has ended, even if the call raises."""
        measurement: Any = fresh()
        try:
            yield measurement
        finally:
            if not measurement._unfinished():
                measurements.append(measurement)

    def plain(*arguments: P.args, **keywords: P.kwargs) -> Any:
        with kept() as measurement, measurement:
            return function(*arguments, **keywords)

    def generator(*arguments: P.args, **keywords: P.kwargs) -> Generator[Any, Any, Any]:
        with kept() as measurement, measurement:
            return (yield from function(*arguments, **keywords))

    async def coroutine(*arguments: P.args, **keywords: P.kwargs) -> Any:
        with kept() as measurement:
            async with measurement:
                return await function(*arguments, **keywords)

    async def stream(*arguments: P.args, **keywords: P.kwargs) -> AsyncIterator[Any]:
        with kept() as measurement:
            async with measurement, aclosing(function(*arguments, **keywords)) as items:
                async for item in items:
                    yield item

    wrapper: Any = plain
    if inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(function):
        wrapper = stream
    # A model's attributes are not copied: they would go stale.
    updated = ["__dict__"] if inspect.isfunction(function) else []
    wrapper = wraps(function, updated=updated)(wrapper)
    wrapper.measurements = measurements
    return cast("MeasuredFunction[P, Any, M]", wrapper)
