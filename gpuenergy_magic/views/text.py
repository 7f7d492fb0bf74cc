"""A result as plain text."""

from collections import Counter

from ..engine.result import Result
from . import units

_MAX_ROWS = 20


def headline(result: Result) -> str:
    """The one line that says what was found."""
    if result.energy_j is None:
        return f"Energy unknown, in {units.duration(result.duration_s)}"
    figure = units.energy(result.energy_j, result.uncertainty_j, result.complete)
    parts = [
        f"{figure} in {units.duration(result.duration_s)}",
        f"mean {units.quantity(result.mean_power_w, 'W')}, "
        f"peak {units.quantity(result.peak_power_w, 'W')}",
    ]
    names = Counter(gpu.name for gpu in result.gpus)
    parts.append(", ".join(name if n == 1 else f"{n} × {name}" for name, n in names.items()))
    return ("SIMULATED: " if result.simulated else "") + " · ".join(parts)


def summary(result: Result) -> str:
    lines = [headline(result), result.coverage]
    lines += [
        f"  {phase.label or '(unnamed)'}: "
        f"{units.energy(phase.energy_j, phase.uncertainty_j, phase.complete)} "
        f"in {units.duration(phase.duration_s)}"
        for phase in result.phases[:_MAX_ROWS]
    ]
    lines += [f"Warning: {warning}" for warning in result.warnings]
    return "\n".join(units.printable(line) for line in lines if line)
