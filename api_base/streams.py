"""Running a function on a stream that the caller names."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from api_base import checks, torch_compat

Result = TypeVar("Result")

_DEFAULT_STREAM_HANDLES = (0, 1)  # the null stream, and CU_STREAM_LEGACY


def _handle(stream: Any) -> int:
    if isinstance(stream, torch.cuda.Stream):
        return stream.cuda_stream
    # By name, so that hosts without CUDA need not import cuda-python.
    is_handle = type(stream).__name__ in ("CUstream", "cudaStream_t")
    checks.require(is_handle, "stream", "a CUstream, a torch.cuda.Stream or None", type(stream).__name__)
    return int(stream)


def _torch_stream(stream: Any, handle: int, index: int) -> torch.cuda.Stream:
    if isinstance(stream, torch.cuda.Stream):
        checks.require(stream.device.index == index, "stream", f"a stream of cuda:{index}", stream)
        return stream
    if handle in _DEFAULT_STREAM_HANDLES:
        return torch.cuda.default_stream(index)
    return torch.cuda.ExternalStream(handle, index)


def run_on(stream: Any, function: Callable[..., Result], tensors: Sequence[Any], *others: Any) -> Result:
    """Call `function(tensors, *others)` with that stream current, so that it owns what is allocated."""
    handle, index = _handle(stream), tensors[0].get_device()
    if index < 0 or handle == torch_compat.current_stream(index):
        return function(tensors, *others)
    side = _torch_stream(stream, handle, index)
    with torch.cuda.device(index), torch.cuda.stream(side):
        # The caller may drop these as soon as we return. The allocator must wait for the side stream.
        for tensor in tensors:
            tensor.record_stream(side)
        return function(tensors, *others)
