"""One job, a list of jobs, or totals, in the report model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from gpuenergy_magic.cost import J_PER_KWH, Factors
from gpuenergy_magic.notices import short_id
from gpuenergy_magic.report import phrases, units
from gpuenergy_magic.report.model import REMARKS, Cells, Report, Table

from ..records.job_record import GpuRecord, Record
from .consumption import Consumption, GroupTotal
from .jobs import Job
from .selection import minute
from .steps import JobSteps


def describe(used: Consumption) -> list[str]:
    """Return a line on cost and carbon or, if factors changed, their sum and a line for each."""
    if len(used.energy_by_factors) < 2 or used.energy_j is None:
        return [phrases.cost_and_carbon(used, factors) for factors in used.energy_by_factors]
    sums = []
    if any(factors.price_per_kwh is not None for factors in used.energy_by_factors):
        sums.append(f"cost {money(used.cost, min(used.currencies), used.complete)}")
    if any(factors.co2_g_per_kwh is not None for factors in used.energy_by_factors):
        mass = f"{figure(used.co2_g, 1000, used.complete)} kg CO₂e"
        sums.append("CO₂e unknown" if used.co2_g is None else mass)
    parts = [
        f"{units.energy(energy_j)} at {rates(factors)}."
        for factors, energy_j in used.energy_by_factors.items()
    ]
    return [f"GPU only: {' · '.join(sums)}, from:", *parts] if sums else []


def rates(factors: Factors) -> str:
    price, carbon, pue = factors.price_per_kwh, factors.co2_g_per_kwh, factors.pue
    words = [
        "no price" if price is None else f"{price:g} {factors.currency}".rstrip() + "/kWh",
        "no carbon factor" if carbon is None else f"{carbon:g} g/kWh",
        "no PUE" if pue is None else f"PUE {pue:g}",
    ]
    return ", ".join(words)


def money(amount: float | None, currency: str = "", complete: bool = True) -> str:
    """Write an amount to the cent, or to three digits if it is small."""
    if amount is None:
        return "unknown"
    digits = f"{amount:,.2f}" if abs(amount) >= 1 else units.significant(amount)
    return f"{units.at_least(complete)}{digits} {currency}".rstrip()


def figure(value: float | None, unit_size: float = 1.0, complete: bool = True) -> str:
    if value is None:
        return "unknown"
    value /= unit_size
    digits = f"{value:,.0f}" if abs(value) >= 1000 else units.significant(value)
    return units.at_least(complete) + digits


_IDLE_NOTE = "Idle is the energy used while a GPU was allocated but its utilisation read 0."
_SHARED_NOTE = "A board was shared with other jobs, so the share of its energy is an estimate."
_MOST_WARNINGS = 20


def job_summary(job: Job) -> Report:
    """Describe one job, with a row for each GPU of each attempt."""
    record = job.last
    gpus = [(record, gpu) for record in job.records for gpu in record.gpus]
    models = Counter(gpu.name for r, gpu in gpus if r.attempt == record.attempt)
    owner = ("user", "account", "partition", "cluster")
    lead = f"{_lead(job)} in {units.duration(job.duration_s)}"
    gpu_times = [(gpu, r.end - r.start) for r, gpu in gpus]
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
        notes=[*_notes(job), *phrases.throttling(gpu_times, several_gpus=len(gpus) > 1)],
        warnings=warnings,
        tables=[Table.of((_gpu_cells(job, r, gpu) for r, gpu in gpus), "Energy")],
        footnotes=_footnotes(job),
    )


_STEPS_NOTE = (
    "A step has the energy of all the job's GPUs on its nodes while it ran. Steps that overlap "
    "divide it by their numbers of GPUs, since Slurm does not say which boards each had."
)


def with_steps(report: Report, found: JobSteps) -> Report:
    """Add a table of steps to a job's summary, and lead with the step that was asked for."""
    rows = (
        {
            "Step": step.slurm_id or "Outside steps",
            "Name": step.name,
            "State": step.state,
            "Energy": units.energy_of(step),
            "Time": "" if step.duration_s is None else units.duration(step.duration_s),
            REMARKS: f"overlaps {', '.join(step.overlaps)}" if step.overlaps else "",
        }
        for step in found.steps
    )
    tables = [Table.of(rows, "Energy"), *report.tables]
    report = replace(report, tables=tables, footnotes=[*report.footnotes, _STEPS_NOTE])
    if len(found.shown) != 1 or not (step := found.shown[0]).slurm_id:
        return report
    lead = f"{units.energy_of(step)} in {units.duration(step.duration_s or 0)}"
    notes = [f"{report.title}: {report.lead}.", *report.notes]
    return replace(report, title=f"Step {step.slurm_id}", lead=lead, notes=notes)


def _gpu_cells(job: Job, record: Record, gpu: GpuRecord) -> Cells:
    limit = gpu.power_limit_w
    limits_w = [limit.start, *(change.enforced_w for change in limit.changes), limit.end]
    steps = [units.quantity(w, "W") for w, _ in groupby(w for w in limits_w if w is not None)]
    marks = {"shared estimate": gpu.shared, "doubtful mapping": gpu.mapping_doubtful}
    return {
        "Attempt": str(record.attempt) if job.attempts > 1 else None,
        "Node": record.node,
        "GPU": short_id(gpu.uuid),
        "Energy": units.energy_of(gpu),
        "Idle": units.energy(gpu.idle_energy_j, complete=gpu.complete),
        "Mean": units.quantity(gpu.mean_power_w, "W"),
        "Peak": units.quantity(gpu.peak_power_w, "W"),
        "Util.": units.quantity(gpu.utilization_pct, "%"),
        "Limit": " to ".join(steps if len(steps) <= 3 else [steps[0], "…", steps[-1]]) or "unknown",
        REMARKS: ", ".join(mark for mark, on in marks.items() if on),
    }


