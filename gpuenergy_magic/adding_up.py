"""`total`: finding the ranks and attempts in results and files, one at a time, to add them up."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import chain
from pathlib import Path
from types import GenericAlias
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np

from .errors import GpuEnergyError
from .formats import measurement_json, run_log_reader
from .formats.logs.inputs import LoadOptions
from .formats.text_file import open_text
from .loading import read_file
from .measurement import Measurement, result_of
from .recording.marks import encodable
from .results.counts import per_unit
from .results.result import GpuResult, Result, Series, unix_start_s
from .studies.repeat_report import Repeated
from .studies.total import Total, total_of

Addable = Measurement | Repeated | Total | str | os.PathLike[str]

_MEASUREMENT_START = msgspec.json.encode(
    {"format": measurement_json.FORMAT, "version": measurement_json.VERSION}
).replace(b"}", b",")
"""The first bytes of a measurement's JSON, if we saved it and nobody has edited it."""


def total(
    results: Addable | Iterable[Addable], *more: Addable, label: str = "", per: str | None = None
) -> Total:
    """Add up ranks, nodes and attempts. Each board's time counts once, even where they overlap.

    results: measurements, repeats and totals, or the paths of those, of run logs and of power logs.
    label: a name for the total. By default, the one that all of them have.
    per: the unit that figures are per, if several were counted.
    """
    given: Iterable[object] = [results]
    if isinstance(results, Iterable) and not isinstance(results, str | bytes):
        given = results.values() if isinstance(results, Mapping) else results
    found = _results_in(chain(given, more))
    if per is not None:
        found = (per_unit(result, per) for result in found)
    added = total_of(found, encodable(str(label)))
    if per is not None and per not in added.counts:
        counted = " and ".join(added.counts) or "no work"
        raise GpuEnergyError(f"There is no total per {per}, since these counted {counted}.")
    return added


class _UnfinishedLog(NamedTuple):
    """What is needed to read a run log again. Its result would take too much memory to keep."""

    path: Path
    end_s: float
    id: str | None
    attempt_ids: list[str | None]

    @classmethod
    def of(cls, log: Result, path: Path) -> "_UnfinishedLog":
        end_s = max((unix_start_s(one) or 0.0) + one.duration_s for one in log.attempts)
        return cls(path, end_s, log.id, [one.id for one in log.attempts])


def _results_in(items: Iterable[object]) -> Iterator[Result]:
    """Yield the result of each item, or of each of its runs or parts."""
    unfinished: list[_UnfinishedLog] = []
    for position, item in enumerate(items, 1):
        name = f"Item {position}"
        if isinstance(item, str | os.PathLike):
            name, path = str(item), Path(item)
            item = _load(path)
            if isinstance(item, Result) and not item.complete and _is_run_log(item, path):
                unfinished.append(_UnfinishedLog.of(item, path))
                continue
        if isinstance(item, Result):
            yield item
        elif isinstance(item, Measurement):
            yield result_of(item)
        elif isinstance(item, Repeated | Total):
            yield from map(result_of, item.runs if isinstance(item, Repeated) else item.parts)
        else:
            raise GpuEnergyError(
                f"{name} is of type {type(item).__name__}. Add up measurements, run logs, repeats "
                "or totals."
            )
    if unfinished:
        yield from _read_together(unfinished)


def _is_run_log(result: Result, path: Path) -> bool:
    if not result.attempts or not path.is_file():  # a pipe cannot be read again
        return False
    with open_text(path) as text:
        return run_log_reader.is_run_log(text)


def _read_together(logs: list[_UnfinishedLog]) -> Iterator[Result]:
    """Read logs as one. They may be pieces of a rotated log, which need each other's lines."""
    lines = run_log_reader.Lines()
    for log in sorted(logs, key=lambda log: log.end_s):
        with open_text(log.path) as text:
            lines.add(text)
    attempts = {one.id: one for one in lines.attempts(str(logs[0].path))}
    for log in logs:
        if own := [attempts[one] for one in log.attempt_ids if one in attempts]:
            yield Result(duration_s=0.0, id=log.id, attempts=own)


def _load(path: Path) -> object:
    # Try the fast reader first. If it fails, the full reader either succeeds or names the cause.
    with suppress(OSError, ValueError, KeyError, RecursionError, msgspec.DecodeError):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                if file.read(len(_MEASUREMENT_START)) == _MEASUREMENT_START:
                    file.seek(0)
                    return _decode_without_readings(file.read())
    return read_file(path, LoadOptions())


class _PhaseTimes(TypedDict):
    label: str
    start_s: float
    end_s: float


class _CorrectedPower(msgspec.Struct):
    time_s: list[float]
    corrected_w: list[float | None]


def _as_typed_dict(kind: Any, skipped: str = "", **types: Any) -> Any:
    """Return a type that reads a dataclass's fields as plain JSON, or as the `types` given."""
    members = {field.name: Any for field in fields(kind) if field.name != skipped} | types
    return TypedDict(kind.__name__, members, total=False)  # type: ignore[operator]


_BriefGpus = GenericAlias(list, _as_typed_dict(GpuResult, "trace", series=_CorrectedPower))
_BriefResult = _as_typed_dict(
    Result, phases=list[_PhaseTimes], gpus=_BriefGpus, warnings=Any, warning_codes=Any
)


def _decode_without_readings(content: bytes) -> Result:
    """Return a saved measurement with only its corrected power. Other series are slow to parse."""
    document = msgspec.json.decode(content, type=_BriefResult)
    if document.get("phases") and not document.get("by_label"):
        raise ValueError("the labels' figures must be worked out from the phases")
    for gpu in document["gpus"]:
        power = gpu["series"]
        gpu["series"] = Series.of_power(*np.array([power.time_s, power.corrected_w], float))
    return measurement_json.result_from(document)
