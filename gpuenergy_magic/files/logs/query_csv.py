"""`nvidia-smi --query-gpu` CSV, and any table whose header names a power, as time_s,power_w."""

import re

from ...errors import GpuEnergyError
from .cells import BLANKS, split_line
from .column_roles import Layout, named_layout
from .load_options import LoadOptions
from .log_rows import LogRows
from .log_text import Text
from .tabular import read_table

DELIMITERS = (";", "\t", ",", "|", BLANKS)


def header_in(line: str) -> Layout | None:
    """The layout, if this line is a header. It need not have a power column."""
    if len(line) > 20_000 or not re.match(r"\W*[a-zA-Z]", line):
        return None
    layouts = [named_layout(_names(line, mark), mark, line) for mark in DELIMITERS]
    best = max(layouts, key=lambda layout: len(layout.columns))
    # A title may mention power and time too, but a header is mostly names that we know.
    wordy = best.delimiter == BLANKS and 2 * len(best.columns) <= best.width
    numeric = any(re.fullmatch(r"[\d.:/ -]*\d", name) for name in _names(line, best.delimiter)[1:])
    return best if best.columns and not wordy and not numeric else None


def _names(line: str, delimiter: str) -> list[str]:
    line = line.lstrip("#\ufeff")
    return split_line(re.sub(r" +(?=[\[(])", "", line) if delimiter == BLANKS else line, delimiter)


def find_header(text: Text) -> tuple[int, Layout] | None:
    """The last header before the rows begin, since titles may come above it."""
    found = None
    for number, line in enumerate(text.head):
        if found and found[1].has_power and re.match(r"[\s\"']*[\d\[]", line):
            break
        layout = header_in(line)
        if layout and (found is None or _merit(layout) > _merit(found[1])):
            found = number, layout
    return found


def _merit(layout: Layout) -> tuple[bool, int]:
    return layout.has_power, len(layout.columns)


def read(text: Text, options: LoadOptions) -> LogRows | None:
    found = find_header(text)
    if found is None or options.columns:
        return None
    number, layout = found
    if not layout.has_power:
        if layout.width < 2 or layout.delimiter == BLANKS:
            return None
        raise GpuEnergyError(
            f"{text.name} has no power column: its header is {text.head[number][:200]!r}. Add "
            "power.draw to --query-gpu or, if the power has another name, give --columns."
        )
    if layout.twin:
        raise GpuEnergyError(
            f"{text.name} has several power columns, such as {layout.twin[:100]!r}, perhaps for "
            "several GPUs. Name just one of them power_w with --columns."
        )
    units = split_line("".join(text.head[number + 1 : number + 2]), layout.delimiter)
    if len(units) == layout.width and not re.search(r"\d", "".join(units)):
        names = map("{} {}".format, _names(text.head[number], layout.delimiter), units)
        with_units = named_layout(list(names), layout.delimiter, layout.header)
        if with_units.has_power:
            return read_table(text, with_units, number + 2, options, header_in)
    # With no header at the top, the rows above a restart's header are rows too.
    above = [split_line(line, layout.delimiter) for line in text.head[:number]]
    first = next((i for i, row in enumerate(above) if _is_row(row, layout)), number + 1)
    return read_table(text, layout, first, options, header_in)


def _is_row(cells: list[str], layout: Layout) -> bool:
    return len(cells) == layout.width and sum(cell[:1].isdigit() for cell in cells) >= 2
