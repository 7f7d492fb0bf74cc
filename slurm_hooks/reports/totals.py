"""Totals over any number of records, by any keys."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from gpuenergy_magic.cost import Factors

from . import sacct
from .audit import Audit
from .consumption import GroupTotal, add_by_factors, lower_bound, overall
from .parquet_files import quoted
from .query import FIGURES, Records, Row, rounded
from .selection import month, month_start_s

_Names = tuple[str, ...]


class GroupedTotals(NamedTuple):
    by: _Names
    keys: _Names
    """`by`, and the cluster if that is needed to tell nodes apart."""
    groups: list[GroupTotal]
    overall: GroupTotal


def totals(records: Records, by: _Names, checked: Audit | None) -> GroupedTotals:
    """Add up the selected records. Only what an audit has checked can be complete."""
    # Two clusters can give nodes the same name.
    keys = (*by, "cluster") if "node" in by and "cluster" not in by else by
    groups = _groups(records, keys)
    # A job can be in several groups, so the jobs are counted again.
    (counts,) = records.rows(f"SELECT {_counts(())} FROM selected")
    whole = replace(overall(groups), **counts)
    if whole.incomplete_jobs or records.overdue:
        groups, whole = _with_overdue(groups, keys, records.overdue), lower_bound(whole)
    if checked and (checked.findings or not checked.blind_spots):
        groups = _with_findings(groups, keys, checked)
        (whole,) = _with_findings([whole], (), checked)
    if not checked or checked.blind_spots or records.has_losses:  # it could be anyone's
        whole, *groups = map(lower_bound, (whole, *groups))
    return GroupedTotals(by, keys, _in_order(groups, by, keys), whole)


def _in_order(groups: list[GroupTotal], by: _Names, keys: _Names) -> list[GroupTotal]:
    """Sort groups key by key: months by date, and all else with the largest first."""
    energy_j: dict[_Names, float] = defaultdict(float)
    for total in groups:
        for depth in range(len(by)):
            energy_j[total.names[: depth + 1]] += total.energy_j or 0

    def place(total: GroupTotal) -> list[tuple[float, str]]:
        return [
            (0 if key == "month" else -energy_j[total.names[: depth + 1]], total.names[depth])
            for depth, key in enumerate(keys)
        ]

    return sorted(groups, key=place)


def _by_date(values: Mapping[float, object]) -> str:
    """Return SQL for the value that begins last at or before a record's date."""
    cases = (f"WHEN dated_s >= {t} THEN {quoted(values[t])}" for t in sorted(values, reverse=True))
    return f"CASE {' '.join(cases)} END"


def _counts(keys: Sequence[str]) -> str:
    """Return SQL that counts jobs. DISTINCT is slow, so it is kept for jobs of several records."""
    once = "true" if "model" in keys else "part = 1"
    return ", ".join(
        f"""count(*) FILTER ({which} AND job_size = 1 AND {once})
            + count(DISTINCT CASE WHEN {which} AND job_size > 1 THEN job END) AS {name}"""
        for name, which in (("jobs", "true"), ("incomplete_jobs", "NOT whole"))
    )


def _groups(records: Records, keys: Sequence[str]) -> list[GroupTotal]:
    # DuckDB does not know our time zone, so it is told when each month and each price begins.
    months, changes_s = {month(records.now_s)}, {0.0}
    for row in records.rows("""SELECT DISTINCT cluster, floor("end" / 86400) AS day FROM parts"""):
        months |= {month(row["day"] * 86400), month((row["day"] + 1) * 86400)}
        changes_s.update(records.prices.changes_s(row["cluster"]))
    columns = ", ".join(f'"{key}"' for key in keys)
    names = f"[{columns}] AS names"
    # One node's total lacks nothing when another node's record is missing.
    source = f"""(SELECT * REPLACE ({"complete" if "node" in keys else "whole"} AS whole),
        {_by_date({month_start_s(name): name for name in months})} AS month,
        {_by_date({at_s: at_s for at_s in changes_s})}::DOUBLE AS priced_s FROM selected)"""
    priced: dict[_Names, list[tuple[Factors, float]]] = defaultdict(list)
    # A running job is priced once, in the period in which it ends.
    for row in records.rows(
        f"""SELECT {names}, cluster, priced_s, coalesce(fsum(energy_j), 0) AS energy_j FROM {source}
        WHERE NOT running GROUP BY {columns}, cluster, priced_s ORDER BY priced_s, cluster"""
    ):
        factors = records.prices.at(row["cluster"], row["priced_s"])
        priced[tuple(row["names"])].append((factors, rounded(row)["energy_j"]))
    groups = []
    for row in records.rows(
        f"SELECT {names}, {FIGURES}, {_counts(keys)} FROM {source} GROUP BY {columns}"
    ):
        row = rounded(row)
        row["names"] = tuple(row["names"])
        groups.append(GroupTotal(energy_by_factors=add_by_factors(priced[row["names"]]), **row))
    return groups


def _with_overdue(
    groups: list[GroupTotal], keys: Sequence[str], overdue: Iterable[Row]
) -> list[GroupTotal]:
    """Mark each group that the final record of a job whose node is silent could fall in."""
    first_months: dict[_Names, str] = {}
    for row in overdue:
        first_months.setdefault(tuple(row[k] for k in keys if k != "month"), month(row["end"]))

    def could_hold(total: GroupTotal) -> bool:
        names = dict(zip(keys, total.names, strict=True))
        own_month = names.pop("month", None)
        first = first_months.get(tuple(names.values()))
        return first is not None and (own_month or first) >= first

    return [lower_bound(total) if could_hold(total) else total for total in groups]


def _with_findings(totals: list[GroupTotal], keys: _Names, checked: Audit) -> list[GroupTotal]:
    """Count the jobs that have no record, and mark each group that a finding could concern."""
    counts = Counter(names for job in checked.missing for names in _groups_of(job, keys))
    concerned = {names for one in checked.findings for names in _groups_of(one.row, keys)}
    groups = {names: replace(overall([]), names=names) for names in counts}
    groups |= {total.names: total for total in totals}
    for names, total in groups.items():
        # sacct does not tell a job's GPU model, so it could have been any.
        pairs = zip(keys, names, strict=True)
        if tuple("" if key == "model" else name for key, name in pairs) in concerned:
            total = lower_bound(total)
        groups[names] = replace(total, missing_jobs=counts[names])
    return list(groups.values())


def _groups_of(job: sacct.Row, keys: Sequence[str]) -> Iterator[_Names]:
    special = {"month": [month(job.last_s)], "model": [""], "node": job.nodes}
    return product(*(special[key] if key in special else [getattr(job, key)] for key in keys))
