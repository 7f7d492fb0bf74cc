"""Notebooks run and converted without a browser, and IPython in a terminal."""

import subprocess
import sys

import nbformat
import papermill
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter

from tests.notebook.shells import PLOTLY, SETUP

MEASURED = "%%gpuenergy\nge.label('<train>'); ge.burn(0.2)"


def notebook_of(*sources):
    cells = [nbformat.v4.new_code_cell(source) for source in (SETUP, *sources)]
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec})


def test_papermill_and_nbconvert_keep_the_summary_and_the_plot(world, tmp_path):
    nbformat.write(notebook_of(MEASURED, "%gpuenergy_monitor"), tmp_path / "in.ipynb")
    papermill.execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", progress_bar=False)
    notebook = nbformat.read(tmp_path / "out.ipynb", 4)
    summary, plot = (output.data for output in notebook.cells[1].outputs)
    assert summary["text/plain"].startswith("SIMULATED")
    assert PLOTLY in plot
    assert "open in a browser" in notebook.cells[2].outputs[0].text
    assert "widgets" not in notebook.metadata
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert "&lt;train&gt;</td>" in page
    assert "data:image/svg+xml" in page


def test_an_error_stops_the_run_and_shows_what_was_measured(world):
    notebook = notebook_of(f"{MEASURED}\n1 / 0", "print('too far')")
    with pytest.raises(CellExecutionError, match="ZeroDivisionError"):
        NotebookClient(notebook).execute()
    kinds = [output.output_type for output in notebook.cells[1].outputs]
    assert kinds == ["error", "display_data", "display_data"]
    assert not notebook.cells[2].outputs


def test_a_terminal_gets_text_alone(world):
    typed = f"{SETUP}\n{MEASURED}\n\n\n"
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner"]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, check=True)
    assert done.stdout.count("SIMULATED") == 1
    assert "<train>" in done.stdout
    assert "Widget" not in done.stdout
    assert "<Plot" not in done.stdout


def test_loading_imports_nothing_heavy():
    script = (
        "import sys; from IPython.core.interactiveshell import InteractiveShell\n"
        "InteractiveShell.instance().run_line_magic('load_ext', 'gpuenergy_magic')\n"
        "print(sorted({'numpy', 'plotly', 'anywidget', 'pynvml'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
