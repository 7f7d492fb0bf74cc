"""The measuring program's handle on its sampler. It makes no NVML call.

All of a process's measurements share one sampler: see `shared_sampler`.
"""

import itertools
import math
import os
import shutil
import signal
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ..devices.backends import simulation_setting
from ..errors import GpuEnergyError
from ..system.clock import now_s, sleep
from ..system.platforms import at_fork, is_disabled, require_measurable
from ..system.processes import Helper, launch
from ..system.threads import Cleanup, ProcessLock
from .index import SamplingStatus, SpoolIndex
from .messages import Await, Close, Command, Incident, Needs, Open, Wake, encode_line
from .spool import (
    COMMANDS,
    CROWDED_S,
    claim_directory,
    make_directory,
    mark_directory,
    sweep_directories,
)

START_TIMEOUT_S = 20.0
SETTLE_TIMEOUT_S = 5.0
CHECK_S = 0.2
"""How often `Sampler.check` runs."""
MOST_COMMAND_BYTES = 500_000
_SHORT_TIMEOUT_S = 0.5
"""The wait for a sampler that did not answer the last time, or whose disk is full."""
_REPAIR_TIMEOUT_S = 1.0
"""Twice the time that a sampler may take to notice that its files were removed."""
_END_TIMEOUT_S = 1.0
_POLL_S = 0.002
_MOST_STARTS_A_MINUTE = 30
"""A sampler that fails at every start must not keep a core busy."""
_AWAKE_S = 5.0
"""A sampler rests only after a longer time than this with no window."""
_SWEEP_S = 10.0
_RETRY_S = 60.0
"""A failed start is remembered this long, so that the next cell need not wait for it again."""


