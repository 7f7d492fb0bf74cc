"""Writes a report as plain text."""

import unicodedata
from collections.abc import Sequence

from .. import units
from ..model import Report, Table

_LONGEST_NAME = 40


def render(report: Report) -> str:
    """Return the report's lines, with no line break after the last."""
    context = " · ".join(report.context)
    lines = [report.headline, context] if context else [report.headline]
    if not report.listing:
        lines = [" · ".join(lines)]
    if report.lead_table:
        lines += _placed(report.lead_table, report)
    lines += report.notes
    for table in report.tables:
        lines += _placed(table, report)
    lines += [f"Warning: {warning}" for warning in report.warnings]
    return "\n".join(map(units.printable, [*lines, *report.footnotes])).rstrip()


def _placed(table: Table, report: Report) -> list[str]:
    """Return a table's lines. A listing puts blank lines around them; other reports indent them."""
    if report.listing:
        return ["", *table_lines(table), ""]
    return [f"  {line}" for line in table_lines(table, _LONGEST_NAME)]


def table_lines(table: Table, name_length: int | None = None) -> list[str]:
    """Return a table in aligned columns, with figures to the right and text to the left."""
    rows = [tuple(map(units.printable, table.header)), *table.shown_rows(name_length)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    to_right = [table.holds_figures(column) for column in range(len(widths))]

    def line(cells: Sequence[str]) -> str:
        padded = []
        for cell, width, right in zip(cells, widths, to_right, strict=True):
            room = " " * (width - _width(cell))
            padded.append(room + cell if right else cell + room)
        return "  ".join(padded).rstrip()

    return list(map(line, rows))


def _width(text: str) -> int:
    """Return the columns that text takes in a terminal. rich can, but is slow to import."""
    if text.isascii():
        return len(text)
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me")]
    return len(spacing) + sum(unicodedata.east_asian_width(c) in ("W", "F") for c in spacing)
