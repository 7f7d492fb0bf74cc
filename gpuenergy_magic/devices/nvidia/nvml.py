"""NVIDIA's GPUs through NVML, in watts and joules, with NVML's errors put into words."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..device import Backend
from ..protocol import Board, LimitState, MeterError, Status
from . import cuda

# NVML's error codes, with the names that nvml.h gives them.
UNINITIALIZED = 1
INVALID_ARGUMENT = 2
NOT_SUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6
DRIVER_NOT_LOADED = 9
TIMEOUT = 10
LIBRARY_NOT_FOUND = 12
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
RESET_REQUIRED = 16
OPERATING_SYSTEM = 17
LIB_RM_VERSION_MISMATCH = 18
ARGUMENT_VERSION_MISMATCH = 25
UNKNOWN = 999

_GONE = {
    UNINITIALIZED: "The NVIDIA driver was reloaded. Measure again.",
    DRIVER_NOT_LOADED: "The NVIDIA driver is not loaded. Check that `nvidia-smi` works.",
    TIMEOUT: "The GPU did not answer in time. Check `nvidia-smi` and the kernel log.",
    LIBRARY_NOT_FOUND: "No NVIDIA driver was found (libnvidia-ml.so.1). Install the driver or, in "
    "a container, pass the GPU in (`--gpus all`).",
    GPU_IS_LOST: "The GPU has fallen off the bus. Ask an administrator to check the kernel log.",
    RESET_REQUIRED: "The GPU needs a reset. Ask an administrator.",
    LIB_RM_VERSION_MISMATCH: "The NVIDIA library and kernel module differ in version, as after an "
    "update. Reboot.",
}
"""The errors which say that the GPU or its driver is gone, and not that one call failed."""
_MESSAGES = _GONE | {
    INVALID_ARGUMENT: "The driver refused a value. `gpuenergy devices` shows the allowed range.",
    NOT_SUPPORTED: "This GPU does not support it.",
    NO_PERMISSION: "The driver denied permission. It takes root, or access to /dev/nvidia*.",
    NOT_FOUND: "The driver does not know that GPU. `gpuenergy devices` lists the GPUs.",
    FUNCTION_NOT_FOUND: "The NVIDIA driver is too old for this. Update it.",
    OPERATING_SYSTEM: "The operating system blocks this GPU. Check the job's or container's GPUs.",
    ARGUMENT_VERSION_MISMATCH: "The NVIDIA driver is too old for this. Update it.",
}

_AVERAGE_FIELD, _INSTANT_FIELD = 185, 186
_BOARD_SCOPE, _MEMORY_SCOPE = 0, 2
_MEMORY_AND_BOARD = ((_AVERAGE_FIELD, _MEMORY_SCOPE), (_AVERAGE_FIELD, _BOARD_SCOPE))
_POWER_REASONS = 0x4 | 0x80  # software power cap, hardware power brake
_THERMAL_REASONS = 0x20 | 0x40  # software and hardware thermal slowdown
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")
"""The member of NVML's union of values that holds each type of value."""
_LARGEST_MILLI = 2.0**64
_TOTAL_POWER_SAMPLES = 0
_GPU_THERMOMETER = 0
_SIGNS_OF_LIFE = (("PowerUsage",), ("Temperature", _GPU_THERMOMETER), ("UtilizationRates",))
_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}
_UNKNOWN_P_STATE = 32
_GRAPHICS_CLOCK, _SM_CLOCK, _MEMORY_CLOCK = 0, 1, 2
_CORRECTED, _UNCORRECTED = 0, 1
_SINCE_LOAD, _LIFETIME = 0, 1

Read = Callable[[Any], Any]  # A function that takes what we want out of the binding's answer.

_known_indices: dict[str, int] = {}
"""The index at which each UUID was last seen. It is checked before use."""


class NvmlError(MeterError):
    """A failed NVML call."""

    def __init__(self, code: int, cause: str = "") -> None:
        self.code, self.denied = code, code in (NO_PERMISSION, OPERATING_SYSTEM)
        unknown = f"NVML failed with {cause or f'error {code}'}. Try `nvidia-smi`."
        super().__init__(_MESSAGES.get(code, unknown))


