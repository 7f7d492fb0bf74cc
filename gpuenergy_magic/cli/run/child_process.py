"""Running the user's command so that it cannot tell that we are here.

It shares our descriptors, terminal and process group, as it would under `time`.
"""

import errno
import os
import select
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...system.platforms import MEASURABLE
from ...system.redaction import redact_text
from ..terminal import ClearError, to_stderr

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_RELAYED = [signal.Signals[n] for n in (*_ENDING, "SIGUSR1", "SIGUSR2", "SIGALRM") if MEASURABLE]
"""Elsewhere nothing is measured, and Ctrl-C reaches the command from the terminal."""
_GROUP_WAIT_S = 0.05
"""The time that a signal to our whole group is given to reach the witness too."""


def inherited_environment() -> dict[str, str]:
    """Return our environment, without the locale that Python sets for itself if none is set."""
    environment = dict(os.environ)
    with suppress(OSError):
        given = Path("/proc/self/environ").read_bytes().split(b"\0")
        if not any(entry.startswith(b"LC_CTYPE=") for entry in given):
            environment.pop("LC_CTYPE", None)
    return environment


def find_program(name: str) -> str:
    """Find a command's file, or fail as a shell does: 127 if it is absent, 126 if it cannot run."""
    path = name if os.path.dirname(name) else shutil.which(name) or shutil.which(name, os.F_OK)
    if not path or not os.path.exists(path):
        raise ClearError(f"{redact_text(name)}: command not found.", 127)
    if os.path.isdir(path) or not os.access(path, os.X_OK):
        raise ClearError(f"{name}: it is not an executable file.", 126)
    return path


def become(words: Sequence[str], environment: Mapping[str, str]) -> None:
    """Replace this process by a command. It returns only if that fails."""
    if MEASURABLE:  # Windows would not wait for the command
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        with suppress(OSError):
            os.execve(find_program(words[0]), list(words), environment)


def _spawn(words: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[Any]":
    path = find_program(words[0])
    start = partial(subprocess.Popen, env=environment, close_fds=False)
    try:
        try:
            return start(words, executable=path)
        except OSError as error:
            with open(path, "rb") as program:
                if error.errno != errno.ENOEXEC or b"\0" in program.readline(80):
                    raise
            return start(["sh", path, *words[1:]], executable="/bin/sh")  # it has no #! line
    except FileNotFoundError:
        raise ClearError(f"{words[0]}: its interpreter was not found.", 127) from None
    except OSError as error:
        raise ClearError(f"{words[0]}: {error.strerror}.", 126) from None


class Runner:
    """Runs commands, one at a time."""

    def __init__(self) -> None:
        self.ended_by: int | None = None
        """The last signal that asked us to stop."""
        self._process: subprocess.Popen[bytes] | None = None
        self._spawning = threading.Lock()

    def run(self, words: Sequence[str], environment: Mapping[str, str]) -> int:
        """Run a command to its end, and return its status as a shell would give it."""
        with self._spawning:
            if self.ended_by:
                return 128 + self.ended_by
            self._process = _spawn(words, environment)
        exit_code = self._process.wait()
        self._leave_interrupted_line()
        return 128 - exit_code if exit_code < 0 else exit_code

    def _leave_interrupted_line(self) -> None:
        """Start a new line after the "^C" that a terminal has written."""
        if self.ended_by == signal.SIGINT and os.isatty(2):
            to_stderr("")

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        """During this block, signals go to the command and do not end us."""
        with ExitStack() as undo:
            for number in _RELAYED or [signal.SIGINT]:
                # What nohup or a background shell ignores stays ignored, for the command too.
                if signal.getsignal(number) != signal.SIG_IGN:
                    undo.callback(signal.signal, number, signal.signal(number, self._catch))
            if _RELAYED:
                self._start_relay(undo)
            yield

    def _catch(self, number: int, _frame: object) -> None:
        if signal.Signals(number).name in _ENDING:
            self.ended_by = number

    def _start_relay(self, undo: ExitStack) -> None:
        # If SIGCHLD were ignored, the kernel would throw the command's status away.
        undo.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        # Any thread may take a signal, and a handler would wait for the main one to wake.
        caught, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        relay = threading.Thread(target=self._relay, args=(caught, _Witness()), daemon=True)
        relay.start()
        undo.callback(relay.join)
        undo.callback(os.close, wakeup)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False))

    def _relay(self, caught: int, witness: "_Witness") -> None:
        """Pass each signal on to the command, unless it was sent to the command as well."""
        sent_to_group: set[int] = set()
        while byte := os.read(caught, 1):
            if (number := byte[0]) not in _RELAYED:
                continue
            time.sleep(_GROUP_WAIT_S)
            if pending := witness.pending():
                sent_to_group |= pending
                used, witness = witness, _Witness()
                used.close()
            with self._spawning, suppress(OSError):
                if process := self._process:
                    in_group = os.getpgid(process.pid) == os.getpgrp()
                    if not (in_group and number in sent_to_group):
                        process.send_signal(number)  # this does nothing once it has ended
            if not select.select([caught], [], [], 0)[0]:
                sent_to_group.clear()
        os.close(caught)
        witness.close()


class _Witness:
    """An idle process in our group, with signals blocked.

    A signal that is pending there was sent to the whole group or job, so the command has it too.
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
