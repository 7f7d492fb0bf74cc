"""The factors that turn energy into cost and carbon."""

from dataclasses import dataclass

import msgspec

J_PER_KWH = 3.6e6


class Factors(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None means that nobody has given one. There are no defaults."""

    price_per_kwh: float | None = None
    currency: str = ""
    co2_g_per_kwh: float | None = None
    pue: float | None = None
    """The facility's energy for each joule that its computers use."""

    def __post_init__(self) -> None:
        for name, least in (("price_per_kwh", 0), ("co2_g_per_kwh", 0), ("pue", 1)):
            value = getattr(self, name)
            if value is not None and not least <= value <= 1e9:
                raise ValueError(f"{name} is {value:g}, and must be from {least} to 1e9")

    def facility_kwh(self, energy_j: float) -> float:
        return energy_j / J_PER_KWH * (self.pue or 1.0)

    def cost(self, energy_j: float) -> float | None:
        price = self.price_per_kwh
        return None if price is None else self.facility_kwh(energy_j) * price

    def co2_g(self, energy_j: float) -> float | None:
        intensity = self.co2_g_per_kwh
        return None if intensity is None else self.facility_kwh(energy_j) * intensity


class UsedFactors(Factors, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """The factors that are saved with a result. A later release may have saved more."""

    note: str = ""
    """Sentences on any that could not be used, or that are means."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Priced:
    """For a result that has an `energy_j`: its factors, and the figures that follow.

    The figures are always worked out afresh, whatever was given for them.
    """

    factors: UsedFactors | None = None
    energy_kwh: float | None = None
    """The GPUs' own. Only `cost` and `co2_g` include the PUE."""
    cost: float | None = None
    co2_g: float | None = None

    def __post_init__(self) -> None:
        energy_j, factors = vars(self)["energy_j"], self.factors or Factors()
        known = energy_j is not None
        vars(self).update(
            energy_kwh=energy_j / J_PER_KWH if known else None,
            cost=factors.cost(energy_j) if known else None,
            co2_g=factors.co2_g(energy_j) if known else None,
        )
