"""Saving a result in the format that a file's suffix names."""

from pathlib import Path

from ..engine.errors import GpuEnergyError
from ..engine.result import Result
from . import saved


def save(result: Result, path: Path) -> None:
    try:
        path.write_bytes(saved.encode(result))
    except OSError as error:
        raise GpuEnergyError(f"Cannot write {path}: {error.strerror}.") from None
