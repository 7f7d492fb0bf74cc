"""Which points of a sweep are the best trade-offs of time and energy, and which one to choose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import GpuEnergyError
from ..notices import Notice
from ..report import units
from .repeat_report import Repeated
from .side_by_side import CARD_STATE_ERROR, Figures, first_few

_OPENS_A_CHOICE = (
    *("sweep_interrupted", "point_units_differ", "work_used_up"),
    *("limit_changed", "other_process", "other_measurement"),
)
"""After these warnings, points are missing or may be ranked wrongly, and no interval shows it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Point:
    """One combination of settings, with its result or its error."""

    name: str
    values: dict[str, str | int | float | bool | None]
    """A value that is not a number, such as a dtype, is kept as its text."""
    power_limit_w: float | None = None
    best: bool = False
    """It has the least energy, or is clearly faster than every point that uses less."""
    error: str | None = None
    result: Repeated | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Choice(Point):
    """The point that `Sweep.choose` names. Printing it says what is saved, and what is open."""

    saving: float
    """The share of the fastest point's energy that it saves, with the host's included."""
    slowdown: float
    """How much longer it takes than the fastest point: 0.05 is 5%."""
    clear: bool
    """False if another point might be the right choice."""
    reason: str

    def __repr__(self) -> str:
        return self.reason


def trade_offs(points: Sequence[Point], unit: str | None, host_w: float = 0.0) -> list[Figures]:
    """Return the points whose energy is known in full, least energy first, with the host's added.

    A point with a lower bound is left out, since it would look too cheap.
    """
    found = (Figures(point.name, point.result, unit, host_w) for point in points if point.result)
    return sorted((one for one in found if one.is_complete), key=lambda one: one.energy_j)


def best_of(known: list[Figures]) -> list[Figures]:
    """Return the best trade-offs among `trade_offs`. Each is clearly faster than the one before.

    A lead in energy that is within the noise counts for nothing against a clear lead in time.
    """
    best = []
    while known:
        winner = cheapest = known[0]
        tie_j = cheapest.energy_j * (1 + CARD_STATE_ERROR) + cheapest.error_j
        for one in known:
            if one.energy_j <= tie_j and one.is_clearly_faster(winner):
                winner = one
        best.append(winner)
        known = [one for one in known if one.is_clearly_faster(winner)]
    return best


def ties_with(chosen: Figures, known: Sequence[Figures]) -> list[Figures]:
    """Return the other points that may use less energy, and are not clearly slower."""
    others = (one for one in known if one is not chosen and not chosen.is_clearly_faster(one))
    return [one for one in others if one.may_tie_with(chosen)]


def choose_among(
    points: Sequence[Point],
    unit: str | None,
    max_slowdown: float,
    host_w: float,
    notices: Sequence[Notice],
) -> Choice:
    """Return the point of least energy among those fast enough. `notices` are the sweep's."""
    if not (known := trade_offs(points, unit, host_w)):
        refusal = "No point's energy is known in full, so none can be chosen."
        raise GpuEnergyError(" ".join([refusal, *map(str, notices[:1])]))
    fastest = min(known, key=lambda one: one.duration_s)
    limit = 1 + max(max_slowdown, CARD_STATE_ERROR)  # a smaller difference is never real
    allowed = [one for one in known if one.duration_s <= limit * fastest.duration_s]
    chosen = best_of(allowed)[0]
    saving = 1 - chosen.energy_j / fastest.energy_j
    slowdown = chosen.duration_s / fastest.duration_s - 1
    basis = f" for the same {unit}" if unit else " per execution"
    speed = f" within {max_slowdown * 100:g}% of the fastest time" if limit < math.inf else ""
    host = f", counting {host_w:g} W for the host" if host_w else ""
    sentences = [f"Choose {chosen.name}: it uses the least energy{basis}{speed}{host}."]
    open_questions = [str(notice) for notice in notices if notice.code in _OPENS_A_CHOICE]
    if len({len(one.boards) for one in known}) > 1:
        open_questions.append("The points count different GPUs.")
    elif chosen is fastest:
        sentences.append("No point was faster.")
    else:
        saved_j = units.rounded_energy(fastest.energy_j - chosen.energy_j, fastest.error_j)
        saved = f"saves {saving:.0%} ({saved_j} {units.per(unit)})"
        if chosen.may_tie_with(fastest):
            saved = "saves nothing beyond the noise"
        slower = f"takes {slowdown:.1%} longer"
        sentences.append(f"Against the fastest, {fastest.name}, it {saved} and {slower}.")
    if ties := [one.name for one in ties_with(chosen, allowed)]:
        open_questions.append(f"Within the noise of its energy: {first_few(ties)}.")
    # A point within the noise of the limit might belong on its other side.
    if chosen is not fastest and (chosen.time_against(fastest).high or math.inf) > limit:
        open_questions.append("Within the noise, it may be too slow.")
    cheaper = [one for one in known if one.energy_j < allowed[0].energy_j]
    if near := [one.name for one in cheaper if (one.time_against(fastest).low or 0) <= limit]:
        open_questions.append(f"Less energy, and fast enough within the noise: {first_few(near)}.")
    judged = {one.name for one in known}
    if unknown := [point.name for point in points if point.result and point.name not in judged]:
        open_questions.append(f"Left out, since readings were missing: {first_few(unknown)}.")
    if open_questions:
        sentences += ["The choice is open.", *open_questions]
    mark = "SIMULATED: " if any(one.result.simulated for one in known) else ""
    return Choice(
        **vars(next(point for point in points if point.name == chosen.name)),
        saving=saving,
        slowdown=slowdown,
        clear=not open_questions,
        reason=units.printable(mark + " ".join(sentences)),
    )
