"""Writes a report as HTML that needs no other file, no script and no network.

The HTML takes its colours from the page around it, light or dark.
"""

import html
import re
from collections.abc import Iterable, Sequence

from .. import units
from ..model import Report, Table
from . import svg

Cells = Sequence[str]

_LONGEST_NAME = 48
_LONGEST_UNWRAPPED_NAME = 16
_LEAST_NAME_PX = 96
_ROOM_PX = 560
"""The width that JupyterLab leaves for an output in a window of 700 px."""
_CHARACTER_PX = 7.0
"""The width of a character in DejaVu Sans at 12 px, which is among the widest system fonts."""
_WIDE_PADDING_PX = 10
_TIGHT_PADDING_PX = 5
_FIGURE_BREAK = re.compile(r" (?=\()|(?<=,) |(?<=[WJ]) (?=to )")
"""A figure may wrap only before a bracket, after a comma, or within a range."""
_CROWDED_BREAK = re.compile(f"{_FIGURE_BREAK.pattern}|(?<=^at least) | (?=±)")
"""In a table that is still too wide, a figure may also wrap after "at least" and before "±"."""
_PAGE_WIDTH_PX = 760
_MOST_ROWS = 2000
_WARNING = "border-left:3px solid #e8890c;padding-left:8px;margin:4px 0"
_SMALL = "font-size:12px;opacity:0.75"
_BADGE = (
    '<span style="background-color:#f5b83d;color:#2b2100;border-radius:4px;padding:2px 6px;'
    'font-size:11px;font-weight:700;margin-right:8px">SIMULATED</span> '
)
_PAGE_STYLE = """
:root { color-scheme: light dark; font-family: system-ui, sans-serif; }
body { max-width: 900px; margin: 2rem auto; padding: 0 1rem; line-height: 1.5; }
h1 { font-size: 1.3rem; } h2 { font-size: 1rem; margin-top: 1.5rem; }
p { font-size: 13px; }
svg { margin-top: 1rem; }
th { border-bottom: 1px solid #8888; } td { border-bottom: 1px solid #8883; }
tr:has(+ .gap) td { border-bottom: none; }
td { font-variant-numeric: tabular-nums; }
"""


def fragment(report: Report) -> str:
    """Return the report as a notebook's output. It includes the plots only for a listing."""
    return _body(report, report.name, svg.WIDTH_PX)


def page(report: Report) -> str:
    """Return the report as a whole page, with its plots and methods."""
    title = f"{report.title} (simulated)" if report.simulated else report.title
    title = _escape(f"{title}: {report.label}" if report.label else title)
    parts = [f"<h1>{title}</h1>", _body(report, report.label, _PAGE_WIDTH_PX)]
    if not report.listing:
        parts += _plots(report, _PAGE_WIDTH_PX)
    if report.methods:
        parts.append(f"<h2>Method</h2><p>{_escape(report.methods)}</p>")
    body = "\n".join(parts)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_PAGE_STYLE}</style></head>\n<body>{body}</body></html>\n"
    )


def footer(text: str) -> str:
    """Return one faint line, to show under a cell."""
    return _block(_lines([text], "font-size:11px;opacity:0.7"))


def running_line(text: str, advice: str) -> str:
    """Return the line that a live view shows when it cannot draw a plot."""
    return _block(_lines([text], "font-size:15px") + _lines([advice], _SMALL))


def _body(report: Report, name: str, plot_width_px: int) -> str:
    parts = [_banner(report, name)]
    if report.lead_table:
        parts.append(_table(report.lead_table))
    parts += [_lines(report.notes), _lines(report.warnings, _WARNING)]
    if report.listing:
        parts += _plots(report, plot_width_px)
    parts += map(_table, report.tables)
    if details := report.details:
        parts += [
            "<details open>" if details.unfolded else "<details>",
            '<summary style="cursor:pointer;opacity:0.75">Details</summary>',
            _table(details.table) if details.table else "",
            _lines([*report.footnotes, *details.facts], _SMALL),
            "</details>",
        ]
    else:
        parts.append(_lines(report.footnotes, _SMALL))
    return _block("".join(parts))


def _block(content: str) -> str:
    # The classes keep MathJax from reading two prices as a formula.
    return (
        '<div class="gpuenergy tex2jax_ignore mathjax_ignore" '
        f'style="font-size:13px;line-height:1.6;overflow-wrap:break-word">{content}</div>'
    )


def _banner(report: Report, name: str) -> str:
    """Return the lead in large type, with its context below."""
    badge = _BADGE if report.simulated else ""
    name = f'<span style="opacity:0.7">{_escape(name)}:</span> ' if name else ""
    found = f'<b style="display:inline-block;max-width:100%">{_escape(report.lead)}</b>'
    lead = f'<span style="font-size:17px">{name}{found}</span>'
    return f"<div>{badge}{lead}</div>" + _lines([" · ".join(report.context)], "opacity:0.75")


def _lines(sentences: Iterable[str], style: str = "") -> str:
    tag = f'<div style="{style}">' if style else "<div>"
    return "".join(f"{tag}{_escape(sentence)}</div>" for sentence in sentences if sentence)


def _plots(report: Report, width_px: int) -> list[str]:
    return [svg.render(plot, width_px=width_px, ink="currentColor") for plot in report.plots]


