"""Fills the report model for one measurement. Studies reuse its table of labels."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median

from ..estimate.unit_costs import UnitCost
from ..notices import short_id
from ..results.combine import joined_label
from ..results.result import GpuResult, LabelUsage, Result
from ..system.redaction import redact_command
from . import phrases, units
from .model import Cells, Details, Report, Table
from .phrases import sensor_model, sensor_timing
from .plots import gpu_colours

_PHASE_ROWS = 12
_PHASE_ROWS_IN_FULL = 200
_NEGLIGIBLE_SHARE = 0.005
"""Unlabelled time gets no row if it has less than this share of both the time and the energy."""
_BLURRED_INTERVAL = 0.5
"""With an interval above this share of the energy, figures that have no interval are hidden."""
_NOTABLE_BLUR = 0.1
"""Advice is given if labels with such wide intervals take more than this share of the time."""
_MEMORY_UNCERTAINTY = 0.05
"""The memory's energy is rounded as if it were known to this share of itself."""
_LEAST_THROTTLE_SHARE_S = 0.6
"""A shorter measurement has too few status readings to say for how long it was throttled."""
_REPEAT_ADVICE = (
    "Too short for this sensor to measure well. Repeat it: add --precision 1% to %%gpuenergy or "
    "--repeat N to `gpuenergy run`, or use ge.repeat()."
)
_IDLE_SEEN = {
    "before": "just before the start",
    "during": "during the measurement",
    "after": "just after the end",
    "earlier": "in an earlier measurement",
}


def summary(result: Result, *, in_full: bool = False) -> Report:
    """Return the report without its plot. `in_full` lists more labels and unfolds the details."""
    several_gpus = len(result.gpus) > 1
    throttling = phrases.throttling(
        [(result, result.duration_s)],
        several_gpus=several_gpus,
        with_share=result.duration_s >= _LEAST_THROTTLE_SHARE_S,
    )
    notes = [*_unit_cost_notes(result), _requests(result), _work(result), _active(result)]
    notes += [*throttling, phrases.cost_line(result), result.coverage, phrases.host_line(result)]
    most = _PHASE_ROWS_IN_FULL if in_full else _PHASE_ROWS
    labels = label_table(result.by_label, result.energy_j, result.duration_s, most)
    gpus, advice = _gpu_table(result), label_advice(result.by_label, result.duration_s)
    details = Details(None if several_gpus else gpus, _facts(result), in_full)
    return Report(
        label=result.label,
        simulated=result.simulated,
        lead=phrases.energy_and_time(result),
        context=[_power(result), _above_idle(result), phrases.hardware(result.gpus)],
        lead_table=_unit_table(result) if len(result.counts) > 1 else None,
        notes=[*notes, _REPEAT_ADVICE if _is_too_short(result) else advice],
        warnings=result.warnings,
        tables=[labels, gpus] if several_gpus else [labels],
        details=details if result.gpus else None,
        footnotes=[phrases.interval_note(result.warning_codes)] if result.uncertainty_j else [],
    )


def _power(result: Result) -> str:
    if result.mean_power_w is None:
        return ""
    bound = units.at_least(all(gpu.energy_j is not None for gpu in result.gpus))
    return (
        f"mean {bound}{units.quantity(result.mean_power_w, 'W')}, "
        f"peak {bound}{units.quantity(result.peak_power_w, 'W')}"
    )


def _above_idle(result: Result) -> str:
    if result.above_idle_energy_j is None or is_blurred(result.energy_j, result.uncertainty_j):
        return ""
    idle_w = sum(gpu.idle.power_w for gpu in result.gpus if gpu.idle)
    energy = _rounded(result.above_idle_energy_j, result)
    return f"{energy} above idle ({units.quantity(idle_w, 'W')})"


def _rounded(part_j: float, result: Result) -> str:
    """Write a part of the energy with the digits that the whole supports."""
    return units.at_least(result.complete) + units.rounded_energy(part_j, result.uncertainty_j)


def _work(result: Result) -> str:
    if (work := result.work) is None:
        return ""
    rate = phrases.work_rate(result, work.count, work.unit)
    return rate or f"Work done: {units.count(work.count)} {work.unit}."


def _shows_costs(result: Result) -> bool:
    return len(result.unit_costs) > 1 and result.energy_j is not None


def _unit_table(result: Result) -> Table:
    """Return each unit's mean energy, beside the cost of one more where that was fitted."""
    rows = []
    for unit, count in result.counts.items():
        cost = result.unit_costs.get(unit, UnitCost())
        more = units.energy(cost.energy_j, cost.uncertainty_j) if _shows_costs(result) else None
        mean = units.energy_of(result, count) if count else ""
        rows.append({"Unit": unit, "Count": units.count(count), "Mean": mean, "One more": more})
    return Table.of(rows)


