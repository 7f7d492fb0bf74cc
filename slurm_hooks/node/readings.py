"""Taking a hook's readings of a job's boards and CPUs, without hanging on the driver."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuenergy_magic.devices.backends import open_cpu_meter
from gpuenergy_magic.devices.device import Backend
from gpuenergy_magic.devices.hangs import DriverThread, ask_each
from gpuenergy_magic.devices.meter import Meter
from gpuenergy_magic.devices.protocol import MeterError, Pace, Zone
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.clock import now_s

from .state_files import SAMPLES, BoardReadings

T = TypeVar("T")

PACE = Pace(drain_s=1.0, poll_s=0.25, status_s=1.0, counter_s=30.0, poll_without_counter_s=0.1)
FOLD_LAG_S = 10.0
"""Newer readings stay out of the running totals, since a neighbour may yet change the shares."""
HOST = "host"
"""Stands in place of a UUID, for the readings of the node's CPUs and DRAM."""
HOST_INTERVAL_S = 10.0
"""The shortest CPU energy counter, AMD's, could wrap in 65 s."""
_GRACE_S = 1.0
"""How long one board may keep a hook waiting after the others. A hook waits 2 s by default."""


class DriverTimeout(GpuEnergyError):
    """A call to the driver has not returned yet."""


def ask_driver(function: Callable[[], T], timeout_s: float) -> T:
    """Call a function in a thread, which is left behind if it hangs: NVML cannot be interrupted."""
    thread = DriverThread()
    thread.begin(function)
    thread.end()
    if not thread.wait(timeout_s):
        raise DriverTimeout(f"The driver did not answer in {timeout_s:.1f} s.")
    answer: T = thread.answer()
    return answer


def read_once(backend: Backend, uuids: Iterable[str]) -> list[BoardReadings]:
    """Read each board's counter, limits, status and last seconds of power."""
    found: dict[str, BoardReadings] = {}
    asked = uuids = list(uuids)
    while asked:
        answers = ask_each((partial(_read_board, backend, uuid) for uuid in asked), _GRACE_S)
        answered = []
        for uuid, answer in zip(asked, answers, strict=True):
            if isinstance(answer, MeterError):
                found[uuid] = BoardReadings(uuid, losses=[(now_s(), str(answer))])
            else:
                found[uuid] = answer
                answered.append(uuid)
        # While one board hung, the readings of the others grew old, so read those again.
        asked = answered if len(answered) < len(asked) else []
    return [found[uuid] for uuid in uuids]


def _read_board(backend: Backend, uuid: str) -> BoardReadings:
    readings = BoardReadings(uuid)
    Meter(backend, uuid, PACE).step(readings)
    return readings


def read_host(simulate: str) -> BoardReadings:
    """Read the energy counters of the node's CPUs and DRAM."""
    meter, readings = open_cpu_meter(simulate), BoardReadings(HOST)
    meter.step(readings)
    read = {zone for _, zone, _ in readings.zones}
    for zone in meter.zones:
        if zone not in read:  # a counter that stands still makes the job's figure unknown
            readings.zone_counter(Zone(zone.name, zone.kind, 0.0), now_s(), 0.0)
    return readings


def append_samples(folder: Path, samples: list[BoardReadings]) -> None:
    """Add lines in one write. Each begins with its newline, so a torn line harms no other."""
    with open(SAMPLES.path(folder), "ab", buffering=0) as file:
        file.write(b"".join(b"\n" + msgspec.json.encode(readings) for readings in samples))
