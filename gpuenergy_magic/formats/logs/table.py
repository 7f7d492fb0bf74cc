"""Reading the rows of any log that is a table, once its layout is known."""

import re
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from ...arrays import Flags
from ...devices.possible import LEAST_LIMIT_W
from ...errors import GpuEnergyError
from ...estimate.status_log import COLUMNS
from ...notices import Notice
from ..cells import TIME_UNITS, decimal_mark, number_sql, quoted, select, split_line
from ..text_file import HEAD_LINES, TextFile
from .columns import IDENTITY_ROLES, POWER_ROLES, ROLES, LogColumn, TableLayout
from .header import parse_header, resolve_columns
from .inputs import MAX_GPUS, GpuRows, LoadOptions, LogRows, LogWarning
from .interleaving import refuse_mixed_gpus, refuse_other_parts
from .times import StampReader, could_be_milliseconds, seem_milliseconds, usual_interval_s

_LONGEST_INTERVAL_DAYS = 11 / 86400
_LONGEST_INTERVAL_S = 7200
_HEADER_WORDS = re.compile(r"power|pwr|watt|time|gpu", re.IGNORECASE)
_REASON_BITS = {"power_throttled": 0x84, "thermal_throttled": 0x60}
"""The bits of NVML's mask of clock event reasons."""
_IDENTITY_CELLS = {"uuid": r"(GPU|MIG)-\S+", "bus_id": r"\w+:\w+:\w+\.\w+", "serial": r"\d+"}
_HARMLESS = re.compile(r"\W*(\^C)?|\s*#(?!N/A|[A-Z/0]+[!?]).*|```\w*|[,;]{2}.*GPU \[#\d+\]: .*")
"""A blank line, a rule, a comment or HWiNFO's list of sensors, but not an error such as #VALUE!."""
_MISSING = r"(?i)\s*(\[.*\]|N/?A|NaN|None|null|-)\s*"


def read_table(
    text: TextFile,
    layout: TableLayout,
    pieces: Iterable[str],
    options: LoadOptions,
    first_line: int | None = None,
) -> LogRows:
    """Return each GPU's rows. Without `first_line`, messages count readings in place of lines."""
    reader = _TableReader(text.name, layout, options, first_line)
    for piece in pieces:
        while piece:
            piece = reader.add_until_new_header(piece)
    return reader.finish(text)


