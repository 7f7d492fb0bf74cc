"""What a drawn program really did, and so what each result must say. No product code adds up here.

Most figures have one right value. A few have a range: a killed measurement may lack its last
seconds, and two measurements of one moment may give that moment different labels.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from tests.drawn.ranks import MAIN

GPU_COUNT = 2
LOG_LAG_S = 5.0
"""The manual says that a log lacks at most this much of a run that was killed, or still goes on."""
REPLACED_WITHIN_S = 2.0
"""The manual's time for replacing a sampler or a follower."""
_UNSEEN_S = 0.5
"""A process that holds a context for less than this may never be listed."""
_HEARD_S = 1.0
"""A log has heard of a board's first use after this long."""
_SETTLING_S = 1.0
"""A measurement needs readings from this long before its start, until this long after its end."""


class Range(NamedTuple):
    low: float = 0.0
    high: float = 0.0

    def plus(self, low, high):
        return Range(self.low + low, self.high + high)


@dataclass
class Use:
    """A context that a process or its child held on a board."""

    process: "Process"
    gpu: int
    start_s: float
    end_s: float = math.inf


@dataclass(eq=False)
class Process:
    """One life of a rank. A resumed rank is a new process."""

    rank: int
    host_uses: list[Use]
    """Those of all processes."""
    runs: list["Run"] = field(default_factory=list)
    worker_amounts: set[int] = field(default_factory=set)
    kills_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def open_runs(self):
        return [run for run in self.runs if run.end_s == math.inf]

    def receivers(self, thread):
        """The measurements that get a label or a count from a thread, by the manual's rule."""
        plain = [run for run in self.open_runs() if not run.share]
        own = [run for run in self.open_runs() if run.thread == thread]
        if not own:
            return plain
        around = [run for run in plain if run.thread == MAIN and run.start_s < own[-1].start_s]
        return list({*own, *around})

    def may_have_workers(self):
        """Whether a worker's receivers are plain: no shares, and the main thread opened first."""
        in_main = [run.thread == MAIN for run in self.open_runs()]
        main_first = in_main == sorted(in_main, reverse=True)
        return main_first and not any(run.share for run in self.open_runs())

    def worker_receivers(self, thread):
        """The measurements that get a count from a child that a thread started."""
        return self.open_runs() if thread == MAIN else self.receivers(thread)

    def part_of(self, shares, gpu, time_s):
        """The part of a board that belongs to some of this process's shared measurements.

        They share equally until one counts work. From then on, only the sum of all is known here.
        """
        requests = [run for run in self.runs if run.share]
        sharing = [run for run in requests if gpu in run.gpus and run.start_s <= time_s < run.end_s]
        part = len(shares) / len(sharing)
        return (
            Range(0, 1) if part < 1 and any(run.counts for run in requests) else Range(part, part)
        )

    def kills_between(self, helpers, start_s, end_s):
        """When helpers were killed, of the kills that can harm this span of time."""
        start_s, end_s = start_s - REPLACED_WITHIN_S - _SETTLING_S, end_s + _SETTLING_S
        return [one for kind in helpers for one in self.kills_s[kind] if start_s < one < end_s]


@dataclass(eq=False)
class Run:
    """One measurement."""

    name: str
    process: Process
    thread: str
    start_s: float
    gpus: list[int] | None = None
    share: bool = False
    log: str | None = None
    cell: bool = False
    end_s: float = math.inf
    killed: bool = False
    labels: list[tuple[float, str]] = field(default_factory=list)
    counts: dict[int, str] = field(default_factory=dict)
    """The label of each amount. Amounts are different powers of two, so a sum names its terms."""

    def label_at(self, time_s):
        return next((text for since_s, text in reversed(self.labels) if since_s <= time_s), "")

    def boards_at(self, time_s):
        """The boards that must count, and those that may.

        They are the chosen ones, or else those that the process has used, or else all. The driver
        does not say who used a board between two looks, so a brief visit of any process may count.
        """
        if self.gpus:
            return set(self.gpus), set(self.gpus)
        process, used, visited = self.process, set(), set()
        unseen_s = _UNSEEN_S + REPLACED_WITHIN_S * len(process.kills_s["sampler"])
        for use in process.host_uses:
            if use.start_s > time_s or use.end_s < self.start_s - _UNSEEN_S:
                continue
            if use.process is process and use.end_s > self.start_s:
                used.add(use.gpu)
            elif use.end_s - max(use.start_s, self.start_s) < unseen_s:
                visited.add(use.gpu)
        if used:
            return used, used | visited
        return (set() if visited else set(range(GPU_COUNT))), set(range(GPU_COUNT))

    def boards_between(self, start_s, end_s):
        """The boards that must count all through a span, and those that may at some point."""
        changes_s = [use.start_s for use in self.process.host_uses if start_s < use.start_s < end_s]
        must, may = zip(*map(self.boards_at, (start_s, *changes_s)), strict=True)
        return set.intersection(*must), set.union(*may)


