"""Decides how much of each result counts, among those that `combine` adds up.

1. Copies of one measurement are dropped. Each measurement that is left is a `CombinedPart`.
2. The parts are placed on one clock, which leaves out the waits in which no part ran.
3. Where parts overlap on a device, `overlaps.count_once` decides which part keeps that time.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import sums_by
from ..notices import Notice, WarningCode
from .counts import with_label_counts
from .overlaps import SAME_MOMENT_S, DeviceCoverage, count_once, covered_time_s
from .phases import MOST_DETAILED, NO_SPANS, spans_of
from .result import GpuResult, LabelUsage, Phase, Result, Series, unix_start_s
from .usage import Energy, add_energies

_NO_SERIES = Series.of_power(np.empty(0), np.empty(0))
_FEW_PHASES = 32
"""An outline keeps up to this many phases even if it is not cut, since a later sum may cut it."""
_ROUNDING_SHARE = 1e-3
"""Rounding may make the labels differ from the whole by this share of the energy."""
_EXACT_START_S = 1e-4
"""The slack of a start that is known to the microsecond. A run log rounds durations to this."""


class PartWarning(WarningCode):
    GIVEN_TWICE = "Copies of a measurement count once. Left out: {count}."
    OVERLAP_UNKNOWN = (
        "{count} of these do not say when they ran or on which board, so they count in full. If "
        "they cover a board at the same time as another, the total is too high."
    )
    SHARE_GROUPS_OVERLAP = (
        "Several processes each divided the same GPU among their own requests. That time counts "
        "once, so the total is less than the sum of the requests."
    )


class DeviceId(NamedTuple):
    """Identifies one GPU or CPU across results."""

    name: str
    host: str | None
    """None for a real UUID, which is enough even where containers give one host many names."""
    simulated: bool

    @property
    def identified(self) -> bool:
        """False for a log's "index-0" with no host, which could be any machine's first GPU."""
        return self.host is not None or _is_uuid(self.name)


def _is_uuid(name: str) -> bool:
    """Return False for a log's index or bus id, and for our stand-in for an unreadable UUID."""
    return name.startswith("GPU-") and not name.startswith("GPU-unknown")


@dataclass(eq=False, slots=True)
class PartGpu:
    """One GPU of a part."""

    device: DeviceId
    gpu: GpuResult
    coverage: DeviceCoverage | None
    """None if the GPU's energy is unknown."""

    @property
    def kept(self) -> Energy:
        """The energy that counts, once overlaps are removed."""
        gpu, coverage = self.gpu, self.coverage
        if coverage is None or not coverage.is_cut:
            return gpu
        kept_j = coverage.kept_j
        half_j = None if kept_j else 0.0
        if kept_j and gpu.uncertainty_j is not None:
            # The piece takes its share of the variance, as a window of a saved series does.
            half_j = gpu.uncertainty_j * math.sqrt(kept_j / coverage.used_j[-1])
            half_j += coverage.cut_uncertainty_j
        return Energy(energy_j=kept_j, uncertainty_j=half_j, complete=gpu.complete)


