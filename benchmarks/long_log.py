"""`gpuenergy analyze` on nvidia-smi logs of 100 to 10 million rows, and on runaway files.

Targets: 10 million rows in 15 s and 1 GiB, and linear from 1 million; a refusal in 1 s.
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
            rounds, gpus = np.divmod(np.arange(first, min(first + 100_000, rows)), GPUS)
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
    return energy_j * (1 - GPUS / rows)  # there is one interval fewer than there are rounds


def run(*arguments: object) -> tuple[int, float, float, float]:
    """The command's status, time, CPU time and MiB."""
    command = [sys.executable, "-m", "gpuenergy_magic", "analyze", *map(str, arguments)]
    start_s = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    cpu_s = usage.ru_utime + usage.ru_stime
    return status, time.perf_counter() - start_s, cpu_s, usage.ru_maxrss / 1024


def analyze(folder: Path, rows: int, repeats: int = 1) -> tuple[float, float, float]:
    path, answer = folder / "log.csv", folder / "answer.json"
    energy_j = write_log(path, rows)
    status, wall_s, cpu_s, memory_mib = min(run(path, "--save", answer) for _ in range(repeats))
    if status:
        sys.exit("gpuenergy analyze failed")
    error = json.loads(answer.read_text())["energy_j"] / energy_j - 1
    print(
        f"{rows:>10,} rows ({path.stat().st_size / 1e6:.0f} MB): {wall_s:.2f} s, {cpu_s:.2f} s "
        f"of CPU, {memory_mib:.0f} MiB, energy off by {error:+.4%}"
    )
    return wall_s, cpu_s, memory_mib


def refusal_s(folder: Path, name: str, content: str) -> float:
    (path := folder / "runaway.csv").write_text(content)
    status, wall_s, cpu_s, _ = min(run(path) for _ in range(3))
    print(f"{name}: {'refused' if status else 'read'} in {wall_s:.2f} s, {cpu_s:.2f} s of CPU")
    return wall_s if status else np.inf


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        analyze(folder, 100, repeats=5)
        _, short_cpu_s, _ = analyze(folder, 10**6)
        wall_s, cpu_s, memory_mib = analyze(folder, 10**7)
        print(f"Ten times the rows took {cpu_s / short_cpu_s:.1f} times the CPU time.")
        wide = ",".join(["time_s", "power_w", *(f"x{n}" for n in range(19_998))]) + "\n"
        slowest_s = max(
            refusal_s(folder, "A line of 50 MB", "1.5," * 12_500_000),
            refusal_s(folder, "20,000 columns", wide + ("1.5," * 19_999 + "1\n") * 100),
            refusal_s(folder, "20,000 columns, no header", ("1.5," * 19_999 + "1\n") * 100),
        )
    met = wall_s <= 15 and memory_mib <= 1024 and cpu_s <= 12 * short_cpu_s and slowest_s <= 1
    sys.exit(0 if met else 1)
