"""One window of live measurement: its start, labels and end. Figures are worked out later."""

import logging
import math
import os
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from . import marks
from .clock import now_s
from .devices import Board, GpuChoice, parse_choice, select_boards
from .errors import GpuEnergyError
from .limits.hold import Hold, checked_watts
from .limits.journal import Found, Journal, left_over
from .profiles import choose_profile, installed_rules, user_profile_directory
from .sampling.client import Sampler
from .sampling.shared import shared_sampler
from .sensor import SHORT_BURST_S, SensorProfile
from .sync import wait_for_gpu

if TYPE_CHECKING:
    from .result import Result

_open: tuple["Recording", ...] = ()
"""Replaced whole, never changed, so that `label` needs no lock."""
_open_lock = threading.Lock()


class Recording:
    """With no usable GPU it still runs: `failure` says why, and the energy is unknown."""

    def __init__(
        self,
        gpus: GpuChoice = None,
        *,
        label: str = "",
        sync: bool = True,
        power_limit_w: float | None = None,
    ) -> None:
        self.label = _encodable(str(label))
        self.power_limit_w = None if power_limit_w is None else checked_watts(power_limit_w)
        self.counts: list[float] = []
        self.count_unit = ""
        self.choice = parse_choice(gpus)
        self.sync = sync
        self.failure: str | None = None
        self.sampler: Sampler | None = None
        self.boards: list[Board] = []
        self.profiles: dict[str, SensorProfile] = {}
        self.warnings: list[str] = []
        self.labels: list[tuple[float, str]] = []
        self.key = -1
        self.start_s: float | None = None
        self.end_s: float | None = None
        self.started_wall_s = 0.0
        self.settle_s = 0.0
        self.pid = os.getpid()
        self._hold: Hold | None = None
        self._journalled: list[Found] = []
        self._result: Result | None = None
        self._lock = threading.RLock()

    def prepare(self) -> None:
        """Find the GPUs. Raises only for a choice of GPUs that this host cannot meet."""
        if self.sampler is not None or self.failure is not None:
            return
        try:
            sampler = shared_sampler()
        except GpuEnergyError as error:
            self.failure = str(error)
            return
        index = sampler.index
        if not index.boards:
            self.failure = " ".join(index.hello["refused"]) or "The NVIDIA driver lists no GPU."
            return
        self.boards = select_boards(index.boards, self.choice, os.environ)
        if not self.boards:
            self.failure = (
                f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}, which shows "
                'no GPU. Choose "all" GPUs to measure the host\'s anyway.'
            )
            return
        rules, self.warnings = installed_rules(user_profile_directory())
        self.warnings += index.hello["refused"]
        self.profiles = {
            board.uuid: choose_profile(board.name, source, index.hello["driver_version"], rules)
            for board in self.boards
            if (source := index.sources.get(board.uuid))
        }
        self.sampler = sampler

    def start(self) -> None:
        global _open
        with self._lock:
            if self.start_s is not None:
                raise GpuEnergyError("This measurement has been started already. Make a new one.")
            self.prepare()
            if self.sampler is not None and self.sync:
                wait_for_gpu()
            try:
                if self.power_limit_w is not None:
                    self._hold_limit(self.power_limit_w)
                elif self.sampler is not None:
                    self._journalled = Journal(self.sampler.simulate).read()
                self.started_wall_s, self.start_s = time.time(), now_s()
                if self.sampler is not None:
                    self.key = self.sampler.open_window([board.uuid for board in self.boards])
            except BaseException:
                self._release_limit()
                raise
            with _open_lock:
                _open += (self,)

    def _hold_limit(self, limit_w: float) -> None:
        if self.sampler is None:
            raise GpuEnergyError(f"A power limit of {limit_w:g} W cannot be set. {self.failure}")
        self._hold = Hold(self.sampler.simulate, {board.uuid: limit_w for board in self.boards})
        self.warnings += self._hold.notes
        self._show_limit_to(self.sampler)

    def _release_limit(self) -> None:
        if self._hold is not None:
            hold, self._hold = self._hold, None
            for problem in hold.release():
                self.warnings.append(problem)
                logging.getLogger("gpuenergy").warning("gpuenergy: %s", problem)
            if self.sampler is not None:
                self._show_limit_to(self.sampler)

    def _show_limit_to(self, sampler: Sampler) -> None:
        """Have the sampler look now, or it would date our change within the next window."""
        key = sampler.open_window([board.uuid for board in self.boards])
        sampler.close_window(key, now_s())
        sampler.wait_until_settled(key, 0.0)
        sampler.index.window_events.pop(key, None)

    def stop(self, end_s: float | None = None) -> None:
        """End the window, now or at a moment just past. A second call does nothing."""
        with self._lock:
            if self.start_s is None:
                raise GpuEnergyError("This measurement has not been started.")
            if self.end_s is not None:
                return
            try:
                if self.sampler is not None and self.sync and end_s is None:
                    wait_for_gpu()
            finally:  # an interrupt during the wait must not leave the window open
                self._close(self.start_s, now_s() if end_s is None else max(end_s, self.start_s))

    def _close(self, start_s: float, end_s: float) -> None:
        global _open
        self.end_s = end_s
        with _open_lock:
            _open = tuple(other for other in _open if other is not self)
        if self.sampler is None or os.getpid() != self.pid:
            return
        profiles = self.profiles.values()
        self.settle_s = end_s + max((profile.settle_s for profile in profiles), default=0.0)
        ticks_s = [p.memory_s + p.counter_tick_s + 0.005 for p in profiles if p.counter_tick_s]
        short = ticks_s and end_s - start_s <= SHORT_BURST_S and len(self.labels) < 2
        self.sampler.close_window(self.key, self.settle_s, end_s + max(ticks_s) if short else None)
        self._release_limit()

    def add_count(self, amount: float, unit: str) -> None:
        """A count that cannot be used becomes a warning, since it must not stop the work."""
        if not 0 <= amount < math.inf:
            problem = "A count of work was left out, since it is not a number of 0 or more."
        elif self.counts and unit != self.count_unit:
            problem = other_unit(unit, self.count_unit)
        else:
            self.count_unit = unit
            self.counts.append(float(amount))
            return
        if problem not in self.warnings:
            self.warnings.append(problem)

    def result(self) -> "Result":
        """Wait for the sensor to settle, and work the figures out once."""
        with self._lock:
            if self._result is None:
                if self.end_s is None:
                    state = "has not been started" if self.start_s is None else "is still running"
                    raise GpuEnergyError(f"This measurement {state}. Read it after it has stopped.")
                from .settle import settle

                self.labels = [(time_s, _encodable(text)) for time_s, text in self.labels]
                self._result = self._with_left_over_limits(settle(self))
                self.sampler, self.labels = None, []
            return self._result

    def _with_left_over_limits(self, result: "Result") -> "Result":
        notes = [
            left.describe()
            for gpu in result.gpus
            if (left := left_over(self._journalled, gpu.uuid, gpu.power_limit_w.requested_start))
        ]
        return replace(result, warnings=notes + result.warnings) if notes else result


