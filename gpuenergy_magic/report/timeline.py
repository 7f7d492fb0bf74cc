"""Charts of power over time: of a result with its phases, and of a repeat's runs and executions."""

import heapq
import math
from itertools import cycle, pairwise

import numpy as np

from ..arrays import Flags, Floats, running_total
from ..results.phases import Spans, spans_of
from ..results.result import GpuResult, Result, Series
from . import phrases, units
from .plots import COLOURS, LIMIT_COLOUR, NEUTRAL_INK, Band, Chart, Line, Panel, gpu_colours
from .result_view import is_blurred

NOTEBOOK_POINTS = 600
FILE_POINTS = 3000
_BAND_COLOURS = (COLOURS[2], COLOURS[1], COLOURS[3], COLOURS[5], COLOURS[4], *COLOURS[6:])
_MAX_BANDS = 200
_THINNEST_SHARE = 0.001
"""A phase with a smaller share of the time is too thin to see."""
_LEAST_PASSES = 10
_LOOP_STEPS = 100
"""A long loop's power is drawn in at most this many steps, each the mean of whole passes."""
_LIMIT = "Power limit"
_CURVE_POINTS = 400
_MOST_RUNS_NAMED = 30


def timeline(result: Result, *, raw: bool = False, max_points: int = FILE_POINTS) -> Chart:
    """Chart a result, with up to `max_points` for a GPU's power. `raw` adds the raw readings."""
    unit, unit_s = units.time_unit(result.duration_s, timeline=True)
    spans = spans_of(result.phases)
    in_loop = _in_long_loop(result, spans)
    bands = _bands(result, spans, in_loop, unit_s)
    averaged = in_loop.any() and not raw
    one_gpu = len(result.gpus) == 1
    power_points = max_points if one_gpu else max_points // 2

    def line(gpu: GpuResult, column: str, name: str, colour: str, dashed: bool = False) -> Line:
        points = power_points if column in ("corrected_w", "raw_w") else power_points // 4
        time_s, values = gpu.series.time_s, getattr(gpu.series, column)
        if averaged and column == "corrected_w" and len(time_s) > 1:
            time_s, values = _mean_of_passes(gpu.series, spans, in_loop)
        time_s, values = decimate(time_s, values, points)
        filled = one_gpu and column == "corrected_w" and not bands
        subject = "" if name in (gpu.known_as, _LIMIT) else gpu.known_as
        steps = column != "raw_w"
        return Line(time_s / unit_s, values, name, colour, dashed, filled, steps, subject)

    power, limits, clocks, utilisation = [], {}, [], []
    colours = gpu_colours([gpu.nvml_index for gpu in result.gpus])
    for gpu, colour in zip(result.gpus, colours, strict=True):
        power.append(line(gpu, "corrected_w", gpu.known_as, colour))
        if raw:
            power.append(
                line(gpu, "raw_w", "Raw readings", NEUTRAL_INK if one_gpu else colour, not one_gpu)
            )
        limit = line(gpu, "enforced_limit_w", _LIMIT, LIMIT_COLOUR, dashed=True)
        limits[limit.y.tobytes()] = limit  # boards with one limit share one line
        clocks.append(line(gpu, "sm_clock_mhz", gpu.known_as, colour))
        if one_gpu:
            clocks.append(line(gpu, "memory_clock_mhz", "Memory clock", NEUTRAL_INK, dashed=True))
        utilisation.append(line(gpu, "utilization_pct", gpu.known_as, colour))

    panels = [
        Panel("Mean power" if averaged else "Power", "W", _known([*power, *limits.values()])),
        Panel("Clock" if one_gpu else "SM", "MHz", _known(clocks), 64),
        Panel("Util.", "%", _known(utilisation), 54, top=100),
    ]
    return Chart(
        panels=panels[:1] + [panel for panel in panels[1:] if panel.lines],
        x_title=f"Time ({unit})",
        x_range=(0.0, result.duration_s / unit_s),
        bands=bands,
        simulated=result.simulated,
        description=f"GPU power against time. {phrases.energy_and_time(result)}.",
        below=_one_pass(result, spans, in_loop),
    )


def _known(lines: list[Line]) -> list[Line]:
    return [line for line in lines if not np.isnan(line.y).all()]


