"""Turning a job's folder into a pending record, and keeping it small until then.

numpy is imported only when there is a record to make, which a prolog seldom has.
"""

from contextlib import suppress

from gpuenergy_magic.clock import boot_id, now_s
from gpuenergy_magic.notices import Notice

from ..records.job_warnings import CutShort, JobWarning
from .board_sharing import divide_again
from .state.edge_files import Edge
from .state.job_state import JobState
from .state.node_state import Node, locked

_FOLD_LAG_S = 10.0
"""It leaves time for a neighbour's hook to say that the shares have changed."""


def close(node: Node, job: JobState, last_edge: Edge | None = None) -> None:
    """Turn a job that has ended into a pending record. It may be repeated, or cut short."""
    from .pending_records import post
    from .record_builder import build_record
    from .state.parcels import Parcel

    node.sampler(job).kill_group()
    with suppress(FileNotFoundError), locked(node.folder(job), node.patience_s):
        if node.load(job.name) is not None:
            post(node, job.name, Parcel(build_record(node, job, last_edge)))
            node.forget(job)


def close_without_state(node: Node, job: JobState) -> None:
    """Post a record of unknown energy, if a job that is known only from its epilog had GPUs."""
    unreadable = [path for path in node.kept(f"{job.request.job_id}.*") if path.is_dir()]
    if not (unreadable or job.request.numbers):
        return
    from .pending_records import post
    from .record_builder import build_record
    from .state.parcels import Parcel

    job.end_s = job.start_s
    if unreadable:
        job.warn(JobWarning.STATE_UNREADABLE(path=unreadable[-1]))
        divide_again(node)  # its neighbours have yet to learn that it has gone
    else:
        job.warn(JobWarning.NO_PROLOG())
    post(node, job.name, Parcel(build_record(node, job), unless_known=True))


def reason_to_abandon(node: Node, job: JobState) -> Notice | None:
    """Why a job cannot be running any more, if the node itself can tell."""
    if job.boot != boot_id():
        return CutShort.NODE_RESTARTED()
    if now_s() - job.start_s > node.config.max_job_days * 86400:
        return CutShort.JOB_TOO_OLD()
    return None


def fold(node: Node, name: str) -> None:
    """Move a running job's older readings into its tally, so that its files stay small."""
    from .job_totals import JobTotals

    with locked(node.directory / name, 0.0):
        job = node.load(name)
        if job is not None and job.end_s is None and job.gpus:
            totals = JobTotals(node, job)
            totals.fold(now_s() - _FOLD_LAG_S)
            if not totals.shares_known:
                divide_again(node)
