"""The weight under FSDP2's float8 all-gather.

FSDP2 looks for its two hooks on the shard itself, and wants back a parameter of the weight's own dtype to
collect the gradient. So there are two tensor subclasses: one at rest, and one while a layer is gathered.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from api_base import torch_compat
from api_base.torch_compat import is_dtensor, local_part, tree_map_only
from gemm_amax.float8._config import products
from gemm_amax.float8._scaled import Scaled, cast_with_amax, decode

aten = torch.ops.aten

# How FSDP2 and Module.to make a parameter from another. Other results, as optimizer states, are plain.
_VIEWS = {aten.detach, aten.alias, aten.view, aten.as_strided, aten.slice, aten.split}
_COPIES = {aten.clone, torch_compat.to_copy, torch_compat.pin_memory, aten.empty_like, aten.new_zeros}


def _wrapper(cls: Any, like: Tensor, dtype: torch.dtype) -> Any:
    return torch_compat.make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=like.device
    )


class ShardedWeight(Tensor):
    """A high-precision weight, or one rank's part of it, that is cast before it is gathered."""

    __torch_function__ = torch_compat.no_torch_function

    def __new__(cls, plain: Tensor) -> "ShardedWeight":
        return _wrapper(cls, plain, plain.dtype)

    def __init__(self, plain: Tensor) -> None:
        self.plain = plain

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.plain})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "ShardedWeight":
        return ShardedWeight(parts["plain"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, unwrap, (args, kwargs or {}))
        result = op(*args, **kwargs)
        keeps_class = op.overloadpacket in _VIEWS or op.overloadpacket in _COPIES
        return tree_map_only(Tensor, cls, result) if keeps_class else result

    def fsdp_pre_all_gather(
        self, mesh: Any, whole_shape: torch.Size, whole_strides: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], tuple[Tensor, torch.dtype]]:
        shard, cast = self.plain.detach(), products(module.config)[0].b
        amax = shard.abs().max().float() if shard.numel() else shard.new_zeros((), dtype=torch.float32)
        dist.all_reduce(amax, dist.ReduceOp.MAX, mesh.get_group())
        data, scale = cast_with_amax(shard, amax, cast)
        codes = data.view(torch.uint8)  # which every back end of torch.distributed can send
        split_by_rows = shard.shape[1] == whole_shape[1]
        if split_by_rows and (missing := -(-whole_shape[0] // mesh.size()) - shard.shape[0]):
            codes = pad(codes, (0, 0, 0, missing))
        return (codes,), (scale, cast.dtype)

    def fsdp_post_all_gather(
        self,
        gathered: tuple[Tensor],
        kept: tuple[Tensor, torch.dtype],
        dtype: torch.dtype,
        *,
        out: "GatheredWeight | None" = None,
    ) -> "tuple[GatheredWeight, tuple[Tensor]] | None":
        scale, element = kept
        if scale.is_cuda:  # It was made on FSDP2's own stream.
            scale.record_stream(torch.cuda.current_stream(scale.device))
        if out is None:
            return GatheredWeight(gathered[0].view(element), scale, dtype), gathered
        out.scale = scale  # Its elements are a view of the buffer that has just been refilled.
        return None


class GatheredWeight(Tensor):
    """The whole weight in 8 bits, with the dtype of the weight that it stands for."""

    __torch_function__ = torch_compat.no_torch_function

    def __new__(cls, elements: Tensor, scale: Tensor, dtype: torch.dtype) -> "GatheredWeight":
        return _wrapper(cls, elements, dtype)

    def __init__(self, elements: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self.elements, self.scale = elements, scale

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({self.elements.dtype} for {self.dtype}, shape={tuple(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["elements", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "GatheredWeight":
        return GatheredWeight(parts["elements"], parts["scale"], dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if op.overloadpacket in _VIEWS:
            views = op(first.elements, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(view, first.scale, first.dtype), views)
        if torch_compat.mutates(op) and isinstance(first, cls):
            raise RuntimeError(f"{op} cannot change a weight that is gathered in 8 bits: reshard() it first")
        args, kwargs = tree_map_only(
            cls, lambda weight: decode(Scaled(weight.elements, weight.scale)).to(weight.dtype), (args, kwargs)
        )
        return op(*args, **kwargs)


torch.serialization.add_safe_globals([ShardedWeight])


def unwrap(tensor: Tensor) -> Tensor:
    return tensor.plain if isinstance(tensor, ShardedWeight) else tensor


def wrap(tensor: Tensor) -> Tensor:
    return ShardedWeight(unwrap(tensor).detach())


def is_wrapped(tensor: Any) -> bool:
    return isinstance(local_part(tensor) if is_dtensor(tensor) else tensor, ShardedWeight)


def map_local(change: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """Apply `change` to a tensor, or to this rank's part of a DTensor."""
    if not is_dtensor(tensor):
        return change(tensor)
    local = change(local_part(tensor))
    return tensor.from_local(
        local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
