"""Reading one GPU at a steady pace, from whichever sources it has, and through its failures."""

import math
import weakref
from bisect import insort
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from ..system.clock import next_multiple_s, now_s, sleep
from .device import Backend, Device
from .hangs import HUNG, PATIENCE_S, DriverThread
from .protocol import (
    COUNTER_TICK_S,
    FULL_PCT,
    READ_LOSS_S,
    SLOWEST_REFRESH_S,
    LimitState,
    MeterError,
    Pace,
    Reading,
    Sink,
    Source,
    Status,
)
from .sample_buffer import SampleBuffer, StandIns

_RETRY_S = 1.0  # A GPU that is lost or hung is tried again at least this often.
_FIND_SOURCES_S = 5.0  # A source that did not work is tried again this often.
_SLOWEST_COUNTER_READ_S = 0.5  # A read of the counter that takes longer than this cannot be dated.
_SPARING_READS_S = 1.0  # A counter that loses energy at each read is read no more often than this.
_MOST_TESTED_TICKS = 3  # Two reads that are at most this many ticks apart show what a read loses.
_SAME_LOSS_S = 0.003  # Two tests in a row must agree this well.
_STEADY_SHARE = 0.05  # A test counts only if the power at its two reads is the same to this share.
_PROBE_TICKS = 8  # A probe of the counter reads it at this many ticks in a row.
_PROBE_AFTER_BUSY_S = 1.3
"""A probe waits until well into the work, since reads disturb the samples at the work's start."""
_BETWEEN_PROBES_S = 4.3
_POLLED_LAG_S: dict[Source, float] = {"instant": 0.1, "average": 0.55}
"""How late a polled value is on average, on the slowest cards: half its window and its period."""
_HUNG_AFTER_S = 2.0  # A shorter stall loses none of the driver's buffer, which holds 2.4 s.


class _ReadLoss:
    """Finds out whether a counter loses energy at each read, from reads that are close together."""

    def __init__(self) -> None:
        self.found: bool | None = None  # None until two tests agree.
        self.pauses = False
        """The latest utilisation shows work with pauses, whose power no reading tells."""
        self._read, self._lost_s = (-1.0, 0.0, 0.0), math.inf

    def add(self, time_s: float, energy_j: float, device: Device) -> None:
        if self.found is not None or not (power_w := device.instant_w() or device.average_w()):
            return
        (earlier_s, earlier_j, earlier_w), self._read = self._read, (time_s, energy_j, power_w)
        ticks = round((time_s - earlier_s) / COUNTER_TICK_S)
        steady = abs(earlier_w / power_w - 1) < _STEADY_SHARE and not self.pauses
        if steady and 0 < ticks <= _MOST_TESTED_TICKS:
            lost_s = ticks * COUNTER_TICK_S - 2 * (energy_j - earlier_j) / (power_w + earlier_w)
            if abs(lost_s - self._lost_s) < _SAME_LOSS_S and abs(lost_s) < READ_LOSS_S[1]:
                self.found = lost_s > READ_LOSS_S[0]
            self._lost_s = lost_s


