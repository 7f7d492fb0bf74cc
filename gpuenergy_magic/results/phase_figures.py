"""Works out the figures of each phase on one GPU, and of each label over all its phases."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Flags, Floats, Indices, integral_at, range_maxima, sums_by
from ..estimate.loop_design import Loops
from ..estimate.loop_fit import divide_loops
from ..estimate.status_log import StatusLog
from ..notices import WarningCode
from ..sensors.power_log import PowerLog
from .gpu_summary import (
    Figures,
    GpuSummary,
    energy_figures,
    figures_of,
    first_row,
    rows_of,
    status_figures,
)
from .overlaps import union
from .phases import PhaseLayout, Spans, spans_of
from .result import SAME_TIME_S, LabelUsage, Result, Series
from .usage import ADDING

MOST_LABELS = 10_000
OTHER_LABELS = "(other labels)"
"""The name for all the labels after the first `MOST_LABELS`."""
_COMPLETE_SHARE = 0.999
"""A phase of a loop is complete if this share of its time has readings."""
_MOST_LABELS_NAMED = 3


class LabelWarning(WarningCode):
    LOOP_IN_STEP = (
        "The labelled loop keeps step with the sensor, which so sees the same moments of every "
        "pass. The intervals are widened. Make a pass a little longer or shorter."
    )
    LABEL_UNSTEADY = (
        "The power of {labels} differs from one phase to the next, so the interval is widened. "
        "Give different work different labels."
    )
    LABELS_MERGED = 'by_label holds {most:,} labels. The other {others:,} are under "{name}".'


class PhaseFigures:
    """One GPU's figures for any phase, whether it is a single or in a loop."""

    def __init__(self, summary: GpuSummary, layout: PhaseLayout) -> None:
        self._layout = layout
        self.loops = LoopFigures(summary, layout, layout.loops) if layout.loops else None
        self.summary = self.loops.revised(summary) if self.loops else summary

    def at(self, rows: Indices) -> Figures:
        """Return the figures of some phases, given by their values in `PhaseLayout.rows`."""
        is_single = rows > 0
        figures = {name: self.summary.figures[name][rows.clip(min=0)] for name in ADDING}
        if self.loops and not is_single.all():
            for name, values in self.loops.at(-rows[~is_single]).items():
                figures[name][~is_single] = values
        return figures

    def label_energies(self) -> Figures:
        """Return the energy and the intervals of each label."""
        layout, figures = self._layout, self.summary.figures
        singles = _add_singles(layout.spans, layout.singles, figures, are_all=not self.loops)
        if not self.loops:
            return singles
        return add_energy_arrays([singles, self.loops.label_energies()])


