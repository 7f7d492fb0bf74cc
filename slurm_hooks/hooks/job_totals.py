"""From the files in a job's folder to its running totals, and from those to its record."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import numpy.ma  # or numpy would load it on first use, while the epilog waits

from gpuenergy_magic.analysis.running_total import RunningTotal
from gpuenergy_magic.analysis.trace import Trace
from gpuenergy_magic.analysis.trace_builder import TraceBuilder
from gpuenergy_magic.analysis.usage import PowerLimit, add_energies
from gpuenergy_magic.calibration.profile_rules import Rule, choose_profile, read_rules
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.estimate.fit_blocks import MAX_BLOCKS
from gpuenergy_magic.estimate.status_log import COLUMNS
from gpuenergy_magic.notices import to_stored

from ..allocation.gpu_mapping import HeldBoard
from ..records.job_record import CURVE_POINTS, GpuRecord, Record
from ..records.job_warnings import JobWarning
from .state.board_readings import (
    PACE,
    SAMPLES_NAME,
    BoardReadings,
    Edge,
    by_board,
    edge_path,
    load_edges,
    load_samples,
)
from .state.node_state import JobState, Node, write_whole
from .state.trusted_paths import require_trusted

_HISTORY_S = 8.0
"""Readings from before a stretch that its estimate may need."""
_SHORTEST_S = 1e-3
_CURVE_STEP_S = 0.25


@dataclass
class Tally:
    """One board's running total for a job, and the share of the board that the job has now."""

    total: RunningTotal = field(default_factory=RunningTotal)
    share: float | None = None
    crowded: bool = False


