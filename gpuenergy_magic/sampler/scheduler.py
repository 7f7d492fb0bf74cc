"""Which devices the sampler reads, and until when."""

import math
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from ..devices.device import Backend
from ..devices.meter import GuardedMeter, Meter
from ..devices.protocol import COUNTER_LAG_S, COUNTER_TICK_S, SLOWEST_REFRESH_S, MeterError, Pace
from ..devices.rapl import CpuMeter
from ..system import clock
from .messages import Await, Close, Command, Hello, Incident, Needs, Open, Owners, Seen, Wake
from .spool import CROWDED_S, CpuSpoolSink, Spool, SpoolSink

_COUNTER_READS_PER_S = 3.0
"""The budget for reads at windows' starts and ends. Each costs 3.5 ms, so this is 1% of a core."""
_COUNTER_READS_SAVED = 30.0
"""The most that an unused budget grows to."""
_FRESH_COUNT_S = 0.12
"""A read of the counter that is this recent serves the next window too."""
_FLAT_S = 0.15
_FLAT_SHARE = 0.02
"""At rest, the last `_FLAT_S` of readings move by less than this share of the recent range."""
_NEAR_SHARE = 0.05
"""At rest, the last reading is within this share of that range from the lowest."""
_NOISE_W = 2.0
_WORK_SHARE = 0.25
_WORK_W = 15.0
"""A rise by more than this and `_WORK_SHARE` shows work. An idle card's noise is a few watts."""
_BEFORE_RISE_S = 0.05
_WORK_PCT = 20.0
"""This much utilisation shows work too. A desktop causes less."""
_UTILIZATION_LAG_S = 1.2
"""Utilisation is a mean over up to a second."""


class _SampledGpu:
    """One GPU's meter and files, and the extra reads that windows ask for."""

    def __init__(self, guard: GuardedMeter, sink: SpoolSink) -> None:
        self.guard, self.meter, self.sink = guard, guard.meter, sink
        self._budget, self._budget_s = _COUNTER_READS_SAVED, clock.now_s()
        self._pids: tuple[float, list[int] | None] = (-math.inf, None)
        self.occupied_s = -math.inf
        """When a process was last listed on it."""

    def step(self) -> float:
        self.sink.best = self.meter.source
        return self.guard.step(self.sink)

    def hurry_status(self, unless_within_s: float = 0.0) -> None:
        """Have the next step read the status, unless one has just done so."""
        if clock.now_s() >= self.sink.status_s + unless_within_s:
            self.meter.hurry("status")

    def hurry_counter(self) -> None:
        """Have the next step read the counter, if that is needed and the budget allows."""
        if clock.now_s() > self.sink.counter_s + _FRESH_COUNT_S and self._take_from_budget():
            self.meter.hurry("counter")

    def plan_counter_reads(self, time_s: float, reads: int) -> float:
        """Plan reads a tick apart, as far as the budget allows, and return when the last is."""
        last_s = -math.inf
        for _ in range(reads):
            if self._take_from_budget():
                last_s = self.meter.plan_counter(max(time_s, last_s + COUNTER_TICK_S / 2))
        return last_s

    def _take_from_budget(self) -> bool:
        earlier_s, self._budget_s = self._budget_s, clock.now_s()
        earned = (self._budget_s - earlier_s) * _COUNTER_READS_PER_S
        self._budget = min(self._budget + earned, _COUNTER_READS_SAVED)
        if self._budget < 1:
            return False
        self._budget -= 1
        return True

    @property
    def listed_pids(self) -> list[int] | None:
        """The processes on the GPU at the latest look."""
        return self._pids[1]

    def process_ids(self, oldest_s: float) -> list[int] | None:
        """Return the GPU's processes, listed at `oldest_s` or later. None if it does not say."""
        if self._pids[0] < oldest_s or self._pids[1] is None:
            self._pids = (clock.now_s(), self.guard.process_ids())
            if self._pids[1]:
                self.occupied_s = clock.now_s()
        return self._pids[1]

    def worked(self, start_s: float, end_s: float) -> bool:
        """Whether the latest readings show that the GPU did work between two times."""
        sink, lowest_w = self.sink, math.inf
        status_is_inside = start_s + _UTILIZATION_LAG_S < sink.status_s < end_s
        if status_is_inside and sink.utilization_pct > _WORK_PCT:
            return True
        for time_s, watts in sink.recent:
            if start_s - _BEFORE_RISE_S <= time_s <= end_s:
                if time_s > start_s and watts > lowest_w + max(_WORK_SHARE * lowest_w, _WORK_W):
                    return True
                lowest_w = min(lowest_w, watts)
        return False

    @property
    def refresh_s(self) -> float:
        """How long the best source has lately kept a value, up to the longest known period."""
        *_, earlier_s, later_s = self.sink.changed_s
        if earlier_s == -math.inf:
            return SLOWEST_REFRESH_S
        return min(later_s - earlier_s, SLOWEST_REFRESH_S)

    def is_refreshed(self, start_s: float, after_s: float) -> bool:
        """Whether the best source has a value from `after_s` or later, and has shown its period.

        A value that outlasts the longest known period was refreshed without changing.
        """
        if self.guard.stuck or not self.sink.recent:
            return True
        if clock.now_s() < self.meter.stand_ins_end_s(start_s, after_s):
            return False
        oldest_s, *_, latest_s = self.sink.changed_s
        overdue = clock.now_s() > max(latest_s, after_s) + SLOWEST_REFRESH_S + 2 * Pace.poll_s
        return overdue or (latest_s >= after_s and oldest_s > -math.inf)

    def at_rest(self) -> bool:
        """Whether the readings have come back down and stopped moving."""
        recent = self.sink.recent
        if not recent:
            return True
        lowest_w, highest_w = min(w for _, w in recent), max(w for _, w in recent)
        last_w = [watts for time_s, watts in recent if time_s >= recent[-1][0] - _FLAT_S]
        flat = max(last_w) - min(last_w) < _FLAT_SHARE * (highest_w - lowest_w) + _NOISE_W
        return flat and last_w[-1] < lowest_w + _NEAR_SHARE * (highest_w - lowest_w) + _NOISE_W


