"""Asking Slurm's database for what the hooks are not told: names, array ids, states, comments."""

import math
import os
import re
import secrets
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.clock import wall_s

from ..site.config import CONFIG_NAME, load_for_measuring
from ..site.slurm_conf import expand, find_hooks_dir

REPORT_LIMIT_S = 3.0
_FIELDS = (
    *("Cluster", "JobIDRaw", "JobID", "JobName", "State", "Start", "End", "AdminComment"),
    *("User", "Account", "Partition", "NodeList", "AllocTRES", "QOS", "ConsumedEnergyRaw"),
)
_GPU_TRES = re.compile(r"(^|,)gres/(gpu|shard|mps)(:[^=,]*)?=[1-9]")
IDS_PER_CALL = 500
RUNNING = ("RUNNING", "SUSPENDED", "RESIZING")
_UNFINISHED = (*RUNNING, "PENDING", "REQUEUED", "COMPLETING")
SLACK_S = 600
"""Clocks differ between nodes, and a hook runs a little before or after Slurm's own times."""
_SUMMER_TIME_S = 3600
# How far a record's duration may be from sacct's. Other prologs may run before ours, and a job that
# is cancelled may run on for KillWait.
_SHORTER_S, _LONGER_S, _KILL_WAIT_S, _RELATIVE = 60.0, 15.0, 30.0, 0.01


@dataclass(frozen=True)
class Row:
    """One attempt of one job, or one of its steps."""

    cluster: str
    job_id: int
    slurm_id: str
    """As users know it: 123, 123_4 for an array's task, or 123+1 for a het job's component."""
    name: str
    state: str
    start_s: float | None
    end_s: float | None
    admin_comment: str
    user: str
    account: str
    partition: str
    node_list: str
    resources: str
    qos: str
    _: KW_ONLY
    node_energy_j: float | None
    """Slurm's own ConsumedEnergyRaw, which is of whole nodes, if the site measures that."""
    step: str
    """Such as 0 or batch, or empty for the job itself."""
    resized: bool = False
    """Some of its nodes were given back before its end."""

    @property
    def bare_state(self) -> str:
        """The state without additions, such as who cancelled the job."""
        return self.state.partition(" ")[0]

    @property
    def nodes(self) -> list[str]:
        return list(expand(self.node_list))

    @property
    def had_gpus(self) -> bool:
        return self.start_s is not None and bool(_GPU_TRES.search(self.resources))

    @property
    def gpu_count(self) -> int | None:
        """On all its nodes. None if it had shards, or Slurm counts GPUs only by their type."""
        count = re.search(r"(?:^|,)gres/gpu=([0-9]+)", self.resources)
        return int(count[1]) if count else None

    @property
    def last_s(self) -> float:
        """When it ended, or now if it has not."""
        return wall_s() if self.end_s is None else self.end_s

    @property
    def key(self) -> tuple[str, int]:
        """The cluster and the job id. Slurm's database keeps a cluster's name in lower case."""
        return self.cluster.lower(), self.job_id

    @property
    def finished(self) -> bool:
        return self.end_s is not None and not self.state.startswith(_UNFINISHED)

    @property
    def duration_s(self) -> float:
        return self.last_s - (self.start_s or self.last_s)

    def record_range_s(self) -> tuple[float, float]:
        """Return the least and the most time that a whole record of this attempt may last."""
        if self.end_s is None:
            return 0.0, math.inf
        longer_s = _LONGER_S + (0 if self.bare_state in ("COMPLETED", "FAILED") else _KILL_WAIT_S)
        # If a job is requeued after it has ended, sacct moves its end to the requeue.
        ends_early = self.resized or self.state == "REQUEUED"
        least_s = 0.0 if ends_early else self.duration_s * (1 - _RELATIVE) - _SHORTER_S
        return least_s, self.duration_s * (1 + _RELATIVE) + longer_s


RowsByJob = dict[tuple[str, int], list[Row]]


def by_job(rows: Iterable[Row]) -> RowsByJob:
    found = defaultdict(list)
    for row in rows:
        found[row.key].append(row)
    return found


def nearest_row(same_id: Iterable[Row], start_s: float, end_s: float) -> Row | None:
    """Return the attempt that a record with these times belongs to."""
    begun = [row for row in same_id if row.start_s is not None and row.start_s <= end_s + SLACK_S]
    fitting = [row for row in begun if row.end_s is None or row.end_s >= start_s - SLACK_S]
    return min(fitting, key=lambda row: abs((row.start_s or 0) - start_s), default=None)