class JobTotals:
    """A job's tallies, with the readings that are not in them yet."""

    def __init__(self, node: Node, job: JobState, last_edge: Edge | None = None) -> None:
        self._node, self._job, self._folder = node, job, node.folder(job)
        self._edges = load_edges(self._folder)
        if last_edge and all(edge.time_s != last_edge.time_s for edge in self._edges):
            self._edges.append(last_edge)
        self._samples = load_samples(self._folder)
        self._boards = by_board([*self._samples, *(r for e in self._edges for r in e.readings)])
        self._tallies = {gpu.uuid: Tally() for gpu in job.gpus}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            content = (self._folder / "tally.json").read_bytes()
            self._tallies = msgspec.json.decode(content, type=dict[str, Tally])

    def fold(self, until_s: float) -> None:
        """Move old readings into the tallies on disk. The samples must not be growing meanwhile."""
        for gpu in self._job.gpus:
            # A stretch that ends on a reading of the counter can be checked against it.
            read_s = [row[0] for row in self._readings(gpu).counters if row[0] <= until_s]
            recent = read_s and read_s[-1] > self._until_s(gpu)
            self._advance(gpu, read_s[-1] if recent else until_s, MAX_BLOCKS)
        write_whole(self._folder / "tally.json", msgspec.json.encode(self._tallies), durable=True)
        keep_s = min(map(self._until_s, self._job.gpus)) - _HISTORY_S
        kept = list(by_board(self._samples).values())
        for readings in kept:
            readings.drop_before(keep_s)
        write_whole(self._folder / SAMPLES_NAME, msgspec.json.Encoder().encode_lines(kept))
        for edge in self._edges:
            if edge.time_s < keep_s:
                edge_path(self._folder, edge).unlink()

    def record(self) -> Record:
        """Provisional if the job has no end yet."""
        job, request = self._job, self._job.request
        end_s = job.end_s
        if end_s is None or job.abandoned:
            seen_s = [s[-1][0] for board in self._boards.values() for s in board.streams if s]
            end_s = min(max([job.start_s, *seen_s]), end_s or float("inf"))
        gpus = [self._gpu_record(gpu, end_s) for gpu in job.gpus]
        total = add_energies(gpus)
        whole = job.end_s is not None and not job.abandoned and not job.part_missing
        return Record(
            id=f"{request.cluster}/{request.node}/{job.name}",
            cluster=request.cluster,
            node=request.node,
            node_count=request.node_count,
            job_id=request.job_id,
            het_job_id=request.het_job_id,
            attempt=request.attempt,
            user=request.user,
            uid=request.uid,
            account=request.account,
            partition=request.partition,
            start=round(job.wall_offset_s + job.start_s, 3),
            end=round(job.wall_offset_s + end_s, 3),
            running=job.end_s is None,
            energy_j=_rounded(total.energy_j),
            uncertainty_j=_rounded(total.uncertainty_j),
            complete=whole and total.complete,
            simulated=bool(job.simulate),
            driver_version=job.driver_version,
            warnings=job.warnings + _profiles(self._node.config.profile_dir)[1],
            gpus=gpus,
        )

    def _readings(self, gpu: HeldBoard) -> BoardReadings:
        return self._boards.get(gpu.uuid) or BoardReadings(gpu.uuid)

    def _until_s(self, gpu: HeldBoard) -> float:
        return self._job.start_s + self._tallies[gpu.uuid].total.until_s

    def _trace(self, gpu: HeldBoard) -> Trace:
        """The readings that are still on disk, with times from the job's start."""
        readings, total = self._readings(gpu), self._tallies[gpu.uuid].total
        builder = TraceBuilder(gpu.uuid, gpu.name, status_interval_s=PACE.status_s)
        for time_s, state in readings.limits:
            builder.add_limit(time_s, state)
        for time_s, message in readings.losses:
            builder.add_loss(time_s, message)
        values = np.array([row[1] for row in readings.statuses], float).reshape(-1, len(COLUMNS))
        builder.add_status(np.array([row[0] for row in readings.statuses], float), values)
        builder.add_counter(np.array(readings.counters, float).reshape(-1, 3))
        if source := total.source or readings.source:
            rules = _profiles(self._node.config.profile_dir)[0]
            profile = choose_profile(gpu.name, source, self._job.driver_version, rules)
            poll_s = profile.period_s if source == "buffer" else max(PACE.poll_s, profile.period_s)
            builder.open_channel(source, profile, poll_s)
            builder.add_power(source, *np.array(readings.powers, float).reshape(-1, 2).T)
        return builder.build().counted_from(self._job.start_s)

    def _advance(
        self, gpu: HeldBoard, until_s: float, max_blocks: int, is_end: bool = False
    ) -> None:
        """Bring a board's tally up to a time, in one stretch for each change of its share."""
        tally, trace = self._tallies[gpu.uuid], self._trace(gpu)
        turns = [e for e in self._edges if gpu.uuid in e.shares and e.time_s < until_s]
        for edge in (*turns, Edge(until_s, [])):
            elapsed_s = edge.time_s - self._job.start_s
            if tally.share is None:
                tally.total.until_s = max(tally.total.until_s, elapsed_s)
            elif elapsed_s > tally.total.until_s + _SHORTEST_S:
                last = is_end and edge.time_s == until_s
                tally.total.advance(
                    trace, elapsed_s, share=tally.share, is_end=last, max_blocks=max_blocks
                )
            tally.share = edge.shares.get(gpu.uuid, tally.share)
            tally.crowded |= gpu.uuid in edge.crowded
            if tally.share == 0:
                tally.total.warn(JobWarning.DISPLACED())
        if tally.total.limit and tally.total.limit.changes:
            tally.total.warn(JobWarning.JOB_LIMIT_CHANGED())

    def _gpu_record(self, gpu: HeldBoard, end_s: float) -> GpuRecord:
        job, tally = self._job, self._tallies[gpu.uuid]
        ended = job.end_s is not None
        # A provisional record is made often, so its last stretch gets no fit.
        self._advance(gpu, end_s, MAX_BLOCKS if ended else 0, is_end=ended)
        total, usage = tally.total, tally.total.usage()
        energy_j, uncertainty_j = usage.energy_j, usage.uncertainty_j
        figures = vars(usage) | {"idle_s": total.idle_s if total.watched else None}
        if energy_j is not None and uncertainty_j is not None and total.board is not None:
            if tally.crowded:
                # Neighbours sample apart, so each gives up its error lest they exceed the board.
                figures["energy_j"] = energy_j = max(energy_j - uncertainty_j, 0)
                figures["uncertainty_j"] = 2 * uncertainty_j
                if usage.above_idle_energy_j is not None:
                    figures["above_idle_energy_j"] = max(
                        usage.above_idle_energy_j - uncertainty_j, 0
                    )
            if figures["idle_s"] is not None:
                figures["idle_energy_j"] = min(total.idle_energy_j, energy_j)
            figures["board_energy_j"] = total.board.energy_j
        complete = bool(figures.pop("complete")) and ended and not job.abandoned

        shared = tally.crowded or gpu.mig or job.request.partial
        notices = [JobWarning.MAPPING_DOUBTFUL(reason=gpu.doubt)] if gpu.doubt else []
        if shared:
            notices.append(JobWarning.BOARD_SHARED())
        if energy_j is None and not total.notices:
            notices.append(JobWarning.NOTHING_MEASURED())
        points = min(CURVE_POINTS, math.ceil(total.until_s / _CURVE_STEP_S))
        curve_w = [] if energy_j is None else total.curve_w(points)
        return GpuRecord(
            **{name: _rounded(value) for name, value in figures.items()},
            **to_stored(notices + total.notices),
            uuid=gpu.uuid,
            name=gpu.name,
            complete=complete,
            source=total.energy_source or self._readings(gpu).source,
            mapping=gpu.method,
            mapping_doubtful=bool(gpu.doubt),
            shared=shared,
            power_limit_w=total.limit or PowerLimit(),
            curve_w=[None if watts is None else round(watts) for watts in curve_w],
        )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


@cache
def _profiles(directory: str) -> tuple[Sequence[Rule], list[str]]:
    """The sensor profiles that an administrator has installed, and why any were refused."""
    rules: list[Rule] = []
    warnings = []
    for path in sorted(Path(directory).glob("*.json")):
        try:
            require_trusted(path)
            rules += read_rules(path)
        except (GpuEnergyError, OSError) as error:
            warnings.append(f"A sensor profile was left out. {error}")
    return rules, warnings
