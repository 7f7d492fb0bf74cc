"""Running totals of a watch's GPUs, kept up to date from the sampler's files."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...analysis.cpu_energy import HostEnergy
from ...analysis.result import GpuResult
from ...analysis.running_total import RunningTotal
from ...analysis.trace import Trace
from ...calibration.learning import counter_evidence
from ...calibration.learnt_sensors import recall
from ...estimate.arrays import Floats, running_total
from ...estimate.counter_check import CounterEvidence
from ...estimate.fit_blocks import MAX_BLOCKS
from ...notices import Notice
from ...sampling.client import SpoolIndex
from ..counted_gpus import count_gpus
from ..cpu_reader import CpuReader
from ..trace_reader import TraceReader
from ..watch import WatchAddress
from .messages import SoFar

_HISTORY_S = 1.0
"""Read before a stretch, besides the history that every reader takes."""
_SETTLED_AFTER_S = 1.5
"""Or after the sensor's own settling time, which the fit at the end reaches back."""
_SHORTEST_STRETCH_S, _LONGEST_STRETCH_S = 3.0, 10.0
_SILENT_S = 3.0
"""A GPU that gives no reading for this long has a gap, and holds the others up no longer."""
_CURVE_S = 10.0
_POWER_OVER_S = 0.2
_LEAST_S = 1e-6


class RunningBoard:
    """One GPU. Times are seconds from the watch's start.

    Its total has a settled part, which grows from one read of the counter to the next so that the
    counter can check it, and a provisional part, which is worked out anew each time.
    """

    def __init__(self, index: SpoolIndex, address: WatchAddress, uuid: str) -> None:
        self._index, self._address, self.uuid = index, address, uuid
        self._settled = self.total = RunningTotal(counter_evidence=self._learnt_of_counter())
        self.latest: GpuResult | None = None
        """The figures of the latest stretch alone."""
        self._curve = np.zeros((3, 1))
        """Recent times, and at each the energy and the time known so far."""

    def _learnt_of_counter(self) -> CounterEvidence:
        name = next(board.name for board in self._address.boards if board.uuid == self.uuid)
        for source in self._address.sensors.get(self.uuid, ()):
            return counter_evidence(recall(name, self._index.hello["driver_version"], source))
        return CounterEvidence()

    def read(self, now_s: float) -> Trace:
        """The readings that the unsettled part needs."""
        start_s = self._address.start_s
        from_s = start_s + max(self._settled.until_s - _HISTORY_S, 0.0)
        # Of the older events only the last of each kind still holds, and a week has many.
        events = self._index.gpu_events[self.uuid]
        older = {event["kind"]: event for event in events if event["time_s"] < from_s}
        events[:] = [one for one in events if one["time_s"] >= from_s or one is older[one["kind"]]]
        reader = TraceReader(self._index, self.uuid, self._address.sensors, from_s)
        return reader.read(start_s + now_s).counted_from(start_s)

    def advance(self, trace: Trace, until_s: float, is_end: bool) -> None:
        kept = int(np.searchsorted(self._curve[0], self.total.until_s - _CURVE_S))
        self._curve = self._curve[:, max(kept - 1, 0) :]
        earliest_s = self._settled.until_s + _SHORTEST_STRETCH_S
        margin_s = max([_SETTLED_AFTER_S, *(one.profile.settle_s for one in trace.channels)])
        latest_s, reads_s = until_s - margin_s, trace.counter.time_s
        reads_s = reads_s[(earliest_s < reads_s) & (reads_s < latest_s)]
        if len(reads_s) or latest_s > self._settled.until_s + _LONGEST_STRETCH_S:
            cut_s = float(reads_s[-1]) if len(reads_s) else latest_s
            # A slow sensor is fitted throughout, so a stretch that was not would not join up.
            slow = any(channel.profile.slow for channel in trace.channels)
            self._settled = self._extended(trace, cut_s, fit=slow or not self._settled.until_s)
        if until_s > self._settled.until_s + _LEAST_S:
            self.total = self._extended(trace, until_s, fit=is_end, is_end=is_end)

    def _extended(
        self, trace: Trace, until_s: float, *, fit: bool, is_end: bool = False
    ) -> RunningTotal:
        """The settled part and one more stretch."""
        settled, total = self._settled, replace(self._settled)
        self.latest, estimate = total.advance(
            trace, until_s, is_end=is_end, max_blocks=MAX_BLOCKS if fit else 0
        )
        known_s = estimate.spans_s * ~np.isnan(estimate.corrected_w)
        stretch = [
            estimate.nodes_s,
            running_total(estimate.pieces_j, settled.energy_j or 0.0),
            running_total(known_s, settled.known_s),
        ]
        self._curve = np.hstack([self._curve[:, self._curve[0] < settled.until_s], stretch])
        return total

    def at(self, times_s: Floats | Sequence[float]) -> tuple[Floats, Floats]:
        """The energy up to each of some recent times, and how much of that time is known."""
        nodes_s, energy_j, known_s = self._curve
        return np.interp(times_s, nodes_s, energy_j), np.interp(times_s, nodes_s, known_s)

    @property
    def power_w(self) -> float:
        until_s = self.total.until_s
        (energy_j,), (known_s,) = np.diff(self.at([until_s - _POWER_OVER_S, until_s]))
        return float(energy_j / known_s) if known_s > 0 else math.nan


