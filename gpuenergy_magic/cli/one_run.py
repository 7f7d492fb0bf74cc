"""One measured run of a command: the waits around it, its phases and its active stretches."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..engine import marks
from ..engine.attribution import launcher_note
from ..engine.clock import now_s
from ..engine.errors import GpuEnergyError
from ..engine.marks import COMMAND, LEAD, TAIL
from ..engine.recording import Recording
from .child import Runner
from .live_line import LiveLine
from .output import note

if TYPE_CHECKING:
    from ..engine.result import Result
    from .idle_waits import IdleWaits

_LAUNCHERS = {"torchrun", "torch.distributed.run", "srun", "mpirun", "mpiexec", "deepspeed"}


@dataclass(frozen=True, kw_only=True)
class Plan:
    words: Sequence[str]
    environment: Mapping[str, str]
    label: str
    active_above_w: float | None
    wait_idle: bool
    idle_timeout_s: float | None
    k20power: bool
    live: bool


class OneRun:
    """`watch` is open around all the runs. It holds the power limit, and sees between them."""

    def __init__(self, plan: Plan, watch: Recording, runner: Runner) -> None:
        self._plan, self._watch, self._runner = plan, watch, runner
        self._recording = Recording(watch.choice, label=plan.label, sync=False)
        self._waits: IdleWaits | None = None
        self.trace_failed = False

    def wait_for_idle(self) -> None:
        from .idle_waits import K20POWER, WAIT_IDLE, IdleWaits

        protocol = K20POWER if self._plan.k20power else WAIT_IDLE
        if (limit_s := self._plan.idle_timeout_s) is not None:
            protocol = replace(protocol, timeout_s=limit_s, longest_tail_s=limit_s)
        self._waits = IdleWaits(self._watch, protocol, lambda: self._runner.ended_by)
        self._waits.before()

    def execute(self) -> int:
        """Run the command, and return its status."""
        plan, recording, waits = self._plan, self._recording, self._waits
        environment = dict(plan.environment)
        with ExitStack() as stack:
            if self._watch.sampler is not None:
                listener = stack.enter_context(closing(marks.Listener(self._label, self._count)))
                environment[marks.VARIABLE] = listener.path
            recording.start()
            stack.callback(recording.stop)
            if waits and plan.k20power:
                recording.labels.append((0.0, LEAD))
                waits.lead()
            if waits:
                recording.labels.append((now_s() if plan.k20power else 0.0, COMMAND))
            with ExitStack() as showing:
                if plan.live and recording.sampler is not None:
                    showing.enter_context(LiveLine(recording))
                status = self._runner.run(plan.words, environment)
                end_s = now_s()
            if waits and not self._runner.ended_by:
                recording.labels.append((end_s, TAIL))
                waits.tail()
            else:
                recording.stop(end_s)
        if waits:  # a last mark may have been read just after the command's end
            recording.labels = [m for m in recording.labels if m[0] < end_s or m == (end_s, TAIL)]
        return status

    def _label(self, time_s: float, text: str) -> None:
        self._recording.labels.append((time_s, text))
        if enclosing := os.environ.get(marks.VARIABLE):
            marks.send(enclosing, time_s, text)

    def _count(self, amount: float, unit: str) -> None:
        self._recording.add_count(amount, unit)
        if enclosing := os.environ.get(marks.VARIABLE):
            marks.send_count(enclosing, amount, unit)

    def result(self) -> "Result":
        from ..engine import activity

        result, waits = self._recording.result(), self._waits
        warnings = [*self._watch.warnings, *result.warnings, *(waits.warnings if waits else ())]
        known = [gpu for gpu in result.gpus if gpu.energy_j is not None]
        above_w = activity.thresholds_w(
            known, waits.idle if waits else {}, self._plan.active_above_w
        )
        if known and above_w is None:
            warnings.append(
                "No idle level was seen, so active time is unknown. Give --active-above WATTS"
                + ("." if waits else " or --wait-idle.")
            )
        active = activity.active(known, above_w) if above_w else None
        result = replace(
            result,
            coverage=self._coverage(result),
            active=active,
            warnings=list(dict.fromkeys(warnings)),
        )
        if self._plan.k20power and known:
            try:
                return self._write_trace(result, [gpu.uuid for gpu in known], above_w)
            except GpuEnergyError as error:
                note(str(error))
                self.trace_failed = True
        return result

    def _coverage(self, result: "Result") -> str:
        """A launcher below us sets its variables for its own children, so only its name tells."""
        launched = _LAUNCHERS.intersection(map(os.path.basename, self._plan.words))
        sentence = launcher_note({"WORLD_SIZE": "several"}) if launched else ""
        return (
            result.coverage
            if sentence in result.coverage
            else f"{result.coverage} {sentence}".strip()
        )

    def _write_trace(
        self, result: "Result", uuids: list[str], above_w: list[float] | None
    ) -> "Result":
        """Read the sampler's files again, since a long result's series is thinned."""
        from ..engine.sampling.readback import TraceReader
        from ..formats import files, k20power

        recording, sampler = self._recording, self._watch.sampler
        start_s, end_s = recording.start_s, recording.end_s
        assert sampler is not None
        assert start_s is not None
        assert end_s is not None
        traces = [
            TraceReader(
                sampler.index, uuid, recording.profiles[uuid], start_s, max_points=sys.maxsize
            ).read(recording.settle_s)
            for uuid in uuids
        ]
        rows = k20power.rows(traces, start_s, end_s)
        if len(rows.time_s) < 2:
            raise GpuEnergyError("There are too few readings for a K20Power trace.")
        # The header needs figures. With no idle level, every row counts as active.
        active = rows.active(sum(above_w or ()))
        host = socket.gethostname()
        path = k20power.file_name(host, recording.started_wall_s)
        prefix = ["GPUENERGY_SIMULATE=1"] if result.simulated else []
        files.write(path, k20power.encode(rows, active, host, [*prefix, *self._plan.words]))
        note(f"Wrote {path}")
        return replace(result, active=active) if above_w else result
