"""Making a job's record from its running totals."""

import math

from gpuenergy_magic.notices import Notice, to_stored
from gpuenergy_magic.results.cpu_energy import CpuResult
from gpuenergy_magic.results.usage import PowerLimit, add_energies, known_sum

from ..records.job_record import CURVE_POINTS, GpuRecord, Record, record_id
from ..records.job_warnings import BoardWarning, JobWarning
from ..site.gpu_mapping import HeldBoard
from . import energy_curve
from .job_totals import JobTotals, site_rules
from .state import Node
from .state_files import LATE_S, BoardReadings, Handover, JobState
from .totals_file import JobBoardTotal

_SHORTEST_CURVE_STEP_S = 0.25
_RECENT_S = 5.0
"""A running job's present power is the mean over this long."""
_LARGE_CLOCK_STEP_S = 60.0
_CHARGED = ("energy_j", "uncertainty_j", "uncorrected_energy_j", "above_idle_energy_j")


def build_record(node: Node, job: JobState, last_handover: Handover | None = None) -> Record:
    """Return the job's record, which is provisional if the job has no end yet."""
    totals, request = JobTotals(node, job, last_handover), job.request
    end_s = math.inf if job.end_s is None else job.end_s
    had_epilog = job.end_s is not None and not job.abandoned
    if not had_epilog:
        end_s = totals.last_reading_s(end_s)
    known = node.confirmation(job)
    unseen_s = end_s - known.time_s if had_epilog else 0.0
    late = known.ended and unseen_s > LATE_S
    cut = job.abandoned or late  # the record ends when the job was last known to run
    # Hooks that are run by hand never see a step. A hook's own work may take `LATE_S` more.
    was_seen = known.time_s > job.start_s or bool(totals.step_times_s)
    may_be_late = was_seen and not known.ended and unseen_s > 2 * LATE_S
    boards = [_board_total(job, gpu, totals, end_s, cut=cut or may_be_late) for gpu in job.gpus]
    for board in boards:
        if may_be_late and board.confirmed:
            unseen_j = (board.total.energy_j or 0.0) - (board.confirmed.energy_j or 0.0)
            board.total.systematic_j += unseen_j
    unconfirmed_j, whole = None, had_epilog and not job.part_missing
    if cut and any(board.confirmed for board in boards):
        unconfirmed_j = known_sum(map(_go_back_to_confirmed, boards))
        end_s = job.start_s + max(board.total.until_s for board in boards)
        whole &= abs(end_s - known.time_s) < LATE_S  # the end may have been learnt too late
    gpus = [
        _gpu_record(job, gpu, board, totals.readings(gpu))
        for gpu, board in zip(job.gpus, boards, strict=True)
    ]
    zones = totals.zones(end_s, is_end=True) if had_epilog and job.has_node else []
    cpus = [zone.result(end_s) for zone in zones]
    total = add_energies(gpus)
    unreadable = [
        JobWarning.STATE_UNREADABLE(path=path) for path in node.unreadable(f"{job.name}.*")
    ]
    _, profile_notices = site_rules(node.config.profile_dir)
    notices, offset_s = [*job.notices, *unreadable, *profile_notices], job.offset_s()
    if abs(step_s := offset_s - job.wall_offset_s) > _LARGE_CLOCK_STEP_S:
        notices.append(JobWarning.CLOCK_STEPPED(step_s=step_s))
    if late:
        notices.append(JobWarning.LATE_EPILOG(late_s=unseen_s))
    if may_be_late:
        notices.append(JobWarning.END_UNKNOWN(unseen_s=unseen_s))
    if not all(cpu.complete for cpu in cpus):
        notices.append(JobWarning.CPU_UNKNOWN())
    steps_s = [round(time_s, 2) for time_s in totals.step_times_s if time_s <= end_s - job.start_s]
    curves = [b.energy_curve for b, g in zip(boards, gpus, strict=True) if g.energy_j is not None]
    return Record(
        id=record_id(request.cluster, request.node, job.name),
        cluster=request.cluster,
        node=request.node,
        node_count=request.node_count,
        job_id=request.job_id,
        het_job_id=request.het_job_id,
        attempt=request.attempt,
        user=request.user,
        uid=request.uid,
        account=request.account,
        partition=request.partition,
        start=round(offset_s + job.start_s, 3),
        end=round(offset_s + end_s, 3),
        running=job.end_s is None,
        energy_j=_rounded(total.energy_j),
        uncertainty_j=_rounded(total.uncertainty_j),
        complete=whole and total.complete,
        unconfirmed_energy_j=_rounded(unconfirmed_j),
        cpu_energy_j=_host_energy_j(cpus, "package"),
        dram_energy_j=_host_energy_j(cpus, "dram"),
        simulated=bool(job.simulate),
        driver_version=job.driver_version,
        **to_stored(notices),
        gpus=gpus,
        energy_curve=energy_curve.summed(curves, end_s - job.start_s, steps_s),
        step_times_s=steps_s,
    )


