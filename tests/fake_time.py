"""A clock that moves only when slept on, and a sampler that runs by it in this process."""

import math
import os
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

from gpuenergy_magic.devices.backends import open_backend, open_cpu_meter
from gpuenergy_magic.devices.hangs import DriverThread
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.follower import Follower
from gpuenergy_magic.recording import (
    edges,
    follower_link,
    follower_messages,
    ownership,
    shared_recording,
)
from gpuenergy_magic.recording.follower_link import FollowerLink
from gpuenergy_magic.sampler import client, process
from gpuenergy_magic.sampler.client import CHECK_S, Sampler
from gpuenergy_magic.sampler.scheduler import Scheduler
from gpuenergy_magic.sampler.spool import Spool
from gpuenergy_magic.system import clock as program_clock
from gpuenergy_magic.system.clock import Clock, now_s

_LEAST_STEP_S = 1e-6


class FakeClock(Clock):
    """While it is slept on, each of `workers` takes its steps when it asks to.

    A `DriverThread` that sleeps stands still, until the thread that waits for it has let that
    much time pass.
    """

    def __init__(self, start_s=1000.037, wall_offset_s=1.7e9):
        self.time_s, self.wall_offset_s = start_s, wall_offset_s
        self.workers = weakref.WeakSet()
        self.lock = threading.RLock()
        self.stepping = False
        self._naps = {}

    def now_s(self):
        return self.time_s

    def wall_s(self):
        return self.time_s + self.wall_offset_s

    def wait(self, done, timeout_s):
        until_s = self.time_s + timeout_s
        while done.acquire() and done in self._naps:
            wake_s, woken = self._naps[done]
            self.sleep(max(min(wake_s, until_s) - self.time_s, 0))
            if wake_s > until_s:
                done.release()
                return False
            del self._naps[done]
            woken.set()
        return True

    def sleep(self, duration_s):
        if isinstance(thread := threading.current_thread(), DriverThread):
            self._naps[thread.done] = (self.time_s + duration_s, woken := threading.Event())
            thread.done.release()
            woken.wait()
            return
        with self.lock:
            until_s = self.time_s + duration_s
            if not self.stepping:  # or else it is a worker that sleeps
                while (due_s := max(self.step(), self.time_s + _LEAST_STEP_S)) <= until_s:
                    self.time_s = due_s
            self.time_s = max(self.time_s, until_s)

    def step(self):
        """Let the workers do what is due, and return when the first has more to do."""
        self.stepping = True
        try:
            return min((worker.step() for worker in list(self.workers)), default=math.inf)
        finally:
            self.stepping = False


class LocalProcess:
    """Stands for the sampler's process: the real scheduler and files, stepped by a `FakeClock`."""

    pid = None

    def __init__(self, directory, simulate, clock):
        self._clock, self._commands = clock, process.CommandReader(directory)
        self._due_s, self._look_s = -math.inf, clock.now_s() + process.MAINTAIN_S
        self.spool, self.scheduler = Spool(directory, thin_here), None
        try:
            backend, cpus = open_backend(simulate), open_cpu_meter(simulate)
            self.scheduler = Scheduler(backend, cpus, self.spool, os.getpid())
        except GpuEnergyError as error:
            self._fail(error)

    @property
    def running(self):
        return self.scheduler is not None

    @property
    def ended(self):
        return self.scheduler is None

    def kill(self):
        self.spool = self.scheduler = None

    def _fail(self, error):
        self.spool.announce(process.failure(error))
        self.kill()

    def wake(self):
        with self._clock.lock:
            self._due_s = -math.inf
            if not self._clock.stepping:
                self._clock.step()

    def wake_until_ended(self, timeout_s):
        return self.ended

    def step(self):
        """As the process does, it sleeps until it is due or rung, and then reads its commands."""
        if self.ended:
            return math.inf
        now_s = self._clock.now_s()
        if now_s >= self._look_s:
            self._look_s = now_s + process.MAINTAIN_S
            if self.spool.used:
                self.spool.maintain()
        if now_s >= self._due_s:
            try:
                for command in self._commands.read():
                    self.scheduler.obey(command)
                self._due_s = self.scheduler.step()
            except Exception as error:
                self._fail(error)
        return min(self._due_s, self._look_s)


def thin_here(*arguments):
    from gpuenergy_magic.sampler.thinning import thin

    thin(*arguments)


class LocalSampler(Sampler):
    """The real client, with a `LocalProcess`, and a `FakeClock` in place of its checking thread."""

    def __init__(self, simulate, clock):
        self._clock, self._check_s = clock, math.inf
        super().__init__(simulate)
        clock.workers.add(self)

    def launch_process(self):
        return LocalProcess(self.index.directory, self.simulate, self._clock)

    def start_checking(self):
        self._check_s = self._clock.now_s() + CHECK_S

    def kill(self):
        """As SIGKILL: the files stay, and the next check replaces the process."""
        self.process.kill()

    def step(self):
        if self._clock.now_s() >= self._check_s:
            self._check_s = self._clock.now_s() + CHECK_S
            self.check()
        return min(self.process.step(), self._check_s)


class LocalFollower(FollowerLink):
    """The real link, messages and follower, with a `FakeClock` in place of thread and process."""

    def __init__(self):
        super().__init__()
        self.follower, self._killed, self._due_s = None, False, math.inf
        self._pid = os.getpid()

    def start(self):
        program_clock._clock.workers.add(self)

    def step(self):
        if os.getpid() != self._pid:  # a fork has a link of its own
            return math.inf
        if (time_s := now_s()) >= self._due_s:
            self._due_s = (
                super().step(time_s) if self._subscriptions or self._has_jobs else math.inf
            )
        return self._due_s

    def add(self, subscription):
        super().add(subscription)
        self._due_s = min(self._due_s, now_s() + 0.1)

    def exchange(self, jobs):
        if self._killed:
            self._killed = False
            raise ConnectionRefusedError
        self.follower = self.follower or Follower()
        jobs = follower_messages.decode(follower_messages.encode(jobs), follower_messages.Request)
        reply = self.follower.answer(jobs, now_s())
        return follower_messages.decode(follower_messages.encode(reply), follower_messages.Reply)

    def kill(self):
        """End the follower as SIGKILL would."""
        self.flush()
        self.follower, self._killed = None, True

    def flush(self):
        """Wait for the threads that write the logs, which do not go by the fake clock."""
        if self.follower is not None:
            self.follower.flush_logs()


def end_measurements():
    """Stop what was left open, and forget what one test's measurements leave for the next."""
    for left_open in ownership.open_recordings():
        left_open.stop()
    shared_recording.forget_pool()
    edges._edges.clear()


def use_clock(clock):
    """Have this process tell time by another clock, during a `with` block."""
    return mock.patch.object(program_clock, "_clock", clock)


def use_link(link):
    """Have new subscriptions use another link to a follower, during a `with` block."""
    return mock.patch.object(follower_link, "_link", link)


@contextmanager
def use_sampler(make):
    """Have measurements use another kind of sampler, during a `with` block."""
    client.forget_sampler()
    try:
        with mock.patch.object(client, "Sampler", make):
            yield
    finally:
        client.forget_sampler()


@contextmanager
def on_fake_time(fake):
    """This process tells time by a `FakeClock`, and needs no sampler or follower process."""
    fake.follower = LocalFollower()
    with use_clock(fake), use_sampler(partial(LocalSampler, clock=fake)), use_link(fake.follower):
        try:
            yield fake
        finally:
            end_measurements()
