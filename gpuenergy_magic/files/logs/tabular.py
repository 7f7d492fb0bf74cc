"""Reading the rows of any log that is a table, once its layout is known."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from ...errors import GpuEnergyError
from ...estimate.arrays import Flags, Floats, Indices
from ...estimate.status_log import COLUMNS
from .cells import Cells, Grid, NumberStyle, distinct, split_line
from .column_roles import IDENTITY_ROLES, POWER_ROLES, POWER_UNITS, STATUS_UNITS, Column, Layout
from .interleaving import refuse_mixed_gpus
from .load_options import MAX_GPUS, LoadOptions
from .log_rows import GpuRows, LogRows
from .log_text import Text
from .log_warnings import LogWarning
from .timestamps import StampReader

HeaderReader = Callable[[str], Layout | None]

_HEADER_WORDS = re.compile(r"power|pwr|watts|time|gpu", re.IGNORECASE)
_REASON_BITS = {"power_throttled": 0x84, "thermal_throttled": 0x60}
_IDENTITIES = {"uuid": r"(GPU|MIG)-\S+", "bus_id": r"\w+:\w+:\w+\.\w+", "serial": r"\d+"}
_HARMLESS = re.compile(r"\W*|\s*#(?!N/A|[A-Z/0]+[!?]).*|```\w*")
"""A blank line, a rule or a comment, but not a spreadsheet's error such as #VALUE!."""
_MISSING = re.compile(r"\[.*\]|N/?A|-|", re.IGNORECASE)


def read_table(
    text: Text, layout: Layout, first_line: int, options: LoadOptions, header_in: HeaderReader
) -> LogRows:
    """`first_line` counts from 0. `header_in` knows a header, which may bring other columns."""
    table = _Table(text, layout, first_line, options, header_in)
    for number, piece in text.pieces():
        if number == 1:
            number, piece = first_line + 1, "".join(piece.split("\n", first_line)[first_line:])
        table.add(number, piece)
    return table.finish()


