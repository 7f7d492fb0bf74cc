"""The two interfaces that a source of GPUs implements: a `Backend`, and the `Device`s it opens."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from .hangs import ask_each
from .possible import possible_limits
from .protocol import Board, Inventory, LimitState, MeterError, Status


class Device(Protocol):
    """One open GPU. A reading that fails is None. Only a GPU that is gone raises `MeterError`."""

    def buffer(self, after_us: int) -> list[tuple[int, float]]:
        """Return the driver's power samples that are newer than a stamp, as (Unix µs, watts)."""

    def instant_w(self) -> float | None: ...

    def average_w(self) -> float | None: ...

    def counter_j(self) -> float | None:
        """Return the energy since the driver was loaded. A read costs 3 to 4 ms of CPU."""

    def status(self) -> Status: ...

    def requested_limit_w(self) -> float | None: ...

    def limits(self) -> LimitState: ...

    def set_limit_w(self, limit_w: float) -> None:
        """Set the power limit, or raise `MeterError` if the driver refuses."""

    def process_ids(self) -> list[int] | None:
        """Return the processes that hold a compute context, as the driver numbers them."""

    def details(self) -> dict[str, Any]:
        """Return the modes and health of the card, as `gpuenergy devices --json` shows them."""


class Backend(ABC):
    """A connection to a driver, real or simulated. Its methods raise `MeterError`."""

    simulated: bool
    times_closed = 0  # A `Device` that was opened before the last close must be opened again.

    @abstractmethod
    def open(self) -> None:
        """Connect to the driver now, so that the next use need not wait for it."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the driver, so that a laptop's GPU can sleep. `device` connects again."""

    @abstractmethod
    def version(self) -> str:
        """Return the driver's version."""

    @abstractmethod
    def cuda_version(self) -> str | None:
        """Return the newest version of CUDA that the driver supports."""

    @abstractmethod
    def count(self) -> int:
        """Return how many GPUs the driver counts, with those that it will not open."""

    @abstractmethod
    def board(self, index: int) -> Board:
        """Identify the GPU at one of the driver's indices."""

    @abstractmethod
    def in_cuda_order(self, boards: list[Board]) -> list[Board]:
        """Sort the boards as CUDA does by default."""

    @abstractmethod
    def device(self, uuid: str) -> Device:
        """Open a GPU."""

    def inventory(self) -> Inventory:
        """Identify every GPU that the driver counts. One that hangs does not hold up the rest."""
        boards, refused = [], []
        answers = ask_each(partial(self.board, index) for index in range(self.count()))
        for index, answer in enumerate(answers):
            if isinstance(answer, MeterError):
                refused.append(f"GPU {index} could not be opened. {answer}")
            else:
                boards.append(answer)
        order = self.in_cuda_order(boards)
        return Inventory([replace(one, cuda_rank=order.index(one)) for one in boards], refused)

    def limit_state(self, uuid: str) -> LimitState:
        """Return a GPU's power limits, without any that are impossible."""
        return possible_limits(self.device(uuid).limits())

    def set_limit_w(self, uuid: str, limit_w: float) -> None:
        self.device(uuid).set_limit_w(limit_w)