def other_unit(unit: str, counted: str) -> str:
    return f"A count of {unit} was left out: this measurement counts {counted}."


def _encodable(text: str) -> str:
    """A file name or argument that is not UTF-8 must not make the result impossible to save."""
    return text.encode(errors="backslashreplace").decode()


def open_recordings() -> tuple[Recording, ...]:
    return _open


def label(text: str, *, sync: bool = True) -> None:
    """Start a phase in every open measurement. It lasts until the next label or the end.

    That includes the `gpuenergy run` that started this process. Queued GPU work is waited for
    first, unless `sync` is off here or in the measurements.
    """
    recordings, marks_path = _open, os.environ.get(marks.VARIABLE)
    if recordings or marks_path:
        if sync and (any(one.sync and one.sampler for one in recordings) or not recordings):
            wait_for_gpu()
        mark = (now_s(), str(text))
        for recording in recordings:
            recording.labels.append(mark)
        if marks_path:
            marks.send(marks_path, *mark)


def count(amount: float, unit: str = "units") -> None:
    """Add to the work done in every open measurement, as in `count(4096, "tokens")`.

    That includes the `gpuenergy run` that started this process.
    """
    recordings, marks_path = _open, os.environ.get(marks.VARIABLE)
    if recordings or marks_path:
        try:
            number = float(amount)
        except Exception:  # each framework has an error of its own for a tensor of several values
            number = math.nan
        unit = _encodable(str(unit))
        for recording in recordings:
            recording.add_count(number, unit)
        if marks_path:
            marks.send_count(marks_path, number, unit)


def _forget_in_child() -> None:
    global _open, _open_lock
    _open, _open_lock = (), threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
