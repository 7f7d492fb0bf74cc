"""Jobs taking boards and giving them up, and how each board's energy is divided meanwhile."""

import math
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from gpuenergy_magic.devices.backends import open_backend
from gpuenergy_magic.devices.protocol import Status
from gpuenergy_magic.notices import Notice
from gpuenergy_magic.system.clock import boot_id, now_s

from ..records.job_warnings import BoardWarning, CutShort, JobWarning
from ..site.gpu_mapping import HeldBoard, resolve
from ..site.job_request import asked_for_whole_gpus, running_jobs
from ..site.slurm_conf import GresLayout, SlurmConf
from .job_limits import begin_limits
from .readings import FOLD_LAG_S, append_samples, read_host, read_once
from .state import Node
from .state_files import HANDOVER, NOTE, BoardReadings, Handover, JobState

_UNKNOWN_END_S = 1e12
"""Later than any reading, for a job from before the last boot."""
_UTILIZATION = Status._fields.index("utilization_pct")


class Arrival(NamedTuple):
    """What the driver and Slurm's files say of a job that is about to begin."""

    driver_version: str
    gpus: list[HeldBoard]
    missing: list[Notice]
    layout: GresLayout
    readings: list[BoardReadings]


def identify(node: Node, job: JobState) -> Arrival:
    """Find a job's boards and read them. It calls the driver, so it may hang."""
    request, backend = job.request, open_backend(job.simulate)
    layout = GresLayout(SlurmConf(request.slurm_conf), node.name)
    explicit = node.config.explicit_map(node.name)
    boards, refused = backend.inventory()
    gpus, missing = resolve(request.numbers, request.visible, boards, layout, explicit)
    readings = read_once(backend, [gpu.uuid for gpu in gpus])
    if missing:
        missing += [JobWarning.BOARD_UNOPENED(reason=reason) for reason in refused]
    return Arrival(backend.version(), gpus, missing, layout, readings)


def begin(node: Node, name: str, arrival: Arrival) -> JobState | None:
    """Make a job the holder of its boards. Return the job, or None if it is over already.

    Slurm may be slow to answer, so it is asked between the two times that the lock is held.
    """
    with node.lock():
        job, others = node.load(name), _holders(node, arrival.gpus)
    if job is None:
        return None
    request, divisible, timeout_s = job.request, arrival.layout.divisible, node.timeout_s / 2
    running = running_jobs(node.config.squeue, request, timeout_s) if others else None
    whole = not request.partial
    if whole and request.limit_w and node.config.job_limit_range_w and divisible is not False:
        whole = asked_for_whole_gpus(node.config.squeue, request, timeout_s)
    with node.lock():
        job = node.load_unended(name)
        if job is None or job.gpus:  # the prolog and the sampler may both try to begin the job
            return job
        time_s, others = now_s(), _holders(node, arrival.gpus)
        job.gpus, job.driver_version = arrival.gpus, arrival.driver_version
        newer = (other for other in others if other.prolog_ms > job.prolog_ms)
        if any(_is_over(node, job, other, divisible, running) is not False for other in newer):
            job.gpus = []  # it is so late that its boards are another job's
            abandon(node, job, CutShort.BOARD_GIVEN_AWAY())
            return None
        _note_faults(node, job, arrival, late_s=time_s - job.start_s)
        for other in others:
            over = _is_over(node, other, job, divisible, running)
            if over is None:
                job.displaces.append(other.name)
            elif over:
                _evict(node, other, Handover(time_s, arrival.readings))
        readings = begin_limits(node, job, arrival.readings, others, whole=whole)
        _note_idle_power(job, arrival.readings, others)
        job.start_s = time_s if readings is arrival.readings else now_s()
        _claim_node(node, job, arrival.layout)
        node.save(job)
        _divide(node, job.gpus, Handover(job.start_s, readings))
    return job


def _evict(node: Node, job: JobState, handover: Handover) -> None:
    """End a job whose boards Slurm has given to another before this one's epilog was done."""
    with suppress(OSError):  # its epilog may have left a note
        note = NOTE.path(node.state_dir, f"{job.request.job_id}.{node.name}")
        node.confirm_by_epilog(job, note.stat().st_mtime - job.offset_s())
    if not node.sampler(job).alive:  # the job may have ended long before these readings
        handover.readings = []
    abandon(node, job, CutShort.BOARD_GIVEN_AWAY(), handover)


def _note_faults(node: Node, job: JobState, arrival: Arrival, late_s: float) -> None:
    if late_s > node.config.time_limit_s:
        node.warn(job, JobWarning.BEGAN_LATE(late_s=late_s))
        job.part_missing = True
    job.part_missing |= bool(arrival.missing)
    for notice in arrival.missing:
        node.warn(job, notice)
    for ambiguity in {gpu.ambiguity for gpu in job.gpus} - {""}:
        node.log(f"job {job.request.job_id}: {BoardWarning.MAPPING_DOUBTFUL(reason=ambiguity)}")


def _note_idle_power(job: JobState, readings: list[BoardReadings], others: list[JobState]) -> None:
    """Note each board's idle power. All its holders use one figure, so that their shares add up."""
    idle_w = {
        board.uuid: min(watts for _, watts in board.powers)
        for board in readings
        if board.powers and not any((row[_UTILIZATION] or 0) > 0 for _, row in board.statuses)
    }
    idle_w |= {gpu.uuid: gpu.idle_w for other in others for gpu in other.gpus if gpu.idle_w}
    for gpu in job.gpus:
        gpu.idle_w, gpu.has_context = idle_w.get(gpu.uuid), False


