"""A card's readings in words. What it lacks is unsupported."""

from collections.abc import Mapping
from typing import Any

UNSUPPORTED = "unsupported"


def reading(value: float | None, unit: str) -> str:
    if value is None:
        return UNSUPPORTED
    figure = f"{value:.0f}" if value >= 1e4 or unit == "MiB" else f"{value:g}"
    return figure + (unit if unit in ("", "%") else f" {unit}")


def switch(state: bool | None) -> str:
    return UNSUPPORTED if state is None else "on" if state else "off"


def allowed_range(limit: Mapping[str, Any]) -> str:
    low_w, high_w = limit["allowed_min_w"], limit["allowed_max_w"]
    return (
        UNSUPPORTED if low_w is None or high_w is None else f"{low_w:g} to {reading(high_w, 'W')}"
    )
