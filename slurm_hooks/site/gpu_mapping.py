"""From Slurm's GPU numbers to boards. A number is a position in the node's list of GPUs."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from gpuenergy_magic.devices.protocol import Board
from gpuenergy_magic.devices.selection import allowed_boards, board_with_uuid
from gpuenergy_magic.notices import Notice, WarningCode

from .slurm_conf import GresLayout

Method = Literal["map", "uuid", "nvml", "minor", "assumed"]
_ADVICE = "Use AutoDetect=nvml in gres.conf, or give a gpu_map."
_NAME_THEM = "Name their files in gres.conf, or give a gpu_map."
_NO_FILES = f"The driver does not give this node's device files, which set the order. {_ADVICE}"
_BUILD_DECIDES = f"Under AutoDetect=full the order depends on how Slurm was built. {_ADVICE}"
_MAY_REORDER = "Slurm has only some GPUs of a type, and may reorder them. Give a gpu_map."


class GpuOrder(NamedTuple):
    boards: Sequence[Board | None]
    """The board at each position."""
    method: Method
    ambiguity: str = ""


def gpu_order(boards: Sequence[Board], layout: GresLayout) -> GpuOrder:
    """Return the order in which slurmd lists a node's GPUs, worked out as slurmd does it.

    tests/slurm_hooks/cluster compares each rule with what `slurmd -G` prints.
    """
    by_index = {board.index: board for board in boards}
    # A board that will not open keeps its place.
    nvml_order = [by_index.get(index) for index in range(max(by_index, default=-1) + 1)]
    if layout.files and not layout.detector:
        files, ambiguity = _configured_files(layout)
        return GpuOrder([_board_of(file, boards) for file in files], "minor", ambiguity)
    if any(board.mig_uuids for board in boards):
        places = [board for board in boards for _ in range(len(board.mig_uuids) or 1)]
        ambiguity = "MIG shifts Slurm's numbers, so this board was inferred. Give a gpu_map."
        return GpuOrder(places, "assumed", ambiguity)
    if not layout.detector:
        ambiguity = f"No gres.conf describes this node, so NVML's order was assumed. {_ADVICE}"
        return GpuOrder(nvml_order, "assumed", ambiguity)
    if layout.detector == "nvml" and layout.offered.total() == len(nvml_order):
        return GpuOrder(nvml_order, "nvml")
    chosen, ambiguity = _detected_boards(boards, layout)
    by_bus = sorted(chosen, key=lambda board: board.index)
    by_file = sorted(chosen, key=lambda board: board.minor or 0)
    if layout.detector != "nvml" and any(board.minor is None for board in chosen):
        ambiguity = _NO_FILES
    elif layout.detector == "full" and by_bus != by_file:
        ambiguity = ambiguity or _BUILD_DECIDES
    if layout.detector == "nvidia":
        return GpuOrder(by_file, "minor", ambiguity)
    # Slurm gives a type to the first boards that fit. If gres.conf names another, that goes last.
    kinds = [kind for kind in layout.offered if kind]
    surplus = any(sum(_is_a(kind, b) for b in boards) > layout.offered[kind] for kind in kinds)
    if layout.files and surplus and (len(kinds) > 1 or by_bus != by_file):
        ambiguity = ambiguity or _MAY_REORDER
    return GpuOrder(by_bus, "nvml", ambiguity)


def _configured_files(layout: GresLayout) -> tuple[list[str], str]:
    """Return gres.conf's files, with types in slurm.conf's order, and any ambiguity."""
    listed = [file for _, file in layout.files]
    if "" in layout.offered:
        return listed[: layout.offered.total()], ""
    ordered = []
    for wanted, count in layout.offered.items():
        ordered += [file for kind, file in layout.files if kind == wanted][:count]
    if ordered and len(ordered) == layout.offered.total():
        return ordered, ""
    if len({kind for kind, _ in layout.files}) == 1 and len(layout.offered) < 2:
        return listed, ""
    return listed, f"The GPU types in gres.conf are not those of the node in slurm.conf. {_ADVICE}"


def _detected_boards(boards: Sequence[Board], layout: GresLayout) -> tuple[list[Board], str]:
    """Return the boards that Slurm uses among those that it detects, and any ambiguity."""
    chosen: list[Board] = []
    ambiguity = ""
    named = [(kind, _board_of(file, boards)) for kind, file in layout.files]
    if any(board is None for _, board in named):
        ambiguity = "gres.conf names a device that the driver does not list. Check `nvidia-smi`."
    if not layout.offered and not named and len({board.name for board in boards}) > 1:
        ambiguity = f"slurm.conf does not say which of this node's GPUs Slurm uses. {_NAME_THEM}"
    offered = layout.offered or {"": len(named) or len(boards)}
    # As in Slurm, "a100" gets its boards before "a10", which is a part of their name too.
    for wanted in sorted(offered, key=len, reverse=True):
        count = offered[wanted]
        own = [board for kind, board in named if board and wanted in ("", kind)][:count]
        spare = [board for board in boards if board not in chosen + own and _is_a(wanted, board)]
        lacking = count - len(own)
        if lacking and lacking != len(spare):
            found = f"slurm.conf offers {count} {wanted or 'GPUs'} of the {len(own + spare)} found."
            ambiguity = ambiguity or f"{found} {_NAME_THEM}"
        chosen += own + spare[:lacking]
    return chosen or list(boards), ambiguity


def _is_a(kind: str, board: Board) -> bool:
    return kind in board.name.lower().replace(" ", "_")


def _board_of(file: str, boards: Sequence[Board]) -> Board | None:
    minor = re.search(r"nvidia([0-9]+)$", file)
    return next((board for board in boards if minor and board.minor == int(minor[1])), None)


class MappingWarning(WarningCode):
    NO_SUCH_BOARD = "Slurm's GPU {name} matches no board, so its energy is unknown. {advice}"
    BOARD_MAPPED_TWICE = (
        "Slurm's GPU {name} matches no board of its own, so its energy is unknown. {advice}"
    )


class HeldBoard(msgspec.Struct):
    """A board that a job holds."""

    uuid: str
    name: str
    method: Method
    ambiguity: str = msgspec.field(default="", name="doubt")
    """Why it may be the wrong board, if there is a reason."""
    mig: bool = False
    slots: list[str] = []
    """The job's GPU numbers or MIG ids on it. Only shards and MPS give one to two jobs."""
    limit_before_w: float | None = None
    """The requested power limit before any of its present holders came."""
    job_limit_w: float | None = None
    """The power limit that was set at the job's request."""
    idle_w: float | None = None
    """The board's idle power, before any of its present holders came."""
    has_context: bool = True
    """A process of the job has, or may have, a CUDA context on the board."""


