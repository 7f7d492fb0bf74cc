"""`gpuenergy-slurm check`: whether this node's hooks will work, and how to mend them if not."""

import os
import pwd
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from glob import glob
from itertools import chain
from pathlib import Path

import click

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.meters.backends import open_backend
from gpuenergy_magic.render.units import printable

from ..allocation.gpu_mapping import explicit_map, resolve
from ..allocation.job_request import node_name
from ..allocation.slurm_files import read_layout, read_lines, setting
from ..config import CONFIG_NAME, Config, load_config
from ..hooks.driver_timeout import ask_driver
from ..hooks.state.board_readings import read_once
from ..hooks.state.hook_log import LOG_NAME
from ..hooks.state.node_state import PARCEL_NAMES, PENDING
from ..hooks.state.trusted_paths import require_trusted
from ..records.site_location import MARK
from .executed_files import files_run_by
from .install import HOOKS, try_writing
from .unreadable_state import unreadable_state

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
Findings = Iterator[tuple[str, str]]

_SLURM_CONFS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/usr/local/etc/slurm.conf")
_ENOUGH_BYTES = 50 << 20
_VOLATILE, _REMOTE = ("tmpfs", "ramfs"), ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs")


@click.command()
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--node", help="Slurm's name for this node.  [default: the host's name]")
def check(directory: Path | None, node: str | None) -> None:
    """Verify this node. DIR holds the hooks, and by default is found from slurm.conf.

    The exit status is 1 if there is a problem.
    """
    node = node_name({"SLURMD_NODENAME": node} if node else os.environ)
    slurm_conf = os.environ.get("SLURM_CONF") or next(filter(os.path.isfile, _SLURM_CONFS), "")
    lines = read_lines(Path(slurm_conf)) if slurm_conf else []
    ours = (path.parent for path in _scripts(lines, "prolog", slurm_conf) if MARK in _text(path))
    hooks = (directory or next(ours, Path("/etc/gpuenergy"))).resolve()
    if not (hooks / CONFIG_NAME).exists():
        raise GpuEnergyError(
            f"There is no {hooks / CONFIG_NAME}. Run `gpuenergy-slurm install`, or give its DIR."
        )
    config = load_config(hooks / CONFIG_NAME)
    parts: list[tuple[str, Callable[[], Findings]]] = [
        ("hooks", lambda: _hooks(hooks, config)),
        ("GPUs", lambda: _gpus(config, node, slurm_conf)),
        ("state", lambda: _state(config, node)),
        ("records", lambda: _records(config, hooks)),
        ("Slurm", lambda: _slurm(lines, slurm_conf, hooks, config)),
    ]
    levels = set()
    for title, part in parts:
        for level, text in _guarded(part):
            levels.add(level)
            click.echo(f"{level:8}{title:9}{printable(text)}")
    sys.exit(PROBLEM in levels)


def _guarded(part: Callable[[], Findings]) -> Findings:
    try:
        yield from part()
    except (GpuEnergyError, OSError, subprocess.SubprocessError) as error:
        yield PROBLEM, str(error)


def _text(path: Path) -> bytes:
    return path.read_bytes() if os.access(path, os.R_OK) and path.is_file() else b""


def _commands(path: Path) -> bytes:
    return re.sub(rb"(?m)(^|\s)#.*", b"", _text(path))


def _scripts(lines: list[dict[str, str]], hook: str, slurm_conf: str) -> list[Path]:
    patterns = [str(Path(slurm_conf).parent / line[hook]) for line in lines if hook in line]
    return [Path(path).resolve() for pattern in patterns for path in glob(pattern)]


def _hooks(directory: Path, config: Config) -> Findings:
    for name in HOOKS:
        if not os.access(directory / name, os.X_OK):
            yield PROBLEM, f"{directory / name} cannot be run. Run `gpuenergy-slurm install` again."
            return
    settings = filter(Path.is_file, (directory / CONFIG_NAME, Path(config.squeue)))
    vetted = set()
    for path in chain(settings, *(files_run_by(directory / name) for name in HOOKS)):
        if path not in vetted:
            require_trusted(path)
            vetted.add(path)
    command = [str(directory / "epilog"), "--self-test"]
    trial = subprocess.run(command, env={}, capture_output=True, text=True, timeout=60)
    if trial.stdout.strip() == "ready":
        yield OK, f"{directory} and the code that it runs can be changed by root alone."
    else:
        cause = trial.stderr.strip().rpartition("\n")[2]
        yield PROBLEM, f"The hooks cannot start ({cause}). Run `gpuenergy-slurm install` again."


