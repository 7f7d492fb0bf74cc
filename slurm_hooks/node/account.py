"""From the files in a job's folder to its tallies, and from those to its record."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from gpuenergy_magic.engine.errors import GpuEnergyError
from gpuenergy_magic.engine.profiles import Rule, choose_profile, read_rules
from gpuenergy_magic.engine.result import PowerLimit
from gpuenergy_magic.engine.trace import Trace

from ..allocation.mapping import Held
from ..record import GpuRecord, Record
from .readings import SAMPLES_NAME, Edge, Readings, by_board, edge_path, load_edges, load_samples
from .state import Job, Node, write_whole
from .stretch import Stretch, glance, make_trace, measure
from .tally import MEANS, PEAKS, THROTTLES, Tally
from .trust import require_trusted

_HISTORY_S = 8.0
"""Readings from before a stretch that its estimate may need."""
_SHORTEST_S = 1e-3


class Account:
    """A job's tallies, with the readings that are not in them yet."""

    def __init__(self, node: Node, job: Job, last_edge: Edge | None = None) -> None:
        self._node, self._job, self._folder = node, job, node.folder(job)
        self._edges = load_edges(self._folder)
        if last_edge and all(edge.time_s != last_edge.time_s for edge in self._edges):
            self._edges.append(last_edge)
        self._samples = load_samples(self._folder)
        self._boards = by_board([*self._samples, *(r for e in self._edges for r in e.readings)])
        self._tallies = {gpu.uuid: Tally(job.start_s) for gpu in job.gpus}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            content = (self._folder / "tally.json").read_bytes()
            self._tallies = msgspec.json.decode(content, type=dict[str, Tally])

    def fold(self, until_s: float) -> None:
        """Move old readings into the tallies on disk. The samples must not be growing meanwhile."""
        for gpu in self._job.gpus:
            # A stretch that ends on a reading of the counter can be checked against it.
            read_s = [row[0] for row in self._readings(gpu).counters if row[0] <= until_s]
            recent = read_s and read_s[-1] > self._tallies[gpu.uuid].until_s
            self._advance(gpu, read_s[-1] if recent else until_s, measure)
        write_whole(self._folder / "tally.json", msgspec.json.encode(self._tallies), durable=True)
        keep_s = min(tally.until_s for tally in self._tallies.values()) - _HISTORY_S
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
        known = [gpu for gpu in gpus if gpu.energy_j is not None]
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
            energy_j=round(sum(gpu.energy_j or 0 for gpu in known), 2) if known else None,
            uncertainty_j=round(sum(gpu.uncertainty_j or 0 for gpu in known), 2) if known else None,
            complete=whole and bool(gpus) and all(gpu.complete for gpu in gpus),
            simulated=bool(job.simulate),
            driver_version=job.driver_version,
            warnings=job.warnings + _profiles(self._node.config.profile_dir)[1],
            gpus=gpus,
        )

    def _readings(self, gpu: Held) -> Readings:
        return self._boards.get(gpu.uuid) or Readings(gpu.uuid)

    def _advance(
        self, gpu: Held, until_s: float, estimate: Callable[[Trace, float, float], Stretch]
    ) -> None:
        tally, readings, job = self._tallies[gpu.uuid], self._readings(gpu), self._job
        tally.source = source = readings.source = tally.source or readings.source
        rules = _profiles(self._node.config.profile_dir)[0]
        profile = choose_profile(gpu.name, source, job.driver_version, rules) if source else None
        trace = make_trace(readings, gpu.name, profile)
        for time_s, state in readings.limits:
            if tally.limit is None or tally.until_s < time_s <= until_s:
                tally.note_limit(time_s - job.start_s, state)
        for time_s, message in readings.losses:
            tally.warn(f"The GPU did not answer at {time_s - job.start_s:.0f} s. {message}")
        turns = [e for e in self._edges if gpu.uuid in e.shares and e.time_s < until_s]
        for edge in (*turns, Edge(until_s, [])):
            if edge.time_s > tally.until_s + _SHORTEST_S and tally.share is not None:
                stretch = estimate(
                    replace(trace, earlier_idle=tally.idle), tally.until_s, edge.time_s
                )
                warnings = [_shift(text, tally.until_s - job.start_s) for text in stretch.warnings]
                tally.add(replace(stretch, warnings=warnings), tally.share)
            tally.until_s = max(tally.until_s, edge.time_s)
            tally.share = edge.shares.get(gpu.uuid, tally.share)
            tally.crowded |= gpu.uuid in edge.crowded
            if tally.share == 0:
                tally.warn(
                    "A newer job was given this board, and nothing told whether this one was "
                    "over. The energy from then on is charged to the newer job."
                )

    def _gpu_record(self, gpu: Held, end_s: float) -> GpuRecord:
        self._advance(gpu, end_s, glance if self._job.end_s is None else measure)
        job, tally = self._job, self._tallies[gpu.uuid]
        figures = _figures(tally, end_s - job.start_s)
        shared = tally.crowded or gpu.mig or job.request.partial
        warnings = [f"The mapping is doubtful. {gpu.doubt}"] if gpu.doubt else []
        if shared:
            warnings.append("The board is shared, so this job's part of its energy is an estimate.")
        known = figures["energy_j"] is not None
        if not known and not tally.warnings:
            warnings.append("Nothing was measured, so the energy is unknown.")
        counted = known and tally.sums["unsampled_s"] > tally.sums["known_s"] / 2 and tally.complete
        return GpuRecord(
            **{name: None if v is None else round(v, 2) for name, v in figures.items()},
            uuid=gpu.uuid,
            name=gpu.name,
            complete=known and tally.complete and job.end_s is not None and not job.abandoned,
            source="counter" if counted else tally.source,
            mapping=gpu.method,
            mapping_doubtful=bool(gpu.doubt),
            shared=shared,
            power_limit_w=tally.limit or PowerLimit(),
            curve_w=tally.curve_w(end_s - job.start_s) if known else [],
            warnings=warnings + tally.warnings,
        )


