"""What a paper or a model card says: how a figure was measured, and GPU-hours, kWh and carbon."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import accumulate, pairwise

from ..cost import J_PER_KWH, Factors
from ..results.overlaps import SAME_MOMENT_S
from ..results.parts import CombinedPart, gpu_time_s, parts_of
from ..results.result import GpuResult, Result
from ..results.usage import LEAD, TAIL, known_sum
from ..version import __version__
from . import phrases, units
from .model import ModelCard, Report, Table
from .phrases import sensor_model, sensor_period, sensor_timing

_GAIN = (
    "The interval leaves out the sensor's gain error, which is typically about 5% against an "
    "external meter (Yang, Adamek and Armour, arXiv:2312.02741)."
)
_NO_SENSOR = "The card may have no power sensor, so its readings may be far from the true power."
_SCOPE = (
    "Figures are for the whole GPU board, idle power included, and exclude the host and cooling."
)
NOTHING_MEASURED = "No GPU energy was measured."
SIMULATED = "These figures are SIMULATED, and describe no real hardware."
_POOLING = (
    "Brief phases that share a label were estimated together, by least squares over all the "
    "readings of their loop, with the sensor's timing as an unknown."
)
_SOURCES = {
    "buffer": "NVML's buffer of power samples",
    "instant": "NVML's instantaneous power reading",
    "average": "NVML's power usage reading",
    "counter": "NVML's energy counter",
    None: "a power log",
}
_PROVENANCE = {
    "measured": "measured on this kind of card",
    "published": "from published measurements",
    "assumed": "assumed, not measured on this kind of card",
    "calibrated": "calibrated on this card",
    "learnt": "learnt from steps in the power of this model of card",
}


def for_paper(report: Report, result: Result, *, is_total: bool = False) -> Report:
    """Add the paragraph, the totals and the model card's metadata to the report of a run."""
    if result.energy_j is None:
        return report
    run, card = _Run(result, is_total), None
    if result.co2_g is not None:
        source = f"Measured with {release(_is_older(result))}, for the GPUs alone. {run.carbon()}"
        mark = f"{SIMULATED} " if result.simulated else ""
        card = ModelCard(result.co2_g, mark + source, units.printable(hardware(result)))
    return replace(report, methods=run.paragraph(), totals=run.table(), model_card=card)


def paragraph(result: Result, *, is_total: bool = False) -> str:
    """Write the paragraph for a measurement, or for the sum of several."""
    if result.energy_j is None:
        return joined(NOTHING_MEASURED, *map(units.printable, result.warnings))
    return _Run(result, is_total).paragraph()


def joined(*sentences: str) -> str:
    """Return a paragraph of the sentences that are not empty."""
    return " ".join(filter(None, sentences))


