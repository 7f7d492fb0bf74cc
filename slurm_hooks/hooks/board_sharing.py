"""Jobs taking boards and giving them up, and how each board's energy is divided meanwhile."""

from contextlib import suppress
from typing import NamedTuple

from gpuenergy_magic.clock import boot_id, now_s
from gpuenergy_magic.meters.backends import open_backend
from gpuenergy_magic.notices import Notice

from ..allocation.gpu_mapping import HeldBoard, explicit_map, resolve
from ..allocation.slurm_files import read_layout
from ..allocation.squeue import running_jobs
from ..records.job_warnings import BoardWarning, CutShort, JobWarning
from .state.board_readings import BoardReadings, read_once
from .state.edge_files import Edge, save_edge
from .state.job_state import JobState
from .state.node_state import Node

_UNKNOWN_END_S = 1e12
"""Later than any reading, for a job from before the last boot."""


class Arother(NamedTuple):
    """What the driver and Slurm's files say of a job that is about to begin."""

    driver_version: str
    gpus: list[HeldBoard]
    missing: list[Notice]
    divisible: bool | None
    readings: list[BoardReadings]


def identify(node: Node, job: JobState) -> Arother:
    """Find a job's boards and read them. It calls the driver, so it may hang."""
    request, backend = job.request, open_backend(job.simulate)
    layout = read_layout(request.slurm_conf, node.name)
    explicit = explicit_map(node.config.gpu_map, node.name)
    boards, refused = backend.inventory()
    gpus, missing = resolve(request.numbers, request.visible, boards, layout, explicit)
    readings = read_once(backend, [gpu.uuid for gpu in gpus])
    if missing:
        missing += [JobWarning.BOARD_UNOPENED(reason=reason) for reason in refused]
    return Arother(backend.version(), gpus, missing, layout.divisible, readings)


def begin(node: Node, name: str, arother: Arother) -> JobState | None:
    """Make a job the holder of its boards. None if it is over already."""
    with node.lock():
        job, others = node.load(name), _holders(node, arother.gpus)
    running = None
    if job and others:
        running = running_jobs(node.config.squeue, job.request, node.patience_s / 2)
    with node.lock():
        job = node.load(name)
        if job is None or job.end_s is not None or job.gpus:
            return job if job and job.end_s is None else None
        time_s, others = now_s(), _holders(node, arother.gpus)
        if time_s - job.start_s > node.config.time_limit_s:
            node.warn(job, JobWarning.BEGAN_LATE(late_s=time_s - job.start_s))
            job.part_missing = True
        job.start_s, job.gpus, job.driver_version = time_s, arother.gpus, arother.driver_version
        job.part_missing |= bool(arother.missing)
        for notice in arother.missing:
            node.warn(job, notice)
        for doubt in {gpu.doubt for gpu in job.gpus} - {""}:
            node.log(f"job {job.request.job_id}: {BoardWarning.MAPPING_DOUBTFUL(reason=doubt)}")
        for other in others:
            over = _is_over(node, other, job, arother.divisible, running)
            if over is None:
                job.displaces.append(other.name)
            elif over:
                last = arother.readings if node.sampler(other).alive else []
                abandon(node, other, CutShort.BOARD_GIVEN_AWAY(), Edge(time_s, last))
        _note_limits(job, arother.readings, others)
        node.save(job)
        _divide(node, job.gpus, Edge(time_s, arother.readings))
    return job


def end(node: Node, job: JobState, edge: Edge) -> None:
    """Give up a job's boards. Hold the lock. With a full disk it takes effect in `job` alone."""
    job.end_s = edge.time_s if job.boot == boot_id() else _UNKNOWN_END_S
    with suppress(OSError):
        save_edge(node.folder(job), edge)
    with suppress(OSError):
        node.save(job)
        if job.boot == boot_id():
            _divide(node, job.gpus, edge)


def abandon(node: Node, job: JobState, reason: Notice, edge: Edge | None = None) -> None:
    """End a job without its epilog. Hold the lock."""
    job.abandoned = True
    node.warn(job, reason)
    end(node, job, edge or Edge(now_s(), []))


def divide_again(node: Node) -> None:
    """Tell every running job its present shares, after some state was lost."""
    with node.lock():
        gpus = {gpu.uuid: gpu for job in node.jobs() for gpu in job.gpus}
        _divide(node, list(gpus.values()), Edge(now_s(), []))


def held_boards(node: Node, gpus: list[HeldBoard]) -> set[str]:
    """The UUIDs of all that is held by the jobs on these boards."""
    return {gpu.uuid for job in _holders(node, gpus) for gpu in job.gpus}


def _holders(node: Node, gpus: list[HeldBoard]) -> list[JobState]:
    uuids = {gpu.uuid for gpu in gpus}
    live = (job for job in node.jobs() if job.end_s is None and job.boot == boot_id())
    return [job for job in live if uuids & {gpu.uuid for gpu in job.gpus}]


def _is_over(
    node: Node, old: JobState, new: JobState, divisible: bool | None, running: set[int] | None
) -> bool | None:
    """Whether the old holder of a board is over, and not a neighbour. None if nothing tells."""
    if running and new.request.job_id in running:
        return old.request.job_id not in running
    slots = [{(gpu.uuid, slot) for gpu in job.gpus for slot in gpu.slots} for job in (old, new)]
    if divisible or old.request.partial or new.request.partial or not slots[0] & slots[1]:
        return False
    return None if divisible is None and node.attended(old) else True


def _note_limits(job: JobState, readings: list[BoardReadings], others: list[JobState]) -> None:
    """Remember the power limit that each board should go back to."""
    limits_w = {one.uuid: one.limits[0][1].requested_w for one in readings if one.limits}
    # A neighbour, or a job whose epilog is late, may have changed it and leaves restoring to us.
    limits_w |= {gpu.uuid: gpu.limit_before_w for other in others for gpu in other.gpus}
    for gpu in job.gpus:
        gpu.limit_before_w = limits_w.get(gpu.uuid)


def _divide(node: Node, gpus: list[HeldBoard], edge: Edge) -> None:
    """Tell each holder of these boards its new share. The newest hears last, as it may gain."""
    holders = _holders(node, gpus)
    edges = {job.name: Edge(edge.time_s, []) for job in holders}
    for uuid in (gpu.uuid for gpu in gpus):
        present = [job for job in holders if any(gpu.uuid == uuid for gpu in job.gpus)]
        paying = {job.name for job in present} - {n for job in present for n in job.displaces}
        for job in present:
            own = edges[job.name]
            own.readings += [readings for readings in edge.readings if readings.uuid == uuid]
            own.shares[uuid] = 1 / len(paying) if job.name in paying else 0.0
            if len(present) > 1:
                own.crowded.append(uuid)
    for job in holders:
        save_edge(node.folder(job), edges[job.name])
