"""The report model: what a result says, in words and table cells, with no layout.

Measurements, studies and Slurm reports fill it, and `renderers` write it in each format.
All its text is plain: each renderer escapes it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .names import shortened_apart
from .units import in_one_unit, printable

if TYPE_CHECKING:
    from .plots import Plot

Value = str | float | bool | None
Row = dict[str, Value]
Cells = Mapping[str, str | None]
"""A row of a `Table`: each cell under its column's title."""
REMARKS = "(remarks)"
"""The key of a row's last cell, if that is free text. Its column has no title."""


class Table(NamedTuple):
    """A table for people. Columns of names come first, and then columns of figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    name_columns: int = 1
    remarks: bool = False
    """The last column holds free text, which may wrap."""
    colours: Sequence[str] = ()
    """For each row, the colour that it has in a plot."""

    @staticmethod
    def of(rows: Iterable[Cells], figures_from: str = "", colours: Sequence[str] = ()) -> "Table":
        """Make a table whose figures begin at the column with this title, or else the second.

        A cell that is None or missing is blank. A column with only such cells is left out.
        """
        rows = list(rows)
        keys = dict.fromkeys(key for row in rows for key in row if key != REMARKS)
        header = [key for key in keys if any(row.get(key) is not None for row in rows)]
        remarks = [REMARKS] if any(row.get(REMARKS) for row in rows) else []
        cells = [[row.get(key) or "" for key in header + remarks] for row in rows]
        name_columns = header.index(figures_from) if figures_from and rows else 1
        return Table(header + [""] * len(remarks), cells, name_columns, bool(remarks), colours)

    def __bool__(self) -> bool:
        return bool(self.rows)

    def shown_rows(self, name_length: int | None = None) -> list[tuple[str, ...]]:
        """Return the rows as printable text, with one unit in each column and short names."""
        columns = []
        for place, cells in enumerate(zip(*self.rows, strict=True)):
            if place < self.name_columns and name_length:
                short = shortened_apart(cells, name_length)
                columns.append([short[name] for name in cells])
            else:
                columns.append(list(map(printable, in_one_unit(cells))))
        return list(zip(*columns, strict=True))

    def holds_figures(self, column: int) -> bool:
        holds_remarks = self.remarks and column == len(self.header) - 1
        return column >= self.name_columns and not holds_remarks


class Details(NamedTuple):
    """The part of a report that HTML folds away and plain text leaves out."""

    table: Table | None
    facts: Sequence[str] = ()
    unfolded: bool = False


class ModelCard(NamedTuple):
    """The `co2_eq_emissions` metadata of a model card on the Hugging Face Hub."""

    co2_g: float
    source: str
    hardware: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields are in the order that HTML shows them. Empty sentences and tables are left out."""

    title: str = "GPU energy"
    """The heading of a saved page."""
    label: str = ""
    """The user's name for the result."""
    simulated: bool
    lead: str
    """What was found, in a few words."""
    context: Sequence[str] = ()
    """Short phrases that follow the lead."""
    lead_table: Table | None = None
    """A table that holds the main finding. It comes before the notes."""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    tables: Sequence[Table] = ()
    details: Details | None = None
    footnotes: Sequence[str] = ()
    plots: "Sequence[Plot]" = ()
    methods: str = ""
    """A paragraph for a paper, which only a saved page shows."""
    totals: Table | None = None
    model_card: ModelCard | None = None
    """These two are for a run or a total, and only Markdown and LaTeX show them."""
    listing: bool = False
    """True for a list, such as of jobs. Its long tables follow the plots, and `name` is `title`."""

    def __post_init__(self) -> None:
        for name in ("context", "notes", "tables", "footnotes"):
            object.__setattr__(self, name, list(filter(None, getattr(self, name))))

    @property
    def name(self) -> str:
        """The text before the lead."""
        return self.title if self.listing else self.label

    @property
    def headline(self) -> str:
        """The lead in plain text, after the name and the mark of a simulation."""
        return ": ".join(filter(None, ["SIMULATED" * self.simulated, self.name, self.lead]))


class Rows(NamedTuple):
    """A table for programs, with values in place of words. None and NaN are unknown."""

    columns: Sequence[str]
    values: Iterable[Iterable[Value]]
    number_format: str = ""
    """As for `format`. By default a number keeps all its digits."""
