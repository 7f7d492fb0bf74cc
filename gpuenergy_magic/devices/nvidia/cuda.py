"""The CUDA driver API, through ctypes: the order of the GPUs, contexts, and timing by events."""

import ctypes
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...system.clock import now_s
from ...system.processes import python_command

LIBRARY = "libcuda.so.1"
_LEGACY_STREAM = ctypes.c_void_p(1)
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_ERROR_NOT_READY = 600
_ERROR_STREAM_CAPTURE_IMPLICIT = 906

_ANCHOR_AGE_S = 1.0
"""The driver gives elapsed times as 32-bit floats, so an anchor must not grow old."""
_ANCHOR_WAIT_S = 0.0003
"""An anchor takes some 10 µs, unless the driver has put our stream behind another."""
_FIRST_ANCHOR_WAIT_S = 1.0
_MOST_PENDING = 2048  # More than CUDA's queue of launches holds.

Reached = Callable[[float], None]
"""A function that is given the time at which the GPU reached an event."""


def bus_ids_in_cuda_order(environment: dict[str, str]) -> list[str] | None:
    """Return the bus id of each CUDA ordinal, or None if CUDA does not start.

    Another process asks, since initialising CUDA here would fix this one's visible devices.
    """
    import subprocess

    try:
        answer = subprocess.run(
            python_command(__name__),
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=8,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return [normal_bus_id(bus_id) for bus_id in answer.stdout.split()]


def main() -> None:
    """Print the bus ids, in the process that `bus_ids_in_cuda_order` starts."""
    library = ctypes.CDLL(LIBRARY)
    count, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for ordinal in range(count.value):
        library.cuDeviceGetPCIBusId(text, len(text), ordinal)
        print(text.value.decode())


def normal_bus_id(bus_id: str) -> str:
    """Return a PCI id in one spelling. NVML writes its domain with eight digits, and CUDA four."""
    domain, _, rest = bus_id.partition(":")
    return f"{int(domain, 16):04x}:{rest.lower()}"


def loaded_library() -> ctypes.CDLL | None:
    """Return the driver library, if this process has loaded it already."""
    try:
        return ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def current_context(library: ctypes.CDLL) -> int | None:
    """Return this thread's context, if it has one."""
    context = ctypes.c_void_p()
    return None if library.cuCtxGetCurrent(ctypes.byref(context)) else context.value


def context_id(library: ctypes.CDLL, context: int) -> int | None:
    """Return a context's unique number: None if it was destroyed, and 0 before CUDA 12."""
    if not hasattr(library, "cuCtxGetId"):
        return 0
    number = ctypes.c_ulonglong()
    failed = library.cuCtxGetId(ctypes.c_void_p(context), ctypes.byref(number))
    return None if failed else number.value


def live_contexts(library: ctypes.CDLL) -> list[int]:
    """Return each primary context that exists, and this thread's context. None is created.

    There are none before CUDA is initialised, nor in a fork of a process that had initialised it.
    """
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    if library.cuDeviceGetCount(ctypes.byref(count)):
        return []
    contexts, primary = [current_context(library)], ctypes.c_void_p()
    for ordinal in range(count.value):
        if (
            not library.cuDeviceGet(ctypes.byref(device), ordinal)
            and not library.cuDevicePrimaryCtxGetState(
                device, ctypes.byref(flags), ctypes.byref(active)
            )
            and active.value
            and not library.cuDevicePrimaryCtxRetain(ctypes.byref(primary), device)
        ):
            library.cuDevicePrimaryCtxRelease_v2(device)  # whoever made it still holds it
            contexts.append(primary.value)
    return [context for context in dict.fromkeys(contexts) if context]


def is_capturing(library: ctypes.CDLL, context: int) -> bool:
    """Return whether any thread is capturing a graph on a blocking stream. Asking is harmless.

    The driver can say this of a non-blocking stream only if we name the stream.
    """
    if not hasattr(library, "cuStreamIsCapturing"):  # a driver from before graphs
        return False
    unused = ctypes.byref(ctypes.c_int())
    with made_current(library, context) as current:
        status = current and library.cuStreamIsCapturing(_LEGACY_STREAM, unused)
    return bool(status == _ERROR_STREAM_CAPTURE_IMPLICIT)


def synchronize(library: ctypes.CDLL, context: int) -> None:
    """Wait for the work on all of a context's streams. It spoils any graph capture there."""
    with made_current(library, context) as current:
        if current:
            library.cuCtxSynchronize()


@contextmanager
def made_current(library: ctypes.CDLL, context: int) -> Iterator[bool]:
    """Make a context this thread's for a while. It gives False if the driver refuses."""
    already = context == current_context(library)
    pushed = not already and not library.cuCtxPushCurrent_v2(ctypes.c_void_p(context))
    try:
        yield already or pushed
    finally:
        if pushed:
            library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


class EventClock:
    """Finds when the GPU reached points in its queue of work, on the host's clock, without waiting.

    An event is recorded behind the queued work. Its time is then measured from an anchor: an event
    on an idle stream of our own, which the GPU reaches at once. An `EventClock` serves one CUDA
    context, which must be current when it is called.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._cuda = library
        self._pending: deque[tuple[ctypes.c_void_p, Reached]] = deque()
        self._free: list[ctypes.c_void_p] = []
        self._own_stream = ctypes.c_void_p()
        self._anchor: ctypes.c_void_p | None = None
        self._anchor_s = self._anchor_due_s = 0.0

    def record(self, stream: int, reached: Reached) -> None:
        """Have a later `collect` call `reached(time_s)`. In a graph's capture, nothing is dated."""
        capturing, handle = ctypes.c_int(), ctypes.c_void_p(stream)
        if self._cuda.cuStreamIsCapturing(handle, ctypes.byref(capturing)) or capturing.value:
            return
        if len(self._pending) < _MOST_PENDING and (event := self._recorded(handle)):
            self._pending.append((event, reached))
        self.collect()

    def collect(self, *, last: bool = False) -> None:
        """Report the events that the GPU has reached. With `last`, the rest count as now."""
        # In the default mode, asking about an event spoils a capture in any other thread.
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        self._cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            self._collect(last)
        finally:
            self._cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def _collect(self, last: bool) -> None:
        if self._pending and now_s() >= self._anchor_due_s:
            self._renew_anchor()
        elapsed_ms = ctypes.c_float()
        while self._pending:
            event, reached = self._pending[0]
            status = self._cuda.cuEventElapsedTime(ctypes.byref(elapsed_ms), self._anchor, event)
            if status == _ERROR_NOT_READY and not last:
                return
            self._pending.popleft()
            self._free.append(event)
            if status in (0, _ERROR_NOT_READY):
                reached(now_s() if status else self._anchor_s + elapsed_ms.value / 1e3)

    def _renew_anchor(self) -> None:
        self._anchor_due_s = now_s() + _ANCHOR_AGE_S
        if not self._own_stream and self._cuda.cuStreamCreate(
            ctypes.byref(self._own_stream), _STREAM_NON_BLOCKING
        ):
            return
        if (event := self._recorded(self._own_stream)) is None:
            return
        deadline_s = now_s() + (_ANCHOR_WAIT_S if self._anchor else _FIRST_ANCHOR_WAIT_S)
        while (
            status := self._cuda.cuEventQuery(event)
        ) == _ERROR_NOT_READY and now_s() < deadline_s:
            pass
        seen_s = now_s()
        # A thread that lost the GIL meanwhile does not know when the event came.
        if status == 0 and (seen_s < deadline_s or not self._anchor):
            event, self._anchor, self._anchor_s = self._anchor, event, seen_s
        if event:
            self._free.append(event)

    def _recorded(self, stream: ctypes.c_void_p) -> ctypes.c_void_p | None:
        event = self._free.pop() if self._free else ctypes.c_void_p()
        if not event and self._cuda.cuEventCreate(ctypes.byref(event), 0):
            return None
        return None if self._cuda.cuEventRecord(event, stream) else event
