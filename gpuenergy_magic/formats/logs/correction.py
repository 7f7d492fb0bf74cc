"""From the rows of a log to a result, through the same estimator as a live measurement."""

from dataclasses import replace

import numpy as np

from ...engine.analysis import assemble, window_array
from ...engine.board_analysis import Analysed, analyse_board
from ...engine.errors import GpuEnergyError
from ...engine.estimate.arrays import Floats
from ...engine.estimate.blocks import MAX_BLOCKS, ranges_to_keep_s
from ...engine.estimate.samples import PowerReducer
from ...engine.result import Result
from ...engine.trace import Window
from . import k20power
from .boards import Board, PowerColumn, prepare_board
from .options import LoadOptions, chosen_places
from .readings import Readings
from .timeline import usual_interval_s
from .windows import fit_windows

_PIECE_ROWS = 1 << 16
_SPARSE_S = 2.5


def correct(readings: Readings, options: LoadOptions, windows: list[Window]) -> Result:
    identities = [(gpu.facts.get("index"), gpu.facts.get("uuid")) for gpu in readings.gpus]
    places = chosen_places(options, identities, readings.name)
    boards = [prepare_board(readings, place, options) for place in places]
    if all(np.isnan(board.columns[0].power_w).all() for board in boards):
        raise GpuEnergyError(
            f"{readings.name} has no power readings: every one is missing or 0, as when the GPU "
            "does not report power."
        )
    start_s = min(float(board.time_s[0]) for board in boards)
    for board in boards:
        board.count_from(start_s)
    duration_s = max(float(board.time_s[-1]) for board in boards)
    if duration_s <= 0:
        raise GpuEnergyError(f"{readings.name} has only one reading, and an energy takes two.")
    phases = fit_windows(windows, duration_s, readings.name)
    windows_s = window_array(0.0, duration_s, phases)
    result = assemble([_best(board, windows_s) for board in boards], 0.0, duration_s, phases)
    if options.profile == k20power.PROFILE_NAME:
        samples = [board.usable(board.columns[0]) for board in boards]
        result = k20power.by_its_formula(result, samples, readings.highest_true_w)
    coverage = f"Counted {len(boards)} of the log's {len(readings.gpus)} GPUs, as chosen."
    return replace(
        result,
        warnings=readings.warnings + _sparseness(boards[0], readings) + result.warnings,
        coverage=coverage if len(boards) < len(readings.gpus) else "",
        simulated=readings.simulated or any(g.name.startswith("Simulated") for g in result.gpus),
        host=readings.host,
        started_at=readings.started_at,
        driver_version=readings.gpus[0].facts.get("driver"),
    )


def _sparseness(board: Board, readings: Readings) -> list[str]:
    """Times in milliseconds, taken for seconds, would make the energy a thousand times too much."""
    if len(board.time_s) < 2 or (interval_s := usual_interval_s(board.time_s)) < _SPARSE_S:
        return []
    unit = " If its times are not in seconds, name their column as in time_ms."
    return [
        f"The log has a reading only every {interval_s:.4g} s, so most of the time went unseen."
        + unit * (readings.started_at is None)
    ]


def _best(board: Board, windows_s: Floats) -> Analysed:
    """Instant power is sharper at edges, but misses much of a restless load, or of a slow log.

    So the average takes its place where that at least halves the intervals.
    """
    first, *others = (_analysed(board, column, windows_s) for column in board.columns)
    if others and 2 * _doubt_j(others[0]) < _doubt_j(first):
        del board.columns[0]
        return others[0]
    return first


def _doubt_j(analysed: Analysed) -> float:
    return float(np.nansum(analysed.figures["uncertainty_j"]))


def _analysed(board: Board, column: PowerColumn, windows_s: Floats) -> Analysed:
    reducer = PowerReducer(
        interval_s=usual_interval_s(board.time_s),
        update_s=None if column.source == "buffer" else column.profile.period_s,
        keep_s=ranges_to_keep_s(column.profile, windows_s),
    )
    time_s, power_w = board.usable(column)
    for first in range(0, len(time_s), _PIECE_ROWS):
        reducer.add(time_s[first : first + _PIECE_ROWS], power_w[first : first + _PIECE_ROWS])
    trace = replace(
        board.trace,
        source=column.source,
        profile=column.profile,
        power=reducer.log(),
        warnings=board.trace.warnings + column.warnings,
    )
    return analyse_board(trace, windows_s, MAX_BLOCKS)
