"""Waiting for queued GPU work, with no import of a framework and no new CUDA context."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from typing import Any

from ..clock import now_s
from ..meters.nvidia import cuda

_SEARCH_AGAIN_S = 0.0005
"""Finding no driver takes 60 µs, too long for every label. Starting CUDA takes 0.1 s or more."""


class _Seen:
    """What this process, or the one that it was forked from, has seen of CUDA."""

    def __init__(self) -> None:
        self.user_pid: int | None = None
        """The process that had a context or a JAX backend. Its forks can wait for neither."""
        self._library: ctypes.CDLL | None = None
        self._searched_s = -math.inf

    def library(self) -> ctypes.CDLL | None:
        if self._library is None and now_s() > self._searched_s + _SEARCH_AGAIN_S:
            self._library, self._searched_s = cuda.loaded_library(), now_s()
        return self._library


_seen = _Seen()


def driver_library() -> ctypes.CDLL | None:
    """CUDA's driver, if this process has loaded it."""
    return _seen.library()


def wait_for_gpu() -> None:
    """Return once the work that any library has queued is done, unless a graph is being captured.

    Waiting during a capture would spoil it.
    """
    if _seen.user_pid not in (None, os.getpid()):
        return
    library, contexts = _seen.library(), []
    if library is not None:
        with suppress(AttributeError):  # a driver from before CUDA 11
            contexts = cuda.live_contexts(library)
        if not contexts:
            return
        _seen.user_pid = os.getpid()
        if any(cuda.is_capturing(library, context) for context in contexts):
            return
    torch, cupy, jax = map(sys.modules.get, ("torch", "cupy", "jax"))
    if _framework_is_capturing(torch, cupy, library):
        return
    # A framework's failure is the user's to see, at their own next call to it.
    if torch is not None and not contexts:
        with suppress(Exception):
            _wait_for_torch(torch)
    if jax is not None:
        with suppress(Exception):
            _wait_for_jax(jax)
    if library is not None:
        for context in contexts:
            cuda.synchronize(library, context)


def _framework_is_capturing(torch: Any, cupy: Any, library: ctypes.CDLL | None) -> bool:
    """Their streams may be non-blocking, and the driver does not tell of captures on those."""
    if torch is not None:
        with suppress(Exception):
            in_use = torch.cuda.is_initialized() and _has_torch_context(
                torch, torch.cuda.current_device()
            )
            if in_use and torch.cuda.is_current_stream_capturing():
                return True
    if cupy is not None and library is not None and cuda.has_current_context(library):
        with suppress(Exception):
            return bool(cupy.cuda.get_current_stream().is_capturing())
    return False


def _has_torch_context(torch: Any, ordinal: int) -> bool:
    probe = getattr(getattr(torch, "_C", None), "_cuda_hasPrimaryContext", None)
    return ordinal == torch.cuda.current_device() if probe is None else bool(probe(ordinal))


def _wait_for_torch(torch: Any) -> None:
    if torch.cuda.is_initialized():
        for ordinal in range(torch.cuda.device_count()):
            if _has_torch_context(torch, ordinal):
                torch.cuda.synchronize(ordinal)


def _wait_for_jax(jax: Any) -> None:
    """JAX may still hold work on the host, which synchronising the device would miss."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is not None and bridge.backends_are_initialized():
        _seen.user_pid = os.getpid()
        for array in jax.live_arrays():
            if not array.is_deleted() and not array.is_ready():
                array.block_until_ready()
