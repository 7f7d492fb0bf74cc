"""The values that describe GPUs and CPUs, and the `Sink` that takes a meter's readings.

All times are those of `clock.now_s`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ..errors import GpuEnergyError

COUNTER_TICK_S = 0.1  # An energy counter rises in steps this far apart, as measured on an H100.
COUNTER_LAG_S = 0.02  # The counter integrates a signal that is about this late: 16 ms on an H100.
SLOWEST_REFRESH_S = 0.5
"""From driver 570, GeForce and workstation cards refresh their polled power only this often."""
FULL_PCT = 97.0  # Work with at least this utilisation had no pauses.
READ_LOSS_S = (0.006, 0.025)
"""Some counters lose this much time's energy at each read: 13 ms on an RTX 3080 Ti."""

Source = Literal["buffer", "instant", "average"]
"""Where power comes from: timestamped samples that the driver keeps, or a value that is polled."""
Reading = Literal["power", "status", "counter"]


class MeterError(GpuEnergyError):
    """A device or its driver failed."""

    denied = False  # Whether it failed for lack of permission.


@dataclass(frozen=True)
class Board:
    """A physical GPU. Its identity is the UUID; the numbers hold for this boot and cgroup."""

    uuid: str
    name: str
    bus_id: str
    index: int
    minor: int | None
    mig_uuids: Sequence[str]
    cuda_rank: int = 0  # Its CUDA ordinal in the default order, if every GPU were visible.


class Inventory(NamedTuple):
    boards: list[Board]
    refused: list[str]  # A message for each GPU that the driver counts but would not open.


class Status(NamedTuple):
    """A GPU's state at one moment. What the card does not report is NaN."""

    graphics_clock_mhz: float
    sm_clock_mhz: float
    memory_clock_mhz: float
    temperature_c: float
    utilization_pct: float
    memory_mib: float
    enforced_limit_w: float
    power_throttled: float
    thermal_throttled: float
    memory_power_w: float = math.nan
    """The memory's own power, as a mean over the last second. It is part of the board's."""

    @classmethod
    def of(cls, **values: float | None) -> "Status":
        """Make a status in which each value that is None, or is not given, is unknown."""
        known = {name: float(value) for name, value in values.items() if value is not None}
        return cls(*[math.nan] * len(cls._fields))._replace(**known)


BOARD_COLUMNS = Status._fields.index("memory_power_w")
"""How many fields a status has in files that were stored without `memory_power_w`."""


@dataclass(frozen=True)
class LimitState:
    """A GPU's power limit. What the card does not report is None."""

    requested_w: float | None
    enforced_w: float | None
    default_w: float | None
    allowed_min_w: float | None
    allowed_max_w: float | None
    managed: bool | None


@dataclass(frozen=True)
class Pace:
    """Seconds between reads. NVIDIA's buffer holds 2.4 s, so `drain_s` must stay under that."""

    drain_s: float = 0.4
    poll_s: float = 0.025
    status_s: float = 0.2
    counter_s: float = 5.0
    poll_without_counter_s: float = 0.025


class Sink(Protocol):
    """Where a meter's readings go."""

    def power(self, source: Source, samples: list[tuple[float, float]]) -> None:
        """Take samples as (time, watts). Each is later than the source's previous sample."""

    def stood_in(self, time_s: float, uncertainty_j: float, /) -> None:
        """Note that power changed while polled readings, which lag, filled a gap in the buffer."""

    def status(self, time_s: float, status: Status) -> None: ...

    def counter(self, time_s: float, energy_j: float, epoch: int) -> None:
        """Take a reading of the energy counter. Between two epochs it may have restarted."""

    def limit(self, time_s: float, state: LimitState) -> None:
        """Take the power limit, when it is first read and after each change."""

    def lost(self, time_s: float, message: str) -> None:
        """Note that the device stopped answering. The meter keeps trying."""


ZoneKind = Literal["package", "dram"]


@dataclass(frozen=True)
class Zone:
    """A part of the host that has an energy counter. No two of a meter's zones overlap."""

    name: str  # Such as "package-0" or "package-0/dram". It is the zone's identity on its host.
    kind: ZoneKind
    range_j: float  # The value at which the counter wraps to zero. 0 if that is not known.


class CpuSink(Protocol):
    def zone_counter(self, zone: Zone, time_s: float, counter_j: float) -> None:
        """Take a counter as it was read, so that another process's readings can be merged in."""