class NvmlBackend(Backend):
    simulated = False

    def __init__(self) -> None:
        import pynvml

        self._library = pynvml
        self._is_open, self._lock = False, threading.RLock()
        self._calls_running: list[str] = []
        self.open()

    def call(self, function: str, *arguments: object, read: Read | None = None) -> Any:
        """Call the binding. Whatever goes wrong, there or in `read`, raises `NvmlError`."""
        target = getattr(self._library, function, None)
        if target is None:
            raise NvmlError(FUNCTION_NOT_FOUND)
        self._calls_running.append(function)
        try:
            return read(target(*arguments)) if read else target(*arguments)
        except self._library.NVMLError as error:
            raise NvmlError(error.value) from None
        except Exception as error:
            raise NvmlError(UNKNOWN, f"{type(error).__name__} in {function}") from None
        finally:
            self._calls_running.pop()

    def open(self) -> None:
        with self._lock:
            if not self._is_open:
                self.call("nvmlInit")
                self._is_open = True

    def close(self) -> None:
        """Shut NVML down, unless a call still hangs in it."""
        with self._lock:
            if self._is_open and not self._calls_running:
                self._is_open = False
                self.times_closed += 1
                with suppress(NvmlError):
                    self.call("nvmlShutdown")

    def version(self) -> str:
        with suppress(NvmlError):
            return str(self.call("nvmlSystemGetDriverVersion", read=_text))
        return "unknown"

    def cuda_version(self) -> str | None:
        with suppress(NvmlError):
            number = self.call("nvmlSystemGetCudaDriverVersion")
            return f"{number // 1000}.{number % 1000 // 10}"
        return None

    def count(self) -> int:
        return int(self.call("nvmlDeviceGetCount"))

    def board(self, index: int) -> Board:
        device, uuid = self._device_and_uuid(index)
        bus_id = device.get("PciInfo", read=lambda pci: cuda.normal_bus_id(_text(pci.busId)))
        instances = (instance.get("UUID", read=_text) for instance in device.mig_instances())
        return Board(
            uuid=uuid,
            name=device.get("Name", read=_text) or "NVIDIA GPU",
            bus_id=bus_id or f"unknown-{index}",
            index=index,
            minor=device.get("MinorNumber"),
            mig_uuids=[found or f"MIG-unknown-{index}" for found in instances],
        )

    def in_cuda_order(self, boards: list[Board]) -> list[Board]:
        order: list[str] = []
        # CUDA puts the fastest first. Cards of one model keep their bus order, so we need not ask.
        if len({board.name for board in boards}) > 1:
            hidden = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
            environment = {name: text for name, text in os.environ.items() if name not in hidden}
            order += cuda.bus_ids_in_cuda_order(environment) or []
        order += sorted(board.bus_id for board in boards)
        return sorted(boards, key=lambda board: order.index(board.bus_id))

    def device(self, uuid: str) -> "NvmlDevice":
        """Open a GPU. If the driver has been reloaded, initialise NVML again first."""
        try:
            return self._find(uuid)
        except NvmlError as error:
            if error.code not in (UNINITIALIZED, DRIVER_NOT_LOADED):
                raise
        self.close()
        return self._find(uuid)

    def _find(self, uuid: str) -> "NvmlDevice":
        # NVML's own search visits the other GPUs, and so fails if one of them is lost.
        self.open()
        if uuid in _known_indices and (device := self._device_if_at(_known_indices[uuid], uuid)):
            return device
        try:
            return NvmlDevice(self, self.call("nvmlDeviceGetHandleByUUID", uuid.encode()))
        except NvmlError:
            for index in range(self.count()):
                if device := self._device_if_at(index, uuid):
                    return device
            raise

    def _device_if_at(self, index: int, uuid: str) -> "NvmlDevice | None":
        with suppress(NvmlError):
            device, found = self._device_and_uuid(index)
            if found == uuid:
                return device
        return None

    def _device_and_uuid(self, index: int) -> tuple["NvmlDevice", str]:
        device = NvmlDevice(self, self.call("nvmlDeviceGetHandleByIndex", index))
        uuid = device.get("UUID", read=_text) or f"GPU-unknown-{index}"
        _known_indices[uuid] = index
        return device, uuid


