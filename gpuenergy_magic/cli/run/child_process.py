"""Running the user's command so that it cannot tell that we are here.

It shares our descriptors, terminal and process group, as it would under `time`.
"""

import errno
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

from ..terminal import ClearError
from .plain_runner import PlainRunner, find_program, shell_status

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_RELAYED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_GROUP_WAIT_S = 0.05


def _spawn(words: Sequence[str], environment: Mapping[str, str]) -> int:
    path = find_program(words[0])
    try:
        try:
            return os.posix_spawn(path, list(words), environment, setsigdef=_IGNORED_BY_PYTHON)
        except OSError as error:
            with open(path, "rb") as program:
                if error.errno != errno.ENOEXEC or b"\0" in program.readline(80):
                    raise
            script = ["sh", path, *words[1:]]  # a script with no #! line
            return os.posix_spawn("/bin/sh", script, environment, setsigdef=_IGNORED_BY_PYTHON)
    except FileNotFoundError:
        raise ClearError(f"{words[0]}: its interpreter was not found.", 127) from None
    except OSError as error:
        raise ClearError(f"{words[0]}: {error.strerror}.", 126) from None


class Runner(PlainRunner):
    """Runs commands, and passes each signal on to them once. While it is open none ends us."""

    def __init__(self) -> None:
        super().__init__()
        self._pid: int | None = None
        self._spawning = threading.Lock()
        self._relay = threading.Thread(target=self._relay_signals, daemon=True)

    def __enter__(self) -> "Runner":
        self._witness = _Witness()
        # Any thread may take a signal, and a handler would wait for the main one to wake.
        self._caught, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        # What nohup or a background shell ignores stays ignored, for the command too.
        caught = [number for number in _RELAYED if signal.getsignal(number) != signal.SIG_IGN]
        self._earlier = {number: signal.signal(number, self._catch) for number in caught}
        # Were this ignored, the kernel would throw the command's status away.
        self._earlier[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._relay.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        signal.set_wakeup_fd(self._earlier_wakeup)
        os.close(self._wakeup)
        self._relay.join()
        os.close(self._caught)
        self._witness.close()
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _catch(self, number: int, _frame: FrameType | None) -> None:
        if number in _ENDING:
            self.ended_by = number

    def run(self, words: Sequence[str], environment: Mapping[str, str]) -> int:
        """Run a command to its end, and return its status as a shell would give it."""
        with self._spawning:
            if self.ended_by:
                return 128 + self.ended_by
            pid = self._pid = _spawn(words, environment)
        # It stays a zombie until we have let go of its id, so no signal can reach a stranger.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with self._spawning:
            self._pid = None
        return shell_status(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def _relay_signals(self) -> None:
        seen: set[int] = set()
        while caught := os.read(self._caught, 1):
            if (number := caught[0]) not in _RELAYED:
                continue
            time.sleep(_GROUP_WAIT_S)
            if pending := self._witness.pending():
                seen |= pending
                used, self._witness = self._witness, _Witness()
                used.close()
            with self._spawning, suppress(OSError):
                if self._pid and not (number in seen and os.getpgid(self._pid) == os.getpgrp()):
                    os.kill(self._pid, number)
            if not select.select([self._caught], [], [], 0)[0]:
                seen.clear()


class _Witness:
    """An idle process in our group, with signals blocked.

    A signal that waits there too went to the whole group or job, so the command has it already.
    Passing it on would be a second Ctrl-C, or a second order to checkpoint.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
        try:
            with suppress(OSError):
                self._process = subprocess.Popen(
                    ["/bin/cat"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def pending(self) -> set[int]:
        bits = 0
        if self._process is not None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{self._process.pid}/status").read_text()
                bits = int(status.partition("ShdPnd:")[2].split()[0], 16)
        return {number for number in _RELAYED if bits >> (number - 1) & 1}

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
