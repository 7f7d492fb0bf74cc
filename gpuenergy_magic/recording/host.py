"""The GPUs that a choice means on this machine, with their sampler and their sensor profiles."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..calibration.profile_rules import choose_profile, installed_rules, user_profile_directory
from ..errors import GpuEnergyError
from ..estimate.sensor_profile import SensorProfile
from ..meters.protocol import Board
from ..meters.selection import GpuChoice, parse_choice, select_boards
from ..notices import Notice
from ..sampling.client import Sampler
from ..sampling.shared_sampler import shared_sampler
from .window_warnings import WindowWarning


@dataclass(frozen=True, kw_only=True)
class Host:
    """With no usable GPU there is no sampler, and `failure` says why."""

    choice: list[int | str] | None
    failure: str | None = None
    sampler: Sampler | None = None
    boards: Sequence[Board] = ()
    profiles: Mapping[str, SensorProfile] = field(default_factory=dict)
    """For the UUID of each board that reports power."""
    notices: Sequence[Notice] = ()


def find_host(gpus: GpuChoice = None) -> Host:
    """Find the chosen GPUs. It raises only for a choice that this machine cannot meet."""
    choice = parse_choice(gpus)
    try:
        sampler = shared_sampler()
    except GpuEnergyError as error:
        return Host(choice=choice, failure=str(error))
    index = sampler.index
    refused = index.hello["refused"]
    if not index.boards:
        return Host(choice=choice, failure=" ".join(refused) or "The NVIDIA driver lists no GPU.")
    boards = select_boards(index.boards, choice, os.environ)
    if not boards:
        failure = (
            f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}, which shows no "
            'GPU. Choose "all" GPUs to measure the host\'s anyway.'
        )
        return Host(choice=choice, failure=failure)
    rules, notices = installed_rules(user_profile_directory())
    return Host(
        choice=choice,
        sampler=sampler,
        boards=boards,
        profiles={
            board.uuid: choose_profile(board.name, source, index.hello["driver_version"], rules)
            for board in boards
            if (source := index.sources.get(board.uuid))
        },
        notices=[*notices, *(WindowWarning.GPU_REFUSED(reason=reason) for reason in refused)],
    )
