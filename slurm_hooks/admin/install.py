"""`gpuenergy-slurm install`: write the hooks and their configuration, and edit nothing else."""

import grp
import json
import os
import pwd
import re
import shutil
from pathlib import Path

import click

from gpuenergy_magic.devices.backends import simulation_setting
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.files import replace_file

from ..node.delivery import writing_problem
from ..node.state import local_nodes
from ..node.state_files import JOB_FOLDERS, LIMIT, NOTE, PENDING
from ..records.accounting_dir import AccountingDir
from ..reports import sacct
from ..site.config import CONFIG_NAME, Config, keep_as_last_good, load_config, load_for_measuring
from ..site.safe_paths import make_trusted, require_mounted
from ..site.slurm_conf import MARK, SlurmConf, find_hooks_dir
from .scripts import SCRIPTS, earlier_state_dir, fill_template, write_scripts

_DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)
HOOKS_DIR = click.argument("directory", metavar="[DIR]", required=False, type=_DIRECTORY)
_LOCAL_AND_EMPTY = (Path("/srv"), Path("/opt"))
"""Distributions ship these folders empty, so being empty is no sign of a missing mount."""
_IN_RECORDS = {"accounts", "all", "jobs", "usage", "users"}
"""The values of PrivateData that hide something which a record tells."""
_OPEN_TO_ALL = "every user can read every record"
_SACCTMGR_TIMEOUT_S = 10.0

_ADVICE = """\
Add to slurm.conf, then restart slurmctld and run `scontrol reconfigure`:

    Prolog={directory}/prolog
    Epilog={directory}/epilog
    PrologFlags=Alloc
    HealthCheckProgram={directory}/flush
    HealthCheckInterval=60
    AccountingStorageTRES=gres/gpu    # with slurmdbd; add it to any that you have

If the site has these hooks already, keep its lines, and add to its scripts instead:

    status=$?; {directory}/prolog; exit $status    # at the end of its prolog
    {directory}/epilog                             # at the start of its epilog
    {directory}/flush                              # in its health check, or from cron

If its lines are globs, link ours into those directories. Globs run in reverse order, so these
names keep the energy of the site's own scripts out of the job's. Add Alloc to any PrologFlags.

    ln -s {directory}/prolog prolog.d/00-gpuenergy    # runs last
    ln -s {directory}/epilog epilog.d/zz-gpuenergy    # runs first

Then, on a node: gpuenergy-slurm check {directory}"""


@click.command()
@click.argument("directory", metavar="DIR", type=_DIRECTORY)
@click.option("--state-dir", type=_DIRECTORY, help="On each node.  [default: /var/lib/gpuenergy]")
@click.option("--accounting-dir", type=_DIRECTORY, help="Where the records go. Needed at first.")
@click.option("--write-as", metavar="USER", help="Write records as this user, for root_squash.")
@click.option(
    "--readers", metavar="WHO", help="everyone, owner or a group.  [default: as PrivateData]"
)
@click.option("--own-jobs", is_flag=True, help="Let users read their own jobs, and no others.")
def install(directory: Path, own_jobs: bool, **chosen: Path | str | None) -> None:
    """Write the scripts for Slurm, and gpuenergy.toml, into DIR.

    Run it again on each node after moving or updating gpuenergy. An existing configuration is
    kept, and running jobs get new samplers.
    """
    given = {key: str(value) for key, value in chosen.items() if value is not None}
    path = directory / CONFIG_NAME
    for text in (str(directory), *given.values()):
        if re.search(r"[\"'\\]", text) or not text.isprintable():
            raise GpuEnergyError(f"{text!r} has a quote, backslash or control character in it.")
    for hook in (directory / name for name in SCRIPTS):
        if os.path.lexists(hook) and MARK not in hook.read_bytes():
            raise GpuEnergyError(f"{hook} is not ours, and stays as it is. Choose another DIR.")
    if not path.exists() and "accounting_dir" not in given:
        raise click.UsageError("Give --accounting-dir, the directory for the records.")
    if own_jobs and given.get("readers") == "everyone":
        raise click.UsageError("With --own-jobs, --readers is owner or a group.")
    os.umask(0o022)
    make_trusted(directory)
    is_new, private = not path.exists(), PrivateData(SlurmConf.of_host())
    if is_new and private.values and given.get("readers") != "everyone":
        own_jobs = True
    config = (_write_config if is_new else _keep_config)(path, given, own_jobs)
    earlier = earlier_state_dir(directory, config)
    if earlier and _has_unfinished_work(earlier):
        raise GpuEnergyError(
            f"{earlier} still holds jobs, records or power limits. Set state_dir back to it now. "
            "Change it once the node's jobs have ended and `gpuenergy-slurm flush` succeeds."
        )
    changed = [path] if is_new else []
    if not os.path.exists(config.state_dir):
        changed.append(Path(config.state_dir))
    make_trusted(Path(config.state_dir))
    keep_as_last_good(path, config)
    changed += write_scripts(path, config)
    restarted = sum(node.restart_samplers() for node in local_nodes(path))
    # It is made only once. If it is missing later, its share is probably not mounted.
    problem = _make_accounting_dir(config, changed) if is_new else ""
    if problem := problem or try_writing(config, path):
        click.echo(f"Records will wait for {config.accounting_dir}: {problem}", err=True)
    click.echo(f"Wrote {', '.join(map(str, changed))}." if changed else "Nothing changed.")
    if problem := private.leak(config) or private.possible_leak(config):
        click.echo(problem, err=True)
    elif is_new and (hidden := private.values):
        click.echo(f"Slurm has PrivateData={hidden}, so users may read only their own jobs.")
    if restarted:
        click.echo(f"Running jobs whose samplers were restarted: {restarted}.")
    if config.simulate:
        click.echo(f'The hooks use SIMULATED GPUs ({config.simulate}): see "simulate" in {path}.')
    if changed:
        click.echo("\n" + _ADVICE.format(directory=directory))


