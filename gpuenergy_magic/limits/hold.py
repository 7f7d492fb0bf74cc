"""The measured process's handle on a limit. It makes no NVML call: its guardian does."""

import json
import math
import os
import selectors
import subprocess
import weakref
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import msgspec

from ..errors import GpuEnergyError
from ..spawn import python_command
from .changes import Change

ENCLOSING_VARIABLE = "GPUENERGY_ENCLOSING_LIMITS"
"""How `gpuenergy run` tells its command which limits it is nested in."""
_ANSWER_TIMEOUT_S = 30.0
_enclosing: ContextVar[tuple["Hold", ...]] = ContextVar("enclosing", default=())
"""Another thread or task starts with its own, so it overlaps rather than nests."""


def enclosing_ids() -> list[str]:
    inherited = os.environ.get(ENCLOSING_VARIABLE, "").split()
    return inherited + [hold.change.change_id for hold in _enclosing.get() if hold.held]


def checked_watts(limit_w: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(limit_w) < math.inf:
            return float(limit_w)
    raise GpuEnergyError(f"A power limit is a number of watts above 0, not {limit_w!r}.")


class Hold:
    """Limits that are in force from when this is made until `release`, or this process's end."""

    def __init__(self, simulate: str, limits_w: Mapping[str, float]) -> None:
        self.change = Change(limits_w=limits_w, pid=os.getpid(), enclosing=enclosing_ids())
        guardian = _launch("hold", simulate, self.change)
        self._finish = weakref.finalize(self, _finish, guardian, simulate, self.change)
        try:
            answer = _read_answer(guardian) or {
                "error": "The process that sets the power limit ended or hangs. Try `nvidia-smi`."
            }
        except BaseException:
            self.release()
            raise
        if "error" in answer:
            self._finish.detach()
            _dismiss(guardian)
            raise GpuEnergyError(answer["error"])
        self.notes: list[str] = answer["notes"]
        _enclosing.set((*(hold for hold in _enclosing.get() if hold.held), self))

    @property
    def held(self) -> bool:
        return self._finish.alive

    def release(self) -> list[str]:
        """Wait until the earlier limits are back. It returns a message for each that is not."""
        return self._finish() or []


def _launch(task: str, simulate: str, change: Change) -> "subprocess.Popen[bytes]":
    request = msgspec.json.encode(change).decode()
    try:
        return subprocess.Popen(
            python_command(f"{__package__}.guardian", task, simulate, request),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
    except OSError as error:
        raise GpuEnergyError(f"The process that sets limits could not start: {error}") from None


def _read_answer(guardian: "subprocess.Popen[bytes]") -> dict[str, Any] | None:
    assert guardian.stdout is not None
    with selectors.DefaultSelector() as selector:
        selector.register(guardian.stdout, selectors.EVENT_READ)
        line = guardian.stdout.readline() if selector.select(_ANSWER_TIMEOUT_S) else b""
    return json.loads(line) if line else None


def _dismiss(guardian: "subprocess.Popen[bytes]") -> dict[str, Any] | None:
    """Tell a guardian to finish, and return its last answer."""
    with suppress(subprocess.TimeoutExpired):
        lines = guardian.communicate(b"\n", _ANSWER_TIMEOUT_S)[0].splitlines()
        return json.loads(lines[-1]) if lines and not guardian.returncode else None
    return None


def _finish(guardian: "subprocess.Popen[bytes]", simulate: str, change: Change) -> list[str]:
    if os.getpid() != change.pid:  # a fork's copy
        return []
    answer = _dismiss(guardian)
    if answer is None and guardian.returncode is not None:
        with suppress(GpuEnergyError):
            answer = _dismiss(_launch("undo", simulate, change))
    if answer is not None and "notes" in answer:
        return list(answer["notes"])
    reason = answer["error"] if answer else "The driver did not answer."
    return [f"The earlier power limit may not be back. {reason} Check `gpuenergy limit`."]
