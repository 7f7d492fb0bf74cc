"""Turns a report into notebook outputs. A viewer shows one type of each, so plots are separate."""

from base64 import b64encode
from html import escape
from typing import Any

from ..model import Report
from ..plots import NEUTRAL_INK, Chart, Icicle, Plot
from . import html, plotly, svg, text

Bundle = dict[str, Any]


def summary(report: Report) -> Bundle:
    return {"text/html": html.fragment(report), "text/plain": text.render(report)}


def picture(plot: Plot, description: str) -> Bundle:
    """Return a plot as SVG, and as an HTML image, which JupyterLab shrinks to fit."""
    bundle = interactive(plot, description) if isinstance(plot, Icicle) else _svg(plot, description)
    source = f"data:image/svg+xml;base64,{b64encode(bundle['image/svg+xml'].encode()).decode()}"
    image = f'<img src="{source}" alt="{escape(description)}" style="max-width:100%">'
    return {**bundle, "text/html": image}


def interactive(plot: Chart | Icicle, description: str) -> Bundle:
    """Return a plotly figure, with an SVG picture for viewers that have no plotly."""
    return {"application/vnd.plotly.v1+json": plotly.packed(plot), **_svg(plot, description)}


def _svg(plot: Plot, description: str) -> Bundle:
    return {"image/svg+xml": svg.render(plot, ink=NEUTRAL_INK), "text/plain": f"<{description}>"}
