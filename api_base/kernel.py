"""What the cache needs to know of a kernel, and what it hands back."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch


class KernelConfig(Hashable, Protocol):
    """A frozen dataclass that holds a kernel's compile-time options."""

    @property
    def module(self) -> str:
        """The import path of the device code."""

    @property
    def name(self) -> str:
        """A C identifier that tells this config from the others."""


class Kernel(NamedTuple):
    """The two entries to one launcher. They differ in how device buffers are passed."""

    with_dlpack: Callable[..., None]
    with_pointers: Callable[..., None]
    layout_of: Callable[..., bytes | None]  # of any tensors: see dlpack_entry.c

    def bind(self, dlpack: bool, *settings: Any) -> Callable[..., None]:
        """A function of (buffers, stream handle). A buffer is a tensor, an address, None or a tuple.

        The launcher takes `settings` after the buffers. They are converted once, here.
        """
        import tvm_ffi

        converted = [tvm_ffi.convert(setting) for setting in settings]
        with_dlpack, with_pointers, _ = self

        def by_dlpack(buffers: Sequence[Any], stream: int) -> None:
            with_dlpack(*buffers, *converted, stream)

        def by_pointer(buffers: Sequence[Any], stream: int) -> None:
            addresses = [b.data_ptr() if isinstance(b, torch.Tensor) else b for b in buffers]
            with_pointers(*addresses, *converted, stream)

        return by_dlpack if dlpack else by_pointer
