"""`%gpuenergy_session`: measuring every cell, and writing a one-line footer under each."""

import ast
import re
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from IPython.core.error import InputRejected
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

from ..devices.selection import GpuChoice, parse_choice
from ..measurement import Measurement, recording_of
from ..recording.recording import Recording
from ..report import phrases, units
from ..report.renderers import html
from ..results.result import Result
from ..studies.session import Ledger, supports_a_mean
from ..system.platforms import is_disabled
from ..system.redaction import redact_text
from . import cell_output
from .interrupts import interrupts_fail_the_cell

_NEGLIGIBLE_WAIT = 0.05
"""A cell may be held this share of its own time for its footer."""


def _footer(result: Result) -> str:
    parts = [phrases.energy_and_time(result)]
    if result.mean_power_w is not None and supports_a_mean(result):
        parts.append(f"mean {units.quantity(result.mean_power_w, 'W')}")
    if work := result.work:
        half_j = work.count and (result.uncertainty_j or 0.0) / work.count
        each = units.energy(result.energy_per_unit_j, half_j, result.complete)
        parts.append(f"{units.count(work.count)} {work.unit}, {each} each")
    parts += [units.shortened(warning, 120) for warning in result.warnings[:1]]
    name = "SIMULATED GPU" if result.simulated else "GPU"
    return units.printable(f"{name}: {' · '.join(parts)}")


class NotebookFooters:
    """Footers in a notebook. Each is a placeholder that is replaced once its figure is known."""

    def __init__(self, shell: InteractiveShell) -> None:
        # Kept, since %%capture in a later cell swaps the shell's for one that hides outputs.
        self._publisher: Any = shell.display_pub
        self._kernel: Any = getattr(shell, "kernel", None)
        self._to_resend: deque[tuple[str, str]] = deque(maxlen=1000)
        """Footers that a batch runner may have missed, because no cell was running."""

    def _in_batch(self) -> bool:
        """Whether a runner such as papermill, which listens only during a cell, is in charge.

        Such runners forbid input, which is how they are known.
        """
        return not getattr(self._kernel, "_allow_stdin", True)

    def reserve(self, recording: Recording) -> Callable[[Result], None]:
        """Show a placeholder, and return the function that replaces it with the footer."""
        key = uuid.uuid4().hex
        duration = units.duration(recording.duration_s)
        self._publish(key, f"GPU: energy not yet settled, in {duration}", update=False)
        return partial(self._fill, key, self._in_batch())

    def _fill(self, key: str, in_batch: bool, result: Result) -> None:
        self._publish(key, text := _footer(result), update=True)
        if in_batch:
            self._to_resend.append((key, text))

    def worth_waiting_for(self, recording: Recording) -> bool:
        """Whether to hold a cell until its footer is ready.

        A batch runner would miss the footer of the last cell, so long cells wait for theirs.
        """
        settling_s = max(recording.settling_s, 0.1)
        return self._in_batch() and settling_s < _NEGLIGIBLE_WAIT * recording.duration_s

    def cell_began(self) -> None:
        pass

    def flush(self) -> None:
        while self._to_resend:
            self._publish(*self._to_resend.popleft(), update=True)

    cell_ended = flush

    def _publish(self, key: str, text: str, *, update: bool) -> None:
        bundle = {"text/plain": text, "text/html": html.footer(text)}
        self._publisher.publish(bundle, transient={"display_id": key}, update=update)


