"""One request's share of each GPU's energy, as it grows, and the result that it makes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from ...analysis.label_totals import by_label_of_phases
from ...analysis.layout import Spans
from ...analysis.result import GpuResult, Phase, PhaseGpu, Result, Series, Work
from ...analysis.usage import known_sum
from ...clock import now_s, wall_s
from ...factors import UsedFactors
from ...meters.protocol import Board
from ...notices import Notice, WarningCode
from ..marks import Marks
from ..phases import phases_of
from .messages import SoFar

_NEGLIGIBLE_S = 1e-5
_MOST_POINTS = 4000


class ShareWarning(WarningCode):
    SHARE_ESTIMATE = (
        "This is an estimate: each moment's energy was split equally among the requests then "
        "open, up to {most} of them. The GPU reports only their total."
    )
    SHARE_GAP = "Power readings were missing for part of this request."


class Origin(NamedTuple):
    """What all of a pool's results have in common."""

    host: str
    simulated: bool
    driver_version: str | None
    factors: UsedFactors


@dataclass(eq=False)
class Share:
    """`SharePool` credits it, one stretch after another. Times are those of `now_s`."""

    boards: Sequence[Board]
    chosen: bool
    """All the boards count, whether or not this process uses them."""
    marks: Marks
    origin: Origin
    notices: Sequence[Notice]
    start_s: float = field(default_factory=now_s)
    started_wall_s: float = field(default_factory=wall_s)
    end_s: float = math.inf
    most_open: int = 1

    def __post_init__(self) -> None:
        self._points: defaultdict[str, list[tuple[float, float, float]]] = defaultdict(list)
        """For each UUID, times from the start, each with the energy and the time missing so far."""
        self._latest: dict[str, GpuResult | None] = {}
        self._labels_seen, self._cuts_s = 0, list[float]()
        uuids = [board.uuid for board in self.boards]
        self.so_far = SoFar(0.0, dict.fromkeys(uuids, 0.0), {}, bool(uuids))

    def uuids(self, ours: Sequence[str]) -> list[str]:
        """The GPUs that it counts, by the rule for any measurement."""
        uuids = [board.uuid for board in self.boards]
        return uuids if self.chosen else [uuid for uuid in uuids if uuid in ours] or uuids

    def cuts_s(self, from_s: float, until_s: float) -> list[float]:
        """The times within a stretch at which its energy is wanted: its ends and its labels."""
        labels, self._labels_seen = self.marks.after(self._labels_seen, _MOST_POINTS)
        waiting_s = sorted([*self._cuts_s, *(time_s for time_s, _ in labels)])
        from_s, until_s = max(from_s, self.start_s), min(until_s, self.end_s)
        self._cuts_s = [time_s for time_s in waiting_s if time_s > until_s]
        return [from_s, *(time_s for time_s in waiting_s if from_s < time_s < until_s), until_s]

    def credit(self, cuts_s: list[float], parts: dict[str, "Credit"]) -> None:
        """Add a stretch, given each counted GPU's running sums at its cuts."""
        powers_w = {}
        for uuid, (energy_j, missing_s, self._latest[uuid]) in parts.items():
            points = self._points[uuid]
            if not points or points[-1][0] < cuts_s[0] - self.start_s:
                _, used_j, gaps_s = points[-1] if points else (0.0, 0.0, 0.0)
                points.append((cuts_s[0] - self.start_s, used_j, gaps_s))
            more_j, more_s = points[-1][1] - energy_j[0], points[-1][2] - missing_s[0]
            points += [
                (time_s - self.start_s, joules + more_j, seconds + more_s)
                for time_s, joules, seconds in zip(cuts_s, energy_j, missing_s, strict=True)
            ][1:]
            if len(points) > _MOST_POINTS:
                del points[1:-1:2]
            span_s = cuts_s[-1] - cuts_s[0] - (missing_s[-1] - missing_s[0])
            if span_s > _NEGLIGIBLE_S:
                powers_w[uuid] = (energy_j[-1] - energy_j[0]) / span_s
        ends = {uuid: _figures(*self._points[uuid][-1]) for uuid in parts}
        self.so_far = SoFar(
            cuts_s[-1] - self.start_s,
            {
                uuid: math.nan if f["energy_j"] is None else f["energy_j"]
                for uuid, f in ends.items()
            },
            powers_w,
            _added(list(ends.values()))["complete"],
        )

    def _curves(self) -> dict[str, list[tuple[float, float, float]]]:
        """The points of each GPU that counts. Any time that was not credited is missing."""
        duration_s, curves = self.end_s - self.start_s, {}
        for board in self.boards:
            if board.uuid in self.so_far.energies_j:
                points = self._points[board.uuid] or [(0.0, 0.0, 0.0)]
                time_s, energy_j, missing_s = points[-1]
                rest = [(duration_s, energy_j, missing_s + duration_s - time_s)]
                curves[board.uuid] = points + rest if time_s < duration_s else points
        return curves

    def headline(self) -> dict[str, Any]:
        """The attributes that a server reads of every request, at a fraction of a result's cost."""
        figures = _added([_figures(*points[-1]) for points in self._curves().values()])
        work = self.marks.work
        known = work and work[0] and figures["energy_j"] is not None
        return figures | {
            "duration_s": self.end_s - self.start_s,
            "simulated": self.origin.simulated,
            "work": Work(count=work[0], unit=work[1]) if work else None,
            "energy_per_unit_j": figures["energy_j"] / work[0] if work and known else None,
        }

    def result(self, label: str) -> Result:
        duration_s = self.end_s - self.start_s
        spans = phases_of(self.marks, self.start_s, self.end_s)
        windows_s = [(0.0, duration_s), *map(tuple, spans.windows_s.tolist())]
        points = self._curves()
        boards = [board for board in self.boards if board.uuid in points]
        curves = [np.array(own).T for own in points.values()]
        figures = [_of_windows(curve, windows_s) for curve in curves]
        totals = [_added([own[n] for own in figures]) for n in range(len(windows_s))]
        for n in self._blurred(spans):
            totals[n + 1]["uncertainty_j"] = totals[n + 1]["energy_j"]
        phases = [
            Phase(
                **totals[n],
                label=spans.labels[number],
                start_s=windows_s[n][0],
                end_s=windows_s[n][1],
                gpus=[PhaseGpu(**f[n], uuid=b.uuid) for b, f in zip(boards, figures, strict=True)],
            )
            for n, number in enumerate(spans.numbers, 1)
        ]
        notices = [*self.notices, *self.marks.notices]
        if boards:
            notices.insert(0, ShareWarning.SHARE_ESTIMATE(most=self.most_open))
        if boards and not totals[0]["complete"]:
            notices.append(ShareWarning.SHARE_GAP())
        started = datetime.fromtimestamp(self.started_wall_s).astimezone()
        result = Result(
            **totals[0],
            duration_s=duration_s,
            label=label,
            **self.origin._asdict(),
            notices=notices,
            started_at=started.isoformat(timespec="milliseconds"),
            work=Work(count=work[0], unit=work[1]) if (work := self.marks.work) else None,
            phases=phases,
            gpus=list(map(self._gpu, boards, curves, (own[0] for own in figures))),
        )
        return replace(result, by_label=by_label_of_phases(result, spans))

    def _blurred(self, spans: Spans) -> list[int]:
        """The phases whose readings show their neighbours' power as much as their own."""
        profiles = [gpu.profile for gpu in self._latest.values() if gpu and gpu.profile]
        look_s = max((one.response_s + one.period_s for one in profiles), default=0.0)
        stretches = np.cumsum(np.diff(spans.numbers, prepend=-1) != 0)
        lengths_s = np.bincount(stretches, spans.durations_s)[stretches]
        blurred: list[int] = np.flatnonzero(
            (lengths_s < look_s) & (stretches.max(initial=0) > 1)
        ).tolist()
        return blurred

    def _gpu(self, board: Board, curve: Any, figures: dict[str, Any]) -> GpuResult:
        latest = self._latest.get(board.uuid)
        return GpuResult(
            **figures,
            uuid=board.uuid,
            name=board.name,
            nvml_index=board.index,
            source=latest.source if latest else None,
            profile=latest.profile if latest else None,
            shared=True,
            series=Series.of_energy(*curve),
        )


Credit = tuple[list[float], list[float], GpuResult | None]
"""Running sums of one request's energy and of the time missing, and the board's own figures."""


def _of_windows(curve: Any, windows_s: list[tuple[float, float]]) -> list[dict[str, Any]]:
    sums = np.array([windows_s, *(np.interp(windows_s, curve[0], row) for row in curve[1:])])
    return [_figures(*window) for window in (sums[..., 1] - sums[..., 0]).T.tolist()]


def _figures(duration_s: float, energy_j: float, missing_s: float) -> dict[str, Any]:
    known_s, complete = duration_s - missing_s, missing_s < _NEGLIGIBLE_S
    known = complete or known_s > _NEGLIGIBLE_S
    return {
        "energy_j": energy_j if known else None,
        "mean_power_w": energy_j / known_s if known and known_s > 0 else None,
        "complete": complete,
    }


def _added(gpus: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "energy_j": known_sum(gpu["energy_j"] for gpu in gpus),
        "mean_power_w": known_sum(gpu["mean_power_w"] for gpu in gpus),
        "complete": bool(gpus) and all(gpu["complete"] for gpu in gpus),
    }
