"""A site whose hooks and samplers run in this process, by a fake clock. Waiting takes no time."""

import io
import itertools
import math
import os
import subprocess
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

from gpuenergy_magic.system.clock import now_s, sleep, wall_s
from gpuenergy_magic.system.files import lock
from slurm_hooks.admin import check as checking
from slurm_hooks.cli import main
from slurm_hooks.node import processes, state
from slurm_hooks.node.job_sampler import JobSampler
from slurm_hooks.node.script_entry import run_hook
from slurm_hooks.node.state import Node
from tests.fake_time import FakeClock, use_clock
from tests.slurm_hooks.rig import Rig

_UNUSED_PID = 1 << 23  # above any that Linux gives out
_PYTHON_START_S = 0.1


class PretendProcesses:
    """Hooks, samplers and slurmstepds with pretend ids, which can see and signal each other."""

    def __init__(self, clock):
        self.clock, self.samplers = clock, {}
        self.steps = {}
        """The id of each job's slurmstepd."""
        self.step_name = "batch"
        self.signals = []
        """Every signal that was sent."""
        self._hooks, self._own_pid, self._new_pids = {}, 0, itertools.count(_UNUSED_PID)

    def new_pid(self):
        return next(self._new_pids)

    @contextmanager
    def acting_as(self, pid):
        earlier, self._own_pid = self._own_pid, pid
        try:
            yield
        finally:
            self._own_pid = earlier

    @contextmanager
    def hook(self, *arguments):
        """Have a hook with this command line run during the block."""
        self._hooks[pid := self.new_pid()] = arguments
        try:
            with self.acting_as(pid):
                yield
        finally:
            del self._hooks[pid]

    def _command_lines(self):
        samplers = {pid: ("python", *one.arguments) for pid, one in self.samplers.items()}
        steps = {pid: (f"slurmstepd: [{job}.{self.step_name}]",) for job, pid in self.steps.items()}
        return self._hooks | samplers | steps

    def own_pid(self):
        return self._own_pid

    def pids(self):
        return list(self._command_lines())

    def birth(self, pid):
        return "pretend" if pid in self._command_lines() else ""

    def command_line(self, pid):
        return b"".join(os.fsencode(word) + b"\0" for word in self._command_lines().get(pid, ()))

    def send_signal(self, pid, number):
        self.signals.append(number)
        self.samplers[abs(pid)].receive(number)

    def start(self, module, *arguments):
        sampler = _PretendSampler(self, self.new_pid(), arguments)
        self.samplers[sampler.pid] = sampler
        self.clock.workers.add(sampler)
        return sampler.pid

    def lock(self, descriptor, timeout_s):
        self.clock.time_s += 0.001  # as on a real node, a handover comes just after its readings
        lock(descriptor, timeout_s=timeout_s)


class _PretendSampler:
    """A `JobSampler` that the fake clock wakes when it is due or has been signalled."""

    def __init__(self, host, pid, arguments):
        self.pid, self.arguments, self._host = pid, arguments, host
        config_path, node_name, job_name = arguments
        self._node = Node(config_path, node_name)
        self._sampler = JobSampler(self._node, self._node.load(job_name))
        self._due_s, self._signal = now_s() + _PYTHON_START_S, None

    def receive(self, number):
        if number == processes.KILL:
            self._end()
        else:
            self._due_s, self._signal = now_s(), number

    def step(self):
        if now_s() >= self._due_s:
            received, self._signal = self._signal, None
            with self._host.acting_as(self.pid):
                self._due_s = self._sampler.step(received)
            self._wait_for_writer()
            if self._due_s == math.inf:
                self._end()
        return self._due_s

    def _wait_for_writer(self):
        """The child that writes the provisional record takes real time, and holds this lock."""
        descriptor = os.open(self._node.pending, os.O_RDONLY)
        lock(descriptor, timeout_s=30)
        os.close(descriptor)

    def _end(self):
        self._due_s = math.inf
        del self._host.samplers[self.pid]
        self._sampler.stop_writer()


class FastRig(Rig):
    """Its hooks enter Python where the shell script does, and must not fail.

    A job's slurmstepd is in `steps` from its prolog until its epilog.
    """

    def __init__(self, cards=(), *options, clock=None, **settings):
        self.clock = clock or FakeClock()
        self.host = PretendProcesses(self.clock)
        self.steps, self._stack = self.host.steps, ExitStack()
        self._stack.callback(os.umask, os.umask(0o022))  # `install` sets it
        super().__init__(cards, *options, **settings)
        self._stack.enter_context(use_clock(self.clock))
        for name in ("own_pid", "pids", "birth", "command_line", "send_signal", "start"):
            self._stack.enter_context(patch.object(processes, name, getattr(self.host, name)))
        self._stack.enter_context(patch.multiple(processes, now_s=now_s, sleep=sleep))
        self._stack.enter_context(patch.object(state, "lock", self.host.lock))

    def __exit__(self, *_):
        with self._stack:
            super().__exit__()

    def cli(self, *arguments, env=None):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        status = 0
        with patch.dict(os.environ, env or {}), redirect_stdout(out), redirect_stderr(err):
            try:
                main(list(map(str, arguments)), prog_name="gpuenergy-slurm")
            except SystemExit as error:
                status = error.code
        texts = (stream.buffer.getvalue().decode() for stream in (out, err))
        return subprocess.CompletedProcess(arguments, status, *texts)

    def check(self, *arguments):
        """It leaves out the check of the hooks' code, which takes a second."""
        with patch.object(checking, "_hooks", lambda *_: iter(())):
            return super().check(*arguments)

    def run(self, hook, job, *arguments, **more):
        self.steps.pop(job, None)
        variables = self.environment(job, *arguments, **more)
        node = variables["SLURMD_NODENAME"]
        note = self.state / f"epilog.{job}.{node}"
        words = (str(self.state), str(self.config), hook, node, str(job))
        with patch.dict(os.environ, variables), self.host.hook(*words):
            if hook == "epilog" and self.state.exists():
                self.write_note(note, variables)
            sleep(_PYTHON_START_S)
            assert run_hook(*words) == 0, self.log()
        if hook == "prolog":
            self.steps[job] = self.host.new_pid()
        else:
            note.unlink(missing_ok=True)
        return ""

    def write_note(self, path, variables):
        """Leave an epilog's note, as its script does before it starts Python."""
        path.write_bytes(os.fsencode("".join(f"{k}={v}\0" for k, v in variables.items())))
        self.date(path)

    def flush(self):
        assert self.cli("flush", self.hooks).returncode == 0

    def samplers(self):
        return list(self.host.samplers)

    def kill_samplers(self):
        for sampler in list(self.host.samplers.values()):
            sampler.receive(processes.KILL)

    def fast_forward(self, job_id, duration_s, gpus="0", plan=None, watch=None):
        """Run a job, and return its record.

        `plan` is given the time of its start, and `watch` its folder once a second.
        """
        self.prolog(job_id, gpus)
        (folder,) = self.state.glob(f"n1/{job_id}.*")
        if plan:
            plan(now_s())
        for _ in range(duration_s - 1):
            sleep(1)
            if watch:
                watch(folder)
        sleep(0.85)  # the epilog takes the rest of a whole number of seconds
        self.epilog(job_id, gpus)
        return self.record(job_id)

    def date(self, path):
        """Give a file the fake clock's time."""
        os.utime(path, (wall_s(), wall_s()))
