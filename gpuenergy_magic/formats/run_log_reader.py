"""Reading the log that `measure(log=...)` and `gpuenergy run --log` append to."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from ..arrays import Floats
from ..errors import GpuEnergyError
from ..notices import from_stored
from ..report import units
from ..results.counts import with_totals
from ..results.cpu_energy import CpuResult
from ..results.gpu_summary import GpuSummary
from ..results.phases import PhaseLayout, phases_between
from ..results.result import GpuResult, LabelUsage, Result, Series, Work
from ..results.summary import add_gpus
from ..results.usage import known_sum
from ..system.stored import check_version, version_of
from .run_log import FORMAT, MANY_LABELS, STATUS, VERSION, Heading, RunLogWarning, Step, WorkTotal
from .selection import joined, with_windows
from .text_file import TextFile

_HEADING = re.compile(rf'\s*\{{.*"format": ?"{FORMAT}"')
_AS_IN_RESULT = (
    *("label", "simulated", "started_at", "started_unix_s", "host", "host_coverage"),
    *("driver_version", "factors", "command", "exit_status"),
)
_MAX_POINTS = 4000
_COLUMNS = 3 + len(STATUS)
_NEGLIGIBLE_S = 0.002
"""Missing time is written to the millisecond."""


class _Steps:
    """One attempt's steps, as arrays."""

    def __init__(self) -> None:
        self.end_s = 0.0
        self.has_start = False
        """False in the later part of a rotated log."""
        self.first_s = math.inf
        self._label_count = 0
        self.work: list[WorkTotal] = []
        self.plain_count: float | None = None
        """The work in a log of version 1, which has no totals."""
        self.labels: list[tuple[float, str]] = []
        self._tables = [np.empty((0, 1 + _COLUMNS))]

    def add(self, steps: list[Step]) -> None:
        kept = []
        for step in steps:
            if isinstance(step.work, list):
                self.work += step.work
            elif step.work is not None:
                self.plain_count = max(step.work, self.plain_count or 0.0)
            # A step may be written twice, and the copy need not have the same time.
            later, count = step.time_s > self.end_s, step.label_count
            is_new_label = later if count is None else count > self._label_count
            if step.label is not None and is_new_label:
                self.labels.append((self.end_s, step.label))
                self._label_count = count or 0
            if later:
                self.end_s, self.first_s = step.time_s, min(self.first_s, step.time_s)
                kept.append(step)
        self.work = _highest(self.work)
        rows = list(chain.from_iterable(chain.from_iterable(step.boards for step in kept)))
        time_s = np.repeat([step.time_s for step in kept], [len(step.boards) for step in kept])
        self._tables.append(np.column_stack([time_s, np.array(rows, float).reshape(-1, _COLUMNS)]))

    def of_board(self, place: object) -> Floats:
        """Return rows of time, energy, time missing and `STATUS`."""
        table = np.vstack([table[table[:, 1] == place] for table in self._tables])
        return np.delete(table, 1, axis=1)


def _highest(totals: list[WorkTotal]) -> list[WorkTotal]:
    """Keep only the highest total for each label, unit and set of outer measurements."""
    highest: dict[object, WorkTotal] = {}
    for one in totals:
        key = one.label, one.unit, frozenset(one.also_in)
        if key not in highest or one.count > highest[key].count:
            highest[key] = one
    return list(highest.values())


