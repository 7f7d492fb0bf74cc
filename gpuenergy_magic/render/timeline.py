"""A result as a `Chart`: power, clocks and utilisation against time, with phases shaded."""

import heapq

import numpy as np

from ..analysis.result import GpuResult, Result
from ..notices import short_id
from . import decimate, phrases, units
from .plots import COLOURS, LIMIT_COLOUR, NEUTRAL_INK, Band, Chart, Line, Panel

NOTEBOOK_POINTS, FILE_POINTS = 600, 3000
_BAND_COLOURS = (COLOURS[2], COLOURS[1], COLOURS[3], COLOURS[5], COLOURS[4], COLOURS[6])
_MAX_BANDS = 200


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
        return Line(time_s / unit_s, values, name, colour, dashed, filled, column != "raw_w")

    power, limits, clocks, utilisation = [], {}, [], []
    for number, gpu in enumerate(result.gpus):
        name, colour = short_id(gpu.uuid), COLOURS[number % len(COLOURS)]
        power.append(line(gpu, "corrected_w", "Corrected power" if alone else name, colour))
        if raw:
            power.append(line(gpu, "raw_w", "Raw readings", NEUTRAL_INK))
        limit = line(gpu, "enforced_limit_w", "Power limit", LIMIT_COLOUR, dashed=True)
        limits[limit.y.tobytes()] = limit  # boards with one limit share one line
        if alone:
            clocks.append(line(gpu, "sm_clock_mhz", "SM clock", COLOURS[3]))
            clocks.append(line(gpu, "memory_clock_mhz", "Memory clock", NEUTRAL_INK, dashed=True))
            utilisation.append(line(gpu, "utilization_pct", "Utilisation", COLOURS[2]))
        else:
            clocks.append(line(gpu, "sm_clock_mhz", name, colour))
            utilisation.append(line(gpu, "utilization_pct", name, colour))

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
            units.shortened(phase.label, 24),
            _BAND_COLOURS[order.setdefault(phase.label, len(order)) % len(_BAND_COLOURS)],
        )
        for phase in sorted(visible, key=lambda phase: phase.start_s)
    ]
