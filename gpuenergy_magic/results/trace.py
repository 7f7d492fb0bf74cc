"""A trace holds all the readings of one GPU. `TraceBuilder` makes one, from a sampler or a log."""

from dataclasses import asdict, dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from ..arrays import Flags, Floats, Indices
from ..devices.possible import (
    HIGHEST,
    LOWEST,
    MOST_POWER_W,
    PLAUSIBLE_OVERSHOOT,
    PLAUSIBLE_POWER_W,
    possible_limits,
    power_ceiling_w,
)
from ..devices.protocol import COUNTER_TICK_S, LimitState, Source
from ..estimate.correction import Channel
from ..estimate.counter import CounterLog
from ..estimate.status_log import COLUMNS, Idle, StatusLog, with_every_column, with_status_rows
from ..estimate.step_fit import MAX_BLOCKS, ranges_to_keep_s
from ..sensors.power_log import DEFAULT_MAX_POINTS, PowerReducer
from ..sensors.profile import SensorProfile
from ..sensors.readings import measured_period_s, repeat_interval_s

_MODULE_CHIPS = ("GH200", "GB200", "GB300")
"""On Grace Hopper and Grace Blackwell the counter is reported to include the CPU."""
_PIECE_ROWS = 1 << 16
_PERIOD_ROWS = 1000
"""A period is measured from each piece of readings, with this many from before it."""
_SAME_SAMPLE_S = 0.002
"""Two processes that read one buffer give the same sample times at most this far apart."""
_STATUS_HOLDS_S = 5.0
"""A sampler's status reading is valid for this long."""
_COUNTER_SLACK_S = 3 * COUNTER_TICK_S
"""A counter reading is up to a tick old, and a busy host records its time less exactly."""
_MOST_COUNTER_J = 3e12
"""3 kW for 30 years."""
_MOST_JUMPS = 8
"""A counter may jump this many times and still be recognised when it returns to its old course."""


class Span(NamedTuple):
    """A labelled period of time whose figures are wanted."""

    label: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class SetAside:
    """Describes the impossible readings of one quantity. No figure uses them."""

    quantity: str
    """Either "power_w", "counter_j", or a field of `Status`."""
    count: int
    example: float
    first_s: float
    last_s: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Readings, on any one clock. `TraceBuilder` makes one, and `StoredTrace` saves it."""

    uuid: str
    name: str
    nvml_index: int | None = None
    channels: list[Channel] = field(default_factory=list)
    """The sources of power, with the one that is expected to be best first."""
    status: StatusLog = field(default_factory=StatusLog.empty)
    counter: CounterLog = field(default_factory=CounterLog.empty)
    limits: list[tuple[float, LimitState]] = field(default_factory=list)
    losses: list[tuple[float, str]] = field(default_factory=list)
    """When the GPU stopped answering, and the driver's reason."""
    stand_ins: list[tuple[float, float]] = field(default_factory=list)
    """When polled readings filled a gap in the buffer as power changed, and the error in J."""
    set_aside: list[SetAside] = field(default_factory=list)
    other_edges: list[tuple[float, bool]] = field(default_factory=list)
    """When other measurements in the same program began (True) or ended (False)."""
    shared: bool = False
    earlier_idle: Idle | None = None
    """Used if the trace shows no idle level of its own."""

    @property
    def counter_scope(self) -> Literal["gpu", "module"]:
        return "module" if any(chip in self.name for chip in _MODULE_CHIPS) else "gpu"

    @property
    def ceiling_w(self) -> float:
        """The most power that the card could plausibly draw."""
        limits_w = [state.default_w or state.enforced_w or 0 for _, state in self.limits]
        return PLAUSIBLE_OVERSHOOT * max(limits_w, default=0) or PLAUSIBLE_POWER_W

    def counted_from(self, origin_s: float) -> "Trace":
        """Return the same trace, with its times in seconds after `origin_s`."""
        if not origin_s:
            return self
        return replace(
            self,
            channels=[
                replace(one, power=replace(one.power, time_s=one.power.time_s - origin_s))
                for one in self.channels
            ],
            status=replace(self.status, time_s=self.status.time_s - origin_s),
            counter=replace(self.counter, time_s=self.counter.time_s - origin_s),
            limits=[(time_s - origin_s, state) for time_s, state in self.limits],
            other_edges=[(time_s - origin_s, began) for time_s, began in self.other_edges],
            losses=[(time_s - origin_s, message) for time_s, message in self.losses],
            stand_ins=[(time_s - origin_s, error_j) for time_s, error_j in self.stand_ins],
            set_aside=[
                replace(one, first_s=one.first_s - origin_s, last_s=one.last_s - origin_s)
                for one in self.set_aside
            ],
        )


