"""What the columns of a log mean, by the names that nvidia-smi and people give them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .timestamps import TIME_UNITS

POWER_ROLES = ("instant", "average", "power")
"""Best first. Plain "power" does not say which source it is, and is taken as the average."""
IDENTITY_ROLES = ("uuid", "index", "bus_id", "serial", "name")
POWER_UNITS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "mw": 1e-3, "kw": 1e3, "uw": 1e-6}
STATUS_UNITS = {"w": 1.0, "mhz": 1.0, "c": 1.0, "%": 1.0, "mib": 1.0, "mb": 1.0}

_REASON = r"clocks_(event|throttle)_reasons_"
_NAMES = {
    "time": r"time_?stamp|time|date_?time|elapsed(_time)?|t|seconds",
    "date": r"date",
    "instant": r"(power_draw_)?instant",
    "average": r"(power_draw_)?average",
    "power": r"(gpu_)?power(_draw|_usage)?|pwr|watts",
    "true_power": r"true_power",
    "uuid": r"(gpu_)?uuid",
    "index": r"(gpu_)?(index|idx)|gpu(_id)?",
    "bus_id": r"(pci|gpu)_bus_id",
    "serial": r"(gpu_)?serial",
    "name": r"(gpu_)?name",
    "driver": r"driver_version",
    "host": r"(host|node)(_?name)?",
    "graphics_clock_mhz": r"clocks_(current_)?(graphics|gr)",
    "sm_clock_mhz": r"clocks_(current_)?sm|pclk",
    "memory_clock_mhz": r"clocks_(current_)?(memory|mem)|mclk",
    "temperature_c": r"temperature(_gpu)?|g?temp",
    "utilization_pct": r"utilization(_gpu)?|sm",
    "memory_mib": r"memory_used|fb",
    "enforced_limit_w": r"enforced_power_limit",
    "requested_limit_w": r"power_limit",
    "reasons": _REASON + "active",
    "power_throttled": _REASON + "sw_power_cap|pviol",
    "thermal_throttled": _REASON + "sw_thermal_slowdown|tviol",
}
_UNITS = {**STATUS_UNITS, **POWER_UNITS, **TIME_UNITS, "pct": 1.0}
_COPY = re.compile(r"\.[0-9]+\s*$")
"""How pandas tells columns of one name apart."""


class Column(NamedTuple):
    place: int
    scale: float | None = None
    """The size of the unit that the header gives, if it gives one."""


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    columns: dict[str, Column]
    """By role: a key of the table of names."""
    header: str | None = None
    """The header line itself, which may come again."""
    twin: str | None = None
    """The name of a second column of the same kind of power."""

    @property
    def has_power(self) -> bool:
        return any(role in self.columns for role in POWER_ROLES)


def named_layout(names: list[str], delimiter: str, header: str | None = None) -> Layout:
    columns: dict[str, Column] = {}
    twin = None
    for place, name in enumerate(names):
        words = re.findall(r"[a-z0-9]+", _COPY.sub("", name[:100]).lower().replace("µ", "u"))
        scale = _UNITS.get(words[-1]) if len(words) > 1 else None
        plain = "_".join(words if scale is None else words[:-1])
        for role, pattern in _NAMES.items():
            if re.fullmatch(pattern, plain):
                twin = name.strip() if role in POWER_ROLES and role in columns else twin
                columns.setdefault(role, Column(place, scale))
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)
    return Layout(delimiter, width, columns, header, twin)
