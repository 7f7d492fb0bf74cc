"""A server in another process: which GPUs it uses, and the work that its metrics page counts."""

import glob
import ipaddress
import os
import threading
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ..devices.selection import GpuChoice
from ..notices import WarningCode
from ..system.clock import now_s
from ..system.processes import ancestry
from ..system.threads import ProcessLock
from .marks import Ids, Marks
from .metrics_page import COUNTED_AT_END, TIMEOUT_S, MetricsPage, Series
from .sampling import Sampling
from .selected_gpus import SelectedGpus, select_gpus

_POLL_S = 0.25
_MOST_WAITING = 0.1
"""Labels wait for the server for at most this share of the time."""
_LISTENING = "0A"
"""A socket's state in /proc/net/tcp."""


class ServerWarning(WarningCode):
    SERVER_ELSEWHERE = (
        "The server {address} is on another host or in a container. The energy is that of this "
        "host's GPUs, which it may not use. Measure on the server's own host."
    )
    SERVER_GPUS_UNKNOWN = (
        "The server {address} was not found among the GPUs' processes at the start, so the GPUs "
        "that are counted may not be the server's. To be sure, choose the GPUs."
    )
    SERVER_UNREAD = (
        "Counts may be missing, since the server {address} could not be read {when}: {problem}."
    )
    SERVER_RESTARTED = "The server {address} restarted or a counter fell, so counts may be wrong."
    SERVER_COUNTS_INSTEAD = (
        "The program's own counts of {unit} were left out, since the server {address} counts them "
        "too. To keep both, give the program's unit another name."
    )
    SERVER_HAS_NO_COUNTERS = (
        "The page of {address} has no counter for {units}. Check the URL's path, or name the "
        "counters after it, as in /metrics#images=images_total."
    )
    SERVER_COUNTS_LATE = "What one more unit costs is unknown, since the server {address} {cause}."


