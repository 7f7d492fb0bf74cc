"""The energy counters of processors and memory (RAPL), from Linux's powercap files.

The layout is that of the kernel's Documentation/power/powercap, and the names are those that
drivers/powercap/intel_rapl_common.c gives.
"""

import glob
import math
import os
import re
from contextlib import suppress

from ..system.clock import next_multiple_s, now_s
from .protocol import CpuSink, Zone, ZoneKind

POWERCAP = "/sys/class/powercap"
_CONTROL_TYPES = ("intel-rapl", "intel-rapl-mmio")
"""AMD's processors use "intel-rapl" too. "intel-rapl-mmio" is another way to the same counters."""
_KINDS: dict[str, ZoneKind] = {"package": "package", "dram": "dram"}
"""DRAM is listed under its package, but is not part of the package's count."""
_OVERLAPS = {
    "core": "it is part of its package",
    "uncore": "it is part of its package",
    "psys": "it covers the platform, which overlaps the other zones and perhaps the GPUs",
}
_SAME_COUNTER_J = 5.0
"""Two zones whose counts are this close have one counter. Counts range over 65,000 J or more."""
_ABSENT = "Linux shows no RAPL counters here, as is usual in virtual machines and containers."
_FORBIDDEN = "This user may not read {path}. An administrator can allow it."


class CpuMeter:
    """Reads each package and its DRAM at a steady pace. It holds no file open, and never raises."""

    def __init__(self, root: str, interval_s: float) -> None:
        self.zones: list[Zone] = []
        self.left_out: dict[str, str] = {}  # Why each of the host's other zones is not counted.
        self.problem = ""  # A sentence on why some or all zones cannot be read, or else empty.
        self._counters: dict[Zone, str] = {}
        self._interval_s, self._due_s = interval_s, -math.inf
        for control_type in _CONTROL_TYPES:
            # Nested zones are listed here too, as intel-rapl:0:1 beside intel-rapl:0.
            for directory in sorted(glob.glob(f"{glob.escape(root)}/{control_type}:*")):
                self._examine(directory)
        if not self._counters:
            self.left_out |= {zone.name: "it cannot be read" for zone in self.zones}
            self.zones, self.problem = [], self.problem or _ABSENT

    def _examine(self, directory: str) -> None:
        """Count a zone unless another covers it. An unreadable zone is kept, as unknown."""
        # Until its name is read, a zone may be one that should count.
        zone = Zone(os.path.basename(directory), "package", 0.0)
        try:
            name = _full_name(directory)
            word = name.rpartition("/")[2].partition("-")[0]
            if word not in _KINDS:
                self.left_out.setdefault(name, _OVERLAPS.get(word, "what it covers is not known"))
                return
            if any(other.name == name for other in self.zones):
                self.left_out[os.path.basename(directory)] = f"it is {name} a second time"
                return
            zone = Zone(name, _KINDS[word], _range_j(directory))
            _joules(counter := f"{directory}/energy_uj")
            if other_die := self._die_with_counter(name, counter):
                self.left_out[name] = f"it shows the same counter as {other_die.name}"
                return
            self._counters[zone] = counter
        except PermissionError as error:
            self.problem = self.problem or _FORBIDDEN.format(path=error.filename)
        except (OSError, ValueError) as error:
            self.problem = self.problem or f"{directory} cannot be read: {error}."
        self.zones.append(zone)

    def _die_with_counter(self, name: str, counter: str) -> Zone | None:
        """Return another die of the socket with the same counter, as some kernels show on AMD."""
        for zone, path in self._counters.items():
            if re.sub(r"-die-\d+", "", zone.name) == re.sub(r"-die-\d+", "", name):
                before_j, own_j, after_j = map(_joules, (path, counter, path))
                range_j = zone.range_j or math.inf
                low_j, high_j = before_j - _SAME_COUNTER_J, after_j + _SAME_COUNTER_J
                # Our reading lies between the other die's two readings, allowing for a wrap.
                if (own_j - low_j) % range_j <= (high_j - low_j) % range_j:
                    return zone
        return None

    def hurry(self) -> None:
        """Make the next step read, due or not."""
        self._due_s = -math.inf

    def step(self, sink: CpuSink) -> float:
        """Take the readings that are due, and return the time at which to step again."""
        if not self._counters:
            return math.inf
        if now_s() >= self._due_s:
            for zone, path in self._counters.items():
                # A zone disappears while its socket is offline. A short gap loses no energy.
                with suppress(OSError, ValueError):
                    sink.zone_counter(zone, now_s(), _joules(path))
            self._due_s = next_multiple_s(now_s(), self._interval_s)
        return self._due_s


def _full_name(directory: str) -> str:
    """Return a zone's name after those of its parents, as in "package-0/dram"."""
    name = _text(f"{directory}/name")
    if os.path.basename(directory).count(":") == 1:
        return name
    return f"{_full_name(directory.rpartition(':')[0])}/{name}"


def _range_j(directory: str) -> float:
    """Return where a zone's counter wraps, or 0 if that cannot be read."""
    with suppress(OSError, ValueError):
        return _joules(f"{directory}/max_energy_range_uj")
    return 0.0


def _joules(path: str) -> float:
    return int(_text(path)) / 1e6


def _text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode("ascii").strip()
