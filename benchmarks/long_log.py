"""`gpuenergy analyze` on nvidia-smi logs of 1 and 10 million rows.

Target: 10 million rows in 15 s and 1 GiB, and linear from 1 million.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

GPUS = 4
INTERVAL_MS = 100
HEADER = (
    "timestamp, index, name, utilization.gpu [%], temperature.gpu, "
    "clocks.current.sm [MHz], power.draw [W]\n"
)


def write_log(path: Path, rows: int) -> float:
    """Every column changes from row to row, which is the slow case. Returns the energy."""
    random, energy_j = np.random.default_rng(0), 0.0
    with path.open("w") as log:
        log.write(HEADER)
        for first in range(0, rows, 100_000):
            rounds, gpus = np.divmod(np.arange(first, first + 100_000), GPUS)
            stamps = np.datetime64("2024-03-01T18:00:00.000") + rounds * INTERVAL_MS + gpus
            power_w = (np.where(rounds // 300 % 2, 400, 80) + random.normal(0, 2, len(gpus))).round(
                2
            )
            energy_j += power_w.sum() * INTERVAL_MS / 1e3
            texts = (s.replace("-", "/").replace("T", " ") for s in stamps.astype(str).tolist())
            status = (
                random.integers(*span, len(gpus)) for span in ((0, 101), (40, 80), (900, 1980))
            )
            line = "{}, {}, NVIDIA H100 80GB HBM3, {} %, {}, {} MHz, {:.2f} W\n".format
            log.writelines(map(line, texts, *(c.tolist() for c in (gpus, *status, power_w))))
    return energy_j


def analyze(rows: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as directory:
        path, answer = Path(directory, "log.csv"), Path(directory, "answer.json")
        energy_j = write_log(path, rows)
        command = [sys.executable, "-m", "gpuenergy_magic", "analyze", path, "--save", answer]
        start_s = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        wall_s, cpu_s = time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime
        if status:
            sys.exit("gpuenergy analyze failed")
        error = json.loads(answer.read_text())["energy_j"] / energy_j - 1
        print(
            f"{rows:>10,} rows ({path.stat().st_size / 1e6:.0f} MB): {wall_s:.1f} s, {cpu_s:.1f} s "
            f"of CPU, {usage.ru_maxrss / 1024:.0f} MiB, energy off by {error:+.4%}"
        )
    return wall_s, cpu_s, usage.ru_maxrss / 1024


if __name__ == "__main__":
    (_, short_cpu_s, _), (wall_s, cpu_s, memory_mib) = analyze(10**6), analyze(10**7)
    print(f"Ten times the rows took {cpu_s / short_cpu_s:.1f} times the CPU time.")
    sys.exit(0 if wall_s <= 15 and memory_mib <= 1024 and cpu_s <= 12 * short_cpu_s else 1)
