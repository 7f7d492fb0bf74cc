"""Time stamps as programs and spreadsheets write them, turned into seconds."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone

import numpy as np

from ...estimate.arrays import Floats
from .cells import Cells, NumberStyle, digits_value, shapes

DAY_S = 86400.0
TIME_UNITS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0}

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_STAMP = re.compile(
    r"\s*'?(?:(?P<date>0{8}|(?P<a>0{1,4}|[a-z]{3,9})[-/. ]+(?P<b>0{1,2}|[a-z]{3,9})[-/., ]+"
    r"(?P<c>0{1,4}))[\0\sT_,]+)?"
    r"(?P<first>0{1,2}):(?P<second>00)(?::(?P<third>00))?(?:[.,](?P<fraction>0{1,9}))?"
    r"\s*(?P<half>[AP]M)?\s*(?:(?P<zone>Z|UTC)|(?P<east>[-+])(?P<offset>00:?00))?\s*",
    re.IGNORECASE,
)


def is_stamp(cell: str) -> bool:
    return bool(_STAMP.fullmatch(re.sub(r"\d", "0", cell)))


class StampReader:
    """Reads a column of times piece by piece. They run on over midnight, from any origin."""

    def __init__(self, style: NumberStyle, scale: float | None = None) -> None:
        self.started_at: str | None = None
        self.tick_s = np.inf
        """The finest step that the stamps' layout can show. Infinity if they are numbers."""
        self._style, self._scale = style, scale
        self._days: list[int | None] = []
        self._elapsed_days = 0
        self._wrap_s: float | None = None
        self._last_s: float | None = None
        self._zone: timezone | None = None

    def read(self, cells: Cells) -> Floats:
        """NaN where a cell is no time."""
        time_s, dates = np.full(len(cells), np.nan), np.zeros(len(cells))
        for shape, rows in shapes(cells):
            if parts := _STAMP.fullmatch(shape):
                alike = cells if len(rows) == len(cells) else cells.take(rows, axis=0)
                time_s[rows], dates[rows] = self._clock_s(alike, parts), _date_code(alike, parts)
        if self.tick_s == np.inf:
            return self._plain_s(cells)
        if self._days or dates.any():
            time_s[dates == 0] = np.nan
        known = np.flatnonzero(~np.isnan(time_s))
        if len(known):
            extend = self._with_dates_s if dates.any() else self._unwrapped_s
            time_s[known] = extend(time_s[known], dates[known])
        return time_s

    def _clock_s(self, cells: Cells, parts: re.Match[str]) -> Floats:
        def field(name: str) -> Floats:
            return digits_value(cells, parts.string, parts.span(name))

        places = len(parts["fraction"] or "")
        first = field("first")
        if parts["half"]:
            first = first % 12 + (12 if parts["half"].upper() == "PM" else 0)
        clock_s: Floats = first * 60 + field("second")
        tick_s, wrap_s = 10.0**-places, DAY_S
        if parts["third"]:
            clock_s = clock_s * 60 + field("third")
        elif places:
            wrap_s = 3600.0  # a spreadsheet shows a stamp with a fraction as mm:ss.0
        else:
            clock_s, tick_s = clock_s * 60, 60.0
        self.tick_s, self._wrap_s = min(self.tick_s, tick_s), self._wrap_s or wrap_s
        if parts["offset"] or parts["zone"]:
            hours, minutes = np.divmod(field("offset"), 100)
            offset_s = (hours % 24 * 3600 + minutes % 60 * 60) * (-1 if parts["east"] == "-" else 1)
            self._zone = self._zone or timezone(timedelta(seconds=offset_s[0]))
            clock_s += self._zone.utcoffset(None).total_seconds() - offset_s
        clock_s += field("fraction") / 10.0**places
        return clock_s

    def _unwrapped_s(self, clock_s: Floats, _dates: Floats) -> Floats:
        wrap_s = self._wrap_s or DAY_S
        steps_s = np.diff(clock_s, prepend=clock_s[0] if self._last_s is None else self._last_s)
        # A clock that seems to go a long way back has come round again. Summer time is an hour.
        back_s = min(2 * 3600.0, wrap_s / 12)
        time_s: Floats = clock_s + wrap_s * np.cumsum(np.ceil((-steps_s - back_s) / wrap_s))
        self._last_s = float(time_s[-1])
        return time_s

    def _with_dates_s(self, clock_s: Floats, dates: Floats) -> Floats:
        firsts = np.flatnonzero(np.diff(dates, prepend=0))
        days = [self._advance(int(dates[row]), float(clock_s[row])) for row in firsts]
        time_s: Floats = clock_s + DAY_S * np.repeat(days, np.diff(firsts, append=len(dates)))
        return time_s

    def _advance(self, code: int, clock_s: float) -> float:
        """Days since the first date. 01/02 is read in whichever order makes the shorter step."""
        days = _ordinals(code)
        if not self._days and any(days):
            self._days = days
            if len(possible := {day for day in days if day}) == 1:
                start = datetime.fromordinal(possible.pop()) + timedelta(seconds=clock_s)
                self.started_at = start.replace(tzinfo=self._zone).isoformat(timespec="seconds")
        steps = [new - old for new, old in zip(days, self._days, strict=False) if new and old]
        if not steps:
            return np.nan
        self._days = [old and new for new, old in zip(days, self._days, strict=True)]
        self._elapsed_days += min(steps, key=abs)
        return self._elapsed_days

    def _plain_s(self, cells: Cells) -> Floats:
        values = self._style.numbers(cells, TIME_UNITS, self._scale or 1.0)
        known = values[~np.isnan(values)]
        if self._last_s is None and len(known):
            self._last_s = float(known[0])
            if self._scale is None:
                self._scale = _scale_by_size(known)
                values *= self._scale
            first_s = float(values[~np.isnan(values)][0])
            if self._scale == DAY_S:
                start = datetime(1899, 12, 30) + timedelta(seconds=first_s)
                self.started_at = start.isoformat(timespec="seconds")
            elif 1e9 < first_s < 4e9:
                start = datetime.fromtimestamp(first_s, timezone.utc)
                self.started_at = start.isoformat(timespec="seconds")
        return values


