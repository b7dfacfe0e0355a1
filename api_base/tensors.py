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
    misalignment: int = 0  # of its address

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return 1 + sum(steps) if self.numel else 0

    @property
    def is_contiguous(self) -> bool:
        shape, expected = self.shape, 1
        for index in range(len(shape) - 1, -1, -1):
            if self.stride[index] != expected and shape[index] != 1:
                return 0 in shape
            expected *= shape[index]
        return True


def describe(fields: Any) -> Any:
    """The `TensorDesc` for one entry of the gate's signature, or None for no tensor."""
    return fields and TensorDesc(tuple(fields[0]), *fields[1:])


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * (size or 1))
    return tuple(strides[::-1])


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
