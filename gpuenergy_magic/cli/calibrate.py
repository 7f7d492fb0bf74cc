"""`gpuenergy calibrate`: measure how a card's power sensor responds, and save its profile."""

import math
import os
from dataclasses import asdict
from pathlib import Path

import click
import msgspec

from ..arrays import Floats
from ..devices.backends import open_backend, simulation_setting
from ..devices.device import Backend
from ..devices.protocol import Board
from ..errors import GpuEnergyError
from ..formats.saving import check_target
from ..report.phrases import sensor_model, sensor_period
from ..report.units import printable
from ..sensors import bursts, calibration
from ..sensors.profile import SensorProfile
from ..sensors.profile_store import user_profile_directory
from ..system.files import write_atomically
from . import scorecard, terminal
from .options import PATH, gpus_option, json_option, option

_BARS = "▁▂▃▄▅▆▇█"


@click.command()
@gpus_option("CUDA ordinals or UUIDs. One free card of each model is used.")
@option("--profile-dir DIRECTORY", "Save here, and not among your own profiles.", PATH)
@option("--record FILE", "Save the readings as JSON, without your name or this host's.", PATH)
@json_option("Print the fit and the scorecard as JSON.")
def command(gpus: str | None, profile_dir: Path | None, record: Path | None, as_json: bool) -> None:
    """Measure how this card's power sensor responds.

    Runs bursts on a free GPU for about 45 s, fits each source of power readings, and saves a
    profile that later measurements use. It ends with a scorecard: the error and the interval to
    expect on this card. It changes no setting.
    """
    driver = open_backend(simulation_setting())
    boards = calibration.choose_cards(driver, gpus)
    if record:
        check_target(record, [record.suffix.lower()])
        if len(boards) > 1:
            raise GpuEnergyError("--record saves one card. Choose it with --gpus.")
    loads = [calibration.burn_load(driver, board) for board in boards]
    directory = profile_dir or user_profile_directory()
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise GpuEnergyError(f"Cannot write to {directory}. Choose another --profile-dir.")

    reports, failed = [], []
    for board, load in zip(boards, loads, strict=True):
        with terminal.progress(f"Running bursts on GPU {board.index}", bursts.DURATION_S) as update:
            recording = bursts.record(driver, board, load, update)
        if record:
            write_atomically(record, [msgspec.json.encode(recording), b"\n"])
        found = [calibration.fit_source(recording, source) for source in recording.sources]
        scores = scorecard.score(recording, found)
        path = None
        if any(outcome.profile for outcome in found):
            path = calibration.save_profiles(found, board.name, driver.version(), directory)
        else:
            failed.append(str(board.index))
        reports.append(_report(board, found, path) | {"scorecard": list(map(asdict, scores))})
        if not as_json:
            click.echo(_describe(driver, board, found, path))
            click.echo(scorecard.describe(recording, found, scores))
    if as_json:
        terminal.print_json(
            {"simulated": driver.simulated, "driver_version": driver.version(), "gpus": reports}
        )
    if failed:
        raise GpuEnergyError(
            f"No source of GPU {', '.join(failed)} gave a good fit, so no profile was saved "
            "for it. Try again when the GPU and the host are quiet."
        )


def _report(
    board: Board, found: list[calibration.SourceOutcome], path: Path | None
) -> dict[str, object]:
    """Return one card's part of the JSON output."""
    sources = [
        {
            "source": outcome.source,
            "fitted": outcome.fit and asdict(outcome.fit.profile),
            "step_w": outcome.fit and outcome.fit.step_w,
            "residual": outcome.fit and outcome.fit.residual,
            "confirmed": outcome.confirmed,
            "profile": outcome.profile and asdict(outcome.profile),
            "problem": outcome.problem,
        }
        for outcome in found
    ]
    return {"uuid": board.uuid, "name": board.name, "path": path and str(path), "sources": sources}


def _describe(
    driver: Backend, board: Board, found: list[calibration.SourceOutcome], path: Path | None
) -> str:
    """Return one card's part of the text output."""
    mark = "SIMULATED: " if driver.simulated else ""
    lines = [f"{mark}GPU {board.index}, {board.name}, driver {driver.version()}"]
    for outcome in found:
        fit = outcome.fit
        if fit is None:
            lines += ["", f"{outcome.source:9} not saved: {outcome.problem}"]
            continue
        verdict = "confirmed, and kept" if outcome.confirmed else "replaced"
        lines += [
            "",
            f"{outcome.source:9} {_model(fit.profile)}",
            f"  read    {_bars(fit.rise_read)}  a step of {fit.step_w:.0f} W, "
            f"over {_ms(fit.rise_s[-1] - fit.rise_s[0])}",
            f"  fitted  {_bars(fit.rise_fitted)}  off by {fit.residual:.1%}, "
            f"timing ± {_ms(fit.profile.timing_error_s)}",
            f"  before  {_model(outcome.built_in)} ({verdict})",
        ]
    if path:
        lines += ["", f"Saved {path}"]
    return "\n".join(map(printable, lines))


def _model(profile: SensorProfile) -> str:
    return f"{sensor_period(profile)}, {sensor_model(profile)}"


def _ms(time_s: float) -> str:
    decimals = 0 if abs(time_s) >= 0.0995 else 1
    return f"{time_s * 1e3:.{decimals}f} ms"


def _bars(shares: Floats) -> str:
    top = len(_BARS) - 1
    return "".join(" " if math.isnan(x) else _BARS[round(x * top)] for x in shares.clip(0, 1))
