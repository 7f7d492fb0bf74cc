"""What a node says of itself in the accounting directory, so that a total can know of a backlog."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from .job_record import NODES, writer_name


class NodeHealth(msgspec.Struct, frozen=True, kw_only=True):
    """Times are seconds since 1970. It names no job and no user."""

    version: Literal[1] = 1
    cluster: str
    node: str
    time: float
    waiting_jobs: int = 0
    """Jobs that have ended, and whose records have not arrived."""
    oldest_waiting: float | None = None
    """When the first of them ended."""
    running_jobs: int = 0
    unsampled_jobs: int = 0
    """Running jobs that have lost their sampler."""
    unreadable_files: int = 0
    last_delivery: float | None = None
    last_problem: float | None = None
    """When the hooks last logged one."""


def health_path(accounting_dir: Path, health: NodeHealth) -> Path:
    return accounting_dir / NODES / f"{writer_name(health.cluster, health.node)}.json"


def published_health(accounting_dir: Path) -> list[NodeHealth]:
    """Each node's last word. One that cannot reach the directory cannot say so here."""
    found = []
    with suppress(OSError):
        for path in sorted((accounting_dir / NODES).glob("[!.]*.json")):
            with suppress(OSError, ValueError, msgspec.DecodeError):
                found.append(msgspec.json.decode(path.read_bytes(), type=NodeHealth))
    return found
