"""Turning a measurement's figures into the steps and headings of a run log."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import msgspec
import numpy as np

from ..arrays import rows_at
from ..notices import to_stored
from ..results.result import GpuResult, Result
from .run_log import STATUS, BoardStep, Heading, LogFile, Logged, LogUpdate, Step, WorkTotal

STEP_S = 2.3
"""The time between steps. With a slow sensor and late labels, a kill then loses under 5 s."""
_MAX_FINAL_STEPS = 2000

GpuTotals = Sequence[tuple[GpuResult, float, float]]
"""For each GPU: its result, its joules so far, and the seconds so far that have readings."""


class AttemptWriter:
    """Adds one attempt's lines to a file. Times are seconds from the attempt's start.

    Steps name a GPU by its place in `uuids`. They continue from `logged`.
    """

    def __init__(self, file: LogFile, uuids: list[str], logged: Logged) -> None:
        self.added = logged
        """How far the steps have got. They may not be on the disk yet."""
        self._file, self._uuids = file, uuids
        self._work: list[WorkTotal] = []

    def add_steps(
        self, update: LogUpdate, until_s: float, totals_at: Callable[[float], GpuTotals]
    ) -> None:
        """Add a step at each new label before `until_s`, and a step at `until_s`."""
        added_s, count, label = self.added.until_s, self.added.label_count, None
        cuts: list[tuple[float, str | None]] = []
        for time_s, text in update.labels[count - update.logged.label_count :]:
            if time_s >= until_s:
                break
            cuts.append((time_s, text))
        for time_s, next_label in (*cuts, (until_s, None)):
            if (time_s := round(time_s, 4)) > added_s:
                changed = [total for total in update.work if total not in self._work]
                boards = [self._board_step(time_s, *totals) for totals in totals_at(time_s)]
                self._file.add(Step(update.heading.attempt, time_s, label, changed, boards, count))
                added_s, self._work = time_s, update.work
            label = next_label
            count += label is not None
        self.added = Logged(added_s, count)

    def add_heading(self, update: LogUpdate, so_far: Result) -> None:
        """Add a heading with the figures so far."""
        self._file.add(self._heading(update, so_far))

    def add_ending(self, update: LogUpdate, result: Result) -> None:
        """Add the steps that are still missing, and a last heading with the final figures."""
        curves = [gpu.series.running_totals() for gpu in result.gpus]

        def totals_at(at_s: float) -> GpuTotals:
            return [
                (gpu, np.interp(at_s, time_s, energy_j), np.interp(at_s, time_s, known_s))
                for gpu, (time_s, energy_j, known_s) in zip(result.gpus, curves, strict=True)
            ]

        start_s, end_s = self.added.until_s, result.duration_s
        count = min(max(math.ceil((end_s - start_s) / STEP_S), 1), _MAX_FINAL_STEPS)
        for until_s in np.linspace(start_s, end_s, count + 1)[1:].tolist():
            self.add_steps(update, until_s, totals_at)
        heading = self._heading(update, result)
        heading.ended, heading.exit_status = True, result.exit_status
        heading.by_label = result.by_label
        self._file.add(heading)

    def _heading(self, update: LogUpdate, result: Result) -> Heading:
        return msgspec.structs.replace(
            update.heading,
            duration_s=result.duration_s,
            work=update.work,
            gpus=[self._figures(gpu) for gpu in result.gpus],
            cpus=[replace(cpu, time_s=[], used_j=[]) for cpu in result.cpus],
            host_coverage=result.host_coverage,
            **to_stored(result.notices),
        )

    def _figures(self, gpu: GpuResult) -> dict[str, Any]:
        """Return a GPU's known figures, without its readings."""
        names = (field.name for field in fields(gpu) if field.name not in ("series", "trace"))
        figures = {name: value for name in names if (value := getattr(gpu, name)) is not None}
        return {"place": self._uuids.index(gpu.uuid), **figures}

    def _board_step(
        self, time_s: float, gpu: GpuResult, energy_j: float, known_s: float
    ) -> BoardStep:
        """Return one GPU's part of a step, with numbers rounded to keep the line short."""
        row = rows_at(gpu.series.time_s, time_s)
        columns = (getattr(gpu.series, name) for name in STATUS)
        values = (column[row] if len(column) else math.nan for column in columns)
        clock, temperature, utilisation = (None if math.isnan(v) else round(v) for v in values)
        missing_s = round(max(time_s - float(known_s), 0.0), 3) or 0  # "0" is shorter than "0.0"
        # Seven digits, or all the whole joules.
        short_j = round(energy_j) if energy_j >= 1e6 else float(f"{energy_j:.7g}")
        return self._uuids.index(gpu.uuid), short_j, missing_s, clock, temperature, utilisation
