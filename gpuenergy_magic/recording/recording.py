"""One live measurement from its start to its end. Its figures are worked out when first read."""

import os
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING

from ..devices.selection import GpuChoice, parse_choice
from ..errors import GpuEnergyError
from ..limits.hold import checked_watts
from ..system.clock import now_s
from ..system.platforms import is_disabled
from ..system.threads import run_uninterruptible
from . import edges, ownership
from .attempt_log import AttemptLog
from .follower_link import ReadSubscription, Subscription
from .follower_messages import Read, SoFar
from .marks import Marks, encodable
from .queued_work import collect_dates, wait_for_gpu
from .recording_warnings import RecordingWarning
from .sampling import Sampling, SpoolAddress
from .selected_gpus import SelectedGpus, select_gpus
from .worker_marks import Inbox

if TYPE_CHECKING:
    from ..results.result import Result
    from .server import Server


@cache
def import_numpy_modules() -> None:
    """Import numpy and our modules that need it. Call this before importing any of them.

    Starting and stopping need none, which saves 0.1 s. The import is done on a thread, because
    numpy does not survive an interrupted import.
    """
    for name in (".final_result", ".share_pool"):
        run_uninterruptible(partial(import_module, name, __package__))


class Recording:
    """What a `Measurement` records. With no usable GPU it still runs, and `failure` says why.

    distributed: the work has ranks on other nodes, though the environment does not show that.
    command: the program that does the work, if that is not this one.
    per, metrics: as for `measure`.

    It has no lock, since a fork or a signal handler could find a lock held. Instead, each step
    after the start is safe to repeat, whether by a second thread or after an interrupt.
    """

    def __init__(
        self,
        gpus: GpuChoice = None,
        *,
        label: str = "",
        sync: bool = True,
        power_limit_w: float | None = None,
        distributed: bool = False,
        log: str | None = None,
        command: list[str] | None = None,
        per: str | None = None,
        metrics: str | None = None,
    ) -> None:
        self.id = os.urandom(8).hex()
        self.label = encodable(str(label))
        self._per = per
        self.marks = Marks(per=per)
        self.start_s: float | None = None
        self.end_s: float | None = None
        self.started_unix_s: float | None = None
        self.settling_s = 0.0
        """How long after the end the sensors take to catch up."""
        self.exit_status: int | None = None
        """The command's. Set it before stopping."""
        self._choice = parse_choice(gpus)
        self._power_limit_w = None if power_limit_w is None else checked_watts(power_limit_w)
        self._command = command and list(map(encodable, command))
        self._sync, self._distributed = sync, distributed
        self._log_path = None if log is None or is_disabled() else log
        self._pid = os.getpid()
        self._nearby_edges: list[edges.Edge] = []
        self._sibling_uuids: set[str] = set()
        """The GPUs of the recordings that other threads or tasks had open beside this one."""
        self._gpus: SelectedGpus | None = None
        self._sampling: Sampling | None = None
        self._inbox: Inbox | None = None
        self._log: AttemptLog | None = None
        self._logging: Subscription | None = None
        self._reading: ReadSubscription | None = None
        self._result: Result | None = None
        self._server: Server | None = None
        if metrics is not None and not is_disabled():
            from . import server  # its imports are slow

            self._server = server.Server(metrics, self.marks, self.id)
            if power_limit_w is not None and gpus is None:
                raise GpuEnergyError("With metrics and a power limit, choose the GPUs too.")

    @property
    def duration_s(self) -> float:
        """0 until it has ended."""
        return 0.0 if self.start_s is None or self.end_s is None else self.end_s - self.start_s

    @property
    def gpus(self) -> SelectedGpus:
        """Its GPUs and their sampler. The first use raises for a choice that cannot be met."""
        if self._gpus is None:
            self._gpus = (self._server.select_gpus if self._server else select_gpus)(self._choice)
        return self._gpus

    @property
    def failure(self) -> str | None:
        """Why nothing can be measured, if so."""
        return self.gpus.failure

    @property
    def simulated(self) -> bool:
        return self.gpus.simulated

    @property
    def address(self) -> SpoolAddress | None:
        """Where its readings are, while it is open and has any."""
        sampling = self._sampling
        return sampling.address if sampling and self.end_s is None else None

    @property
    def waits_for_gpu(self) -> bool:
        return self._sync and self._gpus is not None and self._gpus.sampler is not None

    @property
    def may_block(self) -> bool:
        """Whether starting or stopping it can take longer than an event loop should wait."""
        return True

    def prepare(self) -> None:
        """Do the slow part of `start` ahead of time. Any thread may call this."""
        if self.failure is None and self.waits_for_gpu:
            wait_for_gpu()

    def start(self) -> None:
        if self.start_s is not None:
            raise GpuEnergyError("This measurement has been started already. Make a new one.")
        try:
            self._open()
        except BaseException:  # the caller will not stop a recording whose start was interrupted
            if self.start_s is not None:
                self._close(None)
            raise

    def _open(self) -> None:
        self.prepare()
        gpus, log = self.gpus, None
        self.settling_s, self._pid = gpus.settling_s, os.getpid()
        if self._log_path is not None:
            log = AttemptLog(self._log_path, gpus, self.marks, self.id, self.label, self._command)
        if self._server is not None:
            self._server.read()
        try:
            # No call comes between this one and setting `start_s`, so no interrupt can either.
            self._sampling = sampling = Sampling(gpus, self._power_limit_w, for_result=True)
        except BaseException:
            if log is not None:
                log.add_unmeasured_ending(0.0, None)
                log.flush()
            raise
        self.start_s, self.started_unix_s = sampling.start_s, sampling.started_unix_s
        opening = ownership.opened(self)
        if self._server is not None:
            self._server.follow()
        if gpus.sampler is not None:
            self._inbox = Inbox(gpus.sampler, self, opening)
        for other in opening.siblings():
            if isinstance(other, Recording):
                self._sibling_uuids.update(board.uuid for board in other.gpus.boards)
                other._sibling_uuids.update(board.uuid for board in gpus.boards)
        self._nearby_edges = edges.note_start(self.start_s)
        if log is not None:
            self._log = log
            run_uninterruptible(partial(self._follow_log, log, sampling))

    def entered_in(self, frame: FrameType) -> None:
        """Note where its `with` block is. Only a shared recording needs to know."""

    def stop(self, end_s: float | None = None) -> None:
        """End the recording, now or at a moment just past. A second call does nothing."""
        if self.start_s is None:
            raise GpuEnergyError("This measurement has not been started.")
        try:
            if self.end_s is None and end_s is None and self.waits_for_gpu:
                wait_for_gpu()
            self._close(end_s)
        except BaseException:  # an interrupt must not leave the recording open
            self._close(end_s)
            raise

    def _close(self, end_s: float | None) -> None:
        assert self.start_s is not None
        end_s = now_s() if end_s is None else max(end_s, self.start_s)
        if self.end_s is None:
            self.end_s = end_s
            edges.note_end(end_s)
        ownership.closed(self)
        if os.getpid() != self._pid:  # the sampler, the inbox and the log are the parent's
            return
        if (sampling := self._sampling) is not None:
            sampling.close(self.end_s)
            collect_dates(last=False)
        if self._server is not None:
            self._server.stop()
        if (inbox := self._inbox) is not None:
            inbox.close()
            self._inbox = None
        self._unsubscribe_if_ended()
        if (log := self._log) is not None:
            self._end_log(log)

    def _end_log(self, log: AttemptLog) -> None:
        """Wait for the result and write it, since the program may be about to exit."""
        try:
            result = self._wait_for_result()
        except Exception as error:  # reading the result will raise it again
            log.warn(repr(error))
        else:
            self._result = replace(result, notices=[*result.notices, *log.flush()])
        self._log = None

    def so_far(self) -> SoFar | None:
        """Return the energy so far, without waiting. None unless it is open on a usable GPU."""
        if self._reading is None and self.address is not None:
            run_uninterruptible(self._follow_readings)
        reading = self._reading
        return reading.so_far() if reading and self.end_s is None else None

    def _follow_readings(self) -> None:
        address, sampler = self.address, self.gpus.sampler
        if address and sampler and self._reading is None and os.getpid() == self._pid:
            self._reading = ReadSubscription(sampler, lambda: Read(address))
            self._unsubscribe_if_ended()

    def _follow_log(self, log: AttemptLog, sampling: Sampling) -> None:
        self._logging = log.follow(sampling)
        self._unsubscribe_if_ended()

    def _unsubscribe_if_ended(self) -> None:
        """Also called after subscribing, since an interrupt may have stopped us meanwhile."""
        if self.end_s is not None:
            for subscription in filter(None, (self._logging, self._reading)):
                subscription.close()

    def result(self) -> "Result":
        """Wait for the sensors to catch up, and return the figures."""
        if self._result is None:
            if self.end_s is None:
                state = "has not been started" if self.start_s is None else "is still running"
                raise GpuEnergyError(f"This measurement {state}. Read it after it has stopped.")
            self.stop()  # this finishes a stop that was interrupted
        return self._wait_for_result()

    def _wait_for_result(self) -> "Result":
        sampling = self._sampling  # taken first, since it is dropped once there is a result
        if self._result is not None:
            return self._result
        assert sampling is not None
        assert self.end_s is not None
        import_numpy_modules()  # now, while the sensors catch up
        sampling.wait_until_settled(self.end_s)
        collect_dates(last=not ownership.open_recordings())
        return run_uninterruptible(partial(self._keep_result, sampling, self.end_s))

    def _keep_result(self, sampling: Sampling, end_s: float) -> "Result":
        if self._result is None:
            self._result = self._compute_result(sampling, end_s)
            if self._log is not None and os.getpid() == self._pid:
                self._log.add_ending(self._result)
            # Let go of the sampler, whose files are removed once no recording needs them.
            self._gpus = SelectedGpus(choice=self._choice, failure=self.failure)
            self._sampling, self.marks = None, Marks()
            self._logging = self._reading = self._server = None
        return self._result

    def _compute_result(self, sampling: Sampling, end_s: float) -> "Result":
        from .final_result import final_result

        result = final_result(sampling, end_s, self.marks, self._nearby_edges, self._distributed)
        notices = list(result.notices)
        for subscription in (self._logging, self._reading):
            if subscription and subscription.fault:
                notices.append(RecordingWarning.FOLLOWER_FAULT(problem=subscription.fault))
        if any(gpu.uuid in self._sibling_uuids for gpu in result.gpus):
            notices.append(RecordingWarning.OTHER_MEASUREMENT())
        return replace(
            result,
            id=self.id,
            label=self.label,
            command=self._command,
            exit_status=self.exit_status,
            notices=notices,
        )
