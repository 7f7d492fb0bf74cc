"""Reading records a few thousand jobs at a time, so that a list of any length fits in memory."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError

from ...records.job_record import JOBS_PER_FOLDER
from .record_files import Skipped, folder_number, record_files
from .record_lines import Brief, briefs

Line = tuple[bytes, str]
"""A record's text, and where it lies."""


def record_lots(
    directory: Path, admits: Callable[[Brief], bool], skipped: Skipped
) -> Iterator[list[Line]]:
    """The admitted records of each numbered folder's jobs in turn, wherever they lie."""
    try:
        # A database with no name is a temporary file, which is written only once it is large.
        with closing(sqlite3.connect("")) as strays:
            strays.execute("CREATE TABLE strays (lot INTEGER, text BLOB, place TEXT)")
            strays.execute("CREATE INDEX by_lot ON strays (lot)")
            yield from _lots(directory, admits, skipped, strays)
    except sqlite3.Error as error:
        raise GpuEnergyError(f"The list's temporary file failed: {error}. Set TMPDIR.") from None


def _lots(
    directory: Path, admits: Callable[[Brief], bool], skipped: Skipped, strays: sqlite3.Connection
) -> Iterator[list[Line]]:
    waiting: dict[int, list[Path]] = defaultdict(list)
    done: set[int] = set()

    def read(path: Path, own_lot: int | None) -> Iterator[Line]:
        """The file's lines of one lot. Those of other lots are set aside for their turn."""
        for record, text, number in briefs(path, skipped):
            if not admits(record):
                continue
            lot, place = record.job_id // JOBS_PER_FOLDER, f"{path}, line {number}"
            if lot == own_lot:
                yield text, place
            elif lot in done:
                skipped.add(place, f"job {record.job_id} belongs in jobs/{lot}, which is listed")
            else:
                waiting.setdefault(lot, [])
                place = place.encode(errors="backslashreplace").decode()
                strays.execute("INSERT INTO strays VALUES (?, ?, ?)", (lot, text, place))

    for path in record_files(directory, skipped):
        if (lot := folder_number(path.parent)) is None:
            list(read(path, None))
        else:
            waiting[lot].append(path)
    while waiting:
        lot = min(waiting)
        lines = [line for path in waiting.pop(lot) for line in read(path, lot)]
        done.add(lot)
        yield (
            lines + strays.execute("SELECT text, place FROM strays WHERE lot = ?", [lot]).fetchall()
        )
