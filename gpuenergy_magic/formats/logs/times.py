"""Reading a log's times as seconds, and repairing what a clock or a spreadsheet did to them."""

import re
from contextlib import suppress
from datetime import datetime, timezone, tzinfo

import numpy as np

from ...arrays import Floats, Indices, running_total
from ...errors import GpuEnergyError
from ...notices import Notice
from ..cells import TIME_UNITS, number_sql, quoted
from .inputs import LogClock, LogWarning

STAMP = re.compile(
    r"(?i)^[\s'\[]*([\w\s,./-]{0,30}?)[\sT_,]*(\d\d?:(?:\d\d?:\d\d?|\d\d))"
    r"(?:[.,:](\d{1,6})\d*)?"
    r"\s*([AP]M)?\s*([A-Z]{1,4}|[-+]\d\d(?::?\d\d)?)?( \d{4})?[\s\]]*$"
)
_PARTS = ["day", "clock", "fraction", "half", "zone", "year"]
"""The names of the groups in `STAMP`."""
NO_COLONS = (
    r"^\s*(20\d\d-?[01]\d-?[0-3]\d|\d\d?\.\d\d?\.\d{4} )[T_ -]?"
    r"([0-2]\d)[-._]?([0-5]\d)[-._]?([0-5]\d)(\D.*|)$"
)
"""A stamp such as 20250314_135930. `_WITH_COLONS` rewrites it as a `STAMP`."""
_WITH_COLONS = r"\1 \2:\3:\4\5"
_ISO = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?")
_NO_YEAR = re.compile(r"|[A-Za-z]{3} +\d\d?|\d+ days?")
_WITH_UNIT = re.compile(r"[\d.,]+ ?[a-zA-Z]+")
_DATES = ("%d.%m.%y", "%d %b %y", "%d %B %y", "%b %d %y", "%B %d %y")
_YEAR_FIRST = ("%Y %m %d", "%Y.%m.%d", "%Y %b %d", "%Y%m%d")
_DAY_S = 86400
_HOUR_S = 3600
_1900_TO_1970_S = 2_208_988_800
"""DuckDB puts a time with no date on 1 January 1900. Spreadsheets count days from then too."""
_SAMPLE_ROWS = 200_000
_LEAST_UPDATES = 5
_SHORTEST_UPDATE_MS, _LONGEST_UPDATE_MS = 12, 1100
"""Sensors update every 14 to 1000 ms."""
_MIN_INTERVAL_S = 0.004
"""No sensor updates this often. Sorted times that lie closer are durations of steps."""


