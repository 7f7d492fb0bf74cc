"""Reading records into columns of numbers for DuckDB, on several cores if they are many.

DuckDB's own JSON reader is slower than this, cannot say which line was bad, and gives up the whole
query for one damaged gzip file.
"""

import os
import signal
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from itertools import count
from math import nan
from multiprocessing import get_context, parent_process
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuenergy_magic.analysis.usage import known_sum

from .record_files import RUNNING, Skipped, record_files
from .record_filter import Selection
from .record_lines import Brief, BriefGpu, briefs

_BATCH_BYTES = 16 << 20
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
_pack = struct.Struct("=8s4i4q6d7?").pack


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
    pool = ProcessPoolExecutor(workers, get_context("spawn"), _follow_parent)
    try:
        yield from pool.map(read, lots)
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Make a worker leave Ctrl-C to its parent, and end if the parent is killed."""

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _read(paths: Sequence[Path], by: str, selection: Selection) -> Batch:
    skipped = Skipped()
    numbers: dict[str, int] = defaultdict(count().__next__)
    rows, everything = bytearray(), selection == Selection()
    for path in paths:
        for record, _, _ in briefs(path, skipped):
            selected = everything or selection.admits(record)
            if by != "model":
                rows += _row(record, 0, numbers[getattr(record, by)], selected, numbers)
                continue
            for part, (name, share) in enumerate(_models(record)):
                rows += _row(share, part, numbers[name], selected, numbers)
    return Batch(np.frombuffer(rows, ROW), list(numbers), skipped)


def _row(record: Brief, part: int, name: int, selected: bool, numbers: dict[str, int]) -> bytes:
    """Pack a record as a `ROW`. It runs a million times, so it is one piece with a plain loop."""
    idle_j, idle_known, shared, doubtful = 0.0, 0, False, False
    gpu_count, span_s = len(record.gpus), record.end - record.start
    for gpu in record.gpus:
        if gpu.idle_energy_j is not None:
            idle_j += gpu.idle_energy_j
            idle_known += 1
        shared = shared or gpu.shared
        doubtful = doubtful or gpu.mapping_doubtful
    return _pack(
        blake2b(record.id.encode()).digest(),
        numbers[record.cluster],
        numbers[record.node],
        name,
        part,
        record.job_id,
        -1 if record.uid is None else record.uid,
        record.attempt,
        record.node_count or 0,
        record.start,
        record.end,
        (gpu_count * span_s if span_s > 0 else 0) if gpu_count else nan,
        nan if record.energy_j is None else record.energy_j,
        nan if record.uncertainty_j is None else record.uncertainty_j,
        idle_j if idle_known else nan,
        selected,
        record.running,
        record.simulated,
        record.complete and record.energy_j is not None,
        idle_known == gpu_count,
        shared,
        doubtful,
    )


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
