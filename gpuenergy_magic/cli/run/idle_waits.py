"""Waiting for a GPU to reach idle power, before a command and after it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ...notices import Notice, short_id
from ...recording.selected_gpus import SelectedGpus
from ...results import activity
from ...sampler.reader import HISTORY_S, TraceReader
from ...system.clock import now_s, sleep
from ..terminal import progress
from .child_process import Runner
from .runs import RunWarning

_POLL_S = 0.1


@dataclass(frozen=True)
class WaitRules:
    stable_s: int
    """Power must hold this long before the start. An H100 lingers for 2 s after a program."""
    timeout_s: float
    lead_s: float
    """Idle time that is recorded before the command."""
    quiet_s: int
    """The tail ends once power has been back at idle for this long."""
    longest_tail_s: float


WAIT_IDLE = WaitRules(stable_s=3, timeout_s=30, lead_s=0, quiet_s=1, longest_tail_s=10)
K20POWER = WaitRules(stable_s=6, timeout_s=30, lead_s=4, quiet_s=30, longest_tail_s=60)


class IdleWaits:
    """Waits for idle power around a command, and keeps the levels that it saw.

    Each wait ends early once a signal has asked us to stop. `notices` say which ones timed out.
    """

    def __init__(self, selected: SelectedGpus, rules: WaitRules, runner: Runner) -> None:
        """Make the first wait, for stable power before the command."""
        self._selected, self._rules, self._runner = selected, rules, runner
        self.notices: list[Notice] = []
        uuids = selected.profiles.keys()
        levels = self._wait(
            "Waiting for stable idle power",
            uuids,
            seconds=rules.stable_s,
            after_s=now_s() - HISTORY_S,
            timeout_s=rules.timeout_s,
            done=lambda _uuid, recent: recent.stable,
        )
        self.idle = {uuid: recent.idle() for uuid, recent in levels.items()}
        if unstable := ", ".join(short_id(uuid) for uuid in uuids if uuid not in levels):
            self.notices.append(RunWarning.NO_STABLE_IDLE(gpus=unstable, timeout_s=rules.timeout_s))

    def lead(self) -> None:
        start_s, lead_s = now_s(), self._rules.lead_s
        with progress("Recording idle power", lead_s) as update:
            while (waited_s := now_s() - start_s) < lead_s and not self._runner.ended_by:
                update(waited_s)
                sleep(min(_POLL_S, lead_s - waited_s))

    def tail(self) -> None:
        """Wait until power is back at idle, on the GPUs whose idle level was seen."""
        levels = self._wait(
            "Recording the tail",
            self.idle.keys(),
            seconds=self._rules.quiet_s,
            after_s=now_s(),
            timeout_s=self._rules.longest_tail_s,
            done=lambda uuid, recent: recent.back_to(self.idle[uuid]),
        )
        if len(levels) < len(self.idle):
            self.notices.append(RunWarning.TAIL_CUT_SHORT())

    def _wait(
        self,
        description: str,
        uuids: Collection[str],
        *,
        seconds: int,
        after_s: float,
        timeout_s: float,
        done: Callable[[str, activity.Recent], bool],
    ) -> dict[str, activity.Recent]:
        """Wait until all GPUs are `done` at once, or for the timeout. Return the done ones."""
        sampler, start_s = self._selected.sampler, now_s()
        assert sampler is not None
        readers = {
            uuid: TraceReader(sampler.index, uuid, self._selected.sensors, start_s)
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
                if len(levels) == len(uuids) or waited_s >= timeout_s or self._runner.ended_by:
                    return levels
                now_w = [
                    watts for trace in traces for watts in trace.channels[0].power.power_w[-1:]
                ]
                mark = " (simulated)" if sampler.simulate else ""
                update(waited_s, f"{sum(now_w):.1f} W{mark}" if now_w else "")
                sleep(_POLL_S)
