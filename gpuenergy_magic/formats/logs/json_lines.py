"""Logs with a JSON object on each line, as W&B and many scripts write.

The first and last lines that mention power give the columns. DuckDB turns all lines into a table.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice

from ...errors import GpuEnergyError
from ...system.input_limits import within_nesting_limit
from ..cells import UNIT_SEPARATOR, quoted, select
from ..text_file import HEAD_LINES, TextFile
from .columns import TableLayout
from .inputs import LoadOptions, LogRows
from .table import Record, layout_of_records, read_table

_OBJECT = re.compile(r'\s*\{\s*".*\}\s*')
_LIST_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')
_POWER_WORDS = re.compile(r'(?i)power|pwr|watt|[^a-z][muk]?w\W?"')
_WRAPPER = re.compile("metrics?|data|stats|values|fields|tags|sample|record|payload")
"""Keys that only group others, and say nothing of what is measured."""
_NOT_IN_A_CELL = '[\t\n\r"]'


def read(text: TextFile, options: LoadOptions) -> LogRows | None:
    """Return the rows of JSON lines, or None if the file is something else."""
    head = [line for line in text.head if line.strip()]
    start, pieces = text.start, text.log_pieces(drop_cut_line=False)
    if _LIST_OF_OBJECTS.match(start):
        start = _list_as_lines(text)
        head, pieces = start.split("\n", HEAD_LINES)[:HEAD_LINES], iter([start])
    elif 2 * sum(bool(_OBJECT.fullmatch(line)) for line in head) < len(head):
        return None
    if len(head) < 2 or '"gpuenergy-' in head[0][:100]:
        return None
    lines = start.split("\n")
    first = list(islice(filter(_POWER_WORDS.search, lines), HEAD_LINES))
    records = list(_records(first or head))
    # A GPU that joins later has keys of its own.
    last = list(islice(filter(_POWER_WORDS.search, reversed(lines)), HEAD_LINES))
    early = {key for record in records for key in record}
    records += [record for record in _records(last[::-1]) if record.keys() - early]
    pointers, layout = layout_of_records(records, text.name, options, _column_name)
    return read_table(text, layout, _as_table(pieces, pointers, layout), options)


def _list_as_lines(text: TextFile) -> str:
    try:
        objects = json.loads(within_nesting_limit(text.whole()))
    except json.JSONDecodeError as error:
        raise GpuEnergyError(f"{text.name} is not valid JSON: {error}.") from None
    return "".join(json.dumps(one) + "\n" for one in objects)


def _records(lines: list[str]) -> Iterator[Record]:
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