class NvmlDevice:
    """A `Device` behind one of NVML's handles."""

    def __init__(self, backend: NvmlBackend, handle: object) -> None:
        self._backend, self._handle = backend, handle
        self._times_closed = backend.times_closed

    def get(self, what: str, *arguments: object, read: Read | None = None) -> Any:
        """Call nvmlDeviceGet<what>. Return None if that fails, and raise if the GPU is gone."""
        try:
            return self._call(what, *arguments, read=read)
        except NvmlError as error:
            if error.code in _GONE and not self._answers():
                raise
            return None

    def _call(self, what: str, *arguments: object, read: Read | None = None) -> Any:
        if self._times_closed != self._backend.times_closed:  # the handle is no longer valid
            raise NvmlError(UNINITIALIZED)
        return self._backend.call("nvmlDeviceGet" + what, self._handle, *arguments, read=read)

    def _answers(self) -> bool:
        """Return whether any reading works. One getter may wrongly say that the GPU is lost."""
        for what, *arguments in _SIGNS_OF_LIFE:
            with suppress(NvmlError):
                self._call(what, *arguments)
                return True
        return False

    def buffer(self, after_us: int) -> list[tuple[int, float]]:
        return self.get("Samples", _TOTAL_POWER_SAMPLES, after_us, read=_samples) or []

    def instant_w(self) -> float | None:
        return self._field_w(_INSTANT_FIELD)

    def average_w(self) -> float | None:
        return self._milli("PowerUsage") or self._field_w(_AVERAGE_FIELD)

    def _field_w(self, field: int) -> float | None:
        power_w: float | None = self.get("FieldValues", (field,), read=_first_field)
        return power_w

    def _milli(self, what: str) -> float | None:
        value: float | None = self.get(what, read=_from_milli)
        return value

    def counter_j(self) -> float | None:
        return self._milli("TotalEnergyConsumption")

    def status(self) -> Status:
        reasons = self.get("CurrentClocksEventReasons")
        if reasons is None:
            reasons = self.get("CurrentClocksThrottleReasons")
        return Status.of(
            graphics_clock_mhz=self.get("ClockInfo", _GRAPHICS_CLOCK),
            sm_clock_mhz=self.get("ClockInfo", _SM_CLOCK),
            memory_clock_mhz=self.get("ClockInfo", _MEMORY_CLOCK),
            temperature_c=self.get("Temperature", _GPU_THERMOMETER),
            utilization_pct=self.get("UtilizationRates", read=lambda rates: rates.gpu),
            memory_mib=self.get("MemoryInfo", read=lambda memory: memory.used / 2**20),
            enforced_limit_w=self._milli("EnforcedPowerLimit") or None,
            power_throttled=None if reasons is None else bool(reasons & _POWER_REASONS),
            thermal_throttled=None if reasons is None else bool(reasons & _THERMAL_REASONS),
            memory_power_w=self.get("FieldValues", _MEMORY_AND_BOARD, read=_memory_w),
        )

    def requested_limit_w(self) -> float | None:
        return self._milli("PowerManagementLimit") or None

    def limits(self) -> LimitState:
        low_w, high_w = self.get(
            "PowerManagementLimitConstraints", read=lambda both: list(map(_from_milli, both))
        ) or (None, None)
        return LimitState(
            requested_w=self.requested_limit_w(),
            enforced_w=self._milli("EnforcedPowerLimit") or None,
            default_w=self._milli("PowerManagementDefaultLimit") or None,
            allowed_min_w=low_w,
            allowed_max_w=high_w or None,
            managed=self.get("PowerManagementMode", read=bool),
        )

    def set_limit_w(self, limit_w: float) -> None:
        self._backend.call("nvmlDeviceSetPowerManagementLimit", self._handle, round(limit_w * 1e3))

    def process_ids(self) -> list[int] | None:
        # The binding asks for version 3, which driver 470 lacks.
        for what in ("ComputeRunningProcesses", "ComputeRunningProcesses_v2"):
            if (processes := self.get(what)) is not None:
                return [process.pid for process in processes]
        return None

    def mig_instances(self) -> list["NvmlDevice"]:
        mode = self.get("MigMode")
        slots = (self.get("MaxMigDeviceCount") or 0) if mode and mode[0] else 0
        handles = (self.get("MigDeviceHandleByIndex", slot) for slot in range(slots))
        return [NvmlDevice(self._backend, handle) for handle in handles if handle is not None]

    def details(self) -> dict[str, Any]:
        p_state = self.get("PerformanceState")
        return {
            "compute_mode": _COMPUTE_MODES.get(self.get("ComputeMode")),
            "mig": self.get("MigMode", read=lambda modes: bool(modes[0])),
            "persistence": self.get("PersistenceMode", read=bool),
            "total_memory_mib": self.get("MemoryInfo", read=lambda memory: memory.total / 2**20),
            "p_state": None if p_state == _UNKNOWN_P_STATE else p_state,
            "fan_pct": self.get("FanSpeed"),
            "ecc_errors": {
                "corrected": self.get("TotalEccErrors", _CORRECTED, _SINCE_LOAD),
                "uncorrected": self.get("TotalEccErrors", _UNCORRECTED, _SINCE_LOAD),
                "lifetime_corrected": self.get("TotalEccErrors", _CORRECTED, _LIFETIME),
                "lifetime_uncorrected": self.get("TotalEccErrors", _UNCORRECTED, _LIFETIME),
            },
            "inforom_version": self.get("InforomImageVersion", read=_text),
        }


def _text(value: str | bytes) -> str:
    """Return an answer as text. Old bindings, such as the package `pynvml`, answer in bytes."""
    return os.fsencode(value).decode(errors="replace")


def _from_milli(value: float) -> float:
    """Convert from thousandths. NaN and infinity become a huge number, which files can hold."""
    return (value if abs(value) < _LARGEST_MILLI else _LARGEST_MILLI) / 1e3


def _samples(answer: Any) -> list[tuple[int, float]]:
    member = _VALUE_MEMBERS[answer[0]]
    return [(one.timeStamp, _from_milli(getattr(one.sampleValue, member))) for one in answer[1]]


def _memory_w(fields: Any) -> float | None:
    # A driver from before scopes ignores them, and gives the board's power twice.
    memory_w, board_w = _first_field(fields), _first_field(fields[1:])
    return memory_w if memory_w and board_w and memory_w < board_w else None


def _first_field(fields: Any) -> float | None:
    # An unsupported field reads 0, and only its own status tells.
    if fields[0].nvmlReturn != 0:
        return None
    return _from_milli(getattr(fields[0].value, _VALUE_MEMBERS[fields[0].valueType]))
