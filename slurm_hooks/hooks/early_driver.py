"""Opening the driver while the prolog is still importing, since neither needs the other."""

import threading
from contextlib import suppress

from gpuenergy_magic.meters.backends import open_backend, simulation_setting

_REAL_GPUS = b'\nsimulate = ""\n'
"""As `install` writes it. Reading the configuration properly is most of what is yet to import."""


def open_driver_early(config_path: str) -> None:
    """It only saves time. The hook opens the driver again, and reports any failure then."""

    def open_driver() -> None:
        with suppress(Exception):
            open_backend("")

    with suppress(OSError), open(config_path, "rb") as file:
        if _REAL_GPUS in file.read() and not simulation_setting():
            threading.Thread(target=open_driver, daemon=True).start()
