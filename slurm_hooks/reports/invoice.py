"""Making a month's invoice, and showing it.

A record is split at each month's end and change of price. An invoice charges all that was used from
the first closed month's start to its own end, less what earlier invoices hold of the same record.
So a late or corrected record is neither lost nor billed twice.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

from gpuenergy_magic.cost import J_PER_KWH, Factors
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report import units
from gpuenergy_magic.report.model import REMARKS, Report, Table
from gpuenergy_magic.results.usage import known_sum

from ..records.job_warnings import JobWarning
from . import sacct
from .audit import audit
from .consumption import add_by_factors
from .export_rows import COSTS, PERIOD, Fields, View, local_iso, pick
from .job_tables import figure, heading, money, rates
from .ledger import Charge, Invoice, Problem
from .query import Records, Row
from .selection import month, month_start_s, months, named_jobs, zone_name
from .steps import RecordCurve

_ROUNDING_J = 0.005
_OWNER = ("cluster", "node", "account", "user", "partition", "qos")
_BILLED = "id IN (FROM billed)"
_Part = tuple[float, float]
"""When a part of a record began, and its energy in joules."""


class _Amount(NamedTuple):
    """Some energy, and the terms on which it is charged."""

    energy_j: float
    month: str
    factors: Factors
    left_out: bool


def make_invoice(
    records: Records, name: str, earlier: Iterable[Invoice], first_s: float
) -> tuple[Invoice, list[Problem]]:
    """Bill the selection's period as the month `name`. Also return the invoice's problems.

    Nothing is billed from before both `first_s` and the earlier invoices.
    """
    since_s, until_s = records.selection.since_s, records.selection.until_s
    paid = defaultdict(list)
    for closed in earlier:
        first_s = min(first_s, closed.start_s)
        for one in closed.charges:
            terms = one.month, closed.rates[one.rate], one.left_out
            paid[one.record].append(_Amount(one.energy_j or 0.0, *terms))
    paid_j = {record: sum(one.energy_j for one in own) for record, own in paid.items()}
    in_range = f'part = 1 AND start < {until_s} AND "end" >= {first_s}'
    due = {
        # A record that began before the first invoice is never billed whole, and is not late.
        row["id"]: since_s if row["start"] < first_s and row["id"] in paid else row["start"]
        for row in records.rows(f"SELECT id, start, record_j FROM records WHERE {in_range}")
        if abs((row["record_j"] or 0.0) - paid_j.get(row["id"], math.inf)) > _ROUNDING_J
    }
    jobs_s = {}
    try:
        found = audit(records, to_bill=due)
        problems = found.problems(records)
        jobs_s = {one.overlong: one.row.duration_s for one in found.findings}
    except GpuEnergyError as error:
        keys = [f"unchecked {name}", *(f"unchecked {key}" for key in records.skipped.losses)]
        problems = [Problem(f"Jobs with no record were not looked for. {error}", keys)]
    records.fill("due", {"id": "TEXT", "job_s": "DOUBLE"}, ((one, jobs_s.get(one)) for one in due))
    # A job lasts 0 s in sacct if its end was lost, and `sacctmgr show runaway` then ended it.
    rows = records.rows(
        """SELECT *, coalesce(start + nullif(job_s, 0), 'inf') AS job_end_s
        FROM records JOIN due USING (id) WHERE part = 1 ORDER BY folder, line"""
    )
    factors: dict[Factors, int] = {}
    charges = []
    for row, parts in _split(records, rows, first_s):
        for owed in _owed(records, row, parts, paid.get(row["id"], [])):
            rate = factors.setdefault(owed.factors, len(factors))
            charges.append(_charge(row, rate, owed))
    records.fill("billed", {"id": "TEXT"}, ([one.record] for one in charges if not one.left_out))
    problems += _record_problems(records, name)
    used = {one.rate for one in charges if not one.left_out}
    if records.prices.has_mistake:
        problems.append(Problem("Nothing can be priced until the configuration is corrected."))
    elif records.prices.differ_from_nodes:
        problems.append(Problem("This host and the nodes must have the same prices."))
    elif any(one.price_per_kwh is None and rate in used for one, rate in factors.items()):
        problems.append(Problem("Some energy has no price. Set price_per_kwh in gpuenergy.toml."))
    if records.now_s < until_s:
        problems.append(Problem("The month has not ended."))
    clusters = {one.cluster for one in charges}
    changes_s = [t for cluster in clusters for t in records.prices.changes_s(cluster)]
    invoice = Invoice(
        month=name,
        time_zone=zone_name(),
        start=local_iso(since_s),
        end=local_iso(until_s),
        scope=records.selection.describe(with_period=False),
        simulated=records.count(f"records WHERE simulated AND {_BILLED}") > 0,
        complete=not problems,
        notes=list(dict.fromkeys(records.notes)),
        rates=list(factors),
        rate_changes=sorted({local_iso(t)[:10] for t in changes_s if since_s < t < until_s}),
        charges=charges,
    )
    return invoice, problems


def _split(
    records: Records, rows: Iterator[Row], first_s: float
) -> Iterator[tuple[Row, list[_Part]]]:
    """Yield each record with its parts from `first_s` to the invoice's end, if it has any."""
    until_s, spanning = records.selection.until_s, []
    starts_s = map(month_start_s, months(month(first_s), month(until_s)))
    months_s = [first_s, until_s, *(at_s for at_s in starts_s if at_s > first_s)]
    for row in rows:
        changes_s = chain(months_s, records.prices.changes_s(row["cluster"]), [row["job_end_s"]])
        if cuts_s := sorted({at_s for at_s in changes_s if row["start"] < at_s < row["end"]}):
            spanning.append(row | {"cuts_s": cuts_s})
        elif row["start"] >= first_s:  # only a record that is cut needs its curve
            yield row, [(row["start"], row["record_j"] or 0.0)]
    for row, record in records.with_details(spanning):
        if record is None:
            raise GpuEnergyError(" ".join(["A record cannot be split.", *records.skipped.notes()]))
        if JobWarning.CLOCK_STEPPED.code in record.warning_codes:  # sacct's duration may be wrong
            row["job_end_s"] = math.inf
        so_far_j = [0.0, *map(RecordCurve(record).at, row["cuts_s"]), row["record_j"] or 0.0]
        parts = zip([row["start"], *row["cuts_s"]], pairwise(so_far_j), strict=True)
        yield row, [(at_s, b - a) for at_s, (a, b) in parts if first_s <= at_s < until_s]


