"""What all studies share: their base class, their warnings, and the line that shows progress."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, ClassVar

import msgspec

from ..cost import Priced
from ..formats import measurement_json, tables
from ..formats.saving import Contents, Saveable
from ..measurement import Measurement, result_of
from ..notices import Notice, WarningCode, from_stored
from ..report import units
from ..report.model import Report, Row, Rows
from ..report.plots import Plot
from ..report.renderers import mime
from ..results.result import PerUnit
from ..system.clock import now_s
from ..system.platforms import is_disabled

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1
"""The version of every study's JSON and CSV."""
_PROGRESS_INTERVAL_S = 0.25
_TEXT_COLUMNS = {"error", "host", "started_at", "work_unit"}

ShowProgress = Callable[[str], None]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Study(Saveable):
    """A result made from several measurements. Its fields are the keys of its saved JSON.

    A subclass provides `_summary`, `_plot`, `_rows` and `methods`. Every format is made from those.
    """

    _FORMAT: ClassVar[str]
    _TITLE: ClassVar[str]

    simulated: bool
    warnings: list[str]
    warning_codes: list[str] = field(default_factory=list)
    """A code for each warning. Where none was given, as in release 0.1.0, it is "uncoded"."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "warning_codes", [notice.code for notice in notices_of(self)])
        if isinstance(self, Priced):
            Priced.__post_init__(self)
        if isinstance(self, PerUnit):
            PerUnit.__post_init__(self)

    @abstractmethod
    def methods(self) -> str:
        """Return a paragraph that says how this was measured, for a paper."""

    @abstractmethod
    def _plot(self) -> Plot | None:
        """Return the plot, or None if there is nothing to draw."""

    @abstractmethod
    def _rows(self) -> list[Row]:
        """Return the study as a table of plain values."""

    def to_json(self) -> bytes:
        """Return the study with all its measurements, as `save` writes it to a `.json` file."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        document = {"format": self._FORMAT, "version": VERSION, **values}
        return msgspec.json.encode(document, enc_hook=_encode_other)

    def to_dict(self) -> dict[str, float]:
        """Return the final figures as flat numbers, as `Measurement.to_dict` does."""
        return tables.flat_numbers(self, self._named_rows())

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a row for each run, point, entry, operator, host or cell. It needs pandas.

        The columns are those of the CSV file, and each label's, such as "train/energy_j".
        """
        pandas = tables.import_pandas()
        rows = self._frame_rows()  # with no operators, a profile still gives its columns
        frame: pd.DataFrame = pandas.DataFrame(rows or self._rows()).head(len(rows))
        # With None in them, pandas leaves flags and wholly unknown figures as Python objects.
        for name in set(frame.columns[frame.isna().any()]) - _TEXT_COLUMNS:
            kind = pandas.api.types.infer_dtype(frame[name].dropna().astype(object))
            if kind in ("empty", "boolean"):
                frame[name] = frame[name].astype("boolean" if kind == "boolean" else "float64")
        return frame

    def _named_rows(self) -> dict[str, Row]:
        """Return the parts that `to_dict` gives beside the study's own figures."""
        return tables.label_rows(self)

    def _frame_rows(self) -> list[Row]:
        rows = zip_longest(self._rows(), self._row_results())
        return [row | tables.label_columns(result) for row, result in rows]

    def _row_results(self) -> Sequence[object]:
        """Return the result behind each of `_rows`, if those can have labels."""
        return []

    def _contents(self) -> Contents:
        return Contents(lambda: [self.to_json()], self._csv_rows, self._page, self._plot)

    def _csv_rows(self) -> Rows:
        rows = [row | {"format": f"{self._FORMAT}-{VERSION}"} for row in self._rows()]
        return Rows(list(rows[0]) if rows else ["format"], (row.values() for row in rows))

    def _page(self) -> Report:
        plots = [plot] if (plot := self._plot()) else []
        return replace(self._summary(), title=self._TITLE, plots=plots, methods=self.methods())

    def _ipython_display_(self) -> None:
        from IPython.display import publish_display_data as publish

        bundles = [mime.summary(self._summary())]
        if in_notebook() and (plot := self._plot()):
            bundles.append(mime.picture(plot, f"Figure: {self._TITLE}"))
        for bundle in bundles:
            publish(bundle)  # type: ignore[no-untyped-call, unused-ignore]


def notices_of(study: Study) -> list[Notice]:
    """Return a study's `warnings` and `warning_codes` as one list."""
    return from_stored(study.warnings, study.warning_codes)


def columns_of(source: object, *names: str) -> Row:
    """Return attributes as part of a table's row. A missing attribute is unknown."""
    return {name: getattr(source, name, None) for name in names}


