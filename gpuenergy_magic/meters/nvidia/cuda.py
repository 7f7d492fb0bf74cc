"""The CUDA driver API, through ctypes. Run as a script, it prints CUDA's order of the GPUs."""

import ctypes
import os
import sys

LIBRARY = "libcuda.so.1"


def bus_ids_in_cuda_order(environment: dict[str, str]) -> list[str] | None:
    """Ask CUDA in another process, since initialising it here would fix the visible devices."""
    import subprocess

    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=8,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.split()


def loaded_library() -> ctypes.CDLL | None:
    """The driver library if this process has loaded it already."""
    try:
        return ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def has_current_context(library: ctypes.CDLL) -> bool:
    context = ctypes.c_void_p()
    return not library.cuCtxGetCurrent(ctypes.byref(context)) and bool(context)


def synchronize_contexts(library: ctypes.CDLL) -> None:
    """Wait for the work queued in each primary context that exists. None is created."""
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    context = ctypes.c_void_p()
    if library.cuDeviceGetCount(ctypes.byref(count)):
        return
    for ordinal in range(count.value):
        if (
            library.cuDeviceGet(ctypes.byref(device), ordinal)
            or library.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            or not active.value
            or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        ):
            continue
        library.cuCtxPushCurrent_v2(context)
        try:
            library.cuCtxSynchronize()
        finally:
            library.cuCtxPopCurrent_v2(ctypes.byref(context))
            library.cuDevicePrimaryCtxRelease_v2(device)


def _print_bus_ids() -> None:
    library = ctypes.CDLL(LIBRARY)
    count, text = ctypes.c_int(), ctypes.create_string_buffer(32)
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for ordinal in range(count.value):
        library.cuDeviceGetPCIBusId(text, len(text), ordinal)
        print(text.value.decode())


if __name__ == "__main__":
    _print_bus_ids()
