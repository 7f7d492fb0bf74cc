"""Measuring each distinct operator alone, by running it over and over.

The step is executed once. It pauses at the middle call of each group, while that call is replayed.
So the replay has the step's real data, and no tensor has to be kept longer than the step keeps it.
The first call would often be unlike the rest, as when a last layer's gradient is mostly zeros.
"""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import median
from typing import Any

import numpy as np
import torch

from ..estimate.step_fit import MAX_BLOCKS
from ..notices import Notice
from ..recording.marks import Marks
from ..recording.recording import Recording
from ..recording.selected_gpus import select_gpus
from ..results.phase_figures import MOST_LABELS
from ..results.result import Phase
from ..sensors.profile import SensorProfile
from ..studies.study import ShowProgress
from ..system.clock import now_s, sleep
from .attribution import CallGroup, Census, EnergyAtClock, Replayed, clock_factor
from .compiled_code import watching
from .operator_calls import Call
from .replay_inputs import rotation_of
from .step_gpu import Step, StepGpu

_MIN_REPLAY_S = 0.08
"""An H100 measures a phase of this length to about 1%."""
_MAX_REPLAY_S = 2.0
_USUAL_SHARE = 0.015
"""A group with this share of the step's busy time gets a replay of the usual length."""
_MIN_LENGTH_FACTOR, _MAX_LENGTH_FACTOR = 0.5, 3
_DUTY = 0.65
"""The share of a replay for which the GPU works. Flat out, an H200's matrix products draw 950 W.
Its 700 W limit then lowers the clock within the replay, and a step's parts fell 6 to 10% short."""
_THROTTLE_WAIT_S = 1.0
"""A card holds its limit as a mean over about a second, so its clock is steady after this."""
_PROBE_S = 0.5
_RECOVERY_S = 0.5
_REST_FACTOR = 2
"""Idle power is measured before and after the step, each for as long as this many replays."""
_FREE_MEMORY_SHARE = 0.25
"""The share that copies of inputs may take. The rest is for an operator's results and workspace."""
_MAX_REPLAYS = min(MAX_BLOCKS, MOST_LABELS) // 2 - 5
"""A replay takes two phases, and a measurement keeps only a limited number of phases apart."""
_HIGH_POWER_OPERATOR = re.compile(r"mm$|matmul$|linear$|convolution")

# Why a group was not replayed
OVER_BUDGET = "beyond the budget"
NOT_REPEATED = "not in every execution"

# Labels of phases
_FIRST_REST = "first rest"
_LAST_REST = "last rest"
_FLAT_OUT = "flat out"


def _replay_length_s(sensors: Iterable[SensorProfile]) -> float:
    """Return how long a replay must last for these sensors to measure it."""
    needs_s = [
        max(4 * one.period_s, 2 * one.response_s, 10 * one.timing_error_s) for one in sensors
    ]
    return min(max([_MIN_REPLAY_S, *needs_s]), _MAX_REPLAY_S)


