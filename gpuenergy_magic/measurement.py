"""`Measurement`: a recording and its result, with the ways to show and save it."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from .devices.selection import GpuChoice, parse_choice
from .errors import GpuEnergyError
from .formats.saving import Contents, Saveable
from .measured_function import MeasuredFunction, measured
from .recording.recording import Recording, import_numpy_modules
from .recording.shared_recording import SharedRecording
from .system.clock import now_s
from .system.platforms import is_disabled
from .system.threads import run_uninterruptible

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from .formats.chrome_trace import Profiler
    from .report.model import Report
    from .results.result import GpuResult, LabelUsage, Phase, Result

P = ParamSpec("P")
T = TypeVar("T")


class Measurement(Saveable):
    """The energy used in a period of time. Make one with `measure()` or `load()`.

    Its attributes have the names of the saved JSON. Reading one waits until the sensor has caught
    up, which takes from under 0.1 s to over 1 s, depending on the card. None means unknown.
    """

    energy_j: float | None
    uncertainty_j: float | None
    duration_s: float
    complete: bool
    simulated: bool
    warnings: list[str]
    warning_codes: list[str]
    counts: dict[str, float]
    gpus: "list[GpuResult]"
    phases: "list[Phase]"
    by_label: "dict[str, LabelUsage]"

    def __init__(
        self, source: "Recording | Result", again: "Callable[[], Measurement] | None" = None
    ) -> None:
        """`again` makes a new measurement with the same options, for use as a decorator."""
        self._source, self._again = source, again

    def start(self) -> "Measurement":
        """Begin measuring, for code that does not fit in a `with` block. End it with `stop()`."""
        recording = recording_of(self)
        failure = recording.failure
        recording.start()
        if failure and not is_disabled():
            _say_once(failure)
        return self

    def stop(self) -> "Measurement":
        """End the measurement. This does not wait for the figures, unless it has a log."""
        recording_of(self).stop()
        return self

    def __enter__(self) -> "Measurement":
        recording_of(self.start()).entered_in(sys._getframe(1))
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> "Measurement":
        import asyncio

        if (recording := recording_of(self)).may_block:
            await asyncio.to_thread(recording.prepare)
        recording_of(self.start()).entered_in(sys._getframe(1))
        return self

    async def __aexit__(self, *_exception: object) -> None:
        import asyncio

        if recording_of(self).may_block:
            # Shielded, since a task that is cancelled must still stop its measurement.
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.stop))
        else:
            self.stop()

    async def ready(self) -> "Measurement":
        """Wait for the figures without blocking the event loop. Reading them is then immediate."""
        import asyncio

        if isinstance(recording := self._source, SharedRecording):
            await recording.credited()
        elif isinstance(recording, Recording):
            await asyncio.sleep((recording.end_s or 0.0) + recording.settling_s - now_s())
            await asyncio.to_thread(recording.result)
        return self

    def __call__(self, function: Callable[P, T]) -> "MeasuredFunction[P, T, Measurement]":
        """Measure each call of a function. Its `measurements` are those of the latest calls."""
        if self._again is None or not callable(function):
            raise GpuEnergyError("Only what measure() returns can decorate, and only a function.")
        return measured(function, self._again)

    def read(self) -> dict[str, float]:
        """Return the figures so far, as plain numbers for a tracker's `log()`. NaN is unknown.

        While it runs this waits for no sensor. `energy_j` falls only when a GPU turns out not to be
        the program's. Afterwards it gives the final figures, with `provisional` 0.
        """
        recording = self._source
        if not isinstance(recording, Recording) or recording.end_s is not None:
            return _final_reading(self)
        if recording.start_s is None:
            raise GpuEnergyError("This measurement has not been started.")
        so_far, counts = recording.so_far(), recording.marks.counts(fetch=False)
        elapsed_s = now_s() - recording.start_s
        energy_j, power_w = (so_far.energy_j, so_far.power_w) if so_far else (math.nan, math.nan)
        duration_s = so_far.duration_s if so_far else elapsed_s
        return {
            "energy_j": energy_j,
            "duration_s": duration_s,
            "power_w": power_w,
            **_per_unit(energy_j, counts),
            "age_s": elapsed_s - duration_s,
            "provisional": 1,
            "complete": int(so_far is not None and so_far.complete and recording.marks.complete),
            "simulated": int(recording.simulated),
        }

    def _contents(self) -> Contents:
        result = result_of(self)  # always before an import, since it imports numpy safely
        from .formats.result_contents import result_contents

        return result_contents(result)

    def _summary(self) -> "Report":
        return run_uninterruptible(partial(_summary_of, result_of(self)))

    def save_trace(
        self,
        path: str | os.PathLike[str],
        profiler: "Profiler | str | os.PathLike[str] | None" = None,
    ) -> None:
        """Write power, clocks and phases as a Chrome trace, which Perfetto opens.

        profiler: a `torch.profiler.profile` that ran meanwhile, or the file that it exported. The
        trace then holds its tracks too.
        """
        result = result_of(self)
        from .formats.chrome_trace import save_trace

        save_trace(result, Path(path), profiler)

    def figure(self, *, raw: bool = False) -> "go.Figure":
        """Return a plotly figure of power, clocks and utilisation. `raw` shows the readings."""
        result = result_of(self)
        from .report.renderers import plotly
        from .report.timeline import timeline

        return plotly.figure(timeline(result, raw=raw))

    def to_dict(self) -> dict[str, float]:
        """Return the final figures as flat numbers, for `mlflow.log_metrics` or `wandb.log`.

        A label's have keys such as "train/energy_j". An unknown energy or interval is NaN, and
        other unknown figures are left out.
        """
        result = result_of(self)
        from .formats.tables import flat_numbers, label_rows

        return flat_numbers(result, label_rows(result))

    def to_dataframe(self) -> "pd.DataFrame":
        """Return every GPU's series, with the columns of the CSV export. It needs pandas."""
        result = result_of(self)
        from .formats.series_csv import data_frame

        return data_frame(result)

    def methods(self) -> str:
        """Return a paragraph that says how this was measured, for a paper."""
        result = result_of(self)
        from .report.methods import paragraph

        return paragraph(result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _result_names():
            raise AttributeError(f"A Measurement has no attribute {name!r}")
        headline = self._source.headline() if isinstance(self._source, SharedRecording) else {}
        if name in headline:
            return headline[name]
        return getattr(result_of(self), name)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *_result_names()]

    def __reduce__(self) -> "tuple[type[Measurement], tuple[Result]]":
        """Pickle the figures alone, since a sampler cannot be copied."""
        return Measurement, (result_of(self),)

    def _unfinished(self) -> str | None:
        if isinstance(self._source, Recording) and self._source.end_s is None:
            return "not started" if self._source.start_s is None else "running"
        return None

    def __repr__(self) -> str:
        state = self._unfinished()
        return f"<Measurement, {state}>" if state else super().__repr__()

    def _repr_html_(self) -> str | None:
        return None if self._unfinished() else super()._repr_html_()


