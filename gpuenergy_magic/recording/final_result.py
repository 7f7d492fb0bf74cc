"""Working out the result of a recording that has ended."""

import math
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ..arrays import Floats, Indices
from ..cost import configured_factors
from ..devices.protocol import Board
from ..estimate.status_log import Idle
from ..estimate.step_fit import MAX_BLOCKS, FitOptions
from ..limits.journal import left_over
from ..notices import Notice
from ..results.counts import first_work, uncounted_choice, with_totals
from ..results.gpu_summary import GpuSummary
from ..results.phases import PhaseLayout, Spans, spans_from_starts
from ..results.result import Result
from ..results.serving import with_unit_costs
from ..results.summary import add_gpus
from ..results.trace import Trace
from ..sampler.client import Sampler
from ..sampler.reader import HISTORY_S, CpuReader, TraceReader, read_traces
from .attempt_log import local_time
from .count_timeline import CountTimeline
from .edges import Edge
from .marks import COLUMNS, NO_LABEL, WITHDRAWN, Marks, encodable
from .recording_warnings import RecordingWarning
from .sampling import Sampling
from .selected_gpus import count_gpus, sampler_warnings
from .sensor_learning import summarise_and_learn


def phases_of(marks: Marks, start_s: float, end_s: float) -> Spans:
    """Return a phase for each mark, in seconds from the start."""
    names = {"": 0}
    time_s, numbers = _dated(marks, names)
    numbers[numbers == NO_LABEL] = 0
    if marks.workers is not None and len((workers := _dated(marks.workers, names))[0]):
        time_s, numbers = _merged((time_s, numbers), workers)
    return spans_from_starts(time_s, numbers, list(names), start_s, end_s)


def _dated(marks: Marks, names: dict[str, int]) -> tuple[Floats, Indices]:
    """Return the marks' times and label numbers, in order. New labels are added to `names`."""
    rows = np.frombuffer(marks.rows()).reshape(-1, COLUMNS)
    order = np.argsort(rows[:, 0], kind="stable")
    order = order[rows[order, 2] != WITHDRAWN]
    # The GPU cannot reach a label before one that was queued earlier.
    time_s = np.maximum(rows[order, 0], np.maximum.accumulate(rows[order, 1]))
    own = marks.numbers.copy()
    renumbered = np.full(max(own.values(), default=0) + 2, NO_LABEL)
    for text, number in own.items():
        renumbered[number] = names.setdefault(encodable(text), len(names))
    return time_s, renumbered[rows[order, 2].astype(np.intp)]


def _merged(own: tuple[Floats, Indices], workers: tuple[Floats, Indices]) -> tuple[Floats, Indices]:
    """Merge the workers' marks into ours. Where the workers have no label, ours holds."""
    time_s, numbers = (np.append(*pair) for pair in zip(own, workers, strict=True))
    unlabelled = numbers == NO_LABEL
    ours = np.append(0, own[1])[np.searchsorted(own[0], time_s, "right")]
    order = np.argsort(time_s, kind="stable")
    numbers, unlabelled = np.where(unlabelled, ours, numbers)[order], unlabelled[order]
    # The end of a worker's block starts no phase if our label holds already.
    starts = ~unlabelled | (numbers != np.append(0, numbers[:-1]))
    return time_s[order][starts], numbers[starts]


_JOB_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES", "OMPI_COMM_WORLD_SIZE")
"""Environment variables that show a distributed job when they are above 1."""
_last_idle: WeakKeyDictionary[Sampler, dict[str, Idle]] = WeakKeyDictionary()
"""The idle level that each sampler last saw, by UUID. Cells run back to back show none."""


def final_result(
    sampling: Sampling, end_s: float, marks: Marks, nearby_edges: Sequence[Edge], distributed: bool
) -> Result:
    """Return the figures, once the sampler has been waited for. Without one they are unknown."""
    gpus, start_s = sampling.gpus, sampling.start_s
    layout = PhaseLayout(end_s - start_s, phases_of(marks, start_s, end_s), gpus.profiles.values())
    if gpus.sampler is None or not sampling.closed:
        fork = "This is a fork of the process that started the measurement. Read it there."
        warning = RecordingWarning.NOT_MEASURED(reason=gpus.failure or fork)
        result = replace(add_gpus([], layout), notices=[warning])
    else:
        result = _measured(sampling, end_s, layout, marks, nearby_edges)
        if distributed or any(os.environ.get(name, "") not in ("", "1") for name in _JOB_SIZES):
            coverage = f"{result.coverage} This covers this node only.".strip()
            result = replace(result, coverage=coverage)
    result = with_work_and_origin(result, marks, sampling.started_unix_s)
    timeline = marks.timeline if isinstance(marks.timeline, CountTimeline) else CountTimeline()
    counted_s, totals = timeline.running_totals()
    return with_unit_costs(result, np.subtract(counted_s, start_s), totals)


