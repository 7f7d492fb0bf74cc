"""Making a log's times run forward, whatever the clock or a spreadsheet did to them."""

from typing import NamedTuple

import numpy as np

from ...engine.errors import GpuEnergyError
from ...engine.estimate.arrays import Floats, Indices, running_total

_SAMPLE_ROWS = 200_000


class Timeline(NamedTuple):
    time_s: Floats
    """Never falling."""
    order: Indices | slice
    """The log's rows in the order of `time_s`."""
    warnings: list[str]


def usual_interval_s(time_s: Floats) -> float:
    steps_s = np.diff(time_s)[:: len(time_s) // _SAMPLE_ROWS | 1]
    steps_s = steps_s[steps_s > 0]
    # Of an even number, the lower middle one: the upper may be a gap.
    return float(np.quantile(steps_s, 0.5, method="lower")) if len(steps_s) else 0.0


def mend(time_s: Floats, tick_s: float, name: str) -> Timeline:
    """`tick_s` is the finest step that the stamps can show, or infinity if that is not known."""
    order: Indices | slice = slice(None)
    warnings: list[str] = []
    back, forward = (
        int(np.sum(compare(time_s[1:], time_s[:-1]))) for compare in (np.less, np.greater)
    )
    if back > 9 * forward:
        order = slice(None, None, -1)
    elif back > max(3, 0.05 * len(time_s)):
        order = np.argsort(time_s, kind="stable")
        warnings.append("The log's rows were not in order of time, and were sorted.")
    time_s = time_s[order]
    if np.count_nonzero(time_s[1:] == time_s[:-1]) > 0.2 * len(time_s):
        time_s = _spread(time_s, min(tick_s, usual_interval_s(time_s) or np.inf), name, warnings)
    if (time_s[1:] < time_s[:-1]).any():
        time_s = _without_back_steps(time_s, warnings)
    steps_s = np.diff(time_s)
    if (np.abs(steps_s - 3600) < min(3 * usual_interval_s(time_s), 60)).any():
        warnings.append(
            "The log's times skip one hour. If that is the start of summer time and no readings "
            "were lost, the energy is whole and the duration is an hour too long."
        )
    return Timeline(time_s, order, warnings)


def _spread(time_s: Floats, tick_s: float, name: str, warnings: list[str]) -> Floats:
    """Rows that share a coarse stamp get even steps within it."""
    firsts = np.flatnonzero(np.diff(time_s, prepend=np.nan) != 0)
    if tick_s > 1.5 or len(firsts) < 2:
        raise GpuEnergyError(
            f"Many rows of {name} share one time stamp, as when a spreadsheet has dropped the "
            "seconds. Use the original log, or give the time between readings with --interval."
        )
    counts = np.diff(firsts, append=len(time_s))
    # The first and last stamps hold only a part of a tick's rows.
    slots, usual = (
        counts.astype(float),
        np.median(counts[1:-1] if len(counts) > 2 else counts.max()),
    )
    slots[[0, -1]] = np.maximum(slots[[0, -1]], usual)
    origins = firsts.astype(float)
    origins[0] -= slots[0] - counts[0]
    places = np.arange(len(time_s)) - np.repeat(origins, counts)
    warnings.append(
        f"The log's stamps go in steps of {tick_s:g} s, so the rows within each were spread "
        "evenly. The edges of windows are no surer than that."
    )
    spread_s: Floats = time_s + tick_s * places / np.repeat(slots, counts)
    return spread_s


def _without_back_steps(time_s: Floats, warnings: list[str]) -> Floats:
    interval_s = usual_interval_s(time_s)
    # A row out of line with both neighbours has a wrong stamp. The clock did not step.
    across_s = time_s[2:] - time_s[:-2]
    stray = (time_s[1:-1] < time_s[:-2]) | (time_s[1:-1] > time_s[2:])
    stray = np.concatenate(
        [[False], stray & (across_s >= 0) & (across_s < 4 * interval_s), [False]]
    )
    if stray.any():
        rows = np.arange(len(time_s))
        time_s = np.interp(rows, rows[~stray], time_s[~stray])
        warnings.append(f"{stray.sum()} stamps were out of order, and took their rows' places.")
    steps_s = np.diff(time_s)
    if len(back := np.flatnonzero(steps_s < 0)):
        more = f", and {len(back) - 1} more times" if len(back) > 1 else ""
        warnings.append(
            f"The log's clock went back by {-steps_s[back[0]]:.6g} s at "
            f"{time_s[back[0]] - time_s[0]:.2f} s{more}. The readings were taken to go on unbroken."
        )
        time_s = time_s + running_total(np.where(steps_s < 0, interval_s - steps_s, 0))
    return np.maximum.accumulate(time_s)
