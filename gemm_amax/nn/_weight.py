"""A layer's `weight`, with what model code, torch's sharding and peft's merging ask of an `nn.Linear`'s."""

import sys
from typing import Any

import torch
from torch import Tensor

from gemm_amax._api.tensor import BlockScaledTensor, register_with_pytree

# Some models multiply by a layer's weight themselves. These get it dequantized. None of them writes to it.
_PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__)
_VIEWS = ("T", "mT", "t", "transpose", "view", "reshape")


class LayerWeight(BlockScaledTensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function not in _PRODUCTS:
            return NotImplemented

        def dense(each: Any) -> Any:
            return each.detach() if isinstance(each, cls) else each

        return function(
            *map(dense, arguments), **{key: dense(each) for key, each in (keywords or {}).items()}
        )

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.detach() @ other

    def __getattr__(self, name: str) -> Any:
        return getattr(self.detach(), name) if name in _VIEWS else super().__getattribute__(name)

    def detach(self) -> Tensor:
        return self.dequantize(self.dtype)

    @property
    def data(self) -> Tensor:
        # peft merges an adapter by adding to this, and has no hook through which a layer could object.
        if not torch.compiler.is_compiling() and sys._getframe(1).f_globals.get("__name__", "").startswith(
            "peft."
        ):
            raise ValueError(
                "weight: an adapter cannot be merged into a block-scaled weight, since rounding would erase "
                "most of it. Keep the adapter as it is, or merge it into the dense model and quantize that."
            )
        return super().data

    # `RowwiseParallel` hands it to `distribute_tensor`, and only that tells the layer of a split of K.
    is_leaf = True
    requires_grad = False

    @property
    def is_meta(self) -> bool:
        return self._elements.is_meta

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self) -> tuple[int, ...]:
        return self._k, 1

    def to(self, device: torch.device | str | int) -> "LayerWeight":
        return LayerWeight(**vars(super().to(device)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files name the public class. The state fills in its fields."""
        return BlockScaledTensor, (None, None, None, self.format, self._k), self.__getstate__()


register_with_pytree(LayerWeight, "gemm_amax.nn.LayerWeight")
