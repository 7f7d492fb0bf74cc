"""Working out the result of a recording that has ended."""

import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING

from .analysis import analyse, window_array
from .attribution import Attribution, attribute, launcher_note
from .estimate.blocks import MAX_BLOCKS, ranges_to_keep_s
from .estimate.idle import Idle
from .result import Result, Work
from .sampling.client import Sampler
from .sampling.readback import TraceReader, read_traces
from .trace import Trace, Window

if TYPE_CHECKING:
    from .recording import Recording

_NEGLIGIBLE_S, _NEGLIGIBLE_SHARE = 0.002, 0.05
_last_idle: dict[str, Idle] = {}
"""Cells run back to back show no idle time of their own."""


def phases_of(labels: list[tuple[float, str]], start_s: float, end_s: float) -> list[Window]:
    """Phases that tile the whole. A negligible time before the first label joins that label."""
    marks = sorted(
        ((max(time_s, start_s), text) for time_s, text in labels if time_s <= end_s),
        key=lambda mark: mark[0],
    )
    if not marks:
        return []
    if marks[0][0] - start_s > min(_NEGLIGIBLE_S, _NEGLIGIBLE_SHARE * (end_s - start_s)):
        marks.insert(0, (start_s, ""))
    bounds_s = [start_s, *(time_s for time_s, _ in marks[1:]), end_s]
    return [Window(text, bounds_s[i], bounds_s[i + 1]) for i, (_, text) in enumerate(marks)]


def settle(recording: "Recording") -> Result:
    start_s, end_s, sampler = recording.start_s, recording.end_s, recording.sampler
    assert start_s is not None
    assert end_s is not None
    phases = phases_of(recording.labels, start_s, end_s)
    failure = recording.failure
    if failure is None and recording.pid != os.getpid():
        failure = "This is a fork of the process that started the measurement. Read it there."
    if failure is None and sampler is not None:
        result = _measured(recording, sampler, start_s, end_s, phases)
    else:
        result = analyse([], start_s, end_s, phases)
        result = replace(result, warnings=[f"Nothing was measured. {failure}"])
    started = datetime.fromtimestamp(recording.started_wall_s).astimezone()
    counted = recording.counts
    return replace(
        result,
        label=recording.label,
        work=Work(count=sum(counted), unit=recording.count_unit) if counted else None,
        started_at=started.isoformat(timespec="milliseconds"),
        host=socket.gethostname(),
    )


def _measured(
    recording: "Recording", sampler: Sampler, start_s: float, end_s: float, phases: list[Window]
) -> Result:
    index, warnings = sampler.index, list(recording.warnings)
    settled = sampler.wait_until_settled(recording.key, recording.settle_s)
    seen = index.window_events.pop(recording.key, {})
    if settled is None:
        cause = "hangs in the driver" if sampler.alive else "was ended"
        warnings.append(f"The sampler {cause}. What it had recorded until then is kept.")
        owners = {
            uuid: {"ours": [recording.pid], "unmatched": []} for uuid in seen.get("uuids", ())
        }
        settled = {"time_s": recording.settle_s, "owners": owners}
    chosen = recording.choice is not None
    attribution = attribute(recording.boards, len(index.boards), settled["owners"], chosen)
    max_blocks = MAX_BLOCKS // len(attribution.counted)

    def traces(attribution: Attribution, until_s: float) -> Iterator[Trace]:
        windows_s = window_array(start_s, end_s, phases)
        readers = []
        for board in attribution.counted:
            profile = recording.profiles.get(board.uuid)
            keep_s = ranges_to_keep_s(profile, windows_s, max_blocks) if profile else None
            readers.append(TraceReader(index, board.uuid, profile, start_s, keep_s))
        for trace in read_traces(readers, until_s):
            if stranger := attribution.strangers.get(trace.uuid):
                trace = replace(trace, shared=True, warnings=[*trace.warnings, stranger])
            yield replace(trace, earlier_idle=_last_idle.get(trace.uuid))

    result = analyse(traces(attribution, settled["time_s"]), start_s, end_s, phases, max_blocks)
    if not result.complete and sampler.out_of_room():
        warnings.append(
            f"{os.path.dirname(index.directory)} is full, so readings were lost. Make room, or set "
            "TMPDIR."
        )
    _last_idle.update({gpu.uuid: gpu.idle for gpu in result.gpus if gpu.idle})
    return replace(
        result,
        simulated=bool(sampler.simulate),
        driver_version=index.hello["driver_version"],
        warnings=warnings + result.warnings,
        coverage=f"{attribution.coverage} {launcher_note(os.environ)}".strip(),
    )
