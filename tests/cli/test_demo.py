import json
import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpuenergy_magic.cli import demo
from gpuenergy_magic.cli.main import main
from tests.cli.commands import run_in_process


def test_headless_falls_back_on_the_simulated_gpu_and_says_so(fake_time, monkeypatch):
    monkeypatch.setenv("GPUENERGY_SIMULATE", "")  # so that it is put back
    done = run_in_process(main, "demo", "--headless")
    assert done.stdout.startswith("SIMULATED")
    assert "heavy" in done.stdout
    assert "No NVIDIA driver" in done.stderr


def test_copies_are_refreshed_unless_they_were_edited(tmp_path):
    source, copies = tmp_path / "source", tmp_path / "copies"
    source.mkdir()
    for release in ("one", "two"):
        for name in ("a.ipynb", "b.ipynb"):
            (source / name).write_text(release)
        kept = demo.copy_notebooks(source, copies)
        if release == "one":
            (copies / "b.ipynb").write_text("mine")
    assert kept == ["b.ipynb"]
    assert [(copies / name).read_text() for name in ("a.ipynb", "b.ipynb")] == ["two", "mine"]


def test_without_jupyterlab_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda _name: None)
    done = CliRunner().invoke(main, "demo")
    assert done.exit_code == 1
    assert "-m pip install jupyterlab" in done.output


def test_lab_gets_the_tour_this_python_and_the_users_options(monkeypatch, tmp_path):
    def launched(_path, words):
        raise RuntimeError(*words)

    monkeypatch.setattr(os, "environ", os.environ | {"XDG_DATA_HOME": str(tmp_path)})
    monkeypatch.setattr(os, "execv", launched)
    monkeypatch.setattr(demo, "find_spec", lambda _name: True)
    with pytest.raises(RuntimeError) as launch:
        CliRunner().invoke(main, "demo --no-browser --port 9", catch_exceptions=False)
    assert launch.value.args[-3:] == ("--no-browser", "--port", "9")
    assert (tmp_path / "gpuenergy/demo/tour.ipynb").is_file()
    spec = Path(os.environ["JUPYTER_PATH"].split(os.pathsep)[0], "kernels/python3/kernel.json")
    assert json.loads(spec.read_text())["argv"][0] == sys.executable
    assert os.environ["GPUENERGY_SIMULATE"] == "1"
