"""`gpuenergy run` gives the command's status, or 125, whatever becomes of its own output."""

import os
import shlex
import subprocess

import pytest

from tests.cli.commands import GPUENERGY


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("RUN --json -- sh -c 'exit 3' >/dev/full", 3, "No space left"),
        ("RUN --json true >/dev/full 2>/dev/full", 125, ""),
        ("RUN --json true >&-", 125, "Cannot print the JSON"),
        ("RUN no-such-program 2>/dev/full", 127, ""),
        ("mkdir gone; cd gone; RUN --save m.json rmdir ../gone", 125, "Cannot write m.json"),
        ("mkdir gone; cd gone; rmdir ../gone; RUN --save m.json true", 125, "Cannot write m.json"),
    ],
)
def test_the_status_survives_output_that_cannot_be_written(tmp_path, line, status, message):
    # With a buffer, Python itself fails to flush it at exit, and makes the status 120.
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONUNBUFFERED"}
    done = subprocess.run(
        line.replace("RUN", shlex.join([*GPUENERGY, "run"])),
        shell=True,
        cwd=tmp_path,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert done.returncode == status
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "Exception ignored" not in done.stderr