def _owed(
    records: Records, row: Row, parts: Sequence[_Part], paid: Sequence[_Amount]
) -> Iterator[_Amount]:
    """Yield each part of a record that no earlier invoice holds."""
    # An attempt is left out for ever, so only a final state can decide that.
    by_state = not row["has_state"] and row["state"] not in ("", *sacct.RUNNING)
    credit_j = sum(one.energy_j for one in paid)
    for start_s, energy_j in parts:
        covered_j = min(credit_j, energy_j)
        credit_j -= covered_j
        if not paid or energy_j - covered_j > _ROUNDING_J:
            factors = records.prices.at(row["cluster"], start_s)
            left_out = by_state or start_s >= row["job_end_s"] or any(p.left_out for p in paid)
            yield _Amount(energy_j - covered_j, month(start_s), factors, left_out)
    # A corrected record may have less than was billed. The excess goes back as it was charged.
    charged_j: dict[tuple[str, Factors, bool], float] = defaultdict(float)
    for one in paid:
        charged_j[one.month, one.factors, one.left_out] += one.energy_j
    for terms, energy_j in reversed(charged_j.items()):
        if (refund_j := min(credit_j, energy_j)) > _ROUNDING_J:
            credit_j -= refund_j
            yield _Amount(-refund_j, *terms)


def _charge(row: Row, rate: int, owed: _Amount) -> Charge:
    share = owed.energy_j / row["record_j"] if row["record_j"] else 1.0
    return Charge(
        record=row["id"],
        job=row["job_id"],
        **{name: row[name] for name in _OWNER},
        month=owed.month,
        rate=rate,
        energy_j=None if row["record_j"] is None else round(owed.energy_j, 3),
        complete=row["complete"],
        consumed_energy_raw_j=row["node_j"] and round(row["node_j"] * share, 3),
        left_out=owed.left_out,
    )


def _record_problems(records: Records, name: str) -> list[Problem]:
    """Return what the records themselves show to be lacking. The audit finds missing nodes."""
    # A job that runs on a silent node has nothing new to bill, but its energy is still missing.
    unfinished = f"state IN {sacct.RUNNING} AND start < {records.selection.until_s}"
    kinds = {
        f"running AND ({_BILLED} OR {unfinished})": (
            "Still running, or on a node that has stopped reporting"
        ),
        f"{_BILLED} AND NOT (complete OR running)": "Energy partly or wholly unknown",
        f"{_BILLED} AND mapping_doubtful": "Another GPU than the job's may have been measured",
    }
    if records.selection.states:
        kinds[f"{_BILLED} AND state = ''"] = "Billed despite --state, since sacct gave no state"
    problems = []
    for condition, text in kinds.items():
        rows = list(records.rows(f"SELECT id, job_id, running FROM records WHERE {condition}"))
        if jobs := {row["job_id"] for row in rows}:
            keys = [f"part {name} {row['id']} {row['running']}" for row in rows]
            problems.append(Problem(f"{text}: {named_jobs(jobs)}.", keys))
    return problems + [Problem(text, [f"backlog {name}"]) for text in records.backlog]


