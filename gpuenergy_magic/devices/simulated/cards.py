"""Simulated cards: their models, their faults, their true power and what sensors make of it."""

import math
from bisect import bisect_right, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Counter = Literal["true", "readings", "absent"]
"""Whether the energy counter integrates true power, or only adds up the sensor's readings."""


class Sensor(NamedTuple):
    """How a reading follows power. It is not a `SensorProfile`, so that the two can disagree."""

    kind: Literal["lag", "mean"]
    period_s: float
    response_s: float
    delay_s: float = 0.0
    stamp_s: float | None = None  # The time between a buffer's samples, if it repeats each update.


@dataclass(frozen=True)
class Model:
    """A kind of card. A sensor that it lacks is None."""

    name: str
    idle_w: float
    limit_w: float
    min_limit_w: float
    full_load_w: float
    max_clock_mhz: int
    average: Sensor | None
    instant: Sensor | None = None
    buffer: Sensor | None = None
    counter: Counter = "true"
    module_w: float = 0.0  # Power of the rest of the module, which only the counter sees.
    memory_share: float = 0.0  # The share of the power that the card reports as its memory's.


_QUARTER_TIME = Sensor("mean", 0.101, 0.025)
_TENTH = Sensor("mean", 0.1, 0.1)
_SECOND = Sensor("mean", 0.1, 1.0)

# Each card's sensors: average, instant and buffer. Nobody has published what the buffers hold,
# other than Hopper's. So they differ on purpose, and none matches a profile.
_HOPPER = _SECOND, Sensor("lag", 0.1, 0.013, 0.003), Sensor("lag", 0.02, 0.013, 0.003)
_B200 = _SECOND, Sensor("lag", 0.1, 0.022, 0.006), Sensor("lag", 0.02, 0.022, 0.006)
_A100 = _QUARTER_TIME, _QUARTER_TIME, _QUARTER_TIME._replace(stamp_s=0.02)
_RTX_4090 = _SECOND, _TENTH, Sensor("mean", 0.02, 0.02, 0.002)
_RTX_4070 = Sensor("mean", 0.5, 1.0), Sensor("mean", 0.5, 0.1), None  # As from driver 570.
_RTX_4060 = None, None, Sensor("mean", 0.02, 0.02)
_L4 = _SECOND, _TENTH, Sensor("mean", 0.02, 0.1)
_T4 = _TENTH, None, _TENTH._replace(stamp_s=0.02)
_V100 = Sensor("mean", 0.02, 0.01), None, Sensor("mean", 0.02, 0.01)
_K20 = Sensor("lag", 0.014, 0.84), None, None
_UNKNOWN = Sensor("mean", 0.1, 0.6, 0.05), None, Sensor("mean", 0.02, 0.3, 0.02)

# The five numbers are idle_w, limit_w, min_limit_w, full_load_w and max_clock_mhz.
_H100 = Model("NVIDIA H100 80GB HBM3", 75, 700, 200, 680, 1980, *_HOPPER, memory_share=0.2)
MODELS = {
    "h100": _H100,
    "h200": replace(_H100, name="NVIDIA H200"),
    "gh200": replace(_H100, name="NVIDIA GH200 480GB", module_w=110),
    "b200": Model("NVIDIA B200", 140, 1000, 200, 970, 1965, *_B200),
    "a100": Model("NVIDIA A100-SXM4-80GB", 60, 400, 100, 390, 1410, *_A100),
    "rtx4090": Model("NVIDIA GeForce RTX 4090", 25, 450, 150, 430, 2520, *_RTX_4090),
    "rtx4070": Model("NVIDIA GeForce RTX 4070", 15, 200, 100, 195, 2475, *_RTX_4070),
    "rtx4060": Model("NVIDIA GeForce RTX 4060", 50, 115, 90, 112, 2460, *_RTX_4060, "absent"),
    "l4": Model("NVIDIA L4", 16, 72, 40, 71, 2040, *_L4),
    "t4": Model("Tesla T4", 12, 70, 60, 68, 1590, *_T4),
    "v100": Model("Tesla V100-SXM2-32GB", 40, 300, 150, 290, 1530, *_V100),
    "k20": Model("Tesla K20c", 48, 225, 150, 160, 705, *_K20, counter="absent"),
    "unknown": Model("NVIDIA Z900", 30, 300, 100, 290, 2000, *_UNKNOWN),
    "jetson": Model("Orin (nvgpu)", 5, 40, 15, 35, 1300, average=None, counter="absent"),
}


