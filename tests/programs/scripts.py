"""Running a short program under measurement, and finding the processes that it starts."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

from tests.cli.commands import python

ROOT = Path(__file__).parents[2]
HANG_S = 60


def output_of(code, **options):
    """What a program prints. It must end well, and say nothing on standard error."""
    done = subprocess.run(
        python(dedent(code)), capture_output=True, text=True, timeout=HANG_S, **options
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def state_of(pid):
    """The letter that `ps` shows, or "Z" once it has gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


def helpers(module):
    """The ids of the processes that run one of our modules for this test's simulated host."""
    found, setting = [], f"GPUENERGY_SIMULATE={os.environ['GPUENERGY_SIMULATE']}\0".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (
                f".{module}\0".encode() in (process / "cmdline").read_bytes()
                and setting in (process / "environ").read_bytes()
            ):
                found.append(int(process.name))
    return found
