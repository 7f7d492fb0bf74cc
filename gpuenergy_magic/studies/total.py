"""`Total`: the sum of ranks, nodes and attempts, with figures for each host and each board."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from ..cost import Priced, UsedFactors, configured_factors
from ..errors import GpuEnergyError
from ..measurement import Measurement, result_of
from ..notices import UNCODED, Notice, prefixed, to_stored
from ..report import methods, phrases, units
from ..report.model import Cells, Report, Row, Table
from ..report.plots import Bar, Bars
from ..report.result_view import label_table
from ..results.combine import Combination, combine
from ..results.parts import CombinedPart, boards_of, gpu_time_s, running_time_s
from ..results.result import LabelUsage, PerUnit, Result, Work
from ..results.usage import Energy, add_energies, known_sum
from .study import Study, StudyWarning, columns_of, notices_of

_MANY_HOSTS = 32
"""With more hosts, the table moves below the warnings so as not to hide them, and bars stand up."""
_MAX_WARNINGS = 8


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class _Sum(Energy):
    """The figures that a board, a host and the whole all have."""

    duration_s: float
    """The time in which any of its parts ran. Waits between attempts are left out."""


@dataclass(frozen=True, kw_only=True)
class BoardTotal(_Sum):
    uuid: str
    name: str


@dataclass(frozen=True, kw_only=True)
class HostTotal(_Sum):
    host: str | None
    part_count: int
    host_energy_j: float | None
    host_complete: bool
    gpus: list[BoardTotal]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Total(_Sum, Study, Priced, PerUnit):
    """Several results as one, in which each board's time counts once. Make one with `total()`."""

    _FORMAT = "gpuenergy-total"
    _TITLE = "GPU energy in total"

    label: str = ""
    mean_power_w: float | None
    gpu_time_s: float
    """The sum of the boards' durations."""
    overlap_j: float
    """The energy that more than one part holds, and that the total counts only once."""
    started_at: str | None
    work: Work | None
    counts: dict[str, float] = field(default_factory=dict)
    by_label: dict[str, LabelUsage] = field(default_factory=dict)
    host_energy_j: float | None
    host_complete: bool
    hosts: list[HostTotal]
    parts: list[Measurement]
    """Each rank and attempt, with its own figures, and without its readings."""

    def methods(self) -> str:
        return methods.paragraph(as_result(self), is_total=True)

    def _page(self) -> Report:
        return methods.for_paper(super()._page(), as_result(self), is_total=True)

    def _summary(self) -> Report:
        whole, many = as_result(self), len(self.hosts) > _MANY_HOSTS
        measurements = units.counted(len(self.parts), "measurement")
        if all(host.host is not None for host in self.hosts):
            measurements += f" on {units.counted(len(self.hosts), 'host')}"
        hours = self.gpu_time_s / 3600
        gpu_hours = f"{units.significant(hours)} GPU-hours" if hours >= 0.1 else ""
        hosts = Table.of(map(self._host_row, self.hosts))
        labels = label_table(self.by_label, self.energy_j, self.duration_s)
        work = [phrases.work_rate(self, count, unit) for unit, count in self.counts.items()]
        overlap = (
            "Some measurements covered the same GPU at the same time. That time counts once, which "
            f"leaves out {units.energy(self.overlap_j)}."
        )
        return Report(
            label=self.label,
            simulated=self.simulated,
            lead=phrases.energy_in(self, units.duration(self.duration_s)),
            context=[measurements, phrases.hardware(whole.gpus), gpu_hours],
            lead_table=None if many else hosts,
            tables=[labels, hosts] if many else [labels],
            notes=[
                overlap if self.overlap_j else "",
                *(work if self.work else []),
                phrases.cost_line(self),
                phrases.host_line(whole),
            ],
            warnings=self.warnings,
            footnotes=[phrases.interval_note(self.warning_codes)] if self.uncertainty_j else [],
        )

    def _host_row(self, host: HostTotal) -> Cells:
        cpu = units.energy(host.host_energy_j, None, host.host_complete)
        return {
            "Host": _host_name(host),
            "Energy": units.energy_of(host),
            "GPUs": str(len(host.gpus)),
            "Time": units.duration(host.duration_s),
            "Measurements": f"{host.part_count:,}",
            "CPU, DRAM": None if self.host_energy_j is None else cpu,
        }

    def _rows(self) -> list[Row]:
        names = ["host", "energy_j", "uncertainty_j", "complete", "duration_s", "part_count"]
        names += ["host_energy_j", "host_complete"]
        return [
            columns_of(host, *names) | {"gpu_count": len(host.gpus), "simulated": self.simulated}
            for host in self.hosts
        ]

    def _row_results(self) -> list[Result]:
        parts = [result_of(part) for part in self.parts]
        return [combine(part for part in parts if part.host == own.host) for own in self.hosts]

    def _plot(self) -> Bars | None:
        known = [(host, host.energy_j) for host in self.hosts if host.energy_j is not None]
        if not known:
            return None
        unit, unit_j = units.energy_unit(max(energy_j for _, energy_j in known))
        bars = [Bar(_host_name(host), j / unit_j, units.energy_of(host)) for host, j in known]
        many = len(bars) > _MANY_HOSTS
        title = f"GPU energy of each host ({unit})" if many else "GPU energy of each host"
        return Bars(title, bars, self.simulated, upright=many)


