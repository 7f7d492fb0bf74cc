"""What a sampler has announced so far. Any process can read this from the sampler's directory."""

import os
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

import msgspec

from ..devices.protocol import Source
from ..system.threads import ProcessLock
from .messages import Command, Event, GpuEvent, Hello, Incident, Owners, Seen, decode_lines
from .spool import EVENTS

_EVENTS = msgspec.json.Decoder(Event)


@dataclass
class SamplingStatus:
    """The latest that a sampler has said about one window. It is updated while someone holds it."""

    key: int
    owners: dict[str, Owners] = field(default_factory=dict)
    """By UUID, for each GPU that has listed its processes."""
    settled_s: float | None = None
    """When the window's last reading was written. None until then."""
    commands: list[Command] = field(default_factory=list)
    """What was sent for this window, to be sent again to a replacement sampler."""
    urgent: bool = True
    """Whether to wake the sampler for it. Waking costs more than a crowded window's reads."""

    @property
    def settled(self) -> bool:
        return self.settled_s is not None


class SpoolIndex:
    """The events in a sampler's directory, as of the last `refresh`."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.hello = Hello()
        self.incidents: list[Incident] = []
        self.gpu_events: defaultdict[str, list[GpuEvent]] = defaultdict(list)
        """By UUID, in order of time."""
        self._followed: weakref.WeakValueDictionary[int, SamplingStatus]
        self._followed = weakref.WeakValueDictionary()
        self._file_names: set[str] = set()
        self._position = 0, b""
        """How many bytes have been read, and the last lines among them."""
        self._lock = ProcessLock()

    @property
    def ready(self) -> bool:
        """Whether the sampler has said hello."""
        return bool(self._file_names)

    @property
    def intact(self) -> bool:
        """Whether the sampler has said hello, and all the files that it began with are there."""
        with suppress(OSError):
            return self.ready and self._file_names.issubset(os.listdir(self.directory))
        return False

    def follow(self, key: int) -> SamplingStatus:
        """Return a window's status, which each later `refresh` updates."""
        with self._lock():
            status = self._followed[key] = SamplingStatus(key)
        return status

    def unsettled(self) -> list[SamplingStatus]:
        """Return the followed windows that the sampler has yet to finish, oldest first."""
        with self._lock():
            return [status for status in list(self._followed.values()) if not status.settled]

    def refresh(self) -> None:
        """Read the events that have come since the last call."""
        path = f"{self.directory}/{EVENTS}"
        with self._lock(), suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            position, last_lines = self._position
            file.seek(position - len(last_lines))
            if file.read(len(last_lines)) != last_lines:  # the sampler has dropped old events
                file.seek(0)
            *lines, unfinished = file.readall().split(b"\n")
            for event in decode_lines(lines, _EVENTS):
                self._apply(event)
            if lines:
                self._position = file.tell() - len(unfinished), b"\n".join([*lines[-2:], b""])

    def _apply(self, event: Event) -> None:
        """Note one event. Any event may come a second time."""
        if isinstance(event, Hello):
            streams = (*get_args(Source), "status", "counter")
            names = (f"{board.uuid}.{stream}" for board in event.boards for stream in streams)
            self.hello, self._file_names = event, {EVENTS, *names}
        elif isinstance(event, Seen):
            if (status := self._followed.get(event.window)) and not status.settled:
                status.owners, status.settled_s = event.owners, event.settled_s
        elif isinstance(event, Incident):
            if event not in self.incidents:
                self.incidents.append(event)
        else:
            earlier = self.gpu_events[event.uuid]
            if not earlier or (event.time_s >= earlier[-1].time_s and event not in earlier[-3:]):
                earlier.append(event)
