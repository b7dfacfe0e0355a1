"""Running a function on a stream that the caller names."""

import ctypes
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
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    if isinstance(stream, ctypes.c_void_p):
        return stream.value or 0
    if hasattr(stream, "__cuda_stream__"):  # cuda-python's protocol: a version, and the handle
        return stream.__cuda_stream__()[1]
    expected = "a torch.cuda.Stream, a CUstream, the handle of one or None"
    checks.require(type(stream) is int and stream >= 0, "stream", expected, repr(stream))
    return stream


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
