"""What each hook does last: finish whatever other hooks and samplers left undone on the node."""

from gpuenergy_magic.clock import now_s

from ..allocation.job_request import JobRequest
from ..allocation.squeue import job_states
from ..records.job_warnings import CutShort
from .board_sharing import abandon
from .epilog_notes import follow_notes
from .finish_jobs import close, fold, reason_to_abandon
from .state.edge_files import EDGE_NAMES
from .state.hook_log import describe
from .state.job_state import JobState
from .state.node_state import PARCEL_NAMES, Node

_MAX_EDGES = 20


def sweep(node: Node, request: JobRequest, timeout_s: float) -> None:
    """Deliver every record that waits, and close the jobs that are over."""
    deadline_s = now_s() + timeout_s
    flowing = _deliver(node, request, deadline_s)
    follow_notes(node)
    for job in _neglected(node, request, timeout_s / 3):
        try:
            if job.end_s is not None:
                close(node, job)
            elif len(list(node.folder(job).glob(EDGE_NAMES))) > _MAX_EDGES:
                fold(node, job.name)  # its sampler is dead, and neighbours come and go
        except Exception as error:
            node.log(f"Job {job.request.job_id} could not be closed. {describe(error)}")
        if now_s() > deadline_s:
            break
    if flowing:
        _deliver(node, request, deadline_s)


def _neglected(node: Node, request: JobRequest, timeout_s: float) -> list[JobState]:
    """The jobs that no process is seeing to. Those that cannot be running are ended first."""
    with node.lock():
        alone = {job.name for job in node.jobs() if job.end_s is None and not node.attended(job)}
    present = job_states(node.config.squeue, request, timeout_s) if alone else None
    with node.lock():
        jobs = node.jobs()
        for job in (job for job in jobs if job.end_s is None):
            if reason := reason_to_abandon(node, job):
                abandon(node, job, reason)
            elif job.name in alone and present is not None and job.request.job_id not in present:
                abandon(node, job, CutShort.NO_EPILOG())
    ended = [j for j in jobs if j.end_s is not None and (j.abandoned or not j.hook.alive)]
    return ended + [job for job in jobs if job.name in alone and job.end_s is None]


def _deliver(node: Node, request: JobRequest, deadline_s: float) -> bool:
    if not any(node.pending.glob(PARCEL_NAMES)):
        return True
    from .pending_records import deliver

    return deliver(node, request.cluster, max(deadline_s - now_s(), 0.3))
