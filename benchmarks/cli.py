"""How long `gpuenergy --help` takes, and what `gpuenergy run` adds to a command.

It uses the real GPU unless GPUENERGY_SIMULATE is set. Targets: 150 ms and 400 ms.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

GPUENERGY = [sys.executable, "-m", "gpuenergy_magic"]
REPEATS = 9


def timed_ms(words, environment):
    """The median wall time, and the median CPU time of every process involved."""
    walls_s, cpus_s = [], []
    for _ in range(REPEATS + 1):
        cpu_s, start_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        done = subprocess.run(words, env=environment, capture_output=True, text=True, check=True)
        walls_s.append(time.perf_counter() - start_s)
        cpus_s.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_s)
        if "Nothing is being measured" in done.stderr:
            sys.exit("There is no GPU. Set GPUENERGY_SIMULATE=1.")
    return statistics.median(walls_s[1:]) * 1e3, statistics.median(cpus_s[1:]) * 1e3


def main():
    with tempfile.TemporaryDirectory() as bytecode:
        # An installed package has its bytecode. The first, uncounted, run compiles it here.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        gpu = "simulated" if os.environ.get("GPUENERGY_SIMULATE") else "real"
        print(f"Medians of {REPEATS}, {gpu} GPU, load average {os.getloadavg()[0]:.1f}")
        wall_ms, cpu_ms = timed_ms([*GPUENERGY, "--help"], environment)
        print(f"--help: {wall_ms:.0f} ms (CPU {cpu_ms:.0f} ms)")
        saving = ["--save", f"{bytecode}/m.json"]
        for options, words in (([], ["true"]), ([], ["sleep", "0.3"]), (saving, ["sleep", "0.3"])):
            alone_ms = timed_ms(words, environment)[0]
            wall_ms, cpu_ms = timed_ms([*GPUENERGY, "run", *options, "--", *words], environment)
            name = " ".join([*options[:1], "--", *words])
            print(f"run {name}: adds {wall_ms - alone_ms:.0f} ms (CPU {cpu_ms:.0f} ms)")


if __name__ == "__main__":
    main()
