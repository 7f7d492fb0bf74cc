"""Which GPUs exist, and which of them an ordinal, a UUID or CUDA_VISIBLE_DEVICES means."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

from . import cuda
from .errors import GpuEnergyError
from .nvml import Device, Driver, NvmlError

GpuChoice = int | str | Iterable[int | str] | None


@dataclass(frozen=True)
class Board:
    """A physical GPU. Its identity is the UUID; the numbers hold for this boot and cgroup."""

    uuid: str
    name: str
    bus_id: str
    index: int
    minor: int | None
    mig_uuids: Sequence[str]
    cuda_rank: int = 0
    """Its ordinal under CUDA's default order, were every GPU visible."""


class Inventory(NamedTuple):
    boards: list[Board]
    refused: list[str]
    """A message for each GPU that NVML counts but would not open."""


def list_boards(driver: Driver) -> Inventory:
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
    """NVML writes the PCI domain with eight digits, CUDA with four."""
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


def visible_boards(boards: Sequence[Board], environment: Mapping[str, str]) -> list[Board]:
    """The board behind each CUDA ordinal of a process with this environment."""
    by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    ordered = sorted(boards, key=lambda board: (0 if by_bus else board.cuda_rank, board.bus_id))
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return ordered
    visible: list[Board] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        # CUDA reads a number as C's strtol does, so "1gpu" is 1.
        if number := re.match(r"\+?[0-9]+", entry):
            board = ordered[int(number[0])] if int(number[0]) < len(ordered) else None
            if board in visible:
                return []  # and it takes a repeated number as an invalid list
        else:
            board = board_with_uuid(boards, entry)
        if board is None:
            break
        visible.append(board)
    return visible


def board_with_uuid(boards: Sequence[Board], text: str) -> Board | None:
    """The one board whose UUID, or whose MIG instance's, begins with `text`."""
    prefix = text.lower()
    if prefix.startswith("mig-gpu-"):
        prefix = prefix[4:].partition("/")[0]
    if not prefix.startswith(("gpu-", "mig-")):
        return None
    matches = [
        board
        for board in boards
        if any(uuid.lower().startswith(prefix) for uuid in (board.uuid, *board.mig_uuids))
    ]
    return matches[0] if len(matches) == 1 else None


def parse_choice(gpus: GpuChoice) -> list[int | str] | None:
    """A `gpus=` or `--gpus` value as ordinals, UUIDs or ["all"], checked for form alone."""
    if gpus is None:
        return None
    given = gpus.split(",") if isinstance(gpus, str) else gpus
    entries: list[int | str] = []
    for entry in given if isinstance(given, Iterable) else [given]:
        text = str(entry).strip() if isinstance(entry, str | Integral) else ""
        if re.fullmatch(r"[0-9]{1,9}", text):
            entries.append(int(text))
        elif text.lower() == "all" or text.lower().startswith(("gpu-", "mig-")):
            entries.append("all" if text.lower() == "all" else text)
        else:
            raise GpuEnergyError(
                f'{entry!r} does not name a GPU. Give CUDA ordinals (0,1), UUIDs (GPU-…) or "all".'
            )
    if not entries:
        raise GpuEnergyError('The list of GPUs is empty. Give CUDA ordinals, UUIDs or "all".')
    return entries


def select_boards(
    boards: Sequence[Board], gpus: GpuChoice, environment: Mapping[str, str]
) -> list[Board]:
    """Each chosen board once. None means those that CUDA shows; "all" means the host's."""
    visible = visible_boards(boards, environment)
    entries = parse_choice(gpus)
    chosen: list[Board] = visible if entries is None else []
    for entry in entries or ():
        if entry == "all":
            chosen += boards
        elif isinstance(entry, int):
            if entry >= len(visible):
                raise GpuEnergyError(
                    f"There is no GPU with CUDA ordinal {entry}: this process sees {len(visible)}. "
                    "`gpuenergy devices` lists them."
                )
            chosen.append(visible[entry])
        elif board := board_with_uuid(boards, entry):
            chosen.append(board)
        else:
            raise GpuEnergyError(
                f"{entry!r} is not the start of exactly one GPU's UUID. "
                "`gpuenergy devices` lists them."
            )
    return list({board.uuid: board for board in chosen}.values())
