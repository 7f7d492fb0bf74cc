"""The table of phases, with a row for each label."""

import math
from collections import defaultdict

from ..analysis.result import Phase, Result
from ..analysis.usage import add_energies
from . import units
from .report import Table

UNNAMED = "(unnamed)"
_NO_SHARE = 0.005
_BLURRED_INTERVAL = 0.5


def is_blurred(energy_j: float | None, uncertainty_j: float | None) -> bool:
    """Whether the interval is so wide that figures shown without one would mislead."""
    return (uncertainty_j or 0.0) > _BLURRED_INTERVAL * (energy_j or 0.0)


def phase_table(result: Result, max_rows: int) -> Table:
    """A row for each label. Past `max_rows`, the labels that used least share the last row."""
    groups: defaultdict[str, list[Phase]] = defaultdict(list)
    for phase in result.phases:
        if not _is_preamble(phase, result):
            groups[phase.label].append(phase)
    ranked = sorted(groups, key=lambda label: -sum(p.energy_j or 0 for p in groups[label]))
    rest = set(ranked[max_rows - 1 :] if len(ranked) > max_rows else ())
    named = [
        ((label or UNNAMED) + (f" ×{len(own)}" if len(own) > 1 else ""), own)
        for label, own in groups.items()
        if label not in rest
    ]
    if rest:
        named.append((f"{len(rest)} other labels", [p for p in result.phases if p.label in rest]))
    summed_intervals_j = _summed_intervals_j(result)
    rows = [_row(name, own, result, summed_intervals_j) for name, own in named]
    return Table(("Phase", "Energy", "Share", "Time", "Mean", "Peak"), rows)


def _is_preamble(phase: Phase, result: Result) -> bool:
    """Whether this is the moment before a first label, and 0% of both time and energy."""
    brief = phase.duration_s < _NO_SHARE * result.duration_s
    slight = (phase.energy_j or 0) < _NO_SHARE * (result.energy_j or 0)
    return phase.start_s == 0 and not phase.label and brief and slight and len(result.phases) > 1


def _summed_intervals_j(result: Result) -> float:
    """Add the intervals of the whole and of every phase.

    The sum is infinite unless the phases make up the whole, which windows need not.
    """
    parts_j = sum(phase.energy_j or 0.0 for phase in result.phases)
    if result.uncertainty_j is None or not math.isclose(parts_j, result.energy_j or 0.0):
        return math.inf
    return result.uncertainty_j + sum(phase.uncertainty_j or 0.0 for phase in result.phases)


def _row(name: str, phases: list[Phase], result: Result, summed_intervals_j: float) -> list[str]:
    energy_j, uncertainty_j, complete = add_energies(phases)
    if uncertainty_j and len(phases) > 1:
        # Repeats of a phase are also the whole less the other phases, which may be better known.
        uncertainty_j = min(uncertainty_j, summed_intervals_j - uncertainty_j)
    duration_s = sum(phase.duration_s for phase in phases)
    energy, duration = units.energy(energy_j, uncertainty_j, complete), units.duration(duration_s)
    if is_blurred(energy_j, uncertainty_j):
        return [name, energy, "", duration, "", ""]
    mean_w = phases[0].mean_power_w if len(phases) == 1 else None
    if energy_j is not None and complete and duration_s:
        mean_w = energy_j / duration_s
    peak_w = max((p.peak_power_w for p in phases if p.peak_power_w is not None), default=None)
    share = f"{energy_j / result.energy_j:.0%}" if energy_j is not None and result.energy_j else ""
    return [name, energy, share, duration, units.quantity(mean_w, "W"), units.quantity(peak_w, "W")]
