"""Saving a result in the format that a file's suffix names."""

import os
import secrets
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import GpuEnergyError

if TYPE_CHECKING:
    from ..analysis.result import Result

SUFFIXES = (".json", ".csv", ".html", ".svg")


def _encode(result: "Result", suffix: str) -> bytes:
    # Imported here, so that a command waits for no format but its own, and only at its end.
    if suffix == ".json":
        from . import measurement_json

        return measurement_json.encode(result)
    if suffix == ".csv":
        from . import series_table

        return series_table.encode(result)
    from ..render import report
    from ..render.renderers import svg

    return (report.page(result) if suffix == ".html" else svg.plot(result)).encode()


def save(result: "Result", path: Path) -> None:
    check_target(path)
    try:
        content = _encode(result, path.suffix.lower())
    except UnicodeEncodeError as error:
        raise GpuEnergyError(f"Cannot write {path}: {error.object!r} is not valid text.") from None
    write(path, content)


def check_target(path: Path, suffixes: Collection[str] = SUFFIXES) -> None:
    """Refuse now, before the work is done, a file that could not be saved afterwards."""
    if path.suffix.lower() not in suffixes:
        raise GpuEnergyError(
            f"Cannot tell which format to write {path} in. End its name in {', '.join(suffixes)}."
        )
    target = _real(path)
    if os.path.isdir(target):
        problem = "it is a directory"
    elif not os.path.isdir(target.parent):
        problem = f"there is no directory {target.parent}"
    elif os.path.exists(target) and not (target.is_file() and os.access(target, os.W_OK)):
        problem = "it exists and may not be replaced"
    elif not os.access(target.parent, os.W_OK | os.X_OK):
        problem = f"you may not write in {target.parent}"
    else:
        return
    raise GpuEnergyError(f"Cannot write {path}: {problem}.")


def write(path: Path, content: bytes) -> None:
    """Replace a file whole, or leave it as it was."""
    target = _real(path)
    draft = target.with_name(f".gpuenergy-{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise GpuEnergyError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _real(path: Path) -> Path:
    """Saving to a link writes the file that it points to."""
    return Path(os.path.realpath(os.path.expanduser(path)))
