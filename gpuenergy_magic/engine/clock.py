"""The time base that every process on a host shares."""

import sys
import time
from contextlib import suppress
from functools import cache

if sys.platform == "linux":

    def now_s() -> float:
        """Seconds since boot. It never steps, and it counts sleep, which so shows as a gap."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)
else:
    now_s = time.monotonic


@cache
def boot_id() -> str:
    """Which boot `now_s` counts from, or "" where the host does not say."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


class Clock:
    """The host's clocks, as an object that tests can replace."""

    def now_s(self) -> float:
        return now_s()

    def wall_s(self) -> float:
        return time.time()

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)


class ManualClock(Clock):
    """A clock that moves only when slept on, so that a simulated day takes minutes."""

    def __init__(self, start_s: float = 1000.0) -> None:
        self.time_s = start_s
        self.wall_offset_s = 1.7e9

    def now_s(self) -> float:
        return self.time_s

    def wall_s(self) -> float:
        return self.time_s + self.wall_offset_s

    def sleep(self, duration_s: float) -> None:
        self.time_s += duration_s
