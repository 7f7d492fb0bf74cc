"""The labels and counts of one window."""

import math

from ..notices import Notice
from .window_warnings import WindowWarning


class Marks:
    """It has no lock, which a fork or a signal handler could find held."""

    def __init__(self) -> None:
        self.labels: list[tuple[float, str]] = []
        self.notices: dict[Notice, None] = {}
        self._counts: list[float] = []
        self._unit = ""

    def add(self, time_s: float, text: str) -> None:
        """Start a phase. A time before the window's start means the start."""
        self.labels.append((time_s, encodable(text)))

    def after(self, seen: int, most: int) -> tuple[list[tuple[float, str]], int]:
        """The newest of the marks that follow the first `seen`, and how many there are in all."""
        total = len(self.labels)
        return self.labels[max(seen, total - most) : total], total

    def count(self, amount: float, unit: str) -> None:
        """Add to the work done. An unusable count is a warning, as it must not stop the work."""
        if not 0 <= amount < math.inf:
            self.notices[WindowWarning.COUNT_UNUSABLE()] = None
        elif self._counts and unit != self._unit:
            self.notices[WindowWarning.COUNT_OTHER_UNIT(unit=unit, counted=self._unit)] = None
        else:
            self._unit = unit
            self._counts.append(float(amount))

    @property
    def work(self) -> tuple[float, str] | None:
        """The amount counted so far, and its unit."""
        return (sum(self._counts), self._unit) if self._counts else None


def encodable(text: str) -> str:
    """Escape what is not UTF-8, as in some file names, since it could not be saved."""
    return text.encode(errors="backslashreplace").decode()
