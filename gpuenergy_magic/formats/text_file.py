"""Reading a text file in pieces of whole lines. It is read only once, so it may be a pipe."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import GpuEnergyError
from ..notices import Notice, WarningCode
from ..system.input_limits import PastLimitError, check_lines

Progress = Callable[[float], None]
"""Is called with the fraction of the file that has been read."""

PIECE_CHARACTERS = 1 << 24
HEAD_LINES = 500


class TextWarning(WarningCode):
    LAST_LINE_CUT = "The last line, {line!r}, seems cut short and was left out."


class TextFile:
    """An open text file, with the warnings that arise while it is read."""

    def __init__(
        self, file: io.BufferedReader, name: str, progress: Progress | None, errors: str
    ) -> None:
        self.name = name
        self.notices: list[Notice] = []
        self._file, self._progress = file, progress
        self._size = os.fstat(file.fileno()).st_size
        # Only a byte order mark counts, since a truncated file may begin with zero bytes.
        encoding = json.detect_encoding(file.peek(4).replace(b"\0", b""))
        self._reader = io.TextIOWrapper(file, encoding, errors=errors)
        self.start = self._next_piece()
        """The first piece."""
        self.head = [_normalised(line) for line in self.start.split("\n", HEAD_LINES)[:HEAD_LINES]]
        """The first lines, which show the format."""

    def _next_piece(self) -> str:
        """Return the next lines without zero bytes, which a crash or a truncation leaves."""
        piece = ""
        while not piece and (more := self._reader.read(PIECE_CHARACTERS)):
            piece = (more + self._reader.readline(PIECE_CHARACTERS)).replace("\0", "")
        if self._progress is not None and self._size:
            self._progress(self._file.tell() / self._size)
        return piece

    def whole(self) -> str:
        return self.start + self._reader.read()

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Yield the number of each piece's first line, and the piece."""
        number, piece = 1, self.start
        while piece:
            yield number, piece
            number, piece = number + piece.count("\n"), self._next_piece()

    def log_pieces(self, *, drop_cut_line: bool, skip: int = 0) -> Iterator[str]:
        """Yield another tool's log after its first `skip` lines. Each piece ends in a line break.

        `drop_cut_line` is for tables. It leaves out a last line that seems cut short.
        """
        ending = ""
        for number, piece in self.pieces():
            check_lines(piece, number)
            ending = ending[-2000:] + piece[-2000:]
            *_, previous, last = ["", *ending.split("\n")]
            if drop_cut_line and _is_cut(last, previous):
                self.notices.append(TextWarning.LAST_LINE_CUT(line=last[-60:]))
                piece = piece[: piece.rfind("\n") + 1]
            elif last:
                piece += "\n"
            yield _normalised("".join(piece.split("\n", skip)[skip:]))
            skip = 0

    def log_lines(self, *, drop_cut_line: bool) -> Iterator[str]:
        for piece in self.log_pieces(drop_cut_line=drop_cut_line):
            yield from piece.split("\n")


def _is_cut(last: str, previous: str) -> bool:
    """Return whether a line's last cell looks like only the start of the cell above it."""
    last_shape, previous_shape = (
        re.sub(r"\d", "0", re.split(r"[,;:\s]+(?=[\d\[])", line.strip())[-1])
        for line in (last, previous)
    )
    shorter = previous_shape.startswith(last_shape) and previous_shape != last_shape
    # Spreadsheets drop trailing zeros, and a lost decimal would do no harm.
    return shorter and bool(last.strip()) and not re.fullmatch(r"0+\.0+", last_shape)


def _normalised(text: str) -> str:
    """Undo a spreadsheet's special spaces and minus sign, and its quotes around a whole line."""
    for odd, usual in (("\ufeff", ""), ("\xa0", " "), ("\u202f", " "), ("−", "-")):
        if odd in text:  # testing first is quicker
            text = text.replace(odd, usual)
    return re.sub(r'(?m)^"([^"\n]*)"$', r"\1", text) if '"' in text else text


@contextmanager
def open_text(
    path: Path, progress: Progress | None = None, errors: str = "replace"
) -> Iterator[TextFile]:
    """Open a file. Any failure to read it becomes a GpuEnergyError that names the file.

    A log's "°C" may be in any code page. For a file with the user's names, `errors` is "strict".
    """
    try:
        with open(os.path.expanduser(path), "rb") as file:
            text = TextFile(file, str(path), progress, errors)
            if not text.start.strip():
                raise GpuEnergyError(f"{path} is empty.")
            yield text
    except UnicodeDecodeError:
        raise GpuEnergyError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except PastLimitError as error:
        raise GpuEnergyError(f"Cannot read {path}: {error}.") from None
    except OSError as error:
        raise GpuEnergyError(f"Cannot read {path}: {error.strerror or error}.") from None
