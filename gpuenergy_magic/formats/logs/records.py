"""Logs that name each of their values: JSON lines, Afterburner's log and `dcgmi dmon`.

Their records are turned into the lines of a table, which `read_table` reads like any other.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice, zip_longest

from ...errors import GpuEnergyError
from ...system.input_limits import check_columns, within_nesting_limit
from ..cells import UNIT_SEPARATOR, quoted, select, split_line
from ..text_file import HEAD_LINES, TextFile
from .columns import TableLayout
from .header import resolve_columns
from .inputs import LoadOptions, LogRows
from .table import read_table

Record = dict[str, str]
"""One row's cells, by key."""

_RECORDS_PER_PIECE = 100_000
_OBJECT = re.compile(r'\s*\{\s*".*\}\s*')
_LIST_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')
_POWER_WORDS = re.compile(r'(?i)power|pwr|watt|[^a-z][muk]?w\W?"')
_WRAPPER = re.compile("metrics?|data|stats|values|fields|tags|sample|record|payload")
"""Keys that only group others, and say nothing of what is measured."""
_NOT_IN_A_CELL = '[\t\n\r"]'
_DCGM_HEADER = re.compile(r"# ?(?:Entity|GPU/Sw)\s+(.*)")
_DCGM_ROW = re.compile(r"(?P<timestamp>.*?)\s*\bGPU +(?P<gpu>\d+)\s+(?P<cells>.*)")
_DCGM_NAMES = {"POWER": "power", "TMPTR": "temperature", "GPUTL": "utilization", "SMCLK": "pclk"}


def read(text: TextFile, options: LoadOptions) -> LogRows | None:
    """Return the rows of such a log, or None if the file is something else."""
    if _LIST_OF_OBJECTS.match(text.start):
        lines = _list_as_lines(text)
        return _read_json_lines(text, lines, [lines], options)
    filled = [line for line in text.head if line.strip()]
    if len(filled) > 1 and 2 * sum(bool(_OBJECT.fullmatch(line)) for line in filled) >= len(filled):
        return _read_json_lines(text, text.start, text.log_pieces(drop_cut_line=False), options)
    head = "\n".join(line[:300] for line in text.head)
    if re.search(r"RAM \d+/\d+MB \(lfb ", head):
        raise GpuEnergyError(
            f"{text.name} is a log of tegrastats, which is not read: on most Jetsons the GPU "
            "shares its power rail with other parts. Save one rail as a table of time_s,power_mw."
        )
    if re.search(r"(?m)^00, .*Hardware monitoring log", head):
        return read_records(text, _afterburner_records(text), options)
    return read_records(text, _dcgm_records(text), options) if _DCGM_HEADER.search(head) else None


def read_records(text: TextFile, records: Iterator[Record], options: LoadOptions) -> LogRows:
    """Read records as the rows of a table. The first records decide its columns."""
    first = list(islice(records, HEAD_LINES))
    keys, layout = _layout_of(first, text.name, options)
    lines = ("\t".join(one.get(key, "") for key in keys) + "\n" for one in chain(first, records))
    pieces = iter(lambda: "".join(islice(lines, _RECORDS_PER_PIECE)), "")
    return read_table(text, layout, pieces, options)


def _layout_of(
    records: list[Record], name: str, options: LoadOptions, title: Callable[[str], str] = str
) -> tuple[list[str], TableLayout]:
    """Return the records' keys, and a layout with a column for each key, named by `title`."""
    if not (keys := list({key: None for record in records for key in record})):
        raise GpuEnergyError(f"{name} has a header and no readings.")
    check_columns(len(keys))
    names = options.all_columns or list(map(title, keys))
    if len(names) != len(keys):
        raise GpuEnergyError(f"{name} has {len(keys)} keys, and --columns names {len(names)}.")
    sample = ["\t".join(record.get(key, "") for key in keys) for record in records]
    layout = TableLayout(tuple(names), "\t", ",".join(names)).with_sample(sample)
    return keys, resolve_columns(layout, name, options)


def _read_json_lines(
    text: TextFile, start: str, pieces: Iterable[str], options: LoadOptions
) -> LogRows:
    """Read JSON lines. The columns come from the lines of `start` that mention power."""
    lines = start.split("\n")
    first = list(islice(filter(_POWER_WORDS.search, lines), HEAD_LINES))
    records = list(_json_records(first or lines[:HEAD_LINES]))
    # A GPU that joins later has keys of its own.
    last = list(islice(filter(_POWER_WORDS.search, reversed(lines)), HEAD_LINES))
    early = {key for record in records for key in record}
    records += [record for record in _json_records(last[::-1]) if record.keys() - early]
    pointers, layout = _layout_of(records, text.name, options, _column_name)
    return read_table(text, layout, _as_table(pieces, pointers, layout), options)


