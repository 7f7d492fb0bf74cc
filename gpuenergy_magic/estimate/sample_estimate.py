"""Corrected power and its error, from one source's readings and one model of its sensor."""

from dataclasses import replace

import numpy as np

from .arrays import Z95, Floats
from .fit_options import FitOptions
from .part_time import missed_by
from .power_curve import Curve
from .power_estimate import Estimate
from .power_log import INTEGRATION_ERROR, PowerLog
from .sensor_profile import SensorProfile

_MAX_CLOSE_EDGES = 6
"""With more edges than this close together, their errors could bias the total."""


def estimate_from_samples(
    log: PowerLog, profile: SensorProfile, windows_s: Floats, options: FitOptions
) -> Estimate:
    """Estimate windows, given as rows of (start, end). The first row is the whole."""
    estimate = _estimate(log, profile, windows_s, options)
    close = np.diff(np.unique(windows_s)) < 2 * profile.settle_s
    if options.max_blocks and close.sum() > _MAX_CLOSE_EDGES:
        return _scaled_to(estimate, _estimate(log, profile, windows_s[:1], options))
    return estimate


def _scaled_to(labelled: Estimate, whole: Estimate) -> Estimate:
    """Scale the phases to a total that was estimated without their edges.

    Labels that are slightly early on every step would otherwise bias it.
    """
    if not labelled.energy_j[0] > 0:
        return labelled
    scale = float(whole.energy_j[0] / labelled.energy_j[0])
    widened_j2 = labelled.variance_j2 + np.nan_to_num((scale - 1) * labelled.energy_j / Z95) ** 2
    return replace(
        labelled,
        corrected_w=labelled.corrected_w * scale,
        variance_j2=np.where(labelled.is_whole, whole.variance_j2[0], widened_j2),
        missable_j2=whole.missable_j2,
        impossible=whole.impossible,
    )


def _estimate(
    log: PowerLog, profile: SensorProfile, windows_s: Floats, options: FitOptions
) -> Estimate:
    curve = Curve(log, profile, windows_s, options)
    logged_j = log.total_at(log.logged_j, windows_s, profile.mean_lag_s)
    bare = Estimate(
        windows_s=windows_s,
        nodes_s=curve.nodes_s,
        raw_w=log.reading_at(curve.nodes_s),
        corrected_w=np.where(curve.known, curve.energy_j / curve.spans_s, np.nan),
        highest_w=np.where(curve.known, curve.peak_w, np.nan),
        uncorrected_j=np.diff(logged_j)[:, 0],
        variance_j2=curve.edge_variance_j2(),
        systematic_j=np.zeros(len(windows_s)),
        read_s=log.time_s,
        blurred_s=profile.settle_s,
        impossible=curve.impossible,
    )
    mean_w = bare.energy_j / np.maximum(bare.known_s, 1e-9)
    missed = missed_by(profile, log, windows_s, mean_w, options)
    variance_j2 = bare.variance_j2 + bare.sum_over_windows(curve.variance_j2)
    if not options.idle:
        variance_j2 = np.maximum(variance_j2, curve.least_variance_j2(mean_w))
    return replace(
        bare,
        uncorrected_j=np.where(bare.has_energy, bare.uncorrected_j, np.nan),
        variance_j2=np.maximum(variance_j2, missed.least_j2) + missed.restless_j2,
        missable_j2=float(missed.summed_j2[0]),
        systematic_j=Z95 * INTEGRATION_ERROR * np.nan_to_num(bare.energy_j),
        restless=bool(missed.restless_j2.any()),
    )
