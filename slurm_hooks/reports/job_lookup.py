"""Finding jobs in the accounting directory, and naming them from sacct."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.results.usage import known_sum

from . import sacct
from .consumption import GroupTotal, lower_bound, overall
from .jobs import Job, ReportWarning, each_job, in_order, selected_jobs
from .query import Records, open_records
from .sacct import RowsByJob, by_job, nearest_row
from .selection import Selection, listed
from .steps import JobSteps, job_steps

_MOST_HET_COMPONENTS = 128
_JOB_ID = re.compile(r"([0-9]{1,10})(?:([_+])([0-9]{1,10}|\*))?")


class NoRecord(GpuEnergyError):
    """None of the jobs that were asked for can be found."""


@dataclass(frozen=True)
class Target:
    job_ids: Collection[int]
    fits: Callable[[Job], bool]
    tasks: int = 0
    """The number of an array's tasks, as sacct counts them."""


def resolve(text: str, clusters: Sequence[str], ask_sacct: bool) -> Target:
    """Turn a job id as people type it into the raw ids that the records have."""
    if not (parts := _JOB_ID.fullmatch(text)):
        raise GpuEnergyError(
            f"{text!r} is not a job id, such as 123, 123_4, 123_*, 123+1 or 123.0."
        )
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


def row_of(job: Job, rows: RowsByJob) -> sacct.Row | None:
    """Return the job's last attempt in sacct, and never another job that had its id."""
    record = job.last
    same_id = rows.get((record.cluster.lower(), record.job_id), [])
    return nearest_row(same_id, record.start, record.end)


MOST_RECORDS = 100_000
_JOBS_AT_ONCE = 10_000
_REQUEUED = ("REQUEUED", "NODE_FAIL", "PREEMPTED")
"""The states in which an attempt can end when its job begins again."""


@dataclass(frozen=True)
class Listing:
    jobs: list[Job]
    notes: list[str]
    """What was skipped, and what else a reader should know."""
    single: bool = False
    """One job was asked for by its id, and is shown in detail."""
    lacks_records: bool = False
    """The jobs' sum is a lower bound."""
    bad_prices: bool = False
    steps: JobSteps | None = None

    @cached_property
    def overall(self) -> GroupTotal:
        return lower_bound(overall(self.jobs)) if self.lacks_records else overall(self.jobs)


def find_jobs(
    directory: Path, selection: Selection, ids: Sequence[str], *, ask_sacct: bool = True
) -> Listing:
    """Return the jobs with these ids. If none has a record, that is an error."""
    wanted = {text: resolve(text, selection.cluster, ask_sacct) for text in ids}
    candidates = {job_id for target in wanted.values() for job_id in target.job_ids}
    with open_records(directory, selection, job_ids=candidates) as records:
        jobs = selected_jobs(records, price_running=True)
        jobs = [job for job in jobs if any(target.fits(job) for target in wanted.values())]
        absent = []
        for text, target in wanted.items():
            if not (found := sum(map(target.fits, jobs))):
                absent.append(_no_record(f"job {text}", directory, selection))
            elif found < target.tasks:
                what = f"{target.tasks - found} of the {target.tasks} tasks of {text}"
                absent.append(_no_record(what, directory, selection))
        jobs = SacctNames(records.notes, ask_sacct).add(jobs)
        # Jobs that were asked for and are whole lack nothing, whatever else is out of sight.
        whole = not absent and all(job.complete for job in jobs)
        hidden = records.unseen if whole else []
        notes = [text for text in records.all_notes() if text not in hidden] + absent
    if not jobs:
        raise NoRecord("\n".join(notes))
    lacks_records = bool(absent or records.skipped.losses)
    notes += _hints(jobs, ids)
    return Listing(jobs, notes, len(jobs) == 1, lacks_records, records.prices.has_mistake)


def list_jobs(records: Records, *, ask_sacct: bool, checked: bool) -> Listing:
    """Return the selected jobs, for a table. `checked` says that an audit found nothing wrong."""
    if records.count("selected") > MOST_RECORDS:
        raise GpuEnergyError(
            f"A table of jobs takes at most {MOST_RECORDS:,} records. Shorten the period with "
            "--since, or ask for --csv or --json, or --by for totals."
        )
    jobs = SacctNames(records.notes, ask_sacct).add(selected_jobs(records))
    lacks_records = records.has_losses or bool(records.overdue) or not checked
    return Listing(jobs, records.all_notes(), lacks_records=lacks_records)


