"""The driver's buffer of power samples: putting it on our clock, and filling its gaps."""

import math
from collections import deque
from itertools import pairwise

from ..system import clock
from .device import Device

Sample = tuple[float, float]  # A time, and the power in watts.

_CLOCK_STEP_S = 0.05
"""If the wall clock moves this far against ours between two drains, it has been set."""
_SLOWEST_PERIOD_S = 0.12  # A buffer that is filled more slowly is no better than polling.
_MAX_SKEW_S = 1.0
"""Stamps that are further from the host's clock mean that the buffer is not being filled."""
_NEWEST_AGE_S = (-0.005, 0.06)
"""The range of the newest sample's age, if the driver's stamps follow the host's clock."""
_SKEW_POLL_S = 0.003
_SKEW_PERIODS = 3  # To measure the skew, we wait this many of the buffer's periods for new samples.
_OLDEST_S = 60.0

_SILENT_S = 0.15
"""No buffer that we use leaves this long between two samples while it is being filled."""
_IDLE_PERIOD_S = 1.2  # A little over the second between an idle card's samples.
_FILL_PERIOD_S = 0.02
_APART_S = 0.005  # A polled reading that is closer than this to a real sample is not used.
_POLL_AFTER_SILENCE_S = 60.0
_STEADY_SHARE = 0.2
_STEADY_W = 5.0  # Power is steady if it moves by less than `_STEADY_SHARE` of itself plus this.


