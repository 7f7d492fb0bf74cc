"""The power limit that a job asks for: setting it, and putting the earlier one back.

The job owns an entry in the journal of power limits, so whichever hook, sampler or `flush` comes
next can finish the work. Call these functions under the node's lock.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuenergy_magic.devices.backends import open_backend
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.limits.journal import Change, Entry, Journal, JournalFile, LimitSetter, near
from gpuenergy_magic.notices import short_id
from gpuenergy_magic.system.clock import boot_id, now_s

from ..records.job_warnings import JobWarning
from ..site.config import Config
from ..site.gpu_mapping import HeldBoard
from .readings import DriverTimeout, ask_driver, read_once
from .state import Node
from .state_files import LIMIT, BoardReadings, JobState

_LEAST_WAIT_S = 0.1
"""Each board gets at least this long, even after a board that hangs has used up the time."""


def begin_limits(
    node: Node, job: JobState, readings: list[BoardReadings], others: list[JobState], *, whole: bool
) -> list[BoardReadings]:
    """Lift other jobs' limits on a job's boards, and set its own. Return its first readings.

    others: the jobs that held these boards. whole: it is known to have asked for whole GPUs.
    """
    uuids = [gpu.uuid for gpu in job.gpus]
    lifted_w = put_back(node, taken=uuids)
    limits_w = {one.uuid: one.limits[0][1].requested_w for one in readings if one.limits}
    # A neighbour, or a job whose epilog is late, may have changed a limit that we must restore.
    limits_w |= {gpu.uuid: gpu.limit_before_w for other in others for gpu in other.gpus}
    for gpu in job.gpus:
        gpu.limit_before_w = (limits_w | lifted_w).get(gpu.uuid)
    crowded = {gpu.uuid for other in others if other.end_s is None for gpu in other.gpus}
    if _set_asked_limit(node, job, crowded if whole else uuids) or lifted_w:
        with suppress(GpuEnergyError):
            again = partial(read_once, open_backend(job.simulate), uuids)
            readings = ask_driver(again, node.timeout_s / 4)
    asked = {gpu.uuid for gpu in job.gpus if gpu.job_limit_w}
    for board in (board for board in readings if board.limits and board.uuid not in asked):
        _, limit = board.limits[0]
        found_w, usual_w = limit.requested_w, node.config.usual_limit_w or limit.default_w
        if found_w and usual_w and not near(found_w, usual_w):
            name = short_id(board.uuid)
            job.warn(JobWarning.LIMIT_INHERITED(gpu=name, found_w=found_w, usual_w=usual_w))
    return readings


def _set_asked_limit(node: Node, job: JobState, maybe_shared: Collection[str]) -> bool:
    """Give a job the limit that it asks for, or a warning. Return whether any was tried."""
    limit_w, allowed_w = job.request.limit_w, node.config.job_limit_range_w

    def refuse(reason: str) -> None:
        job.warn(JobWarning.LIMIT_REFUSED(reason=reason))  # not logged: the node is sound

    if limit_w is None:
        return False
    if allowed_w is None:
        refuse("This site does not let jobs set one.")
    elif limit_w == "unclear":
        refuse("Ask once, in whole watts, as in --comment=gpuenergy:limit=300.")
    elif not allowed_w[0] <= limit_w <= allowed_w[1]:
        refuse(f"The site allows {allowed_w[0]:g} to {allowed_w[1]:g} W, not {limit_w} W.")
    else:
        alone = []
        for gpu in job.gpus:
            if gpu.mig or gpu.uuid in maybe_shared:
                refuse(f"The job may not have {short_id(gpu.uuid)} to itself.")
            elif gpu.ambiguity:
                refuse(f"It is not certain that the job has {short_id(gpu.uuid)}.")
            else:
                alone.append(gpu)
        if alone:
            try:
                ask_driver(partial(_apply, node, job, alone, limit_w), node.timeout_s)
            except DriverTimeout as error:
                # The call may yet take effect, so the journal keeps its entries.
                refuse(f"{error} If it sets the limit later, that is put back at the job's end.")
            except (GpuEnergyError, OSError) as error:
                node.warn(job, JobWarning.LIMIT_REFUSED(reason=str(error)))
                put_back(node, job, taken=[gpu.uuid for gpu in alone])
            return True
    return False


def _apply(node: Node, job: JobState, gpus: list[HeldBoard], limit_w: float) -> None:
    limits = LimitSetter(job.simulate)
    for gpu in gpus:
        gpu.limit_before_w = earlier_w = limits.backend.limit_state(gpu.uuid).requested_w
        if earlier_w is not None and limit_w > earlier_w:  # it may be a rack's power cap
            cap = f"{short_id(gpu.uuid)} is limited to {earlier_w:g} W"
            raise GpuEnergyError(f"{cap}, and a job may only lower that.")
    limits.apply(_change(node.folder(job), {gpu.uuid: limit_w for gpu in gpus}))
    for gpu in gpus:
        gpu.job_limit_w = limit_w


def _change(folder: Path, limits_w: dict[str, float]) -> Change:
    return Change(limits_w=limits_w, pid=os.getpid(), change_id=folder.name, job_folder=str(folder))


def put_back(
    node: Node, current: JobState | None = None, taken: Collection[str] = ()
) -> dict[str, float | None]:
    """Undo the limits of jobs that have ended, and return the limit that each board then has.

    current: a job that the caller holds and will save. taken: boards that another job now has.
    """
    limits_w, deadline_s = {}, now_s() + node.timeout_s / 2
    simulate = current.simulate if current else node.config.simulation(node.name)
    try:
        _repair_journal(node, current)
    except (GpuEnergyError, OSError) as error:
        node.log(f"The journal of power limits cannot be used. {error}")
    for entry in (one.entry for one in _job_entries(simulate, node.name)):
        job = current if current and current.name == entry.change_id else None
        job, uuid, notice = job or node.load(entry.change_id), entry.uuid, None
        if job is None or job.end_s is not None or uuid in taken:
            try:
                timeout_s = max(deadline_s - now_s(), _LEAST_WAIT_S)
                limits_w[uuid] = ask_driver(partial(_undo, simulate, entry), timeout_s)
                if job and job is not current and job.end_s is None:
                    notice = JobWarning.LIMIT_LIFTED(gpu=short_id(uuid))
            except GpuEnergyError as error:
                limits_w[uuid] = None
                left = {"gpu": short_id(uuid), "left_w": entry.limit_w, "reason": str(error)}
                notice = JobWarning.LIMIT_PUT_BACK_FAILED(**left)
                node.log(f"{entry.owner}: {notice}")
            if job and notice and str(notice) not in job.warnings:
                job.warn(notice)
                with suppress(OSError):
                    node.save(job)
    return limits_w


def _undo(simulate: str, entry: Entry) -> float | None:
    """Undo one entry, and return its board's limit."""
    # A board that hangs must do so here, before the journal is locked against the other boards.
    open_backend(simulate).limit_state(entry.uuid)
    limits = LimitSetter(simulate)
    if problems := limits.undo(entry.change_id, [entry.uuid]):
        raise GpuEnergyError(problems[0])
    return limits.backend.limit_state(entry.uuid).requested_w


