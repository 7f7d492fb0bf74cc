"""Finding the steps in power that show how a sensor responds.

An edge is a known time at which work may have begun or ended. A move is a rise or a fall of the
readings. A step is a move, with its readings and the edges that may have caused it.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, between
from ..devices.possible import PLAUSIBLE_STEP_W
from .evidence import MAX_EDGES, MAX_READINGS, SeenStep, Side
from .power_log import PowerLog
from .profile import LONGEST_MEAN_S, SensorProfile
from .readings import SLOW_JITTER_PERIODS, timed_readings, without_spikes

EARLIEST_S = -0.06  # A move that shows from this time after an edge...
LATEST_S = 0.3  # ...until this time is taken to be caused by the edge.
_LEAST_STEP_W = 8.0  # An H100's idle readings wander by 3 W.
_LEAST_STEP_SHARE = 0.15  # A load's readings wander by a tenth.
_ARRIVED_SHARE = 0.04  # A reading within this share of a step from a level is at that level.
_RESTING_SHARE = 0.35  # Rest may be this share of a step above the lowest: a context adds 50 W.
_LEVEL_READINGS = 3  # The readings wanted on each side of a step.
_SLOW_READINGS = 14  # A step with more readings, its levels included, is a slow sensor's.
_STEPS_PER_LOG = 4  # This bounds the time that inference takes.
_EDGE_REACH_LENGTHS = 1.5  # Edges within this many lengths of a step may all have caused it.
_LATE_STAMP_S = 0.02  # A buffer's stamp, or our poll, comes up to this long after an update.

# A brief load seen through a long mean looks like a long load seen through a brief mean. So a step
# at an unknown time counts only if its top is a plateau that lasts longer than any mean.
_PLATEAU_S = 1.2 * LONGEST_MEAN_S
_PLATEAU_LOW_SHARE = 0.75  # Of the step's height.
_PLATEAU_HIGH_SHARE = 1.5


class _Move(NamedTuple):
    first: int  # The last reading at the old level.
    last: int  # The first reading at the new level.
    step_w: float


def find_steps(
    log: PowerLog, profile: SensorProfile, edges_s: Floats, most: int = _STEPS_PER_LOG
) -> list[SeenStep]:
    """Return a log's largest steps. Those at the sorted `edges_s` come before untimed ones."""
    log = replace(log, power_w=without_spikes(profile, log.power_w))
    moves = _find_moves(log.power_w)
    ambiguous: set[_Move] = set()
    for rise, fall in pairwise(moves):
        if rise.step_w > 0 and _may_be_brief_load(log, edges_s, rise, fall):
            ambiguous |= {rise, fall}
    found, number = [], 0
    while number < len(moves):
        move = moves[number]
        first_row = moves[number - 1].last if number else 0
        number += 2 if _is_burst(log, edges_s, moves[number : number + 2]) else 1
        last_move = moves[number - 1]
        last_row = moves[number].first if number < len(moves) else len(log.time_s) - 1
        rows = _usable_rows(log, move, last_move, first_row, last_row)
        if rows is None or move in ambiguous:
            continue
        if cause := _find_cause(log, edges_s, move, last_move, rows):
            side, causes_s = cause
            rank = (side == "untimed", -abs(move.step_w))
            found.append((rank, side, causes_s, rows))
    found.sort(key=lambda step: step[0])
    return [_cut_out(log, profile, side, at_s, rows) for _, side, at_s, rows in found[:most]]


def _find_moves(power_w: Floats) -> list[_Move]:
    """Return each rise and fall between two turning points."""
    moves = []
    for turn, next_turn in pairwise(_turning_points(power_w.tolist())):
        step_w = float(power_w[next_turn] - power_w[turn])
        progress = (power_w[turn : next_turn + 1] - power_w[turn]) / step_w
        # Search outwards from the middle, because a load or idle power may drift further away.
        middle = int((progress > 0.5).argmax())
        first = middle - 1 - _readings_until_level(progress[:middle][::-1], 0.0)
        last = middle + _readings_until_level(progress[middle:], 1.0)
        moves.append(_Move(turn + first, turn + last, step_w))
    return moves


