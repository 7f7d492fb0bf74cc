"""The one query over the records, which lists, totals, audits and invoices all use.

It holds every rule that turns records into jobs. Its views are `records`, which has each record
once with the number of its job, and `selected`, which has those of the user's selection.
"""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report import units
from gpuenergy_magic.system.clock import wall_s

from ..records.job_record import CLOSED, REUSE_GAP_S, STALE_S, Record
from .consumption import Prices
from .parquet_files import cache_folder, folder_key, path_list, quoted, write_files
from .record_files import RecordFolder, Skipped, record_folders, sees_only_own, whole_record
from .selection import CASELESS, OWN_ONLY, Selection, backlog_notes, named_jobs

Row = dict[str, Any]
_MEMORY_LIMIT = "500MB"
"""Beyond this, DuckDB uses temporary files."""
_MOST_THREADS = 4
_ROWS_AT_ONCE = 10_000
SLURM_COLUMNS = {"place": "BIGINT", "state": "VARCHAR", "qos": "VARCHAR", "node_j": "DOUBLE"}
"""The table `slurm`, which the audit fills with what sacct knows of each record."""

_JOBS = """
-- `place` identifies a record, since the numbers of folders are far apart.
CREATE VIEW parts AS
SELECT *, file_row_number AS line, folder + file_row_number - part + 1 AS place
FROM read_parquet({files}, file_row_number = true, hive_partitioning = false);

-- Most jobs are a single record. Only the others go through the rules of `job_record`'s docstring.
CREATE TABLE spread AS
WITH ranked AS (
    SELECT place, cluster, job_id, uid, attempt, node, node_count, start, "end", simulated,
        attempt > 0 AND start = "end" AS epilog_only,
        row_number() OVER (PARTITION BY id ORDER BY record_j IS NULL,
            running OR list_contains({closed}::BIGINT[], folder),
            complete DESC, "end" DESC, running, place) > 1 AS is_copy
    FROM parts WHERE part = 1 AND job_id IN (
        SELECT job_id FROM parts GROUP BY job_id
        HAVING count(*) > 1 OR max(attempt) > 0 OR max(node_count) > 1)
), turns AS (
    SELECT *, row_number() OVER same_id AS turn,
        uid IS DISTINCT FROM lag(uid) OVER same_id OR simulated != lag(simulated) OVER same_id
        OR attempt < lag(attempt) OVER same_id
        OR attempt = lag(attempt) OVER same_id AND NOT lag(epilog_only) OVER same_id
            AND start > max("end") OVER earlier + {gap_s} AS is_reuse
    FROM ranked WHERE NOT is_copy
    WINDOW same_id AS (PARTITION BY cluster, job_id ORDER BY start, attempt, place),
        earlier AS (same_id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), uses AS (
    SELECT *, hash(cluster, job_id, count(*) FILTER (is_reuse)
        OVER (PARTITION BY cluster, job_id ORDER BY turn)) AS use
    FROM turns
), visits AS (  -- One attempt comes to a node only once, so a second visit is another job's.
    SELECT *, greatest(1, count(*) FILTER (NOT epilog_only)
        OVER (PARTITION BY use, attempt, node ORDER BY turn)) AS visit
    FROM uses
), numbered AS MATERIALIZED (
    SELECT place, attempt, node_count,
        hash(use, max((attempt::BIGINT << 32) * (visit > 1)::INT + visit)
            OVER (PARTITION BY use ORDER BY turn)) AS job
    FROM visits
), attempts AS (
    SELECT job, attempt, count(*) AS size, count(*) < coalesce(max(node_count), 0) AS lacks_node
    FROM numbered GROUP BY ALL
), jobs AS (
    SELECT job, sum(size)::INT AS size, bool_or(lacks_node) OR count(*) <= max(attempt) AS lacking
    FROM attempts GROUP BY job
)
SELECT place, job, size, lacking FROM numbered JOIN jobs USING (job)
UNION ALL SELECT place, NULL, 0, NULL FROM ranked WHERE is_copy;

CREATE VIEW once AS
SELECT parts.*, coalesce(job, place::UBIGINT) AS job, coalesce(size, 1) AS job_size,
    coalesce(lacking, false) AS lacks_records, complete AND NOT lacks_records AS whole,
    coalesce(state, '') AS state, coalesce(qos, '') AS qos, node_j,
    -- A running job has not ended, so it belongs to the present.
    CASE WHEN running THEN greatest("end", {now_s}) ELSE "end" END AS dated_s
FROM parts LEFT JOIN spread USING (place) LEFT JOIN slurm USING (place)
WHERE size IS DISTINCT FROM 0;
"""