def _unit_cost_notes(result: Result) -> Iterator[str]:
    if not _shows_costs(result):
        return
    yield (
        "Mean is all the energy divided by one unit's count, and falls as the load rises. "
        "One more is what a further unit adds on a GPU that is busy anyway."
    )
    if result.busy_power_w is not None:
        power = units.with_interval(result.busy_power_w, result.busy_uncertainty_w)
        yield f"Being busy at all takes {power} W above idle."
    costs = (cost for unit, cost in result.unit_costs.items() if result.counts.get(unit))
    if any(cost.energy_j is None for cost in costs):
        yield (
            "A cost is unknown where the load was too brief or too steady to show it. Run for "
            "30 s or more, change the load every few seconds from light to heavy, vary each "
            "unit apart from the others, and count work as it is done."
        )


def _requests(result: Result) -> str:
    requests = result.requests
    if not (energies_j := [one.energy_j for one in requests if one.energy_j is not None]):
        return ""
    incomplete = sum(one.energy_j is None or not one.complete for one in requests)
    used = units.energy(sum(energies_j), complete=not incomplete)
    missing = f" Readings are missing for {incomplete:,} of them." if incomplete else ""
    return (
        f"{units.counted(len(requests), 'request')} used {used}: "
        f"median {units.energy(median(energies_j))}, at most {units.energy(max(energies_j))}."
        f"{missing} Each share is an estimate. Save as .csv to list them."
    )


def _active(result: Result) -> str:
    if (active := result.active) is None:
        return ""
    threshold = units.quantity(active.threshold_w, "W")
    if len(result.gpus) > 1:
        threshold += " on any GPU"
    if not active.duration_s:
        return f"Never active (above {threshold})."
    energy = _rounded(active.energy_j, result)
    duration = units.duration(active.duration_s)
    return f"Active (above {threshold}) for {duration}, using {energy}."


def _is_too_short(result: Result) -> bool:
    """Return whether repeating would improve the figure. A log cannot be repeated."""
    energy_j, uncertainty_j, duration_s = result.energy_j, result.uncertainty_j, result.duration_s
    if not (energy_j and uncertainty_j and result.complete and result.origin == "live"):
        return False
    profiles = [gpu.profile for gpu in result.gpus if gpu.profile]
    has_few_readings = any(duration_s < 3 * profile.period_s for profile in profiles)
    slowest_s = max((profile.period_s + profile.response_s for profile in profiles), default=0.0)
    is_short = duration_s < max(2.0, 20 * slowest_s)
    return has_few_readings or (is_short and uncertainty_j > 0.02 * energy_j)


def _gpu_table(result: Result) -> Table:
    rows = [
        {
            "GPU": gpu.known_as,
            "Energy": units.energy_of(gpu),
            "Mean": units.quantity(gpu.mean_power_w, "W"),
            "Peak": units.quantity(gpu.peak_power_w, "W"),
            "SM clock": units.quantity(gpu.sm_clock_mhz, "MHz"),
            "Utilisation": units.quantity(gpu.utilization_pct, "%"),
            "Hottest": units.quantity(gpu.peak_temperature_c, "°C"),
        }
        for gpu in result.gpus
    ]
    return Table.of(rows, colours=gpu_colours([gpu.nvml_index for gpu in result.gpus]))


def _facts(result: Result) -> list[str]:
    facts = []
    if result.uncorrected_energy_j is not None:
        uncorrected = units.energy(result.uncorrected_energy_j, complete=result.complete)
        facts.append(f"Without the correction for the sensor: {uncorrected}.")
    if (memory_j := result.memory_energy_j) is not None and result.energy_j:
        memory = units.rounded_energy(memory_j, _MEMORY_UNCERTAINTY * memory_j)
        share = memory_j / result.energy_j
        facts.append(f"Of the energy, about {memory} ({share:.0%}) went to the GPU's memory.")
    alike: dict[str, list[str]] = {}
    for gpu in result.gpus:
        name = gpu.uuid if len(result.gpus) == 1 else short_id(gpu.uuid)
        name = name if gpu.nvml_index is None else f"{gpu.known_as} ({name})"
        alike.setdefault("; ".join([gpu.name, *_gpu_facts(gpu)]), []).append(name)
    facts += [f"{', '.join(names)}: {shared}." for shared, names in alike.items()]
    if result.host_energy_j is not None:
        zones = (f"{z.name} {units.energy(z.energy_j, None, z.complete)}" for z in result.cpus)
        facts.append(f"From RAPL: {', '.join(zones)}.")
    elif result.host_coverage:
        facts.append(f"CPU and DRAM energy is unknown. {result.host_coverage}")
    origin = {"Started": result.started_at, "host": result.host, "driver": result.driver_version}
    if known := [f"{name} {value}" for name, value in origin.items() if value]:
        facts.append(", ".join(known) + ".")
    if result.command:
        status = "" if result.exit_status is None else f" (exit status {result.exit_status})"
        words = redact_command(result.command)  # files from before 0.4.0 may hold secrets
        facts.append(f"Command{status}: {shlex.join(words)}")
    return facts


