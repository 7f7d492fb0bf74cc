"""Dividing each loop's energy among its phases, and how well each label's share is known."""

from dataclasses import dataclass, replace

import numpy as np

from .arrays import Z95, Flags, Floats, running_total
from .loop_design import Loops, Parts
from .loop_fit import LoopFit, fit_loop, prior_fit
from .power_log import PowerLog
from .sensor_profile import SensorProfile

_CHUNK = 50_000
_STUDENT = 2.36 / Z95
"""The scatter comes from eight stretches, which gives seven degrees of freedom."""
_EDGE_S = 0.0001
"""Work starts and stops this far from where the readings and the label put it."""
_LEAST_SHARE = 0.08
"""No label draws less than this share of a loop's mean: idle is a tenth of an H100's limit."""
_USUAL_OF_CEILING, _MOST_OF_MEAN = 0.55, 8.0
"""A label may draw about the card's limit, or if that is unknown eight times the loop's mean."""
_SLOWEST_LAG_S = 0.5
"""That of a mean over 1 s."""
_IN_STEP = 3.0
"""A loop is in step if drifting against the sensor would cut a variance this many times."""
_UNSTEADY_SHARE, _UNSTEADY_PART = 0.08, 0.25
"""Readings that stray by the first share of the power show labels that are not steady. A label is
named if it accounts for the second share of that. A card at its limit strays by half as much."""
_UNSTEADY_BIAS = 0.25
"""This share of the energy that one reading leaves unexplained may cross an edge in every pass."""


@dataclass(frozen=True)
class LoopEnergy:
    energy_j: Floats
    """For each phase of the loops. NaN is unknown."""
    uncertainty_w: Floats
    """For each kind, half the 95% interval of its mean power. The loops' own comes on top."""
    systematic_w: Floats
    """The part of that which repeating the loop would not reduce."""
    single_w: Floats
    """For each kind, how far one phase may be from that mean without the readings showing it."""
    range_w: float
    """How far a label may be from it if it only shares a kind with others."""
    in_step: bool
    whole_j: float
    """If in step, how far that may put the loops' own energy off."""
    unsteady: Flags
    """For each kind."""


def divide_loops(
    log: PowerLog,
    profile: SensorProfile | None,
    loops: Loops,
    loops_j: Floats,
    known_s: Floats,
    ceiling_w: float,
) -> LoopEnergy:
    """Divide `loops_j`, each loop's energy. `known_s` is how much of each phase has any."""
    parts = Parts(loops, profile.period_s if profile else 1.0)
    mean_w = float(np.nansum(loops_j) / max(known_s.sum(), 1e-9))
    range_w = max(mean_w, min(_USUAL_OF_CEILING * ceiling_w, _MOST_OF_MEAN * mean_w), 1.0)
    if profile is None:
        fit = prior_fit(parts, mean_w, range_w)
    else:
        fit = fit_loop(loops, parts, log, profile, mean_w, range_w)
    fit = replace(fit, power_w=_above_floor_w(fit, parts, _LEAST_SHARE * mean_w))
    energy_j, parts_s = _modelled(fit, loops, parts)
    durations_s = loops.windows_s[:, 1] - loops.windows_s[:, 0]
    energy_j *= known_s / np.maximum(durations_s, 1e-12)
    scales = loops_j / np.maximum(np.add.reduceat(energy_j, loops.firsts), 1e-12)
    energy_j *= np.repeat(scales, np.diff(loops.firsts, append=len(energy_j)))
    energy_j[(known_s <= 0) & (durations_s > 0)] = np.nan

    means = parts.of_kinds * (parts_s + 1e-12)
    means /= means.sum(axis=1, keepdims=True)
    whole = parts_s / max(parts_s.sum(), 1e-12)
    # The loops' energy is given, so only a label's difference from their mean is in doubt.
    apart = means - whole

    def variance_w2(covariance_w2: Floats, rows: Floats = apart) -> Floats:
        found_w2: Floats = np.maximum(((rows @ covariance_w2) * rows).sum(axis=1), 0)
        return found_w2

    sampled_w2 = variance_w2(fit.sampled_w2)
    in_step = bool((sampled_w2 > _IN_STEP * variance_w2(fit.drifting_w2) + 1e-9).any())
    random_w2 = np.maximum(sampled_w2, _STUDENT**2 * variance_w2(fit.scatter_w2))
    strays_w2 = fit.varying_w2 * fit.shown
    unsteady = strays_w2 > _UNSTEADY_PART * strays_w2.sum()
    unsteady &= strays_w2.sum() > (_UNSTEADY_SHARE * mean_w) ** 2
    lasting_w2 = variance_w2(fit.timing_w2) + _at_edges_w(loops, means @ fit.power_w) ** 2
    look_s = profile.response_s + profile.period_s if profile else 0.0
    if unsteady.any():
        astray_w = _UNSTEADY_BIAS * fit.noise_w * look_s / (loops.usual_s + 1e-9)
        lasting_w2 += np.minimum(astray_w, range_w / Z95) ** 2
    if profile and profile.cautious:
        # A sensor that is not known may be slow, and then the labels differ more than they seem to.
        room_w = max(range_w - float(np.ptp(means @ fit.power_w)), 0.0) / Z95
        hidden_w = room_w * np.minimum(_SLOWEST_LAG_S / (loops.usual_s + 1e-9), 1)[parts.kinds]
        lasting_w2 += variance_w2(
            np.outer(hidden_w, hidden_w) * (parts.kinds[:, None] == parts.kinds)
        )
    whole_w = Z95 * np.sqrt(variance_w2(fit.sampled_w2 + fit.timing_w2, whole[None]))[0]
    blurring = np.maximum(look_s / (loops.usual_s + 1e-9), 1)
    return LoopEnergy(
        energy_j=energy_j,
        uncertainty_w=Z95 * np.sqrt(lasting_w2 + random_w2),
        systematic_w=Z95 * np.sqrt(lasting_w2 + variance_w2(fit.shrunk_w2)),
        single_w=np.minimum(Z95 * fit.noise_w * blurring, range_w),
        range_w=range_w,
        in_step=in_step,
        whole_j=float(whole_w * known_s.sum()) if in_step else 0.0,
        unsteady=unsteady,
    )


