"""Calibrating a card: choose a free one, fit each source under bursts, and save the profiles."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from ..arrays import Floats
from ..devices.device import Backend
from ..devices.possible import possible_status
from ..devices.protocol import Board, Source
from ..devices.selection import GpuChoice, select_boards, visible_boards
from ..errors import GpuEnergyError
from ..system.clock import sleep
from ..system.files import write_atomically
from .bursts import DURATION_S, QUIET_S, BurnLoad, SensorRecording, new_values
from .model_grid import infer_sensor_model
from .power_log import PowerReducer
from .profile import PART_TIME_SHARE, SensorProfile
from .profile_store import ProfileFile, Rule, choose_profile, file_name
from .readings import Readings, measured_period_s, repeat_interval_s, step_response, update_period_s
from .steps import find_steps

_BUSY_PCT = 10  # A card with a higher utilisation is not free.
_WARM_UP_FADES_S = 2.0  # Readings from longer before the first burst still show the warm-up.
_LEAST_UPDATES = 30  # A source that changed less often is not fitted.
_LEAST_STEP_W = 5.0  # A smaller step could be drift: an H100's idle power wanders by 3 W.
_WORST_RESIDUAL = 0.1  # A fit with larger errors, as a share of the step, is not saved.
_LATE_POLL_ERRORS = 3.0  # A poll was late if its time error is this many times the usual...
_LATE_POLL_PERIODS = 0.03  # ...and more than this.
_GRID_STEPS = 24  # How many of the bursts' steps identify the model.
_RESPONSE_RANGE_S = (0.002, 3.0)
_DELAY_RANGE_S = (-0.03, 0.4)
_FIRST_MOVE = 0.4  # Refining changes the response by this share at first...
_LAST_MOVE = 0.001  # ...and halves that down to this share.
_USUAL_PERIOD_S = 0.02  # The lag is moved by a share of the response plus this.
_LOAD_EDGE_S = 0.003  # A real load takes this long to rise, which a fit blames on the sensor.
_SAME_PERIOD_SHARE = 0.05  # A fitted period this close to a measured one confirms it.
_CURVE_POINTS = 24  # In the drawing of the rise.


@dataclass(frozen=True)
class SensorFit:
    profile: SensorProfile
    step_w: float  # How far the bursts raised the power.
    residual: float  # The root mean square of the errors, as a share of `step_w`.
    rise_s: Floats  # Times after a burst's start.
    rise_read: Floats  # The share of the step that the readings showed at those times.
    rise_fitted: Floats  # The share that the model shows.


@dataclass(frozen=True, kw_only=True)
class SourceOutcome:
    """The result of calibrating one source. If there is no `profile`, `problem` says why."""

    source: Source
    built_in: SensorProfile
    fit: SensorFit | None = None
    profile: SensorProfile | None = None
    confirmed: bool = False  # The fit agrees with a measured profile, whose constants are kept.
    problem: str | None = None


def choose_cards(driver: Backend, gpus: GpuChoice) -> list[Board]:
    """Return the first free card of each model among `gpus`. A profile serves a whole model."""
    boards = select_boards(driver.inventory().boards, gpus, os.environ)
    if not boards:
        raise GpuEnergyError("There is no GPU to calibrate. `gpuenergy devices` says why.")
    free: dict[str, Board] = {}
    refusals: dict[str, GpuEnergyError] = {}
    for board in boards:
        try:
            if board.name not in free:
                _check_free(driver, board)
                free[board.name] = board
        except GpuEnergyError as error:
            refusals.setdefault(board.name, error)
    for name, refusal in refusals.items():
        if name not in free:
            raise refusal
    return list(free.values())


def _check_free(driver: Backend, board: Board) -> None:
    """Refuse a card that has no readings, or on which other work would spoil the fit."""
    device, gpu = driver.device(board.uuid), f"GPU {board.index} ({board.name})"
    if not (device.buffer(0) or device.instant_w() or device.average_w()):
        raise GpuEnergyError(f"{gpu} reports no power, so there is nothing to calibrate.")
    if board.mig_uuids:
        raise GpuEnergyError(f"{gpu} is shared through MIG. Calibrate a card with MIG off.")
    advice = "Calibrate when it is free, or choose another with --gpus."
    if others := [pid for pid in device.process_ids() or () if pid != os.getpid()]:
        raise GpuEnergyError(f"{gpu} is busy: process {others[0]} is using it. {advice}")
    for _ in range(5):
        if (utilization_pct := possible_status(device.status()).utilization_pct) > _BUSY_PCT:
            raise GpuEnergyError(f"{gpu} is busy: utilisation is {utilization_pct:.0f}%. {advice}")
        sleep(0.1)


def burn_load(driver: Backend, board: Board) -> BurnLoad:
    """Return the load for a card, or raise if CUDA cannot see the card."""
    visible = [one.uuid for one in visible_boards(driver.inventory().boards, os.environ)]
    if board.uuid not in visible:
        raise GpuEnergyError(
            f"CUDA_VISIBLE_DEVICES hides GPU {board.index}, so no load can run on it."
        )
    return BurnLoad(visible.index(board.uuid))


def fit_source(recording: SensorRecording, source: Source) -> SourceOutcome:
    """Fit one source to the readings from before the trials."""
    gpu_name, version = recording.gpu, recording.driver
    built_in = choose_profile(gpu_name, source, version)
    # The start is marked cautious, so that the fit rests on the readings and not on our table.
    start = replace(
        built_in,
        name=f"{gpu_name} {source}",
        provenance="calibrated",
        reference="",
        counter_tick_s=None,
        cautious=True,
    )
    try:
        fit = fit_sensor(_updates(recording, source), np.array(recording.bursts_s), start)
    except GpuEnergyError as error:
        return SourceOutcome(source=source, built_in=built_in, problem=str(error))
    confirmed = built_in.provenance == "measured" and _agrees(fit.profile, built_in)
    origin = f"gpuenergy calibrate, driver {version}"
    profile = replace(
        built_in if confirmed else fit.profile,
        name=fit.profile.name,
        provenance="calibrated",
        reference=origin + (f'; confirms "{built_in.name}"' if confirmed else ""),
        counter_tick_s=built_in.counter_tick_s,
    )
    return SourceOutcome(
        source=source, built_in=built_in, fit=fit, profile=profile, confirmed=confirmed
    )


def _updates(recording: SensorRecording, source: Source) -> Readings:
    """Return a source's updates from before the trials. A buffer may hold each several times."""
    rows = np.array(recording.sources[source]).reshape(-1, 3)
    rows = rows[rows[:, 0] < recording.trials[0].start_s - QUIET_S]
    time_s, _, power_w = rows.T
    if source == "buffer" and repeat_interval_s(time_s, measured_period_s(time_s, power_w)):
        rows = np.array(new_values(zip(time_s, power_w, strict=True)))
    return Readings(*rows.T)


