"""What `gpuenergy devices` finds out, as it appears in the JSON. None is unsupported."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from ..calibration.profile_rules import (
    Rule,
    choose_profile,
    installed_rules,
    user_profile_directory,
)
from ..limits.journal import Journal, left_over
from ..meters.backends import simulation_setting
from ..meters.nvidia import cuda
from ..meters.nvidia.backend import list_boards, normal_bus_id
from ..meters.nvidia.meter import NvidiaMeter
from ..meters.nvidia.nvml import Device, Driver, NvmlError
from ..meters.protocol import Board, Inventory, Pace
from ..meters.selection import select_boards
from ..meters.selection import visible_boards as predicted_boards
from ..version import __version__

Facts = dict[str, Any]

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")
_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}
_UNKNOWN_P_STATE = 32
_CORRECTED, _UNCORRECTED, _SINCE_LOAD, _LIFETIME = 0, 1, 0, 1


def collect(gpus: str | None) -> Facts:
    simulate = simulation_setting()
    facts: Facts = {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "versions": {
            "gpuenergy": __version__,
            "python": platform.python_version(),
            "nvidia-ml-py": _installed("nvidia-ml-py"),
        },
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "simulated": bool(simulate),
        **dict.fromkeys(("driver_version", "cuda_version", "nvml_count", "cuda_count")),
        **dict.fromkeys(("count_reason", "error", "kernel")),
        "warnings": [],
        "gpus": [],
    }
    try:
        facts |= _ask(Driver(simulate), Journal(simulate), gpus)
    except NvmlError as error:
        facts["error"] = str(error)
    if facts["error"]:
        facts["kernel"] = _seen_by_kernel()
    return facts


def _installed(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _seen_by_kernel() -> Facts:
    """List the cards, module and device files that Linux sees.

    That tells a missing card from a missing driver, or from a container without either.
    """
    cards, module = [], None
    for card in sorted(Path("/sys/bus/pci/devices").glob("*")):
        with suppress(OSError):
            vendor, kind = ((card / name).read_text() for name in ("vendor", "class"))
            cards += [card.name] if vendor.startswith("0x10de") and kind.startswith("0x03") else []
    with suppress(OSError):
        module = Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    files = sorted(map(str, Path("/dev").glob("nvidia*")))
    return {"pci_gpus": cards, "module": module, "device_files": files}


def _ask(driver: Driver, journal: Journal, gpus: str | None) -> Facts:
    inventory, count, version = list_boards(driver), driver.count(), driver.version()
    in_cuda = _cuda_bus_ids(driver, inventory.boards)
    ordinals = _predicted_bus_ids(inventory.boards) if in_cuda is None else in_cuda
    rules, notices = installed_rules(user_profile_directory())
    warnings = list(map(str, notices))
    described, journalled = [], journal.read()
    for board in select_boards(inventory.boards, gpus or "all", os.environ):
        try:
            gpu = _identity(board, ordinals) | _state(driver.by_uuid(board.uuid))
            described.append(gpu | _sensing(driver, board, version, rules))
        except NvmlError as error:
            warnings.append(f"GPU {board.index} could not be read. {error}")
            continue
        if left := left_over(journalled, board.uuid, gpu["power_limit"]["requested_w"]):
            warnings.append(left.describe())
    cuda_version = None
    with suppress(NvmlError):
        number = driver.call("nvmlSystemGetCudaDriverVersion")
        cuda_version = f"{number // 1000}.{number % 1000 // 10}"
    return {
        "driver_version": version,
        "cuda_version": cuda_version,
        "nvml_count": count,
        "cuda_count": None if in_cuda is None else len(in_cuda),
        "count_reason": _why_counts_differ(count, in_cuda, inventory),
        "error": None if inventory.boards else "The NVIDIA driver offers no GPU to this process.",
        "warnings": inventory.refused + warnings,
        "gpus": described,
    }


def _predicted_bus_ids(boards: list[Board]) -> list[str]:
    return [board.bus_id for board in predicted_boards(boards, os.environ)]


def _cuda_bus_ids(driver: Driver, boards: list[Board]) -> list[str] | None:
    predicted = _predicted_bus_ids(boards)
    if driver.simulated or not predicted:  # CUDA refuses to start when it sees no GPU
        return predicted
    asked = cuda.bus_ids_in_cuda_order(dict(os.environ))
    return None if asked is None else [normal_bus_id(bus_id) for bus_id in asked]


def _why_counts_differ(count: int, in_cuda: list[str] | None, inventory: Inventory) -> str | None:
    if in_cuda is None:
        return f"CUDA did not start ({cuda.LIBRARY} is missing or failed). Ordinals are predicted."
    if len(in_cuda) == count:
        return None
    reasons = []
    if len(_predicted_bus_ids(inventory.boards)) != len(inventory.boards):
        reasons.append("CUDA obeys CUDA_VISIBLE_DEVICES, and NVML ignores it.")
    if inventory.refused:
        reasons.append(f"NVML counts {len(inventory.refused)} that this process may not open.")
    if any(board.mig_uuids for board in inventory.boards):
        reasons.append("With MIG on, CUDA shows instances and NVML shows boards.")
    return " ".join(reasons) or "CUDA cannot use every GPU that NVML lists. Check `nvidia-smi -q`."


def _identity(board: Board, ordinals: list[str]) -> Facts:
    return {
        "name": board.name,
        "uuid": board.uuid,
        "pci_bus_id": board.bus_id,
        "nvml_index": board.index,
        "minor_number": board.minor,
        "cuda_ordinal": ordinals.index(board.bus_id) if board.bus_id in ordinals else None,
        "mig_uuids": list(board.mig_uuids),
    }


def _state(device: Device) -> Facts:
    mig, persistence = device.get("MigMode"), device.get("PersistenceMode")
    memory, p_state = device.get("MemoryInfo"), device.get("PerformanceState")
    readings = {
        name: value if value == value else None
        for name, value in device.status()._asdict().items()
        if not name.endswith(("throttled", "limit_w"))
    }
    return {
        "compute_mode": _COMPUTE_MODES.get(device.get("ComputeMode")),
        "mig": None if mig is None else bool(mig[0]),
        "persistence": None if persistence is None else bool(persistence),
        "power_w": device.instant_w() or device.average_w() or None,
        "power_limit": asdict(device.limits()),
        **readings,
        "total_memory_mib": None if memory is None else memory.total / 2**20,
        "p_state": None if p_state == _UNKNOWN_P_STATE else p_state,
        "fan_pct": device.get("FanSpeed"),
        "ecc_errors": {
            "corrected": device.get("TotalEccErrors", _CORRECTED, _SINCE_LOAD),
            "uncorrected": device.get("TotalEccErrors", _UNCORRECTED, _SINCE_LOAD),
            "lifetime_corrected": device.get("TotalEccErrors", _CORRECTED, _LIFETIME),
            "lifetime_uncorrected": device.get("TotalEccErrors", _UNCORRECTED, _LIFETIME),
        },
        "inforom_version": device.get("InforomImageVersion"),
    }


def _sensing(driver: Driver, board: Board, version: str, rules: list[Rule]) -> Facts:
    source = NvidiaMeter(driver, board.uuid, Pace()).source
    device = driver.by_uuid(board.uuid)
    answers = {
        "buffer": source == "buffer",
        "instant": device.instant_w(),
        "average": device.average_w(),
        "counter": device.counter_j(),
    }
    return {
        "sources": [name for name, answer in answers.items() if answer],
        "source": source,
        "profile": asdict(choose_profile(board.name, source, version, rules)) if source else None,
    }
