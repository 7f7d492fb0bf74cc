"""Which GPUs the sampler reads, and until when."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from .. import clock
from ..meters.protocol import Backend, Meter, MeterError, Pace, Reading
from .process_owners import Owners
from .spool import EventLog, SpoolSink

_OWNERS_S, _EARLY_OWNERS_S = 0.5, 0.2
_COUNTER_READS_PER_S, _COUNTER_READS_SAVED = 1.0, 120.0
"""A budget for reads at windows' edges, so that in a flood of windows they stay cheap."""
_EARLY_LOOKS_S = (0.015, 0.05, 0.12)
_ALONE_S = 0.1
_CHECKABLE_S = 0.3
"""Over less than this, the counter's ticks are too coarse to check the samples by."""


@dataclass
class _Window:
    start_s: float
    owners: dict[str, Owners]
    owners_due_s: float = 0.0
    settle_s: float = math.inf
    looks: int = 0

    @property
    def next_look_s(self) -> float:
        """The look at the start still sees the time before the work, so more follow soon."""
        early = self.looks < len(_EARLY_LOOKS_S) and self.settle_s == math.inf
        return self.start_s + _EARLY_LOOKS_S[self.looks] if early else math.inf


class Scheduler:
    """Serves the windows that a client opens and closes. Call `step` at the time it returns."""

    def __init__(self, backend: Backend, directory: str, events: EventLog, root_pid: int) -> None:
        self._events, self._root_pid = events, root_pid
        self._windows: dict[int, _Window] = {}
        self._meters: dict[str, Meter] = {}
        self._sinks: dict[str, SpoolSink] = {}
        self._counter_credit, self._credited_s = _COUNTER_READS_SAVED, clock.now_s()
        self._rested_s = -math.inf
        boards, refused = backend.inventory()
        for board in boards:
            self._sinks[board.uuid] = SpoolSink(directory, board.uuid, events)
            try:
                self._meters[board.uuid] = backend.open_meter(board.uuid, Pace())
            except MeterError as error:
                refused.append(f"GPU {board.index} could not be read. {error}")
        events.write(
            "hello",
            driver_version=backend.version(),
            boards=[asdict(board) for board in boards],
            refused=refused,
            sources={uuid: meter.source for uuid, meter in self._meters.items()},
            stamp_skews_s={uuid: meter.stamp_skew_s for uuid, meter in self._meters.items()},
        )

    def obey(self, command: dict[str, Any]) -> None:
        if "open" in command:
            uuids = [uuid for uuid in command["uuids"] if uuid in self._meters]
            window = _Window(command["start_s"], {uuid: Owners() for uuid in uuids})
            # Only a burst that stands alone can be told from the counter's ticks.
            alone = not self._windows and window.start_s > self._rested_s + _ALONE_S
            self._windows[command["open"]] = window
            self._hurry(window, "status", counter=alone)
        elif closing := self._windows.get(command["close"]):
            closing.settle_s = command["settle_s"]
            closing.owners_due_s = 0.0
            for uuid in closing.owners:
                self._meters[uuid].hurry("status")

    def _hurry(self, window: _Window, *readings: Reading, counter: bool) -> None:
        now_s = clock.now_s()
        earned = (now_s - self._credited_s) * _COUNTER_READS_PER_S
        self._counter_credit = min(self._counter_credit + earned, _COUNTER_READS_SAVED)
        self._credited_s = now_s
        if counter and self._counter_credit >= 1:
            self._counter_credit -= 1
            readings += ("counter",)
        for uuid in window.owners:
            self._meters[uuid].hurry(*readings)

    def step(self) -> float:
        """Do what is due. Infinity means that nothing is being measured."""
        now_s = clock.now_s()
        settling = {key: one for key, one in self._windows.items() if now_s >= one.settle_s}
        for window in settling.values():
            for uuid in window.owners:
                self._meters[uuid].hurry("power")
        for window in self._windows.values():
            if now_s >= window.next_look_s:
                window.looks += 1
                self._hurry(window, "status", counter=False)
        wanted = {uuid for window in self._windows.values() for uuid in window.owners}
        due_s = [
            self._meters[uuid].step(self._sinks[uuid]) for uuid in self._meters if uuid in wanted
        ]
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
                    pids[uuid] = self._meters[uuid].process_ids()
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
        long_enough = window.settle_s - window.start_s > _CHECKABLE_S
        self._hurry(window, counter=long_enough)
        for uuid in window.owners:
            self._meters[uuid].step(self._sinks[uuid])
        del self._windows[key]
        self._rested_s = clock.now_s()
        owners = {
            uuid: {kind: sorted(pids) for kind, pids in vars(seen).items()}
            for uuid, seen in window.owners.items()
        }
        self._events.write("settled", window=key, time_s=clock.now_s(), owners=owners)
