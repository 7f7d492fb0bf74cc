"""Draws a `Chart` or an `Icicle` as a plotly figure with no background, to suit any theme.

Importing plotly takes seconds, so only `figure` does. The rest builds plain dicts.
"""

import base64
import html
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import plots, units
from ..names import shortened_apart
from ..plots import NEUTRAL_INK, PRINT_INK, Band, Chart, Icicle, IcicleBlock, Line, Panel

if TYPE_CHECKING:
    import plotly.graph_objects as go

Json = dict[str, Any]

_CONFIG = {
    "displaylogo": False,
    # JupyterLab resizes the plot itself. A responsive plot is 0 px high after some redraws.
    "responsive": False,
    "showSendToCloud": False,
}
_CLEAR = "rgba(0,0,0,0)"
_MODEBAR = {
    "bgcolor": _CLEAR,
    "color": NEUTRAL_INK,
    "remove": ["select2d", "lasso2d", "zoomIn2d", "zoomOut2d", "autoScale2d", "sendChartToCloud"],
}
_COMMON_LAYOUT = {
    "template": {},
    "paper_bgcolor": _CLEAR,
    "font": {"color": NEUTRAL_INK, "size": 11, "family": "system-ui, Helvetica, sans-serif"},
    "modebar": _MODEBAR,
}
_GAP_PX = 16
_TOP_PX = 50
_BOTTOM_PX = 42
_SPARSE_POINTS = 200
"""A line with fewer points gets more of them, for the pointer to find."""
_NUDGE = 1e-5
"""This share of the x range is too small to see, but tells two 32-bit floats apart."""
_LONGEST_BLOCK_NAME = 24
_TWO_LINES_SHARE = 0.06
"""A smaller block shows only its name, because plotly hides all text if any does not fit."""
_LEAST_BLOCK_SHARE = 1e-4
"""A smaller block is left out: nobody could click on it, and it makes a notebook large."""


def figure(plot: Chart | Icicle) -> "go.Figure":
    import plotly.graph_objects as go

    return go.Figure(figure_dict(plot) if isinstance(plot, Chart) else _icicle_dict(plot))


def packed(plot: Chart | Icicle) -> Json:
    """Return the figure as JSON values, with its arrays in plotly's compact binary form."""
    if isinstance(plot, Icicle):
        return _icicle_dict(plot) | {"config": _CONFIG}

    def pack(values: Any) -> Json:
        return {"dtype": "f4", "bdata": base64.b64encode(np.asarray(values, "<f4").data).decode()}

    drawn = figure_dict(plot)
    data = [trace | {"x": pack(trace["x"]), "y": pack(trace["y"])} for trace in drawn["data"]]
    return {"data": data, "layout": drawn["layout"], "config": _CONFIG}


def figure_dict(chart: Chart) -> Json:
    """Return a chart's figure as a dict that holds numpy arrays."""
    chart = chart.with_short_names()
    placed = [(panel, chart, _GAP_PX) for panel in chart.panels]
    if chart.below:
        placed.append((chart.below.panels[0], chart.below, _GAP_PX + _BOTTOM_PX))
    plot_px = sum(panel.height_px + gap_px for panel, _, gap_px in placed) - _GAP_PX
    layout = _layout(chart, plot_px)
    data, band_names, bottom_px = [], [], plot_px + _GAP_PX
    in_legend = {""}
    for number, (panel, owner, gap_px) in enumerate(placed, 1):
        x, y = "" if owner is chart else "2", str(number) if number > 1 else ""
        bottom_px -= gap_px + panel.height_px
        domain = [bottom_px / plot_px, (bottom_px + panel.height_px) / plot_px]
        layout[f"yaxis{y}"] = _y_axis(panel) | {"domain": domain, "anchor": f"x{x}"}
        layout[f"xaxis{x}"] = _x_axis(owner) | {"anchor": f"y{y}"}
        for line in panel.lines:
            placing = {"xaxis": f"x{x}", "yaxis": f"y{y}", "showlegend": line.name not in in_legend}
            data.append(_trace(_hoverable(line, owner.x_range), panel.unit) | placing)
            in_legend.add(line.name)
        if owner.bands:
            band_names.append(_band_names(chart) | {"yaxis": f"y{y}"})
            layout["shapes"] = _shapes(chart, bottom=domain[0])
    # The legend lists bands that have a title too, because zooming can hide the title.
    keys = [_legend_key(band) for band in chart.legend_bands() if band.name not in in_legend]
    return {"data": data + keys + band_names, "layout": layout}


