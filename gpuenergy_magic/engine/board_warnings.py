"""What to tell the user about one GPU's figures."""

import numpy as np

from .estimate.counter import CounterCheck
from .estimate.energy import Estimate
from .result import LimitChange
from .sensor import SensorProfile

PART_TIME = "This sensor watches only"
"""How the warning begins that repeats with shifted starts make needless."""
UNKNOWN_SENSOR = (
    "This card's sensor is not known, so a cautious profile and a wider interval were used. "
    "`gpuenergy calibrate` measures it."
)


def describe_changes(start_w: float | None, changes: list[LimitChange]) -> str:
    limits_w = [start_w, *(change.enforced_w for change in changes[:4])]
    steps = " to ".join("unknown" if watts is None else f"{watts:g} W" for watts in limits_w)
    more = f", and {len(changes) - 4} more times" if len(changes) > 4 else ""
    return f"The power limit changed during the measurement, from {steps}{more}."


def energy_warnings(
    estimate: Estimate, profile: SensorProfile, check: CounterCheck | None, missing_s: float
) -> list[str]:
    warnings = []
    if missing_s >= 1e-5:
        first_s = estimate.nodes_s[np.isnan(estimate.corrected_w).argmax()] - estimate.nodes_s[0]
        warnings.append(
            f"There is a gap in the power readings: {missing_s:.2f} s in all, first at "
            f"{first_s:.2f} s. That energy is unknown and is not in the total."
        )
    if estimate.bridged_s:
        warnings.append(
            f"There is a gap of {estimate.bridged_s:.2f} s in the power readings. The driver's "
            "energy counter gave the energy for that time."
        )
    if check is not None and check.restarted:
        warnings.append("The driver's energy counter restarted, so the samples alone were used.")
    if check is not None and not check.agrees:
        warnings.append(
            f"The driver's energy counter gives {check.counter_j:.1f} J where the power samples "
            f"give {check.sampled_j:.1f} J. The samples were used, and the interval covers both."
        )
    if estimate.restless:
        warnings.append(
            f"{PART_TIME} {profile.response_s * 1e3:.0f} ms of every "
            f"{profile.period_s * 1e3:.0f} ms, by its profile, and the load changes quickly, so "
            "the interval is wide. A longer run narrows it, as do repeats with pauses of varying "
            "length."
        )
    return warnings
