"""Noticing several GPUs that take turns in a log which has no column to tell them apart."""

import numpy as np

from ...errors import GpuEnergyError
from ...estimate.arrays import Floats
from .column_roles import POWER_ROLES
from .log_rows import GpuRows

_MOST_GPUS = 16
_ONE_ROUND_S = 0.25
_TIMER_S = 0.017


def refuse_mixed_gpus(gpu: GpuRows, name: str, tick_s: float) -> None:
    """Read as one GPU, they would give a fraction of the energy with no sign of it."""
    if gpu.facts.keys() & {"uuid", "index", "bus_id", "serial"}:
        return
    first = gpu.first_rows
    for count in range(2, min(_MOST_GPUS, gpu.count // 3) + 1):
        bunched = "time" in first and _bunched(first["time"], count, tick_s)
        if bunched or any(_take_turns(first[r], count) for r in POWER_ROLES if r in first):
            raise GpuEnergyError(
                f"{name} seems to hold several GPUs ({count}) that take turns, and no index, uuid "
                f"or pci.bus_id column tells them apart. Give --gpu-count {count} if so, or "
                "--gpu-count 1 if it is one GPU."
            )


def _bunched(time_s: Floats, count: int, tick_s: float) -> bool:
    """nvidia-smi writes a row for each GPU within moments, and then sleeps."""
    spans_s = np.abs(np.diff(time_s))
    rounds_s = spans_s[: len(spans_s) // count * count].reshape(-1, count)
    if len(rounds_s) < 2:
        return False
    ordered_s = np.sort(rounds_s, axis=1)
    wait_s, step_s = ordered_s[:, -1], ordered_s[:, -2]
    # Rounded stamps, or a coarse timer, also lengthen every so many steps of one GPU.
    longer_s = np.maximum(1.7 * step_s, step_s + max(1.5 * tick_s, _TIMER_S))
    clear = (wait_s > np.minimum(3 * step_s, longer_s)) & (step_s < _ONE_ROUND_S)
    # The long wait keeps its place in the round, but for a restart or a lost line.
    places = rounds_s.argmax(axis=1)
    return bool(clear.mean() > 0.8 and (np.diff(places) == 0).mean() > 0.8)


def _take_turns(power_w: Floats, count: int) -> bool:
    """Power jumps in nearly every round, and yet is back where it was after each."""
    power_w = power_w[~np.isnan(power_w)]
    rounds_w = power_w[: len(power_w) // count * count].reshape(-1, count)
    if len(rounds_w) < 6:
        return False
    jumps_w = np.abs(np.diff(power_w))
    drift_w = np.abs(np.diff(rounds_w, axis=0)).mean()
    return bool(np.quantile(jumps_w, 0.6) > max(0.5, 5 * drift_w))
