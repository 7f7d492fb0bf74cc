"""What the driver's energy counter adds to the samples: a check, a bridge and a sharper burst."""

from dataclasses import dataclass

import numpy as np

from ..sensor import SHORT_BURST_S, SensorProfile
from .arrays import Floats, Indices
from .fit import Fit, step_integral_s
from .samples import PowerLog

TICK_S = 0.1
_AGREEMENT = 0.05
_READ_STALL_S = 0.0015
"""A read stalls the card's own integration, which costs it about this much of a step in power."""


@dataclass(frozen=True)
class CounterLog:
    """Readings of the counter. Between two epochs it may have restarted."""

    time_s: Floats
    energy_j: Floats
    epoch: Floats

    @classmethod
    def empty(cls) -> "CounterLog":
        return cls(np.empty(0), np.empty(0), np.empty(0))

    def unbroken(self, first: int, last: int) -> bool:
        rising = bool((np.diff(self.energy_j[first : last + 1]) >= 0).all())
        return rising and self.epoch[first] == self.epoch[last]

    def around(self, start_s: float, end_s: float) -> tuple[int, int] | None:
        """The nearest readings on either side of a stretch, if nothing restarted between them."""
        first = int(np.searchsorted(self.time_s, start_s, "right")) - 1
        last = int(np.searchsorted(self.time_s, end_s))
        found = first >= 0 and last < len(self.time_s) and self.unbroken(first, last)
        return (first, last) if found else None


@dataclass(frozen=True)
class CounterCheck:
    """The counter's rise and the samples' integral over a span a little wider than the window."""

    counter_j: float
    sampled_j: float
    agrees: bool
    restarted: bool


def _sampled(log: PowerLog, totals: Floats, read_s: Floats) -> Floats:
    """A running total at the counter's last tick, which on average is half a tick old."""
    values: Floats = np.interp(read_s - TICK_S / 2, log.time_s, totals)
    return values


def _slack_j(log: PowerLog, lag_s: float) -> float:
    """How far the two may differ only because we do not know when the counter ticked."""
    return (TICK_S + 2 * lag_s) * float(log.peak_w.max())


def disagreement(check: CounterCheck, log: PowerLog, lag_s: float) -> float:
    """The share of the energy on which counter and samples differ."""
    differ_j = abs(check.counter_j - check.sampled_j) - check.agrees * _slack_j(log, lag_s)
    return differ_j / check.sampled_j if differ_j > 0 else 0.0


def check_counter(log: PowerLog, counter: CounterLog, lag_s: float) -> CounterCheck | None:
    if len(counter.time_s) < 2 or len(log.time_s) < 2:
        return None
    counted_j = np.diff(counter.energy_j)
    sampled_j = np.diff(_sampled(log, log.area_j, counter.time_s))
    slack_j = _slack_j(log, lag_s)
    same_epoch = np.diff(counter.epoch) == 0
    seen = np.diff(_sampled(log, log.missing_s, counter.time_s)) == 0
    seen &= (counter.time_s[:-1] >= log.time_s[0] - TICK_S) & same_epoch & (sampled_j > 0)
    seen &= counter.time_s[1:] <= log.time_s[-1] + TICK_S
    # A restart that has since passed the old value shows as a few intervals that fall far short.
    short = seen & (counted_j < sampled_j / 2 - slack_j)
    restarts = (counted_j < 0) | (short & (short.sum() < seen.sum() / 3))
    usable: Indices = np.flatnonzero(seen & ~restarts)
    if not len(usable):
        return CounterCheck(0.0, 0.0, True, True) if restarts.any() else None
    total_counted_j, total_sampled_j = (
        float(counted_j[usable].sum()),
        float(sampled_j[usable].sum()),
    )
    stretches = 1 + int((np.diff(usable) > 1).sum())
    allowed_j = _AGREEMENT * total_sampled_j + stretches * slack_j
    agrees = abs(total_counted_j - total_sampled_j) <= allowed_j
    return CounterCheck(total_counted_j, total_sampled_j, agrees, bool(restarts.any()))


def power_in_gap_w(
    log: PowerLog, counter: CounterLog, start_s: float, end_s: float
) -> tuple[float, float] | None:
    """Mean power during a gap in the samples, and the doubt in its energy, from the counter."""
    pair = counter.around(start_s + TICK_S, end_s - TICK_S)
    if pair is None:
        return None
    read_s = counter.time_s[list(pair)]
    counted_j = float(np.diff(counter.energy_j[list(pair)])[0])
    sampled_j = float(np.diff(_sampled(log, log.area_j, read_s))[0])
    covered_s = np.diff(np.clip(read_s - TICK_S / 2, log.time_s[0], log.time_s[-1]))[0]
    covered_s -= np.diff(_sampled(log, log.missing_s, read_s))[0]
    unseen_s = float(read_s[1] - read_s[0] - covered_s)
    if unseen_s <= 0:
        return None
    power_w = (counted_j - sampled_j) / unseen_s
    # Under half the lowest reading, the counter has restarted or stood still.
    if power_w < float(log.power_w.min()) / 2:
        return None
    return power_w, TICK_S * max(power_w, float(log.peak_w.max())) / 2


def sharpen_burst(
    fit: Fit, profile: SensorProfile, counter: CounterLog, start_s: float, end_s: float
) -> Fit | None:
    """Add the counter's rise around a lone burst to a fit, if it is unambiguous.

    We know when the counter was read but not when it ticked. With steady power at both reads that
    does not matter: only the number of ticks between them does, and the fit settles that.
    """
    tick_s = profile.counter_tick_s
    if tick_s is None or profile.kind != "lag" or end_s - start_s > SHORT_BURST_S:
        return None
    pair = counter.around(start_s + 0.01, end_s + profile.memory_s + tick_s)
    if pair is None:
        return None
    first_read_s, last_read_s = counter.time_s[list(pair)]
    if first_read_s < start_s - tick_s or last_read_s > end_s + profile.memory_s + 2 * tick_s:
        return None
    first_ticks_s = first_read_s - np.linspace(0, tick_s, 21)
    ticks = np.floor((last_read_s - first_ticks_s) / tick_s)
    counted_j = float(np.diff(counter.energy_j[list(pair)])[0])
    options = []
    for count in np.arange(ticks.min() - 1, ticks.max() + 2):
        since_s = first_ticks_s[:, None] - fit.knots_s
        weights_s = step_integral_s(profile, since_s + count * tick_s)
        weights_s -= step_integral_s(profile, since_s)
        predicted_j = weights_s @ fit.steps_w
        options.append((abs(counted_j - predicted_j.mean()), predicted_j.var(), weights_s.mean(0)))
    options.sort(key=lambda option: option[0])
    (miss_j, phase_j2, weights_s), next_miss_j = options[0], options[1][0]
    height_w = float(np.abs(fit.steps_w[fit.knots_s == start_s]).sum())
    variance_j2 = phase_j2 + (height_w * _READ_STALL_S) ** 2 + (0.002 * counted_j) ** 2
    fitted_j2 = fit.variance_j2(weights_s[None])[0]
    # Timely samples know the burst better than the counter does. It helps when some are missing.
    if fitted_j2 < variance_j2:
        return None
    doubt_j = float(np.sqrt(fitted_j2 + variance_j2))
    if next_miss_j < 2 * miss_j or next_miss_j < 2 * doubt_j or phase_j2 > doubt_j**2 / 2:
        return None
    return fit.given(weights_s, counted_j, variance_j2)
