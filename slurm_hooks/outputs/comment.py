"""`gpuenergy-slurm comment`: copying jobs' totals into AdminComment.

sacctmgr replaces the whole field, and alters what it is given: quotes become backticks, and older
releases lower its case. It has no lock either. So by default only an empty field, or our own word,
is written. A comment that would not come through unchanged is always left alone.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import click

from gpuenergy_magic.cli.terminal import ClearError
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report import units
from gpuenergy_magic.report.units import printable

from ..reports import sacct
from ..reports.job_lookup import find_jobs, recent_jobs, row_of
from ..reports.jobs import Job
from ..reports.options import date_option, directory_option, job_option, list_option, tell
from ..reports.sacct import RowsByJob, by_job
from ..reports.selection import Selection

_COMMENT_DAYS = 7
_LIMIT_S = 60.0
_JOBS_AT_ONCE = 100
_LAST_LOWER_CASING = (23, 2)
_OURS = re.compile(r"(?<!\S)gpuenergy:\S*")
_SURVIVES = re.compile(r"""[^"'\\]*""")


class Outcome(NamedTuple):
    job: str
    result: Literal["to be written", "written", "current", "waiting", "left alone", "failed"]
    detail: str = ""
    """The reason, or the comment to write."""


def summary(job: Job) -> str:
    """Return one word in lower case, such as gpuenergy:at-least-1.250kwh,simulated."""
    energy = "unknown"
    if job.energy_kwh is not None:
        bound = "" if job.complete else "at-least-"
        energy = f"{bound}{units.significant(job.energy_kwh, 4)}kwh"
    return "gpuenergy:" + ",".join([energy, *(mark.replace(" ", "-") for mark in job.marks())])


def copy_totals(jobs: Sequence[Job], *, dry_run: bool, append: bool) -> Iterator[Outcome]:
    keeps_case = _keeps_case() if jobs else False
    for cluster in dict.fromkeys(job.last.cluster for job in jobs):
        own = [job for job in jobs if job.last.cluster == cluster]
        for first in range(0, len(own), _JOBS_AT_ONCE):
            rows = _rows(batch := own[first : first + _JOBS_AT_ONCE])
            for job in batch:
                outcome = _decide(job, rows, keeps_case, append)
                if outcome.result == "to be written" and not dry_run:
                    # Another tool may have written since the whole batch was read.
                    outcome = _decide(job, _rows([job]), keeps_case, append)
                    if outcome.result == "to be written":
                        outcome = _write(cluster, outcome.job, outcome.detail)
                yield outcome


def _rows(jobs: Sequence[Job]) -> RowsByJob:
    ids = [str(job.last.job_id) for job in jobs]
    return by_job(sacct.rows(ids, [jobs[0].last.cluster], _LIMIT_S))


def _keeps_case() -> bool:
    version = re.search(r"(\d+)\.(\d+)", sacct.run(["sacctmgr", "--version"], _LIMIT_S))
    return version is not None and (int(version[1]), int(version[2])) > _LAST_LOWER_CASING


def _decide(job: Job, rows: RowsByJob, keeps_case: bool, append: bool) -> Outcome:
    row = row_of(job, rows)
    if row is None:
        return Outcome(job.label, "waiting", "sacct does not have it")
    if job.running or not row.finished:
        return Outcome(row.slurm_id, "waiting", "it has not ended")
    if job.may_lack_records and _OURS.search(row.admin_comment):
        return Outcome(row.slurm_id, "left alone", "records in its folder could not be read")
    # sacctmgr writes to the last job, or attempt, that had the id.
    if any((other.start_s or math.inf) > (row.start_s or 0) for other in rows[row.key]):
        return Outcome(row.slurm_id, "left alone", "sacct has a later job or attempt with its id")
    old, ours = row.admin_comment, summary(job)
    new, replaced = _OURS.subn(ours, old, 1)
    if not replaced:
        new = f"{old} {ours}" if old else ours
    if new == old:
        return Outcome(row.slurm_id, "current")
    if reason := _why_unsafe(old, keeps_case):
        return Outcome(row.slurm_id, "left alone", reason)
    if new != ours and not append:
        return Outcome(row.slurm_id, "left alone", "it has another tool's text. See --append")
    return Outcome(row.slurm_id, "to be written", new)


def _why_unsafe(comment: str, keeps_case: bool) -> str:
    if re.match(r"JS\d+:", comment):
        return "its comment is Jobstats' data, which any addition would spoil"
    if not (_SURVIVES.fullmatch(comment) and comment.isascii() and comment.isprintable()):
        return "sacctmgr would alter the quotes or special characters in its comment"
    if comment != comment.lower() and not keeps_case:
        return "this Slurm's sacctmgr would put its comment in lower case"
    return ""


def _write(cluster: str, slurm_id: str, comment: str) -> Outcome:
    # A plain number that is also an array's or het job's id would name all of its parts.
    where = [f"cluster={cluster.lower()}", f"jobid={slurm_id}"]
    command = ["sacctmgr", "--immediate", "modify", "job", "where", *where]
    try:
        sacct.run([*command, "set", f"AdminComment={comment}"], _LIMIT_S)
    except GpuEnergyError as error:
        return Outcome(slurm_id, "failed", str(error))
    return Outcome(slurm_id, "written", comment)


@click.command()
@directory_option
@job_option
@date_option(
    "--since",
    help=f"Jobs that ended from this day on, and not just in the last {_COMMENT_DAYS} days.",
)
@list_option("--cluster", metavar="NAME,...", help="Only these clusters' jobs.")
@click.option(
    "--append",
    is_flag=True,
    help="Also write beside other text. A change that its owner makes at that moment is lost.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be written, and write nothing.")
def comment(
    directory: Path,
    ids: Sequence[str],
    since: float | None,
    cluster: tuple[str, ...],
    append: bool,
    dry_run: bool,
) -> None:
    """Copy each finished job's total into its AdminComment, so that sacct shows it.

    Run it on one host, as a Slurm administrator, from cron or a timer. A field that holds other
    text is left alone, and a second run changes only totals that have changed.
    """
    selection = Selection(cluster=cluster)
    if ids and since is not None:
        raise click.UsageError("Give --job or --since, not both.")
    if ids:
        listing = find_jobs(directory, selection, ids)
    else:
        since_s = time.time() - _COMMENT_DAYS * 86400 if since is None else since
        listing = recent_jobs(directory, selection, since_s)
    tell(listing.notes)
    counts: Counter[str] = Counter()
    for job, result, detail in copy_totals(listing.jobs, dry_run=dry_run, append=append):
        counts[result] += 1
        if result not in ("current", "waiting") or ids:
            click.echo(printable(f"{job}: {result}: {detail}".removesuffix(": ")))
    click.echo(", ".join(f"{count} {result}" for result, count in counts.items()) or "No jobs")
    if counts["failed"]:
        raise ClearError("sacctmgr refused some jobs. It needs a Slurm administrator's rights.")
