"""From the rows of a log to a result, through the same pipeline as a live measurement."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ...arrays import Z95, Floats, Indices
from ...devices.possible import HIGHEST, LOWEST, MOST_NODE_POWER_W, MOST_POWER_W
from ...devices.protocol import LimitState, Source
from ...errors import GpuEnergyError
from ...estimate.status_log import COLUMNS
from ...estimate.step_fit import FitOptions
from ...notices import Notice
from ...report.units import printable
from ...results.gpu_summary import GpuSummary, GpuWarning, correct_trace, summary_of
from ...results.phases import PhaseLayout
from ...results.result import Result
from ...results.summary import add_gpus
from ...results.trace import Span, Trace, TraceBuilder
from ...sensors.profile import SensorProfile
from ...sensors.profile_store import (
    SITE_PROFILE_DIRECTORY,
    best_profiles,
    choose_profile,
    installed_rules,
    read_rules,
    user_profile_directory,
)
from ..selection import chosen_places, fit_windows
from . import k20power
from .columns import POWER_ROLES
from .inputs import GpuRows, LoadOptions, LogRows, LogWarning
from .times import repair_timestamps, usual_interval_s

_UNKNOWN_GPU = "Unknown GPU"
_SPARSE_S = 2.5
_MAX_STATUS_ROWS = 20_000
_MAX_LIMIT_CHANGES = 1000


def log_result(log: LogRows, options: LoadOptions, windows: list[Span]) -> Result:
    """Correct the chosen GPUs of a log, with any windows as phases."""
    identities = [(gpu.facts.get("index"), gpu.facts.get("uuid")) for gpu in log.gpus]
    places = chosen_places(options.gpus, identities, log.name)
    gpus = [_LoggedGpu(log, place, options) for place in places]
    if all(np.isnan(gpu.columns[0].power_w).all() for gpu in gpus):
        raise GpuEnergyError(
            f"{log.name} has no power readings: every one is missing or 0, as when the GPU "
            "does not report power."
        )
    start_s = min(float(gpu.time_s[0]) for gpu in gpus)
    for gpu in gpus:  # in place, as a log may fill much of memory
        np.subtract(gpu.time_s, start_s, out=gpu.time_s).round(6, out=gpu.time_s)
    duration_s = max(float(gpu.time_s[-1]) for gpu in gpus)
    if duration_s <= 0:
        raise GpuEnergyError(f"{log.name} has only one reading, and an energy takes two.")
    by_formula = options.profile == k20power.PROFILE_NAME
    profiles = [] if by_formula else [gpu.columns[0].profile for gpu in gpus]
    layout = PhaseLayout(duration_s, fit_windows(windows, duration_s, log.name), profiles)
    result = add_gpus([gpu.summary(layout.windows_s, by_formula) for gpu in gpus], layout)
    if by_formula:
        tables = [gpu.formula_rows for gpu in gpus if gpu.formula_rows]
        result = replace(result, active=k20power.formula_active(tables))
    if (interval_s := usual_interval_s(gpus[0].time_s)) >= _SPARSE_S:
        log.notices.append(LogWarning.SPARSE_LOG(interval_s=interval_s))
    origin_s = log.clock.origin_unix_s
    coverage = f"Counted {len(gpus)} of the log's {len(log.gpus)} GPUs, as chosen."
    return replace(
        result,
        origin="log",
        notices=log.notices + result.notices,
        coverage=coverage if len(gpus) < len(log.gpus) else "",
        simulated=log.simulated or any(gpu.name.startswith("Simulated") for gpu in gpus),
        host=log.host,
        started_at=log.clock.started_at,
        started_unix_s=None if origin_s is None or options.sets_times else origin_s + start_s,
        driver_version=log.gpus[0].facts.get("driver"),
    )


class _PowerColumn(NamedTuple):
    power_w: Floats
    """NaN where the log has a row and no reading."""
    source: Source
    profile: SensorProfile
    notices: list[Notice]


class _LoggedGpu:
    """One GPU of a log, with its times in order and a sensor profile for each column of power."""

    def __init__(self, log: LogRows, place: int, options: LoadOptions) -> None:
        rows, facts = log.gpus[place], log.gpus[place].facts
        self._notices: list[Notice] = []
        self.time_s, self._order = _times(rows, log, options, self._notices)
        self._rows, self._log = rows, log
        self.formula_rows: k20power.TraceRows | None = None
        self._coarse_stamps = 0.1 <= log.clock.tick_s <= 1
        self.name = self._choose_name(facts.get("name"), options)
        self.columns: list[_PowerColumn] = []
        """The column that is probably best comes first."""
        for source, role in _power_roles(rows, options.source, log.name).items():
            power_w = rows.column(role, release=True)[self._order]
            notices = _mark_missing(power_w)
            profile = _profile(self.name, source, facts.get("driver"), options, notices)
            if self._coarse_stamps:  # both the first stamp and any other may be off by a tick
                timing_s = float(np.hypot(profile.timing_error_s, log.clock.tick_s / np.sqrt(6)))
                profile = replace(profile, timing_error_s=min(timing_s, 10.0))
            self.columns.append(_PowerColumn(power_w, source, profile, notices))
        index = facts.get("index", "")
        self._index = int(index) if re.fullmatch("[0-9]{1,3}", index) else None
        self._uuid = facts.get("uuid") or facts.get("bus_id") or f"index-{index or place}"
        if "uuid" not in facts and len({gpu.facts.get("host") for gpu in log.gpus}) > 1:
            self._uuid = f"{facts.get('host')}/{self._uuid}"

    def _choose_name(self, logged: str | None, options: LoadOptions) -> str:
        given = printable(options.gpu_name or "")
        name = logged or given or _UNKNOWN_GPU
        if name.endswith("...") and given:  # nvidia-smi's table cuts long names
            name = given
        if options.profile is None and (name == _UNKNOWN_GPU or re.fullmatch(r"\D*\.\.\.", name)):
            self._notices.append(LogWarning.GPU_UNNAMED())
        elif given.lower() not in name.lower():
            self._notices.append(LogWarning.GPU_NAME_UNUSED(name=name))
        return name

    def summary(self, windows_s: Floats, by_formula: bool) -> GpuSummary:
        """Return the GPU's figures for each window, by the estimator or by K20Power's formula."""
        trace = self._trace(windows_s)
        correction = correct_trace(trace, windows_s, FitOptions())
        if self._coarse_stamps:
            # The log's duration is uncertain, and so is the energy of even a steady load.
            estimate = correction.estimate
            error_s = min(self._log.clock.tick_s, usual_interval_s(self.time_s))
            share = Z95 * error_s / np.sqrt(6) / np.ptp(windows_s[0]) * estimate.is_whole
            error_j = np.hypot(estimate.systematic_j, share * np.nan_to_num(estimate.energy_j))
            correction = replace(correction, estimate=replace(estimate, systematic_j=error_j))
        summary = summary_of(trace, correction)
        # The column's own warning says why it has no readings.
        others = [one for one in summary.notices if one.code != GpuWarning.NO_READINGS.code]
        used = (one for one in self.columns if one.source == summary.gpu.source)
        column = next(used, self.columns[0])
        if by_formula:
            limit_w = summary.gpu.power_limit_w.start
            self.formula_rows = k20power.by_formula(self.time_s, column.power_w, limit_w, self._log)
        if self.formula_rows:
            series = summary.gpu.series
            summary = k20power.formula_summary(self.formula_rows, trace, correction, series)
        return replace(summary, notices=[*self._notices, *column.notices, *others])

    def _trace(self, windows_s: Floats) -> Trace:
        builder = TraceBuilder(
            self._uuid,
            self.name,
            windows_s=windows_s,
            max_status_rows=_MAX_STATUS_ROWS,
            # A log that names no GPU may be a whole node's.
            most_power_w=MOST_NODE_POWER_W if self.name == _UNKNOWN_GPU else MOST_POWER_W,
        )
        self._add_limits(builder)
        self._add_status(builder)
        for column in self.columns:
            builder.open_channel(column.source, column.profile, usual_interval_s(self.time_s))
            builder.add_power(column.source, self.time_s, column.power_w)
        return replace(builder.build(), nvml_index=self._index)

    def _add_limits(self, builder: TraceBuilder) -> None:
        """Add the power limit at each time that it changed."""
        pieces = self._rows.pieces
        pieces.setdefault("enforced_limit_w", pieces["requested_limit_w"])
        if not pieces["enforced_limit_w"]:
            return
        roles = ("requested_limit_w", "enforced_limit_w")
        both_w = np.array([self._rows.column(role)[self._order] for role in roles])
        rows = np.flatnonzero(~np.isnan(both_w[1]))
        rows = rows[np.diff(np.nan_to_num(both_w[:, rows]), prepend=np.nan).any(axis=0)]
        for row in rows[:_MAX_LIMIT_CHANGES]:
            requested_w, enforced_w = both_w[:, row].round(3).tolist()
            state = LimitState(requested_w if requested_w > 0 else None, enforced_w, *[None] * 4)
            builder.add_limit(float(self.time_s[row]), state)

    def _add_status(self, builder: TraceBuilder) -> None:
        """Add the clocks, temperature and so on. Neighbouring rows of a long log are merged."""
        if not (names := [name for name in COLUMNS if self._rows.pieces.get(name)]):
            return
        count = len(self.time_s)
        firsts = np.arange(0, count, count // _MAX_STATUS_ROWS + 1)
        table = np.full((len(firsts), len(COLUMNS)), np.nan)
        for name in names:
            values, place = self._rows.column(name, release=True)[self._order], COLUMNS.index(name)
            low, high = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
            means = np.add.reduceat(values, firsts) / np.diff(firsts, append=count)
            # An impossible value must reach the trace as it is, to be set aside there.
            is_peak = name in ("temperature_c", "memory_mib")
            highest = is_peak | (high > HIGHEST[place]) | np.isnan(means)
            table[:, place] = np.where(low < LOWEST[place], low, np.where(highest, high, means))
        builder.add_status(self.time_s[firsts], table.round(3))


def _power_roles(gpu: GpuRows, wanted: Source | None, name: str) -> dict[Source, str]:
    """Return the role of the column to use for each source of power, best first."""
    roles = [role for role in POWER_ROLES if role in gpu.pieces]
    counts = {role: sum(int((w > 0).sum()) for _, w in gpu.pieces[role]) for role in roles}
    if wanted is None:
        sources: dict[Source, str] = {}
        for role in roles:
            if counts[role] >= 0.95 * max(counts.values()):  # else it is missing too often
                sources.setdefault("instant" if role == "instant" else "average", role)
        return sources
    if counts.get(wanted) or "power" in counts:
        return {wanted: wanted if counts.get(wanted) else "power"}
    raise GpuEnergyError(f"{name} has no readings of the source {wanted}. Leave out --source.")


def _times(
    gpu: GpuRows, log: LogRows, options: LoadOptions, notices: list[Notice]
) -> tuple[Floats, Indices | slice]:
    if options.sets_times:
        interval_s = options.interval_s or (options.duration_s or 0) / max(gpu.count - 1, 1)
        return np.arange(gpu.count, dtype=float) * interval_s, slice(None)
    time_s = gpu.column("time", release=True)
    if np.isnan(time_s).any():
        raise GpuEnergyError(
            f"{log.name} has no times. Give the seconds between readings with --interval "
            "(dmon's default is 1), or from the first to the last with --duration."
        )
    return repair_timestamps(time_s, log.clock.tick_s, log.name, notices)


def _mark_missing(power_w: Floats) -> list[Notice]:
    """Replace 0 W, which no board draws, with NaN. Return a warning if readings are missing."""
    power_w[power_w == 0] = np.nan
    missing = np.count_nonzero(np.isnan(power_w))
    if missing == len(power_w):
        return [LogWarning.ALL_READINGS_MISSING()]
    return [LogWarning.READINGS_MISSING(missing=missing, count=len(power_w))] if missing else []


def _profile(
    name: str, source: Source, driver: str | None, options: LoadOptions, notices: list[Notice]
) -> SensorProfile:
    """Return the sensor's profile, and add any problems with profile files to `notices`."""
    if options.profile is None:
        rules, problems = installed_rules(user_profile_directory(), SITE_PROFILE_DIRECTORY)
        notices += problems
        return best_profiles(name, [source], driver or "", rules)[source]
    if options.profile == k20power.PROFILE_NAME:
        return k20power.PROFILE
    fitting = [rule for rule in read_rules(Path(options.profile)) if source in rule.sources]
    if not fitting:
        raise GpuEnergyError(f"{options.profile} has no profile for the source {source}.")
    # The file was asked for, so its first rule serves if none is for this card.
    any_card = msgspec.structs.replace(fitting[0], gpu="", driver=None)
    return choose_profile(name, source, driver, [*fitting, any_card])
