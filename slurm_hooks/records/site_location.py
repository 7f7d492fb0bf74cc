"""Finding this host's slurm.conf, and from it the directory of the hooks."""

import os
from glob import glob
from pathlib import Path

from ..allocation.slurm_files import read_lines

MARK = b"`gpuenergy-slurm install` writes it"
"""Each of our scripts says so."""
_SLURM_CONFS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/usr/local/etc/slurm.conf")


def find_slurm_conf() -> str:
    """Its path, or "" if there is none."""
    return os.environ.get("SLURM_CONF") or next(filter(os.path.isfile, _SLURM_CONFS), "")


def find_hooks_dir() -> Path:
    """Where slurm.conf's Prolog leads, if that is ours, or else the usual place."""
    scripts = scripts_named(find_slurm_conf(), "prolog")
    ours = (path.parent for path in scripts if MARK in script_text(path))
    return next(ours, Path("/etc/gpuenergy"))


def scripts_named(slurm_conf: str, key: str) -> list[Path]:
    """The files that a setting such as `prolog` names, with globs and links resolved."""
    lines = read_lines(Path(slurm_conf)) if slurm_conf else []
    patterns = [str(Path(slurm_conf).parent / line[key]) for line in lines if key in line]
    return [Path(path).resolve() for pattern in patterns for path in glob(pattern)]


def script_text(path: Path) -> bytes:
    """A file's content, or nothing if it cannot be read."""
    return path.read_bytes() if os.access(path, os.R_OK) and path.is_file() else b""
