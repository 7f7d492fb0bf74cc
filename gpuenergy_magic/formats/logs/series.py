"""Figures for new windows from power that is corrected already, and is not corrected again."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from ...engine.analysis import assemble, window_array
from ...engine.board_analysis import Analysed, Figures, status_figures
from ...engine.estimate.arrays import Z95, Floats, range_maxima, running_total
from ...engine.estimate.status import COLUMNS, StatusLog
from ...engine.profiles import choose_profile
from ...engine.result import GpuResult, Result, Usage
from ...engine.trace import Window
from .options import LoadOptions, chosen_places
from .windows import fit_windows

_FIGURES = [field.name for field in fields(Usage)]


def reworked(result: Result, options: LoadOptions, windows: list[Window], name: str) -> Result:
    """A finished result with only the GPUs chosen, and with any windows as its phases."""
    places = chosen_places(options, [(None, gpu.uuid) for gpu in result.gpus], name)
    everything = len(places) == len(result.gpus)
    if everything and not windows:
        return result
    phases = fit_windows(windows, result.duration_s, name)
    boards = [saved_board(result, place) for place in places]
    for place, board in zip(places, boards if windows else (), strict=False):
        new = series_figures(result.gpus[place], window_array(0.0, result.duration_s, phases))
        board.figures = {k: np.append(board.figures[k][0], new[k][1:]) for k in _FIGURES}
    phases = phases or [Window(p.label, p.start_s, p.end_s) for p in result.phases]
    fresh = assemble(boards, 0.0, result.duration_s, phases)
    if everything:
        return replace(result, phases=fresh.phases)
    return replace(
        result,
        **{name: getattr(fresh, name) for name in (*_FIGURES, "phases", "gpus")},
        active=None,
        coverage=f"Counted {len(places)} of the file's {len(result.gpus)} GPUs, as chosen.",
    )


def saved_board(result: Result, place: int) -> Analysed:
    """One GPU of a result, taken apart so that `assemble` can put it together with others."""
    gpu = result.gpus[place]
    usages: list[Usage] = [gpu]
    for phase in result.phases:
        usages.append(next((one for one in phase.gpus if one.uuid == gpu.uuid), Usage()))
    return board_of(gpu, _figures(usages))


def board_of(gpu: GpuResult, figures: Figures) -> Analysed:
    names = (field.name for field in fields(gpu) if field.name not in _FIGURES)
    return Analysed(figures, {name: getattr(gpu, name) for name in names}, [])


def _figures(usages: Sequence[Usage]) -> Figures:
    return {name: np.array([getattr(one, name) for one in usages], float) for name in _FIGURES}


def series_figures(gpu: GpuResult, windows_s: Floats) -> Figures:
    """Row 0 of `windows_s` is the whole, which `gpu.uncertainty_j` belongs to."""
    series, figures = gpu.series, _figures([Usage()] * len(windows_s))
    time_s, power_w = series.time_s, series.corrected_w
    if len(time_s) < 2:
        return figures

    def integral(values: Floats) -> Floats:
        totals = running_total(np.nan_to_num(values) * np.diff(time_s))
        return np.diff(np.interp(windows_s, time_s, totals))[:, 0]

    known_s = integral(1.0 * ~np.isnan(power_w[:-1]))
    known_s[known_s <= 0] = np.nan
    unknown = known_s / known_s
    energy_j = integral(power_w[:-1]) * unknown
    first = (np.searchsorted(time_s, windows_s[:, 0], "right") - 1).clip(min=0)
    stop = np.searchsorted(time_s, windows_s[:, 1])
    unrecorded = np.full(len(time_s), np.nan)
    status = np.column_stack([getattr(series, name, unrecorded) for name in COLUMNS])
    idle_w = np.nan if gpu.idle is None else gpu.idle.power_w
    return status_figures(StatusLog(time_s, status), windows_s) | {
        "energy_j": energy_j,
        "uncertainty_j": _uncertainty_j(gpu, windows_s) * unknown,
        "complete": 1.0 * (np.diff(windows_s)[:, 0] - known_s < 1e-5),
        "uncorrected_energy_j": integral((series.raw_w[1:] + series.raw_w[:-1]) / 2) * unknown,
        "above_idle_energy_j": np.maximum(energy_j - idle_w * known_s, 0),
        "mean_power_w": energy_j / known_s,
        "peak_power_w": range_maxima(power_w, first, stop),
    }


def _uncertainty_j(gpu: GpuResult, windows_s: Floats) -> Floats:
    """A share of the whole's interval, and more for edges that the correction knew nothing of."""
    time_s, power_w = gpu.series.time_s, gpu.series.corrected_w
    profile = gpu.profile or choose_profile(gpu.name, gpu.source or "average", None)
    edges_s = windows_s.ravel()
    first = (np.searchsorted(time_s, edges_s - profile.settle_s) - 1).clip(min=0)
    stop = (np.searchsorted(time_s, edges_s + profile.settle_s) + 1).clip(max=len(time_s))
    swing_w = range_maxima(power_w, first, stop) + range_maxima(-power_w, first, stop)
    piece_s = np.diff(time_s)[(np.searchsorted(time_s, edges_s) - 1).clip(0, len(time_s) - 2)]
    smear_s = (profile.response_s + np.maximum(profile.period_s, piece_s)) / 4
    edges_j = np.nan_to_num(swing_w * np.hypot(smear_s, profile.timing_error_s))
    edges_j[np.isin(edges_s, windows_s[0])] = 0.0
    share = np.diff(windows_s)[:, 0] / np.diff(windows_s[0])
    whole_j = np.nan if gpu.uncertainty_j is None else gpu.uncertainty_j
    variance_j2 = whole_j**2 * share + Z95**2 * (edges_j.reshape(-1, 2) ** 2).sum(axis=1)
    uncertainty_j: Floats = np.sqrt(variance_j2)
    return uncertainty_j
