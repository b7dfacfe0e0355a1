"""The gate between a tensor and a kernel.

A kernel sees only an address, and for many tensors the values are not what lies there: wrappers such as
DTensor, lazily negated views, freed storage, the inputs of vmap. A plan is found by its tensors' signature,
and only this module gives one, so no such tensor reaches a kernel.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from api_base import checks, torch_compat
from api_base.tensors import ALIGNMENT, TensorDesc

# For each tensor the fields of its `TensorDesc`, as a plain tuple, which is quicker to build. Or None.
Signature = tuple[tuple | None, ...]
Passed = tuple[Sequence[Any], Signature, list[int]]  # the tensors, and then their addresses too
# A view of freed storage has its offset for an address. Real addresses can be low too, as they are under
# `expandable_segments` and cudaMallocAsync, so this bound only spares the others a closer look.
_BEYOND_ANY_OFFSET = 2**40
_WIDEST_ITEM = 16  # bytes, of complex128
_ORDINARY = (Tensor, torch.nn.Parameter)
_OWN_MEMORY = "a tensor whose values lie in its own memory"


def is_watched() -> bool:
    """Whether something records or transforms torch's operators, and would miss a launch made beside them."""
    return (
        torch.compiler.is_compiling()
        or torch_compat.count_dispatch_modes() > 0
        or torch_compat.in_pre_dispatch_trace()
        or torch_compat.in_functorch_transform()
        or torch_compat.in_jit_trace()
        or torch_compat.in_forward_mode()
    )


def inspect(tensors: Sequence[Any]) -> Passed | None:
    """None unless each is None or an ordinary tensor. Every call runs this, so it is one flat loop."""
    fields: list[tuple | None] = []
    addresses = []
    try:
        for tensor in tensors:
            if tensor is None:
                fields.append(None)
                addresses.append(0)
                continue
            if type(tensor) not in _ORDINARY or tensor.is_neg():
                return None
            address = tensor.data_ptr()
            if (
                address < _BEYOND_ANY_OFFSET
                and address <= tensor.storage_offset() * _WIDEST_ITEM
                and _has_no_memory(tensor, address)
            ):
                return None
            fields.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % ALIGNMENT))
            addresses.append(address)
    except RuntimeError:  # it has no storage, or no strides
        return None
    return tensors, tuple(fields), addresses


def _has_no_memory(tensor: Tensor, address: int) -> bool:
    return tensor.is_meta or (address == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0)


def admit(names: Sequence[str], tensors: Sequence[Any]) -> Passed:
    """With ordinary tensors on the same memory in place of others. Raises for one that has no such form."""
    if (passed := inspect(tensors)) and not torch_compat.in_forward_mode():
        return passed
    named = zip(names, tensors, strict=True)
    ordinary = [tensor if tensor is None else _ordinary(name, tensor) for name, tensor in named]
    on_meta = tuple(tensor if tensor is None else describe_sample(tensor) for tensor in ordinary)
    return inspect(ordinary) or (ordinary, on_meta, [])


class Lookalikes:
    """Recognises tensors with the signature of some that have passed, in a third of the time.

    The thread's dispatch keys must be as they were too, so none is alike under autocast, a trace or a
    transform that has begun since. torch's guard overlooks some dispatch modes, and those are counted.
    """

    def __init__(self, tensors: Sequence[Any], addresses: list[int]) -> None:
        """At least two of them are not None."""
        self._absent = [index for index, tensor in enumerate(tensors) if tensor is None]
        self._present = operator.itemgetter(
            *(index for index in range(len(tensors)) if index not in self._absent)
        )
        self._are_alike = torch_compat.tensor_guards(*self._present(tensors)).check
        self._latest = addresses  # which need no second look

    def __deepcopy__(self, memo: Any) -> "Lookalikes":
        return self

    def addresses(self, tensors: Sequence[Any]) -> list[int] | None:
        """None leaves the matter to `admit`."""
        if not self._are_alike(*self._present(tensors)) or torch_compat.in_forward_mode():
            return None
        if torch_compat.count_dispatch_modes():
            return None
        for index in self._absent:
            if tensors[index] is not None:
                return None
        found = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if found != (latest := self._latest):
            for index, address in enumerate(found):
                if address != latest[index] and (
                    (address - latest[index]) % ALIGNMENT
                    or (address < _BEYOND_ANY_OFFSET and _has_no_memory(tensors[index], address))
                ):
                    return None
            self._latest = found
        return found


def describe_sample(tensor: Tensor) -> TensorDesc:
    """For a tensor that no kernel will get."""
    fields = (tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT)
    return TensorDesc(tuple(tensor.shape), *fields)


def _ordinary(name: str, tensor: Any) -> Tensor:
    check_kind(name, tensor)
    if torch_compat.is_pending_collective(tensor):
        tensor = tensor.wait()
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    checks.require(not is_wrapper, name, _OWN_MEMORY, f"a {type(tensor).__name__}")
    checks.require(not tensor.is_neg(), name, _OWN_MEMORY, "a negated view (call `resolve_neg`)")
    tensor = tensor.as_subclass(Tensor)
    # No route serves the meta device, and that is the error to give for it.
    checks.require(tensor.is_meta or inspect([tensor]) is not None, name, _OWN_MEMORY, "one with no storage")
    return tensor


def check_kind(name: str, tensor: Any) -> None:
    """What neither a kernel nor torch's dispatcher can serve. torch.compile can trace this."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if torch_compat.is_dtensor(tensor):
        raise ValueError(f"{name}: expected a local tensor, got a DTensor (call `to_local` or `full_tensor`)")
    if torch_compat.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but there is no forward-mode derivative: detach it")
    if torch.compiler.is_compiling():
        return
    if tensor.layout != torch.strided or tensor.is_nested:
        got = "a nested tensor" if tensor.is_nested else tensor.layout
        raise ValueError(f"{name}: expected a dense tensor, got {got}")
    # torch's own operators would crash on it.
    if type(tensor) in _ORDINARY and not torch_compat.in_functorch_transform():
        is_freed = not tensor.untyped_storage().nbytes() and tensor.numel()
        checks.require(not is_freed, name, _OWN_MEMORY, "one with no storage")
