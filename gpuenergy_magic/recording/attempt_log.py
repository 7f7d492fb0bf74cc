"""The program's side of a run log: a recording's first and last lines, its labels and its work."""

import logging
import math
import socket
from collections import defaultdict
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING

import msgspec

from ..cost import configured_factors
from ..formats.run_log import MANY_LABELS, Heading, LogFile, Logged, RunLogWarning, WorkTotal
from ..notices import Notice, to_stored
from ..system.clock import now_s, wall_s
from ..system.threads import ProcessLock
from .follower_link import Subscription
from .follower_messages import Answer, Labels, Log
from .marks import Marks
from .recording_warnings import RecordingWarning
from .sampling import Sampling, SpoolAddress
from .selected_gpus import SelectedGpus

if TYPE_CHECKING:
    from ..results.result import Result

_DISK_WAIT_S = 1.0
_BRIEF_S = 0.3
_RUN_LENGTH = 3
"""From this many labels in a row that are briefer than `_BRIEF_S`, the rest become one phase."""
_MOST_PHASES = 10_000
"""This and the next limit bound the file's size, however often the program labels."""
_MOST_LABELS_WITH_WORK = 100
_READ_AT_ONCE = 8192


class AttemptLog:
    """One recording's part of a run log. Make it before the start, as it writes at once.

    Only the constructor raises, for a path that cannot be used.
    """

    def __init__(
        self,
        path: str,
        gpus: SelectedGpus,
        marks: Marks,
        id: str,
        label: str,
        command: list[str] | None,
    ) -> None:
        sampler, failure = gpus.sampler, gpus.failure
        notices = [RecordingWarning.NOT_MEASURED(reason=failure)] if failure else gpus.notices
        self._heading = Heading(
            attempt=id,
            host=socket.gethostname(),
            started_at=local_time(wall_s()),
            label=label,
            command=command,
            factors=configured_factors(),
            simulated=gpus.simulated,
            driver_version=sampler.index.hello.driver_version if sampler else None,
            **to_stored(notices),
        )
        self._marks, self._labels = marks, _KeptLabels(marks)
        self._address: SpoolAddress | None = None
        self._logged = Logged()
        self._file = LogFile(path)
        self._file.begin(self._heading, _DISK_WAIT_S)

    def follow(self, sampling: Sampling) -> Subscription | None:
        """Have the follower write the steps, if there is a GPU to follow."""
        self._heading.started_at = local_time(sampling.started_unix_s)
        self._heading.started_unix_s = sampling.started_unix_s
        address = self._address = sampling.address
        if address is None:
            return None
        return Subscription(lambda: self._job(address, now_s()), self._hear)

    def _job(self, address: SpoolAddress, time_s: float) -> Log:
        logged = self._logged
        labels = self._labels.as_of(time_s)[logged.label_count :]
        labels = [(began_s - address.start_s, text) for began_s, text in labels]
        work = _work_totals(self._marks)
        self._heading.work_complete = self._marks.complete
        return Log(self._heading, logged, labels, work, address, self._file.path)

    def _hear(self, answer: Answer) -> None:
        if isinstance(answer, Logged):
            self._logged = answer

    def add_ending(self, result: "Result") -> None:
        """End the attempt with its measurement's own figures. Then call `flush`."""
        if (address := self._address) is None:
            self.add_unmeasured_ending(result.duration_s, result.exit_status)
        else:
            from .log_writer import attempt_writer

            job = self._job(address, address.start_s + result.duration_s)
            attempt_writer(self._file, job).add_ending(job, result)

    def add_unmeasured_ending(self, duration_s: float, exit_status: int | None) -> None:
        heading = msgspec.structs.replace(
            self._heading,
            ended=True,
            exit_status=exit_status,
            duration_s=duration_s,
            work=_work_totals(self._marks),
        )
        self._file.add(heading)

    def flush(self) -> list[Notice]:
        """Wait briefly for the disk, and say why the end is not in the log, if so."""
        problem = self._file.flush(_DISK_WAIT_S)
        return [] if problem is None else [self.warn(problem)]

    def warn(self, problem: str) -> Notice:
        """Say at once that the end is not in the log, as the result may go unread."""
        notice = RunLogWarning.LOG_NOT_WRITTEN(path=self._file.path, problem=problem)
        logging.getLogger("gpuenergy").warning("gpuenergy: %s", notice)
        return notice


class _KeptLabels:
    """The labels that a log keeps. Each run of brief ones becomes one phase."""

    def __init__(self, marks: Marks) -> None:
        self._marks, self._lock = marks, ProcessLock()
        self._kept: Labels = []
        self._seen = self._in_a_row = 0
        self._latest = (-math.inf, "")

    def as_of(self, time_s: float) -> Labels:
        """Return the kept labels up to a time. The list only ever grows."""
        with self._lock():
            new_labels, self._seen = self._marks.after(self._seen, _READ_AT_ONCE)
            for label in new_labels:
                self._end_run(label[0])
                is_repeat = self._in_a_row and label[1] == self._latest[1]  # each rank gives it
                self._in_a_row += not is_repeat
                if self._in_a_row <= _RUN_LENGTH and not is_repeat:
                    self._keep(label[0], MANY_LABELS if self._in_a_row == _RUN_LENGTH else label[1])
                self._latest = label
            self._end_run(time_s)
            return self._kept

    def _end_run(self, time_s: float) -> None:
        """End the run of brief labels if the latest one has lasted, and give that its own phase."""
        if time_s - self._latest[0] >= _BRIEF_S:
            if self._in_a_row >= _RUN_LENGTH:
                self._keep(*self._latest)
            self._in_a_row = 0

    def _keep(self, time_s: float, text: str) -> None:
        if len(self._kept) <= _MOST_PHASES:
            self._kept.append((time_s, text if len(self._kept) < _MOST_PHASES else MANY_LABELS))


def _work_totals(marks: Marks) -> list[WorkTotal]:
    """Return all the work so far, in parts that do not overlap."""
    totals = marks.totals()
    named = set(islice(dict.fromkeys(label for label, *_ in totals), _MOST_LABELS_WITH_WORK))
    merged: defaultdict[tuple[str, str, tuple[str, ...]], float] = defaultdict(float)
    for label, unit, count, also_in in totals:
        merged[label if label in named else MANY_LABELS, unit, also_in] += count
    return [WorkTotal(label, unit, count, [*ids]) for (label, unit, ids), count in merged.items()]


def local_time(time_s: float) -> str:
    """Return a Unix time as ISO 8601 text in the local time zone."""
    return datetime.fromtimestamp(time_s).astimezone().isoformat(timespec="milliseconds")
