"""A result as a `Chart`: power, clocks and utilisation against time, with phases shaded."""

import heapq

import numpy as np

from ..analysis.result import GpuResult, Result
from . import decimate, phrases, units
from .plots import COLOURS, LIMIT_COLOUR, NEUTRAL_INK, Band, Chart, Line, Panel, gpu_colours

NOTEBOOK_POINTS, FILE_POINTS = 600, 3000
_BAND_COLOURS = (COLOURS[2], COLOURS[1], COLOURS[3], COLOURS[5], COLOURS[4], COLOURS[6])
_MAX_BANDS = 200
_LIMIT = "Power limit"


def timeline(result: Result, *, raw: bool = False, max_points: int = FILE_POINTS) -> Chart:
    """Chart a result. `max_points` is for one GPU's power. `raw` adds the sensor's own readings."""
    unit, unit_s = units.time_unit(result.duration_s, timeline=True)
    bands = _bands(result, unit_s)
    alone = len(result.gpus) == 1
    power_points = max_points if alone else max_points // 2

    def line(gpu: GpuResult, column: str, name: str, colour: str, dashed: bool = False) -> Line:
        points = power_points if column in ("corrected_w", "raw_w") else power_points // 4
        time_s, values = decimate.steps(gpu.series.time_s, getattr(gpu.series, column), points)
        filled = alone and column == "corrected_w" and not bands
        subject = "" if name in (gpu.known_as, _LIMIT) else gpu.known_as
        steps = column != "raw_w"
        return Line(time_s / unit_s, values, name, colour, dashed, filled, steps, subject)

    power, limits, clocks, utilisation = [], {}, [], []
    colours = gpu_colours([gpu.nvml_index for gpu in result.gpus])
    for gpu, colour in zip(result.gpus, colours, strict=True):
        power.append(line(gpu, "corrected_w", gpu.known_as, colour))
        if raw:
            power.append(line(gpu, "raw_w", "Raw readings", NEUTRAL_INK))
        limit = line(gpu, "enforced_limit_w", _LIMIT, LIMIT_COLOUR, dashed=True)
        limits[limit.y.tobytes()] = limit  # boards with one limit share one line
        clocks.append(line(gpu, "sm_clock_mhz", gpu.known_as, colour))
        if alone:
            clocks.append(line(gpu, "memory_clock_mhz", "Memory clock", NEUTRAL_INK, dashed=True))
        utilisation.append(line(gpu, "utilization_pct", gpu.known_as, colour))

    panels = [
        Panel("Power", "W", _known([*power, *limits.values()])),
        Panel("Clock" if alone else "SM", "MHz", _known(clocks), 64),
        Panel("Util.", "%", _known(utilisation), 54, top=100),
    ]
    return Chart(
        panels=panels[:1] + [panel for panel in panels[1:] if panel.lines],
        x_title=f"Time ({unit})",
        x_range=(0.0, result.duration_s / unit_s),
        bands=bands,
        simulated=result.simulated,
        description=f"GPU power against time. {phrases.energy_and_time(result)}.",
    )


def _known(lines: list[Line]) -> list[Line]:
    return [line for line in lines if not np.isnan(line.y).all()]


def _bands(result: Result, unit_s: float) -> list[Band]:
    """Labelled phases, each label in its own colour, without those too thin to see."""
    thinnest_s = result.duration_s / 1000
    visible = [phase for phase in result.phases if phase.label and phase.duration_s > thinnest_s]
    if len(visible) > _MAX_BANDS:
        visible = heapq.nlargest(_MAX_BANDS, visible, key=lambda phase: phase.duration_s)
    order: dict[str, int] = {}
    return [
        Band(
            phase.start_s / unit_s,
            phase.end_s / unit_s,
            phase.label,
            _BAND_COLOURS[order.setdefault(phase.label, len(order)) % len(_BAND_COLOURS)],
        )
        for phase in sorted(visible, key=lambda phase: phase.start_s)
    ]
