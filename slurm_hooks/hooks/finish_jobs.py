"""Finishing jobs' records, including those of jobs whose hooks never finished.

numpy is imported only when there is a record to make, which a prolog seldom has.
"""

from contextlib import suppress

from gpuenergy_magic.clock import now_s

from ..allocation.job_request import JobRequest
from ..allocation.squeue import job_states
from .board_sharing import abandon
from .epilog_notes import follow_notes
from .state.board_readings import Edge
from .state.hook_log import describe
from .state.node_state import JobState, Node, locked
from .state.process_identity import boot_id

NEVER_CAME = "The job is over, but its epilog never came."
_MAX_EDGES = 20
_FOLD_LAG_S = 10.0
"""It leaves time for a neighbour's hook to say that the shares have changed."""


def close(node: Node, job: JobState, last_edge: Edge | None = None) -> None:
    """Turn a job that has ended into a pending record. It may be repeated, or cut short."""
    from .job_totals import JobTotals
    from .pending_records import Parcel, post

    node.sampler(job).kill_group()
    with suppress(FileNotFoundError), locked(node.folder(job), node.patience_s):
        if node.load(job.name) is not None:
            post(node, job.name, Parcel(JobTotals(node, job, last_edge).record()))
            node.forget(job)


def reason_to_abandon(node: Node, job: JobState) -> str:
    if job.boot != boot_id():
        return "The node restarted before the job's epilog came."
    if now_s() - job.start_s > node.config.max_job_days * 86400:
        return "No epilog came within max_job_days."
    return ""


def fold(node: Node, name: str, time_s: float) -> None:
    """Keep a running job's files small."""
    from .job_totals import JobTotals

    with locked(node.directory / name, 0.0):
        job = node.load(name)
        if job is not None and job.end_s is None and job.gpus:
            JobTotals(node, job).fold(time_s - _FOLD_LAG_S)


def sweep(node: Node, request: JobRequest, timeout_s: float) -> None:
    """Deliver every record that waits, and close what others left unfinished."""
    deadline_s = now_s() + timeout_s
    flowing = _deliver(node, deadline_s)
    follow_notes(node)
    for job in _neglected(node, request, timeout_s / 3):
        try:
            if job.end_s is not None:
                close(node, job)
            elif len(list(node.folder(job).glob("edge.*"))) > _MAX_EDGES:
                fold(node, job.name, now_s())  # its sampler is dead, and neighbours come and go
        except Exception as error:
            node.log(f"Job {job.request.job_id} could not be closed. {describe(error)}")
        if now_s() > deadline_s:
            break
    if flowing:
        _deliver(node, deadline_s)


def _neglected(node: Node, request: JobRequest, timeout_s: float) -> list[JobState]:
    """The jobs that no process is seeing to. Those that cannot be running are ended first."""
    with node.lock():
        alone = {job.name for job in node.jobs() if job.end_s is None and not node.attended(job)}
    present = job_states(node.config.squeue, request, timeout_s) if alone else None
    with node.lock():
        jobs = node.jobs()
        for job in (job for job in jobs if job.end_s is None):
            gone = job.name in alone and present is not None and job.request.job_id not in present
            if reason := reason_to_abandon(node, job) or (NEVER_CAME if gone else ""):
                abandon(node, job, reason)
    ended = [j for j in jobs if j.end_s is not None and (j.abandoned or not j.hook.alive)]
    return ended + [job for job in jobs if job.name in alone and job.end_s is None]


def _deliver(node: Node, deadline_s: float) -> bool:
    if not any(node.pending.glob("[0-9]*.json")):
        return True
    from .pending_records import deliver

    return deliver(node, max(deadline_s - now_s(), 0.3))
