"""GPU energy in the logs of Hugging Face's `Trainer`."""

import inspect
import os
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from ..measurement import Measurement
from ..meters.selection import GpuChoice
from ..recording.labelling import count
from .training_run import EVAL, TRAIN, TrainingRun, is_distributed

__all__ = ["EnergyCallback"]

_STATE_KEY = "gpuenergy"
"""Not the class's name, under which a resumed `Trainer` may replace the callback by a copy."""


class EnergyCallback(TrainerCallback):  # type: ignore[misc]
    """Adds `gpu_energy_j` and `gpu_power_w` to what `Trainer.train()` logs, over all ranks.

    `gpus` and `log` are as for `measure`.
    """

    def __init__(self, gpus: GpuChoice = None, *, log: str | os.PathLike[str] | None = None):
        self._run = TrainingRun(gpus, log)
        self._tokens = 0

    @property
    def measurement(self) -> Measurement | None:
        """This rank's, of the latest `train()`, with the phases "train" and "eval"."""
        return self._run.measurement

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._go_before_the_loggers()
        self._tokens = state.num_input_tokens_seen
        self._run.start(state.stateful_callbacks.get(_STATE_KEY, {}))

    def _go_before_the_loggers(self) -> None:
        """`Trainer` puts its loggers first, where they would miss what we add to the logs.

        It gives a callback neither itself nor the list, so that is taken from our caller.
        """
        frame = inspect.currentframe()
        while frame and not isinstance(handler := frame.f_locals.get("self"), CallbackHandler):
            frame = frame.f_back
        if frame and handler and self in handler.callbacks:
            others = [one for one in handler.callbacks if one is not self]
            flow = [one for one in others if isinstance(one, DefaultFlowCallback)]
            handler.callbacks = [*flow, self, *(one for one in others if one not in flow)]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._run.running:
            return
        # The Trainer's count is over all ranks already.
        if state.is_world_process_zero and state.num_input_tokens_seen > self._tokens:
            count(state.num_input_tokens_seen - self._tokens, "tokens")
            self._tokens = state.num_input_tokens_seen
        # Ranks talk only at the steps where the Trainer makes them wait for each other anyway.
        due = control.should_log or control.should_save or control.should_evaluate
        if due or not is_distributed():
            state.stateful_callbacks[_STATE_KEY] = self._run.gather()
        if control.should_evaluate:
            self._run.label(EVAL)

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.label(TRAIN)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not self._run.running or not logs or not {"loss", "train_loss"} & logs.keys():
            return
        if "train_loss" in logs:  # the summary, which comes before `on_train_end`
            self._run.stop()
            state.stateful_callbacks[_STATE_KEY] = self._run.gather()
        for entry in (logs, *state.log_history[-1:]):
            entry.update(self._run.figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.stop()
