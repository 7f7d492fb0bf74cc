"""Asking Slurm which jobs run on a node. A hook does so only when its own state cannot tell."""

import os

from .job_request import JobRequest


def running_jobs(squeue: str, request: JobRequest, timeout_s: float) -> set[int] | None:
    """The node's jobs that may still use their GPUs: not those that only await an epilog."""
    states = job_states(squeue, request, timeout_s)
    return None if states is None else {job for job in states if states[job] != "COMPLETING"}


def job_states(squeue: str, request: JobRequest, timeout_s: float) -> dict[int, str] | None:
    """The state of each job on the node, or None if Slurm does not answer."""
    if not (os.path.isabs(squeue) and os.path.isfile(request.slurm_conf)):
        return None
    import subprocess  # it is slow to import, and most epilogs ask nothing

    try:
        answer = subprocess.run(
            [squeue, "--noheader", "--all", f"--nodelist={request.node}", "--format=%A %T"],
            env={"SLURM_CONF": request.slurm_conf},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_s,
            check=True,
        )
        rows = [line.split() for line in answer.stdout.splitlines()]
        return {int(job_id): state for job_id, state in rows if state != "PENDING"}
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
