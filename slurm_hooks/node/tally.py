"""One board's running sums for a job. Their size does not grow with the job's length."""

import math
import re
from dataclasses import replace

import msgspec
import numpy as np

from gpuenergy_magic.engine.estimate.arrays import Floats, running_total
from gpuenergy_magic.engine.estimate.idle import Idle
from gpuenergy_magic.engine.nvml import LimitState
from gpuenergy_magic.engine.result import LimitChange, PowerLimit
from gpuenergy_magic.engine.sensor import Source

from ..record import CURVE_POINTS
from .stretch import Stretch

MEANS = (
    "graphics_clock_mhz",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "utilization_pct",
    "enforced_limit_w",
)
PEAKS = ("peak_power_w", "peak_temperature_c", "peak_memory_mib")
THROTTLES = ("power_throttled_s", "thermal_throttled_s")
_MAX_CHANGES, _MAX_WARNINGS = 200, 8
_CURVE_NODES = 8 * CURVE_POINTS


class Tally(msgspec.Struct):
    until_s: float
    source: Source | None = None
    share: float | None = None
    crowded: bool = False
    complete: bool = True
    sums: dict[str, float] = {}
    """A figure that was never known has no entry."""
    idle: Idle | None = None
    limit: PowerLimit | None = None
    curve: list[list[float]] = msgspec.field(default_factory=lambda: [[0.0], [0.0], [0.0]])
    """Times from the start, and at each the board's energy and the time known so far."""
    warnings: list[str] = []

    def add(self, stretch: Stretch, share: float) -> None:
        gpu, spans_s = stretch.usage, np.diff(stretch.time_s)
        known = ~np.isnan(stretch.power_w)
        pieces_j = np.nan_to_num(stretch.power_w) * spans_s
        for name in ("energy_j", "uncertainty_j", "uncorrected_energy_j"):
            self._add(name, getattr(gpu, name), share)
        self._add("board_energy_j", gpu.energy_j)
        self._add("known_s", spans_s[known].sum())
        self._add("paid_s", spans_s[known].sum(), share)
        self._add("unsampled_s", stretch.unsampled_s)
        self._add("watched_s", stretch.watched_s)
        if not np.isnan(stretch.idle).all():
            self._add("idle_s", np.nansum(stretch.idle * spans_s))
            self._add("idle_energy_j", np.nansum(stretch.idle * pieces_j), share)
        for name in (*MEANS, *THROTTLES):
            if (value := getattr(gpu, name)) is not None:
                self._add(
                    name, value / (spans_s.sum() if name in THROTTLES else 1), stretch.watched_s
                )
                self._add(f"{name} weight", stretch.watched_s)
        for name in PEAKS:
            if (value := getattr(gpu, name)) is not None:
                self.sums[name] = max(value, self.sums.get(name, value))
        self.complete &= gpu.complete
        self.idle = self.idle or stretch.idle_level
        self._extend_curve([spans_s, pieces_j, spans_s * known])
        for warning in stretch.warnings:
            self.warn(warning)

    def _add(self, name: str, value: float | None, weight: float = 1.0) -> None:
        if value is not None:
            self.sums[name] = self.sums.get(name, 0.0) + float(value * weight)

    def mean(self, name: str) -> float | None:
        weight_s = self.sums.get(f"{name} weight")
        return self.sums[name] / weight_s if weight_s else None

    def warn(self, warning: str) -> None:
        """A warning that differs only in its figures is not repeated."""
        kinds = [re.sub(r"[0-9.]+", "", text) for text in (*self.warnings, warning)]
        if kinds[-1] not in kinds[:-1] and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(warning)

    def note_limit(self, time_s: float, state: LimitState) -> None:
        limit = self.limit or PowerLimit(
            start=state.enforced_w,
            end=state.enforced_w,
            requested_start=state.requested_w,
            requested_end=state.requested_w,
            default=state.default_w,
            allowed_min=state.allowed_min_w,
            allowed_max=state.allowed_max_w,
            managed=state.managed,
        )
        if (state.enforced_w, state.requested_w) != (limit.end, limit.requested_end):
            limit = replace(limit, end=state.enforced_w, requested_end=state.requested_w)
            if len(limit.changes) < _MAX_CHANGES:
                change = LimitChange(
                    time_s=round(time_s, 2), requested_w=limit.requested_end, enforced_w=limit.end
                )
                limit.changes.append(change)
                self.warn("The power limit changed during the job.")
            else:
                self.warn(f"Only the first {_MAX_CHANGES} changes of the power limit are listed.")
        self.limit = limit

    def _extend_curve(self, steps: list[Floats]) -> None:
        rows = [
            np.append(old[:-1], running_total(new, old[-1]))
            for old, new in zip(self.curve, steps, strict=True)
        ]
        # Each coarser grid is part of the last, so thinning again blurs nothing further.
        step_s = 2.0 ** math.ceil(math.log2(rows[0][-1] / _CURVE_NODES))
        grid_s = np.append(np.arange(0, rows[0][-1], step_s), rows[0][-1])
        self.curve = [np.interp(grid_s, rows[0], row).tolist() for row in rows]

    def curve_w(self, duration_s: float) -> list[int | None]:
        points = min(CURVE_POINTS, math.ceil(duration_s / 0.25))
        bounds_s = np.linspace(0, duration_s, points + 1)
        energies_j, known_s = (
            np.diff(np.interp(bounds_s, self.curve[0], r)) for r in self.curve[1:]
        )
        return [
            round(energy_j / span_s) if span_s > duration_s / points / 10 else None
            for energy_j, span_s in zip(energies_j.tolist(), known_s.tolist(), strict=True)
        ]
