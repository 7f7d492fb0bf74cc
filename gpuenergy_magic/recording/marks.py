"""The labels and counts of one recording, in 24 bytes for each label."""

import itertools
import math
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident

from ..notices import Notice
from ..system.clock import now_s
from .count_steps import CountSteps
from .count_timeline import CountTimeline
from .recording_warnings import RecordingWarning

NO_LABEL, WITHDRAWN = -1, -2
"""Stored in place of a label's number."""
COLUMNS = 3
"""A packed mark is its time, when the GPU reached it, and its label's number."""
MOST_UNITS = 64
_LEAST_COUNT = 1e-100
"""Dividing an energy by a smaller count could overflow."""
_SAFE_COUNT = 1e100
"""Adding a smaller count cannot overflow."""
_CHUNK = 4096
"""Marks are packed this many at a time. The last two chunks can still be changed."""

Ids = tuple[str, ...]


class Mark:
    """The start of a phase. Its text is None where no label holds."""

    __slots__ = ("previous", "reached_s", "replaced", "text", "time_s", "withdrawn")

    def __init__(self, time_s: float, text: str | None, previous: "Mark | None") -> None:
        self.time_s, self.text, self.previous = time_s, text, previous
        self.reached_s = 0.0
        """When the GPU got there, if that was asked."""
        self.withdrawn = False
        self.replaced = False
        """It was withdrawn, or a block began it anew. So no block's end brings it back."""


_NO_MARK = Mark(-math.inf, None, None)


def _to_bring_back(mark: Mark | None) -> Mark:
    """Return this mark, or the latest one before it that was not replaced."""
    while mark and mark.replaced:
        mark = mark.previous
    return mark or _NO_MARK


@dataclass(slots=True)
class LabelBlock:
    """A labelled `with` block."""

    start: Mark
    before: Mark | None
    outer: "LabelBlock | None" = None
    ended: bool = False


