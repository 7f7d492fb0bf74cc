"""`gpuenergy-slurm invoice` and `close`."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from gpuenergy_magic.cli.terminal import note
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report import units
from gpuenergy_magic.report.renderers.text import render
from gpuenergy_magic.system.clock import wall_s

from ..records.job_record import (
    CLOSED,
    STALE_S,
    Record,
    health_path,
    own_dir,
    published_health,
    running_path,
)
from ..records.job_warnings import CutShort, with_notices
from . import ledger, options
from .consumption import site_zone
from .export_rows import local_iso
from .invoice import KEYS, invoice_view, make_invoice
from .ledger import Invoice, Problem
from .query import open_records
from .record_files import sees_only_own
from .selection import Selection, States, in_zone, month_after, month_start_s, months

_MOST_PROBLEMS = 50


def _month(_: click.Context, __: click.Parameter, text: str) -> str:
    with suppress(ValueError):
        if 1970 < (day := datetime.strptime(text, "%Y-%m")).year < 9999:
            return f"{day:%Y-%m}"
    raise click.BadParameter(f"{text!r} is not a month such as 2026-12.")


@click.command()
@click.argument("name", metavar="YYYY-MM", callback=_month)
@options.directory_option
@options.keys_option(KEYS, "What each row is for, by default an account.")
@options.state_option
@options.acknowledge_option
@click.option("--draft", is_flag=True, help="Show the bill, but do not close the month.")
@options.writing
def invoice(
    name: str,
    directory: Path,
    by: Sequence[str],
    states: States,
    reason: str | None,
    draft: bool,
    output: options.Output,
) -> None:
    """Bill a month, and write invoice-YYYY-MM.csv and .html.

    If nothing is missing, unknown, unpriced or still running, the month is closed and the status
    is 0. From then on it comes out the same, and a late record goes on the next month.
    """
    if draft and reason:
        raise click.UsageError("Give --draft or --acknowledge, not both.")
    if not (draft or states.admits("COMPLETED")):
        raise click.UsageError(
            "This would close the month without its completed jobs. To leave a state out, write "
            "--state not:NODE_FAIL. To look at one, add --draft."
        )
    if sees_only_own(directory):
        raise GpuEnergyError("An invoice needs every record, and you may read only your own.")
    if by_default := not output.suffixes:
        output = options.Output([Path(f"invoice-{name}{suffix}") for suffix in (".csv", ".html")])
    closed = ledger.closed_months(directory)
    problems: list[Problem] = []
    if name in closed:
        bill = ledger.closed_invoice(directory, name)
        with suppress(GpuEnergyError):  # a reader may have no right to write
            if name not in ledger.closings(directory):  # the command that closed it was killed
                ledger.add_closing(directory, name)
        if reason or (states and bill.scope != Selection(states=states).describe()):
            note(f"{name} is closed, so --state and --acknowledge no longer change it.")
    else:
        # Never the reader's own TZ: the site's zone, or else the last invoice's, or the host's.
        zone = ledger.closed_invoice(directory, closed[-1]).time_zone if closed else None
        with in_zone(site_zone(directory) or zone):
            bill, problems = _new_invoice(directory, name, closed, states)
            problems = _unaccepted(directory, problems, reason, bill.notes)
            if not (problems or draft):
                bill.closed = local_iso(wall_s())
                ledger.store_invoice(directory, bill, closed)
    output.write(view := invoice_view(bill, by or ("account",)))
    if by_default:
        click.echo(render(view.summary()))
    else:
        options.tell(bill.notes)
    if problems:
        can_accept = all(problem.keys for problem in problems)
        advice = " If this cannot be repaired, add --acknowledge REASON." if can_accept else ""
        note(f"{name} stays open.{advice}")
        sys.exit(1)


def _new_invoice(
    directory: Path, name: str, closed: Sequence[str], states: States
) -> tuple[Invoice, list[Problem]]:
    """Return a month's invoice and its problems. `closed` are the months that have an invoice."""
    read, closings = partial(ledger.closed_invoice, directory), ledger.closings(directory)
    follows, precedes = month_after(name, -1) in closed[-1:], month_after(name) in closed[:1]
    # Invoices meet exactly, even if the time zone has changed since.
    since_s = read(closed[-1]).end_s if follows else month_start_s(name)
    until_s = read(closed[0]).start_s if precedes else month_start_s(month_after(name))
    ever = sorted({*closed, *closings})
    lost = [one for one in months(ever[0], ever[-1]) if one not in closed] if ever else []
    first_s = month_start_s(lost[0]) if lost and lost[0] < name else since_s
    selection = Selection(since_s=since_s, until_s=until_s, states=states)
    with open_records(directory, selection) as records:
        bill, problems = make_invoice(records, name, map(read, closed if follows else ()), first_s)
    if closed and not (follows or precedes):
        text = f"Months close in order, and {closed[0]} to {closed[-1]} are closed."
        problems.append(Problem(text))
    for one in lost:
        text = f"The invoice for {one} is gone. Restore it, or its energy is billed again."
        problems.append(Problem(text, [f"invoice {one} {closings.get(one)}"]))
    return bill, problems


