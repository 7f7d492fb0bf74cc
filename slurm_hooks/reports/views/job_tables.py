"""One job, a list of jobs, or totals, in the report model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from gpuenergy_magic.factors import Factors
from gpuenergy_magic.notices import short_id
from gpuenergy_magic.render import cost, phrases, units
from gpuenergy_magic.render.report import Report, Table

from ...records.job_record import GpuRecord, Record
from ..figures.consumption import Consumption, Total, Totals
from ..figures.jobs import Job
from ..reading.record_filter import minute

_IDLE_NOTE = "Idle is the energy used while a GPU was allocated but its utilisation read 0."
_SHARED_NOTE = "A board was shared with other jobs, so the share of its energy is an estimate."
_LONGEST_CELL, _MOST_WARNINGS = 48, 20


def job_summary(job: Job, factors: Factors) -> Report:
    """One job, with a row for each GPU of each attempt."""
    record = job.last
    gpus = [(record, gpu) for record in job.records for gpu in record.gpus]
    models = Counter(gpu.name for r, gpu in gpus if r.attempt == record.attempt)
    owner = ("user", "account", "partition", "cluster")
    names, rows = ["Node", "GPU"], [_gpu_row(r, gpu) for r, gpu in gpus]
    if job.attempts > 1:
        names = ["Attempt", *names]
        rows = [[str(r.attempt), *row] for (r, _), row in zip(gpus, rows, strict=True)]
    lead = f"{_lead(job)} in {units.duration(job.duration_s)}"
    stretches = [(gpu, r.end - r.start) for r, gpu in gpus]
    warnings = list(map(str, job.notices[:_MOST_WARNINGS]))
    if (rest := len(job.notices) - len(warnings)) > 0:
        warnings.append(f"{rest} more are in the JSON.")
    return Report(
        listing=True,
        title=f"Job {job.label}" + (f" ({units.shortened(job.name, 60)})" if job.name else ""),
        simulated=job.simulated,
        lead=f"{lead} so far" if job.running else lead,
        context=[
            *(f"{count} × {name}" for name, count in models.items()),
            *(f"{name} {value}" for name in owner if (value := getattr(record, name))),
            f"started {minute(job.start_s)}",
            job.state or "",
        ],
        notes=[*_notes(job, factors), *phrases.held_back(stretches, several_gpus=len(gpus) > 1)],
        warnings=warnings,
        tables=_tables(names, ["Energy", "Idle", "Mean", "Peak", "Util.", "Limit"], rows),
        footnotes=_footnotes(job),
    )


def _tables(names: list[str], figures: Iterable[str], rows: list[list[str]]) -> list[Table]:
    """A table, if there are rows. Each has names, then figures, and then its marks."""
    rows = [[*(units.shortened(c, _LONGEST_CELL) for c in cells), marks] for *cells, marks in rows]
    return [Table([*names, *figures, ""], rows, len(names), remarks=True)] if rows else []


def _gpu_row(record: Record, gpu: GpuRecord) -> list[str]:
    limit = gpu.power_limit_w
    limits_w = [limit.start, *(change.enforced_w for change in limit.changes), limit.end]
    steps = [units.quantity(w, "W") for w, _ in groupby(w for w in limits_w if w is not None)]
    marks = {"shared estimate": gpu.shared, "doubtful mapping": gpu.mapping_doubtful}
    return [
        record.node,
        short_id(gpu.uuid),
        units.energy_of(gpu),
        units.energy(gpu.idle_energy_j, complete=gpu.complete),
        units.quantity(gpu.mean_power_w, "W"),
        units.quantity(gpu.peak_power_w, "W"),
        units.quantity(gpu.utilization_pct, "%"),
        " to ".join(steps if len(steps) <= 3 else [steps[0], "…", steps[-1]]) or "unknown",
        ", ".join(mark for mark, on in marks.items() if on),
    ]


def list_summary(jobs: Sequence[Job], whole: Total, factors: Factors, scope: str) -> Report:
    """A row for each job. `scope` says which were selected."""
    names = ["Job", "Name", "Cluster", "User", "Account", "Ended"]
    cells = [
        [j.label, j.name or "", j.last.cluster, j.last.user, j.last.account, minute(j.end_s)]
        for j in jobs
    ]
    hidden = {"Name": not any(job.name for job in jobs)}
    hidden["Cluster"] = len({job.last.cluster for job in jobs}) < 2
    kept = [place for place, name in enumerate(names) if not hidden.get(name)]
    rows = [([row[place] for place in kept], job) for row, job in zip(cells, jobs, strict=True)]
    return _with_rows("GPU energy by job", [names[p] for p in kept], rows, whole, factors, scope)


def totals_summary(totals: Totals, factors: Factors, scope: str) -> Report:
    """A row for each group. `scope` says which jobs were selected."""
    names = [totals.by.capitalize()]
    if _spans_clusters(totals):
        names.append("Cluster")
    title = f"GPU energy by {totals.by}"
    return _with_rows(title, names, named_groups(totals), totals.overall, factors, scope)


def named_groups(totals: Totals) -> list[tuple[list[str], Total]]:
    """Each group with its name, and its cluster's where that is needed to tell it apart."""
    if _spans_clusters(totals):
        return [([one.name or "(unknown)", one.cluster or ""], one) for one in totals.groups]
    return [([one.name or "(unknown)"], one) for one in totals.groups]