class Meter:
    """Reads one GPU: from the driver's sample buffer if that works, and otherwise by polling.

    Only `connect`, `step` and `process_ids` call the driver. The other methods plan later reads.
    A "tick" is one update of the energy counter.
    """

    def __init__(self, backend: Backend, uuid: str, pace: Pace) -> None:
        self._backend, self._uuid, self._pace = backend, uuid, pace
        self.sources: tuple[Source, ...] = ()
        """Its sources of power, best first. More may turn up. With none, the counter may serve."""
        self._device: Device | None = None
        self._times_closed = backend.times_closed
        self._retry_s: float | None = None  # When to try again, while the GPU is lost.
        self._due_s: dict[Reading, float] = {"power": 0.0, "status": 0.0, "counter": 0.0}
        self._find_sources_due_s = 0.0
        self._limit: LimitState | None = None

        self._buffer, self._stand_ins = SampleBuffer(), StandIns()
        self._polled: Source | None = None
        self._polls_always = False
        self._poll_due_s, self._poll_until_s = 0.0, -math.inf

        self._epoch, self._has_counter = -1, False
        self._counter_read_s: float | None = None
        self._read_loss = _ReadLoss()
        self._planned_s: list[float] = []  # The times of extra reads of the counter, in order.
        self._probes_left, self._next_probe_s = 0, 0.0

    @property
    def source(self) -> Source | None:
        """Its best source of power."""
        return self.sources[0] if self.sources else None

    @property
    def stamp_skew_s(self) -> float:
        """How far the driver's time stamps are moved to match the host's clock."""
        return self._buffer.skew_s

    def stand_ins_end_s(self, start_s: float, end_s: float) -> float:
        """Return until when polled readings are needed, if the buffer was silent in a span."""
        if self._polled is None or self._stand_ins.silent_s < start_s:
            return -math.inf
        return end_s + 2 * _POLLED_LAG_S[self._polled] + SLOWEST_REFRESH_S

    def hurry(self, *readings: Reading) -> None:
        """Make the next step take these readings, due or not."""
        self._due_s.update(dict.fromkeys(readings, 0.0))

    def poll_until(self, time_s: float) -> None:
        """Until that time, poll the power as well as draining the buffer."""
        self._poll_until_s = time_s

    def postpone_counter(self, time_s: float) -> None:
        """Make no regular read of the counter before that time."""
        self._due_s["counter"] = time_s

    def plan_counter(self, time_s: float) -> float:
        """Plan a read of the counter at `time_s` or just after, and return its exact time.

        It comes a whole number of ticks after the last read, so that the number of ticks between
        the two is known.
        """
        last_s = self._counter_read_s
        if last_s is None or self._due_s["counter"] <= now_s():
            last_s = now_s()  # the next step will read it
        read_s = last_s + math.ceil((time_s - last_s) / COUNTER_TICK_S) * COUNTER_TICK_S
        insort(self._planned_s, read_s)
        return read_s

    def probe_counter(self, times: int) -> None:
        """While the GPU is busy, read several ticks of the counter in a row, this many times."""
        self._probes_left, self._next_probe_s = times, now_s() + _PROBE_AFTER_BUSY_S

    def process_ids(self) -> list[int] | None:
        """Return the processes that use the GPU, or None if the driver does not say."""
        with suppress(MeterError):  # `step` reports a lost GPU
            return self._device.process_ids() if self._device else None
        return None

    def connect(self) -> None:
        """Open the GPU and find its sources now, so that the first step need not."""
        self._find_sources(self._opened())

    def step(self, sink: Sink) -> float:
        """Take the readings that are due, and return the time at which to step again."""
        if self._retry_s is not None:
            if now_s() < self._retry_s:
                return self._retry_s
            self.hurry(*self._due_s)
        try:
            due_s = self._read_what_is_due(self._opened(), sink)
        except MeterError as error:
            lost_s = now_s()
            if self._retry_s is None:
                sink.lost(lost_s, str(error))
                sink.status(lost_s, Status.of())
            self._device, self._retry_s = None, lost_s + min(self._pace.status_s, _RETRY_S)
            return self._retry_s
        self._retry_s = None
        return due_s

    def _opened(self) -> Device:
        if self._device is None or self._times_closed != self._backend.times_closed:
            self._device = self._backend.device(self._uuid)
            self._times_closed = self._backend.times_closed
            self._epoch += 1
        return self._device

    def _find_sources(self, device: Device) -> None:
        """Look for the sources that have not worked so far."""
        if self._polled is None:
            if device.instant_w():
                self._polled = "instant"
            elif device.average_w():
                self._polled = "average"
        polled = (self._polled,) if self._polled else ()
        if self.source == "buffer" or self._buffer.works(device):
            self.sources = ("buffer", *polled)
        else:
            # Polling goes on even if the buffer works later, as a measurement may now rely on it.
            self.sources, self._polls_always = polled, bool(polled)
        interval_s = _FIND_SOURCES_S if self.sources else self._pace.status_s / 2
        self._find_sources_due_s = math.inf if len(self.sources) > 1 else now_s() + interval_s

    def _read_what_is_due(self, device: Device, sink: Sink) -> float:
        step_s, pace, due_s = now_s(), self._pace, self._due_s
        # The counter goes first: at a measurement's start it should not yet hold any of the work.
        if self._read_loss.found:
            allowed_s = (self._counter_read_s or 0.0) + _SPARING_READS_S
            due_s["counter"] = max(due_s["counter"], allowed_s)
            self._planned_s = [time_s for time_s in self._planned_s if time_s >= allowed_s]
        if step_s >= min([due_s["counter"], *self._planned_s[:1]]):
            self._read_counter(device, sink)
        if step_s >= due_s["status"]:
            # A hurried read must not delay the next one, or some utilisation could go unseen.
            due_s["status"] = next_multiple_s(step_s, pace.status_s)
            self._read_status(device, sink)
        if step_s >= self._find_sources_due_s:
            self._find_sources(device)
        if step_s >= due_s["power"]:
            due_s["power"] = next_multiple_s(step_s, pace.drain_s)
            self._poll_due_s = 0.0
            if self.source == "buffer":
                self._drain(device, sink)
        until_s = max(self._poll_until_s, self._stand_ins.wanted_until_s)
        polled = self._polled if self._polls_always or step_s < until_s else None
        if polled and step_s >= self._poll_due_s:
            poll_s = pace.poll_s if self._has_counter else pace.poll_without_counter_s
            self._poll_due_s = next_multiple_s(step_s, poll_s)
            self._poll(polled, device, sink)
        return min(*due_s.values(), *self._planned_s[:1], self._poll_due_s if polled else math.inf)

    def _read_counter(self, device: Device, sink: Sink) -> None:
        first, before_s = self._counter_read_s is None, now_s()
        self._counter_read_s = before_s
        self._planned_s = [time_s for time_s in self._planned_s if time_s > before_s]
        # Two reads a tick apart, before a job's work begins, show the counter's scale.
        self._due_s["counter"] = before_s + (COUNTER_TICK_S if first else self._pace.counter_s)
        energy_j, after_s = device.counter_j(), now_s()
        if energy_j and after_s < before_s + _SLOWEST_COUNTER_READ_S:
            self._has_counter = True
            sink.counter((before_s + after_s) / 2, energy_j, self._epoch)
            self._read_loss.add(before_s, energy_j, device)
        if self._limit is None or device.requested_limit_w() != self._limit.requested_w:
            self._read_limit(device, sink)

    def _read_limit(self, device: Device, sink: Sink) -> None:
        self._limit = device.limits()
        sink.limit(now_s(), self._limit)

    def _read_status(self, device: Device, sink: Sink) -> None:
        status = device.status()
        sink.status(now_s(), status)
        self._read_loss.pauses = 0 < status.utilization_pct < FULL_PCT
        if not status.utilization_pct > 0:
            self._next_probe_s = max(self._next_probe_s, now_s() + _PROBE_AFTER_BUSY_S)
        elif self._probes_left and now_s() > self._next_probe_s:
            self._probes_left -= 1
            self._next_probe_s = now_s() + _BETWEEN_PROBES_S
            first_s = self.plan_counter(now_s())
            for tick in range(1, _PROBE_TICKS + 1):
                insort(self._planned_s, first_s + tick * COUNTER_TICK_S)
        enforced_w = None if math.isnan(status.enforced_limit_w) else status.enforced_limit_w
        if self._limit is None or enforced_w != self._limit.enforced_w:
            self._read_limit(device, sink)

    def _drain(self, device: Device, sink: Sink) -> None:
        drained_s = now_s()
        samples, change = self._stand_ins.fill(self._buffer.drain(device), drained_s)
        if samples:
            sink.power("buffer", samples)
        if change:
            change_s, change_w = change
            lag_s = _POLLED_LAG_S[self._polled or "average"] + self._pace.poll_s
            sink.stood_in(change_s, change_w * lag_s)

    def _poll(self, source: Source, device: Device, sink: Sink) -> None:
        if power_w := device.instant_w() if source == "instant" else device.average_w():
            sink.power(source, [reading := (now_s(), power_w)])
            if self.source == "buffer":
                self._stand_ins.polled.append(reading)