def _turning_points(power_w: list[float]) -> list[int]:
    """Return the rows of the lows and highs, in turn, that are at least a step apart."""
    turns, low, high, direction = [], 0, 0, 0
    for row, value_w in enumerate(power_w):
        low = row if value_w < power_w[low] else low
        high = row if value_w > power_w[high] else high
        if direction <= 0 and _is_step(power_w[low], value_w):
            turns.append(low)
            direction, high = 1, row
        elif direction >= 0 and _is_step(value_w, power_w[high]):
            turns.append(high)
            direction, low = -1, row
    if turns:
        turns.append(high if direction > 0 else low)
    return turns


def _is_step(low_w: float, high_w: float) -> bool:
    return high_w - low_w > max(_LEAST_STEP_W, _LEAST_STEP_SHARE * high_w)


def _readings_until_level(progress: Floats, level: float) -> int:
    """Count the readings before one that is at a level, or that the next two do not improve on."""
    away = np.abs(progress - level)
    for count in range(len(away) - 1):
        if away[count] <= _ARRIVED_SHARE or away[count] <= away[count + 1 : count + 3].min():
            return count
    return len(away) - 1


def _edges_near(log: PowerLog, edges_s: Floats, move: _Move) -> Floats:
    """Return the edges that can have caused a move."""
    before_s, after_s = log.time_s[move.first : move.first + 2]
    return edges_s[between(edges_s, before_s - LATEST_S, after_s - EARLIEST_S)]


def _is_burst(log: PowerLog, edges_s: Floats, moves: list[_Move]) -> bool:
    """Return whether two moves are a rise at an edge and a fall, with no level between them."""
    if len(moves) < 2:
        return False
    rise, fall = moves
    if rise.step_w < 0 or fall.first - rise.last >= _LEVEL_READINGS - 1:
        return False
    near_s = _edges_near(log, edges_s, rise)
    return bool(len(near_s) and near_s[0] < log.time_s[rise.first + 1])


def _may_be_brief_load(log: PowerLog, edges_s: Floats, rise: _Move, fall: _Move) -> bool:
    """Return whether these moves could be a long mean of a load that ended at an unknown time."""
    begun_s, risen_s, falls_s = log.time_s[[rise.first, rise.last, fall.first]]
    load_w = rise.step_w * (falls_s - begun_s) / (risen_s - begun_s)
    if load_w > PLAUSIBLE_STEP_W or _has_plateau(log, rise) or _has_plateau(log, fall):
        return False
    during_s = edges_s[between(edges_s, begun_s - LATEST_S, risen_s - EARLIEST_S)]
    if len(during_s) != 1:
        return not len(during_s)
    # The rise shows how late the sensor can be. An edge further from the fall did not cause it.
    late_s = max(log.time_s[rise.first + 1] - during_s[0], 0) + _LATE_STAMP_S
    return not (_edges_near(log, edges_s, fall) > falls_s - late_s).any()


def _has_plateau(log: PowerLog, move: _Move) -> bool:
    """Return whether the readings stay high after a rise, or were high before a fall."""
    top, bottom = (move.last, move.first) if move.step_w > 0 else (move.first, move.last)
    far_s = log.time_s[top] + np.sign(move.step_w) * _PLATEAU_S
    if not log.time_s[0] <= far_s <= log.time_s[-1]:
        return False
    plateau_w = log.power_w[between(log.time_s, *sorted((log.time_s[top], far_s)))]
    shares = (plateau_w - log.power_w[bottom]) / (log.power_w[top] - log.power_w[bottom])
    return bool(((shares > _PLATEAU_LOW_SHARE) & (shares < _PLATEAU_HIGH_SHARE)).all())


