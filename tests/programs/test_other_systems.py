"""Where nothing can be measured, the code runs with one message, and files still open."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("other_system.py")


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_everything_works_or_says_one_clear_thing(platform, tmp_path):
    rows = [f"2024/01/01 00:00:{tenth / 10:06.3f}, 100.00 W" for tenth in range(101)]
    (tmp_path / "power.csv").write_text("\n".join(["timestamp, power.draw [W]", *rows, ""]))
    done = subprocess.run(
        [sys.executable, SCRIPT, platform, "power.csv"],
        cwd=tmp_path,
        env=os.environ | {"GPUENERGY_MARKS": "inherited-from-wsl"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.count("\n") == done.stderr.count("only on Linux") == 1
