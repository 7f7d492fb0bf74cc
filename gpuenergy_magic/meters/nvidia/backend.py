"""NVIDIA's GPUs as a `Backend`: which there are, in CUDA's order, and their meters and limits."""

import os
from dataclasses import replace

from ..protocol import Board, Inventory, LimitState, Pace
from . import cuda
from .meter import NvidiaMeter
from .nvml import Device, Driver, NvmlError


class NvidiaBackend:
    def __init__(self, simulate: str) -> None:
        self.driver = Driver(simulate)
        self.simulated = self.driver.simulated

    def version(self) -> str:
        return self.driver.version()

    def inventory(self) -> Inventory:
        return list_boards(self.driver)

    def open_meter(self, uuid: str, pace: Pace) -> NvidiaMeter:
        return NvidiaMeter(self.driver, uuid, pace)

    def limit(self, uuid: str) -> LimitState:
        return self.driver.reopen(uuid).limits()

    def set_limit_w(self, uuid: str, limit_w: float) -> None:
        self.driver.reopen(uuid).set_limit_w(limit_w)


def list_boards(driver: Driver) -> Inventory:
    """Identify every GPU that the driver counts."""
    boards, refused = [], []
    for index in range(driver.count()):
        try:
            boards.append(_identify(driver.by_index(index), index))
        except NvmlError as error:
            refused.append(f"GPU {index} could not be opened. {error}")
    order = _cuda_order(driver, boards)
    return Inventory([replace(b, cuda_rank=order.index(b.bus_id)) for b in boards], refused)


def _identify(device: Device, index: int) -> Board:
    pci = device.get("PciInfo")
    return Board(
        uuid=device.get("UUID") or f"GPU-unknown-{index}",
        name=device.get("Name") or "NVIDIA GPU",
        bus_id=f"unknown-{index}" if pci is None else normal_bus_id(pci.busId),
        index=index,
        minor=device.get("MinorNumber"),
        mig_uuids=[instance.get("UUID") for instance in device.mig_instances()],
    )


def normal_bus_id(bus_id: str) -> str:
    """A PCI id in one spelling. NVML writes its domain with eight digits, and CUDA with four."""
    domain, _, rest = bus_id.partition(":")
    return f"{int(domain, 16):04x}:{rest.lower()}"


def _cuda_order(driver: Driver, boards: list[Board]) -> list[str]:
    by_bus = sorted(board.bus_id for board in boards)
    asked: list[str] | None = None
    if driver.simulated:
        asked = driver.library.bus_ids_in_cuda_order()
    elif len({board.name for board in boards}) > 1:
        # CUDA puts the fastest first. Cards of one model keep their bus order, so we need not ask.
        hidden = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
        asked = cuda.bus_ids_in_cuda_order({k: v for k, v in os.environ.items() if k not in hidden})
    known = [bus_id for bus_id in map(normal_bus_id, asked or ()) if bus_id in by_bus]
    return list(dict.fromkeys(known + by_bus))
