"""A plan's launches, prepared once and made in one call into native code.

A launch is a kernel and its launcher's arguments. What changes from call to call is written as a slot, in
any tuple at any depth. A slot is an integer beyond all real ones, so `WORKSPACE + 256` means what it says.
"""

from collections.abc import Sequence
from typing import Any

import torch

from api_base import cache, torch_compat
from api_base.device import Device

Launch = tuple[Any, ...]  # a KernelConfig, and then the arguments but the stream


def _slot(index: int) -> Any:
    return (1 << 62) + (index << 48)  # entries.c takes this apart


WORKSPACE, NUMBER = _slot(1), _slot(2)  # slot 0 is the stream


def addresses(count: int) -> list[Any]:
    """The slots of the tensors that `Launches.run` gets."""
    return [_slot(3 + index) for index in range(count)]


class Launches:
    """`cleared` is the address of a word to zero first, or 0.

    The workspace is freed as soon as the kernels are queued: torch's allocator hands it out again only to
    work that follows them on the same stream.
    """

    def __init__(
        self, device: Device, launches: Sequence[Launch], workspace_bytes: int = 0, cleared: int = 0
    ) -> None:
        import tvm_ffi

        calls = []
        for launch in launches:
            kernel = cache.load(launch[0], device.arch)
            calls.append((kernel.launch, *launch[1:]))
        self.launches, self.workspace_bytes, self._ordinal = launches, workspace_bytes, device.ordinal
        self._calls = tvm_ffi.Array([(kernel.clear, cleared), *calls] if cleared else calls)
        self._run = kernel.run

    def run(self, tensors: Sequence[Any], number: float = 1.0, buffers: Sequence[Any] | None = None) -> None:
        """On the current stream of the plan's device."""
        if torch_compat.current_device() != self._ordinal:
            with torch.cuda.device(self._ordinal):
                return self.run(tensors, number, buffers)
        stream = torch_compat.current_stream(self._ordinal)
        if buffers is None:
            buffers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if not self.workspace_bytes:
            return self._run(self._calls, stream, 0, number, *buffers)
        workspace = torch_compat.allocate(self.workspace_bytes, stream)
        try:
            self._run(self._calls, stream, workspace, number, *buffers)
        finally:
            torch_compat.free(workspace)
