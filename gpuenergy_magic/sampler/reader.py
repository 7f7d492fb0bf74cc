"""Turning a sampler's files into traces, a piece at a time so that memory stays bounded."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, rows_at
from ..devices.protocol import COUNTER_TICK_S, Pace, Source
from ..estimate.status_log import COLUMNS
from ..estimate.step_fit import MAX_BLOCKS
from ..results.cpu_energy import HostEnergy, ZoneTotal, host_energy
from ..results.trace import Trace, TraceBuilder
from ..sensors.power_log import DEFAULT_MAX_POINTS, MIN_GAP_S
from ..sensors.profile import SensorProfile
from ..sensors.profile_store import choose_profile
from .index import SpoolIndex
from .messages import GpuEvent, Limit, Lost
from .spool import OLDER, stream_path, zone_id

HISTORY_S = 2.5
"""Power is read from this long before a start, for a slow sensor's fit and the idle level."""
_LEAST_STATUS_ROWS = 250
_PIECE_RECORDS = 1 << 16
_LONG_S = 3600.0
"""Traces longer than this are read on several threads."""
_THREADS = 2
_POWER = np.dtype([("time_s", "<f8"), ("values", "<f4")])
_LAYOUTS = {
    "status": np.dtype([("time_s", "<f8"), ("values", "<f4", len(COLUMNS))]),
    "counter": np.dtype([("time_s", "<f8"), ("values", "<f8", 2)]),
    "zone": np.dtype([("time_s", "<f8"), ("values", "<f8", 2)]),
}
_OLDER_COLUMNS = {"status": 1 + len(COLUMNS), "counter": 3, "zone": 4}
_OLDER_POWER_COLUMNS = 8
"""As in `PowerLog.rows`."""
_MISSING_S = 4
"""The column of missing seconds in a thinned piece of power."""


def layout_of(name: str) -> "np.dtype[Any]":
    """Return the type of a record in the file of a stream's newer readings."""
    return _LAYOUTS.get(name, _POWER)


def read_older(path: str, name: str) -> Floats:
    """Return the rows that `thinning` has made of a stream. The first column is the time."""
    columns = _OLDER_COLUMNS.get(name, _OLDER_POWER_COLUMNS)
    with suppress(FileNotFoundError), open(path + OLDER, "rb") as file:
        return np.frombuffer(file.read()).reshape(-1, columns)
    return np.empty((0, columns))


class Piece(NamedTuple):
    time_s: Floats
    values: Floats
    thinned: bool = False
    """Its rows are those of `read_older`."""