class LoopFigures:
    """Divides one GPU's energy in the loops among their phases."""

    def __init__(self, summary: GpuSummary, layout: PhaseLayout, loops: Loops) -> None:
        gpu, rows = summary.gpu, slice(1 + len(layout.singles), None)
        self._gpu, self._layout, self._loops = gpu, layout, loops
        self._durations_s = loops.windows_s[:, 1] - loops.windows_s[:, 0]
        missing_s = _integrals(gpu.series, np.isnan(gpu.series.corrected_w) * 1.0, loops.windows_s)
        self._known_s = self._durations_s - missing_s
        self._known_s[self._known_s <= np.where(missing_s > 0, SAME_TIME_S, 0.0)] = 0.0
        self._complete = self._known_s >= _COMPLETE_SHARE * self._durations_s

        log, ceiling_w = PowerLog.empty(), gpu.trace.ceiling_w if gpu.trace else 0.0
        channels = gpu.trace.channels if gpu.trace else []
        if channel := next((one for one in channels if one.source == gpu.source), None):
            log = channel.updates()[0]
        loops_j = summary.figures["energy_j"][rows]
        idle_w = gpu.idle.power_w if gpu.idle else None
        self._fit = divide_loops(log, gpu.profile, loops, loops_j, self._known_s, ceiling_w, idle_w)

        total_j, half_j = np.nansum(loops_j), np.nansum(summary.figures["uncertainty_j"][rows])
        # Each phase inherits the relative interval of the energy that was divided.
        self._relative_uncertainty = float(half_j / total_j) if total_j else 0.0
        self._peak_w = float(summary.figures["peak_power_w"][0])
        if self._peak_w > 0:
            means_w = self._fit.energy_j / np.where(self._known_s > 0, self._known_s, np.nan)
            self._peak_w = float(np.fmax.reduce(means_w, initial=self._peak_w))

    def revised(self, summary: GpuSummary) -> GpuSummary:
        """Return the summary with the peak, the interval and the warnings that the loops show."""
        figures = {name: values.copy() for name, values in summary.figures.items()}
        notices, counter = list(summary.notices), summary.gpu.counter
        figures["peak_power_w"][0] = self._peak_w
        if self._fit.in_step:
            notices.append(LabelWarning.LOOP_IN_STEP())
            if not (counter and counter.weight):
                half_j = figures["uncertainty_j"][0]
                figures["uncertainty_j"][0] = math.hypot(half_j, self._fit.whole_j)
        is_unsteady = np.isin(self._layout.kind_of_label, np.flatnonzero(self._fit.unsteady))
        if len(numbers := np.flatnonzero(is_unsteady)[:_MOST_LABELS_NAMED]):
            labels = (self._layout.spans.labels[number] for number in numbers)
            names = (f'"{label}"' if label else "the unlabelled time" for label in labels)
            notices.append(LabelWarning.LABEL_UNSTEADY(labels=" and ".join(names)))
        return GpuSummary(replace(summary.gpu, **first_row(figures)), figures, notices)

    def at(self, places: Indices) -> Figures:
        """Return the figures of the phases at some places in the loops."""
        gpu, series, fit = self._gpu, self._gpu.series, self._fit
        windows_s, kinds = self._loops.windows_s[places], self._loops.kinds[places]
        energy_j, known_s = fit.energy_j[places], self._known_s[places]
        has_energy = ~np.isnan(energy_j)
        figures = energy_figures(energy_j, known_s, gpu.idle)
        mean_w = figures["mean_power_w"]
        half_j = np.hypot(fit.uncertainty_w, fit.single_w)[kinds] * known_s
        raw_j = _integrals(series, series.raw_w, windows_s)
        peak_w = range_maxima(series.corrected_w, *np.searchsorted(series.time_s, windows_s.T))
        # The readings within a brief phase show its neighbours more than the phase itself.
        is_brief = self._durations_s[places] < self._layout.brief_s
        peak_w = np.where(is_brief, mean_w, np.fmax(peak_w, mean_w))
        return figures | {
            **status_figures(gpu.trace.status if gpu.trace else StatusLog.empty(), windows_s),
            "uncertainty_j": np.hypot(half_j, self._relative_uncertainty * energy_j),
            "complete": 1.0 * (self._complete[places] & has_energy),
            "uncorrected_energy_j": np.where(has_energy, raw_j, np.nan),
            "peak_power_w": np.minimum(peak_w, self._peak_w),
        }

    def label_energies(self) -> Figures:
        """Return the energy and the intervals of each label's phases in the loops."""
        layout, spans, fit = self._layout, self._layout.spans, self._fit
        is_phase, size = layout.members >= 0, len(spans.labels)
        places = layout.members[is_phase]
        numbers, kinds = spans.numbers[places], layout.kind_of_label.clip(max=len(fit.single_w) - 1)
        energy_j = _known_sums(numbers, fit.energy_j[is_phase], size)
        time_s = sums_by(numbers, spans.durations_s[places], size)
        # Labels that were fitted with one power between them may each be far from that power.
        shares_power = np.bincount(kinds, time_s > 0)[kinds] > 1
        common_j = np.hypot(
            shares_power * fit.range_w * time_s, self._relative_uncertainty * energy_j
        )
        return {
            "energy_j": energy_j,
            "uncertainty_j": np.hypot(fit.uncertainty_w[kinds] * time_s, common_j),
            "systematic_j": np.hypot(fit.systematic_w[kinds] * time_s, common_j),
            "complete": 1.0 * (np.bincount(numbers, ~self._complete[is_phase], size) == 0),
        }

    def series(self) -> Series:
        """Return the GPU's series, rescaled so that each phase of the loops holds its energy."""
        series, windows_s = self._gpu.series, self._loops.windows_s
        if len(series.time_s) < 2:
            return series
        series = series.split_at(windows_s.ravel())
        time_s, power_w = series.time_s, series.corrected_w
        phases = (np.searchsorted(windows_s[:, 0], time_s + SAME_TIME_S) - 1).clip(min=0)
        inside = (windows_s[phases, 0] <= time_s + SAME_TIME_S) & (time_s < windows_s[phases, 1])
        # The sensor does not show the shape of a brief phase, so that is drawn flat.
        is_flat = inside & (self._durations_s < self._layout.brief_s)[phases] & ~np.isnan(power_w)
        shape = np.where(is_flat, 1.0, power_w)
        scales = self._fit.energy_j / np.maximum(_integrals(series, shape, windows_s), 1e-12)
        corrected_w = np.where(inside, shape * scales[phases], shape)
        corrected_w[-1] = corrected_w[-2]
        return replace(series, corrected_w=corrected_w)