def _list_as_lines(text: TextFile) -> str:
    try:
        objects = json.loads(within_nesting_limit(text.whole()))
    except json.JSONDecodeError as error:
        raise GpuEnergyError(f"{text.name} is not valid JSON: {error}.") from None
    return "".join(json.dumps(one) + "\n" for one in objects)


def _json_records(lines: list[str]) -> Iterator[Record]:
    for line in map(within_nesting_limit, lines):
        with suppress(ValueError):  # `read_table` reports the lines that are not JSON
            yield dict(_leaves(json.loads(line.encode(), parse_float=str), ""))


def _leaves(value: object, pointer: str) -> Iterator[tuple[str, str]]:
    """Yield each plain value within nested objects and lists, after its JSON pointer (RFC 6901)."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            escaped = str(key).replace("~", "~0").replace("/", "~1")
            yield from _leaves(inner, f"{pointer}/{escaped}")
    else:
        yield pointer, "" if value is None else re.sub(_NOT_IN_A_CELL, " ", str(value))


def _column_name(pointer: str) -> str:
    words = re.split(r"[./]|~[01]", pointer[1:])
    return "_".join([*dropwhile(_WRAPPER.fullmatch, words[:-1]), words[-1]])


def _as_table(pieces: Iterable[str], pointers: list[str], layout: TableLayout) -> Iterator[str]:
    """Yield rows with the known columns filled. An object with no power, such as a loss, is no row.

    A power of null is a missing reading. A line that is not JSON is passed on, to be reported.
    """
    valid = "CASE WHEN json_valid(c0) THEN c0 END"
    values = (
        f"json_extract_string({valid}, [{', '.join(quoted(pointers[n]) for n in layout.known)}])"
    )
    cells = ["''"] * len(pointers)
    for number, place in enumerate(layout.known, 1):
        cells[place] = f"regexp_replace({values}[{number}], {quoted(_NOT_IN_A_CELL)}, ' ', 'g')"
    kinds = [f"json_type({valid}, {quoted(pointers[place])})" for place in layout.power_places]
    sql = f"""CASE WHEN NOT json_valid(c0) THEN c0 || chr(10)
        WHEN concat({", ".join(kinds)}) <> '' THEN concat({", chr(9), ".join(cells)}, chr(10))
        ELSE '' END"""
    for piece in pieces:
        yield "".join(select({"row": sql}, piece, UNIT_SEPARATOR, 1)["row"])


def _afterburner_records(text: TextFile) -> Iterator[Record]:
    """Yield the readings. A line's first cell says what the line holds."""
    card: Record = {}
    names: list[str] = []
    units: list[str] = []
    lines = text.log_lines(drop_cut_line=True)
    for kind, stamp, *cells in (split_line(x, ",") for x in lines if x.count(",") > 1):
        if kind == "01":
            card = {"name": cells[0]} if len(set(filter(None, cells))) == 1 else {}
        elif kind == "02":
            names, units = cells, []
        elif kind == "03":  # "Power" is a share of the limit on some cards
            units.append("".join(cells[1:2]))
        elif kind == "80":
            titles = (
                f"{name} {unit}".strip() for name, unit in zip_longest(names, units, fillvalue="")
            )
            yield {"timestamp": stamp} | card | dict(zip(titles, cells, strict=False))


def _dcgm_records(text: TextFile) -> Iterator[Record]:
    """Yield the readings of whole GPUs. A row begins with two words, such as "GPU 0"."""
    names: list[str] = []
    for line in text.log_lines(drop_cut_line=True):
        if header := _DCGM_HEADER.search(line):
            names = [_DCGM_NAMES.get(name, f"{name} field") for name in header[1].split()]
        elif "GPU " in line and (row := _DCGM_ROW.match(line[:2000])):
            record = {key: row[key] for key in ("timestamp", "gpu") if row[key]}
            # A name such as "NVIDIA L4" holds single blanks, and wider gaps separate the cells.
            splits = (row["cells"].split(), re.split(r"\s{2,}", row["cells"].strip()))
            cells = next((one for one in splits if len(one) == len(names)), ["?"] * len(names))
            yield record | dict(zip(names, cells, strict=True))
