"""Footers and the study notebook, through a real kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
STUDY = ROOT / "notebooks" / "study.ipynb"
# `make notebooks` runs the study by the real clock.
FAKE_TIME = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})  # IPython 7 has a package called tests
from fake_time import FakeClock, LocalSampler, use_clock, use_sampler
fake = FakeClock()
(sampling := use_sampler(lambda simulate: LocalSampler(simulate, fake))).__enter__()
(faking := use_clock(fake)).__enter__()
"""


def texts(cell):
    return "\n".join(out.get("text") or out.data["text/plain"] for out in cell.get("outputs", []))


def test_the_study_runs_on_the_simulated_gpu_and_says_so(world, tmp_path):
    notebook = nbformat.read(STUDY, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FAKE_TIME))
    NotebookClient(notebook, timeout=150, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [texts(cell) for cell in notebook.cells[1:] if cell.cell_type == "code"]
    assert "STAND-IN" in outputs[0]
    assert all("SIMULATED" in text for text in outputs[1:])
    assert not any("not yet settled" in text for text in outputs)
    for shown in ("than tf32", "Least energy", "Choose precision=", "| bf16 |", r"\begin{tabular}"):
        assert shown in "".join(outputs)


def test_the_saved_study_is_from_a_real_card():
    saved = "".join(map(texts, nbformat.read(STUDY, 4).cells))
    assert "NVIDIA H" in saved
    assert "SIMULATED" not in saved


@pytest.mark.browser
def test_jupyterlab_fills_footers_in_and_keeps_the_outputs(world, tmp_path):
    from playwright.sync_api import expect

    from tests.notebook.lab import serve

    cells = (
        "%load_ext gpuenergy_magic\nimport gpuenergy_magic as ge\n%gpuenergy_session on",
        "ge.burn(0.2)",
        "%%capture\nge.burn(0.3)",
        "%%gpuenergy_sweep --budget 1 power_limits_w=[250, 400, 700]\nge.burn(0.01)",
        "%gpuenergy_session report",
    )
    with serve(tmp_path) as lab:
        lab.create("a.ipynb", *cells)
        lab.run(0)
        lab.run(1)
        expect(lab.cell(1)).to_contain_text("SIMULATED GPU: ", timeout=60_000)
        lab.command("notebook:run-all-below", wait=False)
        expect(lab.cell(3)).to_contain_text("aiming for 1%", timeout=60_000)
        expect(lab.cell(4)).to_contain_text("Idle between cells", timeout=60_000)
        lab.command("docmanager:save")
        lab.open("a.ipynb", kernel=False)
        expect(lab.cell(2)).to_contain_text("SIMULATED GPU: ", timeout=60_000)
        expect(lab.cell(3)).to_contain_text("Least energy")
        expect(lab.cell(3).locator("img")).to_be_visible()
        expect(lab.cell(3)).not_to_contain_text("aiming")
