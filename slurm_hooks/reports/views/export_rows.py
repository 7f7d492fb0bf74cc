"""Jobs and totals for programs, as JSON and CSV. Null, or an empty cell, is unknown."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

import msgspec

from gpuenergy_magic.factors import Factors
from gpuenergy_magic.notices import to_stored
from gpuenergy_magic.render.report import Rows, Value
from gpuenergy_magic.render.units import printable

from ..figures.consumption import Consumption, Total
from ..figures.jobs import Job

VERSION = 1
Fields = dict[str, Any]

_CONSUMPTION = (
    *("energy_j", "energy_kwh", "uncertainty_j", "complete", "idle_energy_j", "idle_complete"),
    *("gpu_time_s", "running", "shared", "mapping_doubtful", "simulated"),
)
_FIGURES = (*_CONSUMPTION, "gpu_cost", "gpu_co2_g", *Factors.__struct_fields__, "version")
JOB_COLUMNS = (
    *("job_id", "slurm_id", "name", "state", "cluster", "user", "account", "partition"),
    *("start", "end", "duration_s", "attempts", "nodes", "gpu_count", *_FIGURES, "warnings"),
)


def total_columns(by: str) -> tuple[str, ...]:
    keys = (by, "cluster") if by == "node" else (by,)
    return (*keys, "jobs", "incomplete_jobs", *_FIGURES)


def job_row(job: Job, factors: Factors) -> Fields:
    record = job.last
    return {
        "job_id": record.job_id,
        "slurm_id": job.slurm_id,
        "het_job_id": record.het_job_id,
        "name": job.name,
        "state": job.state,
        **{name: getattr(record, name) for name in ("cluster", "user", "account", "partition")},
        "start": _iso(job.start_s),
        "end": _iso(job.end_s),
        **{name: getattr(job, name) for name in ("duration_s", "attempts", "nodes", "gpu_count")},
        **_figures(job, factors),
        **to_stored(job.notices),
    }


def gpu_rows(job: Job) -> list[Fields]:
    return [
        {"node": r.node, "attempt": r.attempt, "start": _iso(r.start), "end": _iso(r.end)}
        | msgspec.to_builtins(gpu)
        for r in job.records
        for gpu in r.gpus
    ]


def total_row(total: Total, by: str, factors: Factors) -> Fields:
    place = {} if total.cluster is None else {"cluster": total.cluster}
    counts = {"jobs": total.jobs, "incomplete_jobs": total.incomplete_jobs}
    return {by: total.name, **place, **counts, **_figures(total, factors)}


def _figures(used: Consumption, factors: Factors) -> Fields:
    energy_j = used.energy_j
    return {
        **{name: getattr(used, name) for name in _CONSUMPTION},
        "gpu_cost": None if energy_j is None else factors.cost(energy_j),
        "gpu_co2_g": None if energy_j is None else factors.co2_g(energy_j),
        **msgspec.structs.asdict(factors),
        "version": VERSION,
    }


def _iso(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, timezone.utc).isoformat(timespec="milliseconds")


def as_json(rows: Iterable[Fields]) -> Iterator[bytes]:
    """Encode a list an entry at a time, since a long one is large."""
    yield b"["
    for number, row in enumerate(rows):
        entry = b"\n" + msgspec.json.format(msgspec.json.encode(row), indent=2)
        yield (b"," if number else b"") + entry.replace(b"\n", b"\n  ")
    yield b"\n]\n"


def as_rows(rows: Iterable[Fields], columns: Sequence[str]) -> Rows:
    """Pick the columns of the CSV."""
    return Rows(columns, ([_flat(row[name]) for name in columns] for row in rows), ".12g")


def _flat(value: Value | list[str]) -> Value:
    if isinstance(value, list):
        value = " ".join(value)
    return printable(value) if isinstance(value, str) else value
