"""Whether one way of doing the work is really cheaper than another."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ...errors import GpuEnergyError
from ...measurement import Measurement
from ...render import methods
from ...render.sheet import Sheet
from ..base import Row, Study
from ..repeats import repeat_view
from ..repeats.repeat import Repeated
from ..statistics import Ratio, ratio_of
from . import comparison_view

Verdict = Literal["baseline", "less", "more", "within_noise", "unknown"]

MAX_ENTRIES = 32
_STATE_SHARE = 0.01
"""Two series of the same work differ by up to this, as the card's temperature is not the same."""
_GAIN_SHARE = 0.05


@dataclass(frozen=True, kw_only=True, eq=False)
class ComparisonEntry:
    """One side of a comparison. Its ratios are to the first entry, which has none."""

    name: str
    verdict: Verdict
    """On its energy."""
    energy_ratio: Ratio | None = None
    duration_ratio: Ratio | None = None
    result: Repeated


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison(Study):
    """Measurements side by side. `comparison["bf16"]` and `comparison[1]` give an entry."""

    _FORMAT, _TITLE = "gpuenergy-comparison", "GPU energy compared"

    different: bool
    """Some entry's energy differs from the first's by more than the noise."""
    unit: str | None
    """Set if all counted work in this unit. Ratios are then for equal work."""
    simulated: bool
    warnings: list[str]
    entries: list[ComparisonEntry]

    def __post_init__(self) -> None:
        if len(self.entries) < 2:
            raise ValueError("a comparison has at least two entries")

    def __getitem__(self, key: int | str) -> ComparisonEntry:
        if isinstance(key, str):
            return {entry.name: entry for entry in self.entries}[key]
        return self.entries[key]

    def methods(self) -> str:
        findings = " ".join(comparison_view.sentences(self, with_ratios=True))
        allowance = f"Intervals of ratios allow a further {_STATE_SHARE:.0%} for the card's state."
        return repeat_view.protocol([e.result for e in self.entries], f"{findings} {allowance}")

    def _sheet(self) -> Sheet:
        return comparison_view.sheet(self)

    def _figure(self, ink: str) -> str | None:
        return comparison_view.figure(self, ink)

    def _rows(self) -> list[Row]:
        return comparison_view.rows(self)


def compare(*results: Measurement | Repeated, **named: Measurement | Repeated) -> Comparison:
    """Compare two or more results with the first, as in `compare(fp32=a, bf16=b)`.

    A result without a name goes by its label.
    """
    return compare_named([*((None, result) for result in results), *named.items()])


def compare_named(results: Sequence[tuple[str | None, object]]) -> Comparison:
    if not 2 <= len(results) <= MAX_ENTRIES:
        raise GpuEnergyError(f"Give 2 to {MAX_ENTRIES} results to compare, not {len(results)}.")
    repeats: dict[str, Repeated] = {}
    for place, (name, result) in enumerate(results, 1):
        if isinstance(result, Measurement):
            result = Repeated.from_runs([result])
        if not isinstance(result, Repeated):
            raise GpuEnergyError(
                f"{name or f'Argument {place}'} is of type {type(result).__name__}. Compare what "
                "%%gpuenergy -v, measure(), repeat() or load() gives."
            )
        name = name or result.label or f"#{place}"
        repeats[f"{name} #{place}" if name in repeats else name] = result
    unit = common_unit(list(repeats.values()))
    (base_name, base), *others = repeats.items()
    entries = [ComparisonEntry(name=base_name, verdict="baseline", result=base)]
    entries += [judge(name, result, base, unit) for name, result in others]
    return Comparison(
        different=any(entry.verdict in ("less", "more") for entry in entries),
        unit=unit,
        simulated=any(result.simulated for result in repeats.values()),
        warnings=_mismatches(repeats, unit) + warnings_by_name(repeats),
        entries=entries,
    )


def common_unit(repeats: Sequence[Repeated]) -> str | None:
    seen = {one.work.unit if one.work and one.work.count else None for one in repeats}
    return seen.pop() if len(seen) == 1 else None


def judge(name: str, result: Repeated, base: Repeated, unit: str | None) -> ComparisonEntry:
    scale = comparison_view.units_done(base, unit) / comparison_view.units_done(result, unit)
    duration_ratio = energy_ratio = None
    if base.duration_s:
        duration_s, half_s = result.duration_s * scale, result.duration_uncertainty_s
        duration_ratio = Ratio(duration_s / base.duration_s)
        if half_s is not None and base.duration_uncertainty_s is not None:
            half_s = math.hypot(half_s * scale, _STATE_SHARE * duration_s)
            duration_ratio = ratio_of(
                duration_s, half_s, base.duration_s, base.duration_uncertainty_s
            )
    verdict: Verdict = "unknown"
    if result.energy_j and base.energy_j and result.complete and base.complete:
        gain = _GAIN_SHARE if _boards(result) != _boards(base) else 0.0
        half_j = math.hypot(result.uncertainty_j or 0.0, gain * result.energy_j)
        half_j = math.hypot(half_j, _STATE_SHARE * result.energy_j)
        base_half_j = math.hypot(base.uncertainty_j or 0.0, gain * base.energy_j)
        energy_ratio = ratio_of(result.energy_j * scale, half_j * scale, base.energy_j, base_half_j)
        verdict = "within_noise"
        if energy_ratio.excludes_one:
            verdict = "less" if energy_ratio.value < 1 else "more"
    return ComparisonEntry(
        name=name,
        verdict=verdict,
        energy_ratio=energy_ratio,
        duration_ratio=duration_ratio,
        result=result,
    )


def _boards(repeated: Repeated) -> set[tuple[str, str]]:
    return {(gpu.uuid, gpu.name) for run in repeated.runs for gpu in run.gpus}


def _mismatches(repeats: Mapping[str, Repeated], unit: str | None) -> list[str]:
    measured = {name: one for name, one in repeats.items() if one.energy_j is not None}
    runs = {name: repeat_view.results_of(one) for name, one in measured.items()}
    boards, limits, drivers = {}, {}, {}
    for name, results in runs.items():
        uuids = sorted({uuid[:12] for uuid, _ in _boards(measured[name])})
        boards[name] = f"{methods.hardware(results[0])} ({', '.join(uuids)})"
        limits_w = methods.limits_w(gpu for result in results for gpu in result.gpus)
        limits[name] = " and ".join(f"{watts:g} W" for watts in limits_w) or "unknown"
        drivers[name] = results[0].driver_version or "unknown"
    gain = f" Each sensor has a gain error of about {_GAIN_SHARE:.0%}, which the ratios allow for."
    warnings = [
        f"The {what} differed: {'; '.join(f'{n}, {v}' for n, v in values.items())}.{more}"
        for what, values, more in (
            ("GPUs", boards, gain),
            ("power limits", limits, ""),
            ("drivers", drivers, ""),
        )
        if len(set(values.values())) > 1
    ]
    if len({one.simulated for one in measured.values()}) > 1:
        warnings.insert(0, "Some of these are simulated and some are real.")
    if unit is None and any(one.work for one in repeats.values()):
        warnings.append("Not all counted work in one unit, so the ratios are for one execution.")
    return warnings


def warnings_by_name(repeats: Mapping[str, Repeated]) -> list[str]:
    """Each warning once, with the names that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for name, repeated in repeats.items():
        for warning in repeated.warnings:
            concerned.setdefault(warning, []).append(name)
    return [
        warning if len(names) == len(repeats) > 1 else f"{'; '.join(names)}: {warning}"
        for warning, names in concerned.items()
    ]
