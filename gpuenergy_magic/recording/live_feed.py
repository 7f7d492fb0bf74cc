"""Provisional figures while a watch is open, at a cost that does not grow with its length."""

from collections.abc import Sequence
from dataclasses import replace

from ..analysis.result import Result
from ..analysis.summary import summarise
from ..clock import now_s
from ..sampling.client import SpoolIndex
from .phases import phases_between
from .trace_reader import TraceReader
from .watch import WatchAddress

MAX_PHASES = 200
_MAX_POINTS = 500


class LiveFeed:
    """Follows a sampler's files, from any process. Its figures are not fitted at the edges."""

    def __init__(self, address: WatchAddress) -> None:
        self._address, self._index = address, SpoolIndex(address.directory)
        self._news = self._index.follow(address.key)
        self._index.refresh()
        self._readers = {
            board.uuid: TraceReader(
                self._index, board.uuid, address.sensors, address.start_s, max_points=_MAX_POINTS
            )
            for board in address.boards
        }

    def snapshot(self, marks: Sequence[tuple[float, str]] = ()) -> Result:
        """The figures so far, for the GPUs that would be counted now, with the latest phases."""
        address, start_s = self._address, self._address.start_s
        self._index.refresh()
        ours = self._news.event.get("uuids")
        uuids = ours if ours and not address.chosen else self._readers
        traces = [self._readers[uuid].read(now_s()) for uuid in uuids]
        times_s = (channel.power.time_s for trace in traces for channel in trace.channels)
        newest_s = max((float(one[-1]) for one in times_s if len(one)), default=now_s())
        end_s = max(newest_s, start_s + 1e-3)
        phases = phases_between(marks[-MAX_PHASES:], start_s, end_s)
        result = summarise(traces, start_s, end_s, phases, max_blocks=0)
        return replace(result, simulated=address.simulated)
