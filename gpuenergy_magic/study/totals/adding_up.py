"""`total`: from ranks, nodes and attempts to one result."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ...analysis.result import GpuResult
from ...analysis.usage import Energy, HasEnergy, add_energies, known_sum
from ...errors import GpuEnergyError
from ...factor_settings import configured_factors
from ...measurement import Measurement
from ...notices import UNCODED, Notice, prefixed, to_stored
from ...recording.marks import encodable
from ...render import units
from ..study_warnings import StudyWarning
from .mean_factors import mean_factors, with_factors
from .overlaps import Use, count_once, covered_time_s
from .parts import Device, Part, board_of
from .total_figures import BoardTotal, HostTotal
from .total_inputs import Input, results_in
from .total_report import Total
from .total_work import total_work

_MAX_WARNINGS = 8


def total(results: Input | Iterable[Input], *more: Input, label: str = "") -> Total:
    """Add up ranks, nodes and attempts. Each board's time counts once, even where they overlap.

    results: measurements, repeats and totals, or the paths of those, of run logs and of power logs.
    label: a name for the total. By default, the one that all of them have.
    """
    distinct: dict[object, Part] = {}
    repeated, today = 0, configured_factors()
    for result in results_in(results, more):
        part = Part(with_factors(result, today))
        repeated += distinct.setdefault(part.identity, part) is not part
    if not distinct:
        raise GpuEnergyError("There is nothing to add up. Give one or more results or files.")
    parts = sorted(distinct.values(), key=lambda part: (part.start_s is None, part.start_s or 0))
    notices = [StudyWarning.GIVEN_TWICE(count=repeated)] if repeated else []
    notices += _settle_overlaps(parts)

    by_host: defaultdict[str | None, list[Part]] = defaultdict(list)
    for part in parts:
        by_host[part.result.host].append(part)
    hosts = [
        HostTotal(host=host, part_count=len(own), gpus=boards, **_sum(own, boards), **_cpus(own))
        for host, own in sorted(by_host.items(), key=lambda item: _natural_order(item[0] or ""))
        for boards in [_boards(own)]
    ]
    whole = _sum(parts, hosts)
    energy_j, duration_s = whole["energy_j"], whole["duration_s"]
    labels = {part.result.label for part in parts}
    work, doubts = total_work(parts)
    notices += doubts
    if len({part.result.simulated for part in parts if part.result.gpus}) > 1:
        notices.append(StudyWarning.SIMULATED_AND_REAL())
    return Total(
        **whole,
        **_cpus(parts),
        label=encodable(str(label)) or (labels.pop() if len(labels) == 1 else ""),
        simulated=any(part.result.simulated for part in parts),
        mean_power_w=energy_j / duration_s if energy_j is not None and duration_s else None,
        gpu_time_s=_gpu_time_s(parts),
        overlap_j=sum(part.overlap_j for part in parts),
        started_at=parts[0].result.started_at,
        work=work,
        factors=mean_factors(parts, today),
        hosts=hosts,
        parts=[Measurement(part.outline()) for part in parts],
        **to_stored(notices + _own_notices(parts, len(hosts))),
    )


def _settle_overlaps(parts: Sequence[Part]) -> list[Notice]:
    """Decide what counts of each use, and warn of those that cannot be placed."""
    by_device: defaultdict[Device, list[tuple[Part, Use]]] = defaultdict(list)
    for part in parts:
        for device, use in part.uses():
            by_device[device].append((part, use))
    unplaced = set()
    for device, uses in by_device.items():
        wholes: list[tuple[float, Use]] = []
        shares: list[tuple[float, Use]] = []
        for part, use in uses:
            if device.identified and part.start_s is not None:
                (shares if part.is_share else wholes).append((part.start_s, use))
            else:
                use.kept_s = list(use.known_s)
                unplaced |= {part} if len(uses) > 1 else set()
        count_once(wholes, shares)
    return [StudyWarning.OVERLAP_UNKNOWN(count=len(unplaced))] if unplaced else []


def _boards(parts: Sequence[Part]) -> list[BoardTotal]:
    """The boards of one host."""
    seen: defaultdict[str, list[tuple[Part, GpuResult, Energy]]] = defaultdict(list)
    for part in parts:
        for gpu, kept in part.kept():
            seen[gpu.uuid].append((part, gpu, kept))
    return [
        BoardTotal(
            uuid=uuid,
            name=own[0][1].name,
            duration_s=_time_s([part for part, _, _ in own]),
            **_added([kept for _, _, kept in own])._asdict(),
        )
        for uuid, own in sorted(seen.items())
    ]


def _added(energies: Sequence[HasEnergy]) -> Energy:
    """As `add_energies`, but with no interval if some of the energy has none."""
    added = add_energies(energies)
    if any(one.energy_j and one.uncertainty_j is None for one in energies):
        return added._replace(uncertainty_j=None)
    return added


def _sum(parts: Sequence[Part], rows: Sequence[HasEnergy]) -> dict[str, Any]:
    """The fields of a `Sum` of some parts, whose energy is in these boards or hosts."""
    added = _added(rows)
    complete = added.complete and all(part.result.complete for part in parts)
    return {**added._asdict(), "complete": complete, "duration_s": _time_s(parts)}


def _time_s(parts: Sequence[Part]) -> float:
    return covered_time_s([(part.start_s, part.result.duration_s) for part in parts])


def _gpu_time_s(parts: Sequence[Part]) -> float:
    by_board: defaultdict[object, list[Part]] = defaultdict(list)
    for part in parts:
        for gpu in part.result.gpus:
            board = board_of(part.result, gpu)
            by_board[board if board.identified else (board, part)].append(part)
    return sum(map(_time_s, by_board.values()))


def _cpus(parts: Sequence[Part]) -> dict[str, Any]:
    return {
        "host_energy_j": known_sum(use.kept_j for part in parts for use in part.cpu_uses if use),
        "host_complete": all(
            part.result.cpus and all(cpu.complete for cpu in part.result.cpus) for part in parts
        ),
    }


def _own_notices(parts: Sequence[Part], host_count: int) -> list[Notice]:
    """One of each kind of the parts' warnings, with where it arose."""
    kinds: dict[str, tuple[Notice, dict[Part, None]]] = {}
    for part in parts:
        for notice in part.result.notices:
            kind = str(notice) if notice.code == UNCODED else notice.code
            kinds.setdefault(kind, (notice, {}))[1][part] = None
    notices = []
    for notice, concerned in kinds.values():
        first = next(iter(concerned)).result
        place = f"On {first.host}" if first.host and host_count > 1 else "In one measurement"
        if len(concerned) > 1:
            place += f", and likewise in {units.count(len(concerned) - 1)} more"
        notices.append(prefixed(place, notice) if len(parts) > 1 else notice)
    if len(notices) > _MAX_WARNINGS:
        notices[_MAX_WARNINGS:] = [
            StudyWarning.MORE_PART_WARNINGS(count=len(notices) - _MAX_WARNINGS)
        ]
    return notices


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Puts node2 before node10."""
    return [(len(piece) if piece.isdigit() else 0, piece) for piece in re.split(r"(\d+)", name)]