class _HeldReadings:
    """A `Sink` that holds readings from another thread until `pass_on`."""

    def __init__(self) -> None:
        self._calls: deque[tuple[str, tuple[object, ...]]] = deque()

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments: self._calls.append((method, arguments))

    def pass_on(self, sink: Sink) -> None:
        while self._calls:
            method, arguments = self._calls.popleft()
            getattr(sink, method)(*arguments)


class GuardedMeter:
    """Reads one of several GPUs so that, if it hangs in the driver, the others are still read.

    It makes the meter's calls in a thread, and waits only briefly for each. A GPU that is `alone`
    can hold up no other, so it is called directly, which saves 50 µs for each call.
    """

    def __init__(self, meter: Meter, *, alone: bool) -> None:
        self.meter, self._held = meter, _HeldReadings()
        self._thread = None if alone else DriverThread()
        if self._thread:
            weakref.finalize(self, self._thread.end)
        self._waited_s, self._checked_s, self._reported = 0.0, now_s(), False
        self._pids: deque[list[int] | None] = deque(maxlen=1)
        self.behind = False
        """The last step's readings have yet to arrive, and are still worth waiting for."""

    @property
    def stuck(self) -> bool:
        """Whether an earlier call to the driver has still not returned."""
        return not self._is_free()

    def wait(self) -> None:
        """Wait for a running call, unless it turns out to hang."""
        while not self._is_free() and self._waited_s < _HUNG_AFTER_S:
            sleep(PATIENCE_S / 4)

    def connect(self) -> None:
        with suppress(MeterError):  # `step` will report it
            self._ask(self.meter.connect)

    def step(self, sink: Sink) -> float:
        """As `Meter.step`. A GPU that hangs is reported as lost, and read again if it returns."""
        meter, held = self.meter, self._held
        if self._thread is None:
            return meter.step(sink)
        due_s: float | None = self._ask(lambda: meter.step(cast(Sink, held)))
        held.pass_on(sink)
        self.behind = due_s is None and self._waited_s < _HUNG_AFTER_S
        if due_s is not None:
            return due_s
        if self.behind:
            return now_s() + PATIENCE_S
        if not self._reported:
            sink.lost(now_s(), HUNG)
            self._reported = True
        return now_s() + _RETRY_S

    def process_ids(self) -> list[int] | None:
        """As `Meter.process_ids`. An answer that comes late serves the next call."""
        meter, newest = self.meter, self._pids
        self._ask(lambda: newest.append(meter.process_ids()))
        return newest.pop() if newest else None

    def _ask(self, function: Callable[[], object]) -> Any:
        """Return the function's answer, or None if it or an earlier call still runs."""
        if self._thread is None:
            return function()
        if not self._is_free():
            return None
        self._waited_s, self._checked_s, self._reported = 0.0, now_s(), False
        self._thread.begin(function)
        return self._thread.answer() if self._thread.wait(PATIENCE_S) else None

    def _is_free(self) -> bool:
        """Return whether no call is running. If one is, count the time waited for it."""
        if self._thread is None or self._thread.wait(0.0):
            return True
        # Time in which this whole process was stopped does not count against the driver.
        self._waited_s += min(now_s() - self._checked_s, 2 * PATIENCE_S)
        self._checked_s = now_s()
        return False
