"""`gpuenergy-slurm report` and `gpuenergy-slurm comment`."""

import math
import time
from collections import Counter
from datetime import date, datetime, timedelta
from pathlib import Path

import click

from gpuenergy_magic.cli.terminal import ClearError, note
from gpuenergy_magic.files import saving
from gpuenergy_magic.render.renderers.text import render as render_text
from gpuenergy_magic.render.units import printable

from .figures.applied_factors import factors_of
from .figures.consumption import Totals
from .figures.job_lookup import Listing, find_jobs, recent_jobs
from .reading.record_files import DIRECTORY_VARIABLE
from .reading.record_filter import Selection
from .views import report_contents

_COMMENT_DAYS = 7


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """Parse a date or a time. A day means its start for --since, and its end for --until."""
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        if option.name == "until" and len(text) <= len(date.min.isoformat()):
            moment += timedelta(days=1)
        return moment.timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is not like 2026-01-31 or 2026-01-31T18:00.") from None


def _job_ids(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",")]


_directory = click.option(
    "--accounting-dir",
    "directory",
    type=click.Path(path_type=Path, readable=False),
    required=True,
    envvar=DIRECTORY_VARIABLE,
    show_envvar=True,
    help="Where the hooks put the records.",
)
_jobs = click.option(
    "--job",
    "ids",
    metavar="ID",
    multiple=True,
    callback=_job_ids,
    help="Such as 123, an array's task 123_4, a het component 123+1, or '123_*' for all.",
)
_cluster = click.option("--cluster", metavar="NAME", help="Only this cluster's jobs.")


@click.command()
@_directory
@_jobs
@click.option(
    "--by",
    type=click.Choice(["user", "account", "partition", "node", "model"]),
    help="Show totals, and not jobs.",
)
@click.option("--since", metavar="DATE", callback=_moment, help="Jobs that ended from this day on.")
@click.option("--until", metavar="DATE", callback=_moment, help="Up to and including this day.")
@click.option("--user", metavar="NAME", help="Only this user's jobs.")
@click.option("--account", metavar="NAME", help="Only this account's jobs.")
@click.option("--partition", metavar="NAME", help="Only this partition's jobs.")
@_cluster
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--save", type=click.Path(path_type=Path), help="Write a .html, .csv or .json file.")
@click.option("--no-sacct", is_flag=True, help="Do not ask sacct for jobs' names.")
def report(
    directory: Path,
    ids: list[str],
    by: str | None,
    since: float | None,
    until: float | None,
    as_json: bool,
    as_csv: bool,
    save: Path | None,
    no_sacct: bool,
    **names: str | None,
) -> None:
    """Show the GPU energy of one job, of a list of jobs, or in total.

    \b
    gpuenergy-slurm report --accounting-dir DIR --job $SLURM_JOB_ID
    gpuenergy-slurm report --accounting-dir DIR --by account --since 2026-01-01 --save year.html
    """
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if by and ids:
        raise click.UsageError("Give --job for jobs or --by for totals, not both.")
    since_s, until_s = -math.inf if since is None else since, math.inf if until is None else until
    if since_s >= until_s:
        raise click.UsageError("--since must come before --until.")
    if save:
        saving.check_target(save, report_contents.SUFFIXES)
    selection = Selection(since_s=since_s, until_s=until_s, **names)
    found: Totals | Listing
    if by:
        from .figures.totals import totals

        found = totals(directory, by, selection)
    else:
        found = find_jobs(directory, selection, ids, ask_sacct=not no_sacct)
    factors = factors_of(directory, found, selection.cluster)
    for text in found.notes:
        note(printable(text))
    if not (found.overall.jobs or found.overall.complete):
        raise ClearError("No job was found, but some records could not be read.")
    contents = report_contents.contents(found, factors, selection.describe())
    if save:
        saving.save(contents, save)
        note(f"Saved {save}.")
    if as_json or as_csv:
        for piece in saving.encode(contents, ".json" if as_json else ".csv"):
            click.echo(piece, nl=False)
    elif not save:
        click.echo(render_text(report_contents.summary(found, factors, selection.describe())))


@click.command()
@_directory
@_jobs
@click.option(
    "--since",
    metavar="DATE",
    callback=_moment,
    help=f"Jobs that ended from this day on, and not just in the last {_COMMENT_DAYS} days.",
)
@_cluster
@click.option("--dry-run", is_flag=True, help="Show what would be written, and write nothing.")
def comment(
    directory: Path, ids: list[str], since: float | None, cluster: str | None, dry_run: bool
) -> None:
    """Copy each finished job's total into its AdminComment, so that sacct shows it.

    Run it on one host, as a Slurm administrator, from cron or a timer. What the field holds is
    kept, and a second run changes only totals that have changed.
    """
    from .admin_comment import copy_totals

    selection = Selection(cluster=cluster)
    if ids and since is not None:
        raise click.UsageError("Give --job or --since, not both.")
    if ids:
        listing = find_jobs(directory, selection, ids)
    else:
        since_s = time.time() - _COMMENT_DAYS * 86400 if since is None else since
        listing = recent_jobs(directory, selection, since_s)
    for text in listing.notes:
        note(printable(text))
    counts: Counter[str] = Counter()
    for outcome in copy_totals(listing.jobs, dry_run=dry_run):
        result = "to be written" if dry_run and outcome.result == "written" else outcome.result
        counts[result] += 1
        if outcome.result not in ("current", "waiting") or ids:
            click.echo(printable(f"{outcome.job}: {result}: {outcome.detail}".removesuffix(": ")))
    click.echo(", ".join(f"{count} {result}" for result, count in counts.items()) or "No jobs")
    if counts["failed"]:
        raise ClearError("sacctmgr refused some jobs. It needs a Slurm administrator's rights.")
