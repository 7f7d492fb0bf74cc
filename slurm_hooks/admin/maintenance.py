"""`gpuenergy-slurm flush` and `gpuenergy-slurm uninstall`."""

import os
from pathlib import Path

import click

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.clock import now_s

from ..node.board_sharing import abandon
from ..node.closing import FLUSH_S, flush_node
from ..node.job_limits import limits_left
from ..node.processes import find_step
from ..node.state import Node, local_nodes
from ..node.status import node_health
from ..records.job_warnings import CutShort
from ..site.config import Config
from ..site.slurm_conf import MARK, SlurmConf, file_bytes
from .install import HOOKS_DIR, installed_config, try_writing
from .scripts import SCRIPTS, leads_to, settings_in_force


@click.command()
@HOOKS_DIR
def flush(directory: Path | None) -> None:
    """Deliver the records that wait on this node, and restart lost samplers.

    DIR holds the hooks, and by default is found from slurm.conf. With nothing to do it prints
    nothing. The exit status is 1 if records still wait.
    """
    path, _ = installed_config(directory)
    os.umask(0o077)
    _flush_all(local_nodes(path))


def _flush_all(nodes: list[Node]) -> None:
    """Flush each node, and raise an error if records still wait."""
    deadline_s, problems = now_s() + FLUSH_S, []
    for node in nodes:
        waited = node_health(node.config, node.name).waiting_jobs
        delivered = flush_node(node, deadline_s)
        waiting = node_health(node.config, node.name).waiting_jobs
        if waited > waiting:
            click.echo(f"{node.name}: jobs whose records were delivered: {waited - waiting}.")
        still_wait = f"{node.name}: jobs whose records still wait: {waiting}."
        short_of_time = now_s() > deadline_s - FLUSH_S / 4
        if not delivered and (cause := try_writing(node.config, Path(node.config_path))):
            problems.append(f"{still_wait} {node.config.accounting_dir} cannot be written: {cause}")
        elif waiting and (not delivered or short_of_time):
            problems.append(f"{still_wait} Run it again, or see hooks.log.")
    if problems:
        raise GpuEnergyError("\n".join(problems))


_SETTINGS = ("Prolog", "Epilog", "HealthCheckProgram", "MailProg")


@click.command()
@HOOKS_DIR
@click.option("--force", is_flag=True, help="Go on although Slurm may still run the scripts.")
def uninstall(directory: Path | None, force: bool) -> None:
    """Remove the scripts from DIR, once slurm.conf no longer names them.

    Running jobs get an incomplete record, their power limits are put back, and waiting records are
    delivered. The configuration and all records are kept.
    """
    path, config = installed_config(directory)
    scripts = [path.with_name(name) for name in SCRIPTS]
    scripts = [script for script in scripts if MARK in file_bytes(script)]
    if scripts and not force:
        _require_unused(scripts, config)
    os.umask(0o077)
    nodes = local_nodes(path)
    for node in nodes:
        if count := _end_jobs(node):
            click.echo(f"{node.name}: running jobs that are no longer measured: {count}.")
    try:
        _flush_all(nodes)
        if left := [uuid for node in nodes for uuid in limits_left(node.config, node.name)]:
            raise GpuEnergyError(f"The power limit of {left[0]} is not back. See hooks.log.")
    except GpuEnergyError as error:
        raise GpuEnergyError(f"{error}\nThe scripts are kept until that is put right.") from None
    for script in scripts:
        script.unlink()
    click.echo(f"Removed {', '.join(map(str, scripts))}." if scripts else "No script was left.")
    click.echo(f"Kept {path}, {config.state_dir} and the records in {config.accounting_dir}.")


def _require_unused(scripts: list[Path], config: Config) -> None:
    """Raise if Slurm may still run the scripts, since it drains a node whose hook is missing."""
    slurm_conf = SlurmConf.of_host()
    if not slurm_conf.lines:
        raise GpuEnergyError("No slurm.conf could be read. Set SLURM_CONF, or give --force.")
    try:
        in_force = settings_in_force(config, slurm_conf)
    except GpuEnergyError as error:
        raise GpuEnergyError(f"{error} If it no longer runs the scripts, give --force.") from None
    for script in scripts:
        for key in _SETTINGS:
            if leads_to(slurm_conf, key.lower(), script):
                raise GpuEnergyError(
                    f"{key}= in {slurm_conf.path} still leads to {script}, and Slurm drains a "
                    "node whose hook is missing. Take it out, and run `scontrol reconfigure`."
                )
        if str(script) in in_force.values():
            raise GpuEnergyError(f"Slurm still runs {script}. Run `scontrol reconfigure`.")


def _end_jobs(node: Node) -> int:
    with node.lock():
        running = [job for job in node.jobs() if job.end_s is None]
        for job in running:
            if find_step(job.request.job_id):
                node.confirm(job, now_s())
            abandon(node, job, CutShort.HOOKS_REMOVED())
    return len(running)
