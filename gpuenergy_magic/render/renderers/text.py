"""A result as plain text."""

from ...analysis.result import Result
from .. import phase_table, result_view, units

_NAME_LENGTH = 40


def headline(result: Result) -> str:
    """The one line that says what was found."""
    line = " · ".join([result_view.lead(result), *result_view.context(result)])
    name = f"{result.label}: " if result.label else ""
    return units.printable(("SIMULATED: " if result.simulated else "") + name + line)


def summary(result: Result) -> str:
    lines = [headline(result), *result_view.notes(result)]
    if result.phases:
        lines += columns(phase_table.table(result))
    if len(result.gpus) > 1:
        lines += columns(result_view.gpu_table(result))
    lines += [f"Warning: {warning}" for warning in result.warnings]
    if result.uncertainty_j:
        lines.append(result_view.INTERVAL_NOTE)
    return "\n".join(map(units.printable, lines))


def columns(table: result_view.Table) -> list[str]:
    """A table's lines, with names to the left and figures to the right."""
    rows = [
        [units.shortened(name, _NAME_LENGTH), *figures]
        for name, *figures in (table.header, *table.rows)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in rows
    ]
