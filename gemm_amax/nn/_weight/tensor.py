"""The class of a layer's weight."""

from typing import Any

import torch
from torch import Tensor

from gemm_amax._tensor.tensor import BlockScaledTensor, plain
from gemm_amax.nn._weight import parts, sharding
from gemm_amax.nn._weight.values import FROZEN, Values, without_memory

_PARTS = ("_elements", "_blocked_scales", "global_scale")


class BlockScaledWeight(Values, BlockScaledTensor):  # type: ignore[misc]
    """To torch, a frozen parameter with the weight's shape, dtype and values. To `gemm`, its parts.

    Where the two bases differ, it does as a tensor does: `data` is the weight itself, and not its elements.
    """

    _is_param = True  # for `isinstance(weight, nn.Parameter)`
    _is_hf_initialized = True  # or transformers would draw it anew
    cut_from: tuple["BlockScaledWeight", int, int] | None = None  # a slice's source, dimension and start

    def __new__(cls, weight: BlockScaledTensor, requires_grad: bool = False) -> "BlockScaledWeight":
        return without_memory(cls, weight, weight.shape)

    def __init__(self, weight: BlockScaledTensor, requires_grad: bool = False) -> None:
        """It shares the memory of `weight`. accelerate calls this as it would `nn.Parameter`."""
        self.requires_grad_(requires_grad)
        self._share(weight)

    def _share(self, weight: BlockScaledTensor) -> None:
        self._elements, self._blocked_scales, self.global_scale = parts.of(weight)
        self.format, self._k, self.cut_from = weight.format, weight._k, getattr(weight, "cut_from", None)
        names = [name for name in _PARTS if getattr(self, name) is not None]
        self._flattened = names, (self.format, self._k, self.dtype)  # Compiled code asks on every call.

    dequantize = BlockScaledTensor.dequantize

    def dense(self) -> Tensor:
        return self.dequantize(self.dtype)

    @property
    def scales(self) -> Tensor:
        return plain(self).scales

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """As in `weight.data = weight.data.float()`."""
        if not (isinstance(other, BlockScaledWeight) and other.shape == self.shape):
            raise ValueError(f"weight: {FROZEN} (in an assignment to its data)")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._share(other)

    def view(self, *shape: Any, **keywords: Any) -> Tensor:
        """`weight.data.view(torch.uint8)` gives the elements' bytes, as of any `BlockScaledTensor`."""
        if shape == (torch.uint8,):
            return plain(self).data.view(torch.uint8)
        return super().view(*shape, **keywords)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> "BlockScaledWeight":
        if requires_grad:
            raise ValueError(
                "weight: a block-scaled weight cannot be trained. Train an adapter on it, or leave this "
                "layer dense (a head is, without quantize_head=True)"
            )
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in parts.of(self) if part is not None)

    def element_size(self) -> float:  # type: ignore[override]
        """A fraction, since transformers and others count a model's memory as elements times this."""
        return self.nbytes / max(self.numel(), 1)

    fsdp_pre_all_gather = sharding.before_all_gather
    fsdp_post_all_gather = sharding.after_all_gather

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"BlockScaledWeight({self.format}, shape={tuple(self.shape)}, {self.dtype}, device={self.device})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return BlockScaledWeight, (plain(self),)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self._flattened

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], context: Any, *_: Any) -> "BlockScaledWeight":
        elements, scales, whole = map(inner.get, _PARTS)
        return BlockScaledWeight(BlockScaledTensor(elements, scales, whole, *context))  # type: ignore[arg-type]


# Saved files name the class by this path, and give it a `BlockScaledTensor`.
BlockScaledWeight.__module__ = "gemm_amax.nn"
torch.serialization.add_safe_globals([BlockScaledWeight])
