"""One board of a job: charging the job for its share of the readings, and the board's record."""

import math
from copy import copy, deepcopy
from functools import cached_property

import numpy as np
import numpy.ma  # or numpy would load it on first use, while the epilog waits

from gpuenergy_magic.devices.possible import PLAUSIBLE_POWER_W
from gpuenergy_magic.devices.protocol import Status
from gpuenergy_magic.estimate.step_fit import MAX_BLOCKS
from gpuenergy_magic.notices import Notice, to_stored
from gpuenergy_magic.results.running_total import RunningTotal
from gpuenergy_magic.results.trace import Trace, TraceBuilder
from gpuenergy_magic.results.usage import PowerLimit
from gpuenergy_magic.sensors.profile_store import Rule, choose_profile
from gpuenergy_magic.system.stored import as_stored

from ..records.job_record import CURVE_POINTS, GpuRecord
from ..records.job_warnings import BoardWarning
from ..site.gpu_mapping import HeldBoard
from . import energy_curve
from .readings import PACE
from .state_files import BoardReadings, Handover, JobState
from .totals_file import StoredBoard, StoredTotal, TotalsFile

_SHORTEST_PERIOD_S = 1e-3
_SHORTEST_CURVE_STEP_S = 0.25
_RECENT_S = 5.0
"""A running job's present power is the mean over this long."""
_CHARGED = ("energy_j", "uncertainty_j", "uncorrected_energy_j", "above_idle_energy_j")


