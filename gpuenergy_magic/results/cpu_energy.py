"""The energy of the host's processors and memory, from counters that wrap around."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Flags, Floats
from ..devices.possible import MOST_CPU_POWER_W
from ..devices.protocol import Zone, ZoneKind
from .usage import known_sum

_LEAST_RANGE_J = 65_000.0
"""The shortest counter, AMD's, wraps a little above this."""
_LATE_S = 0.5
"""A busy host may read a counter this much later than planned, or than the recorded time."""
_MAX_POINTS = 400
_WHOLE_SOCKETS = "It covers whole sockets, whatever else ran on them."
_NO_READINGS = "The RAPL counters did not advance, or were not read."


@dataclass(frozen=True, kw_only=True)
class CpuResult:
    """One processor package, or the memory that is attached to one."""

    name: str
    kind: ZoneKind
    energy_j: float | None = None
    complete: bool = False
    mean_power_w: float | None = None
    time_s: list[float] = field(default_factory=list, repr=False)
    """Seconds from the measurement's start."""
    used_j: list[float] = field(default_factory=list, repr=False)
    """The energy from the start until each of those times."""

    def __post_init__(self) -> None:
        if len(self.time_s) != len(self.used_j):
            raise ValueError("time_s and used_j differ in length")


@dataclass(frozen=True, kw_only=True)
class HostEnergy:
    """The CPU and DRAM figures of a result. They are not included in its `energy_j`."""

    host_energy_j: float | None = None
    """The sum of `cpus`. It is a lower bound unless each of them is complete."""
    host_coverage: str = ""
    """A sentence that says what `host_energy_j` covers, or why it is unknown."""
    cpus: list[CpuResult] = field(default_factory=list)


def host_energy(cpus: Sequence[CpuResult], problem: str = "") -> HostEnergy:
    """Add up some zones. `problem` is the sentence, if any, on what went wrong with their meter."""
    energy_j = known_sum(cpu.energy_j for cpu in cpus)
    coverage = f"{_WHOLE_SOCKETS} {problem}".strip()
    if energy_j is None:
        coverage = problem or (_NO_READINGS if cpus else "")
    return HostEnergy(host_energy_j=energy_j, host_coverage=coverage, cpus=list(cpus))


def counter_steps(readings: Floats, range_j: float) -> tuple[Floats, Floats, Flags]:
    """Return the time and energy between rows of (time, counter), and which steps are known."""
    step_s, rise_j = np.diff(readings, axis=0).T
    # Where the range is unknown (0), a step across a wrap is unknown too.
    if range_j:
        rise_j = rise_j % range_j
    most_j = MOST_CPU_POWER_W * (step_s + _LATE_S)
    cannot_wrap_fully = most_j < (range_j or _LEAST_RANGE_J)
    return step_s, rise_j, (step_s > 0) & (rise_j >= 0) & (rise_j <= most_j) & cannot_wrap_fully


@dataclass
class ZoneTotal:
    """The running total of one CPU or DRAM zone, in bounded memory."""

    zone: Zone
    start_s: float
    first_s: float = 0.0
    """The time of the first reading."""
    last: tuple[float, float] | None = None
    """The latest reading's time and counter."""
    known_s: float = 0.0
    has_gap: bool = False
    seen_j: float = 0.0
    seen_s: float = 0.0
    """`seen_j` and `seen_s` include steps outside the window, as a short window has no others."""
    time_s: list[float] = field(default_factory=list)
    used_j: list[float] = field(default_factory=list)

    def add(
        self,
        time_s: Sequence[float] | Floats,
        counter_j: Sequence[float] | Floats,
        end_s: float = math.inf,
    ) -> None:
        """Take readings in order of time, and count what was used until `end_s`.

        A step between two readings is unknown if the counter restarted, or had the time to go
        all the way round. Readings that are no later than the last are skipped.
        """
        readings = np.column_stack([time_s, counter_j])
        if self.last:
            readings = np.vstack([self.last, readings[readings[:, 0] > self.last[0]]])
        if len(readings):
            self.first_s = self.first_s if self.last else float(readings[0, 0])
            self.last = (float(readings[-1, 0]), float(readings[-1, 1]))
        if len(readings) < 2:
            return
        step_s, rise_j, known = counter_steps(readings, self.zone.range_j)
        self.seen_j += float(rise_j[known].sum())
        self.seen_s += float(step_s[known].sum())
        nodes_s = readings[:, 0].clip(self.start_s, end_s) - self.start_s
        within_s = np.diff(nodes_s)
        self.known_s += float(within_s[known].sum())
        self.has_gap |= bool(within_s[~known].any())
        within_j = np.divide(rise_j * within_s, step_s, out=np.zeros_like(rise_j), where=known)
        if not self.time_s:
            self.time_s, self.used_j = [float(nodes_s[0])], [0.0]
        self.time_s += nodes_s[1:][within_s > 0].tolist()
        self.used_j += (self.used_j[-1] + within_j[within_s > 0].cumsum()).tolist()
        if len(self.time_s) > _MAX_POINTS:
            even_s = np.linspace(self.time_s[0], self.time_s[-1], _MAX_POINTS // 2)
            self.used_j = np.interp(even_s, self.time_s, self.used_j).tolist()
            self.time_s = even_s.tolist()

    def result(self, end_s: float) -> CpuResult:
        """Return the figures until `end_s`. A moment missed at either end gets the mean power."""
        name, kind, duration_s = self.zone.name, self.zone.kind, end_s - self.start_s
        missed_s = max(self.first_s - self.start_s, end_s - self.last[0]) if self.last else math.inf
        complete = missed_s <= _LATE_S and not self.has_gap
        if not self.seen_j or not (complete or self.known_s):
            return CpuResult(name=name, kind=kind)
        time_s, used_j = np.array(self.time_s), np.array(self.used_j)
        mean_w = self.seen_j / self.seen_s
        if complete:
            # The total may have gone past the end, if that was learnt late.
            last_j = np.interp(duration_s, time_s, used_j)
            edges_j = -mean_w * time_s[0], last_j + mean_w * max(duration_s - time_s[-1], 0.0)
            inside = (time_s > 0) & (time_s < duration_s)
            used_j = np.r_[edges_j[0], used_j[inside], edges_j[1]] - edges_j[0]
            time_s = np.r_[0.0, time_s[inside], duration_s]
        energy_j, known_s = float(used_j[-1]), duration_s if complete else self.known_s
        return CpuResult(
            name=name,
            kind=kind,
            energy_j=energy_j,
            complete=complete,
            mean_power_w=energy_j / known_s if known_s else None,
            time_s=time_s.round(7).tolist(),
            used_j=used_j.round(6).tolist(),
        )
