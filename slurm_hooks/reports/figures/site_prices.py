"""The site's factors for cost and carbon."""

from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.factors import Factors

from ...config import site_factors
from .consumption import Totals
from .job_lookup import Listing


def factors_of(directory: Path, found: Listing | Totals, cluster: str | None) -> Factors:
    """Never the reader's own factors, so that everyone sees the same cost for a job."""
    clusters = {job.last.cluster for job in found.jobs} if isinstance(found, Listing) else set()
    try:
        site = site_factors(directory, [cluster] if cluster else clusters)
    except GpuEnergyError as error:
        found.notes.append(f"Cost and carbon are left out. {error}")
        return Factors()
    return Factors(
        price_per_kwh=site.price_per_kwh,
        currency=site.currency,
        co2_g_per_kwh=site.co2_g_per_kwh,
        pue=None if site.pue == 1 else site.pue,
    )
