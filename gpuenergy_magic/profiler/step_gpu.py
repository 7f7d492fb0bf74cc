"""The GPU that a step runs on: recording its kernels, and keeping it busy with a replay."""

import math
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from ..errors import GpuEnergyError
from ..results.overlaps import covered_time_s
from ..system.clock import now_s, sleep
from .operator_calls import COLLECTIVE, Call, Tensor

Step = Callable[[], object]

UNWATCHED_COMPILED_KERNEL = "compiled kernel"
_MARK = "gpuenergy call "
_BURST_S = 0.002
"""A replay works in bursts of this length, too short for the sensor or the power limit to see."""
_GRAPH_MEMORY_MARGIN = 1.2
_DRIVER_CALL = re.compile(r"cu(da)?[A-Z]")
_NAME_END = re.compile(r"(?<! )[<(]")


class Kernel(NamedTuple):
    """A kernel, copy or fill that ran on the GPU."""

    name: str
    start_s: float
    duration_s: float
    call: int
    """The number of the last operator that began before its launch, or -1."""
    skip_reason: str = ""
    """If no operator launched the kernel, what did, such as "in a CUDA graph"."""


def busy_time_s(kernels: Iterable[Kernel]) -> float:
    """Return the time in which any kernel ran. Kernels of different streams may overlap."""
    return covered_time_s((kernel.start_s, kernel.duration_s, 1.0) for kernel in kernels)


class Timing(NamedTuple):
    """The kernels of some executions in a row. `duration_s` and `busy_s` are for one execution."""

    kernels: list[Kernel]
    executions: int
    duration_s: float

    @property
    def busy_s(self) -> float:
        return busy_time_s(self.kernels) / self.executions


