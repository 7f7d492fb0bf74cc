"""The process that turns a sampler's files into frames for a live plot. It ends with its input."""

import os
import sys
import time
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..analysis.result import Result
from ..clock import now_s
from ..recording.live_feed import LiveFeed
from ..render import phrases, units
from ..render.plots import Chart
from ..render.renderers import html, plotly, text
from ..render.report import Report
from ..render.timeline import NOTEBOOK_POINTS, timeline
from .relay import MAX_LABELS, Frame, FrameRequest, Subject

_FASTEST_S, _SLOWEST_S = 0.25, 5.0
_SHARE_OF_A_CORE = 0.1
_STALE_S = 3.0
_STEPS_ACROSS = 400
"""A frame is not worth drawing until the plot has moved by one of these."""


class Painting(NamedTuple):
    line: str
    drawing: dict[str, Any]
    span_s: float


class Painter:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._labels: list[tuple[float, str]] = []
        self._feed = LiveFeed(subject.address)

    def paint(self, labels: list[tuple[float, str]]) -> Painting:
        subject = self._subject
        self._labels[:] = [*self._labels, *labels][-MAX_LABELS:]
        start_s, asked_s = subject.address.start_s, now_s()
        if subject.rolling_s:
            start_s = max(start_s, asked_s - subject.rolling_s)
            self._feed = LiveFeed(replace(subject.address, start_s=start_s))
        result = self._feed.snapshot(self._labels)
        age_s = asked_s - start_s - result.duration_s
        power = _power(result, age_s, "now")
        chart = timeline(result, raw=subject.raw, max_points=NOTEBOOK_POINTS)
        energy = units.energy(result.energy_j, complete=result.complete)
        if subject.rolling_s:
            chart = _ending_now(chart, result, subject.rolling_s)
            lead, context = power, _present_state(result)
            lasting = _power(result, age_s, time.strftime("at %H:%M:%S %Z"))
        else:
            lead = f"{energy} so far, in {units.duration(result.duration_s)}"
            context = [power, f"peak {units.quantity(result.peak_power_w, 'W')}"]
            lasting = f"{energy} in the first {units.duration(result.duration_s)}"
        report = Report(label=subject.label, simulated=result.simulated, lead=lead)
        line = text.render(
            replace(report, lead=lasting, context=[part for part in context if part != power])
        )
        report = replace(report, context=[*context, phrases.hardware(result.gpus)])
        drawing = {"html": html.fragment(report), "figure": plotly.packed(chart)}
        return Painting(line, drawing, subject.rolling_s or result.duration_s)


def _latest(result: Result, column: str) -> list[float]:
    values = (getattr(gpu.series, column)[-1] for gpu in result.gpus)
    return [float(value) for value in values if not np.isnan(value)]


def _power(result: Result, age_s: float, when: str) -> str:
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
    scale = result.duration_s / chart.x_range[1]
    panels = [
        replace(panel, lines=[replace(n, x=n.x * scale - result.duration_s) for n in panel.lines])
        for panel in chart.panels
    ]
    return replace(chart, panels=panels, x_range=(-span_s, 0.0), x_title="Time from now (s)")


def main() -> None:
    os.nice(5)
    cost_s = 0.0
    for asked in sys.stdin.buffer:
        began_s = time.process_time()
        request = msgspec.json.decode(asked, type=FrameRequest)
        if request.subject is not None:
            painter = Painter(request.subject)
        line, drawing, span_s = painter.paint(request.labels)
        # The first frame pays for imports, so the cheaper of the last two sets the pace.
        earlier_s, cost_s = cost_s, time.process_time() - began_s
        wait_s = max(_FASTEST_S, min(earlier_s, cost_s) / _SHARE_OF_A_CORE, span_s / _STEPS_ACROSS)
        frame = Frame(line, msgspec.Raw(msgspec.json.encode(drawing)), min(wait_s, _SLOWEST_S))
        sys.stdout.buffer.write(msgspec.json.encode(frame) + b"\n")
        sys.stdout.buffer.flush()
