"""`Profile`: where the energy of a step goes, as tables and as an icicle plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import TYPE_CHECKING

from ..errors import GpuEnergyError
from ..notices import WarningCode, prefixed, to_stored
from ..report import phrases, units
from ..report.model import REMARKS, Cells, Details, Report, Row, Table
from ..report.plots import Icicle, IcicleBlock
from ..report.renderers import plotly
from ..studies.comparison import Comparison, StepWithParts
from ..studies.repeat_report import Repeated, repeat_methods, runs_of, shared_hardware
from ..studies.study import columns_of, notices_of
from . import costs
from .costs import Cost, ModuleCost, OperatorCost, Part, add_costs, by_operator, grouped
from .profile_comparison import Breakdown, with_changes

if TYPE_CHECKING:
    import plotly.graph_objects as go

_HELD_BACK_SHARE = 0.5
"""A step that is throttled for this share of its time counts as held back by the power limit."""
_MAX_OPERATOR_ROWS = 10
_MAX_MODULE_ROWS = 8
_MAX_SHAPE_ROWS = 40
_AT_THE_LIMIT = (
    "At the limit, removing an operator saves between its share of the energy and its share of the "
    "time, since the clock of the others moves."
)
_FOOTNOTE = (
    "Each row includes idle power for its own time. A module's row leaves out the modules inside "
    "it, and * joins like layers."
)


class ProfilerWarning(WarningCode):
    NO_BREAKDOWN = "Only the whole step was measured. {reason}"
    PARTS_DO_NOT_ADD_UP = (
        "The operators and idle time add up to {share:.0%} of the step's energy, so take their "
        "figures as rough. Check that each execution does the same work, and that nothing else "
        "uses the GPU."
    )
    STEP_VARIES = (
        "The step did not do the same work twice: {calls}, with {share:.0%} of the GPU's busy "
        "time, did not come again, and so had no replay. Give each execution the same shapes."
    )
    REPLAY_BUDGET_SPENT = (
        "The budget of {budget_s:g} s left no replay for {calls}, with {share:.0%} of the GPU's "
        "busy time. Allow more with --budget, or budget_s."
    )
    STEP_ON_OTHER_GPUS = "The step also ran on GPU {gpus}, which is left out. Profile each in turn."
    MODEL_NOT_SEEN = (
        "No operator was seen inside the model. The step may not call it, or only through a CUDA "
        "graph of its own."
    )
    COMPILED_CODE_NOT_SEEN = (
        "Some compiled kernels are estimated, because their launches could not be watched with "
        "PyTorch {version} and these settings of torch.compile."
    )
    TIME_UNEXPLAINED = (
        "The timed kernels and the gaps between them leave {share:.0%} of the step's time "
        "unexplained. {advice}"
    )
    PROFILE_INTERRUPTED = "Interrupted. Operators that had no replay yet are estimated or missing."


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Profile(StepWithParts, costs.OperatorStudy):
    """Where the energy of one execution of a step goes.

    The operators, the idle time and what is unexplained add up to the step.
    """

    _FORMAT = "gpuenergy-profile"
    _TITLE = "Where the GPU's energy goes"

    label: str = ""
    energy_j: float | None
    uncertainty_j: float | None
    duration_s: float
    complete: bool
    operators: list[OperatorCost] = field(default_factory=list)
    modules: list[ModuleCost] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    """`operators`, `modules` and `parts` are each ranked by energy."""
    idle_j: float | None = None
    idle_s: float | None = None
    idle_power_w: float | None = None
    unexplained_j: float | None = None
    """Negative if the parts exceed the step."""
    unexplained_s: float | None = None
    by_remainder: bool = False
    """The estimates share out the energy that the replays leave, so nothing can be unexplained."""
    replay_s: float | None = None
    """The usual length of a replay. A large operator gets more, and a small one less."""
    clock_factor: float = 1.0
    """Scales the replays' energy above idle to the lower clock of a step at its power limit."""
    executions: int
    """How often the step was executed in all."""
    interrupted: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        least = min(self.energy_j or 0.0, self.duration_s, add_costs(self.parts).energy_j)
        if self.parts and least <= 0:
            raise ValueError("a step with parts has an energy and a time above zero")

    @property
    def mean_power_w(self) -> float | None:
        return self.step.mean_power_w

    def figure(self) -> "go.Figure":
        """Return a plotly chart of the energy by stage, module and operator."""
        if (icicle := self._plot()) is None:
            raise GpuEnergyError("No operator was measured, so there is no figure.")
        return plotly.figure(icicle)

    def methods(self) -> str:
        time = units.duration(self.duration_s)
        sentences = [f"One execution used {units.energy_of(self)} in {time}."]
        if self.parts and self.energy_j:
            explained = 1 - (self.unexplained_j or 0.0) / self.energy_j
            replay = units.duration(self.replay_s or 0)
            idle = units.quantity(self.idle_power_w, "W")
            sentences += [
                "After those runs, kernels were timed with torch.profiler. In one more execution, "
                "each distinct operator was replayed alone for about "
                f"{replay} (longer if large, shorter if small) on the step's own data, taking "
                "turns through copies of any input that the step does not find in the "
                "L2 cache. An operator's energy is that of its replay above idle power "
                f"({idle}), for its number of calls, plus idle power for its time.",
                self._clock_note(),
                self._estimates_note(),
                f"The operators and idle time add up to {explained:.1%} of the step's energy.",
            ]
        return repeat_methods([self.step], " ".join(filter(None, sentences)))

    def _with_parts_compared(self, steps: Comparison, others: Sequence[object]) -> Comparison:
        if not all(isinstance(one, Profile) for one in others):
            return steps
        after, *more = others
        if more or not isinstance(after, Profile):
            raise GpuEnergyError("Compare two profiles at a time. For more, give each one's .step.")
        notices = notices_of(steps)
        for entry, profile in zip(steps.entries, (self, after), strict=True):
            own = [one for one in notices_of(profile) if one.code not in profile.step.warning_codes]
            notices += [prefixed(entry.name, notice) for notice in own]
        steps = replace(steps, **to_stored(notices))
        if not (self.parts and after.parts):
            return steps
        before, later = (Breakdown(p.parts, p.modules, p.idle_j or 0.0) for p in (self, after))
        return with_changes(steps, before, later)

    def _clock_note(self) -> str:
        if round(self.clock_factor, 2) == 1:
            return ""
        return (
            "The power limit held the step at a lower clock than the replays, so their energy "
            f"above idle was lowered by {1 - self.clock_factor:.0%}, as measured on one operator."
        )

    def _estimates_note(self) -> str:
        if not (estimated_j := add_costs(self.parts).estimated_j) or not self.energy_j:
            return ""
        share = estimated_j / self.energy_j
        extent = f"{share:.0%}" if share >= 0.01 else "Under 1%"
        source = "its time, at the mean power of the same operator or else of all"
        if self.by_remainder:
            source = "what the replays leave, shared out by time. The sum is then no check"
        return f"{extent} of the energy was not replayed, and is estimated from {source}."

    def _summary(self) -> Report:
        whole = self.step._summary()
        if not self.parts:
            return replace(whole, warnings=self.warnings)
        power = f"mean {units.quantity(self.mean_power_w, 'W')}"
        at_the_limit = _AT_THE_LIMIT if held_clock_mhz(self.step) else ""
        compiled = (
            costs.COMPILED_NOTE if self.modules and costs.has_fused_kernels(self.parts) else ""
        )
        interval = phrases.interval_note(self.warning_codes, "the whole step")
        executions = f"The step was executed {units.counted(self.executions, 'time')}."
        return replace(
            whole,
            lead=f"{units.energy_of(self)} in {units.duration(self.duration_s)} per step",
            context=[power, *shared_hardware([self.step])],
            lead_table=_operator_table(self),
            notes=[*whole.notes, at_the_limit, self._estimates_note()],
            warnings=self.warnings,
            tables=[_module_table(self)] if self.modules else [],
            details=Details(_shape_table(self), [self._clock_note(), executions]),
            footnotes=[compiled, f"{_FOOTNOTE} {interval}"],
        )

    def _rows(self) -> list[Row]:
        """Return the step, its operators, idle, unexplained, and each module with its passes."""
        names = [one.name for one in fields(Cost)]

        def row(kind: str, name: str, cost: object, reason: str = "", **known: float | None) -> Row:
            about: Row = {"reason": reason, "simulated": self.simulated, "label": self.label}
            return {"row": kind, "name": name, **columns_of(cost, *names), **known, **about}

        rows = [row("step", "", self)]
        rows += [row("operator", one.name, one, one.reason) for one in self.operators]
        idle = {"energy_j": self.idle_j, "duration_s": self.idle_s}
        unexplained = {"energy_j": self.unexplained_j, "duration_s": self.unexplained_s}
        rows.append(row("idle", "", None, "", mean_power_w=self.idle_power_w, **idle))
        rows.append(row("unexplained", "", None, "", **unexplained))
        for module in self.modules:
            passes = {"module": module, "forward": module.forward, "backward": module.backward}
            rows += [row(kind, module.name, cost) for kind, cost in passes.items()]
        return rows

    def _plot(self) -> Icicle | None:
        return _icicle(self) if self.parts else None


