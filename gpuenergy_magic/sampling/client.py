"""The measuring process's handle on its sampler. It makes no NVML call."""

import itertools
import json
import math
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from ..cleanup import Cleanup
from ..clock import now_s, sleep
from ..detached import Helper, launch
from ..errors import GpuEnergyError
from ..meters.protocol import Board, Source
from ..threads import ProcessLock
from .spool import CROWDED_S, EVENTS

START_TIMEOUT_S = 20.0
SETTLE_TIMEOUT_S = 5.0
_SECOND_CHANCE_S = 0.5
"""How long a sampler is waited for, if it did not answer the last time."""
_END_TIMEOUT_S = 1.0
_POLL_S = 0.002
_COMMANDS = "commands.jsonl"

Event = dict[str, Any]
Need = Literal["ticks", "scale", "probe", "sensor", "poll", "limit"]
"""What a window needs of a GPU besides the regular readings:

ticks: the counter, a whole number of ticks apart around its edges.
scale: two more reads of the counter, to test it against the samples.
probe: some ticks in a row under load, to test whether the counter sees what the samples miss.
poll: the second source throughout, since someone has installed a profile for it.
sensor: a second source, and readings until power is at rest, since the sensor is not known.
limit: a look at once, since the power limit has just changed.
"""


@dataclass
class WindowNews:
    """The latest that a sampler has said of one window. It is kept only while someone holds it."""

    key: int
    event: Event = field(default_factory=dict)
    urgent: bool = True
    """Whether the sampler is woken for it. That costs more than the reads of a crowded window."""

    @property
    def settled(self) -> bool:
        return self.event.get("kind") == "settled"


