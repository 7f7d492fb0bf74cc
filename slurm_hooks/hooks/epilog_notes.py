"""Jobs known only from their epilog, or from the note that its script leaves before Python runs."""

import os
from contextlib import suppress
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError

from ..allocation.job_request import read_request
from .board_sharing import abandon
from .state.node_state import JobState, Node
from .state.process_identity import any_process_ends_with

_PER_SWEEP = 20


def record_unseen(node: Node, job: JobState) -> None:
    from .job_totals import JobTotals
    from .pending_records import Parcel, post

    job.end_s = job.start_s
    job.warnings.append(
        "The prolog left nothing on this node, so the energy is unknown. "
        "Without PrologFlags=Alloc, it runs only where a step does."
    )
    post(node, job.name, Parcel(JobTotals(node, job).record(), unless_known=True))


def follow_notes(node: Node, job_id: str = "*") -> None:
    """Do for the epilogs that never finished what can still be done."""
    for name in (node.name, ""):  # run by hand, a hook may not be told its node
        for path in list(node.directory.parent.glob(f"epilog.{job_id}.{name}"))[:_PER_SWEEP]:
            if not any_process_ends_with(node.config_path, "epilog", name, path.name.split(".")[1]):
                with suppress(FileNotFoundError):
                    _follow(node, path)
                    path.unlink()


def _follow(node: Node, path: Path) -> None:
    written_s = path.stat().st_mtime
    pairs = (entry.partition("=") for entry in os.fsdecode(path.read_bytes()).split("\0"))
    try:
        request = read_request({name: value for name, _, value in pairs})
    except GpuEnergyError:
        return  # its writer was killed, or the disk was full
    with node.lock():
        jobs = [job for job in node.jobs() if job.request.job_id == request.job_id]
        for job in jobs:
            if job.end_s is None and job.wall_offset_s + job.start_s < written_s:
                abandon(node, job, "The epilog did not finish.")
                job.end_s = written_s - job.wall_offset_s  # not now, when the board is another's
                node.save(job)
    if not jobs and request.numbers:
        job = node.new_job(request)
        job.start_s = written_s - job.wall_offset_s
        record_unseen(node, job)
