"""One GPU of a log, made ready for the estimator: its times, power columns and profiles."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...engine.errors import GpuEnergyError
from ...engine.estimate.arrays import Floats
from ...engine.estimate.status import StatusLog
from ...engine.nvml import LimitState
from ...engine.profiles import choose_profile, installed_rules, read_rules, user_profile_directory
from ...engine.sensor import SensorProfile, Source
from ...engine.trace import Trace
from . import k20power, timeline
from .columns import POWER_ROLES
from .options import LoadOptions
from .readings import GpuRows, Readings

_UNKNOWN_GPU = "Unknown GPU"
_MOST_W = 10_000


class PowerColumn(NamedTuple):
    power_w: Floats
    """NaN where the log has a row and no reading."""
    source: Source
    profile: SensorProfile
    warnings: list[str]


@dataclass
class Board:
    trace: Trace
    """All but the power."""
    time_s: Floats
    columns: list[PowerColumn]
    """The candidates, the likeliest best first."""

    def count_from(self, start_s: float) -> None:
        trace = self.trace
        self.time_s -= start_s
        self.time_s.round(6, out=self.time_s)
        self.trace = replace(
            trace,
            status=replace(trace.status, time_s=trace.status.time_s - start_s),
            limits=[(time_s - start_s, state) for time_s, state in trace.limits],
        )

    def usable(self, column: PowerColumn) -> tuple[Floats, Floats]:
        """Times and readings, without rows that are missing or repeated."""
        usable = ~np.isnan(column.power_w)
        usable[1:] &= self.time_s[1:] > self.time_s[:-1]
        rows = slice(None) if usable.all() else usable
        return self.time_s[rows], column.power_w[rows]


def prepare_board(readings: Readings, place: int, options: LoadOptions) -> Board:
    gpu = readings.gpus[place]
    line, facts = _timeline(gpu, readings, options), gpu.facts
    name, warnings = facts.get("name") or options.gpu_name or _UNKNOWN_GPU, line.warnings
    if name == _UNKNOWN_GPU and options.profile is None:
        warnings.append("The log does not name its GPU. Give --gpu-name for a closer figure.")
    elif options.gpu_name and options.gpu_name.lower() not in name.lower():
        warnings.append(f"The log names its GPU {name}, so --gpu-name was not used.")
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
    trace = Trace(
        uuid=facts.get("uuid") or facts.get("bus_id") or f"index-{facts.get('index', place)}",
        name=name,
        status=StatusLog(status_s[in_order], status.values[in_order]),
        limits=sorted(limits, key=lambda change: change[0]),
        warnings=warnings,
    )
    return Board(trace, line.time_s, columns)


def _limit(requested_w: float, enforced_w: float) -> LimitState:
    return LimitState(None if np.isnan(requested_w) else requested_w, enforced_w, *[None] * 4)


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


def _timeline(gpu: GpuRows, readings: Readings, options: LoadOptions) -> timeline.Timeline:
    if options.sets_times:
        interval_s = options.interval_s or (options.duration_s or 0) / max(gpu.count - 1, 1)
        return timeline.Timeline(np.arange(gpu.count, dtype=float) * interval_s, slice(None), [])
    time_s = gpu.take("time")
    if np.isnan(time_s).any():
        raise GpuEnergyError(
            f"{readings.name} has no times. Give the seconds between readings with --interval "
            "(dmon's default is 1), or from the first to the last with --duration."
        )
    return timeline.mend(time_s, readings.tick_s, readings.name)


def _drop_impossible(power_w: Floats, name: str) -> list[str]:
    if np.count_nonzero(power_w > _MOST_W) > len(power_w) / 2:
        raise GpuEnergyError(
            f"The power in {name} is around {np.nanmedian(power_w):.0f}, too much for watts. If it "
            "is milliwatts, call its column power_mw in the header or in --columns."
        )
    # No board draws nothing, but a sensor that has no reading may say 0.
    power_w[(power_w <= 0) | (power_w > _MOST_W)] = np.nan
    missing = np.count_nonzero(np.isnan(power_w))
    if missing == len(power_w):
        return ["The log has no power readings for this GPU, so its energy is unknown."]
    return [f"{missing} of {len(power_w)} power readings are missing."] if missing else []


def _profile(
    name: str, source: Source, driver: str | None, options: LoadOptions, warnings: list[str]
) -> SensorProfile:
    if options.profile is None:
        rules, problems = installed_rules(user_profile_directory())
        warnings += problems
        return choose_profile(name, source, driver, rules)
    if options.profile == k20power.PROFILE_NAME:
        return k20power.PROFILE
    fitting = [rule for rule in read_rules(Path(options.profile)) if source in rule.sources]
    if not fitting:
        raise GpuEnergyError(f"{options.profile} has no profile for the source {source}.")
    # The file was asked for, so its first rule serves if none is for this card.
    any_card = replace(fitting[0], gpu="", driver=None)
    return choose_profile(name, source, driver, [*fitting, any_card])