def _final_reading(result: Measurement) -> dict[str, float]:
    energy_j = math.nan if result.energy_j is None else result.energy_j
    return {
        "energy_j": energy_j,
        "duration_s": result.duration_s,
        "power_w": math.nan if result.mean_power_w is None else result.mean_power_w,
        **_per_unit(energy_j, result.counts),
        "age_s": 0.0,
        "provisional": 0,
        "complete": int(result.complete),
        "simulated": int(result.simulated),
    }


def _per_unit(energy_j: float, counts: dict[str, float]) -> dict[str, float]:
    """Return the work in the first unit, and in each unit by name if there are several."""
    work = next(iter(counts.values()), 0.0)
    figures = {"work": work, "energy_per_unit_j": energy_j / work} if work else {}
    named = {f"counts/{unit}": count for unit, count in counts.items()}
    return figures | named if len(counts) > 1 else figures


def _summary_of(result: "Result") -> "Report":
    from .report.result_view import summary

    return summary(result)


def result_of(measurement: Measurement) -> "Result":
    source = measurement._source
    return source.result() if isinstance(source, Recording) else source


def recording_of(measurement: Measurement) -> Recording:
    if not isinstance(measurement._source, Recording):
        raise GpuEnergyError("This measurement is finished. Make a new one with measure().")
    return measurement._source


@cache
def _result_names() -> list[str]:
    import_numpy_modules()
    from .results.result import Result

    properties = [name for name in dir(Result) if isinstance(getattr(Result, name), property)]
    return [field.name for field in fields(Result) if field.name != "notices"] + properties


@cache
def _say_once(failure: str) -> None:
    logging.getLogger("gpuenergy").warning("gpuenergy: nothing is being measured. %s", failure)


@overload
def measure(gpus: Callable[P, T], /) -> "MeasuredFunction[P, T, Measurement]": ...
@overload
def measure(
    gpus: GpuChoice = None,
    *,
    label: str = "",
    sync: bool = True,
    power_limit_w: float | None = None,
    log: str | os.PathLike[str] | None = None,
    share: bool = False,
    per: str | None = None,
    metrics: str | None = None,
) -> Measurement: ...
def measure(
    gpus: GpuChoice | Callable[P, T] = None,
    *,
    label: str = "",
    sync: bool = True,
    power_limit_w: float | None = None,
    log: str | os.PathLike[str] | None = None,
    share: bool = False,
    per: str | None = None,
    metrics: str | None = None,
) -> "Measurement | MeasuredFunction[P, T, Measurement]":
    """Measure a `with` or `async with` block, each call of a function, or `start()` to `stop()`.

    gpus: CUDA ordinals, UUIDs or "all". By default, those that this process or its children use.
    label: a name for the measurement.
    sync: wait for queued GPU work at the start, at labels and at the end.
    power_limit_w: hold the GPUs to this limit meanwhile. Setting it takes root.
    log: a file to append to as the work goes, so that a kill loses little. `load` opens it.
    share: divide the energy among the shared measurements that overlap, by the work they count.
    per: the unit that figures are per, if several are counted. By default, the first.
    metrics: the URL of a server's Prometheus page. Its counts and its GPUs are measured. For a
        server other than vLLM, SGLang or llama.cpp, add its counters: "URL#images=images_total".
    """
    if not isinstance(per, str | None):
        raise GpuEnergyError(f'per is the name of a unit, as in per="tokens", and not {per!r}.')
    if share and not (log is None and power_limit_w is None and metrics is None):
        raise GpuEnergyError(
            "A shared measurement takes no log and no power limit, nor metrics. Give them to a "
            "plain measurement around the whole server."
        )
    if log is not None and not isinstance(log, str | os.PathLike):
        raise GpuEnergyError(f'log is the name of a file, as in log="run.log", and not {log!r}.')
    # Made absolute now, since the program may change directory.
    path = None if log is None else os.path.abspath(os.path.expanduser(log))
    choice = None if callable(gpus) else parse_choice(gpus)

    def fresh() -> Measurement:
        if share:
            return Measurement(SharedRecording(choice, label=label, sync=False, per=per), fresh)
        recording = Recording(
            choice,
            label=label,
            sync=sync,
            power_limit_w=power_limit_w,
            log=path,
            per=per,
            metrics=metrics,
        )
        return Measurement(recording, fresh)

    return fresh()(gpus) if callable(gpus) else fresh()
