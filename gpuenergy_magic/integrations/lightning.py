"""GPU energy in the logs of Lightning's `Trainer`."""

import os
import sys
from typing import TYPE_CHECKING, Any

from ..measurement import Measurement
from ..meters.selection import GpuChoice
from .training_run import EVAL, TRAIN, TrainingRun

# One framework is published under two names, whose classes do not mix.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["EnergyCallback"]


class EnergyCallback(Callback):  # type: ignore[misc]
    """Gives `gpu_energy_j` and `gpu_power_w` to the loggers during `fit()`, over all ranks.

    `gpus` and `log` are as for `measure`.
    """

    def __init__(self, gpus: GpuChoice = None, *, log: str | os.PathLike[str] | None = None):
        self._run = TrainingRun(gpus, log)
        self._restored: dict[str, float] = {}
        self._logged_step = 0

    @property
    def measurement(self) -> Measurement | None:
        """This rank's, of the latest `fit()`, with the phases "train" and "eval"."""
        return self._run.measurement

    def on_fit_start(self, trainer: Any, _module: Any) -> None:
        # A second `fit` of one trainer goes on from the step that it had reached.
        self._run.start(self._restored or (self._run.figures if trainer.global_step else {}))
        self._restored = {}

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        self._logged_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_arguments: Any, **_keywords: Any) -> None:
        if 0 < trainer.log_every_n_steps <= trainer.global_step - self._logged_step:
            self._log(trainer)

    def on_validation_start(self, trainer: Any, _module: Any) -> None:
        self._run.label(EVAL)

    def on_validation_end(self, trainer: Any, _module: Any) -> None:
        self._run.label(TRAIN)

    def on_train_end(self, trainer: Any, _module: Any) -> None:
        self._run.stop()
        self._log(trainer)

    def on_fit_end(self, trainer: Any, _module: Any) -> None:
        self._run.stop()  # a fit with nothing left to do has no `on_train_end`

    def on_exception(self, trainer: Any, _module: Any, _exception: BaseException) -> None:
        self._run.stop()

    def _log(self, trainer: Any) -> None:
        self._logged_step = trainer.global_step
        if figures := self._run.gather():
            for logger in trainer.loggers:
                # Lightning numbers its own rows by the steps that came before.
                logger.log_metrics(dict(figures), step=max(trainer.global_step - 1, 0))

    def state_dict(self) -> dict[str, float]:
        """Every rank is asked for this. After an exception, the others may never answer."""
        return self._run.gather() if self._run.running else self._run.figures

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self._restored = state_dict
