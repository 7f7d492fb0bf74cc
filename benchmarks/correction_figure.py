"""Draws docs/images/correction.png: raw, corrected and metered power for one step of load.

It needs matplotlib, and ../shared/traces/metered.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import metered
import numpy as np

FOLDER = metered.METERED / "rtx3090-step"
TARGET = Path(__file__).parents[1] / "docs" / "images" / "correction.png"
CREDIT = (
    "Log and meter: Z. Yang, K. Adamek and W. Armour (arXiv 2312.02741), "
    "JimZeyuYang/GPU_Power_Benchmark, MIT licence"
)
METER_ROWS = 10


def draw() -> None:
    measured = metered.load(FOLDER)
    series, load = measured.gpus[0].series, measured.phases[-1]
    meter = np.loadtxt(FOLDER / "meter.csv", delimiter=",", skiprows=1)
    meter = meter[: len(meter) // METER_ROWS * METER_ROWS].reshape(-1, METER_ROWS, 2).mean(axis=1)

    figure, axes = plt.subplots(figsize=(8, 4), dpi=130)
    axes.axvspan(load.start_s, load.end_s, color="0.95")
    axes.text(load.start_s + 0.1, 12, "The load runs", color="0.35")
    axes.plot(*meter.T, color="0.45", linewidth=1, label="External meter")
    axes.step(series.time_s, series.raw_w, "#D55E00", where="post", label="Raw power.draw")
    axes.step(series.time_s, series.corrected_w, "#0072B2", where="post", label="Corrected")
    axes.set(xlim=(0.3, 9.5), ylim=(0, None), xlabel="Time (s)", ylabel="Power (W)")
    axes.set_title("An RTX 3090 reports the mean of the last second", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.45, 0.2), frameon=False)
    figure.text(0.01, 0.012, CREDIT, fontsize=7.5, color="0.35")
    figure.tight_layout(rect=(0, 0.03, 1, 1))
    TARGET.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(TARGET, metadata={"Software": None})


if __name__ == "__main__":
    draw()