def _bands(result: Result, spans: Spans, in_loop: Flags, unit_s: float) -> list[Band]:
    """Return a band for each labelled phase that is wide enough to see, coloured by label."""
    named = np.array([bool(label) for label in spans.labels], bool)[spans.numbers]
    wide = spans.durations_s > _THINNEST_SHARE * result.duration_s
    visible = np.flatnonzero(named & wide & ~in_loop)
    visible = visible[np.argsort(-spans.durations_s[visible], kind="stable")[:_MAX_BANDS]]
    colours = _label_colours(spans)
    return [
        Band(start / unit_s, end / unit_s, spans.labels[number], colours[spans.labels[number]])
        for (start, end), number in sorted(
            zip(spans.windows_s[visible].tolist(), spans.numbers[visible].tolist(), strict=True)
        )
    ]


def _label_colours(spans: Spans) -> dict[str, str]:
    return dict(zip(filter(None, spans.labels), cycle(_BAND_COLOURS), strict=False))


def _in_long_loop(result: Result, spans: Spans) -> Flags:
    """Return which phases are short and often repeated, if there are too many such to draw."""
    repeated = np.bincount(spans.numbers)[spans.numbers] >= _LEAST_PASSES
    in_loop: Flags = repeated & (spans.durations_s < result.duration_s / _LOOP_STEPS)
    return in_loop if in_loop.sum() > _MAX_BANDS else np.zeros_like(in_loop)


