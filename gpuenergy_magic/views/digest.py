"""What a summary says, in words and table cells. The text and HTML views lay it out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..engine.result import GpuResult, Phase, Result, Usage
from . import cost, units

MAX_PHASE_ROWS = 12
UNNAMED = "(unnamed)"
INTERVAL_NOTE = (
    "± is a 95% interval for timing and sampling. "
    "The sensor's gain error, typically about 5%, comes on top."
)
_WIDE_INTERVAL = 0.02
_FEW_UPDATES = 3
_NOTABLE_THROTTLING = 0.01
_NO_SHARE = 0.005


class Table(NamedTuple):
    """The first column names the row, and the others hold figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def total(usage: Usage) -> str:
    return units.energy(usage.energy_j, usage.uncertainty_j, usage.complete)


def lead(result: Result) -> str:
    """The energy and the time."""
    duration = units.duration(result.duration_s)
    if result.energy_j is None:
        return f"Energy unknown, in {duration}"
    return f"{total(result)} in {duration}"


def context(result: Result) -> list[str]:
    """The short phrases that follow the lead."""
    parts = []
    if result.mean_power_w is not None:
        parts.append(
            f"mean {units.quantity(result.mean_power_w, 'W')}, "
            f"peak {units.quantity(result.peak_power_w, 'W')}"
        )
    if result.above_idle_energy_j is not None:
        above = units.rounded_energy(result.above_idle_energy_j, result.uncertainty_j)
        idle_w = sum(gpu.idle.power_w for gpu in result.gpus if gpu.idle)
        parts.append(f"{_floor(result)}{above} above idle ({units.quantity(idle_w, 'W')})")
    return parts + ([hardware(result.gpus)] if result.gpus else [])


def hardware(gpus: Sequence[GpuResult]) -> str:
    kinds = Counter((gpu.name, limit(gpu)) for gpu in gpus)
    return "; ".join(
        (name if count == 1 else f"{count} × {name}")
        + (f", limit {watts}{' each' * (count > 1)}" if watts else "")
        for (name, watts), count in kinds.items()
    )


def limit(gpu: GpuResult) -> str:
    ends_w = dict.fromkeys((gpu.power_limit_w.start, gpu.power_limit_w.end))
    return " to ".join(units.quantity(watts, "W") for watts in ends_w if watts is not None)


def notes(result: Result) -> list[str]:
    """Sentences that the reader should see without unfolding anything."""
    sentences = [_work(result), _active(result), *_throttling(result), cost.line(result)]
    return [line for line in (*sentences, result.coverage, _advice(result)) if line]


def _floor(usage: Usage) -> str:
    return "" if usage.complete else "at least "


def _work(result: Result) -> str:
    work, each_j, per_j = result.work, result.energy_per_unit_j, result.units_per_j
    if work is None:
        return ""
    done = f"{units.count(work.count)} {work.unit}"
    if each_j is None or per_j is None:
        return f"Work done: {done}."
    each = units.energy(each_j, (result.uncertainty_j or 0) / work.count, result.complete)
    ceiling = "" if result.complete else "at most "
    return f"{done}: {each} each, {ceiling}{units.significant(per_j)} {work.unit} per joule."


def _active(result: Result) -> str:
    if (active := result.active) is None:
        return ""
    threshold = units.quantity(active.threshold_w, "W")
    if not active.duration_s:
        return f"Never active (above {threshold})."
    energy = units.rounded_energy(active.energy_j, result.uncertainty_j)
    duration = units.duration(active.duration_s)
    return f"Active (above {threshold}) for {duration}, using {_floor(result)}{energy}."


def _throttling(result: Result) -> list[str]:
    causes = {"the power limit": result.power_throttled_s, "heat": result.thermal_throttled_s}
    where = " on the GPU most affected" if len(result.gpus) > 1 else ""
    return [
        f"Held back by {cause} for {min(held_s / result.duration_s, 1):.0%} of the time{where}."
        for cause, held_s in causes.items()
        if held_s and held_s >= _NOTABLE_THROTTLING * result.duration_s > 0
    ]