def _unaccepted(
    directory: Path, problems: list[Problem], reason: str | None, notes: list[str]
) -> list[Problem]:
    """Acknowledge the problems if there is a reason, and note them. Return those that remain."""
    if reason and all(problem.keys for problem in problems):
        ledger.acknowledge(directory, problems, reason)
    accepted = ledger.acknowledgements(directory)
    problems.sort(key=lambda problem: (bool(problem.reason_in(accepted)), bool(problem.keys)))
    for problem in problems[:_MOST_PROBLEMS]:
        why = problem.reason_in(accepted)
        notes.append(f"{problem.text} Acknowledged: {why}" if why else problem.text)
    if rest := len(problems[_MOST_PROBLEMS:]):
        notes.append(f"There are {rest:,} more problems. `report --audit` lists such jobs.")
    return [problem for problem in problems if not problem.reason_in(accepted)]


@click.command()
@click.option("--node", metavar="NAME", required=True, help="Slurm's name for the node.")
@options.list_option("--cluster", metavar="NAME,...", help="Only this cluster's node of that name.")
@options.directory_option
def close(node: str, cluster: tuple[str, ...], directory: Path) -> None:
    """End the jobs of a node that will not come back, with what it last reported.

    They are billed as "at least". If the node does return, its own records replace these.
    """
    selection = Selection(cluster=cluster)
    with open_records(directory, selection, only_running=True) as records:
        rows = records.rows("FROM selected WHERE running AND part = 1 ORDER BY folder, line")
        found = records.with_details(row for row in rows if row["node"] == node)
        jobs = [record for _, record in found if record]
    reports = [one for one in published_health(directory) if one.node == node]
    reports = [one for one in reports if selection.admits_name("cluster", one.cluster)]
    times_s = [job.end for job in jobs] + [one.time for one in reports]
    if not times_s:
        raise GpuEnergyError(f"{directory} has nothing open for a node named {node}.")
    if (silent_s := wall_s() - max(times_s)) < STALE_S:
        raise GpuEnergyError(f"{node} reported {silent_s:.0f} s ago, so it is still running.")
    copies = [own_dir(directory, job.uid) for job in jobs if job.uid is not None]
    for top in filter(os.path.isdir, dict.fromkeys([*copies, directory])):
        if own := [job for job in jobs if running_path(top, job).exists()]:
            ledger.add_file(top / CLOSED / f"{wall_s():.6f}.jsonl", map(_ended, own))
            for job in own:
                ledger.remove_file(running_path(top, job))
    for one in reports:
        ledger.remove_file(health_path(directory, one))
    click.echo(units.printable(f"Closed {node}, with {units.counted(len(jobs), 'job')}."))


def _ended(record: Record) -> Record:
    return with_notices(replace(record, running=False, complete=False), CutShort.NODE_CLOSED())
