"""A result's series as a table with a row for each GPU and moment, and reading that CSV back."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import chain, compress, pairwise
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray

from ..devices.protocol import Source
from ..errors import GpuEnergyError
from ..notices import WarningCode, from_stored
from ..report.model import Rows, Value
from ..report.renderers.csv import unguard
from ..results.combine import Combination
from ..results.gpu_summary import GpuSummary, first_row, summarise_series
from ..results.parts import CombinedPart, parts_of
from ..results.phases import PhaseLayout, Spans, spans_of
from ..results.result import SAME_TIME_S, GpuResult, Result, Series
from ..results.summary import add_gpus
from ..results.trace import Span
from .cells import NamedTable, find_named_table
from .selection import spans_in_sum, with_profile
from .tables import import_pandas
from .text_file import TextFile

if TYPE_CHECKING:
    import pandas as pd

FORMAT = "gpuenergy-series-1"
SERIES_COLUMNS = tuple(field.name for field in fields(Series))
COLUMNS = (
    *(name for name in SERIES_COLUMNS if name != "is_reading"),
    *("phase", "label", "gpu_uuid", "gpu_name", "source"),
    *("uncertainty_j", "simulated", "complete", "format", "is_reading"),
    *("id", "share_group", "host", "started_unix_s"),
)
"""Users' scripts may take columns by position, so a new column goes at the end."""
_NUMERIC = (*SERIES_COLUMNS, "uncertainty_j", "started_unix_s")
_FLAGS = ("simulated", "complete")
_TRUTH = dict.fromkeys(["true", "1", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar"], True)
_TRUTH |= dict.fromkeys(["false", "0", "no", "n", "falsch", "faux", "falso", "onwaar", ""], False)
"""A spreadsheet translates "true" and "false" into its own language."""
_SHARE_ESTIMATE = "This is an estimate: a GPU's energy was split among the requests then open."
_LEAST_WAIT_S = 2e-5
"""Unix times in an export are rounded to half of this, so a smaller change is no wait."""

Columns = dict[str, NDArray[Any]]
"""One GPU's rows, in order of time."""


class ExportWarning(WarningCode):
    EXPORT_CUT = "The export's last line is cut short, so its end may be missing."
    EXPORT_GAP = "The export has a gap, whose energy is not in the total."
    EXPORT_ROUNDED = (
        "The export's times were rounded so far that most of its rows were lost. The energy may be "
        "off by more than its interval. Use the original file."
    )
    EXPORT_GARBLED = (
        "The export was not saved as UTF-8, so labels that differ by accents may merge."
    )


def series_rows(result: Result) -> Rows:
    """Return the rows of the CSV export."""
    return Rows(COLUMNS, chain.from_iterable(map(_rounded_rows, _gpu_columns(result))), ".15g")


def _rounded_rows(columns: Columns) -> Iterator[tuple[Value, ...]]:
    for name in _NUMERIC:
        is_exact = name in ("time_s", "uncertainty_j", "started_unix_s")
        columns[name] = columns[name].round(7 if is_exact else 3)
    return zip(*(column.tolist() for column in columns.values()), strict=True)


def data_frame(result: Result) -> "pd.DataFrame":
    pandas = import_pandas()
    frames = list(map(pandas.DataFrame, _gpu_columns(result)))
    frame: pd.DataFrame = pandas.concat(frames or [pandas.DataFrame(columns=COLUMNS)])
    return frame.reset_index(drop=True).drop(columns="format").astype({"phase": "Int64"})


def _gpu_columns(result: Result) -> Iterator[Columns]:
    parts = parts_of(result.attempts, keep_readings=True)[0] if len(result.attempts) > 1 else []
    for gpu in result.gpus:
        own = [part for part in parts if any(one.uuid == gpu.uuid for one in part.result.gpus)]
        # In a sum, attempts on other GPUs may have run meanwhile, with other labels.
        spans = spans_of(result.phases) if own == parts else Spans.of(spans_in_sum(own))
        yield _columns(result, gpu, spans, parts)


def _columns(result: Result, gpu: GpuResult, spans: Spans, parts: list[CombinedPart]) -> Columns:
    series = gpu.series
    if parts and len(series.time_s):  # a sum may have no row where a phase begins
        series = series.split_at(spans.windows_s.round(7).ravel())
    time_s = series.time_s
    phase, label = np.full(len(time_s), np.nan), np.full(len(time_s), "", object)
    # Where windows overlap, a row takes the last of them.
    first, stop = np.searchsorted(time_s, spans.windows_s.T - SAME_TIME_S)
    stop[spans.windows_s[:, 1] >= result.duration_s - SAME_TIME_S] = len(time_s)
    for number in np.flatnonzero(stop > first):
        rows = slice(first[number], stop[number])
        phase[rows], label[rows] = number, spans.labels[spans.numbers[number]]
    # After a killed attempt, or with an unread GPU, the total is incomplete though no GPU is.
    only_total_incomplete = not result.complete and all(one.complete for one in result.gpus)
    texts = {"gpu_uuid": gpu.uuid, "gpu_name": gpu.name, "source": gpu.source or ""}
    texts |= {name: getattr(result, name) or "" for name in ("id", "share_group", "host")}
    # The times of a sum leave out the waits between its attempts, so their origin rises at each.
    origins_s = [part.start_s and part.start_s - part.offset_s for part in parts]
    origins_s = origins_s or [result.started_unix_s]
    places = np.searchsorted([part.offset_s for part in parts[1:]], time_s + _LEAST_WAIT_S, "right")
    columns = {
        "started_unix_s": np.array(origins_s, float)[places],
        **series.columns(),
        "phase": phase,
        "label": label,
        **{name: np.full(len(time_s), text, object) for name, text in texts.items()},
        "uncertainty_j": np.full(len(time_s), gpu.uncertainty_j, float),
        "simulated": np.full(len(time_s), result.simulated),
        "complete": np.full(len(time_s), gpu.complete and not only_total_incomplete),
        "format": np.full(len(time_s), FORMAT, object),
    }
    return {name: columns[name] for name in COLUMNS}


def read(text: TextFile) -> Result | None:
    """Return the result in a CSV export, or None if the file is not one."""
    if (table := find_named_table(text, ["corrected_w"])) is None:
        return None
    gpus = _columns_by_gpu(_checked_columns(table, text), text.name)
    duration_s = max((float(gpu["time_s"][-1]) for gpu in gpus), default=0.0)
    if duration_s <= 0:
        raise GpuEnergyError(f"{text.name} is a gpuenergy export with no readings.")
    result = _result(gpus, duration_s)
    if not result.complete:
        text.notices.append(ExportWarning.EXPORT_GAP())
    if 2 * sum(len(gpu["time_s"]) for gpu in gpus) < len(table.rows):
        text.notices.append(ExportWarning.EXPORT_ROUNDED())
    if "\ufffd" in "".join(table.column("label")):
        text.notices.append(ExportWarning.EXPORT_GARBLED())
    if result.share_group:
        text.notices += from_stored([_SHARE_ESTIMATE], ["share_estimate"])
    result = replace(result, notices=text.notices)
    if not (attempts := _attempts(gpus, result)):
        return result
    by_label = Combination(attempts, keep_readings=False).by_label
    return replace(result, attempts=attempts, by_label=by_label)


def _checked_columns(table: NamedTable, text: TextFile) -> Columns:
    """Return the columns of all GPUs. Refuse a file that is not one measurement's export."""
    if lacking := [name for name in ("time_s", "gpu_uuid", "simulated") if name not in table.names]:
        raise GpuEnergyError(f"{text.name} is a gpuenergy export that lacks {lacking[0]}.")
    flags = [name for name in _FLAGS if name in table.names]
    last_words = [cell.lower() for name in flags for cell in table.column(name)[-1:]]
    if not all(word and word in _TRUTH for word in last_words):
        text.notices.append(ExportWarning.EXPORT_CUT())
        table.rows.popitem()
    texts = (name for name in COLUMNS if name not in (*_NUMERIC, *_FLAGS))
    columns: Columns = {name: np.array(table.column(name), object) for name in texts}
    for name in flags:
        if unknown := [cell for cell in table.column(name) if cell.lower() not in _TRUTH]:
            raise GpuEnergyError(
                f"{text.name} has {unknown[0][:40]!r} for {name}. Replace it with true or false."
            )
        columns[name] = np.array([_TRUTH[cell.lower()] for cell in table.column(name)])
    # The last row may be cut short in the middle of its format or its id.
    if other := [name for name in set(columns["format"]) if not FORMAT.startswith(name)]:
        raise GpuEnergyError(
            f"{text.name} has format {other[0]!r}, and this gpuenergy reads {FORMAT}."
        )
    if len(set(columns["id"][:-1]) - {""}) > 1:
        raise GpuEnergyError(
            f"{text.name} joins the exports of several measurements: the id differs between rows. "
            "Add them up with `gpuenergy total`."
        )
    values = table.numbers(_NUMERIC, {})
    columns |= zip(_NUMERIC, np.where(np.isinf(values), np.nan, values), strict=True)
    for name in ("time_s", "corrected_w"):
        for cell in compress(table.column(name), ~(columns[name] >= 0)):
            if cell or name == "time_s":
                raise GpuEnergyError(
                    f"{text.name} has {cell[:40]!r} for {name}: not a number from 0."
                )
    return columns


def _columns_by_gpu(columns: Columns, name: str) -> list[Columns]:
    gpus = []
    for uuid in dict.fromkeys(columns["gpu_uuid"]):
        rows = np.flatnonzero(columns["gpu_uuid"] == uuid)
        time_s, uncertainty_j = columns["time_s"], columns["uncertainty_j"][rows]
        if len(np.unique(uncertainty_j[uncertainty_j >= 0])) > 1:
            raise GpuEnergyError(
                f"{name} joins the exports of several measurements: one GPU's uncertainty_j "
                "differs between rows. Analyze them one at a time."
            )
        # Rounding gives several rows one time. The latest of them holds until the next time.
        latest_first = rows if time_s[rows[0]] > time_s[rows[-1]] else rows[::-1]
        rows = latest_first[np.unique(time_s[latest_first], return_index=True)[1]]
        gpus.append({title: column[rows] for title, column in columns.items()})
    return gpus


def _result(gpus: list[Columns], duration_s: float) -> Result:
    first = gpus[0]
    layout = PhaseLayout(duration_s, Spans.of(_phases(first)))
    started_unix_s = float(first["started_unix_s"][0])
    return replace(
        add_gpus([_summary(gpu, layout) for gpu in gpus], layout),
        id=unguard(first["id"][0]) or None,
        share_group=unguard(first["share_group"][0]) or None,
        host=unguard(first["host"][0]) or None,
        started_unix_s=started_unix_s if started_unix_s > 0 else None,
        simulated=any(gpu["simulated"].any() for gpu in gpus),
        origin="log",
    )


def _summary(columns: Columns, layout: PhaseLayout) -> GpuSummary:
    source, uncertainty_j = columns["source"][0], float(columns["uncertainty_j"][0])
    gpu = GpuResult(
        uuid=unguard(columns["gpu_uuid"][0]),
        name=unguard(columns["gpu_name"][0]) or "Unknown GPU",
        source=source if source in (*get_args(Source), "counter") else None,
        uncertainty_j=None if np.isnan(uncertainty_j) else uncertainty_j,
        series=Series(**{name: columns[name] for name in SERIES_COLUMNS}),
    )
    figures = summarise_series(with_profile(gpu), layout.windows_s).figures
    if "complete" in columns:
        # In a sum, a GPU has neither power nor a phase while only other GPUs were measured.
        phases_w = columns["corrected_w"][:-1][columns["phase"][:-1] != ""]
        has_power = figures["complete"][0] or (len(phases_w) and np.isfinite(phases_w).all())
        figures["complete"][0] = has_power and columns["complete"].all()
    return GpuSummary(replace(gpu, **first_row(figures)), figures)


def _phases(gpu: Columns) -> list[Span]:
    """Return a phase for each run of rows with the same phase number."""
    time_s, phase = gpu["time_s"].tolist(), gpu["phase"]
    changes = (np.flatnonzero(phase[1:] != phase[:-1]) + 1).tolist()
    return [
        Span(unguard(gpu["label"][first]), time_s[first], time_s[stop])
        for first, stop in pairwise([0, *changes, len(time_s) - 1])
        if phase[first] and stop > first
    ]


def _attempts(gpus: list[Columns], whole: Result) -> list[Result]:
    """Return the attempts in the export of a sum. The GPUs of one have equal times and labels."""
    groups = defaultdict(list)
    for start_s, piece in (found for gpu in gpus for found in _measured_periods(gpu)):
        labels = tuple(phase.label for phase in _phases(piece))
        groups[start_s, float(piece["time_s"][-1]), labels].append(piece)
    if len(groups) < 2:
        return []
    attempts = [
        _result(pieces, duration_s) for (_, duration_s, _), pieces in sorted(groups.items())
    ]
    return [
        replace(attempt, id=whole.id and f"{whole.id}:{number}", notices=whole.notices)
        for number, attempt in enumerate(attempts)
    ]


def _measured_periods(gpu: Columns) -> Iterator[tuple[float, Columns]]:
    """Split a GPU's rows at each wait. Yield each period's start, and rows that count from it."""
    time_s, in_phase = gpu["time_s"], gpu["phase"] != ""
    measured = in_phase | np.isfinite(gpu["corrected_w"]) | ~in_phase.any()
    waits = abs(np.diff(np.nan_to_num(gpu["started_unix_s"]))) > _LEAST_WAIT_S
    changes = np.flatnonzero(waits | np.diff(measured)) + 1
    for first, last in pairwise([0, *changes, len(time_s) - 1]):
        if measured[first] and last > first:
            piece = {name: column[first : last + 1] for name, column in gpu.items()}
            start_s = float(time_s[first])
            share = (time_s[last] - start_s) / (np.diff(time_s) @ measured[:-1])
            piece["time_s"] = piece["time_s"] - start_s
            piece["started_unix_s"] = piece["started_unix_s"] + start_s
            piece["uncertainty_j"] = piece["uncertainty_j"] * share
            yield start_s, piece
