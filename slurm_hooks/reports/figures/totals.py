"""Totals over any number of records, by DuckDB. Nothing else imports it."""

import os
from collections import defaultdict
from datetime import date
from itertools import count, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...records.job_record import REUSE_GAP_S
from ..reading.record_columns import ROW, TEXTS, batches
from ..reading.record_files import Skipped
from ..reading.record_filter import Selection
from .consumption import Total, Totals, lower_bound
from .jobs import split_reused

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Database

_MOST_THREADS = 4
_ROWS_PER_INSERT = 100_000
# Every time zone's midnight falls on a quarter of an hour.
_SLOT_S = 900

_DROP_COPIES = """
    DELETE FROM stays WHERE rowid IN (
        SELECT rowid FROM stays
        WHERE id IN (SELECT id FROM stays WHERE part = 0 GROUP BY id HAVING count(*) > 1)
        QUALIFY row_number() OVER (
            PARTITION BY id, part ORDER BY running, complete DESC, end_s DESC) > 1)"""

_MAYBE_REUSED = """
    WITH several AS MATERIALIZED (
        SELECT job, id, uid, attempt, node, start_s, end_s FROM stays
        WHERE part = 0 AND job IN (SELECT job FROM stays GROUP BY job HAVING count(*) > 1))
    FROM several WHERE job IN (
        SELECT job FROM several GROUP BY job, attempt
        HAVING count(DISTINCT node) < count(*) OR max(start_s) > min(end_s) + ?
        UNION
        SELECT job FROM several WINDOW earlier AS (PARTITION BY job ORDER BY start_s, attempt)
        QUALIFY uid != lag(uid) OVER earlier OR attempt < lag(attempt) OVER earlier)
    ORDER BY job"""

_FIND_GAPS = """
    CREATE TABLE gaps AS
    SELECT job FROM (
        SELECT job, attempt, count(*) < max(node_count) AS lacks_node
        FROM stays
        WHERE part = 0 AND job IN (SELECT job FROM stays WHERE node_count > 1 OR attempt > 0)
        GROUP BY job, attempt)
    GROUP BY job HAVING bool_or(lacks_node) OR count(*) <= max(attempt)"""

_TOTALS = """
    SELECT {keys}
        count(DISTINCT job) AS jobs,
        count(DISTINCT job) FILTER (WHERE NOT whole) AS incomplete_jobs,
        sum(energy_j) AS energy_j,
        sum(uncertainty_j) AS uncertainty_j,
        coalesce(bool_and(whole), true) AS complete,
        sum(idle_energy_j) AS idle_energy_j,
        coalesce(bool_and(whole AND idle_complete), true) AS idle_complete,
        sum(gpu_time_s) AS gpu_time_s,
        {flags}
    FROM (SELECT *, complete AND ({gaps_are_elsewhere} OR job NOT IN (FROM gaps)) AS whole
          FROM stays WHERE selected)
    GROUP BY ALL"""
_FLAGS = ("running", "shared", "mapping_doubtful", "simulated")

_SLOTS = f"""
    SELECT floor(end_s / {_SLOT_S}) * {_SLOT_S}, sum(energy_j), coalesce(sum(idle_energy_j), 0)
    FROM stays WHERE selected AND energy_j IS NOT NULL GROUP BY ALL"""


class _Stay(NamedTuple):
    job: int
    id: int
    uid: int
    attempt: int
    node: int
    start: float
    end: float


def totals(directory: Path, by: str, selection: Selection) -> Totals:
    skipped = Skipped()
    with connect() as database:
        texts = _load(database, directory, by, selection, skipped)
        database.execute(_DROP_COPIES)
        _tell_reused_apart(database)
        database.execute(_FIND_GAPS)
        groups = _totals(database, ("name", "cluster") if by == "node" else ("name",), texts)
        groups.sort(key=lambda total: (-(total.energy_j or 0), total.name))
        (whole,), days = _totals(database, (), texts), _days(database)
    if skipped.records_lost:  # and there is no telling whose they were
        whole, *groups = map(lower_bound, (whole, *groups))
    return Totals(by, groups, whole, days, skipped.notes())


def connect() -> "Database":
    """A database in memory that can reach no file and no network, and so no extension."""
    import duckdb

    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": "",
            "threads": min(len(os.sched_getaffinity(0)), _MOST_THREADS),
        }
    )
    return database.execute("SET enable_external_access = false")  # last: it locks other settings


def _load(
    database: "Database", directory: Path, by: str, selection: Selection, skipped: Skipped
) -> list[str]:
    """Fills the table `stays`, and returns the texts that its numbers stand for."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    waiting = [np.empty(0, ROW)]
    size = 0
    _insert(database, waiting, "CREATE TABLE stays AS")
    for batch in batches(directory, by, selection, skipped):
        skipped.merge(batch.skipped)
        renumbered = np.array([numbers[text] for text in batch.texts], np.int32)
        for name in TEXTS:
            batch.rows[name] = renumbered[batch.rows[name]]
        batch.rows["job"] += batch.rows["cluster"].astype(np.int64) << 32
        waiting.append(batch.rows)
        if (size := size + len(batch.rows)) > _ROWS_PER_INSERT:
            _insert(database, waiting)
            waiting, size = [np.empty(0, ROW)], 0
    _insert(database, waiting)
    return list(numbers)


def _insert(database: "Database", blocks: list[Any], into: str = "INSERT INTO stays") -> None:
    rows = np.concatenate(blocks)
    # DuckDB reads numpy's NaN as NULL, which sums leave out.
    database.register("batch", {name: rows[name].copy() for name in ROW.names or ()})
    database.execute(f"{into} FROM batch")


def _tell_reused_apart(database: "Database") -> None:
    """Gives a number of its own to each later job that had an earlier one's id."""
    found = database.execute(_MAYBE_REUSED, [REUSE_GAP_S])
    stays = (_Stay(*row) for rows in iter(lambda: found.fetchmany(10_000), []) for row in rows)
    later = (
        job
        for _, same_id in groupby(stays, lambda stay: stay.job)
        for job in list(split_reused(same_id))[1:]
    )
    pairs = ((stay.id, -number) for number, job in enumerate(later, 1) for stay in job)
    moved = np.fromiter(pairs, [("id", "i8"), ("job", "i8")])
    database.register("moved", {name: moved[name].copy() for name in ("id", "job")})
    database.execute("UPDATE stays SET job = moved.job FROM moved WHERE stays.id = moved.id")


def _totals(database: "Database", keys: tuple[str, ...], texts: list[str]) -> list[Total]:
    found = database.execute(
        _TOTALS.format(
            keys="".join(f"{key}, " for key in keys),
            flags=", ".join(f"coalesce(bool_or({flag}), false) AS {flag}" for flag in _FLAGS),
            # One node's total lacks nothing when another node's record is missing.
            gaps_are_elsewhere="cluster" in keys,
        )
    )
    names = [column[0] for column in found.description or ()]
    rows = [dict(zip(names, row, strict=True)) for row in found.fetchall()]
    return [Total(**row | {key: texts[row[key]] for key in keys}) for row in rows]


def _days(database: "Database") -> dict[date, tuple[float, float]]:
    days: dict[date, tuple[float, float]] = {}
    for slot_s, energy_j, idle_j in database.execute(_SLOTS).fetchall():
        before = days.get(day := date.fromtimestamp(slot_s), (0.0, 0.0))
        days[day] = (before[0] + energy_j, before[1] + idle_j)
    return days
