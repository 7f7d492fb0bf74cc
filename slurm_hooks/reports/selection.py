"""Which records a report is about, and which of those it cannot see."""

import math
import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from gpuenergy_magic.report import units

from ..records.job_record import published_health
from . import sacct
from .record_files import sees_only_own

CASELESS = ("cluster", "account", "partition")
"""Slurm keeps or compares these names in lower case."""
STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "REQUEUED", "RESIZING", "RUNNING", "SUSPENDED", "TIMEOUT"),
)


@dataclass(frozen=True)
class States:
    """A filter on attempts, by their state in sacct. Each name is one of `STATES`."""

    only: tuple[str, ...] = ()
    without: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.only or self.without)

    def admits(self, state: str) -> bool:
        return state not in self.without and (not self.only or state in self.only)

    def sql(self) -> str:
        only = f"list_contains({list(self.only)}, state)" if self.only else "true"
        return " AND ".join([only, *(f"state != '{state}'" for state in self.without)])


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A filter on records. A field with no names admits all.

    A record belongs to the period in which it ended, so that periods add up. A provisional record
    has not ended, and belongs to the present.
    """

    since_s: float = -math.inf
    until_s: float = math.inf
    cluster: tuple[str, ...] = ()
    user: tuple[str, ...] = ()
    account: tuple[str, ...] = ()
    partition: tuple[str, ...] = ()
    states: States = States()

    def admits(self, row: sacct.Row) -> bool:
        """Return whether a job in sacct has the selected names and state."""
        named = all(self.admits_name(field, getattr(row, field)) for field in self.names())
        return named and self.states.admits(row.bare_state)

    def admits_name(self, field: str, name: str) -> bool:
        fold = str.lower if field in CASELESS else str
        return not (wanted := getattr(self, field)) or fold(name) in map(fold, wanted)

    def names(self) -> dict[str, tuple[str, ...]]:
        """Return the fields that select, each with its names."""
        fields = ("cluster", "user", "account", "partition")
        return {field: names for field in fields if (names := getattr(self, field))}

    def describe(self, *, with_period: bool = True) -> str:
        parts = [f"{field} {' or '.join(names)}" for field, names in self.names().items()]
        for word, states in (("state", self.states.only), ("without", self.states.without)):
            parts += [f"{word} {' or '.join(states)}"] if states else []
        limits = (("from", self.since_s), ("before", self.until_s))
        period = [f"{word} {minute(at_s)}" for word, at_s in limits if math.isfinite(at_s)]
        if period and with_period:
            parts.append("ended " + " and ".join(period) + f" ({zone_name()})")
        return ", ".join(parts)


def listed(texts: Iterable[str]) -> tuple[str, ...]:
    """Return the items of an option that was repeated or has commas, once each and in order."""
    return tuple(dict.fromkeys(item.strip() for text in texts for item in text.split(",")))


def minute(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s):%Y-%m-%d %H:%M}"


def zone_name() -> str:
    """Return the name of the time zone that dates are in."""
    host = os.path.realpath("/etc/localtime").partition("zoneinfo/")[2]
    return os.environ.get("TZ", host).lstrip(":") or time.tzname[0]


@contextmanager
def in_zone(name: str | None) -> Iterator[None]:
    """Make dates, ours and sacct's, go by a time zone during a block. None is the host's."""
    own = os.environ.get("TZ")
    _set_zone(name)
    try:
        yield
    finally:
        _set_zone(own)


def _set_zone(name: str | None) -> None:
    os.environ.pop("TZ", None)
    os.environ.update({} if name is None else {"TZ": name})
    time.tzset()


def month(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s):%Y-%m}"


def month_start_s(name: str) -> float:
    """Return when a month such as 2026-12 begins."""
    return datetime(int(name[:4]), int(name[5:]), 1).timestamp()


def month_after(name: str, count: int = 1) -> str:
    year, number = divmod(int(name[:4]) * 12 + int(name[5:]) - 1 + count, 12)
    return f"{year}-{number + 1:02d}"


def months(first: str, last: str) -> Iterator[str]:
    while first <= last:
        yield first
        first = month_after(first)


OWN_ONLY = (
    "This site lets you read only your own jobs, so no others are counted. Nor are any that ended "
    "before it began to."
)
_MOST_NAMED = 5


def backlog_notes(directory: Path, selection: Selection) -> list[str]:
    """Return a note if records that could be among the selected ones wait on their nodes."""
    nodes = [
        node
        for node in published_health(directory)
        if node.waiting_jobs > 0
        and selection.admits_name("cluster", node.cluster)
        and (node.oldest_waiting or 0) < selection.until_s
        and node.time >= selection.since_s
    ]
    named = [f"{node.node} as of {minute(node.time)}" for node in nodes[:_MOST_NAMED]]
    named += ["others"] if len(nodes) > len(named) else []
    records = units.counted(sum(node.waiting_jobs for node in nodes), "record")
    advice = "`gpuenergy-slurm flush` delivers a node's records."
    return [f"Still to be delivered: {records}, on {', '.join(named)}. {advice}"] if nodes else []


def named_jobs(job_ids: Collection[int]) -> str:
    """Return such as "2 jobs (7, 9)", with only the first few ids."""
    ids = sorted(job_ids)
    named = ", ".join(map(str, ids[:_MOST_NAMED])) + (", ..." if ids[_MOST_NAMED:] else "")
    return f"{units.counted(len(ids), 'job')} ({named})"


def scope(directory: Path, selection: Selection) -> str:
    """Say which jobs a report is about, for its heading."""
    own = "your own jobs only" if sees_only_own(directory) else ""
    return ", ".join(filter(None, [own, selection.describe()]))
