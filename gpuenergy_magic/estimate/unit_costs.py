"""What one more unit of work costs: a least-squares fit of the power on the rates of the counts.

power = idle power + busy power (while any work goes on) + each unit's cost × its rate
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Flags, Floats
from .status_log import highest_idle_w

SHORTEST_FIT_S = 4.0
_NARROWEST_BIN_S = 0.25
FEWEST_BINS, _MOST_BINS = 20, 4000
_BLOCKS, _STUDENT_T = 10, 2.262
"""The fit is repeated without each of this many blocks of time. Student's t is for one fewer."""
_LEAST_VARIATION = 0.1
"""A unit's rate must vary by this share of its mean, apart from the rates of the other units."""
_SHORTEST_PAUSE_S, _PAUSE_IN_GAPS = 0.1, 5
"""A pause in the counts is longer than this time, and than this many of their usual gaps."""
_CLEARLY_ABOVE_IDLE = 1.1
_SMALL_SHARE = 0.1
"""An interval that includes 0 is given only if it is narrower than this share of the mean."""


@dataclass(frozen=True)
class UnitCost:
    """What one more unit adds to the energy of a GPU that is busy already. None is unknown."""

    energy_j: float | None = None
    uncertainty_j: float | None = None  # Half of the 95% interval.


def busy_steps(time_s: Floats, power_w: Floats, counted_s: Floats, idle_w: float) -> Flags:
    """Return in which steps of a power series work went on, given when work was counted.

    In a pause of the counts the power decides, since one long prompt also makes a pause.
    Counts that are far apart hide the pauses. `idle_w` then finds them, unless it is NaN.
    """
    edges_s = np.concatenate([time_s[:1], counted_s, time_s[-1:]])
    gaps_s = np.diff(edges_s)
    gap = np.searchsorted(counted_s, (time_s[1:] + time_s[:-1]) / 2)
    paused = gaps_s[gap] > max(_SHORTEST_PAUSE_S, _PAUSE_IN_GAPS * float(np.median(gaps_s)))
    known = ~np.isnan(power_w)
    if (paused & known).any() and (known & ~paused).any():
        idle_w = float(np.quantile(power_w[paused & known], 0.1))
    else:
        paused[:] = False
    above_w = power_w[~paused & (power_w > _CLEARLY_ABOVE_IDLE * idle_w)]
    if not len(above_w):
        return ~paused
    return power_w > min((idle_w + float(np.quantile(above_w, 0.1))) / 2, highest_idle_w(idle_w))


def bin_edges_s(duration_s: float) -> Floats:
    """Return the edges of the narrowest bins. Their number can be halved down to the fewest."""
    most = np.clip(duration_s / _NARROWEST_BIN_S, 2 * FEWEST_BINS, _MOST_BINS)
    joined = 2 ** int(np.log2(most / FEWEST_BINS))
    return np.linspace(0, duration_s, int(most) // joined * joined + 1)


def fit_costs(energy_j: Floats, busy_s: Floats, counts: list[Floats]) -> list[UnitCost]:
    """Return the cost of a second of being busy, and then of each unit in `counts`.

    The arguments have a value for each bin. `energy_j` is above idle, or NaN where unknown.
    """
    table, fits = np.array([energy_j, busy_s, *counts]).T, []
    while len(table) >= FEWEST_BINS:
        fits.append(_fit(table[~np.isnan(table[:, 0])]))
        table = table[:-1:2] + table[1::2]
    costs, halves, varied = np.array(fits).transpose(1, 0, 2)
    # Work is counted a little before or after it is done, which makes narrow bins give low costs.
    # Take the narrowest that agree with all wider ones, and widen the interval by the next change.
    best = next(
        place for place, own in enumerate(costs) if not (abs(costs - own) > halves)[place:].any()
    )
    change = costs[best] - costs[best + 1 if best + 1 < len(costs) else best - 1]
    half = np.hypot(halves[best], 3 * change)
    # A unit whose rate was steady cannot be told apart from being busy.
    enough = varied[max(best, 1)] > _LEAST_VARIATION
    enough[0] = enough[1:].all()
    clear = enough & (costs[best] > half)
    # If the power follows some unit's counts, another unit may be known to cost little.
    small = half * np.sum([busy_s, *counts], axis=1) < _SMALL_SHARE * np.nansum(energy_j)
    known = clear | (enough & small & (costs[best] > -half) & clear[1:].any())
    return [
        UnitCost(max(float(cost), 0.0), float(error)) if is_known else UnitCost()
        for cost, error, is_known in zip(costs[best], half, known, strict=True)
    ]


def _fit(table: Floats) -> Floats:
    """Return rows of each column's cost, half its interval, and how much it varied by itself."""
    sizes = np.linalg.norm(table[:, 1:], axis=0).clip(min=1e-100)
    energy_j, columns = table[:, 0], table[:, 1:] / sizes
    # Neighbouring bins have alike errors, so whole blocks are left out: a jackknife.
    blocks = np.arange(len(table)) * _BLOCKS // max(len(table), 1)
    kept = [blocks != block for block in range(-1, _BLOCKS)]
    whole, *parts = (np.linalg.lstsq(columns[rows], energy_j[rows], rcond=1e-9)[0] for rows in kept)
    half = _STUDENT_T * np.sqrt(_BLOCKS - 1) * np.std(parts, axis=0)
    products = columns.T @ columns + 1e-12 * np.eye(len(sizes))
    return np.array([whole / sizes, half / sizes, np.diag(np.linalg.inv(products)) ** -0.5])