def _board_total(
    job: JobState, gpu: HeldBoard, totals: JobTotals, end_s: float, *, cut: bool
) -> JobBoardTotal:
    if cut:
        totals.keep_confirmed(gpu, end_s)
    ended = job.end_s is not None
    # A provisional record is made often, so its newest readings are not fitted.
    return totals.advance(gpu, end_s, may_fit=ended, is_end=ended)


def _go_back_to_confirmed(board: JobBoardTotal) -> float | None:
    """Drop what was sampled after the job was last known to run, and return its energy."""
    sampled_j, unsampled_s = board.total.energy_j, board.total.unsampled_s
    board.total = board.confirmed or board.total
    # Where only the counter was read, it cannot tell on which side of that time energy was used.
    before_s = board.total.unsampled_s
    board.total.systematic_j += board.most_energy_j(min(before_s, unsampled_s - before_s))
    end = board.total.until_s, board.total.energy_j or 0.0
    board.energy_curve = energy_curve.cut(board.energy_curve, *end)
    return None if sampled_j is None else sampled_j - (board.total.energy_j or 0.0)


def _host_energy_j(cpus: list[CpuResult], kind: str) -> float | None:
    """Return the sum over all sockets. It is unknown if any is, as a part would pass for all."""
    parts = [cpu for cpu in cpus if cpu.kind == kind]
    whole = all(cpu.complete for cpu in parts)
    return _rounded(known_sum(cpu.energy_j for cpu in parts)) if whole else None


def _gpu_record(
    job: JobState, gpu: HeldBoard, board: JobBoardTotal, readings: BoardReadings
) -> GpuRecord:
    ended = job.end_s is not None
    total, figures = board.total, _figures(board)
    complete = bool(figures.pop("complete")) and not board.uncharged
    if not ended:
        figures |= _present_figures(job, board, readings)
    shared = board.crowded or gpu.mig or job.request.partial
    curve_w = []
    if figures["board_energy_j"] is not None:
        curve_w = total.curve_w(
            min(CURVE_POINTS, math.ceil(total.until_s / _SHORTEST_CURVE_STEP_S))
        )
    return GpuRecord(
        **{name: _rounded(value) for name, value in figures.items()},
        **to_stored(_notices(gpu, board, shared)),
        uuid=gpu.uuid,
        name=gpu.name,
        complete=complete and ended and not job.abandoned,
        source=total.energy_source or readings.source,
        mapping=gpu.method,
        mapping_doubtful=bool(gpu.ambiguity),
        shared=shared,
        job_limit_w=gpu.job_limit_w,
        power_limit_w=total.limit or PowerLimit(),
        curve_w=[None if watts is None else round(watts) for watts in curve_w],
    )


def _figures(board: JobBoardTotal) -> dict[str, float | None]:
    """Return the numbers of a `GpuRecord`, by name."""
    total, usage = board.total, board.total.usage()
    figures = vars(usage) | {
        "idle_s": total.idle_s if total.watched else None,
        "board_energy_j": total.board.energy_j if total.board else None,
    }
    if usage.energy_j is None or (board.uncharged and not total.charged_s):
        return figures | dict.fromkeys(_CHARGED)
    if figures["idle_s"] is not None:
        figures["idle_energy_j"] = min(total.idle_energy_j, usage.energy_j)
    return figures


def _present_figures(
    job: JobState, board: JobBoardTotal, readings: BoardReadings
) -> dict[str, float | None]:
    """Return the numbers that say what a running job's board is doing now."""
    recent_s = job.start_s + board.total.until_s - _RECENT_S
    recent_w = [watts for time_s, watts in readings.powers if time_s > recent_s]
    figures = {"power_w": sum(recent_w) / len(recent_w) if recent_w else None}
    if board.idle_since_s is not None:
        figures["idle_since"] = job.offset_s() + job.start_s + board.idle_since_s
        if board.total.energy_j is not None:
            figures["idle_since_energy_j"] = board.idle_since_energy_j
    return figures


def _notices(gpu: HeldBoard, board: JobBoardTotal, shared: bool) -> list[Notice]:
    notices = [BoardWarning.MAPPING_DOUBTFUL(reason=gpu.ambiguity)] if gpu.ambiguity else []
    if shared:
        notices.append(BoardWarning.BOARD_SHARED())
    if board.uncharged:
        notices.append(BoardWarning.SHARE_UNKNOWN())
    if board.total.energy_j is None and not board.total.notices:
        notices.append(BoardWarning.NOTHING_MEASURED())
    return notices + board.total.notices


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)