@dataclass
class _ChannelBuilder:
    """Takes one source's readings, and measures how often its sensor is refreshed."""

    source: Source
    profile: SensorProfile
    poll_s: float
    reducer: PowerReducer
    windows_s: Floats | None
    max_blocks: int
    period_s: float | None = None
    newest: tuple[float, float] = (-np.inf, 0.0)
    """The time and the power of the latest reading, even if that was left out."""

    def __post_init__(self) -> None:
        self._recent = np.empty((2, 0))
        self._reduced_as: tuple[SensorProfile, bool] | None = None
        self._reduce_as(self.profile)

    def _reduce_as(self, profile: SensorProfile) -> None:
        """Tell the reducer the sensor's period, and whether the readings repeat its updates."""
        poll_s: float | None = self.poll_s
        if self.source == "buffer":  # Only its own stamps show how often a buffer is filled.
            poll_s = repeat_interval_s(self._recent[0], profile.period_s)
        if (profile, bool(poll_s)) != self._reduced_as:
            self._reduced_as, keep_s = (profile, bool(poll_s)), None
            if self.windows_s is not None:
                keep_s = ranges_to_keep_s(profile, self.windows_s, self.max_blocks)
            self.reducer.set_period(poll_s or self.poll_s, poll_s and profile.period_s, keep_s)

    def add(self, time_s: Floats, power_w: Floats) -> None:
        recent = np.hstack([self._recent, [time_s, power_w]])
        self._recent = recent[:, -_PERIOD_ROWS:].copy()
        expected_s = np.inf if self.source == "buffer" else self.profile.period_s
        self.period_s = measured_period_s(recent[0], recent[1], expected_s) or self.period_s
        self._reduce_as(self.profile.with_period(self.period_s))
        self.reducer.add(time_s, power_w)

    def build(self) -> Channel:
        return Channel(self.source, self.profile, self.reducer.log(), period_s=self.period_s)


