"""A result's figures for other tools: flat numbers for a tracker, and data frames."""

import math
import re
from collections.abc import Mapping
from types import ModuleType

from ..errors import GpuEnergyError
from ..report.model import Row

_ALWAYS_GIVEN = ("energy_j", "uncertainty_j", "duration_s")
_DERIVED = ("mean_power_w", "energy_per_unit_j", "units_per_j")
_OF_A_LABEL = (*_ALWAYS_GIVEN, "complete", "energy_per_unit_j")


def import_pandas() -> ModuleType:
    try:
        import pandas
    except ImportError:
        raise GpuEnergyError(
            "A DataFrame needs pandas: `pip install pandas`. Saving as .csv does not."
        ) from None
    return pandas


def label_rows(source: object) -> dict[str, Row]:
    """Return the figures of each label in a result's `by_label`, if it has any."""
    labels, unnamed = getattr(source, "by_label", {}), "unnamed"
    while unnamed in labels:
        unnamed += "-"
    return {
        label or unnamed: {name: getattr(usage, name) for name in _OF_A_LABEL}
        for label, usage in labels.items()
    }


def label_columns(source: object) -> Row:
    """Return the known figures of a result's labels, as columns such as "train/energy_j"."""
    rows = label_rows(source).items()
    return {f"{label}/{k}": v for label, row in rows for k, v in row.items() if v is not None}


def flat_numbers(source: object, parts: Mapping[str, Row]) -> dict[str, float]:
    """Return a result's own numbers, and those of its named parts under "PART/NAME"."""
    own = vars(source) | {name: getattr(source, name, None) for name in _DERIVED}
    own["work"] = getattr(own.get("work"), "count", None)
    counts = getattr(source, "counts", {})
    own |= {f"counts/{_key(unit)}": count for unit, count in counts.items()}
    for unit, cost in getattr(source, "unit_costs", {}).items():
        own |= {f"unit_costs/{_key(unit)}/{name}": value for name, value in vars(cost).items()}
    flat, prefixes = _numbers(own), set()
    for position, (part, row) in enumerate(parts.items(), 1):
        prefix = _key(part)
        while prefix in prefixes:
            prefix += f"_{position}"
        prefixes.add(prefix)
        flat |= {f"{prefix}/{name}": value for name, value in _numbers(row).items()}
    return flat


def _key(name: str) -> str:
    """Return a name with only the characters that MLflow allows in a key."""
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:200] or "_"


def _numbers(values: Mapping[str, object]) -> dict[str, float]:
    """Keep the numbers. True becomes 1, since MLflow refuses it."""
    unknown = {name: math.nan for name in _ALWAYS_GIVEN if name in values}
    return unknown | {k: float(v) for k, v in values.items() if isinstance(v, int | float)}
