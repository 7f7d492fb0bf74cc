"""Writes a report to paste into a document: as Markdown, or as LaTeX that needs no package."""

import html
import json
import math
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from .. import units
from ..model import Report, Table

_LINES_ON_A_PAGE = 35
"""LaTeX cuts off a table that is longer than its page, so a long one is split."""
_FONT_SIZES = (("small", 35, 24), ("footnotesize", 38, 17), ("scriptsize", 41, 10))
"""A size, the length of an article's line in its ems, and the fewest letters to wrap a cell at."""
_WIDE_CELL = 40
_LONG_REMARK = 20
_LETTER_EM = 0.5
_COLUMN_GAP_EM = 0.9
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega"
)
_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # these would be options of the \\ before them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "µ": r"$\mu$",
    "°": r"$^\circ$",
    "·": r"$\cdot$",
    "₂": "$_2$",
    "…": r"\dots{}",
    "–": "--",
    "−": "$-$",
    '"': "''",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "æ": r"\ae{}",
    "ł": r"\l{}",
    "€": r"\texteuro{}",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "→": r"$\to$",
    **{
        unicodedata.lookup(f"GREEK SMALL LETTER {name}".replace("lambda", "lamda")): f"$\\{name}$"
        for name in _GREEK.split()
    },
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def markdown(report: Report) -> str:
    """Return the tables and the methods paragraph, under any model card's metadata."""
    blocks = []
    if card := report.model_card:
        blocks.append(
            f"---\nco2_eq_emissions:\n  emissions: {units.significant(card.co2_g)}\n"
            f"  source: {json.dumps(card.source, ensure_ascii=False)}\n"
            f"  hardware_used: {json.dumps(card.hardware, ensure_ascii=False)}\n---"
        )
    blocks.append(_markdown_text(_caption(report)))
    for table in _tables(report):
        header, *rows = ([*map(_markdown_text, row)] for row in (table.header, *table.shown_rows()))
        rule = ["---:" if table.holds_figures(n) else ":---" for n in range(len(header))]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
    blocks.append(_markdown_text(report.methods))
    blocks += [f"> Warning: {_markdown_text(warning)}" for warning in report.warnings]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(report: Report) -> str:
    """Return the tables and the methods paragraph, for `\\input`. Warnings become comments."""
    blocks = ["\n".join(f"% Warning: {units.printable(text)}" for text in report.warnings)]
    caption, tables = _latex_text(_caption(report)), _tables(report)
    opening = [r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption}}}\medskip"]
    for table in tables:
        blocks += ["\n".join([*opening, *page, r"\end{table}"]) for page in _tabulars(table)]
    blocks.append(_latex_text(report.methods) or ("" if tables else caption))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _caption(report: Report) -> str:
    """Every table has this, so that one which is pasted alone still says if it is simulated."""
    return " ".join([" · ".join([report.headline, *report.context]) + ".", *report.footnotes])


def _tables(report: Report) -> list[Table]:
    tables = [table for table in (report.totals, report.lead_table, *report.tables) if table]
    return tables or ([report.details.table] if report.details and report.details.table else [])


def _tabulars(table: Table) -> list[list[str]]:
    """Return the source lines of each page of a table. Long remarks go under their row."""
    rows = [table.header, *table.shown_rows()]
    lengths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    if table.remarks and lengths[-1] > _LONG_REMARK:
        lengths.pop()
    kept, (size, letters) = len(lengths), _fitting_size(lengths)

    def cell(place: int, text: str) -> str:
        if lengths[place] <= letters:
            return _latex_text(text)
        pieces = re.findall(rf".*?\S{{{letters - 2}}}(?=\S{{3}})|.+", text)  # split long words
        side = r"\raggedleft " if table.holds_figures(place) else r"\raggedright "
        return side + r"\allowbreak{}".join(map(_latex_text, pieces))

    def line(row: Sequence[str]) -> str:
        text = " & ".join(cell(place, row[place]) for place in range(kept))
        text += r" \tabularnewline" if lengths[-1] > letters else r" \\"  # \raggedleft changes \\
        if remark := "".join(row[kept:]):
            text += rf" \multicolumn{{{kept}}}{{l}}{{\quad {_latex_text(remark)}}} \\"
        return text

    columns = ""
    for place, length in enumerate(lengths):
        side = "r" if table.holds_figures(place) else "l"
        columns += side if length <= letters else f"p{{{_LETTER_EM * letters}em}}"
    pages, line_count = defaultdict(list), 0
    for row in rows[1:]:
        line_count += math.ceil(max(map(len, row[:kept])) / letters) + any(row[kept:])
        pages[max(line_count - 1, 0) // _LINES_ON_A_PAGE].append(line(row))
    style, rule = rf"\{size}\setlength{{\tabcolsep}}{{{_COLUMN_GAP_EM / 2}em}}", r"\hline"
    top = [style, rf"\begin{{tabular}}{{{columns}}}", rule, line(table.header), rule]
    return [[*top, *page, rule, r"\end{tabular}"] for page in pages.values()]


def _fitting_size(lengths: list[int]) -> tuple[str, int]:
    """Return the largest font size, and then the longest cell, with which columns fit a line."""
    for size, line_em, fewest in _FONT_SIZES:
        for letters in range(_WIDE_CELL, fewest - 1, -1):
            if sum(_LETTER_EM * min(one, letters) + _COLUMN_GAP_EM for one in lengths) <= line_em:
                return size, letters
    return size, letters


def _markdown_text(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", units.printable(text).strip())
    text = re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", text)  # this would start a list
    return html.escape(text, quote=False)


def _latex_text(text: str) -> str:
    text = re.sub(r"-(?=-)", "-\0", units.printable(text))  # two hyphens would join into a dash
    return "".join(map(_latex_character, text)).replace("\0", "{}")


def _latex_character(character: str) -> str:
    """Escape a character. One that pdfLaTeX has no glyph for is kept for XeLaTeX and LuaLaTeX."""
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0] in string.ascii_letters and parts[1:] in _ACCENTS:
        return rf"\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return rf"{{\ifdefined\Umathcode {character}\else[U+{ord(character):04X}]\fi}}"