def resolve(
    numbers: Sequence[str],
    visible: Sequence[str],
    boards: Sequence[Board],
    layout: GresLayout,
    explicit: Sequence[str | int] | None,
) -> tuple[list[HeldBoard], list[Notice]]:
    """Find a job's boards, each once, with a warning for each GPU that could not be found."""
    held: dict[str, HeldBoard] = {}
    missing, order = [], gpu_order(boards, layout)
    names = visible if len(visible) == len(numbers) else numbers
    for number, name in zip(numbers, names, strict=True):
        board, method, ambiguity = _find(number, name, boards, order, explicit)
        advice = "Correct the gpu_map." if method == "map" else _ADVICE
        if board is None:
            missing.append(MappingWarning.NO_SUCH_BOARD(name=name, advice=advice))
        elif method == "map" and board.uuid in held and not board.mig_uuids:
            missing.append(MappingWarning.BOARD_MAPPED_TWICE(name=name, advice=advice))
        else:
            found = HeldBoard(board.uuid, board.name, method, ambiguity, mig=bool(board.mig_uuids))
            slot = name if name.startswith("MIG-") else number
            held.setdefault(board.uuid, found).slots.append(slot)
    gpus = list(held.values())
    if not layout.confined:
        _compare_with_cuda(gpus, numbers, boards)
    if len(gpus) == len(boards) and not missing:
        for gpu in gpus:
            gpu.ambiguity = ""  # the job has every board, so their order does not matter
    return gpus, missing


def _find(
    number: str,
    name: str,
    boards: Sequence[Board],
    order: GpuOrder,
    explicit: Sequence[str | int] | None,
) -> tuple[Board | None, Method, str]:
    """Return one GPU's board, how it was found, and why it may be the wrong one."""
    position = int(number) if number.isdecimal() else None
    by_index = {board.index: board for board in boards}
    named = board_with_uuid(boards, name)
    if explicit is not None and position is not None:
        mapped = [
            by_index.get(entry) if isinstance(entry, int) else board_with_uuid(boards, entry)
            for entry in explicit
        ]
        board = mapped[position] if position < len(mapped) else None
        if board and not board.mig_uuids and mapped.count(board) > 1:
            return board, "map", "The gpu_map gives this board for several numbers. Correct it."
        ambiguity = f"The gpu_map gives this board, but Slurm gave the job {name}."
        return board, "map", ambiguity if named not in (None, board) else ""
    if position is None or not name.isdecimal():
        return named, "uuid", ""
    board = order.boards[position] if position < len(order.boards) else None
    return board, order.method, order.ambiguity


def _compare_with_cuda(
    gpus: list[HeldBoard], numbers: Sequence[str], boards: Sequence[Board]
) -> None:
    """Flag the boards that CUDA would not use: unconfined, it takes Slurm's numbers as ordinals."""
    used = {b.uuid for b in allowed_boards(boards, {"CUDA_VISIBLE_DEVICES": ",".join(numbers)})}
    for gpu in gpus:
        if gpu.method in ("minor", "nvml") and gpu.uuid not in used and not gpu.mig:
            gpu.ambiguity = (
                "Slurm gave the job this board, but CUDA takes the same number to mean another. "
                "Set ConstrainDevices=yes in cgroup.conf, or give a gpu_map."
            )
