"""Checking that only root can change a path, before root acts on it."""

import os
import stat
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError


def require_trusted(path: Path, also_uid: int = 0) -> None:
    """Raise unless only root or we can change the path, and each directory and link above it."""
    _check(path.absolute(), on_the_way=False, also_uid=also_uid)


def make_trusted(directory: Path, *, on_the_way: bool = False) -> None:
    """Create a directory if need be, but never inside one that others could swap."""
    if not directory.exists():
        make_trusted(directory.parent, on_the_way=True)
        directory.mkdir(0o755, exist_ok=True)
    _check(directory.absolute(), on_the_way=on_the_way)


def _check(path: Path, *, on_the_way: bool, also_uid: int = 0) -> None:
    if path != path.parent:
        _check(path.parent, on_the_way=True, also_uid=also_uid)
    status = path.lstat()
    if status.st_uid not in (0, os.geteuid(), also_uid):
        raise GpuEnergyError(f"{path} belongs to user {status.st_uid}. Run `chown root {path}`.")
    if stat.S_ISLNK(status.st_mode):
        path.stat()  # a loop of links ends here
        _check(path.parent / os.readlink(path), on_the_way=on_the_way, also_uid=also_uid)
    # In a sticky directory, such as /tmp, nobody can replace what is ours.
    elif status.st_mode & 0o022 and not (on_the_way and status.st_mode & stat.S_ISVTX):
        raise GpuEnergyError(f"Others can write to {path}. Run `chmod go-w {path}`.")