def _encode_other(value: object) -> msgspec.Raw:
    """Encode the values that msgspec does not know: measurements, and numpy's types."""
    if isinstance(value, Measurement):
        value = measurement_json.document_of(result_of(value))
    return msgspec.Raw(measurement_json.encode_value(value))


def in_notebook() -> bool:
    """Return whether this runs in an IPython kernel, whose outputs can be changed once shown."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def progress_line(quiet: bool) -> Iterator[ShowProgress]:
    """Yield a function that shows a line of progress, and erase the line afterwards.

    The line appears in a notebook or on a terminal. Nothing is written to a pipe or a log.
    """
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if quiet or is_disabled() or not (in_notebook() or on_terminal):
        yield lambda text: None
        return
    write = _notebook_writer() if in_notebook() else _write_to_terminal
    last_shown_s = -math.inf

    def show(text: str) -> None:
        nonlocal last_shown_s
        if now_s() >= last_shown_s + _PROGRESS_INTERVAL_S:
            last_shown_s = now_s()
            write(units.printable(text))

    try:
        yield show
    finally:
        write("")


def _notebook_writer() -> ShowProgress:
    from IPython.display import DisplayHandle

    handle = DisplayHandle()  # type: ignore[no-untyped-call, unused-ignore]
    handle.display({"text/plain": ""}, raw=True)  # type: ignore[no-untyped-call, unused-ignore]
    update: Callable[..., None] = handle.update
    return lambda text: update({"text/plain": text}, raw=True)


def _write_to_terminal(text: str) -> None:
    # A library's progress bar would refresh on a thread, and take time from the measured code.
    print(f"\r\x1b[K{text[:79]}\r", end="", file=sys.stderr, flush=True)


class StudyWarning(WarningCode):
    # Repeats
    RUNS_LEFT_OUT = "Readings were missing in {left_out} of {runs} runs, left out."
    COMMAND_FAILED = "The command failed, so it may not have done all its work."
    SLOW_FIRST_RUN = (
        "The first run took {ratio:.1f} times as long as the others, perhaps to compile or fill a "
        "cache. It is in the mean: warm up first."
    )
    WORK_USED_UP = (
        "The first execution took {first}, and the measured ones {later} each, with no GPU work. "
        "The body may have used up an iterator or filled a cache: create that inside the body."
    )
    RUNS_DRIFT = (
        "The runs drift: energy {direction} by {share:.1%} from the first to the last. The "
        "interval includes this. Check that each run does the same work."
    )
    RUNS_HEAT_UP = (
        "The runs drift: energy rose by {share:.1%} from the first to the last, as the GPU heated "
        "from {first_c:.0f} °C to {last_c:.0f} °C. The interval includes this. Repeat now that it "
        "is warm."
    )
    LABEL_CARRIES_OVER = (
        "The body begins with no label, so its last label also covers the start of the next "
        "execution. Label it from the start, or use `with ge.label(...)`."
    )
    RUN_GPUS_DIFFER = "The runs did not all count the same GPUs. Choose the GPUs to measure."
    RUN_LIMITS_DIFFER = "The power limit was not the same in all runs."
    MORE_RUN_WARNINGS = "The runs hold {count} more warnings."
    REPEAT_INTERRUPTED = "Interrupted. The figures are from the {runs} that had finished."
    BUDGET_SPENT = (
        "The budget of {budget_s:g} s ran out {when}. Allow more with --budget, or budget_s."
    )
    # Comparisons and sweeps
    SIMULATED_AND_REAL = "Some of these are simulated and some are real."
    GPUS_DIFFER = (
        "The GPUs differed: {values}. Each sensor has a gain error of about {gain:.0%}, which the "
        "ratios allow for."
    )
    GPU_COUNTS_DIFFER = (
        "They do not count the same number of GPUs: {values}. Each board adds its idle power. To "
        "count the same ones, choose them with --gpus, or gpus."
    )
    LIMITS_DIFFER = "The power limits differed: {values}."
    DRIVERS_DIFFER = "The drivers differed: {values}."
    ENTRY_UNITS_DIFFER = "Not all counted work in one unit, so the ratios are for one execution."
    # Sweeps
    POINT_FAILED = "{names} failed. {error}"
    SWEEP_INTERRUPTED = "Interrupted after {done} of {planned} points."
    POINT_UNITS_DIFFER = "Not all counted work in one unit, so they are judged for one execution."
    # Totals
    MORE_PART_WARNINGS = "The measurements hold {count} more kinds of warning."
    # Sessions
    BLOCKS_OVERLAP = (
        "Some blocks overlapped. That time counts once, for the block that began first."
    )
    FIGURES_FAILED = "The figures could not be worked out: {error}"
