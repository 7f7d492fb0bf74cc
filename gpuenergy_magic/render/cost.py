"""Cost and carbon, always with the factors that they came from."""

from typing import Protocol

from ..errors import GpuEnergyError
from ..factors import Factors, configured_factors
from . import units


class HasEnergy(Protocol):
    @property
    def energy_j(self) -> float | None: ...
    @property
    def complete(self) -> bool: ...


def line(result: HasEnergy) -> str:
    """One line of plain text, empty where nothing is configured. It never raises."""
    try:
        factors = configured_factors()
    except GpuEnergyError as error:
        return units.printable(f"Cost and carbon are left out. {error}")
    return describe(result.energy_j, result.complete, factors)


def describe(energy_j: float | None, complete: bool, factors: Factors) -> str:
    if energy_j is None:
        return ""
    bound = "" if complete else "at least "
    currency = f" {units.printable(factors.currency)}".rstrip()
    parts = []
    if (cost := factors.cost(energy_j)) is not None:
        amount = f"{cost:.2f}" if cost >= 0.1 else units.significant(cost, 2)
        parts.append(f"cost {bound}{amount}{currency} at {factors.price_per_kwh:g}{currency}/kWh")
    if (co2_g := factors.co2_g(energy_j)) is not None:
        parts.append(f"{bound}{_mass(co2_g)} CO₂e at {factors.co2_g_per_kwh:g} g/kWh")
    if not parts:
        return ""
    overhead = "no PUE applied" if factors.pue is None else f"PUE {factors.pue:g}"
    return f"GPU only: {' · '.join(parts)} · {overhead}"


def _mass(mass_g: float) -> str:
    scales = ((1e6, "t"), (1e3, "kg"), (1.0, "g"), (1e-3, "mg"))
    size_g, unit = next((scale for scale in scales if mass_g >= scale[0]), (1e-6, "µg"))
    return f"{units.significant(mass_g / size_g, 2)} {unit}"
