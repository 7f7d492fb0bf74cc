"""Splitting a table's lines into cells, and reading cells as numbers.

Python's `csv` splits headers, and the small files whose columns we define. For the millions of
rows of a log, `select` hands the work to DuckDB.
"""

import csv
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..arrays import Floats
from ..errors import GpuEnergyError
from ..system.input_limits import MAX_LINE_CHARACTERS, check_columns, check_lines
from .text_file import TextFile

BLANKS = " "
"""The delimiter of a table whose cells are separated by runs of blanks."""
Units = dict[str, float]
"""The size of each unit. The usual unit comes first, spelt as nvidia-smi spells it."""
TIME_UNITS: Units = {"s": 1, "sec": 1, "secs": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
TIME_UNITS |= {"msec": 1e-3, "milliseconds": 1e-3, "usec": 1e-6, "microseconds": 1e-6}
TIME_UNITS |= {"nanoseconds": 1e-9, "min": 60, "minutes": 60, "h": 3600, "hours": 3600}
TIME_UNITS |= {"days": 86400}

UNIT_SEPARATOR = "\x1f"
"""A delimiter that no text holds. With it, a quote is an ordinary character."""
_NUMBER_AND_UNIT = r"^\s*'?([-+]?[.,]?\d[\d.,' ]*?(?:[eE][-+]?\d+)?)\s*([a-zA-Z%]*)\s*$"
_END_MARK = "the end of the file"
_BUFFER_BYTES = 5 * MAX_LINE_CHARACTERS


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line, so that a stray quote in a log cannot swallow later rows."""
    if delimiter == BLANKS or '"' not in line or len(line) > csv.field_size_limit():
        cells = line.split(None if delimiter == BLANKS else delimiter)
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def slug(name: str) -> str:
    """Return a column's name as --columns takes it: "Power (µW)" becomes power_uw."""
    # Split camelCase, and drop the ".1" that pandas adds to a repeated name.
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|\.[0-9]+\s*$", " ", name[:100]).lower()
    # In a file that is not UTF-8 the µ is unreadable, and µs must not pass for s.
    name = re.sub(r"[µμ]|\ufffd(?=[sw])", "u", name).replace("%", " pct")
    return "_".join(re.findall(r"[^\W_]+", name))


class NamedTable(NamedTuple):
    """A small CSV file whose column names we define: windows, requests, or our own export."""

    titles: list[str]
    """The header's cells as they are written."""
    delimiter: str
    rows: dict[int, list[str]]
    """By line number, without empty rows, comments and repeated headers."""

    @property
    def names(self) -> list[str]:
        return [slug(title) for title in self.titles]

    def column(self, name: str) -> list[str]:
        """Return a column's cells. They are all empty if there is no such column."""
        if name not in self.names:
            return [""] * len(self.rows)
        place = self.names.index(name)
        return [row[place].strip() for row in self.rows.values()]

    def numbers(self, names: Sequence[str], units: Units) -> Floats:
        """Return an array of numbers for each name, with NaN for a cell that is not a number."""
        cells = [cell for row in zip(*map(self.column, names), strict=True) for cell in row]
        return numbers(cells, self.delimiter, units).reshape(-1, len(names)).T


def find_named_table(text: TextFile, needed: Sequence[str], ending: str = "") -> NamedTable | None:
    """Return the table below the first line that has the `needed` names. `ending` is appended."""
    check_lines(text.start)
    for number, line in enumerate(text.head, 1):
        if needed[0][:3] not in line.lower():
            continue
        for delimiter in ",;\t|":
            check_columns(len(titles := split_line(line, delimiter)))
            if set(needed) <= set((table := NamedTable(titles, delimiter, {})).names):
                check_lines(whole := text.whole().replace("\0", "") + ending)
                body = "".join(whole.split("\n", number)[number:])
                _add_rows(table, body, number + 1, table.names.index(needed[0]), text.name)
                return table
    return None


def _add_rows(table: NamedTable, body: str, first_line: int, number_place: int, name: str) -> None:
    """Read the text below the header. The column at `number_place` tells a row from a comment."""
    reader = csv.reader(io.StringIO(body), delimiter=table.delimiter, skipinitialspace=True)
    width, line = len(table.titles), first_line
    try:
        for cells in reader:
            row = cells + [""] * (width - len(cells))
            # A label or a prompt may begin as a comment does.
            is_comment = row[0].startswith(("# ", "```")) and not row[number_place][:1].isdigit()
            if "".join(row).strip() and row != table.titles and not is_comment:
                if "".join(row[width:]).strip():
                    raise GpuEnergyError(
                        f"{name}, line {line}: there are more cells than the header has. Put "
                        f"quotes around a cell that holds {table.delimiter!r}."
                    )
                table.rows[line] = row
            line = first_line + reader.line_num  # a quoted cell may span lines
    except csv.Error as error:
        raise GpuEnergyError(f"{name} is not valid CSV: {error}.") from None


def read_named_table(text: TextFile, needed: Sequence[str], what: str) -> NamedTable:
    """Return a user's table of `what`. Raise if it has no rows, or if some would be lost."""
    # The extra line reveals an unclosed quote in the file's last row, which swallows it.
    table = find_named_table(text, needed, ending=f"\n{_END_MARK}")
    if table is None:
        raise GpuEnergyError(
            f"{text.name} needs a header with {', '.join(needed)}, and it begins "
            f"{text.head[0][:80]!r}."
        )
    if twice := [name for name in needed if table.names.count(name) > 1]:
        raise GpuEnergyError(f"{text.name} has two columns called {twice[0]}.")
    places = [table.names.index(name) for name in (needed[0], needed[-1])]

    def is_row(line: str) -> bool:
        cells = line.split(table.delimiter)
        return len(cells) > max(places) and all(cells[p].strip()[:1].isdigit() for p in places)

    for line, row in table.rows.items():
        inner_lines = [inner for cell in row if "\n" in cell for inner in cell.split("\n")[1:]]
        if _END_MARK in inner_lines or any(map(is_row, inner_lines)):
            raise GpuEnergyError(
                f"{text.name}, line {line}: a quote is not closed, so it swallows later rows."
            )
    table.rows.popitem()
    if not table.rows:
        raise GpuEnergyError(f"{text.name} has a header and no {what}.")
    return table


def select(expressions: dict[str, str], piece: str, delimiter: str, width: int) -> dict[str, Any]:
    """Evaluate SQL expressions on each line's cells c0, c1 and so on, and return an array for each.

    A missing cell is NULL. There is one cell more than `width`, to reveal a line with too many.
    """
    import duckdb  # here, since opening a saved result should not wait for it

    if delimiter == BLANKS or (delimiter != UNIT_SEPARATOR and '"' in piece):
        lines = (UNIT_SEPARATOR.join(split_line(line, delimiter)) for line in piece.split("\n"))
        piece, delimiter = "\n".join(lines), UNIT_SEPARATOR
    if piece.startswith("\n") or re.search("\n\n", piece):  # DuckDB would skip an empty line
        piece = "\n".join(line or "#" for line in piece[:-1].split("\n")) + "\n"
    columns = dict.fromkeys((f"c{place}" for place in range(width + 1)), "VARCHAR")
    # One thread for each buffer of text. A thread with nothing to do would only spin.
    config: dict[str, Any] = {"threads": min(len(piece) // _BUFFER_BYTES + 1, os.cpu_count() or 1)}
    try:
        # A database that stayed open would be quicker, but its threads crash a program's forks.
        with _temporary_file(piece) as path, duckdb.connect(config=config) as database:
            return database.execute(
                f"""SET enable_progress_bar = false;
                SELECT {", ".join(f'{sql} AS "{name}"' for name, sql in expressions.items())}
                FROM read_csv({quoted(path)}, columns = {columns}, delim = {quoted(delimiter)},
                    auto_detect = false, header = false, quote = '', escape = '', nullstr = '\x1e',
                    null_padding = true, strict_mode = false,
                    max_line_size = {_BUFFER_BYTES}, buffer_size = {_BUFFER_BYTES})"""
            ).fetchnumpy()
    except OSError as error:
        raise GpuEnergyError(f"Reading a table needs a temporary file: {error}.") from None
    except RuntimeError as error:  # DuckDB passes on a Ctrl-C as this, at times with no cause
        interrupt = KeyboardInterrupt() if "interrupted" in str(error) else error
        raise error.__cause__ or interrupt from None


@contextmanager
def _temporary_file(text: str) -> Iterator[str]:
    """Yield a path to the text. DuckDB cannot open one that is not UTF-8, as TMPDIR may be."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/piece.csv", "wb") as file:
        file.write(text.encode())
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}" if sys.platform == "linux" else file.name


def quoted(text: str) -> str:
    """Return text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def decimal_mark(cells: Sequence[str], delimiter: str) -> str:
    """Return "." or ",", from cells in which the mark cannot be a separator of thousands."""
    for mark, other in (",.", ".,"):
        decimal = rf"-?(?:[\d{other} ]*[{mark}](?:\d\d?|\d{{4,}})|(?:0|\d{{4,}})[{mark}]\d+)"
        if any(re.fullmatch(decimal + r"(?: ?[a-zA-Z%]*|[eE][-+]?\d+)", cell) for cell in cells):
            return mark
    return "," if delimiter != "," and any(re.fullmatch(r"\d+,\d+", c) for c in cells) else "."


def number_sql(
    cell: str, mark: str, units: Units, scale: float = 1, otherwise: str = "NULL"
) -> str:
    """Return SQL for a cell's number, or NaN. A number with no unit is multiplied by `scale`."""
    # The usual cell needs no regular expression, which would take several times as long. The
    # outer CASE keeps DuckDB from evaluating the regular expression in advance.
    usual = f"replace({cell}, ' {next(iter(units))}', '')" if units and scale == 1 else cell
    usual = usual if mark == "." else f"replace(replace({usual}, '.', '?'), ',', '.')"
    digits, unit = (f"regexp_extract({cell}, {quoted(_NUMBER_AND_UNIT)}, {n})" for n in (1, 2))
    thousands = "[,'' ]" if mark == "." else "[.'' ]"
    grouped = rf"[-+]?\d{{1,3}}({thousands}\d{{3}})+([{mark}]\d*)?"
    sizes = "".join(f" WHEN '{name.lower()}' THEN {size}" for name, size in units.items())
    return f"""coalesce(
        nullif(try_cast({usual} AS DOUBLE), 'NaN') * {scale},
        CASE WHEN {cell} <> '' THEN try_cast(replace(
            CASE WHEN regexp_full_match({digits}, '{grouped}')
            THEN regexp_replace({digits}, '{thousands}', '', 'g') ELSE {digits} END,
            ',', '.') AS DOUBLE)
        * CASE lower({unit}) WHEN '' THEN {scale}::DOUBLE{sizes} END END,
        {otherwise}, 'NaN'::DOUBLE)"""


def numbers(cells: Sequence[str], delimiter: str, units: Units, scale: float = 1) -> Floats:
    """Return some cells of one file as numbers, with NaN for a cell that is not a number."""
    sql = number_sql("c0", decimal_mark(cells[:5000], delimiter), units, scale)
    piece = "".join(" ".join(cell.split()) + "\n" for cell in cells).replace("−", "-")
    values: Floats = select({"value": sql}, piece, UNIT_SEPARATOR, 1)["value"]
    return values
