"""What the columns of a log mean, from their names and from their first cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...arrays import Floats
from ...system.input_limits import MAX_COLUMNS
from ..cells import TIME_UNITS, Units, numbers, slug, split_line
from .times import NO_COLONS, STAMP

POWER_ROLES = ("instant", "average", "power")
"""Best first. Plain "power" does not say which source it is, and is taken as the average."""
IDENTITY_ROLES = ("uuid", "index", "bus_id", "serial", "name")
POWER_UNITS: Units = {"W": 1, "watt": 1, "watts": 1, "mw": 1e-3, "kw": 1e3, "uw": 1e-6}
POWER_UNITS |= {"milliwatts": 1e-3, "microwatts": 1e-6, "kilowatts": 1e3}
_MHZ: Units = {"MHz": 1, "ghz": 1e3}
_SHARE: Units = {"%": 1, "pct": 1, "percent": 1}
_REASON = r"clocks_(event|throttle)_reasons_"
ROLES: dict[str, tuple[str, Units]] = {
    "time": (r"time_?stamp|time|date_?time|elapsed(_time)?|t", TIME_UNITS),
    "date": (r"date", {}),
    "instant": (r"(power_draw_|gpu_)?instant", POWER_UNITS),
    "average": (r"(power_draw_|gpu_)?average", POWER_UNITS),
    "power": (r"(gpu_)?power(_draw|_usage)?|pwr", POWER_UNITS),
    "true_power": (r"true_power", POWER_UNITS),
    "uuid": (r"(gpu_)?uuid", {}),
    "index": (r"(gpu_)?(index|idx)|gpu(_id)?", {}),
    "bus_id": (r"(pci|gpu)_bus_id", {}),
    "serial": (r"(gpu_)?serial", {}),
    "name": (r"(gpu_)?name", {}),
    "driver": (r"driver_version", {}),
    "host": (r"(host|node)(_?name)?", {}),
    "graphics_clock_mhz": (r"clocks_(current_)?(graphics|gr)|gpu_clock", _MHZ),
    "sm_clock_mhz": (r"clocks_(current_)?sm|pclk", _MHZ),
    "memory_clock_mhz": (r"clocks_(current_)?(memory|mem)|mclk|memory_clock", _MHZ),
    "temperature_c": (r"(gpu_)?temperature(_gpu)?|g?temp", {"C": 1}),
    "utilization_pct": (r"utilization(_gpu)?|sm|gpu_(load|usage|util|utilization)", _SHARE),
    "memory_mib": (r"memory_used|fb", {"MiB": 1, "mb": 1, "gib": 1024}),
    "enforced_limit_w": (r"enforced_power_limit", POWER_UNITS),
    "requested_limit_w": (r"power_limit", POWER_UNITS),
    "reasons": (_REASON + "active", {}),
    "power_throttled": (_REASON + "sw_power_cap|pviol", _SHARE),
    "thermal_throttled": (_REASON + "sw_thermal_slowdown|tviol", _SHARE),
}
"""For each role, a pattern for its names, and the units that may follow a name."""
_LOOSE_NAMES = {
    "time": r"(_?(relative|rel|wall|unix|epoch|elapsed|time|timestamp|ts|offset))*",
    "power": r"(_?(gpu|board|nvml|power|pwr|draw|usage|used|consumption))*",
}
"""These count only with a unit, and only if no column has an exact name for the role."""
_ANY_NAME = re.compile("|".join(pattern for pattern, _ in ROLES.values()))
_KNOWN_UNITS = {unit.lower() for _, units in ROLES.values() for unit in units}
_GPU_NUMBER = re.compile(r"(?:^|_)(?:system_)?(?:gpu|cuda|card|device)s?_?([0-9]{1,2})(?=_|$)")
_UNIX_TIME = r"[1-3]\d{9}(\d{3}){0,3}([.,]\d+)?"
_MOST_LISTED = 12
"""A --columns flag for a wider table gives only the columns that change."""
_VALUE = re.compile(r"['+-]?[.,]?\d[\d.,:/ eE+-]*[a-zA-Z%]{0,5}|\[\D+\]|N/A")


class LogColumn(NamedTuple):
    """A column whose name is understood."""

    place: int
    role: str
    scale: float | None
    """The size of the unit in the name, if the name has a unit."""
    gpu: str
    """The GPU's number, in a table that has columns for each GPU. Otherwise empty."""
    loose: bool
    """Whether the name is one of `_LOOSE_NAMES`."""

    @property
    def quantity(self) -> tuple[str, str]:
        """What is measured, and on which GPU. All sources of power are one quantity."""
        return "power" if self.role in POWER_ROLES else self.role, self.gpu


def unit_in(name: str, units: Units) -> str:
    """Return the shortest spelling of the unit in a name, or the usual unit if it has none."""
    sizes = {unit.lower(): size for unit, size in units.items()}
    size = next((sizes[word] for word in slug(name).split("_")[::-1] if word in sizes), 1)
    return next(unit for unit in sizes if sizes[unit] == size)


