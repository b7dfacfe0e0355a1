"""Running a function on the caller's stream and the tensors' device."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from api_base import checks
from api_base.device import Device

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


def run_on(
    device: Device, stream: Any, function: Callable[[Sequence[Any], int], Result], tensors: Sequence[Any]
) -> Result:
    """Call `function(tensors, stream handle)` with that stream current, so that it owns what is allocated."""
    handle = None if stream is None else _handle(stream)
    index = device.index
    if index is None:
        return function(tensors, 0)
    # The public forms of these two calls cost more than a launch.
    current = torch._C._cuda_getCurrentRawStream(index)
    if handle is None or handle == current:
        if torch._C._cuda_getDevice() == index:
            return function(tensors, current)
        with torch.cuda.device(index):
            return function(tensors, current)
    side = _torch_stream(stream, handle, index)
    with torch.cuda.device(index), torch.cuda.stream(side):
        # The caller may drop these as soon as we return. The allocator must wait for the side stream.
        for tensor in tensors:
            tensor.record_stream(side)
        return function(tensors, side.cuda_stream)
