import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpuenergy_magic as ge
from gpuenergy_magic.cli.main import main
from gpuenergy_magic.formats import text_file as text_module
from gpuenergy_magic.loading import LoadOptions, open_file
from tests.formats.logs.made_up import HEADER, query_rows, text

LOG = text(HEADER, *query_rows())


@pytest.fixture
def analyze(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(LOG)
    return lambda *arguments: CliRunner().invoke(main, ["analyze", *arguments])


def test_windows_json_and_a_report(analyze, tmp_path):
    (tmp_path / "w.csv").write_text("start_s,end_s,label\n4,6,<b>train\n")
    printed = json.loads(analyze("log.csv", "--windows", "w.csv", "--json").stdout)
    assert printed["phases"][0]["energy_j"] == pytest.approx(520.5, rel=0.002)
    done = analyze("log.csv", "--windows", "w.csv", "--save", "r.html", "--save", "r.json")
    assert (done.exit_code, "A100" in done.output) == (0, True)
    assert "&lt;b&gt;train" in (tmp_path / "r.html").read_text()
    assert json.loads((tmp_path / "r.json").read_text()) == printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv"], "absent.csv"),
        (["."], "directory"),
        (["log.csv", "--save", "log.csv"], "would replace"),
        (["log.csv", "--save", "r.pdf"], ".html"),
        (["log.csv", "--windows", "absent.csv"], "absent.csv"),
        (["log.csv", "--profile", "k21"], "k21"),
    ],
)
def test_errors_are_clear_and_harm_nothing(analyze, tmp_path, arguments, cause):
    done = analyze(*arguments)
    assert (done.exit_code, cause in done.output) == (1, True)
    assert (tmp_path / "log.csv").read_text() == LOG


def test_a_pipe():
    command = [sys.executable, "-m", "gpuenergy_magic", "analyze", "-", "--json"]
    done = subprocess.run(command, input=LOG, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["duration_s"] == 10


def test_progress_runs_to_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "PIECE_CHARACTERS", 10_000)
    (path := tmp_path / "log.csv").write_text(text(HEADER, *query_rows(rows=2000)))
    shares = []
    open_file(path, LoadOptions(), shares.append)
    assert shares == sorted(shares)
    assert (shares[0] < 0.5, shares[-1]) == (True, 1)


@pytest.mark.parametrize("kind", ["repeat", "comparison", "sweep", "session"])
def test_a_saved_study_is_shown_and_its_table_is_named(analyze, kind):
    sample = Path(__file__).parents[1] / "samples" / f"{kind}-1.json"
    shown = analyze(str(sample), "--save", "table.csv")
    assert shown.stdout.startswith(repr(ge.load(sample)))
    assert json.loads(analyze(str(sample), "--json").stdout)["format"] == f"gpuenergy-{kind}"
    assert f"the table of a {kind}" in analyze("table.csv").output


def test_load_reads_all_of_a_pipe():
    code = "import gpuenergy_magic as ge; print(ge.load('/dev/stdin').duration_s)"
    done = subprocess.run([sys.executable, "-c", code], input=LOG, capture_output=True, text=True)
    assert float(done.stdout) == pytest.approx(10)