class StampReader(LogClock):
    """Reads a column of times, piece by piece, as seconds that continue past midnight."""

    def __init__(self, sample: list[str]) -> None:
        cells = [re.sub(NO_COLONS, _WITH_COLONS, cell) for cell in sample]
        self._lacks_colons = cells != sample
        stamps = [stamp for stamp in map(STAMP.match, cells) if stamp]
        decimals = max((len(stamp[3] or "") for stamp in stamps), default=0)
        has_seconds = any(stamp[2].count(":") == 2 for stamp in stamps)
        super().__init__()
        if stamps:
            self.tick_s = 10.0**-decimals if has_seconds or decimals else 60
        self._iso = all(_ISO.fullmatch(stamp[0]) for stamp in stamps)
        self.dated = any(not _NO_YEAR.fullmatch(stamp[1] + (stamp[6] or "")) for stamp in stamps)
        # A spreadsheet shows a stamp with a fraction as mm:ss.0.
        self._wrap_s = _HOUR_S if decimals and not has_seconds else _DAY_S
        self._zone: tzinfo | None = None
        with suppress(ValueError, IndexError):
            zone = re.sub(r"^(.\d\d)$", r"\1:00", stamps[0][5] or "").replace("UTC", "Z")
            self._zone = datetime.strptime(zone, "%z").tzinfo
        self._last_us: Floats | None = None
        self._elapsed_us = 0.0
        self._scale = 1.0 if any(map(_WITH_UNIT.fullmatch, sample)) else 0.0
        """What turns a plain number into seconds, or 0 until that is known."""
        self.unit_assumed = False
        """Whether the times are plain numbers with no unit, which are taken as seconds."""

    def sql(self, cell: str, mark: str, scale: float | None) -> dict[str, str]:
        """Return the expressions to select for `seconds`.

        A date such as 01/02 is read twice: month first as "time", and day first as "swapped".
        """
        if self.tick_s == np.inf:
            self._scale = 1.0 if scale else self._scale
            return {"time": number_sql(cell, mark, TIME_UNITS, scale or 1)}
        if self._lacks_colons:
            cell = f"regexp_replace({cell}, {quoted(NO_COLONS)}, {quoted(_WITH_COLONS)})"
        if self._iso:
            return {"time": f"coalesce(epoch_us(try_cast({cell} AS TIMESTAMP))::DOUBLE, 'NaN')"}
        stamp = f"(regexp_extract({cell}, {quoted(STAMP.pattern)}, {_PARTS}))"
        day, clock, fraction, half, zone, year = (f"{stamp}['{part}']" for part in _PARTS)
        clocks = ["%H:%M:%S.%f", "%I:%M:%S.%f%p", "%H:%M.%f", "%I:%M.%f%p"]
        time = f"{clock} || '.' || rpad({fraction}, 6, '0') || {half}"
        time = f"try_strptime({time}, {['%M:%S.%f'] if self._wrap_s == _HOUR_S else clocks})"
        offset = f"try_cast(rpad(replace({zone}, ':', ''), 5, '0') AS INT)"
        offset = f"coalesce({offset}, 0)"  # as hhmm, or 0 for a zone's name
        offset_s = f"({offset} // 100 * 3600 + {offset} % 100 * 60)"
        time_us = f"epoch_us({time}) + ({_1900_TO_1970_S} - {offset_s}) * 1e6"
        weekday = "(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|[-/, ]+"
        day = f"trim(regexp_replace({day} || {year}, '{weekday}', ' ', 'g'))"
        expressions = {}
        for name, order in (("time", "%m %d %y"), ("swapped", "%d %m %y")):
            forms = [form.replace("%y", y) for y in ("%y", "%Y") for form in (order, *_DATES)]
            day_us = f"epoch_us(try_strptime({day}, {[*forms, *_YEAR_FIRST]}))"
            expressions[name] = f"coalesce({time_us} + {day_us if self.dated else 0}, 'NaN')"
        return expressions

    def seconds(self, selected: dict[str, Floats]) -> Floats:
        """Remove the times from the selected columns, and return them. A bad cell gives NaN."""
        if self.tick_s == np.inf:
            return self._from_numbers(selected.pop("time"))
        times_us = np.array(
            [selected.pop(name) for name in ("time", "swapped") if name in selected]
        )
        times_us[np.abs(times_us / 1e6) > 3 * _1900_TO_1970_S] = np.nan  # as in the year 24
        time_s = np.full(times_us.shape[1], np.nan)
        known = ~np.isnan(times_us).all(axis=0)
        if not (times_us := times_us.compress(known, axis=1)).size:
            return time_s
        if self._last_us is None:
            self._last_us = first_us = times_us[:, :1]
            if self.dated and np.nanmin(first_us) == np.nanmax(first_us):
                self.set_start(np.nanmin(first_us) / 1e6, self._zone)
        steps_us = np.diff(times_us, prepend=self._last_us)
        # Of the two orders of a date, the one that makes the shorter step is right.
        swapped = (np.abs(steps_us[-1]) < np.abs(steps_us[0])) | np.isnan(steps_us[0])
        step_us = np.nan_to_num(np.where(swapped, steps_us[-1], steps_us[0]))
        if not self.dated:
            # A step back by over a twelfth of the dial means that the clock has wrapped around.
            # The end of summer time is a smaller step.
            step_us += self._wrap_s * 1e6 * np.ceil(-step_us / (self._wrap_s * 1e6) - 1 / 12)
        elapsed_us = self._elapsed_us + np.cumsum(step_us)
        self._last_us, self._elapsed_us = times_us[:, -1:], elapsed_us[-1]
        time_s[known] = elapsed_us / 1e6
        return time_s

    def _from_numbers(self, values: Floats) -> Floats:
        """Scale numbers to seconds. With no unit, only Unix times and spreadsheet days need it."""
        values = np.where(np.abs(values) < 1e20, values, np.nan)
        if self._last_us is None and len(known := values[~np.isnan(values)]):
            self._last_us, first = known[:1], known[0]
            # The years 2000 to 2100, in steps of up to about a minute.
            days = 36500 < first < 73000 and len(known) > 1 and np.median(np.diff(known)) < 8e-4
            unix = [scale for scale in (1, 1e-3, 1e-6, 1e-9) if 1e9 < first * scale < 4e9]
            self.unit_assumed = not (self._scale or days or unix)
            self._scale = self._scale or (unix[0] if unix else _DAY_S if days else 1.0)
            if self._scale == _DAY_S:
                self.set_start((first - 2) * _DAY_S - _1900_TO_1970_S, None, first * _DAY_S)
            elif 1e9 < first * self._scale < 4e9:
                self.set_start(first * self._scale, timezone.utc, first * self._scale)
        return values * self._scale