def _agrees(fitted: SensorProfile, known: SensorProfile) -> bool:
    """Return whether two profiles differ by no more than the shape of the load can explain."""
    slack_s = _LOAD_EDGE_S + 2 * max(fitted.timing_error_s, known.timing_error_s)
    return (
        fitted.kind == known.kind
        and abs(fitted.period_s / known.period_s - 1) < _SAME_PERIOD_SHARE
        and abs(fitted.mean_lag_s - known.mean_lag_s) < slack_s
        and abs(fitted.response_s - known.response_s) < slack_s
    )


def save_profiles(
    found: Sequence[SourceOutcome], gpu_name: str, driver_version: str, directory: Path
) -> Path:
    """Write a profile file for this model and driver, and return its path.

    The rules match the whole name. A simulated card's name says so, and so fits no real card.
    """
    major = driver_version.partition(".")[0]
    pattern = "^" + re.escape(gpu_name).replace("\\ ", " ") + "$"
    rules = tuple(
        Rule(gpu=pattern, sources=(outcome.source,), driver=major, profile=outcome.profile)
        for outcome in found
        if outcome.profile is not None
    )
    path = directory / file_name(f"{gpu_name} driver {major}")
    text = msgspec.json.format(msgspec.json.encode(ProfileFile(version=1, rules=rules)))
    write_atomically(path, [text, b"\n"])
    return path