class StepGpu:
    """One CUDA device, as PyTorch drives it. `SimulatedGpu` stands in for it."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.cache_bytes = int(torch.cuda.get_device_properties(ordinal).L2_cache_size)

    def timeline(self) -> AbstractContextManager["KernelTimeline"]:
        """Record the kernels of a block, with the calls that launched them."""
        return self._recording([ProfilerActivity.CPU, ProfilerActivity.CUDA])

    def time(self, step: Step, executions: int) -> Timing:
        """Record the kernels of some executions, and slow them as little as possible."""
        with self._recording([ProfilerActivity.CUDA]) as timeline:
            start_s = now_s()
            for _ in range(executions):
                step()
            self.wait()
            duration_s = (now_s() - start_s) / executions
        return Timing(timeline.kernels, executions, duration_s)

    @contextmanager
    def _recording(self, activities: list[Any]) -> Iterator["KernelTimeline"]:
        if torch.autograd._profiler_enabled():
            raise GpuEnergyError("torch.profiler is running already")
        timeline = KernelTimeline(self.ordinal)
        profiler = torch.profiler.profile(activities=activities)
        self.wait()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch.profiler")
            with profiler:
                yield timeline
                self.wait()
        timeline.read(profiler.profiler.kineto_results.events())

    def free_bytes(self) -> int:
        free, _ = torch.cuda.mem_get_info(self.ordinal)
        reserved = torch.cuda.memory_reserved(self.ordinal)
        unused = reserved - torch.cuda.memory_allocated(self.ordinal)
        return int(free + max(unused - self._graph_bytes, 0))

    def can_leave_graphs(self) -> bool:
        """Return whether there is memory to do the work of the CUDA graphs outside them."""
        return self.free_bytes() >= _GRAPH_MEMORY_MARGIN * self._graph_bytes

    @cached_property
    def _graph_bytes(self) -> int:
        """The memory that is set aside for CUDA graphs, and that other work cannot use."""
        if torch.cuda.get_allocator_backend() != "native":  # only that one has snapshots
            return 0
        return sum(
            segment["total_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self.ordinal and any(segment.get("segment_pool_id", ()))
        )

    def can_wait(self) -> bool:
        """Return False while the step captures a CUDA graph, which waiting would spoil."""
        return not torch.cuda.is_current_stream_capturing()

    def wait(self) -> None:
        torch.cuda.synchronize(self.ordinal)

    @contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        # Swap in a copy of the state. Resetting the state would make cuDNN reseed its dropout.
        generator = torch.cuda.default_generators[self.ordinal]
        own = generator.graphsafe_get_state()
        try:
            generator.graphsafe_set_state(generator.clone_state())
            with torch.random.fork_rng([]):
                yield
        finally:
            generator.graphsafe_set_state(own)

    def keep_busy(
        self, launch: Step, call: Call, each_s: float, length_s: float, duty: float
    ) -> float:
        """Launch a call of about `each_s` for the share `duty` of `length_s`. Return the count."""
        start_s, done, burst = now_s(), 0, max(round(_BURST_S / each_s), 1)
        # Launches of a long kernel queue up, so stop by their count. For a short one, use the time.
        while not done or max(done * each_s / duty, now_s() - start_s) < length_s:
            if done % burst == 0 and duty < 1:
                sleep(start_s + done * each_s / duty - now_s())
            launch()
            done += 1
        self.wait()
        return done

    def holds(self, tensor: Tensor) -> bool:
        return bool(tensor.is_cuda and tensor.device.index == self.ordinal)


class KernelTimeline:
    """The kernels of a `with` block, which are known once the block has ended.

    They are matched with calls by the time at which the CPU launched them.
    """

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self.kernels: list[Kernel] = []
        self.other_gpus: set[int] = set()

    def run(self, number: int, call: Call) -> Any:
        """Run a call, and note which kernels are its own."""
        with torch._C._profiler._RecordFunctionFast(f"{_MARK}{number}"):
            return call.run()

    def read(self, events: Sequence[Any]) -> None:
        """Fill `kernels` and `other_gpus` from the events of torch.profiler."""
        marks, launches, operators, on_gpu = [], {}, {}, []
        for event in events:
            name = event.name()
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                if not event.is_user_annotation():
                    on_gpu.append(event)
            elif _DRIVER_CALL.match(name):
                launches[event.correlation_id()] = event
            elif not event.linked_correlation_id():
                operators[event.correlation_id()] = event
                if name.startswith(_MARK):
                    marks.append((event.start_ns(), event.end_ns(), int(name[len(_MARK) :])))
        marks.sort()
        operators.pop(0, None)
        origin_ns = min((event.start_ns() for event in on_gpu), default=0)
        for event in on_gpu:
            if event.device_index() != self._ordinal:
                self.other_gpus.add(event.device_index())
                continue
            launch = launches.get(event.correlation_id())
            # Prefer the operator's time, from the marks' clock. The launch's may be a little off.
            call, within = _call_at(marks, operators.get(event.linked_correlation_id()))
            if not within:
                call, within = _call_at(marks, launch or event)
            name = _short_name(event.name())
            skip_reason = "" if within else _skip_reason(name, launch.name() if launch else "")
            start_s, duration_s = (event.start_ns() - origin_ns) / 1e9, event.duration_ns() / 1e9
            self.kernels.append(Kernel(name, start_s, duration_s, call, skip_reason))


def _call_at(marks: Sequence[tuple[int, int, int]], event: Any) -> tuple[int, bool]:
    """Return the last call that began before an event, and whether it was still running."""
    if event is None or not (place := bisect_right(marks, (event.start_ns(), math.inf))):
        return -1, False
    _, end_ns, number = marks[place - 1]
    return number, event.start_ns() <= end_ns


def _short_name(name: str) -> str:
    """Return a kernel's name, without its namespace, template arguments and parameters."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return _NAME_END.split(name, maxsplit=1)[0].rpartition("::")[2] or name


def _skip_reason(kernel: str, launch: str) -> str:
    if kernel.startswith("nccl"):
        return COLLECTIVE
    if "Graph" in launch:
        return "in a CUDA graph"
    return UNWATCHED_COMPILED_KERNEL if kernel.startswith("triton_") else "custom kernel"
