"""The layout that repeats, comparisons, sweeps and sessions share, as text and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import report, units
from .renderers import html, text
from .result_view import Table


@dataclass(frozen=True, kw_only=True)
class Sheet:
    lead: str
    simulated: bool
    label: str = ""
    context: Sequence[str] = ()
    table: Table | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    details: Table | None = None
    """Folded away in HTML, and left out of text."""
    small_print: str = ""

    def text(self) -> str:
        name = f"{self.label}: " if self.label else ""
        lines = ["SIMULATED: " * self.simulated + name + " · ".join([self.lead, *self.context])]
        lines += text.columns(self.table) if self.table else []
        lines += [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]
        return "\n".join(units.printable(line) for line in (*lines, self.small_print) if line)

    def html(self) -> str:
        parts = [
            html.banner(self.lead, list(self.context), simulated=self.simulated, label=self.label),
            html.table(self.table) if self.table else "",
            *(f"<div>{html.escape(note)}</div>" for note in self.notes if note),
            *(
                f'<div style="{html.WARNING_STYLE}">{html.escape(text)}</div>'
                for text in self.warnings
            ),
        ]
        rest = f'<div style="font-size:12px;opacity:0.75">{html.escape(self.small_print)}</div>'
        if self.details:
            rest = (
                '<details><summary style="cursor:pointer;opacity:0.75">Details</summary>'
                f"{html.table(self.details)}{rest}</details>"
            )
        return html.block("".join([*parts, rest]))

    def page(self, title: str, figure: str | None, method: str) -> str:
        method = f"<h2>Method</h2><p>{html.escape(method)}</p>" if method else ""
        title += " (simulated)" * self.simulated
        return report.document(title, f"{self.html()}\n{figure or ''}\n{method}")
