"""What a summary says, in words and table cells. The text and HTML views lay it out."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..analysis.result import GpuResult, Result
from ..analysis.usage import Usage
from . import cost, units

INTERVAL_NOTE = (
    "± is a 95% interval for timing and sampling. "
    "The sensor's gain error, typically about 5%, comes on top."
)
_WIDE_INTERVAL = 0.02
_FEW_UPDATES = 3
_SHORT_S, _SHORT_RESPONSES = 2.0, 20
_NOTABLE_THROTTLING = 0.01
_FEW_POLLS_S = 0.6
_BLURRED_INTERVAL, _NOTABLE_BLUR = 0.5, 0.1


class Table(NamedTuple):
    """The first column names the row, and the others hold figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def total(usage: Usage) -> str:
    return units.energy(usage.energy_j, usage.uncertainty_j, usage.complete)


def is_blurred(energy_j: float | None, uncertainty_j: float | None) -> bool:
    """The interval is so wide that figures shown without one would mislead."""
    return (uncertainty_j or 0.0) > _BLURRED_INTERVAL * (energy_j or 0.0)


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
        floor = "at least " * any(gpu.energy_j is None for gpu in result.gpus)
        parts.append(
            f"mean {floor}{units.quantity(result.mean_power_w, 'W')}, "
            f"peak {floor}{units.quantity(result.peak_power_w, 'W')}"
        )
    blurred = is_blurred(result.energy_j, result.uncertainty_j)
    if result.above_idle_energy_j is not None and not blurred:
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
    threshold = units.quantity(active.threshold_w, "W") + " on any GPU" * (len(result.gpus) > 1)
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
        if result.duration_s >= _FEW_POLLS_S
        else f"Held back by {cause}."
        for cause, held_s in causes.items()
        if held_s and held_s >= _NOTABLE_THROTTLING * result.duration_s > 0
    ]


def _advice(result: Result) -> str:
    if _is_too_short(result):
        return (
            "Too short for this sensor to measure well. Repeat it: add --precision 1% to "
            "%%gpuenergy or --repeat N to `gpuenergy run`, or use ge.repeat()."
        )
    blurred_s = sum(p.duration_s for p in result.phases if is_blurred(p.energy_j, p.uncertainty_j))
    if blurred_s > _NOTABLE_BLUR * result.duration_s:
        return "Some phases are too short for this sensor to tell apart. Label longer stretches."
    return ""


def _is_too_short(result: Result) -> bool:
    """So that repeating would help. A log cannot be run again."""
    if not (
        result.energy_j and result.uncertainty_j and result.complete and result.origin == "live"
    ):
        return False
    profiles = [gpu.profile for gpu in result.gpus if gpu.profile]
    if any(result.duration_s < _FEW_UPDATES * profile.period_s for profile in profiles):
        return True
    short_s = max([_SHORT_S, *(_SHORT_RESPONSES * (p.period_s + p.response_s) for p in profiles)])
    return result.duration_s < short_s and result.uncertainty_j > _WIDE_INTERVAL * result.energy_j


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
