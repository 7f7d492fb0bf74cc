"""Replacing a file in one step, locking a file, and finding the user's own directories."""

import math
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

from ..errors import GpuEnergyError

_LOCK_RETRY_S = 0.005
_NO_HOME = Path(os.devnull, "this user has no home directory")


def replace_file(
    path: Path,
    pieces: Iterable[bytes],
    *,
    mode: int | None = None,
    gid: int = -1,
    durable: bool = False,
    dir_fd: int | None = None,
    draft_name: str | None = None,
) -> None:
    """Replace a file in one step, or raise `OSError` and leave it as it was.

    A link at `path` is replaced, not followed, so root can use this in another user's folder.
    A `durable` file also survives a crash of the host. With `dir_fd`, `path` is relative to that
    open folder. The content is first written to a draft beside the file. A lone writer that may be
    killed can give a fixed `draft_name`, so that abandoned drafts do not pile up.
    """
    draft = path.with_name(draft_name or f".gpuenergy-{os.urandom(6).hex()}.tmp")
    create = partial(os.open, mode=0o666 if mode is None else mode, dir_fd=dir_fd)
    if draft_name:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=dir_fd)
    try:
        with open(draft, "xb", opener=create) as file:
            if gid != -1:
                os.fchown(file.fileno(), -1, gid)
            if mode is not None and hasattr(os, "fchmod"):  # Windows has none
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), mode)
            file.writelines(pieces)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=dir_fd)
        raise


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Save a file that a user named, whole or not at all. It keeps its permissions and links."""
    target, mode = real_path(path), None
    with suppress(OSError):
        mode = stat.S_IMODE(target.stat().st_mode)
    try:
        replace_file(target, pieces, mode=mode, durable=True)
    except OSError as error:
        raise GpuEnergyError(f"Cannot write {path}: {error.strerror}.") from None


def real_path(path: Path) -> Path:
    """Return the file that saving would write: `~` is expanded, and links are followed."""
    try:
        return Path(os.path.realpath(os.path.expanduser(path)))
    except FileNotFoundError:
        raise GpuEnergyError(f"Cannot write {path}: the current directory was removed.") from None


def lock(descriptor: int, *, shared: bool = False, timeout_s: float = math.inf) -> None:
    """Lock an open file or directory until it is closed, or until its holder dies.

    It raises `TimeoutError` if someone else keeps the lock for longer than `timeout_s`, and another
    `OSError` if the file system has no locks.
    """
    import fcntl  # not at the top, since this module must load on Windows

    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    deadline_s = time.monotonic() + timeout_s
    while True:
        try:
            return fcntl.flock(descriptor, kind if timeout_s == math.inf else kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline_s:
                raise TimeoutError("Another process holds the lock.") from None
            time.sleep(_LOCK_RETRY_S)


@contextmanager
def locked(descriptor: int, *, timeout_s: float = math.inf) -> Iterator[None]:
    """Hold an exclusive `lock` during a block."""
    import fcntl

    lock(descriptor, timeout_s=timeout_s)
    try:
        yield
    finally:
        # Closing the file would not be enough, since a fork may have it open too.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def user_directory(kind: Literal["config", "state", "cache", "data"], name: str = "") -> Path:
    """Return our directory of one kind in the user's home, or one inside it. It may not exist.

    A user with no home, as in some containers, gets a path that cannot be read or made. Callers
    then behave as they would with a home that is empty and read-only.
    """
    xdg_home = os.environ.get(f"XDG_{kind.upper()}_HOME")
    return _user_directory(kind, name, os.environ.get("HOME"), xdg_home)


@lru_cache(maxsize=8)
def _user_directory(kind: str, name: str, _home: str | None, _xdg_home: str | None) -> Path:
    """Cached by the variables that decide it, since each measurement's start asks."""
    import platformdirs

    # Without a home, newer releases of platformdirs raise, and older ones give a relative path.
    with suppress(RuntimeError):
        path: Path = getattr(platformdirs.PlatformDirs("gpuenergy"), f"user_{kind}_path")
        if path.is_absolute():
            return path / name
    return _NO_HOME / name
