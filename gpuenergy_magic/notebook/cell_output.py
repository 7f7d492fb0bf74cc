"""What a finished cell shows: outputs that need no kernel, widget or network."""

import sys
from typing import TYPE_CHECKING, Any

from IPython.core.displaypub import CapturingDisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

if TYPE_CHECKING:
    from ..analysis.result import Result


def is_watched(shell: InteractiveShell) -> bool:
    """Whether a live widget would be seen. Batch runners, such as papermill, allow no input."""
    kernel = getattr(shell, "kernel", None)
    captured = isinstance(shell.display_pub, CapturingDisplayPublisher)
    return kernel is not None and not captured and bool(getattr(kernel, "_allow_stdin", True))


def complain(message: str) -> None:
    print(f"gpuenergy: {message}", file=sys.stderr)


def show(shell: InteractiveShell, result: "Result", *, raw: bool = False) -> None:
    from ..render.renderers import html, text

    if getattr(shell, "kernel", None) is None:
        print(text.summary(result))
        return
    # A viewer shows one type from each output, so the summary and the plot are two.
    summary = {"text/html": html.summary(result), "text/plain": text.summary(result)}
    shell.display_pub.publish(summary)
    if result.gpus:
        shell.display_pub.publish(_plot(result, raw))


def _plot(result: "Result", raw: bool) -> dict[str, Any]:
    from ..render.plots import NEUTRAL_INK
    from ..render.renderers import plotly, svg_lines
    from ..render.timeline import NOTEBOOK_POINTS, timeline

    chart = timeline(result, raw=raw, max_points=NOTEBOOK_POINTS)
    return {
        "application/vnd.plotly.v1+json": plotly.packed(plotly.figure_dict(chart)),
        "image/svg+xml": svg_lines.draw(chart, ink=NEUTRAL_INK),
        "text/plain": "<Plot of GPU power, clocks and utilisation>",
    }
