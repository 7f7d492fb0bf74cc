"""Waiting for queued GPU work, with no import of a framework and no new CUDA context."""

import sys
from contextlib import suppress
from typing import Any

from ..meters.nvidia import cuda


def wait_for_gpu() -> None:
    """Return once the work that PyTorch, CuPy and JAX have queued is done."""
    torch, cupy, jax = (sys.modules.get(name) for name in ("torch", "cupy", "jax"))
    if torch is None and cupy is None and jax is None:
        return
    # A framework's failure is the user's to see, at their own next call to it.
    with suppress(Exception):
        if _capturing_graph(torch, cupy):
            return
    if torch is not None:
        with suppress(Exception):
            _wait_for_torch(torch)
    if jax is not None:
        with suppress(Exception):
            _wait_for_jax(jax)
    if (cupy is not None or jax is not None) and (library := cuda.loaded_library()):
        cuda.synchronize_contexts(library)


def _capturing_graph(torch: Any, cupy: Any) -> bool:
    """Synchronising during the capture of a CUDA graph would spoil the capture."""
    if torch is not None and torch.cuda.is_initialized():
        in_use = _has_torch_context(torch, torch.cuda.current_device())
        if in_use and torch.cuda.is_current_stream_capturing():
            return True
    library = None if cupy is None else cuda.loaded_library()
    if library is None or not cuda.has_current_context(library):
        return False
    return bool(cupy.cuda.get_current_stream().is_capturing())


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
        for array in jax.live_arrays():
            if not array.is_deleted() and not array.is_ready():
                array.block_until_ready()