class CombinedPart:
    """One result, with a coverage for each of its devices.

    Without `keep_readings` it drops the result's series, so that a thousand parts fit in memory.
    """

    def __init__(self, result: Result, keep_readings: bool) -> None:
        self.start_s = unix_start_s(result)
        self.offset_s = 0.0
        """The start on the clock that all the parts share. See `place`."""
        self.group = result.share_group
        if self.group is None and "share_estimate" in result.warning_codes:
            self.group = ""  # files from before 0.4.0 name no group
        self.spans = (
            spans_of(result.phases) if 0 < len(result.phases) <= MOST_DETAILED else NO_SPANS
        )
        rows = len(result.phases) + sum(len(gpu.series.time_s) for gpu in result.gpus)
        # A server has very many short requests, and each is already as small as its outline.
        self._is_small = self.group is not None and rows <= _FEW_PHASES
        self.result = result
        duration_s, exact_s = result.duration_s, self.spans.windows_s.ravel()
        self.cpus = [DeviceCoverage.of(cpu, duration_s, exact_s) for cpu in result.cpus]
        self.boards: list[PartGpu] = []
        for gpu in result.gpus:
            # Every simulated host has the same UUIDs, so a simulated GPU also needs its host.
            is_unique = _is_uuid(gpu.uuid) and not result.simulated
            device = DeviceId(gpu.uuid, None if is_unique else result.host, result.simulated)
            self.boards.append(PartGpu(device, gpu, DeviceCoverage.of(gpu, duration_s, exact_s)))
        if not (keep_readings or self._is_small):
            for board in self.boards:
                board.gpu = replace(board.gpu, series=_NO_SERIES, trace=None)
            self.result = replace(result, gpus=[board.gpu for board in self.boards], phases=[])

    def coverages(self) -> Iterator[tuple[DeviceId, DeviceCoverage]]:
        """Yield each GPU and CPU whose energy is known."""
        yield from ((board.device, board.coverage) for board in self.boards if board.coverage)
        for cpu, coverage in zip(self.result.cpus, self.cpus, strict=True):
            if coverage:
                yield DeviceId(cpu.name, self.result.host, self.result.simulated), coverage

    def place(self, offset_s: float) -> None:
        """Move the coverages to the shared clock, on which this part starts at `offset_s`."""
        self.offset_s = offset_s
        for _, coverage in self.coverages():
            coverage.shift(offset_s)
            if self.result.started_unix_s is not None and self.result.origin == "live":
                coverage.slack_s = _EXACT_START_S

    @property
    def end_s(self) -> float:
        """The end on the clock that all the parts share."""
        return self.offset_s + self.result.duration_s

    @property
    def is_old(self) -> bool:
        """Whether the result was saved before 0.4.0, and so does not say which work was nested."""
        return self.result.id is None or (self.result.started_unix_s is None and not self.group)

    @property
    def is_cut(self) -> bool:
        return any(board.coverage and board.coverage.is_cut for board in self.boards)

    @cached_property
    def kept(self) -> Energy:
        """The GPU energy that counts, once overlaps are removed."""
        kept = add_energies(board.kept for board in self.boards)
        return replace(kept, complete=kept.complete and self.result.complete)

    @property
    def overlap_j(self) -> float:
        """The GPU energy that does not count, because another part counts the same time."""
        return sum((one.gpu.energy_j or 0.0) - (one.kept.energy_j or 0.0) for one in self.boards)

    def kept_labels(self) -> dict[str, LabelUsage]:
        """Return each label's usage with only the energy that counts. "" is the unlabelled time."""
        result, labels = self.result, dict(self.result.by_label)
        whole_j = result.energy_j or 0.0
        unlabelled_j = whole_j - sum(usage.energy_j or 0.0 for usage in labels.values())
        if not labels or (unlabelled_j > _ROUNDING_SHARE * whole_j and "" not in labels):
            labels[""] = LabelUsage(
                count=1,
                duration_s=max(result.duration_s - sum(u.duration_s for u in labels.values()), 0),
                energy_j=result.energy_j and unlabelled_j,
                uncertainty_j=result.uncertainty_j,
                complete=result.complete,
                mean_power_w=result.mean_power_w,
            )
        if not self.is_cut or not whole_j:
            return labels

        kept_j, timed = self.kept.energy_j or 0.0, self._kept_fractions()
        fractions = {name: timed.get(name, kept_j / whole_j) for name in labels}
        sum_j = sum((usage.energy_j or 0) * fractions[name] for name, usage in labels.items())
        # The fractions come from a coarse series, so scale them until the labels add up again.
        labels_overlap = unlabelled_j < -_ROUNDING_SHARE * whole_j
        scale = kept_j / sum_j if sum_j and not labels_overlap else 1.0
        cuts_j = sum(one.coverage.cut_uncertainty_j for one in self.boards if one.coverage)
        for name, usage in labels.items():
            fraction = fractions[name] * scale
            energy_j = usage.energy_j and usage.energy_j * fraction
            half_j = usage.uncertainty_j and usage.uncertainty_j * math.sqrt(fraction)
            if energy_j and half_j is not None:
                half_j += cuts_j
                if name not in timed and len(labels) > 1:  # it may lie on either side of the cut
                    half_j += min(max(energy_j, kept_j - energy_j), whole_j - kept_j)
            labels[name] = replace(
                usage, energy_j=energy_j, uncertainty_j=half_j, systematic_j=half_j
            )
        return labels

    def _kept_fractions(self) -> dict[str, float]:
        """Return the fraction of each label's energy that counts, where its times are known."""
        spans, windows_s = self.spans, self.spans.windows_s + self.offset_s
        seen_j, kept_j = np.zeros((2, len(spans.labels)))
        for coverage in filter(None, (board.coverage for board in self.boards)):
            seen_j += sums_by(spans.numbers, np.diff(coverage.until_j(windows_s)).ravel())
            kept_j += sums_by(spans.numbers, np.diff(coverage.kept_until_j(windows_s)).ravel())
        rows = zip(spans.labels, kept_j.clip(min=0).tolist(), seen_j.tolist(), strict=True)
        return {name: kept / seen for name, kept, seen in rows if seen > 0}

    def periods(
        self, labels: dict[str, LabelUsage]
    ) -> Iterator[tuple[str, tuple[float, float, float]]]:
        """Yield each label with a period in which it ran, as `covered_time_s` takes it."""
        for label, start_s, end_s in self.spans:
            yield label, (self.offset_s + start_s, end_s - start_s, 1.0)
        duration_s = self.result.duration_s
        for label in labels.keys() - set(self.spans.labels):  # it ran at some time in this part
            yield label, (self.offset_s, duration_s, labels[label].duration_s / (duration_s or 1.0))

    def outline(self) -> Result:
        """Return the result with just enough of its series and phases to be added up again."""
        if self._is_small:
            return self.result
        is_partly_cut = self.is_cut and self.kept.energy_j
        spans = self.spans if is_partly_cut or len(self.spans) <= _FEW_PHASES else NO_SPANS
        gpus, cpus = list(self.result.gpus), list(self.result.cpus)
        for place, board in enumerate(self.boards):
            if board.coverage:
                time_s, power_w = board.coverage.outline(spans.windows_s.ravel() + self.offset_s)
                series = Series.of_power(time_s - self.offset_s, power_w, is_reading=0 * time_s)
                gpus[place] = replace(board.gpu, series=series, trace=None)
        for place, coverage in enumerate(self.cpus):
            if coverage:
                time_s, _ = coverage.outline(np.empty(0))
                own_s, used_j = (time_s - self.offset_s).tolist(), coverage.until_j(time_s).tolist()
                cpus[place] = replace(cpus[place], time_s=own_s, used_j=used_j)
        phases = [Phase(**span._asdict()) for span in spans]
        return replace(self.result, gpus=gpus, cpus=cpus, phases=phases)


