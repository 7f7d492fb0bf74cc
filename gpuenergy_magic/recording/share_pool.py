"""Dividing each moment's energy among a process's open requests, as the follower reports it."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..arrays import Floats, curve_at, range_maxima
from ..cost import configured_factors
from ..devices.protocol import Board
from ..devices.selection import select_boards
from ..estimate.power_estimate import estimate_from_series
from ..estimate.work_shares import Division, Periods
from ..notices import Notice, WarningCode
from ..results.counts import first_work
from ..results.gpu_summary import NEGLIGIBLE_S, GpuSummary, figures_of
from ..results.phases import PhaseLayout
from ..results.result import GpuResult, Result, Series, per_unit_j
from ..results.summary import add_gpus
from ..results.usage import Usage, add_energies, known_sum
from ..system.clock import now_s, sleep, wall_s
from ..system.threads import ProcessLock, run_uninterruptible
from .count_steps import CountSteps
from .counted_work import LOOK_AHEAD_S, Counted, WorkHistory
from .final_result import phases_of, with_work_and_origin
from .follower_link import ReadSubscription
from .follower_messages import EnergyCurve, Fault, Read, SoFar, next_samples_s
from .marks import Marks
from .recording_warnings import RecordingWarning
from .sampling import Sampling
from .selected_gpus import CountedGpus, count_gpus, sampler_warnings, select_gpus

_LONGEST_WAIT_S = 5.0
"""Readings that have been waited for this long count as missing."""
_ANSWER_TAKES_S = 0.15
_POLL_S = 0.03
_LINGER_S = 10.0
"""Sampling goes on for this long after the last request, in case another comes."""
_LONGEST_HOLD_S = 10.0
"""Energy is divided when a request needs its share, since more is known then, or after this."""
_MOST_POINTS = 3000
"""A request with more points is thinned to `_SPREAD_POINTS`, and `_LABEL_POINTS` at labels."""
_SPREAD_POINTS = 500
_LABEL_POINTS = 2000
_OVERDUE_S = 2.0
"""Figures so far that are this far behind are incomplete."""
_POWER_OVER_S = 0.2
_NO_POINTS = np.zeros((3, 1))


class ShareWarning(WarningCode):
    SHARE_ESTIMATE = (
        "This is an estimate: the GPU reports only the total of the requests that were open, up to "
        "{most} at once. It was divided by the work that each counted, or equally if none. "
        "A prompt's token is assumed to weigh a quarter of an answer's."
    )
    SHARE_GAP = "Power readings were missing for part of this request."


@dataclass(eq=False)
class Share:
    """One request's part of each GPU's energy. It does not keep the recording alive."""

    boards: Sequence[Board]
    chosen: bool
    """All the boards count, whether or not this process uses them."""
    marks: Marks
    steps: CountSteps
    notices: dict[Notice, None]
    lacking: bool
    """A GPU that it chose could not be opened."""
    start_s: float = field(default_factory=now_s)
    started_unix_s: float = field(default_factory=wall_s)
    end_s: float = math.inf
    most_open: int = 1

    def __post_init__(self) -> None:
        self.counted = CountedGpus(self.boards, "", {})
        self._points: dict[str, Floats] = {}
        """For each UUID, rows of times since the start, energy so far and time missing so far."""
        self.final_points: dict[str, Floats] = {}

    def credit(self, uuid: str, points: Floats) -> None:
        """Add rows of times, energy and time missing. Time before it used the GPU gets none."""
        points[0] -= self.start_s
        points = _joined(self._points.get(uuid, _NO_POINTS), points)
        self._points[uuid] = self._thinned(points) if len(points[0]) > _MOST_POINTS else points

    def _thinned(self, points: Floats) -> Floats:
        """Return some evenly spread points, and one where each label begins."""
        time_s = points[0]
        spread_s = time_s[np.searchsorted(time_s, np.linspace(0, time_s[-1], _SPREAD_POINTS))]
        labels_s = phases_of(self.marks, self.start_s, self.start_s + time_s[-1]).windows_s[:, 0]
        labels_s = labels_s[:: len(labels_s) // _LABEL_POINTS + 1]
        return curve_at(points, np.union1d(spread_s, labels_s))

    def so_far(self, pool_healthy: bool) -> SoFar:
        """Return what has been credited so far."""
        points = {one.uuid: self._points.get(one.uuid, _NO_POINTS) for one in self.counted.boards}
        until_s = max((float(own[0, -1]) for own in points.values()), default=0.0)
        energies_j, powers_w = {}, {}
        complete = pool_healthy and bool(points) and now_s() < self.start_s + until_s + _OVERDUE_S
        for uuid, own in points.items():
            earlier = curve_at(own, np.array([max(own[0, -1] - _POWER_OVER_S, 0)]))[:, 0]
            whole, recent = _usage(own[:, -1]), _usage(own[:, -1] - earlier)
            energies_j[uuid] = math.nan if whole.energy_j is None else whole.energy_j
            powers_w[uuid] = math.nan if recent.mean_power_w is None else recent.mean_power_w
            complete &= whole.complete
        return SoFar(until_s, energies_j, powers_w, complete)

    def finish(self) -> dict[str, Any]:
        """Make the figures final, and return the main ones. They cost less than a result."""
        duration_s = self.end_s - self.start_s
        self.final_points = {
            board.uuid: _until(self._points.get(board.uuid, _NO_POINTS), duration_s)
            for board in self.counted.boards
        }
        gpus = [_usage(points[:, -1]) for points in self.final_points.values()]
        energy, counts = add_energies(gpus), self.marks.counts()
        work = first_work(counts)
        return vars(energy) | {
            "complete": energy.complete and not self.lacking,
            "mean_power_w": known_sum(gpu.mean_power_w for gpu in gpus),
            "duration_s": duration_s,
            "work": work,
            "counts": counts,
            "energy_per_unit_j": per_unit_j(energy.energy_j, work),
        }


def _joined(earlier: Floats, later: Floats) -> Floats:
    """Return two sets of points as one, in which the running totals go on."""
    later[1:] += earlier[1:, -1:] - later[1:, :1]
    return np.concatenate([earlier, later], axis=1)


def _part(points: Floats, start_s: float, end_s: float) -> Floats:
    inside_s = points[0, (start_s < points[0]) & (points[0] < end_s)]
    return curve_at(points, np.concatenate([[start_s], inside_s, [end_s]]))


def _until(points: Floats, duration_s: float) -> Floats:
    """Return the distinct points up to a request's end. Time that they do not reach is missing."""
    time_s = points[0]
    kept = (time_s[1:] - time_s[:-1] > NEGLIGIBLE_S) & (time_s[1:] < duration_s - NEGLIGIBLE_S)
    final = curve_at(points, np.concatenate([[0], time_s[1:][kept], [duration_s]]))
    final[2, -1] += max(duration_s - time_s[-1], 0)
    return final


