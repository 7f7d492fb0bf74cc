"""The callback in Lightning's real `Trainer`, on the fake clock."""

import pytest

import gpuenergy_magic as ge

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


def final_of(trainer):
    return trainer.logger.having()[-1]


def test_the_loggers_get_figures_that_end_at_the_measurements_own(lit, true_j, tmp_path):
    energy = lit.EnergyCallback(log=tmp_path / "new/energy.log")
    trainer = lit.trainer(tmp_path, [energy])
    trainer.fit(lit.Net(), lit.batches(8), lit.batches(2))
    m, final = energy.measurement, final_of(trainer)
    assert [row["step"] for row in trainer.logger.having()] == [3, 7, 7]
    assert final["gpu_energy_j"] == m.energy_j == true_j(m)
    assert (final["gpu_work"], final["gpu_complete"]) == (8 * 16, 1)
    assert [round(m.by_label[name].duration_s, 1) for name in ("train", "eval")] == [4.0, 1.0]
    assert ge.load(tmp_path / "new/energy.log").energy_j == true_j(m)


@pytest.mark.parametrize("restores_late", [False, True])
def test_a_resumed_run_ends_as_if_unbroken(lit, world, tmp_path, restores_late):
    def fit(epochs, checkpoint=None):
        strategy = lit.RestoresLate("cpu") if restores_late else "auto"
        trainer = lit.trainer(
            tmp_path, [lit.EnergyCallback()], max_epochs=epochs, strategy=strategy
        )
        trainer.fit(lit.Net(), lit.batches(4), lit.batches(4), ckpt_path=checkpoint)
        return trainer

    resumed = final_of(fit(2, fit(1).checkpoint_callback.best_model_path))
    assert resumed["gpu_energy_j"] == pytest.approx(final_of(fit(2))["gpu_energy_j"], rel=0.01)
    assert (resumed["gpu_work"], resumed["gpu_complete"]) == (8 * 16, 1)


def test_each_fold_has_its_own_energy(lit, world, tmp_path):
    energy = lit.EnergyCallback()
    for fold in range(3):
        trainer = lit.trainer(tmp_path / str(fold), [energy])
        trainer.fit(lit.Net(), lit.batches(4))
        assert final_of(trainer)["gpu_energy_j"] == energy.measurement.energy_j
        trainer.test(dataloaders=lit.batches(2), ckpt_path="best", verbose=False)


def test_a_second_fit_of_one_trainer_carries_on(lit, world, tmp_path):
    energy, net = lit.EnergyCallback(), lit.Net()
    trainer = lit.trainer(tmp_path, [energy])
    trainer.fit(net, lit.batches(4))
    first_j = energy.measurement.energy_j
    lit.trainer(tmp_path, [energy]).fit(lit.Net(), lit.batches(8))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(net, lit.batches(4))
    assert final_of(trainer)["gpu_energy_j"] == pytest.approx(first_j + energy.measurement.energy_j)


def test_a_checkpoint_of_an_earlier_fold_has_that_folds_energy(lit, world, tmp_path):
    energy = lit.EnergyCallback()
    best = lit.trainer(tmp_path, [energy])
    best.fit(lit.Net(), lit.batches(4))
    best_j = energy.measurement.energy_j
    lit.trainer(tmp_path, [energy]).fit(lit.Net(), lit.batches(8))
    best.save_checkpoint(tmp_path / "best.ckpt")
    resumed = lit.trainer(tmp_path, [energy], max_epochs=2)
    resumed.fit(lit.Net(), lit.batches(4), ckpt_path=tmp_path / "best.ckpt")
    assert final_of(resumed)["gpu_energy_j"] == pytest.approx(best_j + energy.measurement.energy_j)


@pytest.mark.parametrize("unmeasured_by", ["disabling", "removing"])
def test_a_fit_that_was_not_measured_leaves_a_lower_bound(
    lit, world, tmp_path, monkeypatch, unmeasured_by
):
    energy, net = lit.EnergyCallback(), lit.Net()
    trainer = lit.trainer(tmp_path, [energy], max_epochs=0)

    def fit_one_epoch():
        trainer.fit_loop.max_epochs += 1
        trainer.fit(net, lit.batches(4))

    with monkeypatch.context() as unmeasured:
        if unmeasured_by == "disabling":
            unmeasured.setenv("GPUENERGY_DISABLE", "1")
        else:
            fit_one_epoch()
            unmeasured.setattr(trainer, "callbacks", [])
        fit_one_epoch()
    fit_one_epoch()
    assert final_of(trainer)["gpu_complete"] == 0


