"""Storing, showing and saving the result of a magic, and reporting its errors.

What is shown needs no kernel, widget or network, so a saved notebook keeps it.
"""

import sys
from typing import TYPE_CHECKING, Any

from IPython.core.displaypub import CapturingDisplayPublisher
from IPython.core.interactiveshell import InteractiveShell

from ..errors import GpuEnergyError
from .flags import Flags
from .interrupts import interrupts_delayed

if TYPE_CHECKING:
    from ..measurement import Measurement
    from ..studies.study import Study

_LAST = "gpuenergy_last"
"""A key of `shell.meta`, which outlasts %reload_ext."""


def in_batch(shell: InteractiveShell) -> bool:
    """Whether a runner such as papermill is in charge. Such runners allow no input."""
    return not getattr(getattr(shell, "kernel", None), "_allow_stdin", True)


def can_show_widgets(shell: InteractiveShell) -> bool:
    is_captured = isinstance(shell.display_pub, CapturingDisplayPublisher)
    return hasattr(shell, "kernel") and not (is_captured or in_batch(shell))


def complain(message: str) -> None:
    print(f"gpuenergy: {message}", file=sys.stderr)


def last(shell: InteractiveShell) -> Any:
    """Return what a magic delivered last, with or without `-v`, or None."""
    return shell.meta.get(_LAST)


@interrupts_delayed()
def deliver(shell: InteractiveShell, flags: Flags, outcome: "Measurement | Study") -> None:
    """Store, show and save a measurement or a study, as the flags ask."""
    shell.meta[_LAST] = outcome
    if flags.variable is not None:
        shell.user_ns[flags.variable] = outcome
    if not flags.quiet:
        _show(shell, outcome, raw=flags.raw)
    if flags.save is not None:
        try:
            outcome.save(flags.save)
        except GpuEnergyError as error:  # the work is done by now, so the cell does not fail
            complain(str(error))


def _show(shell: InteractiveShell, outcome: "Measurement | Study", *, raw: bool) -> None:
    """Print the summary in a terminal, or display it with its plot in a notebook."""
    from ..measurement import Measurement, result_of

    if not hasattr(shell, "kernel"):
        print(outcome)
    elif not isinstance(outcome, Measurement):
        outcome._ipython_display_()
    else:
        result = result_of(outcome)  # before the imports, since it imports numpy safely
        from ..report import result_view
        from ..report.renderers import mime
        from ..report.timeline import NOTEBOOK_POINTS, timeline

        shell.display_pub.publish(mime.summary(result_view.summary(result)))
        if result.gpus:
            chart = timeline(result, raw=raw, max_points=NOTEBOOK_POINTS)
            description = "Plot of GPU power, clocks and utilisation"
            shell.display_pub.publish(mime.interactive(chart, description))