class _Table:
    def __init__(
        self,
        text: Text,
        layout: Layout,
        first_line: int,
        options: LoadOptions,
        header: HeaderReader,
    ) -> None:
        self._text, self._layout, self._options, self._header_in = text, layout, options, header
        sample = [split_line(line, layout.delimiter) for line in text.head[first_line:]]
        places = [column.place for column in layout.columns.values()]
        cells = [row[place] for row in sample for place in places if place < len(row)]
        self._style = NumberStyle.of(cells, layout.delimiter)
        self._stamps = StampReader(self._style, layout.columns.get("time", Column(0)).scale)
        self._gpus: dict[tuple[str, int], GpuRows] = {}
        self._turns: dict[str, int] = {}
        self._hosts: set[str] = set()
        self._rows = self._unread = 0
        self._first_unread = ""

    def add(self, number: int, piece: str) -> None:
        while piece:
            number, piece = self._add_until_new_header(number, piece)

    def _add_until_new_header(self, number: int, piece: str) -> tuple[int, str]:
        """Returns what is left of the piece."""
        layout = self._layout
        if layout.header and layout.header in piece:
            piece = piece.replace(layout.header + "\n", "\n")
        grid = Grid(piece, layout.delimiter, layout.width)
        whole, good = self._whole_columns(grid)
        doubtful = np.sort(np.append(grid.misfits, grid.lines[~good]))
        lines = piece.split("\n") if len(doubtful) else []
        stop, following = len(lines) or np.inf, layout
        for index in doubtful.tolist():
            line = lines[index]
            header = self._header_in(line) if _HEADER_WORDS.search(line) else None
            if header and header.has_power and header.columns != layout.columns:
                stop, following = index, header
                break
            if not header and not _HARMLESS.fullmatch(line):
                self._first_unread = self._first_unread or f"line {number + index}: {line[:80]!r}"
                self._unread += 1
        self._store(grid, whole, good & (grid.lines < stop))
        if following is layout:
            return number, ""
        self._layout = following
        return number + int(stop) + 1, "\n".join(lines[int(stop) + 1 :])

    def _whole_columns(self, grid: Grid) -> tuple[dict[str, Floats], Flags]:
        """Time and power, and which lines are rows of data."""
        columns, whole = self._layout.columns, {}
        good = np.zeros(len(grid.lines), bool)
        for role in POWER_ROLES:
            if role in columns:
                cells = grid.column(columns[role].place)
                whole[role] = self._style.numbers(cells, POWER_UNITS, columns[role].scale or 1.0)
                unknown = np.flatnonzero(np.isnan(whole[role]))
                good |= ~np.isnan(whole[role])
                for cell, rows in distinct(cells[unknown]):
                    # With no times, an empty line cannot be told from an empty cell.
                    if _MISSING.fullmatch(cell := cell.strip()) and (cell or "time" in columns):
                        good[unknown[rows]] = True
        if column := columns.get("true_power"):
            whole["true_power"] = self._style.numbers(grid.column(column.place), POWER_UNITS)
        if "time" in columns and not self._options.sets_times:
            whole["time"] = self._stamps.read(self._time_cells(grid))
            good &= ~np.isnan(whole["time"])
        return whole, good

    def _time_cells(self, grid: Grid) -> Cells:
        columns = self._layout.columns
        return np.hstack([grid.column(columns[r].place) for r in ("date", "time") if r in columns])

    def _store(self, grid: Grid, whole: dict[str, Floats], good: Flags) -> None:
        status = self._status(grid)
        self._refuse_several_hosts(grid, good)
        for key, rows in self._by_gpu(grid, np.flatnonzero(good)):
            if key not in self._gpus:
                self._gpus[key] = self._new_gpu(grid, int(rows[0]), key[1])
            self._rows += len(rows)
            self._gpus[key].add(
                {role: values[rows] for role, values in whole.items()},
                {name: values[rows] for name, values in status.items()},
            )

    def _refuse_several_hosts(self, grid: Grid, good: Flags) -> None:
        """Each has a GPU 0, on the same bus, so only a UUID or serial number tells them apart."""
        columns = self._layout.columns
        if "host" in columns and not columns.keys() & {"uuid", "serial"}:
            cells = grid.column(columns["host"].place)[good]
            self._hosts |= {cell.strip() for cell, _ in distinct(cells)} - {""}
            if len(self._hosts) > 1:
                raise GpuEnergyError(
                    f"{self._text.name} holds rows of several hosts, and no uuid column tells "
                    "their GPUs apart. Analyse each host's rows on their own."
                )

    def _by_gpu(self, grid: Grid, good: Indices) -> Iterator[tuple[tuple[str, int], Indices]]:
        """Rows by the text that tells their GPU and, under --gpu-count, by their turn."""
        groups = [("", good)] if len(good) else []
        for role in IDENTITY_ROLES:
            if role in self._layout.columns:
                cells = grid.column(self._layout.columns[role].place)[good]
                found = [(cell.strip(), good[rows]) for cell, rows in distinct(cells)]
                pattern = _IDENTITIES.get(role, r"[^\[].*")
                named = [pair for pair in found if re.fullmatch(pattern, pair[0])]
                if named and not (role == "name" and self._options.gpu_count):
                    groups = _merged(named)
                    break
        count = (self._options.gpu_count or 1) if groups and not groups[0][0] else 1
        for identity, rows in groups:
            turn = self._turns.get(identity, 0)
            self._turns[identity] = turn + len(rows)
            for first in range(min(count, len(rows))):
                yield (identity, (turn + first) % count), rows[first::count]

    def _new_gpu(self, grid: Grid, row: int, turn: int) -> GpuRows:
        if len(self._gpus) == MAX_GPUS:
            raise GpuEnergyError(
                f"{self._text.name} seems to hold more than {MAX_GPUS} GPUs. If a column was "
                "mistaken for the GPU's index, name the columns with --columns."
            )
        facts = {"index": str(turn)} if (self._options.gpu_count or 1) > 1 else {}
        for role in (*IDENTITY_ROLES, "driver"):
            if role in self._layout.columns:
                cell, _ = next(distinct(grid.column(self._layout.columns[role].place)[row:][:1]))
                facts |= {} if _MISSING.fullmatch(cell.strip()) else {role: cell.strip()}
        return GpuRows(facts)

    def _status(self, grid: Grid) -> dict[str, Floats]:
        columns, status = self._layout.columns, {}
        for name in (*COLUMNS, "requested_limit_w"):
            if name in _REASON_BITS and (column := columns.get("reasons") or columns.get(name)):
                status[name] = _throttled(grid.column(column.place), _REASON_BITS[name])
            elif name in columns:
                status[name] = self._style.numbers(grid.column(columns[name].place), STATUS_UNITS)
        return status

    def finish(self) -> LogRows:
        name, stamps = self._text.name, self._stamps
        if not self._rows and not self._unread:
            raise GpuEnergyError(f"{name} has a header and no readings.")
        if self._unread > self._rows:
            raise GpuEnergyError(
                f"Most lines of {name} are not a row of {self._layout.width} columns with a time "
                f"and a power. The first is {self._first_unread}. --columns names the columns, "
                "and --interval replaces the times."
            )
        notices = list(self._text.notices)
        if self._unread:
            notices.append(LogWarning.LINES_UNREAD(count=self._unread, first=self._first_unread))
        gpus = [self._gpus[key] for key in sorted(self._gpus, key=self._order)]
        if self._options.gpu_count is None:
            for gpu in gpus:
                refuse_mixed_gpus(gpu, name, stamps.tick_s)
        return LogRows(name, gpus, stamps.tick_s, stamps.started_at, notices=notices)

    def _order(self, key: tuple[str, int]) -> tuple[str, str, str]:
        facts = self._gpus[key].facts
        return facts.get("index", "").zfill(9), facts.get("bus_id", ""), key[0]


def _merged(groups: list[tuple[str, Indices]]) -> list[tuple[str, Indices]]:
    """Cells that differ only in their padding name the same GPU."""
    merged: dict[str, Indices] = {}
    for identity, rows in groups:
        merged[identity] = np.union1d(merged[identity], rows) if identity in merged else rows
    return list(merged.items())


def _throttled(cells: Cells, bits: int) -> Floats:
    """From a mask of reasons, from "Active" and "Not Active", or from dmon's percentage."""
    shares = np.full(len(cells), np.nan)
    for cell, rows in distinct(cells):
        word = cell.strip().lower()
        if re.fullmatch(r"0x[0-9a-f]+", word):
            shares[rows] = bool(int(word, 16) & bits)
        elif word in ("active", "not active"):
            shares[rows] = word == "active"
        elif re.fullmatch(r"[0-9]+", word):
            shares[rows] = min(
                int(word) / (100 if bits == _REASON_BITS["power_throttled"] else 1), 1
            )
    return shares
