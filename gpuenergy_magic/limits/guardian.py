"""The process that sets a measurement's limit, and puts it back whatever becomes of its parent.

It answers twice on standard output: once the limit is set, and once it is back.
"""

import os
import select
import signal
import sys
from contextlib import suppress

import msgspec

from ..errors import GpuEnergyError
from .changes import Change, Limits

_PARENT_CHECK_S = 0.1
_IGNORED = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "TSTP", "ALRM", "XCPU")


def main(task: str, simulate: str, request: str) -> None:
    """`task` is "hold", or "undo" to finish the work of a guardian that was killed."""
    # A scheduler signals every process of a job, and we must outlast the others.
    for name in _IGNORED:
        signal.signal(getattr(signal, "SIG" + name), signal.SIG_IGN)
    change = msgspec.json.decode(request, type=Change)
    try:
        limits = Limits(simulate)
        if task == "hold":
            _answer(notes=[left.describe() for left in limits.apply(change)])
            _wait_for_release(change.pid)
        _answer(notes=limits.undo(change.change_id))
    except GpuEnergyError as error:
        _answer(error=str(error))


def _answer(**answer: object) -> None:
    with suppress(OSError):  # the parent may be dead
        os.write(sys.stdout.fileno(), msgspec.json.encode(answer) + b"\n")


def _wait_for_release(parent_pid: int) -> None:
    """The end of input is not enough, since a fork of the parent may hold the pipe."""
    while os.getppid() == parent_pid:
        if select.select([sys.stdin], [], [], _PARENT_CHECK_S)[0]:
            return
