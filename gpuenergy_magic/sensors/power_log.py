"""Power readings, thinned to a bounded size without losing their integral."""

from dataclasses import dataclass, fields

import numpy as np

from ..arrays import Flags, Floats, Indices, running_total, within

MIN_GAP_S = 0.5  # Readings have a gap between them if they are further apart than this...
_GAP_INTERVALS = 4  # ...and than this many of their usual intervals.
INTEGRATION_ERROR = 0.0007  # The deviation of an H100's integrated buffer from its counter.
DEFAULT_MAX_POINTS = 20_000
_MAX_BATCHES = 32  # The reducer joins its batches when it has more.
_OVERDUE_PERIODS = 0.1  # A value that outlasts a period by this much was reported again.
_SLOW_POLL_PERIODS = 2 / 3  # Polls further apart cannot see repeats, so each counts as an update.
_CLOSEST_PERIODS = 0.6  # Two updates are never closer than this.
# The reducer's table has a row for each array of a `PowerLog`, and one that marks pinned updates.
_TIME, _POWER, _PEAK, _AREA, _LOGGED, _MISSING, _SAMPLING, _NUMBER, _PINNED = range(9)


@dataclass(frozen=True)
class PowerLog:
    """Some or all of a sensor's updates. The running totals include those that were dropped."""

    time_s: Floats
    power_w: Floats
    peak_w: Floats  # The highest update since the previous kept one.
    area_j: Floats  # The running integral of the updates, leaving out gaps.
    logged_j: Floats  # The running integral of the readings as polled: the uncorrected figure.
    missing_s: Floats  # The running total of the gaps.
    sampling_j2: Floats  # The running variance from not seeing the power between updates.
    number: Floats  # Each update's place among all of them.
    gap_s: float  # Readings further apart than this have a gap between them.
    jitter_s: float  # The standard deviation that polling adds to each update's time.

    def __post_init__(self) -> None:
        if any(np.shape(array) != (self.time_s.size,) for array in self._arrays()):
            raise ValueError("the arrays of a sensor's readings differ in length")

    def _arrays(self) -> list[Floats]:
        return [getattr(self, one.name) for one in fields(self)[:_PINNED]]

    @classmethod
    def empty(cls) -> "PowerLog":
        return PowerReducer(interval_s=MIN_GAP_S).log()

    def total_at(self, totals_j: Floats, times_s: Floats, lag_s: float = 0.0) -> Floats:
        """Interpolate a running total of energy, such as `area_j`, at any times.

        Outside the log, the first and the last reading hold for `gap_s`. The last one holds for
        `lag_s` longer.
        """
        held_j: Floats = np.interp(times_s, self.time_s, totals_j)
        held_j += np.clip(times_s - self.time_s[0], -self.gap_s, 0) * self.power_w[0]
        longest_s = self.gap_s + max(lag_s, 0)
        held_j += np.clip(times_s - self.time_s[-1], 0, longest_s) * self.power_w[-1]
        return held_j

    def reading_at(self, times_s: Floats) -> Floats:
        """Interpolate the readings. The result is NaN in a gap."""
        power_w: Floats = np.interp(times_s, self.time_s, self.power_w)
        in_gap = np.searchsorted(self.gaps_s().ravel(), times_s, "right") % 2 == 1
        outside = (times_s < self.time_s[0] - self.gap_s) | (times_s > self.time_s[-1] + self.gap_s)
        power_w[in_gap | outside] = np.nan
        return power_w

    def gaps_s(self) -> Floats:
        """Return a row of (start, end) for each gap."""
        after = np.flatnonzero(np.diff(self.missing_s) > 0) + 1
        return np.column_stack([self.time_s[after - 1], self.time_s[after]])

    def rows(self, kept: Indices) -> Floats:
        """Return the arrays at the `kept` updates, as `PowerReducer.add_thinned` takes them."""
        return _only(np.array(self._arrays()), kept)

    def is_complete(self, readings: slice) -> bool:
        """Return whether some rows have no gap and no dropped update between them."""
        number = self.number[readings]
        return bool(np.ptp(self.missing_s[readings]) == 0 and np.ptp(number) < len(number))

    @property
    def thinned(self) -> bool:
        """Whether any update was dropped."""
        return bool(len(self.number) and self.number[-1] - self.number[0] >= len(self.number))