class TraceBuilder:
    """Takes one GPU's readings, each kind in order of time and in pieces of any size.

    Memory stays bounded: long recordings are thinned, without changing their integral.
    Impossible readings are set aside. Power is judged by the limits, so add those first.

    windows_s: if known, the windows to be estimated, around whose edges every reading is kept.
    status_interval_s: the time between status readings. If None, each holds until the next.
    most_power_w: the highest power that is accepted while no limit is known.
    """

    def __init__(
        self,
        uuid: str,
        name: str,
        *,
        windows_s: Floats | None = None,
        status_interval_s: float | None = None,
        max_blocks: int = MAX_BLOCKS,
        max_points: int = DEFAULT_MAX_POINTS,
        max_status_rows: int = DEFAULT_MAX_POINTS // 4,
        most_power_w: float = MOST_POWER_W,
    ) -> None:
        self._uuid, self._name = uuid, name
        self._windows_s, self._max_blocks, self._max_points = windows_s, max_blocks, max_points
        self._channels: dict[Source, _ChannelBuilder] = {}
        self._status, self._max_status_rows = StatusLog.empty(), max_status_rows
        self._status_interval_s = status_interval_s
        self._counter = np.empty((0, 3))
        self._limits: list[tuple[float, LimitState]] = []
        self._losses: list[tuple[float, str]] = []
        self._stand_ins: list[tuple[float, float]] = []
        self._most_power_w, self._ceiling_w = most_power_w, 0.0
        self._set_aside: dict[str, SetAside] = {}

    def open_channel(self, source: Source, profile: SensorProfile, poll_s: float) -> None:
        """Declare a source of power, best first. `poll_s` is the time between its readings."""
        reducer = PowerReducer(interval_s=poll_s, max_points=self._max_points)
        self._channels[source] = _ChannelBuilder(
            source, profile, poll_s, reducer, self._windows_s, self._max_blocks
        )

    def add_power(self, source: Source, time_s: Floats, power_w: Floats) -> None:
        """Take readings of a source. Those that are NaN, or that come twice, are left out."""
        for first in range(0, len(time_s), _PIECE_ROWS):
            piece_s, piece_w = (array[first : first + _PIECE_ROWS] for array in (time_s, power_w))
            newest_s, newest_w = self._channels[source].newest
            steps_s = np.diff(piece_s, prepend=newest_s)
            usable = (steps_s > 0) & ~np.isnan(piece_w)
            if source == "buffer":
                usable &= (steps_s > _SAME_SAMPLE_S) | (np.diff(piece_w, prepend=newest_w) != 0)
            impossible = usable & ((piece_w < 0) | (piece_w > self._highest_w))
            _set_aside(self._set_aside, "power_w", piece_s, piece_w, impossible)
            usable &= ~impossible
            self._channels[source].newest = piece_s[-1], piece_w[-1]
            rows = slice(None) if usable.all() else usable
            self._channels[source].add(piece_s[rows], piece_w[rows])

    def add_thinned_power(self, source: Source, rows: Floats) -> None:
        """Take `PowerLog.rows` of a source that an earlier builder has checked."""
        self._channels[source].reducer.add_thinned(rows)
        self._channels[source].newest = rows[0, -1], rows[1, -1]

    def add_status(self, time_s: Floats, values: Floats, *, thinned: bool = False) -> None:
        """Take a row of `Status` values for each time. A `thinned` row holds until the next."""
        values = with_every_column(values)
        impossible = (values < np.array(LOWEST)) | (values > np.array(HIGHEST))
        if impossible.any():
            for name, column, flags in zip(COLUMNS, values.T, impossible.T, strict=True):
                _set_aside(self._set_aside, name, time_s, column, flags)
            values = np.where(impossible, np.nan, values)
        if self._status_interval_s is not None and not thinned:
            # Insert a row of unknown values wherever the sampler was silent for too long.
            last_s = self._status.time_s[-1:]
            known_s = np.append(last_s, time_s)
            silent = np.flatnonzero(np.diff(known_s) > _STATUS_HOLDS_S)
            places = silent + 1 - len(last_s)
            time_s = np.insert(time_s, places, known_s[silent] + self._status_interval_s)
            values = np.insert(values, places, np.nan, axis=0)
        self._status = with_status_rows(self._status, time_s, values, self._max_status_rows)

    def add_counter(self, rows: Floats) -> None:
        """Take rows of time, joules and epoch."""
        self._counter = np.vstack([self._counter, rows])

    def add_limit(self, time_s: float, state: LimitState) -> None:
        """Take the power limit. An unknown field keeps its previous value."""
        state = possible_limits(state)
        if self._limits:
            known = {name: value for name, value in asdict(state).items() if value is not None}
            state = replace(self._limits[-1][1], **known)
        self._limits.append((time_s, state))
        self._ceiling_w = max(self._ceiling_w, power_ceiling_w(state) or 0.0)

    def add_loss(self, time_s: float, message: str) -> None:
        self._losses.append((time_s, message))

    def add_stand_in(self, time_s: float, uncertainty_j: float) -> None:
        self._stand_ins.append((time_s, uncertainty_j))

    @property
    def _highest_w(self) -> float:
        return self._ceiling_w or self._most_power_w

    def build(self) -> Trace:
        """Return the trace so far. More readings may follow."""
        status = self._status
        if self._status_interval_s is not None and len(status.time_s):
            status = StatusLog(
                np.append(status.time_s, status.time_s[-1] + _STATUS_HOLDS_S),
                np.vstack([status.values, np.full_like(status.values[:1], np.nan)]),
            )
        time_s, energy_j, epochs = self._counter.T
        # Each process that read the counter counts the driver's restarts from 0.
        counter = CounterLog(time_s, energy_j, np.maximum.accumulate(epochs))
        counter, impossible = _drop_impossible_counts(counter, self._highest_w)
        set_aside = dict(self._set_aside)  # each build judges all the counter's readings again
        _set_aside(set_aside, "counter_j", time_s, energy_j, impossible)
        return Trace(
            uuid=self._uuid,
            name=self._name,
            channels=[channel.build() for channel in self._channels.values()],
            status=status,
            counter=counter,
            limits=list(self._limits),
            losses=list(self._losses),
            stand_ins=list(self._stand_ins),
            set_aside=list(set_aside.values()),
        )


