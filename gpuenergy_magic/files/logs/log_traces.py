"""One GPU of a log, made ready for the estimator: its times, power columns and profiles."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...analysis.trace import Trace
from ...analysis.trace_builder import TraceBuilder
from ...calibration.profile_rules import (
    choose_profile,
    installed_rules,
    read_rules,
    user_profile_directory,
)
from ...errors import GpuEnergyError
from ...estimate.arrays import Floats
from ...estimate.sensor_profile import SensorProfile
from ...estimate.status_log import StatusLog
from ...meters.possible import MOST_POWER_W
from ...meters.protocol import LimitState, Source
from ...notices import Notice
from . import k20power_trace
from .clock_repair import Timeline, mend, usual_interval_s
from .column_roles import POWER_ROLES
from .load_options import LoadOptions
from .log_rows import GpuRows, LogRows
from .log_warnings import LogWarning

_UNKNOWN_GPU = "Unknown GPU"
_MOST_W = 10_000
"""A log that names no GPU may be a whole node's."""


class PowerColumn(NamedTuple):
    power_w: Floats
    """NaN where the log has a row and no reading."""
    source: Source
    profile: SensorProfile
    notices: list[Notice]


@dataclass
class LoggedGpu:
    uuid: str
    name: str
    time_s: Floats
    columns: list[PowerColumn]
    """The likeliest best first."""
    status: StatusLog
    limits: list[tuple[float, LimitState]]
    notices: list[Notice]

    def count_from(self, start_s: float) -> None:
        """Count its times from a start. It works in place, as a log may fill much of memory."""
        self.time_s -= start_s
        self.time_s.round(6, out=self.time_s)
        self.status = replace(self.status, time_s=self.status.time_s - start_s)
        self.limits = [(time_s - start_s, state) for time_s, state in self.limits]

    def column(self, source: str | None) -> PowerColumn:
        return next((one for one in self.columns if one.source == source), self.columns[0])

    def usable(self, column: PowerColumn) -> tuple[Floats, Floats]:
        """Times and readings, without rows that are missing or repeated."""
        usable = ~np.isnan(column.power_w)
        usable[1:] &= self.time_s[1:] > self.time_s[:-1]
        return self.time_s[usable], column.power_w[usable]

    def trace(self, windows_s: Floats) -> Trace:
        builder = TraceBuilder(
            self.uuid,
            self.name,
            windows_s=windows_s,
            max_status_rows=len(self.status.time_s),
            most_power_w=_MOST_W if self.name == _UNKNOWN_GPU else MOST_POWER_W,
        )
        for time_s, state in self.limits:
            builder.add_limit(time_s, state)
        builder.add_status(self.status.time_s, self.status.values)
        for column in self.columns:
            builder.open_channel(column.source, column.profile, usual_interval_s(self.time_s))
            builder.add_power(column.source, self.time_s, column.power_w)
        return builder.build()


def logged_gpu(readings: LogRows, place: int, options: LoadOptions) -> LoggedGpu:
    """Give one GPU of a log its times, its columns of power and their profiles."""
    gpu = readings.gpus[place]
    line, facts = _timeline(gpu, readings, options), gpu.facts
    name, notices = facts.get("name") or options.gpu_name or _UNKNOWN_GPU, line.notices
    if name == _UNKNOWN_GPU and options.profile is None:
        notices.append(LogWarning.GPU_UNNAMED())
    elif options.gpu_name and options.gpu_name.lower() not in name.lower():
        notices.append(LogWarning.GPU_NAME_UNUSED(name=name))
    columns = []
    for role, source in _power_columns(gpu, options.source, readings.name):
        power_w = gpu.take(role)[line.order]
        problems = _drop_impossible(power_w, readings.name)
        profile = _profile(name, source, facts.get("driver"), options, problems)
        if 0.1 <= readings.tick_s <= 1:
            # Both the first stamp and any other may be off by up to a tick.
            timing_s = float(np.hypot(profile.timing_error_s, readings.tick_s / np.sqrt(6)))
            profile = replace(profile, timing_error_s=min(timing_s, 10.0))
        columns.append(PowerColumn(power_w, source, profile, problems))

    row_times_s = np.empty(gpu.count)
    row_times_s[line.order] = line.time_s
    status = gpu.status.log()
    status_s = row_times_s[status.time_s.astype(int)]
    in_order = np.argsort(status_s, kind="stable")
    limits = [(float(row_times_s[row]), _limit(*limits_w)) for row, *limits_w in gpu.limits]
    return LoggedGpu(
        uuid=facts.get("uuid") or facts.get("bus_id") or f"index-{facts.get('index', place)}",
        name=name,
        time_s=line.time_s,
        columns=columns,
        status=StatusLog(status_s[in_order], status.values[in_order]),
        limits=sorted(limits, key=lambda change: change[0]),
        notices=notices,
    )


