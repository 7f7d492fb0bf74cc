"""Choosing the site's factors for cost and carbon that apply to a report."""

from pathlib import Path

from msgspec.structs import replace

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.factors import Factors

from ...config import site_factors
from .consumption import Totals
from .job_lookup import Listing


def factors_of(directory: Path, found: Listing | Totals, cluster: str | None) -> Factors:
    """Find the site's factors for a report. If they cannot be had, its notes say why.

    The reader's own are never used, so that everyone sees the same cost for a job.
    """
    clusters = {job.last.cluster for job in found.jobs} if isinstance(found, Listing) else set()
    try:
        site = site_factors(directory, [cluster] if cluster else clusters)
    except GpuEnergyError as error:
        found.notes.append(f"Cost and carbon are left out. {error}")
        return Factors()
    # A site that gives no PUE has 1 stored for it.
    return replace(site, pue=None) if site.pue == 1 else site
