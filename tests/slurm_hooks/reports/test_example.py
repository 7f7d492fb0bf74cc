import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.cluster  # with the slow tests, since its jobs run in real time
@pytest.mark.timeout(400)
def test_the_example_notebook_runs_without_slurm_or_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.defpath)
    notebook = nbformat.read(Path(__file__).parents[3] / "notebooks/slurm.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (job,) = [o.data for o in outputs if "Job 101" in o.get("data", {}).get("text/plain", "")]
    assert job["text/plain"].startswith("SIMULATED")
    assert "node2" in job["text/plain"]
    assert "<svg" in job["text/html"]
    assert any("biology" in output.get("text", "") for output in outputs)
    assert any("1 of 1 running job" in output.get("text", "") for output in outputs)
