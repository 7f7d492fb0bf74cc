"""The views of jobs and of totals, with their plots."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from functools import partial

import numpy as np

from gpuenergy_magic.arrays import Floats, rows_at
from gpuenergy_magic.cost import J_PER_KWH
from gpuenergy_magic.notices import short_id
from gpuenergy_magic.report import units
from gpuenergy_magic.report.model import Report
from gpuenergy_magic.report.plots import (
    COLOURS,
    LIMIT_COLOUR,
    NEUTRAL_INK,
    Band,
    Bar,
    Bars,
    Chart,
    Line,
    Panel,
    Plot,
)

from ..records.job_record import GpuRecord, Record
from . import export_rows, job_tables
from .consumption import Consumption
from .export_rows import JOB_COLUMNS, STEP_COLUMNS, TOTAL_COLUMNS, Fields, View, pick, times
from .job_lookup import Listing
from .jobs import Job, by_attempt
from .query import Records
from .selection import minute
from .steps import JobStep
from .totals import GroupedTotals

_TOTAL_STEPS = 240


def power_chart(job: Job, steps: Sequence[JobStep] = ()) -> Chart | None:
    """Chart a job's power against time, or return None if no power was sampled.

    Attempts stand end to end, without the waits between them.
    """
    unit, unit_s = units.time_unit(job.duration_s, timeline=True)
    each: list[Line] = []
    limits: list[Line] = []
    sums: list[Line] = []
    bands, step_bands = [], []
    colours: dict[str, str] = defaultdict(lambda: COLOURS[len(colours) % len(COLOURS)])
    elapsed_s = 0.0
    for attempt, records in by_attempt(job.records).items():
        origin_s, end_s = records[0].start - elapsed_s, max(record.end for record in records)
        gpus = [(r, gpu) for r in records for gpu in r.gpus if _sampled(gpu) and r.end > r.start]
        for record, gpu in gpus:
            name = f"{record.node} {short_id(gpu.uuid)}"
            time_s, power_w = _power(record, gpu)
            each.append(Line((time_s - origin_s) / unit_s, power_w, name, colours[name]))
            time_s, limit_w = _limit(record, gpu)
            x = (time_s - origin_s) / unit_s
            limits.append(Line(x, limit_w, "Power limit", LIMIT_COLOUR, dashed=True))
        if gpus:
            time_s = np.linspace(records[0].start, end_s, _TOTAL_STEPS + 1)
            x = (time_s - origin_s) / unit_s
            sums.append(Line(x, _sum(gpus, time_s), colour=NEUTRAL_INK, filled=True))
        for number, step in enumerate(steps):
            if step.attempt == attempt and step.start_s and step.end_s:
                x0, x1 = ((t - origin_s) / unit_s for t in (step.start_s, step.end_s))
                step_bands.append(Band(x0, x1, step.slurm_id, COLOURS[2 + number % 2]))
        begun_s, elapsed_s = elapsed_s, end_s - origin_s
        colour = COLOURS[2 + attempt % 2]
        bands.append(Band(begun_s / unit_s, elapsed_s / unit_s, f"attempt {attempt}", colour))
    if not each:
        return None
    has_gaps = len(each) < sum(len(r.gpus) or 1 for r in job.records) or job.lacks_records
    panels = []
    if len(each) > len(sums):
        title = "Whole boards" if job.shared else "All GPUs"
        panels.append(Panel(f"{title}, at least" if has_gaps else title, "W", sums))
    if len(colours) <= len(COLOURS) or not panels:
        known = [line for line in limits if not np.isnan(line.y).all()]
        panels.append(Panel("Whole board" if job.shared else "Each GPU", "W", [*each, *known]))
    return Chart(
        panels=panels,
        x_title=f"Time ({unit})",
        x_range=(0.0, elapsed_s / unit_s),
        bands=step_bands or (bands if job.attempts > 1 else ()),
        simulated=job.simulated,
        description=f"The GPU power of job {job.label} against time.",
    )


def _sampled(gpu: GpuRecord) -> bool:
    return any(power_w is not None for power_w in gpu.curve_w)


def _power(record: Record, gpu: GpuRecord) -> tuple[Floats, Floats]:
    time_s = np.linspace(record.start, record.end, len(gpu.curve_w) + 1)
    return time_s, np.array([*gpu.curve_w, None], float)


def _limit(record: Record, gpu: GpuRecord) -> tuple[Floats, Floats]:
    limit = gpu.power_limit_w
    time_s = [record.start, *(record.start + change.time_s for change in limit.changes), record.end]
    limit_w = [limit.start, *(change.enforced_w for change in limit.changes), None]
    return np.clip(time_s, record.start, record.end), np.array(limit_w, float)


def _sum(gpus: list[tuple[Record, GpuRecord]], bounds_s: Floats) -> Floats:
    """Add the GPUs' power. The sum has a gap wherever one is unknown."""
    middles_s = (bounds_s[:-1] + bounds_s[1:]) / 2
    total_w = np.zeros(len(middles_s))
    for record, gpu in gpus:
        time_s, power_w = _power(record, gpu)
        allocated = (middles_s >= record.start) & (middles_s < record.end)
        total_w += np.where(allocated, power_w[rows_at(time_s, middles_s)], 0)
    return np.append(total_w, np.nan)