_OWNERS_S = 0.4
"""How often each GPU's processes are listed."""
_SEARCH_S = 0.1
"""How often they are listed on each of several GPUs, until this program is seen on that GPU.
A process that makes a CUDA context and exits at once was listed for 0.13 s or more on an H100."""
_SAME_TIME_S = 1e-6
_EARLY_LOOKS_S = (0.015, 0.05, 0.12)
"""The status at a window's start still shows the time before the work, so more reads follow."""
_FIRST_CHECK_S = 0.3
"""Over less than this, the counter's ticks are too coarse to check the samples by."""
_UTILIZATION_S = 0.21
"""Utilisation shows a window's last work after this long."""
_SECOND_SOURCE_S = 3.0
"""A second source of power helps short windows only, so it is polled for no longer than this."""
_LONGEST_SETTLE_S, _SETTLE_AGAIN_S = 1.3, 0.1
"""No card is known to average for more than a second."""
_REST_AFTER_S = 15.0
"""An open driver is reported to keep a laptop's GPU awake, so it is closed after this long."""
_FIRST_POWER_S = 0.6
"""A GPU that has just been woken may have no reading of power for a moment."""
_READ_ALL_FOR_S = 10.0
"""After this long, a window that has found its GPUs stops reading those of other programs."""


@dataclass
class _Window:
    start_s: float
    needs: Needs
    chosen: bool
    crowded: bool
    owners: dict[str, Owners]
    """For each GPU that has listed its processes."""
    paused: frozenset[str] = frozenset()
    """The GPUs that it does not read for now. Only their lists of processes are looked at."""
    owners_due_s: float = 0.0
    listed_at_end: bool = False
    """Its GPUs are known and it has ended, so a process that comes later is not its own."""
    looks: int = 0
    end_s: float = math.inf
    settle_s: float = math.inf
    shown_s: float | None = None
    awaited: bool = False
    """The program is waiting for its last readings, so they are taken at once."""

    @property
    def can_wait(self) -> bool:
        """Whether the next regular read is soon enough for its last readings."""
        return self.crowded and not self.awaited

    @property
    def read_uuids(self) -> list[str]:
        """The UUIDs of the GPUs that it reads now."""
        return [uuid for uuid in self.needs if uuid not in self.paused]

    def listing_interval_s(self, uuid: str) -> float:
        """Return how often it needs a list of a GPU's processes."""
        found = len(self.needs) == 1 or self.owners.get(uuid, Owners()).ours
        return _OWNERS_S if found else _SEARCH_S

    def oldest_list_s(self, uuid: str, now_s: float) -> float:
        """Return the time from which a list of a GPU's processes is recent enough."""
        if self.end_s < math.inf:  # an older list would miss a GPU that was first used just now
            return self.end_s
        interval_s = self.listing_interval_s(uuid)
        regular_s = clock.next_multiple_s(now_s, interval_s) - interval_s - _SAME_TIME_S
        return regular_s if self.crowded else max(regular_s, self.start_s)

    @property
    def next_look_s(self) -> float:
        early = self.looks < len(_EARLY_LOOKS_S) and self.end_s == math.inf and not self.crowded
        return self.start_s + _EARLY_LOOKS_S[self.looks] if early else math.inf

    @property
    def due_s(self) -> float:
        settle_s = math.inf if self.can_wait else self.settle_s
        return min(settle_s, self.owners_due_s, self.next_look_s)


