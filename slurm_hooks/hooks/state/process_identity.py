"""Processes that are known by more than their id, and calls that may never return."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpuenergy_magic.errors import GpuEnergyError

T = TypeVar("T")
FINISH = signal.SIGUSR1


class Process(NamedTuple):
    pid: int
    birth: str
    """The boot and the start time, since an id is given out again. Empty once it has ended."""

    @classmethod
    def of(cls, pid: int) -> "Process":
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return cls(pid, "")
        return cls(pid, "" if fields[0] == b"Z" else f"{boot_id()} {int(fields[19])}")

    @property
    def alive(self) -> bool:
        return bool(self.birth) and self == Process.of(self.pid)

    def finish(self, timeout_s: float) -> None:
        """Tell a sampler that its job has ended, and wait for it to go."""
        deadline_s = time.monotonic() + timeout_s
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, FINISH)
        while self.alive and time.monotonic() < deadline_s:
            time.sleep(0.004)

    def kill_group(self) -> None:
        if self.pid != os.getpid() and self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


def boot_id() -> str:
    """Unlike the engine's, it raises if unknown: two boots must never pass for one."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def any_process_ends_with(*arguments: str) -> bool:
    ending = os.fsencode("\0".join(["", *arguments, ""]))
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.stat().st_uid == os.geteuid() and path.read_bytes().endswith(ending):
                return True
    return False


def ask_driver(function: Callable[[], T], timeout_s: float) -> T:
    """A hung NVML call cannot be interrupted, so it is left behind in a thread."""
    answers: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            answers.append(function())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout_s)
    if answers:
        return answers[0]
    raise (
        errors[0] if errors else GpuEnergyError(f"The driver did not answer in {timeout_s:.1f} s.")
    )
