"""When one shared request counted its work."""

from bisect import bisect_left
from dataclasses import dataclass

_FIRST_STEPS_S, _LATER_STEPS_S = 0.002, 0.05
"""Counts within this time make one step. The first two steps show when the work began."""
_ONE_COUNT_S = 0.02
"""If all of a unit's counts came within this time, they are one count, and no stream."""


@dataclass(slots=True)
class CountStep:
    first_s: float
    last_s: float
    amount: float


class CountSteps:
    """A request's counts in each unit. One thread may read them while another adds."""

    def __init__(self) -> None:
        self.by_unit: dict[str, list[CountStep]] = {}

    def add(self, time_s: float, unit: str, amount: float) -> None:
        if (steps := self.by_unit.get(unit)) is None:
            self.by_unit[unit] = [CountStep(time_s, time_s, amount)]
        elif time_s - steps[-1].first_s < (_LATER_STEPS_S if len(steps) > 2 else _FIRST_STEPS_S):
            steps[-1].last_s = time_s
            steps[-1].amount += amount
        else:
            steps.append(CountStep(time_s, time_s, amount))

    def since(self, time_s: float) -> dict[str, list[CountStep]]:
        """Return the steps. Those before a time are forgotten, but for the first and last two."""
        by_unit = self.by_unit.copy()
        for steps in by_unit.values():
            del steps[2 : max(bisect_left(steps, time_s, key=lambda step: step.last_s) - 2, 2)]
        return {unit: _joined_if_brief(steps[:]) for unit, steps in by_unit.items()}


def _joined_if_brief(steps: list[CountStep]) -> list[CountStep]:
    first_s, last_s = steps[0].first_s, steps[-1].last_s
    if last_s - first_s < _ONE_COUNT_S:
        return [CountStep(first_s, last_s, sum(step.amount for step in steps))]
    return steps
