"""`gpuenergy-slurm idle`: the running jobs whose GPUs do nothing."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click

from gpuenergy_magic.report import units
from gpuenergy_magic.report.model import REMARKS, Report, Table
from gpuenergy_magic.report.renderers.text import render
from gpuenergy_magic.results.usage import known_sum

from ..records.job_record import STALE_S, GpuRecord, Record
from ..reports import export_rows
from ..reports.export_rows import Fields, iso, pick
from ..reports.job_lookup import SacctNames
from ..reports.job_tables import job_cells
from ..reports.jobs import Job, selected_jobs
from ..reports.options import directory_option, selecting, tell
from ..reports.query import open_records
from ..reports.selection import OWN_ONLY, Selection, minute, scope

_NOTE = "Wasted is what these GPUs have used since then, while their utilisation read 0."
_COLUMNS = (
    *("job_id", "slurm_id", "name", "cluster", "user", "account", "partition", "nodes"),
    *("gpu_count", "all_idle", "idle_since", "idle_s", "idle_energy_j", "complete"),
    *("shared", "mapping_doubtful", "simulated", "gpus", "version"),
)
_UNITS_S = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_PART = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_UNITS_S)}) ?")


class IdleGpu(NamedTuple):
    record: Record
    gpu: GpuRecord
    since_s: float
    energy_j: float | None


class IdleJob:
    """A job, and those of its GPUs that are idle. There is at least one."""

    def __init__(self, job: Job, gpus: list[IdleGpu]) -> None:
        self.job, self.gpus = job, gpus
        self.since_s = max(one.since_s for one in gpus)
        self.idle_s = round(min(one.record.end - one.since_s for one in gpus), 3)
        self.idle_energy_j = known_sum(one.energy_j for one in gpus)
        """What these GPUs have used since each fell idle."""
        self.complete = all(one.energy_j is not None for one in gpus)
        all_nodes = len(job.records) >= (job.last.node_count or 1)
        all_known = all_nodes and all(record.gpus for record in job.records)
        self.all_idle = all_known and len(gpus) == job.gpu_count
        """Every node of the job has reported, and none has a GPU that may be busy."""

    def fields(self) -> Fields:
        gpus = [
            {"node": record.node, "uuid": gpu.uuid, "name": gpu.name, "power_w": gpu.power_w}
            | {"idle_since": iso(since_s), "idle_energy_j": energy_j}
            for record, gpu, since_s, energy_j in self.gpus
        ]
        return pick(
            _COLUMNS, self, self.job, self.job.last, idle_since=iso(self.since_s), gpus=gpus
        )


def _running_jobs(directory: Path, selection: Selection) -> tuple[list[Job], list[str]]:
    """Return the running jobs whose records are fresh, and notes on what cannot be known."""
    with open_records(directory, selection, only_running=True) as records:
        fresh = f'"end" >= {records.now_s - STALE_S}'
        jobs = selected_jobs(records, f"running AND {fresh}")
        old = records.rows(f"SELECT cluster, job_id FROM selected WHERE running AND NOT {fresh}")
        unknown = {(row["cluster"], row["job_id"]) for row in old}
    unknown |= {(job.last.cluster, job.last.job_id) for job in jobs if _may_be_idle_unseen(job)}
    notes = [OWN_ONLY] if records.only_uid is not None else []
    notes += records.skipped.notes()
    if unknown:
        notes.append(
            f"Nothing is known of what the GPUs of {units.counted(len(unknown), 'job')} do now, "
            f"such as job {min(unknown)[1]}. `gpuenergy-slurm report --job` shows what is known."
        )
    return jobs, notes


def _idle_gpus(job: Job, least_s: float, below_pct: float) -> Iterator[IdleGpu]:
    for record in job.records:
        for gpu in record.gpus:
            seldom_works = gpu.utilization_pct is not None and gpu.utilization_pct < below_pct
            if gpu.idle_since is not None and record.end - gpu.idle_since >= least_s:
                yield IdleGpu(record, gpu, gpu.idle_since, gpu.idle_since_energy_j)
            elif seldom_works and record.end - record.start >= least_s:
                yield IdleGpu(record, gpu, record.start, gpu.idle_energy_j)


def _may_be_idle_unseen(job: Job) -> bool:
    """Return whether the record of one of the job's GPUs lacks its utilisation or power."""
    return any(
        None in (gpu.utilization_pct, gpu.power_w) and gpu.idle_since is None
        for record in job.records
        if record.end - record.start > STALE_S  # a new job has had no time to tell
        for gpu in record.gpus
    )


