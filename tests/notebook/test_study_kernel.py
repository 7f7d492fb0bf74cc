"""Footers and the study notebook, through a real kernel."""

from pathlib import Path

import nbformat
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

STUDY = Path(__file__).parents[2] / "notebooks" / "study.ipynb"


def texts(cell):
    return "\n".join(out.get("text") or out.data["text/plain"] for out in cell.get("outputs", []))


def test_a_footer_is_filled_in_after_its_cell_has_ended(simulate):
    simulate()
    manager, client = start_new_kernel()
    try:
        start = "%load_ext gpuenergy_magic\n%gpuenergy_session on"
        client.execute_interactive(start, allow_stdin=True, timeout=60)
        client.execute("x = 1", allow_stdin=True)
        messages = {}
        while "update_display_data" not in messages:
            message = client.get_iopub_msg(timeout=60)
            messages[message["msg_type"]] = message["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    first, last = messages["display_data"], messages["update_display_data"]
    assert "not yet settled" in first["data"]["text/plain"]
    assert last["transient"] == first["transient"]
    assert last["data"]["text/plain"].startswith("SIMULATED GPU: ")


def test_the_study_runs_on_the_simulated_gpu_and_says_so(world, tmp_path):
    notebook = nbformat.read(STUDY, 4)
    NotebookClient(notebook, timeout=150, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [texts(cell) for cell in notebook.cells if cell.cell_type == "code"]
    assert "STAND-IN" in outputs[0]
    assert all("SIMULATED" in text for text in outputs[1:])
    assert not any("not yet settled" in text for text in outputs)
    assert "Least energy" in "".join(outputs)


def test_the_saved_study_is_from_a_real_card():
    saved = "".join(map(texts, nbformat.read(STUDY, 4).cells))
    assert "NVIDIA H" in saved
    assert "SIMULATED" not in saved
