"""Profiling on the simulated GPU, which operators load by the rule in `devices.torch_load`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..devices.burn import burn
from ..devices.torch_load import apply_loads, load_of, loads_in
from ..system.clock import now_s
from .operator_calls import Call, Tensor
from .step_gpu import Kernel, KernelTimeline, Step, StepGpu, Timing


class SimulatedGpu(StepGpu):
    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.cache_bytes, self._graph_bytes = ordinal, 1 << 20, 0

    def timeline(self) -> AbstractContextManager[KernelTimeline]:
        return nullcontext(_SimulatedTimeline(self.ordinal))

    def time(self, step: Step, executions: int) -> Timing:
        kernels, began_s = [], now_s()
        for _ in range(executions):
            loads, start_s = loads_in(step), now_s()
            apply_loads(loads, self.ordinal)
            taken_s, at_full_clock_s = now_s() - start_s, sum(load.duration_s for load in loads)
            for load in loads:
                duration_s = load.duration_s * taken_s / at_full_clock_s
                kernels.append(Kernel(load.name, start_s, duration_s, -1, "custom kernel"))
                start_s += duration_s
        return Timing(kernels, executions, (now_s() - began_s) / executions)

    def free_bytes(self) -> int:
        return 1 << 30

    def can_wait(self) -> bool:
        return True

    def wait(self) -> None:
        """A simulated load is over when `burn` returns."""

    def keeping_random_state(self) -> Any:
        in_use = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        return torch.random.fork_rng(in_use)

    def keep_busy(
        self, launch: Step, call: Call, each_s: float, length_s: float, duty: float
    ) -> float:
        load = load_of(*call, launch())
        burn(length_s, duty * load.full_load_s / load.duration_s, gpu=self.ordinal)
        return duty * length_s / load.duration_s

    def holds(self, tensor: Tensor) -> bool:
        return True


class _SimulatedTimeline(KernelTimeline):
    def run(self, number: int, call: Call) -> Any:
        load = load_of(*call, result := call.run())
        if load.duration_s:
            start_s = self.kernels[-1].start_s + self.kernels[-1].duration_s if self.kernels else 0
            self.kernels.append(Kernel(load.name, start_s, load.duration_s, number))
        return result
