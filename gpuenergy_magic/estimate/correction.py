"""The estimator's entry: readings of one GPU in, corrected power and its error out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..arrays import Z95, Floats
from ..devices.protocol import SLOWEST_REFRESH_S, Source
from ..sensors.evidence import CounterEvidence
from ..sensors.identification import SensorChoice, choose_sensor, guessed_mean, too_slow_for_range
from ..sensors.power_log import PowerLog
from ..sensors.profile import SensorProfile
from ..sensors.readings import as_updates
from .counter import CounterCheck, CounterComparison, CounterLog
from .counter_rule import bridge_gaps, weigh_counter
from .power_estimate import Estimate
from .sample_estimate import estimate_from_samples
from .status_log import StatusLog, how_busy
from .step_fit import FitOptions

_CLEARLY_NARROWER = 2.0  # A later channel is preferred if it narrows the intervals by this factor.
_SAME_COVERAGE = 0.05  # Channels cover the same time if they differ by under this share of it.
_RARE_POLL_PERIODS = 0.55  # Polls this far apart do not see every value twice.
_CANDIDATE_BLOCKS = 8  # The most fits for a candidate model, which only widens the interval.


@dataclass(frozen=True)
class Channel:
    """One source's readings, and the profile of the sensor behind them."""

    source: Source
    profile: SensorProfile
    power: PowerLog
    candidates: Sequence[SensorProfile] = ()  # Other models that learning has not ruled out.
    counter_evidence: CounterEvidence = field(default_factory=CounterEvidence)
    """What earlier readings of this source showed of the counter."""
    period_s: float | None = None  # The time between updates, if readings have shown it.

    def updates(self) -> tuple[PowerLog, SensorProfile]:
        """Return each of the sensor's updates once, and the profile with their true period."""
        profile = self.profile.with_period(self.period_s)
        return as_updates(self.power, profile), profile


@dataclass(frozen=True)
class Correction:
    """An estimate, and what it rests on."""

    estimate: Estimate
    channel: Channel | None = None  # The channel that was used.
    profile: SensorProfile | None = None  # The channel's profile, as the readings adjusted it.
    overruled: bool = False  # The readings contradicted the channel's profile.
    check: CounterCheck | None = None
    counter_evidence: CounterEvidence = field(default_factory=CounterEvidence)
    """What these readings showed of the counter."""


def correct(
    channels: Sequence[Channel],
    counter: CounterLog,
    status: StatusLog,
    windows_s: Floats,
    ceiling_w: float,
    options: FitOptions,
) -> Correction:
    """Estimate windows, given as rows of (start, end). The first row is the whole.

    `channels` are in order of preference. `ceiling_w` is the most that the card could draw.
    """
    best: Correction | None = None
    for channel in (channel for channel in channels if len(channel.power.time_s)):
        ceiling_w = max(ceiling_w, float(channel.power.peak_w.max()))
        options = replace(options, ceiling_w=ceiling_w)
        found = _correct_channel(channel, status, counter, windows_s, options)
        found = replace(found, estimate=_within_physics(found.estimate, ceiling_w))
        if best is None or _is_clearly_better(found, best):
            best = found
    if best is None:
        unknown = Estimate.unknown(windows_s, np.empty(0))
        best = Correction(bridge_gaps(unknown, PowerLog.empty(), counter))
    return best


def _correct_channel(
    channel: Channel, status: StatusLog, counter: CounterLog, windows_s: Floats, options: FitOptions
) -> Correction:
    log, profile = channel.updates()
    options = replace(options, busy=how_busy(log, status, profile, windows_s[0]))
    if profile.provenance == "learnt":  # Learning has already used the steps in this log.
        choice = SensorChoice(profile, () if options.idle else channel.candidates, checked=True)
    elif options.max_blocks and not options.idle:
        choice = choose_sensor(log, profile, np.setdiff1d(windows_s, options.cuts_s))
        choice = replace(choice, candidates=[*choice.candidates, *_slower_models(channel, choice)])
    else:
        choice = SensorChoice(profile)
    estimate, choice = _from_samples(log, choice, windows_s, options)
    misses_power = any(model.misses_power for model in (choice.profile, *choice.candidates))
    edges = options.other_edges
    comparison = CounterComparison(log, choice.profile, misses_power, counter, status, edges)
    estimate, check, evidence = weigh_counter(estimate, comparison, channel.counter_evidence)
    return Correction(estimate, channel, choice.profile, choice.overruled, check, evidence)


