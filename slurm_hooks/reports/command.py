"""`gpuenergy-slurm report`."""

import sys
from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import Any

import click

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report import units

from . import audit as auditing
from . import ledger, options
from .export_rows import job_row
from .job_lookup import Listing, find_jobs, find_steps, list_jobs, stream_jobs
from .query import Records, open_records
from .report_contents import jobs_view, totals_view
from .selection import Selection, scope
from .totals import totals

_KEYS = ("month", "account", "user", "partition", "qos", "cluster", "node", "model")
_NOTHING_READ = "No job was found, but some records are missing or could not be read."


@click.command()
@options.directory_option
@options.job_option
@click.option("--steps", is_flag=True, help="With --job, show the energy of each step.")
@options.keys_option(_KEYS, "Show totals.")
@click.option(
    "--audit",
    is_flag=True,
    help="List the GPU jobs in sacct whose record is missing or of another duration, or with --by "
    "count them. The status is 1 if there are any, or if sacct cannot tell.",
)
@options.acknowledge_option
@options.date_option("--since", "since_s", unset=-inf, help="Jobs that ended from this day on.")
@options.date_option("--until", "until_s", unset=inf, help="Up to and including this day.")
@options.selecting
@options.state_option
@options.writing
@click.option("--no-sacct", is_flag=True, help="Do not ask sacct for names or for missing jobs.")
@click.option("--no-cache", is_flag=True, help="Read every file, and keep no cache.")
def report(
    directory: Path,
    ids: Sequence[str],
    steps: bool,
    by: tuple[str, ...],
    audit: bool,
    reason: str | None,
    output: options.Output,
    no_sacct: bool,
    no_cache: bool,
    **filters: Any,
) -> None:
    """Show the GPU energy of one job or its steps, of a list of jobs, or in total.

    \b
    gpuenergy-slurm report --job $SLURM_JOB_ID --steps
    gpuenergy-slurm report --by month,account --since 2026-01-01 --save year.html
    """
    selection, ask_sacct = Selection(**filters), not no_sacct
    needs_sacct = audit or selection.states or "qos" in by
    refusals = {
        "Give --job for jobs or --by for totals, not both.": by and ids,
        "Give --job, or --audit or --state, not both.": needs_sacct and ids,
        "Give --no-sacct, or --audit, --state or --by qos, not both.": needs_sacct and no_sacct,
        "--steps needs --job.": steps and not ids,
        "--acknowledge needs --audit.": reason and not audit,
        "--since must come before --until.": selection.since_s >= selection.until_s,
    }
    for message, applies in refusals.items():
        if applies:
            raise click.UsageError(message)
    words = scope(directory, selection)
    if ids:
        if steps or any("." in text for text in ids):
            found = find_steps(directory, selection, ids, ask_sacct=ask_sacct, required=True)
        else:
            found = find_jobs(directory, selection, ids, ask_sacct=ask_sacct)
        output.write(jobs_view(found, words), found.notes)
        if found.bad_prices:
            sys.exit(1)
        return
    with open_records(directory, selection, use_cache=not no_cache) as records:
        if records.has_losses and not (audit or records.count("records WHERE named AND in_period")):
            options.tell(records.all_notes())
            raise GpuEnergyError(_NOTHING_READ)
        is_stream = output.suffixes and not (by or audit or ".html" in output.suffixes)
        checked = auditing.audit(records) if needs_sacct else None
        if not (needs_sacct or is_stream):
            checked = auditing.quick_audit(records, ask_sacct=ask_sacct)
        passed = not checked or _note_audit(records, checked, reason, listed=audit and not by)
        if by:
            view = totals_view(totals(records, by, checked), records, words)
            output.write(view, records.all_notes())
        elif audit and checked:
            output.write(auditing.audit_view(checked, records, words), records.all_notes())
        elif is_stream:  # there is no page, and the notes are known only at the end
            view = jobs_view(Listing([], []), words)
            output.write(view._replace(rows=lambda: map(job_row, stream_jobs(records, ask_sacct))))
            options.tell(records.all_notes())
        else:
            is_whole = bool(checked and not checked.problems(records))
            found = list_jobs(records, ask_sacct=ask_sacct, checked=is_whole)
            output.write(jobs_view(found, words), found.notes)
    if records.prices.has_mistake or (audit and not passed):
        sys.exit(1)


def _note_audit(
    records: Records, checked: auditing.Audit, reason: str | None, *, listed: bool
) -> bool:
    """Note what an audit found, and return whether all of it has been acknowledged."""
    problems = checked.problems(records)
    if reason:
        ledger.acknowledge(records.directory, problems, reason)
    records.notes += [problem.text for problem in checked.blind_spots]
    if checked.findings and not listed:
        jobs = units.counted(len(checked.findings), "GPU job")
        records.notes.append(
            f"Records are missing or wrong for {jobs} in sacct. --audit lists them."
        )
    accepted = ledger.acknowledgements(records.directory)
    return all(problem.reason_in(accepted) for problem in problems)
