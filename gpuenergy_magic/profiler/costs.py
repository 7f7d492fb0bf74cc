"""The energy of a step's operators and modules, and the ways to group them.

All figures are for one execution of the step.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from ..report import units
from ..report.model import Row
from ..results.usage import known_sum
from ..studies.study import Study

Stage = Literal["forward", "backward", "optimizer"]
FUSED = "fused("
"""How the name of a kernel that Inductor made begins."""
COMPILED_NOTE = (
    "In compiled code, modules are inferred from the weights and data that a kernel reads. Work "
    "that spans several modules counts for the module that holds them."
)
_MAX_TIME_RATIO = 1.5
"""Layers whose forward passes differ by more than this are not alike."""
_DIGITS = 4
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The board's energy while some kernels ran, idle power included, and their time."""

    energy_j: float
    uncertainty_j: float | None
    """Half the width of a 95% interval for the sensor's error in the replays. None if estimated."""
    duration_s: float
    mean_power_w: float | None
    calls: int
    estimated_j: float
    """The part of `energy_j` that is estimated from time alone."""

    @property
    def estimated(self) -> bool:
        return self.estimated_j > 0


@dataclass(frozen=True, kw_only=True)
class Part(Cost):
    """The calls of one operator, on inputs of one shape, in one stage and one module."""

    operator: str
    inputs: str
    stage: Stage
    module: str | None
    reason: str
    """Why the energy is an estimate, or "" if it was measured."""


@dataclass(frozen=True, kw_only=True)
class OperatorCost(Cost):
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ModuleCost(Cost):
    """A module, with the modules inside it.

    `calls` counts calls of the module. In `forward` and `backward` it counts calls of operators.
    """

    name: str
    kind: str
    parameters: int | None = None
    """The number of its weights. Profiles from before release 0.4.0 do not have it."""
    forward: Cost
    backward: Cost


class OperatorStudy(Study):
    """A profile, or a comparison of profiles. Its data frame has only the operators' rows."""

    def _frame_rows(self) -> list[Row]:
        return [row for row in self._rows() if row["row"] == "operator"]


def add_costs(costs: Iterable[Cost]) -> Cost:
    costs = list(costs)
    energy_j = sum((cost.energy_j for cost in costs), 0.0)
    duration_s = sum((cost.duration_s for cost in costs), 0.0)
    return Cost(
        energy_j=energy_j,
        uncertainty_j=known_sum(cost.uncertainty_j for cost in costs),
        duration_s=duration_s,
        mean_power_w=energy_j / duration_s if duration_s else None,
        calls=sum(cost.calls for cost in costs),
        estimated_j=sum((cost.estimated_j for cost in costs), 0.0),
    )


def grouped(parts: Iterable[Part], key: Callable[[Part], _Key]) -> dict[_Key, list[Part]]:
    """Group parts by a key, with the group of most energy first."""
    groups = defaultdict(list)
    for part in parts:
        groups[key(part)].append(part)
    return dict(sorted(groups.items(), key=lambda group: -add_costs(group[1]).energy_j))


def by_operator(parts: Iterable[Part]) -> dict[str, list[Part]]:
    return grouped(parts, lambda part: part.operator)


def has_fused_kernels(parts: Iterable[Part]) -> bool:
    return any(part.operator.startswith(FUSED) for part in parts)


def main_reason(parts: Iterable[Part]) -> str:
    """Return why the largest estimate among some parts was not measured."""
    return max(parts, key=lambda part: part.estimated_j).reason


def lineage(module: str) -> list[str]:
    """Return the names from the model down to a module: "", "layers", "layers.0"."""
    pieces = module.split(".") if module else []
    return [".".join(pieces[:length]) for length in range(len(pieces) + 1)]


def layer_patterns(modules: Sequence[ModuleCost]) -> dict[str, str]:
    """Map each module's name to a pattern such as "layers.*.linear1".

    Like layers are then shown as one, since twelve thin slices say less than their sum. They have
    one class and one number of weights, and take about the same time. If only some of the numbered
    siblings are alike, the pattern lists those, as in "layers.1-5,7".
    """
    siblings = defaultdict(list)
    for module in modules:
        parent, _, last = module.name.rpartition(".")
        if last.isdecimal():
            siblings[parent].append(module)
    joined: dict[str, str] = {}
    for layers in siblings.values():
        for alike in _like_layers(layers):
            numbers = sorted(int(layer.name.rpartition(".")[2]) for layer in alike)
            text = "*" if 1 < len(alike) == len(layers) else _ranges(numbers)
            joined |= {layer.name: text for layer in alike}
    return {
        module.name: ".".join(
            joined.get(name, name.rpartition(".")[2]) for name in lineage(module.name)[1:]
        )
        for module in modules
    }


def _like_layers(layers: Iterable[ModuleCost]) -> list[list[ModuleCost]]:
    groups: list[list[ModuleCost]] = []
    latest: dict[Hashable, list[ModuleCost]] = {}
    for layer in sorted(layers, key=lambda one: one.forward.duration_s):
        group = latest.get(key := (layer.kind, layer.parameters))
        if not group or layer.forward.duration_s > _MAX_TIME_RATIO * group[0].forward.duration_s:
            groups.append(group := [])
            latest[key] = group
        group.append(layer)
    return groups


def _ranges(numbers: Sequence[int]) -> str:
    """Return text such as "1-5,7" for numbers in order."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ",".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(starts, ends, strict=True))


def shown_names(modules: Sequence[ModuleCost]) -> dict[str, str]:
    """Map each module's name to that of its row in a table."""
    patterns = layer_patterns(modules)
    return {one.name: with_class(patterns[one.name], one.kind) for one in modules}


def module_rows(parts: Iterable[Part], names: Mapping[str, str]) -> dict[str, list[Part]]:
    """Group parts by the name of their innermost module. Those outside the model get two groups."""

    def name_of(part: Part) -> str:
        if part.module is None:
            return "(optimizer)" if part.stage == "optimizer" else "(outside the model)"
        return names.get(part.module, part.module)

    return grouped(parts, name_of)


def with_class(name: str, kind: str) -> str:
    """Add the module's class to a name that says nothing alone: the model's "", or a number."""
    if not name:
        return kind
    return f"{name} ({kind})" if re.fullmatch(r"\*|(.*\.)?[\d,-]+", name) else name


def fixed_places(value: float, whole: float, unit: str, unit_size: float, sign: str = "") -> str:
    """Return a table's cell, with the decimal places that give the whole step four digits."""
    places = max(_DIGITS - 1 - math.floor(math.log10(whole / unit_size)), 0)
    return f"{round(value / unit_size, places) + 0:{sign}.{places}f} {unit}"


def energy_cell(energy_j: float, step_j: float, sign: str = "") -> str:
    return fixed_places(energy_j, step_j, *units.energy_unit(step_j), sign)
