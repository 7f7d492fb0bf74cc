"""The sampler process: commands on standard input, readings to a directory."""

import json
import os
import select
import shutil
import signal
import sys
import threading
import time

from ..clock import now_s
from ..errors import GpuEnergyError
from ..meters.backends import open_backend
from .scheduler import Scheduler
from .spool import EventLog

_PARENT_CHECK_S = 1.0
_REST_S = 3600.0


def main(directory: str, parent: str, simulate: str) -> None:
    parent_pid = int(parent)
    # A scheduler signals every process of a job. The parent may yet want its result.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _end_with_parent(directory, parent_pid)
    events = EventLog(directory)
    try:
        scheduler = Scheduler(open_backend(simulate), directory, events, parent_pid)
    except GpuEnergyError as error:
        events.write("failed", message=str(error))
        return
    pending = b""
    while True:
        wait_s = min(max(scheduler.step() - now_s(), 0.0), _REST_S)
        if select.select([sys.stdin], [], [], wait_s)[0]:
            received = os.read(sys.stdin.fileno(), 1 << 16)
            if not received:
                break
            *lines, pending = (pending + received).split(b"\n")
            for line in lines:
                scheduler.obey(json.loads(line))
    shutil.rmtree(directory, ignore_errors=True)


def _end_with_parent(directory: str, parent_pid: int) -> None:
    """The end of input is not enough: a fork may hold the pipe, or the driver may hang us."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_CHECK_S)
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
