"""From traces to a result: the totals over GPUs, and the phases."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .board_analysis import Analysed, Figures, analyse_board
from .estimate.arrays import Floats, range_maxima
from .estimate.blocks import MAX_BLOCKS
from .result import GpuResult, Phase, PhaseGpu, Result
from .trace import Trace, Window

_SUMS = ("energy_j", "uncorrected_energy_j", "mean_power_w", "enforced_limit_w", "peak_memory_mib")
_MAXIMA = ("peak_temperature_c", "power_throttled_s", "thermal_throttled_s")
_MEANS = ("graphics_clock_mhz", "sm_clock_mhz", "memory_clock_mhz", "utilization_pct")


def window_array(start_s: float, end_s: float, phases: Sequence[Window]) -> Floats:
    """Row 0 is the whole, and the phases follow."""
    return np.array([(start_s, end_s), *(phase[1:] for phase in phases)], dtype=float)


def analyse(
    traces: Iterable[Trace],
    start_s: float,
    end_s: float,
    phases: Sequence[Window] = (),
    max_blocks: int = MAX_BLOCKS,
) -> Result:
    """Phases lie within the whole and may overlap. The result's times count from `start_s`."""
    windows_s = window_array(start_s, end_s, phases)
    boards = [analyse_board(trace, windows_s, max_blocks) for trace in traces]
    return assemble(boards, start_s, end_s, phases)


def assemble(
    boards: list[Analysed], start_s: float, end_s: float, phases: Sequence[Window]
) -> Result:
    windows_s = window_array(start_s, end_s, phases)
    totals = _rows(_combine(boards, windows_s - start_s)) if boards else [{}] * len(windows_s)
    rows = [_rows(board.figures) for board in boards]
    result = Result(
        **totals[0],
        duration_s=end_s - start_s,
        warnings=_warnings(boards),
        gpus=[
            GpuResult(**row[0], **board.details) for board, row in zip(boards, rows, strict=True)
        ],
    )
    return replace(
        result,
        phases=[
            Phase(
                **totals[number],
                label=phase.label,
                start_s=phase.start_s - start_s,
                end_s=phase.end_s - start_s,
                gpus=[
                    PhaseGpu(**row[number], uuid=gpu.uuid)
                    for gpu, row in zip(result.gpus, rows, strict=True)
                ],
            )
            for number, phase in enumerate(phases, 1)
        ],
    )


def _warnings(boards: list[Analysed]) -> list[str]:
    """Each text once, after the GPUs that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for board in boards:
        for text in dict.fromkeys(board.warnings):
            concerned.setdefault(text, []).append(board.details["uuid"][:12])
    return [
        text if len(uuids) == len(boards) else f"{', '.join(uuids)}: {text}"
        for text, uuids in concerned.items()
    ]


def _rows(figures: Figures) -> list[dict[str, Any]]:
    """One dictionary for each window, with None for NaN."""
    columns = (
        np.where(np.isnan(array), np.array(None), array).tolist() for array in figures.values()
    )
    rows = [dict(zip(figures, values, strict=True)) for values in zip(*columns, strict=True)]
    for row in rows:
        row["complete"] = bool(row["complete"])
    return rows


def _combine(boards: list[Analysed], windows_s: Floats) -> Figures:
    if len(boards) == 1:
        return boards[0].figures
    each = {name: np.array([b.figures[name] for b in boards]) for name in boards[0].figures}

    def known_sum(values: Floats) -> Floats:
        return np.where(np.isnan(values).all(axis=0), np.nan, np.nansum(values, axis=0))

    combined = {name: known_sum(each[name]) for name in _SUMS}
    combined |= {name: np.fmax.reduce(each[name]) for name in _MAXIMA}
    for name in _MEANS:
        combined[name] = known_sum(each[name]) / np.maximum((~np.isnan(each[name])).sum(axis=0), 1)
    # Boards of one kind share their model's error, so their intervals add rather than average out.
    combined["uncertainty_j"] = known_sum(each["uncertainty_j"])
    combined["above_idle_energy_j"] = each["above_idle_energy_j"].sum(axis=0)
    combined["complete"] = each["complete"].min(axis=0)
    combined["peak_power_w"] = np.fmax(
        _peak_of_sum_w(boards, windows_s), np.fmax.reduce(each["peak_power_w"])
    )
    return combined


def _peak_of_sum_w(boards: list[Analysed], windows_s: Floats) -> Floats:
    """Boards need not peak together, so this is less than the sum of their peaks."""
    series = [b.details["series"] for b in boards if len(b.details["series"].time_s)]
    if not series:
        return np.full(len(windows_s), np.nan)
    time_s = max((one.time_s for one in series), key=len)
    powers_w = np.array(
        [one.corrected_w[np.searchsorted(one.time_s, time_s, "right") - 1] for one in series]
    )
    total_w = np.where(np.isnan(powers_w).all(axis=0), np.nan, np.nansum(powers_w, axis=0))
    first, stop = (np.searchsorted(time_s, windows_s[:, side] - 1e-7) for side in (0, 1))
    return range_maxima(total_w, first, stop)
