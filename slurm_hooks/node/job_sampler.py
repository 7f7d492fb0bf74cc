"""A job's sampler: it reads the job's boards, keeps the files small, and ends by itself.

A sampler may run for weeks, during which the package may be upgraded or removed. So everything
that it will ever need is imported here, at its start.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from gpuenergy_magic.devices.backends import open_backend, open_cpu_meter
from gpuenergy_magic.devices.meter import GuardedMeter, Meter
from gpuenergy_magic.devices.rapl import CpuMeter
from gpuenergy_magic.notices import Notice
from gpuenergy_magic.sensors.profile_store import choose_profile
from gpuenergy_magic.system.clock import now_s, wall_s

from ..records.job_warnings import CutShort
from ..site.job_request import job_states
from ..site.slurm_conf import GresLayout, SlurmConf
from . import processes
from .board_sharing import abandon, begin, divide_again, identify
from .closing import close, close_without_state, follow_notes, reason_to_abandon, sweep
from .delivery import WriterProcess, deliver
from .hook_log import describe
from .hooks import SENSOR_LAG_S, find_end, give_up_boards, last_readings
from .job_limits import put_back
from .job_totals import JobTotals
from .job_watch import ContextWatch, StepWatch
from .own_cgroup import leave_service
from .readings import FOLD_LAG_S, HOST, HOST_INTERVAL_S, PACE, append_samples
from .state import Node, locked
from .state_files import PROVISIONAL, BoardReadings, JobState, PendingRecord, write_state

_FOLD_EVERY_S = 60.0
# The time between provisional records. Making one costs as much as 7 s of sampling.
_SHORTEST_PUBLISH_S = 5.0
_LONGEST_PUBLISH_S = 30.0
_CHECK_EVERY_S = 5.0
_RETRY_S = 5.0
_FIRST_ASK_S = 2.0
"""How long after the job's start, or its step's end, Slurm is asked about the job."""
_LONGEST_ASK_S = 300.0
_BUFFER_LAG_S = 0.05
"""By then the buffer has the job's last work: its samples are 20 ms apart, and lag by 17 ms."""
_COUNTER_PROBES = 4
"""How often a job tests what an unknown card's counter sees. Each time costs 30 ms of CPU."""
_MOST_LOGGED_PROBLEMS = 20
_SIGNALS = (processes.FINISH, processes.DO_EPILOG)