def held_clock_mhz(step: Repeated) -> float | None:
    """Return the step's mean SM clock if the power limit held it back, and otherwise None."""
    runs = runs_of(step)
    throttled_s = sum(run.power_throttled_s or 0.0 for run in runs)
    clocks_mhz = [run.sm_clock_mhz for run in runs if run.sm_clock_mhz]
    held = throttled_s >= _HELD_BACK_SHARE * sum(run.duration_s for run in runs)
    return fmean(clocks_mhz) if held and clocks_mhz else None


def _operator_table(profile: Profile) -> Table:
    rows = [
        {"Operator": name, **_cells_of(profile, parts), "Calls": f"{add_costs(parts).calls:,}"}
        for name, parts in _largest(by_operator(profile.parts), _MAX_OPERATOR_ROWS).items()
    ]
    return Table.of([*rows, *_last_rows(profile, "Operator")])


def _module_table(profile: Profile) -> Table:
    """Show each module without those inside it, so that the rows add up to the step."""
    rows, groups = [], costs.module_rows(profile.parts, costs.shown_names(profile.modules))
    for name, parts in _largest(groups, _MAX_MODULE_ROWS).items():
        passes = {"Forward": "", "Backward": ""}
        for stage, own in grouped(parts, lambda part: part.stage).items():
            if stage != "optimizer":
                passes[stage.title()] = _cells_of(profile, own)["Energy"]
        rows.append({"Module alone": name, **_cells_of(profile, parts), **passes})
    return Table.of([*rows, *_last_rows(profile, "Module alone")])


