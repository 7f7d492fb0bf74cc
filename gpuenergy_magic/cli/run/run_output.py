"""What `gpuenergy run` shows and saves when the command has ended."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from ...errors import GpuEnergyError
from ...render import units
from ..terminal import note, to_stderr

if TYPE_CHECKING:
    from ...analysis.result import Result


class _Outcome(NamedTuple):
    text: str
    save: Callable[[Path], None]
    json: Callable[[], bytes]


def show_run(result: "Result", number: int, repeat: int, status: int) -> None:
    from ...render.phrases import energy_and_time

    figure = energy_and_time(result)
    if result.simulated:
        figure = f"SIMULATED: {figure}"
    ending = f". It ended with status {status}, so no mean includes it." if status else ""
    note(f"Run {number} of {repeat}: {figure}{ending}")


def report(results: "list[Result]", targets: Sequence[Path], as_json: bool, *, quiet: bool) -> bool:
    """Show the figures, then save them. It returns whether every file was written."""
    outcome = _single(results[0]) if len(results) == 1 else _repeated(results)
    if not quiet:
        to_stderr(outcome.text)
    saved = True
    for path in targets:
        try:
            outcome.save(path)
        except GpuEnergyError as error:
            note(str(error))
            saved = False
    if as_json:
        with suppress(BrokenPipeError):
            click.echo(outcome.json())
    return saved


def _single(result: "Result") -> _Outcome:
    from ...files import measurement_json
    from ...measurement import Measurement

    measurement = Measurement(result)
    return _Outcome(repr(measurement), measurement.save, partial(measurement_json.encode, result))


def _repeated(results: "list[Result]") -> _Outcome:
    from ...render.methods import waits
    from ...study.repeats.repeat import Repeated

    repeated = Repeated.from_runs(results)
    lines = [repr(repeated), *waits(results), *_mean_active(results)]
    return _Outcome("\n".join(lines), repeated.save, repeated.to_json)


def _mean_active(results: "list[Result]") -> list[str]:
    actives = [result.active for result in results if result.active]
    if len(actives) < len(results):
        return []
    duration = units.duration(sum(one.duration_s for one in actives) / len(actives))
    energy_j = sum(one.energy_j for one in actives) / len(actives)
    energy = units.energy(energy_j, complete=all(result.complete for result in results))
    return [f"On average a run was active for {duration}, using {energy}."]
