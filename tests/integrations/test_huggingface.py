"""The callback in Hugging Face's real `Trainer`, on the fake clock."""

import json

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.system import clock

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
CHECKPOINTS = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}


def durations_s(measurement):
    return {name: round(one.duration_s, 1) for name, one in measurement.by_label.items() if name}


def test_the_loggers_get_figures_that_end_at_the_measurements_own(hf, true_j, tmp_path):
    energy = hf.EnergyCallback(log=tmp_path / "new/energy.log")
    trainer = hf.trainer(tmp_path, [energy])
    metrics = trainer.train().metrics
    first, second, final = hf.tracked(trainer)
    assert 0 < first["gpu_energy_j"] < second["gpu_energy_j"] < final["gpu_energy_j"]
    assert second["gpu_power_w"] == pytest.approx(700, rel=0.05)
    assert final["gpu_energy_j"] == energy.measurement.energy_j == true_j(energy.measurement)
    assert (final["gpu_work"], final["gpu_complete"], final["gpu_simulated"]) == (8 * 16, 1, 1)
    assert metrics["gpu_energy_j"] == trainer.state.log_history[-1]["gpu_energy_j"]
    assert ge.load(tmp_path / "new/energy.log").energy_j == true_j(energy.measurement)


def test_idle_boards_of_a_slow_start_do_not_stay_in(hf, simulate, tmp_path):
    simulate(*[Card()] * 8)
    net, energy = hf.Net(batch_s=0), hf.EnergyCallback()
    slow_start = hf.at_step(3, lambda _: clock.sleep(4))
    net.forward = lambda input_ids, labels: {"loss": net.layer(input_ids).mean()}
    callbacks = [energy, slow_start, hf.at_step(6, lambda _: ge.burn(1, gpu=2))]
    metrics = hf.trainer(tmp_path, callbacks, net).train().metrics
    assert metrics["gpu_energy_j"] == energy.measurement.energy_j == pytest.approx(1000, rel=0.05)


def test_an_evaluation_of_the_training_set_does_not_end_the_measurement(hf, true_j, tmp_path):
    energy = hf.EnergyCallback()
    on_train_set = hf.at_step(2, lambda _: trainer.evaluate(hf.ROWS[:2], metric_key_prefix="train"))
    trainer = hf.trainer(tmp_path, [energy, on_train_set])
    assert trainer.train().metrics["gpu_energy_j"] == true_j(energy.measurement)
    assert durations_s(energy.measurement) == {"train": 4.0, "eval": 1.0}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_ends_the_measurement(hf, true_j, tmp_path, error):
    energy = hf.EnergyCallback()
    trainer = hf.trainer(tmp_path, [], hf.Net(error=error))
    trainer.add_callback(energy)
    with pytest.raises(error):
        trainer.train()
    ge.burn(3)
    ge.count(1000, "tokens")
    m = energy.measurement
    assert (round(m.duration_s, 1), m.work.count, m.energy_j) == (3.0, 5 * 16, true_j(m))


def test_a_resumed_run_ends_as_if_unbroken(hf, world, tmp_path):
    unbroken = hf.trainer(tmp_path, [hf.EnergyCallback()], **CHECKPOINTS).train().metrics
    trainer = hf.trainer(tmp_path, [hf.EnergyCallback()], **CHECKPOINTS)
    resumed = trainer.train(str(tmp_path / "checkpoint-4")).metrics
    assert resumed["gpu_energy_j"] == pytest.approx(unbroken["gpu_energy_j"], rel=0.01)
    assert (resumed["gpu_work"], resumed["gpu_complete"]) == (8 * 16, 1)


def test_a_checkpoint_of_release_0_3_0_resumes(hf, world, tmp_path):
    hf.trainer(tmp_path, [], **CHECKPOINTS).train()
    checkpoint, energy = tmp_path / "checkpoint-4", hf.EnergyCallback()
    without_figures = hf.trainer(tmp_path, [energy]).train(str(checkpoint)).metrics
    assert without_figures["gpu_complete"] == 0

    state = json.loads((checkpoint / "trainer_state.json").read_text())
    state["stateful_callbacks"]["gpuenergy"] = {
        "gpu_energy_j": 5000.0,
        "gpu_power_w": 700.0,
        "gpu_work": 64.0,
        "gpu_energy_per_unit_j": 78.125,
        "gpu_complete": 1.0,
    }
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    metrics = hf.trainer(tmp_path, [energy]).train(str(checkpoint)).metrics
    assert metrics["gpu_energy_j"] == pytest.approx(5000 + energy.measurement.energy_j)
    assert (metrics["gpu_work"], metrics["gpu_complete"]) == (8 * 16, 1)


def test_steps_trained_without_the_callback_leave_a_lower_bound(hf, world, tmp_path):
    hf.trainer(tmp_path, [hf.EnergyCallback()], max_steps=4, **CHECKPOINTS).train()
    hf.trainer(tmp_path, [], **CHECKPOINTS).train(True)  # which copies the figures of step 4
    energy = hf.EnergyCallback()
    metrics = hf.trainer(tmp_path, [energy], max_steps=12).train(True).metrics
    assert (metrics["gpu_work"], metrics["gpu_complete"]) == (8 * 16, 0)
    assert metrics["gpu_energy_j"] > 1.9 * energy.measurement.energy_j


def test_every_evaluation_is_booked_as_one(hf, world, tmp_path):
    energy, sets = hf.EnergyCallback(), {"a": hf.ROWS[:2], "b": hf.ROWS[:2]}
    options = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 8}
    trainer = hf.trainer(tmp_path, [energy], eval_dataset=sets, **options)
    with ge.measure() as outer:
        ge.label("mine")
        trainer.train()
        trainer.evaluate()
        ge.burn(1)
    assert durations_s(energy.measurement) == {"train": 4.0, "eval": 4.0}
    outer_s = durations_s(outer)
    assert (outer_s["train"], outer_s["eval"]) == (4.0, 6.0)
    assert outer_s["mine"] >= 1


def test_what_a_subclass_adds_to_an_evaluation_is_booked_as_one(hf, world, tmp_path):
    class Generates(hf.transformers.Trainer):
        def evaluate(self, *arguments, **keywords):
            metrics = super().evaluate(*arguments, **keywords)
            ge.burn(1)
            return metrics

    energy = hf.EnergyCallback()
    trainer = hf.trainer(tmp_path, [energy], eval_strategy="steps", eval_steps=8)
    trainer.__class__ = Generates
    trainer.train()
    assert durations_s(energy.measurement) == {"train": 4.0, "eval": 3.0}


def test_training_goes_on_when_our_code_fails(hf, world, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("gpuenergy_magic.integrations.ranks.combine", lambda _: 1 / 0)
    result = hf.trainer(tmp_path, [hf.EnergyCallback()], **CHECKPOINTS).train()
    assert (result.global_step, "gpu_energy_j" in result.metrics) == (8, False)
    assert caplog.text.count("EnergyCallback failed") == 1
