"""`gpuenergy limit`: show, set, test and restore power limits."""

import os
from dataclasses import asdict
from typing import Any

import click

from ..devices.backends import simulation_setting
from ..devices.protocol import Board, Inventory
from ..devices.selection import select_boards
from ..errors import GpuEnergyError
from ..limits.hold import Hold
from ..limits.journal import Change, LimitSetter, left_over, near
from ..notices import short_id
from ..report.model import Table
from ..report.renderers.text import table_lines
from ..system.arguments import parse_positive
from .devices import allowed_range, limits_w, read_each, reading, switch
from .options import GPUS_HELP, gpus_option, json_option, option
from .terminal import note, print_json

_TEST_STEP_W = 10.0
"""How far `--self-test` lowers the limit."""


@click.command()
@option("--set WATTS", "Set the limit, and leave it set.", parse_positive, "limit_w")
@option("--self-test", "Lower it slightly, verify it and put it back.")
@option("--restore", "Put back limits that a killed measurement or job left.")
@gpus_option(f"{GPUS_HELP} --set and --self-test take those that CUDA shows, and the rest all.")
@json_option("Print JSON.")
def command(
    limit_w: float | None, self_test: bool, restore: bool, gpus: str | None, as_json: bool
) -> None:
    """Show, set, test or restore power limits. Changing one takes root."""
    if (limit_w is not None) + self_test + restore > 1:
        raise click.UsageError("Give only one of --set, --self-test and --restore.")
    limits = LimitSetter(simulation_setting())
    inventory = limits.backend.inventory()
    boards = _boards(inventory, gpus if limit_w or self_test else gpus or "all")
    done: list[str] = []
    if limit_w is not None:
        # sudo drops CUDA_VISIBLE_DEVICES, so its absence does not mean that all GPUs are wanted.
        if len(boards) > 1 and gpus is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise click.UsageError(
                f"This host has {len(boards)} GPUs. Give --gpus 0, or --gpus all."
            )
        done = _set(limits, boards, limit_w)
    elif self_test:
        done = [_self_test(limits, board) for board in boards]
    elif restore:
        done = [
            f"{short_id(left.uuid)}: restored from {left.limit_w:g} W to {left.earlier_w:g} W."
            for left in limits.restore([board.uuid for board in boards])
        ] or ["No limit needs restoring."]
    states, warnings = _states(limits, boards)
    warnings += inventory.refused
    if as_json:
        simulated = limits.backend.simulated
        print_json({"simulated": simulated, "done": done, "warnings": warnings, "gpus": states})
    else:
        title = ["SIMULATED"] if limits.backend.simulated else []
        click.echo("\n".join([*title, *done, *_table(states)]))
        for warning in warnings:
            note(warning)


def _boards(inventory: Inventory, gpus: str | None) -> list[Board]:
    if not inventory.boards:
        raise GpuEnergyError(" ".join(inventory.refused) or "The NVIDIA driver lists no GPU.")
    if boards := select_boards(inventory.boards, gpus, os.environ):
        return boards
    raise GpuEnergyError("CUDA_VISIBLE_DEVICES shows no GPU. Choose with --gpus UUID or all.")


def _requested_w(limits: LimitSetter, board: Board) -> float | None:
    return limits.backend.limit_state(board.uuid).requested_w


def _set(limits: LimitSetter, boards: list[Board], limit_w: float) -> list[str]:
    """Set the limit for good, and return a line for each thing that was done."""
    before_w = [_requested_w(limits, board) for board in boards]
    change = Change(limits_w={board.uuid: limit_w for board in boards}, pid=os.getpid())
    replaced = [
        f"{short_id(left.uuid)}: a killed measurement had left {left.limit_w:g} W in place of "
        f"{left.earlier_w:g} W."
        for left in limits.apply(change, keep=True)
    ]
    return replaced + [
        f"{short_id(board.uuid)}: set from {reading(watts, 'W')}, and reads back as "
        f"{reading(_requested_w(limits, board), 'W')}."
        for board, watts in zip(boards, before_w, strict=True)
    ]


def _self_test(limits: LimitSetter, board: Board) -> str:
    """Lower the limit and put it back, exactly as a measurement does. Return what happened."""
    state, name = limits.backend.limit_state(board.uuid), short_id(board.uuid)
    before_w, least_w = state.requested_w, state.allowed_min_w
    if before_w is None or least_w is None:
        raise GpuEnergyError(f"{name} does not support setting a power limit.")
    lower_w = max(before_w - _TEST_STEP_W, least_w)
    if near(before_w, lower_w):
        raise GpuEnergyError(f"{name} is at its lowest limit, {least_w:g} W, so none can be tried.")
    hold = Hold(simulation_setting(), {board.uuid: lower_w})
    try:
        during_w = _requested_w(limits, board)
    finally:
        problems = hold.release()
    after_w = _requested_w(limits, board)
    if problems or not near(during_w, lower_w) or after_w != before_w:
        raise GpuEnergyError(
            f"{name} failed: asked for {lower_w:g} W and then {before_w:g} W, it reported "
            f"{reading(during_w, 'W')} and {reading(after_w, 'W')}. {' '.join(problems)}".strip()
        )
    return f"{name}: passed. It went from {before_w:g} W to {lower_w:g} W and back."


def _states(limits: LimitSetter, boards: list[Board]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the limits of each GPU, as they appear in the JSON, and any warnings."""
    found, states, warnings = limits.journal.read(), [], list[str]()
    for board, state in read_each(boards, lambda b: limits.backend.limit_state(b.uuid), warnings):
        holders = [one.entry for one in found if one.alive and one.entry.uuid == board.uuid]
        left = left_over(found, board.uuid, state.requested_w)
        warnings += [left.describe()] if left else []
        states.append(
            {"uuid": board.uuid, "name": board.name, "nvml_index": board.index}
            | asdict(state)
            | {
                "held_by": list(dict.fromkeys(entry.owner for entry in holders)),
                "held_by_pids": [entry.pid for entry in holders if not entry.job_folder],
                "restore_to_w": left and left.earlier_w,
            }
        )
    return states, warnings + limits.journal.refused


def _table(states: list[dict[str, Any]]) -> list[str]:
    header = ["GPU", "Name", "Requested", "Enforced", "Default", "Allowed", "Management", ""]
    rows = []
    for state in states:
        row = [short_id(state["uuid"]), state["name"]]
        row += [reading(limit_w, "W") for limit_w in limits_w(state).values()]
        holders = ", ".join(state["held_by"])
        row += [allowed_range(state), switch(state["managed"]), holders and f"held by {holders}"]
        rows.append(row)
    return table_lines(Table(header, rows, name_columns=len(header)))