class Sampler:
    """A running sampler. It ends, and its files are removed, with this object or this process.

    If the sampler's process dies, a new one carries on in the same directory.
    """

    def __init__(self, simulate: str) -> None:
        self.simulate = simulate
        self.regular_tasks: set[Callable[[], None]] = set()
        """What else each `check` calls, so that other modules need no thread of their own."""
        self.files_lost_s = -math.inf
        """When readings were last found to be gone for good."""
        self._keys, self._lock, self._pid = itertools.count(), ProcessLock(), os.getpid()
        self._opened_s = -math.inf
        """When the last window opened."""
        self._responsive = True
        """False from a wait that timed out until one that does not."""
        self._must_resend = False
        self._starts_s: deque[float] = deque(maxlen=_MOST_STARTS_A_MINUTE)
        self._current: list[Helper] = []
        """The process, in a list that the cleanup shares."""
        try:
            self.index = SpoolIndex(directory := make_directory())
            self.close = Cleanup(self, partial(_end, self._current, directory, self._lock))
            try:
                self._current.append(self.launch_process())
            except BaseException:
                self.close()
                raise
        except OSError as error:
            raise GpuEnergyError(f"The sampler could not start: {error}") from None
        sweep_directories()  # while the sampler starts, so that it costs no time
        self._swept_s = now_s()

    def launch_process(self) -> Helper:
        """Start a sampler process. Tests override this and `start_checking`."""
        arguments = self.index.directory, str(self._pid), self.simulate
        with launch(f"{__package__}.process", *arguments) as (process, _pipes):
            return process

    def start_checking(self) -> None:
        """Have `check` called regularly from now on, whatever the program does."""
        thread = threading.Thread(target=_keep_checking, args=[weakref.ref(self)], daemon=True)
        thread.name = "gpuenergy-sampler-check"
        # The thread inherits the mask, so the program's signals never go to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            with suppress(RuntimeError):  # an exit handler may start no thread
                thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def process(self) -> Helper:
        return self._current[0]

    @property
    def alive(self) -> bool:
        return self.process.running

    @property
    def _used(self) -> bool:
        return self._opened_s > -math.inf

    def make_usable(self) -> bool:
        """Repair the sampler if need be, and return whether a new measurement can rely on it."""
        if self._responsive and self.alive and (self.index.intact or not self.index.ready):
            return True
        if not (self._responsive and self._used and self.close.pending):
            return False
        self._repair()
        return self._wait_for(lambda: self.alive and self.index.intact, _REPAIR_TIMEOUT_S)

    def check(self) -> None:
        """Read the sampler's events before it drops them, and replace it if it has died."""
        for task in self.regular_tasks.copy():
            task()
        self.index.refresh()
        self._repair()
        if self._opened_s > self._swept_s and now_s() > self._swept_s + _SWEEP_S:
            self._swept_s = now_s()
            sweep_directories()

    def _repair(self) -> None:
        """Start a new process if there is none, and repeat the commands that it may have missed."""
        with self._lock(), suppress(OSError):
            if not self.close.pending or os.getpid() != self._pid:
                return
            if self.process.ended:
                self._replace_process()
            elif not self.alive:
                self.process.wake()  # this continues a process that was stopped
            if self._must_resend:
                self._must_resend = False
                self._send(*self._unfinished_commands())

    def _replace_process(self) -> None:
        directory, starts_s = self.index.directory, self._starts_s
        if len(starts_s) == starts_s.maxlen and now_s() < starts_s[0] + 60:
            return
        starts_s.append(now_s())
        if not self.index.intact:
            self.files_lost_s = now_s()
        claim_directory(directory)
        mark_directory(directory)
        self.index.refresh()
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(directory, COMMANDS))
        self._must_resend = True
        self._current[0] = self.launch_process()
        self._send(Incident(now_s(), "replaced"))

    def _unfinished_commands(self) -> list[Command]:
        return [
            replace(command, owners=window.owners) if isinstance(command, Open) else command
            for window in self.index.unsettled()
            for command in window.commands
        ]

    def _wait_for(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Read events until a condition holds or the time is up, and return whether it holds."""
        deadline_s = now_s() + timeout_s
        while True:
            late = now_s() > deadline_s
            self.index.refresh()
            if (holds := condition()) or late:
                return holds
            sleep(_POLL_S)

    def wait_until_ready(self) -> None:
        """Wait for the sampler's hello, or raise an error that says why none came."""
        index = self.index
        if index.ready:
            return
        if not self._wait_for(lambda: index.ready or not self.alive, START_TIMEOUT_S):
            raise GpuEnergyError(
                f"The NVIDIA driver did not answer in {START_TIMEOUT_S:g} s. Try `nvidia-smi`."
            )
        index.refresh()
        if index.incidents and not index.ready:
            raise GpuEnergyError(index.incidents[-1].message)
        if not index.ready:
            raise GpuEnergyError(
                "The sampler ended at its start. Check that `gpuenergy devices` works and that "
                f"{tempfile.gettempdir()} has room."
            )

    def wake(self) -> None:
        """Have a resting sampler open the driver again, so that no window has to wait for that."""
        if now_s() > self._opened_s + _AWAKE_S:
            self.index.refresh()
        if self.index.hello.resting:
            self._send(Wake())
            timeout_s = _SHORT_TIMEOUT_S if self.out_of_room() else SETTLE_TIMEOUT_S
            self._wait_for(lambda: not (self.index.hello.resting and self.alive), timeout_s)

    def new_window(self) -> SamplingStatus:
        """Return a window that is not open yet. Closing it unopened, or twice, does no harm."""
        return self.index.follow(next(self._keys))

    def open_window(self, window: SamplingStatus, needs: Needs, *, chosen: bool = True) -> None:
        """Start reading the GPUs in `needs`. Unless `chosen`, only those that we use matter."""
        start_s, sources = now_s(), self.index.hello.sources
        # A buffer keeps what the sampler would miss by hearing of the window late.
        can_wait = all(not own and "buffer" in sources[uuid][:1] for uuid, own in needs.items())
        window.urgent = not (can_wait and start_s < self._opened_s + CROWDED_S)
        self._send_for(window, Open(window.key, start_s, needs, chosen), wake=window.urgent)
        if not self._used:
            self.start_checking()
        self._opened_s = start_s

    def close_window(
        self, window: SamplingStatus, end_s: float, settle_s: float, shown_s: float | None = None
    ) -> None:
        self._send_for(window, Close(window.key, end_s, settle_s, shown_s), wake=window.urgent)

    def read_once(self, needs: Needs) -> None:
        """Have these GPUs read now, and wait for that."""
        window, time_s = self.new_window(), now_s()
        self._send_for(window, Open(window.key, time_s, needs), Close(window.key, time_s, time_s))
        self.wait_until_settled(window, time_s)

    def wait_until_settled(self, window: SamplingStatus, settle_s: float) -> None:
        """Wait for the last readings of a closed window, unless the sampler cannot give them."""
        self._send_for(window, Await(window.key))
        sleep(settle_s - now_s())
        deadline_s = now_s() + (SETTLE_TIMEOUT_S if self._responsive else _SHORT_TIMEOUT_S)
        while True:
            self._repair()
            hopeless = not self.alive or self.out_of_room()
            done = self._wait_for(lambda: window.settled and self.index.intact, _SHORT_TIMEOUT_S)
            if done or hopeless or now_s() > deadline_s:
                self._responsive = window.settled
                return

    def _send_for(self, window: SamplingStatus, *commands: Command, wake: bool = True) -> None:
        window.commands += commands
        self._send(*commands, wake=wake)

    def _send(self, *commands: Command, wake: bool = True) -> None:
        """Send all the commands or none. Writing to a file never waits for the sampler."""
        # The first newline ends any line that a full disk cut short.
        line = b"\n" + encode_line(commands)
        path = f"{self.index.directory}/{COMMANDS}"
        with self._lock():
            try:
                with open(path, "ab", buffering=0) as file:
                    earlier_bytes = file.tell()
                    # A new file means that the last was removed, perhaps before it was read.
                    self._must_resend |= self._used and not earlier_bytes
                    self._must_resend |= file.write(line) < len(line)
                    if earlier_bytes + len(line) > MOST_COMMAND_BYTES:
                        os.unlink(path)  # the sampler has it open, and reads it to its end
            except OSError:
                self._must_resend = True
        if wake:
            self.process.wake()

    def out_of_room(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self.index.directory).free < 1 << 16
        return False


def _keep_checking(reference: "weakref.ref[Sampler]") -> None:
    while True:
        time.sleep(CHECK_S)
        if (sampler := reference()) is None or not sampler.close.pending:
            return
        with suppress(OSError):  # such as too many open files, which may pass
            sampler.check()
        del sampler  # or it would never be dropped


def _end(processes: Sequence[Helper], directory: str, lock: ProcessLock) -> None:
    with lock():
        # The process goes first, or it would restore the files.
        for process in processes:
            process.kill()
            process.wake_until_ended(_END_TIMEOUT_S)
        shutil.rmtree(directory, ignore_errors=True)


_sampler: Sampler | None = None
_failures: dict[str, tuple[str, float]] = {}
"""By simulation setting, why the last start failed, and when."""
_launching = ProcessLock()


def launch_sampler() -> Sampler:
    """Return this process's sampler. It is started if need be, but not waited for."""
    global _sampler
    if is_disabled():
        raise GpuEnergyError("GPUENERGY_DISABLE is set.")
    require_measurable()
    setting = simulation_setting()
    with _launching():
        message, failed_s = _failures.get(setting, ("", -math.inf))
        if now_s() < failed_s + _RETRY_S:
            raise GpuEnergyError(message)
        sampler = _sampler
        if sampler is None or sampler.simulate != setting or not sampler.make_usable():
            sampler = _sampler = Sampler(setting)
        return sampler


def shared_sampler() -> Sampler:
    """Return this process's sampler, ready for use."""
    global _sampler
    sampler = launch_sampler()
    try:
        sampler.wait_until_ready()
    except GpuEnergyError as error:
        _failures[sampler.simulate] = str(error), now_s()
        _sampler = None
        sampler.close()
        raise
    return sampler


def forget_sampler() -> None:
    """Let go of the sampler, so that the next measurement starts another."""
    global _sampler
    _sampler = None
    _failures.clear()


at_fork(after_in_child=forget_sampler)
