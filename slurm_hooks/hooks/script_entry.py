"""Where the hooks' shell script enters Python. Whatever goes wrong from here on is logged."""

import gc
import os
from importlib import import_module

from gpuenergy_magic.clock import now_s

from .state.hook_log import describe, log

LOGGED = 3
"""The exit status by which the script knows that the log has the cause."""


def main(*arguments: str) -> None:
    if arguments:
        _run(*arguments)
    else:  # the self-test of `gpuenergy-slurm check`
        for name in (".prolog", ".epilog", ".job_sampler", ".record_builder", ".pending_records"):
            import_module(name, __package__)
        print("ready")


def _run(state_dir: str, config_path: str, hook: str, node: str, job_id: str) -> None:
    """Run a hook and exit. By the last four arguments, one hook can find another's process."""
    started_s, status = now_s(), 0
    os.umask(0o077)
    gc.disable()  # a hook is brief, and mostly imports
    try:
        import_module(f".{hook}", __package__).run(config_path, started_s)
    except Exception as error:
        subject = f"{node}: job {job_id}: " if node or job_id else ""
        log(state_dir, f"{subject}The {hook} failed. {describe(error)}")
        status = LOGGED
    os._exit(status)  # a thread may be stuck in the driver
