"""Closing jobs, and finishing whatever else was left undone on a node.

Each hook ends with a `sweep`, and `flush` does nothing else. `job_totals` needs numpy, so it is
imported only when there is a record to make. A prolog seldom has one.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

from gpuenergy_magic.notices import Notice
from gpuenergy_magic.system.clock import boot_id, now_s

from ..records.job_warnings import CutShort, JobWarning
from ..site.job_request import JobRequest, job_states
from ..site.slurm_conf import SlurmConf
from . import processes
from .board_sharing import abandon, divide_again
from .delivery import deliver, enqueue
from .hook_log import describe, last_logged
from .job_limits import put_back
from .state import Node, local_nodes, locked
from .state_files import NOTE, PENDING, Handover, JobState, PendingRecord
from .status import node_health

FLUSH_S = 45.0
"""Slurm kills a HealthCheckProgram after 60 s."""


def close(node: Node, job: JobState, last_handover: Handover | None = None) -> None:
    """Replace an ended job's folder by a pending record. This is safe to repeat or interrupt."""
    from .job_totals import JobTotals

    node.sampler(job).stop(processes.KILL)
    with suppress(FileNotFoundError), locked(node.folder(job), node.timeout_s):
        if node.load(job.name) is not None:
            enqueue(node, job.name, PendingRecord(JobTotals(node, job, last_handover).record()))
            node.forget(job)


def close_without_state(node: Node, request: JobRequest, epilog_s: float) -> None:
    """Make a record of unknown energy for a GPU job that is known only from its epilog.

    epilog_s: when that ran, in seconds since 1970.
    """
    unreadable = [path for path in node.unreadable(f"{request.job_id}.*") if path.is_dir()]
    if not (unreadable or request.numbers):
        return
    from .job_totals import JobTotals

    job = node.new_job(request)
    job.start_s = job.end_s = epilog_s - job.offset_s()
    if unreadable:
        job.warn(JobWarning.STATE_UNREADABLE(path=unreadable[-1]))
        divide_again(node)  # jobs that shared its boards have yet to learn that it has gone
    else:
        job.warn(JobWarning.NO_PROLOG(reason=_why_no_prolog(node, request)))
    enqueue(node, job.name, PendingRecord(JobTotals(node, job).record(), unless_known=True))


def _why_no_prolog(node: Node, request: JobRequest) -> str:
    opening = f"{node.name}: job {request.job_id}: The prolog"
    if rest := last_logged(node.config.state_dir, opening):
        return f"It{rest}"
    if not os.statvfs(node.directory).f_bavail:
        return "The disk that holds state_dir is full."
    slurm_conf = SlurmConf(request.slurm_conf)
    if slurm_conf.lines and not slurm_conf.prolog_runs_on_every_node:
        return "Without PrologFlags=Alloc, it runs only where a step does."
    return "It was killed or could not write, or Slurm never ran it. See syslog and slurmd's log."


def reason_to_abandon(node: Node, job: JobState) -> Notice | None:
    """Return why a job cannot be running any more, if the node can tell without asking Slurm."""
    if job.boot != boot_id():
        return CutShort.NODE_RESTARTED()
    if now_s() - job.start_s > node.config.max_job_days * 86400:
        return CutShort.JOB_TOO_OLD()
    return None


def follow_notes(node: Node, job_id: str = "*", deadline_s: float = math.inf) -> None:
    """End each job whose epilog left its note and then died."""
    for name in (node.name, ""):  # a hook that is run by hand may not be told its node
        for path in NOTE.paths(node.state_dir, f"{job_id}.{name}"):
            noted_id = path.name.split(".")[1]
            if not processes.is_hook_running(node.config_path, "epilog", name, noted_id):
                with suppress(FileNotFoundError):
                    _follow_note(node, path, noted_id)
                if now_s() > deadline_s:
                    return


