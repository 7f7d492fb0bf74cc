"""The figures that one job and a total have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import TypeVar

from gpuenergy_magic.analysis.usage import add_energies, known_sum
from gpuenergy_magic.factors import J_PER_KWH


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

    @property
    def energy_kwh(self) -> float | None:
        return None if self.energy_j is None else self.energy_j / J_PER_KWH

    @property
    def idle_energy_kwh(self) -> float | None:
        return None if self.idle_energy_j is None else self.idle_energy_j / J_PER_KWH

    def marks(self) -> list[str]:
        flags = {
            "running": self.running,
            "shared estimate": self.shared,
            "doubtful mapping": self.mapping_doubtful,
            "simulated": self.simulated,
        }
        return [mark for mark, on in flags.items() if on]


@dataclass(frozen=True, kw_only=True)
class Total(Consumption):
    name: str = ""
    cluster: str | None = None
    """Only for a node, since two clusters can give nodes the same name."""
    jobs: int
    incomplete_jobs: int


@dataclass(frozen=True)
class Totals:
    by: str
    groups: list[Total]
    """The largest first."""
    overall: Total
    days: dict[date, tuple[float, float]]
    """Energy, and the idle part of it, by the local day on which its record ended."""
    notes: list[str]


AnyConsumption = TypeVar("AnyConsumption", bound=Consumption)


def lower_bound(consumption: AnyConsumption) -> AnyConsumption:
    return replace(consumption, complete=False, idle_complete=False)


def overall(jobs: Sequence[Consumption]) -> Total:
    """Add jobs up. The total of no jobs lacks nothing."""
    total = add_energies(jobs)
    return Total(
        jobs=len(jobs),
        incomplete_jobs=sum(not job.complete for job in jobs),
        energy_j=total.energy_j,
        uncertainty_j=total.uncertainty_j,
        complete=total.complete or not jobs,
        idle_energy_j=known_sum(job.idle_energy_j for job in jobs),
        idle_complete=all(job.idle_complete for job in jobs),
        gpu_time_s=known_sum(job.gpu_time_s for job in jobs),
        running=any(job.running for job in jobs),
        shared=any(job.shared for job in jobs),
        mapping_doubtful=any(job.mapping_doubtful for job in jobs),
        simulated=any(job.simulated for job in jobs),
    )