def boards_of(parts: Iterable[CombinedPart]) -> dict[object, list[tuple[CombinedPart, PartGpu]]]:
    """Group the parts' GPUs by physical board. An unidentified GPU is a group of its own."""
    boards: defaultdict[object, list[tuple[CombinedPart, PartGpu]]] = defaultdict(list)
    for part in parts:
        for board in part.boards:
            boards[board.device if board.device.identified else board].append((part, board))
    return boards


def parts_of(
    results: Iterable[Result], keep_readings: bool
) -> tuple[list[CombinedPart], list[Notice]]:
    """Return the parts in the order that they began, without overlaps, and warnings about that."""
    sums: defaultdict[str | None, set[str]] = defaultdict(set)
    given = [CombinedPart(result, keep_readings) for result in _measurements(results, sums)]
    parts = _distinct([part for part in given if not _is_export(part.result, sums)])
    parts.sort(key=lambda part: (part.start_s is None, part.start_s or 0.0))
    _place(parts)
    left_out = len(given) - len(parts)
    notices = [PartWarning.GIVEN_TWICE(count=left_out)] if left_out else []
    return parts, notices + _remove_overlaps(parts)


def _measurements(
    results: Iterable[Result], sums: defaultdict[str | None, set[str]]
) -> Iterator[Result]:
    """Yield the single measurements, taking each earlier sum apart into its attempts.

    `sums` is filled with the UUIDs in each of those sums, by the sum's id.
    """
    for result in results:
        if not result.attempts:
            yield result
        elif result.id and result.id != _id_of_whole(result.attempts[0]):
            sums[result.id] |= {gpu.uuid for one in result.attempts for gpu in one.gpus}
        yield from _measurements(result.attempts, sums)


def _id_of_whole(result: Result) -> str | None:
    """The CSV export of a sum has the sum's id. Its pieces have ids of the form "SUM_ID:NUMBER"."""
    return result.id and result.id.partition(":")[0]


def _is_export(result: Result, sums: dict[str | None, set[str]]) -> bool:
    """Return whether a result is from the export of one of the sums, and has no other GPU."""
    uuids = sums.get(_id_of_whole(result))
    return uuids is not None and uuids >= {gpu.uuid for gpu in result.gpus}


def _distinct(parts: Sequence[CombinedPart]) -> list[CombinedPart]:
    """Keep the fullest copy of each measurement, and each other copy that adds a GPU."""
    copies: defaultdict[object, list[CombinedPart]] = defaultdict(list)
    # Before 0.4.0 only a run log had an id, so match other copies to the log by their contents.
    ids = {_fingerprint(part): part.result.id for part in parts if part.result.id and part.is_old}
    for part in parts:
        key = part.result.id or _fingerprint(part)
        copies[ids.get(key, key)].append(part)
    kept = set()
    for own in copies.values():
        least_s = max(part.result.duration_s for part in own) - SAME_MOMENT_S
        latest = [part for part in own if part.result.duration_s >= least_s]
        # The copy of a log that was still being written may have GPUs that were never used.
        others = [part for part in own if part not in latest and part.result.complete]
        most_work = max((part.result for part in latest), key=_work_done)
        seen: set[str] = set()
        for place, part in enumerate([*sorted(latest, key=_fullness, reverse=True), *others]):
            uuids = {gpu.uuid for gpu in part.result.gpus}
            if place == 0 or uuids - seen:
                if most_work.counts and not part.result.counts:  # a CSV export has no work
                    part.result = _with_work_of(part.result, most_work)
                kept.add(part)
                seen |= uuids
    # The order settles ties. It stays, so that a saved total is cut in the same places again.
    return [part for part in parts if part in kept]


