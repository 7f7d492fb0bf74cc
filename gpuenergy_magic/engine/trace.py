"""All that was recorded of one GPU, whether by the sampler or in someone's log."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .estimate.counter import CounterLog
from .estimate.idle import Idle
from .estimate.samples import PowerLog
from .estimate.status import StatusLog
from .nvml import LimitState
from .sensor import SensorProfile, Source


class Window(NamedTuple):
    label: str
    start_s: float
    end_s: float


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Times are on any one clock, which the windows share. No `power` means unknown energy."""

    uuid: str
    name: str
    source: Source | None = None
    profile: SensorProfile | None = None
    power: PowerLog | None = None
    status: StatusLog = field(default_factory=StatusLog.empty)
    counter: CounterLog = field(default_factory=CounterLog.empty)
    limits: list[tuple[float, LimitState]] = field(default_factory=list)
    shared: bool = False
    earlier_idle: Idle | None = None
    """Used if the trace shows no idle level of its own."""
    warnings: list[str] = field(default_factory=list)

    @property
    def counter_scope(self) -> Literal["gpu", "module"]:
        """On Grace Hopper and Grace Blackwell the counter is reported to include the CPU."""
        return "module" if any(chip in self.name for chip in ("GH200", "GB200", "GB300")) else "gpu"