_combined: WeakKeyDictionary[Total, Result] = WeakKeyDictionary()
"""A cache for `as_result`. A `cached_property` has a lock, which a fork could inherit held."""


def as_result(total: Total) -> Result:
    """Return the total's parts combined into one result."""
    if total not in _combined:
        _combined[total] = replace(
            combine(map(result_of, total.parts)),
            **vars(add_energies([total])),  # more exact, as the parts no longer have their readings
            label=total.label,
            factors=total.factors,
            notices=notices_of(total),
        )
    return _combined[total]


def _host_name(host: HostTotal) -> str:
    return host.host or "(host not recorded)"


def total_of(results: Iterable[Result], label: str) -> Total:
    """Add up results. With no `label`, the total has the label that all of them have."""
    today = configured_factors()
    combination = Combination((_with_factors(one, today) for one in results), keep_readings=False)
    if not (parts := combination.parts):
        raise GpuEnergyError("There is nothing to add up. Give one or more results or files.")
    by_host: defaultdict[str | None, list[CombinedPart]] = defaultdict(list)
    for part in parts:
        by_host[part.result.host].append(part)
    hosts = [
        HostTotal(host=host, part_count=len(own), gpus=_board_totals(own), **_sums(own))
        for host, own in sorted(by_host.items(), key=lambda item: _natural_order(item[0] or ""))
    ]
    sums = _sums(parts)
    energy_j, duration_s = sums["energy_j"], sums["duration_s"]
    notices = combination.notices + _part_notices(combination, len(hosts))
    if len({part.result.simulated for part in parts if part.result.gpus}) > 1:
        notices.insert(0, StudyWarning.SIMULATED_AND_REAL())
    return Total(
        **sums,
        label=label or combination.label,
        simulated=any(part.result.simulated for part in parts),
        mean_power_w=energy_j / duration_s if energy_j is not None and duration_s else None,
        gpu_time_s=gpu_time_s(parts),
        overlap_j=sum(part.overlap_j for part in parts),
        started_at=parts[0].result.started_at,
        work=combination.work,
        counts=combination.counts,
        by_label=combination.by_label,
        factors=combination.factors() or today,
        hosts=hosts,
        parts=[Measurement(part.outline()) for part in parts],
        **to_stored(notices),
    )


def _with_factors(result: Result, today: UsedFactors) -> Result:
    """Give today's factors to a result that has neither a price nor a carbon intensity."""
    if result.attempts:
        return replace(result, attempts=[_with_factors(one, today) for one in result.attempts])
    own = result.factors
    unpriced = own is None or (own.price_per_kwh is None and own.co2_g_per_kwh is None)
    return replace(result, factors=today) if unpriced and own != today else result


def _board_totals(parts: Sequence[CombinedPart]) -> list[BoardTotal]:
    totals = []
    for uses in boards_of(parts).values():
        gpu, energy = uses[0][1].gpu, add_energies(board.kept for _, board in uses)
        time_s = running_time_s(part for part, _ in uses)
        totals.append(BoardTotal(uuid=gpu.uuid, name=gpu.name, duration_s=time_s, **vars(energy)))
    return sorted(totals, key=lambda board: board.uuid)


def _sums(parts: Sequence[CombinedPart]) -> dict[str, Any]:
    """Return the fields that `HostTotal` and `Total` both have."""
    return {
        **vars(add_energies(part.kept for part in parts)),
        "duration_s": running_time_s(parts),
        "host_energy_j": known_sum(one.kept_j for part in parts for one in part.cpus if one),
        "host_complete": all(
            part.result.cpus and all(cpu.complete for cpu in part.result.cpus) for part in parts
        ),
    }


def _part_notices(combination: Combination, host_count: int) -> list[Notice]:
    """Return one of each kind of the parts' warnings, with where it arose."""
    kinds: dict[str, tuple[Notice, dict[CombinedPart, None]]] = {}
    for part, notice in combination.part_notices():
        kind = str(notice) if notice.code == UNCODED else notice.code
        kinds.setdefault(kind, (notice, {}))[1][part] = None
    notices = []
    for notice, concerned in kinds.values():
        first = next(iter(concerned)).result
        where = f"In {len(concerned):,} of {len(combination.parts):,} measurements"
        if first.host and host_count > 1:
            where += f", {'first ' if len(concerned) > 1 else ''}on {first.host}"
        notices.append(prefixed(where, notice) if len(combination.parts) > 1 else notice)
    if (excess := len(notices) - _MAX_WARNINGS) > 0:
        notices[_MAX_WARNINGS:] = [StudyWarning.MORE_PART_WARNINGS(count=excess)]
    return notices


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts node2 before node10."""
    return [(len(piece) if piece.isdigit() else 0, piece) for piece in re.split(r"(\d+)", name)]
