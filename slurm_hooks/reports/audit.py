"""Comparing the records with sacct: which GPU jobs lack one, and whose duration differs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report import units
from gpuenergy_magic.report.model import Report, Table

from . import sacct
from .export_rows import JOB_NAMES, View, pick, times
from .ledger import Problem, acknowledgements
from .query import SLURM_COLUMNS, Records, Row
from .selection import minute

LIMIT_S = 1800.0
MOST_CHECKED_UNASKED = 20_000
"""Over more records than this, a check would burden Slurm's database, so it needs --audit."""
_DELIVERY_S = 60.0
"""A job's first provisional record is due long before this, as is its final one after its end."""
_DAYS_WITH_NO_RECORDS = 7
NO_RECORD = "no record"


class AuditFinding(NamedTuple):
    """An attempt in sacct whose records are wrong. Its row names only the nodes concerned."""

    row: sacct.Row
    text: str
    overlong: str = ""
    """The id of the record, if it goes on after the job's end."""

    @property
    def problem(self) -> Problem:
        row = self.row
        key = f"job {row.cluster}/{row.job_id}/{row.start_s}/{row.node_list}"
        # To accept that a record is missing is not to accept whichever one comes later.
        key += "" if self.text == NO_RECORD else " duration"
        return Problem(f"Job {row.slurm_id} on {row.node_list}: {self.text}.", [key])


@dataclass(frozen=True)
class Audit:
    checked: int
    """The selected GPU jobs in sacct. Each attempt of a requeued job counts."""
    findings: list[AuditFinding]
    blind_spots: list[Problem]
    """Reasons why sacct may not have shown every GPU job."""
    since_s: float | None
    """Where the period began, if the selection did not say."""

    @property
    def missing(self) -> list[sacct.Row]:
        return [one.row for one in self.findings if one.text == NO_RECORD]

    def problems(self, records: Records) -> list[Problem]:
        """Return all that keeps the records from being known to be whole."""
        unread = [
            Problem(text, [key.replace(str(records.directory), "")])
            for key, text in records.skipped.losses.items()
        ]
        return [*(one.problem for one in self.findings), *self.blind_spots, *unread]


def audit(
    records: Records, limit_s: float = LIMIT_S, *, to_bill: Mapping[str, float] | None = None
) -> Audit:
    """Compare sacct with the records, and put its states, QOS and node energy into the query.

    An invoice gives `to_bill`, the id and the start of each record that it charges. Then those are
    checked, however late, and so is every job that ran in the period without ending in it.
    """
    selection, now_s = records.selection, records.now_s
    overlapping, to_bill = to_bill is not None, to_bill or {}
    starts_s = {
        row["cluster"]: row["start"]
        for row in records.rows("SELECT cluster, min(start) AS start FROM records GROUP BY ALL")
        if selection.admits_name("cluster", row["cluster"])
    }
    since_s = selection.since_s
    if since_s == -math.inf:  # jobs before the first record had no hooks
        since_s = math.floor(min(starts_s.values(), default=now_s - _DAYS_WITH_NO_RECORDS * 86400))
    clusters = list({name.lower(): name for name in (*selection.cluster, *starts_s)}.values())
    first_s, uid = min([since_s, *to_bill.values()]), records.only_uid
    rows = list(sacct.rows_in_period(first_s, selection.until_s, clusters, uid, limit_s))
    recorded, strangers = _match(records, rows, first_s)

    def is_due(row: sacct.Row) -> bool:
        if row.start_s is None or not selection.admits(row):
            return False
        if (row.start_s > now_s - _DELIVERY_S) if row.end_s is None else (row.end_s > now_s):
            return False
        if any(one["id"] in to_bill for one in recorded.get(row, ())):
            return True
        counted_s = row.start_s if overlapping else row.last_s
        return row.last_s >= since_s and counted_s < selection.until_s

    due = list(filter(is_due, rows))
    gpu_jobs = sorted((row for row in due if row.had_gpus), key=lambda row: row.last_s)
    findings = [one for row in gpu_jobs for one in _findings(row, recorded.get(row, []), now_s)]
    untracked = [row for row in due if row in recorded and not row.had_gpus]
    if not (untracked or any(row.had_gpus for row in rows)):
        untracked = due
    strangers = [
        one
        for one in strangers
        if one["named"]
        and (since_s <= one["end"] or one["id"] in to_bill)
        and one["end"] < now_s - _DELIVERY_S
        and one["start" if overlapping else "end"] < selection.until_s
    ]
    blind_spots = [
        Problem(
            f"sacct shows no GPUs for {units.counted(len(untracked), 'job')}, so it cannot tell "
            "which jobs lack a record. Add gres/gpu, and any gres/shard or gres/mps, to "
            "AccountingStorageTRES in slurm.conf, and restart slurmctld.",
            [f"untracked {row.cluster}/{row.job_id}/{row.start_s}" for row in untracked],
        ),
        Problem(
            f"sacct does not know the jobs of {units.counted(len(strangers), 'record')}, so it may "
            "miss others too. It has purged them, or shows them only to an operator.",
            [f"record {one['id']}" for one in strangers],
        ),
    ]
    blind_spots = [problem for problem in blind_spots if problem.keys]
    first = None if since_s == selection.since_s else since_s
    return Audit(len(gpu_jobs), findings, blind_spots, first)


