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

from ..measurement import Measurement, recording_of
from ..recording.recording import Recording
from ..report import phrases, units
from ..report.renderers import html
from ..results.result import Result
from ..studies.session import Ledger, supports_a_mean
from ..system.platforms import is_disabled
from ..system.redaction import redact_text
from . import cell_output
from .flags import Flags, usage_errors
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


class Footers:
    """Writes each cell's footer once its figure is known, which may be during a later cell.

    In a notebook it replaces a placeholder. In a terminal it goes above the prompt.
    """

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        # Kept, since %%capture in a later cell swaps the shell's for one that hides outputs.
        self._publisher: Any = shell.display_pub
        self._waiting: deque[Callable[[], object]] = deque(maxlen=1000)
        """The writes that `flush` will make."""
        self._lock = threading.RLock()
        self._cell_runs = False

    def reserve(self, recording: Recording) -> Callable[[Result], None]:
        """Return the function that writes the footer of the cell that has just ended."""
        if not hasattr(self._shell, "kernel"):
            return self._print
        key, duration = uuid.uuid4().hex, units.duration(recording.duration_s)
        self._publish(key, f"GPU: energy not yet settled, in {duration}", update=False)
        return partial(self._replace, key, cell_output.in_batch(self._shell))

    def cell_began(self) -> None:
        with self._lock:
            self._cell_runs = True

    def cell_ended(self) -> None:
        self._cell_runs = False
        self.flush()

    def flush(self) -> None:
        with self._lock:
            while self._waiting:
                self._waiting.popleft()()

    def _print(self, result: Result) -> None:
        line = f"{result.label.partition(']')[0]}] {_footer(result)}\n"
        self._waiting.append(lambda: sys.stdout.write(line))
        with self._lock:
            if not self._cell_runs:  # or it would land in the middle of that cell's output
                self.flush()

    def _replace(self, key: str, in_batch: bool, result: Result) -> None:
        write = partial(self._publish, key, _footer(result), update=True)
        write()
        if in_batch:  # such a runner listens only while a cell runs
            self._waiting.append(write)

    def _publish(self, key: str, text: str, *, update: bool) -> None:
        bundle = {"text/plain": text, "text/html": html.footer(text)}
        self._publisher.publish(bundle, transient={"display_id": key}, update=update)


_OWN_SUMMARY = re.compile(r"\s*(%%gpuenergy(_sweep|_profile)?\b|%gpuenergy\b.*\s*\Z)")
_SESSION_LINE = re.compile(r"^%gpuenergy_session\b.*", re.MULTILINE)


class EveryCell:
    """Starts and ends a measurement on IPython's events, and adds it to the session."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self.ledger = Ledger()
        self._footers = Footers(shell)
        self._flags: Flags | None = None
        """The flags of `on`, or None while the session is off."""
        self._cell: tuple[ExecutionInfo, Recording] | None = None
        self.listen()

    def listen(self) -> None:
        self._shell.events.register("pre_run_cell", self._before)
        self._shell.events.register("post_run_cell", self._after)

    def stop_listening(self) -> None:
        """Measure nothing until `listen`, as when the extension is reloaded."""
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        self._pause()

    def switch_on(self, flags: Flags) -> None:
        """Start measuring every cell. If nothing can be measured, stay off and say why."""
        with usage_errors():
            trial = Recording(flags.gpus, sync=False)
            trial.start()
            trial.stop()
        if not trial.failure:
            trial.result()  # the first result imports much, which would otherwise delay a cell
            self._flags = flags
        elif not is_disabled():
            cell_output.complain(f"cells will not be measured. {trial.failure}")

    def switch_off(self) -> None:
        self._pause()
        self._flags = None

    def _pause(self) -> None:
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

    def _before(self, info: ExecutionInfo) -> None:
        source = info.raw_cell or ""
        # A cell that is run from within a cell, as %%capture does, is part of the outer one.
        if self._flags is None or self._cell or not _SESSION_LINE.sub("", source).strip():
            return
        # The cell's number. IPython releases advance `execution_count` differently.
        number = len(self._shell.user_ns.get("_ih", ())) if info.store_history else " "
        name = f"[{number}] {_first_line(source)}"
        recording = Recording(self._flags.gpus, label=name, sync=self._flags.sync)
        self._footers.cell_began()
        try:
            recording.start()
            self._cell = info, recording
        except KeyboardInterrupt:  # IPython would swallow it, and run the cell
            self._shell.ast_transformers.append(_RejectOneCell(self._shell))

    def _after(self, outcome: Any) -> None:
        # An interrupted cell has no result object, or a new one, so sources are compared.
        if self._cell and (outcome is None or outcome.info.raw_cell == self._cell[0].raw_cell):
            with interrupts_fail_the_cell(self._shell):
                self._end_cell()

    def _end_cell(self) -> None:
        if self._cell is None or self._flags is None:
            return
        (info, recording), self._cell = self._cell, None
        try:
            recording.stop()
        finally:
            fill: Callable[[Result], None] | None = None
            if _OWN_SUMMARY.match(info.raw_cell or ""):
                self.ledger.add(recording, inner=self._magics_recording(recording))
            else:
                fill = None if self._flags.quiet else self._footers.reserve(recording)
                self.ledger.add(recording, fill)
        # A batch runner would miss the footer of the last cell, so long cells wait for theirs.
        is_long = max(recording.settling_s, 0.1) < _NEGLIGIBLE_WAIT * recording.duration_s
        if fill and is_long and cell_output.in_batch(self._shell):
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
