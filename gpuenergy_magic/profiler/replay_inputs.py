"""Preparing a call to be run many times over, with the step's own data and no effect on it."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from .attribution import CallGroup
from .operator_calls import Call, Tensor, size_bytes, span_bytes, storage_address, tensors_in

_SMALL_BYTES = 1 << 20
"""Inputs up to this size are always copied, in case an operator keeps other state in them."""
_CACHES_IN_A_TURN = 2
"""One turn through the copies moves this many times as much data as the cache holds."""
_MAX_COPIES = 256
_MAX_LIST_BYTES = 2 << 30
"""More of an optimizer's weights than this would not keep the GPU any busier."""
_REFILL_PERIOD = 8
"""A fused kernel that overwrites its input may wear it down to zeros in a few dozen calls."""
_OPTIMIZER_PREFIXES = "_foreach_", "_fused_", "_amp_foreach_"


class Refill:
    """Sets a copy back to its original, before every so many of the calls that change it."""

    def __init__(self, copy: Tensor, original: Tensor, period: int) -> None:
        self._copy, self._original = copy, original
        self._is_due = itertools.cycle([False] * (period - 1) + [True])

    def __call__(self) -> None:
        if next(self._is_due):
            self._copy.copy_(self._original)


class Rotation:
    """Copies of one call, to be run in turn, each after its own refills."""

    def __init__(self, calls: list[Call], refills: list[list[Refill]], share: float) -> None:
        self.calls, self.share = calls, share
        """`share` is the work of each copy, with its refills, as a share of the original call's."""
        self._turns = itertools.cycle(zip(calls, refills, strict=True))
        # Results are kept for one turn, so that they too go to memory, and not only to the cache.
        self._results: deque[object] = deque(maxlen=len(calls) - 1)

    def launch(self) -> object:
        """Run the next call."""
        (operator, args, kwargs), refills = next(self._turns)
        for refill in refills:
            refill()
        self._results.append(result := operator(*args, **kwargs))
        return result


def rotation_of(
    call: Call,
    group: CallGroup,
    on_gpu: Callable[[Tensor], bool],
    cache_bytes: int,
    room_bytes: int,
) -> Rotation:
    """Make calls that stand for one of the step's, in about `room_bytes` of memory.

    One input, read again and again, would stay in the cache and cost too little. So the inputs that
    the step fetches from memory take turns with copies of themselves.
    """
    uncached = {
        id(one) for n, one in enumerate(call.tensors) if n in group.uncached and on_gpu(one)
    }
    short, share = _shortened(_out_of_place(call), min(room_bytes, _MAX_LIST_BYTES))
    new_results = call.written if short.operator is not call.operator else []
    output_bytes = share * (group.output_bytes or sum(map(size_bytes, new_results)))
    rotating = [tensor for tensor in short.tensors if id(tensor) in uncached]
    moved_bytes = max(sum(map(size_bytes, rotating)) + output_bytes, 1)
    copy_bytes = span_bytes if call.is_aten else lambda tensor: tensor.untyped_storage().nbytes()
    held_bytes = max(sum(map(copy_bytes, rotating)) + output_bytes, 1)
    wanted = math.ceil(_CACHES_IN_A_TURN * cache_bytes / moved_bytes)
    turns = min(wanted, _MAX_COPIES, int(room_bytes / held_bytes))
    small = [one for one in short.tensors if on_gpu(one) and span_bytes(one) <= _SMALL_BYTES]
    first = _with_copies(short, [*short.written, *small] if call.is_pytorchs_own else call.tensors)
    # For the tensors that must be refilled: how often, by the original's id.
    periods = dict.fromkeys(map(id, call.overwritten), _REFILL_PERIOD)
    if periods:  # a refill reads and writes once, and costs about as much for each byte as the call
        refilled_bytes = sum(map(size_bytes, call.overwritten))
        call_bytes = sum(map(size_bytes, call.tensors)) + refilled_bytes
        share += 2 * refilled_bytes / max(call_bytes, 1) / _REFILL_PERIOD
    if not call.is_pytorchs_own:
        periods |= dict.fromkeys(map(id, _changed_integers(first, short)), 1)
    pairs = zip(first.tensors, short.tensors, strict=True)
    rotating = [own for own, original in pairs if id(original) in uncached]
    calls = [first, *(_with_copies(first, rotating) for _ in range(turns - 1))]
    known: dict[int, Refill] = {}  # calls that share a copy share its count
    refills = [
        [
            known.setdefault(id(own), Refill(own, original, periods[id(original)]))
            for own, original in zip(one.tensors, short.tensors, strict=True)
            if id(original) in periods
        ]
        for one in calls
    ]
    return Rotation(calls, refills, share)


