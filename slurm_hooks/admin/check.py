"""`gpuenergy-slurm check`: whether this node's hooks will work, and what to do if not."""

import os
import pwd
import shutil
import subprocess
import sys
import time
import zoneinfo
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import click
import msgspec

from gpuenergy_magic.cli.terminal import print_json
from gpuenergy_magic.devices.backends import open_backend, open_cpu_meter
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report.units import printable

from ..node.delivery import writing_problem
from ..node.hook_log import LOG_NAME
from ..node.job_limits import limits_left
from ..node.readings import ask_driver, read_once
from ..node.status import local_node, node_health, unreadable_state
from ..records.accounting_dir import AccountingDir
from ..site.config import CONFIG_NAME, Config, MeasuringConfig, load_config
from ..site.gpu_mapping import resolve
from ..site.job_request import node_name
from ..site.safe_paths import mounts_above, require_trusted
from ..site.slurm_conf import GresLayout, SlurmConf, file_bytes
from .install import PrivateData, installed_config, require_known_names, try_writing
from .scripts import HOOKS, earlier_state_dir, files_run_by, leads_to, settings_in_force

OK, NOTE, WARNING, PROBLEM = "ok", "note", "WARNING", "PROBLEM"
"""Only a problem makes `check` fail. A warning is about something that the site may want."""
Findings = Iterable[tuple[str, str]]
"""What each part of the check yields: a level, and a sentence or two."""

_ENOUGH_BYTES = 50 << 20
_VOLATILE = ("tmpfs", "ramfs")
_REMOTE = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs")


@click.command()
@click.argument("place", metavar="[DIR|FILE]", required=False, type=click.Path(path_type=Path))
@click.option("--node", help="Slurm's name for this node.  [default: from slurm.conf]")
@click.option("--json", "as_json", is_flag=True, help="Print the findings and the backlog as JSON.")
def check(place: Path | None, node: str | None, as_json: bool) -> None:
    """Verify this node. DIR holds the hooks, and by default is found from slurm.conf.

    With FILE, only validate that configuration, on any host. The exit status is 1 if there is a
    problem.
    """
    findings, health, slurm_conf = [], None, SlurmConf.of_host()
    try:
        if place and not place.is_dir() and (place.exists() or place.suffix == ".toml"):
            parts = {"settings": _settings(load_config(place), place, slurm_conf)}
        else:
            path, config = installed_config(place)
            node = local_node(config, node)
            parts = _parts(path.parent, config, node, slurm_conf)
            with suppress(GpuEnergyError):  # a finding says why
                health = node_health(config, node)
    except GpuEnergyError as error:
        if not as_json:
            raise
        parts = {"hooks": [(PROBLEM, str(error))]}
    for title, part in parts.items():
        for level, text in _guarded(part):
            findings.append({"level": level.lower(), "part": title, "text": printable(text)})
            if not as_json:
                click.echo(f"{level:8}{title:9}{printable(text)}")
    ok = all(finding["level"] != PROBLEM.lower() for finding in findings)
    if as_json:
        node = node or node_name(os.environ.get("SLURMD_NODENAME"))
        answer = {"format": "gpuenergy-check", "version": 1, "node": node, "ok": ok}
        print_json(answer | {"findings": findings, "health": msgspec.to_builtins(health)})
    sys.exit(0 if ok else 1)


def _parts(hooks: Path, config: Config, node: str, slurm_conf: SlurmConf) -> dict[str, Findings]:
    """Return each part of the check by its title. A part runs when its findings are read."""
    return {
        "hooks": _hooks(hooks, config),
        "settings": _settings(config, hooks / CONFIG_NAME, slurm_conf),
        "GPUs": _gpus(config, node, GresLayout(slurm_conf, node)),
        "CPUs": _cpus(config, node),
        "state": _state(config, node, hooks),
        "backlog": _backlog(config, node),
        "records": _records(config, hooks),
        "Slurm": _slurm(slurm_conf, hooks, config, node),
    }