def _integrals(series: Series, values: Floats, windows_s: Floats) -> Floats:
    """Integrate values that each hold until the series' next time. NaN counts as nothing."""
    first, last = integral_at(series.time_s, np.nan_to_num(values[:-1]), windows_s.T)
    integrals: Floats = last - first
    return integrals


def add_energy_arrays(
    parts: Sequence[Figures], groups: Indices | None = None, size: int = 0
) -> Figures:
    """Add up energies that are held in arrays, by the rule of `add_energies`.

    Row `n` of every part goes into row `groups[n]` of the sum, which has at least `size` rows. By
    default it goes into row `n`.
    """
    if groups is None:
        groups = np.arange(len(parts[0]["energy_j"]))
    groups = np.tile(groups, len(parts))
    names = [name for name in ("energy_j", "uncertainty_j", "systematic_j") if name in parts[0]]
    values = {name: np.concatenate([part[name] for part in parts]) for name in [*names, "complete"]}
    sums = {name: _known_sums(groups, values[name], size) for name in names}
    lacks_interval = (values["energy_j"] > 0) & np.isnan(values["uncertainty_j"])
    for name in names[1:]:
        sums[name][groups[lacks_interval]] = np.nan
    return sums | {"complete": 1.0 * (np.bincount(groups, values["complete"] != 1, size) == 0)}


def _known_sums(groups: Indices, values: Floats, size: int) -> Floats:
    """Return the sum of each group's known values, or NaN for a group that has none."""
    any_known = np.bincount(groups, ~np.isnan(values), size) > 0
    return np.where(any_known, sums_by(groups, np.nan_to_num(values), size), np.nan)


def by_label(
    layout: PhaseLayout, gpus: Sequence[PhaseFigures], peaks_w: Floats, lacking: bool
) -> dict[str, LabelUsage]:
    """Add up each label's phases and GPUs. `peaks_w` has the peak of each of the layout's windows.

    `lacking` says that a GPU is missing, so that no label is complete.
    """
    spans = layout.spans
    if not len(spans):
        return {}
    energies = [gpu.label_energies() for gpu in gpus]
    if lacking or not gpus:
        names = ("energy_j", "uncertainty_j", "systematic_j", "complete")
        energies.append(dict.fromkeys(names, np.full(len(spans.labels), np.nan)))
    pooled = np.zeros(len(spans.labels), bool)
    pooled[spans.numbers[layout.members[layout.members >= 0]]] = bool(gpus)
    usages = _label_usages(spans, energies, peaks_w[layout.rows.clip(min=0)], pooled)
    return _counted_once(usages, spans, [gpu.summary.gpu.series for gpu in gpus])


def by_label_of_phases(result: Result) -> dict[str, LabelUsage]:
    """Add up each label's phases, for a result that has only the figures of its phases."""
    if not result.phases:
        return {}
    spans, figures = spans_of(result.phases), figures_of([result, *result.phases])
    energies = _add_singles(spans, np.arange(len(spans)), figures, are_all=True)
    pooled = np.zeros(len(spans.labels), bool)
    usages = _label_usages(spans, [energies], figures["peak_power_w"][1:], pooled)
    return _counted_once(usages, spans, [gpu.series for gpu in result.gpus])