FIGURES = """
    fsum(energy_j) AS energy_j, bool_and(whole) AS complete,
    CASE WHEN bool_and(uncertainty_j IS NOT NULL OR coalesce(energy_j, 0) = 0)
        THEN fsum(uncertainty_j) END AS uncertainty_j,
    fsum(idle_energy_j) AS idle_energy_j, bool_and(whole AND idle_complete) AS idle_complete,
    fsum(gpu_time_s) AS gpu_time_s, bool_or(running) AS running, bool_or(shared) AS shared,
    bool_or(mapping_doubtful) AS mapping_doubtful, bool_or(simulated) AS simulated,
    sum(busy_pct_s) / nullif(sum(busy_known_s), 0) AS utilization_pct,
    sum(limit_w_s) / nullif(sum(limit_known_s), 0) AS limit_w,
    sum(cpu_energy_j) AS cpu_energy_j, sum(dram_energy_j) AS dram_energy_j,
    sum(node_j) FILTER (part = 1) AS consumed_energy_raw_j
"""
"""The fields of a `Consumption`, for a job or any group. `whole` is false for a lower bound."""


def rounded(sums: Row) -> Row:
    """Round sums as records are. Their last digits vary with the order in which threads add."""
    return {name: round(one, 3) if isinstance(one, float) else one for name, one in sums.items()}


@contextmanager
def open_records(
    directory: Path,
    selection: Selection,
    *,
    job_ids: Collection[int] | None = None,
    only_running: bool = False,
    use_cache: bool = True,
) -> Iterator["Records"]:
    """Read every record that this user may, or only the files that can hold some jobs."""
    is_lookup = bool(job_ids or only_running)
    cache = cache_folder(directory) if use_cache and not is_lookup else None
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    config: dict[str, Any] = {"memory_limit": _MEMORY_LIMIT, "threads": threads}
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            duckdb.connect(config=config | {"temp_directory": scratch}) as database,
        ):
            database.execute("SET enable_progress_bar = false")
            records = Records(directory, selection, database, Path(scratch))
            records.read(job_ids, only_running, cache)
            records.select(every_kind=is_lookup)
            yield records
    except duckdb.Error as error:
        advice = f"Remove {cache}, or try another TMPDIR." if cache else "Try another TMPDIR."
        raise GpuEnergyError(f"The records could not be added up: {error}\n{advice}") from None
    except RuntimeError as error:  # DuckDB passes on a Ctrl-C as this
        raise KeyboardInterrupt() if "interrupted" in str(error) else error from None


