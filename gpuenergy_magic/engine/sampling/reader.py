"""Reading one GPU at a steady pace, through whatever it supports and whatever befalls it."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Protocol

from ..nvml import Device, Driver, NvmlError, Status
from ..sensor import Source

_RETRY_S = 1.0
_CLOCK_STEP_S = 0.05
_SLOWEST_BUFFER_S, _MAX_SKEW_S = 0.12, 1.0
_NEWEST_AGE_S = (-0.005, 0.06)
"""The newest sample is this old where the driver's stamps follow the host's clock."""


class Sink(Protocol):
    """Where readings go. Times are those of `Clock.now_s`."""

    def power(self, samples: list[tuple[float, float]]) -> None: ...

    def status(self, time_s: float, status: Status) -> None: ...

    def counter(self, time_s: float, energy_j: float, epoch: int) -> None:
        """Readings from different epochs have a possible restart of the counter between them."""

    def event(self, kind: str, time_s: float, **details: object) -> None:
        """ "limits" with the fields of a LimitState, or "lost" with a `message`."""


@dataclass(frozen=True)
class Pace:
    """Seconds between reads. The driver's ring holds 2.4 s, so `drain_s` must stay under that."""

    drain_s: float = 0.25
    poll_s: float = 0.025
    status_s: float = 0.2
    counter_s: float = 5.0