def limits_left(config: Config, node_name: str) -> list[str]:
    """Return the UUIDs of the boards that still have the limit of a job that has gone."""
    found = _job_entries(config.simulation(node_name), node_name)
    return [one.entry.uuid for one in found if not one.alive]


def _job_entries(simulate: str, node_name: str) -> list[JournalFile]:
    """Return the journal's entries that the jobs of one node own."""
    with suppress(GpuEnergyError):  # `simulate` names nothing, so no limit was set
        found = Journal(simulate).read()
        return [one for one in found if Path(one.entry.job_folder).parent.name == node_name]
    return []


def _repair_journal(node: Node, job: JobState | None) -> None:
    """Add the limits that release 0.3.0 stored and, if the journal was damaged, a job's own."""
    for path in LIMIT.paths(node.directory):
        if held := node.read(path, LIMIT.decode):
            if held.boot == boot_id():  # or else a restart has reset every limit
                folder = node.directory / held.job
                _write_entry(held.simulate, folder, path.stem, held.limit_w, held.earlier_w)
            path.unlink()
    if job is None or job.boot != boot_id():
        return
    (journal := Journal(job.simulate)).read()
    if journal.refused or not journal.directory.exists():
        for gpu in job.gpus:
            if (limit_w := gpu.job_limit_w) and gpu.limit_before_w:
                _write_entry(job.simulate, node.folder(job), gpu.uuid, limit_w, gpu.limit_before_w)


def _write_entry(simulate: str, folder: Path, uuid: str, limit_w: float, earlier_w: float) -> None:
    """Journal a limit that a job has already, unless the journal knows of it."""
    journal = Journal(simulate)
    with journal.locked():
        if all(one.entry.change_id != folder.name for one in journal.read([uuid])):
            journal.add(_change(folder, {uuid: limit_w}), uuid, earlier_w)


def restore_limits(node: Node, job: JobState, readings: list[BoardReadings]) -> None:
    """Undo the limit that an ended job asked for and, if the site wishes, any other change."""
    limits_w = {one.uuid: one.limits[-1][1].requested_w for one in readings if one.limits}
    limits_w |= put_back(node, job)
    for gpu in job.gpus if node.config.restore_power_limit else ():
        to_w, left_w = node.config.usual_limit_w or gpu.limit_before_w, limits_w.get(gpu.uuid)
        if to_w is None or left_w is None or near(left_w, to_w):
            continue
        left = {"gpu": short_id(gpu.uuid), "left_w": left_w}
        if left_w < to_w and not node.config.usual_limit_w:
            node.warn(job, JobWarning.LIMIT_LEFT_LOWER(**left))
        elif any(gpu.uuid == held.uuid for other in node.running_jobs() for held in other.gpus):
            node.warn(job, JobWarning.LIMIT_LEFT_TO_NEIGHBOUR(**left))
        elif gpu.ambiguity:
            node.warn(job, JobWarning.LIMIT_LEFT_IN_DOUBT(**left))
        else:
            try:
                ask_driver(partial(_set, job.simulate, gpu.uuid, to_w), node.timeout_s / 4)
            except GpuEnergyError as error:
                node.warn(job, JobWarning.LIMIT_PUT_BACK_FAILED(**left, reason=str(error)))
            else:
                node.warn(job, JobWarning.LIMIT_PUT_BACK(**left, to_w=to_w))


def _set(simulate: str, uuid: str, limit_w: float) -> None:
    LimitSetter(simulate).set(uuid, limit_w, wait=False)
