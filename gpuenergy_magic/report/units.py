"""Writes numbers for people, with no more digits than the uncertainty supports."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..results.usage import HasEnergy

# A unit is used from its least value on: (least value, name, size).
_TIME_UNITS = ((1.0, "s", 1.0), (1e-3, "ms", 1e-3), (1e-6, "µs", 1e-6), (0.0, "ns", 1e-9))
_TIMELINE_UNITS = ((10800.0, "h", 3600.0), (600.0, "min", 60.0), (0.1, "s", 1.0), (0.0, "ms", 1e-3))
_ENERGY_UNITS = ((3.6e6, "kWh", 3.6e6), (1e5, "Wh", 3600.0), (1e4, "kJ", 1e3), (1.0, "J", 1.0))
_PLURALS = (
    (r"(?<=[lprt])ies$", "y"),
    (r"(?<=tch|rch|.sh|.ss|.ox)es$", ""),
    (r"(?<=\w[^ius])s$", ""),
)
"""English plural endings, each with its singular: queries, batches, tokens."""


class Amount(str):
    """An energy or a time as text. A table can write it again in the unit of a larger one."""

    size: float
    write: Callable[[float], str]
    """Writes the amount for a column whose largest amount has the given size."""

    def __new__(cls, size: float, write: Callable[[float], str]) -> "Amount":
        amount = super().__new__(cls, write(size))
        amount.size, amount.write = size, write
        return amount

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # `write` cannot be pickled


def in_one_unit(cells: Sequence[str]) -> list[str]:
    """Return a column's cells, with its energies or times in the unit of the largest."""
    largest = max((cell.size for cell in cells if isinstance(cell, Amount)), default=0.0)
    return [cell.write(largest) if isinstance(cell, Amount) else cell for cell in cells]


def energy_unit(energy_j: float) -> tuple[str, float]:
    """Return the unit to show an energy in, and its size in joules."""
    for least_j, name, size_j in _ENERGY_UNITS:
        if abs(energy_j) >= least_j:
            return name, size_j
    if energy_j == 0:
        return "J", 1.0
    return ("mJ", 1e-3) if abs(energy_j) >= 1e-3 else ("µJ", 1e-6)


def time_unit(duration_s: float, *, timeline: bool = False) -> tuple[str, float]:
    """Return the unit to show a time in, and its size in seconds. Timelines also use min and h."""
    choices = _TIMELINE_UNITS if timeline else _TIME_UNITS
    _, name, size_s = next((one for one in choices if duration_s >= one[0]), choices[-1])
    return name, size_s


def at_least(complete: bool) -> str:
    """Return the words that go before a figure if it is a lower bound."""
    return "" if complete else "at least "


def with_interval(value: float, half_width: float | None) -> str:
    """Write "412.6 ± 0.9". The interval is rounded up to 1 digit, or 2 if it starts with 1 or 2."""
    if not half_width:
        return significant(value)
    places = -math.floor(math.log10(half_width))
    if half_width * 10.0**places < 3:
        places += 1
    shown = math.ceil(half_width * 10.0**places - 1e-9) / 10.0**places
    # However wide its interval, a figure that is not zero must not read as zero.
    own = places if round(value, places) or not value else -math.floor(math.log10(abs(value)))
    return f"{round(value, own):.{max(own, 0)}f} ± {shown:.{max(places, 0)}f}"


def significant(value: float, digits: int = 3) -> str:
    """Write a number with at least this many digits, and never an exponent."""
    places = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:.{max(places, 0)}f}"


def energy(
    energy_j: float | None, uncertainty_j: float | None = None, complete: bool = True
) -> str:
    if energy_j is None:
        return "unknown"

    def write(largest_j: float) -> str:
        unit, size_j = energy_unit(largest_j)
        figure = with_interval(energy_j / size_j, uncertainty_j and uncertainty_j / size_j)
        return f"{at_least(complete)}{figure} {unit}"

    return Amount(max(abs(energy_j), uncertainty_j or 0.0), write)


def energy_of(figures: "HasEnergy", shares: float = 1.0) -> str:
    """Write an energy with its interval, both divided by `shares`."""
    energy_j, half_j = (j and j / shares for j in (figures.energy_j, figures.uncertainty_j))
    return energy(energy_j, half_j, figures.complete)


def duration(duration_s: float) -> str:
    if duration_s >= 3600:
        return "{} h {:02d} min".format(*divmod(round(duration_s / 60), 60))
    if duration_s >= 120:
        return "{} min {:02d} s".format(*divmod(round(duration_s), 60))

    def write(largest_s: float) -> str:
        unit, size_s = time_unit(max(largest_s / 0.9995, 1e-6) if largest_s else 1.0)
        return f"{significant(duration_s / size_s)} {unit}"

    return Amount(duration_s, write)


def duration_with_interval(duration_s: float, half_s: float | None) -> str:
    """Write a time with its interval, which is shown as no less than 1/3000 of it."""

    def write(largest_s: float) -> str:
        unit, size_s = time_unit(largest_s)
        half = half_s and max(half_s, duration_s / 3000) / size_s
        return f"{with_interval(duration_s / size_s, half)} {unit}"

    return Amount(duration_s, write)


def quantity(value: float | None, unit: str) -> str:
    """Write a whole number with its unit, such as watts, megahertz or degrees."""
    return "unknown" if value is None else f"{value:.0f}{'' if unit == '%' else ' '}{unit}"


def share(part: float | None, whole: float | None) -> str:
    """Write a percentage, or "" if it is unknown."""
    return f"{part / whole:.0%}" if part is not None and whole else ""


def printable(text: str) -> str:
    """Escape control characters, so that text keeps to one line and cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def rounded_energy(energy_j: float, uncertainty_j: float | None) -> str:
    """Write an energy without its interval, rounded to the digits that the interval supports."""
    if not uncertainty_j:
        return energy(energy_j)
    unit, size_j = energy_unit(max(energy_j, uncertainty_j))
    places = -math.floor(math.log10(uncertainty_j / size_j))
    return f"{round(energy_j / size_j, places):.{max(places, 0)}f} {unit}"


def count(amount: float) -> str:
    return f"{amount:,.0f}" if amount == round(amount) else significant(amount)


def counted(number: int, noun: str) -> str:
    """Write "1 run" or "1,200 runs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def per(unit: str | None) -> str:
    """Write "per token" for the unit "tokens", or "per execution" for no unit."""
    singular = unit or "execution"
    for plural, ending in _PLURALS:
        if re.search(plural, singular):
            return f"per {re.sub(plural, ending, singular)}"
    return f"per {singular}"


def shortened(text: str, length: int) -> str:
    """Make text `printable`, and cut it to this length with an ellipsis."""
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"
