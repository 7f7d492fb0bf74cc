"""Turning each folder of records into a Parquet file, which the query reads.

msgspec checks each line and drops what the query does not need. DuckDB could read the files itself,
but takes several times as long when they are many and small, and names no bad line.
A large folder's file is kept in the user's cache, under a name that changes with its records.
"""

import glob
import os
import stat
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path

import duckdb
import msgspec
from msgspec import inspect, structs

from gpuenergy_magic.system.clock import wall_s
from gpuenergy_magic.system.files import replace_file, user_directory

from .record_files import Brief, RecordFolder, Skipped

_LEAST_CACHED_BYTES = 1 << 18
_LEAST_AGE_S = 2.0
"""Some file systems keep times to the second, so a younger file could change again unseen."""
_UNUSED_S = 3600.0

# A row is a record. A record with several GPU models has a row for each, numbered by `part`.
_ROWS = """
WITH read AS (
    SELECT *, list_sort(list_distinct([g.name FOR g IN gpus])) AS models
    FROM read_ndjson({files}, columns = {columns}, hive_partitioning = false)
), by_model AS (
    SELECT *, coalesce(models[part], '') AS model, len(models) > 1 AS mixed,
        CASE WHEN mixed THEN [g FOR g IN gpus IF g.name = models[part]] ELSE gpus END AS own
    FROM (SELECT *, unnest(range(1, greatest(len(models), 1) + 1)) AS part FROM read)
), figures AS (
    SELECT *, greatest("end" - start, 0) AS span_s, [g.idle_energy_j FOR g IN own] AS idle_j,
        -- Release 0.1.0 could store an impossible utilisation.
        [g.utilization_pct FOR g IN own IF g.utilization_pct BETWEEN 0 AND 100] AS busy_pct,
        -- A very short job has no mean limit, but may have a steady one.
        [coalesce(g.enforced_limit_w, CASE WHEN g.power_limit_w.start = g.power_limit_w."end"
            THEN g.power_limit_w.start END) FOR g IN own] AS limits_w
    FROM by_model
)
SELECT {folder}::BIGINT AS folder, id, cluster, node, node_count, job_id, attempt, "user", uid,
    account, "partition", start, "end", running, simulated, model, part,
    energy_j AS record_j, len(gpus) AS gpu_count,
    complete AND energy_j IS NOT NULL AS complete,
    CASE WHEN mixed THEN list_sum([g.energy_j FOR g IN own]) ELSE energy_j END AS energy_j,
    CASE WHEN mixed THEN list_sum([g.uncertainty_j FOR g IN own]) ELSE uncertainty_j END
        AS uncertainty_j,
    CASE WHEN part = 1 THEN cpu_energy_j END AS cpu_energy_j,
    CASE WHEN part = 1 THEN dram_energy_j END AS dram_energy_j,
    list_sum(idle_j) AS idle_energy_j, list_count(idle_j) = len(own) AS idle_complete,
    list_contains([g.shared FOR g IN own], true) AS shared,
    list_contains([g.mapping_doubtful FOR g IN gpus], true) AS mapping_doubtful,
    nullif(len(own), 0) * span_s AS gpu_time_s,
    list_sum(busy_pct) * span_s AS busy_pct_s, len(busy_pct) * span_s AS busy_known_s,
    list_sum(limits_w) * span_s AS limit_w_s, list_count(limits_w) * span_s AS limit_known_s
FROM figures
"""


def _sql_type(kind: inspect.Type) -> str:
    """Return DuckDB's name for one of the types in `Brief`."""
    if isinstance(kind, inspect.StructType):
        fields = (f'"{field.name}" {_sql_type(field.type)}' for field in kind.fields)
        return f"STRUCT({', '.join(fields)})"
    if isinstance(kind, inspect.ListType):
        return _sql_type(kind.item_type) + "[]"
    if isinstance(kind, inspect.UnionType):  # with None
        return _sql_type(kind.types[0])
    return _SCALARS.get(type(kind), "VARCHAR")


_SCALARS = {inspect.IntType: "UINTEGER", inspect.FloatType: "DOUBLE", inspect.BoolType: "BOOL"}
_COLUMNS = {one.name: _sql_type(inspect.type_info(one.type)) for one in structs.fields(Brief)}


