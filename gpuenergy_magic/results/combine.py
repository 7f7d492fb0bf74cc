"""Adds up results, so that each board's moment counts once, and so does each unit of work.

`parts.parts_of` decides how much of each result counts. This module adds that up: for each board,
each label and each unit of work.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..arrays import rows_at, running_total
from ..cost import J_PER_KWH, UsedFactors
from ..notices import Notice, WarningCode, one_of_each_kind
from .counts import Counts, add_counts, with_label_counts, work_in
from .cpu_energy import CpuResult, host_energy
from .gpu_summary import GpuSummary
from .overlaps import SAME_MOMENT_S, covered_time_s, energy_curve, length_before, union
from .parts import CombinedPart, DeviceId, PartGpu, boards_of, parts_of
from .phases import PhaseLayout
from .result import SAME_TIME_S, GpuResult, LabelUsage, NestedWork, Result, Series
from .summary import add_gpus
from .usage import ADDING, add_energies, add_over_time, known_sum

T = TypeVar("T")

_CUMULATIVE = [name for name, adding in ADDING.items() if adding.over_time.startswith("sum")]
"""The figures that grow with time, and so shrink when a part is cut."""
_NOTABLE_OVERLAP_SHARE = 0.001
_HIDDEN_SHARE = 0.1
"""A label is incomplete if the labels of other measurements took more than this share of it."""
_MOST_NAMED = 5


class CombineWarning(WarningCode):
    PART_UNITS_DIFFER = (
        "There is no energy for each unit, since the measurements have no unit in common: {units}."
    )
    PARTS_WITHOUT_WORK = (
        "Only {counted} of {parts} measurements counted work. The energy for each unit is right "
        "only if they counted all of it."
    )
    WORK_MAY_OVERLAP = (
        "Measurements that overlap counted work, and the counts were added. That is right for "
        "ranks. If one was nested in another, leave it out."
    )
    SERVER_COUNTED_TWICE = (
        "The work is unknown, since several processes counted one server's metrics at the same "
        "time. Give metrics to only one of them."
    )
    LABELS_HIDDEN = (
        "Measurements gave different labels to one GPU at the same time. That energy went to the "
        "label of the one that began first, and not to {labels}. To see those labels in full, "
        "leave out the measurement that is around the others."
    )


def combine(results: Iterable[Result]) -> Result:
    """Add up results. The sum lists them in `attempts`, so it can be combined again."""
    return Combination(results).result()


class Combination:
    """Some results as `parts`, in the order that they began, with their work and their labels."""

    def __init__(self, results: Iterable[Result], *, keep_readings: bool = True) -> None:
        self.parts, self.notices = parts_of(results, keep_readings)
        """`notices` has the warnings about adding up, without those of the parts."""
        self.label = _common(part.result.label for part in self.parts) or ""
        counting = _outside_old_runs(self.parts)
        if _repeat_a_server(counting):
            counting = []
            self.notices.append(CombineWarning.SERVER_COUNTED_TWICE())
        # Parts with one id are different GPUs of one measurement.
        counted = {part.result.id or part: part.result for part in counting if part.result.counts}
        added, label_counts = _without_nested_work(counted)
        self.counts = add_counts([*added, *_missed_by_outer(counted)])
        unit = self._choose_unit(counted.values(), added)
        self.work = work_in(self.counts, unit)
        """The work that figures are per."""
        if unit is not None:
            self._check_work(counting)
        self.by_label = with_label_counts(_add_labels(self.parts), label_counts, unit)
        """A label's duration is the time in which any part had the label."""
        self._check_labels()

    def part_notices(self) -> Iterator[tuple[CombinedPart, Notice]]:
        """Yield the parts' own warnings, except those about an overlap that has been removed."""
        any_cut = any(part.is_cut for part in self.parts)
        for part in self.parts:
            for notice in part.result.notices:
                if not (any_cut and notice.code == "other_measurement"):
                    yield part, notice

    def _choose_unit(self, results: Iterable[Result], counts: Sequence[Counts]) -> str | None:
        """Return the unit that the results chose if they agree, or else one that all counted."""
        chosen = list(dict.fromkeys(one.work.unit for one in results if one.work))
        if len(chosen) < 2:
            return next(iter(chosen), None)
        working = [own for own in counts if any(own.values())]
        for unit in self.counts:
            if all(unit in own for own in working):
                return unit
        self.notices.append(CombineWarning.PART_UNITS_DIFFER(units=_listed(sorted(chosen))))
        return None

    def _check_work(self, parts: Sequence[CombinedPart]) -> None:
        """Warn if the work may not be all the work that the energy paid for, or may repeat."""
        counting = [part for part in parts if part.result.work]
        others = [part for part in parts if not part.result.work and part.kept.energy_j != 0]
        overlap_j = sum(part.overlap_j for part in counting if part.is_old)
        energy_j = sum(part.kept.energy_j or 0 for part in parts)
        if others:
            counted, in_all = len(counting), len(counting) + len(others)
            self.notices.append(CombineWarning.PARTS_WITHOUT_WORK(counted=counted, parts=in_all))
        elif len(counting) > 1 and overlap_j > _NOTABLE_OVERLAP_SHARE * energy_j:
            self.notices.append(CombineWarning.WORK_MAY_OVERLAP())

    def _check_labels(self) -> None:
        """Mark the labels that have clearly more energy in the parts that were cut, taken alone."""
        cut = (part.outline() for part in self.parts if part.is_cut and part.result.by_label)
        hidden = []
        for name, alone in _add_labels(parts_of(cut, keep_readings=True)[0]).items():
            usage = self.by_label[name]
            least_j = (alone.energy_j or 0.0) - (alone.uncertainty_j or 0.0)
            most_j = (usage.energy_j or 0.0) + (usage.uncertainty_j or 0.0)
            if name and most_j < (1 - _HIDDEN_SHARE) * least_j:
                hidden.append(f'"{name}"')
                self.by_label[name] = replace(usage, complete=False, mean_power_w=None)
        if hidden:
            self.notices.append(CombineWarning.LABELS_HIDDEN(labels=_listed(hidden)))

    def factors(self) -> UsedFactors | None:
        """Return factors that give the sum of the parts' costs, and of their carbon."""
        energies_j: defaultdict[UsedFactors, float] = defaultdict(float)
        for part in self.parts:
            if part.kept.energy_j and part.result.factors:
                energies_j[part.result.factors] += part.kept.energy_j
        return _mean_factors(energies_j)

    def result(self) -> Result:
        """Return the sum as one result. Its time leaves out the waits in which no part ran."""
        results = [part.result for part in self.parts]
        if not results:
            return Result(duration_s=0.0)
        if len(results) == 1:
            return replace(results[0], attempts=results)
        last_part = max(self.parts, key=lambda part: part.end_s)
        last, duration_s = last_part.result, last_part.end_s
        gpus = [_joined_gpu(own, duration_s) for own in boards_of(self.parts).values()]
        numbers = [gpu.nvml_index for gpu in gpus if gpu.nvml_index is not None]
        if len(set(numbers)) < len(numbers):  # each host has a "GPU 0"
            gpus = [replace(gpu, nvml_index=None) for gpu in gpus]
        whole = add_gpus([GpuSummary.of(gpu) for gpu in gpus], PhaseLayout(duration_s))
        hosts = {result.host for result in results}
        where = f" on {len(hosts)} hosts" if len(hosts) > 1 else ""
        cpus = _joined_cpus(self.parts, len(hosts) > 1)
        drivers = sorted({result.driver_version for result in results if result.driver_version})
        return replace(
            whole,
            id=_sum_id(results),
            complete=all(result.complete for result in results),
            mean_power_w=whole.energy_j / duration_s if whole.energy_j and duration_s else None,
            label=self.label,
            simulated=any(result.simulated for result in results),
            origin="live" if all(result.origin == "live" for result in results) else "log",
            notices=self.notices + one_of_each_kind(one for _, one in self.part_notices()),
            coverage=(
                f"{len(results)} measurements{where}. Each board's time counts once, and waits "
                "between measurements are left out."
            ),
            started_at=results[0].started_at,
            started_unix_s=results[0].started_unix_s,
            host=_common(hosts),
            driver_version=" and ".join(drivers) or None,
            work=self.work,
            counts=self.counts,
            by_label=self.by_label,
            factors=self.factors() or last.factors,
            command=last.command,
            exit_status=last.exit_status,
            attempts=results,
            **vars(host_energy(cpus, "" if cpus else last.host_coverage)),
        )


