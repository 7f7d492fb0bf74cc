"""`load`: recognising and opening whatever gpuenergy saved, and the power logs of other tools."""

import os
import re
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import msgspec

from .cost import Priced, priced
from .devices.protocol import Source
from .devices.selection import GpuChoice
from .errors import GpuEnergyError
from .formats import measurement_json, run_log_reader, series_csv
from .formats.logs import program_output, records
from .formats.logs.inputs import LoadOptions, LogRows
from .formats.logs.log_result import log_result
from .formats.requests_file import add_requests
from .formats.selection import read_windows, with_gpus, with_windows
from .formats.text_file import Progress, TextFile, open_text
from .measurement import Measurement
from .profiler.profile_comparison import ProfileComparison
from .profiler.profile_report import Profile
from .results.result import Result
from .studies.comparison import Comparison
from .studies.repeat_report import Repeated
from .studies.session import SessionReport
from .studies.study import VERSION
from .studies.sweep import Sweep
from .studies.total import Total
from .system.input_limits import within_nesting_limit
from .system.stored import check_version

PathLike = str | os.PathLike[str]
AnyStudy = Repeated | Comparison | Sweep | SessionReport | Total | Profile | ProfileComparison

_STUDY_TYPES: dict[str, type[AnyStudy]] = {kind._FORMAT: kind for kind in get_args(AnyStudy)}
_STUDY_TABLE = re.compile(r"(?m)gpuenergy-(repeat|comparison|sweep|total|session)-[0-9]\W*$")
_FOR_LOGS_ONLY = [
    field.name for field in fields(LoadOptions) if field.name not in ("windows", "gpus")
]


class _Header(msgspec.Struct):
    format: str = ""
    version: Any = 0


def load(
    path: PathLike,
    *,
    gpu_name: str | None = None,
    source: Source | None = None,
    windows: PathLike | Iterable[tuple[float, float] | tuple[float, float, str]] = (),
    gpus: GpuChoice = None,
    columns: str | None = None,
    gpu_count: int | None = None,
    interval_s: float | None = None,
    duration_s: float | None = None,
    profile: PathLike | None = None,
    requests: PathLike | None = None,
) -> Any:
    """Open what `save` wrote, or correct a power log as `gpuenergy analyze` does.

    A power log or a run log gives a `Measurement`. A saved result comes back as what it was.

    gpu_name: the card, such as "A100", if the log does not name it.
    source: which of the card's power readings to use: "buffer", "instant" or "average".
    windows: phases, as a CSV file or as (start_s, end_s) or (start_s, end_s, label).
    gpus: which of a log's GPUs to count, by its own indices or UUIDs.
    columns: names for all the columns, as in "time_ms,power_w", or for some, as in "9=power_w".
    gpu_count: how many GPUs take turns in a log that does not tell them apart.
    interval_s, duration_s: for a log with no times, the time between readings, or first to last.
    profile: "k20power", or a profile file.
    requests: a CSV file with start_s, first_token_s, end_s, input_tokens and output_tokens, or the
        detailed results of `vllm bench serve`. The result's `requests` gives each one's energy.
    """
    options = LoadOptions(
        gpu_name=gpu_name,
        source=source,
        windows=windows,
        gpus=gpus,
        columns=columns,
        gpu_count=gpu_count,
        interval_s=interval_s,
        duration_s=duration_s,
        profile=profile,
    )
    return open_file(Path(path), options, requests=requests)


def open_file(
    path: Path,
    options: LoadOptions,
    progress: Progress | None = None,
    requests: PathLike | None = None,
) -> Measurement | AnyStudy:
    """Do what `load` does, and report the progress."""
    found = read_file(path, options, progress)
    found = priced(found) if isinstance(found, Priced) else found
    if isinstance(found, Result):
        return Measurement(found if requests is None else add_requests(found, Path(requests)))
    if requests is not None or options != LoadOptions():
        raise GpuEnergyError(f"{path} holds several measurements, so it takes no options.")
    return found


def read_file(
    path: Path, options: LoadOptions, progress: Progress | None = None
) -> Result | AnyStudy:
    """Return what a file holds. The format is found from the content."""
    windows = read_windows(options.windows)
    with open_text(path, progress) as text:
        found = _read(text, options)
    if isinstance(found, LogRows):
        return log_result(found, options, windows)
    if not isinstance(found, Result):
        return found
    if given := [name for name in _FOR_LOGS_ONLY if getattr(options, name)]:
        flag = "--" + given[0].removesuffix("_s").replace("_", "-")
        raise GpuEnergyError(
            f"{path} was saved by gpuenergy and is corrected already. Leave out {flag}."
        )
    return with_windows(with_gpus(found, options.gpus, str(path)), windows, str(path))


def _read(text: TextFile, options: LoadOptions) -> Result | AnyStudy | LogRows:
    if logged := run_log_reader.read(text):
        return logged
    if re.search(r'"format"\s*:\s*"gpuenergy-', text.start[:200]):
        return _decode(text.whole(), text.name)
    # A program's own output may begin with anything, a brace included.
    if rows := program_output.read_tagged_lines(text) or records.read(text, options):
        return rows
    # This is our own JSON with sorted keys, unless it only describes the table that follows.
    has_preamble = re.match(r'\{(?!.*"format").*\}\n+[^\s{]', text.start[:10_000])
    if text.start.lstrip().startswith("{") and not has_preamble:
        return _decode(text.whole(), text.name)
    if study := _STUDY_TABLE.search(text.start):
        raise GpuEnergyError(
            f"{text.name} is the table of a {study[1]}, with no readings. Open its .json instead."
        )
    return series_csv.read(text) or program_output.read_table_or_screens(text, options)


def _decode(content: str, name: str) -> Result | AnyStudy:
    """Return the measurement or the study in saved JSON."""
    try:
        header = msgspec.json.decode(within_nesting_limit(content), type=_Header)
        if kind := _STUDY_TYPES.get(header.format):
            check_version(name, header.version, VERSION)
            return msgspec.json.decode(content, type=kind, dec_hook=_decode_measurement)
        if header.format != measurement_json.FORMAT:
            raise GpuEnergyError(
                f'{name} is not a saved measurement or study: its "format" is '
                f"{header.format[:60]!r}."
            )
        check_version(name, header.version, measurement_json.VERSION)
        return measurement_json.result_from(msgspec.json.decode(content))
    except msgspec.DecodeError as error:
        raise GpuEnergyError(
            f"{name} is not a valid saved measurement or study: {error}."
        ) from None


def _decode_measurement(_type: object, value: object) -> Measurement:
    return Measurement(measurement_json.result_from(value))
