"""Where the installed shell scripts enter Python.

Imports take most of a hook's time. So an epilog first asks the job's sampler to do its work, since
the sampler has the driver and numpy loaded already, and only imports the rest if that fails.
"""

import gc
import os

from . import processes

FAILURE_LOGGED = 3
"""The exit status that tells the script that the cause is in the log."""
_SAMPLER_TIMEOUT_S = 1.0


def main(*arguments: str) -> None:
    """Run a hook and exit. With no arguments, do the self-test of `gpuenergy-slurm check`."""
    if not arguments:
        from . import job_sampler  # noqa: F401 (it imports all the rest)

        print("ready")
        return
    os.umask(0o077)
    gc.disable()  # a hook is brief, and mostly imports
    os._exit(run_hook(*arguments))  # a normal exit would wait for a thread stuck in the driver


def run_hook(state_dir: str, config_path: str, hook: str, node: str, job_id: str) -> int:
    """Run the prolog, the epilog or the flush, log any error, and return the exit status.

    Hooks find each other's processes by the last four arguments, so keep their order.
    """
    started_s = processes.now_s()
    if hook == "epilog" and _delegate_epilog(state_dir, config_path, node, job_id):
        return 0
    from .hook_log import describe, log

    try:
        from .closing import run_flush
        from .hooks import run_epilog, run_prolog

        run = {"prolog": run_prolog, "epilog": run_epilog, "flush": run_flush}[hook]
        run(config_path, started_s)
    except Exception as error:
        subject = f"{node}: job {job_id}: " if node or job_id else ""
        log(state_dir, f"{subject}The {hook} failed. {describe(error)}")
        return FAILURE_LOGGED
    return 0


def _delegate_epilog(state_dir: str, config_path: str, node: str, job_id: str) -> bool:
    """Ask the job's sampler to do the epilog's work, and return whether it has made the record."""
    try:
        # The script leaves its note only in a directory that nobody else can write to.
        os.stat(f"{state_dir}/epilog.{job_id}.{node}")
        (name,) = (n for n in os.listdir(f"{state_dir}/{node}") if n.startswith(f"{job_id}."))
        ready_file = f"{state_dir}/{node}/{name}/{processes.READY_NAME}"
        job_file = f"{state_dir}/{node}/{name}/job.json"
        with open(ready_file, "rb", buffering=0) as file:
            pid = int(file.read())
        if not processes.has_arguments(pid, config_path, node, name):
            return False
        processes.send_signal(pid, processes.DO_EPILOG)
    except (OSError, ValueError):
        return False

    def has_ended_or_declined() -> bool:
        declined = not os.path.exists(ready_file) and os.path.exists(job_file)
        return declined or not processes.has_arguments(pid, config_path, node, name)

    processes.wait_until(has_ended_or_declined, _SAMPLER_TIMEOUT_S)
    return not os.path.exists(job_file)