def _spans_clusters(totals: Totals) -> bool:
    return len({total.cluster for total in totals.groups}) > 1


def _with_rows(
    title: str,
    names: list[str],
    rows: Sequence[tuple[list[str], Consumption]],
    whole: Total,
    factors: Factors,
    scope: str,
) -> Report:
    columns = _columns(factors, counted=any(isinstance(used, Total) for _, used in rows))
    lacking = f"{whole.incomplete_jobs:,} of them running or incomplete"
    cells = [
        [*own_names, *(cell(used) for cell in columns.values()), ", ".join(used.marks())]
        for own_names, used in rows
    ]
    return Report(
        listing=True,
        title=title,
        simulated=whole.simulated,
        lead=_lead(whole) if whole.jobs else "No jobs",
        context=[
            units.counted(whole.jobs, "job") if whole.jobs else "",
            lacking if whole.incomplete_jobs else "",
            scope,
        ],
        notes=_notes(whole, factors),
        tables=_tables(names, columns, cells),
        footnotes=_footnotes(whole),
    )


def _columns(factors: Factors, *, counted: bool) -> dict[str, Callable[[Any], str]]:
    def scaled(of_energy: Callable[[float], float | None]) -> Callable[[Consumption], str]:
        return lambda a: _figure(None if a.energy_j is None else of_energy(a.energy_j), a.complete)

    columns: dict[str, Callable[[Any], str]] = {"Jobs": lambda t: f"{t.jobs:,}"} if counted else {}
    columns["GPU hours"] = lambda a: _figure(a.gpu_time_s and a.gpu_time_s / 3600, a.complete)
    columns["kWh"] = lambda a: _figure(a.energy_kwh, a.complete)
    columns["Idle kWh"] = lambda a: _figure(a.idle_energy_kwh, a.idle_complete)
    if factors.price_per_kwh is not None:
        columns[f"Cost {factors.currency}".strip()] = scaled(factors.cost)
    if factors.co2_g_per_kwh is not None:
        columns["kg CO₂e"] = scaled(lambda energy_j: factors.co2_g(energy_j / 1000))
    return columns


def _figure(value: float | None, complete: bool) -> str:
    if value is None:
        return "unknown"
    digits = f"{value:,.0f}" if value >= 1000 else units.significant(value)
    return units.at_least(complete) + digits


def _lead(used: Consumption) -> str:
    if used.energy_j is None:
        return "Energy unknown"
    # A share's interval would say nothing of how well the board's energy was divided.
    text = units.energy(used.energy_j, None if used.shared else used.uncertainty_j)
    if not text.endswith("kWh"):
        text += f" ({_figure(used.energy_kwh, True)} kWh)"
    if used.shared:
        text += ", in part an estimate"
    return units.at_least(used.complete) + text


def _notes(used: Consumption, factors: Factors) -> list[str]:
    facts = []
    if used.idle_energy_j is not None:
        idle = units.energy(used.idle_energy_j, complete=used.idle_complete)
        share = f" ({used.idle_energy_j / used.energy_j:.0%})" if used.energy_j else ""
        facts.append(f"Spent on GPUs that were allocated but idle: {idle}{share}.")
    return [*facts, cost.describe(used, factors)]


def _footnotes(used: Consumption) -> list[str]:
    notes = {
        _IDLE_NOTE: used.idle_energy_j is not None,
        _SHARED_NOTE: used.shared,
        phrases.INTERVAL_NOTE: bool(used.uncertainty_j),
    }
    return [note for note, applies in notes.items() if applies]
