"""One board's figures for a stretch of up to a minute or so, from the samples and the counter."""

from dataclasses import dataclass, replace

import numpy as np
import numpy.ma  # or numpy would load it on first use, while the epilog waits

from gpuenergy_magic.engine.analysis import analyse
from gpuenergy_magic.engine.estimate.arrays import Floats
from gpuenergy_magic.engine.estimate.blocks import MAX_BLOCKS
from gpuenergy_magic.engine.estimate.counter import TICK_S, CounterCheck, CounterLog
from gpuenergy_magic.engine.estimate.idle import Idle
from gpuenergy_magic.engine.estimate.samples import PowerLog, PowerReducer
from gpuenergy_magic.engine.estimate.status import COLUMNS, StatusLog
from gpuenergy_magic.engine.result import GpuResult, Usage
from gpuenergy_magic.engine.sensor import SensorProfile
from gpuenergy_magic.engine.trace import Trace

from .readings import PACE, Readings

_STATUS_HOLDS_S = 5 * PACE.status_s
_COUNTER_REACH_S = 2.0
_GLANCE_POINTS = 121
_COUNTER_ERROR = 0.0014
"""Half a 95% interval between the counter and the integrated samples, over long runs."""
_YOUNG_COUNTER = "If the driver was reloaded while samples were missing, the energy is too low."


@dataclass(frozen=True)
class Stretch:
    usage: Usage
    idle_level: Idle | None
    warnings: list[str]
    time_s: Floats
    """From the stretch's start. There is one more of these than of the next two."""
    power_w: Floats
    idle: Floats
    """1 where the board was idle, 0 where it was not, and NaN where nobody looked."""
    unsampled_s: float
    watched_s: float
    """The time for which the status is known."""


def make_trace(readings: Readings, name: str, profile: SensorProfile | None) -> Trace:
    counters = np.array(readings.counters, float).reshape(-1, 3)
    # Each process counts the driver's restarts from 0.
    epochs = np.maximum.accumulate(counters[:, 2])
    return Trace(
        uuid=readings.uuid,
        name=name,
        source=readings.source,
        profile=profile,
        power=None if profile is None else _power_log(readings, profile),
        status=_status_log(readings),
        counter=CounterLog(counters[:, 0], counters[:, 1], epochs),
    )


def _power_log(readings: Readings, profile: SensorProfile) -> PowerLog:
    polled = readings.source != "buffer"
    reducer = PowerReducer(
        interval_s=max(profile.period_s, PACE.poll_s if polled else 0),
        update_s=profile.period_s if polled else None,
    )
    time_s, power_w = np.array(readings.powers, float).reshape(-1, 2).T
    # The hooks and the sampler read the same ring, so some samples come twice.
    fresh = np.diff(time_s, prepend=-np.inf) > 0.002
    reducer.add(time_s[fresh], power_w[fresh])
    return reducer.log()


def _status_log(readings: Readings) -> StatusLog:
    time_s = np.array([row[0] for row in readings.statuses], float)
    values = np.array([row[1] for row in readings.statuses], float).reshape(-1, len(COLUMNS))
    silent = np.flatnonzero(np.diff(time_s, append=np.inf) > _STATUS_HOLDS_S)
    return StatusLog(
        np.insert(time_s, silent + 1, time_s[silent] + PACE.status_s),
        np.insert(values, silent + 1, np.nan, axis=0),
    )


def measure(trace: Trace, start_s: float, end_s: float) -> Stretch:
    # A fit finds a jump in power at an edge, but a job's work starts and stops well inside its
    # hooks. So a quick sensor needs only its lag taken out, in less than half the time.
    slow = trace.profile is not None and trace.profile.slow
    result = analyse([trace], start_s, end_s, max_blocks=MAX_BLOCKS if slow else 0)
    gpu, warnings = result.gpus[0], result.warnings
    time_s, power_w = gpu.series.time_s, gpu.series.corrected_w[:-1]
    unsampled_s = _unsampled_s(trace.power, start_s, end_s)
    seen_whole = gpu.complete and trace.source == "buffer" and unsampled_s < PACE.drain_s
    if not seen_whole and (counted := _counted(trace, gpu, start_s, end_s)):
        energy_j, doubt_j = counted
        if gpu.energy_j and gpu.complete:
            power_w = power_w * energy_j / gpu.energy_j
        else:
            power_w = np.full(len(power_w), energy_j / (end_s - start_s))
        # What was said of the samples' doubts no longer holds.
        missing = "Power samples are missing, so the driver's energy counter gave the energy."
        warnings = [missing] if unsampled_s >= PACE.drain_s else []
        gpu = replace(gpu, energy_j=energy_j, uncertainty_j=doubt_j, complete=True)
    # Only a counter that holds more than the gap could have added proves that it ran throughout.
    most_j = (gpu.enforced_limit_w or np.inf) * unsampled_s
    if (
        gpu.complete
        and unsampled_s >= PACE.drain_s
        and trace.counter.energy_j.max(initial=0) <= most_j
    ):
        warnings = [*warnings, _YOUNG_COUNTER]

    watched = ~np.isnan(trace.status.values).all(axis=1)
    spans_s = np.diff(np.append(trace.status.time_s, np.inf).clip(start_s, end_s))
    return Stretch(
        gpu,
        gpu.idle,
        warnings,
        time_s,
        power_w,
        idle=_idle(trace, gpu.idle, start_s + time_s[:-1], power_w),
        unsampled_s=unsampled_s,
        watched_s=float(spans_s[watched].sum()),
    )


