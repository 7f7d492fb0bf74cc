"""A list of jobs, or totals, in each format. A format is named by its suffix."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date

from gpuenergy_magic.factors import Factors

from .. import layout
from ..figures.consumption import Totals
from ..figures.job_lookup import Listing
from . import energy_bars, export_rows, power_plot
from .job_tables import Sheet, job_sheet, list_sheet, totals_sheet

TEXT = ""
SUFFIXES = (".json", ".csv", ".html")
_PAGE_WIDTH_PX = 900


def render(found: Listing | Totals, suffix: str, factors: Factors, scope: str) -> Iterable[str]:
    if isinstance(found, Totals):
        return _of_totals(found, suffix, factors, scope)
    return _of_jobs(found, suffix, factors, scope)


def sheet_of(listing: Listing, factors: Factors, scope: str) -> Sheet:
    jobs = listing.jobs
    if listing.single:
        return job_sheet(jobs[0], factors)
    return list_sheet(jobs, listing.overall, factors, scope)


def _of_jobs(listing: Listing, suffix: str, factors: Factors, scope: str) -> Iterable[str]:
    jobs = listing.jobs
    if suffix == ".json":
        return export_rows.as_json(
            export_rows.job_row(j, factors) | {"gpus": export_rows.gpu_rows(j)} for j in jobs
        )
    if suffix == ".csv":
        return export_rows.as_csv(
            (export_rows.job_row(job, factors) for job in jobs), export_rows.JOB_COLUMNS
        )
    sheet = sheet_of(listing, factors, scope)
    if suffix == TEXT:
        return [layout.text(sheet)]
    return [layout.page(sheet, job_plots(listing, _PAGE_WIDTH_PX), listing.notes)]


def job_plots(listing: Listing, width_px: int) -> list[str]:
    if listing.single:
        return power_plot.plots(listing.jobs[0], width_px)
    days: dict[date, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for job in listing.jobs:
        energy_j, idle_j = days[day := date.fromtimestamp(job.end_s)]
        days[day] = (energy_j + (job.energy_j or 0), idle_j + (job.idle_energy_j or 0))
    whole = listing.overall
    named = [(f"{job.label} {job.name or job.last.user}", job) for job in listing.jobs]
    return energy_bars.ranking(named, whole) + energy_bars.calendar(days, whole)


def _of_totals(totals: Totals, suffix: str, factors: Factors, scope: str) -> Iterable[str]:
    rows = (export_rows.total_row(total, totals.by, factors) for total in totals.groups)
    if suffix == ".json":
        return export_rows.as_json(rows)
    if suffix == ".csv":
        return export_rows.as_csv(rows, export_rows.total_columns(totals.by))
    sheet = totals_sheet(totals, factors, scope)
    if suffix == TEXT:
        return [layout.text(sheet)]
    names = (" on ".join(row[: sheet.name_columns]) for row in sheet.rows)
    plots = energy_bars.ranking(list(zip(names, totals.groups, strict=True)), totals.overall)
    return [
        layout.page(sheet, plots + energy_bars.calendar(totals.days, totals.overall), totals.notes)
    ]
