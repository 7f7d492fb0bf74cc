"""A `Backend` and its `Device`s, answered from a simulated world."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import count, islice, pairwise
from typing import Any, TypeVar

from ...system import clock
from ..device import Backend
from ..nvidia import nvml
from ..nvidia.nvml import NvmlError
from ..protocol import Board, LimitState, Status
from .cards import Sensor, Waveform, speed_under_limit
from .world import Fault, World

T = TypeVar("T")

_FAULT_ERRORS: dict[Fault, int] = {
    "no_driver": nvml.LIBRARY_NOT_FOUND,
    "reload": nvml.DRIVER_NOT_LOADED,
    "lost": nvml.GPU_IS_LOST,
}
_BUFFER_SAMPLES = 119  # As many as an H100 keeps.
_UTILIZATION_S = 0.2  # An H100 gives the busy share of each such period.
_HEAT = Sensor("mean", period_s=1.0, response_s=20.0)
"""Temperature follows the recent mean of power."""


def _suffer_faults(world: World, gpu: int | None) -> None:
    """Hang or raise, as the driver would with the faults that are now in force."""
    world.refresh()
    if not world.faults:
        return
    while world.has_fault("hang", gpu, clock.now_s()):
        clock.sleep(0.05)
    for fault, code in _FAULT_ERRORS.items():
        if world.has_fault(fault, gpu, clock.now_s()):
            raise NvmlError(code)


class SimulatedBackend(Backend):
    simulated = True

    def __init__(self, setting: str) -> None:
        self.world = World.open(setting)
        self.open()

    def open(self) -> None:
        _suffer_faults(self.world, None)

    def close(self) -> None:
        self.times_closed += 1

    def version(self) -> str:
        return "580.0.simulated"

    def cuda_version(self) -> str:
        return "13.0"

    def count(self) -> int:
        _suffer_faults(self.world, None)
        return len(self.world.cards)

    def board(self, index: int) -> Board:
        return SimulatedDevice(self.world, index).board()

    def in_cuda_order(self, boards: list[Board]) -> list[Board]:
        cards = self.world.cards
        return sorted(boards, key=lambda board: (cards[board.index].cuda_rank or 0, board.bus_id))

    def device(self, uuid: str) -> "SimulatedDevice":
        for gpu in range(self.count()):
            if self.world.uuid(gpu) == uuid:
                return SimulatedDevice(self.world, gpu)
        raise NvmlError(nvml.NOT_FOUND)


class SimulatedDevice:
    def __init__(self, world: World, gpu: int) -> None:
        self._world, self._gpu = world, gpu
        self._card, self._model = world.cards[gpu], world.models[gpu]
        self._lacks = {*self._card.unsupported, *self._card.missing}
        _suffer_faults(world, gpu)
        if self._card.refuses_handle:
            raise NvmlError(nvml.NO_PERMISSION)
        self._opened_s = clock.now_s()
        self._reads_s: list[float] = []

    @property
    def _waveform(self) -> Waveform:
        return self._world.waveforms[self._gpu]

    def _reading(self) -> AbstractContextManager[object]:
        """Raise if the GPU is gone. Otherwise return the lock to hold while reading the world."""
        _suffer_faults(self._world, self._gpu)
        if self._world.last_reload_s(clock.now_s()) > self._opened_s:
            raise NvmlError(nvml.UNINITIALIZED)
        return self._world.lock

    def _if_supported(self, getter: str, value: T) -> T | None:
        """Return the value, unless the card lacks the NVML getter that would give it."""
        return None if getter in self._lacks else value

    def board(self) -> Board:
        card, gpu, uuid = self._card, self._gpu, self._world.uuid(self._gpu)
        instances = range(self._if_supported("MigMode", card.mig_instances) or 0)
        return Board(
            uuid=uuid,
            name=f"Simulated {self._model.name}",
            bus_id=f"0000:{0x10 + gpu if card.bus is None else card.bus:02x}:00.0",
            index=gpu,
            minor=self._if_supported("MinorNumber", gpu if card.minor is None else card.minor),
            mig_uuids=[f"MIG-{slot:x}{uuid[4:6]}{uuid[7:]}" for slot in instances],
        )

    def _sensed_w(self, sensor: Sensor, tick: int) -> float:
        """Return what a sensor shows at one of its updates, with noise, in whole milliwatts."""
        power_w = self._waveform.reading_w(sensor, tick * sensor.period_s)
        # A hash of the tick, so that every process sees the same noise.
        noise = math.sin(tick % 1_000_003 * 12.9898 + self._gpu) * 43758.5453 % 1 - 0.5
        return max(0.0, round(power_w + noise * self._card.noise_w * 12**0.5, 3))

    def _polled_w(self, sensor: Sensor | None, *getters: str) -> float | None:
        """Return a sensor's latest update, if the card has any of the getters that give it."""
        with self._reading():
            if sensor is None or self._lacks.issuperset(getters):
                return None
            return self._sensed_w(sensor, _tick(sensor.period_s))

    def instant_w(self) -> float | None:
        return self._polled_w(self._model.instant, "FieldValues")

    def average_w(self) -> float | None:
        return self._polled_w(self._model.average, "PowerUsage", "FieldValues")

    def buffer(self, after_us: int) -> list[tuple[int, float]]:
        with self._reading():
            sensor = self._if_supported("Samples", self._model.buffer)
            return [] if sensor is None else list(self._samples(sensor, after_us))[::-1]

    def _samples(self, sensor: Sensor, after_us: int) -> Iterator[tuple[int, float]]:
        """Yield the buffer's samples, newest first."""
        offset_s = round(clock.wall_s() - clock.now_s(), 4) + self._card.stamp_offset_s
        stamp_s = sensor.stamp_s or sensor.period_s
        for tick in islice(self._sampled_ticks(stamp_s), _BUFFER_SAMPLES):
            stamp_us = round((tick * stamp_s + offset_s) * 1e6)
            if stamp_us <= after_us:
                return
            if self._world.has_fault("silent_buffer", self._gpu, tick * stamp_s):
                continue
            update = math.floor(tick * stamp_s / sensor.period_s + 1e-6)
            yield (sample := (stamp_us, self._sensed_w(sensor, update)))
            if self._card.bad_stamps and tick % 7 == 0:
                yield from (sample, (0, 0.0))

    def _sampled_ticks(self, stamp_s: float) -> Iterator[int]:
        """Yield the ticks at which the buffer took a sample, newest first."""
        waveform, ticks_per_second = self._waveform, round(1 / stamp_s)
        for tick in count(_tick(stamp_s), -1):
            if not self._card.slow_when_idle or tick % ticks_per_second == 0:
                yield tick
                continue
            rise_s, fall_s = self._card.slow_when_idle
            if waveform.busy_s((tick - 0.1) * stamp_s - fall_s, tick * stamp_s - rise_s) > 1e-6:
                yield tick

    def counter_j(self) -> float | None:
        with self._reading():
            if self._model.counter == "absent" or "TotalEnergyConsumption" in self._lacks:
                return None
            tick_s = _tick(self._card.counter_tick_s) * self._card.counter_tick_s
            loaded_s = min(tick_s, max(0.0, self._world.last_reload_s(clock.now_s())))
            energy_j = self._counted_j(tick_s) - self._counted_j(loaded_s) - self._lost_j(tick_s)
        energy_j += self._model.module_w * (tick_s - loaded_s)
        return round(energy_j * self._card.counter_gain, 3)

    def _lost_j(self, tick_s: float) -> float:
        """Note a read of the counter, and return what the reads before a tick have lost."""
        if not self._card.read_loss_s:
            return 0.0
        self._reads_s.append(clock.now_s())
        energy_j, loss_s = self._waveform.energy_j, self._card.read_loss_s
        return sum(
            energy_j(min(read_s + loss_s, next_s, tick_s)) - energy_j(read_s)
            for read_s, next_s in pairwise(self._reads_s)
            if read_s < tick_s
        )

    def _counted_j(self, time_s: float) -> float:
        """Return what the counter would hold at a time, had the driver never been reloaded."""
        waveform, model = self._waveform, self._model
        sensor = model.buffer or model.instant or model.average
        if sensor and model.counter == "readings":
            return waveform.summed_readings_j(sensor, time_s)
        if sensor and sensor.kind == "lag" and sensor.response_s < 0.02:  # as on an H100
            return waveform.sensed_energy_j(sensor, time_s)
        return waveform.energy_j(time_s)

    def status(self) -> Status:
        average_w = self._polled_w(self._model.average, "FieldValues")
        model, now_s = self._model, clock.now_s()
        period_end_s = _tick(_UTILIZATION_S) * _UTILIZATION_S
        with self._world.lock:
            demand_w, limit_w = self._waveform.demand_and_limit_w(now_s)
            busy_s = self._waveform.busy_s(period_end_s - _UTILIZATION_S, period_end_s)
            recent_w = self._waveform.reading_w(_HEAT, now_s)
        speed = speed_under_limit(demand_w, limit_w - model.idle_w)
        clock_mhz = round(model.max_clock_mhz * speed) if demand_w else 345
        hot = self._world.has_fault("hot", self._gpu, now_s)
        temperature_c = 88 if hot else round(30 + 45 * recent_w / model.limit_w)
        utilization_pct = math.ceil(100 * busy_s / _UTILIZATION_S - 1e-6)
        return Status.of(
            graphics_clock_mhz=self._if_supported("ClockInfo", clock_mhz),
            sm_clock_mhz=self._if_supported("ClockInfo", clock_mhz),
            memory_clock_mhz=self._if_supported("ClockInfo", 2619),
            temperature_c=self._if_supported("Temperature", temperature_c),
            utilization_pct=self._if_supported("UtilizationRates", utilization_pct),
            memory_mib=self._if_supported("MemoryInfo", 4096 if demand_w else 512),
            enforced_limit_w=self._if_supported("EnforcedPowerLimit", round(limit_w, 3)),
            power_throttled=self._if_supported("CurrentClocksEventReasons", speed < 1),
            thermal_throttled=self._if_supported("CurrentClocksEventReasons", hot),
            memory_power_w=round((average_w or 0) * model.memory_share, 3) or None,
        )

    def requested_limit_w(self) -> float | None:
        with self._reading():
            limit_w = self._world.requested_limits_w[self._gpu]
        return self._if_supported("PowerManagementLimit", _as_reported_w(limit_w))

    def limits(self) -> LimitState:
        with self._reading():
            _, enforced_w = self._waveform.demand_and_limit_w(clock.now_s())
        low_w, high_w = _as_reported_w(self._model.min_limit_w), _as_reported_w(self._model.limit_w)
        return LimitState(
            requested_w=self.requested_limit_w(),
            enforced_w=self._if_supported("EnforcedPowerLimit", _as_reported_w(enforced_w)),
            default_w=self._if_supported("PowerManagementDefaultLimit", high_w),
            allowed_min_w=self._if_supported("PowerManagementLimitConstraints", low_w),
            allowed_max_w=self._if_supported("PowerManagementLimitConstraints", high_w),
            managed=self._if_supported("PowerManagementMode", True),
        )

    def set_limit_w(self, limit_w: float) -> None:
        state = self.limits()
        if state.allowed_min_w is None or state.allowed_max_w is None:
            raise NvmlError(nvml.NOT_SUPPORTED)
        if self._card.refuses_limit:
            raise NvmlError(nvml.NO_PERMISSION)
        if not state.allowed_min_w <= limit_w <= state.allowed_max_w:
            raise NvmlError(nvml.INVALID_ARGUMENT)
        self._world.set_limit(self._gpu, _as_reported_w(limit_w))

    def process_ids(self) -> list[int] | None:
        with self._reading():
            pids = [
                pid + self._card.pid_offset
                for pid, (start_s, end_s) in self._world.contexts[self._gpu].items()
                if start_s <= clock.now_s() < end_s and os.path.exists(f"/proc/{pid}")
            ]
        return self._if_supported("ComputeRunningProcesses", pids)

    def details(self) -> dict[str, Any]:
        errors = ("corrected", "uncorrected", "lifetime_corrected", "lifetime_uncorrected")
        return {
            "compute_mode": self._if_supported("ComputeMode", "default"),
            "mig": self._if_supported("MigMode", self._card.mig_instances > 0),
            "persistence": self._if_supported("PersistenceMode", True),
            "total_memory_mib": self._if_supported("MemoryInfo", 80 * 1024.0),
            "p_state": self._if_supported("PerformanceState", 0),
            "fan_pct": None,
            "ecc_errors": dict.fromkeys(errors, self._if_supported("TotalEccErrors", 0)),
            "inforom_version": self._if_supported("InforomImageVersion", "simulated"),
        }


def _tick(period_s: float) -> int:
    """Return the number of the latest update of something that updates with this period."""
    return math.floor(clock.now_s() / period_s)


def _as_reported_w(limit_w: float) -> float:
    """NVML keeps limits in whole milliwatts."""
    return round(limit_w * 1e3) / 1e3
