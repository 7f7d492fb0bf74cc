"""From running totals and the program's notes to the lines of a run log."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ...notices import Notice, from_stored, to_stored
from .log_file import LogFile
from .log_labels import MANY_LABELS
from .log_lines import STATUS, Heading, Step
from .messages import Notes
from .running_boards import RunningBoard, RunningBoards

_STEP_S = 2.3
"""With the delay of a slow sensor and of the labels, a kill loses under 5 s."""
_HEADING_S = 600.0
_MOST_PHASES = 10_000
"""This bounds the file's size, however often the program labels."""


class LogWriter:
    """One attempt's lines. Times are seconds from its start."""

    def __init__(self, file: LogFile, heading: Heading, running: RunningBoards) -> None:
        self.file, self._heading, self._running = file, heading, running
        self._places = {uuid: place for place, uuid in enumerate(running.boards)}
        self._notes = Notes()
        self._labels: list[tuple[float, str]] = []
        """Those that no line has reached yet."""
        self._label: str | None = None
        self._phases = 0
        self._written_s = self._heading_due_s = 0.0
        self._described: object = None
        self._codes: set[str] = set()

    @property
    def due_s(self) -> float:
        """The time that the next line should reach."""
        return self._written_s + _STEP_S if self._written_s else 0.0

    def note(self, notes: Notes) -> None:
        """Take in the program's latest notes."""
        new = notes.label_count - self._notes.label_count
        if new > 0:
            start_s = self._running.address.start_s
            self._labels += [(time_s - start_s, text) for time_s, text in notes.labels[-new:]]
        if new >= 0:
            self._notes = notes

    def write(self, boards: Sequence[RunningBoard], until_s: float, *, ended: bool = False) -> None:
        """Add the steps up to a time, and a heading if one is due."""
        for time_s, text in self._phases_until(until_s):
            self._step(boards, time_s)
            self._label = text
        self._step(boards, until_s)
        described = [board.uuid for board in boards], self._unit
        # A provisional warning may come and go, so only its first time is news.
        codes = {code for board in boards for code in board.total.warning_codes}
        news = described != self._described or not codes <= self._codes
        if ended or news or until_s >= self._heading_due_s:
            self._described, self._codes = described, self._codes | codes
            self._heading_due_s = until_s + min(until_s, _HEADING_S)
            self.file.add(msgspec.json.encode(self._headed(boards, ended), enc_hook=float))

    def _phases_until(self, until_s: float) -> list[tuple[float, str]]:
        """The labels to cut at. Past the limit, one phase stands for all the rest."""
        due = sorted((one for one in self._labels if one[0] <= until_s), key=lambda one: one[0])
        self._labels = [one for one in self._labels if one[0] > until_s]
        due = due[: _MOST_PHASES + 1 - self._phases]
        if due and self._phases + len(due) > _MOST_PHASES:
            due[-1] = (due[-1][0], MANY_LABELS)
        self._phases += len(due)
        return due

    @property
    def _unit(self) -> str:
        return self._notes.work[1] if self._notes.work else ""

    def _step(self, boards: Sequence[RunningBoard], time_s: float) -> None:
        time_s = round(time_s, 4)
        if time_s <= self._written_s:
            return
        rows: list[Any] = []
        for board in boards:
            (energy_j,), (known_s,) = board.at([time_s])
            status = [_status(board, name, time_s) for name in STATUS]
            missing_s = round(max(float(time_s - known_s), 0.0), 3) or 0
            rows.append((self._places[board.uuid], _short(float(energy_j)), missing_s, *status))
        work = self._notes.work[0] if self._notes.work else None
        step = Step(self._heading.attempt, time_s, self._label, work, rows)
        self.file.add(msgspec.json.encode(step))
        self._written_s, self._label = time_s, None

    def _headed(self, boards: Sequence[RunningBoard], ended: bool) -> Heading:
        strangers, heading = self._running.strangers(), self._heading
        host = self._running.host_energy(ended)
        notices = from_stored(heading.warnings, heading.warning_codes)
        concerned: dict[Notice, list[str]] = {}
        for board in boards:
            for notice in (*strangers.get(board.uuid, ()), *board.total.notices):
                concerned.setdefault(notice, []).append(board.uuid)
        notices += [
            notice if len(uuids) == len(boards) else replace(notice, gpus=tuple(uuids))
            for notice, uuids in concerned.items()
        ]
        return msgspec.structs.replace(
            heading,
            ended=ended,
            exit_status=self._notes.exit_status,
            duration_s=round(self._running.until_s, 4),
            unit=self._unit,
            gpus=[self._gpu(board, board.uuid in strangers) for board in boards],
            cpus=[replace(cpu, time_s=[], used_j=[]) for cpu in host.cpus],
            host_coverage=host.host_coverage,
            **to_stored(notices),
        )

    def _gpu(self, board: RunningBoard, shared: bool) -> dict[str, Any]:
        total, place = board.total, self._places[board.uuid]
        described = self._running.address.boards[place]
        figures = {
            "place": place,
            "uuid": board.uuid,
            "name": described.name,
            "nvml_index": described.index,
            **vars(total.usage()),
            "source": total.energy_source,
            "profile": board.latest.profile if board.latest else None,
            "idle": total.idle,
            "power_limit_w": total.limit,
            "shared": shared or bool(described.mig_uuids),
        }
        return {name: value for name, value in figures.items() if value is not None}


def _status(board: RunningBoard, name: str, time_s: float) -> int | None:
    if board.latest is None or (trace := board.latest.trace) is None:
        return None
    value = float(trace.status.at(name, np.array([time_s]))[0])
    return None if math.isnan(value) else round(value)


def _short(energy_j: float) -> float:
    """Seven digits, or all the whole joules."""
    return round(energy_j) if energy_j >= 1e6 else float(f"{energy_j:.7g}")