_MOST_BARS = 15
_MOST_DAYS = 190
_End = tuple[float, float | None, float | None]
"""When some records ended, their energy, and the idle part of it."""


def _bars(
    named: Sequence[tuple[str, Consumption]], ends: Iterable[_End], whole: Consumption
) -> list[Plot]:
    """Plot the largest users of energy, and energy by date. Both set off the idle part."""
    idle_name = "" if whole.idle_energy_j is None else "Allocated but idle"
    plots = [
        Bars(*_ranking(named), whole.simulated, idle_name),
        Bars(*_calendar(ends, whole.complete), whole.simulated, idle_name, upright=True),
    ]
    return [plot for plot in plots if plot.bars]


def _ranking(named: Sequence[tuple[str, Consumption]]) -> tuple[str, list[Bar]]:
    """Return a title, and a bar for each of the largest."""
    known, bars = [(name, used) for name, used in named if used.energy_j], []
    for name, used in sorted(known, key=lambda entry: -(entry[1].energy_j or 0))[:_MOST_BARS]:
        caption = f"{job_tables.figure(used.energy_j, J_PER_KWH, used.complete)} kWh"
        caption += " (estimate)" if used.shared else ""
        bars.append(Bar(name, used.energy_j or 0, caption, part=used.idle_energy_j or 0))
    return f"The {len(bars)} largest of {len(named):,}" if known[_MOST_BARS:] else "Energy", bars


def _calendar(ends: Iterable[_End], complete: bool) -> tuple[str, list[Bar]]:
    """Return a title and, if there are several days, a bar for each day or month."""
    days: dict[date, Floats] = defaultdict(lambda: np.zeros(2))
    for end_s, energy_j, idle_j in ends:
        if energy_j is not None:
            days[date.fromtimestamp(end_s)] += energy_j, idle_j or 0
    if len(days) < 2:
        return "", []
    first, count = min(days), (max(days) - min(days)).days + 1
    period, pattern = ("day", "%Y-%m-%d") if count <= _MOST_DAYS else ("month", "%Y-%m")
    sums_j: dict[str, Floats] = defaultdict(lambda: np.zeros(2))
    for day in (first + timedelta(offset) for offset in range(count)):
        sums_j[day.strftime(pattern)] += days.get(day, 0)
    unit, size_j = units.energy_unit(max(energy_j for energy_j, _ in sums_j.values()))
    bars = [Bar(name, j / size_j, part=idle_j / size_j) for name, (j, idle_j) in sums_j.items()]
    scale = unit if complete else f"at least, {unit}"
    return f"Energy by the {period} that jobs ended ({scale})", bars


def summary(found: Listing, scope: str) -> Report:
    """Return the words and the table. The caller shows the notes on what was skipped."""
    if found.single:
        report = job_tables.job_summary(found.jobs[0])
        return job_tables.with_steps(report, found.steps) if found.steps else report
    rows = (
        (cells | {"Account": job.last.account, "Ended": minute(job.end_s)}, job)
        for cells, job in zip(job_tables.job_cells(found.jobs), found.jobs, strict=True)
    )
    return job_tables.list_summary("job", rows, found.overall, scope)


def jobs_view(found: Listing, scope: str) -> View:
    """Return the view of a list of jobs, of one job, or of its steps."""
    jobs, steps = found.jobs, found.steps.shown if found.steps else []

    def step_row(step: JobStep) -> Fields:
        return pick(STEP_COLUMNS, step, jobs[0], jobs[0].last, **times(step.start_s, step.end_s))

    def plots() -> list[Plot]:
        if found.single:
            return [chart] if (chart := power_chart(jobs[0], steps)) else []
        named = [(f"{job.label} {job.name or job.last.user}", job) for job in jobs]
        return _bars(named, ((j.end_s, j.energy_j, j.idle_energy_j) for j in jobs), found.overall)

    report = partial(summary, found, scope)
    if steps:
        return View(STEP_COLUMNS, lambda: map(step_row, steps), report, plots)
    return View(JOB_COLUMNS, lambda: map(export_rows.job_row, jobs), report, plots)


def totals_view(found: GroupedTotals, records: Records, scope: str) -> View:
    """Return the view of totals. A node's cluster is shown if there are several."""
    spans_clusters = len({total.names[len(found.by) :] for total in found.groups}) > 1
    titles = list(map(job_tables.heading, found.keys if spans_clusters else found.by))
    rows = [
        ({title: name or "(unknown)" for title, name in zip(titles, one.names, strict=False)}, one)
        for one in found.groups
    ]

    def plots() -> list[Plot]:
        # Every time zone's midnight falls on a quarter of an hour.
        quarters = records.rows(
            """SELECT floor(dated_s / 900) * 900 AS at_s, sum(energy_j), sum(idle_energy_j)
            FROM selected GROUP BY ALL"""
        )
        named = [(", ".join(names.values()), total) for names, total in rows]
        return _bars(named, (tuple(row.values()) for row in quarters), found.overall)

    return View(
        (*found.keys, *TOTAL_COLUMNS),
        lambda: export_rows.total_rows(found.groups, found.keys, records.selection),
        lambda: job_tables.list_summary(", ".join(found.by), rows, found.overall, scope),
        plots,
    )
