"""Reading one NVIDIA GPU at a steady pace, through whatever it supports and whatever befalls it."""

import math
from contextlib import suppress
from itertools import pairwise

from ... import clock
from ..protocol import COUNTER_TICK_S, LimitState, Pace, Reading, Sink, Source, Status
from .nvml import Device, Driver, NvmlError

_RETRY_S = 1.0
_CLOCK_STEP_S = 0.05
_SLOWEST_BUFFER_S, _MAX_SKEW_S = 0.12, 1.0
_NEWEST_AGE_S = (-0.005, 0.06)
"""The newest sample is this old where the driver's stamps follow the host's clock."""


class NvidiaMeter:
    """A `Meter` that uses the driver's sample buffer if it works, and otherwise polls."""

    def __init__(self, driver: Driver, uuid: str, pace: Pace) -> None:
        self._driver, self._uuid, self._pace = driver, uuid, pace
        self._device: Device | None = driver.by_uuid(uuid)
        self.stamp_skew_s = 0.0
        self._newest_s, self._newest_us = -math.inf, 0
        self._wall_offset_s = clock.wall_s() - clock.now_s()
        self._epoch, self._counted = 0, False
        self._limit: LimitState | None = None
        self._due_s: dict[Reading, float] = {"power": 0.0, "status": 0.0, "counter": 0.0}
        self._retry_s = 0.0
        self.source = self._probe(self._device)

    def has_counter(self) -> bool:
        return bool(self._device and self._device.counter_j())

    def process_ids(self) -> list[int]:
        with suppress(NvmlError):  # `step` reports a lost GPU
            return (self._device and self._device.process_ids()) or []
        return []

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
        return clock.wall_s() - newest_us / 1e6

    def _find_skew(self, device: Device) -> None:
        """Caught just after an update, the newest sample's age is the error of its stamp."""
        ages_s = []
        for _ in range(20):
            clock.sleep(0.003)
            ages_s.append(self._newest_age_s(device))
        if not _NEWEST_AGE_S[0] <= min(ages_s) <= _NEWEST_AGE_S[1]:
            self.stamp_skew_s = min(ages_s)

    def hurry(self, *readings: Reading) -> None:
        self._due_s.update(dict.fromkeys(readings, 0.0))

    def step(self, sink: Sink) -> float:
        now_s, pace, due_s = clock.now_s(), self._pace, self._due_s
        if self._device is None and now_s < self._retry_s:
            return self._retry_s
        try:
            device = self._device or self._reconnect()
            # The counter goes first: at a window's start it should not yet hold any of the work.
            if now_s >= due_s["counter"]:
                later_s = _next_multiple(now_s + pace.counter_s / 2, pace.counter_s)
                # Two reads a tick apart, before the work begins, show the counter's scale.
                due_s["counter"] = later_s if self._counted else now_s + COUNTER_TICK_S
                self._counted = True
                self._read_counter(device, sink)
            if now_s >= due_s["status"]:
                due_s["status"] = _next_multiple(now_s, pace.status_s)
                self._read_status(device, sink)
            if now_s >= due_s["power"]:
                polled = self.source in ("instant", "average")
                due_s["power"] = _next_multiple(now_s, pace.poll_s if polled else pace.drain_s)
                self._read_power(device, sink)
        except NvmlError as error:
            self._lose(error, sink)
            return self._retry_s
        return min(due_s.values())

    def _lose(self, error: NvmlError, sink: Sink) -> None:
        now_s = clock.now_s()
        if self._device is not None:
            sink.lost(now_s, str(error))
            sink.status(now_s, Status(*[math.nan] * len(Status._fields)))
        self._device, self._retry_s = None, now_s + _RETRY_S

    def _reconnect(self) -> Device:
        self._device = device = self._driver.reopen(self._uuid)
        self._epoch += 1
        self.hurry(*self._due_s)
        return device

    def _read_counter(self, device: Device, sink: Sink) -> None:
        before_s = clock.now_s()
        if energy_j := device.counter_j():
            sink.counter((before_s + clock.now_s()) / 2, energy_j, self._epoch)
        if self._limit is None or device.requested_limit_w() != self._limit.requested_w:
            self._read_limit(device, sink)

    def _read_limit(self, device: Device, sink: Sink) -> None:
        self._limit = device.limits()
        sink.limit(clock.now_s(), self._limit)

    def _read_status(self, device: Device, sink: Sink) -> None:
        status = device.status()
        sink.status(clock.now_s(), status)
        enforced_w = None if math.isnan(status.enforced_limit_w) else status.enforced_limit_w
        if self._limit is None or enforced_w != self._limit.enforced_w:
            self._read_limit(device, sink)

    def _read_power(self, device: Device, sink: Sink) -> None:
        if self.source is None:
            return
        if self.source == "buffer":
            samples = self._drain(device)
        else:
            power_w = device.instant_w() if self.source == "instant" else device.average_w()
            samples = [(clock.now_s(), power_w)] if power_w else []
        if samples:
            self._newest_s = samples[-1][0]
            sink.power(self.source, samples)

    def _drain(self, device: Device) -> list[tuple[float, float]]:
        offsets_s = [clock.wall_s() - clock.now_s()]
        if abs(offsets_s[0] - self._wall_offset_s) > _CLOCK_STEP_S:
            # The wall clock stepped. The ring may hold stamps from either side of the step.
            offsets_s.append(self._wall_offset_s)
            self._newest_us = 0
        self._wall_offset_s = offsets_s[0]
        found = device.buffer(self._newest_us)
        ceiling_s = clock.now_s() + _CLOCK_STEP_S / 2
        samples: list[tuple[float, float]] = []
        # Newest first: each sample takes the latest time that keeps the ring in order.
        for stamp_us, power_w in reversed(found):
            times_s = (stamp_us / 1e6 + self.stamp_skew_s - offset_s for offset_s in offsets_s)
            time_s = max((t for t in times_s if t < ceiling_s), default=-math.inf)
            if power_w and time_s > max(self._newest_s + 1e-3, ceiling_s - 60):
                if not samples:
                    self._newest_us = stamp_us
                samples.append((time_s, power_w))
                ceiling_s = time_s - 1e-4
        return samples[::-1]


def _next_multiple(time_s: float, interval_s: float) -> float:
    """Reads fall on one grid, so that several GPUs and kinds of read share a wake-up."""
    return (math.floor(time_s / interval_s + 1e-6) + 1) * interval_s
