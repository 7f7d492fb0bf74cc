"""All that the hooks and samplers know of each other as processes: ids and signals.

Use its names through the module, since tests replace them with pretend processes on a fake clock.
Most epilogs import only this module and `script_entry`, so slow imports are made where needed.
"""

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Signal numbers on x86, Arm and POWER. Importing `signal` would take 5 ms.
KILL = 9
FINISH = 10
"""SIGUSR1 tells a sampler that its job has ended, and that it should make the record."""
DO_EPILOG = 12
"""SIGUSR2 asks a sampler to do all of the epilog's work."""
READY_NAME = "bell"
"""The file in a job's folder that holds the id of a sampler that is ready for `DO_EPILOG`."""

_POLL_S = 0.003
_INHERITED = ("HOME", "LD_LIBRARY_PATH", "XDG_CACHE_HOME")

own_pid, send_signal, sleep = os.getpid, os.kill, time.sleep


def now_s() -> float:
    """Return the same time as `clock.now_s`, whose module is slow to import."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def birth(pid: int) -> str:
    """Return the boot and the start time of a process, or "" if it has ended."""
    from gpuenergy_magic.system.clock import boot_id
    from gpuenergy_magic.system.processes import process_stat

    stat = process_stat(pid)
    return "" if stat is None or stat.state == "Z" else f"{boot_id()} {stat.start_ticks}"


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def command_line(pid: int) -> bytes:
    """Return a process's arguments, each ended by a NUL. Another user's process has none."""
    path = f"/proc/{pid}/cmdline"
    try:
        if os.stat(path).st_uid != os.geteuid():
            return b""
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def start(module: str, *arguments: str) -> int:
    """Start `module.main(*arguments)` in a process that outlives a hook, and return its id."""
    import subprocess

    from gpuenergy_magic.system.processes import python_command

    environment = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    # slurmd waits for whoever holds the hook's output, and then kills the hook's process group.
    return subprocess.Popen(
        python_command(module, *arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=environment | {"OMP_NUM_THREADS": "1"},
        start_new_session=True,
        umask=0o077,
    ).pid


def wait_until(condition: "Callable[[], bool]", timeout_s: float) -> None:
    """Wait until another process has made a condition true, or until the time is up."""
    deadline_s = now_s() + timeout_s
    while not condition() and now_s() < deadline_s:
        sleep(_POLL_S)


def has_arguments(pid: int, *arguments: str) -> bool:
    """Return whether a process runs, and its command line ends with these arguments."""
    return command_line(pid).endswith(os.fsencode("\0".join(["", *arguments, ""])))


def is_hook_running(config_path: str, hook: str, node: str, job_id: str) -> bool:
    """Return whether this site's prolog or epilog is running for a job."""
    return any(has_arguments(pid, config_path, hook, node, job_id) for pid in pids())


def find_step(job_id: int) -> tuple[int, bool] | None:
    """Return the id of one of a job's slurmstepds, and whether it runs the batch script.

    While one runs, the job still has its GPUs. Only the extern step may outlive its job.
    """
    title, step = b"slurmstepd: [%d." % job_id, None
    for pid in pids():
        line = command_line(pid)
        if line.startswith(title + b"batch"):
            return pid, True
        if line.startswith(title) and not line.startswith(title + b"extern"):
            step = step or (pid, False)
    return step
