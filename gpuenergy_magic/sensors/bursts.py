"""Running bursts of load for calibration, while recording every source of power readings."""

import math
import random
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Literal

import msgspec

from ..devices.burn import burn
from ..devices.device import Backend
from ..devices.possible import MOST_POWER_W, power_ceiling_w
from ..devices.protocol import COUNTER_TICK_S, Board, Pace, Source
from ..devices.sample_buffer import SampleBuffer
from ..errors import GpuEnergyError
from ..system.clock import now_s, sleep

DURATION_S = 43.0
_FIT_S = 25.0  # The bursts for the fit come first, and take this long.
_POLL_S = 0.002  # A tenth of the shortest usual period.
_WARM_UP_S = 0.3
_LAST_REST_S = 1.5  # Longer than any mean, so that the last fall is recorded.

_LONG_BURSTS = [(3.0, 2.5), (3.0, 2.5), (3.0, 0.3)]  # With rests in which slow sensors settle.
_SHORT_REST_RANGE_S = (0.2, 0.45)
_SHORT_BURST_RANGE_S = (0.12, 0.35)

_TRIALS = {0.02: 8, 0.1: 8, 1.0: 4}  # How many bursts of each length the scorecard gets.
QUIET_S = 0.3
"""Before each trial, the counter measures idle power for this long: a whole number of its ticks."""
_AFTER_READ_S = 0.03  # A read of the counter disturbs the samples for about this long.
_BETWEEN_TRIALS_S = 0.037  # So that each trial falls elsewhere in the sensor's period.

Pattern = list[tuple[float, float]]  # For each burst: the rest before it and its length, in s.
Update = tuple[float, float, float]  # Its time, the standard deviation of that time, and watts.


class Trial(msgspec.Struct):
    """A burst that the fit does not see."""

    planned_s: float  # Its planned length.
    start_s: float
    end_s: float
    counter: list[tuple[float, float]]
    """The time and the joules of three reads, if the card has a counter. The card is idle between
    the first two, and the burst lies between the last two."""


class SensorRecording(msgspec.Struct, kw_only=True):
    """Every source of a card under known bursts, as `calibrate --record` saves it.

    People may publish it, so times and the counter start from 0, and it holds no UUID.
    """

    format: Literal["gpuenergy-sensor-recording"] = "gpuenergy-sensor-recording"
    version: Literal[1] = 1
    gpu: str
    driver: str
    simulated: bool
    bursts_s: list[tuple[float, float]]  # The start and end of each burst for the fit.
    trials: list[Trial]
    sources: dict[Source, list[Update]]  # The buffer's samples and each new polled value.


def burst_pattern() -> Pattern:
    """Return long bursts for slow sensors, then short ones at every phase of a period."""
    pattern, lengths = list(_LONG_BURSTS), random.Random(0)
    while sum(map(sum, pattern)) < _FIT_S - max(_SHORT_BURST_RANGE_S):
        rest_s = lengths.uniform(*_SHORT_REST_RANGE_S)
        pattern.append((rest_s, lengths.uniform(*_SHORT_BURST_RANGE_S)))
    return pattern


def _plan_trials(end_s: float) -> tuple[Pattern, list[float]]:
    """Return the trials that follow a burst which ends at `end_s`, and when to read the counter."""
    pattern, reads_s, read_s = [], [], end_s + QUIET_S
    for length_s in (length_s for length_s, count in _TRIALS.items() for _ in range(count)):
        # The last read waits until the counter has ticked after the burst.
        span_s = max(QUIET_S, length_s + 2 * COUNTER_TICK_S)
        reads_s += [read_s, read_s + QUIET_S, read_s + QUIET_S + span_s]
        start_s = read_s + QUIET_S + _AFTER_READ_S
        pattern.append((start_s - end_s, length_s))
        end_s, read_s = start_s + length_s, reads_s[-1] + _BETWEEN_TRIALS_S
    return pattern, reads_s