def quoted(text: object) -> str:
    """Return text as an SQL string. Passing it as a parameter would import pandas."""
    return "'" + str(text).replace("'", "''") + "'"


def path_list(paths: Iterable[Path]) -> str:
    """Return paths as an SQL list. DuckDB would take `*` or `[` in a name for a pattern."""
    return f"[{', '.join(quoted(glob.escape(str(path))) for path in paths)}]"


def folder_key(folder: Path) -> int:
    """Return a number for a folder, below 2**60."""
    return int(sha256(os.fsencode(folder.absolute())).hexdigest()[:15], 16)


def write_files(
    folders: Iterable[RecordFolder],
    skipped: Skipped,
    job_ids: Collection[int] | None,
    database: duckdb.DuckDBPyConnection,
    scratch: Path,
    cache: Path | None,
) -> dict[Path, RecordFolder]:
    """Return a Parquet file for each folder, with all its records or only those of some jobs."""
    files, conversions, encode = {}, [], msgspec.json.Encoder().encode_lines
    with ThreadPoolExecutor(1) as converter:  # DuckDB works while the next folder is decoded
        for folder in folders:
            # Named first, so that a file that grows meanwhile is read again next time.
            if cached := cache and _cache_file(cache, folder):
                with suppress(OSError):
                    os.utime(cached)
                    files[cached] = folder
                    continue
            faults, target = skipped.count, scratch / f"{len(files)}.parquet"
            lines = folder.lines(skipped)
            briefs = (line[0] for line in lines if job_ids is None or line[0].job_id in job_ids)
            with target.with_suffix(".jsonl").open("wb") as file:
                while some := list(islice(briefs, 100)):
                    file.write(encode(some))
            kept = cached if skipped.count == faults else None  # a fault is named every time
            conversions.append(converter.submit(_convert, database, folder, target, kept))
            files[target] = folder
    for conversion in conversions:
        conversion.result()
    if cache:
        _remove_unused(cache, files)
    return files


def _convert(
    database: duckdb.DuckDBPyConnection, folder: RecordFolder, target: Path, cached: Path | None
) -> None:
    """Make the Parquet file `target` from the briefs beside it, and keep a copy as `cached`."""
    source = target.with_suffix(".jsonl")
    rows = _ROWS.format(files=path_list([source]), columns=_COLUMNS, folder=folder_key(folder.path))
    with database.cursor() as cursor:
        cursor.execute(
            f"COPY ({rows}) TO {quoted(target)} (FORMAT parquet, COMPRESSION uncompressed)"
        )
    source.unlink()
    if cached:
        with suppress(OSError):
            cached.parent.mkdir(exist_ok=True)
            replace_file(cached, [target.read_bytes()], durable=True)


def cache_folder(directory: Path) -> Path | None:
    """Return this user's cache for an accounting directory, if it can be closed to others."""
    user = os.geteuid()
    home = user_directory("cache") / f"slurm-{user}"
    with suppress(OSError):
        # Under sudo, HOME may be another user's, in which nothing must be left.
        if next(filter(Path.exists, home.parents)).stat().st_uid in (0, user):
            home.mkdir(0o700, parents=True, exist_ok=True)
            if (status := home.lstat()).st_uid == user and not status.st_mode & 0o077:
                return home / str(folder_key(directory))
    return None


def _cache_file(cache: Path, folder: RecordFolder) -> Path | None:
    """Return the file for a folder as it is now, or None if the folder should not be cached."""
    states, newest_s = [], wall_s() - _LEAST_AGE_S
    for path in folder.files:
        try:
            # Opening tests the user's permission, and makes an NFS client ask its server again.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None
        status = os.fstat(descriptor)
        os.close(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_ctime > newest_s:
            return None
        states.append((status.st_size, path, status.st_ino, status.st_ctime_ns))
    if folder.kept is not None or sum(state[0] for state in states) < _LEAST_CACHED_BYTES:
        return None
    version = ascii((_ROWS, _COLUMNS, folder_key(folder.path), states))
    return cache / f"{sha256(version.encode()).hexdigest()[:32]}.parquet"


def _remove_unused(cache: Path, used: Iterable[Path]) -> None:
    """Remove the cache's old files. Newer ones may be in use by another report."""
    with suppress(OSError):
        for path in set(cache.iterdir()) - set(used):
            if path.stat().st_mtime < wall_s() - _UNUSED_S:
                path.unlink()
