"""New windows, or fewer GPUs, for a result that is finished."""

from dataclasses import replace

import numpy as np

from ...analysis.gpu_summary import GpuSummary, figures_of, summarise_gpu, summary_of
from ...analysis.result import GpuResult, Result
from ...analysis.summary import combine, window_array
from ...analysis.trace import Span, Trace
from ...analysis.usage import ADDING, Usage
from ...calibration.profile_rules import choose_profile
from ...estimate.arrays import Floats
from ...estimate.correction import Correction
from ...estimate.fit_options import FitOptions
from ...estimate.series_estimate import estimate_from_series
from ...estimate.status_log import COLUMNS, StatusLog
from .load_options import LoadOptions, chosen_places
from .window_file import fit_windows


def reworked(result: Result, options: LoadOptions, windows: list[Span], name: str) -> Result:
    """A result with only the GPUs chosen, and with any windows as its phases.

    Each GPU's own figures for the whole stay as they were saved.
    """
    places = chosen_places(options, [(None, gpu.uuid) for gpu in result.gpus], name)
    everything = len(places) == len(result.gpus)
    if everything and not windows:
        return result
    phases = fit_windows(windows, result.duration_s, name) or [
        Span(phase.label, phase.start_s, phase.end_s) for phase in result.phases
    ]
    windows_s = window_array(0.0, result.duration_s, phases)
    gpus = [result.gpus[place] for place in places]
    summaries = [_anew(gpu, windows_s) if windows else _as_saved(gpu, result) for gpu in gpus]
    fresh = combine(summaries, windows_s, [phase.label for phase in phases])
    if everything:
        return replace(result, phases=fresh.phases)
    return replace(
        result,
        **{name: getattr(fresh, name) for name in (*ADDING, "phases", "gpus")},
        active=None,
        coverage=f"Counted {len(places)} of the file's {len(result.gpus)} GPUs, as chosen.",
    )


def _as_saved(gpu: GpuResult, result: Result) -> GpuSummary:
    parts = [
        next((one for one in phase.gpus if one.uuid == gpu.uuid), Usage())
        for phase in result.phases
    ]
    return GpuSummary(gpu, figures_of([gpu, *parts]))


def _anew(gpu: GpuResult, windows_s: Floats) -> GpuSummary:
    if gpu.trace is None:
        new = summarise_series(gpu, windows_s)
    else:
        new = summarise_gpu(gpu.trace, windows_s, FitOptions())
    saved = figures_of([gpu])
    return GpuSummary(gpu, {name: np.append(saved[name], new.figures[name][1:]) for name in saved})


def summarise_series(gpu: GpuResult, windows_s: Floats) -> GpuSummary:
    """The figures of a GPU that has a corrected series but no trace, as in a CSV export."""
    series, source = gpu.series, gpu.source if gpu.source not in (None, "counter") else "average"
    estimate = estimate_from_series(
        series.time_s,
        series.raw_w,
        series.corrected_w,
        np.nan if gpu.uncertainty_j is None else gpu.uncertainty_j,
        gpu.profile or choose_profile(gpu.name, source, None),
        windows_s,
    )
    unrecorded = np.full(len(series.time_s), np.nan)
    status = np.column_stack([getattr(series, name, unrecorded) for name in COLUMNS])
    trace = Trace(
        uuid=gpu.uuid, name=gpu.name, status=StatusLog(series.time_s, status), earlier_idle=gpu.idle
    )
    figures = summary_of(trace, Correction(estimate)).figures
    return GpuSummary(gpu, figures)
