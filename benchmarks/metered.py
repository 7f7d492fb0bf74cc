"""`power.draw` logs against an external meter: ../shared/traces/metered, or the folder given.

Targets: on the step logs, windows of 0.5 s and more are within 8%, and within 3 points of the
card's whole-load error. On the square wave there is a warning, and the interval, with 5% for gain,
holds the meter's figure. The recordings are by Yang, Adamek and Armour (arXiv 2312.02741).
"""

import csv
import sys
from pathlib import Path

import gpuenergy_magic as ge

METERED = Path(__file__).parents[2] / "shared" / "traces" / "metered"
CARDS = {"a100": "A100", "k40m": "Tesla K40m", "rtx3090": "RTX 3090", "rtx4090": "RTX 4090"}


def load(folder: Path) -> ge.Measurement:
    """From `power.draw` alone: the other power columns are given names that mean nothing."""
    log = folder / "nvidia-smi.csv"
    header = log.read_text().partition("\n")[0]
    return ge.load(
        log,
        gpu_name=CARDS[folder.name.partition("-")[0]],
        columns=header.replace("power.draw.", "unused."),
        windows=folder / "windows.csv",
    )


def references_j(folder: Path) -> list[float]:
    with (folder / "windows.csv").open() as file:
        return [float(row["reference_j"]) for row in csv.DictReader(file)]


def score(folder: Path) -> bool:
    measured, meter_j = load(folder), references_j(folder)
    whole_error = measured.phases[-1].energy_j / meter_j[-1] - 1
    print(f"\n{folder.name}: {measured.gpus[0].profile.name}")
    print(f"  {'window':14}{'raw':>8}{'corrected':>11}{'interval':>10}")
    met = []
    for phase, reference_j in zip(measured.phases, meter_j, strict=True):
        error, interval = phase.energy_j / reference_j - 1, phase.uncertainty_j / reference_j
        if folder.name.endswith("square"):
            warned = any("interval is wide" in warning for warning in measured.warnings)
            met.append(warned and abs(error) <= interval + 0.05)
        elif phase.duration_s > 0.499:
            met.append(abs(error) <= 0.08 and abs(error - whole_error) <= 0.03)
        raw = phase.uncorrected_energy_j / reference_j - 1
        verdict = "" if not met else "met" if met[-1] else "MISSED"
        print(f"  {phase.label:14}{raw:+8.1%}{error:+11.1%}{interval:10.1%}  {verdict}")
    return all(met)


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else METERED
    folders = sorted(log.parent for log in root.glob("*/nvidia-smi.csv"))
    if not folders:
        sys.exit(f"There are no recordings in {root}.")
    verdicts = [score(folder) for folder in folders]
    sys.exit(0 if all(verdicts) else 1)