def _limit(requested_w: float, enforced_w: float) -> LimitState:
    return LimitState(
        None if np.isnan(requested_w) else float(requested_w), float(enforced_w), *[None] * 4
    )


def _power_columns(gpu: GpuRows, wanted: Source | None, name: str) -> list[tuple[str, Source]]:
    counts = {role: gpu.known_count(role) for role in POWER_ROLES if role in gpu.roles}
    if wanted is None:
        # A column that is often missing is no candidate.
        full = [role for role in counts if counts[role] >= 0.95 * max(counts.values())]
        if full[0] != "instant":
            return [(full[0], "average")]
        averages: list[tuple[str, Source]] = [(role, "average") for role in full[1:2]]
        return [("instant", "instant"), *averages]
    if counts.get(wanted) or "power" in counts:
        return [(wanted if counts.get(wanted) else "power", wanted)]
    raise GpuEnergyError(f"{name} has no readings of the source {wanted}. Leave out --source.")


def _timeline(gpu: GpuRows, readings: LogRows, options: LoadOptions) -> Timeline:
    if options.sets_times:
        interval_s = options.interval_s or (options.duration_s or 0) / max(gpu.count - 1, 1)
        return Timeline(np.arange(gpu.count, dtype=float) * interval_s, slice(None), [])
    time_s = gpu.take("time")
    if np.isnan(time_s).any():
        raise GpuEnergyError(
            f"{readings.name} has no times. Give the seconds between readings with --interval "
            "(dmon's default is 1), or from the first to the last with --duration."
        )
    return mend(time_s, readings.tick_s, readings.name)


def _drop_impossible(power_w: Floats, name: str) -> list[Notice]:
    if np.count_nonzero(power_w > _MOST_W) > len(power_w) / 2:
        raise GpuEnergyError(
            f"The power in {name} is around {np.nanmedian(power_w):.0f}, too much for watts. If it "
            "is milliwatts, call its column power_mw in the header or in --columns."
        )
    # No board draws nothing, but a sensor that has no reading may say 0.
    power_w[(power_w <= 0) | (power_w > _MOST_W)] = np.nan
    missing = np.count_nonzero(np.isnan(power_w))
    if missing == len(power_w):
        return [LogWarning.ALL_READINGS_MISSING()]
    return [LogWarning.READINGS_MISSING(missing=missing, count=len(power_w))] if missing else []


def _profile(
    name: str, source: Source, driver: str | None, options: LoadOptions, notices: list[Notice]
) -> SensorProfile:
    if options.profile is None:
        rules, problems = installed_rules(user_profile_directory())
        notices += problems
        return choose_profile(name, source, driver, rules)
    if options.profile == k20power_trace.PROFILE_NAME:
        return k20power_trace.PROFILE
    fitting = [rule for rule in read_rules(Path(options.profile)) if source in rule.sources]
    if not fitting:
        raise GpuEnergyError(f"{options.profile} has no profile for the source {source}.")
    # The file was asked for, so its first rule serves if none is for this card.
    any_card = replace(fitting[0], gpu="", driver=None)
    return choose_profile(name, source, driver, [*fitting, any_card])
