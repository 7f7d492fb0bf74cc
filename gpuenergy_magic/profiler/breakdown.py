"""The stages of a profile that need PyTorch: choosing the GPU, the census and the replays."""

import math
from dataclasses import replace
from typing import Any

import torch

from ..devices.backends import simulation_setting
from ..devices.torch_load import with_simulated_load
from ..errors import GpuEnergyError
from ..notices import Notice
from ..report import units
from ..studies.study import ShowProgress
from .attribution import Census, add_breakdown
from .census import take_census
from .operator_calls import would_undo_compiling
from .profile_report import Profile, ProfilerWarning, held_clock_mhz
from .replay import NOT_REPEATED, OVER_BUDGET, Replayer
from .simulated_gpu import SimulatedGpu
from .step_gpu import UNWATCHED_COMPILED_KERNEL, Step, StepGpu, Timing

_OLDEST_TORCH = "2.5"
"""The first release with every call used here. PyTorch compares its version as a number."""
_NOTABLE_TIME_SHARE = 0.05
_LEAVE_OUT_THE_NUMBER = (
    "Leave out -n, or number, so that the step can be timed once the power limit has set its clock."
)
_SKIP_WARNINGS = {
    NOT_REPEATED: ProfilerWarning.STEP_VARIES,
    OVER_BUDGET: ProfilerWarning.REPLAY_BUDGET_SPENT,
}
# For timing the kernels:
_SETTLE_S = 0.3
_SETTLE_AT_LIMIT_S = 1.5
"""After a pause a card boosts, and its limiter takes over a second to lower the clock again."""
_TIMED_S = 0.3
_MAX_KERNELS = 10_000
"""torch.profiler takes about a second to hand over this many."""
_TRIES = 3
_TOLERANCE = 0.03


def find_gpu(model: Any, ordinal: int | None) -> StepGpu | None:
    """Return the GPU that was chosen, or else the model's, or else PyTorch's current one."""
    if model is not None and not isinstance(model, torch.nn.Module):
        raise GpuEnergyError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if simulation_setting():
        return SimulatedGpu(ordinal or 0)
    if not torch.cuda.is_available():
        return None
    if ordinal is None:
        weights = () if model is None else model.parameters()
        ordinals = (weight.device.index for weight in weights if weight.is_cuda)
        ordinal = next(ordinals, torch.cuda.current_device())
    if ordinal >= (count := torch.cuda.device_count()):
        raise GpuEnergyError(f"There is no GPU {ordinal}: PyTorch sees {count}.")
    return StepGpu(ordinal)


def break_down(
    whole: Profile,
    step: Step,
    model: Any,
    gpu: StepGpu,
    show: ShowProgress,
    *,
    may_repeat: bool,
    budget_s: float,
) -> tuple[Profile, list[Notice]]:
    """Add operators and modules to the profile of a whole step, or warn that this is impossible."""

    def timer(kernel_count: int) -> Timing | None:
        show("Timing the kernels…")
        return _time_step(step, gpu, whole, kernel_count) if may_repeat else None

    if torch.__version__ < _OLDEST_TORCH or would_undo_compiling():
        reason = f"PyTorch {torch.__version__} is too old to watch this step. Update it."
        return whole, [ProfilerWarning.NO_BREAKDOWN(reason=reason)]
    show("Listing the operators…")
    census = take_census(step, model, gpu, timer)
    notices = _census_notices(census)
    replayer = Replayer(census, gpu, show, budget_s, held_clock_mhz(whole.step))
    try:
        replayer.run(step)  # even with nothing to replay, since other ranks will execute the step
    except KeyboardInterrupt:
        whole = replace(whole, interrupted=True)
    if not census.busy_s:
        reason = f"torch.profiler saw no kernel on GPU {gpu.ordinal}. Is the work on that GPU?"
        return whole, [*notices, ProfilerWarning.NO_BREAKDOWN(reason=reason)]
    show("Adding up…")
    idle_w, clock_factor, replay_notices = replayer.finish()
    if idle_w is None:
        reason = "Readings were missing while idle power was measured."
        return whole, [*notices, ProfilerWarning.NO_BREAKDOWN(reason=reason), *replay_notices]
    for reason, warning in _SKIP_WARNINGS.items():
        if skipped := [group for group in census.groups.values() if group.skip_reason == reason]:
            share = sum(group.duration_s for group in skipped) / census.busy_s
            calls = units.counted(len(skipped), "distinct call")
            notices.append(warning(calls=calls, share=share, budget_s=budget_s))
    whole = replace(
        whole, replay_s=replayer.length_s, idle_power_w=idle_w, clock_factor=clock_factor
    )
    found = add_breakdown(whole, census)
    if (share := (found.unexplained_s or 0.0) / found.duration_s) > _NOTABLE_TIME_SHARE:
        advice = "Check that nothing else uses the GPU." if may_repeat else _LEAVE_OUT_THE_NUMBER
        notices.append(ProfilerWarning.TIME_UNEXPLAINED(share=share, advice=advice))
    return found, notices + replay_notices


def _time_step(step: Step, gpu: StepGpu, whole: Profile, kernel_count: int) -> Timing | None:
    """Time the kernels in executions that nothing but torch.profiler watches.

    If they differ from the measured ones, let the clock settle for twice as long and try again.
    Return the closest try, or None if torch.profiler saw nothing.
    """
    settle_s = _SETTLE_AT_LIMIT_S if held_clock_mhz(whole.step) else _SETTLE_S
    executions = max(round(min(_TIMED_S / whole.duration_s, _MAX_KERNELS / kernel_count)), 1)
    loading_step = with_simulated_load(step, gpu.ordinal)

    def difference(timing: Timing) -> float:
        """Longer gaps alone do not count: torch.profiler makes each launch slower."""
        too_fast_s = whole.duration_s - timing.duration_s
        return max(too_fast_s, timing.busy_s - whole.duration_s) / whole.duration_s

    timings = []
    for _ in range(_TRIES):
        for _ in range(math.floor(settle_s / whole.duration_s)):
            loading_step()
        if not (timing := gpu.time(step, executions)).kernels:
            break
        timings.append(timing)
        if difference(timing) <= _TOLERANCE:
            break
        settle_s *= 2
    return min(timings, key=difference, default=None)


def _census_notices(census: Census) -> list[Notice]:
    notices = []
    if others := ", ".join(map(str, census.other_gpus)):
        notices.append(ProfilerWarning.STEP_ON_OTHER_GPUS(gpus=others))
    groups = census.groups.values()
    if any(group.skip_reason == UNWATCHED_COMPILED_KERNEL for group in groups):
        notices.append(ProfilerWarning.COMPILED_CODE_NOT_SEEN(version=str(torch.__version__)))
    in_model = any(place.module is not None for group in groups for place in group.calls)
    if census.module_classes and not (in_model or census.module_calls):
        notices.append(ProfilerWarning.MODEL_NOT_SEEN())
    return notices