class Scheduler:
    """Serves the windows that a client opens and closes. Call `step` at the time it returns."""

    def __init__(self, backend: Backend, cpus: CpuMeter, spool: Spool, root_pid: int) -> None:
        self._backend, self._spool, self._root_pid = backend, spool, root_pid
        self._windows: dict[int, _Window] = {}
        self._opened_s = -math.inf
        """When the last window opened."""
        self._lone_s = -math.inf
        """When the last window that was not crowded opened."""
        self._rest_s = math.inf
        """When to close the driver if nothing is measured until then. Infinite once it is."""
        boards, refused = backend.inventory()
        self._gpus = {
            board.uuid: _SampledGpu(
                GuardedMeter(Meter(backend, board.uuid, Pace()), alone=len(boards) == 1),
                SpoolSink(spool, board.uuid),
            )
            for board in boards
        }
        self._cpus, self._cpu_sink = cpus, CpuSpoolSink(spool, cpus.zones)
        self._hello = Hello(backend.version(), boards, refused, cpus.zones, cpus.problem)
        self._announced: list[tuple[str, ...]] = []
        """The sources of each GPU, as the last hello gave them."""
        self._wake(_FIRST_POWER_S)

    def _wake(self, wait_for_power_s: float = 0.0) -> None:
        """Open the driver and each GPU, and say so."""
        with suppress(MeterError):  # each GPU's first step will report it
            self._backend.open()
        until_s, waiting = clock.now_s() + wait_for_power_s, list(self._gpus.values())
        while waiting:
            for gpu in waiting:
                gpu.guard.connect()
            for gpu in waiting:
                gpu.guard.wait()
            waiting = [gpu for gpu in waiting if not gpu.meter.sources and clock.now_s() < until_s]
            if waiting:
                clock.sleep(Pace.poll_s)
        self._rest_s = clock.now_s() + _REST_AFTER_S
        self._announce()

    def _announce(self) -> None:
        """Announce the devices and their present sources."""
        meters = {uuid: gpu.meter for uuid, gpu in self._gpus.items()}
        self._announced = [meter.sources for meter in meters.values()]
        hello = replace(
            self._hello,
            sources={uuid: list(meter.sources) for uuid, meter in meters.items()},
            stamp_skews_s={uuid: meter.stamp_skew_s for uuid, meter in meters.items()},
            resting=self._rest_s == math.inf,
        )
        self._spool.announce(hello)

    def obey(self, command: Command) -> None:
        if self._rest_s == math.inf and isinstance(command, Wake | Open):
            self._wake()
        if isinstance(command, Open | Close):
            self._cpus.hurry()
        match command:
            case Open(window=key) if key not in self._windows:
                self._open(command)
            case Close(window=key) if key in self._windows:
                self._close(self._windows[key], command)
            case Await(window=key) if key in self._windows:
                self._windows[key].awaited = True
            case Incident():
                self._spool.announce(command)

    def _open(self, command: Open) -> None:
        start_s = command.start_s
        needs = {uuid: own for uuid, own in command.needs.items() if uuid in self._gpus}
        crowded = start_s < self._opened_s + CROWDED_S
        if not crowded:
            self._lone_s = start_s
        for uuid, own in needs.items():
            gpu = self._gpus[uuid]
            can_wait = crowded and "limit" not in own
            gpu.hurry_status(unless_within_s=Pace.status_s if can_wait else 0.0)
            if "ticks" in own and not crowded:
                gpu.hurry_counter()
            elif not any(uuid in other.needs for other in self._windows.values()):
                # A read while power rises makes the driver stamp its samples late.
                gpu.meter.postpone_counter(start_s + _FIRST_CHECK_S)
            if "probe" in own:
                gpu.meter.probe_counter(1)
            if "poll" in own:
                gpu.meter.poll_until(math.inf)
            elif "sensor" in own and start_s < self._lone_s + CROWDED_S:
                gpu.meter.poll_until(start_s + _SECOND_SOURCE_S)
            elif "sensor" in own:
                gpu.meter.poll_until(start_s)
        chosen = command.chosen or len(needs) == 1
        self._windows[command.window] = _Window(start_s, needs, chosen, crowded, command.owners)
        self._opened_s = self._spool.open_edges_s[command.window] = start_s

    def _close(self, window: _Window, command: Close) -> None:
        window.end_s = end_s = command.end_s
        window.settle_s, window.shown_s = command.settle_s, command.shown_s
        window.owners_due_s = 0.0
        # A flood of brief windows gets no reads of the counter. A window just after a lone one is
        # not in a flood yet, since it shares the read at that window's start.
        brief = window.start_s > end_s - CROWDED_S
        in_flood = brief and window.start_s >= self._lone_s + CROWDED_S
        for uuid, needs in window.needs.items():
            gpu = self._gpus[uuid]
            gpu.hurry_status(unless_within_s=Pace.status_s if window.crowded else 0.0)
            if "ticks" in needs and not in_flood:
                read_s = gpu.plan_counter_reads(end_s + COUNTER_TICK_S + COUNTER_LAG_S, 1)
                if "scale" in needs:  # two more reads, once the readings show the GPU at rest
                    rest_s = (window.shown_s or end_s) + gpu.refresh_s + COUNTER_TICK_S / 2
                    rest_s = max(rest_s, read_s + COUNTER_TICK_S / 2)
                    read_s = max(read_s, gpu.plan_counter_reads(rest_s, 2))
                window.settle_s = max(window.settle_s, read_s, end_s + _UTILIZATION_S)

    def step(self) -> float:
        """Do what is due. Infinity means that there is nothing to do until the next command."""
        now_s = clock.now_s()
        if not self._windows:
            if now_s >= self._rest_s:
                self._backend.close()
                self._rest_s = math.inf
                self._announce()
            return self._next_without_windows_s(now_s)
        self._rest_s = now_s + _REST_AFTER_S
        settling = {key: one for key, one in self._windows.items() if now_s >= one.settle_s}
        for window in self._windows.values():
            if now_s >= window.next_look_s:
                window.looks += 1
                for uuid in window.needs:
                    self._gpus[uuid].hurry_status()
        for window in settling.values():
            if not window.can_wait:
                self._hurry_last_reads(window)
        wanted = {uuid for window in self._windows.values() for uuid in window.read_uuids}
        # The CPUs come first, since a GPU may take many milliseconds to answer.
        due_s = [self._cpus.step(self._cpu_sink)]
        due_s += [gpu.step() for uuid, gpu in self._gpus.items() if uuid in wanted]
        if [gpu.meter.sources for gpu in self._gpus.values()] != self._announced:
            self._announce()
        listed_pids = [gpu.listed_pids for gpu in self._gpus.values()]
        for key, window in self._windows.items():
            if now_s >= window.owners_due_s or key in settling:
                self._update_owners(key, window, now_s)
        # A process that one window has seen may be gone before another window's next look.
        if listed_pids != [gpu.listed_pids for gpu in self._gpus.values()]:
            for key, window in self._windows.items():
                if window.end_s == math.inf:
                    self._update_owners(key, window, now_s)
        if any(not wanted.issuperset(window.read_uuids) for window in self._windows.values()):
            return now_s  # a paused GPU has been taken up, and is read before anything settles
        for key, window in settling.items():
            self._settle(key, window, now_s)
        due_s += [window.due_s for window in self._windows.values()]
        return min(due_s) if self._windows else self._next_without_windows_s(now_s)

    def _next_without_windows_s(self, now_s: float) -> float:
        """Return when to step next. A crowded window would not wake us, so one check is due."""
        look_s = self._opened_s + 2 * CROWDED_S
        return look_s if now_s < look_s else self._rest_s

    def _hurry_last_reads(self, window: _Window) -> None:
        self._cpus.hurry()
        for uuid, needs in window.needs.items():
            gpu = self._gpus[uuid]
            gpu.meter.hurry("power")
            if "ticks" in needs:
                gpu.hurry_status()  # utilisation has caught up with the window by now
            elif window.end_s > window.start_s + _FIRST_CHECK_S:
                gpu.hurry_counter()

    def _update_owners(self, key: int, window: _Window, now_s: float) -> None:
        """Note who uses a window's GPUs, pause the GPUs of others, and plan the next look."""
        owners = dict(window.owners)
        for uuid in window.needs:
            gpu, seen = self._gpus[uuid], owners.get(uuid, Owners())
            if window.listed_at_end and uuid in owners:
                pids: list[int] | None = list(seen.present)
            else:
                pids = gpu.process_ids(window.oldest_list_s(uuid, now_s))
            # A process that was listed may have worked on until the next look.
            vacant_s = max(window.start_s, gpu.occupied_s + _SEARCH_S + _UTILIZATION_S)
            unclaimed = not (window.chosen or pids or seen.ours or seen.unexplained)
            unexplained = unclaimed and gpu.worked(vacant_s, window.end_s + COUNTER_LAG_S)
            if unexplained:  # the list may be older than the work
                unexplained = not (pids := gpu.process_ids(now_s))
            if pids is not None or unexplained:
                owners[uuid] = seen.after_look(pids or [], self._root_pid, unexplained)
        if owners != window.owners:
            window.owners = owners
            self._spool.announce(Seen(key, owners))
        ours = any(seen.ours for seen in owners.values())
        if ours and not window.chosen and now_s > window.start_s + _READ_ALL_FOR_S:
            window.paused = frozenset(uuid for uuid in owners if self._can_pause(uuid, window))
        interval_s = min(map(window.listing_interval_s, window.needs), default=_OWNERS_S)
        window.owners_due_s = clock.next_multiple_s(now_s, interval_s)
        if window.end_s < math.inf:
            window.owners_due_s, window.listed_at_end = math.inf, ours

    def _can_pause(self, uuid: str, window: _Window) -> bool:
        """Whether only other programs use a GPU, and its counter could make up for a pause."""
        seen = window.owners[uuid]
        counted = self._gpus[uuid].sink.counter_s > window.start_s
        return counted and bool(seen.present) and not (seen.ours or seen.unexplained)

    def _settle(self, key: int, window: _Window, now_s: float) -> None:
        """Announce that a closed window has all its readings, or put that off if it has not."""
        gpus = {uuid: self._gpus[uuid] for uuid in window.read_uuids}
        if window.can_wait and any(gpu.sink.newest_s < window.settle_s for gpu in gpus.values()):
            window.awaited = now_s > window.settle_s + Pace.drain_s
            return
        if window.shown_s and not all(
            gpu.is_refreshed(window.start_s, window.shown_s) for gpu in gpus.values()
        ):
            window.settle_s = now_s + Pace.poll_s
            return
        unknown = (gpu for uuid, gpu in gpus.items() if "sensor" in window.needs[uuid])
        moving = now_s < window.end_s + _LONGEST_SETTLE_S and not all(g.at_rest() for g in unknown)
        if moving or any(gpu.guard.behind for gpu in gpus.values()):
            window.settle_s = now_s + _SETTLE_AGAIN_S
            return
        self._spool.closed_edges_s += (window.start_s, window.end_s)
        del self._windows[key], self._spool.open_edges_s[key]
        self._spool.announce(Seen(key, window.owners, settled_s=clock.now_s()))
