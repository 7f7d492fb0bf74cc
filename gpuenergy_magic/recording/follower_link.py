"""The program's side of its one follower: a thread that hands over jobs and brings back answers.

The two talk through a socket that has no file, so a full or emptied `TMPDIR` cannot separate them.
The program keeps no descriptor between two exchanges.
"""

import itertools
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..devices.protocol import Pace
from ..sampler.client import Sampler
from ..system.clock import Clock, now_s, sleep
from ..system.platforms import at_fork
from ..system.processes import Helper, launch
from ..system.threads import ProcessLock, run_uninterruptible
from . import follower_messages
from .follower_messages import (
    DRAIN_TAKES_S,
    Answer,
    Fault,
    Job,
    Read,
    Reply,
    Request,
    SoFar,
    next_samples_s,
)

if TYPE_CHECKING:
    from .running_boards import RunningBoards

_ENTRY = f"{__name__.partition('.')[0]}.follower"
_FIRST_STEP_S = 0.1
"""A measurement that is over by then starts no follower."""
_LINGER_S = 3.0
"""The follower waits this long for the next measurement."""
_HUNG_S = 60.0
"""Long enough for a new follower to catch up with a week's readings."""
_EXCUSED_FAILURES = 2
"""This many in a row give no warning, since the next follower reads the same files."""
_LONGEST_RETRY_S = 30.0
_ASK_AGAIN_S = 0.1
"""If the sampler is late, the follower is asked again for this long."""
_LATE_S = 1.0
"""With no answer for this long, `so_far` sleeps briefly to let the link's thread run."""
_YIELD_S = 0.05
_POLL_S = 0.002
_SILENT_S = 2.0
"""With no answer for this long, the figures are incomplete."""

_numbers = itertools.count()


class Subscription:
    """One job for the follower, until `close`.

    After each batch of samples, the link's thread calls `ask` for the current job, and then `hear`
    with the answer, if there is one. `ask` returns None while there is nothing to do.
    """

    def __init__(
        self, ask: Callable[[], Job | None], hear: Callable[[Any], object] = lambda _: None
    ) -> None:
        self.number, self.ask, self._hear = next(_numbers), ask, hear
        self.fault: str | None = None
        """The first thing that went wrong with it."""
        self.healthy = True
        """False from when the follower fails or is found dead, until its next good answer."""
        self._link = _link
        self._link.add(self)

    def close(self) -> None:
        self._link.remove(self)

    def receive(self, answer: Answer, asked_s: float) -> bool:
        """Pass on the follower's answer. Return True if the sampler had nothing new yet."""
        self.healthy = not isinstance(answer, Fault)
        if isinstance(answer, Fault):
            self.fault = self.fault or answer.problem
        self._hear(answer)
        return False


class ReadSubscription(Subscription):
    """A subscription to the figures so far. Until the follower answers, it computes them itself."""

    def __init__(
        self,
        sampler: Sampler,
        ask: Callable[[], Read | None],
        hear: Callable[[Any], object] = lambda _: None,
    ) -> None:
        self._sampler = sampler
        self._latest = SoFar(0.0, {}, {}, complete=False)
        self._highest_j: dict[str, float] = {}
        self._follower_answered = False
        self._own_totals: RunningBoards | None = None
        self._latest_s = self._yielded_s = -math.inf
        super().__init__(ask, hear)

    def receive(self, answer: Answer, asked_s: float) -> bool:
        earlier_s = self._latest.duration_s
        self._keep(answer, asked_s)
        if not isinstance(answer, SoFar):
            return False
        self._follower_answered, self._own_totals = True, None
        # A server with no open request asks about no GPU, and so never hears anything new.
        return answer.duration_s == earlier_s and bool(answer.energies_j)

    def _keep(self, answer: Answer, asked_s: float) -> None:
        if isinstance(answer, SoFar):
            # A provisional figure may be a little too high. No GPU's energy falls for that.
            for uuid, energy_j in answer.energies_j.items():
                if not math.isnan(energy_j):
                    highest_j = max(energy_j, self._highest_j.get(uuid, 0.0))
                    answer.energies_j[uuid] = self._highest_j[uuid] = highest_j
            self._latest = answer
        self._latest_s = asked_s
        super().receive(answer, asked_s)
        self.healthy &= self._sampler.alive

    def so_far(self) -> SoFar:
        """Return the latest figures."""
        time_s = now_s()
        if not self._follower_answered or self._link is not _link:  # a fork has a link of its own
            if self._latest_s == -math.inf or time_s >= next_samples_s(self._latest_s):
                run_uninterruptible(partial(self._compute_here, time_s))
        elif time_s > max(self._latest_s, self._yielded_s) + _LATE_S:
            # The program may have held the GIL all this time.
            self._yielded_s = time_s
            while self._latest_s < time_s - Pace.drain_s and now_s() < time_s + _YIELD_S:
                sleep(_POLL_S)
        if self.healthy and time_s <= self._latest_s + _SILENT_S:
            return self._latest
        return replace(self._latest, complete=False)

    def _compute_here(self, time_s: float) -> None:
        from .running_boards import RunningBoards

        if isinstance(job := self.ask(), Read):
            try:
                totals = self._own_totals = self._own_totals or RunningBoards(job.address)
                answer: Answer = totals.answer(job, time_s)
            except Exception as error:  # measuring must not break the program
                answer = Fault(repr(error))
            self._keep(answer, time_s)