def _sum_id(results: Sequence[Result]) -> str | None:
    """Return an id that two sums share only if they hold the same measurements, equally long."""
    if not all(result.id for result in results):
        return None
    contents = " ".join(f"{result.id} {result.duration_s:.4f}" for result in results)
    return hashlib.sha256(contents.encode()).hexdigest()[:16]


def _common(values: Iterable[T]) -> T | None:
    """Return the value that all have, ignoring None. Return None if they differ."""
    distinct = set(values) - {None}
    return distinct.pop() if len(distinct) == 1 else None


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_NAMED], "..."][: len(names)])


def _without_nested_work(
    results: Mapping[str | CombinedPart, Result],
) -> tuple[list[Counts], list[tuple[str, Counts]]]:
    """Return the counts of each result, and of its labels, less those that another result has too.

    Each result is under its id, or under its part if it has none.
    """
    added, label_counts = [], []
    for result in results.values():
        nested = [one for one in result.nested_work if any(i in results for i in one.also_in)]
        counts, labels = {}, result.by_label.items()
        for unit, count in result.counts.items():
            repeated = [one for one in nested if one.unit == unit]
            counts[unit] = max(count - sum(one.count for one in repeated), 0.0)
            own = {name: one.counts[unit] for name, one in labels if unit in one.counts}
            kept = _less_nested(own if labels else {"": count}, repeated)
            label_counts += [(name, {unit: left}) for name, left in kept if left]
        added.append(counts)
    return added, label_counts


