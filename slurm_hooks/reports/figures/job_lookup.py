"""Finding jobs in the accounting directory, and naming them from sacct."""

import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError

from .. import sacct
from ..reading.record_files import Skipped, record_files
from ..reading.record_filter import Selection
from ..reading.record_lines import Brief, briefs, full_record
from .consumption import Total, lower_bound, overall
from .job_ids import by_job, resolve, row_of
from .jobs import Job, merge
from .report_warnings import ReportWarning

MOST_RECORDS = 100_000


@dataclass(frozen=True)
class Listing:
    jobs: list[Job]
    notes: list[str]
    """What was skipped, and what else a reader should know."""
    single: bool
    """One job was asked for by its id, and is shown in detail."""
    records_lost: bool = False

    @cached_property
    def overall(self) -> Total:
        return lower_bound(overall(self.jobs)) if self.records_lost else overall(self.jobs)


def find_jobs(
    directory: Path, selection: Selection, ids: Sequence[str] = (), *, ask_sacct: bool = True
) -> Listing:
    """The selected jobs. If ids are given and none has a record, that is an error."""
    wanted = {text: resolve(text, selection.cluster, ask_sacct) for text in ids}
    candidates = {job_id for target in wanted.values() for job_id in target.job_ids}
    later_attempts = set()

    def admits(record: Brief) -> bool:
        if record.attempt and record.end >= selection.until_s:
            later_attempts.add((record.cluster, record.job_id, record.uid, record.attempt))
        return (not ids or record.job_id in candidates) and selection.admits(record)

    skipped = Skipped()
    jobs = _read_jobs(record_files(directory, skipped, candidates or None), admits, skipped)
    jobs = [_cut_short(job, later_attempts) for job in jobs]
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
    return Listing(
        jobs, notes + _hints(jobs, ids), bool(ids) and len(jobs) == 1, skipped.records_lost
    )


def _cut_short(job: Job, later_attempts: set[tuple[str, int, int | None, int]]) -> Job:
    last = job.last
    if (last.cluster, last.job_id, last.uid, last.attempt + 1) not in later_attempts:
        return job
    return replace(lower_bound(job), notices=[ReportWarning.ATTEMPT_AFTER_PERIOD(), *job.notices])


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
    found: deque[tuple[bytes, str]] = deque()
    for path in paths:
        for brief, text, number in briefs(path, skipped):
            if admits(brief):
                found.append((text, f"{path}, line {number}"))
            if len(found) > MOST_RECORDS:
                raise GpuEnergyError(
                    f"A list of jobs takes at most {MOST_RECORDS:,} records. Shorten the period "
                    "with --since, or ask `report --by` for totals."
                )
    # Decoded last, so that a refusal is quick. Each text is freed in its turn.
    records = (full_record(*found.popleft(), skipped) for _ in range(len(found)))
    jobs = merge(filter(None, records))
    return [
        _perhaps_partial(job) if skipped.may_have_lost(job.last.job_id) else job for job in jobs
    ]


def _perhaps_partial(job: Job) -> Job:
    notices = [ReportWarning.RECORDS_UNREADABLE(), *job.notices]
    return replace(lower_bound(job), may_lack_records=True, notices=notices)


def _named(jobs: list[Job], notes: list[str]) -> list[Job]:
    rows: list[sacct.Row] = []
    clusters = defaultdict(list)
    for job in reversed(jobs):  # the newest matter most, if time runs out
        clusters[job.last.cluster].append(str(job.last.job_id))
    for cluster, ids in clusters.items():
        try:
            rows.extend(sacct.rows(ids, cluster, sacct.REPORT_LIMIT_S / len(clusters)))
        except GpuEnergyError as error:
            notes.append(f"Names of jobs{cluster and f' on {cluster}'} are missing, since {error}")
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
        f"{directory} has no record of {what}{among}. A job leaves none if it had no GPU. "
        "A new job's takes a few seconds, and longer if its node cannot reach the directory."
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
