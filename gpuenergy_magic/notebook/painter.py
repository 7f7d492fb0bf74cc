"""Turning running totals into frames for a live plot. It runs in the follower."""

import math
import time
from dataclasses import replace

import msgspec
import numpy as np

from ..recording.follower_messages import Frame, Plot
from ..recording.running_boards import RunningBoards
from ..report import phrases, units
from ..report.model import Report
from ..report.plots import Chart
from ..report.renderers import html, plotly, text
from ..report.timeline import NOTEBOOK_POINTS, timeline
from ..results.phases import phases_between
from ..results.result import Phase, Result, Series

_SLOWEST_S = 5.0
"""The longest time between two frames."""
_SHARE_OF_A_CORE = 0.1
"""Frames are spaced so that drawing uses about this much CPU."""
_STALE_S = 3.0
"""An older reading is not shown as the present power."""
_STEPS_ACROSS = 400
"""A new frame waits until the plot has moved by 1/400 of its width."""
_MOST_ROWS = 4000


class Painter:
    """Draws the frames of one live plot."""

    def __init__(self, job: Plot) -> None:
        self._running = RunningBoards(job.address)
        self._series: dict[str, Series] = {}
        self._due_s, self._cost_s, self._peak_w = -math.inf, 0.0, 0.0

    def answer(self, job: Plot, now_s: float) -> Frame | None:
        """Return a new frame, if one is due."""
        if now_s < self._due_s:
            return None
        began_s = time.process_time()
        if (result := self.so_far(job, now_s)) is None:
            return None
        frame = _frame(job, result, now_s - job.address.start_s - self._running.until_s)
        # The first frame pays for imports, so the cheaper of the last two sets the pace.
        earlier_s, self._cost_s = self._cost_s, time.process_time() - began_s
        cost_s, span_s = min(earlier_s, self._cost_s), job.rolling_s or result.duration_s
        self._due_s = now_s + min(
            max(cost_s / _SHARE_OF_A_CORE, span_s / _STEPS_ACROSS), _SLOWEST_S
        )
        return frame

    def so_far(self, job: Plot, now_s: float) -> Result | None:
        """Return the result so far. With `job.rolling_s`, its series cover only that long."""
        running, boards = self._running, self._running.counted()
        running.advance(boards, now_s)
        if not running.until_s:
            return None
        from_s = max(running.until_s - (job.rolling_s or math.inf), 0.0)
        result, gpus = running.result(boards), []
        for board, gpu in zip(boards, result.gpus, strict=True):
            series = self._series.get(board.uuid, board.recent_series[0])
            for newer in board.recent_series:
                series = _continued(series, newer)
            series = self._series[board.uuid] = _thinned(series.between(from_s, math.inf))
            shown = replace(series, time_s=series.time_s - from_s)
            gpus.append(replace(gpu, series=shown))
        start_s, duration_s = job.address.start_s, running.until_s - from_s
        labels = [(time_s - start_s, label) for time_s, label in job.labels]
        spans = phases_between(labels, 0.0, duration_s)
        self._peak_w = max(self._peak_w, result.peak_power_w or 0.0)
        return replace(
            result,
            duration_s=duration_s,
            peak_power_w=self._peak_w or None,
            simulated=job.address.simulated,
            gpus=gpus,
            phases=[Phase(label=one.label, start_s=one.start_s, end_s=one.end_s) for one in spans],
        )


def _continued(series: Series, newer: Series) -> Series:
    """Return `series` continued by `newer`, which replaces any rows that they share."""
    kept, more = series.time_s < newer.time_s[0], newer.columns()
    return Series(**{n: np.append(column[kept], more[n]) for n, column in series.columns().items()})


def _thinned(series: Series) -> Series:
    """Return a series with the same energy in at most `_MOST_ROWS` rows."""
    time_s = series.time_s
    if len(time_s) <= _MOST_ROWS:
        return series
    rows = np.unique(np.searchsorted(time_s, np.linspace(time_s[0], time_s[-1], _MOST_ROWS // 2)))
    time_s, energy_j, known_s = series.running_totals()[:, rows]
    columns = {name: column[rows] for name, column in series.columns().items()}
    del columns["time_s"], columns["corrected_w"]
    return Series.of_energy(time_s, energy_j, time_s - known_s, **columns)


def _frame(job: Plot, result: Result, age_s: float) -> Frame:
    power = _power(result, age_s, "now")
    chart = timeline(result, raw=job.raw, max_points=NOTEBOOK_POINTS)
    energy = units.energy(result.energy_j, complete=result.complete)
    if job.rolling_s:
        chart = _ending_now(chart, result, job.rolling_s)
        lead, context = power, _present_state(result)
        lasting = _power(result, age_s, time.strftime("at %H:%M:%S %Z"))
    else:
        lead = f"{energy} so far, in {units.duration(result.duration_s)}"
        context = [power, f"peak {units.quantity(result.peak_power_w, 'W')}"]
        lasting = f"{energy} in the first {units.duration(result.duration_s)}"
    report = Report(label=job.title, simulated=result.simulated, lead=lead)
    line = text.render(
        replace(report, lead=lasting, context=[part for part in context if part != power])
    )
    report = replace(report, context=[*context, phrases.hardware(result.gpus)])
    drawing = {
        "html": html.fragment(report),
        "line": line,
        "figure": plotly.packed(chart),
        "unit_s": 1.0 if job.rolling_s else result.duration_s / chart.x_range[1],
    }
    return Frame(line, msgspec.json.encode(drawing).decode())


def _latest(result: Result, column: str) -> list[float]:
    values = (getattr(gpu.series, column)[-1] for gpu in result.gpus)
    return [float(value) for value in values if not np.isnan(value)]


def _power(result: Result, age_s: float, when: str) -> str:
    read_s = [gpu.series.time_s[gpu.series.is_reading > 0] for gpu in result.gpus]
    if newest_s := [float(own_s[-1]) for own_s in read_s if len(own_s)]:
        age_s += result.duration_s - max(newest_s)
    if age_s > _STALE_S:
        return f"no reading for {units.duration(age_s)}"
    if not (powers_w := _latest(result, "corrected_w")):
        return "power unknown"
    bound = units.at_least(len(powers_w) == len(result.gpus))
    return f"{bound}{units.quantity(sum(powers_w), 'W')} {when}"


def _present_state(result: Result) -> list[str]:
    context = []
    if utilisations_pct := _latest(result, "utilization_pct"):
        context.append(f"{np.mean(utilisations_pct):.0f}% utilisation")
    if temperatures_c := _latest(result, "temperature_c"):
        context.append(units.quantity(max(temperatures_c), "°C"))
    if memories_mib := _latest(result, "memory_mib"):
        context.append(f"{sum(memories_mib) / 1024:.1f} GiB in use")
    return context


def _ending_now(chart: Chart, result: Result, span_s: float) -> Chart:
    """Return the chart with a time axis that runs from `-span_s` to 0."""
    scale = result.duration_s / chart.x_range[1]
    panels = [
        replace(panel, lines=[replace(n, x=n.x * scale - result.duration_s) for n in panel.lines])
        for panel in chart.panels
    ]
    return replace(chart, panels=panels, x_range=(-span_s, 0.0), x_title="Time from now (s)")
