"""The package as a user gets it: installed somewhere else, with only its own dependencies."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


def output_of(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_magic_and_the_demo_work_outside_the_checkout(origin, tmp_path, request, monkeypatch):
    checkout = request.config.rootpath
    requirement = f"git+{checkout.as_uri()}"
    if origin == "wheel":
        output_of(sys.executable, "-m", "build", "--outdir", tmp_path, checkout, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env/bin"
    output_of(programs / "pip", "install", "--quiet", "--no-compile", requirement, cwd=tmp_path)

    assert "SIMULATED" in output_of(programs / "gpuenergy", "demo", "--headless", cwd=tmp_path)
    assert "report" in output_of(programs / "gpuenergy-slurm", "--help", cwd=tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/gpuenergy_magic/notebooks/tour.ipynb"))

    monkeypatch.setenv("GPUENERGY_SIMULATE", "1")
    cell = "%%gpuenergy\nimport gpuenergy_magic as ge\nge.burn(0.2)"
    shown = output_of(programs / "ipython", "--ext=gpuenergy_magic", "-c", cell, cwd=tmp_path)
    assert "SIMULATED" in shown
    assert " J in " in shown