def _guarded(part: Findings) -> Findings:
    try:
        yield from part
    except (GpuEnergyError, OSError, subprocess.SubprocessError) as error:
        yield PROBLEM, str(error)


def _settings(config: Config, path: Path, slurm_conf: SlurmConf) -> Findings:
    if isinstance(config, MeasuringConfig):
        yield PROBLEM, f"Jobs are measured, but costs and mail may be wrong. {config.mistake}"
        return
    require_known_names(config.write_as, config.readers)
    private = PrivateData(slurm_conf)
    if config.time_zone and config.time_zone not in zoneinfo.available_timezones():
        yield PROBLEM, f'time_zone "{config.time_zone}" is unknown. Give one like "Europe/Berlin".'
    elif problem := private.leak(config):
        yield PROBLEM, problem
    elif warning := private.possible_leak(config):
        yield WARNING, f"{path} is valid, but {warning}"
    else:
        yield OK, f"{path} is valid."
    if all(factors.price_per_kwh is None for factors in (config.factors, *config.rates)):
        yield NOTE, "There is no price_per_kwh, so reports give no cost and no month can be billed."


def _hooks(directory: Path, config: Config) -> Findings:
    for name in HOOKS:
        if not os.access(directory / name, os.X_OK):
            yield PROBLEM, f"{directory / name} cannot be run. Run `gpuenergy-slurm install` again."
            return
    settings = filter(Path.is_file, (directory / CONFIG_NAME, Path(config.squeue)))
    scripts = filter(Path.exists, (directory / name for name in (*HOOKS, "flush")))
    checked = set()
    for path in chain(settings, *map(files_run_by, scripts)):
        if path not in checked:
            require_trusted(path)
            checked.add(path)
    command = [str(directory / "epilog"), "--self-test"]
    trial = subprocess.run(command, env={}, capture_output=True, text=True, timeout=60)
    if trial.stdout.strip() == "ready":
        yield OK, f"{directory} and the code that it runs can be changed by root alone."
    else:
        cause = trial.stderr.strip().rpartition("\n")[2]
        yield PROBLEM, f"The hooks cannot start ({cause}). Run `gpuenergy-slurm install` again."


def _gpus(config: Config, node: str, layout: GresLayout) -> Findings:
    simulate = config.simulation(node)
    backend = ask_driver(lambda: open_backend(simulate), config.time_limit_s)
    boards, refused = ask_driver(backend.inventory, config.time_limit_s)
    yield from ((PROBLEM, message) for message in refused)
    if simulate:
        yield NOTE, f'These are SIMULATED ({simulate}). Set simulate = "" to use the real ones.'
    if not boards:
        yield PROBLEM, "NVML finds no GPU. Check that `nvidia-smi` lists them."
    found = ask_driver(lambda: read_once(backend, [b.uuid for b in boards]), config.time_limit_s)
    sources = {r.uuid: [r.source or "", "counter" if r.counters else ""] for r in found}
    explicit = config.explicit_map(node)
    count = len(explicit or layout.files) or sum(len(board.mig_uuids) or 1 for board in boards)
    for number in map(str, range(max(count, layout.offered.total()))):
        gpus, missing = resolve([number], [], boards, layout, explicit)
        yield from ((PROBLEM, str(notice)) for notice in missing)
        for gpu in gpus:
            read = " and ".join(filter(None, sources[gpu.uuid]))
            text = f"Slurm's GPU {number} is {gpu.uuid}, {gpu.name} (by {gpu.method})"
            if gpu.mig and layout.detector:
                yield OK, f"{text}. Jobs name their MIG instances by UUID."
            elif gpu.ambiguity and read and layout.detector == "full" and not explicit:
                yield NOTE, f"{text}. This Slurm names a job's GPUs by UUID, which then decides."
            elif gpu.ambiguity or not read:
                problem = gpu.ambiguity or "It reports no power. Try a newer driver."
                yield PROBLEM, f"{text}. {problem}"
            else:
                yield OK, f"{text}, read by {read}."