def fit_sensor(updates: Readings, bursts_s: Floats, start: SensorProfile) -> SensorFit:
    """Fit a sensor's model to its updates under bursts at known times.

    The model grid finds the window and the delay from the bursts' steps. Its windows are 11% apart,
    so they are then refined on all readings, both as a lag and as a mean. Raise `GpuEnergyError`,
    with the reason, if the readings support no profile.
    """
    recent = updates.time_s > bursts_s[0, 0] - _WARM_UP_FADES_S
    if recent.sum() < _LEAST_UPDATES:
        raise GpuEnergyError(f"its reading changed only {recent.sum()} times")
    start = replace(start, period_s=round(update_period_s(updates.time_s[recent]), 4))
    # A poll that came late says too little about when the update was.
    usual_error_s = np.median(updates.time_error_s)
    most_error_s = max(_LATE_POLL_ERRORS * usual_error_s, _LATE_POLL_PERIODS * start.period_s)
    usable = recent & (updates.time_error_s <= most_error_s)
    time_s, power_w = updates.time_s[usable], updates.power_w[usable]

    reducer = PowerReducer(interval_s=DURATION_S)  # A value that does not change is not a gap.
    reducer.add(time_s, power_w)
    steps = find_steps(reducer.log(), start, bursts_s.ravel(), _GRID_STEPS)
    inferred = infer_sensor_model(start, steps)
    rough = inferred.profile if inferred else start
    models = [
        replace(rough, kind="lag", response_s=rough.window_s / 2),
        replace(rough, kind="average", response_s=rough.window_s),
    ]
    bursts = _BurstModel(time_s, power_w, bursts_s)
    profile = min(map(bursts.refine, models), key=bursts.mean_error_w)

    step_w, errors_w = bursts.solve(profile)
    if step_w < _LEAST_STEP_W:
        raise GpuEnergyError(f"the bursts moved its reading by only {step_w:.1f} W")
    residual = float(np.sqrt(np.mean(errors_w**2))) / step_w
    if residual > _WORST_RESIDUAL:
        raise GpuEnergyError(
            f"the best model is off by {residual:.0%} of the step, and {_WORST_RESIDUAL:.0%} is "
            "the most allowed"
        )
    timing_s = float(np.hypot(bursts.timing_error_s(profile), usual_error_s))
    return SensorFit(_finished(profile, timing_s), step_w, residual, *bursts.rise(profile))


def _finished(profile: SensorProfile, timing_error_s: float) -> SensorProfile:
    """Round a fitted profile, and make it part-time if its window misses much of each period."""
    if profile.window_s < PART_TIME_SHARE * profile.period_s:
        profile = replace(profile, kind="part_time", response_s=profile.window_s)
    return replace(
        profile,
        response_s=round(profile.response_s, 4),
        delay_s=round(profile.delay_s, 4) + 0.0,  # Never -0.0.
        timing_error_s=max(round(timing_error_s, 4), 0.001),
        cautious=False,
    )


