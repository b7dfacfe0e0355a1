"""A layer's `weight`, with what torch's sharding and peft's merging ask of an `nn.Linear`'s."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from api_base import torch_compat
from gemm_amax._api.tensor import BlockScaledTensor, register_with_pytree


class _Elements(Tensor):
    """peft merges an adapter by adding to `weight.data`, or to a clone of it."""

    __torch_function__ = torch_compat.no_torch_function

    def __iadd__(self, other: Any) -> NoReturn:
        raise ValueError(
            "weight: an adapter cannot be merged into a block-scaled weight, since rounding would erase most "
            "of it. Keep the adapter as it is, or merge it into the dense model and quantize that."
        )

    __isub__ = __iadd__

    def clone(self, **keywords: Any) -> Tensor:
        return super().clone(**keywords).as_subclass(_Elements)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return super().clone()


class LayerWeight(BlockScaledTensor):
    """`RowwiseParallel` hands it to `distribute_tensor`, and only that tells the layer of a split of K."""

    is_leaf = True
    requires_grad = False

    @property
    def data(self) -> Tensor:
        return super().data if torch.compiler.is_compiling() else super().data.as_subclass(_Elements)

    @property
    def is_meta(self) -> bool:
        return self._elements.is_meta

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self) -> tuple[int, ...]:
        return self._k, 1

    def detach(self) -> Tensor:
        return self.dequantize(self.dtype)

    def to(self, device: torch.device | str | int) -> "LayerWeight":
        return LayerWeight(**vars(super().to(device)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files name the public class. The state fills in its fields."""
        return BlockScaledTensor, (None, None, None, self.format, self._k), self.__getstate__()


register_with_pytree(LayerWeight, "gemm_amax.nn.LayerWeight")