class Replayer:
    """Replays the groups of calls that take most time, as many as the budget allows."""

    def __init__(
        self,
        census: Census,
        gpu: StepGpu,
        show: ShowProgress,
        budget_s: float,
        held_mhz: float | None,
    ) -> None:
        """`held_mhz` is the step's clock, if a power limit held it back."""
        self._census, self._gpu, self._show, self._held_mhz = census, gpu, show, held_mhz
        self.length_s = _replay_length_s(select_gpus(gpu.ordinal).profiles.values())
        ranked = [one for one in census.groups.values() if one.duration_s and not one.skip_reason]
        ranked.sort(key=lambda group: -group.duration_s)
        ends_s = itertools.accumulate(map(self._length_for, ranked[:_MAX_REPLAYS]))
        affordable = max(sum(end_s <= budget_s for end_s in ends_s), 1)
        planned = ranked[:affordable]
        for group in ranked[affordable:]:
            group.skip_reason = OVER_BUDGET
        self._waiting, self._planned_count = set(planned), len(planned)
        """`_waiting` holds the planned groups that the step has not reached yet."""
        self._clock_probe: CallGroup | None = None
        """The group that is also replayed flat out, to measure the clock factor."""
        if held_mhz and planned:
            high_power = (one for one in planned if _HIGH_POWER_OPERATOR.search(one.name))
            self._clock_probe = next(high_power, planned[0])
        self._replays: dict[str, tuple[CallGroup, float]] = {}
        """Each replay's group and number of calls, by the label of its phase."""
        self._recording, self._marks = Recording(gpu.ordinal), Marks()
        self._seen: Counter[CallGroup] = Counter()
        self._label_numbers = itertools.count()

    def _length_for(self, group: CallGroup) -> float:
        """Return a replay's length. The square root gives the sum its least error for the time."""
        factor = math.sqrt(group.duration_s / self._census.busy_s / _USUAL_SHARE)
        return self.length_s * min(max(factor, _MIN_LENGTH_FACTOR), _MAX_LENGTH_FACTOR)

    def run(self, step: Step) -> None:
        """Execute the step once, with a replay of each waiting group, between two rests."""
        self._recording.start()
        reason = "interrupted"
        try:
            self._rest(_FIRST_REST)
            with watching(self._intercept, leave_graphs=self._census.leaves_graphs):
                step()
            reason = NOT_REPEATED
            self._rest(_LAST_REST)
        finally:
            for group in self._waiting:
                group.skip_reason = reason
            self._recording.stop()
            self._recording.marks = self._marks  # in place of the step's own labels

    def _rest(self, label: str) -> None:
        self._gpu.wait()
        self._mark(label)
        sleep(_REST_FACTOR * self.length_s)
        self._mark()

    def _mark(self, label: str | None = None) -> None:
        """Start a phase. No label is used twice, or the phases would be pooled as a loop."""
        self._marks.add(now_s(), label or f"between {next(self._label_numbers)}")

    def _intercept(self, call: Call) -> Any:
        group = self._census.groups.get(call.signature)
        if group is None or group not in self._waiting:
            return call.run()
        self._seen[group] += 1
        if 2 * self._seen[group] > group.calls.total() and self._gpu.can_wait():
            position = self._planned_count - len(self._waiting) + 1
            self._show(f"Operator {position} of {self._planned_count}: {group.name}…")
            try:
                with self._gpu.keeping_random_state(), _keeping_python_random_state():
                    self._replay(call, group, f"replay {position}")
            except torch.cuda.OutOfMemoryError:
                group.skip_reason = "no memory to replay it"
            except Exception as error:
                group.skip_reason = f"its replay failed: {error}".splitlines()[0]
            self._waiting.remove(group)
        return call.run()

    def _replay(self, call: Call, group: CallGroup, label: str) -> None:
        gpu = self._gpu
        cache_bytes = gpu.cache_bytes if self._census.overflows_cache else 0
        room_bytes = int(_FREE_MEMORY_SHARE * gpu.free_bytes())
        rotation = rotation_of(call, group, gpu.holds, cache_bytes, room_bytes)
        each_s = rotation.share * group.duration_s / group.calls.total()

        def measure(label: str, length_s: float, duty: float) -> None:
            self._mark(label)
            try:
                count = gpu.keep_busy(rotation.launch, rotation.calls[0], each_s, length_s, duty)
            finally:
                self._mark()
            self._replays[label] = group, count * rotation.share

        for _ in rotation.calls:  # so that the allocator has what it needs beforehand
            rotation.launch()
        gpu.wait()
        if group is not self._clock_probe:
            measure(label, self._length_for(group), _DUTY)
            return
        # Its error goes into the clock factor, and so into every operator.
        probe_s = max(_PROBE_S, self._length_for(group))
        measure(label, probe_s, _DUTY)
        gpu.keep_busy(rotation.launch, rotation.calls[0], each_s, _THROTTLE_WAIT_S, 1.0)
        measure(_FLAT_OUT, probe_s, 1.0)
        sleep(_RECOVERY_S)

    def finish(self) -> tuple[float | None, float, list[Notice]]:
        """Give each replayed group its energy. Return idle power, the clock factor and warnings.

        If idle power is unknown, no group gets an energy.
        """
        result = self._recording.result()
        phases = {one.label: one for one in result.phases if one.complete and one.duration_s}
        if not (rests := [phases[label] for label in (_FIRST_REST, _LAST_REST) if label in phases]):
            return None, 1.0, result.notices
        idle_w, idle_error_w = _idle_power_w(rests)
        found = {}
        for label, (group, calls) in self._replays.items():
            if phase := phases.get(label):
                above_idle_j = (phase.energy_j or 0.0) - idle_w * phase.duration_s
                error_j = (phase.uncertainty_j or 0.0) + idle_error_w * phase.duration_s
                found[label] = Replayed(max(above_idle_j, 0.0) / calls, error_j / calls)
            if label != _FLAT_OUT:
                group.replayed = found.get(label)
                group.skip_reason = "" if group.replayed else "readings were missing"
        return idle_w, self._clock_factor(phases, found), result.notices

    def _clock_factor(self, phases: Mapping[str, Phase], found: dict[str, Replayed]) -> float:
        flat_out = found.pop(_FLAT_OUT, None)
        paced = self._clock_probe and self._clock_probe.replayed
        # The clock is read too seldom to be known for one short replay, so take the median of all.
        clocks_mhz = [clock for label in found if (clock := phases[label].sm_clock_mhz)]
        if not (flat_out and paced and clocks_mhz and self._held_mhz):
            return 1.0
        return clock_factor(
            EnergyAtClock(median(clocks_mhz), paced.energy_j),
            EnergyAtClock(phases[_FLAT_OUT].sm_clock_mhz or math.inf, flat_out.energy_j),
            self._held_mhz,
        )


@contextmanager
def _keeping_python_random_state() -> Iterator[None]:
    """A custom operator that is written in Python may draw from `random`, or from numpy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _idle_power_w(rests: list[Phase]) -> tuple[float, float]:
    """Return the rests' mean power, and half its interval, which includes how far they differ."""
    powers_w = [(rest.energy_j or 0.0) / rest.duration_s for rest in rests]
    sensor_w = max((rest.uncertainty_j or 0.0) / rest.duration_s for rest in rests)
    drift_w = (max(powers_w) - min(powers_w)) / 2
    return sum(powers_w) / len(powers_w), math.hypot(sensor_w, drift_w)
