"""`ProfileComparison`: which operators and modules gained or lost energy between two profiles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Literal, NamedTuple

from ..report import units
from ..report.model import Report, Row, Table
from ..report.plots import Bar, Bars, Plot
from ..studies.comparison import Comparison
from ..studies.side_by_side import units_done
from . import costs
from .costs import ModuleCost, Part, add_costs

_REPLAY_ERROR = 0.05
"""Two replays of one operator differ by up to about this share."""
_MAX_ROWS = 12
_FUSED_KERNELS = "fused kernels"
_PRODUCTS = dict.fromkeys(("mm", "addmm"), "mm and addmm")
"""Inductor may move a bias out of the product, which changes the product's name."""
_FOOTNOTE = (
    "Intervals are at 95%. Each table adds up to the step. A module's row leaves out the modules "
    f"inside it. A change of under {_REPLAY_ERROR:.0%} of a row, or within the sensor's error, "
    "counts as noise."
)


class Breakdown(NamedTuple):
    """What is compared of one profile."""

    parts: list[Part]
    modules: list[ModuleCost]
    idle_j: float


@dataclass(frozen=True)
class EnergyChange:
    """The energy of an operator or a module in one execution, before and after."""

    name: str
    before_j: float
    after_j: float
    difference_j: float
    verdict: Literal["appeared", "vanished", "less", "more", "within_noise", ""] = ""
    estimated: bool = False
    """Part of the energy, on either side, is an estimate."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ProfileComparison(Comparison, costs.OperatorStudy):
    """Two profiles side by side. With a `unit`, the second is scaled to the work of the first."""

    _FORMAT = "gpuenergy-profile-comparison"
    _TITLE = "What changed in the GPU's energy"

    operators: list[EnergyChange]
    """The largest difference first."""
    modules: list[EnergyChange]
    """Likewise, each without the modules inside it. Empty unless both profiles had a model."""
    idle: EnergyChange
    step: EnergyChange

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.operators and self.step.before_j > 0):
            raise ValueError("a comparison of profiles has operators, and an energy above zero")

    def methods(self) -> str:
        return (
            f"{super().methods()} Each operator's energy comes from replaying it alone on the "
            "step's own data."
        )

    def _colours(self) -> list[str]:
        return []  # in this figure, colour shows the direction of a change

    def _summary(self) -> Report:
        whole, tables = super()._summary(), [self._table("Operator", self.operators)]
        tables += [self._table("Module alone", self.modules)] if self.modules else []
        notes = []
        for verdict in ("vanished", "appeared"):
            if rows := [one for one in self.operators if one.verdict == verdict]:
                energy = units.energy(abs(sum(one.difference_j for one in rows)))
                names = ", ".join(one.name for one in rows[:3]) + (", …" if rows[3:] else "")
                notes.append(f"{verdict.capitalize()}, with {energy} in all: {names}")
        if self.modules and any(one.name == _FUSED_KERNELS for one in self.operators):
            notes.append(costs.COMPILED_NOTE)
        return replace(whole, notes=[*whole.notes, *notes], tables=tables, footnotes=[_FOOTNOTE])

    def _table(self, title: str, changes: Sequence[EnergyChange]) -> Table:
        if unit := self.unit:  # the second step is scaled to this work
            title += f", for {units.count(units_done(self.entries[0].result, unit))} {unit}"
        rows = [
            [
                one.name,
                self._energy_text(one.before_j),
                self._energy_text(one.after_j),
                self._energy_text(one.difference_j, "+"),
                f"{round(one.difference_j / self.step.before_j, 3) + 0:+.1%}",
                _remark(one),
            ]
            for one in (*_largest(changes), self.idle, self._unexplained(), self.step)
        ]
        return Table([title, "Before", "After", "Change", "Of step", ""], rows, remarks=True)

    def _energy_text(self, energy_j: float, sign: str = "") -> str:
        return costs.energy_cell(energy_j, max(self.step.before_j, self.step.after_j), sign)

    def _unexplained(self) -> EnergyChange:
        step, explained = self.step, _sum("", [*self.operators, self.idle])
        before_j, after_j = step.before_j - explained.before_j, step.after_j - explained.after_j
        return _plain_change("(unexplained)", before_j, after_j)

    def _rows(self) -> list[Row]:
        """Return the step, and then its operators, idle, unexplained and its modules."""
        kinds = {
            "step": [self.step],
            "operator": self.operators,
            "idle": [self.idle],
            "unexplained": [self._unexplained()],
            "module": self.modules,
        }
        return [
            {"row": kind, **asdict(one), "simulated": self.simulated}
            for kind, changes in kinds.items()
            for one in changes
        ]

    def _plot(self) -> Plot:
        bars = [
            Bar(
                one.name,
                abs(one.difference_j),
                f"{self._energy_text(one.difference_j, '+')} {_remark(one)}".strip(),
                part=max(one.difference_j, 0.0),
            )
            for one in (*_largest(self.operators), self.idle)
        ]
        title = f"Change in one step: {self._energy_text(self.step.difference_j, '+')}"
        return Bars(title, bars, self.simulated, part_name="more energy")


def with_changes(steps: Comparison, before: Breakdown, after: Breakdown) -> ProfileComparison:
    """Add operators and modules to the comparison of two profiles' whole steps."""
    first, second = (entry.result for entry in steps.entries)
    scale = units_done(first, steps.unit) / units_done(second, steps.unit)
    fused = costs.has_fused_kernels(before.parts), costs.has_fused_kernels(after.parts)

    def operator_of(part: Part) -> str:
        """Against eager code, every fused kernel is new, and only their sum says anything."""
        if fused[0] == fused[1]:
            return part.operator
        is_fused = part.operator.startswith(costs.FUSED)
        return _FUSED_KERNELS if is_fused else _PRODUCTS.get(part.operator, part.operator)

    pair, names = (before, after), _module_names(before.modules, after.modules)
    operators = [costs.grouped(one.parts, operator_of) for one in pair]
    modules = [costs.module_rows(one.parts, names) if names else {} for one in pair]
    return ProfileComparison(
        **{one.name: getattr(steps, one.name) for one in fields(steps)},
        operators=_changes(*operators, scale=scale),
        modules=_changes(*modules, scale=scale),
        idle=_plain_change("(idle)", before.idle_j, scale * after.idle_j),
        step=_plain_change("Whole step", first.energy_j or 0.0, scale * (second.energy_j or 0.0)),
    )


