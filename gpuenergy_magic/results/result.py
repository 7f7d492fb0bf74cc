"""What a measurement found. Saved JSON has the same names and nesting. None is unknown."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Literal

import numpy as np

from ..arrays import Floats, rows_at, running_total
from ..cost import Priced
from ..estimate.counter import CounterCheck
from ..estimate.status_log import Idle
from ..estimate.unit_costs import UnitCost
from ..notices import Notice, short_id
from ..sensors.profile import SensorProfile
from .cpu_energy import HostEnergy
from .trace import Trace
from .usage import Energy, EnergySource, PowerLimit, Usage

SAME_TIME_S = 1e-7
"""Times are saved to this precision, so two that are closer are the same."""
_LEAST_KNOWN_SHARE = 0.01
"""A step of a series has no power if less than this share of its time is known."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Series:
    """Arrays of one length. Each value holds from its time until the next. NaN is unknown."""

    time_s: Floats
    """Seconds from the measurement's start."""
    raw_w: Floats
    corrected_w: Floats
    graphics_clock_mhz: Floats
    sm_clock_mhz: Floats
    memory_clock_mhz: Floats
    temperature_c: Floats
    utilization_pct: Floats
    memory_mib: Floats
    enforced_limit_w: Floats
    is_reading: Floats = field(default_factory=lambda: np.empty(0))
    """1 where `raw_w` is a reading of the sensor, and 0 where it lies between two."""

    def __post_init__(self) -> None:
        if not len(self.is_reading):  # older files do not say
            object.__setattr__(self, "is_reading", np.full(len(self.time_s), np.nan))
        if {array.shape for array in self.columns().values()} != {(self.time_s.size,)}:
            raise ValueError("the arrays of a series differ in length")

    @classmethod
    def of_power(cls, time_s: Floats, corrected_w: Floats, **status: Floats) -> "Series":
        """Return a series in which the columns that are not given are unknown."""
        given = {"time_s": time_s, "corrected_w": corrected_w, **status}
        unknown = np.full(len(time_s), np.nan)
        return cls(**{column.name: given.get(column.name, unknown) for column in fields(cls)})

    @classmethod
    def of_energy(
        cls, time_s: Floats, energy_j: Floats, missing_s: Floats, **status: Floats
    ) -> "Series":
        """Return the mean powers, given running totals of the energy and of the missing time."""
        steps_s, steps_j = np.diff(time_s), np.diff(energy_j)
        known = steps_s - np.diff(missing_s) > _LEAST_KNOWN_SHARE * steps_s
        power_w = steps_j / np.where(known | (steps_j > 0), steps_s, np.nan)
        last_w = power_w[-1:] if len(power_w) else np.full(len(time_s), np.nan)
        return cls.of_power(time_s, np.append(power_w, last_w), **status)

    def columns(self) -> dict[str, Floats]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def running_totals(self) -> Floats:
        """Return three rows: the times, the energy until each, and the time known until each."""
        if not len(self.time_s):
            return np.zeros((3, 1))
        steps_s, power_w = np.diff(self.time_s), self.corrected_w[:-1]
        energy_j = running_total(steps_s * np.nan_to_num(power_w))
        return np.array([self.time_s, energy_j, running_total(steps_s * ~np.isnan(power_w))])

    def between(self, start_s: float, end_s: float) -> "Series":
        """Return the rows of one phase: `series.between(phase.start_s, phase.end_s)`."""
        first = np.searchsorted(self.time_s, start_s - SAME_TIME_S)
        stop = np.searchsorted(self.time_s, end_s + SAME_TIME_S)
        return Series(**{name: array[first:stop] for name, array in self.columns().items()})

    def split_at(self, times_s: Floats) -> "Series":
        """Return the same series with extra rows at these times."""
        time_s = np.union1d(self.time_s, times_s.clip(*self.time_s[[0, -1]]))
        rows = rows_at(self.time_s, time_s)
        columns = {name: array[rows] for name, array in self.columns().items()}
        columns["is_reading"] *= time_s == columns["time_s"]
        raw_w = np.interp(time_s, self.time_s, self.raw_w)
        return Series(**columns | {"time_s": time_s, "raw_w": raw_w})


@dataclass(frozen=True, kw_only=True)
class GpuResult(Usage):
    uuid: str
    name: str
    nvml_index: int | None = None
    """The GPU's number in `nvidia-smi` at the time of the measurement."""
    source: EnergySource | None = None
    profile: SensorProfile | None = None
    idle: Idle | None = None
    power_limit_w: PowerLimit = field(default_factory=PowerLimit)
    shared: bool = False
    """The figures are the whole board's, and others may have used it too."""
    counter: CounterCheck | None = None
    counter_scope: Literal["gpu", "module"] = "gpu"
    series: Series
    trace: Trace | None = field(default=None, repr=False, compare=False)
    """The readings, for windows that are chosen later. Its form is private."""

    @property
    def known_as(self) -> str:
        """The name to show: "GPU 3", or the start of the UUID if the number is unknown."""
        return short_id(self.uuid) if self.nvml_index is None else f"GPU {self.nvml_index}"


@dataclass(frozen=True, kw_only=True)
class PhaseGpu(Usage):
    uuid: str


