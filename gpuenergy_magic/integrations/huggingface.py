"""GPU energy in the logs of Hugging Face's `Trainer`."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from transformers import DefaultFlowCallback, Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from ..devices.selection import GpuChoice
from ..measurement import Measurement
from ..recording.labelling import count
from .ranks import never_raises
from .training_run import TrainingRun, carried_to

__all__ = ["EnergyCallback"]

_STATE_KEY = "gpuenergy"
"""Not the class's name, under which a resumed `Trainer` may replace the callback by a copy."""
_SUMMARY_KEYS = {"train_loss", "train_runtime", "total_flos"}
"""Only the log that ends `train()` has them all. It comes before `on_train_end`."""


class EnergyCallback(TrainerCallback):  # type: ignore[misc]
    """Adds `gpu_energy_j` and `gpu_power_w` to what `Trainer.train()` logs, over all ranks.

    `gpus` and `log` are as for `measure`.
    """

    def __init__(self, gpus: GpuChoice = None, *, log: str | os.PathLike[str] | None = None):
        self._run = TrainingRun(gpus, log)
        self._tokens = 0
        self._state_id: int | None = None
        """Tells the latest `train()` from other trainers that have this callback."""

    @property
    def measurement(self) -> Measurement | None:
        """This rank's, of the latest `train()`, with the phases "train" and "eval"."""
        return self._run.measurement

    @never_raises()
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tokens, self._state_id = _tokens_of_rank(args, state), id(state)
        earlier = carried_to(state.global_step, state.stateful_callbacks.get(_STATE_KEY))
        self._run.start(earlier, args.process_index, args.world_size)
        self._go_before_the_loggers()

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

    @never_raises()
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.running:
            if (tokens := _tokens_of_rank(args, state)) > self._tokens:
                count(tokens - self._tokens, "tokens")
                self._tokens = tokens
            self._run.reach_step(state.global_step)

    @never_raises()
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not (self._run.running and logs):
            return
        if logs.keys() >= _SUMMARY_KEYS:
            figures = self._run.finish().logged
        elif "loss" in logs:
            figures = self._run.totals().logged
        else:
            return
        for entry in (logs, *state.log_history[-1:]):
            entry.update(figures)

    @never_raises()
    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.stop()  # a pruned trial logs no summary
        self._save_in(state)

    def _save_in(self, state: Any) -> None:
        figures = self._run.for_checkpoint()
        state.stateful_callbacks[_STATE_KEY] = figures | {"step": state.global_step}

    @contextmanager
    def _training(self, trainer: Any) -> Iterator[None]:
        _wrap_methods(type(trainer))
        try:
            yield
        finally:
            self._run.stop()

    @contextmanager
    def _evaluating(self, _trainer: Any) -> Iterator[None]:
        self._run.begin_evaluation()
        try:
            yield
        finally:
            self._run.end_evaluation()

    @contextmanager
    def _saving(self, trainer: Any) -> Iterator[None]:
        with never_raises():
            if trainer.args.should_save and id(trainer.state) == self._state_id:
                self._save_in(trainer.state)
        yield


def _tokens_of_rank(args: Any, state: Any) -> int:
    """Return this rank's equal part of the Trainer's count of tokens, which covers all ranks."""
    each, left_over = divmod(int(state.num_input_tokens_seen), int(args.world_size))
    return each + int(args.process_index < left_over)


_Around = Callable[[EnergyCallback, Any], AbstractContextManager[None]]
# `Trainer` has no event for an error, for the start of an evaluation, or before a checkpoint.
_WRAPPED: dict[str, _Around] = {
    "train": EnergyCallback._training,
    **dict.fromkeys(("evaluate", "evaluation_loop"), EnergyCallback._evaluating),
    **dict.fromkeys(
        ("_save_checkpoint", "_tune_save_checkpoint", "save_state"), EnergyCallback._saving
    ),
}


@never_raises()
def _wrap_methods(kind: type) -> None:
    """Wrap the methods of `Trainer` or of a subclass, whose own may do more than `Trainer`'s."""
    for owner, (name, around) in itertools.product(kind.__mro__, _WRAPPED.items()):
        method = vars(owner).get(name)
        if inspect.isfunction(method) and not hasattr(method, "measures_energy"):
            setattr(owner, name, _wrapped(method, around))


def _wrapped(method: Callable[..., Any], around: _Around) -> Callable[..., Any]:
    """Return a method that runs inside `around`, for trainers that have an `EnergyCallback`."""

    @functools.wraps(method)
    def wrapped(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        with ExitStack() as stack:
            for callback in getattr(getattr(trainer, "callback_handler", None), "callbacks", ()):
                if isinstance(callback, EnergyCallback):
                    stack.enter_context(around(callback, trainer))
            return method(trainer, *arguments, **keywords)

    vars(wrapped)["measures_energy"] = True
    return wrapped


_wrap_methods(Trainer)
