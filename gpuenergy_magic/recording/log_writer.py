"""The follower's side of a run log: writing an attempt's running totals as they grow."""

from collections.abc import Sequence
from dataclasses import replace

from ..formats.run_log import LogFile, Logged
from ..formats.run_log_writer import STEP_S, AttemptWriter, GpuTotals
from ..notices import from_stored
from .follower_messages import Log
from .running_boards import RunningBoard, RunningBoards

_LABELS_LATE_S = 0.5
"""The log stays this far behind, so that the program's labels reach it in time."""
_HEADING_S = 600.0


def attempt_writer(file: LogFile, job: Log) -> AttemptWriter:
    return AttemptWriter(file, [board.uuid for board in job.address.boards], job.logged)


class LogWriter:
    """The follower's work on one attempt. It carries on from where the job says the log is."""

    def __init__(self, job: Log, running: RunningBoards) -> None:
        self.file, self._running = LogFile(job.path), running
        self._lines, self._logged = attempt_writer(self.file, job), job.logged
        self._heading_due_s = 0.0
        self._uuids: list[str] = []
        self._codes: set[str] = set()

    def answer(self, job: Log, now_s: float) -> Logged:
        """Write the lines that are due."""
        if self.file.written:
            self._logged = self._lines.added
        boards, due_s = self._running.counted(), self._lines.added.until_s
        # Other GPUs are written at once, or a kill could leave unused ones in the log.
        if [board.uuid for board in boards] == self._uuids:
            due_s += STEP_S
        if (until_s := now_s - job.address.start_s - _LABELS_LATE_S) > due_s:
            self._running.advance(boards, now_s)
            if (until_s := min(self._running.until_s, until_s)) > due_s:
                self._lines.add_steps(job, until_s, lambda at_s: _totals_at(boards, at_s))
                self._add_heading_if_due(job, boards)
                self.file.flush()
        return self._logged

    def _add_heading_if_due(self, job: Log, boards: Sequence[RunningBoard]) -> None:
        uuids, until_s = [board.uuid for board in boards], self._running.until_s
        # A provisional warning may come and go, so only its first appearance needs a heading.
        codes = {notice.code for board in boards for notice in board.total.notices}
        if uuids == self._uuids and codes <= self._codes and until_s < self._heading_due_s:
            return
        self._uuids, self._codes = uuids, self._codes | codes
        self._heading_due_s = until_s + min(until_s, _HEADING_S)
        so_far, host = self._running.result(boards), self._running.host_energy()
        notices = [*from_stored(job.heading.warnings, job.heading.warning_codes), *so_far.notices]
        so_far = replace(so_far, notices=notices, **vars(host))
        self._lines.add_heading(job, so_far)


def _totals_at(boards: Sequence[RunningBoard], time_s: float) -> GpuTotals:
    totals = []
    for board in boards:
        (energy_j,), (known_s,) = board.at([time_s])
        totals.append((board.result(), energy_j, known_s))
    return totals