def _slower_models(channel: Channel, choice: SensorChoice) -> list[SensorProfile]:
    """Return what the sensor may be if it is refreshed less often than its profile says."""
    profile, log = choice.profile, channel.power
    if channel.period_s is not None:  # Its window may have grown with its period.
        longer = channel.period_s > 2 * max(channel.profile.period_s, profile.window_s)
        return [guessed_mean(profile, profile.period_s)] if longer else []
    # Polls this far apart cannot show the period, so any reading may be a whole period old.
    rare = np.ptp(log.time_s) > np.ptp(log.number) * _RARE_POLL_PERIODS * SLOWEST_REFRESH_S
    if rare and not profile.established:
        return [replace(profile, delay_s=profile.delay_s + SLOWEST_REFRESH_S)]
    return []


def _is_clearly_better(new: Correction, old: Correction) -> bool:
    """Return whether `new` covers more time, or is complete, agrees and is much narrower."""
    if new.channel is None or old.channel is None:
        return False
    mine, theirs = new.estimate, old.estimate
    start_s, end_s = mine.windows_s[0]
    if abs(mine.known_s[0] - theirs.known_s[0]) > _SAME_COVERAGE * (end_s - start_s):
        return bool(mine.known_s[0] > theirs.known_s[0])
    apart_j = abs(mine.energy_j[0] - theirs.energy_j[0])
    profile, last_s = new.channel.profile, new.channel.power.time_s[-1]
    needed_s = min(end_s + profile.mean_lag_s, old.channel.power.time_s[-1] - profile.period_s)
    agrees = apart_j <= theirs.uncertainty_j[0] + mine.uncertainty_j[0]
    narrower = _CLEARLY_NARROWER * np.nansum(mine.uncertainty_j) < np.nansum(theirs.uncertainty_j)
    return bool(last_s >= needed_s and agrees and narrower)


def _from_samples(
    log: PowerLog, choice: SensorChoice, windows_s: Floats, options: FitOptions
) -> tuple[Estimate, SensorChoice]:
    """Estimate with the chosen model, or with a quicker one if the chosen one is impossible."""
    profile = choice.profile
    estimate = estimate_from_samples(log, profile, windows_s, options)
    # A sensor that is slower than its profile also fits badly, but its readings change slowly.
    suspect = not choice.checked and estimate.impossible and profile.slow
    if suspect and too_slow_for_range(profile, log):
        quick = guessed_mean(profile, profile.period_s)
        choice = replace(choice, profile=quick, overruled=not profile.cautious)
        least_j2 = estimate.variance_j2 if profile.cautious else 0.0
        estimate = estimate_from_samples(log, quick, windows_s, options)
        estimate = replace(estimate, variance_j2=np.maximum(estimate.variance_j2, least_j2))
    return _covering_candidates(estimate, log, choice, options), choice


def _covering_candidates(
    estimate: Estimate, log: PowerLog, choice: SensorChoice, options: FitOptions
) -> Estimate:
    """Widen the intervals to cover the energies that the candidate models give."""
    options = replace(options, max_blocks=min(options.max_blocks, _CANDIDATE_BLOCKS))
    apart_j, missable_j2 = np.zeros(len(estimate.windows_s)), estimate.missable_j2
    variance_j2, restless = estimate.variance_j2, estimate.restless
    for candidate in choice.candidates:
        other = estimate_from_samples(log, candidate, estimate.windows_s, options)
        if choice.checked or not (other.impossible and candidate.slow):
            apart_j = np.fmax(apart_j, np.abs(other.energy_j - estimate.energy_j))
        missable_j2 = max(missable_j2, other.missable_j2)
        if other.restless and not restless:
            variance_j2, restless = np.maximum(variance_j2, other.variance_j2), True
    variance_j2 = variance_j2 + (apart_j / Z95) ** 2
    return replace(estimate, variance_j2=variance_j2, missable_j2=missable_j2)


def _within_physics(estimate: Estimate, ceiling_w: float) -> Estimate:
    """Bound each interval by the energies that are possible at all."""
    energy_j = np.nan_to_num(estimate.energy_j)
    most_j = np.maximum(energy_j, ceiling_w * np.diff(estimate.windows_s)[:, 0] - energy_j)
    systematic_j = np.minimum(estimate.systematic_j, most_j)
    variance_j2 = np.minimum(estimate.variance_j2, (most_j**2 - systematic_j**2) / Z95**2)
    return replace(estimate, variance_j2=variance_j2, systematic_j=systematic_j)
