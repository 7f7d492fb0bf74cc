"""How many times `gpuenergy run` runs its command, and what it shows and saves of the runs."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...errors import GpuEnergyError
from ...notices import WarningCode, to_stored
from ...report import units
from ..options import json_of
from ..terminal import note, to_stderr

if TYPE_CHECKING:
    from ...measurement import Measurement
    from ...results.result import Result
    from ...studies.repeat_report import Repeated

MOST_RUNS = 30
"""`--precision` gives up after this many runs, unless `--repeat` asks for more."""
_LEAST_RUNS = 3
"""`--precision` needs this many to judge the scatter."""


class RunWarning(WarningCode):
    NO_STABLE_IDLE = (
        "{gpus} did not reach stable idle power in {timeout_s:g} s, so the command was started "
        "anyway. If others use it, choose with --gpus."
    )
    PRECISION_NOT_REACHED = "After {runs} runs the interval is not within {percent:g}%. {advice}"
    TAIL_CUT_SHORT = "The tail was cut short before power had settled at its idle level."
    ACTIVE_UNKNOWN = "No idle level was seen, so active time is unknown. Give {flags}."


class Runs:
    """The runs so far. `repeat` is how many to make, or with a precision the least number."""

    def __init__(self, repeat: int, warmup: int, precision: float | None) -> None:
        self._least = max(repeat, _LEAST_RUNS) if precision else repeat
        self._warmup, self._precision = warmup, precision
        self._warm_ups_s: list[float] = []
        self._shortfall = ""
        """Advice for the user. It is set when the precision cannot be reached."""
        self.results: list[Result] = []
        self.quiet = self.write_failed = False

    def add(self, result: "Result", status: int) -> None:
        """Record and show a run. One that failed is kept only if there is no other."""
        is_warm_up = len(self._warm_ups_s) < self._warmup
        if is_warm_up:
            self._show(f"Warm-up {len(self._warm_ups_s) + 1} of {self._warmup}", result, status)
        elif self._least > 1:
            planned = "" if self._precision else f" of {self._least}"
            self._show(f"Run {len(self.results) + 1}{planned}", result, status)
        if is_warm_up and not status:
            self._warm_ups_s.append(result.duration_s)
        elif not (status and self.results):
            self.results.append(result)

    def _show(self, name: str, result: "Result", status: int) -> None:
        from ...report.phrases import energy_and_time

        ending = f". It ended with status {status}, so no mean includes it." if status else ""
        if not self.quiet:
            note(f"{name}: {'SIMULATED: ' * result.simulated}{energy_and_time(result)}{ending}")

    def wants_more(self) -> bool:
        if len(self.results) < self._least or self._precision is None:
            return len(self.results) < self._least
        from ...studies.pooling import pool

        pooled = pool(self.results, shifted=False)
        if pooled.energy_j is None or pooled.reaches(self._precision):
            return False
        if pooled.sensor_j > self._precision * pooled.energy_j.mean:
            self._shortfall = "The sensor's own error is more than that: make each run longer."
        elif len(self.results) >= MOST_RUNS:
            self._shortfall = "Ask for more runs with --repeat."
        return not self._shortfall

    def pooled(self) -> "Repeated":
        from ...studies.repeat_report import Repeated
        from ...studies.study import notices_of

        repeated = replace(Repeated.from_runs(self.results), warm_up_s=sum(self._warm_ups_s))
        if self._precision is None or repeated.energy_j is None:
            return repeated
        if (repeated.uncertainty_j or 0.0) <= self._precision * repeated.energy_j:
            return replace(repeated, stopped="precision")
        notice = RunWarning.PRECISION_NOT_REACHED(
            runs=len(self.results),
            percent=self._precision * 100,
            advice=self._shortfall or "The command failed, or was interrupted.",
        )
        return replace(repeated, stopped="budget", **to_stored([notice, *notices_of(repeated)]))

    def report(self, targets: Sequence[Path], as_json: bool) -> None:
        """Show the figures, if there was a run, and then save them."""
        if not (results := self.results):
            return
        from ...measurement import Measurement
        from ...report.methods import waits

        outcome = Measurement(results[0]) if len(results) == 1 else self.pooled()
        if not self.quiet:
            remarks = [*waits(results), *_mean_active(results)] if len(results) > 1 else []
            to_stderr("\n".join([repr(outcome), *remarks]))
        for path in targets:
            with self.writing():
                outcome.save(path)
        if as_json:
            with self.writing():
                _print_json(outcome)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Report a failure to write one output, and go on to the others."""
        try:
            yield
        except GpuEnergyError as error:
            note(str(error))
            self.write_failed = True


def _print_json(outcome: "Measurement | Repeated") -> None:
    if sys.stdout is None:
        raise GpuEnergyError("Cannot print the JSON: standard output is closed.")
    try:
        click.echo(json_of(outcome))
    except BrokenPipeError:
        pass  # its reader has all that it wants
    except OSError as error:
        raise GpuEnergyError(f"Cannot print the JSON: {error.strerror}.") from None


def _mean_active(results: "list[Result]") -> list[str]:
    actives = [result.active for result in results if result.active]
    if len(actives) < len(results):
        return []
    duration = units.duration(sum(one.duration_s for one in actives) / len(actives))
    energy_j = sum(one.energy_j for one in actives) / len(actives)
    energy = units.energy(energy_j, complete=all(result.complete for result in results))
    return [f"On average a run was active for {duration}, using {energy}."]
