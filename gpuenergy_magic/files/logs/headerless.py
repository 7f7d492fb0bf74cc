"""Tables with no header: `--format=csv,noheader`, two bare columns, or one reading on each line."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np

from ...errors import GpuEnergyError
from .cells import BLANKS, NumberStyle, as_cells, split_line
from .column_roles import POWER_UNITS, Column, Layout, named_layout
from .load_options import LoadOptions
from .log_rows import LogRows
from .log_text import Text
from .log_warnings import LogWarning
from .query_csv import DELIMITERS, header_in
from .tabular import read_table
from .timestamps import is_stamp

_TELLING = {
    "uuid": r"GPU-[0-9a-f-]{8,}",
    "bus_id": r"[0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.\d",
    "name": r"(Simulated|NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|[AH]\d{2,3})\b.*",
    "driver": r"\d{3}\.\d{2,3}\.\d{2}",
    "reasons": r"0x[0-9A-F]{16}",
}
_READING = r"[-+]?[\d.,]*\d(e[-+]?\d+)?( ?m?W)?"


def read(text: Text, options: LoadOptions) -> LogRows:
    lines = [
        (number, line)
        for number, line in enumerate(text.head)
        if re.search(r"\d|\[", line) and not line.startswith("#") and not header_in(line)
    ]
    names = None if options.columns is None else split_line(options.columns, ",")
    delimiter, width = _shape([line for _, line in lines], names, text.name)
    rows = [(number, _trimmed(line, delimiter, width)) for number, line in lines]
    rows = [
        (number, cells)
        for number, cells in rows
        if len(cells) == width and any(re.fullmatch(_READING + r"|\[.*", c, re.I) for c in cells)
    ]
    if not rows:
        raise _unknown_format(text.name)
    if names is None:
        layout = _guess([cells for _, cells in rows], delimiter, text)
    elif not (layout := named_layout(names, delimiter)).has_power:
        raise GpuEnergyError("--columns names no power column, such as power.draw or power_w.")
    layout = Layout(delimiter, width, layout.columns)
    return read_table(
        text, layout, rows[0][0], options, lambda line: None if names else header_in(line)
    )


def _unknown_format(name: str) -> GpuEnergyError:
    return GpuEnergyError(
        f"No power readings were found in {name}. `gpuenergy analyze --help` lists the formats."
    )


def _trimmed(line: str, delimiter: str, least: int = 1) -> list[str]:
    cells = split_line(line, delimiter)
    while len(cells) > least and not cells[-1]:
        cells.pop()
    return cells


def _shape(lines: list[str], names: list[str] | None, name: str) -> tuple[str, int]:
    """The delimiter, and how many cells most lines then have."""
    if not lines:
        raise _unknown_format(name)
    widths = {
        mark: Counter(len(_trimmed(line, mark)) for line in lines).most_common(1)[0][0]
        for mark in DELIMITERS
    }
    if sum(bool(re.fullmatch(r"\s*[\d.]+ m?W\s*", line)) for line in lines) > len(lines) / 2:
        del widths[BLANKS]
    present = [mark for mark in widths if sum(mark in line for line in lines) > len(lines) / 2]
    delimiter = present[0] if present and present != [BLANKS] else "\t"
    delimiter = BLANKS if present == [BLANKS] and widths[BLANKS] > 1 else delimiter
    if names is None or len(names) == widths[delimiter]:
        return delimiter, widths[delimiter]
    if len(names) == 1 and present == [","] and widths[","] == 2:
        return "\t", 1  # the commas are decimal ones
    raise GpuEnergyError(
        f"--columns names {len(names)} columns, and the lines of {name} have {widths[delimiter]}."
    )


def _guess(rows: list[list[str]], delimiter: str, text: Text) -> Layout:
    """Only what the cells themselves make plain."""
    table = [list(column) for column in zip(*rows, strict=True)]
    if len(table) == 1:
        return Layout(delimiter, 1, {"power": Column(0)})
    columns: dict[str, Column] = {}
    for place, cells in enumerate(table):
        if sum(map(is_stamp, cells)) > len(cells) / 2:
            columns.setdefault("time", Column(place))
        elif _mostly(cells, r"\d{4}[-/]\d\d[-/]\d\d"):
            columns.setdefault("date", Column(place))
        elif _counts_off(cells):
            columns.setdefault("index", Column(place))
        for role, pattern in _TELLING.items():
            if _mostly(cells, pattern):
                columns.setdefault(role, Column(place))
    style = NumberStyle.of([cell for row in rows for cell in row], delimiter)
    values = [style.numbers(as_cells(cells), POWER_UNITS) for cells in table]
    if len(table) == 2 and not columns and len(rows) > 2 and (np.diff(values[0]) > 0).all():
        return Layout(delimiter, 2, {"time": Column(0), "power": Column(1)})
    free = set(range(len(table))) - {column.place for column in columns.values()}
    # nvidia-smi gives decimals to watts alone. A limit is watts too, but whole and steady.
    watts = [place for place in sorted(free) if _mostly(table[place], r"[\d.,]+ ?m?W")] or [
        place
        for place in sorted(free)
        if any(re.fullmatch(r"\d+[.,]\d+", cell) for cell in table[place])
    ]
    moving = [p for p in watts if (values[p] % 1 > 0).any() or (np.diff(values[p]) > 0).any()]
    watts = moving or watts
    if len(watts) != 1:
        raise GpuEnergyError(
            f"{text.name} has no header, and {'several' if watts else 'none'} of its {len(table)} "
            "columns could be the power. Name them with --columns, as in --query-gpu: for "
            "instance --columns timestamp,index,power.draw"
        )
    if len(free) > 1 or not moving:
        text.notices.append(LogWarning.COLUMN_GUESSED(column=watts[0] + 1))
    return Layout(delimiter, len(table), columns | {"power": Column(watts[0])})


def _mostly(cells: list[str], pattern: str) -> bool:
    known = [cell for cell in cells if cell and not cell.startswith("[")]
    return sum(bool(re.fullmatch(pattern, cell, re.I)) for cell in known) > len(known) / 2


def _counts_off(cells: list[str]) -> bool:
    """Whether the cells run 0, 1, 2, 0, 1, 2, as the indices of several GPUs do."""
    indices = sorted({int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,2}", cell)})
    if not 2 <= len(indices) <= min(16, len(cells) // 2) or indices[-1] > 15:
        return False
    following = dict(zip(map(str, indices), map(str, indices[1:] + indices[:1]), strict=True))
    in_turn = sum(following.get(a) == b for a, b in pairwise(cells))
    return in_turn >= 0.9 * (len(cells) - 1)