def _summary(jobs: list[IdleJob], running: int, least_s: float, scope: str) -> Report:
    wasted_j = known_sum(one.idle_energy_j for one in jobs)
    wasted = units.energy(wasted_j, complete=all(one.complete for one in jobs))
    lead = f"{len(jobs):,} of {units.counted(running, 'running job')}"
    rows = [
        {
            **names,
            "Idle since": minute(one.since_s),
            "For": units.duration(one.idle_s),
            "GPUs": f"{len(one.gpus)} of {one.job.gpu_count}",
            "Wasted": units.energy(one.idle_energy_j, complete=one.complete),
            REMARKS: ", ".join(mark for mark in one.job.marks() if mark != "running"),
        }
        for names, one in zip(job_cells([one.job for one in jobs]), jobs, strict=True)
    ]
    return Report(
        listing=True,
        title=f"GPUs idle for {units.duration(least_s)} or more" if least_s else "Idle GPUs",
        simulated=any(one.job.simulated for one in jobs),
        lead=f"{lead}, wasting {wasted} so far" if jobs else lead,
        context=[scope],
        tables=[Table.of(rows, "For")],
        footnotes=[_NOTE] if rows else [],
    )


def _duration_s(text: str) -> float:
    """Parse a time such as 1h30m. It needs a unit, since Slurm's bare numbers are minutes."""
    if text != "0" and (not text or _PART.sub("", text.lower())):
        raise click.BadParameter(f"{text!r} is not a time such as 90s, 30m, 1h30m or 2d.")
    return sum(float(number) * _UNITS_S[unit] for number, unit in _PART.findall(text.lower()))


@click.command()
@click.option(
    "--for",
    "least_s",
    type=_duration_s,
    default="1h",
    metavar="TIME",
    help="Idle for at least this long, such as 30m or 2d.  [default: 1h]",
)
@click.option(
    "--below",
    "below_pct",
    type=click.FloatRange(0, 100),
    default=0,
    metavar="PERCENT",
    help="Also count a GPU whose mean utilisation over the job is below this.",
)
@click.option("--any", "partly", is_flag=True, help="Also jobs with only some of their GPUs idle.")
@directory_option
@selecting
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--no-sacct", is_flag=True, help="Do not ask sacct for jobs' names.")
def idle(
    least_s: float,
    below_pct: float,
    partly: bool,
    directory: Path,
    as_json: bool,
    no_sacct: bool,
    **names: Any,
) -> None:
    """List the running jobs whose GPUs all do nothing, with the energy that they have wasted."""
    selection = Selection(**names)
    jobs, notes = _running_jobs(directory, selection)
    found = [IdleJob(job, gpus) for job in jobs if (gpus := [*_idle_gpus(job, least_s, below_pct)])]
    found = [one for one in found if partly or one.all_idle]
    found.sort(key=lambda one: -(one.idle_energy_j or 0))
    named = SacctNames(notes, not no_sacct).add([one.job for one in found])
    for one, job in zip(found, named, strict=True):
        one.job = job
    tell(notes)
    if as_json:
        sys.stdout.buffer.writelines(export_rows.as_json(one.fields() for one in found))
        sys.stdout.flush()
    else:
        click.echo(render(_summary(found, len(jobs), least_s, scope(directory, selection))))
