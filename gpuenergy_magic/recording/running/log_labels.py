"""The labels that a run log keeps. One phase stands for each crowd of brief ones."""

import math
import threading
from collections import deque

from ..marks import Marks

MANY_LABELS = "(many labels)"
_BRIEF_S, _CROWD = 0.3, 3
"""From the third label in a row that follows this closely, they are a crowd."""
_POSTED, _READ_AT_ONCE = 32, 8192


class LogLabels:
    """Follows a window's marks, from any thread."""

    def __init__(self, marks: Marks) -> None:
        self._marks, self._lock = marks, threading.RLock()
        self._kept: deque[tuple[float, str]] = deque(maxlen=_POSTED)
        self._seen = self._count = self._in_a_row = 0
        self._latest = (-math.inf, "")

    def newest(self, time_s: float) -> tuple[list[tuple[float, str]], int]:
        """The newest few as of a time, and how many there have been in all."""
        with self._lock:
            news, self._seen = self._marks.after(self._seen, _READ_AT_ONCE)
            for label in news:
                self._end_crowd(label[0])
                self._in_a_row += 1
                if self._in_a_row <= _CROWD:
                    self._keep((label[0], MANY_LABELS) if self._in_a_row == _CROWD else label)
                self._latest = label
            self._end_crowd(time_s)
            return list(self._kept), self._count

    def _end_crowd(self, time_s: float) -> None:
        """A label that has lasted is no part of the crowd before it."""
        if time_s - self._latest[0] >= _BRIEF_S:
            if self._in_a_row >= _CROWD:
                self._keep(self._latest)
            self._in_a_row = 0

    def _keep(self, label: tuple[float, str]) -> None:
        self._kept.append(label)
        self._count += 1
