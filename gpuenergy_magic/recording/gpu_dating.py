"""Dating labels when the GPU reaches them, on the stream that the user's framework is using."""

import atexit
import sys
import threading
from contextlib import suppress

from ..meters.nvidia import cuda
from ..meters.nvidia.cuda_events import EventClock, Reached
from ..platforms import at_fork
from .queued_work import driver_library

_clocks: dict[int, EventClock] = {}
"""For each CUDA context."""
_busy = threading.Lock()


def when_reached(reached: Reached) -> None:
    """Have `reached(time_s)` called later. It never is where this thread has not used CUDA."""
    library = driver_library()
    context = library and cuda.current_context(library)
    # A signal handler may find the lock held by the thread that it runs on.
    if library and context and _busy.acquire(timeout=0.01):
        try:
            with suppress(AttributeError):  # a driver from before CUDA 11
                clock = _clocks.get(context) or _clocks.setdefault(context, EventClock(library))
                clock.record(_current_stream(), reached)
        finally:
            _busy.release()


def collect_dates(*, last: bool) -> None:
    """Report what the GPU has reached. With `last`, give up waiting for the rest."""
    if _clocks and (library := driver_library()) and _busy.acquire(timeout=1):
        try:
            for context, clock in _clocks.items():
                with cuda.made_current(library, context) as current:
                    if current:
                        clock.collect(last=last)
        finally:
            _busy.release()


def _current_stream() -> int:
    """PyTorch's or CuPy's stream in this thread, or else CUDA's default one."""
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