def _module_names(before: list[ModuleCost], after: list[ModuleCost]) -> dict[str, str]:
    """Map each module to its row, which means the same in both profiles. Both need a model."""
    if not (before and after):
        return {}
    old, new = costs.shown_names(before), costs.shown_names(after)
    # Where the profiles join or name a layer differently, all of that row's layers stand alone.
    differing = [name for name in old.keys() & new.keys() if old[name] != new[name]]
    disputed = {rows[name] for rows in (old, new) for name in differing}
    kinds: dict[str, dict[str, None]] = {}
    for module in (*before, *after):
        kinds.setdefault(module.name, {})[module.kind] = None
    return {
        name: costs.with_class(name, " → ".join(kinds[name])) if row in disputed else row
        for name, row in (old | new).items()
    }


def _changes(
    before: Mapping[str, list[Part]], after: Mapping[str, list[Part]], *, scale: float
) -> list[EnergyChange]:
    changes = []
    for name in {**before, **after}:
        old, new = add_costs(before.get(name, ())), add_costs(after.get(name, ()))
        change = _plain_change(name, old.energy_j, scale * new.energy_j)
        sensor_j = math.hypot(old.uncertainty_j or 0.0, scale * (new.uncertainty_j or 0.0))
        if name not in before or name not in after:
            change = replace(change, verdict="appeared" if name in after else "vanished")
        elif abs(change.difference_j) <= max(sensor_j, _REPLAY_ERROR * old.energy_j):
            change = replace(change, verdict="within_noise")
        else:
            change = replace(change, verdict="more" if change.difference_j > 0 else "less")
        changes.append(replace(change, estimated=old.estimated or new.estimated))
    return sorted(changes, key=lambda change: -abs(change.difference_j))


def _plain_change(name: str, before_j: float, after_j: float) -> EnergyChange:
    return EnergyChange(name, before_j, after_j, after_j - before_j)


def _sum(name: str, changes: Sequence[EnergyChange]) -> EnergyChange:
    before_j, after_j = sum(one.before_j for one in changes), sum(one.after_j for one in changes)
    return _plain_change(name, before_j, after_j)


def _largest(changes: Sequence[EnergyChange]) -> Sequence[EnergyChange]:
    """Return the first changes, and the rest as one."""
    rest = changes[_MAX_ROWS:]
    return [*changes[:_MAX_ROWS], _sum(f"{len(rest):,} more", rest)] if rest[1:] else changes


def _remark(change: EnergyChange) -> str:
    word = {"less": "", "more": "", "within_noise": "noise"}.get(change.verdict, change.verdict)
    return ", ".join(filter(None, (word, "estimated" if change.estimated else "")))