def _table(table: Table) -> str:
    rest = len(table.rows) - _MOST_ROWS
    left_out = [f"{rest:,} more rows are in the total, and in the CSV."] if rest > 0 else []
    shown = render_table(table._replace(rows=table.rows[:_MOST_ROWS]))
    return shown + _lines(left_out, _SMALL)


def render_table(table: Table) -> str:
    """Return a table that fits a narrow window.

    If the columns do not fit, remarks and less important names move to a line under their row.
    """
    rows = table.shown_rows(_LONGEST_NAME)
    columns = list(range(len(table.header)))
    roomy = _least_px(table, rows, columns, _WIDE_PADDING_PX) <= _ROOM_PX
    padding_px = _WIDE_PADDING_PX if roomy else _TIGHT_PADDING_PX
    for column in _movable_columns(table, rows):
        if _least_px(table, rows, columns, padding_px) > _ROOM_PX:
            columns.remove(column)
    moved = [column for column in range(len(table.header)) if column not in columns]
    crowded = _least_px(table, rows, columns, padding_px) > _ROOM_PX
    breaks = _CROWDED_BREAK if crowded else _FIGURE_BREAK
    styles = {
        column: f"padding:3px {padding_px}px;text-align:"
        + ("right" if table.holds_figures(column) else "left")
        for column in columns
    }
    head = "".join(f'<th style="{styles[n]}">{_escape(table.header[n])}</th>' for n in columns)
    body = []
    for place, (whole, shown) in enumerate(zip(table.rows, rows, strict=True)):
        swatch = _swatch(table.colours[place]) if table.colours else ""
        cells = ""
        for column, style in styles.items():
            if table.holds_figures(column):
                cells += _figure_cell(shown[column], style, breaks)
            else:
                cells += _name_cell(shown[column], whole[column], style, swatch)
            swatch = ""  # only the first cell has one
        under = " · ".join(f"{table.header[n]} {shown[n]}".strip() for n in moved if shown[n])
        body.append(f"<tr>{cells}</tr>{_line_under(under, len(columns), padding_px)}")
    return (
        '<div style="overflow-x:auto">'
        '<table style="margin:6px 0;font-size:12px;border-collapse:collapse;table-layout:auto">'
        f"<thead><tr>{head}</tr></thead><tbody>{''.join(body)}</tbody></table></div>"
    )


def _least_px(table: Table, rows: Sequence[Cells], columns: list[int], padding_px: int) -> float:
    """Estimate the width of these columns when their text wraps as much as it may."""

    def width_px(cell: str, column: int) -> float:
        if table.holds_figures(column):
            return _CHARACTER_PX * max(map(len, _FIGURE_BREAK.split(cell)))
        return _CHARACTER_PX * len(cell) if len(cell) <= _LONGEST_UNWRAPPED_NAME else _LEAST_NAME_PX

    total_px = 0.0
    for column in columns:
        title_px = _CHARACTER_PX * max(map(len, table.header[column].split()), default=0)
        cells = {row[column] for row in rows}
        total_px += 2 * padding_px + max([title_px, *(width_px(cell, column) for cell in cells)])
    return total_px


def _movable_columns(table: Table, rows: Sequence[Cells]) -> list[int]:
    """Return the columns that may move under their row, in the order to move them.

    These are the remarks, and then the names that are not needed to tell the rows apart.
    """

    def distinct(columns: list[int]) -> int:
        return len({tuple(row[column] for column in columns) for row in rows})

    kept = list(range(table.name_columns))
    movable = [len(table.header) - 1] if table.remarks else []
    for column in reversed(range(table.name_columns)):
        others = [one for one in kept if one != column]
        if others and distinct(others) == distinct(kept):
            kept = others
            movable.append(column)
    return movable


def _line_under(text: str, columns: int, padding_px: int) -> str:
    if not text:
        return ""
    style = f"padding:0 {padding_px}px 4px 20px;text-align:left;font-size:11px;opacity:0.75"
    cell = f'<td colspan="{columns}" style="{style}">{_escape(text)}</td>'
    # JupyterLab stripes every other row. A hidden row gives this line the stripe of the row above.
    return f'<tr class="gap" style="display:none"></tr><tr>{cell}</tr>'


def _swatch(colour: str) -> str:
    # A coloured character survives the sanitiser of an untrusted notebook. A styled box does not.
    return f'<span style="color:{colour}">■</span>&nbsp;'


def _name_cell(shown: str, whole: str, style: str, swatch: str) -> str:
    """Return a name's cell. A long name wraps, and a shortened name gets a tooltip."""
    if len(shown) <= _LONGEST_UNWRAPPED_NAME:
        return f'<td style="{style};white-space:nowrap">{swatch}{_escape(shown)}</td>'
    tooltip = "" if shown == whole else f' title="{_escape(whole)}"'
    style += f";overflow-wrap:anywhere;min-width:{_LEAST_NAME_PX}px"
    return f'<td style="{style}"{tooltip}>{swatch}{_escape(shown).replace("/", "/<wbr>")}</td>'


def _figure_cell(figure: str, style: str, breaks: re.Pattern[str]) -> str:
    if len(pieces := breaks.split(figure)) == 1:
        return f'<td style="{style};white-space:nowrap">{_escape(figure)}</td>'
    spans = (f'<span style="white-space:nowrap">{_escape(piece)}</span>' for piece in pieces)
    return f'<td style="{style}">{" ".join(spans)}</td>'


def _escape(text: str) -> str:
    return html.escape(units.printable(text))