@dataclass(frozen=True)
class Claim:
    """What one result or file holds of one measurement. It must hold `sure`, and may hold more."""

    run: Run
    sure_until_s: float
    until_s: float
    sure_boards: set[int]
    boards: set[int]
    sure_counts: dict[int, str]
    counts: dict[int, str]
    gaps_s: list[tuple[float, float]]
    """Where readings may be missing, because a helper was killed."""
    unfinished: bool = False
    coarse: bool = False
    """Whether it has only the mean power of long stretches, as a log or a saved total has."""

    def may_hold(self, gpu, time_s):
        return gpu in self.boards and self.run.start_s <= time_s < self.until_s

    def must_hold(self, gpu, time_s, complete):
        lost = not complete and any(start_s <= time_s < end_s for start_s, end_s in self.gaps_s)
        within = self.run.start_s <= time_s < self.sure_until_s
        return gpu in self.sure_boards and within and not lost


def gaps_s(run, helpers, until_s):
    kills_s = run.process.kills_between(helpers, run.start_s, until_s)
    return [(one - _SETTLING_S, one + REPLACED_WITHIN_S) for one in kills_s]


def finished_claim(run, helpers):
    """The claim of a measurement that was stopped. `helpers` are those that its figures need."""
    boards, counts = run.boards_at(run.end_s), dict(run.counts)
    gaps = gaps_s(run, helpers, run.end_s)
    return Claim(run, run.end_s, run.end_s, *boards, counts, counts, gaps)


def logged_claim(run, now_s, counted_s):
    """The claim of a log's attempt. `counted_s` has the time at which each amount was counted."""
    helpers = ("sampler", "follower")
    if run.end_s <= now_s and not run.killed:
        return replace(finished_claim(run, helpers), coarse=True)
    until_s = min(run.end_s, now_s)
    gaps = gaps_s(run, helpers, until_s)
    sure_s = until_s - LOG_LAG_S
    for start_s, end_s in sorted(gaps, reverse=True):
        sure_s = min(sure_s, start_s - LOG_LAG_S) if end_s > sure_s else sure_s
    # The log may not have heard of a board's first use yet.
    sure_boards, boards = run.boards_between(sure_s if gaps else until_s - _HEARD_S, until_s)
    sure_counts = {one: text for one, text in run.counts.items() if counted_s[one] < sure_s}
    held = sure_s, until_s, sure_boards, boards, sure_counts, dict(run.counts)
    return Claim(run, *held, gaps, unfinished=True, coarse=True)


def newest(claims):
    """The claims, with a later copy of a measurement in the place of an earlier one.

    An early copy of a log may count a board that turned out not to be the program's.
    """
    finished = {claim.run for claim in claims if not claim.unfinished}
    claims = [claim for claim in claims if not (claim.unfinished and claim.run in finished)]
    outdated = [
        any(other.run is claim.run and other.until_s > claim.until_s for other in claims)
        for claim in claims
    ]
    return [
        replace(claim, sure_boards=set()) if is_outdated else claim
        for claim, is_outdated in zip(claims, outdated, strict=True)
    ]


def true_energy_j(world, claims, complete):
    """The energy of some claims, in which each board's moment counts once, and that by label."""
    whole, by_label = Range(), defaultdict(Range)
    for start_s, end_s in pairwise(_cuts_s(claims)):
        time_s = (start_s + end_s) / 2
        for gpu in range(GPU_COUNT):
            energy_j = world.true_energy_j(gpu, start_s, end_s)
            may = {one.run for one in claims if one.may_hold(gpu, time_s)}
            must = {one.run for one in claims if one.must_hold(gpu, time_s, complete)}
            low_j = energy_j * max((one.low for one in _fractions(must, gpu, time_s)), default=0)
            high_j = energy_j * min(sum(one.high for one in _fractions(may, gpu, time_s)), 1)
            whole = whole.plus(low_j, high_j)
            labels = {run.label_at(time_s) for run in may}
            for text in labels:
                by_label[text] = by_label[text].plus(low_j if len(labels) == 1 else 0, high_j)
    return whole, by_label


def _fractions(runs, gpu, time_s):
    """The part of a board that each process's measurements cover."""
    if any(not run.share for run in runs):
        return [Range(1, 1)]
    by_process = defaultdict(list)
    for run in runs:
        by_process[run.process].append(run)
    return [process.part_of(own, gpu, time_s) for process, own in by_process.items()]


def _cuts_s(claims):
    """The times between which nothing changes."""
    cuts_s = set()
    for claim in claims:
        cuts_s |= {claim.run.start_s, claim.sure_until_s, claim.until_s}
        cuts_s |= {time_s for gap in claim.gaps_s for time_s in gap}
        cuts_s |= {time_s for time_s, _ in claim.run.labels}
        cuts_s |= {time_s for run in claim.run.process.runs for time_s in (run.start_s, run.end_s)}
    return sorted(cuts_s - {math.inf})


def true_work(claims):
    """The work of some claims, in which each count is taken once, and that by label."""
    labels, sure = defaultdict(set), set()
    for claim in claims:
        sure |= claim.sure_counts.keys()
        for amount, text in claim.counts.items():
            labels[amount].add(text)
    # Nested work is taken from the outer measurement, whose unfinished log may lack it.
    for claim in claims:
        if claim.unfinished:
            sure -= claim.run.counts.keys() - claim.sure_counts.keys()
    by_label = defaultdict(Range)
    for amount, texts in labels.items():
        for text in texts:
            certain = amount in sure and len(texts) == 1
            by_label[text] = by_label[text].plus(amount if certain else 0, amount)
    return Range(sum(sure), sum(labels)), by_label