def _missed_by_outer(results: Mapping[str | CombinedPart, Result]) -> Iterator[Counts]:
    """Yield the nested work that is more than its outer results hold, as when those were killed."""
    nested: defaultdict[tuple[str, frozenset[str]], float] = defaultdict(float)
    for result in results.values():
        for work in result.nested_work:
            if outer := frozenset(one for one in work.also_in if one in results):
                nested[work.unit, outer] += work.count
    for (unit, outer), count in nested.items():
        yield {unit: max(count - max(results[one].counts.get(unit, 0) for one in outer), 0.0)}


def _less_nested(counts: dict[str, float], nested: list[NestedWork]) -> Iterator[tuple[str, float]]:
    """Yield each label with its count, less the work that an outer measurement counted too."""
    nested_counts: defaultdict[str, float] = defaultdict(float)
    for work in nested:
        nested_counts[work.label] += work.count
    # A result with very many labels merges the later ones under its last label. Subtract the
    # nested work of the merged labels from the end.
    unmatched = sum(count for name, count in nested_counts.items() if name not in counts)
    for name, count in reversed(counts.items()):
        left = max(count - nested_counts[name], 0.0)
        yield name, max(left - unmatched, 0.0)
        unmatched = max(unmatched - left, 0.0)


def _add_labels(parts: Sequence[CombinedPart]) -> dict[str, LabelUsage]:
    """Add up the energy that each label keeps in the parts. This leaves out the work."""
    if not any(part.result.by_label for part in parts):
        return {}
    usages: defaultdict[str, list[LabelUsage]] = defaultdict(list)
    periods: defaultdict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for part in parts:
        labels = part.kept_labels()
        for name, usage in labels.items():
            usages[name].append(usage)
        for name, period in part.periods(labels):
            periods[name].append(period)
    return {name: joined_label(own, covered_time_s(periods[name])) for name, own in usages.items()}


def joined_label(usages: Sequence[LabelUsage], duration_s: float) -> LabelUsage:
    """Add up one label's figures. It has no peak if it ran in several measurements at once."""
    energy = add_energies(usages)
    kept = [one for one in usages if one.energy_j != 0] or usages  # those not wholly cut away
    has_mean = duration_s and all(one.mean_power_w is not None for one in kept)
    peaks_w = [one.peak_power_w for one in kept if one.peak_power_w is not None]
    in_turn = sum(one.duration_s for one in kept) <= duration_s + SAME_MOMENT_S
    return LabelUsage(
        **vars(energy),
        count=sum(one.count for one in kept),
        duration_s=duration_s,
        systematic_j=known_sum(one.systematic_j for one in usages),
        mean_power_w=energy.energy_j / duration_s if energy.energy_j and has_mean else None,
        peak_power_w=max(peaks_w) if in_turn and len(peaks_w) == len(kept) else None,
        pooled=any(one.pooled for one in usages),
    )


def _outside_old_runs(parts: Sequence[CombinedPart]) -> list[CombinedPart]:
    """Drop the parts inside a `gpuenergy run` from before 0.4.0. That run counted their work."""
    runs: defaultdict[DeviceId, list[tuple[float, float]]] = defaultdict(list)
    for part in parts:
        result = part.result
        if part.is_old and result.command and result.work and part.start_s is not None:
            for board in part.boards:
                runs[board.device].append((part.start_s, part.start_s + result.duration_s))

    def is_inside(part: CombinedPart) -> bool:
        if part.result.command or part.start_s is None:
            return False
        periods = (period for board in part.boards for period in runs.get(board.device, ()))
        return any(start_s <= part.start_s <= end_s for start_s, end_s in periods)

    return [part for part in parts if not is_inside(part)]


def _repeat_a_server(parts: Sequence[CombinedPart]) -> bool:
    """Whether two parts counted one server's page at the same time, and neither knew of that."""
    readers: defaultdict[str, list[CombinedPart]] = defaultdict(list)
    for part in parts:
        ids = {one for work in part.result.nested_work for one in work.also_in}
        for server in (one for one in ids if one.startswith("server:")):
            still_open = [one for one in readers[server] if one.end_s > part.offset_s]
            if any(one.result.id not in {*ids, part.result.id} for one in still_open):
                return True
            readers[server] = [*still_open, part]
    return False


