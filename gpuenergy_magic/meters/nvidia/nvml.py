"""NVML, real or simulated, in watts and joules, with its errors put into words."""

import math
from typing import Any

from ..protocol import LimitState, MeterError, Problem, Status

_PROBLEMS: dict[int, tuple[Problem, str]] = {
    1: ("lost", "The NVIDIA driver was reloaded. Measure again."),
    2: ("invalid", "The driver refused a value. `gpuenergy devices` shows the allowed range."),
    3: ("unsupported", "This GPU does not support it."),
    4: ("permission", "The driver denied permission. It takes root, or access to /dev/nvidia*."),
    6: ("empty", "The driver does not know that GPU. `gpuenergy devices` lists the GPUs."),
    9: ("no_driver", "The NVIDIA driver is not loaded. Check that `nvidia-smi` works."),
    10: ("lost", "The GPU did not answer in time. Check `nvidia-smi` and the kernel log."),
    12: (
        "no_driver",
        "No NVIDIA driver was found (libnvidia-ml.so.1). Install the driver or, in a container, "
        "pass the GPU in (`--gpus all`).",
    ),
    13: ("unsupported", "The NVIDIA driver is too old for this. Update it."),
    15: ("lost", "The GPU has fallen off the bus. Ask an administrator to check the kernel log."),
    16: ("lost", "The GPU needs a reset. Ask an administrator."),
    17: (
        "permission",
        "The operating system blocks this GPU. Check the job's or container's GPUs.",
    ),
    18: (
        "no_driver",
        "The NVIDIA library and kernel module differ in version, as after an update. Reboot.",
    ),
    25: ("unsupported", "The NVIDIA driver is too old for this. Update it."),
}

_AVERAGE_FIELD, _INSTANT_FIELD = 185, 186
_POWER_REASONS = 0x4 | 0x80  # software power cap, hardware power brake
_THERMAL_REASONS = 0x20 | 0x40  # software and hardware thermal slowdown
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")


class NvmlError(MeterError):
    """A failed NVML call."""

    def __init__(self, code: int) -> None:
        unknown: tuple[Problem, str] = (
            "other",
            f"NVML failed with error {code}. Try `nvidia-smi`.",
        )
        self.problem, message = _PROBLEMS.get(code, unknown)
        self.needs_restart = code in (1, 9)
        super().__init__(message)


class Driver:
    """An initialised NVML. `simulate` takes what GPUENERGY_SIMULATE does; "" is the real one."""

    def __init__(self, simulate: str) -> None:
        self.simulated = bool(simulate)
        self.library: Any
        if simulate:
            from ..simulated.library import SimulatedNvml
            from ..simulated.world import World

            self.library = SimulatedNvml(World.open(simulate))
        else:
            import pynvml

            self.library = pynvml
        self.call("nvmlInit")

    def call(self, function: str, *arguments: object) -> Any:
        target = getattr(self.library, function, None)
        if target is None:
            raise NvmlError(13)
        try:
            return target(*arguments)
        except self.library.NVMLError as error:
            raise NvmlError(error.value) from None

    def restart(self) -> None:
        """Initialise again, as a reloaded driver needs. Older handles become invalid."""
        try:
            self.call("nvmlShutdown")
        except NvmlError as error:
            if error.problem not in ("lost", "no_driver"):
                raise
        self.call("nvmlInit")

    def version(self) -> str:
        return str(self.call("nvmlSystemGetDriverVersion"))

    def count(self) -> int:
        return int(self.call("nvmlDeviceGetCount"))

    def by_index(self, index: int) -> "Device":
        return Device(self, self.call("nvmlDeviceGetHandleByIndex", index))

    def by_uuid(self, uuid: str) -> "Device":
        return Device(self, self.call("nvmlDeviceGetHandleByUUID", uuid))

    def reopen(self, uuid: str) -> "Device":
        """Open a GPU, initialising again first if the driver has been reloaded."""
        try:
            return self.by_uuid(uuid)
        except NvmlError as error:
            if not error.needs_restart:
                raise
        self.restart()
        return self.by_uuid(uuid)


