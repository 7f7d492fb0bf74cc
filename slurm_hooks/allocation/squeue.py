"""Asking Slurm which jobs run on a node. A hook does so only when its own state cannot tell."""

import os

from .job_request import JobRequest


def running_jobs(squeue: str, request: JobRequest, timeout_s: float) -> set[int] | None:
    """The node's jobs that may still use their GPUs: not those that only await an epilog."""
    states = job_states(squeue, request, timeout_s)
    return None if states is None else {job for job in states if states[job] != "COMPLETING"}


def job_states(squeue: str, request: JobRequest, timeout_s: float) -> dict[int, str] | None:
    """The state of each job on the node, or None if Slurm does not answer."""
    answer = _ask(squeue, request, timeout_s, f"--nodelist={request.node}", "--format=%A %T")
    if answer is None:
        return None
    try:
        rows = [line.split() for line in answer.splitlines()]
        return {int(job_id): state for job_id, state in rows if state != "PENDING"}
    except ValueError:
        return None


def asked_for_whole_gpus(squeue: str, request: JobRequest, timeout_s: float) -> bool:
    """Whether Slurm says so. A hook's environment is the same for a shard as for its board."""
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
            env={"SLURM_CONF": request.slurm_conf},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
            check=True,
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