def _advice(result: Result) -> str:
    # A log from elsewhere, which names no host, cannot be run again.
    if not (result.energy_j and result.uncertainty_j and result.complete and result.host):
        return ""
    period_s = max((gpu.profile.period_s for gpu in result.gpus if gpu.profile), default=0.0)
    wide = result.uncertainty_j > _WIDE_INTERVAL * result.energy_j
    if not wide and result.duration_s >= _FEW_UPDATES * period_s:
        return ""
    return (
        "Too short for this sensor to measure well. Repeat it: add --precision 1% to %%gpuenergy "
        "or --repeat N to `gpuenergy run`, or use ge.repeat()."
    )


def phase_table(result: Result, max_rows: int = MAX_PHASE_ROWS) -> Table:
    """A row for each label. Past `max_rows`, those that used least share the last row."""
    groups: defaultdict[str, list[Phase]] = defaultdict(list)
    for phase in result.phases:
        if not _is_preamble(phase, result):
            groups[phase.label].append(phase)
    ranked = sorted(groups, key=lambda label: -sum(p.energy_j or 0 for p in groups[label]))
    rest = set(ranked[max_rows - 1 :] if len(ranked) > max_rows else ())
    rows = [
        _phase_row((label or UNNAMED) + (f" ×{len(own)}" if len(own) > 1 else ""), own, result)
        for label, own in groups.items()
        if label not in rest
    ]
    if rest:
        others = [phase for phase in result.phases if phase.label in rest]
        rows.append(_phase_row(f"{len(rest)} other labels", others, result))
    return Table(("Phase", "Energy", "Share", "Time", "Mean", "Peak"), rows)


def _is_preamble(phase: Phase, result: Result) -> bool:
    """The moment before a first label, where it would show as 0% of both time and energy."""
    brief = phase.duration_s < _NO_SHARE * result.duration_s
    slight = (phase.energy_j or 0) < _NO_SHARE * (result.energy_j or 0)
    return phase.start_s == 0 and not phase.label and brief and slight and len(result.phases) > 1


def _known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _phase_row(name: str, phases: list[Phase], result: Result) -> list[str]:
    energy_j = _known_sum(phase.energy_j for phase in phases)
    # Repeats of a phase share the sensor model's error, so their intervals add.
    uncertainty_j = _known_sum(phase.uncertainty_j for phase in phases)
    duration_s = sum(phase.duration_s for phase in phases)
    complete = all(phase.complete for phase in phases)
    mean_w = phases[0].mean_power_w if len(phases) == 1 else None
    if energy_j is not None and complete and duration_s:
        mean_w = energy_j / duration_s
    peak_w = max((p.peak_power_w for p in phases if p.peak_power_w is not None), default=None)
    return [
        name,
        units.energy(energy_j, uncertainty_j, complete),
        f"{energy_j / result.energy_j:.0%}" if energy_j is not None and result.energy_j else "",
        units.duration(duration_s),
        units.quantity(mean_w, "W"),
        units.quantity(peak_w, "W"),
    ]


def gpu_name(gpu: GpuResult) -> str:
    """The start of the UUID, which is what `--gpus` takes and `nvidia-smi -L` shows."""
    return gpu.uuid[:12]


def gpu_table(result: Result) -> Table:
    header = ("GPU", "Energy", "Mean", "Peak", "SM clock", "Utilisation", "Hottest")
    rows = [
        (
            gpu_name(gpu),
            total(gpu),
            units.quantity(gpu.mean_power_w, "W"),
            units.quantity(gpu.peak_power_w, "W"),
            units.quantity(gpu.sm_clock_mhz, "MHz"),
            units.quantity(gpu.utilization_pct, "%"),
            units.quantity(gpu.peak_temperature_c, "°C"),
        )
        for gpu in result.gpus
    ]
    return Table(header, rows)
