"""Running the real command, as a user's shell would."""

import subprocess
import sys
import time

GPUENERGY = [sys.executable, "-m", "gpuenergy_magic"]


def gpuenergy(*words, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([*GPUENERGY, *map(str, words)], **options)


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