class RunningBoards:
    """A watch's GPUs, from any process. One that is not wanted costs nothing until it is."""

    def __init__(self, address: WatchAddress) -> None:
        self.address, self.index = address, SpoolIndex(address.directory)
        self._news = self.index.follow(address.key)
        self.index.refresh()
        self.boards = {b.uuid: RunningBoard(self.index, address, b.uuid) for b in address.boards}
        self.until_s = 0.0
        """How much of the watch has been added up."""
        self._cpus: CpuReader | None = None

    def host_energy(self, ended: bool) -> HostEnergy:
        """The CPUs' figures, for as much of the watch."""
        self._cpus = self._cpus or CpuReader(self.index, self.address.start_s)
        until_s = self.address.start_s + self.until_s
        return self._cpus.read(math.inf, until_s) if ended else self._cpus.read(until_s)

    def ours(self) -> list[str]:
        """The UUIDs of the GPUs that this program has been seen on."""
        self.index.refresh()
        if self._news.settled:
            return [uuid for uuid, seen in self._news.event["owners"].items() if seen["ours"]]
        return list(self._news.event.get("uuids", ()))

    def counted(self) -> list[RunningBoard]:
        """Those that a measurement would count if it ended now."""
        ours = self.ours()
        uuids = ours if ours and not self.address.chosen else self.boards
        return [self.boards[uuid] for uuid in uuids]

    def strangers(self) -> dict[str, list[Notice]]:
        """Warnings of other processes on each GPU, which the sampler names only at the end."""
        boards, owners = self.address.boards, self._news.event.get("owners", {})
        return count_gpus(boards, len(boards), owners, self.address.chosen).strangers

    def advance(
        self, boards: Sequence[RunningBoard], now_s: float, end_s: float | None = None
    ) -> None:
        """Add what all these GPUs have shown by now, or else finish at the watch's end."""
        elapsed_s = now_s - self.address.start_s
        traces = [board.read(elapsed_s) for board in boards]
        if end_s is None:
            until_s = min((_shown_until_s(trace, elapsed_s) for trace in traces), default=0.0)
        else:
            until_s = end_s - self.address.start_s
        if until_s > self.until_s or end_s is not None:
            for board, trace in zip(boards, traces, strict=True):
                board.advance(trace, until_s, is_end=end_s is not None)
            self.until_s = until_s

    def so_far(self, boards: Sequence[RunningBoard], now_s: float) -> SoFar:
        if not self.until_s:
            return nothing_yet(self.address, now_s)
        totals = {board.uuid: board.total for board in boards}
        return SoFar(
            self.until_s,
            {uuid: math.nan if t.energy_j is None else t.energy_j for uuid, t in totals.items()},
            {board.uuid: board.power_w for board in boards},
            all(total.board is not None and total.board.complete for total in totals.values()),
            now_s,
        )


def nothing_yet(address: WatchAddress, now_s: float) -> SoFar:
    """No time has used no energy, on the GPUs that report any."""
    return SoFar(0.0, dict.fromkeys(address.sensors, 0.0), {}, bool(address.sensors), now_s)


def _shown_until_s(trace: Trace, now_s: float) -> float:
    """The newest time whose power the sensor has shown."""
    for channel in trace.channels:
        if len(time_s := channel.power.time_s):
            return max(float(time_s[-1]) - max(channel.profile.mean_lag_s, 0), now_s - _SILENT_S)
    return now_s - _SILENT_S if trace.channels else now_s
