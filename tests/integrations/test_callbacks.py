"""The callbacks in the real frameworks, on CPU PyTorch and the simulated GPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.meters.simulated.cards import Card

pytestmark = pytest.mark.frameworks
SCRIPT = Path(__file__).with_name("train_tiny.py")


def train(framework, directory, steps, *more, ranks=1, **variables):
    """Run each rank as torchrun would, and return their reports."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
    job |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    for rank in range(ranks):
        own = {**job, "RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
        own = {name: str(value) for name, value in (own | variables).items()}
        command = [sys.executable, SCRIPT, framework, directory, str(steps), *more]
        processes.append(subprocess.Popen(command, env=os.environ | own | {"HF_HUB_OFFLINE": "1"}))
    try:
        assert [process.wait(170) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("framework", ["huggingface", "lightning"])
def test_energy_is_logged_and_carries_on_after_a_resume(world, tmp_path, framework):
    (first,) = train(framework, tmp_path, 12)
    energies_j = [row["gpu_energy_j"] for row in first["logged"]]
    assert (len(energies_j), energies_j) == (4, sorted(energies_j))
    assert energies_j[-1] == pytest.approx(world.true_energy_j(0, *first["span_s"]), rel=0.01)
    assert first["logged"][1]["gpu_power_w"] > 70
    assert (first["logged"][-1]["gpu_work"], first["logged"][-1]["gpu_simulated"]) == (12 * 16, 1)
    labels = [label for label, _ in first["phases"] if label]
    assert labels[:3] == ["train", "eval", "train"]
    assert dict(first["phases"])["eval"] > 4 * 0.15

    for late in tmp_path.glob("checkpoint-12"):  # as if the job had been killed before it
        late.rename(tmp_path / "lost")
    (second,) = train(framework, tmp_path, 16, "resume")
    resumed_j, final = world.true_energy_j(0, *second["span_s"]), second["logged"][-1]
    assert final["gpu_energy_j"] == pytest.approx(energies_j[1] + resumed_j, rel=0.1)
    assert final["gpu_energy_j"] > energies_j[0] + resumed_j
    assert final["gpu_work"] == 16 * 16
    spent_j = ge.load(tmp_path / "energy.log").energy_j
    assert spent_j == pytest.approx(energies_j[-1] + resumed_j, rel=0.01)


@pytest.mark.parametrize(
    ("framework", "choice"), [("huggingface", {"CHOICE": "all"}), ("lightning", {})]
)
def test_each_board_counts_once_under_ddp(simulate, tmp_path, framework, choice):
    world = simulate(Card(), Card())
    reports = train(framework, tmp_path, 8, ranks=2, **choice)
    true_j = sum(world.true_energy_j(gpu, *one["span_s"]) for gpu, one in enumerate(reports))
    final = reports[0]["logged"][-1]
    assert final["gpu_energy_j"] == pytest.approx(true_j, rel=0.1)
    assert (final["gpu_work"], final["gpu_complete"]) == (2 * 8 * 16, 1)
    logged = ge.load(tmp_path / "energy.log")
    assert (len(logged.gpus), logged.work.count) == (2, 2 * 8 * 16)
    assert logged.energy_j == pytest.approx(true_j, rel=0.1)


def test_with_no_gpu_training_goes_on_under_lightnings_other_name(tmp_path):
    (report,) = train("pytorch_lightning", tmp_path, 4)
    assert (report["logged"], report["rows"]) == ([], 1)