def _changed_integers(copy: Call, original: Call) -> list[Tensor]:
    """Run a call's copy once. Return the original's tensors of integers whose copies changed.

    They may be positions in a buffer, which thousands of calls would move past the buffer's end.
    """
    copy.run()
    return [
        before
        for before, after in zip(original.tensors, copy.tensors, strict=True)
        if before.dtype in (torch.int32, torch.int64) and not torch.equal(before, after)
    ]


def _out_of_place(call: Call) -> Call:
    """Return an in-place call in the form that writes a new tensor, if that is the same kernel.

    Thousands of `mul_` on one tensor would leave zeros, and zeros take less power.
    """
    name, operator = call.name, call.operator
    if not call.is_aten or not name.endswith("_") or not hasattr(torch.ops.aten, name[:-1]):
        return call
    other = getattr(getattr(torch.ops.aten, name[:-1]), operator._overloadname, None)
    if other is None or _parameters(other) != _parameters(operator):
        return call
    on_lists = name.startswith("_foreach_") and name not in ("_foreach_copy_", "_foreach_zero_")
    # The plain form of masked_fill_ and its like first copies the whole tensor.
    elementwise = torch.Tag.pointwise in other.tags and "fill" not in name and name != "copy_"
    return call._replace(operator=other) if on_lists or elementwise else call


def _parameters(operator: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in operator._schema.arguments]


def _shortened(call: Call, room_bytes: int) -> tuple[Call, float]:
    """Return an optimizer's call on as many weights as fit in memory, and their share of all."""
    lists = [arg for arg in call.args if isinstance(arg, list | tuple) and len(arg) > 1]
    if not (call.is_aten and lists and call.name.startswith(_OPTIMIZER_PREFIXES)):
        return call, 1.0
    length = len(lists[0])
    lists = [arg for arg in lists if len(arg) == length]
    sizes = [sum(map(span_bytes, tensors_in(items))) for items in zip(*lists, strict=True)]
    if not sum(sizes) > room_bytes:
        return call, 1.0
    kept, kept_bytes = [], 0
    for n, size in enumerate(sizes):
        if kept_bytes + size <= room_bytes:
            kept.append(n)
            kept_bytes += size
    # If only small tensors such as biases fit, add a large one, since they draw different power.
    if kept_bytes < room_bytes / 2:
        kept.append(min(set(range(length)) - set(kept), key=sizes.__getitem__))
    args = [
        [arg[n] for n in kept] if any(arg is one for one in lists) else arg for arg in call.args
    ]
    return call._replace(args=tuple(args)), sum(sizes[n] for n in kept) / sum(sizes)


def _with_copies(call: Call, tensors: list[Tensor]) -> Call:
    """Return the call with copies of these tensors, and of any random number generator."""
    distinct = {id(one): one for one in tensors}
    if call.is_aten:
        copies = {key: _copy(one) for key, one in distinct.items()}
    else:
        copies = _copies_of_storages(distinct)

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(changed, value))
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        return copies.get(id(value), value)

    kwargs = {name: changed(value) for name, value in call.kwargs.items()}
    return call._replace(args=changed(call.args), kwargs=kwargs)


def _copies_of_storages(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """Copy all the memory behind some tensors. A kernel may reach past a view, into its base."""
    storages = {storage_address(one): one.untyped_storage() for one in tensors.values()}
    storages = {address: storage.clone() for address, storage in storages.items()}
    return {
        key: torch.empty(0, dtype=one.dtype, device=one.device).set_(
            storages[storage_address(one)], one.storage_offset(), one.shape, one.stride()
        )
        for key, one in tensors.items()
    }


def _copy(tensor: Tensor) -> Tensor:
    """Return a copy with the same strides, since the strides decide which kernel runs."""
    flat = tensor.as_strided((span_bytes(tensor) // tensor.element_size(),), (1,))
    copy = torch.empty_like(flat, pin_memory=tensor.is_pinned()).copy_(flat)
    return copy.as_strided(tensor.shape, tensor.stride())
