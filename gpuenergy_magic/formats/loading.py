"""Opening any file that holds a measurement or a power log."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engine.result import Result
from ..engine.sensor import Source
from . import saved


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    gpu_name: str | None = None
    source: Source | None = None
    windows: Any = ()


def load(path: Path, options: LoadOptions) -> Result:
    return saved.decode(path.read_bytes(), str(path))
