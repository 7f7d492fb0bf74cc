"""Writes rows as CSV. An empty cell is unknown, and no text becomes a spreadsheet formula."""

import csv
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from types import SimpleNamespace

from ..model import Rows, Value

_GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
"""These characters would control a terminal, or make other programs take the file for binary."""


def render(rows: Rows) -> Iterator[str]:
    """Yield the header and the rows, a line at a time."""
    writer = csv.writer(SimpleNamespace(write=str))  # so that `writerow` returns the line
    for values in chain([rows.columns], rows.values):
        yield writer.writerow([_cell(value, rows.number_format) for value in values])


def _cell(value: Value, number_format: str) -> str:
    if isinstance(value, str):
        return _guard(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    unknown = value is None or math.isnan(value)
    return "" if unknown else format(value, number_format)


@lru_cache  # a series repeats its names in every row
def _guard(text: str) -> str:
    text = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    risky = text.startswith(_GUARDED_STARTS) or text.lstrip().startswith(_GUARDED_STARTS)
    return f"'{text}" if risky else text


def unguard(cell: str) -> str:
    """Return the text that a cell was written from. Control characters stay escaped."""
    return cell.removeprefix("'")
