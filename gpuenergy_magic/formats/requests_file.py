"""A server's requests: reading a table or the results of `vllm bench serve`, and saving a table."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from ..arrays import Floats
from ..errors import GpuEnergyError
from ..report.model import Rows, Value
from ..results.result import Request, Result
from ..results.serving import RequestsWarning, any_open, total_power, with_requests
from ..system.input_limits import within_nesting_limit
from .cells import TIME_UNITS, NamedTable, read_named_table
from .text_file import TextFile, open_text

COLUMNS = ("start_s", "first_token_s", "end_s", "input_tokens", "output_tokens")
_SAVED_COLUMNS = (*COLUMNS, "energy_j", "complete", "simulated")
_NO_VALUE = ("", "nan", "none", "null", "na", "n/a")
_NEGATIVE = re.compile(r"-\d{1,15}(\.\d+)?([eE][-+]?\d\d?)?")
_LEAST_UNIX_S, _MOST_VALUE = 1e9, 1e12
_GRID_S, _MARGIN_S = 0.01, 1.0
_CLEAR_MATCH = 0.9
"""No other place for the requests may match the power this well, against the best place."""


class _VllmResults(msgspec.Struct):
    start_times: list[float]
    """On the client's `perf_counter`, which has no known origin."""
    ttfts: list[float]
    itls: list[list[float]]
    input_lens: list[float]
    output_lens: list[float]


def add_requests(result: Result, path: Path) -> Result:
    """Return the result with the energy of each request in a file."""
    with open_text(path, errors="strict") as text:
        is_vllm = text.start.lstrip().startswith("{")
        named = None if is_vllm else read_named_table(text, COLUMNS, "requests")
        table = _checked_numbers(named, path) if named else _vllm_table(text)
    if is_vllm:
        table[:3] += _best_start_s(result, table, path) - table[0].min()
        aligned = RequestsWarning.REQUESTS_ALIGNED(start_s=table[0].min())
        result = replace(result, notices=[*result.notices, aligned])
    elif table[0].min() > _LEAST_UNIX_S:
        if result.started_unix_s is None or len(result.attempts) > 1:
            raise GpuEnergyError(
                f"{path} has Unix times, but the power readings have no date or join several runs. "
                "Give the requests' times in seconds from the first reading."
            )
        table[:3] -= result.started_unix_s
    if not ((table[0] < result.duration_s) & (table[2] > 0)).any():
        raise GpuEnergyError(
            f"The requests in {path} run from {table[0].min():.10g} to {table[2].max():.10g} s "
            f"after the first power reading, and the readings end at {result.duration_s:.10g} s. "
            "Give seconds from the first reading, or Unix times. A log's stamps that name no time "
            "zone are read in this machine's, which TZ sets."
        )
    result = with_requests(result, table)
    if not (named and (places := _extra_places(named))):
        return result
    requests = [
        replace(request, extra={title: row[place] for title, place in places.items()})
        for request, row in zip(result.requests, named.rows.values(), strict=True)
    ]
    return replace(result, requests=requests)


def request_rows(result: Result) -> Rows:
    """Return the rows of the CSV export: our columns, and then the other columns of the table."""

    def row(request: Request) -> list[Value]:
        figures = (getattr(request, name) for name in _SAVED_COLUMNS[:-1])
        # As text, a negative number would get the quote that guards against formulas.
        extra = (float(c) if _NEGATIVE.fullmatch(c) else c for c in request.extra.values())
        return [*figures, result.simulated, *extra]

    return Rows([*_SAVED_COLUMNS, *result.requests[0].extra], map(row, result.requests))


def _extra_places(named: NamedTable) -> dict[str, int]:
    """Return where the user's own columns are. A title that is taken gets its column's number."""
    places: dict[str, int] = {}
    for place, (title, name) in enumerate(zip(named.titles, named.names, strict=True)):
        if name not in COLUMNS and (title or any(row[place] for row in named.rows.values())):
            while title in ("", *_SAVED_COLUMNS) or title in places:
                title = f"{title or 'column'}_{place + 1}"
            places[title] = place
    return places


def _checked_numbers(named: NamedTable, path: Path) -> Floats:
    """Return an array for each of `COLUMNS`."""
    table, lines = named.numbers(COLUMNS, TIME_UNITS), list(named.rows)
    usable = abs(table) < _MOST_VALUE
    usable[3:] &= table[3:] >= 0
    usable[1] |= [cell.lower() in _NO_VALUE for cell in named.column("first_token_s")]
    if not usable.all():
        row, column = np.argwhere(~usable.T)[0]
        cell, unit = named.column(COLUMNS[column])[row], "seconds" if column < 3 else "tokens"
        raise GpuEnergyError(
            f"{path}, line {lines[row]}: {COLUMNS[column]} is {cell[:40]!r}, and must be a number "
            f"of {unit}."
        )
    if (wrong := (table[1] < table[0]) | (table[2] < np.fmax(table[0], table[1]))).any():
        raise GpuEnergyError(
            f"{path}, line {lines[wrong.argmax()]}: start_s, first_token_s and end_s must be in "
            "that order, on one clock."
        )
    return table


def _vllm_table(text: TextFile) -> Floats:
    try:
        found = msgspec.json.decode(within_nesting_limit(text.whole()), type=_VllmResults)
        lists = found.start_times, found.ttfts, list(map(sum, found.itls))
        table = np.array([*lists, found.input_lens, found.output_lens], dtype=float)
        if not (table[4].any() and ((table >= 0) & (table < _MOST_VALUE)).all()):
            raise ValueError("no request succeeded, or a figure is impossible")
    except (msgspec.DecodeError, ValueError) as error:
        raise GpuEnergyError(
            f"{text.name} is neither CSV nor one run's results from `vllm bench serve "
            f"--save-result --save-detailed`: {error}. Releases before 2026 save no start_times."
        ) from None
    # A request that failed has no output, and may have no start.
    table[3, table[4] == 0] = 0
    table[0] = table[0].clip(min=table[0, table[4] > 0].min())
    table[:3] = np.cumsum(table[:3], axis=0)
    return table


def _best_start_s(result: Result, table: Floats, path: Path) -> float:
    """Return the first request's start at which the busy times match the power best."""
    time_s, power_w = total_power(result)
    power_w = np.nan_to_num(power_w - np.fmin.reduce(power_w))
    step_s = max(_GRID_S, result.duration_s / 2e6)
    start_s, end_s = table[[0, 2]] - table[0].min()
    if end_s.max() < result.duration_s:
        grid_s = np.arange(-_MARGIN_S, result.duration_s + _MARGIN_S, step_s)
        powers_w = np.pad(power_w, 1)[np.searchsorted(time_s, grid_s, "right")]
        busy = any_open(start_s, end_s, grid_s[grid_s < end_s.max() + _MARGIN_S] + step_s / 2)
        spectra = np.fft.rfft(powers_w) * np.fft.rfft(busy - busy.mean(), len(grid_s)).conj()
        matches = np.fft.irfft(spectra, len(grid_s))[: len(grid_s) - len(busy)]
        best = int(matches.argmax())
        others = matches[abs(np.arange(len(matches)) - best) * step_s > _MARGIN_S]
        if others.max(initial=0) < _CLEAR_MATCH * matches[best]:
            return best * step_s
    raise GpuEnergyError(
        f"{path} has no time of day, and its requests match no one place in the power readings. "
        "The readings must cover this run alone, with a few idle seconds before and after."
    )
