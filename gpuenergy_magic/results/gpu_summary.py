"""Turns one GPU's trace into its figures for each window, and the warnings about them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..arrays import Z95, Floats, range_maxima, running_total
from ..estimate.correction import Channel, Correction, correct
from ..estimate.counter import CounterLog
from ..estimate.power_estimate import Estimate, estimate_from_series
from ..estimate.status_log import COLUMNS, Idle, StatusLog, find_idle
from ..estimate.step_fit import FitOptions
from ..notices import Notice, WarningCode
from .result import GpuResult, Series
from .trace import Trace
from .usage import ADDING, EnergySource, PowerLimit, Usage, limit_history

Figures = dict[str, Floats]
"""For each field of `Usage`, its value in each window. NaN is unknown."""

NEGLIGIBLE_S = 1e-5
"""A window is complete if it lacks readings for less than this time."""
WIDE_SHARE = 0.05
"""An unknown sensor gets a warning if the interval is more than this share of the energy."""
_FIRST_LOOK_S = 0.1
"""A sampler's first reading comes within this time of a window's start."""
_POLLED_LAG_S = 0.6
"""Polled readings show a change in power within this time."""
_MEMORY_LAG_S = 0.6
"""The memory's power is a mean over 1 s. A reading describes the moment about this long ago."""
_LEAST_MEMORY_S = 2.0
"""A mean over 1 s says little about a window that is shorter than this."""
_SAME_PEAK = 1.001
"""A peak may be this many times the whole's, through rounding."""
_MAX_LOSSES = 3
_MAX_LISTED_CHANGES = 4
_POWER_WORDS = {"power_w": "power of {:.6g} W", "counter_j": "an energy count of {:.6g} J"}
_STATUS_WORDS = {
    "graphics_clock_mhz": "a graphics clock of {:.6g} MHz",
    "sm_clock_mhz": "an SM clock of {:.6g} MHz",
    "memory_clock_mhz": "a memory clock of {:.6g} MHz",
    "temperature_c": "a temperature of {:.6g} °C",
    "utilization_pct": "utilisation of {:.6g}%",
    "memory_mib": "{:.6g} MiB of memory in use",
    "enforced_limit_w": "a power limit of {:.6g} W",
}


class GpuWarning(WarningCode):
    GPU_LOST = "The GPU stopped answering at {time_s:.1f} s. {reason}"
    NO_POWER = "{name} reports no power, so its energy is unknown."
    NO_READINGS = "No power readings arrived, so the energy is unknown."
    IMPOSSIBLE_POWER = (
        "The driver gave readings that this GPU cannot have had, such as {examples}. They were "
        "left out of the energy."
    )
    IMPOSSIBLE_STATUS = "Impossible readings were left out, such as {examples}."
    GAP = (
        "There is a gap in the power readings: {missing_s:.2f} s in all, first at {first_s:.2f} s. "
        "That energy is unknown and is not in the total."
    )
    GAP_BRIDGED = (
        "There is a gap of {bridged_s:.2f} s in the power readings. The driver's energy counter "
        "gave the energy for that time."
    )
    COUNTER_ONLY = "There are no power readings, so the driver's energy counter gave the energy."
    COUNTER_YOUNG = "If the driver was reloaded while samples were missing, the energy is too low."
    COUNTER_RESTARTED = "The driver's energy counter restarted, so the samples alone were used."
    COUNTER_DISAGREES = (
        "The driver's energy counter gives {counter_j:.1f} J where the power samples give "
        "{sampled_j:.1f} J, over the measurement and a moment around it. The samples were used, "
        "and the interval covers the difference."
    )
    PART_TIME = (
        "This sensor watches only part of every {period_ms:.0f} ms, by its profile, "
        "and the load changes quickly, so the interval is wide. A longer run narrows it, "
        "as do repeats with pauses of varying length."
    )
    PROFILE_OVERRULED = (
        'The readings change too {pace} for the profile "{name}", so they were taken as a '
        "{model} instead."
    )
    UNKNOWN_SENSOR = (
        "This card's sensor is not known, and no clear step in power showed it, so a cautious "
        "profile and a wider interval were used. `gpuenergy calibrate` measures it."
    )
    LIMIT_CHANGED = "The power limit changed during the measurement, from {steps}."


