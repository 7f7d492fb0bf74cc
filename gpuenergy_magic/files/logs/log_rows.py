"""What a reader takes from a log, before times are mended and power is corrected."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ...estimate.arrays import Floats, Indices
from ...estimate.status_log import COLUMNS, StatusReducer
from ...notices import Notice

_MAX_LIMIT_CHANGES = 1000
_STATUS_ROWS = 5000
_PEAKS = ("temperature_c", "memory_mib")


@dataclass
class GpuRows:
    """One GPU's rows. Times and power are kept whole; all else is thinned as it comes."""

    facts: dict[str, str] = field(default_factory=dict)
    """Whichever of uuid, index, bus_id, serial, name and driver the log gives."""
    count: int = 0
    status: StatusReducer = field(default_factory=lambda: StatusReducer(_STATUS_ROWS))
    """Its "times" are row numbers, since the true ones are known only at the end."""
    limits: list[tuple[int, float, float]] = field(default_factory=list)
    """Row, requested and enforced limit, at each change."""
    first_rows: dict[str, Floats] = field(default_factory=dict)
    _pieces: dict[str, list[tuple[int, Floats]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, whole: dict[str, Floats], status: dict[str, Floats]) -> None:
        """Columns of one length: "time" and the power roles, and those of the status."""
        rows = len(next(iter(whole.values())))
        for role, values in whole.items():
            self._pieces[role].append((self.count, values))
        self.first_rows = self.first_rows or {r: v[:5000].copy() for r, v in whole.items()}
        if status and rows:
            self._add_status(status, rows)
        self.count += rows

    def _add_status(self, status: dict[str, Floats], rows: int) -> None:
        requested_w = status.get("requested_limit_w", np.full(rows, np.nan))
        enforced_w = status.get("enforced_limit_w", requested_w)
        status = {**status, "enforced_limit_w": enforced_w}
        # The longer the log, the more rows end as one, so they are merged here at little cost.
        together = self.count // (2 * _STATUS_ROWS) + 1
        firsts = np.arange(0, rows, together)
        table = np.full((len(firsts), len(COLUMNS)), np.nan)
        for place, name in enumerate(COLUMNS):
            if name in status:
                table[:, place] = _merged(status[name], firsts, peak=name in _PEAKS)
        self.status.add(self.count + firsts.astype(float), table)
        if np.isnan(enforced_w).all():
            return
        for row in _changes([requested_w, enforced_w], rows)[:_MAX_LIMIT_CHANGES]:
            limits_w = (float(requested_w[row]), float(enforced_w[row]))
            known = not np.isnan(limits_w[1]) and len(self.limits) < _MAX_LIMIT_CHANGES
            if known and not (
                self.limits and np.allclose(self.limits[-1][1:], limits_w, 0, 0, True)
            ):
                self.limits.append((self.count + int(row), *limits_w))

    @property
    def roles(self) -> list[str]:
        return list(self._pieces)

    def known_count(self, role: str) -> int:
        return sum(int((values > 0).sum()) for _, values in self._pieces.get(role, ()))

    def take(self, role: str) -> Floats:
        """A whole column, with NaN where the log lacked it. Its pieces are let go."""
        column = np.full(self.count, np.nan)
        for first, values in self._pieces.pop(role, ()):
            column[first : first + len(values)] = values
        return column


def _merged(values: Floats, firsts: Indices, *, peak: bool) -> Floats:
    if not peak:
        means: Floats = np.add.reduceat(values, firsts) / np.diff(firsts, append=len(values))
        return np.where(np.isnan(means), values[firsts], means)
    return np.fmax.reduceat(values, firsts)


def _changes(columns: list[Floats], rows: int) -> Indices:
    changed = np.zeros(rows, bool)
    changed[0] = True
    for values in columns:
        bits = np.ascontiguousarray(values).view(np.int64)  # so that NaN equals NaN
        changed[1:] |= bits[1:] != bits[:-1]
    return np.flatnonzero(changed)


@dataclass
class LogRows:
    name: str
    """The file's, for messages."""
    gpus: list[GpuRows] = field(default_factory=list)
    tick_s: float = np.inf
    """The finest step that the stamps can show, or infinity where they are plain numbers."""
    started_at: str | None = None
    host: str | None = None
    highest_true_w: float = 0.0
    """The top of a K20Power file's third column."""
    simulated: bool = False
    notices: list[Notice] = field(default_factory=list)