def _set_aside(
    found: dict[str, SetAside], quantity: str, time_s: Floats, values: Floats, impossible: Flags
) -> None:
    """Add a quantity's impossible readings, if it has any, to those that were `found` before."""
    if impossible.any():
        time_s, example = time_s[impossible], float(np.nan_to_num(values[impossible][-1]))
        count, first_s, last_s = len(time_s), float(time_s[0]), float(time_s[-1])
        if earlier := found.get(quantity):
            count += earlier.count
            first_s, last_s = min(earlier.first_s, first_s), max(earlier.last_s, last_s)
        found[quantity] = SetAside(quantity, count, example, first_s, last_s)


def _drop_impossible_counts(counter: CounterLog, ceiling_w: float) -> tuple[CounterLog, Flags]:
    """Return the usable counter readings, and a flag for each given reading that is impossible.

    A jump is a change that no power under `ceiling_w` explains. A reading after a jump is dropped
    if it stands alone, or if the counter later returns to its old course. If the counter carries on
    from the new value, a new epoch begins, so that the jump counts as no energy.
    """
    time_s, energy_j, epoch = counter.time_s, counter.energy_j, counter.epoch

    def most_j(earlier: Indices, later: Indices) -> Floats:
        return ceiling_w * (time_s[later] - time_s[earlier] + _COUNTER_SLACK_S)

    def follows(earlier: Indices, later: Indices) -> Flags:
        rise_j = energy_j[later] - energy_j[earlier]
        return (rise_j >= -ceiling_w * _COUNTER_SLACK_S) & (rise_j <= most_j(earlier, later))

    def jumps(rows: Indices) -> Flags:
        """Flag each row after the first that follows neither the previous row nor a restart."""
        earlier, later = rows[:-1], rows[1:]
        restarted = (epoch[later] > epoch[earlier]) | (energy_j[later] <= most_j(earlier, later))
        return ~follows(earlier, later) & ~restarted

    rows = np.flatnonzero((energy_j >= 0) & (energy_j < _MOST_COUNTER_J))
    runs: list[Indices] = []  # of rows with no jump between them
    for run in np.split(rows, np.flatnonzero(~follows(rows[:-1], rows[1:])) + 1):
        for back in range(2, min(len(runs), _MOST_JUMPS) + 1):
            if follows(runs[-back][-1], run[0]):
                # The counter is back on an earlier run's course, so drop the runs in between.
                run = np.append(runs[-back], run)
                del runs[-back:]
                break
        runs.append(run)
    rows = np.concatenate(runs)
    alone = np.concatenate([np.full(len(run), len(run) == 1) for run in runs])
    if len(rows):
        beside_jump = np.append(jumps(rows), False) | np.append(False, jumps(rows))
        rows = rows[~(alone & beside_jump)]
    jumped = np.append(False, jumps(rows))[: len(rows)]
    impossible = np.ones(len(time_s), bool)
    impossible[rows] = jumped
    return CounterLog(time_s[rows], energy_j[rows], epoch[rows] + np.cumsum(jumped)), impossible