def _shape_table(profile: Profile) -> Table:
    rows, groups = [], grouped(profile.parts, lambda part: f"{part.operator}\n{part.inputs}")
    for name, parts in _largest(groups, _MAX_SHAPE_ROWS).items():
        operator, _, inputs = name.partition("\n")
        cells = _cells_of(profile, parts) | {"Calls": f"{add_costs(parts).calls:,}"}
        rows.append({"Operator": operator, "Inputs": inputs, **cells})
    return Table.of(rows, figures_from="Energy")


def _last_rows(profile: Profile, title: str) -> list[Cells]:
    """Return the rows that make a table add up to the step. `title` is that of its names."""
    unexplained = _cells(profile, profile.unexplained_j or 0.0, profile.unexplained_s or 0.0)
    return [
        {title: "(idle)", **_cells(profile, profile.idle_j or 0.0, profile.idle_s or 0.0)},
        {title: "(unexplained)", **unexplained, "Mean": ""},  # its power would mean nothing
        {title: "Whole step", **_cells(profile, profile.energy_j or 0.0, profile.duration_s)},
    ]


def _cells_of(profile: Profile, parts: Sequence[Part]) -> dict[str, str]:
    """Return the figures of some parts, and a remark on how much is estimated and why."""
    cost = add_costs(parts)
    cells = _cells(profile, cost.energy_j, cost.duration_s)
    if cost.estimated:
        share = cost.estimated_j / cost.energy_j
        extent = "" if all(part.reason for part in parts) else f"{max(share, 0.01):.0%} "
        cells[REMARKS] = f"{extent}estimated: {costs.main_reason(parts)}"
    return cells


