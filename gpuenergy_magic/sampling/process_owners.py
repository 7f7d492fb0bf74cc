"""Whose processes hold contexts on a GPU."""

from dataclasses import dataclass, field


@dataclass
class Owners:
    """The process ids seen on one GPU during one window."""

    ours: set[int] = field(default_factory=set)
    others: set[int] = field(default_factory=set)
    unmatched: set[int] = field(default_factory=set)
    """Ids that mean nothing here, as when the driver gives a container the host's."""

    def note(self, pids: list[int], root_pid: int) -> None:
        # An id keeps its first verdict, since a child that has just exited cannot be looked up.
        for pid in set(pids) - self.ours - self.others - self.unmatched:
            ancestry = _ancestry(pid)
            if root_pid in ancestry:
                self.ours.add(pid)
            else:
                (self.others if ancestry else self.unmatched).add(pid)


def _ancestry(pid: int) -> list[int]:
    """The process and its forebears, as far as they can be seen."""
    chain: list[int] = []
    while pid > 0 and pid not in chain:
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            break
        chain.append(pid)
        pid = parent
    return chain
