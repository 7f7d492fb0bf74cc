"""A saved measurement: versioned JSON, with the names and nesting of `Result`."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Literal

import msgspec
import numpy as np

from ..arrays import Floats
from ..devices.protocol import Source
from ..estimate.correction import Channel
from ..estimate.status_log import Idle
from ..notices import from_stored, to_stored
from ..results.gpu_summary import rows_of
from ..results.phase_figures import by_label_of_phases
from ..results.phases import MOST_DETAILED, figures_in_pieces, spans_of
from ..results.result import GpuResult, Phase, Result
from ..results.trace import Trace
from ..sensors.evidence import CounterEvidence
from ..sensors.profile import SensorProfile
from ..system.stored import as_stored


class _Power(msgspec.Struct):
    time_s: Floats
    power_w: Floats
    peak_w: Floats
    area_j: Floats
    logged_j: Floats
    missing_s: Floats
    sampling_j2: Floats
    number: Floats
    gap_s: float
    jitter_s: float


class _Channel(msgspec.Struct):
    source: Source
    profile: SensorProfile
    power: _Power
    candidates: Sequence[SensorProfile] = msgspec.field(default=(), name="rivals")
    counter_evidence: CounterEvidence = CounterEvidence()
    period_s: float | None = None


class _Status(msgspec.Struct):
    time_s: Floats
    values: Floats


class _Counter(msgspec.Struct):
    time_s: Floats
    energy_j: Floats
    epoch: Floats


class _Limit(msgspec.Struct):
    requested_w: float | None
    enforced_w: float | None
    default_w: float | None
    allowed_min_w: float | None
    allowed_max_w: float | None
    managed: bool | None


class _SetAside(msgspec.Struct):
    quantity: str
    count: int
    example: float
    first_s: float
    last_s: float


class StoredTrace(msgspec.Struct, kw_only=True):
    """A `Trace` as it is saved. `system/stored.py` says how to rename a field."""

    version: Literal[1, 2] = 2
    """In version 1, a status has no column for the memory's power."""
    uuid: str
    name: str
    nvml_index: int | None = None
    channels: list[_Channel] = []
    status: _Status
    counter: _Counter
    limits: list[tuple[float, _Limit]] = []
    losses: list[tuple[float, str]] = []
    stand_ins: list[tuple[float, float]] = []
    set_aside: list[_SetAside] = []
    other_edges: list[tuple[float, bool]] = []
    shared: bool = False
    earlier_idle: Idle | None = None

    @classmethod
    def of(cls, trace: Trace) -> "StoredTrace":
        return as_stored(
            trace,
            cls,
            version=2,
            channels=list(map(_stored_channel, trace.channels)),
            status=as_stored(trace.status, _Status),
            counter=as_stored(trace.counter, _Counter),
            limits=[(time_s, as_stored(state, _Limit)) for time_s, state in trace.limits],
            set_aside=[as_stored(one, _SetAside) for one in trace.set_aside],
        )

    def trace(self) -> Trace:
        return msgspec.convert(self, Trace, from_attributes=True)


def _stored_channel(channel: Channel) -> _Channel:
    return as_stored(channel, _Channel, power=as_stored(channel.power, _Power))


FORMAT, VERSION = "gpuenergy-measurement", 1


class _GpuExtras(msgspec.Struct):
    trace: StoredTrace | None = None


class _Extras(msgspec.Struct):
    """What a file holds in another form than `Result` does."""

    gpus: list[_GpuExtras] = []
    warnings: list[str] = []
    warning_codes: list[str] = []
    origin: str | None = None
    attempts: list[Any] = []


def encode(result: Result) -> bytes:
    return encode_value({"format": FORMAT, "version": VERSION, **document_of(result)})


def document_of(result: Result) -> dict[str, object]:
    """Return a result's fields as they are saved."""
    document = _fields_of(result)
    document["gpus"] = [
        _fields_of(gpu) | {"trace": gpu.trace and StoredTrace.of(gpu.trace)} for gpu in result.gpus
    ]
    warnings = to_stored(document.pop("notices"))
    if len(result.phases) > MOST_DETAILED:
        document["phases"] = _brief_phases(result.phases)
    else:
        document["phases"] = list(result.phases)
    return {**document, **warnings, "attempts": list(map(document_of, result.attempts))}


def _fields_of(part: Result | GpuResult) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in fields(part)}


def _brief_phases(phases: Sequence[Phase]) -> msgspec.Raw:
    """Return JSON for very many phases, each with only its label, times, energy and interval."""
    spans, text = spans_of(phases), bytearray(b"[")
    for places, figures in figures_in_pieces(phases):
        columns = {name: figures[name] for name in ("energy_j", "uncertainty_j", "complete")}
        columns["start_s"], columns["end_s"] = spans.windows_s[places].T
        rows = rows_of({name: values.round(6) for name, values in columns.items()})
        for row, number in zip(rows, spans.numbers[places].tolist(), strict=True):
            row["label"] = spans.labels[number]
        text += msgspec.json.encode(rows)[1:-1] + b","
    text[-1:] = b"]"
    return msgspec.Raw(text)


def result_from(document: Any) -> Result:
    """Return the result in parsed JSON from `document_of`, or raise `msgspec.ValidationError`."""
    extras = msgspec.convert(document, _Extras, dec_hook=_array)
    gpus = [
        gpu | {"trace": extra.trace and extra.trace.trace()}
        for gpu, extra in zip(document.get("gpus", ()), extras.gpus, strict=True)
    ]
    result = msgspec.convert(document | {"gpus": gpus, "attempts": []}, Result, dec_hook=_array)
    for part in (result, *result.gpus, *result.phases, *result.by_label.values()):
        for name in ("energy_j", "uncertainty_j", "uncorrected_energy_j", "mean_power_w"):
            if (getattr(part, name, None) or 0) < 0:
                raise msgspec.ValidationError(f"{name} is {getattr(part, name)}, which is negative")
    result = replace(result, notices=from_stored(extras.warnings, extras.warning_codes))
    result = replace(result, attempts=list(map(result_from, extras.attempts)))
    result = replace(result, by_label=result.by_label or by_label_of_phases(result))
    return result if extras.origin else _from_first_release(result)


def _from_first_release(result: Result) -> Result:
    """Fill in the fields that release 0.1.0 did not save, from those that it did."""
    gpus = [
        replace(gpu, profile=replace(gpu.profile, cautious=True))
        if gpu.profile and gpu.profile.name.startswith("Cautious")
        else gpu
        for gpu in result.gpus
    ]
    # In that release, only a live measurement had both a host and a start.
    return replace(result, gpus=gpus, origin="live" if result.host and result.started_at else "log")


def encode_value(value: object) -> bytes:
    """Return JSON for a value that may hold results and arrays. NaN in a series becomes null."""
    return msgspec.json.encode(value, enc_hook=_plain)


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.round(7).tolist()
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(f"{type(value).__name__} cannot be saved")


def _array(_type: Any, value: object) -> object:
    array = np.array(value, dtype=float)
    if array.ndim not in (1, 2):
        raise ValueError("Expected a list of numbers")
    return array