def _only(table: Floats, kept: Indices) -> Floats:
    """Return some updates of a table. Each takes over the peaks of those dropped before it."""
    thinned = table.take(kept, axis=1)
    if len(kept):
        thinned[_PEAK] = np.maximum.reduceat(table[_PEAK], np.append(0, kept[:-1] + 1))
    return thinned


class PowerReducer:
    """Takes readings in order, in batches of any size, and keeps a bounded `PowerLog`.

    `update_s` is the sensor's period if it was polled, and None if each reading is an update.
    `interval_s` is the usual time between readings. Updates within `keep_s`, which has rows of
    (start, end), are "pinned": they are kept whatever `max_points` says.
    """

    def __init__(
        self,
        *,
        interval_s: float,
        update_s: float | None = None,
        keep_s: Floats | None = None,
        max_points: int = DEFAULT_MAX_POINTS,
    ) -> None:
        self.set_period(interval_s, update_s, keep_s)
        self._max_points = max_points
        self._stride = 1  # One update in this many is kept.
        self._older: list[Floats] = []  # The table in batches, without the newest update.
        self._newest = np.empty((_PINNED + 1, 0))
        self._last_poll = (0.0, 0.0, 0.0)  # time_s, power_w, logged_j
        self._changed_s = self._last_step_w = 0.0

    def set_period(self, interval_s: float, update_s: float | None, keep_s: Floats | None) -> None:
        """Change the timing, and the ranges that follow from it, for later readings."""
        self._gap_s = max(MIN_GAP_S, _GAP_INTERVALS * max(interval_s, update_s or 0))
        self._update_s = update_s
        self._jitter_s = min(interval_s, update_s or 0) / 12**0.5
        self._keep_s = np.empty((0, 2)) if keep_s is None else keep_s

    def add(self, time_s: Floats, power_w: Floats) -> None:
        if len(time_s) and not self._newest.size:
            self._start_from(np.array([time_s[0], power_w[0], power_w[0], 0, 0, 0, 0, 0])[:, None])
            time_s, power_w = time_s[1:], power_w[1:]
        if not len(time_s):
            return
        last_s, last_w, earlier_j = self._last_poll
        time_s, power_w = np.append(last_s, time_s), np.append(last_w, power_w)
        logged_j = running_total(self._trapezoids(time_s, power_w)[0], earlier_j)
        self._last_poll = (time_s[-1], power_w[-1], logged_j[-1])
        if self._update_s is not None:
            polled_s = time_s
            time_s, power_w = self._updates(time_s, power_w, self._update_s)
            logged_j = np.interp(time_s, polled_s, logged_j)
        if len(time_s) > 1:
            self._append(time_s, power_w, logged_j)

    def add_thinned(self, rows: Floats) -> None:
        """Add `PowerLog.rows` of the same sensor. All that are later than our last are kept."""
        if not self._newest.size:
            self.add(rows[_TIME, :1], rows[_POWER, :1])
        last = self._newest[:_PINNED, 0]
        later = rows[:, rows[_TIME] > last[_TIME]]
        if later.size:
            for total in range(_AREA, _PINNED):  # The running totals continue from ours.
                later[total] += last[total] - np.interp(last[_TIME], rows[_TIME], rows[total])
            later[_NUMBER] = np.ceil(later[_NUMBER])
            self._start_from(np.column_stack([last, later]))

    def _start_from(self, rows: Floats) -> None:
        """Pin some updates, and take the last of them as the latest reading."""
        self._keep(np.vstack([rows, np.ones(rows.shape[1])]))
        self._last_poll = (rows[_TIME, -1], rows[_POWER, -1], rows[_LOGGED, -1])
        self._changed_s = rows[_TIME, -1]

    def _trapezoids(self, time_s: Floats, power_w: Floats) -> tuple[Floats, Floats, Flags]:
        """Return the energy and the time between each two readings, and whether that is a gap."""
        spans_s = np.diff(time_s)
        gaps = spans_s > self._gap_s
        areas_j = (power_w[1:] + power_w[:-1]) * spans_s / 2
        areas_j[gaps] = 0.0
        return areas_j, spans_s, gaps

    def _updates(self, time_s: Floats, power_w: Floats, period_s: float) -> tuple[Floats, Floats]:
        """Return the time and power of the sensor's updates, found among polled readings."""
        spans_s, changed = np.diff(time_s), power_w[1:] != power_w[:-1]
        gaps = spans_s > self._gap_s
        changed_s = np.maximum.accumulate(np.where(changed | gaps, time_s[1:], self._changed_s))
        # A value that lasts several periods was reported several times. Count those at each poll.
        periods = np.floor(np.maximum((time_s[1:] - changed_s) / period_s - _OVERDUE_PERIODS, 0))
        earlier = np.floor(np.maximum((time_s[:-1] - changed_s) / period_s - _OVERDUE_PERIODS, 0))
        self._changed_s = float(changed_s[-1])
        slow_poll = spans_s > _SLOW_POLL_PERIODS * period_s
        before_gap = np.append(gaps[1:], False)
        new = changed | slow_poll | (periods > earlier) | gaps | before_gap
        # A repeat is known only once it is overdue, but is dated when it was due.
        seen_s = np.where(changed | slow_poll, time_s[1:], changed_s + periods * period_s)
        at_s = seen_s - np.minimum(spans_s, period_s) / 2
        at_s = np.where(gaps | (before_gap & ~changed), time_s[1:], at_s)
        latest_s = np.append(self._newest[_TIME], np.where(new, at_s, -np.inf)[:-1])
        new &= at_s > np.maximum.accumulate(latest_s)
        # If a change comes too soon after a repeat, the repeat was not an update.
        kept = np.flatnonzero(new)
        crowded = kept[:-1][np.diff(at_s[kept]) < _CLOSEST_PERIODS * period_s]
        new[crowded] = (changed | gaps | before_gap)[crowded]
        last_s, last_w = self._newest[[_TIME, _POWER]]
        return np.append(last_s, at_s[new]), np.append(last_w, power_w[1:][new])

    def _append(self, time_s: Floats, power_w: Floats, logged_j: Floats) -> None:
        """Add updates. The first of them is the newest one that we have already."""
        last, steps_w = self._newest[:, 0], np.diff(power_w)
        areas_j, spans_s, gaps = self._trapezoids(time_s, power_w)
        bends_j = np.diff(steps_w, prepend=self._last_step_w) * spans_s * ~gaps
        self._last_step_w = steps_w[-1]
        table = np.empty((_PINNED + 1, len(time_s)))
        table[_TIME], table[_POWER], table[_PEAK], table[_LOGGED] = (
            time_s,
            power_w,
            power_w,
            logged_j,
        )
        table[_AREA] = running_total(areas_j, last[_AREA])
        table[_MISSING] = running_total(spans_s * gaps, last[_MISSING])
        # A second difference of independent readings has six times their variance.
        table[_SAMPLING] = running_total(bends_j**2 / 6, last[_SAMPLING])
        table[_NUMBER] = last[_NUMBER] + np.arange(len(time_s))
        beside_gap = np.append(gaps, False) | np.append(last[_PINNED] > 0, gaps)
        table[_PINNED] = within(time_s, self._keep_s) | beside_gap
        table[:_PINNED, 0] = last[:_PINNED]

        earlier_stride = self._stride
        while table[_NUMBER, -1] / self._stride > 2 * self._max_points:
            self._stride *= 2
        if self._stride != earlier_stride or len(self._older) > _MAX_BATCHES:
            table, self._older = np.hstack([*self._older, table]), []
        self._keep(table)

    def _keep(self, table: Floats) -> None:
        """Store the updates that are pinned or on the stride, and the newest."""
        keep = (table[_PINNED] > 0) | (table[_NUMBER].astype(np.int64) % self._stride == 0)
        keep[-1] = True
        older, self._newest = np.hsplit(_only(table, np.flatnonzero(keep)), [-1])
        self._older.append(older)

    def log(self) -> PowerLog:
        rows = np.hstack([*self._older, self._newest])[:_PINNED]
        arrays = {field.name: row for field, row in zip(fields(PowerLog), rows, strict=False)}
        return PowerLog(**arrays, gap_s=self._gap_s, jitter_s=self._jitter_s)
