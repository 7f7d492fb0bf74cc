"""A measurement as tracks of a Chrome trace, alone or added to a `torch.profiler` trace."""

import gzip
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from ..errors import GpuEnergyError
from ..results.phases import figures_in_pieces, spans_of
from ..results.result import GpuResult, Result, unix_start_s
from ..system.files import write_atomically
from ..system.input_limits import within_nesting_limit
from .saving import TRACE_SUFFIX, check_target

_PID = 1 << 23
"""The process id of our tracks. It is above every real one on Linux."""
_TRACKS = {
    "corrected_w": ("power", "W"),
    "raw_w": ("raw readings", "W"),
    "enforced_limit_w": ("power limit", "W"),
    "sm_clock_mhz": ("SM clock", "MHz"),
    "memory_clock_mhz": ("memory clock", "MHz"),
    "utilization_pct": ("utilisation", "%"),
    "temperature_c": ("temperature", "°C"),
}
_BATCH = 4096

Event = dict[str, Any]


class Profiler(Protocol):
    """A finished `torch.profiler.profile`."""

    def export_chrome_trace(self, path: str, /) -> object: ...


class _Timed(msgspec.Struct):
    ts: float | None = None
    ph: str = ""


class _Document(msgspec.Struct, rename="camel"):
    trace_events: list[msgspec.Raw]
    base_time_nanoseconds: int = 0
    """Kineto counts its microseconds from this moment of the wall clock."""


def save_trace(
    result: Result, path: Path, profiler: Profiler | str | os.PathLike[str] | None
) -> None:
    """Write the trace whole, or leave the file as it was."""
    check_target(path, (".json", TRACE_SUFFIX))
    write_atomically(path, alone(result) if profiler is None else _added_to(result, profiler))


def alone(result: Result) -> Iterator[bytes]:
    """Return a trace of the measurement alone, in pieces, with times from its start."""
    return _document({"displayTimeUnit": "ms"}, _events(result, 0.0))


def _added_to(result: Result, profiler: Profiler | str | os.PathLike[str]) -> Iterator[bytes]:
    """Return a profiler's trace with our tracks added, on the profiler's clock."""
    name, text = _read(profiler)
    try:
        others = msgspec.json.decode(within_nesting_limit(text), type=dict[str, msgspec.Raw])
        document = msgspec.json.decode(text, type=_Document)
        events = (msgspec.json.decode(event, type=_Timed) for event in document.trace_events)
        times_us = [event.ts for event in events if event.ph == "X" and event.ts is not None]
    except msgspec.DecodeError as error:
        raise GpuEnergyError(f"{name} is not a trace from torch.profiler: {error}.") from None
    if (start_s := unix_start_s(result)) is None:
        raise GpuEnergyError("This measurement does not say when it began, so it has no clock.")
    start_us = (start_s - document.base_time_nanoseconds / 1e9) * 1e6
    end_us = start_us + result.duration_s * 1e6
    if not times_us or min(times_us) > end_us or max(times_us) < start_us:
        raise GpuEnergyError(
            f"{name} has no events from the time of this measurement. Run the profiler inside "
            "the measured block, on the same host."
        )
    del others["traceEvents"]
    return _document(others, itertools.chain(document.trace_events, _events(result, start_us)))


def _read(profiler: Profiler | str | os.PathLike[str]) -> tuple[str, bytes]:
    """Return a name for messages, and the JSON of a profiler or of its exported file."""
    if not isinstance(profiler, str | os.PathLike):
        with tempfile.TemporaryDirectory() as directory:
            try:
                profiler.export_chrome_trace(path := os.path.join(directory, "trace.json"))
            except (RuntimeError, AssertionError, AttributeError) as error:
                raise GpuEnergyError(
                    f"The profiler gave no trace: {error}. It must have ended. If it has been "
                    "exported already, give that file's path instead."
                ) from None
            return "The profiler's trace", _read(path)[1]
    name = os.fspath(profiler)
    try:
        with (gzip.open if name.endswith(".gz") else open)(name, "rb") as file:
            return name, file.read()
    except (OSError, EOFError) as error:
        raise GpuEnergyError(f"Cannot read {name}: {error}.") from None


def _document(others: dict[str, Any], events: Iterator[Event | msgspec.Raw]) -> Iterator[bytes]:
    yield b'{"traceEvents":['
    separator = b""
    while batch := list(itertools.islice(events, _BATCH)):
        yield separator + msgspec.json.encode(batch)[1:-1]
        separator = b",\n"
    yield b"]," + msgspec.json.encode(others)[1:] if others else b"]}"


def _events(result: Result, start_us: float) -> Iterator[Event]:
    simulated = "SIMULATED " if result.simulated else ""
    yield _name_event("process_name", 0, f"{simulated}GPU energy {result.label}".strip())
    yield _name_event("thread_name", 0, "Measurement")
    whole = {name: getattr(result, name) for name in ("energy_j", "uncertainty_j", "complete")}
    yield _slice(result.label or "measurement", 0, start_us, result.duration_s, whole)
    yield from _phases(result, start_us)
    for gpu in result.gpus:
        yield from _counters(gpu, start_us, simulated)


def _name_event(what: str, row: int, name: str) -> Event:
    return {"ph": "M", "name": what, "pid": _PID, "tid": _PID + row, "args": {"name": name}}


def _slice(name: str, row: int, start_us: float, duration_s: float, figures: Event) -> Event:
    # Whole microseconds, so that rounding makes no slice overlap the next.
    first_us, last_us = round(start_us), round(start_us + duration_s * 1e6)
    where = {"pid": _PID, "tid": _PID + row, "ts": first_us, "dur": last_us - first_us}
    return {"ph": "X", "cat": "gpuenergy", "name": name, **where, "args": figures}


def _phases(result: Result, start_us: float) -> Iterator[Event]:
    """Yield a slice for each phase. Phases that overlap go in separate rows."""
    spans, free_from_s = spans_of(result.phases), list[float]()
    for places, figures in figures_in_pieces(result.phases):
        for at, place in enumerate(places.tolist()):
            start_s, end_s = spans.windows_s[place].tolist()
            row = next((n for n, s in enumerate(free_from_s) if s <= start_s), len(free_from_s))
            if row == len(free_from_s):
                yield _name_event("thread_name", row + 1, "Phases")
            free_from_s[row : row + 1] = [end_s]
            own = {n: float(figures[n][at]) for n in ("energy_j", "uncertainty_j", "mean_power_w")}
            name = spans.labels[spans.numbers[place]] or "(unnamed)"
            yield _slice(name, row + 1, start_us + start_s * 1e6, end_s - start_s, own)


def _counters(gpu: GpuResult, start_us: float, simulated: str) -> Iterator[Event]:
    """Yield each change of each track. A counter cannot show "unknown", so an extra track does."""
    series = gpu.series
    tracks = {names: getattr(series, column) for column, names in _TRACKS.items()}
    tracks["raw readings", "W"] = np.where(series.is_reading == 0, np.nan, series.raw_w)
    if (missing := np.isnan(series.corrected_w)).any():
        tracks["power is unknown", "flag"] = missing.astype(float)
    for (title, unit), values in tracks.items():
        known = ~np.isnan(values)
        time_s, values = series.time_s[known], values[known].round(1)
        changed = np.diff(values, prepend=np.nan) != 0
        changed[-1:] = True
        head = {"ph": "C", "name": f"{simulated}{gpu.known_as} {title}", "pid": _PID}
        for at_s, value in zip(time_s[changed].tolist(), values[changed].tolist(), strict=True):
            yield {**head, "ts": round(start_us + at_s * 1e6), "args": {unit: value}}