def _scale_by_size(values: Floats) -> float:
    """Times with no unit are seconds, unless they are plainly Unix or spreadsheet dates."""
    for scale in (1e-3, 1e-6, 1e-9):
        if 1e9 < values[0] * scale < 4e9:
            return scale
    in_days = 36500 < values[0] < 73000 and len(values) > 1 and np.median(np.diff(values)) < 8e-4
    return DAY_S if in_days else 1.0


def _date_code(cells: Cells, parts: re.Match[str]) -> Floats:
    """YYYYMMDD; or, where the year came last, the same with the two in their order, negated."""
    if not parts["a"]:
        return digits_value(cells, parts.string, parts.span("date"))
    a, b, c = (
        digits_value(cells, parts.string, parts.span(name)) + _month(parts[name]) for name in "abc"
    )
    if parts["a"] == "0000":
        return a * 10000 + b * 100 + c
    year: Floats = c + 2000 * (c < 100)
    if parts["b"].isalpha() or "." in parts["date"]:
        return year * 10000 + b * 100 + a
    return (year * 10000 + a * 100 + b) * (1 if parts["a"].isalpha() else -1)


def _month(text: str) -> int:
    return _MONTHS.index(text[:3].lower()) + 1 if text[:3].lower() in _MONTHS else 0


def _ordinals(code: int) -> list[int | None]:
    """The day with the month read first, and with the day read first. None is impossible."""
    year, first, second = abs(code) // 10000, abs(code) // 100 % 100, abs(code) % 100
    days: list[int | None] = [None, None]
    for order, pair in enumerate(
        [(first, second), (second, first) if code < 0 else (first, second)]
    ):
        with suppress(ValueError):
            days[order] = date(year, *pair).toordinal() if 1900 < year < 9000 else None
    return days
