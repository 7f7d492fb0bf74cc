"""What the correction of a log starts from: the user's options, the log's rows, and warnings."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone, tzinfo
from numbers import Integral, Real
from typing import get_args

import numpy as np

from ...arrays import Floats
from ...devices.protocol import Source
from ...devices.selection import GpuChoice, parse_choice
from ...errors import GpuEnergyError
from ...notices import Notice, WarningCode
from ..cells import split_line
from ..selection import Windows

MAX_GPUS = 64
_RENAMINGS = r"(\s*[1-9][0-9]{0,4}=[^,=]+(,|$))+"


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The flags of `gpuenergy analyze`, which docs/reference/options.md describes."""

    gpu_name: str | None = None
    source: Source | None = None
    windows: Windows = ()
    gpus: GpuChoice = None
    columns: str | None = None
    gpu_count: int | None = None
    interval_s: float | None = None
    duration_s: float | None = None
    profile: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        parse_choice(self.gpus)
        if self.source not in (None, *get_args(Source)):
            raise GpuEnergyError(f"--source is buffer, instant or average, not {self.source!r}.")
        for flag, time_s in (("interval", self.interval_s), ("duration", self.duration_s)):
            if time_s is not None and not (_is_number(time_s, Real) and 1e-6 <= time_s < 1e9):
                raise GpuEnergyError(f"--{flag} takes a number of seconds above 0, not {time_s!r}.")
        if self.interval_s and self.duration_s:
            raise GpuEnergyError("Give --interval or --duration, not both.")
        if "=" in (self.columns or "") and not re.fullmatch(_RENAMINGS, self.columns or ""):
            raise GpuEnergyError("--columns takes every column's name, or some as in 2=power_w.")
        count = self.gpu_count
        if count is not None and not (_is_number(count, Integral) and 1 <= count <= MAX_GPUS):
            raise GpuEnergyError(f"--gpu-count takes a number from 1 to {MAX_GPUS}, not {count!r}.")

    @property
    def all_columns(self) -> list[str]:
        """The names in `columns`. Empty if it changes only some names, as in "2=power_w"."""
        return split_line(self.columns, ",") if self.columns and "=" not in self.columns else []

    @property
    def sets_times(self) -> bool:
        """Whether the options replace any times in the log."""
        return bool(self.interval_s or self.duration_s)


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


@dataclass
class GpuRows:
    """One GPU's rows, as columns by role."""

    facts: dict[str, str] = field(default_factory=dict)
    """Whichever of uuid, index, bus_id, serial, name, host and driver the log gives."""
    count: int = 0
    pieces: dict[str, list[tuple[int, Floats]]] = field(default_factory=lambda: defaultdict(list))
    """Each column in pieces, with the row at which each piece starts."""

    def add(self, columns: dict[str, Floats]) -> None:
        for role, values in columns.items():
            self.pieces[role].append((self.count, values))
        self.count += len(values)

    def column(self, role: str, *, release: bool = False) -> Floats:
        """Return a whole column, with NaN for missing rows. `release` frees the pieces' memory."""
        column = np.full(self.count, np.nan)
        for first, values in self.pieces.pop(role, ()) if release else self.pieces[role]:
            column[first : first + len(values)] = values
        return column


@dataclass
class LogClock:
    """How fine a log's times are, and the date of the first if the log gives it."""

    tick_s: float = np.inf
    """The finest step that the stamps can show, or infinity where they are plain numbers."""
    started_at: str | None = None
    origin_unix_s: float | None = None
    """The Unix time at which the rows' times are 0. Stamps with no zone are taken as local."""

    def set_start(self, unix_s: float, zone: tzinfo | None, time_s: float = 0.0) -> None:
        """Note the date of the first row, whose own time is `time_s`."""
        start = datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(seconds=unix_s)
        start = start.astimezone(zone) if zone else start.replace(tzinfo=None)
        self.started_at = start.isoformat(timespec="seconds")
        with suppress(ValueError, OverflowError, OSError):
            self.origin_unix_s = start.timestamp() - float(time_s)


@dataclass
class LogRows:
    """A log as it was read, before its times are repaired and its power is corrected."""

    name: str
    """The file's name, for messages."""
    gpus: list[GpuRows]
    clock: LogClock
    notices: list[Notice]
    host: str | None = None
    highest_true_w: float = 0.0
    """The highest value in a K20Power file's third column."""
    simulated: bool = False


class LogWarning(WarningCode):
    LAST_READING_CUT = "The last reading seems cut short and was left out."
    LINES_UNREAD = (
        "{count} of the log's lines could not be read and were left out. The first is {first}."
    )
    COLUMN_GUESSED = (
        "The log has no header, so column {column} was taken as power.draw. --columns names them "
        "all."
    )
    GPU_UNNAMED = "The log does not name its GPU. Give --gpu-name for a closer figure."
    GPU_NAME_UNUSED = "The log names its GPU {name}, so --gpu-name was not used."
    ALL_READINGS_MISSING = "The log has no power readings for this GPU, so its energy is unknown."
    READINGS_MISSING = "{missing} of {count} power readings are missing."
    SPARSE_LOG = (
        "The log has a reading only every {interval_s:.4g} s, so most of the time went unseen."
    )
    TIME_UNIT_ASSUMED = (
        "The log's times have no unit, and were taken as {taken}. If they are {other}, the energy "
        "is {factor:,} times too high: give {flag}"
    )
    ROWS_SORTED = "The log's rows were not in order of time, and were sorted."
    HOUR_SKIPPED = (
        "The log's times skip one hour. If that is the start of summer time and no readings were "
        "lost, the energy is whole and the duration is an hour too long."
    )
    COARSE_STAMPS = (
        "The log's stamps go in steps of {tick_s:g} s, so the rows within each were spread evenly. "
        "The edges of windows are no surer than that."
    )
    STRAY_STAMPS = "{count} stamps were out of order, and took their rows' places."
    CLOCK_WENT_BACK = (
        "The log's clock went back by {step_s:.6g} s at {time_s:.2f} s{more}. The readings were "
        "taken to go on unbroken."
    )