def _usage(point: Floats) -> Usage:
    """Return the figures for a point: a duration, an energy and a time missing."""
    duration_s, energy_j, missing_s = point.tolist()
    known_s, complete = duration_s - missing_s, missing_s < NEGLIGIBLE_S
    if known_s < NEGLIGIBLE_S:
        return Usage(energy_j=energy_j if complete else None, complete=complete)
    return Usage(energy_j=energy_j, complete=complete, mean_power_w=energy_j / known_s)


def _divide(uuid: str, work: dict[Share, Periods | None], points: Floats) -> None:
    """Credit a GPU's points to the requests then open, given their work."""
    time_s, energy_j, missing_s = points
    opened = np.clip([(one.start_s, one.end_s) for one in work], time_s[0], time_s[-1]).T
    uncounted = opened[:, [own is None for own in work.values()]]
    pieces = np.hstack([points[:, :0], *(own for own in work.values() if own is not None)])
    division = Division(time_s, energy_j, opened, uncounted, pieces)
    most_open = range_maxima(division.open_counts, *np.searchsorted(division.edges_s, opened))
    columns = *opened.tolist(), *np.searchsorted(time_s, opened).tolist(), most_open.tolist()
    for (share, own), start_s, end_s, first, stop, most in zip(work.items(), *columns, strict=True):
        if start_s < end_s:
            own_s = np.concatenate([[start_s], time_s[first:stop], [end_s]])
            own_j = division.of_time(own_s, uncounted=own is None)
            if own is not None:
                own_j += division.of_work(own, own_s).sum(axis=1)
            share.credit(uuid, np.array([own_s, own_j, np.interp(own_s, time_s, missing_s)]))
            share.most_open = max(share.most_open, int(most))


