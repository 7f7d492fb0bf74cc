"""Put this folder first on the path to make a real card pass for another. The card is not changed.

DISGUISE_NAME is the name reported. DISGUISE_HIDE lists any of buffer, instant and counter.
"""

import importlib.machinery
import importlib.util
import os
import sys

_FIELDS = {186: "instant", 83: "counter"}
_CALLS = {"buffer": "nvmlDeviceGetSamples", "counter": "nvmlDeviceGetTotalEnergyConsumption"}


def _disguised():
    here = os.path.dirname(os.path.abspath(__file__))
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("pynvml", others)
    real = sys.modules["pynvml"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(real)
    hidden, field_values = (
        os.environ.get("DISGUISE_HIDE", "").split(","),
        real.nvmlDeviceGetFieldValues,
    )

    def unsupported(*_):
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)

    def fields(handle, numbers):
        values = field_values(handle, numbers)
        for value in values:
            if _FIELDS.get(value.fieldId) in hidden:
                value.nvmlReturn = real.NVML_ERROR_NOT_SUPPORTED
        return values

    real.nvmlDeviceGetFieldValues = fields
    for source in set(hidden) & set(_CALLS):
        setattr(real, _CALLS[source], unsupported)
    if name := os.environ.get("DISGUISE_NAME"):
        real.nvmlDeviceGetName = lambda _handle: name


_disguised()