@dataclass(frozen=True)
class GpuSummary:
    gpu: GpuResult
    """The figures of the first window, which is the whole measurement."""
    figures: Figures
    notices: Sequence[Notice] = ()

    @classmethod
    def of(cls, gpu: GpuResult) -> "GpuSummary":
        """Return the summary of a GPU whose only window is the whole."""
        return cls(gpu, figures_of([gpu]))


def summarise_gpu(trace: Trace, windows_s: Floats, options: FitOptions) -> GpuSummary:
    """Work out the figures of windows, given as rows of (start, end). Row 0 is the whole."""
    return summary_of(trace, correct_trace(trace, windows_s, options))


def summarise_series(gpu: GpuResult, windows_s: Floats) -> GpuSummary:
    """Work out the figures of windows from a series, for a GPU with no trace, as in a run log."""
    series = gpu.series
    estimate = estimate_from_series(
        series.time_s,
        series.raw_w,
        series.corrected_w,
        np.nan if gpu.uncertainty_j is None else gpu.uncertainty_j,
        gpu.profile,
        windows_s,
    )
    unrecorded = np.full(len(series.time_s), np.nan)
    status = np.column_stack([getattr(series, name, unrecorded) for name in COLUMNS])
    trace = Trace(
        uuid=gpu.uuid, name=gpu.name, status=StatusLog(series.time_s, status), earlier_idle=gpu.idle
    )
    return GpuSummary(gpu, summary_of(trace, Correction(estimate)).figures)


def correct_trace(trace: Trace, windows_s: Floats, options: FitOptions) -> Correction:
    """Run the estimator on a trace."""
    counter = trace.counter if trace.counter_scope == "gpu" else CounterLog.empty()
    ceiling_w, options = trace.ceiling_w, replace(options, other_edges=trace.other_edges)
    found = correct(trace.channels, counter, trace.status, windows_s, ceiling_w, options)
    if not trace.stand_ins or found.channel is None or found.channel.source != "buffer":
        return found
    # Polled readings filled gaps in the buffer, so this channel mixes two sensors with different
    # lags. The polled sensor alone may do better.
    uncertainty_j = np.hypot(found.estimate.systematic_j, _stand_in_uncertainty_j(trace, windows_s))
    found = replace(found, estimate=replace(found.estimate, systematic_j=uncertainty_j))
    polled = [one for one in trace.channels[1:] if _covers(one, *windows_s[0])]
    other = correct(polled, counter, trace.status, windows_s, ceiling_w, options)
    # A single sensor loses no energy, so blame any difference between the two on the mixture.
    apart_j = abs(other.estimate.energy_j[0] - found.estimate.energy_j[0])
    narrower = other.estimate.uncertainty_j[0] < found.estimate.uncertainty_j[0] + Z95 * apart_j
    return other if polled and narrower else found


def _stand_in_uncertainty_j(trace: Trace, windows_s: Floats) -> Floats:
    time_s, uncertainty_j = np.array(sorted(trace.stand_ins)).T
    first, stop = np.searchsorted(time_s, windows_s.T + np.array([[0.0], [_POLLED_LAG_S]]))
    totals_j = running_total(uncertainty_j)
    within_j: Floats = totals_j[stop] - totals_j[first]
    return within_j


def _covers(channel: Channel, start_s: float, end_s: float) -> bool:
    """Return whether a channel has readings for the whole window, with no gap."""
    time_s, profile = channel.power.time_s, channel.profile
    if not len(time_s) or len(channel.power.gaps_s()):
        return False
    return bool(time_s[0] <= start_s + _FIRST_LOOK_S and time_s[-1] >= end_s + profile.mean_lag_s)


