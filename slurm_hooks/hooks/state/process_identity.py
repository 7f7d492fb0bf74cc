"""Finding and signalling processes, without mistaking one for a later one with the same id."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuenergy_magic.clock import boot_id

from .versioned_files import decode_state

SAMPLER_NAME = "sampler.json"
FINISH = signal.SIGUSR1


class Process(NamedTuple):
    """A process, and the content of `sampler.json`.

    Version 1 of that file is this bare pair, since release 0.1.0's samplers decode nothing else.
    """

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

    @classmethod
    def decode(cls, content: bytes) -> "Process":
        return decode_state(content, cls)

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


def any_process_ends_with(*arguments: str) -> bool:
    """Whether one of this user's processes has a command line that ends so."""
    ending = os.fsencode("\0".join(["", *arguments, ""]))
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.stat().st_uid == os.geteuid() and path.read_bytes().endswith(ending):
                return True
    return False
