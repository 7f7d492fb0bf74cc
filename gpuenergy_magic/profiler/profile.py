"""`profile`: measuring a whole PyTorch step, and then its operators and modules."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ..errors import GpuEnergyError
from ..notices import Notice, one_of_each_kind, to_stored
from ..recording.marks import encodable
from ..recording.recording_warnings import RecordingWarning
from ..recording.selected_gpus import select_gpus
from ..results.summary import summarise
from ..studies.repeat import Plan, check_budget, make_plan, refuse_lazy, run_plan
from ..studies.repeat_report import Repeated
from ..studies.study import ShowProgress, notices_of, progress_line
from ..system.clock import now_s
from .profile_report import Profile, ProfilerWarning

if TYPE_CHECKING:
    from .step_gpu import StepGpu

_RUNS_OF_A_FIXED_NUMBER = 3
_DEFAULT_RUNS = 5
_RUN_S = 0.5
"""Five short runs give a much narrower interval than three long ones."""
_PRECISION = 0.03
_MAX_SECOND_TRY_S = 10.0
_DEFAULT_BUDGET_S = 30.0
_EXTRA_EXECUTIONS = 2
"""After its runs, the step is executed once for the census and once for the replays."""
_NOTABLY_UNEXPLAINED = 0.1
"""Twice the largest share that the benchmark's steps may leave unexplained."""


def profile(
    step: Callable[[], object],
    model: Any = None,
    *,
    number: int | None = None,
    runs: int | None = None,
    budget_s: float | None = None,
    gpu: int | None = None,
    label: str = "",
    quiet: bool = False,
) -> Profile:
    """Return the energy of a PyTorch step, and of each of its operators and modules.

    The step is executed many times, for about 5 s, as `repeat` does. Each distinct operator is then
    replayed alone, which changes none of the step's tensors and no random state.

    model: a `torch.nn.Module`, whose modules get figures for their forward and backward passes.
    number, runs: executions in a run, and runs. With `number` there are number × runs + 2 in all.
    budget_s: the time for replays, 30 s by default. The briefest operators are then estimated.
    gpu: a CUDA ordinal. By default the model's GPU, or PyTorch's current one.
    quiet: show no progress.

    Without PyTorch or a GPU the step is executed once, and the result's one warning says why.
    """
    if not callable(step) or hasattr(step, "named_modules"):
        raise GpuEnergyError("profile() takes a function, as in profile(lambda: model(x), model).")
    refuse_lazy(step)
    default_runs = _DEFAULT_RUNS if number is None else _RUNS_OF_A_FIXED_NUMBER
    plan = make_plan(number, default_runs if runs is None else runs)
    if number is None and runs is None:
        plan = replace(plan, run_s=_RUN_S)
    check_budget(budget_s)
    if gpu is not None and not (isinstance(gpu, Integral) and gpu >= 0):
        raise GpuEnergyError(f"A profile is of one GPU, given as a CUDA ordinal, not {gpu!r}.")
    budget_s, label = budget_s or _DEFAULT_BUDGET_S, encodable(str(label))
    with progress_line(quiet) as show:
        profiler = _StepProfiler(step, model, plan, budget_s, label, show)
        found = profiler.run(gpu)
    notices = profiler.notices
    if found.interrupted:
        notices.append(ProfilerWarning.PROFILE_INTERRUPTED())
    step_j, unexplained_j = found.energy_j or 0.0, found.unexplained_j or 0.0
    if step_j and abs(unexplained_j) > max(_NOTABLY_UNEXPLAINED * step_j, found.uncertainty_j or 0):
        notices.append(ProfilerWarning.PARTS_DO_NOT_ADD_UP(share=1 - unexplained_j / step_j))
    notices = one_of_each_kind([*notices, *notices_of(found.step)])
    return replace(found, executions=profiler.executions, **to_stored(notices))


@dataclass
class _StepProfiler:
    """Takes one profile as far as it can. It counts the step's executions, and keeps warnings."""

    step: Callable[[], object]
    model: Any
    plan: Plan
    budget_s: float
    label: str
    show: ShowProgress
    executions: int = 0
    notices: list[Notice] = field(default_factory=list)

    def run(self, ordinal: int | None) -> Profile:
        if find_spec("torch") is None:
            return self._run_unmeasured("A profile needs PyTorch, which is not installed.")
        from .breakdown import find_gpu
        from .operator_calls import has_other_ranks

        gpu = find_gpu(self.model, ordinal)
        if not has_other_ranks():
            return self._measure(gpu)
        if self.plan.number is None:
            raise GpuEnergyError(
                "Every rank must execute the step equally often, or a collective would hang. Give "
                "the same number of executions on each, as in number=10 or -n 10."
            )
        found = self._measure(gpu)
        # A rank that could not be measured must still keep up with the others.
        expected = self.plan.number * (self.plan.runs or 0) + _EXTRA_EXECUTIONS
        while not found.interrupted and self.executions < expected:
            self._execute()
        return found

    def _execute(self) -> None:
        self.executions += 1
        self.step()

    def _measure(self, gpu: "StepGpu | None") -> Profile:
        from .breakdown import break_down

        if (failure := select_gpus(gpu.ordinal if gpu else None).failure) or gpu is None:
            return self._run_unmeasured(failure or "A profile needs a GPU, and PyTorch sees none.")
        step, plan, show = self._execute, self.plan, self.show
        whole = whole_step(self._repeat(gpu.ordinal))
        if whole.interrupted or not (whole.energy_j and whole.complete):
            return whole
        try:
            found, self.notices = break_down(
                whole, step, self.model, gpu, show, may_repeat=plan.warms_up, budget_s=self.budget_s
            )
        except KeyboardInterrupt:
            return replace(whole, interrupted=True)
        except Exception as error:  # the step ran well until we watched it, so its figures hold
            reason = f"Watching the step raised {type(error).__name__}: {error}"
            self.notices.append(ProfilerWarning.NO_BREAKDOWN(reason=encodable(reason)))
            return whole
        return found

    def _repeat(self, ordinal: int) -> Repeated:
        """Measure the whole step. If the default runs vary too much, take twice as many."""
        [first] = run_plan({self.label: self._execute}, self.plan, self.show, ordinal)
        is_precise = (first.uncertainty_j or 0.0) <= _PRECISION * (first.energy_j or 0.0)
        longer = replace(self.plan, runs=2 * _DEFAULT_RUNS)
        is_slow = 2 * _DEFAULT_RUNS * first.number * first.duration_s > _MAX_SECOND_TRY_S
        if is_precise or is_slow or self.plan.run_s != _RUN_S or first.stopped == "interrupt":
            return first
        try:
            return run_plan({self.label: self._execute}, longer, self.show, ordinal)[0]
        except KeyboardInterrupt:
            return replace(first, stopped="interrupt")

    def _run_unmeasured(self, reason: str) -> Profile:
        start_s = now_s()
        self._execute()
        result = summarise([], start_s, now_s(), [])
        notices = [RecordingWarning.NOT_MEASURED(reason=reason)]
        return whole_step(Repeated.from_runs([replace(result, label=self.label, notices=notices)]))


def whole_step(repeated: Repeated) -> Profile:
    """Return a profile that has only the figures of the whole step."""
    return Profile(
        label=repeated.label,
        simulated=repeated.simulated,
        energy_j=repeated.energy_j,
        uncertainty_j=repeated.uncertainty_j,
        duration_s=repeated.duration_s,
        complete=repeated.complete,
        executions=0,
        interrupted=repeated.stopped == "interrupt",
        step=repeated,
        warnings=[],
    )
