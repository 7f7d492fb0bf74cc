"""Which stretches of a recording get a fit. Elsewhere a plain integral serves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .arrays import Flags, Floats
from .sensor_profile import SensorProfile
from .step_fit import knot_spacing_s

MAX_BLOCKS = 2000
_BLOCK_KNOTS = 60
_BLOCK_EDGES = 400
"""These three bound the time that the fits take."""
_LEVEL_PERIODS, _LEVEL_S = 3, 0.25
"""A fit reads this much further than the sensor's response, for the level beside its block."""
_LOOK_PERIODS, _CROWD = 1.5, 4
"""This many phases within so many of the sensor's periods are more than a fit can tell apart."""
_SAME_EDGE_PERIODS = 0.04
"""Edges this close together are one, as are those of two measurements of one block."""
_IDLE_HISTORY_S = 3.0
"""More than the 2.4 s that the driver's buffer holds from before a start."""
SPAN_DEVIATIONS = 4.0
"""A time that may lie anywhere in a span is given the deviation whose 95% interval is that span."""


@dataclass(frozen=True)
class Block:
    """Energy from `start_s` to `end_s` comes from one fit, which reads `margin_s` further."""

    start_s: float
    end_s: float
    margin_s: float


def plan_blocks(
    profile: SensorProfile, edges_s: Floats, *, everywhere: bool, max_blocks: int = MAX_BLOCKS
) -> list[Block]:
    """Blocks around sorted edges, or with `everywhere` all the way from the first to the last.

    Past `max_blocks`, only the two ends are fitted, so that the time taken stays bounded.
    Zero asks for no fit at all.
    """
    if not max_blocks:
        return []
    reach_s = profile.settle_s
    margin_s = reach_s + max(_LEVEL_PERIODS * profile.period_s, _LEVEL_S)
    length_s = max(_BLOCK_KNOTS * knot_spacing_s(profile), 2 * reach_s)
    first_s, last_s = float(edges_s[0]), float(edges_s[-1])
    breaks = np.flatnonzero(np.diff(edges_s) > 2 * reach_s)
    starts_s = np.append(first_s, edges_s[breaks + 1] - reach_s)
    ends_s = np.append(edges_s[breaks] + reach_s, last_s)
    if everywhere and (last_s - first_s) / length_s <= max_blocks:
        starts_s, ends_s = starts_s[:1], ends_s[-1:]
    elif np.ceil((ends_s - starts_s) / length_s).sum() > max_blocks:
        reach_s = min(reach_s, (last_s - first_s) / 3)
        starts_s = np.array([first_s, last_s - reach_s])
        ends_s = np.array([first_s + reach_s, last_s])
    blocks = []
    for start_s, end_s in zip(starts_s, ends_s, strict=True):
        bounds_s = np.linspace(start_s, end_s, int(np.ceil((end_s - start_s) / length_s)) + 1)
        crowds = np.diff(np.searchsorted(edges_s, bounds_s))
        blocks += [
            Block(float(bounds_s[i]), float(bounds_s[i + 1]), margin_s)
            for i in np.flatnonzero(crowds <= _BLOCK_EDGES)
        ]
    return blocks


def resolvable(profile: SensorProfile, edges_s: Floats) -> Flags:
    """Which edges may be jumps. Where a crowd passes within one look of the sensor, none may."""
    look_s = _LOOK_PERIODS * max(profile.period_s, profile.response_s)
    crowded = edges_s[_CROWD:] - edges_s[:-_CROWD] < look_s
    flags = np.ones(len(edges_s), bool)
    for offset in range(1, _CROWD):
        flags[offset : offset + len(crowded)] &= ~crowded
    return flags


def with_other_edges(profile: SensorProfile, edges_s: Floats, others_s: Sequence[float]) -> Floats:
    """Sorted edges, and those of the others that the sensor can tell from them."""
    for time_s in others_s:
        if np.abs(edges_s - time_s).min(initial=np.inf) > _SAME_EDGE_PERIODS * profile.period_s:
            edges_s = np.insert(edges_s, np.searchsorted(edges_s, time_s), time_s)
    return edges_s


def ranges_to_keep_s(
    profile: SensorProfile, windows_s: Floats, max_blocks: int = MAX_BLOCKS
) -> Floats:
    """Where a `PowerReducer` must keep every reading for these windows to be estimated."""
    edges_s = np.unique(windows_s)
    blocks = plan_blocks(profile, edges_s, everywhere=False, max_blocks=max_blocks)
    fitted_s = [(b.start_s - b.margin_s, b.end_s + b.margin_s) for b in blocks]
    lagged_s = edges_s + profile.mean_lag_s
    plain_s = np.column_stack([lagged_s - profile.period_s, lagged_s + profile.period_s])
    history_s = (edges_s[0] - _IDLE_HISTORY_S, edges_s[0])
    return np.vstack([np.reshape(fitted_s, (-1, 2)), plain_s, history_s])


def smear_s(profile: SensorProfile, interval_s: Floats | float) -> Floats:
    """The standard deviation in time of a step that is not fitted, with readings this far apart.

    It lies anywhere within the response and the interval.
    """
    deviation_s: Floats = (
        profile.response_s + np.maximum(profile.period_s, interval_s)
    ) / SPAN_DEVIATIONS
    return deviation_s
