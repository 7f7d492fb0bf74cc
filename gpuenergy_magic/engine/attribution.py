"""Which of the sampled GPUs a measurement counts, and who else was on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .devices import Board

Owners = Mapping[str, Mapping[str, Sequence[int]]]
"""For each UUID, the process ids that are "ours", "others" and "unmatched"."""


class Attribution(NamedTuple):
    counted: list[Board]
    coverage: str
    strangers: dict[str, str]
    """A warning for each UUID that another process used."""


def attribute(sampled: list[Board], host_gpus: int, owners: Owners, chosen: bool) -> Attribution:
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

    strangers = {}
    for board in counted:
        seen = owners.get(board.uuid, {})
        unmatched = list(seen.get("unmatched", ()))
        # If our own id matched, ids are comparable, and one that we cannot look up is not ours.
        if others := [*seen.get("others", ()), *(unmatched if ours else ())]:
            strangers[board.uuid] = (
                f"Another process (id {', '.join(map(str, others[:5]))}) was using this GPU, and "
                "its energy is included."
            )
        elif len(unmatched) > 1:
            strangers[board.uuid] = (
                f"{len(unmatched)} processes were using this GPU. Their ids do not match this "
                "container's, so another process may be included."
            )
    return Attribution(counted, coverage if host_gpus > 1 else "", strangers)


def launcher_note(environment: Mapping[str, str]) -> str:
    """What to say when this process is one of a distributed job's."""
    sizes = ("WORLD_SIZE", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES", "OMPI_COMM_WORLD_SIZE")
    distributed = any(environment.get(name, "1") not in ("", "1") for name in sizes)
    return "This covers this node only." if distributed else ""