def _joined_cpus(parts: Sequence[CombinedPart], name_hosts: bool) -> list[CpuResult]:
    """Add up each CPU and DRAM zone over the parts. If a part has none, all are incomplete."""
    zones: dict[str, CpuResult] = {}
    all_read = all(part.result.cpus for part in parts)
    for part in parts:
        for cpu, coverage in zip(part.result.cpus, part.cpus, strict=True):
            name = f"{part.result.host} {cpu.name}" if name_hosts else cpu.name
            earlier = zones.get(name) or CpuResult(name=name, kind=cpu.kind, complete=all_read)
            energy_j = known_sum([earlier.energy_j, coverage.kept_j if coverage else None])
            zones[name] = replace(
                earlier, energy_j=energy_j, complete=earlier.complete and cpu.complete
            )
    return list(zones.values())


def _joined_gpu(own: Sequence[tuple[CombinedPart, PartGpu]], duration_s: float) -> GpuResult:
    """Return one board's figures from all the parts that measured it."""
    boards, usages = [board for _, board in own], []
    for board in boards:
        gpu, coverage = board.gpu, board.coverage
        if coverage and coverage.kept_s:
            if coverage.is_cut and gpu.energy_j:
                fraction = coverage.kept_j / gpu.energy_j
                scaled = {n: value * fraction for n in _CUMULATIVE if (value := getattr(gpu, n))}
                gpu = replace(gpu, **scaled)
            usages.append((gpu, sum(end_s - start_s for start_s, end_s in coverage.kept_s)))
    usage = replace(add_over_time(usages), **vars(add_energies(board.kept for board in boards)))
    if any(gpu.uncorrected_energy_j is None for gpu, _ in usages):  # as after a kill
        usage = replace(usage, uncorrected_energy_j=None)
    series, known_s = _joined_series(own, duration_s)
    if usage.energy_j and known_s:
        usage = replace(usage, mean_power_w=usage.energy_j / known_s)
    first, last = boards[0].gpu.power_limit_w, boards[-1].gpu.power_limit_w
    return replace(
        usages[0][0] if usages else boards[0].gpu,
        **vars(usage),
        power_limit_w=replace(first, end=last.end, requested_end=last.requested_end),
        shared=any(board.gpu.shared for board in boards),
        series=series,
        counter=None,
        trace=None,
    )


def _joined_series(
    own: Sequence[tuple[CombinedPart, PartGpu]], duration_s: float
) -> tuple[Series, float]:
    """Return a board's series along the shared clock, and how much of that time is known."""
    known = [(part, board.gpu.series, board.coverage) for part, board in own if board.coverage]
    pieces = [(coverage, kept) for *_, coverage in known for kept in coverage.kept_s]
    nodes_s, used_j = energy_curve(pieces)
    time_s = np.union1d(nodes_s.round(7), [round(duration_s, 7)])
    known_s = length_before(union(kept for _, kept in pieces), time_s)
    # Rounding leaves a little power after a piece has ended, so drop any in unknown time.
    steps_j = np.diff(np.interp(time_s, nodes_s, used_j)) * (np.diff(known_s) > SAME_TIME_S)

    names = ("sm_clock_mhz", "temperature_c", "utilization_pct")
    status = {name: np.full(len(time_s), np.nan) for name in names}
    for part, series, coverage in known:
        if np.isnan(series.sm_clock_mhz).all():
            continue
        for interval in coverage.kept_s:
            rows = slice(*np.searchsorted(time_s, interval))
            source = rows_at(series.time_s + part.offset_s, time_s[rows])
            for name in names:
                status[name][rows] = getattr(series, name)[source]
    joined = Series.of_energy(time_s, running_total(steps_j), time_s - known_s, **status)
    return joined, float(known_s[-1])


def _mean_factors(energies_j: Mapping[UsedFactors, float]) -> UsedFactors | None:
    """Return factors that give the total cost and carbon of energy used under different ones."""
    if len(energies_j) < 2:
        return next(iter(energies_j), None)
    facility_kwh = sum(own.facility_kwh(energy_j) for own, energy_j in energies_j.items())

    def mean(figure: Callable[[UsedFactors, float], float | None]) -> float | None:
        values = [figure(factors, energy_j) for factors, energy_j in energies_j.items()]
        return None if None in values else sum(filter(None, values)) / facility_kwh

    currency, *other_currencies = {own.currency for own in energies_j}
    pue = max(facility_kwh * J_PER_KWH / sum(energies_j.values()), 1.0)
    return UsedFactors(
        price_per_kwh=None if other_currencies else mean(UsedFactors.cost),
        currency="" if other_currencies else currency,
        co2_g_per_kwh=mean(UsedFactors.co2_g),
        pue=pue if any(own.pue for own in energies_j) else None,
        note=(
            "The measurements have different factors. A total takes their means by energy, and "
            "has a figure only if all have its factor, and cost only in one currency."
        ),
    )
