"""Reports for programs: JSON and CSV. Null, or an empty cell, is unknown."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

import msgspec

from gpuenergy_magic.factors import Factors
from gpuenergy_magic.files.series_table import guard
from gpuenergy_magic.render.units import printable

from ..figures.consumption import Consumption, Total
from ..figures.jobs import Job

VERSION = 1
Row = dict[str, Any]

_AMOUNT = (
    *("energy_j", "energy_kwh", "uncertainty_j", "complete", "idle_energy_j", "idle_complete"),
    *("gpu_time_s", "running", "shared", "mapping_doubtful", "simulated"),
)
_FIGURES = (*_AMOUNT, "gpu_cost", "gpu_co2_g", *asdict(Factors()), "version")
JOB_COLUMNS = (
    *("job_id", "slurm_id", "name", "state", "cluster", "user", "account", "partition"),
    *("start", "end", "duration_s", "attempts", "nodes", "gpu_count", *_FIGURES, "warnings"),
)


def total_columns(by: str) -> tuple[str, ...]:
    return (by, *["cluster"] * (by == "node"), "jobs", "incomplete_jobs", *_FIGURES)


def job_row(job: Job, factors: Factors) -> Row:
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
        "warnings": job.warnings,
    }


def gpu_rows(job: Job) -> list[Row]:
    return [
        {"node": r.node, "attempt": r.attempt, "start": _iso(r.start), "end": _iso(r.end)}
        | msgspec.to_builtins(gpu)
        for r in job.records
        for gpu in r.gpus
    ]


def total_row(total: Total, by: str, factors: Factors) -> Row:
    place = {} if total.cluster is None else {"cluster": total.cluster}
    counts = {"jobs": total.jobs, "incomplete_jobs": total.incomplete_jobs}
    return {by: total.name, **place, **counts, **_figures(total, factors)}


def _figures(amount: Consumption, factors: Factors) -> Row:
    energy_j = amount.energy_j
    return {
        **{name: getattr(amount, name) for name in _AMOUNT},
        "gpu_cost": None if energy_j is None else factors.cost(energy_j),
        "gpu_co2_g": None if energy_j is None else factors.co2_g(energy_j),
        **vars(factors),
        "version": VERSION,
    }


def _iso(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, timezone.utc).isoformat(timespec="milliseconds")


def as_json(rows: Iterable[Row]) -> Iterator[str]:
    """A list, an entry at a time, since a long one is large."""
    yield "["
    for number, row in enumerate(rows):
        entry = msgspec.json.format(msgspec.json.encode(row), indent=2).decode()
        yield ("," if number else "") + f"\n{entry}".replace("\n", "\n  ")
    yield "\n]\n"


def as_csv(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[str]:
    yield _line(columns)
    for row in rows:
        yield _line(_cell(row[name]) for name in columns)


def _line(cells: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, str):
        return guard(printable(value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else f"{value:.12g}"
