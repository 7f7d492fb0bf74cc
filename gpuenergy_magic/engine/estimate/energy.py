"""Corrected energy, with a 95% interval, for any windows of a recording."""

from dataclasses import dataclass, replace

import numpy as np

from ..sensor import SensorProfile
from .arrays import Z95, Flags, Floats, range_maxima, running_total
from .blocks import MAX_BLOCKS
from .counter import CounterLog
from .curve import Curve
from .doubts import unseen_energy_j
from .samples import PowerLog

MOST_POWER_W = 2000.0
_MAX_CLOSE_EDGES = 6
_INTEGRATION_ERROR = 0.0007
"""One standard deviation between the integrated buffer and the counter, over long runs."""


@dataclass(frozen=True)
class Estimate:
    """Corrected power as pieces between `nodes_s`, and figures for each window asked for.

    NaN is unknown. Windows that tile a span add up to it, since all are sums of the pieces.
    """

    nodes_s: Floats
    corrected_w: Floats
    energy_j: Floats
    uncertainty_j: Floats
    uncorrected_j: Floats
    peak_w: Floats
    known_s: Floats
    bridged_s: float
    """Time without samples whose energy the counter gave."""
    impossible: bool
    """No real load could give these readings, so the sensor is faster than its profile."""
    restless: bool
    """A part-time sensor met a load that changes faster than it can follow."""


def estimate_energy(
    log: PowerLog,
    profile: SensorProfile,
    windows_s: Floats,
    counter: CounterLog | None = None,
    max_blocks: int = MAX_BLOCKS,
    ceiling_w: float = MOST_POWER_W,
) -> Estimate:
    """`windows_s` has a row of (start, end) for each window. Power may jump at any of these.

    `ceiling_w`, the most that the card could draw, bounds the intervals and not the energies.
    """
    estimate = _estimate(log, profile, windows_s, counter, max_blocks)
    edges_s = np.unique(windows_s)
    if max_blocks and (np.diff(edges_s) < 2 * profile.settle_s).sum() > _MAX_CLOSE_EDGES:
        whole_s = edges_s[None, [0, -1]]
        whole = _estimate(log, profile, whole_s, counter, max_blocks)
        estimate = _anchored(estimate, whole, (windows_s == whole_s).all(axis=1))
    most_j = max(ceiling_w, float(log.peak_w.max())) * (windows_s[:, 1] - windows_s[:, 0])
    possible_j = np.maximum(estimate.energy_j, most_j - estimate.energy_j)
    return replace(estimate, uncertainty_j=np.minimum(estimate.uncertainty_j, possible_j))


def _anchored(labelled: Estimate, whole: Estimate, is_whole: Flags) -> Estimate:
    """Labels slightly early on every step would bias the total, so it is taken without them."""
    labelled_j = np.nansum(labelled.corrected_w * np.diff(labelled.nodes_s))
    if not labelled_j > 0:
        return labelled
    scale = float(whole.energy_j[0] / labelled_j)
    widened_j = np.hypot(labelled.uncertainty_j, (scale - 1) * labelled.energy_j)
    return replace(
        labelled,
        corrected_w=labelled.corrected_w * scale,
        energy_j=labelled.energy_j * scale,
        peak_w=labelled.peak_w * scale,
        uncertainty_j=np.where(is_whole, whole.uncertainty_j[0], widened_j),
        impossible=whole.impossible,
    )


def _estimate(
    log: PowerLog,
    profile: SensorProfile,
    windows_s: Floats,
    counter: CounterLog | None,
    max_blocks: int,
) -> Estimate:
    curve = Curve(log, profile, windows_s, counter or CounterLog.empty(), max_blocks)
    first, stop = (np.searchsorted(curve.nodes_s, windows_s[:, side]) for side in (0, 1))

    def over_windows(pieces: Floats) -> Floats:
        totals = running_total(pieces)
        return totals[stop] - totals[first]

    known_s = over_windows(curve.spans_s * curve.known)
    unknown = np.where((known_s > 0) | (first == stop), 1.0, np.nan)
    energy_j = over_windows(curve.energy_j * curve.known) * unknown
    variance_j2 = over_windows(curve.variance_j2) + curve.edge_variance_j2()
    variance_j2 += (_INTEGRATION_ERROR * energy_j) ** 2
    unseen_j = unseen_energy_j(profile, log, windows_s, energy_j / np.maximum(known_s, 1e-9))
    corrected_w = np.where(curve.known, curve.energy_j / curve.spans_s, np.nan)
    peaks_w = np.where(curve.known, np.fmax(corrected_w, curve.peak_w), np.nan)
    return Estimate(
        nodes_s=curve.nodes_s,
        corrected_w=corrected_w,
        energy_j=energy_j,
        uncertainty_j=np.hypot(Z95 * np.sqrt(np.maximum(variance_j2, 0)), unseen_j),
        uncorrected_j=np.diff(curve.held_total(log.logged_j, windows_s))[:, 0] * unknown,
        peak_w=range_maxima(peaks_w, first, stop) * unknown,
        known_s=known_s,
        bridged_s=curve.bridged_s,
        impossible=3 * sum(curve.impossible) >= max(len(curve.impossible), 1),
        restless=bool(unseen_j.any()),
    )