class TerminalFooters:
    """Footers above a terminal's prompt. They wait while a cell runs, to stay out of its output."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._lines: deque[str] = deque()
        self._lock = threading.Lock()
        self._busy = False

    def reserve(self, recording: Recording) -> Callable[[Result], None]:
        return self._fill

    def _fill(self, result: Result) -> None:
        self._lines.append(f"{result.label.partition(']')[0]}] {_footer(result)}")
        with self._lock:
            if not self._busy:
                self._write()

    def worth_waiting_for(self, recording: Recording) -> bool:
        return False

    def cell_began(self) -> None:
        with self._lock:
            self._busy = True

    def cell_ended(self) -> None:
        self._busy = False
        self.flush()

    def flush(self) -> None:
        with self._lock:
            self._write()

    def _write(self) -> None:
        while self._lines:
            sys.stdout.write(f"{self._lines.popleft()}\n")


_OWN_SUMMARY = re.compile(r"\s*(%%gpuenergy(_sweep|_profile)?\b|%gpuenergy\b.*\s*\Z)")
_SESSION_LINE = re.compile(r"^%gpuenergy_session\b.*", re.MULTILINE)


class EveryCell:
    """Starts and ends a measurement on IPython's events, and adds it to the session."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self.ledger = Ledger()
        self._footers = (NotebookFooters if hasattr(shell, "kernel") else TerminalFooters)(shell)
        self._gpus: GpuChoice = None
        self._sync = self._show_footers = True
        self._switched_on = self._listening = False
        self._cell: tuple[ExecutionInfo, Recording] | None = None

    def switch_on(self, gpus: GpuChoice, *, sync: bool, quiet: bool) -> str | None:
        """Start measuring every cell. If nothing can be measured, stay off and return why."""
        choice = parse_choice(gpus)
        trial = Recording(choice, sync=False)
        trial.start()
        trial.stop()
        if trial.failure:
            return None if is_disabled() else trial.failure
        trial.result()  # the first result imports much, which would otherwise delay a cell
        self._gpus, self._sync, self._show_footers = choice, sync, not quiet
        self._switched_on = True
        self.resume()
        return None

    def switch_off(self) -> None:
        self._switched_on = False
        self.suspend()

    def resume(self) -> None:
        """Start listening to the shell, unless the user has switched the session off."""
        if self._switched_on and not self._listening:
            self._listening = True
            for event, handler in self._handlers().items():
                self._shell.events.register(event, handler)

    def suspend(self) -> None:
        """Stop listening to the shell until `resume`, as when the extension is reloaded."""
        if self._listening:
            self._listening = False
            for event, handler in self._handlers().items():
                self._shell.events.unregister(event, handler)
            self._end_cell()
            self.ledger.pause()
        self.catch_up()

    def reset(self) -> None:
        self.catch_up()
        self.ledger = Ledger()

    def catch_up(self) -> None:
        """Wait for the figures of all finished cells, and write their footers."""
        self.ledger.wait()
        self._footers.flush()

    def _handlers(self) -> dict[str, Callable[[Any], None]]:
        return {"pre_run_cell": self._before, "post_run_cell": self._after}

    def _before(self, info: ExecutionInfo) -> None:
        source = info.raw_cell or ""
        # A cell that is run from within a cell, as %%capture does, is part of the outer one.
        if self._cell is not None or not _SESSION_LINE.sub("", source).strip():
            return
        name = f"[{self._number(info)}] {_first_line(source)}"
        recording = Recording(self._gpus, label=name, sync=self._sync)
        self._footers.cell_began()
        try:
            recording.start()
            self._cell = info, recording
        except KeyboardInterrupt:  # IPython would swallow it, and run the cell
            self._shell.ast_transformers.append(_RejectOneCell(self._shell))

    def _number(self, info: ExecutionInfo) -> int | str:
        """Return the cell's number. IPython releases advance `execution_count` differently."""
        return len(self._shell.user_ns.get("_ih", ())) if info.store_history else " "

    def _after(self, outcome: Any) -> None:
        # An interrupted cell has no result object, or a new one, so sources are compared.
        if self._cell and (outcome is None or outcome.info.raw_cell == self._cell[0].raw_cell):
            with interrupts_fail_the_cell(self._shell):
                self._end_cell()

    def _end_cell(self) -> None:
        if self._cell is None:
            return
        (info, recording), self._cell = self._cell, None
        try:
            recording.stop()
        finally:
            fill: Callable[[Result], None] | None = None
            if _OWN_SUMMARY.match(info.raw_cell or ""):
                self.ledger.add(recording, inner=self._magics_recording(recording))
            else:
                fill = self._footers.reserve(recording) if self._show_footers else None
                self.ledger.add(recording, fill)
        if fill and self._footers.worth_waiting_for(recording):
            self.ledger.wait()
        self._footers.cell_ended()

    def _magics_recording(self, whole: Recording) -> Recording | None:
        """Return the recording of a `%%gpuenergy` in this cell, unless it was a repeat."""
        if isinstance(last := cell_output.last(self._shell), Measurement):
            own = recording_of(last)
            if (own.start_s or 0.0) >= (whole.start_s or 0.0):
                return own
        return None


class _RejectOneCell(ast.NodeTransformer):
    """Keeps the next cell from running, and then removes itself."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def visit(self, node: ast.AST) -> None:
        self._shell.ast_transformers.remove(self)
        raise InputRejected("The cell was interrupted before it started.")


def _first_line(source: str) -> str:
    """Return a cell's first line that is not a cell magic, comment or import, if it has one."""
    lines = [line.strip() for line in redact_text(source[:2000]).splitlines() if line.strip()]
    code = (line for line in lines if not line.startswith(("%%", "#", "import ", "from ")))
    return next(code, lines[0] if lines else "")
