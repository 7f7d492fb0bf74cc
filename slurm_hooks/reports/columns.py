"""Files of records into columns of numbers for the query engine, on several cores if they are many.

DuckDB's own JSON reader is slower than this, cannot say which line was bad, and gives up the whole
query for one damaged gzip file.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from .amount import known_sum
from .files import RUNNING, Skipped, record_files
from .reader import Brief, BriefGpu, briefs
from .selection import Selection

_BATCH_BYTES = 16 << 20
_ROWS_AT_ONCE = 20_000
_MOST_WORKERS = 6

# A row is a record or, in totals by model, its `part` for one model. Texts are numbered.
TEXTS = ("cluster", "node", "name")
ROW = np.dtype(
    [
        ("id", "i8"),
        *((name, "i4") for name in (*TEXTS, "part")),
        *((name, "i8") for name in ("job", "uid", "attempt", "node_count")),
        *((name, "f8") for name in ("start_s", "end_s", "gpu_time_s")),
        *((name, "f8") for name in ("energy_j", "uncertainty_j", "idle_energy_j")),
        *((name, "?") for name in ("selected", "running", "simulated", "complete")),
        *((name, "?") for name in ("idle_complete", "shared", "mapping_doubtful")),
    ]
)


@dataclass(frozen=True)
class Batch:
    rows: NDArray[np.void]
    texts: list[str]
    skipped: Skipped


def batches(directory: Path, by: str, selection: Selection, skipped: Skipped) -> Iterator[Batch]:
    read = partial(_read, by=by, selection=selection)
    lots: list[list[Path]] = [[]]
    size = 0
    running = []
    for path in record_files(directory, skipped):
        if path.parent.name == RUNNING:
            running.append(read([path]))  # at once, as `record_files` asks
            continue
        if size > _BATCH_BYTES:
            lots.append([])
            size = 0
        lots[-1].append(path)
        with suppress(OSError):  # the reader reports it
            size += path.stat().st_size * (1 if path.suffix == ".jsonl" else 5)
    yield from running
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(lots) // 3)
    if workers < 2:
        yield from map(read, lots)
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    pool = ProcessPoolExecutor(workers, get_context("spawn"))
    try:
        yield from pool.map(read, lots)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(paths: Sequence[Path], by: str, selection: Selection) -> Batch:
    skipped = Skipped()
    numbers: dict[str, int] = defaultdict(count().__next__)
    records = (record for path in paths for record, _, _ in briefs(path, skipped))
    rows = _rows(records, by, selection, numbers)
    blocks = [np.empty(0, ROW)]
    while block := list(islice(rows, _ROWS_AT_ONCE)):
        blocks.append(np.array(block, ROW))
    return Batch(np.concatenate(blocks), list(numbers), skipped)


def _rows(
    records: Iterator[Brief], by: str, selection: Selection, numbers: dict[str, int]
) -> Iterator[tuple[Any, ...]]:
    for r in records:
        digest = blake2b(r.id.encode(), digest_size=8).digest()
        parts = _models(r) if by == "model" else [(getattr(r, by), r)]
        for part, (name, share) in enumerate(parts):
            idle_j, idle_complete, shared, doubtful = _of_gpus(share.gpus)
            yield (
                int.from_bytes(digest, "big", signed=True),
                numbers[r.cluster],
                numbers[r.node],
                numbers[name],
                part,
                r.job_id,
                -1 if r.uid is None else r.uid,
                r.attempt,
                r.node_count or 0,
                r.start,
                r.end,
                len(share.gpus) * (r.end - r.start),
                share.energy_j,
                share.uncertainty_j,
                idle_j,
                selection.admits(r),
                r.running,
                r.simulated,
                r.complete and share.energy_j is not None,
                idle_complete,
                shared,
                doubtful,
            )


def _of_gpus(gpus: list[BriefGpu]) -> tuple[float | None, bool, bool, bool]:
    """In one plain loop, since this runs for every record."""
    idle_j, idle_complete, shared, doubtful = None, True, False, False
    for gpu in gpus:
        if gpu.idle_energy_j is None:
            idle_complete = False
        else:
            idle_j = (idle_j or 0.0) + gpu.idle_energy_j
        shared = shared or gpu.shared
        doubtful = doubtful or gpu.mapping_doubtful
    return idle_j, idle_complete, shared, doubtful


def _models(record: Brief) -> list[tuple[str, Brief]]:
    names = sorted({gpu.name for gpu in record.gpus}) or [""]
    if len(names) == 1:
        return [(names[0], record)]
    return [(name, _only(record, [g for g in record.gpus if g.name == name])) for name in names]


def _only(record: Brief, gpus: list[BriefGpu]) -> Brief:
    return replace(
        record,
        gpus=gpus,
        energy_j=known_sum(gpu.energy_j for gpu in gpus),
        uncertainty_j=known_sum(gpu.uncertainty_j for gpu in gpus),
    )