def _escape(text: str) -> str:
    """Escape text. Plotly would read tags as HTML, and text between dollars as TeX."""
    return html.escape(units.printable(text), quote=False).replace("$", "&#36;")


def _layout(chart: Chart, plot_px: int) -> Json:
    return _COMMON_LAYOUT | {
        "height": plot_px + _TOP_PX + _BOTTOM_PX,
        "margin": {"l": 62, "r": 16, "t": _TOP_PX, "b": _BOTTOM_PX},
        "plot_bgcolor": _CLEAR,
        "hovermode": "x unified",
        "hoverdistance": -1,
        "hoverlabel": {"bgcolor": PRINT_INK, "font": {"color": "#ffffff", "size": 11}},
        "modebar": _MODEBAR | {"activecolor": "#2f80ed"},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1 + 20 / plot_px,
            "yanchor": "bottom",
            "tracegroupgap": 0,
            "traceorder": "normal",
        },
        "annotations": _annotations(chart),
    }


def _x_axis(chart: Chart) -> Json:
    return {
        "title": {"text": _escape(chart.x_title), "standoff": 6, "font": {"size": 11}},
        "range": list(chart.x_range),
        "showgrid": False,
        "zeroline": False,
        "ticks": "outside",
        "tickcolor": NEUTRAL_INK,
        "hoverformat": ".3f",
        "spikethickness": 1,
        "spikecolor": NEUTRAL_INK,
    }


def _y_axis(panel: Panel) -> Json:
    return {
        "title": {"text": _escape(panel.axis_title), "font": {"size": 11}},
        "range": [0, round(panel.axis_top, 3)],
        "fixedrange": True,
        "gridcolor": "rgba(128,134,142,0.18)",
        "zerolinecolor": NEUTRAL_INK,
        "tickformat": "~f",
        "ticksuffix": " ",
    }


def _hoverable(line: Line, x_range: tuple[float, float]) -> Line:
    """Return the line with more points along its steps. Plotly reports the nearest point."""
    if not line.steps or not 1 < len(line.x) < _SPARSE_POINTS:
        return line
    ends = line.x[1:] - _NUDGE * (x_range[1] - x_range[0])
    added = np.setdiff1d(np.concatenate([ends, np.linspace(*x_range, 40)]), line.x)
    added = added[(added > line.x[0]) & (added < line.x[-1])]
    before = np.searchsorted(line.x, added)
    x, y = np.insert(line.x, before, added), np.insert(line.y, before, line.y[before - 1])
    return replace(line, x=x, y=y)


def _band_names(chart: Chart) -> Json:
    """Return an invisible trace that names the band under the pointer."""
    nudge = _NUDGE * (chart.x_range[1] - chart.x_range[0])
    # A point on each side of each edge makes the name change right at the edge.
    edges = {edge for band in chart.bands for edge in (band.start, band.end)}
    x = np.unique([edge + side for edge in edges for side in (-nudge, nudge)])
    names = np.full(len(x), "", object)
    for band in sorted(chart.bands):
        names[(x > band.start) & (x < band.end)] = _escape(band.name)
    hover = {"text": names.tolist(), "hovertemplate": "<i>%{text}</i><extra></extra>"}
    return _trace(Line(x, np.zeros(len(x)), colour=_CLEAR), "") | hover | {"showlegend": False}


def _trace(line: Line, unit: str) -> Json:
    # A template would read "%{" in a name, so the name is passed in "meta".
    whose = _escape(", ".join(filter(None, (line.subject, line.name))))
    trace: Json = {
        "type": "scatter",
        "mode": "lines",
        "x": line.x,
        "y": line.y,
        "name": _escape(line.name),
        "legendgroup": _escape(line.name),
        "meta": [f"{whose}: " if whose else ""],
        "hovertemplate": f"%{{meta[0]}}%{{y:.0f}} {unit}<extra></extra>",
        "line": {
            "color": line.colour,
            "width": 1 if line.dashed else 1.8,
            "dash": "5px,3px" if line.dashed else "solid",
            "shape": "hv" if line.steps else "linear",
        },
    }
    # Plotly would fill straight across a gap, as if its energy were known.
    if line.filled and not np.isnan(line.y).any():
        trace |= {"fill": "tozeroy", "fillcolor": _translucent(line.colour, 0.13)}
    return trace


