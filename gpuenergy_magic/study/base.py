"""What a repeat, a comparison, a sweep and a session can all do: show themselves and be saved."""

import csv
import io
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import msgspec

from ..errors import GpuEnergyError
from ..files import measurement_json, saving, series_table
from ..measurement import Measurement, result_of
from ..render.plots import NEUTRAL_INK, PRINT_INK
from ..render.sheet import Sheet
from .progress import notebook_shell

VERSION = 1

Row = dict[str, str | float | bool | None]


class Study(ABC):
    """Subclasses are dataclasses, whose fields are the names of the saved JSON."""

    _FORMAT: ClassVar[str]
    _TITLE: ClassVar[str]

    @abstractmethod
    def _sheet(self) -> Sheet: ...

    @abstractmethod
    def _figure(self, ink: str) -> str | None:
        """SVG, or None with nothing to draw."""

    @abstractmethod
    def _rows(self) -> list[Row]: ...

    @abstractmethod
    def methods(self) -> str:
        """A paragraph that says how this was measured, for a paper."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.json` (everything), `.csv` (the table), `.html` (a report) or `.svg`."""
        target = Path(path)
        saving.check_target(target)
        encode = {
            ".json": self.to_json,
            ".csv": self._csv,
            ".html": self._page,
            ".svg": self._svg,
        }[target.suffix.lower()]
        try:
            saving.write(target, encode())
        except UnicodeEncodeError as error:
            raise GpuEnergyError(f"Cannot write {path}: {error.object!r} is not text.") from None

    def to_json(self) -> bytes:
        document = {"format": self._FORMAT, "version": VERSION, **vars(self)}
        return msgspec.json.encode(document, enc_hook=_plain)

    def _csv(self) -> bytes:
        rows = [row | {"format": f"{self._FORMAT}-{VERSION}"} for row in self._rows()]
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(_cell, rows[0] if rows else ["format"]))
        writer.writerows(map(_cell, row.values()) for row in rows)
        return text.getvalue().encode()

    def _page(self) -> bytes:
        page = self._sheet().page(self._TITLE, self._figure("currentColor"), self.methods())
        return page.encode()

    def _svg(self) -> bytes:
        if (figure := self._figure(PRINT_INK)) is None:
            raise GpuEnergyError("No energy was measured, so there is no figure to save.")
        return figure.encode()

    def __repr__(self) -> str:
        return self._sheet().text()

    def _repr_html_(self) -> str:
        return self._sheet().html()

    def _ipython_display_(self) -> None:
        """Two outputs, since a viewer shows only one type from each."""
        from IPython.display import publish_display_data as publish

        sheet = self._sheet()
        bundles = [{"text/html": sheet.html(), "text/plain": sheet.text()}]
        if notebook_shell() and (figure := self._figure(NEUTRAL_INK)):
            bundles.append({"image/svg+xml": figure, "text/plain": f"<Figure: {self._TITLE}>"})
        for bundle in bundles:
            publish(bundle)  # type: ignore[no-untyped-call, unused-ignore]


def _plain(value: object) -> object:
    if isinstance(value, Measurement):
        value = measurement_json.document_of(result_of(value))
    return msgspec.Raw(measurement_json.encode_value(value))


def _cell(value: str | float | bool | None) -> str:
    if isinstance(value, str):
        return series_table.guard(value)
    return "" if value is None else str(value).lower()
