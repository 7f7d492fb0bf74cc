"""The accuracy table that the recorded and the live benchmark both print."""

from collections import defaultdict

import numpy as np


def print_table(rows):
    """Each row has a `group`, `energy_j`, `uncertainty_j`, `reference_j` and maybe `zeus_j`."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["group"]].append(row)
    print("| Bursts | n | Median error | 95th percentile | Interval | Holds | Zeus, median |")
    print("|---|---|---|---|---|---|---|")
    for name, members in groups.items():
        energy_j, width_j, reference_j, zeus_j = (
            np.array([row.get(key) for row in members], float)
            for key in ("energy_j", "uncertainty_j", "reference_j", "zeus_j")
        )
        error = np.abs(energy_j / reference_j - 1)
        zeus = np.abs(zeus_j / reference_j - 1)[~np.isnan(zeus_j)]
        print(
            f"| {name} | {len(members)} | {np.median(error):.2%} | {np.percentile(error, 95):.2%} "
            f"| ±{np.median(width_j / reference_j):.1%} "
            f"| {np.mean(np.abs(energy_j - reference_j) <= width_j):.0%} "
            f"| {f'{np.median(zeus):.1%}' if len(zeus) else ''} |"
        )
    held = [abs(row["energy_j"] - row["reference_j"]) <= row["uncertainty_j"] for row in rows]
    print(f"\nThe interval held the reference in {sum(held)} of {len(held)} ({np.mean(held):.0%}).")
