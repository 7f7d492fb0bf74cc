"""What a report for people says, in words and table cells. `layout` sets it as text or HTML."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from gpuenergy_magic.factors import Factors
from gpuenergy_magic.render import cost, digest, units

from ..records.job_record import GpuRecord, Record
from .amount import Amount, Total, Totals
from .jobs import Job
from .selection import minute

_IDLE_NOTE = "Idle is the energy used while a GPU was allocated but its utilisation read 0."
_SHARED_NOTE = "A board was shared with other jobs, so the share of its energy is an estimate."
_NOTABLE_THROTTLING = 0.01


@dataclass(frozen=True, kw_only=True)
class Sheet:
    title: str
    lead: str
    context: list[str]
    simulated: bool
    facts: list[str]
    warnings: Sequence[str] = ()
    header: Sequence[str]
    rows: list[list[str]]
    name_columns: int
    """This many columns hold names. Figures follow, and the last column holds marks."""
    footnotes: list[str]


def job_sheet(job: Job, factors: Factors) -> Sheet:
    record = job.last
    gpus = [(record, gpu) for record in job.records for gpu in record.gpus]
    models = Counter(gpu.name for r, gpu in gpus if r.attempt == record.attempt)
    owner = ("user", "account", "partition", "cluster")
    names = ["Attempt"] * (job.attempts > 1) + ["Node", "GPU"]
    return Sheet(
        title=f"Job {job.label}" + (f" ({units.shortened(job.name, 60)})" if job.name else ""),
        lead=f"{_lead(job)} in {units.duration(job.duration_s)}" + " so far" * job.running,
        context=[
            *(f"{count} × {name}" for name, count in models.items()),
            *(f"{name} {value}" for name in owner if (value := getattr(record, name))),
            f"started {minute(job.start_s)}",
            *([job.state] if job.state else []),
        ],
        simulated=job.simulated,
        facts=[*_facts(job, factors), *_throttling(gpus)],
        warnings=job.warnings,
        header=[*names, "Energy", "Idle", "Mean", "Peak", "Util.", "Limit", ""],
        rows=[[str(r.attempt)] * (job.attempts > 1) + _gpu_row(r, gpu) for r, gpu in gpus],
        name_columns=len(names),
        footnotes=_footnotes(job),
    )


def _gpu_row(record: Record, gpu: GpuRecord) -> list[str]:
    limit = gpu.power_limit_w
    limits_w = [limit.start, *(change.enforced_w for change in limit.changes), limit.end]
    steps = [units.quantity(w, "W") for w, _ in groupby(w for w in limits_w if w is not None)]
    marks = {"shared estimate": gpu.shared, "doubtful mapping": gpu.mapping_doubtful}
    return [
        record.node,
        gpu.uuid[:12],
        digest.total(gpu),
        units.energy(gpu.idle_energy_j, complete=gpu.complete),
        units.quantity(gpu.mean_power_w, "W"),
        units.quantity(gpu.peak_power_w, "W"),
        units.quantity(gpu.utilization_pct, "%"),
        " to ".join(steps if len(steps) <= 3 else [steps[0], "…", steps[-1]]) or "unknown",
        ", ".join(mark for mark, on in marks.items() if on),
    ]


def _throttling(gpus: list[tuple[Record, GpuRecord]]) -> Iterator[str]:
    where = " on the GPU most affected" if len(gpus) > 1 else ""
    for cause, name in (("the power limit", "power_throttled_s"), ("heat", "thermal_throttled_s")):
        shares = [(getattr(g, name) or 0) / (r.end - r.start) for r, g in gpus if r.end > r.start]
        if (share := max(shares, default=0)) >= _NOTABLE_THROTTLING:
            yield f"Held back by {cause} for {min(share, 1):.0%} of the time{where}."


def list_sheet(jobs: Sequence[Job], whole: Total, factors: Factors, scope: str) -> Sheet:
    names = ["Job", "Name", "Cluster", "User", "Account", "Ended"]
    cells = [
        [j.label, j.name or "", j.last.cluster, j.last.user, j.last.account, minute(j.end_s)]
        for j in jobs
    ]
    hidden = {"Name": not any(job.name for job in jobs)}
    hidden["Cluster"] = len({job.last.cluster for job in jobs}) < 2
    kept = [place for place, name in enumerate(names) if not hidden.get(name)]
    rows = [([row[place] for place in kept], job) for row, job in zip(cells, jobs, strict=True)]
    return _table_sheet("GPU energy by job", [names[p] for p in kept], rows, whole, factors, scope)


def totals_sheet(totals: Totals, factors: Factors, scope: str) -> Sheet:
    clusters = len({total.cluster for total in totals.groups}) > 1
    rows = [
        ([total.name or "(unknown)", *[total.cluster or ""] * clusters], total)
        for total in totals.groups
    ]
    names = [totals.by.capitalize(), *["Cluster"] * clusters]
    return _table_sheet(f"GPU energy by {totals.by}", names, rows, totals.overall, factors, scope)


def _table_sheet(
    title: str,
    names: list[str],
    rows: Sequence[tuple[list[str], Amount]],
    whole: Total,
    factors: Factors,
    scope: str,
) -> Sheet:
    columns = _columns(factors, counted=any(isinstance(amount, Total) for _, amount in rows))
    lacking = f"{whole.incomplete_jobs:,} of them running or incomplete"
    return Sheet(
        title=title,
        lead=_lead(whole) if whole.jobs else "No jobs",
        context=[
            *[f"{whole.jobs:,} job{'s' * (whole.jobs != 1)}"] * bool(whole.jobs),
            *[lacking] * bool(whole.incomplete_jobs),
            *[scope] * bool(scope),
        ],
        simulated=whole.simulated,
        facts=_facts(whole, factors),
        header=[*names, *columns, ""],
        rows=[
            [*cells, *(cell(amount) for cell in columns.values()), ", ".join(amount.marks())]
            for cells, amount in rows
        ],
        name_columns=len(names),
        footnotes=_footnotes(whole),
    )


def _columns(factors: Factors, *, counted: bool) -> dict[str, Callable[[Any], str]]:
    def scaled(of_energy: Callable[[float], float | None]) -> Callable[[Amount], str]:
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
    return digits if complete else f"at least {digits}"


def _lead(amount: Amount) -> str:
    if amount.energy_j is None:
        return "Energy unknown"
    # A share's interval would say nothing of how well the board's energy was divided.
    text = units.energy(amount.energy_j, None if amount.shared else amount.uncertainty_j)
    if not text.endswith("kWh"):
        text += f" ({_figure(amount.energy_kwh, True)} kWh)"
    return "at least " * (not amount.complete) + text + ", in part an estimate" * amount.shared


def _facts(amount: Amount, factors: Factors) -> list[str]:
    facts = []
    if amount.idle_energy_j is not None:
        idle = units.energy(amount.idle_energy_j, complete=amount.idle_complete)
        share = f" ({amount.idle_energy_j / amount.energy_j:.0%})" if amount.energy_j else ""
        facts.append(f"Spent on GPUs that were allocated but idle: {idle}{share}.")
    return list(filter(None, [*facts, cost.describe(amount.energy_j, amount.complete, factors)]))


def _footnotes(amount: Amount) -> list[str]:
    notes = {
        _IDLE_NOTE: amount.idle_energy_j is not None,
        _SHARED_NOTE: amount.shared,
        digest.INTERVAL_NOTE: bool(amount.uncertainty_j),
    }
    return [note for note, applies in notes.items() if applies]