def _follow_note(node: Node, path: Path, job_id: str) -> None:
    """End a job at the time when its note was written. Even a damaged note's name tells the job."""
    written_s = path.stat().st_mtime
    request = node.read(path, NOTE.decode)
    with node.lock():
        jobs = [job for job in node.jobs() if str(job.request.job_id) == job_id]
        for job in jobs:
            if job.end_s is None and job.offset_s() + job.start_s < written_s:
                if request is None and (unreadable := node.unreadable(f"{path.name}*")):
                    job.warn(JobWarning.STATE_UNREADABLE(path=unreadable[-1]))
                abandon(node, job, CutShort.EPILOG_UNFINISHED())
                job.end_s = written_s - job.offset_s()  # by now the board may be another job's
                node.confirm_by_epilog(job, job.end_s)
                node.save(job)
    if request is not None:
        if not jobs:
            close_without_state(node, request, written_s)
        path.unlink()


def sweep(node: Node, cluster: str, timeout_s: float) -> None:
    """Deliver the records that wait, close the jobs that are over, and have the rest sampled."""
    deadline_s = now_s() + timeout_s
    can_deliver = _deliver_any(node, cluster, min(timeout_s, node.config.time_limit_s))
    follow_notes(node, deadline_s=deadline_s)
    for job in _unattended_jobs(node, min(timeout_s / 3, node.timeout_s)):
        try:
            if job.end_s is not None:
                close(node, job)
            elif node.start_sampler(job.name):
                node.log(f"job {job.request.job_id}: It had no sampler, and was given one.")
        except Exception as error:
            node.log(f"Job {job.request.job_id} could not be seen to. {describe(error)}")
        if job.end_s is not None and now_s() > deadline_s:
            break
    if can_deliver:
        _deliver_any(node, cluster, deadline_s - now_s())


def _unattended_jobs(node: Node, timeout_s: float) -> list[JobState]:
    """End the jobs that are over, and return the jobs that need a sampler or a record.

    Those that need a sampler come first, since they lose readings while they wait.
    """
    with node.lock():
        unended = (job for job in node.jobs() if job.end_s is None)
        unattended = {job.name: job.request for job in unended if not node.is_attended(job)}
    states = None  # Slurm is asked outside the lock
    if unattended:
        states = job_states(node.config.squeue, [*unattended.values()][-1], timeout_s)
    with node.lock():
        jobs = node.jobs()
        for job in (job for job in jobs if job.end_s is None):
            if reason := reason_to_abandon(node, job):
                abandon(node, job, reason)
            elif job.name in unattended and states is not None and job.request.job_id not in states:
                abandon(node, job, CutShort.NO_EPILOG())
        if put_back(node):
            jobs = node.jobs()  # one may have a new warning
    completing = {job_id for job_id, state in (states or {}).items() if state == "COMPLETING"}
    running = [job for job in jobs if job.name in unattended and job.end_s is None]
    ended = [job for job in jobs if job.end_s is not None and (job.abandoned or not job.hook.alive)]
    return [job for job in running if job.request.job_id not in completing] + ended


def _deliver_any(node: Node, cluster: str, timeout_s: float) -> bool:
    """Return whether all waiting records were delivered. With none, the share is not touched."""
    return not PENDING.paths(node.directory) or deliver(node, cluster, max(timeout_s, 0.3))


def flush_node(node: Node, deadline_s: float) -> bool:
    """Sweep a node, and return whether its records and health reached the accounting directory."""
    cluster = node_health(node.config, node.name).cluster or SlurmConf.of_host().cluster
    # The rest of the time is for delivering, which is quick unless the share is stalled.
    sweep(node, cluster, 0.8 * (deadline_s - now_s()))
    return deliver(node, cluster, min(max(deadline_s - now_s(), 1.0), node.config.time_limit_s))


def run_flush(config_path: str, started_s: float) -> None:
    """Do the work of the `flush` script."""
    for node in local_nodes(Path(config_path)):
        flush_node(node, started_s + FLUSH_S)
