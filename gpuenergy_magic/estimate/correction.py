"""The estimator's entry: readings of one GPU in, corrected power and its error out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..meters.protocol import Source
from .arrays import Z95, Floats
from .counter_check import CounterCheck, CounterEvidence
from .counter_log import CounterLog
from .counter_rule import bridge_gaps, weigh_counter
from .power_estimate import Estimate
from .power_log import PowerLog
from .profile_checks import believe_samples, leaps, moving_mean
from .sample_estimate import Effort, estimate_from_samples
from .sensor_profile import SensorProfile
from .slow_sensor import refine_response
from .unknown_sensor import among_rivals, is_guess

_CLEARLY_NARROWER = 2.0
"""A later channel is preferred only if it narrows the intervals this many times."""


@dataclass(frozen=True)
class Channel:
    """One source's readings, and the profile of the sensor behind them."""

    source: Source
    profile: SensorProfile
    power: PowerLog


@dataclass(frozen=True)
class Correction:
    estimate: Estimate
    channel: Channel | None = None
    """The one that was used."""
    profile: SensorProfile | None = None
    """The channel's, as the readings adjusted it."""
    overruled: bool = False
    """The readings contradicted the channel's profile."""
    check: CounterCheck | None = None
    counter_evidence: CounterEvidence = field(default_factory=CounterEvidence)
    """What these readings showed of the counter."""


def correct(
    channels: Sequence[Channel],
    counter: CounterLog,
    counter_evidence: CounterEvidence,
    windows_s: Floats,
    ceiling_w: float,
    effort: Effort,
) -> Correction:
    """Estimate windows, given as rows of (start, end), of which the first is the whole.

    `channels` are in order of preference. `ceiling_w` is the most that the card could draw.
    """
    best: Correction | None = None
    for channel in (channel for channel in channels if len(channel.power.time_s)):
        found = _from_samples(channel, windows_s, effort)
        assert found.profile is not None
        estimate, check, evidence = weigh_counter(
            found.estimate, channel.power, found.profile, counter, counter_evidence
        )
        estimate = _within_physics(estimate, max(ceiling_w, float(channel.power.peak_w.max())))
        found = replace(found, estimate=estimate, check=check, counter_evidence=evidence)
        if best is None or _is_clearly_better(found.estimate, best.estimate):
            best = found
    if best is None:
        unknown = Estimate.unknown(windows_s, np.empty(0))
        best = Correction(bridge_gaps(unknown, PowerLog.empty(), counter))
    return best


def _is_clearly_better(new: Estimate, old: Estimate) -> bool:
    if abs(new.known_s[0] - old.known_s[0]) > 0.05 * np.ptp(new.windows_s[0]):
        return bool(new.known_s[0] > old.known_s[0])
    return bool(_CLEARLY_NARROWER * np.nansum(new.uncertainty_j) < np.nansum(old.uncertainty_j))


def _from_samples(channel: Channel, windows_s: Floats, effort: Effort) -> Correction:
    log, edges_s = channel.power, np.setdiff1d(windows_s, effort.cuts_s)
    profile = believe_samples(channel.profile, log)
    overruled = profile is not channel.profile
    fitting = bool(effort.max_blocks and len(edges_s))
    if fitting and not is_guess(profile):
        profile = refine_response(profile, log, edges_s)
    estimate_with = partial(estimate_from_samples, log, windows_s=windows_s)
    if fitting and is_guess(profile) and not overruled:
        best, estimate = among_rivals(
            profile,
            log,
            edges_s,
            lambda model, blocks: estimate_with(model, effort=replace(effort, max_blocks=blocks)),
            effort.max_blocks,
        )
        return Correction(estimate, channel, best, best is not profile)
    estimate = estimate_with(profile, effort=effort)
    # A sensor slower than its profile fits badly too, but it never leaps.
    if estimate.impossible and profile.slow and leaps(log, profile):
        profile, overruled = moving_mean(profile, profile.period_s), True
        estimate = estimate_with(profile, effort=effort)
    return Correction(estimate, channel, profile, overruled)


def _within_physics(estimate: Estimate, ceiling_w: float) -> Estimate:
    """Bound each interval by the energies that are possible at all."""
    energy_j = np.nan_to_num(estimate.energy_j)
    most_j = np.maximum(energy_j, ceiling_w * np.diff(estimate.windows_s)[:, 0] - energy_j)
    systematic_j = np.minimum(estimate.systematic_j, most_j)
    variance_j2 = np.minimum(estimate.variance_j2, (most_j**2 - systematic_j**2) / Z95**2)
    return replace(estimate, variance_j2=variance_j2, systematic_j=systematic_j)