def _cells(profile: Profile, energy_j: float, duration_s: float) -> dict[str, str]:
    """Return a row's figures, in the units of the step. Adding 0 turns a rounded -0.0 into 0.0."""
    step_j, step_s = profile.energy_j or math.nan, profile.duration_s
    return {
        "Energy": costs.energy_cell(energy_j, step_j),
        "Of energy": f"{round(energy_j / step_j, 3) + 0:.1%}",
        "Of time": f"{round(duration_s / step_s, 3) + 0:.1%}",
        "Time": costs.fixed_places(duration_s, step_s, *units.time_unit(step_s)),
        "Mean": units.quantity(energy_j / duration_s, "W") if duration_s else "",
    }


def _largest(groups: dict[str, list[Part]], count: int) -> dict[str, list[Part]]:
    """Return the first `count` groups, and the rest as one group."""
    if len(groups) <= count + 1:
        return groups
    items = list(groups.items())
    rest = [part for _, parts in items[count:] for part in parts]
    return dict([*items[:count], (f"{len(items) - count:,} more", rest)])


def _icicle(profile: Profile) -> Icicle:
    """Return the step as nested blocks: its passes, their modules, and the modules' operators."""
    step_j, step_s = profile.energy_j or 0.0, profile.duration_s
    patterns = costs.layer_patterns(profile.modules)
    classes = {patterns[module.name]: module.kind for module in profile.modules}

    def block(name: str, energy_j: float, duration_s: float) -> IcicleBlock:
        power_w = energy_j / duration_s if duration_s else None
        caption = f"{energy_j / step_j:.0%} of energy, {duration_s / step_s:.0%} of time"
        detail = f"{units.energy(energy_j)} in {units.duration(duration_s)}"
        detail += f", mean {units.quantity(power_w, 'W')}"
        return IcicleBlock(name, energy_j, power_w, caption, detail)

    def block_of(name: str, parts: Sequence[Part], module: str | None = None) -> IcicleBlock:
        """Return the block for an operator, or for a `module` with the blocks inside it."""
        cost = add_costs(parts)
        found = block(name, cost.energy_j, cost.duration_s)
        if all(part.reason for part in parts):
            found = found._replace(name=f"{name} (estimate)", power_w=None)
        return found if module is None else found._replace(inside=blocks_in(module, parts))

    def blocks_in(module: str, parts: Sequence[Part]) -> list[IcicleBlock]:
        """Return blocks for a module's own operators, and for the modules directly inside it."""
        groups = grouped(parts, lambda part: _child_holding(part, module, patterns))
        blocks = [block_of(name, own) for name, own in by_operator(groups.pop(None, [])).items()]
        for child, own in groups.items():
            assert child is not None
            # A list of layers holds nothing else, and so needs no column of its own.
            while len(below := {_child_holding(part, child, patterns) for part in own}) == 1:
                if (only := below.pop()) is None:
                    break
                child = only
            name = costs.with_class(child[len(module) :].lstrip("."), classes.get(child, ""))
            blocks.append(block_of(name, own, child))
        return sorted(blocks, key=lambda one: -one.size)

    stages = grouped(profile.parts, lambda part: part.stage)
    top = [block_of(stage, parts, module="") for stage, parts in stages.items()]
    top.append(block("idle", profile.idle_j or 0.0, profile.idle_s or 0.0))
    rest_j = profile.unexplained_j or 0.0
    title = f"One step: {units.energy_of(profile)} in {units.duration(step_s)}"
    if rest_j >= 0:
        caption = f"{rest_j / step_j:.0%} of energy"
        top.append(IcicleBlock("unexplained", rest_j, None, caption, units.energy(rest_j)))
    else:
        title += f". Its parts exceed it by {-rest_j / step_j:.1%}"
    return Icicle(title, [one for one in top if one.size > 0], profile.simulated)


def _child_holding(part: Part, module: str, patterns: Mapping[str, str]) -> str | None:
    """Return the child of `module` that holds a part, or None if `module` ran the part itself."""
    name = patterns.get(part.module or "", "")
    depth = module.count(".") + 2 if module else 1
    return None if name == module else ".".join(name.split(".")[:depth])