def quick_audit(records: Records, *, ask_sacct: bool) -> Audit | None:
    """Audit, if that is cheap and sacct answers at once. Otherwise note why not."""
    reason = (
        "The period is long. Add --audit to check it." if ask_sacct else "--no-sacct was given."
    )
    try:
        if ask_sacct and records.count("records WHERE in_period") <= MOST_CHECKED_UNASKED:
            return audit(records, sacct.REPORT_LIMIT_S)
    except GpuEnergyError as error:
        reason = str(error)
    records.notes.append(f"Jobs with no record were not looked for. {reason}")
    return None


def _match(
    records: Records, rows: Sequence[sacct.Row], since_s: float
) -> tuple[dict[sacct.Row, list[Row]], list[Row]]:
    """Return each attempt's records, and the records of which sacct knows nothing."""
    known, recorded, strangers = sacct.by_job(rows), defaultdict(list), []
    for one in records.rows(
        f"""SELECT place, id, cluster, job_id, node, start, "end", running, complete, gpu_count,
            named FROM records WHERE part = 1 AND dated_s >= {since_s - sacct.SLACK_S}
            AND start - {sacct.SLACK_S} < '{records.selection.until_s}'::DOUBLE"""
    ):
        same_id = known.get((one["cluster"].lower(), one["job_id"]), [])
        if row := sacct.nearest_row(same_id, one["start"], one["end"]):
            recorded[row].append(one)
        elif not one["running"]:
            strangers.append(one)
    facts = (
        (one["place"], row.bare_state, row.qos, row.node_energy_j and row.node_energy_j / len(own))
        for row, own in recorded.items()
        for one in own
    )
    records.fill("slurm", SLURM_COLUMNS, facts)
    return recorded, strangers


def _findings(row: sacct.Row, own: list[Row], now_s: float) -> Iterator[AuditFinding]:
    """Yield what is wrong with an attempt's records. A node that gave it no GPU has none."""
    if row.last_s < now_s - _DELIVERY_S:
        own = [one for one in own if not one["running"]]
    heard, gpus = {one["node"] for one in own}, sum(one["gpu_count"] for one in own)
    if not own:
        yield AuditFinding(row, NO_RECORD)
    elif len(heard) < len(row.nodes) and gpus < (row.gpu_count or math.inf):
        silent = ",".join(node for node in row.nodes if node not in heard)
        yield AuditFinding(replace(row, node_list=silent), NO_RECORD)
    least_s, most_s = row.record_range_s()
    for one in own:
        too_long = (record_s := one["end"] - one["start"]) > most_s
        # A record that was cut short says so itself.
        if too_long or (one["complete"] and record_s < least_s):
            text = f"its record lasts {record_s:,.0f} s, and the job {row.duration_s:,.0f} s"
            overlong = one["id"] if too_long else ""
            yield AuditFinding(replace(row, node_list=one["node"]), text, overlong)


_COLUMNS = (*JOB_NAMES, "start", "end", "nodes", "version", "problem", "acknowledged")
_HEADER = ("Job", "User", "Account", "Nodes", "Ended", "State")
_ADVICE = (
    "On each of these nodes, run `gpuenergy-slurm flush`, and then `gpuenergy-slurm check`. "
    "--acknowledge REASON accepts what cannot be repaired."
)


def audit_view(found: Audit, records: Records, scope: str) -> View:
    """Return the list of findings."""
    accepted, rows, cells = acknowledgements(records.directory), [], []
    for finding in found.findings:
        (row, text, _), reason = finding, finding.problem.reason_in(accepted)
        given = {"problem": text, "acknowledged": reason} | times(row.start_s, row.end_s)
        rows.append(pick(_COLUMNS, row, **given))
        ended = minute(row.end_s) if row.end_s else ""
        remark = f"{text}, acknowledged: {reason}" if reason else text
        cells.append([row.slurm_id, row.user, row.account, row.node_list, ended, row.state, remark])
    jobs = units.counted(found.checked, "GPU job")
    lead = f"{jobs} in sacct, none without a record" if found.checked else "no GPU job in sacct"
    if found.missing:
        lead = f"no record of {len(found.missing):,} of the {jobs} in sacct"
    if mistimed := len(rows) - len(found.missing):
        lead += f"; {units.counted(mistimed, 'record')} of the wrong duration"
    summary = Report(
        listing=True,
        title="Audit",
        simulated=False,
        lead=f"not conclusive; {lead}" if found.blind_spots else lead,
        context=[scope, "" if found.since_s is None else f"since {minute(found.since_s)}"],
        tables=[Table([*_HEADER, ""], cells, len(_HEADER), remarks=True)],
        footnotes=[_ADVICE] if cells else [],
    )
    return View(_COLUMNS, lambda: rows, lambda: summary)
