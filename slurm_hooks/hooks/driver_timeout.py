"""Calling the GPU driver, which may never answer, with a time limit."""

import threading
from collections.abc import Callable
from typing import TypeVar

from gpuenergy_magic.errors import GpuEnergyError

T = TypeVar("T")


def ask_driver(function: Callable[[], T], timeout_s: float) -> T:
    """Call a function in a thread, which is left behind if it hangs: NVML cannot be interrupted."""
    answers: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            answers.append(function())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout_s)
    if answers:
        return answers[0]
    if errors:
        raise errors[0]
    raise GpuEnergyError(f"The driver did not answer in {timeout_s:.1f} s.")