class Lines:
    """The lines of a run log, or of a rotated log's parts in the order that they were written."""

    def __init__(self) -> None:
        self._headings: dict[str, Heading] = {}
        self._steps: defaultdict[str, _Steps] = defaultdict(_Steps)
        self._unread: list[int] = []

    def add(self, text: TextFile) -> None:
        decode_step = msgspec.json.Decoder(Step).decode
        for first, piece in text.pieces():
            found = defaultdict(list)
            for number, line in enumerate(piece.split("\n"), first):
                try:
                    if line.lstrip().startswith("{"):
                        self._add_heading(line, text.name)
                    elif line.strip():
                        step = decode_step(line)
                        found[step.attempt].append(step)
                except (msgspec.DecodeError, RecursionError):
                    self._unread.append(number)
            for attempt, own in found.items():
                self._steps[attempt].add(own)

    def _add_heading(self, line: str, name: str) -> None:
        # Version 1 is read as it stands.
        if _HEADING.match(line) and (version := version_of(line)) != 1:
            check_version(name, version, VERSION)
        heading = msgspec.json.decode(line, type=Heading)
        known = self._headings.setdefault(heading.attempt, heading)
        # After a stall, an attempt's first heading may be written last.
        if (heading.ended, heading.duration_s) >= (known.ended, known.duration_s):
            self._headings[heading.attempt] = heading
        self._steps[heading.attempt].has_start |= not heading.duration_s

    def attempts(self, name: str) -> list[Result]:
        """Return a result for each attempt. `name` is the file's, for messages."""
        headings = self._headings
        if not headings:
            raise GpuEnergyError(f"{name} is a run log with no whole heading in it.")
        # A measurement that failed to start used nothing.
        began = [one for one in headings.values() if one.duration_s or not one.ended]
        try:
            attempts = [_attempt(h, self._steps[h.attempt]) for h in began or headings.values()]
        except (msgspec.ValidationError, ValueError, KeyError) as error:
            raise GpuEnergyError(f"{name} is not a valid run log: {error}.") from None
        # Damage is reported on the last attempt, so that it is kept when logs are added up.
        last = attempts.pop()
        if self._unread:
            lines = units.counted(len(self._unread), "line")
            damaged = RunLogWarning.LOG_DAMAGED(lines=lines, first=self._unread[0])
            last = replace(last, notices=[*last.notices, damaged])
        # Steps whose heading is lost cannot be counted, as their GPUs are unknown.
        complete = last.complete and self._steps.keys() <= headings.keys()
        return [*attempts, replace(last, complete=complete)]


def is_run_log(text: TextFile) -> bool:
    return any(map(_HEADING.match, text.head))


def read(text: TextFile) -> Result | None:
    """Return all the attempts in a run log as one result, or None for another kind of file."""
    if not is_run_log(text):
        return None
    lines = Lines()
    lines.add(text)
    attempts = lines.attempts(text.name)
    result = joined(attempts)
    notices, code = result.notices, RunLogWarning.LOG_UNFINISHED.code
    if len(attempts) > 1 and (unfinished := sum(code in one.warning_codes for one in attempts)):
        notice = RunLogWarning.LOG_UNFINISHED(which=f"{unfinished} of {len(attempts)} attempts")
        notices = [notice, *(one for one in notices if one.code != code)]
    return replace(result, notices=notices)


def _attempt(heading: Heading, steps: _Steps) -> Result:
    """Return one attempt's result. It raises ValueError and the like for a damaged heading."""
    datetime.fromisoformat(heading.started_at)  # only to check it
    duration_s = heading.duration_s if heading.ended else steps.end_s
    begun = steps.labels
    if not steps.has_start and (begun or heading.by_label or any(w.label for w in heading.work)):
        # The first step holds all the time before it, whose labels are in another file.
        begun = [(0.0, MANY_LABELS), *((max(at_s, steps.first_s), name) for at_s, name in begun)]
    spans = [one for one in phases_between(begun, 0.0, duration_s) if one[2] > one[1]]
    cuts_s = np.array([span.start_s for span in spans])
    gpus = [_gpu(described, heading, steps, duration_s, cuts_s) for described in heading.gpus]
    summaries = [GpuSummary.of(gpu) for gpu in gpus]
    result = add_gpus(summaries, PhaseLayout(duration_s))
    cpus = msgspec.convert(heading.cpus, list[CpuResult])
    notices = from_stored(heading.warnings, heading.warning_codes)
    if not heading.ended:
        notices.insert(0, RunLogWarning.LOG_UNFINISHED(which="The run"))
    result = replace(
        result,
        id=heading.attempt,
        complete=result.complete and heading.work_complete,
        notices=notices,
        **{name: getattr(heading, name) for name in _AS_IN_RESULT},
        cpus=[replace(cpu, complete=cpu.complete and heading.ended) for cpu in cpus],
        host_energy_j=known_sum(cpu.energy_j for cpu in cpus),
    )
    result = with_windows(result, spans, "the log")
    if heading.by_label:
        result = replace(result, by_label=msgspec.convert(heading.by_label, dict[str, LabelUsage]))
    elif not heading.ended:  # any label may have run again in the seconds that are missing
        labels = {name: replace(one, complete=False) for name, one in result.by_label.items()}
        result = replace(result, by_label=labels)
    if steps.plain_count is not None:
        return replace(result, work=Work(count=steps.plain_count, unit=heading.unit))
    return _with_work(
        result, heading.work if heading.ended else _highest(heading.work + steps.work)
    )