class _BurstModel:
    """Explains readings by an idle level and a step, each free to drift as the card warms."""

    def __init__(self, time_s: Floats, power_w: Floats, bursts_s: Floats) -> None:
        self._power_w = power_w
        self._drift = (time_s - time_s.mean()) / np.ptp(time_s)
        self._since_s = time_s[:, None] - bursts_s.ravel()
        self._signs = np.tile([1.0, -1.0], len(bursts_s))

    def _shares(self, profile: SensorProfile) -> Floats:
        """Return the share of the step that each reading should show."""
        shares: Floats = step_response(profile, self._since_s) @ self._signs
        return shares

    def solve(self, profile: SensorProfile) -> tuple[float, Floats]:
        """Return the step's height, and each reading's error."""
        shares = self._shares(profile)
        design = np.column_stack([shares, shares * self._drift, np.ones(len(shares)), self._drift])
        weights_w = np.linalg.lstsq(design, self._power_w, rcond=None)[0]
        return float(weights_w[0]), self._power_w - design @ weights_w

    def mean_error_w(self, profile: SensorProfile) -> float:
        return float(np.abs(self.solve(profile)[1]).mean())

    def refine(self, profile: SensorProfile) -> SensorProfile:
        """Move the response and the mean lag, by ever smaller amounts, while the fit improves."""
        error_w, move = self.mean_error_w(profile), _FIRST_MOVE
        while move > _LAST_MOVE:
            response_s, lag_s = profile.response_s, profile.mean_lag_s
            shift_s = move * (response_s + _USUAL_PERIOD_S)
            nearby = [_timed(profile, response_s * (1 + side * move), lag_s) for side in (-1, 1)]
            nearby += [_timed(profile, response_s, lag_s + side * shift_s) for side in (-1, 1)]
            errors_w = [self.mean_error_w(model) for model in nearby]
            if min(errors_w) < error_w * (1 - 1e-5):
                profile, error_w = nearby[int(np.argmin(errors_w))], min(errors_w)
            else:
                move /= 2
        return profile

    def timing_error_s(self, profile: SensorProfile) -> float:
        """Return the shift in time that would cause errors as large as those near the edges.

        It covers jitter, a wrong shape, and a load that rises more slowly than it falls.
        """
        step_w, errors_w = self.solve(profile)
        after_edge = (self._since_s > -profile.period_s / 4) & (self._since_s < profile.settle_s)
        near = after_edge.any(axis=1)
        shares, shifts_s = self._shares(profile), np.geomspace(2e-4, 0.3, 24)

        def squared_error(shift_s: float) -> float:
            moved = self._shares(replace(profile, delay_s=profile.delay_s + shift_s))
            return float(np.mean((moved - shares)[near] ** 2))

        caused = [(squared_error(shift_s) + squared_error(-shift_s)) / 2 for shift_s in shifts_s]
        seen = np.mean((errors_w[near] / step_w) ** 2)
        return float(np.interp(seen, np.maximum.accumulate(caused), shifts_s))

    def rise(self, profile: SensorProfile) -> tuple[Floats, Floats, Floats]:
        """Return the `rise_s`, `rise_read` and `rise_fitted` of a `SensorFit`."""
        step_w, errors_w = self.solve(profile)
        bounds_s = np.linspace(-0.25, 1.5, _CURVE_POINTS + 1) * profile.memory_s
        since_s = self._since_s[:, ::2]
        counts = np.histogram(since_s, bounds_s)[0]
        weights = np.broadcast_to(errors_w[:, None] / step_w, since_s.shape)
        errors = np.histogram(since_s, bounds_s, weights=weights)[0]
        times_s = (bounds_s[1:] + bounds_s[:-1]) / 2
        fitted = step_response(profile, times_s)
        return times_s, fitted + errors / np.where(counts, counts, np.nan), fitted


def _timed(profile: SensorProfile, response_s: float, mean_lag_s: float) -> SensorProfile:
    """Return the profile with another response time and mean lag, within the allowed ranges."""
    profile = replace(profile, response_s=float(np.clip(response_s, *_RESPONSE_RANGE_S)))
    delay_s = mean_lag_s - profile.window_s / 2
    return replace(profile, delay_s=float(np.clip(delay_s, *_DELAY_RANGE_S)))
