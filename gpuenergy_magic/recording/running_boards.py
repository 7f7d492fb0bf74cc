"""Running totals of a measurement's GPUs, kept up to date from the sampler's files."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..arrays import Floats, curve_at, running_total
from ..estimate.step_fit import MAX_BLOCKS
from ..results.cpu_energy import HostEnergy
from ..results.gpu_summary import GpuSummary, figures_of
from ..results.phases import PhaseLayout
from ..results.result import GpuResult, Result, Series
from ..results.running_total import RunningTotal
from ..results.summary import add_gpus
from ..results.trace import Trace
from ..results.usage import PowerLimit
from ..sampler.index import SpoolIndex
from ..sampler.reader import CpuReader, TraceReader
from ..sensors.evidence import CounterEvidence
from ..sensors.profile_store import recall
from .follower_messages import EnergyCurve, Read, SoFar
from .sampling import SpoolAddress
from .selected_gpus import counted_boards

_HISTORY_S = 1.0
"""Read before a segment, besides the history that every `TraceReader` takes."""
_SETTLED_AFTER_S = 1.5
"""Readings settle after this long, or after the sensor's settling time if that is longer."""
_SHORTEST_SEGMENT_S = 3.0
_LONGEST_SEGMENT_S = 10.0
_SILENT_S = 3.0
"""A GPU that gives no reading for this long has a gap, and the others no longer wait for it."""
_CURVE_S = 10.0
"""How far back `RunningBoard.at` reaches."""
_POWER_OVER_S = 0.2
_LEAST_S = 1e-6


class RunningBoard:
    """One GPU's running total. Times are seconds from the measurement's start.

    The total has a settled part and a provisional part, which is computed anew each time. The
    settled part grows in segments that end at reads of the counter, so the counter can check them.
    """

    def __init__(self, index: SpoolIndex, address: SpoolAddress, uuid: str) -> None:
        self._index, self._address, self.uuid = index, address, uuid
        self._settled = self.total = RunningTotal(counter_evidence=self._known_counter_evidence())
        self.latest: GpuResult | None = None
        """The figures of the latest segment alone."""
        self.recent_series: list[Series] = []
        """The series of the latest few segments. Where they overlap, the later one holds."""
        self._curve = np.zeros((3, 1))
        """Recent times, and at each the energy and the time known so far."""

    def _known_counter_evidence(self) -> CounterEvidence:
        name = next(board.name for board in self._address.boards if board.uuid == self.uuid)
        for source in self._address.sensors.get(self.uuid, ()):
            return recall(name, self._index.hello.driver_version, source).counter
        return CounterEvidence()

    def read(self, now_s: float) -> Trace:
        """Return the readings that the provisional part needs."""
        start_s = self._address.start_s
        from_s = start_s + max(self._settled.until_s - _HISTORY_S, 0.0)
        # Of the older events only the last of each kind still holds, and a week has many.
        events = self._index.gpu_events[self.uuid]
        older = {type(event): event for event in events if event.time_s < from_s}
        events[:] = [one for one in events if one.time_s >= from_s or one is older[type(one)]]
        reader = TraceReader(self._index, self.uuid, self._address.sensors, from_s)
        return reader.read(start_s + now_s).counted_from(start_s)

    def skip_to(self, time_s: float) -> None:
        """Start a new total at a time, unless this one has reached it. Older data is never read."""
        if time_s > self.total.until_s:
            evidence = self._settled.counter_evidence
            self._settled = self.total = RunningTotal(until_s=time_s, counter_evidence=evidence)
            self._curve = np.array([[time_s], [0.0], [0.0]])

    def advance(self, trace: Trace, until_s: float) -> None:
        """Bring the total up to a time, and settle one more segment if one is due."""
        self.recent_series = self.recent_series[-1:]
        kept = int(np.searchsorted(self._curve[0], self.total.until_s - _CURVE_S))
        self._curve = self._curve[:, max(kept - 1, 0) :]
        earliest_s = self._settled.until_s + _SHORTEST_SEGMENT_S
        margin_s = max([_SETTLED_AFTER_S, *(one.profile.settle_s for one in trace.channels)])
        latest_s, reads_s = until_s - margin_s, trace.counter.time_s
        reads_s = reads_s[(earliest_s < reads_s) & (reads_s < latest_s)]
        # A slow sensor is fitted throughout, so a segment that was not would not join up.
        slow = any(channel.profile.slow for channel in trace.channels)
        if len(reads_s) or latest_s > self._settled.until_s + _LONGEST_SEGMENT_S:
            cut_s = float(reads_s[-1]) if len(reads_s) else latest_s
            self._settled = self._extended(trace, cut_s, fit=slow or not self._settled.until_s)
        if until_s > self._settled.until_s + _LEAST_S:
            self.total = self._extended(trace, until_s, fit=slow)

    def _extended(self, trace: Trace, until_s: float, *, fit: bool) -> RunningTotal:
        """Return the settled total with one more segment added."""
        settled, total = self._settled, replace(self._settled)
        self.latest, estimate = total.advance(trace, until_s, max_blocks=MAX_BLOCKS if fit else 0)
        series = self.latest.series
        self.recent_series.append(replace(series, time_s=series.time_s + settled.until_s))
        known_s = estimate.spans_s * ~np.isnan(estimate.corrected_w)
        segment = [
            estimate.nodes_s,
            running_total(estimate.pieces_j, settled.energy_j or 0.0),
            running_total(known_s, settled.known_s),
        ]
        self._curve = np.hstack([self._curve[:, self._curve[0] < settled.until_s], segment])
        return total

    def at(self, times_s: Floats | Sequence[float]) -> Floats:
        """Return the energy up to each of some recent times, and how much of that time is known."""
        return curve_at(self._curve, np.array(times_s))[1:]

    def result(self) -> GpuResult:
        """Return the figures so far, with the latest segment's series. Call `advance` first."""
        assert self.latest is not None
        total = self.total
        return replace(
            self.latest,
            **vars(total.usage()),
            source=total.energy_source,
            idle=total.idle,
            power_limit_w=total.limit or PowerLimit(),
            shared=any(one.mig_uuids for one in self._address.boards if one.uuid == self.uuid),
            counter=None,
            series=self.recent_series[-1],
        )

    def curve(self, from_s: float) -> EnergyCurve:
        """Return the energy and the known time at each point, from a recent time on."""
        time_s = np.append(from_s, self._curve[0, self._curve[0] > from_s])
        energy_j, known_s = self.at(time_s)
        source, profile = (self.latest.source, self.latest.profile) if self.latest else (None, None)
        return EnergyCurve(time_s.tolist(), energy_j.tolist(), known_s.tolist(), source, profile)

    @property
    def power_w(self) -> float:
        until_s = self.total.until_s
        (energy_j,), (known_s,) = np.diff(self.at([until_s - _POWER_OVER_S, until_s]))
        return float(energy_j / known_s) if known_s > 0 else math.nan