class SharePool:
    """Samples all the host's GPUs and subscribes to the follower, once for all requests."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self._factors = configured_factors()
        self.closed = False
        self.gpus, self._pid = select_gpus("all"), os.getpid()
        self._sampling = Sampling(self.gpus)
        self._shares: list[Share] = []
        self._curves: dict[str, EnergyCurve] = {}
        """The latest curve of each UUID, kept for the name of its sensor."""
        self._joining, self._crediting = ProcessLock(), ProcessLock()
        self._held: dict[str, Floats] = {}
        """For each UUID, rows of times, energy and time missing, which are not yet divided."""
        self._history = WorkHistory()
        # We have readings up to `_heard_s`, and know the requests' work up to `_ready_s`.
        self._heard_s = self._ready_s = self._credited_s = self._busy_s = self._sampling.start_s
        self._awaited_s = math.inf
        """When someone first began to wait for the next credit."""
        self._subscription: ReadSubscription | None = None
        if self.gpus.sampler is not None:
            self._subscription = ReadSubscription(self.gpus.sampler, self._ask, self._hear)

    @property
    def healthy(self) -> bool:
        """False while the follower or the sampler is known to have failed."""
        return self._subscription is not None and self._subscription.healthy

    def join(self, choice: list[int | str] | None, marks: Marks, steps: CountSteps) -> Share | None:
        """Open a request, unless the pool has closed. It raises for a choice that cannot be met."""
        gpus = self.gpus
        boards = select_boards(gpus.boards, choice, os.environ) if gpus.boards else []
        failure = gpus.failure or "CUDA_VISIBLE_DEVICES shows no GPU."
        notices = gpus.notices if boards else [RecordingWarning.NOT_MEASURED(reason=failure)]
        with self._joining():
            self._close_if_unused()
            if self.closed:
                return None
            lacking = gpus.lacks_chosen and "all" in (choice or ())
            share = Share(boards, choice is not None, marks, steps, dict.fromkeys(notices), lacking)
            if boards:
                self._shares.append(share)
        return share

    def _close_if_unused(self) -> None:
        self._busy_s = now_s() if self._shares else self._busy_s
        if now_s() > self._busy_s + _LINGER_S:
            self.close()

    def close(self) -> None:
        self.closed = True
        if self._subscription is not None:
            self._subscription.close()
        self._sampling.close()

    def is_pending(self, share: Share) -> bool:
        """Whether a request that has ended still has readings to come. In a fork none will come."""
        coming = bool(share.boards) and not self.closed and os.getpid() == self._pid
        return coming and self._credited_s < share.end_s

    def waits_s(self, share: Share) -> Iterator[float]:
        """Yield the wait before each check, until a request is credited or its time is up."""
        if self.is_pending(share):
            self._awaited_s = min(self._awaited_s, now_s())
        left_s = self._awaited_s + _LONGEST_WAIT_S - now_s()
        while self.is_pending(share) and left_s > 0:
            # The follower's answer comes soon after the samples.
            due_s = next_samples_s(now_s() - _ANSWER_TAKES_S) - now_s()
            wait_s = max(due_s, 0) + _POLL_S
            left_s -= wait_s
            yield wait_s

    def wait_for(self, share: Share) -> None:
        """Wait until a request is credited or its time is up. This works with no follower too."""
        for wait_s in chain([0.0], self.waits_s(share)):
            if self._subscription is not None and self.is_pending(share):
                sleep(wait_s)
                self._subscription.so_far()
        if self.is_pending(share):
            run_uninterruptible(partial(self._credit, min(share.end_s, self._heard_s)))

    def so_far(self, share: Share) -> SoFar:
        if self._ready_s > self._credited_s and os.getpid() == self._pid:
            run_uninterruptible(partial(self._credit, self._ready_s))
        return share.so_far(self.healthy)

    def _ask(self) -> Read | None:
        """Decide which GPUs each request counts, as for any measurement, and ask for those."""
        with self._joining():
            self._close_if_unused()
            shares, time_s = list(self._shares), now_s()
        if self.closed or self.gpus.sampler is None or (address := self._sampling.address) is None:
            return None
        self.gpus.sampler.index.refresh()
        seen = {
            uuid: owners.at_latest_look() for uuid, owners in self._sampling.status.owners.items()
        }
        counted: dict[tuple[object, ...], CountedGpus] = {}  # most requests make the same choice
        for share in shares:
            if (key := (share.chosen, *[board.uuid for board in share.boards])) not in counted:
                owners = {uuid: seen[uuid] for uuid in key[1:] if uuid in seen}
                counted[key] = count_gpus(self.gpus, share.boards, owners, share.chosen)
            share.counted = counted[key]
            share.notices |= dict.fromkeys(chain(*share.counted.warnings.values()))
        uuids = {board.uuid for share in shares for board in share.counted.boards}
        from_s = max(self._heard_s, shares[0].start_s if shares else time_s)
        return Read(address, sorted(uuids), curves_from_s=from_s - address.start_s)

    def _hear(self, answer: SoFar | Fault) -> None:
        """Take the follower's curves. During a fault, time that is long past is missing."""
        if isinstance(answer, SoFar):
            self._curves |= answer.curves
            self._hold(answer.curves, answer.duration_s)
            return
        for share in list(self._shares):
            share.notices[RecordingWarning.FOLLOWER_FAULT(problem=answer.problem)] = None
        duration_s = now_s() - _LONGEST_WAIT_S - self._sampling.start_s
        nothing = EnergyCurve([0.0, duration_s], [0.0, 0.0], [0.0, 0.0], None, None)
        self._hold({board.uuid: nothing for board in self.gpus.boards}, duration_s)

    def _hold(self, curves: dict[str, EnergyCurve], duration_s: float) -> None:
        """Keep the new part of each curve, and credit the requests that have ended."""
        heard_s = self._sampling.start_s + duration_s
        with self._crediting():
            with self._joining():
                shares = [share for share in self._shares if share.start_s < heard_s]
            uuids = {board.uuid for share in shares for board in share.counted.boards}
            # A request may be newer than our question. The next answer then has its GPUs.
            if heard_s <= self._heard_s or not uuids <= curves.keys():
                return
            for uuid, curve in curves.items():
                time_s = self._sampling.start_s + np.array(curve.time_s)
                points = np.array(
                    [time_s, curve.energy_j, np.subtract(curve.time_s, curve.known_s)]
                )
                points = _part(points, max(self._heard_s, time_s[0]), heard_s)
                self._held[uuid] = _joined(self._held.get(uuid, points[:, :1]), points)
            self._heard_s, self._awaited_s = heard_s, math.inf
        ends_s = [share.end_s for share in shares]
        self._ready_s = min(heard_s, now_s() - LOOK_AHEAD_S) if math.inf in ends_s else heard_s
        ended_s = [end_s for end_s in ends_s if end_s <= self._ready_s]
        self._credit(max([self._ready_s - _LONGEST_HOLD_S, *ended_s]))

    def _credit(self, until_s: float) -> None:
        """Divide the energy that is held, up to a time."""
        with self._crediting():
            if until_s <= self._credited_s:
                return
            with self._joining():
                shares = [share for share in self._shares if share.start_s < until_s]
            members: defaultdict[str, dict[Share, Periods | None]] = defaultdict(dict)
            from_s = self._credited_s
            counted = [Counted(one.steps.since(from_s), one.start_s, one.end_s) for one in shares]
            work = self._history.work(counted, from_s, until_s) if shares else []
            for share, own in zip(shares, work, strict=True):
                for board in share.counted.boards:
                    members[board.uuid][share] = own
                if share.end_s <= until_s:  # a server may keep its measurements for long
                    share.steps.by_unit.clear()
            for uuid, held in list(self._held.items()):
                if uuid in members and held[0, 0] < until_s:
                    _divide(uuid, members[uuid], _part(held, held[0, 0], until_s))
                self._held[uuid] = _part(held, max(until_s, held[0, 0]), held[0, -1])
                if held[0, -1] <= until_s:
                    del self._held[uuid]
            with self._joining():
                self._shares = [share for share in self._shares if share.end_s > until_s]
                self._credited_s = until_s

    def result(self, share: Share, id: str, label: str) -> Result:
        """Return the result of a request that has ended."""
        result = with_work_and_origin(self._figures(share), share.marks, share.started_unix_s)
        return replace(result, id=id, label=label, factors=self._factors)

    def _figures(self, share: Share) -> Result:
        spans = phases_of(share.marks, share.start_s, share.end_s)
        layout, points = PhaseLayout(share.end_s - share.start_s, spans), share.final_points
        boards = [board for board in share.boards if board.uuid in points]
        gpus = [self._summary(board, points[board.uuid], layout.windows_s) for board in boards]
        result = add_gpus(gpus, layout, lacking=share.lacking)
        notices = [*share.notices, *share.marks.notices, *result.notices]
        if not gpus or self.gpus.sampler is None:
            return replace(result, notices=notices)
        if not all(gpu.complete for gpu in result.gpus):
            notices.append(ShareWarning.SHARE_GAP())
        index = self.gpus.sampler.index
        notices += sampler_warnings(index, share.start_s, share.end_s)
        return replace(
            result,
            share_group=self.id,
            simulated=self.gpus.simulated,
            driver_version=index.hello.driver_version,
            coverage=share.counted.coverage,
            notices=[ShareWarning.SHARE_ESTIMATE(most=share.most_open), *notices],
        )

    def _summary(self, board: Board, points: Floats, windows_s: Floats) -> GpuSummary:
        """Return one GPU's figures for the whole request and for each of its phases."""
        curve, series = self._curves.get(board.uuid), Series.of_energy(*points)
        profile = curve.profile if curve else None
        starts, ends = (curve_at(points, times_s) for times_s in windows_s.T)
        usages = [_usage(point) for point in (ends - starts).T]
        # Only the timing of labels has an interval. The error of the split cannot be known.
        half_j = estimate_from_series(
            series.time_s, series.raw_w, series.corrected_w, 0.0, profile, windows_s
        ).uncertainty_j
        gpu = GpuResult(
            **vars(usages[0]),
            uuid=board.uuid,
            name=board.name,
            nvml_index=board.index,
            source=curve.source if curve else None,
            profile=profile,
            shared=True,
            series=series,
        )
        figures = figures_of(usages) | {"uncertainty_j": np.where(half_j > 0, half_j, np.nan)}
        return GpuSummary(gpu, figures, [RecordingWarning.MIG()] if board.mig_uuids else [])