class SpoolIndex:
    """What a sampler has announced in its directory so far."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.hello: Event = {}
        self.failure: str | None = None
        self.boards: list[Board] = []
        self.sources: dict[str, list[Source]] = {}
        self.gpu_events: defaultdict[str, list[Event]] = defaultdict(list)
        self._followed: weakref.WeakValueDictionary[int, WindowNews] = weakref.WeakValueDictionary()
        self._file_names: set[str] = set()
        self._read_bytes = 0
        self._lock = ProcessLock()

    def follow(self, key: int) -> WindowNews:
        """Have each later `refresh` bring the news of a window."""
        news = self._followed[key] = WindowNews(key)
        return news

    @property
    def intact(self) -> bool:
        """Whether the files that the sampler began with are all still there."""
        with suppress(OSError):
            return self._file_names.issubset(os.listdir(self.directory))
        return False

    def refresh(self) -> None:
        path = os.path.join(self.directory, EVENTS)
        with self._lock(), suppress(FileNotFoundError), open(path, "rb") as log:
            log.seek(self._read_bytes)
            while (line := log.readline()).endswith(b"\n"):
                self._take(json.loads(line))
                self._read_bytes = log.tell()

    def _take(self, event: Event) -> None:
        """Take an event in. After an interrupt or a fork, the last one may come a second time."""
        if event["kind"] == "hello":
            self.boards = [Board(**board) for board in event["boards"]]
            self.sources = event["sources"]
            self._file_names = self._file_names or set(os.listdir(self.directory))
            self.hello = event
        elif event["kind"] == "failed":
            self.failure = event["message"]
        elif "window" in event:
            if news := self._followed.get(event["window"]):
                news.event = event
        elif event not in self.gpu_events[event["uuid"]][-1:]:
            self.gpu_events[event["uuid"]].append(event)


def directory_prefix(pid: int) -> str:
    """How the name of a process's sampler's directory begins. Its workers find it by that."""
    return f"gpuenergy-{pid}-"


class Sampler:
    """A running sampler. It ends, and its files go, when this object or this process does."""

    _answers = True
    """False from a wait that timed out until one that does not."""
    _opened_s = -math.inf

    def __init__(self, simulate: str) -> None:
        self.simulate = simulate
        self._keys = itertools.count()
        try:
            directory = tempfile.mkdtemp(prefix=directory_prefix(os.getpid()))
            self.index = SpoolIndex(directory)
            self._commands_path = os.path.join(directory, _COMMANDS)
            self.process = _start(directory, self._commands_path, simulate)
        except OSError as error:
            raise GpuEnergyError(f"The sampler could not start: {error}") from None
        self.close = Cleanup(self, partial(_end, self.process, directory))

    @property
    def alive(self) -> bool:
        return self.process.running

    @property
    def usable(self) -> bool:
        """Whether a new measurement can rely on it."""
        return self._answers and self.alive and self.index.intact

    def wait_until_ready(self) -> None:
        deadline_s = now_s() + START_TIMEOUT_S
        while not self.index.hello:
            alive = self.alive
            self.index.refresh()
            if self.index.failure:
                raise GpuEnergyError(self.index.failure)
            if self.index.hello:
                return
            if not alive:
                raise GpuEnergyError(
                    "The sampler ended at its start. Check that `gpuenergy devices` works and that "
                    f"{tempfile.gettempdir()} has room."
                )
            if now_s() > deadline_s:
                raise GpuEnergyError(
                    f"The NVIDIA driver did not answer in {START_TIMEOUT_S:g} s. Try `nvidia-smi`."
                )
            sleep(_POLL_S)

    def wake(self) -> None:
        """Have it open the driver again after a rest, so that no window has to wait for that."""
        self.index.refresh()
        if self.index.hello["resting"]:
            self._send({"wake": True})
        deadline_s = now_s() + SETTLE_TIMEOUT_S
        while self.index.hello["resting"] and self.alive and now_s() < deadline_s:
            sleep(_POLL_S)
            self.index.refresh()

    def new_window(self) -> WindowNews:
        """A window that is not open yet. Closing it then, or a second time, does no harm."""
        return self.index.follow(next(self._keys))

    def open_window(self, window: WindowNews, needs: Mapping[str, Sequence[Need]]) -> None:
        """Start reading the GPUs with these UUIDs."""
        start_s, sources = now_s(), self.index.sources
        # A buffer keeps what the sampler would miss by hearing of the window late.
        can_wait = all(not own and "buffer" in sources[uuid][:1] for uuid, own in needs.items())
        window.urgent = not (can_wait and start_s < self._opened_s + CROWDED_S)
        self._opened_s = start_s
        self._send({"open": window.key, "needs": needs, "start_s": start_s}, ring=window.urgent)

    def close_window(self, window: WindowNews, end_s: float, settle_s: float) -> None:
        self._send({"close": window.key, "end_s": end_s, "settle_s": settle_s}, ring=window.urgent)

    def read_once(self, needs: Mapping[str, Sequence[Need]]) -> None:
        """Have these GPUs read now, and wait for that."""
        window, time_s = self.new_window(), now_s()
        self._send(
            {"open": window.key, "needs": needs, "start_s": time_s},
            {"close": window.key, "end_s": time_s, "settle_s": time_s},
        )
        self.wait_until_settled(window, time_s)

    def wait_until_settled(self, window: WindowNews, settle_s: float) -> None:
        """Wait for the sampler's last word on a closed window, unless it has died or hangs."""
        self._send({"await": window.key})
        sleep(settle_s - now_s())
        deadline_s = now_s() + (SETTLE_TIMEOUT_S if self._answers else _SECOND_CHANCE_S)
        while True:
            hopeless = now_s() > deadline_s or not (self.alive and self.index.intact)
            self.index.refresh()
            if window.settled or hopeless:
                self._answers = window.settled
                return
            sleep(_POLL_S)

    def _send(self, *commands: Event, ring: bool = True) -> None:
        """Send all the commands or none. A file never blocks us, however long the sampler does."""
        # The first newline ends any line that a full disk cut short.
        line = f"\n{json.dumps(commands)}\n".encode()
        with suppress(OSError), open(self._commands_path, "ab", 0, opener=_open_existing) as file:
            file.write(line)
        if ring:
            self.process.ring()

    def out_of_room(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self.index.directory).free < 1 << 16
        return False

    def spool_bytes(self) -> int:
        with suppress(OSError), os.scandir(self.index.directory) as entries:
            return sum(entry.stat().st_size for entry in entries)
        return 0


def _open_existing(path: str, flags: int) -> int:
    """Open a file but never make it, since the sampler would not see a new one."""
    return os.open(path, flags & ~os.O_CREAT)


def _start(directory: str, commands_path: str, simulate: str) -> Helper:
    arguments = directory, commands_path, str(os.getpid()), simulate
    try:
        os.close(os.open(commands_path, os.O_CREAT | os.O_EXCL, 0o600))
        with launch(f"{__package__}.process", *arguments) as (process, _pipes):
            return process
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)  # which ends a sampler that did start
        raise


def _end(process: Helper, directory: str) -> None:
    # The files go first. Should we be killed halfway, the sampler is still there to finish.
    shutil.rmtree(directory, ignore_errors=True)
    process.kill()
    process.ring_until_ended(_END_TIMEOUT_S)
    shutil.rmtree(directory, ignore_errors=True)  # one that was just starting may have made more
