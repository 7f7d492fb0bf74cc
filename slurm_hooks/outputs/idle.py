"""`gpuenergy-slurm idle`: the running jobs whose GPUs do nothing."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from gpuenergy_magic.cli.terminal import note
from gpuenergy_magic.report import units
from gpuenergy_magic.report.model import REMARKS, Report, Table
from gpuenergy_magic.report.renderers.text import render
from gpuenergy_magic.report.units import printable
from gpuenergy_magic.results.usage import known_sum

from ..records.job_record import STALE_S, GpuRecord, Record
from ..reports import export_rows
from ..reports.export_rows import VERSION, Fields, iso
from ..reports.job_lookup import SacctNames
from ..reports.job_tables import job_cells
from ..reports.jobs import Job, selected_jobs
from ..reports.options import directory_option, selecting
from ..reports.query import open_records
from ..reports.selection import OWN_ONLY, Selection, minute, scope


class IdleGpu(NamedTuple):
    record: Record
    gpu: GpuRecord
    since_s: float
    energy_j: float | None


@dataclass(frozen=True)
class IdleJob:
    job: Job
    gpus: list[IdleGpu]

    @property
    def since_s(self) -> float:
        """When the last of these GPUs fell idle."""
        return max(one.since_s for one in self.gpus)

    @property
    def idle_s(self) -> float:
        return min(one.record.end - one.since_s for one in self.gpus)

    @property
    def energy_j(self) -> float | None:
        """What these GPUs have used since each fell idle."""
        return known_sum(one.energy_j for one in self.gpus)

    @property
    def complete(self) -> bool:
        return all(one.energy_j is not None for one in self.gpus)

    @property
    def all_idle(self) -> bool:
        """Every node of the job has reported, and none has a GPU that may be busy."""
        records = self.job.records
        reported = len(records) >= (self.job.last.node_count or 1) and all(r.gpus for r in records)
        return reported and len(self.gpus) == self.job.gpu_count


class IdleJobs(NamedTuple):
    jobs: list[IdleJob]
    """The most wasteful first."""
    running: int
    notes: list[str]


def find_idle(
    directory: Path,
    selection: Selection,
    least_s: float,
    below_pct: float,
    *,
    partly: bool,
    ask_sacct: bool,
) -> IdleJobs:
    """Return the jobs whose GPUs have all been idle this long or, with `partly`, any GPU."""
    with open_records(directory, selection, only_running=True) as records:
        fresh = f'"end" >= {records.now_s - STALE_S}'
        jobs = selected_jobs(records, f"running AND {fresh}")
        old = records.rows(f"SELECT cluster, job_id FROM selected WHERE running AND NOT {fresh}")
        stale = {(row["cluster"], row["job_id"]) for row in old}
    notes = [OWN_ONLY] if records.only_uid is not None else []
    notes += records.skipped.notes()
    found = [IdleJob(job, list(_idle_gpus(job, least_s, below_pct))) for job in jobs]
    found = [one for one in found if one.gpus and (partly or one.all_idle)]
    named = SacctNames(notes, ask_sacct).add([one.job for one in found])
    found = [replace(one, job=job) for one, job in zip(found, named, strict=True)]
    unknown = stale | {(j.last.cluster, j.last.job_id) for j in jobs if _may_be_idle_unseen(j)}
    if unknown:
        notes.append(
            f"Nothing is known of what the GPUs of {units.counted(len(unknown), 'job')} do now, "
            f"such as job {min(unknown)[1]}. `gpuenergy-slurm report --job` shows what is known."
        )
    found.sort(key=lambda one: -(one.energy_j or 0))
    return IdleJobs(found, len(jobs), notes)


def _idle_gpus(job: Job, least_s: float, below_pct: float) -> Iterator[IdleGpu]:
    for record in job.records:
        for gpu in record.gpus:
            if gpu.idle_since is not None and record.end - gpu.idle_since >= least_s:
                yield IdleGpu(record, gpu, gpu.idle_since, gpu.idle_since_energy_j)
            elif record.end - record.start >= least_s and _is_below(gpu.utilization_pct, below_pct):
                yield IdleGpu(record, gpu, record.start, gpu.idle_energy_j)


def _is_below(mean_pct: float | None, below_pct: float) -> bool:
    return mean_pct is not None and mean_pct < below_pct


def _may_be_idle_unseen(job: Job) -> bool:
    """Return whether the record of one of the job's GPUs lacks its utilisation or power."""
    return any(
        None in (gpu.utilization_pct, gpu.power_w) and gpu.idle_since is None
        for record in job.records
        if record.end - record.start > STALE_S  # a new job has had no time to tell
        for gpu in record.gpus
    )


_NOTE = "Wasted is what these GPUs have used since then, while their utilisation read 0."


def summary(found: IdleJobs, least_s: float, scope: str) -> Report:
    jobs = found.jobs
    wasted = units.energy(known_sum(j.energy_j for j in jobs), None, all(j.complete for j in jobs))
    lead = f"{len(jobs):,} of {units.counted(found.running, 'running job')}"
    rows = [
        {
            **names,
            "Idle since": minute(one.since_s),
            "For": units.duration(one.idle_s),
            "GPUs": f"{len(one.gpus)} of {one.job.gpu_count}",
            "Wasted": units.energy(one.energy_j, complete=one.complete),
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


def fields(one: IdleJob) -> Fields:
    job = one.job
    return {
        "job_id": job.last.job_id,
        "slurm_id": job.slurm_id,
        "name": job.name,
        **{name: getattr(job.last, name) for name in ("cluster", "user", "account", "partition")},
        "nodes": job.nodes,
        "gpu_count": job.gpu_count,
        "all_idle": one.all_idle,
        "idle_since": iso(one.since_s),
        "idle_s": round(one.idle_s, 3),
        "idle_energy_j": one.energy_j,
        "complete": one.complete,
        **{name: getattr(job, name) for name in ("shared", "mapping_doubtful", "simulated")},
        "gpus": [
            {"node": record.node, "uuid": gpu.uuid, "name": gpu.name, "power_w": gpu.power_w}
            | {"idle_since": iso(since_s), "idle_energy_j": energy_j}
            for record, gpu, since_s, energy_j in one.gpus
        ],
        "version": VERSION,
    }


_UNITS_S = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_PART = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_UNITS_S)}) ?")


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
    found = find_idle(
        directory, selection, least_s, below_pct, partly=partly, ask_sacct=not no_sacct
    )
    for text in found.notes:
        note(printable(text))
    if as_json:
        sys.stdout.buffer.writelines(export_rows.as_json(map(fields, found.jobs)))
        sys.stdout.flush()
    else:
        click.echo(render(summary(found, least_s, scope(directory, selection))))
