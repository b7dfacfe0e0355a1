"""Descriptions of tensors that hold no data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from packaging.version import Version

ALIGNMENT = 16  # bytes: what TMA and the widest loads ask of addresses and strides
# Earlier releases refuse to export the fp8 and fp4 dtypes.
DLPACK_HAS_NARROW_FLOATS = Version(torch.__version__).release >= (2, 10)


class TensorDesc(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return 1 + sum(steps) if self.numel else 0


def signature(tensors: Sequence[Any], names: Sequence[str]) -> tuple[tuple, ...]:
    """The fields of each tensor's `TensorDesc` as plain tuples, which are quicker to build on every call."""
    try:
        return tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors])
    except AttributeError:
        name, other = next(p for p in zip(names, tensors, strict=True) if not isinstance(p[1], torch.Tensor))
        raise ValueError(f"{name}: expected a torch.Tensor, got {type(other).__name__}") from None


def describe(fields: tuple) -> TensorDesc:
    shape, *rest = fields
    return TensorDesc(tuple(shape), *rest)


def describe_sample(name: str, sample: Any) -> TensorDesc:
    """A description may stand in for the tensor."""
    return sample if isinstance(sample, TensorDesc) else describe(*signature([sample], [name]))


def padded_line(size: int) -> int:
    """The bytes that a line of `size` bytes takes up if the next is to start aligned."""
    return size + -size % ALIGNMENT


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is contiguous and starts on a multiple of `ALIGNMENT`, or else such a copy."""
    if is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
