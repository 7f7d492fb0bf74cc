"""Telling a mounted share from the bare directory on the local disk that is there without it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError

FSTAB, MOUNTS = Path("/etc/fstab"), Path("/proc/self/mounts")
LAST_MOUNT = "accounting-mount"
"""A link in the state directory, to the mount point below which records were last written."""


def mounts_above(directory: Path, table: Path | None = None) -> dict[Path, str]:
    """The kind of file system at each mount point on the way to a directory, outermost first."""
    found, names = {}, (directory, directory.resolve())
    with suppress(FileNotFoundError):
        for line in os.fsdecode((table or MOUNTS).read_bytes()).splitlines():
            if len(fields := line.split()) > 2 and not fields[0].startswith("#"):
                point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1])
                # No other mount point is touched, since any may be stalled.
                if any(name.is_relative_to(point) for name in names):
                    found[Path(point).resolve()] = fields[2]
    return {point: found[point] for point in sorted(found) if names[1].is_relative_to(point)}


def require_mounted(directory: Path, state_dir: Path) -> None:
    """Raise if fstab, or this node's last delivery, puts the directory on a missing mount."""
    os.path.exists(f"{directory}/.")  # an automounter acts now
    mounted, last = mounts_above(directory), state_dir / LAST_MOUNT
    if missing := mounts_above(directory, FSTAB).keys() - {Path("/"), *mounted}:
        raise GpuEnergyError(f"{min(missing)} is in {FSTAB}, but is not mounted. Mount it.")
    point = last.readlink() if last.is_symlink() else Path("/")
    if point not in (Path("/"), *mounted) and directory.resolve().is_relative_to(point):
        raise GpuEnergyError(
            f"{point} is not mounted. Mount it or, if it is gone for good, remove {last}."
        )
    if (innermost := max(mounted, default=point)) != point:
        with suppress(OSError):  # a full disk must not hold records up
            last.unlink(missing_ok=True)
            last.symlink_to(innermost)
