"""The site's factors for cost and carbon."""

from pathlib import Path

from gpuenergy_magic.engine.errors import GpuEnergyError
from gpuenergy_magic.engine.factors import Factors

from ..config import site_factors


def factors_of(directory: Path, notes: list[str]) -> Factors:
    """Never the reader's own factors, so that everyone sees the same cost for a job."""
    try:
        site = site_factors(directory)
    except GpuEnergyError as error:
        notes.append(f"Cost and carbon are left out. {error}")
        return Factors()
    return Factors(
        price_per_kwh=site.price_per_kwh,
        currency=site.currency,
        co2_g_per_kwh=site.co2_g_per_kwh,
        pue=None if site.pue == 1 else site.pue,
    )
