import copy
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.measurement import recording_of
from gpuenergy_magic.system.clock import sleep


def true_j(world, m, gpu=0):
    return world.true_energy_j(gpu, recording_of(m).start_s, recording_of(m).end_s)


def test_phases_add_up_to_the_true_energy(fake_time, world):
    with ge.measure(label="run") as m:
        sleep(0.1)
        ge.label("light")
        ge.burn(0.3, 0.4)
        ge.label("heavy")
        ge.burn(0.3)
    assert [phase.label for phase in m.phases] == ["", "light", "heavy"]
    assert m.energy_j == pytest.approx(true_j(world, m), rel=0.02)
    assert sum(phase.energy_j for phase in m.phases) == pytest.approx(m.energy_j)
    assert (m.simulated, m.complete, m.label, m.warnings) == (True, True, "run", [])
    heavy = m.phases[2]
    series = m.gpus[0].series.between(heavy.start_s, heavy.end_s)
    assert np.dot(series.corrected_w[:-1], np.diff(series.time_s)) == pytest.approx(heavy.energy_j)
    assert heavy.gpus[0].peak_power_w == pytest.approx(680, rel=0.15)


@pytest.mark.parametrize("model", ["v100", "t4"])
def test_a_polled_card_is_unharmed_by_the_rest_since_an_earlier_measurement(
    fake_time, simulate, model
):
    world = simulate(Card(model))
    for _ in range(2):
        with ge.measure() as m:
            ge.burn(0.5)
        assert (m.complete, m.warnings) == (True, [])
        assert abs(m.energy_j - true_j(world, m)) < 2 * m.uncertainty_j
        sleep(0.6)


def test_a_negligible_time_before_the_first_label_is_no_phase():
    from gpuenergy_magic.results.phases import phases_between

    assert phases_between([(1.0001, "a"), (2, "b"), (9, "late")], 1, 3) == [
        ("a", 1, 2),
        ("b", 2, 3),
    ]


def test_measurements_nest_and_overlap_across_threads(world):
    found = []

    def work():
        with ge.measure() as m:
            ge.burn(0.2, 0.2)
        found.append(m)

    with ge.measure() as outer:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        late = ge.measure().start()
        ge.label("both")
        sleep(0.1)
    late.stop()
    assert len(found) == 4
    for m in [*found, outer, late]:
        assert m.energy_j == pytest.approx(true_j(world, m), rel=0.05, abs=2 * m.uncertainty_j)
    assert outer.phases[-1].label == late.phases[-1].label == "both"


def test_an_error_in_the_body_passes_through_and_the_result_stays(fake_time, world):
    m = ge.measure()
    with pytest.raises(ZeroDivisionError), m:
        _ = 1 / 0
    assert m.complete


def test_misuse_is_named(fake_time, world):
    m = ge.measure()
    with pytest.raises(ge.GpuEnergyError, match="not been started"):
        m.stop()
    with m, pytest.raises(ge.GpuEnergyError, match="still running"):
        _ = m.energy_j
    with pytest.raises(ge.GpuEnergyError, match="started already"):
        m.start()
    with pytest.raises(ge.GpuEnergyError, match="ordinal 4"):
        ge.measure([4]).start()
    assert repr(ge.measure()) == "<Measurement, not started>"


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({}, "No NVIDIA driver"),
        ({"GPUENERGY_SIMULATE": "0"}, "No NVIDIA driver"),
        ({"GPUENERGY_SIMULATE": "voodoo"}, "Cannot simulate 'voodoo'"),
        ({"GPUENERGY_SIMULATE": "1", "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_with_no_gpu_the_code_runs_and_one_message_says_why(environment, cause):
    script = """if True:
        import gpuenergy_magic as ge
        for _ in range(3):
            with ge.measure() as m:
                ge.label("phase")
        print(m.energy_j, m.phases[-1].energy_j, m.complete, len(m.warnings))
    """
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "None None False 1\n"
    assert done.stderr.count("\n") == done.stderr.count(cause) == 1


def test_importing_costs_nothing_and_measuring_imports_no_framework(world):
    script = """if True:
        import sys, gpuenergy_magic as ge
        with ge.measure():
            ge.label("phase")
        print({"numpy", "IPython", "plotly", "pynvml", "torch", "jax", "cupy"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_only_the_gpus_that_we_or_our_children_use_are_counted(simulate):
    world = simulate(*[Card()] * 4)
    with ge.measure() as m:
        ge.burn(0.1, gpu=1)
        child = "import gpuenergy_magic as ge; ge.burn(1, gpu=3)"
        subprocess.run([sys.executable, "-c", child], check=True)
    assert [gpu.uuid for gpu in m.gpus] == [world.uuid(1), world.uuid(3)]
    assert "2 of 4" in m.coverage
    assert m.warnings == []
    assert m.energy_j == pytest.approx(true_j(world, m, 1) + true_j(world, m, 3), rel=0.01)
    assert m.peak_power_w < sum(gpu.peak_power_w for gpu in m.gpus) - 300


def test_with_no_context_every_visible_gpu_is_counted(fake_time, simulate, monkeypatch):
    simulate(*[Card()] * 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    with ge.measure() as visible, ge.measure("all") as everything:
        pass
    assert (len(visible.gpus), len(everything.gpus)) == (2, 3)
    assert "seen on none" in visible.coverage


def test_another_process_is_a_warning(fake_time, world):
    world.add_context(0, os.getppid())
    with ge.measure() as m:
        ge.burn(0.05)
    assert m.gpus[0].shared
    assert f"Another process (id {os.getppid()})" in m.warnings[0]


def test_in_a_container_our_own_id_is_not_another_process(fake_time, simulate):
    simulate(*[Card(pid_offset=10**7)] * 2)
    with ge.measure() as m:
        ge.burn(0.05)
    assert (len(m.gpus), m.warnings) == (2, [])
    assert "do not match" in m.coverage


def test_one_rank_of_many_says_that_it_covers_this_node_only(fake_time, world, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    with ge.measure() as m:
        pass
    assert "this node only" in m.coverage


def test_counts_add_up_and_a_bad_one_does_not_stop_the_work(fake_time, world):
    with ge.measure() as m:
        for amount in (100, np.int64(28), "many", -1):
            ge.count(amount, "tokens")
        ge.count(5, "images")
        sleep(0.01)
    assert (m.work.count, m.work.unit, m.warning_codes) == (128, "tokens", ["count_unusable"])
    assert m.counts == {"tokens": 128, "images": 5}
    assert m.energy_per_unit_j == pytest.approx(m.energy_j / 128) == 1 / m.units_per_j


def test_a_flood_of_labels_still_adds_up(fake_time, world):
    with ge.measure() as m:
        for step in range(20_000):
            ge.label(step)
            sleep(1e-5)
    assert len(m.phases) in (20_000, 20_001)
    assert sum(phase.energy_j for phase in m.phases) == pytest.approx(m.energy_j)


def test_a_copy_holds_the_figures(fake_time, world):
    with ge.measure() as m:
        ge.burn(0.05)
    assert copy.deepcopy(m).energy_j == pickle.loads(pickle.dumps(m)).energy_j == m.energy_j


def test_a_label_called_unnamed_does_not_hide_the_time_with_no_label(fake_time, world):
    with ge.measure() as m:
        ge.burn(1)
        ge.label("unnamed")
        ge.burn(2)
    flat = m.to_dict()
    assert flat["unnamed/energy_j"] == m.by_label["unnamed"].energy_j
    assert flat["unnamed-/energy_j"] == m.by_label[""].energy_j
