"""Asking Slurm's database for what the hooks are not told: names, array ids, states, comments."""

import os
import secrets
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuenergy_magic.errors import GpuEnergyError

REPORT_LIMIT_S = 3.0
_FIELDS = ("Cluster", "JobIDRaw", "JobID", "JobName", "State", "Start", "End", "AdminComment")
_IDS_PER_CALL = 500
_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED", "REQUEUED", "RESIZING", "COMPLETING")
# Clocks differ between nodes, and a hook runs a little before or after Slurm's own times.
_SLACK_S = 600


@dataclass(frozen=True)
class Row:
    """One attempt of one job."""

    cluster: str
    job_id: int
    slurm_id: str
    """As users know it: 123, 123_4 for an array's task, or 123+1 for a het job's component."""
    name: str
    state: str
    start_s: float | None
    end_s: float | None
    admin_comment: str

    @property
    def key(self) -> tuple[str, int]:
        """The cluster and the job id. Slurm's database keeps a cluster's name in lower case."""
        return self.cluster.lower(), self.job_id

    @property
    def finished(self) -> bool:
        return self.end_s is not None and not self.state.startswith(_UNFINISHED)

    def overlaps(self, start_s: float, end_s: float) -> bool:
        if self.start_s is None or self.start_s > end_s + _SLACK_S:
            return False
        return self.end_s is None or self.end_s >= start_s - _SLACK_S


def run(command: Sequence[str], limit_s: float) -> str:
    """The output of one of Slurm's commands."""
    try:
        done = subprocess.run(
            command,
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
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()
        raise GpuEnergyError(f"{command[0]} failed: {said[-1] if said else done.returncode}")
    return done.stdout


def rows(ids: Sequence[str], cluster: str | None, limit_s: float) -> Iterator[Row]:
    """Every attempt of these jobs. An array's or het job's id brings all of its parts."""
    deadline_s = time.monotonic() + limit_s
    # A job's name can hold any fixed delimiter, and line breaks.
    mark = f"<{secrets.token_hex(8)}>"
    command = ["sacct", "--allocations", "--duplicates", "--noheader", "--parsable"]
    command += [f"--delimiter={mark}", f"--format={','.join(_FIELDS)}"]
    command += [f"--clusters={cluster}"] if cluster else []
    for first in range(0, len(ids), _IDS_PER_CALL):
        jobs = ",".join(ids[first : first + _IDS_PER_CALL])
        *cells, rest = run([*command, f"--jobs={jobs}"], deadline_s - time.monotonic()).split(mark)
        raw_ids = cells[1 :: len(_FIELDS)]
        if rest.strip() or len(cells) % len(_FIELDS) or not all(map(str.isdecimal, raw_ids)):
            raise GpuEnergyError("sacct answered in a form that is not understood.")
        for at in range(0, len(cells), len(_FIELDS)):
            yield _row(*cells[at : at + len(_FIELDS)])


def _row(*cells: str) -> Row:
    cluster, job_id, slurm_id, name, state, start, end, comment = cells
    start_s, end_s = (float(text) if text.isdecimal() else None for text in (start, end))
    return Row(cluster.strip(), int(job_id), slurm_id, name, state, start_s, end_s, comment)
