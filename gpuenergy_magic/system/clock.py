"""The time base that every process on a host shares. Tests replace `_clock` by a fake one."""

import math
import sys
import threading
import time
from contextlib import suppress
from functools import cache


class Clock:
    """The host's own clocks."""

    def now_s(self) -> float:
        if sys.platform == "linux":
            return time.clock_gettime(time.CLOCK_BOOTTIME)
        return time.perf_counter()  # on Windows, `monotonic` moves in steps of 16 ms

    def wall_s(self) -> float:
        return time.time()

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def wait(self, done: threading.Lock, timeout_s: float) -> bool:
        return done.acquire(timeout=timeout_s)


_clock = Clock()


def now_s() -> float:
    """Return the seconds since boot. They never step, and a suspend shows as a gap in readings."""
    return _clock.now_s()


def wall_s() -> float:
    """Return the seconds since 1970. They step when someone sets the clock."""
    return _clock.wall_s()


def sleep(duration_s: float) -> None:
    """Wait this long. A negative duration is no wait."""
    _clock.sleep(max(duration_s, 0.0))


def wait(done: threading.Lock, timeout_s: float) -> bool:
    """Take a lock that another thread will release. Return False if the time runs out first."""
    return _clock.wait(done, max(timeout_s, 0.0))


def next_multiple_s(time_s: float, interval_s: float) -> float:
    """Return the next multiple of an interval. Reads at such times share their wake-ups."""
    return (math.floor(time_s / interval_s + 1e-6) + 1) * interval_s


@cache
def boot_id() -> str:
    """Return the id of the boot that `now_s` counts from, or "" if the host does not say."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""
