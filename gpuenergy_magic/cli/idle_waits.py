"""Waiting for a GPU to rest, before a command and after it."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from ..engine import activity
from ..engine.clock import now_s
from ..engine.estimate.idle import Idle
from ..engine.recording import Recording
from ..engine.sampling.readback import HISTORY_S, TraceReader
from .output import progress

_LOOK_S = 0.1


@dataclass(frozen=True)
class Protocol:
    stable_s: int
    """Power must hold this long before the start. An H100 lingers for 2 s after a program."""
    timeout_s: float
    lead_s: float
    """Idle time that is recorded before the command."""
    quiet_s: int
    """The tail ends once power has been back at idle for this long."""
    longest_tail_s: float


WAIT_IDLE = Protocol(stable_s=3, timeout_s=30, lead_s=0, quiet_s=1, longest_tail_s=10)
K20POWER = Protocol(stable_s=6, timeout_s=30, lead_s=4, quiet_s=30, longest_tail_s=60)

Levels = dict[str, activity.Recent]


class IdleWaits:
    """Each wait ends early when `stopped()` is true. `warnings` says which ones timed out."""

    def __init__(self, watch: Recording, protocol: Protocol, stopped: Callable[[], object]) -> None:
        self._watch, self._protocol, self._stopped = watch, protocol, stopped
        self.idle: Mapping[str, Idle] = {}
        self.warnings: list[str] = []

    def before(self) -> None:
        protocol, uuids = self._protocol, self._watch.profiles.keys()
        levels = self._wait(
            "Waiting for stable idle power",
            uuids,
            seconds=protocol.stable_s,
            after_s=now_s() - HISTORY_S,
            timeout_s=protocol.timeout_s,
            done=lambda _uuid, recent: recent.stable,
        )
        self.idle = {uuid: recent.idle() for uuid, recent in levels.items()}
        if restless := [uuid[:12] for uuid in uuids if uuid not in levels]:
            self.warnings.append(
                f"{', '.join(restless)} did not reach stable idle power in {protocol.timeout_s:g} "
                "s, so the command was started anyway. If others use it, choose with --gpus."
            )

    def lead(self) -> None:
        start_s, lead_s = now_s(), self._protocol.lead_s
        with progress("Recording idle power", lead_s) as update:
            while (waited_s := now_s() - start_s) < lead_s and not self._stopped():
                update(waited_s)
                time.sleep(min(_LOOK_S, lead_s - waited_s))

    def tail(self) -> None:
        """A GPU that was never seen idle has no level to come back to, and is not waited for."""
        longest_s = self._protocol.longest_tail_s
        levels = self._wait(
            "Recording the tail",
            self.idle.keys(),
            seconds=self._protocol.quiet_s,
            after_s=now_s(),
            timeout_s=longest_s,
            done=lambda uuid, recent: recent.back_to(self.idle[uuid]),
        )
        if len(levels) < len(self.idle):
            self.warnings.append(
                "The tail was cut short before power had settled at its idle level."
            )

    def _wait(
        self,
        description: str,
        uuids: Collection[str],
        *,
        seconds: int,
        after_s: float,
        timeout_s: float,
        done: Callable[[str, activity.Recent], bool],
    ) -> Levels:
        """Until every GPU is `done` at once. It returns those that were at the last look."""
        sampler, start_s = self._watch.sampler, now_s()
        assert sampler is not None
        readers = {
            uuid: TraceReader(sampler.index, uuid, self._watch.profiles[uuid], start_s)
            for uuid in uuids
        }
        with progress(f"{description} (up to {timeout_s:g} s)", timeout_s) as update:
            while True:
                traces = [reader.read(now_s()) for reader in readers.values()]
                levels = {
                    trace.uuid: recent
                    for trace in traces
                    if (recent := activity.recent(trace, seconds, after_s))
                    and done(trace.uuid, recent)
                }
                waited_s = now_s() - start_s
                if len(levels) == len(uuids) or waited_s >= timeout_s or self._stopped():
                    return levels
                now_w = [t.power.power_w[-1] for t in traces if t.power and len(t.power.power_w)]
                mark = " (simulated)" if sampler.simulate else ""
                update(waited_s, f"{sum(now_w):.1f} W{mark}" if now_w else "")
                time.sleep(_LOOK_S)
