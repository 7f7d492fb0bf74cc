"""Labels and counts of other processes, as lines appended to a file.

A plain file, unlike a pipe, can neither block its writer nor send it SIGPIPE.

    text                  a label, dated when it is read
    @T "text"             a label at a time. The next four lines name it by that time.
    @hold T               it starts a `with` block
    @release T END        that block has ended
    @withdraw T           it was only a decorator
    @reached T AT         the GPU got there at this time
    @count N [T] "unit"   work done
"""

import json
import os
import re
from collections import OrderedDict
from contextlib import suppress

from ..platforms import MEASURABLE
from .marks import Mark, Marks, encodable

VARIABLE = "GPUENERGY_MARKS"
LEAD, COMMAND, TAIL = "(idle before)", "(command)", "(tail)"
"""The phases that `gpuenergy run` itself marks."""
_MAX_LABEL_BYTES = 4096
MAX_LINE_BYTES = 8 * _MAX_LABEL_BYTES
"""JSON writes a byte as up to six."""
_REMEMBERED = 8192
"""A line can name any of this many of the latest labels."""
_TIME = rb"([0-9]{1,12}\.[0-9]+)"
_STAMPED = re.compile(rb'@%s (".*")' % _TIME)
_COUNTED = re.compile(rb'@count ([0-9.e+-]+|nan|-?inf)(?: %s)? (".*")' % _TIME)
_CHANGED = re.compile(rb"@(hold|release|withdraw|reached) %s(?: %s)?" % (_TIME, _TIME))


def enclosing_path() -> str | None:
    """The file of the `gpuenergy run` above us, if there is one."""
    return os.environ.get(VARIABLE) if MEASURABLE else None


def label_line(time_s: float, text: str) -> str:
    return f"@{time_s:.7f} {json.dumps(text[:_MAX_LABEL_BYTES])}"


def change_line(change: str, *times_s: float) -> str:
    return " ".join([f"@{change}", *(f"{time_s:.7f}" for time_s in times_s)])


def count_line(amount: float, unit: str, time_s: float | None = None) -> str:
    stamp = "" if time_s is None else f" {time_s:.7f}"
    return f"@count {amount!r}{stamp} {json.dumps(unit[:_MAX_LABEL_BYTES])}"


def send(path: str, line: str) -> None:
    """Append a line. Its reader may have ended, or be on another node."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        try:
            os.write(descriptor, f"{line}\n".encode())
        finally:
            os.close(descriptor)


class LineReader:
    """Carries out lines on `marks`. Counts go towards the total of `whole`."""

    def __init__(self, marks: Marks, whole: Marks) -> None:
        self._marks, self._whole = marks, whole
        self._latest: OrderedDict[float, Mark] = OrderedDict()
        self._held: dict[float, Mark] = {}

    def take(self, line: bytes, seen_s: float) -> str:
        """Carry out a line that was read at `seen_s`, and return it as it would be passed on."""
        with suppress(ValueError):
            if parts := _COUNTED.fullmatch(line):
                self._count(float(parts[1]), parts[2], _cut(json.loads(parts[3])))
                return line.decode()
            if parts := _STAMPED.fullmatch(line):
                self._remember(self._marks.add(float(parts[1]), _cut(json.loads(parts[2]))))
                return line.decode()
        if parts := _CHANGED.fullmatch(line):
            self._change(parts[1], float(parts[2]), float(parts[3] or seen_s))
            return line.decode()
        text = line[:_MAX_LABEL_BYTES].decode(errors="replace").strip()
        self._marks.add(seen_s, text)
        return label_line(seen_s, text)

    def _count(self, amount: float, stamp: bytes | None, unit: str) -> None:
        if self._whole.add_to_total(amount, unit):
            if stamp and self._marks.current.text is None:
                self._marks.add(float(stamp), None)  # its time will tell whose label it is
            self._marks.current.count += amount

    def _remember(self, mark: Mark | None) -> None:
        if mark is not None:
            self._latest[mark.time_s] = mark
            if len(self._latest) > _REMEMBERED:
                self._latest.popitem(last=False)

    def _change(self, change: bytes, time_s: float, later_s: float) -> None:
        if change == b"release":
            if mark := self._held.pop(time_s, None):
                self._remember(self._marks.release(mark, later_s))
        elif mark := self._latest.get(time_s):
            if change == b"hold":
                self._marks.hold(self._held.setdefault(time_s, mark))
            elif change == b"withdraw":
                self._marks.withdraw(mark)
            else:
                mark.reached_s = later_s


def _cut(text: str) -> str:
    return encodable(text).encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")