class Marks:
    """A recording's labels and counts. It has no lock: a fork or a signal could find one held."""

    def __init__(
        self, timeline: CountTimeline | CountSteps | None = None, per: str | None = None
    ) -> None:
        """`per` is the unit to put first, whenever it is counted."""
        self.timeline: CountTimeline | CountSteps | None = timeline or CountTimeline()
        """When the work was counted. None if those times say nothing of when it was done."""
        self.notices: dict[Notice, None] = {}
        self.numbers: dict[str, int] = {}
        """Each packed label's number in `rows`."""
        self._unused_numbers = itertools.count()
        self._filling: list[Mark] = []
        self._chunks: list[list[Mark] | array[float]] = [self._filling]
        self.current = _NO_MARK
        """The mark that gave the label that holds now."""
        self._innermost: LabelBlock | None = None
        self._block_edge_s = -math.inf
        """When a block last began or ended. Phases are sorted by time, so this never goes back."""
        # Counts are kept by thread, so that no thread loses another's.
        self._totals: dict[str, defaultdict[int, float]] = {}
        """By unit."""
        self._counts: defaultdict[tuple[int, str, str, Ids], float] = defaultdict(float)
        """By thread, unit, label, and the measurements that counted them before this one."""
        self.workers: Marks | None = None
        """The labels of the process's workers, which arrive late."""
        self.fetch_workers: Callable[[], None] | None = None
        """Reads the workers' latest labels and counts, while the recording is open."""
        self.fetch_server: Callable[[], None] | None = None
        """Reads a server's latest counts, before the label changes."""
        self.server_replaces: Callable[[str, Ids], bool] | None = None
        """Says whether a server's count replaces one of this unit, with this `also_in`."""
        self._some_lost = False
        if per is not None:
            self.count(0, encodable(per))

    def note_loss(self) -> None:
        """Note that labels or counts from other processes may have been lost."""
        self._some_lost = True
        self.notices[RecordingWarning.MARKS_LOST()] = None

    @property
    def complete(self) -> bool:
        """False if a loss may have made a figure wrong: the work, or the energy of a label."""
        if not self._some_lost:
            return True
        labelled = self._filling or (self.workers and self.workers._filling)
        return not (labelled or self._totals)

    def add(self, time_s: float, text: str | None) -> Mark:
        """Start a phase. A time before the recording's start means the start."""
        if self.fetch_server is not None:
            self.fetch_server()
        if len(self._filling) >= _CHUNK:
            self._filling = []
            self._chunks.append(self._filling)
            place = len(self._chunks) - 3
            if place >= 0 and isinstance(oldest := self._chunks[place], list):
                self._chunks[place] = self._packed(oldest)
                for old in oldest:  # the chain would keep every mark alive
                    old.previous = old.previous if old.replaced else None
        self.current = mark = Mark(time_s, text, self.current)
        self._filling.append(mark)
        return mark

    def withdraw(self, mark: Mark) -> None:
        """Undo `add`, for a label that turned out to be a decorator."""
        mark.withdrawn = mark.replaced = True
        self.current = _to_bring_back(self.current)

    def hold(self, mark: Mark, time_s: float) -> LabelBlock:
        """Enter a label's `with` block. If other marks came in between, its phase begins anew."""
        if mark is not self.current or mark.time_s < self._block_edge_s:
            mark.replaced = True
            mark = self.add(max(time_s, self._block_edge_s), mark.text)
        self._block_edge_s = mark.time_s
        self._innermost = block = LabelBlock(mark, mark.previous, self._innermost)
        return block

    def release(self, block: LabelBlock, time_s: float) -> Mark | None:
        """End a `with` block, and go back to the label that held before it.

        Blocks in threads or tasks may end out of order. The later one then inherits that label.
        """
        block.ended = True
        while (outer := block.outer) is not None and outer.ended:
            block.before, block.outer = outer.before, outer.outer
        if self._innermost is not block:
            if block.start.text != self.current.text:  # ranks are often in like blocks at once
                self.notices[RecordingWarning.LABELS_INTERLEAVE()] = None
            return None
        before = _to_bring_back(block.before)
        self._block_edge_s = max(time_s, self._block_edge_s)
        restored = self.add(self._block_edge_s, before.text)
        self._innermost, self.current = outer, before
        return restored

    def label_at(self, time_s: float) -> str:
        """Return the label that held at a time just past."""
        for chunk in self._chunks[:-3:-1]:
            if isinstance(chunk, list):
                for place in reversed(range(bisect_right(chunk, time_s, key=lambda m: m.time_s))):
                    if not chunk[place].withdrawn:
                        return chunk[place].text or ""
        return ""

    def after(self, seen: int, most: int) -> tuple[list[tuple[float, str]], int]:
        """Return up to `most` of the newest marks after the first `seen`, and the count of all."""
        chunks = self._chunks[:]
        recent = [chunk[:] for chunk in chunks if isinstance(chunk, list)]
        packed = sum(len(chunk) for chunk in chunks if isinstance(chunk, array)) // COLUMNS
        total = sum(map(len, recent)) + packed
        unpacked = list(itertools.chain(*recent))
        newest = unpacked[max(len(unpacked) - min(total - seen, most), 0) :]
        pairs = [(max(m.time_s, m.reached_s), m.text or "") for m in newest if not m.withdrawn]
        return [(time_s, encodable(text)) for time_s, text in pairs], total

    def rows(self) -> bytes:
        """Return all the marks, packed as doubles."""
        return b"".join(self._packed(chunk) for chunk in self._chunks[:])

    def _packed(self, chunk: "list[Mark] | array[float]") -> "array[float]":
        if isinstance(chunk, array):
            return chunk
        rows, numbers = array("d"), self.numbers
        for mark in chunk[:]:
            if mark.withdrawn or mark.text is None:
                number = WITHDRAWN if mark.withdrawn else NO_LABEL
            elif (known := numbers.get(mark.text)) is None:
                number = numbers.setdefault(mark.text, next(self._unused_numbers))
            else:
                number = known
            rows.extend((mark.time_s, mark.reached_s, number))
        return rows

    def count(
        self,
        amount: float,
        unit: str,
        also_in: Ids = (),
        label: str | None = None,
        time_s: float | None = None,
    ) -> bool:
        """Add to the work of a label, by default the current one. False if it was left out.

        also_in: the measurements that have counted this work already.
        An unusable count is a warning, as it must not stop the work.
        """
        if self.server_replaces is not None and self.server_replaces(unit, also_in):
            return True
        fits = amount < _SAFE_COUNT or amount + self.counts(fetch=False).get(unit, 0) < math.inf
        if not (fits and (amount > _LEAST_COUNT or amount == 0)):
            self.notices[RecordingWarning.COUNT_UNUSABLE()] = None
            return False
        if (totals := self._totals.get(unit)) is None:
            if len(self._totals) >= MOST_UNITS:
                self.notices[RecordingWarning.TOO_MANY_UNITS(most=MOST_UNITS)] = None
                return False
            totals = self._totals.setdefault(unit, defaultdict(float))
        thread, label = get_ident(), (self.current.text or "") if label is None else label
        totals[thread] += amount
        self._counts[thread, unit, label, also_in] += amount
        if amount and self.timeline is not None:
            self.timeline.add(now_s() if time_s is None else time_s, unit, amount)
        return True

    def count_for_whole(self, amount: float, unit: str) -> None:
        """Add work that belongs to no label. It is in `counts`, and not in `totals`."""
        if self.count(0, unit):
            self._totals[unit][get_ident()] += amount

    def counts(self, *, fetch: bool = True) -> dict[str, float]:
        """Return the amount of each unit so far. `fetch` first reads the workers' latest counts."""
        if fetch and (fetch_workers := self.fetch_workers):
            fetch_workers()
        return {unit: sum(own.copy().values()) for unit, own in self._totals.copy().items()}

    def has_work_of(self, recording_id: str) -> bool:
        """Whether some of its work was counted for an earlier recording too."""
        return any(count and recording_id in also_in for *_, count, also_in in self.totals())

    def totals(self) -> list[tuple[str, str, float, Ids]]:
        """Return the labels' work so far, in parts that do not overlap, the first unit first.

        Each is a label or "", a unit, a count, and the measurements that counted it before this.
        """
        places = {unit: place for place, unit in enumerate(self.counts())}
        amounts: defaultdict[tuple[str, str, Ids], float] = defaultdict(float)
        for (_, unit, label, also_in), amount in self._counts.copy().items():
            amounts[encodable(label), unit, also_in] += amount
        totals = [(label, unit, amount, ids) for (label, unit, ids), amount in amounts.items()]
        return sorted(totals, key=lambda total: places.get(total[1], MOST_UNITS))


def encodable(text: str) -> str:
    """Escape what is not UTF-8, as in some file names, since it could not be saved."""
    return text.encode(errors="backslashreplace").decode()