class _TableReader:
    """Sorts a table's rows by GPU, piece by piece, and counts the lines that it cannot read."""

    def __init__(
        self, name: str, layout: TableLayout, options: LoadOptions, first_line: int | None
    ) -> None:
        self._name, self._layout, self._options = name, layout, options
        self._noun, self._line = ("line", first_line) if first_line else ("reading", 1)
        self._sql: dict[str, str] = {}
        self._identity: list[str] = []
        """The roles of the columns that say which GPU a row belongs to."""
        self._stamps: StampReader | None = None
        self._gpus: dict[tuple[str, ...], GpuRows] = {}
        self._by_hash: dict[int, GpuRows | None] = {}
        """The GPU for each hash of the identity cells. None if those cells name no GPU."""
        self._rows, self._unread, self._first_unread = 0, 0, ""

    def _write_query(self, piece: str) -> None:
        """Write the SQL for this layout. A line gives one row for each GPU that it holds."""
        layout, columns = self._layout, self._layout.columns
        sample = layout.with_sample(piece.split("\n", HEAD_LINES)[:HEAD_LINES]).cells
        cells = {role: sample[column.place] for role, column in columns.items()}
        mark = decimal_mark([cell for own in cells.values() for cell in own], layout.delimiter)
        roles = [role for role in IDENTITY_ROLES if role != "name" or not self._options.gpu_count]
        identity = [r for r in roles if any(_names_gpu(r, cell) for cell in cells.get(r, ()))][:1]
        if "host" in columns and not {"uuid", "serial"} & set(identity):
            identity.insert(0, "host")  # each host has a GPU 0, on the same bus
        self._identity, self._by_hash, width = identity, {}, len(layout.names)
        hashed = "".join(f", trim(c{columns[role].place})" for role in identity)
        self._sql = {
            "hash": f"hash(0{hashed})",
            "fits": f"c{width - 1} IS NOT NULL AND coalesce(trim(c{width}), '') = ''",
        }
        gpus = [_values_sql(gpu, mark) for gpu in layout.gpus.values()]
        for role in {role: None for gpu in gpus for role in gpu}:
            each = [gpu.get(role, "'NaN'::DOUBLE") for gpu in gpus]
            self._sql[role] = f"unnest([{', '.join(each)}])" if len(each) > 1 else each[0]
        if "time" in columns and not self._options.sets_times:
            times, cell = cells["time"], f"c{columns['time'].place}"
            without_date = StampReader(times)
            if "date" in columns and without_date.tick_s < np.inf and not without_date.dated:
                times = list(map("{} {}".format, cells["date"], times))
                cell = f"c{columns['date'].place} || ' ' || {cell}"
            self._stamps = self._stamps or StampReader(times)
            self._sql |= self._stamps.sql(cell, mark, columns["time"].scale)

    def add_until_new_header(self, piece: str) -> str:
        """Add a piece's rows up to any header with other columns, and return the rest of it."""
        layout, per_line = self._layout, len(self._layout.gpus)
        if not self._sql:
            self._write_query(piece)
        selected = select(self._sql, piece, layout.delimiter, len(layout.names))
        hashes, good = selected.pop("hash"), selected.pop("fits")
        good &= np.any(
            [np.isfinite(selected[role]) for role in POWER_ROLES if role in selected], axis=0
        )
        if self._stamps and "time" in selected:
            selected["time"][~good] = np.nan
            selected["time"] = self._stamps.seconds(selected)
            good &= ~np.isnan(selected["time"])
        # A row's turn is its GPU's place in the line or, with --gpu-count, in the round of lines.
        rows = np.arange(len(hashes))
        count = 1 if self._identity or per_line > 1 else self._options.gpu_count or 1
        turns = rows % per_line if count == 1 else (self._rows + np.cumsum(good) - 1) % count
        hashes += turns.astype(np.uint64)
        keys = np.unique(hashes[good])[: 4 * MAX_GPUS].tolist()
        lines = cache(lambda: piece.split("\n"))  # slow, and most pieces never need it
        stop, new_header = self._next_header(lines, good)
        done = rows >= stop * per_line
        for key in keys:
            if (own := good & (hashes == np.uint64(key)) & ~done).any():
                if key not in self._by_hash:
                    row = int(own.argmax())
                    self._by_hash[key] = self._gpu(lines()[row // per_line], int(turns[row]), count)
                if gpu := self._by_hash[key]:
                    gpu.add({role: values.compress(own) for role, values in selected.items()})
                    self._rows, done = self._rows + int(own.sum()), done | own
        for index in np.unique(rows[~done] // per_line).tolist():
            self._note_unread(self._line + index, lines()[index])
        self._line += min(stop + 1, len(rows) // per_line)
        if new_header is None:
            return ""
        rest = lines()[stop + 1 :]
        sampled = new_header.with_sample(rest[:HEAD_LINES])
        self._layout, self._sql = resolve_columns(sampled, self._name, self._options), {}
        return "\n".join(rest)

    def _note_unread(self, number: int, line: str) -> None:
        if not (line == self._layout.header or _HARMLESS.fullmatch(line) or _header(line)):
            self._first_unread = self._first_unread or f"{self._noun} {number}: {line[:80]!r}"
            self._unread += 1

    def _next_header(
        self, lines: Callable[[], list[str]], good: Flags
    ) -> tuple[int, TableLayout | None]:
        """Return the index and layout of the first header that brings other columns."""
        current = parse_header(self._layout.header or "") or self._layout
        for index in (np.flatnonzero(~good) // len(self._layout.gpus)).tolist():
            header = None if self._options.columns else _header(lines()[index])
            if header and header.power_places and _reading_plan(header) != _reading_plan(current):
                return index, header
        return len(good), None

    def _gpu(self, line: str, turn: int, count: int) -> GpuRows | None:
        """Return the GPU that a row belongs to, or None if its identity cell names no GPU."""
        number, columns = list(self._layout.gpus.items())[turn if count == 1 else 0]
        cells = split_line(line, self._layout.delimiter) + [""] * len(self._layout.names)
        roles = columns.keys() & {*IDENTITY_ROLES, "host", "driver"}
        facts = {role: cells[columns[role].place] for role in roles}
        if not all(_names_gpu(role, facts[role]) for role in self._identity if role != "host"):
            return None
        facts = {role: c for role, c in facts.items() if c and not re.fullmatch(_MISSING, c)}
        if number or count > 1:
            facts["index"] = number or str(turn)
        key = (*(facts.get(role, "") for role in self._identity), number or str(turn))
        if key not in self._gpus and len(self._gpus) == MAX_GPUS:
            place = columns[self._identity[-1]].place if self._identity else -1
            raise GpuEnergyError(
                f"{self._name} seems to hold more GPUs than the limit of {MAX_GPUS}. If column "
                f"{place + 1} does not tell GPUs apart, give {self._layout.flag({place: 'skip'})}"
            )
        if found := re.fullmatch(r"(?i)(?:cuda|gpu)[ :_-]?([0-9]+)", facts.get("index", "")):
            facts["index"] = found[1]
        return self._gpus.setdefault(key, GpuRows(facts))

    def finish(self, text: TextFile) -> LogRows:
        if self._unread > self._rows:
            raise GpuEnergyError(
                f"Most lines of {self._name} are not a row of {len(self._layout.names)} columns "
                f"with a time and a power. The first is {self._first_unread}. If only its times "
                "are at fault, --interval SECONDS replaces them."
            )
        if not self._rows:
            raise GpuEnergyError(f"{self._name} has a header and no readings.")
        if self._unread:
            text.notices.append(
                LogWarning.LINES_UNREAD(count=self._unread, first=self._first_unread)
            )
        stamps = self._stamps or StampReader([])
        gpus = [gpu for _, gpu in sorted(self._gpus.items(), key=_order)]
        for role in {"index", "name"} & set(self._identity):
            if len(gpus) > 1 or role == "index":  # a single name may be that of a run
                refuse_other_parts((gpu.facts.get(role, "") for gpu in gpus), self._name)
        if stamps.unit_assumed:
            text.notices += self._check_time_unit(gpus[0])
        elif stamps.tick_s == 60 and not stamps.dated:
            flag = f"--interval {usual_interval_s(gpus[0].column('time')) / 60:g}"
            warning = LogWarning.TIME_UNIT_ASSUMED
            text.notices.append(warning(taken="hh:mm", other="mm:ss", factor=60, flag=flag))
        for gpu in gpus if self._options.gpu_count is None else ():
            refuse_mixed_gpus(gpu, self._name, stamps.tick_s, self._options.source)
        return LogRows(self._name, gpus, stamps, text.notices)

    def _check_time_unit(self, gpu: GpuRows) -> list[Notice]:
        """Refuse times with no unit that cannot be seconds, and warn of those that may not be."""
        role = next(role for role in POWER_ROLES if role in gpu.pieces)
        time_s, power_w = (gpu.pieces[name][0][1] for name in ("time", role))
        order = np.argsort(time_s, kind="stable")
        time_s, power_w = time_s[order], power_w[order]
        place = self._layout.columns["time"].place
        flags = {unit: self._layout.flag({place: f"time_{unit}"}) for unit in TIME_UNITS}
        interval = usual_interval_s(time_s)  # in the unit that is in question
        if interval > _LONGEST_INTERVAL_S:
            sign, units = "are too far apart for seconds", ["ms", "us", "ns", "s"]
        elif 0 < interval < _LONGEST_INTERVAL_DAYS and np.ptp(time_s) < 1:
            sign, units = "are as close together as a spreadsheet's parts of a day", ["days", "s"]
        elif seem_milliseconds(time_s, power_w):
            sign, units = "its power changes as if they were milliseconds", ["ms", "s"]
        elif could_be_milliseconds(time_s, power_w):
            warning = LogWarning.TIME_UNIT_ASSUMED
            return [warning(taken="seconds", other="milliseconds", factor=1000, flag=flags["ms"])]
        else:
            return []
        ways = "".join(f"\nIf they are in {unit}, give {flags[unit]}" for unit in units)
        raise GpuEnergyError(f"The times in {self._name} have no unit, and {sign}.{ways}")


def _order(item: tuple[tuple[str, ...], GpuRows]) -> tuple[str, ...]:
    facts = item[1].facts
    return facts.get("index", "").zfill(9), facts.get("bus_id", ""), *item[0]


def _reading_plan(layout: TableLayout) -> dict[tuple[str, str], tuple[int, float | None]]:
    """Return where each GPU's values are, and their units. A header's spelling does not matter."""
    return {
        (gpu, role): (column.place, column.scale)
        for gpu, columns in layout.gpus.items()
        for role, column in columns.items()
    }


def _header(line: str) -> TableLayout | None:
    return parse_header(line) if _HEADER_WORDS.search(line) else None


def _names_gpu(role: str, cell: str) -> bool:
    return bool(re.fullmatch(_IDENTITY_CELLS.get(role, r"[^\[].*"), cell))


def _values_sql(columns: dict[str, LogColumn], mark: str) -> dict[str, str]:
    """Return SQL for one GPU's power and status. Missing power is 0, and a bad cell is NaN."""
    # In a table with no times, an empty cell may be just an empty line.
    missing = quoted(_MISSING + r"|\s*" if "time" in columns else _MISSING)
    sql = {}
    for role in (*POWER_ROLES, "true_power", *COLUMNS, "requested_limit_w"):
        mask = columns.get("reasons") if role in _REASON_BITS else None
        if column := mask or columns.get(role):
            cell, units, scale = f"c{column.place}", ROLES[role][1], column.scale or 1
            if role in POWER_ROLES or role == "true_power":
                zero = f"CASE WHEN regexp_full_match({cell}, {missing}) THEN 0 END"
                sql[role] = number_sql(cell, mark, units, scale, zero)
            elif role in _REASON_BITS:
                # The cell is a mask of reasons, a word, or dmon's percentage or flag.
                count = f"try_cast({cell} AS UBIGINT)"
                whole = 100 if role == "power_throttled" else 1
                share = f"{count} & {_REASON_BITS[role]}" if mask else f"{count} / {whole}"
                sql[role] = f"""CASE lower(trim({cell})) WHEN 'active' THEN 1
                    WHEN 'not active' THEN 0 ELSE least(coalesce({share}, -1), 1) END"""
                sql[role] = f"coalesce(nullif({sql[role]}, -1)::FLOAT, 'NaN')"
            else:
                value = number_sql(cell, mark, units, scale)
                if role.endswith("limit_w"):  # a "power limit" of 0 or 1 says whether it was hit
                    value = f"CASE WHEN {value} >= {LEAST_LIMIT_W} THEN {value} END"
                sql[role] = f"coalesce(try_cast({value} AS FLOAT), 'NaN')"  # half the memory
    return sql