class BoardReader:
    """Call `step` again at the time that it returns."""

    def __init__(self, driver: Driver, uuid: str, sink: Sink, pace: Pace) -> None:
        self.uuid = uuid
        self.device: Device | None = driver.by_uuid(uuid)
        self.stamp_skew_s = 0.0
        self.newest_s = -math.inf
        self._driver, self._clock, self._sink, self._pace = driver, driver.clock, sink, pace
        self._newest_us = 0
        self._wall_offset_s = self._clock.wall_s() - self._clock.now_s()
        self._epoch = 0
        self._limits: dict[str, object] = {}
        self._due_s = {"power": 0.0, "status": 0.0, "counter": 0.0}
        self._retry_s = 0.0
        self.source = self._probe(self.device)

    def _probe(self, device: Device) -> Source | None:
        if self._buffer_works(device):
            return "buffer"
        self.stamp_skew_s = 0.0
        return "instant" if device.instant_w() else "average" if device.average_w() else None

    def _buffer_works(self, device: Device) -> bool:
        """Some cards fill it with zeros, too seldom to be of use, or not any more."""
        stamps_us = sorted({stamp_us for stamp_us, watts in device.buffer(0) if stamp_us and watts})
        spans_us = sorted(later - earlier for earlier, later in pairwise(stamps_us))
        if not spans_us or spans_us[len(spans_us) // 2] > _SLOWEST_BUFFER_S * 1e6:
            return False
        if not _NEWEST_AGE_S[0] <= self._newest_age_s(device) <= _NEWEST_AGE_S[1]:
            self._find_skew(device)
        return abs(self.stamp_skew_s) < _MAX_SKEW_S

    def _newest_age_s(self, device: Device) -> float:
        newest_us = max((stamp_us for stamp_us, _ in device.buffer(0)), default=0)
        return self._clock.wall_s() - newest_us / 1e6

    def _find_skew(self, device: Device) -> None:
        """Caught just after an update, the newest sample's age is the error of its stamp."""
        ages_s = []
        for _ in range(20):
            self._clock.sleep(0.003)
            ages_s.append(self._newest_age_s(device))
        if not _NEWEST_AGE_S[0] <= min(ages_s) <= _NEWEST_AGE_S[1]:
            self.stamp_skew_s = min(ages_s)

    def hurry(self, *readings: str) -> None:
        """Make the next step take these of "power", "status" and "counter", due or not."""
        self._due_s.update(dict.fromkeys(readings, 0.0))

    def step(self) -> float:
        now_s, pace, due_s = self._clock.now_s(), self._pace, self._due_s
        if self.device is None and now_s < self._retry_s:
            return self._retry_s
        try:
            device = self.device or self._reconnect()
            # The counter goes first: at a window's start it should not yet hold any of the work.
            if now_s >= due_s["counter"]:
                due_s["counter"] = _next_multiple(now_s + pace.counter_s / 2, pace.counter_s)
                self._read_counter(device)
                self._read_limits(device)
            if now_s >= due_s["status"]:
                due_s["status"] = _next_multiple(now_s, pace.status_s)
                self._read_status(device)
            if now_s >= due_s["power"]:
                polled = self.source in ("instant", "average")
                due_s["power"] = _next_multiple(now_s, pace.poll_s if polled else pace.drain_s)
                self._read_power(device)
        except NvmlError as error:
            self._lose(error)
            return self._retry_s
        return min(due_s.values())

    def _lose(self, error: NvmlError) -> None:
        now_s = self._clock.now_s()
        if self.device is not None:
            self._sink.event("lost", now_s, message=str(error))
            self._sink.status(now_s, Status(*[math.nan] * len(Status._fields)))
        self.device, self._retry_s = None, now_s + _RETRY_S

    def _reconnect(self) -> Device:
        try:
            device = self._driver.by_uuid(self.uuid)
        except NvmlError as error:
            if not error.needs_restart:
                raise
            self._driver.restart()
            device = self._driver.by_uuid(self.uuid)
        self.device = device
        self._epoch += 1
        self.hurry(*self._due_s)
        return device

    def _read_counter(self, device: Device) -> None:
        before_s = self._clock.now_s()
        if energy_j := device.counter_j():
            self._sink.counter((before_s + self._clock.now_s()) / 2, energy_j, self._epoch)

    def _read_limits(self, device: Device) -> None:
        if self._limits and device.requested_limit_w() == self._limits["requested_w"]:
            return
        self._limits = asdict(device.limits())
        self._sink.event("limits", self._clock.now_s(), **self._limits)

    def _read_status(self, device: Device) -> None:
        status = device.status()
        self._sink.status(self._clock.now_s(), status)
        enforced_w = None if math.isnan(status.enforced_limit_w) else status.enforced_limit_w
        if not self._limits or enforced_w != self._limits["enforced_w"]:
            self._limits = {}
            self._read_limits(device)

    def _read_power(self, device: Device) -> None:
        if self.source == "buffer":
            samples = self._drain(device)
        elif self.source is None:
            return
        else:
            power_w = device.instant_w() if self.source == "instant" else device.average_w()
            samples = [(self._clock.now_s(), power_w)] if power_w else []
        if samples:
            self.newest_s = samples[-1][0]
            self._sink.power(samples)

    def _drain(self, device: Device) -> list[tuple[float, float]]:
        offsets_s = [self._clock.wall_s() - self._clock.now_s()]
        if abs(offsets_s[0] - self._wall_offset_s) > _CLOCK_STEP_S:
            # The wall clock stepped. The ring may hold stamps from either side of the step.
            offsets_s.append(self._wall_offset_s)
            self._newest_us = 0
        self._wall_offset_s = offsets_s[0]
        found = device.buffer(self._newest_us)
        ceiling_s = self._clock.now_s() + _CLOCK_STEP_S / 2
        samples: list[tuple[float, float]] = []
        # Newest first: each sample takes the latest time that keeps the ring in order.
        for stamp_us, power_w in reversed(found):
            times_s = (stamp_us / 1e6 + self.stamp_skew_s - offset_s for offset_s in offsets_s)
            time_s = max((t for t in times_s if t < ceiling_s), default=-math.inf)
            if power_w and time_s > max(self.newest_s + 1e-3, ceiling_s - 60):
                if not samples:
                    self._newest_us = stamp_us
                samples.append((time_s, power_w))
                ceiling_s = time_s - 1e-4
        return samples[::-1]


def _next_multiple(time_s: float, interval_s: float) -> float:
    """Reads fall on one grid, so that several GPUs and kinds of read share a wake-up."""
    return (math.floor(time_s / interval_s + 1e-6) + 1) * interval_s
