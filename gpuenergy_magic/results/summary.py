"""Turns traces into a result: each GPU's figures, their totals, and the phases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Floats, Indices, range_maxima, rows_at
from ..estimate.step_fit import MAX_BLOCKS, FitOptions
from ..notices import Notice, group
from .gpu_summary import Figures, GpuSummary, first_row, rows_of, summarise_gpu
from .phase_figures import (
    MOST_LABELS,
    OTHER_LABELS,
    LabelWarning,
    PhaseFigures,
    add_energy_arrays,
    by_label,
)
from .phases import MOST_DETAILED, PhaseLayout, PhaseList, Spans
from .result import SAME_TIME_S, Phase, PhaseGpu, Result
from .trace import Span, Trace
from .usage import ADDING, Operation

_MOST_AT_ONCE = 200
"""Up to this many phases are worked out with the result. More are worked out when asked for."""


def summarise(
    traces: Iterable[Trace],
    start_s: float,
    end_s: float,
    phases: Iterable[Span] = (),
    max_blocks: int = MAX_BLOCKS,
) -> Result:
    """Work out a result. Phases lie within the whole and may overlap.

    The result's times count from `start_s`.
    """
    traces, spans = list(traces), Spans.of(phases)
    profiles = [one.channels[0].profile for one in traces if one.channels and max_blocks]
    layout = PhaseLayout(
        end_s - start_s, replace(spans, windows_s=spans.windows_s - start_s), profiles
    )
    options = FitOptions(max_blocks)
    gpus = [summarise_gpu(one.counted_from(start_s), layout.windows_s, options) for one in traces]
    return add_gpus(gpus, layout)


def add_gpus(gpus: Sequence[GpuSummary], layout: PhaseLayout, *, lacking: bool = False) -> Result:
    """Add up several GPUs' summaries of a layout's windows, and divide up its loops.

    `lacking` says that another GPU should have been among them.
    """
    each = [PhaseFigures(one, layout) for one in gpus]
    gpus = [one.summary for one in each]
    totals = _add_over_gpus([one.figures for one in gpus], len(layout.windows_s), lacking)
    if len(gpus) > 1:
        # Each GPU's peak is as high as its readings support, so their sum bounds the joint peak.
        most_w = _reduce("sum", np.array([one.figures["peak_power_w"] for one in gpus]))
        together_w = np.minimum(_peak_of_sum_w(gpus, layout.windows_s), most_w)
        totals["peak_power_w"] = np.fmax(totals["peak_power_w"], together_w)
    maker = _PhaseMaker(layout, each, totals["peak_power_w"], lacking)
    phases = PhaseList.of(layout.spans, maker.totals, maker.phases)
    results = [one.gpu for one in gpus]
    for place, one in enumerate(each):
        if one.loops and len(phases) <= MOST_DETAILED:
            results[place] = replace(results[place], series=one.loops.series())
    return Result(
        **first_row(totals),
        duration_s=float(layout.windows_s[0, 1]),
        notices=_notices(gpus, len(layout.spans.labels)),
        gpus=results,
        by_label=by_label(layout, each, totals["peak_power_w"], lacking),
        phases=phases if len(phases) > _MOST_AT_ONCE else list(phases),
    )


@dataclass(frozen=True)
class _PhaseMaker:
    """Works out the phases at some places among the spans."""

    layout: PhaseLayout
    gpus: Sequence[PhaseFigures]
    peaks_w: Floats
    """The peak of each of the layout's windows, over all the GPUs."""
    lacking: bool

    def totals(self, places: Indices) -> Figures:
        rows = self.layout.rows[places]
        return self._added([gpu.at(rows) for gpu in self.gpus], rows)

    def _added(self, gpus: Sequence[Figures], rows: Indices) -> Figures:
        totals = _add_over_gpus(gpus, len(rows), self.lacking)
        in_loop_w = np.fmax(totals["peak_power_w"], totals["mean_power_w"])
        in_loop_w = np.minimum(in_loop_w, self.peaks_w[0])
        totals["peak_power_w"] = np.where(rows > 0, self.peaks_w[rows.clip(min=0)], in_loop_w)
        return totals

    def phases(self, places: Indices) -> list[Phase]:
        spans, rows = self.layout.spans, self.layout.rows[places]
        chosen = Spans(spans.labels, spans.numbers[places], spans.windows_s[places])
        figures = [gpu.at(rows) for gpu in self.gpus]
        per_gpu = [
            [PhaseGpu(**row, uuid=gpu.summary.gpu.uuid) for row in rows_of(own)]
            for gpu, own in zip(self.gpus, figures, strict=True)
        ]
        totals = rows_of(self._added(figures, rows))
        return [
            Phase(**total, **span._asdict(), gpus=gpus)
            for span, total, *gpus in zip(chosen, totals, *per_gpu, strict=True)
        ]


def _notices(gpus: Sequence[GpuSummary], label_count: int) -> list[Notice]:
    """Return each warning once. It names the GPUs that it concerns, unless it concerns all."""
    found = group((one.gpu.known_as, notice) for one in gpus for notice in one.notices)
    notices = [
        notice if len(names) == len(gpus) else replace(notice, gpus=tuple(names))
        for notice, names in found
    ]
    if (others := label_count - MOST_LABELS) > 0:
        merged = LabelWarning.LABELS_MERGED(most=MOST_LABELS, others=others, name=OTHER_LABELS)
        notices.append(merged)
    return notices


def _add_over_gpus(gpus: Sequence[Figures], length: int, lacking: bool) -> Figures:
    if not gpus:
        totals = {name: np.full(length, np.nan) for name in ADDING}
    elif len(gpus) == 1:
        totals = dict(gpus[0])
    else:
        totals = {
            name: _reduce(adding.over_gpus, np.array([figures[name] for figures in gpus]))
            for name, adding in ADDING.items()
        }
        totals |= add_energy_arrays(gpus)
    if lacking or not gpus:
        totals["complete"] = np.zeros(length)
    return totals


def _reduce(operation: Operation, values: Floats) -> Floats:
    """Combine the rows of an array into one row. NaN is unknown."""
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
    """Return each window's peak of the GPUs' power added together."""
    series = [one.gpu.series for one in gpus if len(one.gpu.series.time_s)]
    if not series:
        return np.full(len(windows_s), np.nan)
    time_s = max((one.time_s for one in series), key=len)
    powers_w = np.array([one.corrected_w[rows_at(one.time_s, time_s)] for one in series])
    first, stop = np.searchsorted(time_s, windows_s.T - SAME_TIME_S)
    return range_maxima(_reduce("sum", powers_w), first, stop)
