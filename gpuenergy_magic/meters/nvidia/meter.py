"""Reading one NVIDIA GPU at a steady pace, through whatever it supports and whatever befalls it."""

import math
from bisect import insort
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
        self._epoch = 0
        self._counted_s: float | None = None
        self._planned_s: list[float] = []
        self._poll_due_s, self._poll_until_s = 0.0, -math.inf
        self._limit: LimitState | None = None
        self._due_s: dict[Reading, float] = {"power": 0.0, "status": 0.0, "counter": 0.0}
        self._retry_s = 0.0
        self.sources = self._probe(self._device)

    @property
    def source(self) -> Source | None:
        return self.sources[0] if self.sources else None

    def poll_until(self, time_s: float) -> None:
        if len(self.sources) > 1:
            self._poll_until_s = time_s

    def postpone_counter(self, time_s: float) -> None:
        self._due_s["counter"] = time_s

    def plan_counter(self, time_s: float) -> float:
        insort(self._planned_s, read_s := self._on_ticks_s(time_s))
        return read_s

    def _on_ticks_s(self, time_s: float) -> float:
        """Reads that are a whole number of ticks apart hold a known number of them."""
        last_s = self._counted_s
        if last_s is None or self._due_s["counter"] <= clock.now_s():
            last_s = clock.now_s()  # the next step will read it
        return last_s + math.ceil((time_s - last_s) / COUNTER_TICK_S) * COUNTER_TICK_S

    def has_counter(self) -> bool:
        return bool(self._device and self._device.counter_j())

    def process_ids(self) -> list[int]:
        with suppress(NvmlError):  # `step` reports a lost GPU
            return (self._device and self._device.process_ids()) or []
        return []

    def _probe(self, device: Device) -> tuple[Source, ...]:
        polled: tuple[Source, ...] = ()
        if device.instant_w():
            polled = ("instant",)
        elif device.average_w():
            polled = ("average",)
        if self._buffer_works(device):
            return ("buffer", *polled)
        self.stamp_skew_s = 0.0
        return polled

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
            if now_s >= min([due_s["counter"], *self._planned_s[:1]]):
                self._read_counter(device, sink)
            if now_s >= due_s["status"]:
                due_s["status"] = clock.next_multiple_s(now_s + pace.status_s / 2, pace.status_s)
                self._read_status(device, sink)
            if now_s >= due_s["power"] and self.sources:
                interval_s = pace.drain_s if self.sources[0] == "buffer" else pace.poll_s
                due_s["power"] = clock.next_multiple_s(now_s, interval_s)
                self._read_power(self.sources[0], device, sink)
            elif not self.sources:
                due_s["power"] = math.inf
            if self._poll_due_s <= now_s < self._poll_until_s:
                self._poll_due_s = clock.next_multiple_s(now_s, pace.poll_s)
                self._read_power(self.sources[1], device, sink)
        except NvmlError as error:
            self._lose(error, sink)
            return self._retry_s
        poll_s = self._poll_due_s if max(now_s, self._poll_due_s) < self._poll_until_s else math.inf
        return min(*due_s.values(), *self._planned_s[:1], poll_s)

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
        first, before_s = self._counted_s is None, clock.now_s()
        self._counted_s = before_s
        self._planned_s = [time_s for time_s in self._planned_s if time_s > before_s]
        # Two reads a tick apart, before a job's work begins, show the counter's scale.
        self._due_s["counter"] = before_s + (COUNTER_TICK_S if first else self._pace.counter_s)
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

    def _read_power(self, source: Source, device: Device, sink: Sink) -> None:
        if source == "buffer":
            samples = self._drain(device)
            self._newest_s = samples[-1][0] if samples else self._newest_s
        else:
            power_w = device.instant_w() if source == "instant" else device.average_w()
            samples = [(clock.now_s(), power_w)] if power_w else []
        if samples:
            sink.power(source, samples)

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
