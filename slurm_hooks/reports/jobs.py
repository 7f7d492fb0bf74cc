"""A job: the query's figures for it, with its whole records and their warnings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from gpuenergy_magic.notices import Notice, WarningCode, from_stored, prefixed
from gpuenergy_magic.results.usage import known_sum

from ..records.job_record import Record
from .consumption import Consumption, add_by_factors, lower_bound
from .query import FIGURES, Records, Row, rounded


class ReportWarning(WarningCode):
    ATTEMPTS_MISSING = "This report has records of only {found} of the job's {total} attempts."
    NODES_MISSING = (
        "This report has records from only {found} of {total} nodes{which}. The rest have not "
        "delivered theirs, or gave the job no GPU."
    )
    RECORD_NOT_FINAL = (
        "The job's record is not final: these are its figures at {as_of:%Y-%m-%d %H:%M:%S}."
    )
    ATTEMPT_AFTER_PERIOD = "A later attempt of this job is outside the selection, and is left out."
    RECORD_TOO_LONG = (
        "Its record on {node} lasts longer than the job's {job_s:,.0f} s in sacct, so the energy "
        "may be too high."
    )
    RECORDS_UNREADABLE = "Some records in this job's folder could not be read, and may be its own."


@dataclass(frozen=True, kw_only=True)
class Job(Consumption):
    """One job, over all its nodes and attempts."""

    records: Sequence[Record]
    """In order of their starts."""
    lacks_records: bool
    """A node or an attempt has no record."""
    notices: list[Notice]
    may_lack_records: bool = False
    """Something that could not be read may hold a later attempt."""
    # From sacct, where it answers.
    slurm_id: str | None = None
    name: str | None = None
    state: str | None = None

    @property
    def last(self) -> Record:
        return self.records[-1]

    @property
    def label(self) -> str:
        return self.slurm_id or str(self.last.job_id)

    @property
    def start_s(self) -> float:
        return self.records[0].start

    @property
    def end_s(self) -> float:
        return max(record.end for record in self.records)

    @property
    def nodes(self) -> list[str]:
        return sorted({record.node for record in self.records})

    @property
    def attempts(self) -> int:
        return self.last.attempt + 1

    @property
    def duration_s(self) -> float:
        """The time that the job ran, without the waits between attempts."""
        attempts = by_attempt(self.records).values()
        return sum(max(0, max(r.end for r in group) - group[0].start) for group in attempts)

    @property
    def job_limit_w(self) -> float | None:
        """The power limit that was last set at the job's own request."""
        limits_w = [gpu.job_limit_w for record in self.records for gpu in record.gpus]
        return next(filter(None, reversed(limits_w)), None)

    @property
    def unconfirmed_energy_j(self) -> float | None:
        """Energy from after the job was last known to run. It is not in `energy_j`."""
        return known_sum(record.unconfirmed_energy_j for record in self.records)

    @property
    def gpu_count(self) -> int | None:
        """The GPUs of the last attempt, or None if none could be identified."""
        return sum(len(r.gpus) for r in self.records if r.attempt == self.last.attempt) or None


def selected_jobs(
    records: Records, condition: str = "true", *, price_running: bool = False
) -> list[Job]:
    """Return the jobs of the selected records that meet an SQL condition, in order of start.

    In a period's list, a running job has no cost yet.
    """
    return in_order(each_job(records, condition, price_running))


def each_job(
    records: Records, condition: str = "true", price_running: bool = False
) -> Iterator[Job]:
    """Yield the `selected_jobs` folder by folder, so that few records are in memory at a time."""
    rows = records.rows(
        f"""WITH own AS (FROM selected WHERE {condition}),
        figures AS (
            SELECT job, {FIGURES}, bool_or(lacks_records) AS lacks_records FROM own GROUP BY job),
        sizes AS (SELECT job, count(*) AS size FROM own WHERE part = 1 GROUP BY job)
        SELECT folder, id, job_id, "end", own.running, job, size, job_size, figures
        FROM own JOIN figures USING (job) JOIN sizes USING (job) WHERE part = 1
        ORDER BY min(job_id) OVER (PARTITION BY folder), folder, line"""
    )
    waiting: dict[int, list[Record | None]] = defaultdict(list)
    for row, record in records.with_details(rows):
        waiting[row["job"]].append(record)
        is_last = len(waiting[row["job"]]) == row["size"]
        if is_last and (own := list(filter(None, waiting.pop(row["job"])))):
            yield _job(row, own, records, price_running)


def in_order(jobs: Iterable[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (job.start_s, job.last.job_id))


def _job(row: Row, own: list[Record], records: Records, price_running: bool) -> Job:
    own.sort(key=lambda record: (record.start, record.attempt))
    figures = {name: value for name, value in rounded(row["figures"]).items() if name != "job"}
    is_cut = row["size"] < row["job_size"]
    unread = records.skipped.may_have_lost(row["job_id"]) or len(own) < row["size"]
    notices = [ReportWarning.RECORDS_UNREADABLE()] if unread else []
    notices += list(_gaps(own)) or ([ReportWarning.ATTEMPT_AFTER_PERIOD()] if is_cut else [])
    if ends_s := [record.end for record in own if record.running]:
        notices.append(ReportWarning.RECORD_NOT_FINAL(as_of=datetime.fromtimestamp(min(ends_s))))
    notices += dict.fromkeys(notice for record in own for notice in _recorded_notices(record))
    priced = add_by_factors(
        (records.prices.at(record.cluster, record.end), record.energy_j or 0.0)
        for record in own
        if price_running or not record.running
    )
    job = Job(
        records=own, may_lack_records=unread, notices=notices, energy_by_factors=priced, **figures
    )
    return lower_bound(job) if is_cut or unread else job


def _gaps(records: list[Record]) -> Iterator[Notice]:
    """Say which attempts and nodes these records leave out."""
    attempts = by_attempt(records)
    if len(attempts) < (total := max(attempts) + 1):
        yield ReportWarning.ATTEMPTS_MISSING(found=len(attempts), total=total)
    for number, group in attempts.items():
        if len(group) < (node_count := max(record.node_count or 0 for record in group)):
            which = f" in attempt {number}" if total > 1 else ""
            yield ReportWarning.NODES_MISSING(found=len(group), total=node_count, which=which)


def _recorded_notices(record: Record) -> list[Notice]:
    notices = from_stored(record.warnings, record.warning_codes)
    for gpu in record.gpus:
        notices += from_stored(gpu.warnings, gpu.warning_codes)
    return [prefixed(record.node, notice) for notice in notices]


def by_attempt(records: Sequence[Record]) -> dict[int, list[Record]]:
    return {number: list(group) for number, group in groupby(records, lambda r: r.attempt)}
