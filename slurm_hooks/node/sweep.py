"""Finishing whatever was left undone on a node. Each hook does this last, and `flush` does too."""

from pathlib import Path

from gpuenergy_magic.system.clock import now_s

from ..records.job_warnings import CutShort
from ..site.job_request import job_states
from ..site.slurm_conf import SlurmConf
from . import processes
from .board_sharing import abandon
from .closing import close, follow_notes, reason_to_abandon
from .delivery import deliver
from .hook_log import describe
from .job_limits import put_back
from .state import Node, local_nodes
from .state_files import PENDING, SAMPLER, JobState, Process, write_state
from .status import node_health

FLUSH_S = 45.0
"""Slurm kills a HealthCheckProgram after 60 s."""


def sweep(node: Node, cluster: str, timeout_s: float) -> None:
    """Deliver the records that wait, close the jobs that are over, and have the rest sampled."""
    deadline_s = now_s() + timeout_s
    can_deliver = _deliver_any(node, cluster, min(timeout_s, node.config.time_limit_s))
    follow_notes(node, deadline_s=deadline_s)
    for job in _unattended_jobs(node, min(timeout_s / 3, node.timeout_s)):
        try:
            if job.end_s is not None:
                close(node, job)
            elif start_sampler(node, job.name):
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


def start_sampler(node: Node, name: str) -> bool:
    """Start a sampler for a running job that has none, and return whether one was started."""
    with node.lock():
        job = node.load_unended(name)
        if job is None or node.sampler(job).alive:
            return False
        module = f"{__package__}.job_sampler"
        sampler = Process.of(processes.start(module, node.config_path, node.name, name))
        try:
            write_state(SAMPLER.path(node.folder(job)), sampler)
        except OSError:
            sampler.stop(processes.KILL)  # nobody could find it, and each hook would start another
            raise
    return True


def restart_samplers(node: Node) -> int:
    """Give each running job a new sampler, which runs the installed code. Return their number.

    A sampler may be killed at any moment. The driver's buffer and counter cover the short gap.
    """
    with node.lock():
        jobs = [job for job in node.jobs() if job.running]
    restarted = 0
    for job in jobs:
        with node.lock():  # so that the old sampler is not in the middle of changing a power limit
            node.sampler(job).stop(processes.KILL, node.timeout_s)
        restarted += start_sampler(node, job.name)
    return restarted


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