class Stream:
    """Reads one kind of readings in order. Its position is a time, so it survives thinning."""

    def __init__(self, directory: str, uuid: str, name: str, from_s: float) -> None:
        self._path, self._name = stream_path(directory, uuid, name), name
        self._from_s, self._read_s = from_s, math.nextafter(from_s, -math.inf)

    def read_until(self, until_s: float) -> Iterator[Piece]:
        """Yield the readings since the last call. A thinned piece ends a row after `until_s`."""
        # Opened before the older file, which always reaches at least to this one's start.
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return
        layout = layout_of(self._name)
        size = layout.itemsize

        def read(first: int, count: int) -> NDArray[Any]:
            return np.frombuffer(os.pread(descriptor, count * size, first * size), layout)

        def time_of(number: int) -> float:
            return float(read(number, 1)["time_s"][0])

        try:
            numbers = range(os.fstat(descriptor).st_size // size)
            first = bisect_right(numbers, self._read_s, key=time_of)
            if not first and (piece := self._read_older(until_s)):
                yield piece
                first = bisect_right(numbers, self._read_s, key=time_of)
            stop = bisect_right(numbers, until_s, first, key=time_of)
            for begin in range(first, stop, _PIECE_RECORDS):
                records = read(begin, min(_PIECE_RECORDS, stop - begin))
                self._read_s = float(records["time_s"][-1])
                yield Piece(records["time_s"].copy(), records["values"].astype(float))
        finally:
            os.close(descriptor)

    def _read_older(self, until_s: float) -> Piece | None:
        rows = read_older(self._path, self._name)
        first, last = np.searchsorted(rows[:, 0], [self._read_s, until_s], "right")
        if first == len(rows) or until_s <= self._read_s:
            return None
        # The row before our position is needed for its running totals, or at first as history.
        if self._name not in ("status", "counter") or self._read_s < self._from_s:
            first = max(first - 1, 0)
        rows = rows[first : last + 1].copy()
        self._read_s = float(rows[-1, 0])
        return Piece(rows[:, 0], rows[:, 1:], thinned=True)


class TraceReader:
    """Follows one GPU's files from a start. `read` may be called again as they grow.

    `windows_s`, `max_blocks` and `max_points` are as for `TraceBuilder`.
    """

    def __init__(
        self,
        index: SpoolIndex,
        uuid: str,
        sensors: Mapping[str, Mapping[Source, SensorProfile]],
        start_s: float,
        windows_s: Floats | None = None,
        max_blocks: int = MAX_BLOCKS,
        max_points: int = DEFAULT_MAX_POINTS,
    ) -> None:
        self._index, self._uuid, self.start_s = index, uuid, start_s
        board = next(board for board in index.hello.boards if board.uuid == uuid)
        self._name, self._nvml_index = board.name, board.index
        self._last_event: GpuEvent | None = None
        self._builder = TraceBuilder(
            uuid,
            self._name,
            windows_s=windows_s,
            status_interval_s=Pace.status_s,
            max_blocks=max_blocks,
            max_points=max_points,
            max_status_rows=max(max_points // 4, _LEAST_STATUS_ROWS),
        )
        self._status = Stream(index.directory, uuid, "status", start_s - Pace.status_s)
        self._counter = Stream(index.directory, uuid, "counter", start_s - 2 * COUNTER_TICK_S)
        self._power: dict[Source, Stream] = {}
        for source, profile in sensors.get(uuid, {}).items():
            self._follow(source, profile)

    def _follow(self, source: Source, profile: SensorProfile) -> None:
        poll_s = profile.period_s if source == "buffer" else Pace.poll_s
        self._builder.open_channel(source, profile, poll_s)
        from_s = self.start_s - HISTORY_S
        self._power[source] = Stream(self._index.directory, self._uuid, source, from_s)

    def read(self, until_s: float) -> Trace:
        """Return the trace from the start until a time."""
        builder, index = self._builder, self._index
        if not self._power:  # the GPU had no power at the start, but may have now
            for source in index.hello.sources.get(self._uuid, ()):
                profile = choose_profile(self._name, source, index.hello.driver_version)
                self._follow(source, profile)
        self._read_events(until_s)
        for source, stream in self._power.items():
            for piece in stream.read_until(until_s):
                self._add_power(source, piece)
        for time_s, values, thinned in self._status.read_until(until_s):
            builder.add_status(time_s, values, thinned=thinned)
        for time_s, values, _ in self._counter.read_until(until_s):
            builder.add_counter(np.column_stack([time_s, values]))
        return replace(builder.build(), nvml_index=self._nvml_index)

    def _add_power(self, source: Source, piece: Piece) -> None:
        time_s, values, thinned = piece
        gaps = np.diff(values[:, _MISSING_S]) > 0 if thinned else np.diff(time_s) > MIN_GAP_S
        # Readings from before the sampler's last rest are dropped, so that the rest is no gap.
        rests = np.flatnonzero(gaps & (time_s[:-1] < self.start_s))
        first = rests[-1] + 1 if len(rests) else 0
        if thinned:
            self._builder.add_thinned_power(source, np.column_stack([time_s, values])[first:].T)
        else:
            self._builder.add_power(source, time_s[first:], values[first:])

    def _read_events(self, until_s: float) -> None:
        events, last = self._index.gpu_events[self._uuid], self._last_event
        first = bisect_right(events, last.time_s, key=lambda one: one.time_s) if last else 0
        for event in events[first:]:
            if event.time_s > until_s:
                break
            self._last_event = event
            if isinstance(event, Limit):
                self._builder.add_limit(event.time_s, event.state)
            elif isinstance(event, Lost):
                self._builder.add_loss(event.time_s, event.message)
            elif event.time_s >= self.start_s:
                self._builder.add_stand_in(event.time_s, event.uncertainty_j)


def read_traces(readers: Sequence[TraceReader], until_s: float) -> Iterator[Trace]:
    """Return each reader's trace, in order. Long ones are read in parallel: numpy frees the GIL."""
    if len(readers) > 1 and until_s - readers[0].start_s > _LONG_S:
        try:
            from concurrent.futures import ThreadPoolExecutor

            pool = ThreadPoolExecutor(_THREADS)
            traces = pool.map(lambda reader: reader.read(until_s), readers)
            pool.shutdown(wait=False)
            return traces
        except RuntimeError:  # an atexit handler may start no thread
            pass
    return (reader.read(until_s) for reader in readers)


_CPU_HISTORY_S = 0.5
"""Enough to hold the reading before a start, if the sampler was at work then."""
_STEP_S = 20.0
"""No CPU counter can wrap all the way round in this time."""


def _as_read(time_s: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Turn a CPU zone's thinned rows back into times and counter values. NaN is unknown."""
    unwrapped_j, unknown_s, range_j = values.T
    has_unknown = np.diff(unknown_s) > 0
    unknown_at_s = (time_s[:-1] + np.diff(time_s) / 2)[has_unknown]
    steps_s = np.union1d(time_s, np.append(np.arange(time_s[0], time_s[-1], _STEP_S), unknown_at_s))
    counter_j = np.interp(steps_s, time_s, unwrapped_j)
    row_of_step = rows_at(time_s, steps_s)
    counter_j[np.append(has_unknown, False)[row_of_step] & ~np.isin(steps_s, time_s)] = np.nan
    return steps_s, counter_j % range_j[0] if range_j[0] else counter_j


class CpuReader:
    """Follows every zone's file from a start, in bounded memory."""

    def __init__(self, index: SpoolIndex, start_s: float) -> None:
        self._problem = index.hello.zone_problem
        zones = index.hello.zones
        self._totals = [ZoneTotal(zone, start_s) for zone in zones]
        self._streams = [
            Stream(index.directory, zone_id(zone), "zone", start_s - _CPU_HISTORY_S)
            for zone in zones
        ]

    def read(self, until_s: float, end_s: float | None = None) -> HostEnergy:
        """Return the figures from the start until `until_s`, or until an earlier `end_s`.

        It may be called again with a later time, until it has been given an end.
        """
        end_s = until_s if end_s is None else end_s
        for total, stream in zip(self._totals, self._streams, strict=True):
            for time_s, values, thinned in stream.read_until(until_s):
                readings = _as_read(time_s, values) if thinned else (time_s, values[:, 0])
                total.add(*readings, end_s)
        return host_energy([total.result(end_s) for total in self._totals], self._problem)
