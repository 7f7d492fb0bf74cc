"""`Measurement`: a window and its result, with the ways to show and save it."""

import logging
import os
from collections.abc import Iterable
from dataclasses import fields
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import GpuEnergyError
from .meters.selection import GpuChoice
from .recording.window import Window
from .threads import atomically

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from .analysis.result import GpuResult, Phase, Result


class Measurement:
    """The energy of a stretch of time. Make one with `measure()` or `load()`.

    Its attributes have the names of the saved JSON. Reading one waits until the sensor has caught
    up, about 0.1 s after the end on an H100. None means unknown.
    """

    energy_j: float | None
    uncertainty_j: float | None
    duration_s: float
    complete: bool
    simulated: bool
    warnings: list[str]
    warning_codes: list[str]
    gpus: "list[GpuResult]"
    phases: "list[Phase]"

    def __init__(self, source: "Window | Result") -> None:
        self._source = source

    def start(self) -> "Measurement":
        window = window_of(self)
        failure = window.failure
        window.start()
        if failure:
            _say_once(failure)
        return self

    def stop(self) -> "Measurement":
        """End the measurement. This does not wait for the figures."""
        window_of(self).stop()
        return self

    def __enter__(self) -> "Measurement":
        return self.start()

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.json` (everything), `.csv` (the series), `.html` (a report) or `.svg`."""
        result = result_of(self)  # always first, since it imports numpy safely
        from .files.result_contents import result_contents
        from .files.saving import save

        save(result_contents(result), Path(path))

    def figure(self, *, raw: bool = False) -> "go.Figure":
        """Power, clocks and utilisation as a plotly figure. `raw` shows the sensor's readings."""
        result = result_of(self)
        from .render.renderers import plotly
        from .render.timeline import timeline

        return plotly.figure(timeline(result, raw=raw))

    def to_dataframe(self) -> "pd.DataFrame":
        """The series of every GPU, with the columns of the CSV export. It needs pandas."""
        result = result_of(self)
        from .files.series_table import data_frame

        return data_frame(result)

    def methods(self) -> str:
        """A paragraph that says how this was measured, for a paper."""
        result = result_of(self)
        from .render.methods import paragraph

        return paragraph(result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _result_names():
            raise AttributeError(f"A Measurement has no attribute {name!r}")
        return getattr(result_of(self), name)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *_result_names()]

    def __reduce__(self) -> "tuple[type[Measurement], tuple[Result]]":
        """Pickle the figures alone, since a sampler cannot be copied."""
        return Measurement, (result_of(self),)

    def _unfinished(self) -> str | None:
        if isinstance(self._source, Window) and self._source.end_s is None:
            return "not started" if self._source.start_s is None else "running"
        return None

    def __repr__(self) -> str:
        if state := self._unfinished():
            return f"<Measurement, {state}>"
        return atomically(partial(_as_text, result_of(self)))

    def _repr_html_(self) -> str | None:
        return None if self._unfinished() else atomically(partial(_as_html, result_of(self)))


def _as_text(result: "Result") -> str:
    from .render.renderers import text
    from .render.result_view import summary

    return text.render(summary(result))


def _as_html(result: "Result") -> str:
    from .render.renderers import html
    from .render.result_view import summary

    return html.fragment(summary(result))


def result_of(measurement: Measurement) -> "Result":
    source = measurement._source
    return source.result() if isinstance(source, Window) else source


def window_of(measurement: Measurement) -> Window:
    if not isinstance(measurement._source, Window):
        raise GpuEnergyError("This measurement is finished. Make a new one with measure().")
    return measurement._source


@cache
def _result_names() -> list[str]:
    atomically(partial(import_module, ".analysis.result", __package__))
    from .analysis.result import Result

    properties = [name for name, member in vars(Result).items() if isinstance(member, property)]
    return [field.name for field in fields(Result) if field.name != "notices"] + properties


@cache
def _say_once(failure: str) -> None:
    logging.getLogger("gpuenergy").warning("gpuenergy: nothing is being measured. %s", failure)


def measure(
    gpus: GpuChoice = None,
    *,
    label: str = "",
    sync: bool = True,
    power_limit_w: float | None = None,
) -> Measurement:
    """Measure a `with` block, or from `start()` to `stop()`.

    gpus: CUDA ordinals, UUIDs or "all". By default, those that this process or its children use.
    label: a name for the measurement.
    sync: wait for queued GPU work at the start, at labels and at the end.
    power_limit_w: hold the GPUs to this limit meanwhile. Setting it takes root.
    """
    return Measurement(Window(gpus, label=label, sync=sync, power_limit_w=power_limit_w))