def summary_of(trace: Trace, correction: Correction) -> GpuSummary:
    """Return the figures that follow from a trace's corrected power and its status."""
    estimate, channel = correction.estimate, correction.channel
    start_s, end_s = estimate.windows_s[0]
    idle, peak_w = None, estimate.peak_w
    if channel is not None and correction.profile is not None:
        idle = find_idle(channel.power, trace.status, correction.profile, start_s, end_s)
        # The fitted curve may pass below the highest reading.
        read_w = _highest_readings_w(channel, correction.profile.settle_s, estimate.windows_s)
        peak_w = np.where(estimate.has_energy, np.fmax(peak_w, read_w), np.nan)
    # A brief phase's mean power can be far off. Above the whole's peak, no reading supports it.
    peak_w[peak_w > _SAME_PEAK * peak_w[0]] = np.nan
    if idle is None and trace.earlier_idle is not None:
        idle = replace(trace.earlier_idle, seen="earlier")
    missing_s = np.diff(estimate.windows_s)[:, 0] - estimate.known_s
    figures: Figures = {
        **energy_figures(estimate.energy_j, estimate.known_s, idle),
        **status_figures(trace.status, estimate.windows_s),
        "uncertainty_j": estimate.uncertainty_j,
        "complete": ((missing_s < NEGLIGIBLE_S) & estimate.has_energy).astype(float),
        "uncorrected_energy_j": estimate.uncorrected_j,
        "peak_power_w": peak_w,
    }
    limit = _power_limit(trace, start_s, end_s)
    named = channel or next(iter(trace.channels), None)
    source: EnergySource | None = named.source if named else None
    if channel is None and estimate.bridged_s:
        source, named = "counter", None
    gpu = GpuResult(
        **first_row(figures),
        uuid=trace.uuid,
        name=trace.name,
        nvml_index=trace.nvml_index,
        source=source,
        profile=correction.profile or (named.profile if named else None),
        idle=idle,
        power_limit_w=limit,
        shared=trace.shared,
        counter=correction.check,
        counter_scope=trace.counter_scope,
        series=_series(estimate if channel else estimate.split_at(trace.status.time_s), trace),
        trace=trace,
    )
    return GpuSummary(gpu, figures, list(_warnings(trace, correction, limit)))


def _highest_readings_w(channel: Channel, settle_s: float, windows_s: Floats) -> Floats:
    """Return each window's highest reading, ignoring those that still reflect earlier power."""
    log, (start_s, end_s) = channel.power, windows_s.T
    first = np.searchsorted(log.time_s, start_s + settle_s) + log.thinned
    first[np.searchsorted(log.time_s, start_s) == 0] = 0
    stop = np.searchsorted(log.time_s, end_s, "right")
    return np.where(first < stop, range_maxima(log.peak_w, np.minimum(first, stop), stop), np.nan)


def rows_of(figures: Figures) -> list[dict[str, Any]]:
    """Return the arguments of a `Usage` for each window, with None for NaN."""
    columns = (
        np.where(np.isnan(array), np.array(None), array).tolist() for array in figures.values()
    )
    rows = [dict(zip(figures, values, strict=True)) for values in zip(*columns, strict=True)]
    for row in rows:
        row["complete"] = bool(row["complete"])
    return rows


def first_row(figures: Figures) -> dict[str, Any]:
    """Return the arguments of a `Usage` for the first window, which is the whole."""
    return rows_of({name: values[:1] for name, values in figures.items()})[0]


def figures_of(usages: Sequence[Usage]) -> Figures:
    """Return the figures of some usages as arrays. This is the reverse of `rows_of`."""
    return {name: np.array([getattr(one, name) for one in usages], float) for name in ADDING}


def energy_figures(energy_j: Floats, known_s: Floats, idle: Idle | None) -> Figures:
    """Return the figures that follow from each window's energy and its time with readings."""
    idle_j = (idle.power_w if idle else np.nan) * known_s
    return {
        "energy_j": energy_j,
        "above_idle_energy_j": np.maximum(energy_j - idle_j, 0),
        "mean_power_w": energy_j / np.where(known_s > 0, known_s, np.nan),
    }


def status_figures(status: StatusLog, windows_s: Floats) -> Figures:
    """Return each window's clocks, temperature and other figures of the status."""
    figures, watched_s = {}, status.watched_s(windows_s)
    for name in COLUMNS:
        if name in ADDING:
            figures[name] = status.means(name, windows_s).round(3)
        elif f"peak_{name}" in ADDING:
            figures[f"peak_{name}"] = status.peaks(name, windows_s)
        elif f"{name}_s" in ADDING:
            figures[f"{name}_s"] = status.means(name, windows_s) * watched_s
    memory_w = status.means("memory_power_w", windows_s + _MEMORY_LAG_S)
    long_enough = watched_s >= _LEAST_MEMORY_S
    return figures | {"memory_energy_j": np.where(long_enough, memory_w * watched_s, np.nan)}


def _series(estimate: Estimate, trace: Trace) -> Series:
    time_s, corrected_w = estimate.nodes_s, estimate.corrected_w
    names = [name for name in COLUMNS if name in Series.__annotations__]
    return Series(
        time_s=time_s - time_s[0],
        raw_w=estimate.raw_w,
        is_reading=np.isin(time_s, estimate.read_s).astype(float),
        corrected_w=np.append(corrected_w, corrected_w[-1] if len(corrected_w) else np.nan),
        **{name: trace.status.at(name, time_s) for name in names},
    )


