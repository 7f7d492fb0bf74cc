"""When the work of shared requests was done, judged from when they counted it.

A request that counts as it goes did each piece of work since its last count. What it counts only
once, such as a prompt, took as long as the quickest such work has. The time before was waiting.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..estimate import work_shares
from ..estimate.work_shares import SAME_STEP_S, Periods
from .count_steps import CountStep

LOOK_AHEAD_S = 0.3
"""Energy is divided only after this time, in which open requests count the work that used it."""
_PROMPT_IN_COUNTS = 8
"""A first count that is this many times the next is a prompt, though it has the same unit."""
_REMEMBERED_PIECES, _REMEMBERED_KINDS, _REMEMBERED_REQUESTS = 500, 100, 20
_QUEUED_SHARE = 0.25
"""A request has queued if it waited for over this share of the time in which it showed no work."""


class Counted(NamedTuple):
    """What a request has counted in each unit. Its end is infinite while it is open."""

    steps: dict[str, list[CountStep]]
    start_s: float
    end_s: float

    @property
    def streams_from_s(self) -> float | None:
        """When it first counted a unit for the second time, if it has."""
        return min((own[1].first_s for own in self.steps.values() if len(own) > 1), default=None)


class _Kind(NamedTuple):
    unit: str
    prompt_of: str | None = None
    """For a prompt, the unit in which its request counts the answer."""


def _weight_s(kind: _Kind, paces_s: dict[_Kind, float]) -> float:
    """Return the time that one unit takes, or for a prompt, a part of its answer's time."""
    if kind.prompt_of is None or _Kind(kind.prompt_of) not in paces_s:
        return paces_s[kind]
    token_s = work_shares.PROMPT_WEIGHT * paces_s[_Kind(kind.prompt_of)]
    # Another unit, such as an image, may be far more work than a token.
    return token_s if "token" in kind.unit.lower() else max(token_s, paces_s[kind])


_Piece = tuple[_Kind, float, float, float]
"""The kind, earliest start, end and amount of a piece of work."""


def _streamed_pieces(request: Counted) -> Iterator[_Piece]:
    """Yield the work of a request that counts as it goes."""
    counts, start_s, end_s = request
    answer = max(counts, key=lambda unit: (len(counts[unit]), counts[unit][0].last_s))
    for unit, steps in counts.items():
        first, kind = steps[0], _Kind(unit)
        if len(steps) == 1 or first.amount >= _PROMPT_IN_COUNTS * steps[1].amount:
            # Whenever a prompt was counted, it was read just before the answer began.
            read_s = counts[answer][int(unit == answer)].first_s
            yield _Kind(unit, answer), start_s, read_s, first.amount
        else:
            yield kind, start_s, first.last_s, first.amount
        for before, step in pairwise(steps):
            yield kind, before.last_s, step.last_s, step.amount
        if len(steps) > 1 and end_s == math.inf:  # the work for its next count is under way
            yield kind, step.last_s, 2 * step.last_s - before.last_s, step.amount


def _whole_pieces(request: Counted, known: Sequence[_Kind]) -> Iterator[_Piece]:
    """Yield the work of a request that counted each unit once, if it has ended.

    A unit that other requests have as their prompt is one here too. A request that was cancelled
    in the queue has nothing else.
    """
    counts, start_s, end_s = request
    if end_s < math.inf:
        answered_s = max((step.first_s for (step,) in counts.values()), default=end_s)
        for unit, (step,) in counts.items():
            prompts = (
                one for one in known if one.unit == unit and one.prompt_of not in (None, unit)
            )
            kind = next(prompts, _Kind(unit))
            done_s = answered_s if kind.prompt_of else step.last_s
            counted_beforehand = done_s < (start_s + end_s) / 2
            yield kind, start_s, end_s if counted_beforehand else done_s, step.amount


class WorkHistory:
    """Turns counts into periods of work. It learns the server's pace from recent requests."""

    def __init__(self) -> None:
        self._earlier: dict[_Kind, Periods] = {}
        self._started_at_once: deque[bool] = deque(maxlen=_REMEMBERED_REQUESTS)

    def work(
        self, requests: Sequence[Counted], from_s: float, until_s: float
    ) -> list[Periods | None]:
        """Return each request's work after `from_s`. None means that it gets an equal share."""
        rows: defaultdict[_Kind, list[float]] = defaultdict(list)
        silent = [one.streams_from_s is None for one in requests]
        # Those that stream come first, since they show which units are prompts.
        for number in sorted(range(len(requests)), key=silent.__getitem__):
            request = requests[number]
            if silent[number]:
                own_pieces = _whole_pieces(request, [*self._earlier, *rows])
            else:
                own_pieces = _streamed_pieces(request)
            for kind, start_s, end_s, amount in own_pieces:
                end_s = min(max(end_s, start_s + SAME_STEP_S), request.end_s)
                if end_s > max(start_s, from_s):
                    rows[kind] += start_s, end_s, amount, number, start_s == request.start_s
        tables = {kind: np.array(own, float).reshape(-1, 5).T for kind, own in rows.items()}
        paces_s = {kind: self._pace_s(kind, table[:3], until_s) for kind, table in tables.items()}
        for kind, table in tables.items():
            firsts = table[4] > 0
            table[:3, firsts] = work_shares.without_waiting(table[:3, firsts], paces_s[kind])
            table[2] *= _weight_s(kind, paces_s)
        pieces = np.hstack([np.empty((5, 0)), *tables.values()])
        pieces = pieces[:, np.argsort(pieces[3])]
        bounds = np.searchsorted(pieces[3], range(len(requests) + 1)).tolist()
        work = [pieces[:3, first:stop] for first, stop in pairwise(bounds)]
        for request, own in zip(requests, work, strict=True):
            if request.end_s <= until_s:
                self._note_start(request, own)
        # An open request that shows no work may be waiting, or may count only at its end.
        votes = self._started_at_once
        at_work = 2 * sum(votes) > len(votes) if votes else all(silent)
        return [
            None if (at_work and is_silent if one.end_s == math.inf else not one.steps) else own
            for one, own, is_silent in zip(requests, work, silent, strict=True)
        ]

    def _pace_s(self, kind: _Kind, work: Periods, until_s: float) -> float:
        known = np.hstack([self._earlier.pop(kind, work[:, :0]), work])
        self._earlier[kind] = known[:, known[1] <= until_s][:, -_REMEMBERED_PIECES:]
        if len(self._earlier) > _REMEMBERED_KINDS:
            del self._earlier[next(iter(self._earlier))]
        return work_shares.quickest_pace_s(known, in_turn=kind.prompt_of is not None)

    def _note_start(self, request: Counted, work: Periods) -> None:
        """Note whether a request that has ended was at work while it showed none."""
        silent_s = (request.streams_from_s or request.end_s) - request.start_s
        counted_once = bool(request.steps) and request.streams_from_s is None
        if counted_once or silent_s > LOOK_AHEAD_S:
            waited_s = work[0].min(initial=math.inf) - request.start_s if request.steps else 0.0
            self._started_at_once.append(waited_s < _QUEUED_SHARE * silent_s)
