"""Making a sampler's old readings coarser, so that its files stay small however long it runs.

Each stream has a second file for its older readings. Power is kept there as running totals, so no
energy is lost, only its timing between two rows. `reader.Stream` reads both files.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..arrays import Flags, Floats, Indices, running_total
from ..estimate.status_log import StatusLog, merge_status_rows
from ..results.cpu_energy import counter_steps
from ..system.files import replace_file
from .index import SpoolIndex
from .reader import HISTORY_S, TraceReader, layout_of, read_older
from .spool import OLDER

_LEAST_ROWS = 3000
_RECORDS_PER_ROW = 7
"""One evenly spaced row is kept for this many records: 30,000 at most for a GPU's best source."""
_MOST_BREAKS = 1500
"""Both sides of this many of the latest gaps are kept. An older gap widens to the next rows."""
_EVERY_ROW = 1 << 30


def main(path: str, name: str, records: str, *edges_s: str) -> None:
    thin(path, name, int(records), list(map(float, edges_s)))


def thin(path: str, name: str, records: int, edges_s: Sequence[float]) -> None:
    """Add a stream's first records to its file of older readings. See `spool.Thin`."""
    directory, uuid = os.path.split(path.rpartition(".")[0])
    most_rows = max(records // _RECORDS_PER_ROW, _LEAST_ROWS)

    def kept(time_s: Floats, breaks: Flags) -> Indices:
        return _rows_to_keep(time_s, breaks, edges_s, most_rows)

    if name in ("counter", "zone"):
        older, rows = read_older(path, name), np.fromfile(path, "<f8", 3 * records).reshape(-1, 3)
        rows = rows[rows[:, 0] > older[:, 0].max(initial=-math.inf)]
        if name == "zone":
            rows = _unwrapped(older, rows)
            breaks = np.diff(rows[:, 2]) > 0
        else:
            rows = np.vstack([older, rows])
            breaks = (np.diff(rows[:, 1]) < 0) | (np.diff(rows[:, 2]) != 0)
        rows = rows[kept(rows[:, 0], breaks)]
    else:
        until_s = float(np.fromfile(path, layout_of(name), records)["time_s"][-1])
        index = SpoolIndex(directory)
        index.refresh()
        trace = TraceReader(index, uuid, {}, -math.inf, max_points=_EVERY_ROW).read(until_s)
        if name == "status":
            # The last row only says that nothing is known after the one before it.
            time_s, values = trace.status.time_s[:-1], trace.status.values[:-1]
            firsts = kept(time_s, np.diff(np.isnan(values).all(axis=1)))
            status = merge_status_rows(StatusLog(time_s, values), firsts)
            rows = np.column_stack([status.time_s, status.values])
        else:
            log = next(one.power for one in trace.channels if one.source == name)
            rows = log.rows(kept(log.time_s, np.diff(log.missing_s) > 0)).T
    older_path = Path(path + OLDER)
    replace_file(older_path, [rows.tobytes()], draft_name=f"{older_path.name}-draft")


def _rows_to_keep(time_s: Floats, breaks: Flags, edges_s: Sequence[float], most: int) -> Indices:
    """Choose the first and last row, those near edges and breaks, and `most` evenly spaced."""
    if not len(time_s):
        return np.empty(0, int)
    # A power of two, so that the next thinning picks among the rows that this one keeps.
    step_s = 2.0 ** math.ceil(math.log2(max(float(np.ptp(time_s)), 1.0) / most))
    keep = np.diff(time_s // step_s, prepend=-math.inf) > 0
    before_break = np.flatnonzero(breaks)[-_MOST_BREAKS:]
    keep[before_break] = keep[before_break + 1] = keep[-1] = True
    for edge_s in edges_s:
        first, stop = np.searchsorted(time_s, [edge_s - HISTORY_S, edge_s + HISTORY_S])
        keep[max(first - 1, 0) : stop + 1] = True
    return np.flatnonzero(keep)


def _unwrapped(older: Floats, newer: Floats) -> Floats:
    """Return rows of a CPU zone's time, counter without wraps, unknown seconds so far, and range.

    `older` has such rows already. `newer` has the time, the counter as it was read, and the range.
    """
    if not len(newer):
        return older
    range_j = float(newer[-1, 2])
    first = older[-1] if len(older) else np.array([*newer[0, :2], 0.0, range_j])
    readings = np.vstack([first[:2], newer[:, :2]])
    step_s, rise_j, known = counter_steps(readings, range_j)
    counter_j, unknown_s = running_total(rise_j, first[1]), running_total(step_s * ~known, first[2])
    rows = np.column_stack([readings[:, 0], counter_j, unknown_s, np.full_like(counter_j, range_j)])
    return np.vstack([older, rows[1:]])
