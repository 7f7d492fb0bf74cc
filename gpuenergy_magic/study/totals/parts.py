"""One rank or attempt in a total: what it saw of each device, without its readings."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from datetime import datetime
from typing import NamedTuple

import numpy as np

from ...analysis.cpu_energy import CpuResult
from ...analysis.result import GpuResult, Result, Series
from ...analysis.usage import Energy, add_energies
from ...estimate.arrays import Floats
from .overlaps import Use

_SHARE_CODE = "share_estimate"
_COLUMNS = [column.name for column in fields(Series)]


class Device(NamedTuple):
    name: str
    host: str | None
    """None for a real UUID, which holds even where containers give one host many names."""
    simulated: bool

    @property
    def identified(self) -> bool:
        """False for a log's "index-0" with no host, which could be any machine's first GPU."""
        return self.host is not None or self.name.startswith("GPU-")


def board_of(result: Result, gpu: GpuResult) -> Device:
    """Every simulated host has the same UUIDs, so those mean something on their host alone."""
    universal = gpu.uuid.startswith("GPU-") and not result.simulated
    return Device(gpu.uuid, None if universal else result.host, result.simulated)


def power_series(time_s: Floats, power_w: Floats) -> Series:
    """A series in which all but the corrected power is unknown."""
    unknown = dict.fromkeys(_COLUMNS, np.full(len(time_s), np.nan))
    return Series(**unknown | {"time_s": time_s, "corrected_w": power_w})


_NO_SERIES = power_series(np.empty(0), np.empty(0))


class Part:
    """It lets go of a result's readings at once, so that a thousand fit in memory."""

    def __init__(self, result: Result) -> None:
        self.is_share = _SHARE_CODE in result.warning_codes
        self.start_s: float | None = None
        """Seconds since 1970. A time with no zone is taken as local."""
        with suppress(ValueError, OverflowError, OSError):
            self.start_s = datetime.fromisoformat(result.started_at or "").timestamp()
        self.gpu_uses = [_gpu_use(gpu, result.duration_s) for gpu in result.gpus]
        self.cpu_uses = [_cpu_use(cpu, result.duration_s) for cpu in result.cpus]
        gpus = [replace(gpu, series=_NO_SERIES, trace=None) for gpu in result.gpus]
        self.result = replace(result, gpus=gpus, phases=[], by_label={})

    @property
    def identity(self) -> object:
        """Equal for two copies of one measurement. Ranks that start together still differ in it."""
        result = self.result
        if self.is_share:  # requests of one batch may be alike in everything
            return self
        gpus = tuple((gpu.uuid, gpu.energy_j) for gpu in result.gpus)
        duration_s = round(result.duration_s, 4)  # as a run log has it
        return result.host, result.started_at, duration_s, result.label, result.work, gpus

    def uses(self) -> Iterator[tuple[Device, Use]]:
        """Each device whose energy is known."""
        result = self.result
        devices = [board_of(result, gpu) for gpu in result.gpus]
        devices += [Device(cpu.name, result.host, result.simulated) for cpu in result.cpus]
        for device, use in zip(devices, [*self.gpu_uses, *self.cpu_uses], strict=True):
            if use:
                yield device, use

    def kept(self) -> list[tuple[GpuResult, Energy]]:
        """What counts of each GPU, once overlaps have been settled."""
        return [
            (gpu, _kept(gpu, use)) for gpu, use in zip(self.result.gpus, self.gpu_uses, strict=True)
        ]

    @property
    def kept_j(self) -> float:
        return add_energies(energy for _, energy in self.kept()).energy_j or 0.0

    @property
    def overlap_j(self) -> float:
        """The GPU energy that another part counts in its place."""
        return sum((gpu.energy_j or 0.0) - (kept.energy_j or 0.0) for gpu, kept in self.kept())

    def outline(self) -> Result:
        """The result, with just enough of its series to be added up again."""
        gpus, cpus = list(self.result.gpus), list(self.result.cpus)
        for place, use in enumerate(self.gpu_uses):
            if use:
                time_s, _, power_w = use.outline()
                gpus[place] = replace(gpus[place], series=power_series(time_s, power_w))
        for place, use in enumerate(self.cpu_uses):
            if use:
                time_s, used_j, _ = use.outline()
                cpus[place] = replace(cpus[place], time_s=time_s.tolist(), used_j=used_j.tolist())
        return replace(self.result, gpus=gpus, cpus=cpus)


def _gpu_use(gpu: GpuResult, duration_s: float) -> Use | None:
    if gpu.energy_j is None:
        return None
    series = gpu.series
    return Use.of_power(series.time_s, series.corrected_w, gpu.energy_j, duration_s, gpu.complete)


def _cpu_use(cpu: CpuResult, duration_s: float) -> Use | None:
    if cpu.energy_j is None:
        return None
    time_s = np.array(cpu.time_s)
    power_w = np.append(np.diff(cpu.used_j) / np.diff(time_s).clip(min=1e-9), np.nan)
    return Use.of_power(time_s, power_w, cpu.energy_j, duration_s, cpu.complete)


def _kept(gpu: GpuResult, use: Use | None) -> Energy:
    if use is None or use.kept_s == use.known_s:
        return Energy(gpu.energy_j, gpu.uncertainty_j, gpu.complete)
    kept_j = use.kept_j
    if not kept_j:
        return Energy(0.0, 0.0, gpu.complete)
    if gpu.uncertainty_j is None:
        return Energy(kept_j, None, gpu.complete)
    # As for a window of a saved series, a piece takes its share of the variance.
    half_j = gpu.uncertainty_j * math.sqrt(kept_j / use.used_j[-1])
    return Energy(kept_j, half_j + use.cut_doubt_j, gpu.complete)
