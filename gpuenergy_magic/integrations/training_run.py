"""What the callbacks share: one measurement in each rank, added up over ranks and checkpoints."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from ..devices.selection import GpuChoice, parse_choice
from ..measurement import Measurement, measure
from ..recording.labelling import label
from ..recording.selected_gpus import select_gpus
from ..system.clock import now_s, sleep
from .ranks import Figures, Position, RankExchange, RankReport, add_up, never_raises, report_of

UNMEASURED: Figures = {"gpu_complete": 0.0}
"""Stands for steps that were trained without the callback."""
_FINISHED: Position = (sys.maxsize, 0)
"""A rank has sent its final report."""
_LEAVING: Position = (sys.maxsize, 1)
"""A rank has received the final totals."""
_WAIT_S = 5.0
"""The longest that training waits for another rank's report."""
_FINAL_WAIT_S = 60.0
"""A rank needs some seconds to work out the final figures of a run that lasted days."""
_FIRST_READING_S = 1.5
"""The slowest sensors show their first power within this time."""


def carried_to(step: int, saved: Figures | None) -> Figures:
    """Return the figures to carry on from at a step, given those that were saved with a "step".

    A trainer keeps old figures while it trains without the callback, and they are then too low.
    """
    figures = dict(saved or {})
    if figures.pop("step", step) != step or not figures:
        figures |= UNMEASURED
    return figures if step else {}


class Totals(msgspec.Struct):
    """The figures of all ranks and attempts."""

    logged: Figures = {}
    """What the sensors have shown."""
    saved: Figures = {}
    """For a checkpoint, with an estimate for the sensors' lag, which a resume would lose."""

    def incomplete(self) -> "Totals":
        return Totals(*(figures and figures | UNMEASURED for figures in (self.logged, self.saved)))