def usual_interval_s(time_s: Floats) -> float:
    """Return the median time between rows, or 0 if time never advances."""
    steps_s = np.diff(time_s)[:: len(time_s) // _SAMPLE_ROWS | 1]
    steps_s = steps_s[steps_s > 0]
    # Take the lower of two middle values, as the upper may be a gap.
    return float(np.quantile(steps_s, 0.5, method="lower")) if len(steps_s) else 0.0


def seem_milliseconds(time_s: Floats, power_w: Floats) -> bool:
    """Return whether readings change as a sensor's updates do, if the times are in milliseconds.

    A sensor never holds each of its values for many seconds.
    """
    changes = np.flatnonzero(np.diff(power_w)) + 1
    if len(np.unique(power_w[changes])) < _LEAST_UPDATES:
        return False
    usual = np.median(holds := np.diff(time_s[changes]))
    regular = np.mean(np.abs(holds - usual) < usual / 4) > 0.7
    like_updates = regular and _SHORTEST_UPDATE_MS < usual < _LONGEST_UPDATE_MS
    return bool(like_updates and np.median(np.diff(changes)) >= 4)


def could_be_milliseconds(time_s: Floats, power_w: Floats) -> bool:
    """Return whether the times would also make a believable log if they were milliseconds.

    Loggers do not read every millisecond. One that nearly does sees each value many times.
    """
    step = usual_interval_s(time_s)
    if (time_s % 1).any():  # a fraction says seconds, unless the rows would then be very sparse
        return step > _SHORTEST_UPDATE_MS
    edges = [0, *np.flatnonzero(np.diff(power_w)) + 1, -1]
    is_held = np.median(np.diff(time_s[edges])) > _SHORTEST_UPDATE_MS and np.ptp(time_s) > 500
    return step > (1 if is_held else 2)


def repair_timestamps(
    time_s: Floats, tick_s: float, name: str, notices: list[Notice]
) -> tuple[Floats, Indices | slice]:
    """Return times that never decrease, and the rows in their order. Warnings go to `notices`."""
    order: Indices | slice = slice(None)
    back, forward = np.sum(time_s[1:] < time_s[:-1]), np.sum(time_s[1:] > time_s[:-1])
    if back > 9 * forward:  # newest row first
        order = slice(None, None, -1)
    elif back > max(3, 0.05 * len(time_s)):  # shuffled
        order = np.argsort(time_s, kind="stable")
        short_s, long_s = np.quantile(np.diff(np.unique(time_s)), [0.2, 0.8])
        if not _MIN_INTERVAL_S < long_s < 5 * short_s:
            raise GpuEnergyError(
                f"The times in {name} are out of order, and keep no pace once sorted. If they are "
                "durations, give the time between readings with --interval. If the rows are of "
                "several GPUs, call the column that tells them apart gpu in --columns."
            )
        notices.append(LogWarning.ROWS_SORTED())
    time_s = time_s[order]
    many_equal = np.count_nonzero(time_s[1:] == time_s[:-1]) > 0.2 * len(time_s)
    # Where the stamps skip ticks, rows that share one are the same moment read again.
    if many_equal and (step_s := usual_interval_s(time_s) or tick_s) <= 1.5 * tick_s:
        time_s = _spread(time_s, min(tick_s, step_s), name, notices)
    if (time_s[1:] < time_s[:-1]).any():
        time_s = _without_back_steps(time_s, notices)
    steps_s = np.diff(time_s)
    if (np.abs(steps_s - _HOUR_S) < min(3 * usual_interval_s(time_s), 60)).any():
        notices.append(LogWarning.HOUR_SKIPPED())
    return time_s, order


def _spread(time_s: Floats, tick_s: float, name: str, notices: list[Notice]) -> Floats:
    """Spread the rows that share a coarse stamp evenly over its tick."""
    firsts = np.flatnonzero(np.diff(time_s, prepend=np.nan) != 0)
    if tick_s > 1.5 or len(firsts) < 2:
        raise GpuEnergyError(
            f"Many rows of {name} share one time stamp, as when a spreadsheet has dropped the "
            "seconds. Use the original log, or give the time between readings with --interval."
        )
    counts = np.diff(firsts, append=len(time_s))
    # The first and last stamps hold only a part of a tick's rows.
    slots = counts.astype(float)
    usual = np.median(counts[1:-1] if len(counts) > 2 else counts.max())
    slots[[0, -1]] = np.maximum(slots[[0, -1]], usual)
    origins = firsts.astype(float)
    origins[0] -= slots[0] - counts[0]
    places = np.arange(len(time_s)) + 0.5 - np.repeat(origins, counts)
    notices.append(LogWarning.COARSE_STAMPS(tick_s=tick_s))
    spread_s: Floats = time_s + tick_s * places / np.repeat(slots, counts)
    return spread_s


def _without_back_steps(time_s: Floats, notices: list[Notice]) -> Floats:
    """Replace single wrong stamps, and continue the times where the clock was set back."""
    interval_s = usual_interval_s(time_s)
    # A row out of line with both neighbours has a wrong stamp. The clock did not step.
    across_s = time_s[2:] - time_s[:-2]
    stray = (time_s[1:-1] < time_s[:-2]) | (time_s[1:-1] > time_s[2:])
    stray = np.pad(stray & (across_s >= 0) & (across_s < 4 * interval_s), 1)
    if stray.any():
        rows = np.arange(len(time_s))
        time_s = np.interp(rows, rows[~stray], time_s[~stray])
        notices.append(LogWarning.STRAY_STAMPS(count=int(stray.sum())))
    steps_s = np.diff(time_s)
    if len(back := np.flatnonzero(steps_s < 0)):
        more = f", and {len(back) - 1} more times" if len(back) > 1 else ""
        step_s, at_s = float(-steps_s[back[0]]), float(time_s[back[0]] - time_s[0])
        notices.append(LogWarning.CLOCK_WENT_BACK(step_s=step_s, time_s=at_s, more=more))
        time_s = time_s + running_total(np.where(steps_s < 0, interval_s - steps_s, 0))
    return np.maximum.accumulate(time_s)