KEYS = ("account", "user", "partition", "qos", "cluster", "node", "job")
_COLUMNS = (
    *("jobs", "energy_j", "energy_kwh", *COSTS, "consumed_energy_raw_j", "complete", "used_in"),
    *("month", *PERIOD, "closed", "simulated", "version"),
)
_METHOD = (
    "Cost is kWh × PUE × price, for the GPUs only. A job that spans a month's end or a change of "
    "price is split there, by its measured energy. No job pays for time after its end."
)


def invoice_view(invoice: Invoice, by: Sequence[str]) -> View:
    """Return a row for each group, month of use and rate, so that each row has one price."""
    if {"node", "job"} & set(by) and len({one.cluster for one in invoice.charges}) > 1:
        by = list(dict.fromkeys([*by, "cluster"]))  # clusters can have the same names and ids
    groups: dict[tuple[tuple[str | int, ...], str, int], list[Charge]] = defaultdict(list)
    for one in invoice.charges:
        if not one.left_out:
            groups[tuple(getattr(one, key) for key in by), one.month, one.rate].append(one)
    lines = [_line(invoice, by, groups[key]) for key in sorted(groups)]
    return View((*by, *_COLUMNS), lambda: lines, partial(_summary, invoice, by, lines))


def _line(invoice: Invoice, by: Sequence[str], charges: Sequence[Charge]) -> Fields:
    energy_j, factors = known_sum(one.energy_j for one in charges), invoice.rates[charges[0].rate]
    return pick(by, charges[0]) | pick(
        _COLUMNS,
        invoice,
        factors,
        jobs=len({(one.cluster, one.job) for one in charges}),
        energy_j=energy_j,
        energy_kwh=energy_j and energy_j / J_PER_KWH,
        gpu_cost=None if energy_j is None else factors.cost(energy_j),
        gpu_co2_g=None if energy_j is None else factors.co2_g(energy_j),
        consumed_energy_raw_j=known_sum(one.consumed_energy_raw_j for one in charges),
        complete=invoice.complete and all(one.complete for one in charges),
        used_in=charges[0].month,
        period_start=invoice.start,
        period_end=invoice.end,
    )


def _summary(invoice: Invoice, by: Sequence[str], lines: Sequence[Fields]) -> Report:
    known = {name for line in lines for name, value in line.items() if value is not None}
    cells, costs = [], defaultdict[str, float](float)
    for line in lines:
        price, used_in = line["price_per_kwh"], line["used_in"]
        row = {heading(key): str(line[key] or "(unknown)") for key in by} | {
            "Cost": money(line["gpu_cost"], line["currency"]),
            "kWh": figure(line["energy_kwh"]),
            "Price per kWh": "none" if price is None else f"{price:g}",
            "Jobs": f"{line['jobs']:,}",
            REMARKS: "" if used_in == invoice.month else f"late: used in {used_in}",
        }
        if "gpu_co2_g" in known:
            row["kg CO₂e"] = figure(line["gpu_co2_g"], 1000)
        if "consumed_energy_raw_j" in known:
            row["ConsumedEnergyRaw kWh"] = figure(line["consumed_energy_raw_j"], J_PER_KWH)
        cells.append(row)
        if line["gpu_cost"] is not None:  # as shown, so that the page adds up
            costs[line["currency"]] += float(money(line["gpu_cost"]).replace(",", ""))
    billed = sorted((one for one in invoice.charges if not one.left_out), key=lambda one: one.rate)
    by_rate = add_by_factors((invoice.rates[one.rate], one.energy_j or 0.0) for one in billed)
    notes = [f"{units.energy(j)} at {rates(factors)}." for factors, j in by_rate.items()]
    if left_out_j := [one.energy_j or 0.0 for one in invoice.charges if one.left_out]:
        notes.append(f"Left out: {units.energy(sum(left_out_j))}.")
    cost = " + ".join(money(amount, currency) for currency, amount in costs.items())
    energy_kwh = figure(sum(by_rate.values()), J_PER_KWH)
    total = f"{cost} for {energy_kwh} kWh" if cost else f"{energy_kwh} kWh, of unknown cost"
    return Report(
        listing=True,
        title=f"{'Invoice' if invoice.closed else 'Draft invoice'} for GPU energy, {invoice.month}",
        simulated=invoice.simulated,
        lead=units.at_least(invoice.complete) + total if lines else "No jobs",
        context=[
            f"from {_minute(invoice.start)} to {_minute(invoice.end)} ({invoice.time_zone})",
            *(f"new rates from {day}" for day in invoice.rate_changes),
            invoice.scope,
            f"closed {_minute(invoice.closed)}" if invoice.closed else "not closed",
        ],
        notes=notes,
        warnings=invoice.notes,
        tables=[Table.of(cells, "Cost")],
        footnotes=[_METHOD],
    )


def _minute(iso: str) -> str:
    return iso[:16].replace("T", " ")
