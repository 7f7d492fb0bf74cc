"""A provisional result while a recording runs, at a cost that does not grow with its length."""

from dataclasses import replace

from .analysis import analyse
from .clock import now_s
from .recording import Recording
from .result import Result
from .sampling.readback import TraceReader
from .settle import phases_of

_MAX_PHASES = 200


class LiveFeed:
    """Follows a started recording. Its figures are not corrected at the edges, and never final."""

    def __init__(self, recording: Recording, max_points: int = 500) -> None:
        assert recording.sampler is not None
        assert recording.start_s is not None
        self._recording, self._sampler = recording, recording.sampler
        self._start_s = start_s = recording.start_s
        profiles = recording.profiles
        self._readers = {
            board.uuid: TraceReader(
                self._sampler.index, board.uuid, profiles.get(board.uuid), start_s, None, max_points
            )
            for board in recording.boards
        }

    def snapshot(self) -> Result:
        """The recording so far, for the GPUs that would be counted now, with its latest phases."""
        recording, index = self._recording, self._sampler.index
        index.refresh()
        ours = index.window_events.get(recording.key, {}).get("uuids")
        uuids = ours if ours and recording.choice is None else self._readers
        traces = [self._readers[uuid].read(now_s()) for uuid in uuids]
        newest_s = [t.power.time_s[-1] for t in traces if t.power and len(t.power.time_s)]
        end_s = max(float(max(newest_s, default=now_s())), self._start_s + 1e-3)
        phases = phases_of(recording.labels[-_MAX_PHASES:], self._start_s, end_s)
        result = analyse(traces, self._start_s, end_s, phases, max_blocks=0)
        return replace(result, simulated=bool(self._sampler.simulate))
