"""From one GPU's trace to its figures for each window, and the warnings that go with them."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from .board_warnings import UNKNOWN_SENSOR, describe_changes, energy_warnings
from .estimate.arrays import Floats
from .estimate.counter import CounterLog, check_counter, disagreement
from .estimate.doubts import believe_samples, leaps, moving_mean
from .estimate.energy import MOST_POWER_W, Estimate, estimate_energy
from .estimate.idle import find_idle
from .estimate.refine import refine_response
from .estimate.rivals import among_rivals, is_guess
from .estimate.samples import PowerLog
from .estimate.status import COLUMNS, StatusLog
from .result import LimitChange, PowerLimit, Series, Usage
from .sensor import SensorProfile
from .trace import Trace

_OVERSHOOT = 1.5
"""Real cards pass their power limit for a while: 968 W has been seen under 700 W."""

Figures = dict[str, Floats]
"""For each field of `Usage`, its value in each window."""


@dataclass
class Analysed:
    figures: Figures
    details: dict[str, Any]
    """The fields that `GpuResult` adds to `Usage`."""
    warnings: list[str]


def analyse_board(trace: Trace, windows_s: Floats, max_blocks: int) -> Analysed:
    """Row 0 of `windows_s` is the whole."""
    start_s, end_s = windows_s[0]
    figures = {field.name: np.full(len(windows_s), np.nan) for field in fields(Usage)}
    figures |= status_figures(trace.status, windows_s) | {"complete": np.zeros(len(windows_s))}
    details: dict[str, Any] = {
        "uuid": trace.uuid,
        "name": trace.name,
        "source": trace.source,
        "profile": trace.profile,
        "shared": trace.shared,
        "counter_scope": trace.counter_scope,
        "power_limit_w": _power_limit(trace, start_s, end_s),
    }
    board = Analysed(figures, details, list(trace.warnings))
    if trace.power is not None and trace.profile is not None and len(trace.power.time_s):
        _add_energy(board, trace, trace.power, trace.profile, windows_s, max_blocks)
    else:
        times_s = np.unique(np.append(trace.status.time_s.clip(start_s, end_s), windows_s[0]))
        unknown_w = np.full(len(times_s), np.nan)
        details["series"] = _series(times_s, unknown_w, unknown_w, trace.status)
        board.warnings = board.warnings or ["No power readings arrived, so the energy is unknown."]
    if changes := details["power_limit_w"].changes:
        board.warnings.append(describe_changes(details["power_limit_w"].start, changes))
    return board


def _add_energy(
    board: Analysed,
    trace: Trace,
    log: PowerLog,
    assumed: SensorProfile,
    windows_s: Floats,
    max_blocks: int,
) -> None:
    start_s, end_s = windows_s[0]
    profile = believe_samples(assumed, log)
    overruled = profile is not assumed
    if max_blocks and not is_guess(profile):
        profile = refine_response(profile, log, np.unique(windows_s))
    comparable = trace.counter_scope == "gpu"
    check = check_counter(log, trace.counter, profile.mean_lag_s) if comparable else None
    trusted = comparable and (check is None or check.agrees)
    counter = trace.counter if trusted else CounterLog.empty()
    limits_w = [state.default_w or state.enforced_w or 0 for _, state in trace.limits]
    ceiling_w = _OVERSHOOT * max(limits_w, default=0) or MOST_POWER_W

    def estimate_with(model: SensorProfile, blocks: int) -> Estimate:
        return estimate_energy(log, model, windows_s, counter, blocks, ceiling_w)

    if max_blocks and is_guess(profile) and not overruled:
        best, estimate = among_rivals(profile, log, np.unique(windows_s), estimate_with, max_blocks)
        profile, overruled = best, best is not profile
    else:
        estimate = estimate_with(profile, max_blocks)
        # A sensor slower than its profile fits badly too, but it never leaps.
        if estimate.impossible and profile.slow and leaps(log, profile):
            profile, overruled = moving_mean(profile, profile.period_s), True
            estimate = estimate_with(profile, max_blocks)
    if overruled:
        pace = "quickly" if profile.mean_lag_s < assumed.mean_lag_s else "slowly"
        board.warnings.append(
            f'The readings change too {pace} for the profile "{assumed.name}", so they were taken '
            f"as a {profile.response_s * 1e3:.0f} ms mean instead."
        )
    uncertainty_j = estimate.uncertainty_j
    if check is not None:
        differ_j = disagreement(check, log, profile.mean_lag_s) * estimate.energy_j
        uncertainty_j = np.hypot(uncertainty_j, differ_j)

    idle = find_idle(log, trace.status, profile, start_s, end_s)
    if idle is None and trace.earlier_idle is not None:
        idle = replace(trace.earlier_idle, seen="earlier")
    missing_s = windows_s[:, 1] - windows_s[:, 0] - estimate.known_s
    known_s = np.where(estimate.known_s > 0, estimate.known_s, np.nan)
    idle_j = (np.nan if idle is None else idle.power_w) * estimate.known_s
    board.figures |= {
        "energy_j": estimate.energy_j,
        "uncertainty_j": uncertainty_j,
        "complete": ((missing_s < 1e-5) & ~np.isnan(estimate.energy_j)).astype(float),
        "uncorrected_energy_j": estimate.uncorrected_j,
        "above_idle_energy_j": np.maximum(estimate.energy_j - idle_j, 0),
        "mean_power_w": estimate.energy_j / known_s,
        "peak_power_w": estimate.peak_w,
    }
    corrected_w = np.append(estimate.corrected_w, estimate.corrected_w[-1:])
    corrected_w = corrected_w if len(corrected_w) else np.full(1, np.nan)
    raw_w = _raw_w(log, estimate.nodes_s)
    series = _series(estimate.nodes_s, raw_w, corrected_w, trace.status)
    board.details |= {"profile": profile, "idle": idle, "counter": check, "series": series}
    board.warnings += energy_warnings(estimate, profile, check, float(missing_s[0]))
    board.warnings += [UNKNOWN_SENSOR] * assumed.cautious


def _raw_w(log: PowerLog, times_s: Floats) -> Floats:
    raw_w: Floats = np.interp(times_s, log.time_s, log.power_w)
    gap = np.searchsorted(log.gaps_s().ravel(), times_s, "right") % 2 == 1
    outside = (times_s < log.time_s[0] - log.gap_s) | (times_s > log.time_s[-1] + log.gap_s)
    raw_w[gap | outside] = np.nan
    return raw_w


def _series(times_s: Floats, raw_w: Floats, corrected_w: Floats, status: StatusLog) -> Series:
    return Series(
        time_s=times_s - times_s[0],
        raw_w=raw_w,
        corrected_w=corrected_w,
        **{name: status.at(name, times_s) for name in COLUMNS if not name.endswith("throttled")},
    )


def status_figures(status: StatusLog, windows_s: Floats) -> Figures:
    duration_s = windows_s[:, 1] - windows_s[:, 0]
    figures = {}
    for name in COLUMNS:
        if name.endswith("throttled"):
            figures[f"{name}_s"] = status.means(name, windows_s) * duration_s
        elif name in ("temperature_c", "memory_mib"):
            figures[f"peak_{name}"] = status.peaks(name, windows_s)
        else:
            figures[name] = status.means(name, windows_s).round(3)
    return figures


def _power_limit(trace: Trace, start_s: float, end_s: float) -> PowerLimit:
    if not trace.limits:
        return PowerLimit()
    # The sampler's first look comes a moment after the start.
    earlier = [state for time_s, state in trace.limits if time_s <= min(start_s + 0.1, end_s)]
    first = last = earlier[-1] if earlier else trace.limits[0][1]
    changes = []
    for time_s, state in trace.limits[max(len(earlier), 1) :]:
        if time_s <= end_s and state != last:
            last = state
            changes.append(
                LimitChange(
                    time_s=time_s - start_s,
                    requested_w=state.requested_w,
                    enforced_w=state.enforced_w,
                )
            )
    return PowerLimit(
        start=first.enforced_w,
        end=last.enforced_w,
        requested_start=first.requested_w,
        requested_end=last.requested_w,
        default=first.default_w,
        allowed_min=first.allowed_min_w,
        allowed_max=first.allowed_max_w,
        managed=first.managed,
        changes=changes,
    )