class PrivateData:
    """Slurm's setting of that name. The records must be as private as Slurm's own."""

    def __init__(self, slurm_conf: SlurmConf) -> None:
        words, self._failure = slurm_conf.words("privatedata"), ""
        if slurm_conf.has_slurmdbd:
            # sacct obeys slurmdbd's own setting, whose file is often on another host.
            words |= slurm_conf.beside("slurmdbd.conf").words("privatedata")
            try:
                shown = sacct.run(["sacctmgr", "show", "config"], _SACCTMGR_TIMEOUT_S).lower()
                words.update(",".join(re.findall(r"(?m)^privatedata *= *(\S+)", shown)).split(","))
            except GpuEnergyError as error:
                self._failure = f"sacct's PrivateData is unknown ({error})"
        self.values = ",".join(sorted(_IN_RECORDS & words))
        """Those that concern the records."""

    def leak(self, config: Config) -> str:
        """Return how the records are less private than Slurm's, or "" if nothing shows that."""
        if not (self.values and config.readers == "everyone"):
            return ""
        advice = 'Set readers = "owner" or a group, and own_jobs = true'
        return f"Slurm has PrivateData={self.values}, but {_OPEN_TO_ALL}. {advice}."

    def possible_leak(self, config: Config) -> str:
        """Return a warning if the records are open to all, and slurmdbd did not tell its choice."""
        is_open = config.readers == "everyone"
        return f"{self._failure}, and {_OPEN_TO_ALL}." if self._failure and is_open else ""


def installed_config(directory: Path | None) -> tuple[Path, Config]:
    """Return the configuration in the hooks' directory, which slurm.conf names by default."""
    path = (directory or find_hooks_dir()).resolve() / CONFIG_NAME
    if not path.exists():
        raise GpuEnergyError(f"There is no {path}. Run `gpuenergy-slurm install`, or give its DIR.")
    return path, load_for_measuring(path)


def _has_unfinished_work(state_dir: Path) -> bool:
    """Return whether there is a job, a record to deliver, or a power limit to put back."""
    in_nodes = (JOB_FOLDERS, PENDING.name.format("[!.]*"), LIMIT.name.format("*"))
    return bool(NOTE.paths(state_dir)) or any(any(state_dir.glob(f"*/{one}")) for one in in_nodes)


def _keep_config(path: Path, given: dict[str, str], own_jobs: bool) -> Config:
    config = load_config(path)
    for key, value in (given | {"own_jobs": own_jobs or config.own_jobs}).items():
        if getattr(config, key) != value:
            raise GpuEnergyError(f"{path} has another {key}. Edit it there, or remove the file.")
    return config


def _write_config(path: Path, given: dict[str, str], own_jobs: bool) -> Config:
    simulate = simulation_setting()
    values = {
        "state_dir": "/var/lib/gpuenergy",
        "write_as": "",
        "readers": "owner" if own_jobs else "everyone",
        "squeue": os.path.abspath(found) if (found := shutil.which("squeue")) else "",
        "simulate": os.path.abspath(simulate) if os.sep in simulate else simulate,
        "time_zone": os.path.realpath("/etc/localtime").partition("zoneinfo/")[2],
    } | given
    require_known_names(values["write_as"], values["readers"])
    make_trusted(Path(values["state_dir"]))
    quoted = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
    quoted["own_jobs"] = json.dumps(own_jobs)
    replace_file(path, [fill_template(CONFIG_NAME, quoted)], mode=0o644)
    return load_config(path)


def require_known_names(write_as: str, readers: str) -> None:
    """Raise unless this host knows the user that writes the records, and the group that reads."""
    try:
        if write_as:
            pwd.getpwnam(write_as)
        if readers not in ("everyone", "owner"):
            grp.getgrnam(readers)
    except KeyError as error:
        raise GpuEnergyError(f"write_as or readers is unknown here: {error}.") from None


def _make_accounting_dir(config: Config, made: list[Path]) -> str:
    """Create the accounting directory and add it to `made`. Return why not, or "" if it exists."""
    directory = Path(config.accounting_dir)
    try:
        require_mounted(directory, Path(config.state_dir))
        if not directory.exists():
            above = next(filter(Path.exists, directory.parents))
            if not (any(above.iterdir()) or above.is_mount() or above in _LOCAL_AND_EMPTY):
                advice = f"Mount it, or run `mkdir -p {directory}` if it is the right disk"
                return f"{above} is empty, like a share that is not mounted. {advice}."
            directory.mkdir(parents=True)
            made.append(directory)
            if config.write_as:
                shutil.chown(directory, config.write_as)
    except GpuEnergyError as error:
        return str(error)
    except (OSError, LookupError) as error:
        return f"{error}."
    return ""


def try_writing(config: Config, config_path: Path) -> str:
    """Return why the hooks could not write records, or "" if they could."""
    return writing_problem(
        config, lambda accounting: accounting.prepare(str(config_path)), AccountingDir.probe
    )
