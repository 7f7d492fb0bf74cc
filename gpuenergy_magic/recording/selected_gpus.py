"""Which GPUs a measurement samples, and which of those it counts."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..devices.protocol import Board, Source
from ..devices.selection import GpuChoice, parse_choice, select_boards
from ..errors import GpuEnergyError
from ..notices import Notice
from ..sampler.client import Sampler, shared_sampler
from ..sampler.index import SpoolIndex
from ..sampler.messages import Need, Owners
from ..sensors.profile import SensorProfile
from ..sensors.profile_store import (
    SITE_PROFILE_DIRECTORY,
    best_profiles,
    installed_rules,
    recall,
    user_profile_directory,
)
from .recording_warnings import RecordingWarning

Sensors = Mapping[Source, SensorProfile]
"""The profile of each of a board's sources, best first."""


@dataclass(frozen=True, kw_only=True)
class SelectedGpus:
    """The GPUs that a choice means on this machine, with their sampler and sensor profiles.

    With no usable GPU there is no sampler, and `failure` says why.
    """

    choice: list[int | str] | None
    failure: str | None = None
    sampler: Sampler | None = None
    boards: Sequence[Board] = ()
    sensors: Mapping[str, Sensors] = field(default_factory=dict)
    """For the UUID of each board that reports power."""
    notices: Sequence[Notice] = ()
    chosen_how: str = "as chosen"
    """Why a choice's GPUs count, in words for the result."""
    server_pids: Collection[int] = ()
    """The processes of a server that is being measured. They are no cause for a warning."""

    @property
    def profiles(self) -> dict[str, SensorProfile]:
        """The profile of each board's best source."""
        return {uuid: next(iter(sensors.values())) for uuid, sensors in self.sensors.items()}

    @property
    def settling_s(self) -> float:
        """How long after an end the slowest sensor takes to catch up."""
        return max((profile.wait_s for profile in self.profiles.values()), default=0.0)

    @property
    def shown_s(self) -> float:
        """How long after an end every sensor must have been refreshed."""
        return max((profile.shown_s for profile in self.profiles.values()), default=0.0)

    @property
    def simulated(self) -> bool:
        return self.sampler is not None and bool(self.sampler.simulate)

    @property
    def lacks_chosen(self) -> bool:
        """Whether all GPUs were chosen, and one of them could not be opened."""
        refused = self.sampler is not None and self.sampler.index.hello.refused
        return bool(refused) and "all" in (self.choice or ())

    def needs(self, board: Board) -> list[Need]:
        """Return the extra reads that would narrow a measurement's interval on one board."""
        if self.sampler is None or not (sensors := self.sensors.get(board.uuid)):
            return ["ticks"]
        best, *others = sensors
        profile = sensors[best]
        needs: list[Need] = ["sensor"] if profile.provenance == "assumed" else []
        if not profile.sharp:  # A sharp sensor does better alone than with the counter's ticks.
            needs.append("ticks")
            if not profile.counter_tick_s:
                learnt = recall(board.name, self.sampler.index.hello.driver_version, best)
                if not learnt.counter_tested:
                    needs.append("scale")
                if not learnt.counter_judged:
                    needs.append("probe")
        if "buffer" in others:
            needs.append("poll")
        return needs


def sensors_of(
    boards: Sequence[Board], sources: Mapping[str, Sequence[Source]], driver_version: str
) -> tuple[dict[str, Sensors], list[Notice]]:
    """Return the profiles of each board that has sources, and warnings about unusable files."""
    rules, notices = installed_rules(user_profile_directory(), SITE_PROFILE_DIRECTORY)
    sensors: dict[str, Sensors] = {
        board.uuid: best_profiles(board.name, own, driver_version, rules)
        for board in boards
        if (own := sources.get(board.uuid))
    }
    return sensors, notices


