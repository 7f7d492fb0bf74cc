"""Which of the sampled GPUs a measurement counts, and who else was on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..meters.protocol import Board
from ..notices import Notice
from .window_warnings import WindowWarning

THIS_NODE_ONLY = "This covers this node only."

Owners = Mapping[str, Mapping[str, Sequence[int]]]
"""For each GPU that listed them, the process ids that are "ours", "others" and "unmatched"."""


class Counted(NamedTuple):
    boards: Sequence[Board]
    coverage: str
    strangers: dict[str, list[Notice]]
    """A warning for each UUID that another process used."""


def count_gpus(sampled: Sequence[Board], host_gpus: int, owners: Owners, chosen: bool) -> Counted:
    """The chosen GPUs, or else those that we used, or else all."""
    ours = [board for board in sampled if owners.get(board.uuid, {}).get("ours")]
    counted = sampled if chosen or not ours else ours
    if chosen:
        reason = "as chosen"
    elif ours:
        reason = "this process or its children used " + ("them" if len(ours) > 1 else "it")
    elif any(seen["unmatched"] for seen in owners.values()):
        reason = "all that CUDA shows, since the driver's process ids do not match ours"
    else:
        reason = "all that CUDA shows, since this process was seen on none"
    numbers = ", ".join(str(board.index) for board in counted)
    coverage = f"Counted {len(counted)} of {host_gpus} GPUs (nvidia-smi index {numbers}): {reason}."
    unasked = [str(b.index) for b in sampled if b not in counted and b.uuid not in owners]
    if unasked:
        coverage += f" Whether it used index {', '.join(unasked)} could not be found out."

    strangers = {}
    for board in counted:
        seen = owners.get(board.uuid, {})
        unmatched = list(seen.get("unmatched", ()))
        # If our own id matched, ids are comparable, and one that we cannot look up is not ours.
        if others := [*seen.get("others", ()), *(unmatched if ours else ())]:
            pids = ", ".join(map(str, others[:5]))
            strangers[board.uuid] = [WindowWarning.OTHER_PROCESS(pids=pids)]
        elif len(unmatched) > 1:
            strangers[board.uuid] = [WindowWarning.UNMATCHED_PROCESSES(count=len(unmatched))]
    return Counted(counted, coverage if host_gpus > 1 else "", strangers)


def is_distributed(environment: Mapping[str, str]) -> bool:
    """Whether a process with this environment is one of a distributed job's."""
    sizes = ("WORLD_SIZE", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES", "OMPI_COMM_WORLD_SIZE")
    return any(environment.get(name, "1") not in ("", "1") for name in sizes)
