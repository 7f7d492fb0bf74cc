"""The one way from traces to a result: each GPU's figures, their totals, and the phases."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..estimate.arrays import Floats, range_maxima
from ..estimate.fit_blocks import MAX_BLOCKS
from ..estimate.fit_options import FitOptions
from ..notices import Notice
from .gpu_summary import Figures, GpuSummary, rows_of, summarise_gpu
from .result import SAME_TIME_S, Phase, PhaseGpu, Result
from .trace import Span, Trace
from .usage import ADDING, Operation


def window_array(start_s: float, end_s: float, phases: Sequence[Span]) -> Floats:
    """A row of (start, end) for the whole, and then for each phase."""
    return np.array([(start_s, end_s), *(phase[1:] for phase in phases)], dtype=float)


def summarise(
    traces: Iterable[Trace],
    start_s: float,
    end_s: float,
    phases: Sequence[Span] = (),
    max_blocks: int = MAX_BLOCKS,
) -> Result:
    """Work out a result. Phases lie within the whole and may overlap.

    The result's times count from `start_s`.
    """
    windows_s = window_array(start_s, end_s, phases) - start_s
    options = FitOptions(max_blocks)
    gpus = [summarise_gpu(trace.counted_from(start_s), windows_s, options) for trace in traces]
    return combine(gpus, windows_s, [phase.label for phase in phases])


def combine(gpus: Sequence[GpuSummary], windows_s: Floats, labels: Sequence[str]) -> Result:
    """Add up the summaries of several GPUs. `labels` name all the windows but the first."""
    totals = rows_of(_add_over_gpus(gpus, windows_s)) if gpus else [{}] * len(windows_s)
    rows = [rows_of(one.figures) for one in gpus]
    phases = [
        Phase(
            **totals[number],
            label=label,
            start_s=start_s,
            end_s=end_s,
            gpus=[
                PhaseGpu(**own[number], uuid=one.gpu.uuid)
                for one, own in zip(gpus, rows, strict=True)
            ],
        )
        for number, (label, (start_s, end_s)) in enumerate(
            zip(labels, windows_s[1:].tolist(), strict=True), 1
        )
    ]
    return Result(
        **totals[0],
        duration_s=float(windows_s[0, 1]),
        notices=_notices(gpus),
        gpus=[one.gpu for one in gpus],
        phases=phases,
    )


def _notices(gpus: Sequence[GpuSummary]) -> list[Notice]:
    """Each warning once, naming the GPUs that it concerns unless that is all of them."""
    concerned: dict[str, tuple[Notice, dict[str, None]]] = {}
    for one in gpus:
        for notice in one.notices:
            # Figures that differ only past the digits shown would give the same line twice.
            concerned.setdefault(str(notice), (notice, {}))[1][one.gpu.known_as] = None
    return [
        notice if len(names) == len(gpus) else replace(notice, gpus=tuple(names))
        for notice, names in concerned.values()
    ]


def _add_over_gpus(gpus: Sequence[GpuSummary], windows_s: Floats) -> Figures:
    if len(gpus) == 1:
        return gpus[0].figures
    figures = {
        name: _reduce(adding.over_gpus, np.array([one.figures[name] for one in gpus]))
        for name, adding in ADDING.items()
    }
    figures["peak_power_w"] = np.fmax(figures["peak_power_w"], _peak_of_sum_w(gpus, windows_s))
    return figures


def _reduce(operation: Operation, values: Floats) -> Floats:
    """Combine the rows of an array."""
    known = (~np.isnan(values)).sum(axis=0)
    reduced: Floats
    match operation:
        case "sum":
            reduced = np.where(known, np.nansum(values, axis=0), np.nan)
        case "sum_of_all":
            reduced = values.sum(axis=0)
        case "mean":
            reduced = _reduce("sum", values) / np.maximum(known, 1)
        case "max":
            reduced = np.fmax.reduce(values)
        case "all":
            reduced = values.min(axis=0)
    return reduced


def _peak_of_sum_w(gpus: Sequence[GpuSummary], windows_s: Floats) -> Floats:
    series = [one.gpu.series for one in gpus if len(one.gpu.series.time_s)]
    if not series:
        return np.full(len(windows_s), np.nan)
    time_s = max((one.time_s for one in series), key=len)
    powers_w = np.array(
        [one.corrected_w[np.searchsorted(one.time_s, time_s, "right") - 1] for one in series]
    )
    first, stop = np.searchsorted(time_s, windows_s.T - SAME_TIME_S)
    return range_maxima(_reduce("sum", powers_w), first, stop)