def _counted_once(
    usages: dict[str, LabelUsage], spans: Spans, series: Sequence[Series]
) -> dict[str, LabelUsage]:
    """Where windows of one label overlap, scale its sums so that each moment counts once."""
    windows_s = spans.windows_s
    if (windows_s[1:, 0] > windows_s[:-1, 1] - SAME_TIME_S).all():
        return usages

    def energy_j(windows_s: Floats) -> float:
        known = (one for one in series if len(one.time_s))
        return sum(float(_integrals(one, one.corrected_w, windows_s).sum()) for one in known)

    rows = spans.numbers.clip(max=MOST_LABELS)
    for row, (name, usage) in enumerate(list(usages.items())):
        if usage.count < 2:
            continue
        own_s = windows_s[rows == row]
        covered_s = union(map(tuple, own_s.tolist())).reshape(-1, 2)
        if (duration_s := float(np.diff(covered_s).sum())) < usage.duration_s - SAME_TIME_S:
            summed_j = energy_j(own_s)
            scale = energy_j(covered_s) / summed_j if summed_j else duration_s / usage.duration_s
            usages[name] = replace(
                usage,
                duration_s=duration_s,
                energy_j=usage.energy_j and usage.energy_j * scale,
                uncertainty_j=usage.uncertainty_j and usage.uncertainty_j * scale,
                systematic_j=usage.systematic_j and usage.systematic_j * scale,
                mean_power_w=usage.mean_power_w and (usage.energy_j or 0) * scale / duration_s,
            )
    return usages


def _add_singles(spans: Spans, places: Indices, figures: Figures, *, are_all: bool) -> Figures:
    """Add up, for each label, the phases at `places`, which were estimated one by one.

    `figures` has a row for the whole and then one for each of these phases. `are_all` says that
    there are no other phases.
    """
    numbers, size = spans.numbers[places], len(spans.labels)
    phases = {name: values[1 : 1 + len(places)] for name, values in figures.items()}
    sums = add_energy_arrays([phases], numbers, size)
    half_j = sums["uncertainty_j"]
    if are_all and math.isclose(np.nansum(sums["energy_j"]), figures["energy_j"][0]):
        # A label's energy is also the whole less the other labels, which may be better known.
        others_j = figures["uncertainty_j"][0] + np.nansum(half_j) - half_j
        is_repeated = np.bincount(numbers, minlength=size) > 1
        half_j = np.where(is_repeated, np.fmin(half_j, others_j), half_j)
    return sums | {"uncertainty_j": half_j, "systematic_j": half_j}


def _label_usages(
    spans: Spans, gpus: Sequence[Figures], phase_peaks_w: Floats, pooled: Flags
) -> dict[str, LabelUsage]:
    """Add each label's energy over the GPUs, and merge the labels after `MOST_LABELS` into one."""
    names = [*spans.labels[:MOST_LABELS], OTHER_LABELS][: len(spans.labels)]
    row_of_label = np.arange(len(spans.labels)).clip(max=MOST_LABELS)
    row_of_span, size = row_of_label[spans.numbers], len(names)
    figures: dict[str, Any] = add_energy_arrays(gpus, row_of_label, size)
    duration_s = sums_by(row_of_span, spans.durations_s, size)
    has_mean = (figures["complete"] == 1) & (duration_s > 0)
    is_pooled = np.bincount(row_of_label, pooled, size) > 0
    peak_w = np.full(size, np.nan)
    np.fmax.at(peak_w, row_of_span, phase_peaks_w)
    peak_w[is_pooled] = peak_w[MOST_LABELS:] = np.nan
    figures |= {
        "count": np.bincount(row_of_span, minlength=size),
        "duration_s": duration_s,
        "pooled": is_pooled,
        "mean_power_w": figures["energy_j"] / np.where(has_mean, duration_s, np.nan),
        "peak_power_w": peak_w,
    }
    return {name: LabelUsage(**row) for name, row in zip(names, rows_of(figures), strict=True)}