def _gpus(config: Config, node: str, slurm_conf: str) -> Findings:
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
    layout, explicit = read_layout(slurm_conf, node), explicit_map(config.gpu_map, node)
    count = len(explicit or layout.files) or sum(len(board.mig_uuids) or 1 for board in boards)
    for number in map(str, range(max(count, layout.offered_gpus))):
        gpus, missing = resolve([number], [], boards, layout, explicit)
        yield from ((PROBLEM, str(notice)) for notice in missing)
        for gpu in gpus:
            read = " and ".join(filter(None, sources[gpu.uuid]))
            text = f"Slurm's GPU {number} is {gpu.uuid}, {gpu.name} (by {gpu.method})"
            if gpu.mig and layout.autodetect:
                yield OK, f"{text}. Jobs name their MIG instances by UUID."
            elif gpu.doubt or not read:
                yield PROBLEM, f"{text}. {gpu.doubt or 'It reports no power. Try a newer driver.'}"
            else:
                yield OK, f"{text}, read by {read}."


def _state(config: Config, node: str) -> Findings:
    directory = Path(config.state_dir)
    if not directory.exists():
        yield NOTE, f"{directory} does not exist yet. The first GPU job will make it."
        return
    for path in (directory, *directory.glob(node)):
        require_trusted(path)
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    above = [mount for mount in reversed(mounts) if directory.resolve().is_relative_to(mount[1])]
    kind = max(above, key=lambda mount: len(mount[1]), default=["", "", ""])[2]
    if kind in _VOLATILE:
        yield NOTE, f"{directory} is on {kind}, so a reboot loses what waits there. Use a disk."
    if kind in _REMOTE:
        yield PROBLEM, f"{directory} is on {kind}, which can stall. Set state_dir to a local disk."
    elif shutil.disk_usage(directory).free < _ENOUGH_BYTES:
        yield PROBLEM, f"{directory} has under 50 MiB free. Make room there."
    else:
        yield OK, f"{directory} is local, has room, and can be changed by root alone."
    yield from ((PROBLEM, problem) for problem in unreadable_state(directory / node))
    if waiting := len(list((directory / node / PENDING).glob(PARCEL_NAMES))):
        yield NOTE, f"Records waiting here: {waiting}. The next GPU job's hooks will try again."
    if logged := _text(directory / LOG_NAME).decode(errors="replace").splitlines():
        yield NOTE, f"The last line of {directory / LOG_NAME}: {logged[-1]}"


def _records(config: Config, hooks: Path) -> Findings:
    directory, user = config.accounting_dir, config.write_as or "root"
    if problem := try_writing(config, hooks / CONFIG_NAME):
        mend = f"Mount or create it, and run `chown -R {user} {directory}`"
        yield (
            PROBLEM,
            f"{user} cannot write {directory} ({problem}). {mend}; for root_squash, set write_as.",
        )
    elif (status := os.stat(directory)).st_mode & 0o022:
        yield PROBLEM, f"Others can forge records in {directory}. Run `chmod go-w {directory}`."
    elif status.st_uid not in (0, pwd.getpwnam(user).pw_uid if config.write_as else os.geteuid()):
        yield PROBLEM, f"Its owner can forge records in {directory}. Run `chown -R {user}` on it."
    else:
        yield OK, f"{user} can write {directory}. Readers: {config.readers}."


def _slurm(lines: list[dict[str, str]], slurm_conf: str, hooks: Path, config: Config) -> Findings:
    if not lines:
        yield PROBLEM, "No slurm.conf could be read. Set SLURM_CONF to its path."
        return
    for hook in HOOKS:
        own, scripts = hooks / hook, _scripts(lines, hook, slurm_conf)
        if any(path == own or os.fsencode(own) in _commands(path) for path in scripts):
            yield OK, f"{hook.title()} runs {own}."
        else:
            mend = f"Call it from {scripts[0]}" if scripts else f"Add {hook.title()}={own}"
            yield PROBLEM, f"{slurm_conf} does not lead to {own}. {mend}."
        if sum(hook in line for line in lines) > 1:
            yield NOTE, f"Before Slurm 24.05, only the last {hook.title()}= line counts."
        limit_s = setting(lines, f"{hook}timeout") or setting(lines, "prologepilogtimeout")
        if limit_s.isdecimal() and 0 < int(limit_s) <= config.time_limit_s:
            mend = "Lower time_limit_s, or raise Slurm's timeout"
            yield PROBLEM, f"Slurm drains the node if the {hook} takes {limit_s} s. {mend}."
    flags = set(setting(lines, "prologflags").lower().split(","))
    # Each of the others implies Alloc.
    if flags & {"alloc", "contain", "x11", "runinjob", "forcerequeueonfail"}:
        yield OK, "PrologFlags runs the prolog on every allocated node."
    else:
        yield (
            PROBLEM,
            f"A node with no step goes unmeasured. Add PrologFlags=Alloc to {slurm_conf}.",
        )
    if "runinjob" in flags:
        yield PROBLEM, "RunInJob kills the sampler, and may renumber the GPUs. Remove the flag."