def _usable_rows(
    log: PowerLog, move: _Move, last_move: _Move, first_row: int, last_row: int
) -> slice | None:
    """Return the rows of a step and its levels, or None if nothing can be learnt from them.

    `last_move` is the fall of a burst, and otherwise `move` itself.
    """
    extra = max(_LEVEL_READINGS, (last_move.last - move.first) // 2)
    rows = slice(max(move.first - extra + 1, first_row), min(last_move.last + extra, last_row) + 1)
    # The resting level takes two readings, unless the log begins with it or ends back at it.
    if move.step_w > 0 and last_move is move:
        has_level = rows.start < move.first or move.first == 0
    else:
        back = abs(log.power_w[-1] - log.power_w[0]) < _ARRIVED_SHARE * abs(move.step_w)
        has_level = rows.stop - last_move.last >= 2 or (rows.stop == len(log.time_s) and back)
    if not has_level or rows.stop - rows.start < _LEVEL_READINGS or not log.is_complete(rows):
        return None
    # Between two loads, or in a brief pause, a step has no shape that we could rely on.
    low_w = min(log.power_w[move.first], log.power_w[last_move.last])
    return None if low_w - log.power_w.min() > _RESTING_SHARE * abs(move.step_w) else rows


def _find_cause(
    log: PowerLog, edges_s: Floats, move: _Move, last_move: _Move, rows: slice
) -> tuple[Side, Floats] | None:
    """Return a step's side and the edges that may have caused it, or None if that is unclear."""
    begun_s, ended_s = log.time_s[[move.first, last_move.last]]
    near_s = _edges_near(log, edges_s, move)
    side: Side = "rise" if move.step_w > 0 else "fall"
    if last_move is move and _has_plateau(log, move):
        if not len(near_s):
            return "untimed", np.array([begun_s])
        return side, near_s[[np.abs(near_s - begun_s).argmin()]]
    # Seen through a long mean, a brief load falls long after its edge.
    earlier_s = edges_s[between(edges_s, begun_s - _PLATEAU_S, ended_s - EARLIEST_S)]
    level_before = move.first - rows.start + 1 >= _LEVEL_READINGS
    late_fall = side == "fall" and len(earlier_s) and level_before
    if not (len(near_s) or late_fall) or (earlier_s > begun_s - LATEST_S).sum() > MAX_EDGES:
        return None
    # An edge further from the nearest one than the step is long would only look like a long delay.
    reach_s = _EDGE_REACH_LENGTHS * (ended_s - begun_s) + 2 * np.diff(log.time_s[rows]).min()
    nearest_s = earlier_s[np.abs(earlier_s - begun_s).argmin()]
    return side, earlier_s[np.abs(earlier_s - nearest_s) < reach_s][-MAX_EDGES:]


def _cut_out(
    log: PowerLog, profile: SensorProfile, side: Side, edges_s: Floats, rows: slice
) -> SeenStep:
    """Copy a step's readings from the log, with times counted from its last edge."""
    # The grid of a buffer's stamps shows best over more readings than a step has.
    wider = slice(max(rows.start - MAX_READINGS // 2, 0), rows.stop + MAX_READINGS // 2)
    timed = timed_readings(profile, log, wider)
    kept = np.unique(np.linspace(rows.start, rows.stop - 1, MAX_READINGS).round()).astype(int)
    kept -= wider.start
    error_s = timed.time_error_s
    if rows.stop - rows.start > _SLOW_READINGS:
        error_s = np.maximum(error_s, SLOW_JITTER_PERIODS * profile.period_s)
    return SeenStep(
        side,
        profile.period_s,
        edges_s=tuple((edges_s - edges_s[-1]).round(5).tolist()),
        time_s=tuple((timed.time_s[kept] - edges_s[-1]).round(5).tolist()),
        time_error_s=tuple(error_s[kept].round(5).tolist()),
        power_w=tuple(timed.power_w[kept].round(2).tolist()),
    )
