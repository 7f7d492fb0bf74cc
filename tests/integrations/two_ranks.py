"""Trains on two ranks in several ways, and saves each rank's figures.

Arguments: `ddp DIRECTORY`, once for each rank as under torchrun, or `spawn DIRECTORY`.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from gpuenergy_magic.measurement import recording_of
from gpuenergy_magic.system.clock import now_s


def own(callback):
    m, window = callback.measurement, recording_of(callback.measurement)
    return {"span_s": [window.start_s, window.end_s], "work": m.work.count}


def under_torchrun(directory, rank):
    from tests.integrations import tiny_huggingface as hf
    from tests.integrations import tiny_lightning as lit

    report = {}

    def preempt(_control):  # as on SIGTERM, at a step where nothing else is due
        report["preempted_s"] = now_s()
        trainer._save_checkpoint(trainer.model, None)

    energy = hf.EnergyCallback("all", log=directory / "energy.log")
    callbacks = [energy, hf.at_step(7, preempt)]
    trainer = hf.trainer(directory, callbacks, hf.Net(0.3, rank), ddp_backend="gloo")
    report["huggingface"] = trainer.train().metrics | own(energy)

    def fit(name, wanted=True, **options):
        energy = lit.EnergyCallback(rank)
        trainer = lit.trainer(directory, [energy] * wanted, enable_checkpointing=False, **options)
        trainer.fit(lit.Net(0.1), lit.batches(16))
        if wanted:
            metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
            report[name] = metrics | own(energy)

    fit("lightning", devices=2, strategy="ddp")
    fit("rank 0 alone", wanted=rank == 0, devices=2, strategy="ddp")
    if rank == 0:
        fit("one device", devices=1)
    return report


def spawned(directory):
    import pytorch_lightning  # noqa: F401  (the framework's other name)
    import torch

    from tests.integrations import tiny_lightning as lit

    energy = lit.EnergyCallback()
    trainer = lit.trainer(directory, [energy], devices=2, strategy="ddp_spawn")
    trainer.fit(lit.Net(0.1), lit.batches(16))
    metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
    metrics |= {"own_j": energy.measurement.energy_j, "work": energy.measurement.work.count}
    with suppress(torch.multiprocessing.ProcessRaisedException):
        trainer = lit.trainer(directory, [energy], devices=2, strategy="ddp_spawn")
        trainer.fit(lit.Net(0.01, error=ValueError), lit.batches(16))
    return metrics | {"forgotten_after_a_failure": energy.measurement is None}


if __name__ == "__mp_main__":
    import pytorch_lightning  # noqa: F401
if __name__ == "__main__":
    directory, rank = Path(sys.argv[2]), int(os.environ.get("RANK", 0))
    report = spawned(directory) if sys.argv[1] == "spawn" else under_torchrun(directory, rank)
    (directory / f"rank-{rank}.json").write_text(json.dumps(report))
