"""Labels on simulated sensors: how often the interval holds, and the cost of a million.

Run it from the checkout, with PYTHONPATH=.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

import gpuenergy_magic as ge

LOOPS = int(os.environ.get("LOOPS", 40))
CASES = [
    ("h100", "buffer", (0.007, 0.02)),
    ("h100", "buffer", (0.003, 0.004)),
    ("v100", "average", (0.007, 0.02)),
    ("a100", "average", (0.007, 0.02)),
    ("a100", "average", (0.03, 0.15)),
    ("rtx4090", "instant", (0.007, 0.02)),
    ("rtx4090", "instant", (0.03, 0.15)),
    ("rtx4090", "average", (0.03, 0.15)),
]


def coverage():
    from tests.estimate.random_loops import random_case

    for model, source, lengths_s in CASES:
        for uneven in (False, True):
            rows = []
            for seed in range(LOOPS):
                result, true_j = random_case(seed, model, source, lengths_s, uneven)
                rows += [
                    (abs(one.energy_j / true_j[label] - 1), one.uncertainty_j / true_j[label])
                    for label, one in result.by_label.items()
                ]
            error, half = np.transpose(rows)
            print(
                f"{model} {source}, {lengths_s[0] * 1e3:g} to {lengths_s[1] * 1e3:g} ms, "
                f"{'uneven' if uneven else 'steady'}: median error {np.median(error):.1%}, "
                f"interval ±{np.median(half):.0%}, holds {np.mean(error <= half):.0%}"
            )


def million(pause_s):
    """A million labels of ten kinds, on the real clock."""
    os.environ["GPUENERGY_SIMULATE"] = "1"
    names = [f"layer {number}" for number in range(10)]
    start_s = time.perf_counter()
    with ge.measure() as m:
        for number in range(1_000_000):
            ge.label(names[number % 10])
            if number % 1000 == 0:
                ge.burn(pause_s)
    labelled_s = time.perf_counter()
    assert "layer 3 ×100,000" in str(m)
    summed_s, peak_mb = time.perf_counter(), resource.getrusage(0).ru_maxrss / 1e3
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        m.save(file.name)
        size_mb = os.path.getsize(file.name) / 1e6
    print(
        f"A million labels in {labelled_s - start_s:.1f} s: summary and by_label in "
        f"{summed_s - labelled_s:.1f} s, {peak_mb:.0f} MB at most; saved as {size_mb:.0f} MB "
        f"in {time.perf_counter() - summed_s:.1f} s"
    )


if __name__ == "__main__":
    if "million" in sys.argv:
        million(0.02)
    else:
        subprocess.run([sys.executable, __file__, "million"], check=True)
        coverage()