class SampleBuffer:
    """Reads one GPU's buffer, and gives each sample once, in order and on our clock."""

    def __init__(self) -> None:
        self.skew_s = 0.0  # How far the driver's stamps are moved to match the host's clock.
        self._newest_s, self._newest_us = -math.inf, 0
        self._wall_offset_s = clock.wall_s() - clock.now_s()

    def works(self, device: Device) -> bool:
        """Return whether the buffer is being filled quickly. Some cards do so only under load."""
        stamps_s = _stamps_s(device)
        spans_s = sorted(later - earlier for earlier, later in pairwise(stamps_s))
        if not spans_s or (period_s := spans_s[len(spans_s) // 2]) > _SLOWEST_PERIOD_S:
            return False
        age_s = clock.wall_s() - stamps_s[-1]
        if not _is_on_time(age_s):
            age_s = _age_at_update_s(device, period_s) if age_s < _MAX_SKEW_S else math.inf
        if age_s >= _MAX_SKEW_S:
            return False
        self.skew_s = 0.0 if _is_on_time(age_s) else age_s
        return True

    def drain(self, device: Device) -> list[Sample]:
        """Return the samples since the last call, without those whose times are impossible."""
        offsets_s = [clock.wall_s() - clock.now_s()]
        if abs(offsets_s[0] - self._wall_offset_s) > _CLOCK_STEP_S:
            # The wall clock stepped. The buffer may hold stamps from either side of the step.
            offsets_s.append(self._wall_offset_s)
            self._newest_us = 0
        self._wall_offset_s = offsets_s[0]
        found = device.buffer(self._newest_us)
        ceiling_s = clock.now_s() + _CLOCK_STEP_S / 2
        floor_s = max(self._newest_s + 1e-3, ceiling_s - _OLDEST_S)
        samples: list[Sample] = []
        # Newest first: each sample takes the latest time that keeps them in order.
        for stamp_us, power_w in reversed(found):
            times_s = (stamp_us / 1e6 + self.skew_s - offset_s for offset_s in offsets_s)
            time_s = max((t for t in times_s if t < ceiling_s), default=-math.inf)
            if power_w and time_s > floor_s:
                if not samples:
                    self._newest_s, self._newest_us = time_s, stamp_us
                samples.append((time_s, power_w))
                ceiling_s = time_s - 1e-4
        return samples[::-1]


def _is_on_time(age_s: float) -> bool:
    return _NEWEST_AGE_S[0] <= age_s <= _NEWEST_AGE_S[1]


def _stamps_s(device: Device) -> list[float]:
    """Return the buffer's wall-clock times, in order. Some cards fill it with zeros."""
    samples = device.buffer(0)
    latest_us = (clock.wall_s() + _MAX_SKEW_S) * 1e6
    return sorted(
        {stamp_us / 1e6 for stamp_us, watts in samples if watts and 0 < stamp_us < latest_us}
    )


def _age_at_update_s(device: Device, period_s: float) -> float:
    """Return a new sample's age as it arrives, which is the skew. Infinite if none arrives."""
    seen, least_s = set(_stamps_s(device)), math.inf
    for _ in range(math.ceil(_SKEW_PERIODS * period_s / _SKEW_POLL_S)):
        clock.sleep(_SKEW_POLL_S)
        if new := set(_stamps_s(device)) - seen:
            least_s = min(least_s, clock.wall_s() - max(new))
            seen |= new
    return least_s


class StandIns:
    """Puts polled readings in the place of a buffer's missing samples.

    Some cards fill their buffer once a second while idle, and every 20 ms under load. The first
    sample of a load says nothing about the second before it, so polling covers that time.
    """

    def __init__(self) -> None:
        self.wanted_until_s = -math.inf
        """Until when power should be polled, since the buffer has fallen silent."""
        self.silent_s = -math.inf  # When the latest such silence ended.
        self.polled: deque[Sample] = deque()
        self._sampled_s = -math.inf  # The time of the newest real sample.
        self._last: Sample = (-math.inf, 0.0)

    def fill(self, samples: list[Sample], drained_s: float) -> tuple[list[Sample], Sample | None]:
        """Take what the buffer gave at a time, and return it with stand-ins for its silences.

        Also return when, and by how many watts, power changed among the stand-ins, if it did.
        """
        previous_s = self._sampled_s
        times_s = [previous_s, *(time_s for time_s, _ in samples), drained_s]
        self._sampled_s = samples[-1][0] if samples else previous_s
        silences = [
            (start_s, end_s) for start_s, end_s in pairwise(times_s) if end_s - start_s > _SILENT_S
        ]
        # A silence before a run of samples may only mean that nobody drained the buffer.
        silent_since = any(start_s != previous_s for start_s, _ in silences)
        if silent_since or (silences and len(samples) <= 1):
            self.wanted_until_s = drained_s + _POLL_AFTER_SILENCE_S
        if silences and drained_s < self.wanted_until_s:
            self.silent_s = silences[-1][1]

        stand_ins = set()
        while self.polled and self.polled[0][0] < max(drained_s - _SILENT_S, self._sampled_s):
            time_s, _ = reading = self.polled.popleft()
            if any(start_s + _APART_S < time_s < end_s - _APART_S for start_s, end_s in silences):
                stand_ins.add(reading)

        filled: list[Sample] = []
        steps: list[tuple[Sample, Sample]] = []  # The neighbouring readings within silences.
        for reading in sorted([*samples, *stand_ins]):
            after_s = reading[0] - self._last[0]
            if after_s <= 0:
                continue
            lone = reading[0] == self._sampled_s and after_s > _SILENT_S
            if (lone or reading in stand_ins) and after_s < _IDLE_PERIOD_S:
                steps.append((self._last, reading))
                filled += _between(self._last, reading)
            filled.append(reading)
            self._last = reading
        return filled, _change(steps)


def _between(earlier: Sample, later: Sample) -> list[Sample]:
    """Return samples for the time before a silence was noticed.

    They have the lower of the two powers, since a buffer slows down only once power is low.
    """
    span_s = later[0] - earlier[0]
    count = int(span_s / _FILL_PERIOD_S) if span_s > _SILENT_S else 0
    return [(earlier[0] + n * _FILL_PERIOD_S, min(earlier[1], later[1])) for n in range(1, count)]


def _change(steps: list[tuple[Sample, Sample]]) -> Sample | None:
    """Return the time of the largest step and the range of power, unless power was steady."""
    levels_w = [power_w for step in steps for _, power_w in step]
    if not steps or max(levels_w) < (1 + _STEADY_SHARE) * min(levels_w) + _STEADY_W:
        return None
    _, (time_s, _) = max(steps, key=lambda step: abs(step[1][1] - step[0][1]))
    return time_s, max(levels_w) - min(levels_w)
