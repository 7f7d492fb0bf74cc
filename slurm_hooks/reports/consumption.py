"""The figures that one job and a total have in common, and the site's prices for them.

The reader's own factors are never used, so that everyone sees the same cost for a job.
"""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, time
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

from msgspec.structs import asdict

from gpuenergy_magic.cost import J_PER_KWH, Factors
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.results.usage import add_energies, known_sum
from gpuenergy_magic.system.clock import wall_s

from ..records.job_record import published_health
from ..site.config import Config, Site, site_prices

_Rates = tuple[list[float], list[Factors]]
"""The times of the changes, and the factors before the first change and from each change on."""


@dataclass(frozen=True, kw_only=True)
class Consumption:
    """What a job, or a group of jobs, used. None is unknown."""

    energy_j: float | None
    uncertainty_j: float | None
    complete: bool
    idle_energy_j: float | None
    idle_complete: bool
    gpu_time_s: float | None
    running: bool
    shared: bool
    mapping_doubtful: bool
    simulated: bool
    utilization_pct: float | None
    """The mean over GPU time, as is `limit_w`, the power limit of one GPU."""
    limit_w: float | None
    cpu_energy_j: float | None
    """From the nodes that a job had to itself, as is `dram_energy_j`. Neither is in `energy_j`."""
    dram_energy_j: float | None
    consumed_energy_raw_j: float | None
    """Slurm's own figure for the jobs' whole nodes, where sacct has one."""
    energy_by_factors: Mapping[Factors, float]
    """The known energy under each set of the site's factors that applied."""

    @property
    def currencies(self) -> set[str]:
        return {factors.currency for factors in self.energy_by_factors}

    @property
    def cost(self) -> float | None:
        """Unknown if any part has no price, or if the parts' currencies differ."""
        return self._by_factors(Factors.cost) if len(self.currencies) == 1 else None

    @property
    def co2_g(self) -> float | None:
        return self._by_factors(Factors.co2_g)

    def _by_factors(self, of_energy: Callable[[Factors, float], float | None]) -> float | None:
        parts = [of_energy(*pair) for pair in self.energy_by_factors.items()]
        return None if self.energy_j is None or None in parts else known_sum(parts)

    @property
    def energy_kwh(self) -> float | None:
        return None if self.energy_j is None else self.energy_j / J_PER_KWH

    def marks(self) -> list[str]:
        flags = {
            "running": self.running,
            "shared estimate": self.shared,
            "doubtful mapping": self.mapping_doubtful,
            "simulated": self.simulated,
        }
        return [mark for mark, on in flags.items() if on]


@dataclass(frozen=True, kw_only=True)
class GroupTotal(Consumption):
    names: tuple[str, ...] = ()
    """One for each key."""
    jobs: int
    incomplete_jobs: int
    missing_jobs: int | None = None
    """The GPU jobs in sacct that have no record, or None if sacct did not tell."""


AnyConsumption = TypeVar("AnyConsumption", bound=Consumption)


def lower_bound(consumption: AnyConsumption) -> AnyConsumption:
    return replace(consumption, complete=False, idle_complete=False)


def _weighted_mean(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    """Return the mean of the values that are known, each given with its weight."""
    known = [(value, weight) for value, weight in pairs if value is not None and weight]
    return sum(v * w for v, w in known) / sum(w for _, w in known) if known else None


def add_by_factors(parts: Iterable[tuple[Factors, float]]) -> dict[Factors, float]:
    sums: dict[Factors, float] = {}
    for factors, energy_j in parts:
        sums[factors] = sums.get(factors, 0.0) + energy_j
    return sums


_SUMS = ("idle_energy_j", "gpu_time_s", "cpu_energy_j", "dram_energy_j", "consumed_energy_raw_j")
_FLAGS = ("running", "shared", "mapping_doubtful", "simulated")


def overall(jobs: Sequence[Consumption]) -> GroupTotal:
    """Add jobs up. The total of no jobs lacks nothing."""
    figures: dict[str, Any] = vars(add_energies(jobs)) | ({} if jobs else {"complete": True})
    figures |= {name: known_sum(getattr(job, name) for job in jobs) for name in _SUMS}
    figures |= {name: any(getattr(job, name) for job in jobs) for name in _FLAGS}
    return GroupTotal(
        jobs=len(jobs),
        incomplete_jobs=sum(not job.complete for job in jobs),
        idle_complete=all(job.idle_complete for job in jobs),
        utilization_pct=_weighted_mean((job.utilization_pct, job.gpu_time_s) for job in jobs),
        limit_w=_weighted_mean((job.limit_w, job.gpu_time_s) for job in jobs),
        energy_by_factors=add_by_factors(p for job in jobs for p in job.energy_by_factors.items()),
        **figures,
    )


class Prices:
    """Reads each cluster's factors when they are first needed. If it cannot, a note says why."""

    def __init__(self, directory: Path, notes: list[str]) -> None:
        self._directory, self._notes = directory, notes
        self._rates = cache(self._read_rates)
        self.has_mistake = False
        self.differ_from_nodes = False

    def at(self, cluster: str, time_s: float) -> Factors:
        changes_s, factors = self._rates(cluster)
        return factors[bisect_right(changes_s, time_s)]

    def changes_s(self, cluster: str) -> list[float]:
        """Return the times at which a cluster's factors change."""
        return self._rates(cluster)[0]

    def _read_rates(self, cluster: str) -> _Rates:
        try:
            for node in published_health(self._directory):
                if node.config_mistake and node.cluster == cluster and node.time > wall_s() - 86400:
                    raise GpuEnergyError(f"On {node.node}: {node.config_mistake}")
            if site := site_prices(self._directory, cluster, self._note_difference):
                return _rates_of(site)
        except GpuEnergyError as error:
            self.has_mistake = True
            self._notes.append(f"Cost and carbon are left out. {error}")
        return [], [Factors()]

    def _note_difference(self, text: str) -> None:
        self.differ_from_nodes = True
        self._notes.append(text)


def site_zone(directory: Path) -> str | None:
    """Return the time zone that the site bills in, if it has named one."""
    with suppress(GpuEnergyError, OSError):  # `Prices` says what is wrong
        if (site := site_prices(directory)) and _zone(site):
            return site.time_zone
    return None


def _zone(site: Site | Config) -> ZoneInfo | None:
    """Read the site's zone from the C library's files, since that takes any other name for UTC."""
    if not site.time_zone:
        return None
    path = Path(os.environ.get("TZDIR", "/usr/share/zoneinfo"), site.time_zone)
    try:
        with path.open("rb") as file:
            return ZoneInfo.from_file(file)
    except (OSError, ValueError):
        raise GpuEnergyError(f"This host knows no time_zone {site.time_zone!r}.") from None


def _rates_of(site: Site | Config) -> _Rates:
    zone, steps, changes_s = _zone(site), [asdict(site.factors)], []
    for rate in sorted(site.rates, key=lambda rate: rate.since):
        given = {name: value for name, value in asdict(rate).items() if value not in (None, "")}
        # Some platforms cannot tell the time of earlier days, and no job ran then.
        day = max(given.pop("since"), datetime.fromtimestamp(0).date())
        changes_s.append(datetime.combine(day, time(), zone).timestamp())
        steps.append(steps[-1] | given)
    # Up to release 0.3.0, a site that gave no PUE had 1 stored for it.
    steps = [step | {"pue": None} if step["pue"] == 1 else step for step in steps]
    return changes_s, [Factors(**step) for step in steps]
