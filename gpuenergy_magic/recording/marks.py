"""The labels and counts of one window, in 32 bytes for each label."""

import itertools
import math
from array import array
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident

from ..notices import Notice
from .window_warnings import WindowWarning

NO_LABEL, WITHDRAWN = -1, -2
"""In place of a label's number."""
_LEAST_COUNT = 1e-100
"""An energy can still be divided by this."""
_CHUNK = 4096
"""Marks are packed this many at a time. The last two chunks can still be changed."""


class Mark:
    """The start of a phase. Its text is None where no label holds."""

    __slots__ = ("count", "previous", "reached_s", "text", "time_s", "withdrawn")

    def __init__(self, time_s: float, text: str | None, previous: "Mark | None") -> None:
        self.time_s, self.text, self.previous = time_s, text, previous
        self.reached_s = self.count = 0.0
        """When the GPU got there, if that was asked; and the work counted since."""
        self.withdrawn = False


class Marks:
    """It has no lock, which a fork or a signal handler could find held."""

    def __init__(self) -> None:
        self.notices: dict[Notice, None] = {}
        self.numbers: dict[str, int] = {}
        """Each packed label's number in `rows`."""
        self._unused_numbers = itertools.count()
        self._chunks: list[list[Mark] | array[float]] = []
        self._filling: list[Mark] = []
        self._chunks.append(self._filling)
        self.unlabelled = self.current = Mark(-math.inf, None, None)
        self._scopes: list[tuple[Mark, str | None]] = []
        """Each `with` block that is open, and the label to go back to."""
        self._totals: dict[int, float] = {}
        """For each thread, so that none loses another's count."""
        self._unit = ""
        self.workers: Marks | None = None
        """Those of the process's workers, which arrive late."""
        self.fetch_workers: Callable[[], None] | None = None

    def add(self, time_s: float, text: str | None) -> Mark:
        """Start a phase. A time before the window's start means the start."""
        if len(self._filling) >= _CHUNK:
            self._filling = []
            self._chunks.append(self._filling)
            if (place := len(self._chunks) - 3) >= 0:
                self._chunks[place] = self._packed(self._chunks[place])
        mark = Mark(time_s, text, self.current)
        self._filling.append(mark)
        # Only the latest needs to know, and a chain would keep every mark alive.
        if (older := self.current.previous) is not None:
            older.previous = None
        self.current = mark
        return mark

    def withdraw(self, mark: Mark) -> None:
        """Undo `add`, for a label that turned out to be a decorator."""
        mark.withdrawn = True
        if self.current is mark:
            self.current = mark.previous or self.unlabelled

    def hold(self, mark: Mark) -> None:
        """Make a mark that was just added the start of a `with` block."""
        self._scopes.append((mark, mark.previous.text if mark.previous else None))

    def release(self, mark: Mark, time_s: float) -> Mark | None:
        """End a `with` block, and go back to the label that held before it.

        Blocks in threads or tasks may end out of order. The later one then inherits that label.
        """
        scopes = self._scopes
        own = next((scope for scope in scopes[::-1] if scope[0] is mark), None)
        if own is None:
            return None
        later = list(itertools.takewhile(lambda scope: scope is not own, scopes[::-1]))
        scopes.remove(own)
        if not later:
            return self.add(time_s, own[1])
        self.notices[WindowWarning.LABELS_INTERLEAVE()] = None
        with suppress(ValueError):  # it has just ended too
            scopes[scopes.index(later[-1])] = (later[-1][0], own[1])
        return None

    def after(self, seen: int, most: int) -> tuple[list[tuple[float, str]], int]:
        """The newest of the marks that follow the first `seen`, and how many there are in all."""
        chunks = self._chunks[:]
        recent = [chunk[:] for chunk in chunks if isinstance(chunk, list)]
        total = sum(map(len, recent)) + sum(len(c) // 4 for c in chunks if isinstance(c, array))
        newest = list(itertools.chain(*recent))[::-1][: min(total - seen, most)][::-1]
        pairs = [(max(m.time_s, m.reached_s), m.text or "") for m in newest if not m.withdrawn]
        return [(time_s, encodable(text)) for time_s, text in pairs], total

    def rows(self) -> bytes:
        """Four doubles for each mark: its time, when it was reached, its number and its count."""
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
            rows.extend((mark.time_s, mark.reached_s, number, mark.count))
        return rows

    def count(self, amount: float, unit: str) -> None:
        """Add to the work done. An unusable count is a warning, as it must not stop the work."""
        if self.add_to_total(amount, unit):
            self.current.count += amount

    def add_to_total(self, amount: float, unit: str) -> bool:
        """Count work for the whole and for no label. False if it was unusable."""
        totals, thread = self._totals, get_ident()
        usable = amount == 0 or amount > _LEAST_COUNT
        if not (usable and amount + sum(totals.copy().values()) < math.inf):
            self.notices[WindowWarning.COUNT_UNUSABLE()] = None
            return False
        if totals and unit != self._unit:
            self.notices[WindowWarning.COUNT_OTHER_UNIT(unit=unit, counted=self._unit)] = None
            return False
        self._unit = unit
        totals[thread] = totals.get(thread, 0.0) + amount
        return True

    @property
    def work(self) -> tuple[float, str] | None:
        """The amount counted so far, and its unit."""
        if fetch := self.fetch_workers:
            fetch()
        return self.work_seen

    @property
    def work_seen(self) -> tuple[float, str] | None:
        """The same, without looking for more from workers."""
        return (sum(self._totals.copy().values()), self._unit) if self._totals else None


def encodable(text: str) -> str:
    """Escape what is not UTF-8, as in some file names, since it could not be saved."""
    return text.encode(errors="backslashreplace").decode()