def select_gpus(gpus: GpuChoice = None) -> SelectedGpus:
    """Find the chosen GPUs. It raises only for a choice that this machine cannot meet."""
    choice = parse_choice(gpus)
    try:
        sampler = shared_sampler()
    except GpuEnergyError as error:
        return SelectedGpus(choice=choice, failure=str(error))
    sampler.wake()
    hello = sampler.index.hello
    if not hello.boards:
        failure = " ".join(hello.refused) or "The NVIDIA driver lists no GPU."
        return SelectedGpus(choice=choice, failure=failure)
    boards = select_boards(hello.boards, choice, os.environ)
    if not boards:
        failure = (
            f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}, which shows no "
            'GPU. Choose "all" GPUs to measure the host\'s anyway.'
        )
        return SelectedGpus(choice=choice, failure=failure)
    sensors, notices = sensors_of(boards, hello.sources, hello.driver_version)
    notices += [RecordingWarning.GPU_REFUSED(reason=reason) for reason in hello.refused]
    return SelectedGpus(
        choice=choice, sampler=sampler, boards=boards, sensors=sensors, notices=notices
    )


class CountedGpus(NamedTuple):
    boards: Sequence[Board]
    coverage: str
    warnings: dict[str, list[Notice]]
    """The warnings for each UUID that another process used, or may have."""


def counted_boards(
    sampled: Sequence[Board], owners: Mapping[str, Owners], chosen: bool
) -> Sequence[Board]:
    """Return the chosen GPUs, or else those that this program may have used, or else all."""
    matched = any(seen.ours for seen in owners.values())

    def may_be_ours(seen: Owners | None) -> bool:
        if seen is None:  # it does not list its processes, and has shown no work
            return not matched
        return bool(seen.ours or seen.unexplained or (seen.unmatched and not matched))

    if chosen or not (matched or any(seen.unexplained for seen in owners.values())):
        return sampled
    return [board for board in sampled if may_be_ours(owners.get(board.uuid))]


def count_gpus(
    gpus: SelectedGpus, sampled: Sequence[Board], owners: Mapping[str, Owners], chosen: bool
) -> CountedGpus:
    """Return the `counted_boards`, a sentence on why those, and warnings about other users."""
    assert gpus.sampler is not None
    hello, counted = gpus.sampler.index.hello, counted_boards(sampled, owners, chosen)
    host_gpus = len(hello.boards) + len(hello.refused)
    ours = [board for board in sampled if owners.get(board.uuid, Owners()).ours]
    if chosen:
        reason = gpus.chosen_how
    elif ours or len(counted) < len(sampled):
        used = "used" if len(ours) == len(counted) else "may have used"
        reason = f"this process or its children {used} {'them' if len(counted) > 1 else 'it'}"
    elif any(seen.unmatched for seen in owners.values()):
        reason = "all that CUDA shows, since the driver's process ids do not match ours"
    else:
        reason = "all that CUDA shows, since this process was seen on none"
    numbers = ", ".join(str(board.index) for board in counted)
    coverage = f"Counted {len(counted)} of {host_gpus} GPUs (nvidia-smi index {numbers}): {reason}."
    unlisted = [str(b.index) for b in sampled if b not in counted and b.uuid not in owners]
    if unlisted:
        coverage += f" Whether it used index {', '.join(unlisted)} could not be found out."

    warnings = {}
    for board in counted:
        seen = owners.get(board.uuid, Owners())
        unmatched = seen.unmatched
        # If our own id matched, ids are comparable, and one that we cannot look up is not ours.
        if others := [*seen.others, *(unmatched if ours else ())]:
            pids = ", ".join([str(pid) for pid in others if pid not in gpus.server_pids][:5])
            warnings[board.uuid] = [RecordingWarning.OTHER_PROCESS(pids=pids)] if pids else []
        elif len(unmatched) > 1:
            warnings[board.uuid] = [RecordingWarning.UNMATCHED_PROCESSES(count=len(unmatched))]
        elif seen.unexplained and not seen.ours:
            warnings[board.uuid] = [RecordingWarning.OWNER_UNKNOWN()]
    return CountedGpus(counted, coverage if host_gpus > 1 else "", warnings)


def sampler_warnings(index: SpoolIndex, start_s: float, until_s: float) -> list[Notice]:
    """Return a warning for each kind of incident in the sampler between two times."""
    found = {one.kind: one.message for one in index.incidents if start_s <= one.time_s <= until_s}
    warnings = {
        "replaced": RecordingWarning.SAMPLER_REPLACED(),
        "restored": RecordingWarning.FILES_RESTORED(directory=os.path.dirname(index.directory)),
        "failed": RecordingWarning.SAMPLER_FAILED(reason=found.get("failed")),
    }
    return [warnings[kind] for kind in found]
