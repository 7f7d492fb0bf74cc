"""Accuracy on the recorded H100 bursts, from the power buffer alone.

Usage: python benchmarks/accuracy_recorded.py [DIRECTORY]

Each burst gets only the samples that a live measurement would have had when it settled.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scoring import print_table

from gpuenergy_magic.engine.estimate.energy import estimate_energy
from gpuenergy_magic.engine.estimate.samples import PowerReducer
from gpuenergy_magic.engine.profiles import choose_profile


def score(directory):
    time_s, power_w = np.loadtxt(directory / "buffer.csv", delimiter=",", skiprows=1).T
    profile = choose_profile("NVIDIA H100 80GB HBM3", "buffer", "580")
    with (directory / "windows.csv").open() as file:
        windows = [row for row in csv.DictReader(file) if row["reference_j"]]
    for row in sorted(windows, key=lambda row: (row["part"], int(row["nominal_ms"]))):
        start_s, end_s = float(row["start_s"]), float(row["end_s"])
        seen = (time_s > start_s - 2.4) & (time_s < end_s + profile.settle_s)
        reducer = PowerReducer(interval_s=profile.period_s)
        reducer.add(time_s[seen], power_w[seen])
        estimate = estimate_energy(reducer.log(), profile, np.array([[start_s, end_s]]))
        yield {
            "group": f"{row['nominal_ms']} ms, {row['part']}",
            "energy_j": estimate.energy_j[0],
            "uncertainty_j": estimate.uncertainty_j[0],
            "reference_j": float(row["reference_j"]),
            "zeus_j": float(row["zeus_j"] or "nan"),
        }


if __name__ == "__main__":
    default = Path(__file__).resolve().parents[2] / "shared/traces/h100"
    print_table(list(score(Path(sys.argv[1]) if sys.argv[1:] else default)))