class Server:
    """Counts a server's work for one recording. Its faults become warnings, and never errors."""

    def __init__(self, url: str, marks: Marks, recording_id: str) -> None:
        self._page, self._marks, self._id = MetricsPage(url), marks, recording_id
        self._values: dict[Series, float] | None = None
        """None until it is known where the counters began."""
        self._units: set[str] = set()
        """The units that the page has shown."""
        self._read_s = self._next_label_s = 0.0
        self._reading = ProcessLock()
        self._problem: str | None = None
        """Why the latest read failed, if it did."""
        self._is_down = False
        self._ending, self._ended = threading.Event(), False
        self._thread = threading.Thread(target=self._poll, name="gpuenergy-metrics", daemon=True)

    def select_gpus(self, given: GpuChoice) -> SelectedGpus:
        """Return the GPUs that were given, or else the server's, or else the best guess."""
        listeners: set[int] = set()
        try:
            ours, theirs = self._page.endpoints()
            if _is_this_host(ours, theirs):
                listeners = _listeners(self._page.port)
            else:
                self._warn(ServerWarning.SERVER_ELSEWHERE)
        except OSError as error:
            self._is_down = isinstance(error, ConnectionRefusedError)
        # The client's CUDA_VISIBLE_DEVICES says nothing about the server, so look at every GPU.
        look = Sampling(select_gpus("all"))
        look.close()
        look.wait_until_settled(look.start_s)
        owners = look.status.owners
        present = {pid for seen in owners.values() for pid in seen.present}
        pids = {pid for pid in present if listeners.intersection(ancestry(pid))}
        if given is not None:
            return replace(select_gpus(given), server_pids=pids)
        if pids:
            used = [uuid for uuid, seen in owners.items() if pids.intersection(seen.present)]
            return replace(select_gpus(used), chosen_how="used by the server", server_pids=pids)
        if len(look.gpus.boards) > 1:
            self._warn(ServerWarning.SERVER_GPUS_UNKNOWN)
        if self._is_down:  # the measured program may be about to start it
            return select_gpus()
        busy = [uuid for uuid, seen in owners.items() if seen.others or seen.unmatched]
        return replace(select_gpus(busy or "all"), chosen_how="perhaps used by the server")

    def follow(self) -> None:
        self._marks.fetch_server, self._marks.server_replaces = self.catch_up, self.replaces
        self._thread.start()
        _following.append(self)

    def stop(self) -> None:
        """Read the counters once more. A second call does nothing."""
        self._ending.set()
        if self not in _following:
            return
        self._thread.join(TIMEOUT_S + _POLL_S)
        self._ended = True
        for other in self._readers():  # what they have yet to count up to now, we have too
            other.catch_up()
        _following.remove(self)
        problem = "it answered too late" if self._thread.is_alive() else self._problem
        missing = {unit for unit, _ in self._page.counters} - self._units
        if problem:
            self._warn(ServerWarning.SERVER_UNREAD, when="at the end", problem=problem)
            if not self._is_down:  # it may have worked on, uncounted
                self._marks.timeline = None
        elif missing:
            self._warn(ServerWarning.SERVER_HAS_NO_COUNTERS, units=" or ".join(sorted(missing)))

    def catch_up(self) -> None:
        """Count the work so far, before the label changes, unless that would slow the program."""
        asked_s = now_s()
        if asked_s > self._next_label_s and not (self._problem or self._ending.is_set()):
            self.read()
            self._next_label_s = asked_s + (now_s() - asked_s) / _MOST_WAITING

    def replaces(self, unit: str, also_in: Ids) -> bool:
        """Return whether a count is the program's own, of a unit that the server counts too."""
        if repeats := unit in self._units and self._page.id not in also_in:
            self._warn(ServerWarning.SERVER_COUNTS_INSTEAD, unit=unit)
        return repeats

    def _readers(self) -> list["Server"]:
        """Return all that are following this page, oldest first."""
        return [one for one in _following[:] if one._page.identity == self._page.identity]

    def _poll(self) -> None:
        while not self._ending.wait(_POLL_S):
            self.read()
        self.read()

    def read(self) -> None:
        """Count what the counters have gained. The first call notes where they stand."""
        with self._reading():
            self._read()

    def _read(self) -> None:
        try:
            values = self._page.read()
        except OSError as error:
            self._problem = error.strerror or str(error)
            self._is_down = isinstance(error, ConnectionRefusedError)
            if self._values is None and self._is_down:
                self._values = {}  # it has yet to start, so it has counted nothing
            return
        if self._ended:
            return
        if self._values is None:
            self._values = values
            if self._problem:
                self._warn(ServerWarning.SERVER_UNREAD, when="at the start", problem=self._problem)
                self._marks.timeline = None
        elif fallen := {key[2] for key, old in self._values.items() if values.get(key, old) < old}:
            # Counters with other labels may be those of another engine, which went on running.
            self._values = {key: old for key, old in self._values.items() if key[2] not in fallen}
            self._warn(ServerWarning.SERVER_RESTARTED)
        elif self._problem and self._values:
            self._warn(ServerWarning.SERVER_UNREAD, when="for a while", problem=self._problem)
        self._problem, self._is_down = None, False
        self._count(values, self._values)

    def _count(self, values: dict[Series, float], earlier: dict[Series, float]) -> None:
        """Count what each counter has gained. One that is new began at zero."""
        gains: dict[str, float] = {}
        for series, value in values.items():
            gains[series[0]] = gains.get(series[0], 0.0) + value - earlier.get(series, 0.0)
        if any(gains.values()) and self._marks.timeline is not None:
            at_end = any(name in COUNTED_AT_END for _, name, _ in values)
            if at_end or (earlier and now_s() > self._read_s + TIMEOUT_S):
                cause = "counts a request's tokens at its end" if at_end else "was slow to answer"
                self._warn(ServerWarning.SERVER_COUNTS_LATE, cause=cause)
                self._marks.timeline = None
        # Other recordings of the same page count this work too, and a total must know that.
        earlier_ids = (one._id for one in takewhile(lambda one: one is not self, self._readers()))
        also_in = (self._page.id, *earlier_ids)
        for unit in dict(self._page.counters):
            if unit in gains:
                self._marks.count(gains[unit], unit, also_in)
        self._units.update(gains)
        self._values, self._read_s = earlier | values, now_s()

    def _warn(self, warning: ServerWarning, **details: object) -> None:
        self._marks.notices[warning(address=self._page.address, **details)] = None


_following: list[Server] = []
"""The servers of the open recordings, oldest first."""


def _is_this_host(our_ip: str, their_ip: str) -> bool:
    return our_ip == their_ip or ipaddress.ip_address(their_ip).is_loopback


def _listeners(port: int) -> set[int]:
    """Return the processes that listen on a port. Only root can see those of other users."""
    sockets, pids = set(), set()
    for table in Path("/proc/net").glob("tcp*"):
        for _, address, _, state, *rest in map(str.split, table.read_text().splitlines()):
            if state == _LISTENING and address.endswith(f":{port:04X}"):
                sockets.add(f"socket:[{rest[5]}]")
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.readlink(link) in sockets:
                pids.add(int(link.split("/")[2]))
    return pids