def glance(trace: Trace, start_s: float, end_s: float) -> Stretch:
    """The plain integral and nothing else, which is cheap enough to repeat while a job runs."""
    log, profile = trace.power, trace.profile
    unsampled_s = _unsampled_s(log, start_s, end_s)
    if log is None or profile is None or unsampled_s > min(PACE.drain_s, (end_s - start_s) / 2):
        return measure(trace, start_s, end_s)
    time_s = np.linspace(start_s, end_s, _GLANCE_POINTS)
    totals_j = np.interp(time_s, log.time_s, log.area_j)
    energy_j, peak_w = float(totals_j[-1] - totals_j[0]), float(log.peak_w.max())
    blind = profile.kind == "part_time" or trace.source != "buffer"
    doubt_j = peak_w * profile.settle_s + energy_j * (0.05 if blind else _COUNTER_ERROR)
    usage = Usage(energy_j=energy_j, uncertainty_j=doubt_j, uncorrected_energy_j=energy_j)
    power_w = np.diff(totals_j) / np.diff(time_s)
    idle = _idle(trace, None, time_s[:-1], power_w)
    return Stretch(usage, None, [], time_s - start_s, power_w, idle, unsampled_s, end_s - start_s)


def _unsampled_s(log: PowerLog | None, start_s: float, end_s: float) -> float:
    if log is None or not len(log.time_s):
        return end_s - start_s
    gaps_s = np.vstack([(-np.inf, log.time_s[0]), log.gaps_s(), (log.time_s[-1], np.inf)])
    return float(np.diff(gaps_s.clip(start_s, end_s)).sum())


def _counted(
    trace: Trace, gpu: GpuResult, start_s: float, end_s: float
) -> tuple[float, float] | None:
    """The counter's energy and its doubt, if they are better than the samples'."""
    counter, check = trace.counter, gpu.counter
    if len(counter.time_s) < 2 or trace.counter_scope != "gpu":
        return None
    if check and (check.restarted or not (check.agrees or _sampling_explains(gpu, check))):
        return None
    edges_s = np.array([start_s, end_s])
    first, last = np.abs(counter.time_s - edges_s[:, None]).argmin(axis=1)
    off_s = edges_s - counter.time_s[[first, last]]
    if first == last or np.abs(off_s).max() > _COUNTER_REACH_S or not counter.unbroken(first, last):
        return None
    risen_j = counter.energy_j[last] - counter.energy_j[first]
    mean_w = risen_j / (counter.time_s[last] - counter.time_s[first])
    known_w = gpu.series.corrected_w[~np.isnan(gpu.series.corrected_w)]
    if not risen_j or (len(known_w) and mean_w < known_w.min() / 2):
        return None  # it stood still, or restarted and passed its old value
    # A reading is half a tick old on average, so the power just before each edge makes it up.
    edges_w = np.full(2, mean_w)
    if trace.power is not None and len(known_w):
        before = (np.searchsorted(trace.power.time_s, edges_s) - 1).clip(min=0)
        edges_w = trace.power.power_w[before]
        edges_w[1] = known_w[-1] if gpu.complete else edges_w[1]
    energy_j = float(risen_j + np.diff(edges_w * (off_s + TICK_S / 2))[0])
    ticks_j = float(edges_w @ (TICK_S + np.abs(off_s)) / 2)
    doubt_j = ticks_j + _COUNTER_ERROR * energy_j
    if gpu.energy_j is None or not gpu.complete:
        return (energy_j, doubt_j) if energy_j >= (gpu.energy_j or 0) else None
    # A polled sensor misses much of a changing load, but it has no ticks to blur a steady one.
    steady = max(abs(gpu.energy_j - energy_j), gpu.uncertainty_j or 0) <= doubt_j
    return None if steady else (energy_j, doubt_j)


def _sampling_explains(gpu: GpuResult, check: CounterCheck) -> bool:
    """A few polls a second can be far off a restless load, with nothing wrong with the counter."""
    apart_j = abs(check.counter_j / check.sampled_j - 1) * (gpu.energy_j or 0)
    # The engine has widened its interval by the disagreement, which is taken out again here.
    return (
        gpu.source != "buffer" and (gpu.uncertainty_j or 0) ** 2 - apart_j**2 > (apart_j / 1.5) ** 2
    )


def _idle(trace: Trace, level: Idle | None, time_s: Floats, power_w: Floats) -> Floats:
    """Between a look that found work and one that found none, the power decides."""
    before = trace.status.at("utilization_pct", time_s)
    after = trace.status.at("utilization_pct", time_s + PACE.status_s)
    after = np.where(np.isnan(after), before, after)
    level = level or trace.earlier_idle
    if level is None:
        idle = (before == 0) & (after == 0)
    else:
        low = power_w < 1.25 * level.power_w + 5
        near = power_w < 2.5 * level.power_w + 10  # a CUDA context raises the idle level
        idle = np.where((before == 0) & (after == 0), near, low & ((before == 0) | (after == 0)))
    return np.where(np.isnan(before), np.nan, idle)
