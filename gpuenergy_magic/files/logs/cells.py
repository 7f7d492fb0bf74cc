"""Lines as columns of cells, and cells as numbers, with no Python run for each row.

A column is a matrix of bytes with a row for each cell. With its digits taken as 0, a cell is a
shape such as "000.00 W". A column has few shapes, so each is understood once, for all its cells.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...estimate.arrays import Floats, Indices

Cells = NDArray[np.uint8]

BLANKS = " "
"""The delimiter of a table whose cells are set apart by runs of blanks."""
_WIDEST = 64
_MASKS = np.array([256**length - 1 for length in range(9)], "<u8")
_NUMBER = re.compile(
    r"\s*'?(?P<sign>[-+]?)(?P<digits>[.,]?0[0.,' ]*?)(?:[eE](?P<down>[-+]?)(?P<power>0{1,3}))?"
    r"\s*(?P<unit>[a-zA-Z%]*)\s*"
)


def split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == BLANKS:
        return line.split()
    line = line[: csv.field_size_limit()].replace("\0", "")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


class Grid:
    """The lines of a piece of text that have `width` cells, apart from empty ones at the end."""

    def __init__(self, piece: str, delimiter: str, width: int) -> None:
        if '"' in piece and delimiter != BLANKS:
            lines = ("\x1f".join(split_line(line, delimiter)) for line in piece.split("\n"))
            piece, delimiter = "\n".join(lines), "\x1f"
        if not piece.isascii():
            piece = re.sub("[\xa0\u202f]", " ", piece).replace("\ufeff", "").replace("−", "-")
        padded = piece.encode() + bytes(_WIDEST + 8)
        text = np.frombuffer(padded, np.uint8)[: -_WIDEST - 8]
        self._words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
        if delimiter == BLANKS:
            bounds = np.flatnonzero(np.diff(text > 32, prepend=False))
            self._starts, self._stops = bounds[::2], bounds[1::2]
            after = np.searchsorted(self._stops, np.flatnonzero(text == 10), "right")
        else:
            self._stops = np.flatnonzero((text == ord(delimiter)) | (text == 10))
            self._starts = np.concatenate([[0], self._stops[:-1] + 1])
            after = np.flatnonzero(text[self._stops] == 10) + 1
        counts = np.diff(after, prepend=0)
        first = after - counts
        fits = counts == width
        wide = np.flatnonzero(counts > width)
        spare = self._stops[after[wide] - 1] - self._stops[first[wide] + width - 1]
        fits[wide] = spare <= (counts[wide] - width) * (1 if delimiter == BLANKS else 2)
        self.lines: Indices = np.flatnonzero(fits)
        self.misfits: Indices = np.flatnonzero(~fits & (counts > 0))
        """Like `lines`, these count from 0 at the piece's start."""
        self._first = first[self.lines]

    def column(self, place: int) -> Cells:
        starts = self._starts[self._first + place]
        lengths = np.minimum(self._stops[self._first + place] - starts, _WIDEST)
        # Eight bytes at a time, which is several times quicker than one.
        words = np.empty((len(starts), max(-(-int(lengths.max(initial=0)) // 8), 1)), "<u8")
        for word in range(words.shape[1]):
            mask = _MASKS.take(lengths - 8 * word, mode="clip")
            np.bitwise_and(self._words[starts + 8 * word], mask, out=words[:, word])
        return words.view(np.uint8)


def as_cells(texts: list[str]) -> Cells:
    return Grid("".join(" ".join(text.split()) + "\n" for text in texts), "\x1f", 1).column(0)


def distinct(cells: Cells) -> Iterator[tuple[str, Indices]]:
    """Each different text, with the rows that hold it."""
    if not len(cells):
        return
    keys = np.zeros(len(cells), np.uint64)
    for word in cells.view(np.uint64).T:
        keys = (keys ^ (keys >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15) + word
    groups = [np.arange(len(keys))]
    if (keys != keys[0]).any():
        order = np.argsort(keys, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    for rows in groups:
        yield cells[rows[0]].tobytes().rstrip(b"\0").decode(errors="replace"), rows


def shapes(cells: Cells) -> Iterator[tuple[str, Indices]]:
    digits = cells - np.uint8(48)
    blanked = cells - digits * (digits < 10)
    return ((shape, rows) for shape, rows in distinct(blanked) if shape.isascii())


def digits_value(cells: Cells, shape: str, span: tuple[int, int]) -> Floats:
    """The digits within a span of cells of one shape, as a whole number."""
    value = np.zeros(len(cells))
    for place in range(*span):
        if shape[place] == "0":
            value *= 10
            value += cells[:, place] - np.uint8(48)
    return value


@dataclass(frozen=True)
class NumberStyle:
    """How to read "1,234" and "1.234", which only the rest of a file can tell."""

    decimal: str = "."

    @classmethod
    def of(cls, cells: list[str], delimiter: str) -> "NumberStyle":
        for mark, other in (",.", ".,"):
            plain = (
                rf"-?(?:(?:[\d{other} ]*\d)?[{mark}](?:\d\d?|\d{{4,}})|(?:0|\d{{4,}})[{mark}]\d+)"
            )
            if any(re.fullmatch(plain + r"(?: ?[a-zA-Z%]*|[eE][-+]?\d+)", cell) for cell in cells):
                return cls(mark)
        commas = delimiter != "," and any(re.fullmatch(r"\d+,\d+", cell) for cell in cells)
        return cls("," if commas else ".")

    def _decimals(self, digits: str) -> int | None:
        thousands = "," if self.decimal == "." else r"\."
        grouped = re.fullmatch(rf"0{{1,3}}(?:[{thousands}' ]000)+(?:[.,](0*))?", digits)
        found = grouped or re.fullmatch(r"0*(?:[.,](0*))?", digits)
        return None if found is None else len(found[1] or "")

    def numbers(self, cells: Cells, units: dict[str, float], scale: float = 1.0) -> Floats:
        """NaN where a cell is no number. One with no unit of its own is multiplied by `scale`."""
        values = np.full(len(cells), np.nan)
        for shape, rows in shapes(cells):
            parts = _NUMBER.fullmatch(shape)
            if parts is None or (decimals := self._decimals(parts["digits"])) is None:
                continue
            alike = cells if len(rows) == len(cells) else cells.take(rows, axis=0)
            value = digits_value(alike, shape, parts.span("digits")) / 10.0**decimals
            if parts["power"]:
                power = digits_value(alike, shape, parts.span("power")).clip(max=200)
                value = value / 10**power if parts["down"] == "-" else value * 10**power
            factor = units.get(parts["unit"].lower(), np.nan) if parts["unit"] else scale
            values[rows] = value * (-factor if parts["sign"] == "-" else factor)
        return values
