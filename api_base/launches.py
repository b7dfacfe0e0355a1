"""A plan's launches, prepared once and made in one call into native code.

A launch is a kernel and its launcher's arguments. What changes from call to call is written as a slot, in
any tuple at any depth. A slot is an integer beyond all real ones, so `WORKSPACE + 256` means what it says.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from api_base import cache, torch_compat
from api_base.device import Device

Launch = tuple[Any, ...]  # a KernelConfig, and then the arguments but the stream
SPARE_BYTES = 2**20


def _slot(index: int) -> Any:
    return (1 << 62) + (index << 48)  # entries.c takes this apart


WORKSPACE, NUMBER = _slot(1), _slot(2)  # slot 0 is the stream


def addresses(count: int) -> list[Any]:
    """The slots of the tensors that `Launches.run` gets."""
    return [_slot(3 + index) for index in range(count)]


class _Spares(threading.local):
    """A workspace that a thread keeps on each device, as it does cuBLAS's, to spare two calls into torch.

    It serves only the default stream, which orders its uses, and on which no graph can be captured.
    """

    def __init__(self) -> None:
        self._kept: dict[int | None, tuple[int, torch.Tensor]] = {}

    def address(self, ordinal: Any) -> int:
        if ordinal not in self._kept:
            spare = torch_compat.empty(
                (SPARE_BYTES,), (1,), torch.uint8, torch.device("cuda", ordinal), ordinal
            )
            self._kept[ordinal] = spare.data_ptr(), spare
        return self._kept[ordinal][0]


_spares = _Spares()


class Launches:
    """`cleared` is the address of a word to zero first, or 0.

    The workspace is freed as soon as the kernels are queued: torch's allocator hands it out again only to
    work that follows them on the same stream. A small one on the default stream is the thread's spare.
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
        if not stream and self.workspace_bytes <= SPARE_BYTES:
            return self._run(self._calls, stream, _spares.address(self._ordinal), number, *buffers)
        workspace = torch_compat.allocate(self.workspace_bytes, stream)
        try:
            self._run(self._calls, stream, workspace, number, *buffers)
        finally:
            torch_compat.free(workspace)
