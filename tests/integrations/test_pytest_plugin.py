import os
import subprocess
import sys

import pytest

PLUGIN = "gpuenergy_magic.integrations.pytest_plugin"
TESTS = """
import os
import pytest
import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.devices.simulated.world import World
from tests.fake_time import FakeClock, on_fake_time

pytestmark = pytest.mark.gpu_energy(number=1, runs=2)

@pytest.fixture(autouse=True)
def simulated_gpu(monkeypatch, tmp_path):
    if card := os.environ["CARD"]:
        world = World.create(tmp_path, [Card(card)])
        monkeypatch.setenv("GPUENERGY_SIMULATE", str(world.directory))
    with on_fake_time(FakeClock()):
        yield

def kernel(duration_s):
    ge.burn(duration_s)
    return 42

def test_steady(gpu_energy):
    assert gpu_energy(kernel, 3) == 42

def test_changed(gpu_energy):
    gpu_energy(kernel, duration_s=float(os.environ["LENGTH_S"]))

@pytest.mark.gpu_energy(max_duration_s=3.5, max_energy_j=5000)
def test_limited(gpu_energy):
    gpu_energy(kernel, float(os.environ["LENGTH_S"]))
"""
FORGETFUL = """
def test_forgetful_call(gpu_energy):
    kernel(1)

@pytest.mark.gpu_energy(max_energy_j=1)
def test_forgetful_marker():
    kernel(1)

def test_forgetful_but_only_under_the_modules_marker():
    pass
"""


@pytest.fixture
def run_pytest(tmp_path, pytestconfig):
    (tmp_path / "test_kernels.py").write_text(TESTS)

    def run(*flags, length_s=3, card="h100"):
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(pytestconfig.rootpath)])
        settings = {"LENGTH_S": str(length_s), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        words = [sys.executable, "-m", "pytest", "-p", PLUGIN, "--strict-markers", *flags]
        environment = os.environ | settings | {"PYTHONPATH": path, "CARD": card}
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout

    return run


def test_baselines_are_kept_for_each_model_and_a_rise_fails(run_pytest, tmp_path):
    status, shown = run_pytest("--gpu-energy-save")
    assert (status, shown.count("SIMULATED"), shown.count("saved")) == (0, 3, 3)
    assert len(list(tmp_path.glob(".gpuenergy/SIMULATED-1x-*H100*/*.json"))) == 3

    status, shown = run_pytest("--gpu-energy-fail-above", "10%", length_s=4)
    assert (status, "2 failed, 1 passed" in shown) == (1, True)
    assert "The energy of this run is +33." in shown
    assert "is above the limit of 3.5 s" in shown

    status, shown = run_pytest("--gpu-energy-fail-above", "10%", card="a100")
    assert (status, "= 3 cannot tell in" in shown) == (0, True)
    assert "No baseline for SIMULATED 1 × Simulated NVIDIA A100" in shown


def test_with_no_gpu_it_skips(run_pytest):
    assert "3 skipped" in run_pytest(card="")[1]


def test_a_limit_with_no_name_is_refused(run_pytest, tmp_path):
    (tmp_path / "test_kernels.py").write_text(TESTS.replace("(number=1", '("5%", number=1'))
    status, shown = run_pytest("-k", "steady")
    assert (status, "takes only keywords" in shown) == (1, True)


def test_when_disabled_the_functions_only_run(run_pytest, monkeypatch):
    monkeypatch.setenv("GPUENERGY_DISABLE", "1")
    status, shown = run_pytest("--gpu-energy-fail-above", "1%", "-k", "steady")
    assert (status, "1 passed" in shown, "GPU energy" in shown) == (0, True, False)


def test_other_projects_import_nothing_heavy():
    program = f"import sys, pytest; old = set(sys.modules); import {PLUGIN}"
    program += "; print(*set(sys.modules) - old)"
    added = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert sorted(added) == [
        "gpuenergy_magic",
        "gpuenergy_magic.integrations",
        PLUGIN,
        "gpuenergy_magic.version",
    ]


def test_a_test_that_asks_for_the_gate_and_measures_nothing_does_not_pass(run_pytest, tmp_path):
    (tmp_path / "test_kernels.py").write_text(TESTS + FORGETFUL)
    status, shown = run_pytest("-k", "forgetful")
    assert (status, "1 passed" in shown, "2 cannot tell" in shown) == (0, True, True)
    assert shown.count("Nothing was measured") == 2
