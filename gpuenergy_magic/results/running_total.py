"""One GPU's figures over any length of time, added up a period at a time in bounded memory."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arrays import Z95, Floats, curve_at, running_total
from ..devices.protocol import Source
from ..estimate.power_estimate import Estimate
from ..estimate.status_log import Idle, idle_pieces
from ..estimate.step_fit import MAX_BLOCKS, FitOptions
from ..notices import Notice, WarningCode, one_of_each_kind
from ..sensors.evidence import CounterEvidence
from .gpu_summary import WIDE_SHARE, GpuWarning, correct_trace, summary_of
from .result import GpuResult
from .trace import Trace
from .usage import EnergySource, PowerLimit, Usage, add_over_time, known_sum, limit_history

MAX_LIMIT_CHANGES = 200
_MAX_WARNINGS = 8
_CURVE_NODES = 480
_STATUS_FIGURES = (
    *("graphics_clock_mhz", "sm_clock_mhz", "memory_clock_mhz", "utilization_pct"),
    *("enforced_limit_w", "peak_power_w", "peak_temperature_c", "peak_memory_mib"),
    *("power_throttled_s", "thermal_throttled_s"),
)


class TotalWarning(WarningCode):
    LIMIT_CHANGES_CUT = f"Only the first {MAX_LIMIT_CHANGES} changes of the power limit are listed."


@dataclass(kw_only=True)
class RunningTotal:
    """Call `advance` for one period after another. Times are seconds from the start.

    Cutting a trace into periods changes neither its energy nor its interval by more than a
    small part of that interval.
    """

    until_s: float = 0.0
    source: Source | None = None
    board: Usage | None = None
    """The figures of the whole board."""
    # From here to `charged_s`, the fields count only the share of the board that was charged.
    energy_j: float | None = None
    uncorrected_energy_j: float | None = None
    idle_energy_j: float = 0.0
    variance_j2: float = 0.0
    systematic_j: float = 0.0
    charged_s: float = 0.0
    known_s: float = 0.0
    """The time whose energy is known."""
    unsampled_s: float = 0.0
    """The time with no power readings, even if the counter gave its energy."""
    watched_s: float = 0.0
    """The time whose status is known."""
    idle_s: float | None = None
    idle: Idle | None = None
    limit: PowerLimit | None = None
    counter_evidence: CounterEvidence = field(default_factory=CounterEvidence)
    curve: list[list[float]] = field(default_factory=lambda: [[0.0], [0.0], [0.0]])
    """Three rows: times, the board's energy until each, and the known time until each."""
    notices: list[Notice] = field(default_factory=list)

    def advance(
        self,
        trace: Trace,
        until_s: float,
        *,
        share: float = 1.0,
        is_end: bool = False,
        max_blocks: int = MAX_BLOCKS,
    ) -> tuple[GpuResult, Estimate]:
        """Add the period from `self.until_s` to `until_s`, charging a share of its energy.

        The trace counts from the start, and reaches some seconds past both ends of the period.
        `is_end` says that the work ends here, so that power may jump. Returns the board's
        figures and the estimate for this period alone.
        """
        start_s = self.until_s
        cuts_s = [time_s for time_s, cut in ((start_s, start_s > 0), (until_s, not is_end)) if cut]
        windows_s = np.array([[start_s, until_s]])
        channels = [replace(one, counter_evidence=self.counter_evidence) for one in trace.channels]
        trace = replace(trace, earlier_idle=self.idle, channels=channels)
        correction = correct_trace(trace, windows_s, FitOptions(max_blocks, cuts_s))
        summary, estimate = summary_of(trace, correction), correction.estimate
        gpu, watched_s = summary.gpu, float(trace.status.watched_s(windows_s)[0])

        self.until_s = until_s
        if self.source is None and correction.channel is not None:
            self.source = correction.channel.source
        self.idle = self.idle or gpu.idle
        self.counter_evidence += correction.counter_evidence
        earlier = [(self.board, self.watched_s)] if self.board else []
        self.board = add_over_time([*earlier, (gpu, watched_s)])
        self.watched_s += watched_s
        self.known_s += float(estimate.known_s[0])
        self.unsampled_s += until_s - start_s - float(estimate.known_s[0]) + estimate.bridged_s
        self._charge(trace, estimate, gpu, share)
        self._extend_curve(estimate)
        self._follow_limit(trace, start_s)
        # Drop the warnings that hold for a period but not for the total. The total lists every
        # change of the limit, and its interval may be narrow where a period's was wide.
        usage, outdated = self.usage(), {GpuWarning.LIMIT_CHANGED.code}
        if (usage.uncertainty_j or 0) <= WIDE_SHARE * (usage.energy_j or 0):
            outdated.add(GpuWarning.UNKNOWN_SENSOR.code)
        self.notices = [one for one in self.notices if one.code not in outdated]
        self.warn(*(one for one in summary.notices if one.code not in outdated))
        return gpu, estimate

    def _charge(self, trace: Trace, estimate: Estimate, gpu: Usage, share: float) -> None:
        idle = idle_pieces(trace.status, self.idle, estimate.nodes_s[:-1], estimate.corrected_w)
        if not np.isnan(idle).all():
            self.idle_s = (self.idle_s or 0.0) + float(np.nansum(idle * estimate.spans_s))
            self.idle_energy_j += share * float(np.nansum(idle * estimate.pieces_j))
        if gpu.energy_j is None:
            return
        self.energy_j = (self.energy_j or 0.0) + share * gpu.energy_j
        raw_j = gpu.uncorrected_energy_j
        self.uncorrected_energy_j = known_sum([self.uncorrected_energy_j, raw_j and share * raw_j])
        self.variance_j2 += share**2 * float(estimate.variance_j2[0])
        self.systematic_j += share * float(estimate.systematic_j[0])
        self.charged_s += share * float(estimate.known_s[0])

    def _follow_limit(self, trace: Trace, start_s: float) -> None:
        states = trace.limits[:1] if self.limit is None else []
        states += [
            (round(at_s, 2), one) for at_s, one in trace.limits if start_s < at_s <= self.until_s
        ]
        self.limit = limit_history(self.limit, states)
        if self.limit is not None and len(self.limit.changes) > MAX_LIMIT_CHANGES:
            del self.limit.changes[MAX_LIMIT_CHANGES:]
            self.warn(TotalWarning.LIMIT_CHANGES_CUT())

    def _extend_curve(self, estimate: Estimate) -> None:
        known_s = estimate.spans_s * ~np.isnan(estimate.corrected_w)
        steps: list[Floats] = [estimate.spans_s, estimate.pieces_j, known_s]
        rows = [
            np.append(old[:-1], running_total(new, old[-1]))
            for old, new in zip(self.curve, steps, strict=True)
        ]
        # Steps are powers of two, so each coarser grid keeps exact points of the previous grid.
        step_s = 2.0 ** math.ceil(math.log2(rows[0][-1] / _CURVE_NODES))
        grid_s = np.append(np.arange(0, rows[0][-1], step_s), rows[0][-1])
        self.curve = curve_at(np.array(rows), grid_s).tolist()

    def warn(self, *notices: Notice) -> None:
        """Add warnings. Only the first few kinds are kept, one of each."""
        self.notices = one_of_each_kind([*self.notices, *notices])[:_MAX_WARNINGS]

    @property
    def watched(self) -> bool:
        """Whether the status is known for most of the time, and so can stand for all of it."""
        return self.watched_s > self.until_s / 2

    @property
    def energy_source(self) -> EnergySource | None:
        """The source that gave most of the energy."""
        complete = self.board is not None and self.board.complete
        return "counter" if complete and self.unsampled_s > self.known_s / 2 else self.source

    def usage(self) -> Usage:
        """Return the figures so far. Energies are the charged share; the rest are the board's."""
        board = self.board or Usage()
        if not self.watched:
            unknown: dict[str, Any] = dict.fromkeys(_STATUS_FIGURES)
            board = replace(board, **unknown)
        if self.energy_j is None or board.energy_j is None:
            return board
        # With much time unsampled, the plain integral of the readings would mislead.
        sampled = self.unsampled_s < 1.0 + 0.001 * self.until_s
        idle_j = self.idle.power_w * self.charged_s if self.idle else None
        return replace(
            board,
            energy_j=self.energy_j,
            uncertainty_j=math.hypot(Z95 * math.sqrt(self.variance_j2), self.systematic_j),
            uncorrected_energy_j=self.uncorrected_energy_j if sampled else None,
            above_idle_energy_j=None if idle_j is None else max(self.energy_j - idle_j, 0.0),
            mean_power_w=board.energy_j / self.known_s,
        )

    def curve_w(self, points: int) -> list[float | None]:
        """Return the board's mean power over equal steps of time, with None where it is unknown."""
        bounds_s = np.linspace(0, self.until_s, points + 1)
        _, energies_j, known_s = np.diff(curve_at(np.array(self.curve), bounds_s)).tolist()
        return [
            energy_j / span_s if span_s > self.until_s / points / 10 else None
            for energy_j, span_s in zip(energies_j, known_s, strict=True)
        ]
