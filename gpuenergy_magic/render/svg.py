"""A result as a vector figure."""

from ..analysis.result import Result
from . import chart_svg
from .timeline import timeline


def plot(result: Result, *, raw: bool = False) -> str:
    """Power, clocks and utilisation, in dark ink on no background, as a paper wants them."""
    return chart_svg.draw(timeline(result, raw=raw))