def _figures(tally: Tally, duration_s: float) -> dict[str, float | None]:
    sums = tally.sums
    energy_j, uncertainty_j = sums.get("energy_j"), sums.get("uncertainty_j")
    figures = {name: tally.mean(name) for name in MEANS} | {name: sums.get(name) for name in PEAKS}
    # A few looks by the hooks say nothing of the time between them.
    if sums.get("watched_s", 0) > duration_s / 2:
        figures |= {name: sums.get(name) for name in (*THROTTLES, "idle_s")}
    else:
        figures = dict.fromkeys(figures)
    if energy_j is None or uncertainty_j is None:
        return figures | {"energy_j": None}
    if tally.crowded:
        # Neighbours sample apart, so each gives up its doubt lest the sum exceed the board's.
        energy_j, uncertainty_j = max(energy_j - uncertainty_j, 0), 2 * uncertainty_j
    if tally.idle is not None:
        figures["above_idle_energy_j"] = max(energy_j - tally.idle.power_w * sums["paid_s"], 0)
    if figures.get("idle_s") is not None:
        figures["idle_energy_j"] = min(sums["idle_energy_j"], energy_j)
    if sums["unsampled_s"] < 1 + 0.001 * duration_s:
        figures["uncorrected_energy_j"] = sums.get("uncorrected_energy_j")
    return figures | {
        "energy_j": energy_j,
        "uncertainty_j": uncertainty_j,
        "board_energy_j": sums["board_energy_j"],
        "mean_power_w": sums["board_energy_j"] / sums["known_s"],
    }


def _shift(warning: str, offset_s: float) -> str:
    """The engine counts from the start of a stretch, and the reader from that of the job."""
    return re.sub(r"(?<=first at )[0-9.]+", lambda at: f"{float(at[0]) + offset_s:.0f}", warning)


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