def job_cells(jobs: Sequence[Job]) -> list[dict[str, str | None]]:
    """Return the first cells of each job's row. The cluster is shown if there are several."""
    spans_clusters = len({job.last.cluster for job in jobs}) > 1
    return [
        {"Job": job.label, "Name": job.name or None}
        | {"Cluster": job.last.cluster if spans_clusters else None, "User": job.last.user}
        for job in jobs
    ]


def heading(key: str) -> str:
    """Return the title of the column for a key of --by."""
    return "QOS" if key == "qos" else key.capitalize()


def list_summary(
    by: str, rows: Iterable[tuple[Cells, Consumption]], whole: GroupTotal, scope: str
) -> Report:
    """Describe jobs or groups, each given with its names. `scope` says which were selected."""
    lacking = f"{whole.incomplete_jobs:,} of them running or incomplete"
    priced = any(factors.price_per_kwh is not None for factors in whole.energy_by_factors)
    has_carbon = any(factors.co2_g_per_kwh is not None for factors in whole.energy_by_factors)
    one_currency = len(whole.currencies) == 1
    cost_title = f"Cost {min(whole.currencies)}".strip() if one_currency else "Cost"

    def figures(used: Consumption) -> Cells:
        currency = "" if one_currency else min(used.currencies, default="")
        total = used if isinstance(used, GroupTotal) else None
        return {
            "kWh": figure(used.energy_j, J_PER_KWH, used.complete),
            cost_title: money(used.cost, currency, used.complete) if priced else None,
            "kg CO₂e": figure(used.co2_g, 1000, used.complete) if has_carbon else None,
            "Jobs": f"{total.jobs:,}" if total else None,
            "GPU hours": figure(used.gpu_time_s, 3600, used.complete),
            "Idle kWh": figure(used.idle_energy_j, J_PER_KWH, used.idle_complete),
            REMARKS: ", ".join([*(_missing(total) if total else ()), *used.marks()]),
        }

    return Report(
        listing=True,
        title=f"GPU energy by {by}",
        simulated=whole.simulated,
        lead=_lead(whole) if whole.jobs or whole.missing_jobs else "No jobs",
        context=[
            units.counted(whole.jobs, "job") if whole.jobs else "",
            lacking if whole.incomplete_jobs else "",
            *_missing(whole),
            scope,
        ],
        notes=_notes(whole),
        tables=[Table.of(({**names, **figures(used)} for names, used in rows), "kWh")],
        footnotes=_footnotes(whole),
    )


def _missing(total: GroupTotal) -> list[str]:
    return [f"{total.missing_jobs:,} with a record missing"] if total.missing_jobs else []


def _lead(used: Consumption) -> str:
    if used.energy_j is None:
        return "Energy unknown"
    # A share's interval would say nothing of how well the board's energy was divided.
    text = units.energy(used.energy_j, None if used.shared else used.uncertainty_j)
    if not text.endswith("kWh"):
        text += f" ({figure(used.energy_kwh)} kWh)"
    if used.shared:
        text += ", in part an estimate"
    return units.at_least(used.complete) + text


def _notes(used: Consumption) -> list[str]:
    facts = []
    if used.idle_energy_j is not None:
        idle = units.energy(used.idle_energy_j, complete=used.idle_complete)
        share = f" ({used.idle_energy_j / used.energy_j:.0%})" if used.energy_j else ""
        facts.append(f"Spent on GPUs that were allocated but idle: {idle}{share}.")
    parts = {"CPU": used.cpu_energy_j, "DRAM": used.dram_energy_j}
    if host := [f"{name} {units.energy(j)}" for name, j in parts.items() if j is not None]:
        facts.append(f"Apart from the GPUs, on nodes that a job had alone: {', '.join(host)}.")
    if used.consumed_energy_raw_j is not None:
        node_energy = units.energy(used.consumed_energy_raw_j)
        facts.append(f"Slurm's ConsumedEnergyRaw, of whole nodes: {node_energy}.")
    if used.running and not isinstance(used, Job):
        facts.append("A running job has no cost here until it ends, so that it is priced once.")
    if isinstance(used, Job) and used.job_limit_w:
        facts.append(f"At its request, its power limit was set to {used.job_limit_w:g} W.")
    if isinstance(used, Job) and used.unconfirmed_energy_j:
        unconfirmed = units.energy(used.unconfirmed_energy_j)
        facts.append(f"Not counted: {unconfirmed} from after the job was last known to run.")
    return [*facts, *describe(used)]


def _footnotes(used: Consumption) -> list[str]:
    notes = {
        _IDLE_NOTE: used.idle_energy_j is not None,
        _SHARED_NOTE: used.shared,
        phrases.interval_note(): bool(used.uncertainty_j),
    }
    return [note for note, applies in notes.items() if applies]
