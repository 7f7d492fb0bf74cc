"""What a command shows, and its rows as JSON and CSV. Null, or an empty cell, is unknown."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from functools import cache
from typing import Any, NamedTuple

import msgspec

from gpuenergy_magic.cost import Factors
from gpuenergy_magic.formats.saving import Contents
from gpuenergy_magic.notices import to_stored
from gpuenergy_magic.report.model import Report, Rows, Value
from gpuenergy_magic.report.plots import Plot
from gpuenergy_magic.report.units import printable

from .consumption import Consumption, GroupTotal
from .jobs import Job
from .selection import Selection, zone_name

VERSION = 1
Fields = dict[str, Any]


class View(NamedTuple):
    """Rows for programs, and a report for people. Only what is asked for is worked out."""

    columns: Sequence[str]
    """Those of the CSV. JSON has all the fields of a row."""
    rows: Callable[[], Iterable[Fields]]
    summary: Callable[[], Report]
    plots: Callable[[], Sequence[Plot]] = list

    def contents(self, notes: Sequence[str]) -> Contents:
        """Return every format. Only the page holds the notes."""

        def table() -> Rows:
            cells = ([_flat(row[name]) for name in self.columns] for row in self.rows())
            return Rows(self.columns, cells, ".12g")

        def page() -> Report:
            report = self.summary()
            return replace(report, plots=self.plots(), warnings=[*report.warnings, *notes])

        return Contents(lambda: as_json(self.rows()), table, page)


def as_json(rows: Iterable[Fields]) -> Iterator[bytes]:
    """Encode a list an entry at a time, since a long one is large. A generator becomes a list."""
    yield b"["
    for number, row in enumerate(rows):
        entry = b"\n" + msgspec.json.format(msgspec.json.encode(row, enc_hook=list), indent=2)
        yield (b"," if number else b"") + entry.replace(b"\n", b"\n  ")
    yield b"\n]\n"


def _flat(value: Value | list[str]) -> Value:
    if isinstance(value, list):
        value = " ".join(value)
    return printable(value) if isinstance(value, str) else value


def pick(columns: Iterable[str], *sources: object, **given: object) -> Fields:
    """Return a row. Each value is `given`, or else is from the first source with that attribute."""
    row, given = {}, given | {"version": VERSION}
    for name in columns:
        if name in given:
            row[name] = given[name]
        else:
            row[name] = getattr(next(one for one in sources if hasattr(one, name)), name)
    return row


JOB_NAMES = ("job_id", "slurm_id", "name", "state", "cluster", "user", "account", "partition")
PERIOD = ("period_start", "period_end", "time_zone")
COSTS = ("gpu_cost", "gpu_co2_g", *Factors.__struct_fields__)
_FIGURES = (
    *("energy_j", "energy_kwh", "uncertainty_j", "complete", "idle_energy_j", "idle_complete"),
    *("gpu_time_s", "running", "shared", "mapping_doubtful", "simulated", *COSTS, "version"),
)
_DETAILS = ("utilization_pct", "mean_power_limit_w", "cpu_energy_j", "dram_energy_j")
JOB_COLUMNS = (
    *(*JOB_NAMES, "start", "end", "duration_s", "attempts", "nodes", "gpu_count", *_FIGURES),
    *("warnings", *_DETAILS, "job_limit_w", "unconfirmed_energy_j", "consumed_energy_raw_j"),
)
TOTAL_COLUMNS = (
    *("jobs", "incomplete_jobs", *_FIGURES, *_DETAILS),
    *("missing_jobs", "consumed_energy_raw_j", *PERIOD),
)
STEP_COLUMNS = (
    *("job_id", "slurm_id", "name", "state", "attempt", "start", "end", "duration_s"),
    *("energy_j", "uncertainty_j", "complete", "overlaps", "simulated", "version"),
)


def job_row(job: Job) -> Fields:
    gpus = (
        {"node": r.node, "attempt": r.attempt, **times(r.start, r.end), **msgspec.to_builtins(gpu)}
        for r in job.records
        for gpu in r.gpus
    )
    given = _figures(job) | times(job.start_s, job.end_s) | to_stored(job.notices)
    columns = (*JOB_COLUMNS, "het_job_id", "warning_codes", "gpus")
    return pick(columns, job, job.last, gpus=gpus, **given)


def total_rows(
    totals: Iterable[GroupTotal], keys: Sequence[str], selection: Selection
) -> Iterator[Fields]:
    """Yield a row for each total. An open end of the period is unknown."""
    ends_s = (selection.since_s, selection.until_s)
    ends = (local_iso(at_s) if math.isfinite(at_s) else None for at_s in ends_s)
    period = dict(zip(PERIOD, [*ends, zone_name()], strict=True))
    for total in totals:
        names = dict(zip(keys, total.names, strict=True))
        yield names | pick(TOTAL_COLUMNS, total, **_figures(total), **period)


def _figures(used: Consumption) -> Fields:
    """Return the figures that a row has under another name, or rounded."""
    return _common_factors(tuple(used.energy_by_factors)) | {
        "gpu_cost": used.cost,
        "gpu_co2_g": used.co2_g,
        "utilization_pct": used.utilization_pct and round(used.utilization_pct, 2),
        "mean_power_limit_w": used.limit_w and round(used.limit_w, 2),
    }


@cache
def _common_factors(applied: tuple[Factors, ...]) -> Fields:
    """Return each factor that all parts share. One that differs between them is not given."""
    common = msgspec.structs.asdict(Factors())
    for name in common:
        if len(values := {getattr(factors, name) for factors in applied}) == 1:
            common[name] = values.pop()
    return common


def times(start_s: float | None, end_s: float | None) -> Fields:
    return {"start": iso(start_s), "end": iso(end_s)}


def iso(time_s: float | None) -> str | None:
    if time_s is None:
        return None
    return datetime.fromtimestamp(time_s, timezone.utc).isoformat(timespec="milliseconds")


def local_iso(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, timezone.utc).astimezone().isoformat(timespec="seconds")
