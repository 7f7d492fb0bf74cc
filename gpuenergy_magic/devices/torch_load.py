"""How PyTorch's operators load the simulated GPU. They run where they are, usually on the CPU.

An operator takes the time of its arithmetic plus that of its memory traffic, and arithmetic draws
more power. The rates are made up, and so slow that the CPU's own time does not dwarf them.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .backends import simulation_setting
from .burn import burn

_FLOPS_PER_S = 5e10
_BYTES_PER_S = 4e9
_LAUNCH_S = 5e-6
_MEMORY_LEVEL = 0.3
"""The share of the full load that moving data draws. Arithmetic draws all of it."""


class OperatorLoad(NamedTuple):
    name: str
    duration_s: float = 0.0
    full_load_s: float = 0.0  # The time in which the full load would use as much energy.


def load_of(operator: Any, args: Any, kwargs: Any, result: Any) -> OperatorLoad:
    """Return the load of an operator that has run. A view or a bare allocation has none."""
    import torch
    from torch.utils._pytree import tree_leaves
    from torch.utils.flop_counter import flop_registry

    name = operator.name()
    moved_bytes = sum(
        one.nbytes
        for one in tree_leaves((args, kwargs, result))
        if isinstance(one, torch.Tensor) and one.layout is torch.strided
    )
    if not moved_bytes or getattr(operator, "is_view", False) or "empty" in name or "_view" in name:
        return OperatorLoad(name)
    formula = flop_registry.get(getattr(operator, "overloadpacket", None))
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    arithmetic_s, memory_s = flops / _FLOPS_PER_S, _LAUNCH_S + moved_bytes / _BYTES_PER_S
    return OperatorLoad(name, arithmetic_s + memory_s, arithmetic_s + _MEMORY_LEVEL * memory_s)


def loads_in(body: Callable[[], object]) -> list[OperatorLoad]:
    """Execute a function, and return the loads of its operators."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    loads = []

    class Watcher(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True
        ignore_compile_internals = staticmethod(lambda: True)

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
                return NotImplemented
            result = op(*args, **(kwargs or {}))
            loads.append(load_of(op, args, kwargs or {}, result))
            return result

    with Watcher():
        body()
    return [load for load in loads if load.duration_s]


def apply_loads(loads: list[OperatorLoad], gpu: int) -> None:
    """Load a simulated GPU for as long as these operators take."""
    if duration_s := sum(load.duration_s for load in loads):
        burn(duration_s, sum(load.full_load_s for load in loads) / duration_s, gpu=gpu)


def with_simulated_load(body: Callable[[], object], gpu: int) -> Callable[[], object]:
    """Return the function, changed so that its operators load the GPU if that is simulated."""
    if not (simulation_setting() and "torch" in sys.modules):
        return body
    return lambda: apply_loads(loads_in(body), gpu)
