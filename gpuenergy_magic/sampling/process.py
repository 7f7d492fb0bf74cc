"""The sampler process. Commands and readings are both files in its directory."""

import json
import os
import shutil
import threading
from contextlib import suppress
from typing import Any

from ..clock import now_s, sleep
from ..errors import GpuEnergyError
from ..helper_side import block_signals, program_runs, wait_for_bell
from ..meters.backends import open_backend, open_cpu_meter
from .scheduler import Scheduler
from .spool import EventLog

_PROGRAM_CHECK_S = 1.0
_TOUCH_S = 600.0
_REST_S = 3600.0


def main(directory: str, commands_path: str, program_pid: str, simulate: str) -> None:
    block_signals()
    # On a thread, since the driver may hang this one.
    threading.Thread(target=_last_as_long_as_program, args=[directory], daemon=True).start()
    events = EventLog(directory)
    try:
        backend, cpus = open_backend(simulate), open_cpu_meter(simulate)
        scheduler = Scheduler(backend, cpus, directory, events, int(program_pid))
    except GpuEnergyError as error:
        events.write("failed", message=str(error))
        return
    pending = b""
    with open(commands_path, "rb", buffering=0) as commands:
        while True:
            wait_for_bell(min(max(scheduler.step() - now_s(), 0.0), _REST_S))
            *lines, pending = (pending + commands.read()).split(b"\n")
            for line in lines:
                for command in _decode(line):
                    scheduler.obey(command)


def _decode(line: bytes) -> list[dict[str, Any]]:
    """The commands on a line. There are none on one that a full disk cut short."""
    return json.loads(line) if line.endswith(b"}]") else []


def _last_as_long_as_program(directory: str) -> None:
    """Keep the files from looking old to a cleaner of /tmp. Then remove them, and end."""
    touched_s = now_s()
    while program_runs() and os.path.isdir(directory):
        sleep(_PROGRAM_CHECK_S)
        if now_s() > touched_s + _TOUCH_S:
            touched_s = now_s()
            with suppress(OSError):
                for name in os.listdir(directory):
                    os.utime(os.path.join(directory, name))
    # Renamed first, so that a command that lives on cannot make its file of marks again.
    with suppress(OSError):
        os.rename(directory, f"{directory}.ended")
        shutil.rmtree(f"{directory}.ended")
    os._exit(0)