class JobBoard:
    """A board's running total for a job, with the readings that are not in it yet.

    Arguments are seconds since the boot. The total and the trace count from the job's start.
    `StoredBoard` describes the attributes that are saved.

    totals, readings: those of all the job's boards.
    handovers: by their times. None stands for one that cannot be read.
    steps_s: when steps began or ended, from the job's start.
    """

    def __init__(
        self,
        job: JobState,
        gpu: HeldBoard,
        totals: TotalsFile,
        readings: list[BoardReadings],
        handovers: dict[float, Handover | None],
        steps_s: list[float],
        rules: list[Rule],
    ) -> None:
        self._job, self._steps_s, self._rules = job, steps_s, rules
        self.gpu, self.readings = gpu, BoardReadings.joined(gpu.uuid, readings)
        stored = totals.boards.get(gpu.uuid) or StoredBoard(StoredTotal.of(RunningTotal()))
        self.total = stored.total.running_total()
        self.confirmed = stored.confirmed.running_total() if stored.confirmed else None
        self.share, self.idle_shift_w = stored.share, stored.idle_shift_w
        self.crowded, self.uncharged = stored.crowded, stored.uncharged
        self.energy_curve, self.idle_since_s = stored.energy_curve, stored.idle_since_s
        self.idle_since_energy_j = stored.idle_since_energy_j
        self._handovers = [
            (time_s, handover)
            for time_s, handover in sorted(handovers.items())
            if (gpu.uuid in handover.shares if handover else time_s >= self.until_s)
        ]

    def stored(self) -> StoredBoard:
        confirmed = self.confirmed and StoredTotal.of(self.confirmed)
        return as_stored(self, StoredBoard, total=StoredTotal.of(self.total), confirmed=confirmed)

    @property
    def until_s(self) -> float:
        return self._job.start_s + self.total.until_s

    @cached_property
    def _trace(self) -> Trace:
        gpu, readings = self.gpu, self.readings
        builder = TraceBuilder(gpu.uuid, gpu.name, status_interval_s=PACE.status_s)
        for time_s, state in readings.limits:
            builder.add_limit(time_s, state)
        for time_s, message in readings.losses:
            builder.add_loss(time_s, message)
        for time_s, uncertainty_j in readings.stand_ins:
            builder.add_stand_in(time_s, uncertainty_j)
        values = np.full((len(readings.statuses), len(Status._fields)), np.nan)
        for row, (_, status) in zip(values, readings.statuses, strict=True):
            row[: len(status)] = status  # a row from an earlier release is shorter
        builder.add_status(np.array([time_s for time_s, _ in readings.statuses], float), values)
        builder.add_counter(np.array(readings.counters, float).reshape(-1, 3))
        if source := self.total.source or readings.source:
            profile = choose_profile(gpu.name, source, self._job.driver_version, self._rules)
            poll_s = profile.period_s if source == "buffer" else PACE.poll_s
            builder.open_channel(source, profile, poll_s)
            builder.add_power(source, *np.array(readings.powers, float).reshape(-1, 2).T)
        return builder.build().counted_from(self._job.start_s)

    def advance(self, until_s: float, *, may_fit: bool = True, is_end: bool = False) -> None:
        """Bring the total up to a time, in one period for each change of the job's share."""
        # A fit finds a jump in power at the start or end, but a job's work lies well between its
        # hooks. So a quick sensor needs only its lag removed, which takes under half the time.
        slow = any(channel.profile.slow for channel in self._trace.channels)
        max_blocks = MAX_BLOCKS if slow and may_fit else 0
        for time_s, handover in self._handovers:
            if time_s < until_s:
                self._add_period(time_s, max_blocks, is_end=False)
                self._take_share(handover)
        self._add_period(until_s, max_blocks, is_end=is_end)
        if self.total.limit and self.total.limit.changes:
            self.total.warn(BoardWarning.JOB_LIMIT_CHANGED())

    def _take_share(self, handover: Handover | None) -> None:
        if handover is None:
            self.share, self.idle_shift_w = None, 0.0
            return
        uuid = self.gpu.uuid
        self.share, self.idle_shift_w = handover.shares[uuid], handover.idle_shifts_w.get(uuid, 0.0)
        self.crowded |= uuid in handover.crowded
        if self.share == 0 and uuid not in handover.idle_shifts_w:  # it is not among those that pay
            self.total.warn(BoardWarning.DISPLACED())

    def _add_period(self, until_s: float, max_blocks: int, *, is_end: bool) -> None:
        """Charge the job for a period in which its share stays the same."""
        if until_s <= self.until_s + _SHORTEST_PERIOD_S:
            return
        self.uncharged |= self.share is None
        total, before, end_s = self.total, copy(self.total), until_s - self._job.start_s
        share, shift_w, earlier_j = self.share or 0.0, self.idle_shift_w, total.energy_j or 0.0
        _, estimate = total.advance(
            self._trace, end_s, share=share, is_end=is_end, max_blocks=max_blocks
        )
        shifts_j = shift_w * estimate.spans_s * ~np.isnan(estimate.corrected_w)
        if (shift_j := float(shifts_j.sum())) and total.energy_j is not None:
            total.energy_j += shift_j
            total.idle_energy_j += shift_w * ((total.idle_s or 0.0) - (before.idle_s or 0.0))
            total.charged_s += shift_j / (self.gpu.idle_w or math.inf)
            if total.uncorrected_energy_j is not None:
                total.uncorrected_energy_j += shift_j
        added_j = (total.energy_j or 0.0) - earlier_j
        self._update_idle(before.until_s, added_j)
        self.energy_curve = energy_curve.extended(
            # A job from before an upgrade has no curve yet.
            self.energy_curve or energy_curve.unknown_shape(before.until_s, earlier_j),
            estimate.spans_s,
            share * estimate.pieces_j + shifts_j,
            self._steps_s,
            unplaced_j=min(added_j, self._most_energy_j(total.unsampled_s - before.unsampled_s)),
        )

    def _update_idle(self, start_s: float, added_j: float) -> None:
        """Update since when the board has been idle, now that `added_j` came after `start_s`."""
        end_s, status = self.total.until_s, self._trace.status
        within = (status.time_s > start_s) & (status.time_s <= end_s)
        times_s = np.append(start_s, status.time_s[within])
        # Time with no status reading is NaN, and counts as work.
        working = np.flatnonzero(status.at("utilization_pct", times_s) != 0)
        if not len(working):
            if self.idle_since_s is None:
                self.idle_since_s, self.idle_since_energy_j = start_s, 0.0
            self.idle_since_energy_j += added_j
        elif working[-1] == len(times_s) - 1:
            self.idle_since_s = None
        else:
            self.idle_since_s = since_s = float(times_s[working[-1] + 1])
            own_w = added_j / (end_s - start_s)  # all that a counter can tell
            for power in (channel.power for channel in self._trace.channels):
                since_w = power.power_w[(power.time_s >= since_s) & (power.time_s <= end_s)]
                if len(since_w):
                    own_w = (self.share or 0.0) * float(since_w.mean()) + self.idle_shift_w
            self.idle_since_energy_j = own_w * (end_s - since_s)

    def _most_energy_j(self, duration_s: float) -> float:
        """Return the most that the board can use in a time for which there are no samples."""
        limit = self.total.limit
        return duration_s * ((limit and limit.allowed_max) or PLAUSIBLE_POWER_W)

    def keep_confirmed(self, known_s: float, until_s: float) -> None:
        """Keep a copy of the total at `known_s`, if going on to `until_s` would pass that time."""
        if known_s >= max(until_s, self.until_s):
            self.confirmed = None
        elif self.confirmed is None or known_s >= self.until_s:
            self.advance(known_s)
            self.confirmed = deepcopy(self.total)

    @property
    def unconfirmed_j(self) -> float | None:
        """The energy that was charged after the job was last known to run."""
        sampled_j, confirmed = self.total.energy_j, self.confirmed or self.total
        return None if sampled_j is None else sampled_j - (confirmed.energy_j or 0.0)

    def go_back_to_confirmed(self) -> None:
        """Drop what was sampled after the job was last known to run."""
        unsampled_s = self.total.unsampled_s
        self.total = total = self.confirmed or self.total
        # The counter alone cannot tell on which side of that time energy was used.
        unsure_s = min(total.unsampled_s, unsampled_s - total.unsampled_s)
        total.systematic_j += self._most_energy_j(unsure_s)
        end = total.until_s, total.energy_j or 0.0
        self.energy_curve = energy_curve.cut(self.energy_curve, *end)

    def record(self) -> GpuRecord:
        job, gpu, total, figures = self._job, self.gpu, self.total, self._figures()
        complete = bool(figures.pop("complete")) and not self.uncharged
        shared = self.crowded or gpu.mig or job.request.partial
        points = min(CURVE_POINTS, math.ceil(total.until_s / _SHORTEST_CURVE_STEP_S))
        curve_w = [] if figures["board_energy_j"] is None else total.curve_w(points)
        return GpuRecord(
            **{name: rounded(value) for name, value in figures.items()},
            **to_stored(self._notices(shared)),
            uuid=gpu.uuid,
            name=gpu.name,
            complete=complete and job.had_epilog,
            source=total.energy_source or self.readings.source,
            mapping=gpu.method,
            mapping_doubtful=bool(gpu.ambiguity),
            shared=shared,
            job_limit_w=gpu.job_limit_w,
            power_limit_w=total.limit or PowerLimit(),
            curve_w=[None if watts is None else round(watts) for watts in curve_w],
        )

    def _figures(self) -> dict[str, float | None]:
        """Return the numbers of a `GpuRecord`, by name."""
        job, total, usage = self._job, self.total, self.total.usage()
        figures = vars(usage) | {
            "idle_s": total.idle_s if total.watched else None,
            "board_energy_j": total.board.energy_j if total.board else None,
        }
        if usage.energy_j is None or (self.uncharged and not total.charged_s):
            figures |= dict.fromkeys(_CHARGED)
        elif figures["idle_s"] is not None:
            figures["idle_energy_j"] = min(total.idle_energy_j, usage.energy_j)
        if job.end_s is None:  # these say what the board is doing now
            recent_s = self.until_s - _RECENT_S
            recent_w = [watts for time_s, watts in self.readings.powers if time_s > recent_s]
            figures["power_w"] = sum(recent_w) / len(recent_w) if recent_w else None
            if self.idle_since_s is not None:
                figures["idle_since"] = job.offset_s() + job.start_s + self.idle_since_s
                if total.energy_j is not None:
                    figures["idle_since_energy_j"] = self.idle_since_energy_j
        return figures

    def _notices(self, shared: bool) -> list[Notice]:
        ambiguity = self.gpu.ambiguity
        notices = [BoardWarning.MAPPING_DOUBTFUL(reason=ambiguity)] if ambiguity else []
        if shared:
            notices.append(BoardWarning.BOARD_SHARED())
        if self.uncharged:
            notices.append(BoardWarning.SHARE_UNKNOWN())
        if self.total.energy_j is None and not self.total.notices:
            notices.append(BoardWarning.NOTHING_MEASURED())
        return notices + self.total.notices


def rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)
