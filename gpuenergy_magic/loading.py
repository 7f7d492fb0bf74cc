"""`load`: whatever gpuenergy saved, and the power logs of other tools."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import msgspec

from .cost import Priced, priced
from .devices.protocol import Source
from .devices.selection import GpuChoice
from .errors import GpuEnergyError
from .formats import measurement_json, result_reader
from .formats.requests_file import add_requests
from .formats.text_file import Progress
from .measurement import Measurement
from .profiler.profile_comparison import ProfileComparison
from .profiler.profile_report import Profile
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
_STUDY_FORMAT = re.compile(f'"format"\\s*:\\s*"({"|".join(_STUDY_TYPES)})"'.encode())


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
    options = result_reader.LoadOptions(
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
    options: result_reader.LoadOptions,
    progress: Progress | None = None,
    requests: PathLike | None = None,
) -> Measurement | AnyStudy:
    if not is_study(path):
        result = priced(result_reader.load(path, options, progress))
        return Measurement(result if requests is None else add_requests(result, Path(requests)))
    if requests is not None or options != result_reader.LoadOptions():
        raise GpuEnergyError(f"{path} holds several measurements, so it takes no options.")
    study = load_study(path)
    return priced(study) if isinstance(study, Priced) else study


def is_study(path: Path) -> bool:
    """Return whether a file is a saved study. If it cannot be read, the other readers say why."""
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            start = file.read(4096)
            is_object = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
            if not is_object or measurement_json.FORMAT.encode() in start:
                return False
            # "format" comes first, unless some tool has sorted the keys.
            return bool(_STUDY_FORMAT.search(start) or _STUDY_FORMAT.search(start + file.read()))
    except OSError:
        return False


def load_study(path: Path) -> AnyStudy:
    try:
        text = within_nesting_limit(path.read_text(encoding="utf-8-sig"))
        document = msgspec.json.decode(text, type=dict[str, Any])
        kind = _STUDY_TYPES.get(str(document.get("format")))
        if kind is None:
            raise GpuEnergyError(f'{path} is not a saved study: "format" is not one of ours.')
        check_version(path, document.get("version"), VERSION)
        return msgspec.convert(document, kind, dec_hook=_decode_measurement)
    except OSError as error:
        raise GpuEnergyError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise GpuEnergyError(f"{path} is not a valid saved study: {error}.") from None


def _decode_measurement(_type: object, value: object) -> Measurement:
    return Measurement(measurement_json.result_from(value))
