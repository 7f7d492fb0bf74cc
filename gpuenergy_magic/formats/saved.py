"""A saved measurement: versioned JSON, with the names and nesting of `Result`."""

from dataclasses import dataclass, fields
from typing import Any

import msgspec
import numpy as np

from ..engine.errors import GpuEnergyError
from ..engine.result import Result

FORMAT, VERSION = "gpuenergy-measurement", 1


@dataclass
class _Header:
    format: str = ""
    version: int = 0


def encode(result: Result) -> bytes:
    document = {field.name: getattr(result, field.name) for field in fields(result)}
    return encode_value({"format": FORMAT, "version": VERSION, **document})


def encode_value(value: object) -> bytes:
    """Any nesting of results as JSON. NaN in a series becomes null."""
    return msgspec.json.encode(value, enc_hook=_plain)


def decode(text: str | bytes, name: str) -> Result:
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise GpuEnergyError(
                f'{name} is not a saved measurement: its "format" is {header.format[:60]!r}, and '
                f"not {FORMAT!r}."
            )
        if header.version != VERSION:
            raise GpuEnergyError(
                f"{name} has format version {header.version}, and this gpuenergy reads version "
                f"{VERSION}. Update gpuenergy."
            )
        return msgspec.json.decode(text, type=Result, dec_hook=decode_array)
    except msgspec.DecodeError as error:
        raise GpuEnergyError(f"{name} is not a valid saved measurement: {error}.") from None


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.round(7).tolist()
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(f"{type(value).__name__} cannot be saved")


def decode_array(_type: Any, value: object) -> object:
    array = np.array(value, dtype=float)
    if array.ndim != 1:
        raise ValueError("Expected a list of numbers")
    return array
