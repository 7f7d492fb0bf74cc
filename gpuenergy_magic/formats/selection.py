"""The windows and GPUs that a user selects from a file, and applying them to a finished result."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..arrays import Floats
from ..devices.selection import GpuChoice, parse_choice
from ..errors import GpuEnergyError
from ..estimate.step_fit import FitOptions
from ..notices import WarningCode
from ..results.combine import Combination
from ..results.counts import with_label_counts
from ..results.gpu_summary import GpuSummary, figures_of, summarise_gpu, summarise_series
from ..results.overlaps import SAME_MOMENT_S
from ..results.parts import CombinedPart, parts_of
from ..results.phases import MOST_DETAILED, PhaseLayout, Spans, spans_of
from ..results.result import SAME_TIME_S, GpuResult, Result
from ..results.summary import add_gpus
from ..results.trace import Span
from ..results.usage import ADDING, Usage
from ..sensors.profile_store import choose_profile
from .cells import TIME_UNITS, read_named_table
from .text_file import open_text

Windows = str | os.PathLike[str] | Iterable[tuple[float, float] | tuple[float, float, str]]
_EDGES = ("start_s", "end_s")
_ROUNDING_S = 1e-3


class SelectionWarning(WarningCode):
    WORK_OF_MORE_GPUS = (
        "The work was counted over {count} GPUs. The energy for each unit is right only if the "
        "chosen ones did all of it."
    )


def read_windows(windows: Windows) -> list[Span]:
    """Return the windows in a CSV file, or in a list of (start_s, end_s) with optional labels."""
    if isinstance(windows, str | os.PathLike):
        return _windows_in_file(Path(windows))
    spans = []
    for number, row in enumerate(windows if isinstance(windows, Iterable) else [windows], 1):
        try:
            start_s, end_s, *label = row
            name = str(*label).encode(errors="backslashreplace").decode()
            window = Span(name, float(start_s), float(end_s))
        except (TypeError, ValueError):
            raise GpuEnergyError(
                f"Window {number} is {row!r}, and not (start_s, end_s) or (start_s, end_s, label)."
            ) from None
        spans.append(_checked(window, f"Window {number}"))
    return spans


def _windows_in_file(path: Path) -> list[Span]:
    with open_text(path, errors="strict") as text:
        table = read_named_table(text, _EDGES, "windows")
    windows = map(Span, table.column("label"), *table.numbers(_EDGES, TIME_UNITS).tolist())
    rows = zip(windows, table.rows, *map(table.column, _EDGES), strict=True)
    return [
        _checked(window, f"{path}, line {line} ({start[:30]!r} to {end[:30]!r})")
        for window, line, start, end in rows
    ]


def _checked(window: Span, where: str) -> Span:
    if not (math.isfinite(window.start_s) and math.isfinite(window.end_s)):
        raise GpuEnergyError(f"{where}: start_s and end_s must be numbers of seconds.")
    if window.end_s <= window.start_s:
        raise GpuEnergyError(
            f"{where}: end_s ({window.end_s:g}) is not after start_s ({window.start_s:g})."
        )
    return window


def fit_windows(windows: list[Span], duration_s: float, name: str) -> Spans:
    """Refuse a window outside the log, and trim one that passes its end by a rounding error."""
    for number, (label, start_s, end_s) in enumerate(windows, 1):
        if start_s < -_ROUNDING_S or end_s > duration_s + _ROUNDING_S or start_s >= duration_s:
            raise GpuEnergyError(
                f"Window {number}{f' ({label})' if label else ''}, from {start_s:.10g} to "
                f"{end_s:.10g} s, lies outside {name}, which runs from 0 to {duration_s:.10g} s. "
                "Windows count in seconds from the first sample."
            )
    return Spans.of(
        [Span(w.label, max(w.start_s, 0.0), min(max(w.end_s, 0), duration_s)) for w in windows]
    )


def chosen_places(
    choice: GpuChoice, gpus: list[tuple[str | None, str | None]], name: str
) -> list[int]:
    """Return the places of the chosen GPUs in `gpus`, which has each GPU's index and UUID."""
    named = [(index or str(place), uuid or "") for place, (index, uuid) in enumerate(gpus)]
    places: set[int] = set()
    for entry in parse_choice(choice) or ["all"]:
        found = [
            place
            for place, (index, uuid) in enumerate(named)
            if str(entry) in ("all", index) or uuid.lower().startswith(str(entry).lower())
        ]
        if entry != "all" and len(found) != 1:
            listing = ", ".join(f"{index} {uuid}".strip() for index, uuid in named)
            raise GpuEnergyError(f"--gpus {entry} is not one of the GPUs in {name}: {listing}.")
        places.update(found)
    return sorted(places)


def with_gpus(result: Result, choice: GpuChoice, name: str) -> Result:
    """Return the result with only the chosen GPUs. Their figures stay as they were saved."""
    indices = [None if gpu.nvml_index is None else str(gpu.nvml_index) for gpu in result.gpus]
    if None in indices or len(set(indices)) < len(indices):  # as with several hosts
        indices = [None] * len(indices)
    uuids = [gpu.uuid for gpu in result.gpus]
    places = chosen_places(choice, list(zip(indices, uuids, strict=True)), name)
    if len(places) == len(uuids):
        return result
    chosen = {uuids[place] for place in places}
    parts = [part for one in result.attempts or [result] if (part := _only(one, chosen))]
    coverage = f"Counted {len(places)} of the file's {len(uuids)} GPUs, as chosen."
    return replace(joined(parts) if result.attempts else parts[0], coverage=coverage)


