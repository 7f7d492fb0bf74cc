"""A GPU's status over time (clocks, temperature, utilisation), and when the GPU was idle."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..arrays import SHORTEST_MEAN_S, Floats, Indices, integral_at, range_maxima, rows_at
from ..devices.protocol import BOARD_COLUMNS, Status
from ..sensors.power_log import PowerLog
from ..sensors.profile import SensorProfile
from ..sensors.readings import noise_w2
from .step_fit import Busy

COLUMNS = Status._fields
_PEAKS = [COLUMNS.index("temperature_c"), COLUMNS.index("memory_mib")]

_STATUS_INTERVAL_S = 1.0  # Every sampler reads the status at least this often.
_UTILIZATION_S = 0.2  # Utilisation covers this much of the past, and is renewed as often.

# Finding idle power. Chosen on recordings of an H100, and on simulated cards of other sizes.
_STEADY_S = 0.25  # An idle level lasts at least this long...
_STEADY_READINGS = 3  # ...and this many readings.
_STEADY_W = 3.0  # An idle level moves by less than this...
_STEADY_SHARE = 0.04  # ...or than this share of itself.
_BUSY_SHARE_OF_LIMIT = 0.45  # Power above this share of the limit is never idle.
_CONTEXT_FACTOR = 2.5  # A CUDA context raises idle power (an H100's from 75 to 120 W) by up to...
_CONTEXT_W = 10.0  # ...that factor, plus this.
_NEAR_FACTOR = 1.25  # Power under this many times a known idle level...
_NEAR_W = 5.0  # ...plus this is idle, whatever utilisation said a moment earlier.
_LOAD_FACTOR = 1.3  # Without utilisation, a level is idle only if other power is this much higher.
_NOISE_DEVIATIONS = 6.0  # Noise alone spans this many deviations.
_BUSY_PCT = 50.0  # A higher utilisation would have moved any sensor's readings.


def with_every_column(values: Floats) -> Floats:
    """Add the memory's power, as unknown, to rows of status that were stored without it."""
    if values.ndim == 2 and values.shape[1] == BOARD_COLUMNS:
        return np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)
    return values


@dataclass(frozen=True)
class StatusLog:
    """`values` has the COLUMNS for each time. A row holds until the next. NaN is unknown."""

    time_s: Floats
    values: Floats

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", with_every_column(self.values))
        if self.time_s.ndim != 1 or self.values.size != self.time_s.size * len(COLUMNS):
            raise ValueError("the arrays of a status differ in length")
        # JSON keeps no shape for an empty table.
        object.__setattr__(self, "values", self.values.reshape(-1, len(COLUMNS)))

    @classmethod
    def empty(cls) -> "StatusLog":
        return cls(np.empty(0), np.empty((0, len(COLUMNS))))

    def column(self, name: str) -> Floats:
        return self.values[:, COLUMNS.index(name)]

    def at(self, column: str, times_s: Floats) -> Floats:
        """Return a column's value at each time. The first row holds for earlier times too."""
        if not len(self.time_s):
            return np.full(np.shape(times_s), np.nan)
        return self.column(column)[rows_at(self.time_s, times_s)]

    def means(self, column: str, windows_s: Floats) -> Floats:
        """Return a column's mean over the part of each window in which it is known."""
        values = self.column(column)
        sums = self._integrals(np.nan_to_num(values), windows_s)
        known_s = self._integrals(1.0 * ~np.isnan(values), windows_s)
        brief = known_s < SHORTEST_MEAN_S
        return np.where(brief, self.at(column, windows_s[:, 0]), sums / np.where(brief, 1, known_s))

    def watched_s(self, windows_s: Floats) -> Floats:
        """Return for how long in each window any status is known."""
        return self._integrals(np.where(np.isnan(self.values).all(axis=1), 0.0, 1.0), windows_s)

    def _integrals(self, values: Floats, windows_s: Floats) -> Floats:
        if not len(values):
            return np.zeros(len(windows_s))
        time_s = np.append(self.time_s, max(self.time_s[-1], windows_s.max()) + 1)
        time_s[0] = min(time_s[0], windows_s.min())
        return np.diff(integral_at(time_s, values, windows_s))[:, 0]

    def peaks(self, column: str, windows_s: Floats) -> Floats:
        stop = np.searchsorted(self.time_s, windows_s[:, 1], "right")
        return range_maxima(self.column(column), rows_at(self.time_s, windows_s[:, 0]), stop)


def merge_status_rows(log: StatusLog, firsts: Indices) -> StatusLog:
    """Merge the rows between `firsts` into means and peaks."""
    spans_s = np.append(np.diff(log.time_s), 1.0)[:, None] + 1e-9
    unknown = np.isnan(log.values)
    sums = np.add.reduceat(np.where(unknown, 0, log.values) * spans_s, firsts)
    with np.errstate(invalid="ignore"):
        merged = sums / np.add.reduceat(spans_s * ~unknown, firsts)
    merged[:, _PEAKS] = np.fmax.reduceat(log.values[:, _PEAKS], firsts)
    return StatusLog(log.time_s[firsts], merged)


def with_status_rows(log: StatusLog, time_s: Floats, values: Floats, max_rows: int) -> StatusLog:
    """Return the log with later rows added. Past twice `max_rows`, neighbours are merged."""
    time_s = np.concatenate([log.time_s, time_s])
    log = StatusLog(time_s, np.concatenate([log.values, values]))
    if len(time_s) <= 2 * max_rows:
        return log
    bounds_s = np.linspace(time_s[0], time_s[-1], max_rows, endpoint=False)
    # The first row stays, as it tells whether the GPU was idle. The last has no length yet.
    firsts = np.unique(np.append(np.searchsorted(time_s, bounds_s), [1, len(time_s) - 1]))
    return merge_status_rows(log, firsts)


