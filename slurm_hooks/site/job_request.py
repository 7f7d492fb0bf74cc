"""What Slurm says about a job: in a hook's environment and, where that cannot tell, by squeue.

Of the text that the job's owner chose, only a number in the comment is read, and none is kept.
"""

import os
import re
from collections.abc import Mapping
from typing import Literal

import msgspec

from gpuenergy_magic.errors import GpuEnergyError

from .slurm_conf import expand, host_name

_LIMIT_WORD = re.compile(r"(?<![^\s,;])gpuenergy:limit\b[^\s,;]*", re.ASCII)
_LIMIT = re.compile(r"gpuenergy:limit=([0-9]{1,5})W?")
_ENDED = (
    *("COMPLETING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("OUT_OF_MEMORY", "DEADLINE"),
)


class JobRequest(msgspec.Struct, frozen=True, kw_only=True):
    cluster: str
    node: str
    node_count: int | None
    job_id: int
    het_job_id: int | None
    attempt: int
    user: str
    uid: int | None
    account: str
    partition: str
    numbers: list[str]
    """Positions in the node's list of GPUs."""
    visible: list[str]
    """The same GPUs for CUDA, which may be UUIDs."""
    partial: bool
    """The job is known to have only a part of its boards."""
    slurm_conf: str
    cpus: int | None = None
    """The job's CPUs on this node."""
    exclusive: bool = False
    """Slurm says that the job shares no node. It does so from 26.05."""
    limit_w: int | Literal["unclear"] | None = None
    """The power limit that its comment asks for."""


def node_name(given: str | None) -> str:
    """Return a node's name, by default this host's. Raise if it is not safe in a path."""
    name = given or host_name()
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise GpuEnergyError(f"{name!r} is not a node's name.")
    return name


def read_request(environment: Mapping[str, str]) -> JobRequest:
    def text(name: str) -> str:
        return os.fsencode(environment.get(name, "")).decode(errors="replace")[:200]

    def number(name: str) -> int | None:
        return int(text(name)) if re.fullmatch(r"[0-9]{1,18}", text(name)) else None

    def entries(name: str) -> list[str]:
        found = re.findall(r"[\w/-]+", environment.get(name, ""), re.ASCII)
        return [entry for entry in found if entry != "NoDevFiles"]

    job_id = number("SLURM_JOB_ID")
    if job_id is None:
        raise GpuEnergyError(f"SLURM_JOB_ID is {text('SLURM_JOB_ID')!r}, not a job's number.")
    node, visible = node_name(environment.get("SLURMD_NODENAME")), entries("CUDA_VISIBLE_DEVICES")
    return JobRequest(
        cluster=text("SLURM_CLUSTER_NAME"),
        node=node,
        node_count=number("SLURM_JOB_NUM_NODES"),
        job_id=job_id,
        het_job_id=number("SLURM_HET_JOB_ID"),
        attempt=number("SLURM_JOB_RESTART_COUNT") or 0,
        user=text("SLURM_JOB_USER"),
        uid=number("SLURM_JOB_UID"),
        account=text("SLURM_JOB_ACCOUNT"),
        partition=text("SLURM_JOB_PARTITION"),
        numbers=entries("SLURM_JOB_GPUS") or visible,
        visible=visible,
        partial=bool(text("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") or text("SLURM_SHARDS_ON_NODE")),
        slurm_conf=text("SLURM_CONF"),
        cpus=_cpus_on(node, environment),
        exclusive=text("SLURM_JOB_EXCLUSIVE").upper() == "NODE",
        limit_w=_asked_limit_w(environment.get("SLURM_JOB_COMMENT", "")),
    )


def _cpus_on(node: str, environment: Mapping[str, str]) -> int | None:
    """Return a node's entry in a list of CPU counts such as `64(x2),32`."""
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", environment.get("SLURM_JOB_CPUS_PER_NODE", ""))
    counts = [int(cpus) for cpus, times in runs for _ in range(int(times or 1))]
    nodes = expand(environment.get("SLURM_NODELIST", ""))
    return dict(zip(nodes, counts, strict=False)).get(node, min(counts, default=None))


def _asked_limit_w(comment: str) -> int | Literal["unclear"] | None:
    words = set(_LIMIT_WORD.findall(comment))
    if not words:
        return None
    number = _LIMIT.fullmatch(words.pop())
    return int(number[1]) if number and not words else "unclear"


def running_jobs(squeue: str, request: JobRequest, timeout_s: float) -> set[int] | None:
    """Return the node's jobs that may still use their GPUs, or None if Slurm does not answer."""
    states = job_states(squeue, request, timeout_s)
    return None if states is None else {job for job in states if states[job] != "COMPLETING"}


def job_states(squeue: str, request: JobRequest, timeout_s: float) -> dict[int, str] | None:
    """Return the state of each job on the node, or None if Slurm does not answer."""
    answer = _ask(squeue, request, timeout_s, f"--nodelist={request.node}", "--format=%A %T")
    if answer is None:
        return None
    try:
        rows = [line.split() for line in answer.splitlines()]
        return {int(job_id): state for job_id, state in rows if state != "PENDING"}
    except ValueError:
        return None


def end_time(squeue: str, request: JobRequest, timeout_s: float) -> int | None:
    """Return the second since 1970 in which the job ended, or None if Slurm does not tell."""
    options = f"--jobs={request.job_id}", "--states=all", "--format=%A %T %e"
    answer = _ask(squeue, request, timeout_s, *options) or ""
    row = re.search(rf"(?m)^{request.job_id} (\w+) ([0-9]+)$", answer)
    return int(row[2]) if row and row[1] in _ENDED else None


def asked_for_whole_gpus(squeue: str, request: JobRequest, timeout_s: float) -> bool:
    """Ask Slurm whether the job has whole GPUs. To a hook, a shard looks like its board."""
    columns = ",".join(f"tres-per-{unit}:200" for unit in ("job", "node", "socket", "task"))
    answer = _ask(squeue, request, timeout_s, f"--jobs={request.job_id}", f"--Format={columns}")
    return answer is not None and "gpu" in answer and not ("shard" in answer or "mps" in answer)


def _ask(squeue: str, request: JobRequest, timeout_s: float, *options: str) -> str | None:
    if not (os.path.isabs(squeue) and os.path.isfile(request.slurm_conf)):
        return None
    import subprocess  # it is slow to import, and most epilogs ask nothing

    try:
        return subprocess.run(
            [squeue, "--noheader", "--all", *options],
            env={"SLURM_CONF": request.slurm_conf, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
            check=True,
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
