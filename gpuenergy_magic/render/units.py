"""Numbers as people read them, with no more digits than the uncertainty supports."""

import math

_ENERGY_UNITS = ((3.6e6, "kWh", 3.6e6), (1e5, "Wh", 3600.0), (1e4, "kJ", 1e3), (1.0, "J", 1.0))


def energy_unit(energy_j: float) -> tuple[str, float]:
    """The unit to show an energy in, and its size in joules."""
    for least_j, name, size_j in _ENERGY_UNITS:
        if abs(energy_j) >= least_j:
            return name, size_j
    if energy_j == 0:
        return "J", 1.0
    return ("mJ", 1e-3) if abs(energy_j) >= 1e-3 else ("µJ", 1e-6)


def with_interval(value: float, half_width: float | None) -> str:
    """ "412.6 ± 0.9". The interval has one digit, or two if the first is 1 or 2, rounded up."""
    if not half_width:
        return significant(value)
    places = -math.floor(math.log10(half_width))
    places += half_width * 10.0**places < 3
    shown = math.ceil(half_width * 10.0**places - 1e-9) / 10.0**places
    # However wide its interval, a figure that is not zero must not read as zero.
    own = places if round(value, places) or not value else -math.floor(math.log10(abs(value)))
    return f"{round(value, own):.{max(own, 0)}f} ± {shown:.{max(places, 0)}f}"


def significant(value: float, digits: int = 3) -> str:
    """At least this many digits, and never an exponent."""
    places = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:.{max(places, 0)}f}"


def energy(
    energy_j: float | None, uncertainty_j: float | None = None, complete: bool = True
) -> str:
    if energy_j is None:
        return "unknown"
    unit, size_j = energy_unit(max(energy_j, uncertainty_j or 0.0))
    figure = with_interval(energy_j / size_j, uncertainty_j and uncertainty_j / size_j)
    return f"{'' if complete else 'at least '}{figure} {unit}"


def duration(duration_s: float) -> str:
    if duration_s >= 3600:
        return "{} h {:02d} min".format(*divmod(round(duration_s / 60), 60))
    if duration_s >= 120:
        return "{} min {:02d} s".format(*divmod(round(duration_s), 60))
    if duration_s >= 0.9995 or duration_s == 0:
        return f"{significant(duration_s)} s"
    if duration_s >= 1e-3:
        return f"{significant(duration_s * 1e3)} ms"
    return f"{significant(duration_s * 1e6)} µs"


def quantity(value: float | None, unit: str) -> str:
    """A whole number of watts, megahertz or degrees."""
    return "unknown" if value is None else f"{value:.0f}{'' if unit == '%' else ' '}{unit}"


def printable(text: str) -> str:
    """A user's text on one line, unable to steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def rounded_energy(energy_j: float, uncertainty_j: float | None) -> str:
    """A figure shown without an interval, cut to the digits that this uncertainty supports."""
    if not uncertainty_j:
        return energy(energy_j)
    unit, size_j = energy_unit(max(energy_j, uncertainty_j))
    places = -math.floor(math.log10(uncertainty_j / size_j))
    return f"{round(energy_j / size_j, places):.{max(places, 0)}f} {unit}"


def count(amount: float) -> str:
    return f"{amount:,.0f}" if amount == round(amount) else significant(amount)


def shortened(text: str, length: int) -> str:
    """`printable`, and no longer than this."""
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"
