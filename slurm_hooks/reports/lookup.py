"""Finding jobs in the accounting directory, and naming them from sacct."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpuenergy_magic.engine.errors import GpuEnergyError

from . import sacct
from .files import Skipped, record_files
from .jobs import Job, merge
from .reader import Brief, briefs, full_record
from .selection import Selection

MOST_RECORDS = 200_000
SACCT_LIMIT_S = 3.0
_MOST_HET_COMPONENTS = 128
_JOB_ID = re.compile(r"([0-9]{1,10})(?:([_+])([0-9]{1,10}|\*))?")


@dataclass(frozen=True)
class Listing:
    jobs: list[Job]
    notes: list[str]
    """What was skipped, and what else a reader should know."""
    single: bool
    """One job was asked for by its id, and is shown in detail."""


def find_jobs(
    directory: Path, selection: Selection, ids: Sequence[str] = (), *, ask_sacct: bool = True
) -> Listing:
    """The selected jobs. If ids are given and none has a record, that is an error."""
    wanted = {text: _resolve(text, selection.cluster, ask_sacct) for text in ids}
    candidates = {job_id for target in wanted.values() for job_id in target.job_ids}

    def admits(record: Brief) -> bool:
        return (not ids or record.job_id in candidates) and selection.admits(record)

    skipped = Skipped()
    jobs = _read_jobs(record_files(directory, skipped, candidates or None), admits, skipped)
    notes = skipped.notes()
    if ids:
        jobs = [job for job in jobs if any(target.fits(job) for target in wanted.values())]
        for text, target in wanted.items():
            if not (found := sum(map(target.fits, jobs))):
                notes.append(_no_record(f"job {text}", directory, selection))
            elif found < target.tasks:
                what = f"{target.tasks - found} of the {target.tasks} tasks of {text}"
                notes.append(_no_record(what, directory, selection))
        if not jobs:
            raise GpuEnergyError("\n".join(notes))
    if ask_sacct and shutil.which("sacct"):
        jobs = _named(jobs, notes)
    return Listing(jobs, notes + _hints(jobs, ids), single=bool(ids) and len(jobs) == 1)


def recent_jobs(directory: Path, selection: Selection, since_s: float) -> Listing:
    """Jobs that ended since then, each whole, even if an earlier attempt ended long before."""
    skipped = Skipped()
    ids = {
        record.job_id
        for path in record_files(directory, skipped)
        for record, _, _ in briefs(path, skipped)
        if record.end >= since_s
    }
    again = Skipped()  # the first pass has reported all this
    paths = record_files(directory, again, ids)
    jobs = _read_jobs(paths, lambda r: r.job_id in ids and selection.admits(r), again)
    return Listing([job for job in jobs if job.end_s >= since_s], skipped.notes(), single=False)


def _read_jobs(
    paths: Iterable[Path], admits: Callable[[Brief], bool], skipped: Skipped
) -> list[Job]:
    found = []
    for path in paths:
        for brief, text, number in briefs(path, skipped):
            if admits(brief):
                found.append((text, f"{path}, line {number}"))
            if len(found) > MOST_RECORDS:
                raise GpuEnergyError(
                    f"A list takes at most {MOST_RECORDS:,} records. Narrow it with --since and "
                    "--until, or ask for totals with --by."
                )
    return merge(filter(None, (full_record(text, place, skipped) for text, place in found)))


@dataclass(frozen=True)
class _Target:
    job_ids: Collection[int]
    fits: Callable[[Job], bool]
    tasks: int = 0
    """Of an array, as sacct counts them."""


def _resolve(text: str, cluster: str | None, ask_sacct: bool) -> _Target:
    if not (parts := _JOB_ID.fullmatch(text)):
        raise GpuEnergyError(f"{text!r} is not a job id, such as 123, 123_4, 123_* or 123+1.")
    first, kind, index = int(parts[1]), parts[2], parts[3]
    if kind is None:
        return _Target([first], lambda job: job.last.job_id == first)
    if kind == "+":
        offsets = range(_MOST_HET_COMPONENTS) if index == "*" else [int(index)]
        ids = {first + offset for offset in offsets}
        return _Target(ids, lambda job: job.last.het_job_id == first and job.last.job_id in ids)
    try:
        if not ask_sacct:
            raise GpuEnergyError("--no-sacct was given.")
        rows = list(sacct.rows([text.removesuffix("_*")], cluster, SACCT_LIMIT_S))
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
        raise GpuEnergyError(f"sacct knows no array task {text}.")
    return _Target(
        {job_id for _, job_id in tasks}, lambda job: bool(row_of(job, tasks)), len(tasks)
    )


Rows = dict[tuple[str, int], list[sacct.Row]]


def by_job(rows: Iterable[sacct.Row]) -> Rows:
    found = defaultdict(list)
    for row in rows:
        found[row.key].append(row)
    return found


def row_of(job: Job, rows: Rows) -> sacct.Row | None:
    """The job's last attempt in sacct, and never another job that had its id."""
    record = job.last
    same_id = rows.get((record.cluster.lower(), record.job_id), [])
    fitting = [row for row in same_id if row.overlaps(record.start, record.end)]
    return min(fitting, key=lambda row: abs((row.start_s or 0) - record.start), default=None)


def _named(jobs: list[Job], notes: list[str]) -> list[Job]:
    rows: list[sacct.Row] = []
    clusters = defaultdict(list)
    for job in reversed(jobs):  # the newest matter most, if time runs out
        clusters[job.last.cluster].append(str(job.last.job_id))
    for cluster, ids in clusters.items():
        try:
            rows.extend(sacct.rows(ids, cluster, SACCT_LIMIT_S / len(clusters)))
        except GpuEnergyError as error:
            notes.append(f"Names of jobs on {cluster} are missing, since {error}")
    known = by_job(rows)
    return [
        replace(job, slurm_id=row.slurm_id, name=row.name, state=row.state)
        if (row := row_of(job, known))
        else job
        for job in jobs
    ]


def _no_record(what: str, directory: Path, selection: Selection) -> str:
    among = f" ({words})" if (words := selection.describe()) else ""
    return (
        f"{directory} has no record of {what}{among}. A job leaves none if it had no GPU, "
        "and one from a node that cannot reach the directory comes later."
    )


def _hints(jobs: list[Job], ids: Sequence[str]) -> list[str]:
    hints = []
    for text in ids:
        same_id = [job for job in jobs if str(job.last.job_id) == text]
        if len(same_id) > 1:
            hints.append(f"{len(same_id)} jobs had the id {text}. --cluster or --since picks one.")
        if any(job.label.startswith(f"{text}_") for job in same_id):
            hints.append(f"Job {text} is one task of an array. '{text}_*' gives every task.")
        if any(str(job.last.het_job_id) == text for job in same_id):
            hints.append(f"Job {text} is one component of a het job. '{text}+*' gives them all.")
    return hints