def _translucent(colour: str, opacity: float) -> str:
    return "rgba({},{},{},{})".format(*bytes.fromhex(colour[1:]), opacity)


def _legend_key(band: Band) -> Json:
    """Return an empty trace that shows a band's colour in full. The band itself is too faint."""
    key = _trace(Line(np.full(1, np.nan), np.full(1, np.nan), band.name, band.colour), "")
    marker = {"symbol": "square", "size": 11, "color": band.colour}
    return key | {"mode": "markers", "marker": marker, "showlegend": True}


def _shapes(chart: Chart, bottom: float) -> list[Json]:
    return [
        {
            "type": "path",
            "path": "".join(
                f"M{b.start:.4f},{bottom:.3f}H{b.end:.4f}V1H{b.start:.4f}Z" for b in bands
            ),
            "yref": "paper",
            "layer": "below",
            "fillcolor": _translucent(colour, 0.1),
            "line": {"width": 0},
            "name": _escape(bands[0].name),
        }
        for colour, bands in chart.bands_by_colour().items()
    ]


def _annotations(chart: Chart) -> list[Json]:
    above = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
    notes = []
    for band in chart.titled_bands():
        name = {"text": _escape(band.name), "font": {"color": band.colour}}
        notes.append(above | {"x": band.start, "xanchor": "left"} | name)
    if chart.simulated:
        corner = {"xref": "paper", "x": 1, "xanchor": "right", "y": 0, "yshift": -_BOTTOM_PX}
        stamp = {"text": "<b>SIMULATED</b>", "font": {"color": plots.SIMULATED_COLOUR}}
        notes.append(above | corner | stamp)
    return notes


def _icicle_dict(plot: Icicle) -> Json:
    range_w, whole = plot.power_range_w(), plot.size
    blocks = [IcicleBlock("step", whole, None, "", "", plot.blocks)]
    parents, labels, remainders = [""], ["step"], []
    for number, block in enumerate(blocks):  # the list grows as each block adds those inside it
        inside = [one for one in block.inside if one.size >= _LEAST_BLOCK_SHARE * whole]
        short = shortened_apart((one.name for one in inside), _LONGEST_BLOCK_NAME)
        blocks += inside
        parents += [str(number)] * len(inside)
        labels += [short[one.name] for one in inside]
        remainders.append(max(block.size - sum(one.size for one in inside), 0.0))
    trace = {
        "type": "icicle",
        "ids": [str(number) for number in range(len(blocks))],
        "parents": parents,
        "labels": list(map(_escape, labels)),
        # Plotly also takes totals, but draws nothing unless they add up exactly.
        "values": remainders,
        "text": [_escape(block.caption) for block in blocks],
        "hovertext": [f"<b>{_escape(one.name)}</b><br>{_escape(one.detail)}" for one in blocks],
        "texttemplate": [
            "<b>%{label}</b>" + ("<br>%{text}" if block.size >= _TWO_LINES_SHARE * whole else "")
            for block in blocks
        ],
        "hovertemplate": "%{hovertext}<br>%{text}<extra></extra>",
        "textfont": {"color": PRINT_INK, "size": 11},
        "marker": {
            "colors": [plots.power_colour(block.power_w, range_w) for block in blocks],
            "line": {"color": "white", "width": 0.5},
        },
        "root": {"color": plots.NO_POWER_COLOUR},
        "leaf": {"opacity": 1},
        "sort": False,
        "maxdepth": 5,
    }
    low, high = (units.quantity(power_w, "W") for power_w in range_w)
    swatches = "".join(f'<span style="color:{stop}">█</span>' for stop in plots.POWER_COLOURS)
    key = f"Height is energy. Mean power: {low} {swatches} {high}. Click a block to open it."
    if plot.simulated:
        key = f'<span style="color:{plots.SIMULATED_COLOUR}"><b>SIMULATED</b></span>  {key}'
    below = {"xref": "paper", "yref": "paper", "x": 0, "y": 0, "yanchor": "top"}
    layout = _COMMON_LAYOUT | {
        "height": 600,
        "margin": {"l": 4, "r": 4, "t": 52, "b": 26},
        "uniformtext": {"minsize": 9, "mode": "hide"},
        "title": {"text": _escape(plot.title), "x": 0.005, "y": 0.97, "font": {"size": 13}},
        "annotations": [below | {"text": key, "showarrow": False}],
    }
    return {"data": [trace], "layout": layout}
