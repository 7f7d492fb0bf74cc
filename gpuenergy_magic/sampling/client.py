"""The measuring process's handle on its sampler. It makes no NVML call."""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from ..clock import now_s, sleep
from ..errors import GpuEnergyError
from ..meters.protocol import Board, Source
from ..spawn import python_command
from .spool import EVENTS

START_TIMEOUT_S = 20.0
SETTLE_TIMEOUT_S = 5.0

Event = dict[str, Any]
Need = Literal["ticks", "scale", "sensor", "limit"]
"""What a window needs of a GPU besides the regular readings:

ticks: the counter, a whole number of ticks apart around its edges.
scale: one more read of the counter, to test it against the samples.
sensor: a second source, and readings until power is at rest, since the sensor is not known.
limit: a look at once, since the power limit has just changed.
"""


class SpoolIndex:
    """What a sampler has announced in its directory so far."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.hello: Event = {}
        self.failure: str | None = None
        self.boards: list[Board] = []
        self.sources: dict[str, list[Source]] = {}
        self.gpu_events: defaultdict[str, list[Event]] = defaultdict(list)
        self.window_events: dict[int, Event] = {}
        self._read_bytes = 0
        self._lock = threading.Lock()

    def refresh(self) -> None:
        with self._lock, suppress(FileNotFoundError):
            with open(os.path.join(self.directory, EVENTS), "rb") as log:
                log.seek(self._read_bytes)
                lines = log.read().split(b"\n")[:-1]
            for line in lines:
                self._take(json.loads(line))
                self._read_bytes += len(line) + 1

    def _take(self, event: Event) -> None:
        if event["kind"] == "hello":
            self.boards = [Board(**board) for board in event["boards"]]
            self.sources = event["sources"]
            self.hello = event
        elif event["kind"] == "failed":
            self.failure = event["message"]
        elif "window" in event:
            self.window_events[event["window"]] = event
        else:
            self.gpu_events[event["uuid"]].append(event)


class Sampler:
    """A running sampler. It ends, and its files go, when this object or this process does."""

    def __init__(self, simulate: str) -> None:
        self.simulate = simulate
        self._keys = itertools.count()
        self._unsent = b""
        self._lock = threading.RLock()
        try:
            self.index = SpoolIndex(directory := tempfile.mkdtemp(prefix="gpuenergy-"))
            self.process = subprocess.Popen(
                python_command(f"{__package__}.process", directory, str(os.getpid()), simulate),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            raise GpuEnergyError(f"The sampler could not start: {error}") from None
        assert self.process.stdin is not None
        self._pipe = self.process.stdin
        os.set_blocking(self._pipe.fileno(), False)
        self.close = weakref.finalize(self, _end, self.process, directory, os.getpid())

    @property
    def alive(self) -> bool:
        return self.process.poll() is None and os.path.isdir(self.index.directory)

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
                    f"The sampler ended at its start, with status {self.process.returncode}. Check "
                    f"that `gpuenergy devices` works and that {tempfile.gettempdir()} has room."
                )
            if now_s() > deadline_s:
                raise GpuEnergyError(
                    f"The NVIDIA driver did not answer in {START_TIMEOUT_S:g} s. Try `nvidia-smi`."
                )
            sleep(0.002)

    def wake(self) -> None:
        """Have it open the driver again after a rest, so that no window has to wait for that."""
        self.index.refresh()
        if self.index.hello["resting"]:
            self._send({"wake": True})
        deadline_s = now_s() + SETTLE_TIMEOUT_S
        while self.index.hello["resting"] and self.alive and now_s() < deadline_s:
            sleep(0.002)
            self.index.refresh()

    def open_window(self, needs: Mapping[str, Sequence[Need]]) -> int:
        """Start reading the GPUs with these UUIDs, and return the window's key."""
        key = next(self._keys)
        self._send({"open": key, "needs": needs, "start_s": now_s()})
        return key

    def close_window(self, key: int, end_s: float, settle_s: float) -> None:
        self._send({"close": key, "end_s": end_s, "settle_s": settle_s})

    def wait_until_settled(self, key: int, settle_s: float) -> Event | None:
        """The sampler's last word on a closed window, or None if it died or hangs."""
        self._send({"await": key})
        sleep(settle_s - now_s())
        deadline_s = now_s() + SETTLE_TIMEOUT_S
        while True:
            hopeless = not self.alive or now_s() > deadline_s
            self._send(None)
            self.index.refresh()
            event = self.index.window_events.get(key)
            if event is not None and event["kind"] == "settled":
                return event
            if hopeless:
                return None
            sleep(0.002)

    def _send(self, command: Event | None) -> None:
        """Never blocks: what a stalled sampler does not take waits here for the next call."""
        with self._lock:
            if command is not None:
                self._unsent += json.dumps(command).encode() + b"\n"
            try:
                if self._unsent:
                    self._unsent = self._unsent[self._pipe.write(self._unsent) or 0 :]
            except (OSError, ValueError):
                self._unsent = b""

    def out_of_room(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self.index.directory).free < 1 << 16
        return False

    def spool_bytes(self) -> int:
        with suppress(OSError), os.scandir(self.index.directory) as entries:
            return sum(entry.stat().st_size for entry in entries)
        return 0


def _end(process: "subprocess.Popen[bytes]", directory: str, owner_pid: int) -> None:
    if process.stdin is not None:
        process.stdin.close()
    if os.getpid() != owner_pid:  # a fork's copy of the object
        return
    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(1.0)
    shutil.rmtree(directory, ignore_errors=True)