@lru_cache(4096)
def column_named(place: int, name: str) -> LogColumn | None:
    """Return None unless the whole name is understood, so that "power (%)" is not the power."""
    gpu = _GPU_NUMBER.search(words := slug(name))
    words = _GPU_NUMBER.sub("", words).strip("_")
    words = "utilization" if gpu and words == "gpu" else words  # as W&B names it
    stem, _, unit = words.rpartition("_")
    if not _ANY_NAME.fullmatch(words) and unit not in _KNOWN_UNITS:
        return None
    for role, (pattern, units) in ROLES.items():
        scale = {name.lower(): size for name, size in units.items()}.get(unit)
        exact = re.fullmatch(pattern, words if scale is None else stem)
        # Alone, "min", "h" and "w" are as likely to be something other than a unit.
        has_unit = scale and (gpu or words not in ("min", "h", "w"))
        if exact or (role in _LOOSE_NAMES and has_unit and re.fullmatch(_LOOSE_NAMES[role], stem)):
            return LogColumn(place, role, scale, gpu[1] if gpu else "", not exact)
    return None


@dataclass(frozen=True)
class TableLayout:
    """A table's column names and delimiter, with a sample of its rows."""

    names: tuple[str, ...]
    delimiter: str
    header: str | None = None
    """The header line itself, which a log may repeat."""
    cells: Sequence[list[str]] = ()
    """The sample: each column's first cells."""

    def with_sample(self, lines: Sequence[str]) -> "TableLayout":
        """Return the layout with a sample of the lines that have its width and hold a value."""
        width, rows = len(self.names), []
        for line in lines:
            cells = [cell[:100] for cell in split_line(line, self.delimiter)]
            fits = len(cells) >= width and not any(cells[width:])
            if fits and not line.startswith("#") and any(map(_VALUE.fullmatch, cells)):
                rows.append(cells)
        return replace(self, cells=[[row[place] for row in rows] for place in range(width)])

    def renamed(self, names: dict[int, str]) -> "TableLayout":
        """Return the layout with new names for the columns at some places."""
        return replace(self, names=tuple(names.get(p, name) for p, name in enumerate(self.names)))

    def flag(self, names: dict[int, str]) -> str:
        """Return the --columns flag with which a user can give some columns new names."""
        if self.header and len(self.names) > _MOST_LISTED:
            changed = ",".join(f"{place + 1}={name}" for place, name in sorted(names.items()))
            return f"--columns {changed or 'NUMBER=power_w'}"
        listed = (names.get(p) or slug(name) or "skip" for p, name in enumerate(self.names))
        return "--columns " + ",".join(listed)

    @cached_property
    def known(self) -> dict[int, LogColumn]:
        """The columns that are understood, by place. An exact name overrides a loose name."""
        found = [
            one for p, name in enumerate(self.names[:MAX_COLUMNS]) if (one := column_named(p, name))
        ]
        exact = {one.quantity for one in found if not one.loose}
        return {one.place: one for one in found if not (one.loose and one.quantity in exact)}

    @cached_property
    def gpus(self) -> dict[str, dict[str, LogColumn]]:
        """The first column of each role, for each GPU that has a power column of its own.

        A table with no such GPU has the single key "".
        """
        by_gpu: dict[str, dict[str, LogColumn]] = {"": {}}
        for column in self.known.values():
            by_gpu.setdefault(column.gpu, {}).setdefault(column.role, column)
        shared = by_gpu.pop("")
        common = {role: column for role, column in shared.items() if role not in POWER_ROLES}
        gpus = {gpu: common | own for gpu, own in by_gpu.items() if own.keys() & set(POWER_ROLES)}
        return gpus or {"": shared}

    @property
    def columns(self) -> dict[str, LogColumn]:
        """The first GPU's columns, by role."""
        return next(iter(self.gpus.values()))

    @property
    def power_places(self) -> list[int]:
        return [place for place, column in self.known.items() if column.role in POWER_ROLES]

    @property
    def unknown_places(self) -> list[int]:
        return [place for place in range(len(self.names)) if place not in self.known]

    @property
    def rows(self) -> int:
        """The number of rows in the sample."""
        return len(self.cells[0]) if self.cells else 0

    def mostly(self, place: int, pattern: str) -> bool:
        """Return whether most of a column's cells match, apart from empty cells and "[N/A]"."""
        filled = [cell for cell in self.cells[place] if cell and not re.match(r"\[\D", cell)]
        return sum(bool(re.fullmatch(pattern, cell, re.I)) for cell in filled) > len(filled) / 2

    def numbers(self, place: int) -> Floats:
        """Return a column's sample in watts or seconds."""
        scale = self.known[place].scale if place in self.known else None
        return numbers(self.cells[place], self.delimiter, POWER_UNITS | TIME_UNITS, scale or 1)

    def rises(self, place: int, strictly: bool = False) -> bool:
        if self.rows < 3 or self.cells[place][0] == self.cells[place][-1]:
            return False
        steps = np.diff(self.numbers(place))
        return bool((steps > 0 if strictly else steps >= 0).all())

    def is_clock(self, place: int) -> bool:
        """Return whether a column holds time stamps or Unix times."""
        if self.mostly(place, _UNIX_TIME):
            # Unlike a count of bytes, Unix times rise and keep their leading digits.
            times = [cell for cell in self.cells[place] if re.fullmatch(_UNIX_TIME, cell)]
            return times[0] < times[-1] and times[0][:3] == times[-1][:3]
        return self.mostly(place, STAMP.pattern) or self.mostly(place, NO_COLONS)
