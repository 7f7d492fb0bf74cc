"""What a total found: the whole, each host, and each board."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ...analysis.cpu_energy import WHOLE_SOCKETS, CpuResult
from ...analysis.result import Result, Work, per_unit_j
from ...analysis.usage import add_energies
from ...factors import Priced
from ...measurement import Measurement, result_of
from ..study_figures import StudyFigures, notices_of
from .parts import Device, board_of, power_series


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sum:
    """The figures that a board, a host and the whole all have."""

    energy_j: float | None
    uncertainty_j: float | None
    complete: bool
    duration_s: float
    """The time in which any of its parts ran. Waits between attempts are left out."""


@dataclass(frozen=True, kw_only=True)
class BoardTotal(Sum):
    uuid: str
    name: str


@dataclass(frozen=True, kw_only=True)
class HostTotal(Sum):
    host: str | None
    part_count: int
    host_energy_j: float | None
    host_complete: bool
    gpus: list[BoardTotal]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TotalFigures(Sum, StudyFigures, Priced):
    label: str = ""
    mean_power_w: float | None
    gpu_time_s: float
    """The sum of the boards' durations."""
    overlap_j: float
    """What the parts hold a second time, and the total leaves out."""
    started_at: str | None
    work: Work | None
    host_energy_j: float | None
    host_complete: bool
    hosts: list[HostTotal]
    parts: list[Measurement]
    """Each rank and attempt, with its own figures, and without its phases and readings."""

    @property
    def energy_per_unit_j(self) -> float | None:
        return per_unit_j(self.energy_j, self.work)

    @property
    def units_per_j(self) -> float | None:
        each_j = self.energy_per_unit_j
        return 1 / each_j if each_j else None


def as_result(total: TotalFigures) -> Result:
    """A total as one measurement of all its boards at steady power, to compare or describe."""
    parts = [result_of(part) for part in total.parts]
    seen = {board_of(part, gpu): gpu for part in parts for gpu in part.gpus}
    devices = {(part.host, gpu.uuid): board_of(part, gpu) for part in parts for gpu in part.gpus}
    rows = {(host.host, board.uuid): board for host in total.hosts for board in host.gpus}
    time_s, gpus = np.array([0.0, total.duration_s]), []
    boards: defaultdict[Device, list[BoardTotal]] = defaultdict(list)
    for place in filter(devices.__contains__, rows):
        boards[devices[place]].append(rows[place])
    for device, own in boards.items():
        energy = add_energies(own)
        power_w = np.full(2, (energy.energy_j or np.nan) / (total.duration_s or 1.0))
        gpus.append(replace(seen[device], **energy._asdict(), series=power_series(time_s, power_w)))
    kinds = sorted({cpu.kind for part in parts for cpu in part.cpus})
    return Result(
        **add_energies([total])._asdict(),
        duration_s=total.duration_s,
        mean_power_w=total.mean_power_w,
        label=total.label,
        simulated=total.simulated,
        origin="live" if all(part.origin == "live" for part in parts) else "log",
        notices=notices_of(total),
        driver_version=" and ".join(sorted({p.driver_version or "" for p in parts} - {""})) or None,
        work=total.work,
        factors=total.factors,
        host_energy_j=total.host_energy_j,
        host_coverage=WHOLE_SOCKETS,
        cpus=[CpuResult(name=kind, kind=kind, complete=total.host_complete) for kind in kinds],
        gpus=gpus,
    )