class RunningBoards:
    """The running totals of a measurement's GPUs. A GPU costs nothing until it is asked for."""

    def __init__(self, address: SpoolAddress) -> None:
        self.address, self.index = address, SpoolIndex(address.directory)
        self._status = self.index.follow(address.key)
        self.index.refresh()
        self.boards = {b.uuid: RunningBoard(self.index, address, b.uuid) for b in address.boards}
        self.until_s = 0.0
        """How much of the measurement has been added up."""
        self._advanced_s = -math.inf
        self._cpus: CpuReader | None = None

    def host_energy(self) -> HostEnergy:
        """Return the CPUs' figures up to `until_s`."""
        self._cpus = self._cpus or CpuReader(self.index, self.address.start_s)
        return self._cpus.read(self.address.start_s + self.until_s)

    def counted(self) -> list[RunningBoard]:
        """Return the GPUs that the measurement would count if it ended now."""
        self.index.refresh()
        boards = counted_boards(self.address.boards, self._status.owners, self.address.chosen)
        return [self.boards[board.uuid] for board in boards]

    def advance(self, boards: Sequence[RunningBoard], now_s: float) -> None:
        """Add what all these GPUs have shown by now."""
        if not self.index.intact:  # the sampler will soon restore its files
            return
        repeated, self._advanced_s = now_s == self._advanced_s, now_s
        if repeated:  # for another job of the same request, so the end stays where it is
            boards = [board for board in boards if board.total.until_s < self.until_s]
        elapsed_s = now_s - self.address.start_s
        traces = [board.read(elapsed_s) for board in boards]
        if not repeated:
            shown_s = min((_shown_until_s(trace, elapsed_s) for trace in traces), default=0.0)
            self.until_s = max(shown_s, self.until_s)
        for board, trace in zip(boards, traces, strict=True):
            if self.until_s > board.total.until_s:
                board.advance(trace, self.until_s)

    def result(self, boards: Sequence[RunningBoard]) -> Result:
        """Return some GPUs' figures so far, added up as in a final result."""
        gpus = [board.result() for board in boards]
        summaries = [
            GpuSummary(gpu, figures_of([gpu]), notices=board.total.notices)
            for gpu, board in zip(gpus, boards, strict=True)
        ]
        return add_gpus(summaries, PhaseLayout(self.until_s))

    def answer(self, job: Read, now_s: float) -> SoFar:
        """Return the figures so far of the GPUs that a job asks for."""
        counted = self.counted()  # always called, since it also refreshes the index
        boards = counted if job.uuids is None else [self.boards[uuid] for uuid in job.uuids]
        if job.curves_from_s is not None:  # a server may have been sampling for months
            for board in boards:
                board.skip_to(job.curves_from_s - _CURVE_S)
        self.advance(boards, now_s)
        readable = self.index.intact
        if not self.until_s:  # before the first reading, each GPU with a sensor has used 0 J
            sensors = self.address.sensors
            return SoFar(0.0, dict.fromkeys(sensors, 0.0), {}, readable and bool(sensors))
        so_far = SoFar(self.until_s, {}, {}, complete=readable)
        for board in boards:
            total, uuid = board.total, board.uuid
            so_far.energies_j[uuid] = math.nan if total.energy_j is None else total.energy_j
            so_far.powers_w[uuid] = board.power_w
            so_far.complete &= total.board is not None and total.board.complete
            if job.curves_from_s is not None:
                so_far.curves[uuid] = board.curve(job.curves_from_s)
        return so_far


def _shown_until_s(trace: Trace, now_s: float) -> float:
    """Return the newest time whose power the sensor has shown."""
    for channel in trace.channels:
        if len(time_s := channel.power.time_s):
            return max(float(time_s[-1]) - max(channel.profile.mean_lag_s, 0), now_s - _SILENT_S)
    return now_s - _SILENT_S if trace.channels else now_s
