"""Turning a job that has ended into a pending record, also if its epilog never finished.

`job_totals` needs numpy, so it is imported only when there is a record to make. A prolog seldom
has one.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

from gpuenergy_magic.notices import Notice
from gpuenergy_magic.system.clock import boot_id, now_s

from ..records.job_warnings import CutShort, JobWarning
from ..site.slurm_conf import SlurmConf
from . import processes
from .board_sharing import abandon, divide_again
from .delivery import enqueue
from .hook_log import last_logged
from .state import Node, locked
from .state_files import NOTE, Handover, JobState, PendingRecord


def close(node: Node, job: JobState, last_handover: Handover | None = None) -> None:
    """Replace an ended job's folder by a pending record. This is safe to repeat or interrupt."""
    from .job_totals import JobTotals

    node.sampler(job).stop(processes.KILL)
    with suppress(FileNotFoundError), locked(node.folder(job), node.timeout_s):
        if node.load(job.name) is not None:
            enqueue(node, job.name, PendingRecord(JobTotals(node, job, last_handover).record()))
            node.forget(job)


def close_without_state(node: Node, job: JobState) -> None:
    """Make a record of unknown energy for a GPU job that is known only from its epilog."""
    unreadable = [path for path in node.unreadable(f"{job.request.job_id}.*") if path.is_dir()]
    if not (unreadable or job.request.numbers):
        return
    from .job_totals import JobTotals

    job.end_s = job.start_s
    if unreadable:
        job.warn(JobWarning.STATE_UNREADABLE(path=unreadable[-1]))
        divide_again(node)  # jobs that shared its boards have yet to learn that it has gone
    else:
        job.warn(JobWarning.NO_PROLOG(reason=_why_no_prolog(node, job)))
    enqueue(node, job.name, PendingRecord(JobTotals(node, job).record(), unless_known=True))


def _why_no_prolog(node: Node, job: JobState) -> str:
    request = job.request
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


def follow_notes_of_running_jobs(node: Node) -> None:
    noted = {path.name.split(".")[1] for path in NOTE.paths(node.state_dir, "*.*")}
    for job_id in noted & {path.name.partition(".")[0] for path in node.directory.iterdir()}:
        follow_notes(node, job_id)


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
            job = node.new_job(request)
            job.start_s = written_s - job.offset_s()
            close_without_state(node, job)
        path.unlink()