def main(config_path: str, node_name: str, name: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    node = Node(config_path, node_name)
    try:
        if job := node.load(name):
            sampler, received = JobSampler(node, job), None
            threading.Thread(target=_exit_with_job, args=(node, job), daemon=True).start()
            while (due_s := sampler.step(received)) < math.inf:
                info = signal.sigtimedwait(_SIGNALS, max(due_s - now_s(), 0))
                received = info.si_signo if info else None
    except Exception as error:
        node.log(f"The sampler of job {name} failed. {describe(error)}")
    os._exit(0)


def _exit_with_job(node: Node, job: JobState) -> None:
    """Leave slurmd's cgroup. Exit once the job's folder has gone, even if the main thread hangs."""
    deadline_s = time.monotonic() + node.config.max_job_days * 86400 + _FOLD_EVERY_S
    if node.config.leave_cgroup:
        try:
            leave_service(job.request.job_id)
        except Exception as error:
            node.log(f"job {job.request.job_id}: sampler: {describe(error)}")
    while node.folder(job).exists() and time.monotonic() < deadline_s:
        time.sleep(_CHECK_EVERY_S)
    time.sleep(_CHECK_EVERY_S + node.config.time_limit_s)  # a record may still be on its way
    os._exit(0)


class JobSampler:
    """Reads a job's boards, and runs tasks in between. A task returns the time to its next run."""

    def __init__(self, node: Node, job: JobState) -> None:
        self._node, self._job, self._folder = node, job, node.folder(job)
        self._meters: list[tuple[GuardedMeter | CpuMeter, BoardReadings]] = []
        self._writer: WriterProcess | None = None
        self._logged: set[str] = set()
        self._layout = GresLayout(SlurmConf(job.request.slurm_conf), node.name)
        self._steps = StepWatch(node, self._layout.spool_dir)
        self._contexts: list[ContextWatch] = []
        self._unlisted = False
        """Slurm did not list the job when it was last asked."""
        self._seems_over = self._done = False
        time_s = now_s()
        self._due_s: dict[Callable[[], float], float] = {
            self._open_meters: time_s,
            self._publish: time_s + PACE.drain_s / 2,
            self._fold: time_s + _FOLD_EVERY_S,
            self._check_job: time_s + _CHECK_EVERY_S,
            self._ask_slurm: time_s + _FIRST_ASK_S,
            self._watch: time_s,
        }

    def step(self, received_signal: int | None = None) -> float:
        """Act on a signal, and do what is due. Return when to call again, or infinity when done."""
        if received_signal == processes.DO_EPILOG:
            self._do_epilog()
        elif received_signal == processes.FINISH or self._job.end_s is not None:
            self._close_job()
        if self._done:
            return math.inf
        # Tasks wait for the next reading, so they cost no wake-up of their own.
        due_s = self._read()
        for task, task_s in self._due_s.items():
            if now_s() >= task_s and not self._done:
                self._due_s[task] = now_s() + self._run(task)
                due_s = self._read()
        return math.inf if self._done else due_s

    def _run(self, task: Callable[[], float]) -> float:
        try:
            return task()
        except Exception as error:
            self._log_once(describe(error))
            return _RETRY_S

    def _log_once(self, problem: str) -> None:
        if problem not in self._logged and len(self._logged) < _MOST_LOGGED_PROBLEMS:
            self._logged.add(problem)
            if self._folder.exists():
                self._node.log(f"job {self._job.request.job_id}: sampler: {problem}")

    def _open_meters(self) -> float:
        """Open the meters. First begin the job, if the driver was too slow for the prolog."""
        if self._job.driver_version is None:
            arrival = identify(self._node, self._job)
            self._job = begin(self._node, self._job.name, arrival) or self._job
        backend, gpus = open_backend(self._job.simulate), self._job.gpus
        for gpu in gpus:
            meter = GuardedMeter(Meter(backend, gpu.uuid, PACE), alone=len(gpus) == 1)
            if choose_profile(gpu.name, "buffer", None).counter_tick_s is None:
                meter.meter.probe_counter(_COUNTER_PROBES)
            self._meters.append((meter, BoardReadings(gpu.uuid)))
            if gpu.mig or self._job.request.partial or self._layout.divisible is not False:
                self._contexts.append(ContextWatch(self._node, gpu, meter, self._job.start_s))
        if self._job.has_node:
            cpus = open_cpu_meter(self._job.simulate, HOST_INTERVAL_S)
            self._meters.append((cpus, BoardReadings(HOST)))
        return math.inf

    def _read(self, *, write_all: bool = False) -> float:
        """Take the readings that are due, write them, and return when more are due."""
        due_s, ready = now_s() + PACE.drain_s + 0.01, []
        for meter, readings in self._meters:
            due_s = min(due_s, meter.step(readings))
            # Polled power waits for the next status, so that there is one write a second.
            urgent = readings.statuses or readings.losses or readings.zones
            if urgent or (write_all and any(readings.streams)):
                ready.append(readings)
        if ready:
            try:
                append_samples(self._folder, ready)
            except OSError as error:
                self._log_once(str(error))
        for readings in ready:
            for stream in readings.streams:
                stream.clear()
        return due_s

    def _publish(self) -> float:
        """Write the provisional record, and say that this sampler can do the epilog's work."""
        self.stop_writer()
        self._node.reload_config()
        if self._seems_over or self._node.confirmation(self._job).ended:
            return _SHORTEST_PUBLISH_S  # what the board uses now may be another job's
        record = JobTotals(self._node, self._job).record()
        with suppress(OSError):  # the copy in the accounting directory matters more
            write_state(PROVISIONAL.path(self._folder), PendingRecord(record))
            if self._meters:
                write_state(self._folder / processes.READY_NAME, processes.own_pid())
        # The child keeps the lock, so this record can never arrive after the final one.
        with suppress(TimeoutError), locked(self._node.pending, 0.05):
            if self._node.load_unended(self._job.name):
                tasks = [lambda accounting: accounting.publish_running(record)]
                self._writer = WriterProcess(self._node.config, tasks)
        age_s = now_s() - self._job.start_s
        return min(max(3 * age_s, _SHORTEST_PUBLISH_S), _LONGEST_PUBLISH_S)

    def stop_writer(self) -> None:
        """End the child that writes the provisional record, which may be stuck."""
        writer, self._writer = self._writer, None
        if writer and (problem := writer.finish(0.05).problem):
            self._log_once(f"The running job could not be shown. {problem}")

    def _fold(self) -> float:
        """Move older readings into the running totals, so that the job's files stay small."""
        if not (self._steps.has_step or self._seems_over):
            # A total cannot be taken back, so first learn whether the job has ended.
            self._due_s[self._ask_slurm] = now_s() + self._ask_slurm()
        with locked(self._folder, 0.0):
            if (job := self._node.load_unended(self._job.name)) and job.gpus:
                totals = JobTotals(self._node, job)
                totals.fold(now_s() - FOLD_LAG_S)
                if any(board.share is None for board in totals.boards):
                    divide_again(self._node)
        return _FOLD_EVERY_S

    def _check_job(self) -> float:
        """Close the job if its epilog was killed, or will never come."""
        follow_notes(self._node, str(self._job.request.job_id))
        job = self._node.load(self._job.name)
        if job is None:
            self._done = True
            if any(gpu.job_limit_w for gpu in self._job.gpus):
                node = Node(self._node.config_path, self._node.name)  # this makes its folders again
                with node.lock():
                    self._job.end_s = now_s()
                    put_back(node, self._job)
        elif job.end_s is None and (reason := reason_to_abandon(self._node, job)):
            self._close_job(reason)
        elif job.end_s is not None and not job.hook.alive:
            self._close_job()
        return _CHECK_EVERY_S

    def _watch(self) -> float:
        """Follow the job's steps, and the processes on the boards that it may share."""
        had_step = self._steps.has_step
        self._steps.look(self._job)
        if had_step and not self._steps.has_step:
            self._due_s[self._ask_slurm] = now_s() + _FIRST_ASK_S  # by then most epilogs have come
        for contexts in self._contexts:
            contexts.look()
        return PACE.drain_s / 2  # that is, after each reading

    def _ask_slurm(self) -> float:
        """Learn whether the job still runs, and close it if Slurm twice does not list it."""
        request, time_s = self._job.request, now_s()
        if not self._unlisted and self._steps.find_step(self._job):
            self._seems_over = False
            return _LONGEST_ASK_S
        states = job_states(self._node.config.squeue, request, PACE.drain_s)
        unlisted = states is not None and request.job_id not in states
        if states is not None:
            self._seems_over = unlisted or states[request.job_id] == "COMPLETING"
        if unlisted and self._unlisted:
            self._close_job(CutShort.NO_EPILOG())
        elif states and not self._seems_over:
            self._node.confirm(self._job, time_s)
        elif self._seems_over and not unlisted:
            find_end(self._node, self._job)
        if self._contexts and (known := self._node.confirmation(self._job)).ended:
            divide_again(self._node, known.time_s)  # its neighbours pay from now on
        self._unlisted = unlisted
        if unlisted:
            return _RETRY_S
        # Ask about a young job more often, so that most of its time is confirmed.
        return min(max(time_s - self._job.start_s, _RETRY_S), _LONGEST_ASK_S)

    def _do_epilog(self) -> None:
        """Do the work of the epilog that is waiting. If anything is unusual, decline instead."""
        node, request = self._node, self._job.request
        buffered = all(r.source == "buffer" for _, r in self._meters if r.uuid != HOST)
        ready_s = now_s() + (_BUFFER_LAG_S if buffered else SENSOR_LAG_S)
        # While this process waited for a board that hangs, nobody would poll the other boards.
        stuck = any(isinstance(meter, GuardedMeter) and meter.stuck for meter, _ in self._meters)
        try:
            node.reload_config()
            self.stop_writer()
            # After a requeue, only the epilog itself can tell which attempt it belongs to.
            readings = [] if request.attempt or stuck else last_readings(node, self._job, ready_s)
        except Exception:  # the epilog will meet the same error, and report it
            readings = []
        if not readings:
            (self._folder / processes.READY_NAME).unlink(missing_ok=True)  # this declines
            return
        self._read(write_all=True)
        find_end(node, self._job)
        job, handover = give_up_boards(node, self._job.name, readings)
        self._done = True
        if job is not None:
            close(node, job, handover)
        else:
            close_without_state(node, request, wall_s())
        sweep(node, request.cluster, node.timeout_s)

    def _close_job(self, reason: Notice | None = None) -> None:
        """Make and deliver the job's record. A job with no end yet is abandoned, for `reason`."""
        self._read(write_all=True)
        with self._node.lock():
            job = self._node.load(self._job.name)
            if job is not None and job.end_s is None:
                self._steps.look(job)
                abandon(self._node, job, reason or CutShort.SAMPLER_STOPPED())
            if job is not None and not job.hook.alive:  # a live epilog has tried already
                put_back(self._node, job)
        self._done = True
        self.stop_writer()
        if job is not None:
            self._node.reload_config()
            close(self._node, job)
            deliver(self._node, job.request.cluster, self._node.timeout_s)