@dataclass(frozen=True, kw_only=True)
class Phase(Usage):
    label: str
    """Empty for the time before the first label."""
    start_s: float
    end_s: float
    gpus: list[PhaseGpu] = field(default_factory=list)

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


@dataclass(frozen=True, kw_only=True)
class Work:
    """The work that was done, such as 4096 tokens."""

    count: float
    unit: str


@dataclass(frozen=True, kw_only=True)
class NestedWork(Work):
    """Work of one label that measurements around this one counted too."""

    label: str
    also_in: list[str]
    """The ids of those measurements, in ancestor processes or begun earlier in this process.
    Work from a server's metrics also has an id for that server, which begins with "server:"."""


def per_unit_j(energy_j: float | None, work: Work | None) -> float | None:
    """Return the energy of one unit of work, or None if the energy or the work is unknown."""
    if energy_j is None or work is None or not work.count:
        return None
    return energy_j / work.count


class PerUnit:
    """Gives the rates between the `energy_j` and the `work` of a result."""

    energy_j: float | None
    work: Work | None
    """The work in the unit that figures are per: the first that was counted, or the chosen one."""
    counts: dict[str, float]
    """The work in every unit. That of `work` comes first."""

    def __post_init__(self) -> None:
        if self.work:
            first = {self.work.unit: self.work.count}
            object.__setattr__(self, "counts", first | self.counts | first)

    @property
    def energy_per_unit_j(self) -> float | None:
        return per_unit_j(self.energy_j, self.work)

    @property
    def units_per_j(self) -> float | None:
        return self.work.count / self.energy_j if self.work and self.energy_j else None


@dataclass(frozen=True, kw_only=True)
class LabelUsage(Energy, PerUnit):
    """All the phases of one label together. In a repeat, for one execution."""

    count: int | float
    """How many phases there were."""
    duration_s: float
    systematic_j: float | None = None
    """The part of the interval that repeating would not reduce."""
    mean_power_w: float | None = None
    peak_power_w: float | None = None
    """Unknown for a label in a loop, whose phases are not seen one by one."""
    pooled: bool = False
    """Some of its phases were in a loop, and were estimated together."""
    work: Work | None = None
    counts: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Active:
    """The time in which the corrected power was clearly above idle, and the energy in it."""

    duration_s: float
    energy_j: float
    threshold_w: float


@dataclass(frozen=True, slots=True)
class Request:
    """One row of a table of requests, with its share of the energy. Times count from the start."""

    start_s: float
    first_token_s: float | None
    end_s: float
    input_tokens: float
    output_tokens: float
    energy_j: float | None
    complete: bool
    """False if power readings are missing for some of its time."""
    extra: dict[str, str] = field(default_factory=dict, hash=False)
    """The row's cells in the table's other columns, by title."""


@dataclass(frozen=True, kw_only=True)
class Result(Priced, HostEnergy, Usage, PerUnit):
    duration_s: float
    id: str | None = None
    """The same in every copy of one measurement. Files from before 0.4.0 have none."""
    share_group: str | None = None
    """The same for all shared measurements that divided the boards' energy among themselves."""
    label: str = ""
    simulated: bool = False
    origin: Literal["live", "log"] = "live"
    """Whether we sampled the GPUs ourselves, or read another program's log."""
    notices: list[Notice] = field(default_factory=list)
    """Saved as `warnings` and `warning_codes`."""
    coverage: str = ""
    """A sentence on which GPUs were counted, where there was a choice."""
    started_at: str | None = None
    """ISO 8601."""
    started_unix_s: float | None = None
    """The same moment to the microsecond, or as exactly as a log's stamps give it."""
    host: str | None = None
    driver_version: str | None = None
    work: Work | None = None
    counts: dict[str, float] = field(default_factory=dict)
    nested_work: list[NestedWork] = field(default_factory=list)
    """The parts of `counts` that would count twice if added to a measurement around this one."""
    unit_costs: dict[str, UnitCost] = field(default_factory=dict)
    """What one more of each unit costs, from a fit of the power on the counts."""
    busy_power_w: float | None = None
    """From the same fit: the power above idle that it takes to be at work at all."""
    busy_uncertainty_w: float | None = None
    requests: list[Request] = field(default_factory=list)
    """The requests that `load` was given, in their file's order."""
    active: Active | None = None
    by_label: dict[str, LabelUsage] = field(default_factory=dict)
    phases: Sequence[Phase] = field(default_factory=list)
    """A list, or a `PhaseList` where they are many."""
    gpus: list[GpuResult] = field(default_factory=list)
    command: list[str] | None = None
    exit_status: int | None = None
    """The status of the command that `gpuenergy run` measured, as a shell gives it."""
    attempts: "list[Result]" = field(default_factory=list)
    """The results that this one is the sum of, such as the processes of a run log."""

    def __post_init__(self) -> None:
        Priced.__post_init__(self)
        PerUnit.__post_init__(self)

    @property
    def warnings(self) -> list[str]:
        return [str(notice) for notice in self.notices]

    @property
    def warning_codes(self) -> list[str]:
        return [notice.code for notice in self.notices]


def unix_start_s(result: Result) -> float | None:
    """Return when a result began, in seconds since 1970. A time with no zone is taken as local."""
    if result.started_unix_s is None:
        with suppress(ValueError, OverflowError, OSError):
            return datetime.fromisoformat(result.started_at or "").timestamp()
    return result.started_unix_s
