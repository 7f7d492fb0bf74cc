"""Running the real command, as a user's shell would, or in this process."""

import subprocess
import sys
import time

from click.testing import CliRunner

GPUENERGY = [sys.executable, "-m", "gpuenergy_magic"]


def gpuenergy(*words, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([*GPUENERGY, *map(str, words)], **options)


def run_in_process(program, *words):
    """Run a click command here, with its two streams kept apart and its exceptions raised."""
    runner = CliRunner()
    runner.mix_stderr = False  # the default from click 8.2 on
    return runner.invoke(program, list(map(str, words)), catch_exceptions=False)


def python(code):
    return [sys.executable, "-c", "import gpuenergy_magic as ge, os, signal, sys, time\n" + code]


def eventually(condition, timeout_s=30):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.02)


def limits_w(world):
    world.refresh()
    return world.requested_limits_w