def _with_work(result: Result, totals: list[WorkTotal]) -> Result:
    """Add the total work, the nested work, and each label's work."""
    labels = result.by_label
    # A label whose energy is partly under MANY_LABELS must not get all of its work.
    labels_need_work = MANY_LABELS not in labels and not any(one.counts for one in labels.values())
    if labels and labels_need_work:
        unseen = {one.label: LabelUsage(count=0, duration_s=0.0) for one in totals if one.count}
        result = replace(result, by_label=labels | unseen | labels)
    counted = with_totals(result, [msgspec.structs.astuple(one) for one in totals])
    return counted if labels_need_work else replace(counted, by_label=labels)


def _gpu(
    described: dict[str, Any], heading: Heading, steps: _Steps, duration_s: float, cuts_s: Floats
) -> GpuResult:
    """Return a heading's figures for a GPU, brought up to date by the steps that followed it."""
    gpu = msgspec.convert(described | {"series": Series.of_power(*np.empty((2, 0)))}, GpuResult)
    rows = steps.of_board(described["place"])
    rows = np.vstack([np.zeros(rows.shape[1]), rows[rows[:, 0] <= duration_s]])
    if heading.ended and gpu.energy_j is not None and duration_s:
        last = np.r_[duration_s, gpu.energy_j, rows[-1, 2:]]
        rows = np.vstack([rows[rows[:, 0] < duration_s], last])
    # Where a provisional total was too high, the later and lower total replaces it.
    rows[:, 1:3] = np.minimum.accumulate(rows[::-1, 1:3].clip(min=0))[::-1]
    kept = np.isin(rows[:, 0], cuts_s)
    kept[:: math.ceil(len(rows) / _MAX_POINTS)] = kept[-1] = True
    time_s, energy_j, missing_s, *status = rows[kept].T
    # A step's status was taken at its end.
    columns = {name: np.append(one[1:], one[-1]) for name, one in zip(STATUS, status, strict=True)}
    gpu = replace(gpu, series=Series.of_energy(time_s, energy_j, missing_s, **columns))
    known_s, total_j = float(time_s[-1] - missing_s[-1]), float(energy_j[-1])
    if heading.ended or known_s < _NEGLIGIBLE_S:
        return replace(gpu, complete=gpu.complete and heading.ended)
    grown = max(total_j / gpu.energy_j, 1.0) if gpu.energy_j else None
    return replace(
        gpu,
        complete=False,
        energy_j=total_j,
        uncertainty_j=gpu.uncertainty_j and grown and gpu.uncertainty_j * grown,
        uncorrected_energy_j=None,
        above_idle_energy_j=max(total_j - gpu.idle.power_w * known_s, 0.0) if gpu.idle else None,
        mean_power_w=total_j / known_s,
        peak_power_w=max(gpu.peak_power_w or 0.0, float(np.nanmax(gpu.series.corrected_w))),
    )