class FollowerLink:
    """Runs a follower while there are jobs, and replaces one that dies.

    A subclass can do without the thread and the process: see `start` and `exchange`.
    """

    def __init__(self) -> None:
        self._subscriptions: dict[Subscription, None] = {}
        self._lock = ProcessLock()
        self._thread: threading.Thread | None = None
        self._follower: Helper | None = None
        self._socket_name = b""
        self._failures = 0
        self._has_jobs = False
        """Whether the follower has any, which it keeps until it is told otherwise."""

    def add(self, subscription: Subscription) -> None:
        with self._lock():
            self._subscriptions[subscription] = None
            self.start()

    def remove(self, subscription: Subscription) -> None:
        self._subscriptions.pop(subscription, None)

    def start(self) -> None:
        """Make sure that `step` is called whenever it is due."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="gpuenergy-link", daemon=True)
            with suppress(RuntimeError):  # an exit handler may start no thread
                self._thread.start()

    def _run(self) -> None:
        clock = Clock()  # the follower uses the real clock, even when we use a fake one
        due_s, busy_s = clock.now_s() + _FIRST_STEP_S, clock.now_s()
        while True:
            clock.sleep(max(due_s - clock.now_s(), 0.0))
            with self._lock():
                busy_s = clock.now_s() if self._subscriptions else busy_s
                if clock.now_s() > busy_s + _LINGER_S:
                    self._end_follower()
                    self._thread = None
                    return
            due_s = self.step(clock.now_s())

    def _end_follower(self) -> None:
        if self._follower is not None:
            with suppress(OSError), self._connect() as connection:
                follower_messages.send(connection, None)
        self._follower = None

    def step(self, time_s: float) -> float:
        """Hand over the jobs and pass on the answers. Return when to do so again."""
        asking = {one.number: one for one in list(self._subscriptions)}
        jobs: Request = {}
        for number, subscription in asking.items():
            with _noting_fault(subscription):
                if (job := subscription.ask()) is not None:
                    jobs[number] = job
        due_s, late = next_samples_s(time_s), False
        try:
            reply = self.exchange(jobs) if jobs or self._has_jobs else {}
            self._failures, self._has_jobs = 0, bool(jobs)
        except Exception as error:
            self._failures, self._has_jobs = self._failures + 1, False
            fault = Fault(f"its process does not start, or keeps ending ({error})")
            reply = dict.fromkeys(jobs, fault) if self._failures > _EXCUSED_FAILURES else {}
            due_s = time_s + min(self._failures - 1, _LONGEST_RETRY_S)
            for subscription in asking.values():
                subscription.healthy = False
        for number, answer in reply.items():
            if (subscription := asking[number]) in self._subscriptions:
                with _noting_fault(subscription):
                    late |= subscription.receive(answer, time_s)
        if late and time_s < due_s - Pace.drain_s + _ASK_AGAIN_S:
            return time_s + DRAIN_TAKES_S
        return due_s

    def exchange(self, jobs: Request) -> Reply:
        """Return the follower's answers. If this raises, the next call starts another follower."""
        follower = self._follower = self._follower or self._launch()
        try:
            follower.wake()  # in case it was stopped
            with self._connect() as connection:
                follower_messages.send(connection, jobs)
                reply: Reply = follower_messages.receive(connection, Reply)
                return reply
        except Exception:
            follower.kill()
            self._follower = None
            raise

    def _launch(self) -> Helper:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # Linux chooses a free name
            listener.listen()
            self._socket_name, descriptor = listener.getsockname(), listener.fileno()
            arguments = str(descriptor), str(os.getpid())
            with launch(_ENTRY, *arguments, env=environment, pass_fds=[descriptor]) as (helper, _):
                return helper

    @contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_HUNG_S)
            connection.connect(self._socket_name)
            follower_messages.require_peer(connection, os.getpid())
            yield connection


@contextmanager
def _noting_fault(subscription: Subscription) -> Iterator[None]:
    """Note an exception as one subscription's fault, so that the others go on."""
    try:
        yield
    except Exception as error:
        subscription.fault = subscription.fault or repr(error)


_link = FollowerLink()


def _renew_link() -> None:
    global _link
    _link = type(_link)()


at_fork(after_in_child=_renew_link)
