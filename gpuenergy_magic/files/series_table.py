"""The series of a result as a table: a row for each GPU and moment."""

import csv
import io
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.result import SAME_TIME_S, GpuResult, Result, Series
from ..errors import GpuEnergyError

if TYPE_CHECKING:
    import pandas as pd

FORMAT = "gpuenergy-series-1"
SERIES_COLUMNS = tuple(field.name for field in fields(Series))
COLUMNS = (
    *SERIES_COLUMNS,
    *("phase", "label", "gpu_uuid", "gpu_name", "source"),
    *("uncertainty_j", "simulated", "complete", "format"),
)
_GUARDED_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def guard(text: str) -> str:
    """Text that a spreadsheet will not run as a formula. `unguard` gives it back."""
    risky = text.startswith(_GUARDED_STARTS) or text.lstrip().startswith(_GUARDED_STARTS)
    return f"'{text}" if risky else text


def unguard(cell: str) -> str:
    return cell.removeprefix("'")


def encode(result: Result) -> bytes:
    """CSV. An empty cell is unknown."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for gpu in result.gpus:
        cells = [_cells(name, column) for name, column in _columns(result, gpu).items()]
        writer.writerows(zip(*cells, strict=True))
    return text.getvalue().encode(errors="backslashreplace")


def data_frame(result: Result) -> "pd.DataFrame":
    try:
        import pandas as pd
    except ImportError:
        raise GpuEnergyError(
            "A DataFrame needs pandas: `pip install pandas`. Saving as .csv does not."
        ) from None
    frames = [pd.DataFrame(_columns(result, gpu)) for gpu in result.gpus]
    frame = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=COLUMNS)
    return frame.drop(columns="format").astype({"phase": "Int64"})


def _columns(result: Result, gpu: GpuResult) -> dict[str, NDArray[Any]]:
    time_s = gpu.series.time_s
    phase, label = np.full(len(time_s), np.nan), np.full(len(time_s), "", object)
    # Where windows overlap, a row takes the last of them.
    for number, window in enumerate(result.phases):
        first, stop = np.searchsorted(
            time_s, (window.start_s - SAME_TIME_S, window.end_s - SAME_TIME_S)
        )
        rows = slice(first, None if window.end_s >= result.duration_s - SAME_TIME_S else stop)
        phase[rows], label[rows] = number, window.label
    texts = {"gpu_uuid": gpu.uuid, "gpu_name": gpu.name, "source": gpu.source or ""}
    return {
        **gpu.series.columns(),
        "phase": phase,
        "label": label,
        **{name: np.full(len(time_s), text, object) for name, text in texts.items()},
        "uncertainty_j": np.full(len(time_s), gpu.uncertainty_j, float),
        "simulated": np.full(len(time_s), result.simulated),
        "complete": np.full(len(time_s), gpu.complete),
        "format": np.full(len(time_s), FORMAT, object),
    }


def _cells(name: str, column: NDArray[Any]) -> list[str]:
    if column.dtype == object:
        guarded = {text: guard(text) for text in set(column)}
        return [guarded[text] for text in column]
    if column.dtype == bool:
        return ["true" if flag else "false" for flag in column]
    rounded = column.round(7 if name in ("time_s", "uncertainty_j") else 3).tolist()
    return [f"{value:.15g}" if value == value else "" for value in rounded]
