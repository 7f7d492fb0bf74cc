"""A real JupyterLab in Chromium."""

import pytest

from tests.notebook.lab import serve
from tests.notebook.shells import SETUP

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]

BUSY = """%%gpuenergy
ge.label("<img src=x onerror=window.injected=1>")
while not os.path.exists("enough"):
    ge.burn(0.3); ge.burn(0.3, level=0.3)
os.remove("enough")
ge.label("a last name that is much longer than its phase"); ge.burn(0.1)"""
CURVE = "document.querySelector('.gpuenergy-live .js-line')?.getAttribute('d')"


def watch_it_move(lab, cell):
    lab.run(cell, wait=False)
    curve = None
    for _ in range(3):
        changed = f"last => {CURVE} && {CURVE} !== last && {CURVE}"
        curve = lab.page.wait_for_function(changed, arg=curve).json_value()
    assert "[*]" in lab.cell(cell).inner_text()
    assert "so far" in lab.cell(cell).inner_text()
    (lab.directory / "enough").touch()
    lab.cell(cell).locator("summary").wait_for()
    lab.page.wait_for_selector(".gpuenergy-live", state="detached")
    lab.wait_until_idle()
    lab.page.wait_for_function("document.querySelector('.jp-RenderedPlotly')?.offsetHeight > 200")


def test_the_plot_moves_in_a_busy_cell_and_survives_reopening(world, tmp_path):
    with serve(tmp_path) as lab:
        lab.create("a.ipynb", f"{SETUP}, os", BUSY, "%gpuenergy_monitor")
        lab.run(0)
        watch_it_move(lab, 1)
        lab.command("docmanager:save")
        (tmp_path / "copy.ipynb").write_bytes((tmp_path / "a.ipynb").read_bytes())

        lab.open("a.ipynb")  # a new page, which must get plotly.js from the same kernel
        lab.page.wait_for_function("globalThis.gpuenergy?.plotly !== undefined")
        watch_it_move(lab, 1)

        lab.run(2)
        lab.page.wait_for_function(CURVE)
        lab.cell(2).get_by_role("button", name="Stop", exact=True).click()
        lab.cell(2).get_by_text("The GPU monitor has stopped.").wait_for()
        lab.command("docmanager:save")
        assert lab.errors == []

        lab.open("copy.ipynb", kernel=False)
        lab.cell(1).locator("img.plot-img:visible, .js-plotly-plot .main-svg").first.wait_for()
        assert "peak" in lab.cell(1).inner_text()
        assert "widget" not in lab.cell(1).inner_text().lower()
        assert lab.page.evaluate("window.injected") is None
        assert lab.outside == []
