"""Turning a sampler's files into traces, a piece at a time so that memory stays bounded."""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..estimate.arrays import Floats
from ..estimate.counter import CounterLog
from ..estimate.samples import DEFAULT_MAX_POINTS, MIN_GAP_S, PowerReducer
from ..estimate.status import COLUMNS, StatusReducer
from ..nvml import LimitState
from ..sensor import SensorProfile
from ..trace import Trace
from .client import SpoolIndex
from .reader import Pace
from .spool import stream_path

HISTORY_S = 2.5
_PIECE_RECORDS = 1 << 16
_LONG_S, _THREADS = 3600.0, 2
_LAYOUTS = {
    "power": np.dtype([("time_s", "<f8"), ("values", "<f4")]),
    "status": np.dtype([("time_s", "<f8"), ("values", "<f4", len(COLUMNS))]),
    "counter": np.dtype([("time_s", "<f8"), ("values", "<f8", 2)]),
}


class _Stream:
    """A place in one file of records that are in order of time."""

    def __init__(self, directory: str, uuid: str, name: str, from_s: float) -> None:
        self._path, self._layout = stream_path(directory, uuid, name), _LAYOUTS[name]
        self._from_s = from_s
        self._position: int | None = None

    def read_until(self, until_s: float) -> Iterator[tuple[Floats, Floats]]:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return
        size = self._layout.itemsize

        def read(first: int, count: int) -> NDArray[Any]:
            return np.frombuffer(os.pread(descriptor, count * size, first * size), self._layout)

        def find(time_s: float) -> int:
            return bisect_left(numbers, time_s, key=lambda number: read(number, 1)["time_s"][0])

        try:
            numbers = range(os.fstat(descriptor).st_size // size)
            first = find(self._from_s) if self._position is None else self._position
            stop = find(until_s)
            self._position = max(first, stop)
            for begin in range(first, stop, _PIECE_RECORDS):
                records = read(begin, min(_PIECE_RECORDS, stop - begin))
                yield records["time_s"].copy(), records["values"].astype(float)
        finally:
            os.close(descriptor)


class TraceReader:
    """Follows one GPU's files from a start. `read` may be called again as they grow."""

    def __init__(
        self,
        index: SpoolIndex,
        uuid: str,
        profile: SensorProfile | None,
        start_s: float,
        keep_s: Floats | None = None,
        max_points: int = DEFAULT_MAX_POINTS,
    ) -> None:
        self._index, self._profile, self.start_s = index, profile, start_s
        self._board = next(board for board in index.boards if board.uuid == uuid)
        self._source = index.sources.get(uuid)
        period_s = Pace.poll_s if profile is None else profile.period_s
        self._power = PowerReducer(
            interval_s=period_s if self._source == "buffer" else Pace.poll_s,
            update_s=None if self._source == "buffer" else period_s,
            keep_s=keep_s,
            max_points=max_points,
        )
        self._status = StatusReducer(max(max_points // 4, 250))
        self._counter = np.empty((0, 3))
        history_s = {"power": HISTORY_S, "status": 0.0, "counter": 0.1}
        self._streams = {
            name: _Stream(index.directory, uuid, name, start_s - before_s)
            for name, before_s in history_s.items()
        }

    def read(self, until_s: float) -> Trace:
        for time_s, power_w in self._streams["power"].read_until(until_s):
            # What came before a rest is no history of this window, and the rest is no gap in it.
            rests = np.flatnonzero((np.diff(time_s) > MIN_GAP_S) & (time_s[:-1] < self.start_s))
            first = rests[-1] + 1 if len(rests) else 0
            self._power.add(time_s[first:], power_w[first:])
        for time_s, values in self._streams["status"].read_until(until_s):
            self._status.add(time_s, values)
        for time_s, values in self._streams["counter"].read_until(until_s):
            self._counter = np.vstack([self._counter, np.column_stack([time_s, values])])
        board = self._board
        events = [e for e in self._index.gpu_events[board.uuid] if e["time_s"] <= until_s]
        return Trace(
            uuid=board.uuid,
            name=board.name,
            source=self._source,
            profile=self._profile,
            power=self._power.log(),
            status=self._status.log(),
            counter=CounterLog(*self._counter.T),
            limits=[
                (event["time_s"], LimitState(**{k: event[k] for k in LimitState.__annotations__}))
                for event in events
                if event["kind"] == "limits"
            ],
            shared=bool(board.mig_uuids),
            warnings=self._warnings([e for e in events if e["kind"] == "lost"]),
        )

    def _warnings(self, losses: list[dict[str, Any]]) -> list[str]:
        warnings = [
            f"The GPU stopped answering at {loss['time_s'] - self.start_s:.1f} s. "
            + loss["message"]
            for loss in losses
            if loss["time_s"] >= self.start_s
        ][:3]
        if self._source is None:
            warnings.append(f"{self._board.name} reports no power, so its energy is unknown.")
        if self._board.mig_uuids:
            warnings.append(
                "MIG is on, and only the whole board reports power. The energy includes whatever "
                "ran on its other instances."
            )
        if skew_s := self._index.hello["stamp_skews_s"].get(self._board.uuid):
            warnings.append(
                f"The driver's time stamps were {abs(skew_s) * 1e3:.0f} ms off the host's clock, "
                "and were moved to match it."
            )
        return warnings


def read_traces(readers: Sequence[TraceReader], until_s: float) -> Iterator[Trace]:
    """In order. Hours of several GPUs are read side by side, as numpy lets go of the GIL."""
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