def _power_limit(trace: Trace, start_s: float, end_s: float) -> PowerLimit:
    at_start = sum(time_s <= min(start_s + _FIRST_LOOK_S, end_s) for time_s, _ in trace.limits)
    states = trace.limits[max(at_start - 1, 0) :]
    later = (one for one in states[1:] if one[0] <= end_s)
    return limit_history(None, [*states[:1], *later]) or PowerLimit()


def _warnings(trace: Trace, correction: Correction, limit: PowerLimit) -> Iterator[Notice]:
    """Yield the warnings about one GPU's figures. Times are on the trace's clock."""
    start_s = correction.estimate.windows_s[0, 0]

    def impossible(words: dict[str, str]) -> str:
        found = (one for one in trace.set_aside if one.last_s >= start_s and one.quantity in words)
        return " and ".join(words[one.quantity].format(one.example) for one in found)

    losses = [loss for loss in trace.losses if loss[0] >= start_s][:_MAX_LOSSES]
    for time_s, reason in losses:
        yield GpuWarning.GPU_LOST(time_s=time_s, reason=reason)
    if impossible_power := impossible(_POWER_WORDS):
        yield GpuWarning.IMPOSSIBLE_POWER(examples=impossible_power)
    if correction.estimate.has_energy[0]:
        yield from _estimate_warnings(trace, correction)
    elif trace.losses and not losses and np.isnan(trace.status.values).all():  # lost earlier
        yield GpuWarning.GPU_LOST(time_s=start_s, reason=trace.losses[-1][1])
    elif not trace.channels:
        yield GpuWarning.NO_POWER(name=trace.name)
    elif not (losses or impossible_power):
        yield GpuWarning.NO_READINGS()
    if impossible_status := impossible(_STATUS_WORDS):
        yield GpuWarning.IMPOSSIBLE_STATUS(examples=impossible_status)
    if listed := limit.changes[:_MAX_LISTED_CHANGES]:
        limits_w = [limit.start, *(change.enforced_w for change in listed)]
        steps = " to ".join("unknown" if watts is None else f"{watts:g} W" for watts in limits_w)
        more = len(limit.changes) - len(listed)
        yield GpuWarning.LIMIT_CHANGED(steps=f"{steps}, and {more} more times" if more else steps)


def _estimate_warnings(trace: Trace, correction: Correction) -> Iterator[Notice]:
    """Yield the warnings about a known energy: its gaps, the counter, and the sensor's profile."""
    estimate, check, channel = correction.estimate, correction.check, correction.channel
    start_s, end_s = estimate.windows_s[0]
    if (missing_s := end_s - start_s - float(estimate.known_s[0])) >= NEGLIGIBLE_S:
        first_s = float(estimate.nodes_s[np.isnan(estimate.corrected_w).argmax()])
        yield GpuWarning.GAP(missing_s=missing_s, first_s=first_s)
    if gap_s := estimate.bridged_s:
        yield GpuWarning.GAP_BRIDGED(bridged_s=gap_s) if channel else GpuWarning.COUNTER_ONLY()
        # A counter this low may have restarted from zero during the gap.
        limit_w = max((state.enforced_w or 0.0 for _, state in trace.limits), default=0.0)
        if trace.counter.energy_j.max() <= limit_w * gap_s:
            yield GpuWarning.COUNTER_YOUNG()
    if check and check.restarted:
        yield GpuWarning.COUNTER_RESTARTED()
    if check and not check.agrees:
        yield GpuWarning.COUNTER_DISAGREES(counter_j=check.counter_j, sampled_j=check.sampled_j)
    if channel is None or (used := correction.profile) is None:
        return
    if correction.overruled:
        assumed = channel.profile
        pace = "quickly" if used.mean_lag_s < assumed.mean_lag_s else "slowly"
        yield GpuWarning.PROFILE_OVERRULED(pace=pace, name=assumed.name, model=used.short_name)
    if estimate.restless and not used.cautious:
        yield GpuWarning.PART_TIME(period_ms=used.period_s * 1e3)
    if used.cautious and estimate.uncertainty_j[0] > WIDE_SHARE * estimate.energy_j[0]:
        yield GpuWarning.UNKNOWN_SENSOR()
