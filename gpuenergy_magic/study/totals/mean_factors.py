"""One set of factors for parts that were measured under different ones, as at two sites."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...analysis.result import Result
from ...factors import J_PER_KWH, UsedFactors
from .parts import Part


def with_factors(result: Result, today: UsedFactors) -> Result:
    """A result with its own factors, or with today's if it has neither a price nor a carbon one."""
    own = result.factors
    unpriced = own is None or (own.price_per_kwh is None and own.co2_g_per_kwh is None)
    return replace(result, factors=today) if unpriced else result


def mean_factors(parts: Sequence[Part], today: UsedFactors) -> UsedFactors:
    """Factors that give the sum of the parts' costs, and of their carbon."""
    energies_j: defaultdict[UsedFactors, float] = defaultdict(float)
    for part in parts:
        if kept_j := part.kept_j:
            energies_j[part.result.factors or today] += kept_j
    if len(energies_j) < 2:
        return next(iter(energies_j), today)
    facility_kwh = sum(own.facility_kwh(energy_j) for own, energy_j in energies_j.items())

    def mean(figure: Callable[[UsedFactors, float], float | None]) -> float | None:
        known = [v for pair in energies_j.items() if (v := figure(*pair)) is not None]
        return sum(known) / facility_kwh if len(known) == len(energies_j) else None

    currency, *other_currencies = {own.currency for own in energies_j}
    pue = max(facility_kwh * J_PER_KWH / sum(energies_j.values()), 1.0)
    return UsedFactors(
        price_per_kwh=None if other_currencies else mean(UsedFactors.cost),
        currency="" if other_currencies else currency,
        co2_g_per_kwh=mean(UsedFactors.co2_g),
        pue=pue if any(own.pue for own in energies_j) else None,
        note=(
            "The measurements have different factors. A total takes their means by energy, and "
            "has a figure only if all have its factor, and cost only in one currency."
        ),
    )
