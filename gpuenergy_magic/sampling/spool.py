"""The files that the sampler appends to. They last only as long as the measuring process."""

import json
import math
import os
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import get_args

from ..meters.protocol import LimitState, Source, Status, Zone

EVENTS = "events.jsonl"
CROWDED_S = 0.15
"""A window that opens this soon after another is one of a flood, and gets no reads of its own.
The sampler is sure to look for commands again this long after an opening."""
POWER = struct.Struct("<df")
STATUS = struct.Struct(f"<d{len(Status._fields)}f")
COUNTER = struct.Struct("<ddd")
_RECENT_SAMPLES = 200


def stream_path(directory: str, uuid: str, stream: str) -> str:
    return os.path.join(directory, f"{uuid}.{stream}")


def zone_id(zone: Zone) -> str:
    """What stands for a UUID in the name of a zone's file."""
    return zone.name.replace("/", "-")


class Appender:
    """A file of whole records. A full disk costs samples, which then show as a gap."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._size = 0
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def write(self, records: bytes) -> None:
        try:
            written = os.write(self._descriptor, records)
        except OSError:
            return
        if written == len(records):
            self._size += written
        else:
            os.ftruncate(self._descriptor, self._size)


class EventLog:
    def __init__(self, directory: str) -> None:
        self._file = Appender(os.path.join(directory, EVENTS))

    def write(self, kind: str, **details: object) -> None:
        self._file.write(json.dumps({"kind": kind, **details}).encode() + b"\n")


class SpoolSink:
    """One GPU's readings, on their way to disk."""

    def __init__(self, directory: str, uuid: str, events: EventLog) -> None:
        self._uuid, self._events = uuid, events
        self._files = {
            name: Appender(stream_path(directory, uuid, name))
            for name in (*get_args(Source), "status", "counter")
        }
        self.best: Source | None = None
        self.recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)
        """The last readings of the best source."""
        self.newest_s = self.looked_s = self.counted_s = -math.inf
        """The times of the last power, status and counter readings."""

    def power(self, source: Source, samples: list[tuple[float, float]]) -> None:
        self._files[source].write(b"".join([POWER.pack(*sample) for sample in samples]))
        if source == self.best:
            self.recent += samples
            self.newest_s = samples[-1][0]

    def status(self, time_s: float, status: Status) -> None:
        self._files["status"].write(STATUS.pack(time_s, *status))
        self.looked_s = time_s

    def counter(self, time_s: float, energy_j: float, epoch: int) -> None:
        self._files["counter"].write(COUNTER.pack(time_s, energy_j, epoch))
        self.counted_s = time_s

    def limit(self, time_s: float, state: LimitState) -> None:
        self._events.write("limit", uuid=self._uuid, time_s=time_s, state=asdict(state))

    def lost(self, time_s: float, message: str) -> None:
        self._events.write("lost", uuid=self._uuid, time_s=time_s, message=message)

    def stood_in(self, time_s: float, doubt_j: float) -> None:
        self._events.write("stood_in", uuid=self._uuid, time_s=time_s, doubt_j=doubt_j)


class CpuSpoolSink:
    """The CPU counters' readings, on their way to disk."""

    def __init__(self, directory: str, zones: Sequence[Zone]) -> None:
        self._files = {
            zone: Appender(stream_path(directory, zone_id(zone), "counter")) for zone in zones
        }

    def zone_counter(self, zone: Zone, time_s: float, counter_j: float) -> None:
        self._files[zone].write(COUNTER.pack(time_s, counter_j, 0))
