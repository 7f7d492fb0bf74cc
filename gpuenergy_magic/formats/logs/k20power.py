"""K20Power: writing its `.trace` file, reading the notes in one, and its formula for true power."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...arrays import Floats, curve_at, rows_at
from ...devices.possible import MOST_NODE_POWER_W
from ...estimate.correction import Correction
from ...estimate.power_estimate import estimate_from_series
from ...report.units import printable
from ...results.gpu_summary import GpuSummary, summary_of
from ...results.result import Active, Series
from ...results.summary import summarise
from ...results.trace import Trace
from ...sensors.power_log import MIN_GAP_S
from ...sensors.profile import SensorProfile
from .inputs import LogRows
from .times import usual_interval_s

PROFILE_NAME = "k20power"
PROFILE = SensorProfile(
    name="K20Power's formula",
    kind="lag",
    period_s=0.014,
    response_s=0.84,
    timing_error_s=0.03,
    provenance="published",
    reference="Burtscher, Zecena and Zong, GPGPU 2014",
)
_ACTIVE_ABOVE_W = 55.0
_K20_LIMIT_W = 225.0
_MAX_SERIES_ROWS = 500_000
_ALL_BLOCKS = 10**9


class TraceRows(NamedTuple):
    time_s: Floats
    power_w: Floats
    true_w: Floats
    """K20Power counts this power for the time since the row before."""

    def active(self, threshold_w: float) -> Active:
        spans_s = np.diff(self.time_s, prepend=self.time_s[0]) * (self.true_w > threshold_w)
        return Active(
            duration_s=float(spans_s.sum()),
            energy_j=float(spans_s @ self.true_w),
            threshold_w=threshold_w,
        )


def rows(traces: Sequence[Trace], start_s: float, end_s: float) -> TraceRows:
    """Return a row for each reading of the first GPU, with the sum of all GPUs' power."""
    logs = [trace.channels[0].power for trace in traces]
    time_s = logs[0].time_s[(logs[0].time_s >= start_s) & (logs[0].time_s <= end_s)]
    power_w = np.sum([np.interp(time_s, log.time_s, log.power_w) for log in logs], axis=0)
    true_w = np.sum([_true_w(trace, time_s, start_s, end_s) for trace in traces], axis=0)
    true_w = np.where(np.isnan(true_w), power_w, true_w)
    return TraceRows((time_s - time_s[:1]).round(6), power_w.round(3), true_w.round(3))


def _true_w(trace: Trace, time_s: Floats, start_s: float, end_s: float) -> Floats:
    """Return the mean corrected power up to each time, since the time before."""
    series = summarise([trace], start_s, end_s, max_blocks=_ALL_BLOCKS).gpus[0].series
    # The format cannot say "unknown". A gap adds nothing, and the summary says "at least".
    bounds_s, energy_j, _ = curve_at(series.running_totals(), np.append(0.0, time_s - start_s))
    with np.errstate(invalid="ignore"):
        true_w: Floats = np.diff(energy_j) / np.diff(bounds_s)
    return true_w


def file_name(host: str, wall_s: float) -> Path:
    return Path(f"K20Power_{host}_{round(wall_s * 1e6)}.trace")


def encode(table: TraceRows, active: Active, host: str, command: Sequence[str]) -> bytes:
    lines = [
        "K20Power 1.1\t#version",
        f"{printable(host)}\t#hostname",
        "".join(f"{printable(word)} " for word in command) + "\t#command line",
        "",
        f"{active.duration_s:.4f}\t#active time [s]",
        f"{active.energy_j:.4f}\t#active energy [J]",
        "",
        "time [s]\tpower [W]\ttrue power [W]",
        *map("{:.6f}\t{:.3f}\t{:.3f}".format, *table),
        "",
    ]
    return "\n".join(lines).encode()


def with_notes(log: LogRows, head: list[str]) -> LogRows:
    """Add what the lines above the table say, if K20Power wrote them."""
    if not any(re.match(r'[\s"]*K20Power \d', line) for line in head[:5]):
        return log
    notes = (re.fullmatch(r'"?(.*?)"?[\s,;]+#([a-z ]+)[\s,;]*', line) for line in head[:10])
    facts = {note[2].strip(): note[1].strip() for note in notes if note}
    true_w = log.gpus[0].column("true_power", release=True)
    return replace(
        log,
        host=facts.get("hostname"),
        simulated=facts.get("command line", "").startswith("GPUENERGY_SIMULATE="),
        highest_true_w=float(np.nan_to_num(true_w).max()),
    )


def by_formula(
    time_s: Floats, power_w: Floats, limit_w: float | None, log: LogRows
) -> TraceRows | None:
    """Add the time constant times the slope to each usable reading, if there are at least two."""
    usable = (power_w > 0) & (power_w <= MOST_NODE_POWER_W) & (np.diff(time_s, prepend=-1) > 0)
    if usable.sum() < 2:
        return None
    time_s, power_w = time_s[usable], power_w[usable]
    true_w = power_w.copy()
    true_w[1:-1] += PROFILE.response_s * (power_w[2:] - power_w[:-2]) / (time_s[2:] - time_s[:-2])
    # A `.trace` file does not record the power limit, but its third column never passes it.
    seen_w = log.highest_true_w if log.highest_true_w > _ACTIVE_ABOVE_W else _K20_LIMIT_W
    return TraceRows(time_s, power_w, true_w.clip(0, limit_w or seen_w))


def _between_rows_w(table: TraceRows) -> Floats:
    """Return the true power between each two rows, with NaN across a gap."""
    gaps = np.diff(table.time_s) > max(MIN_GAP_S, 4 * usual_interval_s(table.time_s))
    return np.where(gaps, np.nan, table.true_w[1:])


def formula_summary(
    table: TraceRows, trace: Trace, correction: Correction, series: Series
) -> GpuSummary:
    """Return one GPU's figures by the formula, with the estimator's intervals and status."""
    fitted, held_w = correction.estimate, np.append(_between_rows_w(table), np.nan)
    estimate = replace(
        estimate_from_series(table.time_s, table.power_w, held_w, 0.0, PROFILE, fitted.windows_s),
        uncorrected_j=fitted.uncorrected_j,
        variance_j2=fitted.variance_j2,
        systematic_j=fitted.systematic_j,
    )
    summary = summary_of(trace, replace(correction, estimate=estimate, profile=PROFILE))
    kept = slice(None, None, len(table.time_s) // _MAX_SERIES_ROWS + 1)
    time_s, raw_w, true_w = (column[kept] for column in table)
    nearest = rows_at(series.time_s, time_s)
    columns = {name: values[nearest] for name, values in series.columns().items()}
    series = Series(**columns | {"time_s": time_s, "raw_w": raw_w, "corrected_w": true_w})
    # With no trace, windows that are chosen later take the formula's power from the series.
    return replace(summary, gpu=replace(summary.gpu, series=series, trace=None))


def formula_active(tables: Sequence[TraceRows]) -> Active:
    """Return K20Power's active time and energy, summed over the GPUs."""
    duration_s = energy_j = 0.0
    for table in tables:
        spans_s = np.diff(table.time_s) * (_between_rows_w(table) > _ACTIVE_ABOVE_W)
        duration_s += float(spans_s.sum())
        energy_j += float(spans_s @ table.true_w[1:])
    return Active(duration_s=duration_s, energy_j=energy_j, threshold_w=_ACTIVE_ABOVE_W)
