"""The prolog and the epilog.

The prolog saves the job, takes its boards and their first readings, and starts its sampler.
The epilog takes the last readings, gives the boards up, and has the record made and delivered.
"""

import os
from contextlib import suppress

from gpuenergy_magic.devices.backends import open_backend
from gpuenergy_magic.notices import Notice
from gpuenergy_magic.system.clock import boot_id, now_s, sleep, wall_s

from ..records.job_warnings import CutShort, JobWarning
from ..site.config import MeasuringConfig
from ..site.job_request import JobRequest, end_time, read_request, running_jobs
from . import processes
from .board_sharing import abandon, begin, end, identify
from .closing import close, close_without_state, follow_notes, reason_to_abandon, sweep
from .hook_log import describe
from .job_limits import restore_limits
from .readings import ask_driver, read_host, read_once
from .state import Node
from .state_files import LATE_S, NOTE, BoardReadings, Handover, JobState, Process

SENSOR_LAG_S = 0.11
"""After this long the energy counter has been updated, and includes the job's last work."""


def run_prolog(config_path: str, started_s: float) -> None:
    request = read_request(os.environ)
    if not request.numbers:
        return
    node = Node(config_path, request.node)
    job = _register(node, request)
    if isinstance(node.config, MeasuringConfig):
        node.log(f"Measuring goes on with the last good settings. {node.config.mistake}")
    try:
        # A job whose epilog died may seem to hold this job's boards.
        noted = {path.name.split(".")[1] for path in NOTE.paths(node.state_dir, "*.*")}
        for job_id in noted & {path.name.partition(".")[0] for path in node.directory.iterdir()}:
            follow_notes(node, job_id)
        if not job.gpus:
            begin(node, job.name, ask_driver(lambda: identify(node, job), node.timeout_s))
    except Exception as error:
        with node.lock():
            if current := node.load(job.name):
                node.warn(current, JobWarning.PROLOG_READ_FAILED(reason=describe(error)))
                node.save(current)
    node.start_sampler(job.name)
    sweep(node, request.cluster, min(node.timeout_s / 2, node.time_left_s(started_s)))


def _register(node: Node, request: JobRequest) -> JobState:
    """Save the job before the driver is touched, so that it gets a record whatever follows."""
    with node.lock():
        for old in node.jobs():
            if old.request.job_id != request.job_id or old.end_s is not None:
                continue
            reason = reason_to_abandon(node, old)
            if old.request == request and not reason:
                return old  # a prolog was killed, and is being run again
            abandon(node, old, reason or CutShort.JOB_BEGAN_AGAIN())
        job = node.new_job(request)
        node.folder(job).mkdir()
        node.save(job, durable=False)  # `begin` saves it again in a moment
    return job


def run_epilog(config_path: str, started_s: float) -> None:
    request = read_request(os.environ)
    node = Node(config_path, request.node)
    attempts = _attempts(node, request)
    if not attempts:
        close_without_state(node, request, wall_s())
    elif not _is_for_earlier_attempt(node, request, attempts[-1]):
        _finish(node, attempts[-1], started_s)
    sweep(node, request.cluster, min(node.timeout_s, node.time_left_s(started_s)))


def _attempts(node: Node, request: JobRequest) -> list[JobState]:
    """Return the job's attempts on this node.

    If there is none but the job's prolog is running, wait for it, or the job would get two records.
    """
    deadline_s = now_s() + node.timeout_s
    slurm_node, job_id = os.environ.get("SLURMD_NODENAME", ""), str(request.job_id)
    prolog_may_run = True
    while True:
        with node.lock():
            jobs = [job for job in node.jobs() if job.request.job_id == request.job_id]
        if jobs or not prolog_may_run or now_s() > deadline_s:
            return jobs
        prolog_may_run = processes.is_hook_running(node.config_path, "prolog", slurm_node, job_id)
        if prolog_may_run:
            sleep(0.02)


def _is_for_earlier_attempt(node: Node, request: JobRequest, job: JobState) -> bool:
    """Return whether this epilog belongs to an attempt before `job`.

    After a requeue, Slurm gives the old epilog the new attempt's number, so the numbers may not
    tell. Then Slurm is asked. If it does not answer, an epilog with no GPUs is taken as a repeat.
    """
    if request.attempt != job.request.attempt or not request.attempt:
        return request.attempt < job.request.attempt
    running = running_jobs(node.config.squeue, request, node.timeout_s / 2)
    return not request.numbers if running is None else request.job_id in running


def _finish(node: Node, attempt: JobState, started_s: float) -> None:
    problem = None
    find_end(node, attempt)
    readings: list[BoardReadings] = []
    if attempt.running and attempt.gpus:
        try:
            readings = last_readings(node, attempt, started_s + SENSOR_LAG_S)
        except Exception as error:
            problem = JobWarning.EPILOG_READ_FAILED(reason=describe(error))
    job, handover = give_up_boards(node, attempt.name, readings, problem)
    if job is None:
        return
    # The sampler has numpy loaded, and so makes the record in a fraction of the time. But if this
    # hook could not read the boards, the sampler may be stuck in the driver.
    if readings and node.load(job.name) == job:
        timeout_s = min(node.timeout_s, node.time_left_s(started_s) / 2)
        node.sampler(job).stop(processes.FINISH, timeout_s)
    if node.folder(job).exists():
        close(node, job, handover)


def find_end(node: Node, job: JobState) -> None:
    """If the job has not just been seen to run, its epilog may be late: ask Slurm when it ended."""
    known = node.confirmation(job)
    if not job.running or known.ended or now_s() - known.time_s <= LATE_S:
        return
    if (second := end_time(node.config.squeue, job.request, node.timeout_s / 4)) is not None:
        # Slurm gives whole seconds. After a cancel, the job's processes outlast that time.
        ended_s = max(second + 0.5 - job.offset_s(), node.confirmation(job).time_s)
        if ended_s < now_s() + 1:  # or else it is the time limit of the next attempt
            with suppress(OSError):
                node.confirm(job, ended_s, ended=True)


def last_readings(node: Node, job: JobState, time_s: float) -> list[BoardReadings]:
    """Read the job's boards, no sooner than `time_s`."""

    def read() -> list[BoardReadings]:
        backend = open_backend(job.simulate)
        sleep(time_s - now_s())
        return read_once(backend, [gpu.uuid for gpu in job.gpus])

    return ask_driver(read, node.timeout_s)


def give_up_boards(
    node: Node, name: str, readings: list[BoardReadings], problem: Notice | None = None
) -> tuple[JobState | None, Handover | None]:
    """End a job. Return it, and its last handover in case a full disk could not take that."""
    handover = None
    with node.lock():
        if (job := node.load(name)) is None:
            return None, None
        job.hook = Process.own()
        if job.end_s is None and job.boot != boot_id():
            abandon(node, job, CutShort.NODE_RESTARTED())
        elif job.end_s is None:
            if problem or not (job.gpus or job.warnings):
                node.warn(job, problem or JobWarning.PROLOG_UNFINISHED())
            host = [read_host(job.simulate)] if job.has_node else []
            handover = Handover(now_s(), readings + host)
            end(node, job, handover)
            restore_limits(node, job, readings)
    return job, handover
