"""Opening the host's devices, or the simulated ones that stand in for them."""

import os

from .protocol import Backend

SIMULATE_VARIABLE = "GPUENERGY_SIMULATE"


def simulation_setting() -> str:
    """The value of GPUENERGY_SIMULATE, or "" when it asks for the real GPU."""
    setting = os.environ.get(SIMULATE_VARIABLE, "").strip()
    return "" if setting.lower() in ("0", "false", "no", "off") else setting


def open_backend(simulate: str) -> Backend:
    """Connect to the driver. `simulate` takes what GPUENERGY_SIMULATE does; "" is the real one."""
    from .nvidia.backend import NvidiaBackend

    return NvidiaBackend(simulate)