class _Run:
    """One result, which may be the sum of ranks and attempts.

    The attempts of a run log are one job. The parts of a total may be unrelated, so they are never
    said to be ranks or restarts.
    """

    def __init__(self, result: Result, is_total: bool) -> None:
        self._result, self._factors = result, result.factors or Factors()
        self._energy_j, self._bound = result.energy_j or 0.0, units.at_least(result.complete)
        self._parts = parts = parts_of([result], keep_readings=False)[0]
        self._gpu_hours = units.significant(gpu_time_s(parts) / 3600)
        # A command may hold many ranks, and the requests of a server are no ranks at all.
        self._is_job = not (is_total or any(part.result.command for part in parts))
        can_count = all(part.start_s is not None and part.group is None for part in parts)
        self._counts = _ranks_and_restarts(parts) if can_count and result.attempts else None

    def paragraph(self) -> str:
        result, work = self._result, self._result.work
        subject, interval, composition, counting = "A single run", "is a 95% interval", "", ""
        if (count := len(self._parts)) > 1:
            hosts = {part.result.host for part in self._parts}
            where = "" if None in hosts else f" on {units.counted(len(hosts), 'host')}"
            subject = f"In all, {count:,} measurements{where}"
            interval, composition = "adds up their 95% intervals", self._composition()
            counting = "Each board's time counts once, and time between measurements is left out."
        done = f" for {work.count:.12g} {work.unit}" if work else ""
        # A larger energy is shown in kWh anyway.
        kwh = f"{self._bound}{_kwh(self._energy_j)} kWh in " if self._energy_j < J_PER_KWH else ""
        caveat = (
            f"The ± {interval} for the sensor's timing and sampling, and does not cover "
            "run-to-run variation."
        )
        finding = joined(
            composition,
            f"{subject} used {phrases.energy_and_time(result)}{done}.",
            f"That is {kwh}{self._gpu_hours} GPU-hours.",
            counting,
            caveat if result.uncertainty_j else "",
        )
        host = (
            f"Separately, {phrases.host_parts(result)} energy was {phrases.host_energy(result)} by "
            "Linux's RAPL counters, for whole sockets and whatever ran on them."
        )
        has_host = result.host_energy_j is not None
        return joined(compose([result], finding), self.carbon(), host if has_host else "")

    def _composition(self) -> str:
        if not self._counts:
            return ""
        at_once, again = self._counts
        if self._is_job:
            ranks, restarts = units.counted(at_once, "rank"), units.counted(again, "restart")
            return f"The work ran as {ranks} at a time, with {restarts}."
        return f"At most {units.counted(at_once, 'measurement')} ran at a time."

    def carbon(self) -> str:
        """Return sentences on the PUE and on CO₂e, where their factors are set."""
        sentences = []
        if pue := self._factors.pue:
            used = f"{self._bound}{_kwh(self._energy_j * pue)} kWh"
            sentences.append(f"With the facility's overhead (PUE {pue:g}), the GPUs took {used}.")
        if (co2_g := self._result.co2_g) is not None:
            factors = f"{self._factors.co2_g_per_kwh:g} g/kWh{'' if pue else ' and no PUE'}"
            mass = self._bound + phrases.mass(co2_g)
            sentences.append(f"At {factors}, the GPUs' emissions were {mass} CO₂e.")
        return joined(*sentences)

    def table(self) -> Table:
        result, factors = self._result, self._factors
        rows = {"GPU-hours": self._gpu_hours}
        rows["GPU energy (kWh)"] = self._bound + _kwh(self._energy_j, result.uncertainty_j)
        if result.host_energy_j is not None:
            bound = units.at_least(all(cpu.complete for cpu in result.cpus))
            rows[f"{phrases.host_parts(result)} energy (kWh)"] = bound + _kwh(result.host_energy_j)
        if self._counts:
            at_once, again = (f"{count:,}" for count in self._counts)
            if self._is_job:
                rows |= {"Ranks measured": at_once, "Restarts": again}
            else:  # a later start with the same label may also be other work
                rows["Measurements at a time (such as ranks)"] = at_once
                rows["Restarts seen"] = again if again == "0" else f"at most {again}"
        if factors.pue:
            rows["PUE"] = f"{factors.pue:g}"
        if result.co2_g is not None:
            rows["Carbon intensity (g/kWh)"] = f"{factors.co2_g_per_kwh:g}"
            rows["CO₂e of the GPUs"] = self._bound + phrases.mass(result.co2_g)
        return Table(("", "Total"), list(rows.items()))


def _kwh(energy_j: float, uncertainty_j: float | None = None) -> str:
    return units.with_interval(energy_j / J_PER_KWH, (uncertainty_j or 0) / J_PER_KWH)


def _ranks_and_restarts(parts: list[CombinedPart]) -> tuple[int, int]:
    """Return the most parts that ran at once, and how often the work began again.

    Parts that follow each other under different labels are stages of the work, and no restart.
    """
    starts = [(part.offset_s + SAME_MOMENT_S, 1, n) for n, part in enumerate(parts)]
    ends = [
        (part.offset_s + max(part.result.duration_s, 2 * SAME_MOMENT_S), -1, n)
        for n, part in enumerate(parts)
    ]
    events = sorted(starts + ends)
    running = list(accumulate(change for _, change, _ in events))
    attempts: list[list[str]] = []  # the labels of parts that ran with no break between them
    for (_, change, n), count in zip(events, running, strict=True):
        if change == 1:
            attempts += [[]] if count == 1 else []
            attempts[-1].append(parts[n].result.label)
    ranks = max(running)
    restarts = sum(not set(before).isdisjoint(after) for before, after in pairwise(attempts))
    # One rank may also restart while the others go on.
    return ranks, restarts + sum(math.ceil(len(labels) / ranks) - 1 for labels in attempts)


def compose(results: list[Result], finding: str) -> str:
    """Write a paragraph on how some runs were measured, with `finding` and the caveats."""
    gpus = [gpu for result in results for gpu in result.gpus]
    labels = [usage for result in results for usage in result.by_label.values()]
    drivers = _distinct(result.driver_version for result in results)
    driver = f", driver {' and '.join(drivers)}" if drivers else ""
    how = f"computed with gpuenergy {__version__} from a log of the power of"
    if all(result.origin == "live" for result in results):
        how = f"measured with {' and '.join(_distinct(release(_is_older(r)) for r in results))} on"
    sentences = [
        f"GPU energy was {how} "
        f"{' or '.join(_distinct(map(hardware, results)))}{driver}, {_limit(gpus)}.",
        *corrections(gpus),
        _counter(gpus),
        _POOLING if any(one.pooled for one in labels) else "",
        finding,
        *waits(results),
    ]
    if any(result.simulated for result in results):
        sentences.insert(0, SIMULATED)
    codes = {code for result in results for code in result.warning_codes}
    if any(result.exit_status for result in results):
        sentences.append("A measured command ended with an error.")
    if not all(result.complete for result in results):
        cause = "Some readings were missing"
        if "log_unfinished" in codes:
            cause = "The last seconds of a process that did not end normally are missing"
        sentences.append(f"{cause}, so the energy is a lower bound.")
    if "share_estimate" in codes:
        sentences.append(
            "This is an estimate: each moment's energy was divided among the requests then in "
            "progress, by the work that each counted, or equally if they counted none."
        )
    elif any(gpu.shared for gpu in gpus):
        sentences.append("The GPU was shared, and the energy includes that of other work.")
    return units.printable(joined(*sentences, scope(codes)))


