"""What a program and its follower tell each other, through files in the sampler's directory."""

import math
import os
import pickle
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ...clock import next_multiple_s
from ...meters.protocol import Pace

SETUP, NOTES, SO_FAR = ".setup", ".notes", ".so-far"
"""The endings of the files' names. The follower writes only the last."""
DRAIN_TAKES_S = 0.02
"""The sampler has written a buffer's samples this long after they were due."""


class Notes(NamedTuple):
    """What only the program knows."""

    labels: Sequence[tuple[float, str]] = ()
    """The newest few."""
    label_count: int = 0
    work: tuple[float, str] | None = None
    is_read: bool = False
    """The program has asked for the figures so far."""
    end_s: float | None = None
    settled: bool = False
    """The sensors have caught up with the end."""
    exit_status: int | None = None


class SoFar(NamedTuple):
    """A window's figures for its first `duration_s`, by UUID. NaN is unknown."""

    duration_s: float
    energies_j: Mapping[str, float]
    powers_w: Mapping[str, float]
    complete: bool
    made_s: float = 0.0
    log_closed: bool = False
    log_problem: str | None = None

    @property
    def energy_j(self) -> float:
        return sum_of_known(self.energies_j)

    @property
    def power_w(self) -> float:
        return sum_of_known(self.powers_w)


def sum_of_known(values: Mapping[str, float]) -> float:
    known = [value for value in values.values() if not math.isnan(value)]
    return sum(known) if known else math.nan


def next_samples_s(time_s: float) -> float:
    """When the sampler will next have written samples."""
    return next_multiple_s(time_s - DRAIN_TAKES_S, Pace.drain_s) + DRAIN_TAKES_S


def send(path: str, message: object) -> None:
    """Replace a file's message. With a full disk the last one stands."""
    draft = f"{path}.{threading.get_ident()}"
    with suppress(OSError):
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            pickle.dump(message, file)
        os.replace(draft, path)


def receive(path: str) -> Any:
    """A file's message, or None."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        return pickle.loads(os.read(descriptor, os.fstat(descriptor).st_size))
    finally:
        os.close(descriptor)


def discard(stem: str) -> None:
    """Remove the files, which ends the follower."""
    for ending in (SETUP, NOTES, SO_FAR):
        with suppress(OSError):
            os.unlink(stem + ending)
