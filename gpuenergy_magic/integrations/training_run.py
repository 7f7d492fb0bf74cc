"""What the callbacks share: one measurement in each rank, added up over ranks and checkpoints."""

import logging
import math
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import GpuEnergyError
from ..measurement import Measurement, measure, window_of
from ..meters.selection import GpuChoice, parse_choice
from ..recording.labelling import label

TRAIN, EVAL = "train", "eval"


class _Rank(NamedTuple):
    boards: dict[str, tuple[float, float]]
    """The energy and the power of each UUID. NaN is unknown."""
    work: float
    complete: bool
    simulated: bool


class TrainingRun:
    """Every rank must call `gather` at the same points, since it is a collective."""

    def __init__(self, gpus: GpuChoice, log: str | os.PathLike[str] | None) -> None:
        self._gpus, self._log = parse_choice(gpus), log
        measure(log=log)  # so that a bad argument is refused where it was written
        self.measurement: Measurement | None = None
        self.running = False
        self._earlier: Mapping[str, float] = {}
        self.figures: dict[str, float] = {}
        """For a logger and a checkpoint, as of the last `gather`. What is unknown is left out."""

    def start(self, earlier: Mapping[str, float]) -> None:
        """Begin, carrying on from the `figures` that a checkpoint held."""
        self.stop()
        self._earlier, self.figures = earlier, dict(earlier)
        try:
            self.measurement = measure(self._gpus or _gpus_of_rank(), log=self._log).start()
        except GpuEnergyError as error:  # one rank that raises would leave the others waiting
            logging.getLogger("gpuenergy").warning("gpuenergy: this rank is unmeasured. %s", error)
            self.measurement = None
        self.running = True
        self.label(TRAIN)

    def label(self, text: str) -> None:
        if self.running:
            label(text)

    def stop(self) -> None:
        if self.running and self.measurement is not None:
            self.measurement.stop()
        self.running = False

    def gather(self) -> dict[str, float]:
        """Bring `figures` up to date. A board that several ranks measure counts once."""
        ranks: list[Any] = [self._own()]
        if is_distributed():
            distributed, own = sys.modules["torch.distributed"], ranks[0]
            ranks = [None] * distributed.get_world_size()
            distributed.all_gather_object(ranks, own)
        energies_j: dict[str, float] = {}
        powers_w: dict[str, float] = {}
        for uuid, (energy_j, power_w) in (item for rank in ranks for item in rank.boards.items()):
            if energy_j >= energies_j.get(uuid, 0.0):
                energies_j[uuid], powers_w[uuid] = energy_j, power_w
        earlier = self._earlier
        if not energies_j:
            return self.figures
        total_j = earlier.get("gpu_energy_j", 0.0) + sum(energies_j.values())
        total_j = max(total_j, self.figures.get("gpu_energy_j", 0.0))
        work = earlier.get("gpu_work", 0.0) + sum(rank.work for rank in ranks)
        complete = all(rank.complete for rank in ranks) and earlier.get("gpu_complete", 1)
        figures = {
            "gpu_energy_j": total_j,
            "gpu_power_w": sum(powers_w.values()),
            "gpu_work": work or math.nan,
            "gpu_energy_per_unit_j": total_j / work if work else math.nan,
            "gpu_complete": float(complete),
        }
        if any(rank.simulated for rank in ranks) or earlier.get("gpu_simulated"):
            figures["gpu_simulated"] = 1.0
        self.figures = {name: value for name, value in figures.items() if not math.isnan(value)}
        return self.figures

    def _own(self) -> _Rank:
        if (m := self.measurement) is None:
            return _Rank({}, 0.0, False, False)
        if not self.running:
            boards = {g.uuid: (g.energy_j, math.nan) for g in m.gpus if g.energy_j is not None}
            return _Rank(boards, m.work.count if m.work else 0.0, m.complete, m.simulated)
        window = window_of(m)
        if (so_far := window.so_far()) is None:
            return _Rank({}, 0.0, False, False)
        boards = {
            uuid: (energy_j, so_far.powers_w.get(uuid, math.nan))
            for uuid, energy_j in so_far.energies_j.items()
        }
        work = window.marks.work
        return _Rank(boards, work[0] if work else 0.0, so_far.complete, window.simulated)


def _gpus_of_rank() -> list[int] | None:
    """Where a rank's model is. Otherwise each of a node's ranks would read all its GPUs."""
    if not is_distributed() or not (cuda := sys.modules["torch"].cuda).is_initialized():
        return None
    return [one for one in range(cuda.device_count()) if cuda.memory_reserved(one)] or None


def is_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()
