"""Keeping the sampler reading a host's GPUs, under a power limit if one is given."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..clock import now_s, wall_s
from ..errors import GpuEnergyError
from ..limits.hold import Hold
from ..meters.protocol import Board
from ..sampling.client import Sampler
from .host import Host, Sensors
from .window_warnings import WindowWarning


@dataclass(frozen=True, kw_only=True)
class WatchAddress:
    """Where a watch's readings are. Another process can follow them from this alone."""

    directory: str
    simulated: bool
    key: int
    start_s: float
    boards: Sequence[Board]
    sensors: Mapping[str, Sensors]
    chosen: bool
    """All the boards count, whether or not this process uses them."""


class Watch:
    """Open from when it is made until `close`. It takes no labels and gives no figures."""

    def __init__(
        self, host: Host, power_limit_w: float | None = None, *, edges: bool = False
    ) -> None:
        """`edges` asks for the extra readings that sharpen the figures at its start and end."""
        needs = {board.uuid: host.needs(board.uuid) if edges else [] for board in host.boards}
        self.host = host
        self.notices = list(host.notices)
        self.pid = os.getpid()
        self._hold: Hold | None = None
        try:
            if power_limit_w is not None:
                self._hold_limit(power_limit_w)
            self.started_wall_s, self.start_s = wall_s(), now_s()
            self.key = host.sampler.open_window(needs) if host.sampler else -1
        except BaseException:
            self._release_limit()
            raise

    @property
    def address(self) -> WatchAddress | None:
        """None if nothing is being read."""
        host = self.host
        if host.sampler is None:
            return None
        return WatchAddress(
            directory=host.sampler.index.directory,
            simulated=bool(host.sampler.simulate),
            key=self.key,
            start_s=self.start_s,
            boards=host.boards,
            sensors=host.sensors,
            chosen=host.choice is not None,
        )

    def close(self, end_s: float | None = None, settling_s: float = 0.0) -> None:
        """Put the limit back, and let the sampler rest a while after the end, by default now."""
        if self.host.sampler is not None and os.getpid() == self.pid:
            end_s = now_s() if end_s is None else end_s
            self.host.sampler.close_window(self.key, end_s, end_s + settling_s)
            self._release_limit()

    def _hold_limit(self, limit_w: float) -> None:
        host = self.host
        if host.sampler is None:
            raise GpuEnergyError(f"A power limit of {limit_w:g} W cannot be set. {host.failure}")
        self._hold = Hold(host.sampler.simulate, {board.uuid: limit_w for board in host.boards})
        self.notices += [WindowWarning.LIMIT_LEFT_OVER(description=one) for one in self._hold.notes]
        self._show_limit_to(host.sampler)

    def _release_limit(self) -> None:
        if self._hold is not None and self.host.sampler is not None:
            hold, self._hold = self._hold, None
            for problem in hold.release():
                self.notices.append(WindowWarning.LIMIT_NOT_RESTORED(problem=problem))
                logging.getLogger("gpuenergy").warning("gpuenergy: %s", problem)
            self._show_limit_to(self.host.sampler)

    def _show_limit_to(self, sampler: Sampler) -> None:
        """Have the sampler look now, or it would date our change within the next window."""
        key = sampler.open_window({board.uuid: ["limit"] for board in self.host.boards})
        sampler.close_window(key, now_s(), now_s())
        sampler.wait_until_settled(key, 0.0)
        sampler.index.window_events.pop(key, None)