def scope(warning_codes: Collection[str]) -> str:
    """Return the last sentences of a paragraph: what the interval and the figures leave out."""
    return joined(_NO_SENSOR if "only_buffer" in warning_codes else _GAIN, _SCOPE)


def release(is_older: bool) -> str:
    """Name the release that measured. Files from before 0.4.0 do not say which it was."""
    return "a release of gpuenergy before 0.4.0" if is_older else f"gpuenergy {__version__}"


def _is_older(result: Result) -> bool:
    return result.origin == "live" and result.id is None


def waits(results: list[Result]) -> list[str]:
    """Say how much of the energy `gpuenergy run` saw before and after its command, if any."""
    phases = [
        usage for one in results for label in (LEAD, TAIL) if (usage := one.by_label.get(label))
    ]
    if (total_j := known_sum(phase.energy_j for phase in phases)) is None:
        return []
    energy = units.energy(total_j / len(results), complete=all(p.complete for p in phases))
    duration = units.duration(sum(phase.duration_s for phase in phases) / len(results))
    mean = " on average" if len(results) > 1 else ""
    return [f"This includes {energy} in {duration}{mean} of idling outside the command."]


def hardware(result: Result) -> str:
    """Name each model with its count, as in "2 × NVIDIA H100 and 1 × NVIDIA L4"."""
    names = Counter(gpu.name or "unnamed GPU" for gpu in result.gpus)
    return " and ".join(f"{count} × {name}" for name, count in names.items())


def limits_w(gpus: Iterable[GpuResult]) -> list[float]:
    """Return every enforced power limit that was seen, lowest first."""
    seen: set[float | None] = set()
    for limit in (gpu.power_limit_w for gpu in gpus):
        seen |= {limit.start, limit.end, *(change.enforced_w for change in limit.changes)}
    return sorted(watts for watts in seen if watts is not None)


def _limit(gpus: list[GpuResult]) -> str:
    # A CSV export has the limit only in its series.
    in_series = (watts for gpu in gpus for watts in gpu.series.enforced_limit_w if watts > 0)
    if not (limits := limits_w(gpus) or sorted(set(in_series))):
        return "at a power limit that was not recorded"
    if len(limits) == 1:
        return f"at a power limit of {limits[0]:g} W"
    return f"at power limits from {limits[0]:g} to {limits[-1]:g} W"


def corrections(gpus: Iterable[GpuResult]) -> list[str]:
    """Return a sentence for each source of power readings that was used."""
    # A profile that is being learnt changes a little from run to run. Describe the last one.
    last = {(gpu.name, gpu.source): gpu for gpu in gpus}
    sources = Counter(name for name, source in last if source)
    return _distinct(_correction(gpu, sources) for gpu in last.values())


def _correction(gpu: GpuResult, sources: Counter[str]) -> str | None:
    """Describe one GPU's source. `sources` has the number of sources for each model of GPU."""
    came = f"of the {gpu.name} came" if len(sources) > 1 else "came"
    came += f" from {_SOURCES[gpu.source]}{' in some cases' if sources[gpu.name] > 1 else ''}"
    if (profile := gpu.profile) is None:
        return f"Energy {came}." if gpu.source == "counter" else None
    return (
        f"Power {came}, updated {sensor_period(profile)}, and was corrected for the sensor's "
        f"response, modelled as {sensor_model(profile)} ({_PROVENANCE[profile.provenance]}; "
        f"{sensor_timing(profile)}), before being integrated."
    )


def _counter(gpus: list[GpuResult]) -> str:
    weights = [gpu.counter.weight if gpu.counter else 0.0 for gpu in gpus]
    if not any(weights):
        return ""
    return (
        f"That integral was averaged with the rise of {_SOURCES['counter']}, by inverse variance, "
        f"which gave the counter {sum(weights) / len(weights):.0%} of the weight."
    )


def _distinct(texts: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(text for text in texts if text))
