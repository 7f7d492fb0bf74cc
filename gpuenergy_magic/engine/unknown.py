"""Arithmetic in which None is unknown, and never zero."""

from collections.abc import Iterable


def known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