class Records:
    """The records of an accounting directory, in DuckDB. `open_records` makes one."""

    def __init__(
        self,
        directory: Path,
        selection: Selection,
        database: duckdb.DuckDBPyConnection,
        scratch: Path,
    ) -> None:
        self.directory, self.selection, self.now_s = directory, selection, wall_s()
        self.only_uid = os.geteuid() if sees_only_own(directory) else None
        # First, so that a record that is delivered meanwhile is in the backlog or in the files.
        self.backlog = backlog_notes(directory, selection)
        self.unseen = self.backlog if self.only_uid is None else [OWN_ONLY, *self.backlog]
        """Notes on what is out of sight: other users' records, and those that wait on nodes."""
        self.skipped = Skipped()
        self.notes: list[str] = []
        self.prices = Prices(directory, self.notes)
        self._database, self._scratch = database, scratch

    @property
    def has_losses(self) -> bool:
        """Some records wait on a node or cannot be read, and they could be anyone's."""
        return bool(self.backlog or self.skipped.losses)

    def read(self, job_ids: Collection[int] | None, only_running: bool, cache: Path | None) -> None:
        """Load the records, and apply the rules for jobs."""
        found = record_folders(self.directory, self.skipped, job_ids, only_running)
        # With no records at all, one empty folder still gives the query its columns.
        folders = chain([next(found, RecordFolder(self.directory, [], []))], found)
        files = write_files(folders, self.skipped, job_ids, self._database, self._scratch, cache)
        self._folders = {folder_key(folder.path): folder for folder in files.values()}
        self.fill("slurm", SLURM_COLUMNS, [])
        closed = [key for key, folder in self._folders.items() if folder.path.name == CLOSED]
        self._database.execute(
            _JOBS.format(files=path_list(files), closed=closed, gap_s=REUSE_GAP_S, now_s=self.now_s)
        )

    def select(self, *, every_kind: bool) -> None:
        """Define the views. Unless `every_kind`, simulated records yield to any real ones."""
        scope, selection, named = "true", self.selection, ["true"]
        simulated = 0 if every_kind else self.count("parts WHERE simulated AND part = 1")
        if simulated and self.count("parts WHERE NOT simulated"):
            scope = "NOT simulated"
            self.notes.append(f"Left out: {units.counted(simulated, 'simulated record')}.")
        for field, names in selection.names().items():
            form = "lower({})" if field in CASELESS else "{}"
            tests = [f"{form.format(f'parts.{field}')} = {form.format(quoted(n))}" for n in names]
            named.append(f"({' OR '.join(tests)})")
            for name, test in zip(names, tests, strict=True):
                if not (every_kind or self.count(f"parts WHERE {test}")):
                    self.notes.append(f"No record has the {field} {name}.")
        self._database.execute(
            f"""CREATE VIEW records AS SELECT *, {" AND ".join(named)} AS named,
                {selection.states.sql()} AS has_state,
                dated_s >= '{selection.since_s}'::DOUBLE AND dated_s < '{selection.until_s}'::DOUBLE
                    AS in_period
            FROM once AS parts WHERE {scope};
            CREATE VIEW selected AS FROM records WHERE named AND has_state AND in_period"""
        )

    def count(self, source: str) -> int:
        """Return the number of rows in a view, which may have a WHERE clause."""
        (row,) = self.rows(f"SELECT count(*) AS size FROM {source}")
        return int(row["size"])

    def rows(self, sql: str) -> Iterator[Row]:
        """Run a query over the views, and yield its rows."""
        with self._database.cursor() as cursor:
            names = [column[0] for column in cursor.execute(sql).description or ()]
            while found := cursor.fetchmany(_ROWS_AT_ONCE):
                yield from (dict(zip(names, row, strict=True)) for row in found)

    def fill(self, table: str, columns: Mapping[str, str], rows: Iterable[Sequence[Any]]) -> None:
        """Make or replace a table. A file is far quicker than passing Python's values."""
        with (path := self._scratch / f"{table}.json").open("wb") as file:
            for row in rows:
                file.write(msgspec.json.encode(dict(zip(columns, row, strict=True))) + b"\n")
        source = f"read_ndjson({path_list([path])}, columns = {columns}, hive_partitioning = false)"
        self._database.execute(f"CREATE OR REPLACE TABLE {table} AS FROM {source}")

    def with_details(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Record | None]]:
        """Pair rows, in order of `folder` and `line`, with their whole records, if readable."""
        for key, own in groupby(rows, lambda row: row["folder"]):
            folder = self._folders[key]
            lines = folder.lines(Skipped())  # the first reading has noted the faults
            while wanted := {(r["id"], r["end"], r["running"]): r for r in islice(own, 10_000)}:
                for line in lines:
                    brief = line[0]
                    if row := wanted.pop((brief.id, brief.end, brief.running), None):
                        yield row, whole_record(line, self.skipped)
                    if not wanted:
                        break
                for row in wanted.values():
                    place = f"job {row['job_id']} in {folder.path}"
                    self.skipped.add(place, "its record was moved during the report")
                    lines = folder.lines(Skipped())
                    yield row, None

    @cached_property
    def overdue(self) -> list[Row]:
        """The provisional records that are no longer renewed, and may hide an end in the period."""
        before_s = min(self.now_s - STALE_S, self.selection.until_s)
        old = f"""running AND named AND "end" < {before_s}"""
        is_future = self.selection.since_s > self.now_s
        return [] if is_future else list(self.rows(f'FROM records WHERE {old} ORDER BY "end"'))

    def all_notes(self) -> list[str]:
        notes = [*self.unseen, *self.skipped.notes()]
        if ids := {row["job_id"] for row in self.overdue}:
            notes.append(
                f"A node has stopped reporting on {named_jobs(ids)}. Until its final record "
                "arrives, such a job counts in the present, though it may have ended earlier."
            )
        return list(dict.fromkeys(notes + self.notes))
