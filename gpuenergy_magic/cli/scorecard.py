"""The scorecard of `gpuenergy calibrate`: errors and intervals on bursts that the fit did not see.

The reference is the card's energy counter. The estimates are therefore made without the counter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import rows_at
from ..devices.protocol import COUNTER_TICK_S, LimitState, Pace
from ..estimate.step_fit import FitOptions
from ..report.phrases import sensor_period
from ..results.gpu_summary import correct_trace
from ..results.trace import Trace, TraceBuilder
from ..sensors.bursts import SensorRecording, Trial
from ..sensors.calibration import SourceOutcome

_MOST_SPREAD = 0.1  # Like bursts must agree to this share of the step, between their quartiles.
_MOST_OFF_STEP = 0.3  # A short burst draws less than a long one, but not by this share.
_MEDIAN_INTERVAL = 1.57  # Half a median's 95% interval is this × the quartiles' range / √count.


@dataclass(frozen=True)
class Score:
    """The median figures of the bursts of one length, as shares of the energy. None is unknown."""

    length_s: float
    bursts: int
    interval: float | None
    """Half the width of the 95% interval."""
    error: float | None = None
    held: int | None = None
    """How many intervals hold the reference, allowing for the reference's own error."""
    reference_error: float | None = None


def score(recording: SensorRecording, found: Sequence[SourceOutcome]) -> list[Score]:
    """Measure the trials with each source's saved profile, or else with its built-in one."""
    edges_s = np.array([(trial.start_s, trial.end_s) for trial in recording.trials])
    other_edges = [(time_s, time_s == one[0]) for one in edges_s for time_s in one]
    trace = replace(_trace(recording, found), other_edges=other_edges)
    # Each trial is a measurement of its own. As phases of one, they would share their errors.
    estimates = [correct_trace(trace, one[None], FitOptions()).estimate for one in edges_s]
    figures = np.array([(one.energy_j[0], one.uncertainty_j[0]) for one in estimates])
    step_w = next((outcome.fit.step_w for outcome in found if outcome.fit), 0.0)
    scores = []
    for length_s in sorted({trial.planned_s for trial in recording.trials}):
        rows = [row for row, trial in enumerate(recording.trials) if trial.planned_s == length_s]
        energy_j, interval_j = figures[rows].T
        if not (energy_j > 0).all():
            scores.append(Score(length_s, len(rows), None))
            continue
        one = Score(length_s, len(rows), float(np.median(interval_j / energy_j)))
        if reference := _reference([recording.trials[row] for row in rows], step_w):
            reference_w, share = reference
            reference_j = reference_w * np.diff(edges_s[rows])[:, 0]
            off_j = np.abs(energy_j - reference_j)
            held = int(np.sum(off_j <= np.hypot(interval_j, share * reference_j)))
            error, interval = np.median([off_j, interval_j] / reference_j, axis=1).tolist()
            one = Score(length_s, len(rows), interval, error, held, share)
        scores.append(one)
    return scores


def _trace(recording: SensorRecording, found: Sequence[SourceOutcome]) -> Trace:
    """Return the power readings that a measurement would have taken."""
    builder = TraceBuilder("", recording.gpu)
    # A recording holds no power limit, which bounds what a sensor can miss. Its peak stands in.
    peak_w = max((row[2] for rows in recording.sources.values() for row in rows), default=None)
    builder.add_limit(0.0, LimitState(None, peak_w, *[None] * 4))
    polled = [outcome for outcome in found if outcome.source != "buffer"]
    for outcome in [one for one in found if one.source == "buffer"] + polled[:1]:
        profile = outcome.profile or outcome.built_in
        time_s, _, power_w = np.array(recording.sources[outcome.source]).reshape(-1, 3).T
        poll_s = profile.period_s if outcome.source == "buffer" else Pace().poll_s
        if outcome.source != "buffer" and len(time_s):
            polls_s = np.arange(time_s[0], time_s[-1] + poll_s, poll_s)
            time_s, power_w = polls_s, power_w[rows_at(time_s, polls_s)]
        builder.open_channel(outcome.source, profile, poll_s)
        builder.add_power(outcome.source, time_s, power_w)
    return builder.build()


def _reference(trials: Sequence[Trial], step_w: float) -> tuple[float, float] | None:
    """Return the power of like bursts by the counter, and its error as a share of that power.

    Return None if there is no counter, or if it is too coarse, slow or part-time for such bursts.
    """
    if any(len(trial.counter) < 3 for trial in trials):
        return None
    time_s, energy_j = np.array([trial.counter for trial in trials]).T
    quiet_s, busy_s = np.round(np.diff(time_s, axis=0) / COUNTER_TICK_S) * COUNTER_TICK_S
    quiet_j, busy_j = np.diff(energy_j, axis=0)
    # A read that falls on a tick can miss or gain that tick, so medians are used throughout.
    idle_w = np.median(quiet_j / np.maximum(quiet_s, COUNTER_TICK_S))
    above_w = (busy_j - idle_w * busy_s) / [trial.end_s - trial.start_s for trial in trials]
    low_w, middle_w, high_w = np.quantile(above_w, [0.25, 0.5, 0.75])
    if high_w - low_w < _MOST_SPREAD * step_w and abs(middle_w - step_w) < _MOST_OFF_STEP * step_w:
        power_w = float(idle_w + middle_w)
        return power_w, float(_MEDIAN_INTERVAL * (high_w - low_w) / len(trials) ** 0.5 / power_w)
    return None


def describe(
    recording: SensorRecording, found: Sequence[SourceOutcome], scores: list[Score]
) -> str:
    """Return the scorecard as text."""
    has_counter = bool(recording.trials[0].counter)
    sources = [
        f"{one.source} ({sensor_period(one.profile) if one.profile else 'not fitted'})"
        for one in found
    ]
    lines = [
        f"\n{'SIMULATED: ' * recording.simulated}Scorecard, from bursts that the fit did not see",
        f"Sources: {', '.join(sources)}, {'an' if has_counter else 'no'} energy counter",
        f"{'Burst':>8}{'Error':>10}{'Interval':>10}{'Held':>10}{'Reference':>11}",
    ]
    for one in scores:
        held = "unknown" if one.held is None else f"{one.held} of {one.bursts}"
        length = f"{one.length_s:g} s" if one.length_s >= 1 else f"{one.length_s * 1e3:g} ms"
        lines.append(
            f"{length:>8}{_percent(one.error):>10}{_percent(one.interval, '±'):>10}{held:>10}"
            f"{_percent(one.reference_error, '±'):>11}"
        )
    if any(one.error is not None for one in scores):
        lines += [
            "Error is the median difference from this card's own energy counter. That is no meter:",
            "it shares the sensor's gain error, typically 5%, which only a meter can show.",
        ]
    if any(one.error is None for one in scores):
        lines.append("Unknown: no energy counter gave a steady reference that agrees with the fit.")
    return "\n".join(lines)


def _percent(share: float | None, sign: str = "") -> str:
    return "unknown" if share is None else f"{sign}{share:.1%}"
