"""Tensors that have addresses and no memory, and torch's operators noted in place of being run."""

import bisect
import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_SPACE_BYTES = 2**42
_APART = 2**20  # bytes between buffers, so that an address just past one still counts as its own


class Memory:
    """Addresses in a mapping that reads as zeros and cannot be written, and so takes up nothing."""

    def __init__(self) -> None:
        map_pages = ctypes.CDLL(None).mmap
        map_pages.restype = ctypes.c_ssize_t
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._base = map_pages(None, ctypes.c_size_t(_SPACE_BYTES), mmap.PROT_READ, flags, -1, 0)
        if self._base == -1:
            raise MemoryError(f"could not reserve {_SPACE_BYTES} addresses")
        self.reset()

    def reset(self) -> None:
        self._starts: list[int] = []
        self._sizes: dict[int, int] = {}
        self._names: dict[int, str] = {}
        self._end = self._base

    def forget_names(self) -> None:
        self._names.clear()

    def allocate(self, size: int) -> int:
        start = self._end + -self._end % _APART + _APART
        self._end = start + size
        if self._end > self._base + _SPACE_BYTES:
            raise MemoryError(f"one problem took more than {_SPACE_BYTES} addresses")
        self._starts.append(start)
        self._sizes[start] = size
        return start

    def tensor(self, like: torch.Tensor) -> torch.Tensor:
        size = like.untyped_storage().nbytes() or 1
        buffer = (ctypes.c_char * size).from_address(self.allocate(size))
        storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())

    def relative(self, value: int, name: str = "") -> int | str:
        """An address as "buffer[its bytes]+offset", and any other value as it is.

        A buffer keeps the `name` that it is first seen with, or else gets a number.
        """
        if not self._starts or not self._starts[0] <= value < self._end + _APART:
            return value
        start = self._starts[bisect.bisect(self._starts, value) - 1]
        name = self._names.setdefault(start, name or f"#{len(self._names)}")
        return f"{name}[{self._sizes[start]}]+{value - start}"

    def describe(self, tensor: torch.Tensor, name: str = "") -> str:
        address = self.relative(tensor.data_ptr(), name) if self.holds(tensor) else "elsewhere"
        return f"{address} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()}"

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._base < _SPACE_BYTES


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Unexecuted(TorchDispatchMode):
    """Every result lies in `memory`. `note` hears of each operator that a GPU would have had to run."""

    def __init__(self, memory: Memory, note: Callable[[str, list[Any]], None]) -> None:
        super().__init__()
        self._memory, self._note = memory, note

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten":  # one of the library's, whose insides are what counts
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op is torch.ops.aten._local_scalar_dense.default:
            self._note(str(op), list(args))
            return op(*args)
        if op._schema.is_mutable:
            result = kwargs["out"] if "out" in kwargs else args[0]
        else:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
            if any(each.name == "device" for each in op._schema.arguments):
                meta_kwargs["device"] = "meta"
            result = tree_map_only(torch.Tensor, self._memory.tensor, op(*meta_args, **meta_kwargs))
        if "empty" not in str(op):
            self._note(str(op), tree_leaves((args, kwargs, result)))
        return result