class Device:
    """One GPU. A reading that the card lacks is None; a GPU that is gone raises NvmlError."""

    def __init__(self, driver: Driver, handle: object) -> None:
        self.driver = driver
        self._handle = handle
        self._lacks: set[tuple[str, tuple[object, ...]]] = set()

    def get(self, what: str, *arguments: object) -> Any:
        """Call nvmlDeviceGet<what>. An unsupported call is tried only once."""
        if (what, arguments) in self._lacks:
            return None
        try:
            return self.driver.call("nvmlDeviceGet" + what, self._handle, *arguments)
        except NvmlError as error:
            if error.problem in ("lost", "no_driver"):
                raise
            if error.problem in ("unsupported", "permission"):
                self._lacks.add((what, arguments))
            return None

    def buffer(self, after_us: int) -> list[tuple[int, float]]:
        """The driver's power samples newer than a stamp, as (wall-clock µs, watts)."""
        found = self.get("Samples", 0, after_us)
        if found is None:
            return []
        member = _VALUE_MEMBERS[found[0]]
        return [(one.timeStamp, getattr(one.sampleValue, member) / 1e3) for one in found[1]]

    def instant_w(self) -> float | None:
        return self._field_w(_INSTANT_FIELD)

    def average_w(self) -> float | None:
        power_w = _from_milli(self.get("PowerUsage"))
        return self._field_w(_AVERAGE_FIELD) if power_w is None else power_w

    def _field_w(self, field: int) -> float | None:
        values = self.get("FieldValues", (field,))
        # An unsupported field reads 0, and only its own status tells.
        if values is None or values[0].nvmlReturn != 0:
            return None
        return _from_milli(getattr(values[0].value, _VALUE_MEMBERS[values[0].valueType]))

    def counter_j(self) -> float | None:
        """Energy since the driver was loaded. A read costs 3 to 4 ms of CPU."""
        return _from_milli(self.get("TotalEnergyConsumption"))

    def status(self) -> Status:
        rates, memory = self.get("UtilizationRates"), self.get("MemoryInfo")
        reasons = self.get("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self.get("CurrentClocksThrottleReasons")
        values = (
            self.get("ClockInfo", 0),
            self.get("ClockInfo", 1),
            self.get("ClockInfo", 2),
            self.get("Temperature", 0),
            None if rates is None else rates.gpu,
            None if memory is None else memory.used / 2**20,
            _from_milli(self.get("EnforcedPowerLimit")),
            None if reasons is None else bool(reasons & _POWER_REASONS),
            None if reasons is None else bool(reasons & _THERMAL_REASONS),
        )
        return Status(*(math.nan if value is None else float(value) for value in values))

    def requested_limit_w(self) -> float | None:
        return _from_milli(self.get("PowerManagementLimit"))

    def limits(self) -> LimitState:
        low_mw, high_mw = self.get("PowerManagementLimitConstraints") or (None, None)
        mode = self.get("PowerManagementMode")
        return LimitState(
            requested_w=self.requested_limit_w(),
            enforced_w=_from_milli(self.get("EnforcedPowerLimit")),
            default_w=_from_milli(self.get("PowerManagementDefaultLimit")),
            allowed_min_w=_from_milli(low_mw),
            allowed_max_w=_from_milli(high_mw),
            managed=None if mode is None else bool(mode),
        )

    def set_limit_w(self, limit_w: float) -> None:
        self.driver.call("nvmlDeviceSetPowerManagementLimit", self._handle, round(limit_w * 1e3))

    def process_ids(self) -> list[int] | None:
        """The processes that hold a compute context, as the driver numbers them."""
        processes = self.get("ComputeRunningProcesses")
        return None if processes is None else [process.pid for process in processes]

    def mig_instances(self) -> list["Device"]:
        mode = self.get("MigMode")
        slots = (self.get("MaxMigDeviceCount") or 0) if mode and mode[0] else 0
        handles = (self.get("MigDeviceHandleByIndex", slot) for slot in range(slots))
        return [Device(self.driver, handle) for handle in handles if handle is not None]


def _from_milli(value: float | None) -> float | None:
    return None if value is None else value / 1e3
