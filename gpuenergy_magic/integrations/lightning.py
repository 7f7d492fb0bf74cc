"""GPU energy in the logs of Lightning's `Trainer`."""

import multiprocessing
import os
import secrets
import sys
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..devices.selection import GpuChoice
from ..loading import load
from ..measurement import Measurement
from .ranks import Figures, never_raises
from .training_run import UNMEASURED, TrainingRun, carried_to

# One framework is published under two names, whose classes do not mix.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import callbacks
else:
    from lightning.pytorch import callbacks

__all__ = ["EnergyCallback"]

_ended = weakref.WeakKeyDictionary[Any, Figures]()
"""For each trainer that is not fitting, the figures and the step at which its last `fit` ended."""


class EnergyCallback(callbacks.Callback):  # type: ignore[misc]
    """Gives `gpu_energy_j` and `gpu_power_w` to the loggers during `fit()`, over all ranks.

    `gpus` and `log` are as for `measure`.
    """

    def __init__(self, gpus: GpuChoice = None, *, log: str | os.PathLike[str] | None = None):
        self._run = TrainingRun(gpus, log)
        self._saved_steps: set[int] = set()
        """The steps at which the current `fit` has saved a checkpoint."""
        self._resumes = False
        """Whether the checkpoint that is being loaded is the one that a `fit` goes on from."""
        self._from_worker = _ResultFile()

    @property
    def measurement(self) -> Measurement | None:
        """This rank's, of the latest `fit()`, with the phases "train" and "eval".

        In the process that started `ddp_spawn`, it is that of the first worker.
        """
        return self._from_worker.get() or self._run.measurement

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # a second `fit` goes on from the step that its trainer had reached
            self._run.earlier = carried_to(trainer.global_step, _ended.pop(trainer, None))
            self._saved_steps = set()
        # Lightning puts its tuners first, and they do all their work in `on_fit_start`.
        tuners = (callbacks.BatchSizeFinder, callbacks.LearningRateFinder)
        if isinstance(trainer.callbacks[0], tuners):
            trainer.callbacks = [self, *(one for one in trainer.callbacks if one is not self)]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        # Lightning's tuners save and load during a `fit`, which must not add its energy again.
        step = checkpoint.get("global_step")
        self._resumes = trainer.state.fn == "fit" and step not in self._saved_steps
        if step:
            self.load_state_dict(UNMEASURED)  # the checkpoint's figures follow, if it has any

    def load_state_dict(self, state_dict: Figures) -> None:
        # Sharded strategies load their checkpoint after `on_fit_start`, and others before it.
        if self._resumes:
            self._run.earlier = state_dict

    def state_dict(self) -> Figures:
        return self._run.for_checkpoint()

    @never_raises()
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._saved_steps.add(trainer.global_step)
        if trainer in _ended:  # `state_dict` gave the latest `fit`, which may be another fold's
            figures = carried_to(trainer.global_step, _ended[trainer])
            checkpoint["callbacks"][self.state_key] = figures

    @never_raises()
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._run.start(self._run.earlier, trainer.global_rank, trainer.world_size)
        self._from_worker.clear()

    @never_raises()
    def on_train_batch_end(self, trainer: Any, *_arguments: Any, **_keywords: Any) -> None:
        if trainer.fit_loop._should_accumulate():
            return
        step, interval = _logger_step(trainer), trainer.log_every_n_steps
        self._run.reach_step(step + 1)
        if interval and (step + 1) % interval == 0:
            _log(trainer, self._run.totals().logged, step)

    @never_raises()
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _show_to_callbacks(trainer, self._run.totals().logged)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._run.begin_evaluation()

    @never_raises()
    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run.running and not trainer.sanity_checking:
            _show_to_callbacks(trainer, self._run.totals().logged)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._run.end_evaluation()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    @never_raises()
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        _log(trainer, self._run.finish().logged, max(_logger_step(trainer) - 1, 0))

    @never_raises()
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A fit with nothing left to do has no `on_train_end`, and a `Tuner`'s has no `on_fit_end`.
        if stage == "fit":
            _ended[trainer] = self._run.finish().saved | {"step": trainer.global_step}
            if trainer.local_rank == 0:
                self._from_worker.put(self._run.measurement)

    @never_raises()
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        was_fitting = self._run.running
        self._run.stop()
        if trainer.state.fn == "fit":
            self._from_worker.clear()
        if was_fitting:
            # Other ranks may still be at work, or may never answer.
            totals = self._run.totals(timeout_s=0.0)
            totals = totals if trainer.world_size == 1 else totals.incomplete()
            _ended[trainer] = totals.saved | {"step": trainer.global_step}
            _log(trainer, totals.logged, _logger_step(trainer))


class _ResultFile:
    """Takes a measurement from a worker of `ddp_spawn` to its parent, where no hook is called."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"gpuenergy-fit-{secrets.token_hex(16)}.json")
        self._measurement: Any = None
        weakref.finalize(self, _remove, self._path, self._pid)

    def put(self, measurement: Measurement | None) -> None:
        parent = multiprocessing.parent_process()
        if measurement is not None and parent is not None and parent.pid == self._pid:
            measurement.save(self._path)

    def get(self) -> Any:
        if os.getpid() == self._pid and self._path.exists():
            self._measurement = load(self._path)
            self._path.unlink()
        return self._measurement

    def clear(self) -> None:
        """Forget the measurement of an earlier `fit`."""
        self._measurement = None
        _remove(self._path, self._pid)


def _remove(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        path.unlink(missing_ok=True)


def _logger_step(trainer: Any) -> int:
    """Return the step of Lightning's own rows. `global_step` grows once for each optimizer."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def _log(trainer: Any, figures: Figures, step: int) -> None:
    _show_to_callbacks(trainer, figures)
    if figures:
        for logger in trainer.loggers:
            logger.log_metrics(dict(figures), step=step)


def _show_to_callbacks(trainer: Any, figures: Figures) -> None:
    """`EarlyStopping` and `ModelCheckpoint` look for their key in `callback_metrics`."""
    trainer.callback_metrics.update(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}
    )
