"""A result as a vector figure."""

from ...analysis.result import Result
from ..timeline import timeline
from . import svg_lines


def plot(result: Result, *, raw: bool = False) -> str:
    """Power, clocks and utilisation, in dark ink on no background, as a paper wants them."""
    return svg_lines.draw(timeline(result, raw=raw))