@dataclass(frozen=True)
class Idle:
    """An idle level. It is much higher once a CUDA context has raised the clocks."""

    power_w: float
    noise_w: float
    sm_clock_mhz: float | None
    seen: Literal["before", "during", "after", "earlier"]
    """When, relative to the measurement. "earlier" is in a previous one."""


def highest_idle_w(lowest_w: float) -> float:
    """Return the highest idle power of a card whose lowest idle power is `lowest_w`."""
    return _CONTEXT_FACTOR * lowest_w + _CONTEXT_W


def find_idle(
    log: PowerLog, status: StatusLog, profile: SensorProfile, start_s: float, end_s: float
) -> Idle | None:
    """Find steady power at no utilisation: just before the start or, failing that, after it."""
    time_s, power_w = log.time_s, log.power_w
    if len(time_s) < _STEADY_READINGS:
        return None
    length_s = max(_STEADY_S, _STEADY_READINGS * profile.period_s, profile.response_s / 2)
    # Judge the readings of the last `length_s` before each reading.
    stop = np.arange(1, len(time_s) + 1)
    first = np.searchsorted(time_s, time_s - length_s)
    first = np.minimum(first, (stop - _STEADY_READINGS).clip(min=0))
    low_w = -range_maxima(-power_w, first, stop)
    high_w = np.fmax(range_maxima(log.peak_w, first + 1, stop), power_w[first])
    quiet = (time_s - time_s[0] >= length_s) & (stop - first >= _STEADY_READINGS)
    quiet &= high_w - low_w < np.maximum(_STEADY_W, _STEADY_SHARE * low_w)
    quiet &= log.missing_s == log.missing_s[first]
    # Steady power may be a steady load. Utilisation tells, but it lags, so the limit must agree.
    # The first status tells only of the moments just before it.
    utilization_pct = status.at("utilization_pct", time_s)
    if np.isnan(utilization_pct).all():
        quiet &= high_w < _NEAR_FACTOR * power_w.min() + _STEADY_W
        quiet &= log.peak_w.max() > _LOAD_FACTOR * high_w
    else:
        quiet &= (utilization_pct == 0) & (time_s > status.time_s[0] - _UTILIZATION_S)
        quiet &= ~(high_w > _BUSY_SHARE_OF_LIMIT * status.at("enforced_limit_w", time_s))
        quiet &= high_w < highest_idle_w(float(power_w.min()))
    found = np.flatnonzero(quiet)
    if not len(found):
        return None
    before = found[time_s[found] <= start_s]
    best = before[-1] if len(before) else found[0]
    level_w: Floats = power_w[first[best] : stop[best]]
    clock_mhz = float(status.at("sm_clock_mhz", time_s[best : best + 1])[0])
    return Idle(
        power_w=float(level_w.mean()),
        noise_w=float(level_w.std()),
        sm_clock_mhz=None if np.isnan(clock_mhz) else clock_mhz,
        seen="before" if len(before) else "during" if time_s[best] <= end_s else "after",
    )


def idle_pieces(status: StatusLog, level: Idle | None, time_s: Floats, power_w: Floats) -> Floats:
    """Return 1 at each time when the GPU was idle, 0 when it worked, and NaN if that is unknown.

    Between a status that shows work and one that shows none, the power decides.
    """
    before = status.at("utilization_pct", time_s)
    after = status.at("utilization_pct", time_s + _STATUS_INTERVAL_S)
    after = np.where(np.isnan(after), before, after)
    idle = (before == 0) & (after == 0)
    if level is not None:
        low = (power_w < _NEAR_FACTOR * level.power_w + _NEAR_W) & ((before == 0) | (after == 0))
        idle = np.where(idle, power_w < highest_idle_w(level.power_w), low)
    return np.where(np.isnan(before), np.nan, idle)


def how_busy(log: PowerLog, status: StatusLog, profile: SensorProfile, window_s: Floats) -> Busy:
    """Return what utilisation and the readings together say of the work in a window."""
    start_s, end_s = window_s
    power_w = log.power_w[max(int(np.searchsorted(log.time_s, start_s)) - 1, 0) :]
    noise_w = _NOISE_DEVIATIONS * np.sqrt(noise_w2(log.power_w).min()) if len(power_w) > 2 else 0
    lowest_w = power_w.min()
    raised = np.sum(power_w > lowest_w + max(_STEADY_W, _STEADY_SHARE * lowest_w, noise_w))
    utilization_pct = status.column("utilization_pct")
    rows = (status.time_s >= start_s - _UTILIZATION_S) & ~np.isnan(utilization_pct)
    steady = not raised and log.time_s[-1] >= end_s + profile.mean_lag_s
    if utilization_pct[rows].any():
        # If work did not fill the window, a lone high reading may show only an end of that work.
        span_s = np.array([[start_s, end_s + 2 * _UTILIZATION_S]])
        busy_s = status.means("utilization_pct", span_s)[0] / 100 * np.ptp(span_s)
        glimpsed = raised == 1 and busy_s < end_s - start_s - _UTILIZATION_S
        unseen = steady and utilization_pct[rows].mean() < _BUSY_PCT
        return "hidden" if glimpsed or unseen else "busy"
    if not (steady and rows.any()):
        return "unknown"
    # Only utilisation tells of a burst that a part-time sensor missed, and it does so late.
    seen = not profile.misses_power or status.time_s[rows][-1] >= end_s + _UTILIZATION_S
    return "idle" if seen else "unknown"
