"""Declaring options and parsing their values, for both the commands and the magics."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..errors import GpuEnergyError


def parse_positive(text: str) -> float:
    """Return a number above 0. NaN and infinity are refused."""
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise GpuEnergyError(f"{text!r} is not a number above 0.")


def parse_percentage(text: str) -> float:
    """Return 0.01 for "1%". A bare 0.5 is refused, since it could mean 50% or 0.5%."""
    if not text.endswith("%") or parse_positive(text[:-1]) >= 100:
        raise GpuEnergyError(f"{text!r} is not a percentage under 100, such as 1%.")
    return float(text[:-1]) / 100


def parse_rise(rise: float | str) -> float:
    """Turn "5%" or 0.05 into 0.05. Refuse 5 and "0.5", which may be meant in per cent."""
    text = str(rise).strip()
    with suppress(ValueError):
        if text.endswith("%") and 0 <= float(text[:-1]) < math.inf:
            return float(text[:-1]) / 100
        if not isinstance(rise, str) and 0 <= float(text) < 1:
            return float(text)
    raise GpuEnergyError(f"{rise!r} is not a rise in per cent, such as 5%.")


_UNITS = {"WATTS": "_w", "SECONDS": "_s"}


class Option(NamedTuple):
    """An option of a command or a magic."""

    usage: str
    """The flag and its value, as in "--label TEXT". A flag with no value is a switch."""
    help: str
    parse: Callable[..., object] | None = None
    """Turns the text into a value, or raises `GpuEnergyError`. By default it stays text."""
    key: str = ""

    @property
    def flag(self) -> str:
        return self.usage.partition(" ")[0]

    @property
    def metavar(self) -> str:
        return self.usage.partition(" ")[2]

    @property
    def name(self) -> str:
        """`key`, or else the flag and its unit: "--power-limit WATTS" gives `power_limit_w`."""
        return self.key or self.flag.lstrip("-").replace("-", "_") + _UNITS.get(self.metavar, "")


LABEL = Option("--label TEXT", "A name for the measurement.")
PER_UNIT = Option("--per UNIT", "Give figures per this unit of work. By default, the first.")
METRICS = Option(
    "--metrics URL", "Take counts from a server's Prometheus page, and measure that server's GPUs."
)
POWER_LIMIT = Option(
    "--power-limit WATTS", "Hold the GPUs to this limit meanwhile. It takes root.", parse_positive
)