def stream_jobs(records: Records, ask_sacct: bool) -> Iterator[Job]:
    """Yield any number of jobs, with few in memory at a time."""
    names, rest = SacctNames(records.notes, ask_sacct), each_job(records)
    while jobs := in_order(islice(rest, _JOBS_AT_ONCE)):
        yield from names.add(jobs, math.ceil(len(jobs) / sacct.IDS_PER_CALL))


def recent_jobs(directory: Path, selection: Selection, since_s: float) -> Listing:
    """Return the jobs that ended since a time, with all their attempts, however early."""
    with open_records(directory, selection) as records:
        recent = f'job IN (SELECT job FROM selected WHERE "end" >= {since_s})'
        return Listing(selected_jobs(records, recent), records.skipped.notes())


class SacctNames:
    """Adds what sacct knows to jobs. A cluster that has failed to answer is not asked again."""

    def __init__(self, notes: list[str], ask_sacct: bool) -> None:
        self._notes, self._ask_sacct = notes, ask_sacct and bool(sacct.find("sacct"))
        self._unanswered: set[str] = set()

    def add(self, jobs: list[Job], waits: int = 1) -> list[Job]:
        """Return the jobs with their names. sacct gets `waits` times its usual time."""
        rows: list[sacct.Row] = []
        clusters = defaultdict(list)
        for job in reversed(jobs):  # the newest matter most, if time runs out
            if self._ask_sacct and job.last.cluster not in self._unanswered:
                clusters[job.last.cluster].append(str(job.last.job_id))
        for cluster, ids in clusters.items():
            try:
                rows += sacct.rows(ids, [cluster], waits * sacct.REPORT_LIMIT_S / len(clusters))
            except GpuEnergyError as error:
                self._unanswered.add(cluster)
                where = cluster and f" on {cluster}"
                self._notes.append(f"Names of jobs{where} are missing, since {error}")
        known = by_job(rows)
        return [_named(job, known) for job in jobs]


def _named(job: Job, known: RowsByJob) -> Job:
    if not (row := row_of(job, known)):
        return job
    pairs = [(one, nearest_row(known[row.key], one.start, one.end)) for one in job.records]
    node_j = known_sum(one.node_energy_j for one in {attempt for _, attempt in pairs} if one)
    notices = [
        ReportWarning.RECORD_TOO_LONG(node=record.node, job_s=attempt.duration_s)
        for record, attempt in pairs
        if attempt and record.end - record.start > attempt.record_range_s()[1]
    ]
    # The records show a gap between attempts, but not that the last attempts are missing.
    later = [one for one in known[row.key] if (one.start_s or 0) >= row.last_s and one is not row]
    if job.complete and row.bare_state in _REQUEUED and any(one.user == row.user for one in later):
        total = job.attempts + len(later)
        notices.append(ReportWarning.ATTEMPTS_MISSING(found=job.attempts, total=total))
        job = replace(lower_bound(job), lacks_records=True)
    job = replace(job, notices=notices + job.notices, consumed_energy_raw_j=node_j)
    return replace(job, slurm_id=row.slurm_id, name=row.name, state=row.state)


def find_steps(
    directory: Path, selection: Selection, ids: Sequence[str], *, ask_sacct: bool, required: bool
) -> Listing:
    """Find jobs by ids that may name a step, as 13.1 does, and add a single job's steps.

    Unless the steps are `required`, the job is shown without them if sacct cannot tell them.
    """
    parts = [text.partition(".") for text in ids]
    chosen = [step for _, dot, step in parts if dot]
    found = find_jobs(directory, selection, listed(job for job, _, _ in parts), ask_sacct=ask_sacct)
    try:
        if not found.single:
            raise GpuEnergyError("they are shown for one job at a time.")
        if not ask_sacct:
            raise GpuEnergyError("only sacct knows them, and --no-sacct was given.")
        steps = job_steps(found.jobs[0], chosen)
    except GpuEnergyError as error:
        if required or chosen:
            raise GpuEnergyError(f"Steps cannot be shown: {error}") from None
        return found
    return replace(found, steps=steps) if required or len(steps.steps) > 1 or chosen else found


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