def find(program: str) -> str | None:
    """Find one of Slurm's commands: on PATH or, as under cron, beside the configured squeue."""
    if found := shutil.which(program):
        return found
    with suppress(GpuEnergyError):
        squeue = load_for_measuring(find_hooks_dir() / CONFIG_NAME).squeue
        if os.path.isabs(squeue):
            return shutil.which(program, path=os.path.dirname(squeue))
    return None


def run(command: Sequence[str], limit_s: float) -> str:
    """Run one of Slurm's commands, and return its output."""
    try:
        done = subprocess.run(
            [find(command[0]) or command[0], *command[1:]],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=limit_s,
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
        )
    except OSError as error:
        raise GpuEnergyError(f"{command[0]} could not be run: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise GpuEnergyError(f"{command[0]} did not answer in time.") from None
    if done.returncode:
        lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
        raise GpuEnergyError(f"{command[0]} failed: {lines[-1] if lines else done.returncode}")
    return done.stdout


def rows(
    ids: Sequence[str], clusters: Sequence[str], limit_s: float, *, steps: bool = False
) -> Iterator[Row]:
    """Yield every attempt of these jobs. An array's or het job's id brings all of its parts."""
    deadline_s = time.monotonic() + limit_s
    for first in range(0, len(ids), IDS_PER_CALL):
        jobs = ",".join(ids[first : first + IDS_PER_CALL])
        options = [f"--jobs={jobs}"] if steps else [f"--jobs={jobs}", "--allocations"]
        yield from _ask(options, clusters, deadline_s - time.monotonic())


def rows_in_period(
    since_s: float, until_s: float, clusters: Sequence[str], uid: int | None, limit_s: float
) -> Iterator[Row]:
    """Yield the attempts in a period, and some just outside it: everyone's, or one user's."""
    # sacct takes local time, in which an hour can come twice.
    period_s = (max(since_s - _SUMMER_TIME_S, 86400), min(until_s, wall_s()) + _SUMMER_TIME_S)
    start, end = (time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(at_s)) for at_s in period_s)
    whose = "--allusers" if uid is None else f"--uid={uid}"
    if period_s[0] < period_s[1]:
        options = ["--allocations", whose, f"--starttime={start}", f"--endtime={end}"]
        yield from _ask(options, clusters, limit_s)


def _ask(options: Sequence[str], clusters: Sequence[str], limit_s: float) -> Iterator[Row]:
    # A job's name can hold any fixed delimiter, and line breaks.
    mark = f"<{secrets.token_hex(8)}>"
    command = ["sacct", "--duplicates", "--noheader", "--parsable"]
    command += [f"--delimiter={mark}", f"--format={','.join(_FIELDS)}", *options]
    command += [f"--clusters={','.join(clusters)}"] if any(clusters) else []
    *cells, rest = run(command, limit_s).split(mark)
    raw_ids = [text.partition(".")[0] for text in cells[1 :: len(_FIELDS)]]
    if rest.strip() or len(cells) % len(_FIELDS) or not all(map(str.isdecimal, raw_ids)):
        raise GpuEnergyError("sacct answered in a form that is not understood.")
    spelt = {name.lower(): name for name in clusters}  # as the records have them
    resizing: dict[tuple[str, int], Row] = {}
    for at in range(0, len(cells), len(_FIELDS)):
        cluster, *others = cells[at : at + len(_FIELDS)]
        row = _row(spelt.get(cluster.strip(), cluster.strip()), *others)
        # An attempt that gives nodes back goes on in another row, which is joined to its first.
        if not row.step and (first := resizing.pop(row.key, None)):
            row = replace(row, node_list=first.node_list, resources=first.resources)
            row = replace(row, start_s=first.start_s, resized=True)
        if row.state == "RESIZING" and not row.step:
            resizing[row.key] = replace(row, end_s=None)
        else:
            yield row
    yield from resizing.values()


def _row(*cells: str) -> Row:
    cluster, raw_id, slurm_id, name, state, start, end, *rest, energy = cells
    start_s, end_s, node_j = (float(x) if x.isdecimal() else None for x in (start, end, energy))
    job_id, _, step = raw_id.partition(".")
    # Slurm writes 0, or a number near 2**64, where it has not measured.
    node_j = node_j if node_j and node_j < 2**63 else None
    fields: list[Any] = [cluster, int(job_id), slurm_id, name, state, start_s, end_s, *rest]
    return Row(*fields, node_energy_j=node_j, step=step)