def _cpus(config: Config, node: str) -> Findings:
    meter = open_cpu_meter(config.simulation(node))
    if meter.problem:
        yield NOTE, f"Records will have no CPU or DRAM energy. {meter.problem}"
    else:
        names = ", ".join(zone.name for zone in meter.zones)
        yield OK, f"A job that has the node alone gets the energy of {names}."


def _state(config: Config, node: str, hooks: Path) -> Findings:
    directory = Path(config.state_dir)
    if earlier := earlier_state_dir(hooks, config):
        yield PROBLEM, f"The scripts still name {earlier}. Run `gpuenergy-slurm install` again."
    if not directory.exists():
        yield NOTE, f"{directory} does not exist yet. The first GPU job will make it."
        return
    for path in (directory, *directory.glob(node)):
        require_trusted(path)
    kind = next(reversed(mounts_above(directory).values()), "")  # of the innermost mount
    if kind in _VOLATILE:
        yield NOTE, f"{directory} is on {kind}, so a reboot loses what waits there. Use a disk."
    if kind in _REMOTE:
        yield PROBLEM, f"{directory} is on {kind}, which can stall. Set state_dir to a local disk."
    elif shutil.disk_usage(directory).free < _ENOUGH_BYTES:
        yield PROBLEM, f"{directory} has under 50 MiB free. Make room there."
    else:
        yield OK, f"{directory} is local, has room, and can be changed by root alone."
    yield from ((PROBLEM, problem) for problem in unreadable_state(directory / node))
    if logged := file_bytes(directory / LOG_NAME).decode(errors="replace").splitlines():
        yield NOTE, f"The last line of {directory / LOG_NAME}: {logged[-1]}"


def _backlog(config: Config, node: str) -> Findings:
    health = node_health(config, node)
    advice = "Run `gpuenergy-slurm flush`"
    if health.oldest_waiting is None:
        yield OK, f"No record waits here. Running jobs: {health.running_jobs}."
    else:
        since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(health.oldest_waiting))
        # An epilog may be delivering it at this moment.
        level = PROBLEM if health.time - health.oldest_waiting > config.time_limit_s else NOTE
        waiting = f"Jobs whose records wait here: {health.waiting_jobs}, since {since}"
        yield level, f"{waiting}. {advice}."
    for uuid in limits_left(config, node):
        yield PROBLEM, f"A job's power limit on {uuid} has not been put back. {advice}."
    if health.unsampled_jobs:
        yield WARNING, f"Running jobs with no sampler: {health.unsampled_jobs}. {advice}."


def _records(config: Config, hooks: Path) -> Findings:
    directory, user = config.accounting_dir, config.write_as or "root"
    if problem := try_writing(config, hooks / CONFIG_NAME):
        yield PROBLEM, f"{user} cannot write {directory}: {problem}"
        return
    try:
        require_trusted(Path(directory), pwd.getpwnam(user).pw_uid if config.write_as else 0)
    except GpuEnergyError as error:
        yield PROBLEM, f"Others can forge records in {directory}. {error}"
    else:
        yield OK, f"{user} can write {directory}. Readers: {config.readers}."
        if problem := writing_problem(config, AccountingDir.probe_readers):
            yield PROBLEM, problem
        if config.own_jobs:
            yield _own_jobs(config)


def _own_jobs(config: Config) -> tuple[str, str]:
    if config.readers == "everyone":
        return WARNING, 'own_jobs hides nothing until readers is "owner" or a group.'
    if problem := writing_problem(config, AccountingDir.probe_own_jobs):
        advice = "Open each folder in .users to its user, as with `nfs4_setfacl`"
        return WARNING, f"Users cannot read their own jobs. {problem} {advice}."
    return OK, "Each user can read their own jobs."


