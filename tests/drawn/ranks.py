"""The processes of a drawn program. Each is a real fork with a fake clock, and they keep in step.

Only one process acts at a time. The others then sleep until their clocks show the same time, so
none of them reads a moment of the simulated GPU before that moment's load is known.
"""

import gc
import os
import signal
import tempfile
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from multiprocessing import Pipe

import gpuenergy_magic as ge
from gpuenergy_magic.system import clock
from tests.fake_time import LocalFollower, LocalSampler

MAIN = "main"
UNIT, SECOND_UNIT = "tokens", "bytes"
HELPERS = {"sampler": LocalSampler, "follower": LocalFollower}
_PAUSE_S = 0.003
"""Before each action, so that no two happen at the same moment."""
_ANSWER_TIMEOUT_S = 120


def _fork(work):
    """Run a function in a child process, and return the child's id."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        if pid := os.fork():
            return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class _Actions:
    """What a rank can be asked to do. It runs inside the rank."""

    def __init__(self, fake_clock):
        self._clock, self._session = fake_clock, ge.Session()
        self._measurements, self._blocks, self._child = {}, {}, None

    def start(self, name, **options):
        self._enter(name, ge.measure(**options))

    def start_cell(self, name):
        self._enter(name, self._session.measure(name))

    def _enter(self, name, block):
        self._blocks[name] = ExitStack()
        self._measurements[name] = self._blocks[name].enter_context(block)

    def stop(self, name):
        self._blocks.pop(name).close()

    def read(self, name):
        return self._measurements[name].read()

    def result(self, name):
        """The measurement, with what its `read()` gives at the end."""
        measurement = self._measurements.pop(name)
        return measurement, measurement.read()

    def report(self):
        return self._session.report()

    def label(self, text):
        ge.label(text)

    def count(self, amount):
        ge.count(amount, UNIT)
        ge.count(4 * amount, SECOND_UNIT)

    def burn(self, duration_s, level, gpu, label=None):
        with ge.label(label) if label else nullcontext():
            ge.burn(duration_s, level, gpu=gpu)

    def count_in_worker(self, amount, depth=2):
        """Count half of an amount in a child, and half in that child's child."""

        def work():
            self.count(amount / 2)
            if depth > 1:
                self.count_in_worker(amount, depth - 1)

        assert os.waitpid(_fork(work), 0)[1] == 0

    def work_in_child(self, duration_s, gpu, amount, options):
        """Burn and count in a child, which measures that itself if there are `options`.

        Return the child's measurement or None, and the time of its count.
        """
        near_end, far_end = Pipe()

        def work():
            self._clock.workers.clear()  # the parent's helpers are not the child's
            with nullcontext() if options is None else ge.measure(**options) as measurement:
                ge.burn(duration_s, gpu=gpu)
                self.count(amount)
                counted_s = clock.now_s()
            far_end.send((measurement, counted_s))
            far_end.send(clock.now_s())
            near_end.close()
            with suppress(EOFError):
                far_end.recv()  # it keeps its context on the GPU until every rank has caught up

        self._child = _fork(work), near_end
        far_end.close()
        outcome = near_end.recv()
        self.sleep_until(near_end.recv())
        return outcome

    def end_child(self):
        pid, pipe = self._child
        pipe.close()
        os.waitpid(pid, 0)

    def kill_helper(self, kind):
        """Return whether there was one to kill."""
        helpers = self._helpers(kind)
        for helper in helpers:
            helper.kill()
        return bool(helpers)

    def sleep_until(self, time_s):
        clock.sleep(time_s - clock.now_s())

    def flush_logs(self):
        """Wait for the threads that write logs, which do not go by the fake clock."""
        for follower in self._helpers("follower"):
            follower.flush()

    def _helpers(self, kind):
        return [one for one in self._clock.workers if isinstance(one, HELPERS[kind])]


class Rank:
    """One process, seen from outside."""

    def __init__(self, fake_clock, time_s, folder):
        self._pipe, far_end = Pipe()

        def serve():
            self._pipe.close()
            gc.freeze()  # or each collection would copy the parent's memory
            fake_clock.time_s, tempfile.tempdir = time_s, str(folder)
            _serve(far_end, _Actions(fake_clock))

        self._pid = _fork(serve)
        far_end.close()

    def call(self, thread, action, *arguments, **options):
        """Return the action's value, and the rank's time after it."""
        self._pipe.send((thread, action, arguments, options))
        assert self._pipe.poll(_ANSWER_TIMEOUT_S), f"{action} hangs"
        value, time_s, failure = self._pipe.recv()
        assert not failure, failure
        return value, time_s

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._pipe.close()


def _serve(pipe, actions):
    threads = {}
    while True:
        thread, name, arguments, options = pipe.recv()
        action = getattr(actions, name)
        try:
            if thread == MAIN:
                value = action(*arguments, **options)
            else:
                executor = threads.setdefault(thread, ThreadPoolExecutor(1))
                value = executor.submit(action, *arguments, **options).result()
            actions.flush_logs()
            pipe.send((value, clock.now_s(), None))
        except Exception:
            pipe.send((None, clock.now_s(), traceback.format_exc()))


class Job:
    """Numbered ranks on one host. A rank is started at its first action, and again after a kill."""

    def __init__(self, fake_clock, folder):
        self._clock, self._folder, self._ranks = fake_clock, folder, {}
        self.time_s = self._first_s = fake_clock.now_s()
        self.began_s = self.time_s
        """When the latest action began."""
        self.script = []
        """What has been done, for the report of a failure."""

    def do(self, rank, thread, action, *arguments, **options):
        if rank not in self._ranks:
            self._ranks[rank] = Rank(self._clock, self.time_s, self._folder)
        self.sleep(_PAUSE_S)
        self.began_s = self.time_s
        shown = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items())]
        self.note(f"rank {rank}, {thread}: {action}({', '.join(shown)})")
        value, time_s = self._ranks[rank].call(thread, action, *arguments, **options)
        self.sleep(time_s - self.time_s)
        return value

    def sleep(self, duration_s):
        if duration_s > 0:
            self.time_s += duration_s
            for rank in self._ranks.values():
                rank.call(MAIN, "sleep_until", self.time_s)

    def kill(self, rank):
        self.note(f"rank {rank} is killed")
        self._ranks.pop(rank).kill()

    def note(self, text):
        self.script.append(f"{self.time_s - self._first_s:7.3f} s  {text}")

    def close(self):
        while self._ranks:
            self._ranks.popitem()[1].kill()