@dataclass(frozen=True)
class Card:
    """One simulated GPU, with its permanent faults."""

    model: str = "h100"
    bus: int | None = None
    minor: int | None = None
    cuda_rank: int | None = None
    mig_instances: int = 0
    noise_w: float = 0.3
    unsupported: Sequence[str] = ()  # NVML getters that answer "not supported", such as "Samples".
    missing: Sequence[str] = ()  # NVML getters that the driver lacks.
    refuses_handle: bool = False
    refuses_limit: bool = False
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Fields in which it differs from its model, such as {"buffer": Sensor(...)}."""
    counter_gain: float = 1.0
    counter_tick_s: float = 0.1
    read_loss_s: float = 0.0
    """Each read of the counter loses the energy of this much time. Only its reader sees that."""
    stamp_offset_s: float = 0.0
    bad_stamps: bool = False  # The buffer also holds zero and repeated stamps.
    slow_when_idle: Sequence[float] = ()
    """(rise_s, fall_s). The buffer gets only one sample a second while the card is idle. It speeds
    up rise_s after a load begins, and slows down fall_s after the load ends."""
    pid_offset: int = 0  # Added to process ids, as the host's differ from a container's.

    def built(self) -> Model:
        """Return its model, with its changes applied."""
        changes: dict[str, Any] = {
            name: Sensor(*value) if isinstance(value, list) else value  # as JSON gives it
            for name, value in self.changes.items()
        }
        return replace(MODELS[self.model], **changes)


class Waveform:
    """Power as a step function: idle plus the loads' demand, held under the power limit."""

    def __init__(self, model: Model) -> None:
        self._idle_w = model.idle_w
        self._changes: list[tuple[float, float, float | None]] = []
        # One entry for the beginning of time, then one for each change worked out so far.
        self._times_s = [-1e3]
        self._states = [(0.0, model.limit_w, 0.0)]  # demand, limit, energy

    def add_change(self, time_s: float, demand_w: float, limit_w: float | None = None) -> None:
        insort(self._changes, (time_s, demand_w, limit_w), key=lambda change: change[0])
        valid = bisect_right(self._times_s, time_s)
        del self._times_s[valid:], self._states[valid:]

    def _step_at(self, time_s: float) -> int:
        """Work out any new changes, and return the index of the step that holds a time."""
        while len(self._times_s) <= len(self._changes):
            change_s, more_w, new_limit_w = self._changes[len(self._times_s) - 1]
            demand_w, limit_w, energy_j = self._states[-1]
            energy_j += self._power_w(-1) * (change_s - self._times_s[-1])
            self._times_s.append(change_s)
            self._states.append((round(demand_w + more_w, 6), new_limit_w or limit_w, energy_j))
        return bisect_right(self._times_s, time_s) - 1

    def _power_w(self, step: int) -> float:
        demand_w, limit_w, _ = self._states[step]
        return min(self._idle_w + demand_w, limit_w)

    def demand_and_limit_w(self, time_s: float) -> tuple[float, float]:
        """Return what the loads ask for above idle, and the enforced limit."""
        return self._states[self._step_at(time_s)][:2]

    def energy_j(self, time_s: float) -> float:
        """Return the true energy since the beginning of time."""
        step = self._step_at(time_s)
        return self._states[step][2] + self._power_w(step) * (time_s - self._times_s[step])

    def reading_w(self, sensor: Sensor, time_s: float) -> float:
        """Return what a sensor would show if it updated at this time."""
        time_s -= sensor.delay_s
        if sensor.kind == "mean":
            energy_j = self.energy_j(time_s) - self.energy_j(time_s - sensor.response_s)
            return energy_j / sensor.response_s
        step, reading_w, weight = self._step_at(time_s), 0.0, 1.0
        while weight > 1e-7:
            older = math.exp((self._times_s[step] - time_s) / sensor.response_s) if step else 0.0
            reading_w += self._power_w(step) * (weight - older)
            step, weight = step - 1, older
        return reading_w

    def sensed_energy_j(self, sensor: Sensor, time_s: float) -> float:
        """Return the integral of a lagging sensor's signal, which is what a counter holds."""
        held_back_j = sensor.response_s * self.reading_w(sensor, time_s)
        return self.energy_j(time_s - sensor.delay_s) - held_back_j

    def busy_s(self, start_s: float, end_s: float) -> float:
        """Return for how long between two times there was a load."""
        busy_s = 0.0
        for step in range(self._step_at(end_s), self._step_at(start_s) - 1, -1):
            begun_s = max(self._times_s[step], start_s)
            if self._states[step][0] > 0:
                busy_s += end_s - begun_s
            end_s = begun_s
        return busy_s

    def summed_readings_j(self, sensor: Sensor, time_s: float) -> float:
        """Return the value of a counter that adds up a sensor's readings, each for one period."""
        period_s, last = sensor.period_s, math.floor(time_s / sensor.period_s)
        first = min(math.floor(self._changes[0][0] / period_s), last) if self._changes else last
        updates = range(first, last)
        above_w = sum(self.reading_w(sensor, n * period_s) - self._idle_w for n in updates)
        held_w = self.reading_w(sensor, last * period_s) - self._idle_w
        return self._idle_w * time_s + above_w * period_s + held_w * (time_s - last * period_s)


def speed_under_limit(demand_w: float, allowed_w: float) -> float:
    """Return the share of full speed at which a load runs. Power goes as the clock cubed."""
    return 1.0 if demand_w <= allowed_w else float((allowed_w / demand_w) ** (1 / 3))
