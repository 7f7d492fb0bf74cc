"""A `Sheet` as plain text, or as HTML that needs no other file, no script and no network."""

from collections.abc import Sequence

from rich.cells import cell_len

from gpuenergy_magic.render import report, units
from gpuenergy_magic.render.renderers import html

from .views.job_tables import Sheet

_LONGEST_CELL = 48
_MOST_WARNINGS = 20
_MOST_HTML_ROWS = 2000


def text(sheet: Sheet) -> str:
    lines = [f"{'SIMULATED: ' * sheet.simulated}{sheet.title}: {sheet.lead}"]
    lines += [" · ".join(sheet.context)] * bool(sheet.context) + sheet.facts
    if sheet.rows:
        lines += ["", *_text_table(sheet), ""]
    lines += [f"Warning: {warning}" for warning in _warnings(sheet)] + sheet.footnotes
    return "\n".join(map(units.printable, lines)).rstrip() + "\n"


def _text_table(sheet: Sheet) -> list[str]:
    rows = [_cells(row) for row in (sheet.header, *sheet.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(place: int, cell: str) -> str:
        room = " " * (widths[place] - cell_len(cell))
        return room + cell if _holds_figures(sheet, place) else cell + room

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def _cells(row: Sequence[str]) -> list[str]:
    *cells, marks = row
    return [*(units.shortened(cell, _LONGEST_CELL) for cell in cells), marks]


def _holds_figures(sheet: Sheet, place: int) -> bool:
    return sheet.name_columns <= place < len(sheet.header) - 1


def _warnings(sheet: Sheet) -> list[str]:
    rest = len(sheet.warnings) - _MOST_WARNINGS
    return [*sheet.warnings[:_MOST_WARNINGS], *[f"{rest} more are in the JSON."] * (rest > 0)]


def fragment(sheet: Sheet, plots: Sequence[str], notes: Sequence[str], *, titled: bool) -> str:
    """`plots` are HTML, and `notes` say what was skipped."""
    label = sheet.title if titled else ""
    parts = [html.banner(sheet.lead, sheet.context, simulated=sheet.simulated, label=label)]
    parts += [f"<div>{html.escape(fact)}</div>" for fact in sheet.facts]
    for warning in (*_warnings(sheet), *notes):
        parts.append(f'<div style="{html.WARNING_STYLE}">{html.escape(warning)}</div>')
    parts += plots
    footnotes = sheet.footnotes
    if sheet.rows:
        parts.append(_html_table(sheet))
    if (rest := len(sheet.rows) - _MOST_HTML_ROWS) > 0:
        footnotes = [f"{rest:,} more rows are in the total, and in the CSV.", *footnotes]
    small = 'style="font-size:12px;opacity:0.75"'
    return html.block("".join(parts + [f"<div {small}>{html.escape(n)}</div>" for n in footnotes]))


def _html_table(sheet: Sheet) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        inner = (
            f'<{tag} style="padding:3px 7px;text-align:{"right" if figure else "left"}'
            f'{";white-space:nowrap" * (place < len(cells) - 1)}">{html.escape(cell)}</{tag}>'
            for place, cell in enumerate(_cells(cells))
            for figure in [_holds_figures(sheet, place)]
        )
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(row("td", cells) for cells in sheet.rows[:_MOST_HTML_ROWS])
    return (
        '<div style="overflow-x:auto"><table style="margin:10px 0;font-size:12px;'
        f'border-collapse:collapse"><thead>{row("th", sheet.header)}</thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def page(sheet: Sheet, plots: Sequence[str], notes: Sequence[str]) -> str:
    title = sheet.title + " (simulated)" * sheet.simulated
    return report.document(title, fragment(sheet, plots, notes, titled=False))
