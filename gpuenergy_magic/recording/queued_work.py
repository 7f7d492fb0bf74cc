"""Waiting for queued GPU work, or dating a label by when the GPU gets through it.

Neither imports a framework or makes a CUDA context.
"""

import atexit
import ctypes
import math
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from ..devices.nvidia import cuda
from ..devices.nvidia.cuda import EventClock, Reached
from ..system.clock import now_s
from ..system.platforms import at_fork

_SEARCH_AGAIN_S = 0.01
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
_clocks: dict[tuple[int, int | None], EventClock] = {}
"""For each CUDA context, by its handle and its id. A reset keeps the handle and changes the id."""
_busy = threading.Lock()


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
    """Ask PyTorch and CuPy, since the driver does not report captures on non-blocking streams."""
    if torch is not None:
        with suppress(Exception):
            in_use = torch.cuda.is_initialized() and _has_torch_context(
                torch, torch.cuda.current_device()
            )
            if in_use and torch.cuda.is_current_stream_capturing():
                return True
    if cupy is not None and library is not None and cuda.current_context(library):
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


def when_reached(reached: Reached) -> None:
    """Call `reached(time_s)` once the GPU gets here. Never, if this thread has not used CUDA."""
    library = _seen.library()
    context = library and cuda.current_context(library)
    # A signal handler may find the lock held by the thread that it runs on.
    if library and context and _busy.acquire(timeout=0.01):
        try:
            if (context_id := cuda.context_id(library, context)) is None:
                return
            if (key := (context, context_id)) not in _clocks:
                _clocks[key] = EventClock(library)
            with suppress(AttributeError):  # a driver from before CUDA 11
                _clocks[key].record(_current_stream(), reached)
        finally:
            _busy.release()


def collect_dates(*, last: bool) -> None:
    """Make the `when_reached` calls that are due. With `last`, give up waiting for the rest."""
    if _clocks and (library := _seen.library()) and _busy.acquire(timeout=1):
        try:
            # Only contexts that are known to be alive: the driver crashes on a dead handle.
            with suppress(AttributeError):
                for context in cuda.live_contexts(library):
                    if clock := _clocks.get((context, cuda.context_id(library, context))):
                        with cuda.made_current(library, context) as current:
                            if current:
                                clock.collect(last=last)
        finally:
            _busy.release()


def _current_stream() -> int:
    """Return PyTorch's or CuPy's stream in this thread, or else CUDA's default one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    with suppress(Exception):
        if (
            torch
            and torch.cuda.is_initialized()
            and (own := torch.cuda.current_stream().cuda_stream)
        ):
            return int(own)
    with suppress(Exception):
        if cupy:
            return int(cupy.cuda.get_current_stream().ptr)
    return 0


at_fork(after_in_child=_clocks.clear)
atexit.register(collect_dates, last=False)  # for a `gpuenergy run` above us
