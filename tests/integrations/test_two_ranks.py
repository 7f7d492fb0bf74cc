"""The callbacks on two real ranks over gloo. One launch covers many cases, since it is slow."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card

pytestmark = pytest.mark.frameworks


def launch(how, directory, environments):
    """Run one process for each environment, and return their reports."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "tests.integrations.two_ranks", how, directory]
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen(command, env=os.environ | job | e, cwd=root) for e in environments]
    try:
        assert [rank.wait(240) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((directory / f"rank-{n}.json").read_text()) for n in range(len(ranks))]


@pytest.mark.timeout(300)
def test_ranks_add_up_and_never_hang(simulate, tmp_path):
    world = simulate(Card(), Card())
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    first, second = launch("ddp", tmp_path, [sizes | {"RANK": n, "LOCAL_RANK": n} for n in "01"])

    def true_j(spans_s):
        return sum(world.true_energy_j(gpu, *span_s) for gpu, span_s in enumerate(spans_s))

    for name in ("huggingface", "lightning"):
        one, other = first[name], second[name]
        spans_s = [one["span_s"], other["span_s"]]
        if name == "huggingface":  # both ranks measure both boards
            spans_s = [(min(a for a, _ in spans_s), max(b for _, b in spans_s))] * 2
        assert one["gpu_energy_j"] == other["gpu_energy_j"]
        assert one["gpu_energy_j"] == pytest.approx(true_j(spans_s), rel=0.05)
        assert (one["gpu_work"], one["gpu_complete"]) == (2 * 8 * 16, 1)
        assert one["work"] == other["work"] == 8 * 16
    assert ge.load(tmp_path / "energy.log").work.count == 2 * 8 * 16

    state = json.loads((tmp_path / "checkpoint-7/trainer_state.json").read_text())
    saved = state["stateful_callbacks"]["gpuenergy"]
    until_saved_s = (first["huggingface"]["span_s"][0], first["preempted_s"])
    assert saved["gpu_energy_j"] == pytest.approx(true_j([until_saved_s] * 2), rel=0.25)
    assert saved["gpu_work"] == 2 * 7 * 16

    for name, complete in [("rank 0 alone", 0), ("one device", 1)]:
        alone = first[name]
        assert alone["gpu_energy_j"] == pytest.approx(true_j([alone["span_s"]]), rel=0.05)
        assert (alone["gpu_work"], alone["gpu_complete"]) == (alone["work"], complete)


@pytest.mark.timeout(300)
def test_the_parent_of_ddp_spawn_gets_the_result(simulate, tmp_path):
    simulate(Card(), Card())
    (parent,) = launch("spawn", tmp_path, [{}])
    assert (parent["gpu_work"], parent["gpu_complete"], parent["work"]) == (2 * 8 * 16, 1, 8 * 16)
    assert parent["gpu_energy_j"] == pytest.approx(2 * parent["own_j"], rel=0.25)
    assert parent["forgotten_after_a_failure"]
