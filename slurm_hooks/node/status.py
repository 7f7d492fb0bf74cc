"""How a node is doing, from its own disk. This takes no lock and changes nothing."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.clock import boot_id, wall_s

from ..records.job_record import NodeHealth, Record
from ..site.config import Config, MeasuringConfig
from ..site.job_request import node_name
from ..site.slurm_conf import SlurmConf, host_name
from . import state_files as files
from .hook_log import LOG_NAME
from .state import node_names
from .state_files import Delivery, JobState, StateFile


def local_node(config: Config, given: str | None) -> str:
    """Return Slurm's name for this host: as given, from slurm.conf, or from the hooks' state."""
    if given := given or os.environ.get("SLURMD_NODENAME"):
        return node_name(given)
    names = SlurmConf.of_host().nodes_on(host_name()) or node_names(Path(config.state_dir))
    if len(set(names)) > 1:
        raise GpuEnergyError(f"This host has several nodes: {', '.join(names)}. Give --node.")
    return node_name(names[0] if names else None)


def running_records(config: Config, node: str) -> list[Record]:
    """Return the provisional record of each running job that has one."""
    folders = (folder for folder, job in _jobs(Path(config.state_dir, node)) if job.running)
    found = (files.PROVISIONAL.peek(files.PROVISIONAL.path(folder)) for folder in folders)
    return [provisional.record for provisional in found if provisional]


def node_health(config: Config, node: str, *, delivered: Collection[Path] = ()) -> NodeHealth:
    """Count the node's jobs and waiting records, leaving out the files in `delivered`."""
    directory, time_s = Path(config.state_dir, node), wall_s()
    ends_s: dict[str, float] = {}  # by job id, since a job may have both a note and a folder
    running = unsampled = 0
    for folder, job in _jobs(directory):
        sampler = files.SAMPLER.peek(files.SAMPLER.path(folder))
        attended = job.hook.alive or bool(sampler and sampler.alive)
        if job.running:
            running += 1
            unsampled += not attended
        elif not attended:
            ended_s = job.end_s if job.end_s and job.boot == boot_id() else job.start_s
            ends_s[str(job.request.job_id)] = job.offset_s() + ended_s
    for path in files.NOTE.paths(directory.parent, f"*.{node}"):
        # If the note is younger than this, its epilog may still be running.
        if (written_s := _modified_s(path)) and time_s - written_s > config.time_limit_s:
            ends_s[path.name.split(".")[1]] = written_s
    for path in files.PENDING.paths(directory):
        if path not in delivered and (pending := files.PENDING.peek(path)):
            ends_s[str(pending.record.job_id)] = pending.record.end
    last = files.DELIVERY.peek(files.DELIVERY.path(directory)) or Delivery()
    return NodeHealth(
        cluster=last.cluster,
        node=node,
        time=round(time_s, 3),
        waiting_jobs=len(ends_s),
        oldest_waiting=min(ends_s.values(), default=None),
        running_jobs=running,
        unsampled_jobs=unsampled,
        unreadable_files=len(list(directory.glob(f"{files.UNREADABLE_FOLDER}/*"))),
        last_delivery=round(time_s, 3) if delivered else last.time,
        last_problem=_modified_s(directory.parent / LOG_NAME),
        config_mistake=config.mistake if isinstance(config, MeasuringConfig) else "",
    )


def unreadable_state(node_dir: Path) -> Iterator[str]:
    """Yield a sentence for each file that was set aside, or will be when a hook reads it."""
    from .totals_file import TOTALS  # it needs numpy, which the rest of this module avoids

    # Release 0.1.0 kept a damaged record beside the others.
    set_aside = [*node_dir.glob(f"{files.UNREADABLE_FOLDER}/*"), *node_dir.glob("*/*.damaged")]
    for path in sorted(set_aside):
        yield f"{path} could not be read, and was kept. The log says why. Save or remove it."
    job_files = (files.JOB, files.SAMPLER, files.HANDOVER, files.SAMPLES, TOTALS, files.CONFIRMED)
    for folder in sorted(node_dir.glob(files.JOB_FOLDERS)):
        for file in (*job_files, files.STEPS):
            yield from _decoding_problems(file, folder)
    yield from _decoding_problems(files.LIMIT, node_dir)
    yield from _decoding_problems(files.PENDING, node_dir)
    yield from _decoding_problems(files.NOTE, node_dir.parent, f"*.{node_dir.name}")


def _decoding_problems(file: StateFile[Any], folder: Path, keys: str = "*") -> Iterator[str]:
    for path in file.paths(folder, keys):
        try:
            with suppress(FileNotFoundError, PermissionError):  # just closed, or we are not root
                file.decode(path.read_bytes())
        except (GpuEnergyError, OSError) as error:
            yield f"{path.resolve()} cannot be used. {error} The hooks will set it aside."


def _jobs(directory: Path) -> Iterator[tuple[Path, JobState]]:
    for folder in sorted(directory.glob(files.JOB_FOLDERS)):
        if job := files.JOB.peek(files.JOB.path(folder)):
            yield folder, job


def _modified_s(path: Path) -> float | None:
    with suppress(OSError):
        return path.stat().st_mtime
    return None