class BurnLoad:
    """Runs bursts on one CUDA ordinal from a thread, so that recording goes on meanwhile."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal, self._stopped = ordinal, threading.Event()

    def start(self, pattern: Pattern) -> None:
        # The first burst makes a context and raises the clocks, so it is not recorded.
        burn(_WARM_UP_S, gpu=self._ordinal)
        self._running = ThreadPoolExecutor(1).submit(self._run, pattern)

    def _run(self, pattern: Pattern) -> list[tuple[float, float]]:
        bursts_s, planned_s = [], now_s()
        for rest_s, length_s in pattern:
            # Delays must not add up, or the counter's reads would fall into the bursts.
            if self._stopped.wait(planned_s + rest_s - now_s()):
                break
            planned_s += rest_s + length_s
            start_s = now_s()
            burn(length_s, gpu=self._ordinal)
            bursts_s.append((start_s, now_s()))
        return bursts_s

    def bursts_s(self) -> list[tuple[float, float]] | None:
        """Return the (start, end) of each burst, or None until all have run."""
        return self._running.result() if self._running.done() else None

    def stop(self) -> None:
        self._stopped.set()


def record(
    driver: Backend, board: Board, load: BurnLoad, progress: Callable[[float], None]
) -> SensorRecording:
    """Run the bursts on a card, and record each of its sources. `progress` gets the time gone."""
    device, buffer = driver.device(board.uuid), SampleBuffer()
    ceiling_w = power_ceiling_w(device.limits()) or MOST_POWER_W
    drain_due_s = 0.0 if buffer.works(device) else math.inf
    read: dict[Source, list[tuple[float, float]]] = {"buffer": [], "instant": [], "average": []}
    counter: list[tuple[float, float]] = []
    pattern = burst_pattern()
    trials, counter_due_s = _plan_trials(sum(map(sum, pattern)))
    load.start(pattern + trials)
    start_s = now_s()

    def keep(source: Source, power_w: float | None, time_s: float) -> None:
        if power_w and 0 < power_w <= ceiling_w:
            read[source].append((time_s - start_s, power_w))

    try:
        while not (bursts_s := load.bursts_s()) or now_s() < bursts_s[-1][1] + _LAST_REST_S:
            if counter_due_s and now_s() >= start_s + counter_due_s[0]:
                counter_due_s.pop(0)
                counter.append((now_s() - start_s, device.counter_j() or 0.0))
            if now_s() >= drain_due_s:
                drain_due_s = now_s() + Pace.drain_s
                for time_s, power_w in buffer.drain(device):
                    keep("buffer", power_w, time_s)
            keep("instant", device.instant_w(), now_s())
            keep("average", device.average_w(), now_s())
            progress(now_s() - start_s)
            sleep(_POLL_S)
    finally:
        load.stop()
    # In a container our own process goes by another id, so the processes are counted.
    if len(device.process_ids() or ()) > 1:
        raise GpuEnergyError(
            f"Another process began to use GPU {board.index}, so nothing was saved. "
            "Calibrate when it is free."
        )

    edges_s = [(round(a_s - start_s, 5), round(b_s - start_s, 5)) for a_s, b_s in bursts_s]
    has_counter = all(energy_j for _, energy_j in counter)
    counter = [(round(at_s, 4), round(j - counter[0][1], 3)) for at_s, j in counter if has_counter]
    return SensorRecording(
        gpu=board.name,
        driver=driver.version(),
        simulated=driver.simulated,
        bursts_s=edges_s[: len(pattern)],
        trials=[
            Trial(trials[place][1], *edges, counter[3 * place : 3 * place + 3])
            for place, edges in enumerate(edges_s[len(pattern) :])
        ],
        sources={source: _to_save(source, rows) for source, rows in read.items() if rows},
    )


def _to_save(source: Source, readings: list[tuple[float, float]]) -> list[Update]:
    """Return a source's rows, rounded to keep the file under 1 MB even if every poll is new."""
    rows = [(at_s, 0.0, w) for at_s, w in readings] if source == "buffer" else new_values(readings)
    return [(round(at_s, 4), round(error_s, 4), round(w, 2)) for at_s, error_s, w in rows]


def new_values(readings: Iterable[tuple[float, float]]) -> list[Update]:
    """Return each new value among readings of (time, watts), timed halfway from the one before."""
    # A time that is uniform between two readings has this standard deviation.
    return [
        ((before_s + time_s) / 2, (time_s - before_s) / math.sqrt(12), power_w)
        for (before_s, before_w), (time_s, power_w) in pairwise(readings)
        if power_w != before_w
    ]
