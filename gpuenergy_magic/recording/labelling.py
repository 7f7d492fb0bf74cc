"""`label` and `count`: what a program tells the measurements around it."""

import math

from ..clock import now_s
from . import marks_file
from .marks import encodable
from .queued_work import wait_for_gpu
from .window import open_windows


def label(text: str, *, sync: bool = True) -> None:
    """Start a phase in every open measurement. It lasts until the next label or the end.

    That includes the `gpuenergy run` that started this process. Queued GPU work is waited for
    first, unless `sync` is off here or in the measurements.
    """
    windows, marks_path = open_windows(), marks_file.enclosing_path()
    if windows or marks_path:
        if sync and (any(window.waits_for_gpu for window in windows) or not windows):
            wait_for_gpu()
        time_s, text = now_s(), str(text)
        for window in windows:
            window.marks.add(time_s, text)
        if marks_path:
            marks_file.send(marks_path, time_s, text)


def count(amount: float, unit: str = "units") -> None:
    """Add to the work done in every open measurement, as in `count(4096, "tokens")`.

    That includes the `gpuenergy run` that started this process.
    """
    windows, marks_path = open_windows(), marks_file.enclosing_path()
    if windows or marks_path:
        try:
            number = float(amount)
        except Exception:  # each framework has an error of its own for a tensor of several values
            number = math.nan
        unit = encodable(str(unit))
        for window in windows:
            window.marks.count(number, unit)
        if marks_path:
            marks_file.send_count(marks_path, number, unit)