def _above_floor_w(fit: LoopFit, parts: Parts, floor_w: float) -> Floats:
    """The likeliest powers, given that no label's is below a floor."""
    means = parts.of_kinds / parts.of_kinds.sum(axis=1, keepdims=True)
    power_w, covariance_w2 = fit.power_w, fit.sampled_w2 + fit.timing_w2
    for _ in means:
        lowest = means[(means @ power_w).argmin()]
        if (lacking_w := floor_w - lowest @ power_w) <= 1e-6:
            break
        along_w2 = covariance_w2 @ lowest
        power_w = power_w + along_w2 * lacking_w / (lowest @ along_w2)
        covariance_w2 = covariance_w2 - np.outer(along_w2, along_w2) / (lowest @ along_w2)
    return power_w


def _modelled(fit: LoopFit, loops: Loops, parts: Parts) -> tuple[Floats, Floats]:
    """Each phase's energy, with its share of what the labels leave; and each part's total time."""
    energy_j, parts_s = np.empty(len(loops.kinds)), np.zeros(len(parts.kinds))
    time_s = np.concatenate([loops.windows_s[:1, 0] - 1, fit.time_s, loops.windows_s[-1:, 1] + 1])
    left_w = np.pad(fit.left_w, 1, "edge" if len(fit.left_w) else "constant")
    left_j = running_total(np.diff(time_s) * (left_w[1:] + left_w[:-1]) / 2)
    for first in range(0, len(energy_j), _CHUNK):
        phases = np.arange(first, min(first + _CHUNK, len(energy_j)))
        start_s, end_s, columns = parts.of(phases)
        parts_s += np.bincount(columns, end_s - start_s, len(parts_s))
        owners = np.repeat(phases - first, parts.counts(phases))
        energy_j[phases] = np.bincount(owners, (end_s - start_s) * fit.power_w[columns])
        energy_j[phases] += np.diff(np.interp(loops.windows_s[phases], time_s, left_j))[:, 0]
    return np.maximum(energy_j, 1e-12), parts_s


def _at_edges_w(loops: Loops, power_w: Floats) -> Floats:
    """For each kind, the error of its mean power if the work were `_EDGE_S` from its edges."""
    steps_w = np.abs(np.diff(power_w[loops.kinds], prepend=power_w[loops.kinds[0]]))
    steps_w += np.append(steps_w[1:], 0)
    durations_s = np.bincount(loops.kinds, loops.windows_s[:, 1] - loops.windows_s[:, 0])
    error_w: Floats = np.bincount(loops.kinds, steps_w) * _EDGE_S / (durations_s + 1e-9) / 2**0.5
    return np.minimum(error_w, np.ptp(power_w))
