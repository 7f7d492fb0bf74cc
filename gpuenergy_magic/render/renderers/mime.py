"""A report as a notebook's outputs. A viewer shows one type from each, so a plot is its own."""

from typing import Any

from ..plots import NEUTRAL_INK, Chart, Plot
from ..report import Report
from . import html, plotly, svg, text

Bundle = dict[str, Any]


def summary(report: Report) -> Bundle:
    return {"text/html": html.fragment(report), "text/plain": text.render(report)}


def picture(plot: Plot, description: str) -> Bundle:
    return {"image/svg+xml": svg.render(plot, ink=NEUTRAL_INK), "text/plain": f"<{description}>"}


def interactive(chart: Chart, description: str) -> Bundle:
    """A plotly figure, with a picture for the viewers that have no plotly."""
    return {"application/vnd.plotly.v1+json": plotly.packed(chart), **picture(chart, description)}
