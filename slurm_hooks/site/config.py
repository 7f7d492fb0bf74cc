"""The site's configuration: `gpuenergy.toml`, beside the hooks."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from msgspec import Meta

from gpuenergy_magic.cost import Factors
from gpuenergy_magic.devices.backends import simulation_setting
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.files import replace_file
from gpuenergy_magic.system.input_limits import read_toml, within_nesting_limit

from .safe_paths import require_trusted
from .slurm_conf import expand, file_bytes

CONFIG_NAME = "gpuenergy.toml"
LAST_GOOD_NAME = "last-good.toml"
"""In the state directory: a copy of the last configuration that had no mistake."""
SITE_NAMES = "site*.json"

_NOT_FOR_MEASURING = ("factors", "rates", "time_zone", "mail_program", "mail_wait_s")
_Absolute = Annotated[str, Meta(pattern="^/")]
_Watts = Annotated[float, Meta(gt=0, le=1e5)]


class SiteFactors(Factors, frozen=True, kw_only=True):
    """A site's factors. No real facility has a PUE above 10, so that is a typing mistake."""

    pue: Annotated[float, Meta(ge=1, le=10)] | None = None


class Rate(SiteFactors, frozen=True, kw_only=True):
    """A change of factors from a day on. A factor that it leaves out stays as it was."""

    since: date


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1]
    state_dir: _Absolute
    accounting_dir: _Absolute
    time_limit_s: Annotated[float, Meta(ge=1, le=600)] = 5.0
    write_as: str = ""
    readers: str = "everyone"
    own_jobs: bool = False
    restore_power_limit: bool = False
    usual_limit_w: _Watts | None = None
    job_limit_range_w: tuple[_Watts, _Watts] | None = None
    leave_cgroup: bool = True
    max_job_days: Annotated[float, Meta(gt=0, le=1e4)] = 60.0
    profile_dir: _Absolute = "/etc/gpuenergy/profiles"
    squeue: str = ""
    simulate: str | int = ""
    mail_program: Annotated[str, Meta(pattern="^(/|$)")] = ""
    mail_wait_s: Annotated[float, Meta(ge=0, le=60)] = 30.0
    time_zone: str = ""
    factors: SiteFactors = SiteFactors()
    rates: tuple[Rate, ...] = ()
    gpu_map: dict[str, list[str | int]] = {}

    def __post_init__(self) -> None:
        if self.job_limit_range_w and self.job_limit_range_w[0] > self.job_limit_range_w[1]:
            raise ValueError("job_limit_range_w needs the lower limit first")
        days = [rate.since for rate in self.rates]
        if twice := [day for day in days if days.count(day) > 1]:
            raise ValueError(f"it has two [[rates]] for {twice[0]}")
        if misplaced := self.gpu_map.keys() & set(self.__struct_fields__):
            raise ValueError(f"{min(misplaced)} must stand above the first table")

    def simulation(self, node: str) -> str:
        """Return what to simulate on a node, or "" for its real GPUs."""
        configured = "" if self.simulate in (0, "0") else str(self.simulate)
        return (simulation_setting() or configured).replace("{node}", node)

    def explicit_map(self, node: str) -> list[str | int] | None:
        """Return the node's entry in `[gpu_map]`, if it has one."""
        listed = (entries for nodes, entries in self.gpu_map.items() if node in expand(nodes))
        return next(listed, self.gpu_map.get("default"))


class MeasuringConfig(Config, frozen=True, kw_only=True):
    """The settings with which measuring goes on while the configuration has a mistake."""

    mistake: str


class Site(msgspec.Struct, frozen=True, omit_defaults=True):
    """`site.json`, by which a report finds the factors from the accounting directory alone."""

    version: Literal[1]
    config: str
    factors: SiteFactors
    rates: tuple[Rate, ...] = ()
    time_zone: str = ""


def load_config(path: Path) -> Config:
    try:
        return msgspec.convert(read_toml(path), Config)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise GpuEnergyError(f"The configuration {path} cannot be used: {error}") from None


def load_for_measuring(path: Path) -> Config:
    """Load the configuration or, if it has a mistake, the last good one that this node saw.

    A host that has seen none can still do without the settings for prices and mail.
    """
    try:
        return load_config(path)
    except GpuEnergyError as error:
        for source in (_last_good(path), path):
            with suppress(OSError, ValueError, msgspec.ValidationError):
                settings = read_toml(source) | {"mistake": str(error)}
                needed = {key: settings[key] for key in settings.keys() - _NOT_FOR_MEASURING}
                return msgspec.convert(needed, MeasuringConfig)
        raise


def _last_good(path: Path) -> Path:
    """Return the copy that `keep_as_last_good` made or, if none can be trusted, the file itself."""
    with suppress(GpuEnergyError, OSError):
        if state_dir := installed_state_dir(path.parent):
            require_trusted(state_dir / LAST_GOOD_NAME)
            return state_dir / LAST_GOOD_NAME
    return path


def keep_as_last_good(path: Path, config: Config) -> None:
    """Copy the file that gave `config` into the state directory, unless it had a mistake."""
    copy = Path(config.state_dir, LAST_GOOD_NAME)
    with suppress(GpuEnergyError, OSError):
        # The file is loaded again, since someone may be editing it.
        if (text := path.read_bytes()) != file_bytes(copy) and load_config(path) == config:
            replace_file(copy, [text], mode=0o644, durable=True)


def installed_state_dir(hooks: Path) -> Path | None:
    """Return the state directory that the installed scripts name."""
    script = file_bytes(hooks / "epilog")
    line = re.search(rb"(?m)^hook=.* first_state_dir=(.+) libraries=", script)
    return Path(*shlex.split(os.fsdecode(line[1]))) if line else None


def site_name(cluster: str = "") -> str:
    """Return the name of `site.json`, or of its copy for one cluster."""
    return f"site.{quote(cluster, safe='')}.json" if cluster else "site.json"


def site_prices(
    accounting_dir: Path, cluster: str = "", note: Callable[[str], object] = str
) -> Site | Config | None:
    """Return a cluster's factors and rates: this host's configuration, or else the hooks' copy.

    If the clusters' prices differ, only the copies count, as this host may be another cluster's.
    """
    copies = {path.name: _read_site(path) for path in accounting_dir.glob("site.*.json")}
    if cluster and len(set(map(_prices, copies.values()))) > 1:
        if site_name(cluster) not in copies:
            raise GpuEnergyError(f"The clusters have different factors, and {cluster} has none.")
        return copies[site_name(cluster)]
    if not os.path.exists(path := accounting_dir / site_name()):
        return None
    site = _read_site(path)
    if not os.access(site.config, os.R_OK):
        return site
    config = load_config(Path(site.config))
    if _prices(config) != _prices(site):
        note(
            f"Cost and carbon use this host's {site.config}, whose factors differ from the nodes' "
            f"in {path}. Copy the newer configuration to every host."
        )
    return config


def _prices(site: Site | Config) -> object:
    """Return what two sites must share to charge the same. Earlier releases stored no PUE as 1."""
    return msgspec.structs.replace(site.factors, pue=site.factors.pue or 1.0), site.rates


def _read_site(path: Path) -> Site:
    try:
        return msgspec.json.decode(within_nesting_limit(path.read_bytes()), type=Site)
    except (OSError, msgspec.DecodeError) as error:
        raise GpuEnergyError(f"{path} cannot be used: {error}") from None