def _claim_node(node: Node, job: JobState, layout: GresLayout) -> None:
    """Note whether the job has the node alone, and that no other job has any more."""
    others = [other for other in node.running_jobs() if other.name != job.name]
    for other in (other for other in others if other.has_node):
        other.has_node = False
        node.save(other)
    cpus, all_cpus = job.request.cpus or 0, layout.cpus or os.cpu_count() or math.inf
    exclusive = job.request.exclusive or cpus >= all_cpus
    job.has_node = exclusive and not (others or layout.oversubscribed)
    if job.has_node:
        append_samples(node.folder(job), [read_host(job.simulate)])


def end(node: Node, job: JobState, handover: Handover) -> None:
    """Give up a job's boards. Hold the lock. If the disk is full, only `job` is changed."""
    job.end_s = handover.time_s if job.boot == boot_id() else _UNKNOWN_END_S
    with suppress(OSError):
        handover.save(node.folder(job))
    with suppress(OSError):
        node.save(job)
        if job.boot == boot_id():
            _divide(node, job.gpus, handover)


def abandon(node: Node, job: JobState, reason: Notice, handover: Handover | None = None) -> None:
    """End a job without its epilog. Hold the lock."""
    job.abandoned = True
    node.warn(job, reason)
    end(node, job, handover or Handover(now_s(), []))


def divide_again(node: Node, since_s: float = math.inf) -> None:
    """Tell every running job its present shares, after some state was lost or a job has ended."""
    with node.lock():
        gpus = {gpu.uuid: gpu for job in node.jobs() for gpu in job.gpus}
        _divide_since(node, list(gpus.values()), since_s)


def note_contexts(
    node: Node, gpu: HeldBoard, owners: Collection[tuple[int, int] | None], since_s: float
) -> None:
    """Note which jobs have had a context on a board since a time, and divide the board to match.

    owners: the job id and the user id of each process on the board, or None for an unknown one.
    """
    with node.lock():
        holders = _holders(node, [gpu])
        # Root may stand for any user. A user cannot pass work off as another user's job's.
        names = [
            {(job.request.job_id, job.request.uid), (job.request.job_id, 0)} for job in holders
        ]
        unknown = any(all(owner not in own for own in names) for owner in owners)
        changed = False
        for job, own in zip(holders, names, strict=True):
            (board,) = (board for board in job.gpus if board.uuid == gpu.uuid)
            if board.has_context != (unknown or not own.isdisjoint(owners)):
                board.has_context, changed = not board.has_context, True
                node.save(job, durable=False)
        if changed and len(holders) > 1:
            _divide_since(node, [gpu], since_s)


def _divide_since(node: Node, gpus: list[HeldBoard], since_s: float) -> None:
    """Divide boards from an earlier time on, but never from before their latest handover."""
    paths = [path for job in _holders(node, gpus) for path in HANDOVER.paths(node.folder(job))]
    after_s = [float(path.stem.partition(".")[2]) + 1e-5 for path in paths]
    earliest_s = now_s() - FOLD_LAG_S / 2
    _divide(node, gpus, Handover(max(min(since_s, now_s()), earliest_s, *after_s), []))


def _holders(node: Node, gpus: list[HeldBoard]) -> list[JobState]:
    uuids = {gpu.uuid for gpu in gpus}
    return [job for job in node.running_jobs() if uuids & {gpu.uuid for gpu in job.gpus}]


def _is_over(
    node: Node, old: JobState, new: JobState, divisible: bool | None, running: set[int] | None
) -> bool | None:
    """Return whether a board's old holder is over, rather than sharing it. None if nothing tells.

    divisible: the node offers shards or MPS. running: the jobs that Slurm lists, if it answered.
    """
    if running and new.request.job_id in running:
        return old.request.job_id not in running
    if divisible or old.request.partial or new.request.partial or not _slots(old) & _slots(new):
        return False
    if divisible is None and node.is_attended(old):
        return None
    return True


def _slots(job: JobState) -> set[tuple[str, str]]:
    return {(gpu.uuid, slot) for gpu in job.gpus for slot in gpu.slots}


def _divide(node: Node, gpus: list[HeldBoard], handover: Handover) -> None:
    """Save a handover with the new shares for each job that holds any of these boards.

    The newest job is told last: if we are killed midway, the shares then add up to less than 1.
    """
    holders = _holders(node, gpus)
    ended = {job.name for job in holders if node.confirmation(job).ended}
    handovers = {job.name: Handover(handover.time_s, []) for job in holders}
    for uuid in (gpu.uuid for gpu in gpus):
        present = {job.name: gpu for job in holders for gpu in job.gpus if gpu.uuid == uuid}
        displaced = {name for job in holders if job.name in present for name in job.displaces}
        paying = {name: gpu for name, gpu in present.items() if name not in displaced}
        paying = {name: gpu for name, gpu in paying.items() if name not in ended} or paying
        for name in present:
            own = handovers[name]
            own.readings += [readings for readings in handover.readings if readings.uuid == uuid]
            own.shares[uuid] = 0.0
            if name in paying:
                own.shares[uuid], own.idle_shifts_w[uuid] = _share(name, paying)
            if len(present) > 1:
                own.crowded.append(uuid)
    for job in holders:
        handovers[job.name].save(node.folder(job))


def _share(name: str, paying: Mapping[str, HeldBoard]) -> tuple[float, float]:
    """Return the part of a board's power that a job pays for, and the watts to add to that part.

    All jobs pay equally for idle power. The jobs that have a context pay equally for the rest.
    """
    working = [other for other, gpu in paying.items() if gpu.has_context] or list(paying)
    share = 1 / len(working) if name in working else 0.0
    idle_w = max(gpu.idle_w or 0.0 for gpu in paying.values())
    return share, (1 / len(paying) - share) * idle_w
