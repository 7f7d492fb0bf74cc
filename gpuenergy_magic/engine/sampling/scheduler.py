"""Which GPUs the sampler reads, and until when."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from ..devices import list_boards
from ..nvml import Driver, NvmlError
from .owners import Owners
from .reader import BoardReader, Pace
from .spool import EventLog, SpoolSink

_OWNERS_S, _EARLY_OWNERS_S = 0.5, 0.2
_COUNTER_READS_PER_S, _COUNTER_READS_SAVED = 1.0, 120.0
"""A budget for reads at windows' edges, so that in a flood of windows they stay cheap."""
_EARLY_LOOKS_S = (0.015, 0.05, 0.12)
_BURST_W, _ALONE_S = 10.0, 0.1
_CHECKABLE_S = 0.3
"""Over less than this, the counter's ticks are too coarse to check the samples by."""


@dataclass
class _Window:
    start_s: float
    owners: dict[str, Owners]
    owners_due_s: float = 0.0
    settle_s: float = math.inf
    ticks_s: float | None = None
    """When the counter will hold the whole of a short burst, if that is worth waiting for."""
    looks: int = 0
    counted: bool = False
    burst: bool = False

    @property
    def next_look_s(self) -> float:
        """The look at the start still sees the time before the work, so more follow soon."""
        early = self.looks < len(_EARLY_LOOKS_S) and self.settle_s == math.inf
        return self.start_s + _EARLY_LOOKS_S[self.looks] if early else math.inf


class Scheduler:
    """Serves the windows that a client opens and closes. Call `step` at the time it returns."""

    def __init__(self, driver: Driver, directory: str, events: EventLog, root_pid: int) -> None:
        self._clock, self._events, self._root_pid = driver.clock, events, root_pid
        self._windows: dict[int, _Window] = {}
        self._readers: dict[str, BoardReader] = {}
        self._sinks: dict[str, SpoolSink] = {}
        self._counter_credit, self._credited_s = _COUNTER_READS_SAVED, self._clock.now_s()
        self._rested_s = -math.inf
        boards, refused = list_boards(driver)
        for board in boards:
            sink = self._sinks[board.uuid] = SpoolSink(directory, board.uuid, events)
            try:
                self._readers[board.uuid] = BoardReader(driver, board.uuid, sink, Pace())
            except NvmlError as error:
                refused.append(f"GPU {board.index} could not be read. {error}")
        events.write(
            "hello",
            driver_version=driver.version(),
            boards=[asdict(board) for board in boards],
            refused=refused,
            sources={uuid: reader.source for uuid, reader in self._readers.items()},
            stamp_skews_s={uuid: reader.stamp_skew_s for uuid, reader in self._readers.items()},
        )

    def obey(self, command: dict[str, Any]) -> None:
        if "open" in command:
            uuids = [uuid for uuid in command["uuids"] if uuid in self._readers]
            window = _Window(command["start_s"], {uuid: Owners() for uuid in uuids})
            # Only a burst that stands alone can be told from the counter's ticks.
            window.counted = not self._windows and window.start_s > self._rested_s + _ALONE_S
            self._windows[command["open"]] = window
            self._hurry(window, "status", counter=window.counted)
        elif closing := self._windows.get(command["close"]):
            closing.settle_s = command["settle_s"]
            closing.ticks_s = command["ticks_s"] if closing.counted else None
            closing.owners_due_s = 0.0
            for uuid in closing.owners:
                self._readers[uuid].hurry("status")

    def _hurry(self, window: _Window, *readings: str, counter: bool) -> None:
        now_s = self._clock.now_s()
        earned = (now_s - self._credited_s) * _COUNTER_READS_PER_S
        self._counter_credit = min(self._counter_credit + earned, _COUNTER_READS_SAVED)
        self._credited_s = now_s
        if counter and self._counter_credit >= 1:
            self._counter_credit -= 1
            readings += ("counter",)
        for uuid in window.owners:
            self._readers[uuid].hurry(*readings)

    def step(self) -> float:
        """Do what is due. Infinity means that nothing is being measured."""
        now_s = self._clock.now_s()
        settling = {key: one for key, one in self._windows.items() if now_s >= one.settle_s}
        for window in settling.values():
            for uuid in window.owners:
                self._readers[uuid].hurry("power")
        for window in self._windows.values():
            if now_s >= window.next_look_s:
                window.looks += 1
                self._hurry(window, "status", counter=False)
        wanted = {uuid for window in self._windows.values() for uuid in window.owners}
        due_s = [self._readers[uuid].step() for uuid in self._readers if uuid in wanted]
        self._watch_owners(now_s)
        for key, window in settling.items():
            self._settle(key, window)
        due_s += [
            min(one.settle_s, one.owners_due_s, one.next_look_s) for one in self._windows.values()
        ]
        return min(due_s) if self._windows else math.inf

    def _watch_owners(self, now_s: float) -> None:
        pids: dict[str, list[int]] = {}
        for key, window in self._windows.items():
            if now_s < window.owners_due_s:
                continue
            known = [uuid for uuid, owners in window.owners.items() if owners.ours]
            for uuid, owners in window.owners.items():
                if uuid not in pids:
                    pids[uuid] = []
                    with suppress(NvmlError):  # the reader reports a lost GPU
                        device = self._readers[uuid].device
                        pids[uuid] = (device and device.process_ids()) or []
                owners.note(pids[uuid], self._root_pid)
            ours = [uuid for uuid, owners in window.owners.items() if owners.ours]
            if ours != known:
                self._events.write("ours", window=key, uuids=ours)
            # Look often at first, or a short-lived child would come and go unseen.
            early = not ours and now_s < window.start_s + 5
            window.owners_due_s = now_s + (_EARLY_OWNERS_S if early else _OWNERS_S)
            if window.settle_s < math.inf:
                window.owners_due_s = math.inf

    def _settle(self, key: int, window: _Window) -> None:
        if window.ticks_s is not None and any(map(self._saw_burst, window.owners)):
            window.settle_s, window.ticks_s, window.burst = window.ticks_s, None, True
            return
        long_enough = window.settle_s - window.start_s > _CHECKABLE_S
        self._hurry(window, counter=window.burst or long_enough)
        for uuid in window.owners:
            self._readers[uuid].step()
        del self._windows[key]
        self._rested_s = self._clock.now_s()
        owners = {
            uuid: {kind: sorted(pids) for kind, pids in vars(seen).items()}
            for uuid, seen in window.owners.items()
        }
        self._events.write("settled", window=key, time_s=self._clock.now_s(), owners=owners)

    def _saw_burst(self, uuid: str) -> bool:
        powers_w = [power_w for _, power_w in self._sinks[uuid].recent[-10:]]
        return bool(powers_w) and max(powers_w) - min(powers_w) > _BURST_W