def _only(result: Result, uuids: set[str]) -> Result | None:
    """Return one measurement's figures for some GPUs, or None if it has none of them."""
    gpus, spans = [gpu for gpu in result.gpus if gpu.uuid in uuids], spans_of(result.phases)
    if len(gpus) in (0, len(result.gpus)):
        return result if gpus else None
    layout = _layout(gpus, result.duration_s, spans)
    if layout.loops or len(spans) > MOST_DETAILED:
        fresh = add_gpus([_recomputed(gpu, layout.windows_s) for gpu in gpus], layout)
    else:
        fresh = add_gpus([_as_saved(gpu, result) for gpu in gpus], layout)
    counts = ((label, one.counts) for label, one in result.by_label.items())
    warning = SelectionWarning.WORK_OF_MORE_GPUS(count=len(result.gpus))
    return replace(
        result,
        **{name: getattr(fresh, name) for name in (*ADDING, "phases", "gpus")},
        by_label=with_label_counts(fresh.by_label, counts, next(iter(result.counts), None)),
        notices=[*result.notices, warning] if result.counts else result.notices,
        active=None,
    )


def with_windows(result: Result, windows: list[Span], name: str) -> Result:
    """Return the result with any `windows` as its phases. The whole's figures stay as they are."""
    if not windows:
        return result
    result = _with_phases(result, fit_windows(windows, result.duration_s, name))
    # Totals and exports are made from the attempts, so each gets its part of the windows.
    attempts = []
    for part in parts_of(result.attempts, keep_readings=True)[0]:
        own = [
            Span(label, max(start_s - part.offset_s, 0.0), min(end_s, part.end_s) - part.offset_s)
            for label, start_s, end_s in windows
            if min(end_s, part.end_s) - max(start_s, part.offset_s) > SAME_TIME_S
        ]
        attempts.append(_with_phases(part.result, fit_windows(own, part.result.duration_s, name)))
    return replace(result, attempts=attempts)


def _with_phases(result: Result, spans: Spans) -> Result:
    layout = _layout(result.gpus, result.duration_s, spans)
    fresh = add_gpus([_recomputed(gpu, layout.windows_s) for gpu in result.gpus], layout)
    notices = [one for one in fresh.notices if one.code not in result.warning_codes]
    return replace(
        result, phases=fresh.phases, by_label=fresh.by_label, notices=result.notices + notices
    )


def joined(attempts: list[Result]) -> Result:
    """Return the sum of some attempts, with their labels as its phases."""
    combination = Combination(attempts)
    result = combination.result()
    if len(attempts) < 2 or not result.by_label:
        return result
    spans = fit_windows(spans_in_sum(combination.parts), result.duration_s, "the sum")
    return replace(result, phases=_with_phases(result, spans).phases)


def spans_in_sum(parts: Iterable[CombinedPart]) -> list[Span]:
    """Return the labels along the parts' shared clock. Where parts overlap, the earlier wins."""
    spans: list[Span] = []
    for part in parts:
        own = spans_of(part.result.phases) or [Span("", 0.0, part.result.duration_s)]
        for label, start_s, end_s in own:
            start_s, end_s = part.offset_s + start_s, part.offset_s + end_s
            last = spans[-1] if spans else Span("", 0.0, 0.0)
            if end_s <= last.end_s:
                continue
            if spans and label == last.label and start_s < last.end_s - SAME_MOMENT_S:
                spans[-1] = last._replace(end_s=end_s)
            else:
                spans.append(Span(label, max(start_s, last.end_s), end_s))
    return spans


def _layout(gpus: list[GpuResult], duration_s: float, spans: Spans) -> PhaseLayout:
    profiles = [gpu.profile for gpu in gpus] if all(gpu.trace for gpu in gpus) else []
    return PhaseLayout(duration_s, spans, profiles)


def _as_saved(gpu: GpuResult, result: Result) -> GpuSummary:
    """Return a GPU's saved figures for the whole measurement and for each phase."""
    phases = [
        next((one for one in phase.gpus if one.uuid == gpu.uuid), Usage())
        for phase in result.phases
    ]
    return GpuSummary(gpu, figures_of([gpu, *phases]))


def _recomputed(gpu: GpuResult, windows_s: Floats) -> GpuSummary:
    """Return a GPU's saved figures for the whole measurement, and new figures for each phase."""
    if gpu.trace is None:
        new = summarise_series(with_profile(gpu), windows_s).figures
    else:
        new = summarise_gpu(gpu.trace, windows_s, FitOptions()).figures
    new["peak_power_w"] = np.minimum(new["peak_power_w"], gpu.peak_power_w or np.inf)
    saved = figures_of([gpu])
    return GpuSummary(gpu, {name: np.append(saved[name], new[name][1:]) for name in saved})


def with_profile(gpu: GpuResult) -> GpuResult:
    """Return the GPU with a sensor profile: its own, or else the usual one for its name."""
    source = gpu.source if gpu.source not in (None, "counter") else "average"
    return replace(gpu, profile=gpu.profile or choose_profile(gpu.name, source, None))
