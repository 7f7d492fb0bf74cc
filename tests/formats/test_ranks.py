"""The run log of two ranks that start apart: its CSV export, and choosing one rank's GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.system import clock


def energies_j(result):
    return {name: one.energy_j for name, one in result.by_label.items() if name}


@pytest.fixture(params=[1, 2], ids=["once", "restarted"])
def ranks(request, fake_time, simulate, tmp_path):
    """The log, and the measurements on each GPU. The rank on GPU 1 begins first."""
    simulate(Card(), Card())
    log, found = tmp_path / "e.log", ([], [])

    def start(gpu):
        found[gpu].append(ge.measure(gpu, log=log).start())
        ge.label("train")
        ge.count(10 + gpu, "tokens")

    with ThreadPoolExecutor(1) as zero, ThreadPoolExecutor(1) as one:
        for _ in range(request.param):
            for step in (start, lambda _: ge.label("eval"), lambda gpu: found[gpu][-1].stop()):
                for gpu, thread in ((1, one), (0, zero)):
                    thread.submit(step, gpu).result()
                    ge.burn(1.5, gpu=gpu)
            clock.sleep(5)
    return log, found


def test_the_export_has_each_ranks_labels_and_time(ranks, tmp_path):
    log, _ = ranks
    ge.load(log).save(export := tmp_path / "e.csv")
    logged, exported = ge.total(log), ge.total(export)
    for name in ("energy_j", "uncertainty_j", "gpu_time_s", "duration_s", "complete"):
        assert getattr(exported, name) == pytest.approx(getattr(logged, name), rel=1e-4)
    for result in (exported, ge.load(export)):
        assert energies_j(result) == pytest.approx(energies_j(logged), rel=0.01)


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_chosen_gpu_has_its_own_ranks_work_and_labels(ranks, gpu):
    log, found = ranks
    chosen, expected = ge.load(log, gpus=gpu), ge.total(found[gpu])
    assert (chosen.counts, chosen.by_label["train"].work) == (expected.counts, expected.work)
    assert chosen.duration_s == pytest.approx(expected.duration_s, abs=1e-3)
    assert energies_j(chosen) == pytest.approx(energies_j(expected))


def test_windows_on_a_log_reach_its_total_its_export_and_a_chosen_gpu(ranks, tmp_path):
    m = ge.load(ranks[0], windows=[(0.5, 1, "early"), (2, 7, "late")])
    m.save(tmp_path / "m.csv")
    m.save(tmp_path / "m.json")
    for result in (ge.total(m), ge.load(tmp_path / "m.csv")):
        assert energies_j(result) == pytest.approx(energies_j(m), rel=1e-3)
    late_j = next(one.energy_j for one in m.phases[1].gpus if one.uuid == m.gpus[1].uuid)
    chosen = ge.load(tmp_path / "m.json", gpus=m.gpus[1].uuid)
    assert energies_j(chosen) == pytest.approx({"late": late_j}, rel=1e-3)


@pytest.mark.parametrize("name", ["e.log", "m.json"])
def test_one_measurement_keeps_its_work_and_warns(fake_time, simulate, tmp_path, name):
    simulate(Card(), Card())
    with ge.measure("all", log=tmp_path / "e.log") as m:
        ge.label("train")
        ge.burn(1)
        ge.count(10, "tokens")
    m.save(tmp_path / "m.json")
    chosen = ge.load(tmp_path / name, gpus=0)
    for result in (chosen, ge.total(chosen), chosen.by_label["train"]):
        assert result.work == m.work
    assert (chosen.energy_j, chosen.warning_codes) == (m.gpus[0].energy_j, ["work_of_more_gpus"])
    assert ge.load(tmp_path / name, gpus=[0, 1]).warnings == []