def _work_done(result: Result) -> float:
    return sum(result.counts.values()) if result.counts else -1


def _with_work_of(result: Result, copy: Result) -> Result:
    """Return a result with the work that another copy of it holds."""
    counts = ((label, one.counts) for label, one in copy.by_label.items())
    by_label = with_label_counts(result.by_label, counts, copy.work.unit if copy.work else None)
    return replace(
        result, work=copy.work, counts=copy.counts, nested_work=copy.nested_work, by_label=by_label
    )


def _fingerprint(part: CombinedPart) -> object:
    """Return a key that is equal for copies of a measurement, for results that have no id."""
    result = part.result
    if part.group is not None:  # requests of one batch may be alike in everything
        return part
    placed = result.host and result.started_at
    gpus = tuple((gpu.uuid, None if placed else gpu.energy_j) for gpu in result.gpus)
    duration_s = round(result.duration_s, 4)  # the precision of a run log
    return result.host, result.started_at, duration_s, result.label, result.work, gpus


def _fullness(part: CombinedPart) -> tuple[float, ...]:
    """Return a key that is highest for the copy that holds the most."""
    result = part.result
    points = sum(len(coverage.time_s) for _, coverage in part.coverages())
    return result.complete, len(result.gpus), _work_done(result), result.origin == "live", points


def _place(parts: Sequence[CombinedPart]) -> None:
    """Put the parts on one clock that leaves out the waits between them.

    The parts come in order of their start. Those with no start come last, one after another.
    """
    # A moment of Unix time, and the same moment on the shared clock. Both move after each wait.
    origin_unix_s, origin_s = -np.inf, 0.0
    length_s = 0.0
    for part in parts:
        offset_s = np.inf if part.start_s is None else origin_s + (part.start_s - origin_unix_s)
        if offset_s > length_s:
            origin_unix_s, origin_s, offset_s = part.start_s or 0.0, length_s, length_s
        part.place(offset_s)
        length_s = max(length_s, part.end_s)


def _remove_overlaps(parts: Sequence[CombinedPart]) -> list[Notice]:
    """Leave each moment of each device in one part, and return warnings where that is unsure."""
    by_device = defaultdict[DeviceId, list[tuple[CombinedPart, DeviceCoverage]]](list)
    for part in parts:
        for device, coverage in part.coverages():
            by_device[device].append((part, coverage))
    unplaced, groups_overlap = _may_repeat_a_board(parts), False
    for device, own in by_device.items():
        if len(own) > 1:
            unknown = {part for part, _ in own if part.start_s is None or not device.identified}
            unplaced |= unknown
            groups_overlap |= count_once((p.group, one) for p, one in own if p not in unknown)
    notices = [PartWarning.OVERLAP_UNKNOWN(count=len(unplaced))] if unplaced else []
    return [*notices, PartWarning.SHARE_GROUPS_OVERLAP()] if groups_overlap else notices


def _may_repeat_a_board(parts: Sequence[CombinedPart]) -> set[CombinedPart]:
    """Return the parts with a GPU that has no UUID, and may be one that another part has."""
    named = [part for part in parts if any(_is_uuid(gpu.uuid) for gpu in part.result.gpus)]
    unnamed = [part for part in parts if not all(_is_uuid(gpu.uuid) for gpu in part.result.gpus)]

    def may_overlap(one: CombinedPart, other: CombinedPart) -> bool:
        if one is other or len({one.result.host, other.result.host} - {None}) > 1:
            return False
        overlap_s = min(one.end_s, other.end_s) - max(one.offset_s, other.offset_s)
        return overlap_s > SAME_MOMENT_S or None in (one.start_s, other.start_s)

    return {one for one in unnamed if any(may_overlap(one, other) for other in named)}


def running_time_s(parts: Iterable[CombinedPart]) -> float:
    """Return the time in which any of the parts ran."""
    return covered_time_s((part.offset_s, part.result.duration_s, 1.0) for part in parts)


def gpu_time_s(parts: Iterable[CombinedPart]) -> float:
    """Return the sum of each board's running time."""
    return sum(running_time_s(part for part, _ in uses) for uses in boards_of(parts).values())