def _gpu_facts(gpu: GpuResult) -> list[str]:
    facts = []
    if profile := gpu.profile:
        origin = f"learnt from {profile.reference}" if profile.provenance == "learnt" else ""
        facts.append(
            f'{gpu.source} readings, profile "{profile.name}" ({origin or profile.provenance}), '
            + (f"{sensor_model(profile)}, " if origin else "")
            + sensor_timing(profile)
        )
    if idle := gpu.idle:
        clock = f" at {units.quantity(idle.sm_clock_mhz, 'MHz')}" if idle.sm_clock_mhz else ""
        facts.append(f"idle {idle.power_w:.0f} W{clock}, seen {_IDLE_SEEN[idle.seen]}")
    if counter := gpu.counter:
        weight = f", and has {counter.weight:.0%} of the weight" if counter.weight else ""
        facts.append(f"the energy counter {'agrees' if counter.agrees else 'disagrees'}{weight}")
    if gpu.peak_memory_mib is not None:
        facts.append(f"up to {gpu.peak_memory_mib:,.0f} MiB in use")
    return facts


def is_blurred(energy_j: float | None, uncertainty_j: float | None) -> bool:
    """Return whether the interval is so wide that figures shown without one would mislead."""
    return (uncertainty_j or 0.0) > _BLURRED_INTERVAL * (energy_j or 0.0)


def label_advice(by_label: Mapping[str, LabelUsage], duration_s: float) -> str:
    """Return advice if the sensor cannot tell apart the labels of much of the time, or else ""."""
    named = [usage for label, usage in by_label.items() if label or not usage.pooled]
    blurred = [one for one in named if is_blurred(one.energy_j, one.uncertainty_j)]
    if sum(one.duration_s for one in blurred) <= _NOTABLE_BLUR * duration_s:
        return ""
    return (
        "Some phases are too short for this sensor to tell apart. Label longer stretches, or "
        "repeat them for longer under the same labels."
    )


def label_table(
    by_label: Mapping[str, LabelUsage],
    energy_j: float | None,
    duration_s: float,
    most: int = _PHASE_ROWS,
) -> Table:
    """Return a table of up to `most` rows. The labels that used least may share the last row."""
    labels = dict(by_label)
    if (unlabelled := labels.get("")) and len(labels) > 1:
        # The moments before the first label and between two blocks are not worth a row.
        brief = unlabelled.duration_s < _NEGLIGIBLE_SHARE * duration_s
        if brief and (unlabelled.energy_j or 0) < _NEGLIGIBLE_SHARE * (energy_j or 0):
            del labels[""]
    ranked = sorted(labels, key=lambda label: -(labels[label].energy_j or 0))
    rest = [labels.pop(label) for label in (ranked[most - 1 :] if len(ranked) > most else ())]
    rows = [_label_row(label or "(unnamed)", usage, energy_j) for label, usage in labels.items()]
    if rest:
        others = replace(joined_label(rest, sum(one.duration_s for one in rest)), count=1)
        rows.append(_label_row(f"{len(rest):,} other labels", others, energy_j))
    return Table.of(rows)


def _label_row(name: str, usage: LabelUsage, whole_j: float | None) -> Cells:
    energy_j, clear = usage.energy_j, not is_blurred(usage.energy_j, usage.uncertainty_j)
    # A row for several labels that overlap may hold more than the whole.
    has_share = clear and (energy_j or 0) < 1.005 * (whole_j or 0)
    peak_w = usage.peak_power_w
    row = {
        "Phase": name if usage.count == 1 else f"{name} ×{units.count(usage.count)}",
        "Energy": units.energy_of(usage),
        "Share": units.share(energy_j, whole_j) if has_share else "",
        "Time": units.duration(usage.duration_s),
        "Mean": units.quantity(usage.mean_power_w, "W") if clear else "",
        "Peak": units.quantity(peak_w, "W") if clear and peak_w is not None else None,
    }
    if (work := usage.work) and work.count:
        row[f"Energy {units.per(work.unit)}"] = units.energy_of(usage, work.count)
    return row
