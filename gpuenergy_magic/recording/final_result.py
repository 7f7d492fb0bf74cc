"""Working out the result of a window that has ended."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from ..analysis.gpu_summary import GpuSummary
from ..analysis.result import Result, Work
from ..analysis.summary import combine, summarise, window_array
from ..analysis.trace import Span, Trace
from ..estimate.fit_blocks import MAX_BLOCKS
from ..estimate.idle import Idle
from ..estimate.sample_estimate import FitOptions
from ..limits.journal import Found, left_over
from ..meters.protocol import Board
from ..notices import Notice
from ..sampling.client import Event, Sampler
from .counted_gpus import THIS_NODE_ONLY, count_gpus, is_distributed
from .phases import phases_of
from .sensor_learning import summarise_and_learn
from .trace_reader import TraceReader, read_traces
from .watch import Watch
from .window_warnings import WindowWarning

_last_idle: dict[str, Idle] = {}
"""Cells run back to back show no idle time of their own."""


@dataclass(frozen=True, kw_only=True)
class Ended:
    """What a window knew at its end."""

    watch: Watch
    end_s: float
    settled_s: float
    """When the sensors will have caught up."""
    label: str
    marks: Sequence[tuple[float, str]]
    work: Work | None
    notices: Sequence[Notice]
    journalled: Sequence[Found]
    """The changes of power limit that were on record at the start."""
    distributed: bool


def final_result(ended: Ended) -> Result:
    """Wait for the sampler, and work out the figures. With no sampler they are unknown."""
    watch = ended.watch
    phases = phases_of(ended.marks, watch.start_s, ended.end_s)
    failure = watch.host.failure
    if failure is None and watch.pid != os.getpid():
        failure = "This is a fork of the process that started the measurement. Read it there."
    if failure is None and watch.host.sampler is not None:
        result = _measured(ended, watch.host.sampler, phases)
    else:
        result = summarise([], watch.start_s, ended.end_s, phases)
        result = replace(result, notices=[WindowWarning.NOT_MEASURED(reason=failure)])
    started = datetime.fromtimestamp(watch.started_wall_s).astimezone()
    return replace(
        result,
        label=ended.label,
        work=ended.work,
        started_at=started.isoformat(timespec="milliseconds"),
        host=socket.gethostname(),
    )


def _measured(ended: Ended, sampler: Sampler, phases: list[Span]) -> Result:
    watch, index = ended.watch, sampler.index
    host, start_s, version = watch.host, watch.start_s, index.hello["driver_version"]
    settled, problems = _wait(ended, sampler)
    host_gpus = len(index.boards) + len(index.hello["refused"])
    counted = count_gpus(host.boards, host_gpus, settled["owners"], host.choice is not None)
    windows_s = window_array(start_s, ended.end_s, phases)
    options = FitOptions(MAX_BLOCKS // len(counted.boards))
    readers = [
        TraceReader(index, board.uuid, host.sensors, start_s, windows_s, options.max_blocks)
        for board in counted.boards
    ]

    def summary(board: Board, trace: Trace) -> GpuSummary:
        sharing = [WindowWarning.MIG()] if board.mig_uuids else []
        sharing += counted.strangers.get(board.uuid, ())
        trace = replace(trace, shared=bool(sharing), earlier_idle=_last_idle.get(board.uuid))
        found = summarise_and_learn(
            trace.counted_from(start_s), version, windows_s - start_s, options
        )
        if skew_s := index.hello["stamp_skews_s"].get(board.uuid):
            sharing.append(WindowWarning.STAMPS_MOVED(skew_ms=abs(skew_s) * 1e3))
        return replace(found, notices=[*sharing, *found.notices])

    gpus = list(map(summary, counted.boards, read_traces(readers, settled["time_s"])))
    result = combine(gpus, windows_s - start_s, [phase.label for phase in phases])
    if not result.complete and sampler.out_of_room():
        problems.append(WindowWarning.DISK_FULL(directory=os.path.dirname(index.directory)))
    if host.lacks_chosen:
        partial = [replace(phase, complete=False) for phase in result.phases]
        result = replace(result, complete=False, phases=partial)
    _last_idle.update({gpu.uuid: gpu.idle for gpu in result.gpus if gpu.idle})
    left_limits = [
        WindowWarning.LIMIT_LEFT_OVER(description=left.describe())
        for gpu in result.gpus
        if (left := left_over(ended.journalled, gpu.uuid, gpu.power_limit_w.requested_start))
    ]
    distributed = ended.distributed or is_distributed(os.environ)
    return replace(
        result,
        simulated=bool(sampler.simulate),
        driver_version=version,
        notices=[*left_limits, *watch.notices, *ended.notices, *problems, *result.notices],
        coverage=f"{counted.coverage} {THIS_NODE_ONLY if distributed else ''}".strip(),
    )


def _wait(ended: Ended, sampler: Sampler) -> tuple[Event, list[Notice]]:
    """The sampler's last word on the window, or what can stand for it and a warning."""
    watch = ended.watch
    settled = sampler.wait_until_settled(watch.key, ended.settled_s)
    seen = sampler.index.window_events.pop(watch.key, {})
    if settled is not None:
        return settled, []
    owners = {uuid: {"ours": [watch.pid], "unmatched": []} for uuid in seen.get("uuids", ())}
    warning = WindowWarning.SAMPLER_HANGS if sampler.alive else WindowWarning.SAMPLER_ENDED
    return {"time_s": ended.settled_s, "owners": owners}, [warning()]