def test_a_learning_rate_finder_is_measured(lit, world, tmp_path):
    finder = lit.pl.callbacks.LearningRateFinder(num_training_steps=6, update_attr=False)
    trainer = lit.trainer(tmp_path, [lit.EnergyCallback(log=tmp_path / "energy.log"), finder])
    with ge.measure() as around:
        trainer.fit(lit.Net(), lit.batches(8))
    for found_j in (final_of(trainer)["gpu_energy_j"], ge.load(tmp_path / "energy.log").energy_j):
        assert found_j == pytest.approx(around.energy_j, rel=0.01)


def test_a_tuner_does_not_keep_a_late_restore_from_resuming(lit, world, tmp_path):
    first = lit.trainer(tmp_path, [lit.EnergyCallback()])
    first.fit(lit.Net(), lit.batches(4))
    energy = lit.EnergyCallback()
    finder = lit.pl.callbacks.LearningRateFinder(num_training_steps=4, update_attr=False)
    trainer = lit.trainer(
        tmp_path, [energy, finder], max_epochs=2, strategy=lit.RestoresLate("cpu")
    )
    trainer.fit(lit.Net(), lit.batches(4), ckpt_path=first.checkpoint_callback.best_model_path)
    both_j = final_of(first)["gpu_energy_j"] + energy.measurement.energy_j
    assert final_of(trainer)["gpu_energy_j"] == pytest.approx(both_j, rel=0.01)
    assert final_of(trainer)["gpu_complete"] == 1


def test_a_tuner_ends_its_measurement(lit, world, tmp_path):
    energy = lit.EnergyCallback()
    tuner = lit.pl.tuner.Tuner(lit.trainer(tmp_path, [energy]))
    tuner.lr_find(lit.Net(), lit.batches(8), num_training=4, update_attr=False)
    ge.burn(3)
    assert round(energy.measurement.duration_s, 1) == 2.0


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_end"])
def test_a_checkpoint_that_a_tuner_loads_is_not_added_again(lit, world, tmp_path, hook):
    def tune(trainer, module):
        ge.burn(2)
        trainer.save_checkpoint(tmp_path / "tuner.ckpt")
        trainer._checkpoint_connector.restore(tmp_path / "tuner.ckpt")

    energy = lit.EnergyCallback()
    trainer = lit.trainer(tmp_path, [energy, lit.pl.callbacks.LambdaCallback(**{hook: tune})])
    trainer.fit(lit.Net(), lit.batches(4))
    assert final_of(trainer)["gpu_energy_j"] == energy.measurement.energy_j


@pytest.mark.parametrize(("model", "accumulated"), [("TwoOptimizers", 1), ("Net", 2)])
def test_rows_stand_at_the_steps_of_the_loss(lit, world, tmp_path, model, accumulated):
    trainer = lit.trainer(tmp_path, [lit.EnergyCallback()], accumulate_grad_batches=accumulated)
    trainer.fit(getattr(lit, model)(), lit.batches(16))
    loss_steps = [row["step"] for row in trainer.logger.having("loss")]
    assert [row["step"] for row in trainer.logger.having()] == [*loss_steps, loss_steps[-1]]


@pytest.mark.parametrize("validates", [False, True])
def test_early_stopping_can_hold_an_energy_budget(lit, world, tmp_path, validates):
    budget = lit.pl.callbacks.EarlyStopping(
        "gpu_energy_j", mode="max", stopping_threshold=3000, check_on_train_epoch_end=not validates
    )
    trainer = lit.trainer(
        tmp_path, [budget, lit.EnergyCallback()], max_epochs=9, log_every_n_steps=50
    )
    trainer.fit(lit.Net(), lit.batches(4 - validates), lit.batches(1) if validates else None)
    assert trainer.current_epoch == 3


def test_an_error_ends_the_measurement_and_a_checkpoint_has_all_of_it(lit, true_j, tmp_path):
    energy = lit.EnergyCallback()
    trainer = lit.trainer(tmp_path, [energy])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(lit.Net(error=ZeroDivisionError), lit.batches(8))
    ge.burn(3)
    assert round(energy.measurement.duration_s, 1) == 3.0
    assert energy.state_dict()["gpu_energy_j"] == true_j(energy.measurement)
    assert trainer.callback_metrics["gpu_energy_j"].item() == true_j(energy.measurement)
    assert final_of(trainer)["gpu_energy_j"] == true_j(energy.measurement)
