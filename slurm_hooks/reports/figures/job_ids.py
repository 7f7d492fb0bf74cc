"""From the job ids that people type to the raw ids in the records."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from gpuenergy_magic.errors import GpuEnergyError

from .. import sacct
from .jobs import Job

_MOST_HET_COMPONENTS = 128
_JOB_ID = re.compile(r"([0-9]{1,10})(?:([_+])([0-9]{1,10}|\*))?")


class NoRecord(GpuEnergyError):
    """None of the jobs that were asked for can be found."""


@dataclass(frozen=True)
class Target:
    job_ids: Collection[int]
    fits: Callable[[Job], bool]
    tasks: int = 0
    """Of an array, as sacct counts them."""


def resolve(text: str, clusters: Sequence[str], ask_sacct: bool) -> Target:
    if not (parts := _JOB_ID.fullmatch(text)):
        raise GpuEnergyError(f"{text!r} is not a job id, such as 123, 123_4, 123_* or 123+1.")
    first, kind, index = int(parts[1]), parts[2], parts[3]
    if kind is None:
        return Target([first], lambda job: job.last.job_id == first)
    if kind == "+":
        offsets = range(_MOST_HET_COMPONENTS) if index == "*" else [int(index)]
        ids = {first + offset for offset in offsets}
        return Target(ids, lambda job: job.last.het_job_id == first and job.last.job_id in ids)
    try:
        if not ask_sacct:
            raise GpuEnergyError("--no-sacct was given.")
        rows = list(sacct.rows([text.removesuffix("_*")], clusters, sacct.REPORT_LIMIT_S))
    except GpuEnergyError as error:
        raise GpuEnergyError(
            f"Only sacct knows which job {text} is, and {error}\n"
            "Give the task's own id instead: its $SLURM_JOB_ID."
        ) from None
    prefix = f"{first}_"
    tasks = by_job(
        row
        for row in rows
        if (row.slurm_id.startswith(prefix) if index == "*" else row.slurm_id == prefix + index)
    )
    if not tasks:
        raise NoRecord(f"sacct knows no array task {text}.")
    return Target({job_id for _, job_id in tasks}, lambda job: bool(row_of(job, tasks)), len(tasks))


RowsByJob = dict[tuple[str, int], list[sacct.Row]]


def by_job(rows: Iterable[sacct.Row]) -> RowsByJob:
    found = defaultdict(list)
    for row in rows:
        found[row.key].append(row)
    return found


def row_of(job: Job, rows: RowsByJob) -> sacct.Row | None:
    """The job's last attempt in sacct, and never another job that had its id."""
    record = job.last
    same_id = rows.get((record.cluster.lower(), record.job_id), [])
    return nearest_row(same_id, record.start, record.end)


def nearest_row(same_id: Iterable[sacct.Row], start_s: float, end_s: float) -> sacct.Row | None:
    """The attempt that a record with these times belongs to."""
    fitting = [row for row in same_id if row.overlaps(start_s, end_s)]
    return min(fitting, key=lambda row: abs((row.start_s or 0) - start_s), default=None)