def _slurm(slurm_conf: SlurmConf, hooks: Path, config: Config, node: str) -> Findings:
    path = slurm_conf.path
    if not slurm_conf.lines:
        yield PROBLEM, "No slurm.conf could be read. Set SLURM_CONF to its path."
        return
    if not slurm_conf.node(node):
        yield WARNING, f"{path} has no node {node}. Unless it is a dynamic node, give --node."
    for hook in HOOKS:
        own, scripts = hooks / hook, slurm_conf.scripts(hook)
        if leads_to(slurm_conf, hook, own):
            yield OK, f"{hook.title()} runs {own}."
        else:
            advice = f"Call it from {scripts[0]}" if scripts else f"Add {hook.title()}={own}"
            yield PROBLEM, f"{path} does not lead to {own}. {advice}."
        if own in scripts and own != scripts[-1 if hook == "prolog" else 0]:
            place, name = ("last", "00") if hook == "prolog" else ("first", "zz")
            advice = f"Ours must run {place}: in a glob, name the link {name}-gpuenergy"
            yield PROBLEM, f"Jobs are charged for the site's other {hook} scripts. {advice}."
        if sum(hook in line for line in slurm_conf.lines) > 1:
            yield NOTE, f"Before Slurm 24.05, only the last {hook.title()}= line counts."
        limit_s = slurm_conf[f"{hook}timeout"] or slurm_conf["prologepilogtimeout"]
        if limit_s.isdecimal() and 0 < int(limit_s) <= config.time_limit_s:
            advice = "Lower time_limit_s, or raise Slurm's timeout"
            yield PROBLEM, f"Slurm drains the node if the {hook} takes {limit_s} s. {advice}."
    if slurm_conf.prolog_runs_on_every_node:
        yield OK, "PrologFlags runs the prolog on every allocated node."
    else:
        yield PROBLEM, f"A node with no step goes unmeasured. Add PrologFlags=Alloc to {path}."
    if "runinjob" in slurm_conf.words("prologflags"):
        yield PROBLEM, "RunInJob kills the sampler, and may renumber the GPUs. Remove the flag."
    flush, interval_s = hooks / "flush", slurm_conf["healthcheckinterval"]
    if leads_to(slurm_conf, "healthcheckprogram", flush) and interval_s.strip("0"):
        yield OK, f"HealthCheckProgram runs {flush} every {interval_s} s."
    else:
        yield NOTE, f"Unless cron runs {flush}, a delayed record waits for the next GPU job."
    if slurm_conf.has_slurmdbd:
        yield from _accounting(slurm_conf, config, node)
    else:
        yield NOTE, "Without slurmdbd, nothing can show that a total or an invoice is complete."


def _accounting(slurm_conf: SlurmConf, config: Config, node: str) -> Findings:
    """Check that sacct will say which jobs had GPUs, as every audit and invoice needs."""
    tracked = slurm_conf.words("accountingstoragetres")
    if "gres/gpu" not in tracked:
        advice = "Add gres/gpu to AccountingStorageTRES in slurm.conf, and restart slurmctld"
        yield PROBLEM, f"sacct does not say which jobs had GPUs, so no audit can pass. {advice}."
        return
    if GresLayout(slurm_conf, node).divisible and not tracked & {"gres/shard", "gres/mps"}:
        advice = "Add gres/shard or gres/mps to AccountingStorageTRES, and restart slurmctld"
        yield WARNING, f"A job with part of a GPU will fail the audit. {advice}."
    try:
        in_force = settings_in_force(config, slurm_conf).get("AccountingStorageTRES", "gres/gpu")
    except GpuEnergyError as error:
        yield WARNING, str(error)
        return
    if "gres/gpu" in in_force.split(","):
        yield OK, "AccountingStorageTRES has gres/gpu."
    else:
        advice = "Restart slurmctld: `scontrol reconfigure` does not apply AccountingStorageTRES"
        yield PROBLEM, f"Slurm does not track GPUs yet, so no audit can pass. {advice}."
