"""A load that needs only the driver: copies within GPU memory, or a simulated load."""

import ctypes
import math
import os
from functools import cache

from ..errors import GpuEnergyError
from ..system.clock import now_s, sleep
from .backends import simulation_setting
from .nvidia import cuda
from .selection import select_boards
from .simulated.cards import speed_under_limit
from .simulated.simulated_device import SimulatedBackend
from .simulated.world import World

_BUFFER_BYTES = 256 << 20
_CYCLE_S = 0.004  # Below full load, work and rest take turns about this often.
_SLOW_LIMITER_S = 2.0
"""After a rest, a simulated card with a slow limiter keeps its full clock for this long."""


def burn(duration_s: float, level: float = 1.0, *, gpu: int = 0) -> None:
    """Keep a GPU busy, to try gpuenergy without a framework.

    `level`, above 0 and up to 1, is how hard it works. `gpu` is a CUDA ordinal. A real GPU gets a
    CUDA context and 512 MiB of buffers. On the simulated one, a power limit makes it take longer.
    """
    if not (0 <= duration_s < math.inf and 0 < level <= 1):
        raise GpuEnergyError(
            "burn() takes a duration of 0 s or more, and a level above 0, up to 1."
        )
    if setting := simulation_setting():
        _burn_simulated(setting, duration_s, level, gpu)
    else:
        _copier(gpu).run(duration_s, level)


@cache
def _simulated_gpu(setting: str, gpu: int, _visible: str | None, pid: int) -> tuple[World, int]:
    """Show this process on a simulated GPU, once. Return the GPU's world and its index there."""
    backend = SimulatedBackend(setting)
    index = select_boards(backend.inventory().boards, gpu, os.environ)[0].index
    backend.world.add_context(index, pid)
    return backend.world, index


def _burn_simulated(setting: str, duration_s: float, level: float, gpu: int) -> None:
    world, index = _simulated_gpu(setting, gpu, os.environ.get("CUDA_VISIBLE_DEVICES"), os.getpid())
    start_s = now_s()
    world.refresh()
    model = world.models[index]
    demand_w = level * (model.full_load_w - model.idle_w)
    allowed_w = world.requested_limits_w[index] - model.idle_w
    if world.has_fault("slow_limiter", index, start_s):
        with world.lock:
            busy_s = world.waveforms[index].busy_s(start_s - 2 * _SLOW_LIMITER_S, start_s)
        allowed_w = allowed_w if busy_s >= _SLOW_LIMITER_S else math.inf
    end_s = start_s + duration_s / speed_under_limit(demand_w, allowed_w)
    # In pieces, so that a killed process does not leave its load behind.
    while start_s < end_s:
        piece_end_s = min(end_s, start_s + 0.5)
        world.add_load(index, start_s, piece_end_s, demand_w)
        try:
            sleep(piece_end_s - now_s())
        except BaseException:
            world.add_load(index, min(now_s(), piece_end_s), piece_end_s, -demand_w)
            raise
        start_s = piece_end_s


class _Copier:
    """Loads a real GPU by copying one buffer of its memory to another."""

    def __init__(self, ordinal: int) -> None:
        try:
            self._library = ctypes.CDLL(cuda.LIBRARY)
        except OSError:
            raise GpuEnergyError(
                f"The CUDA driver ({cuda.LIBRARY}) was not found. Install the NVIDIA driver, or "
                "set GPUENERGY_SIMULATE=1 to use the simulated GPU."
            ) from None
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._context = context.value or 0
        self._buffers = (ctypes.c_uint64(), ctypes.c_uint64())
        with cuda.made_current(self._library, self._context):
            for buffer in self._buffers:
                self._call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(_BUFFER_BYTES))
            # Moving random bits takes more power than moving zeros.
            noise = os.urandom(1 << 20)
            for offset in range(0, _BUFFER_BYTES, len(noise)):
                target = ctypes.c_uint64(self._buffers[1].value + offset)
                self._call("cuMemcpyHtoD_v2", target, noise, ctypes.c_size_t(len(noise)))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            reason = (text.value or b"unknown error").decode()
            raise GpuEnergyError(f"CUDA could not run the load: {reason} ({function}).")

    def run(self, duration_s: float, level: float) -> None:
        with cuda.made_current(self._library, self._context):
            start_s, busy_s = now_s(), 0.0
            while (begun_s := now_s()) < start_s + duration_s:
                self._call("cuMemcpyDtoD_v2", *self._buffers, ctypes.c_size_t(_BUFFER_BYTES))
                self._call("cuCtxSynchronize")
                busy_s += now_s() - begun_s
                rest_s = min(busy_s / level, duration_s) - (now_s() - start_s)
                if level < 1 and rest_s > _CYCLE_S * (1 - level):
                    sleep(rest_s)


_copier = cache(_Copier)
