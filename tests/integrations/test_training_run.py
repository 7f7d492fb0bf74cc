"""What the callbacks share, with a stand-in for the parts of PyTorch that need several GPUs."""

import sys
from types import SimpleNamespace

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.integrations.training_run import TrainingRun
from gpuenergy_magic.meters.simulated.cards import Card


def test_a_rank_measures_where_its_model_is(fake_time, simulate, monkeypatch):
    world = simulate(Card(), Card(), Card())
    distributed = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_world_size=lambda: 2,
        all_gather_object=lambda ranks, own: ranks.__setitem__(slice(None), [own, own]),
    )
    cuda = SimpleNamespace(
        is_initialized=lambda: True, device_count=lambda: 3, memory_reserved=lambda gpu: gpu == 1
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    run = TrainingRun(None, None)
    run.start({"gpu_energy_j": 1000.0})
    ge.burn(2, gpu=2)
    run.stop()
    assert [gpu.uuid for gpu in run.measurement.gpus] == [world.uuid(1)]
    assert run.gather()["gpu_energy_j"] == pytest.approx(1000 + run.measurement.energy_j)


def test_a_rank_that_cannot_be_measured_trains_on(fake_time, world, tmp_path, caplog):
    run = TrainingRun(None, tmp_path / "no/such.log")
    run.start({})
    assert (run.gather(), run.measurement) == ({}, None)
    assert "Cannot log to" in caplog.text