def with_work_and_origin(result: Result, marks: Marks, started_unix_s: float) -> Result:
    """Add to a live measurement's figures the work it counted, and when and where it began."""
    return replace(
        with_totals(result, marks.totals()),
        counts=(counts := marks.counts()),
        work=first_work(counts),
        notices=[*result.notices, *uncounted_choice(counts)],
        complete=result.complete and marks.complete,
        started_at=local_time(started_unix_s),
        started_unix_s=started_unix_s,
        host=socket.gethostname(),
        factors=configured_factors(),
    )


def _measured(
    sampling: Sampling, end_s: float, layout: PhaseLayout, marks: Marks, edges: Sequence[Edge]
) -> Result:
    gpus, start_s, status = sampling.gpus, sampling.start_s, sampling.status
    sampler = gpus.sampler
    assert sampler is not None
    index, version = sampler.index, sampler.index.hello.driver_version
    last_idle = _last_idle.setdefault(sampler, {})
    read_until_s = status.settled_s or end_s + gpus.settling_s
    problems = _sampler_problems(sampling, sampler)
    counted = count_gpus(gpus, gpus.boards, status.owners, gpus.choice is not None)
    windows_s = layout.windows_s + start_s
    options = FitOptions(MAX_BLOCKS // len(counted.boards))
    readers = [
        TraceReader(index, board.uuid, gpus.sensors, start_s, windows_s, options.max_blocks)
        for board in counted.boards
    ]
    nearby = [edge for edge in edges if start_s - HISTORY_S < edge[0] < read_until_s]

    def summary(board: Board, trace: Trace) -> GpuSummary:
        sharing = [RecordingWarning.MIG()] if board.mig_uuids else []
        sharing += counted.warnings.get(board.uuid, ())
        trace = replace(
            trace if status.settled else _ending_at_last_reading(trace),
            shared=bool(board.mig_uuids) or board.uuid in counted.warnings,
            earlier_idle=last_idle.get(board.uuid),
            other_edges=nearby,
        )
        found = summarise_and_learn(trace.counted_from(start_s), version, layout.windows_s, options)
        if skew_s := index.hello.stamp_skews_s.get(board.uuid):
            sharing.append(RecordingWarning.STAMPS_MOVED(skew_ms=abs(skew_s) * 1e3))
        if index.hello.sources.get(board.uuid) == ["buffer"] and not len(trace.counter.time_s):
            sharing.append(RecordingWarning.ONLY_BUFFER())
        return replace(found, notices=[*sharing, *found.notices])

    summaries = list(map(summary, counted.boards, read_traces(readers, read_until_s)))
    result = add_gpus(summaries, layout, lacking=gpus.lacks_chosen)
    if not (result.complete and status.settled) and sampler.out_of_room():
        problems.append(RecordingWarning.DISK_FULL(directory=os.path.dirname(index.directory)))
    last_idle.update({gpu.uuid: gpu.idle for gpu in result.gpus if gpu.idle})
    left_limits = [
        RecordingWarning.LIMIT_LEFT_OVER(description=left.describe())
        for gpu in result.gpus
        if (left := left_over(sampling.limit_changes, gpu.uuid, gpu.power_limit_w.requested_start))
    ]
    return replace(
        result,
        **vars(CpuReader(index, start_s).read(read_until_s, end_s)),
        simulated=gpus.simulated,
        driver_version=version,
        notices=[*left_limits, *sampling.notices, *marks.notices, *problems, *result.notices],
        coverage=counted.coverage,
    )


def _ending_at_last_reading(trace: Trace) -> Trace:
    """Mark a trace that was cut short, so that its last power is not extended to the end."""
    channels = [
        replace(one, power=replace(one.power, gap_s=one.profile.period_s)) for one in trace.channels
    ]
    return replace(trace, channels=channels)


def _sampler_problems(sampling: Sampling, sampler: Sampler) -> list[Notice]:
    """Return a warning for each thing that went wrong with the sampler meanwhile."""
    index = sampler.index
    problems = sampler_warnings(index, sampling.start_s, sampling.status.settled_s or math.inf)
    if not index.intact or sampling.start_s < sampler.files_lost_s:
        problems.append(RecordingWarning.FILES_REMOVED(directory=os.path.dirname(index.directory)))
    elif not (sampling.status.settled or sampler.out_of_room()):
        warning = (
            RecordingWarning.SAMPLER_HANGS if sampler.alive else RecordingWarning.SAMPLER_ENDED
        )
        problems.append(warning())
    return problems
