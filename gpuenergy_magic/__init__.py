"""The energy that your NVIDIA GPU work really used.

    with gpuenergy_magic.measure() as m:
        train()
    print(m)

In IPython, `%load_ext gpuenergy_magic` gives `%%gpuenergy`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .version import __version__ as __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .errors import GpuEnergyError
    from .loading import load
    from .measurement import Measurement, measure
    from .meters.nvidia.burn import burn
    from .notebook.monitor import monitor
    from .recording.labelling import count, label
    from .study.comparisons.compare import Comparison, compare
    from .study.profiles.profile import Profile, profile
    from .study.repeats.repeat import Repeated, repeat
    from .study.sessions.session import Session
    from .study.sweeps.sweep import Sweep, sweep
    from .study.totals.adding_up import total
    from .study.totals.total_report import Total

# Each name is imported on first use, so that importing the package costs nothing.
_HOMES = {
    "Comparison": "study.comparisons.compare",
    "Profile": "study.profiles.profile",
    "profile": "study.profiles.profile",
    "Repeated": "study.repeats.repeat",
    "Session": "study.sessions.session",
    "monitor": "notebook.monitor",
    "Sweep": "study.sweeps.sweep",
    "compare": "study.comparisons.compare",
    "repeat": "study.repeats.repeat",
    "sweep": "study.sweeps.sweep",
    "Total": "study.totals.total_report",
    "total": "study.totals.adding_up",
    "GpuEnergyError": "errors",
    "Measurement": "measurement",
    "burn": "meters.nvidia.burn",
    "count": "recording.labelling",
    "label": "recording.labelling",
    "load": "loading",
    "measure": "measurement",
}

__all__ = [
    "Comparison",
    "GpuEnergyError",
    "Measurement",
    "Profile",
    "Repeated",
    "Session",
    "Sweep",
    "Total",
    "burn",
    "compare",
    "count",
    "label",
    "load",
    "measure",
    "monitor",
    "profile",
    "repeat",
    "sweep",
    "total",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: "InteractiveShell") -> None:
    import_module(".notebook.extension", __name__).load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    import_module(".notebook.extension", __name__).unload(shell)