class TrainingRun:
    """One rank's part in a training run. No method raises.

    Each rank sends a report at every step, so rank 0 can add them up whenever a checkpoint is due.
    Rank 0 sends the totals back.
    """

    def __init__(self, gpus: GpuChoice, log: str | os.PathLike[str] | None) -> None:
        self._gpus, self._log = parse_choice(gpus), log
        measure(log=log)  # so that a bad argument is refused where it was written
        self.measurement: Measurement | None = None
        self.running = False
        self.earlier: Figures = {}
        """What the checkpoint held that this run was resumed from."""
        self._rank, self._others = 0, list[str]()
        self._exchange = RankExchange()
        self._model_gpus: list[int] | None = None
        """The GPUs that this rank chose to measure, if it is one of several and was given none."""
        self._later_uuids: set[str] = set()
        self._worked_until_s = 0.0
        """When the latest step or evaluation ended. The GPU may have been idle since."""
        self._final: Totals | None = None
        self._evaluations = 0
        """How many evaluations are open. One may contain others."""
        self._train_label, self._eval_label = ExitStack(), ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a framework makes for its workers, has only the settings."""
        return TrainingRun, (self._gpus, self._log)

    def start(self, earlier: Figures, rank: int = 0, ranks: int = 1) -> None:
        self.stop()
        self.earlier, self.running = earlier, True
        self._rank, self._others = rank, [str(other) for other in range(1, ranks)]
        self.measurement = self._final = self._model_gpus = None
        self._exchange, self._later_uuids = RankExchange(), set()
        with never_raises():
            self._exchange = RankExchange(process_group_store() if ranks > 1 else None, rank)
        with never_raises():
            if self._log is not None:  # the trainer may not have made its folder yet
                Path(self._log).expanduser().parent.mkdir(parents=True, exist_ok=True)
            self._model_gpus = _gpus_of_rank() if ranks > 1 and not self._gpus else None
            self.measurement = measure(self._gpus or self._model_gpus, log=self._log).start()
        with never_raises():
            self._train_label.enter_context(label("train"))
        self._send_report()

    def reach_step(self, step: int) -> None:
        self._reach(max(self._exchange.position, (step, 0)))

    def _reach(self, position: Position) -> None:
        self._exchange.position, self._worked_until_s = position, now_s()
        self._send_report()

    @never_raises()
    def begin_evaluation(self) -> None:
        """Start the phase "eval". Outside training, that reaches the measurements around it."""
        self._evaluations += 1
        if self._evaluations == 1:
            self._eval_label.enter_context(label("eval"))

    @never_raises()
    def end_evaluation(self) -> None:
        self._evaluations = max(self._evaluations - 1, 0)
        if not self._evaluations:
            self._eval_label.close()
            if self.running:
                step, evaluations = self._exchange.position
                self._reach((step, evaluations + 1))

    def stop(self) -> None:
        """End this rank's measurement, without waiting for other ranks."""
        was_running, self.running, self._evaluations = self.running, False, 0
        self._exchange.mark_used()
        with never_raises(), self._train_label, self._eval_label:
            if was_running and self.measurement is not None:
                self.measurement.stop()

    def finish(self) -> Totals:
        """End a run that every rank completes, and return its final totals."""
        self.stop()
        if self._final is None:
            exchange = self._exchange
            exchange.position = _FINISHED
            exchange.forgive_delays()
            self._final = self.totals(_FINAL_WAIT_S)
            # The store may live in rank 0, so that rank waits until the others have their totals.
            exchange.position = _LEAVING
            if self._rank:
                self._send_report()
            else:
                exchange.receive(self._others, RankReport, _WAIT_S)
            exchange.close()
        return self._final

    def totals(self, timeout_s: float = _WAIT_S) -> Totals:
        """Return the totals so far. A rank that is missing or late makes them incomplete."""
        if self._final is not None:
            return self._final
        self._note_later_gpus()
        own, exchange = self._send_report(), self._exchange
        with never_raises():
            if self._rank:
                received, arrived = exchange.receive(["totals"], Totals, timeout_s)
                totals = received[0] if received else self._add([own])
                return totals if arrived else totals.incomplete()
            others, arrived = exchange.receive(self._others, RankReport, timeout_s)
            totals = self._add([own, *others])
            exchange.send("totals", totals := totals if arrived else totals.incomplete())
            return totals
        return Totals(saved=self.earlier).incomplete()

    def for_checkpoint(self) -> Figures:
        """Return the figures that a resumed run carries on from."""
        # A checkpoint in the very first moments has no power yet to estimate the lag with.
        deadline_s = self._worked_until_s + _FIRST_READING_S
        while not self._send_report().lag_is_known and now_s() < deadline_s:
            sleep(0.05)
        return dict(self.totals().saved)

    def _add(self, reports: list[RankReport]) -> Totals:
        logged = add_up(reports, self.earlier, for_checkpoint=False)
        return Totals(logged, add_up(reports, self.earlier, for_checkpoint=True))

    @never_raises()
    def _note_later_gpus(self) -> None:
        if self._model_gpus and (later := set(_gpus_of_rank() or ()) - set(self._model_gpus)):
            self._later_uuids.update(board.uuid for board in select_gpus(sorted(later)).boards)

    def _send_report(self) -> RankReport:
        report = RankReport()
        with never_raises():
            if self.measurement is not None:
                report = report_of(self.measurement, self._worked_until_s)
        report.later_uuids = self._later_uuids
        if self._rank:
            self._exchange.send(str(self._rank), report)
        return report


def process_group_store() -> Any:
    """Return the store of PyTorch's default process group, or None if there is no group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.distributed_c10d._get_default_store()


def _gpus_of_rank() -> list[int] | None:
    """Return where this rank's model is. Rank 0 may be the parent of ranks on other GPUs."""
    if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_initialized():
        return None
    ordinals = range(torch.cuda.device_count())
    return [ordinal for ordinal in ordinals if torch.cuda.memory_reserved(ordinal)] or None
