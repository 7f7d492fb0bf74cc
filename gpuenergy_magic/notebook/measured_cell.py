"""Measuring one cell, which IPython itself runs.

A cell magic that ran the body would lose `await`, and would add frames to tracebacks. So only the
`%%gpuenergy` line is rewritten, to a call that starts measuring, and the shell's events end it.
"""

import linecache
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from ..system.platforms import is_disabled
from . import cell_output
from .flags import MEASURE, REPEATS, Flags, usage_errors
from .interrupts import fail_last_cell, interrupts_delayed, interrupts_fail_the_cell


class MeasuredCell:
    """The measurement of one cell or statement. It starts as soon as it is made."""

    def __init__(self, shell: InteractiveShell, flags: Flags) -> None:
        from ..recording.recording import Recording

        self._shell, self._flags, self._live = shell, flags, None
        options = flags.keywords_of(Recording)
        per = options.pop("per")
        with usage_errors():
            self._recording = recording = Recording(**options)
            if per:
                count, unit = (0.0, per) if isinstance(per, str) else per
                recording.marks.count_for_whole(count, unit)
            if not (recording.failure or flags.quiet) and cell_output.can_show_widgets(shell):
                from .live_plot import LivePlot

                self._live = LivePlot(shell)
                self._live.follow(recording, raw=flags.raw)
            try:
                recording.start()
            except BaseException:
                self._close_live()
                raise

    def stop(self) -> None:
        """Stop measuring, but show nothing yet."""
        try:
            self._recording.stop()
        finally:
            if self._live:
                self._live.freeze()

    @interrupts_delayed()
    def finish(self) -> None:
        """Stop measuring, and then store, show and save the result."""
        from ..measurement import Measurement

        flags, recording = self._flags, self._recording
        try:
            self.stop()
            if not flags.quiet:  # a quiet cell does not wait for the sensor
                recording.result()
        finally:
            self._close_live()
            if recording.failure and not is_disabled():
                cell_output.complain(f"nothing was measured. {recording.failure}")
                flags.quiet = True
            cell_output.deliver(self._shell, flags, Measurement(recording))

    def _close_live(self) -> None:
        if self._live:
            self._live.close()


_MAGIC_LINE = re.compile(r"%%gpuenergy(?:\s+(.*))?")
_ENTRY = "gpuenergy"


class _OpenCell(NamedTuple):
    execution: ExecutionResult | None
    """Identifies the cell, so that the end of a cell run inside it is not taken for its own."""
    line: str
    measured: MeasuredCell


class CellHooks:
    """Rewrites each `%%gpuenergy` line, and ends its measurement when the cell ends."""

    has_side_effects = True
    """Without this, a terminal would take the rewritten line for a whole cell, and run it."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._open: list[_OpenCell] = []
        self._show_traceback: Callable[..., None] = shell.showtraceback
        """The shell's own method, which is replaced while a cell is measured."""
        self._events: dict[str, Callable[..., None]] = {
            "post_execute": self._code_ended,
            "post_run_cell": self._cell_ended,
        }

    def install(self) -> None:
        setattr(self._shell, _ENTRY, self.begin)
        self._shell.input_transformers_cleanup.append(self)
        for event, callback in self._events.items():
            # First, so that what others do after a cell, such as drawing, is not measured.
            self._shell.events.callbacks[event].insert(0, callback)

    def remove(self) -> None:
        delattr(self._shell, _ENTRY)
        self._shell.input_transformers_cleanup.remove(self)
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)
        self._finish(self._open)

    def __call__(self, lines: list[str]) -> list[str]:
        """Rewrite a cell's `%%gpuenergy` line. Repeats and bad flags are left to the real magic."""
        if not lines or not (match := _MAGIC_LINE.fullmatch(lines[0].rstrip())):
            return lines
        line = match[1] or ""
        with suppress(UsageError):
            given, _ = MEASURE.split(line)  # and not `parse`: its $variables may not be set yet
            if given.keys().isdisjoint(REPEATS):
                return [_call(line), *self._as_cell(lines[1:])]
        return lines

    def _as_cell(self, body: list[str]) -> list[str]:
        """Do to the body what IPython does only at a cell's start, such as finding `%%bash`."""
        blanks = next((n for n, line in enumerate(body) if line.strip()), len(body))
        if blanks == len(body):
            return body
        python = self._shell.input_transformer_manager.transform_cell("".join(body[blanks:]))
        if len(python.splitlines()) == 1 and (prefilter := self._shell.prefilter_manager):
            python = prefilter.prefilter_lines(python).rstrip("\n") + "\n"
        return [*body[:blanks], *python.splitlines(keepends=True)]

    def begin(self, line: str) -> None:
        """Start measuring. The rewritten line calls this."""
        __tracebackhide__ = True
        shell = self._shell
        execution = shell.displayhook.exec_result
        _show_as_typed(sys._getframe(1), line)
        # Under %%timeit the line runs in every loop, and one measurement covers them all.
        if any(one.execution is execution and one.line == line for one in self._open):
            return
        flags = MEASURE.read_flags(line, shell.user_ns)
        self._open.append(_OpenCell(execution, line, MeasuredCell(shell, flags)))
        if shell.showtraceback != self._before_traceback:
            self._show_traceback = shell.showtraceback
            vars(shell)["showtraceback"] = self._before_traceback

    def _before_traceback(self, *arguments: Any, **keywords: Any) -> None:
        """Stop measuring the cells that have failed. Formatting can take longer than the cell."""
        try:
            for one in self._open:
                has_ended = one.execution is self._shell.last_execution_result
                if has_ended and sys.exc_info()[0] is KeyboardInterrupt:  # in another's callback
                    fail_last_cell(self._shell)
                if one.execution is not None and one.execution.error_in_exec is not None:
                    one.measured.stop()
        finally:
            self._show_traceback(*arguments, **keywords)

    def _code_ended(self) -> None:
        with interrupts_fail_the_cell(self._shell):
            last = self._shell.last_execution_result
            ended = [one for one in self._open if one.execution is last]
            for one in reversed(ended):
                one.measured.stop()
            if last and last.info and last.info.silent:  # such an execution has no later event
                self._finish(ended)

    def _cell_ended(self, result: ExecutionResult | None) -> None:
        with interrupts_fail_the_cell(self._shell):
            self._finish([one for one in self._open if _is_same_cell(one.execution, result)])

    def _finish(self, ended: list[_OpenCell]) -> None:
        self._open = [one for one in self._open if one not in ended]
        if not self._open and self._shell.showtraceback == self._before_traceback:
            vars(self._shell)["showtraceback"] = self._show_traceback
        for one in reversed(ended):
            one.measured.finish()


def _show_as_typed(caller: FrameType, line: str) -> None:
    """Have tracebacks quote the magic's line, as a comment, in place of what it became."""
    source = linecache.getlines(caller.f_code.co_filename)
    if source[caller.f_lineno - 1 : caller.f_lineno] == [_call(line)]:
        source[caller.f_lineno - 1] = f"# %%gpuenergy {line}".rstrip() + "\n"


def _call(line: str) -> str:
    return f"get_ipython().{_ENTRY}({line!r})\n"


def _is_same_cell(begun: ExecutionResult | None, ended: ExecutionResult | None) -> bool:
    """Whether the cell that ended is the one that began.

    Their sources are compared, since an interrupted cell has no result object, or a new one.
    """
    if begun and begun.info and ended and ended.info:
        return bool(begun.info.raw_cell == ended.info.raw_cell)
    return True
