"""Measuring each run of a command: the waits around it, its phases and its active time."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING

from ...errors import GpuEnergyError
from ...limits.hold import ENCLOSING_VARIABLE, enclosing_ids
from ...recording import marks_file
from ...recording.marks_file import Listener
from ...recording.recording import Recording
from ...recording.sampling import Sampling
from ...results.usage import COMMAND, LEAD, TAIL
from ...system.clock import now_s
from ...system.files import write_atomically
from ...system.platforms import is_disabled
from ...system.redaction import redact_command
from ..terminal import note
from .child_process import Runner
from .live_line import LiveLine
from .runs import Runs, RunWarning

if TYPE_CHECKING:
    from ...results.result import Result
    from .idle_waits import IdleWaits

_LAUNCHERS = {"torchrun", "torch.distributed.run", "srun", "mpirun", "mpiexec", "deepspeed"}
_NEEDED_AFTERWARDS = (
    "...recording.final_result",
    "...results.activity",
    "...report.result_view",
    "...report.renderers.text",
    "numpy.ma",
)
"""Modules that are imported while the command runs, so that its summary comes sooner."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    words: Sequence[str]
    environment: dict[str, str]
    label: str
    active_above_w: float | None
    wait_idle: bool
    idle_timeout_s: float | None
    k20power: bool
    live: bool
    log: str | None
    per: str | None
    metrics: str | None
    gpus: str | None
    power_limit_w: float | None


def _import_for_later() -> None:
    for name in _NEEDED_AFTERWARDS:
        import_module(name, __package__)


def make_runs(plan: RunOptions, runner: Runner, runs: Runs) -> int:
    """Make the runs, and return the last status."""
    selected = Recording(plan.gpus, metrics=plan.metrics, power_limit_w=plan.power_limit_w).gpus
    runs.quiet = bool(selected.failure)
    imports = threading.Thread(target=_import_for_later)
    imports.start()
    status, waits_for_idle = 0, plan.wait_idle or plan.k20power
    with closing(Sampling(selected, plan.power_limit_w)) as sampling:
        if selected.failure and not is_disabled():
            note(f"Nothing is being measured. {selected.failure}")
        if ids := enclosing_ids():
            plan.environment[ENCLOSING_VARIABLE] = " ".join(ids)
        while not status and runs.wants_more():
            run = _OneRun(plan, sampling, runner)
            if plan.live or waits_for_idle:
                imports.join()
            if waits_for_idle and selected.profiles:
                run.wait_for_idle()
            if (number := runner.ended_by) is not None:
                return 128 + number
            status = run.execute()
            imports.join()
            runs.add(run.result(runs), status)
    return status


class _OneRun:
    """Measures the command once. `sampling` spans all the runs, and holds the power limit."""

    def __init__(self, plan: RunOptions, sampling: Sampling, runner: Runner) -> None:
        self._plan, self._sampling, self._runner = plan, sampling, runner
        # A launcher sets RANK and the like only for its children, so we know it by its name.
        distributed = bool(_LAUNCHERS.intersection(map(os.path.basename, plan.words)))
        self._recording = Recording(
            plan.gpus,
            label=plan.label,
            sync=False,
            distributed=distributed,
            log=plan.log,
            command=redact_command(plan.words),
            per=plan.per,
            metrics=plan.metrics,
        )
        self._waits: IdleWaits | None = None

    def wait_for_idle(self) -> None:
        from .idle_waits import K20POWER, WAIT_IDLE, IdleWaits

        rules = K20POWER if self._plan.k20power else WAIT_IDLE
        if (limit_s := self._plan.idle_timeout_s) is not None:
            rules = replace(rules, timeout_s=limit_s, longest_tail_s=limit_s)
        self._waits = IdleWaits(self._sampling.gpus, rules, self._runner)

    def execute(self) -> int:
        """Run the command, and return its status."""
        plan, recording, waits = self._plan, self._recording, self._waits
        environment, listener = dict(plan.environment), None
        with ExitStack() as stack:
            if (sampler := recording.gpus.sampler) is not None:
                listener = Listener(sampler.index.directory, recording.marks, recording.id)
                stack.callback(listener.close)
                environment[marks_file.VARIABLE] = listener.path
            recording.start()
            stack.callback(recording.stop)
            if waits and plan.k20power:
                recording.marks.add(0.0, LEAD)
                waits.lead()
            if waits:
                recording.marks.add(now_s() if plan.k20power else 0.0, COMMAND)
            with LiveLine(recording) if plan.live and not recording.failure else nullcontext():
                status = recording.exit_status = self._runner.run(plan.words, environment)
                end_s = listener.close() if listener else now_s()
            if waits and not self._runner.ended_by:
                recording.marks.add(end_s, TAIL)
                waits.tail()
            else:
                recording.stop(end_s)
        return status

    def result(self, runs: Runs) -> "Result":
        """Return the result with its active time, and write the K20Power trace if asked to."""
        from ...results import activity

        result, waits = self._recording.result(), self._waits
        notices = [*self._sampling.notices, *result.notices, *(waits.notices if waits else ())]
        known = [gpu for gpu in result.gpus if gpu.energy_j is not None and gpu.profile]
        above_w = activity.thresholds_w(
            known, waits.idle if waits else {}, self._plan.active_above_w
        )
        if known and above_w is None:
            flags = "--active-above WATTS" if waits else "--active-above WATTS or --wait-idle"
            notices.append(RunWarning.ACTIVE_UNKNOWN(flags=flags))
        active = activity.active(known, above_w) if above_w else None
        result = replace(result, active=active, notices=list(dict.fromkeys(notices)))
        if self._plan.k20power and known:
            with runs.writing():
                return self._write_trace(result, [gpu.uuid for gpu in known], above_w)
        return result

    def _write_trace(
        self, result: "Result", uuids: list[str], above_w: list[float] | None
    ) -> "Result":
        """Write K20Power's file from the sampler's readings, since a result's trace is thinned."""
        from ...formats.logs import k20power
        from ...sampler.reader import TraceReader

        recording, selected = self._recording, self._sampling.gpus
        start_s, end_s = recording.start_s, recording.end_s
        assert selected.sampler is not None
        assert start_s is not None
        assert end_s is not None
        traces = [
            TraceReader(
                selected.sampler.index, uuid, selected.sensors, start_s, max_points=sys.maxsize
            ).read(end_s + recording.settling_s)
            for uuid in uuids
        ]
        rows = k20power.rows(traces, start_s, end_s)
        if len(rows.time_s) < 2:
            raise GpuEnergyError("There are too few readings for a K20Power trace.")
        # The header needs figures. With no idle level, every row counts as active.
        active = rows.active(sum(above_w or ()))
        host = result.host or ""
        path = k20power.file_name(host, recording.started_unix_s or 0.0)
        words = ["GPUENERGY_SIMULATE=1"] * result.simulated + (result.command or [])
        write_atomically(path, [k20power.encode(rows, active, host, words)])
        note(f"Wrote {path}")
        return replace(result, active=active) if above_w else result