def _mean_of_passes(series: Series, spans: Spans, in_loop: Flags) -> tuple[Floats, Floats]:
    """Return times and powers of the same energy, averaged over whole passes inside a loop."""
    time_s, power_w = series.time_s, series.corrected_w
    order = np.flatnonzero(in_loop)[np.argsort(spans.windows_s[in_loop, 0])]
    starts_s, ends_s = spans.windows_s[order].T
    latest = np.searchsorted(starts_s, time_s, "right") - 1
    step_s = time_s[-1] / _LOOP_STEPS
    kept = (latest < 0) | (time_s >= ends_s[latest]) | np.isnan(power_w)
    kept[1:] |= kept[:-1].copy()
    # Labels are numbered in order of first use, so a pass starts where the number does not rise.
    named = np.array([bool(label) for label in spans.labels])[spans.numbers[order]]
    passes_s = starts_s[named][np.diff(spans.numbers[order][named], prepend=len(spans.labels)) <= 0]
    passes_s = passes_s[np.unique(passes_s // step_s, return_index=True)[1]]
    edges_s = np.unique([*time_s[kept], *time_s[[0, -1]], *passes_s.clip(*time_s[[0, -1]])])
    mean_w = _mean_powers_w(series, edges_s)
    return edges_s, np.append(mean_w, mean_w[-1:])


def _mean_powers_w(series: Series, edges_s: Floats) -> Floats:
    """Return the mean power from each edge to the next. A step that touches a gap is NaN."""
    pieces_j = series.corrected_w[:-1] * np.diff(series.time_s)
    known_j = np.interp(edges_s, series.time_s, running_total(np.nan_to_num(pieces_j)))
    gaps = np.interp(edges_s, series.time_s, running_total(1.0 * np.isnan(pieces_j)))
    return np.where(np.diff(gaps) > 1e-9, np.nan, np.diff(known_j) / np.diff(edges_s))


def _one_pass(result: Result, spans: Spans, in_loop: Flags) -> Chart | None:
    """Chart a loop's labels in turn, each at its mean power for its mean time."""
    looped = {spans.labels[number] for number in np.unique(spans.numbers[in_loop])}
    usages = {
        label: usage
        for label, usage in result.by_label.items()
        if label and (usage.pooled or label in looped)
    }
    largest = heapq.nlargest(len(_BAND_COLOURS), usages, key=lambda one: usages[one].duration_s)
    shown = {label: usages[label] for label in spans.labels if label in largest}
    edges_s = running_total(np.array([one.duration_s / one.count for one in shown.values()]))
    unit, unit_s = units.time_unit(edges_s[-1])
    colours = _label_colours(spans)
    lines = [
        Line(edges_s[n : n + 2] / unit_s, np.full(2, mean_w), label, colours[label], filled=True)
        for n, (label, usage) in enumerate(shown.items())
        if (mean_w := usage.mean_power_w) and not is_blurred(usage.energy_j, usage.uncertainty_j)
    ]
    if not lines:
        return None
    panel = Panel("Power" if len(result.gpus) == 1 else "All GPUs", "W", lines, 110)
    return Chart([panel], f"One pass of the loop, averaged ({unit})", (0.0, edges_s[-1] / unit_s))


def decimate(time_s: Floats, values: Floats, max_points: int) -> tuple[Floats, Floats]:
    """Thin a series of steps to at most `max_points`, keeping every peak, trough and gap."""
    if len(values) > 2:
        unknown = np.isnan(values)
        changes = np.ones(len(values), bool)
        changes[1:-1] = (values[1:-1] != values[:-2]) & ~(unknown[1:-1] & unknown[:-2])
        time_s, values = time_s[changes], values[changes]
    if len(values) <= max_points:
        return time_s, values

    # Each slice of time keeps its lowest and highest value, and its last, which holds after it.
    unknown = np.isnan(values)
    slices = max((max_points - 1) // (4 if unknown.any() else 3), 1)
    bounds_s = np.linspace(time_s[0], time_s[-1], slices, endpoint=False)
    firsts = np.unique(np.searchsorted(time_s, bounds_s))
    lengths = np.diff(firsts, append=len(values))
    places = np.arange(len(values))
    kept = [places[:1], firsts + lengths - 1]
    lowest, highest = (np.repeat(f.reduceat(values, firsts), lengths) for f in (np.fmin, np.fmax))
    for wanted in (values == lowest, values == highest, unknown):
        kept.append(np.maximum.reduceat(places * wanted, firsts))
    chosen = np.unique(np.concatenate(kept))
    return time_s[chosen], values[chosen]


def runs_chart(runs: list[Result]) -> Chart:
    """Chart the power of runs one after another, without the pauses between them."""
    bounds_s = running_total(np.array([run.duration_s for run in runs]))
    unit, unit_s = units.time_unit(bounds_s[-1])
    bounds, times, powers_w, bands = bounds_s / unit_s, [], [], []
    for place, (run, (start, end)) in enumerate(zip(runs, pairwise(bounds), strict=True)):
        step_count = max(min(_reading_count(run), _CURVE_POINTS // len(runs)), 1)
        times += np.linspace(start, end, step_count, endpoint=False).tolist()
        powers_w += _total_powers_w(run, step_count).tolist()
        bands.append(Band(start, end, f"run {place + 1}", "none" if place % 2 else NEUTRAL_INK))
    line = Line(np.array([*times, end]), np.array([*powers_w, np.nan]), filled=True)
    return Chart(
        [Panel("Power", "W", [line], height_px=110)],
        x_title=f"Time in the runs ({unit})",
        x_range=(0.0, end),
        bands=bands if len(bands) <= _MOST_RUNS_NAMED else (),
        simulated=any(run.simulated for run in runs),
        description="Power through the runs",
    )


def one_execution(run: Result, executions: int) -> tuple[Floats, Floats]:
    """Return the times and powers of one execution, averaged over all those in a run."""
    step_count = min(max(_reading_count(run) // executions, 1), _CURVE_POINTS)
    row_count = executions if step_count > 1 else 1
    executions_w = _total_powers_w(run, step_count * row_count).reshape(row_count, step_count)
    time_s = np.linspace(0, run.duration_s / executions, step_count + 1)
    blur_s = max((gpu.profile.period_s for gpu in run.gpus if gpu.profile), default=0.0)
    blurred_steps = min(math.ceil(blur_s / time_s[1]), step_count // 2)
    return time_s, np.append(_mean_execution_w(executions_w, blurred_steps), 0.0)


def _mean_execution_w(executions_w: Floats, blurred_steps: int) -> Floats:
    """Return the mean of the rows, without the blur where one execution meets the next.

    Only the last execution has a sharp end, as the sensor correction knows where the run stopped.
    So the curve's end is taken from it, and the difference in energy moves to the curve's
    start. The curve stays within the powers that were seen, and keeps its area.
    """
    mean_w: Floats = executions_w.mean(axis=0)
    total_w, end = np.nansum(mean_w), slice(len(mean_w) - blurred_steps, None)
    moved_w = mean_w[end] - executions_w[-1, end]
    mean_w[end] -= moved_w
    mean_w[:blurred_steps] += moved_w[::-1]
    mean_w = mean_w.clip(np.fmin.reduce(executions_w, None), np.fmax.reduce(executions_w, None))
    return mean_w * float(total_w / (np.nansum(mean_w) or 1.0))


def _total_powers_w(run: Result, step_count: int) -> Floats:
    """Return the power of all GPUs together, in equal steps."""
    edges_s = np.linspace(0, run.duration_s, step_count + 1)
    known = [gpu.series for gpu in run.gpus if gpu.energy_j and len(gpu.series.time_s)]
    powers_w = [_mean_powers_w(series, edges_s) for series in known]
    return np.sum(powers_w, axis=0) if known else np.full(step_count, np.nan)


def _reading_count(run: Result) -> int:
    return max((len(gpu.series.time_s) - 1 for gpu in run.gpus), default=1)
