"""Trains a tiny model with a callback, as a user's script would, and saves what was logged.

Usage: train_tiny.py FRAMEWORK DIRECTORY STEPS [resume]. Each step keeps a simulated GPU busy.
"""

import json
import os
import sys
from pathlib import Path

import torch

import gpuenergy_magic as ge
from gpuenergy_magic.measurement import window_of

STEP_S, SAVE_STEPS, TOKENS = 0.15, 8, 16
RANK = int(os.environ.get("RANK", 0))
framework, directory, steps, resume = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
torch.manual_seed(0)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (200, TOKENS))]


def work(*_):
    if "GPUENERGY_SIMULATE" in os.environ:
        ge.burn(STEP_S, gpu=RANK)


def with_huggingface(options):
    import transformers
    from transformers.integrations import integration_utils

    from gpuenergy_magic.integrations.huggingface import EnergyCallback

    logged = []

    class Tracker(transformers.TrainerCallback):
        """Stands where W&B or TensorBoard would: before the user's callbacks."""

        def on_log(self, args, state, control, logs, **_):
            logged.append({**logs, "step": state.global_step})

    integration_utils.INTEGRATION_TO_CALLBACK["tracker"] = Tracker
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=TOKENS, n_embd=8, n_layer=1, n_head=1
    )
    model, callback = transformers.GPT2LMHeadModel(config), EnergyCallback(**options)
    model.register_forward_pre_hook(work)
    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        logging_steps=4,
        eval_strategy="steps",
        eval_steps=SAVE_STEPS,
        save_steps=SAVE_STEPS,
        report_to=["tracker"],
        include_num_input_tokens_seen="all",
        restore_callback_states_from_checkpoint=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[callback]
    )
    metrics = trainer.train(resume_from_checkpoint=bool(resume)).metrics
    assert metrics.get("gpu_energy_j") == trainer.state.log_history[-1].get("gpu_energy_j")
    return callback, logged


def with_lightning(options):
    if framework == "lightning":
        import lightning.pytorch as pl
    else:
        import pytorch_lightning as pl

    from gpuenergy_magic.integrations.lightning import EnergyCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(TOKENS, 1)

        def training_step(self, batch):
            work()
            ge.count(TOKENS, "tokens")
            self.log("loss", loss := self.layer(batch["input_ids"].float()).mean())
            return loss

        def validation_step(self, batch):
            work()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    callback, ranks = EnergyCallback(**options), int(os.environ.get("WORLD_SIZE", 1))
    logger = pl.loggers.CSVLogger(directory, version=steps)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_steps=steps,
        log_every_n_steps=4,
        val_check_interval=SAVE_STEPS,
        num_sanity_val_steps=0,
        logger=logger,
        callbacks=[callback, pl.callbacks.ModelCheckpoint(directory, "at", every_n_train_steps=8)],
    )
    loaders = map(torch.utils.data.DataLoader, (rows, rows[:4]))
    trainer.fit(Model(), *loaders, ckpt_path=directory / "at.ckpt" if resume else None)
    if RANK:
        return callback, []
    import pandas as pd

    table = pd.read_csv(Path(logger.log_dir, "metrics.csv"))
    return callback, [row.dropna().to_dict() for _, row in table.iterrows()]


train = with_huggingface if framework == "huggingface" else with_lightning
callback, logged = train({"gpus": os.environ.get("CHOICE"), "log": directory / "energy.log"})
m = callback.measurement
report = {
    "logged": [row for row in logged if "gpu_energy_j" in row],
    "rows": len(logged),
    "phases": [(phase.label, phase.duration_s) for phase in m.phases],
    "span_s": [window_of(m).start_s, window_of(m).end_s],
}
(directory / f"rank-{RANK}.json").write_text(json.dumps(report))
