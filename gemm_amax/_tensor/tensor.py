"""Tensors that carry their scales."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from api_base import checks, gate, torch_compat
from gemm_amax._api import gradients, ops
from gemm_amax._api.arguments import (
    WIDE_DTYPES,
    as_global_scale,
    check_device,
    check_factor,
    check_format,
    check_tensor,
)
from gemm_amax._core import formats, layouts
from gemm_amax._tensor import indexing, saving
from gemm_amax_kernels.config.formats import E8M0, FORMATS, K_GRANULE, Format, ceil_div


@dataclass(eq=False, repr=False)
class BlockScaledTensor(gradients.Derived):
    """Narrow elements, with a scale for each block of them along the last dimension.

    `quantize` and `from_plain` make one. It is stored as the kernels read it, and `data` and `scales` give
    its parts as checkpoints keep them. `global_scale` is None, 0-d, or float32 that broadcasts to
    (..., rows, 1). `dtype` is the wide type that it stands for.
    """

    _elements: torch.Tensor
    _blocked_scales: torch.Tensor
    global_scale: torch.Tensor | None
    format: str
    _k: int
    dtype: torch.dtype = saving.UNKNOWN_DTYPE

    __iter__ = None  # or `__getitem__` would make it pass for a list of its rows

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._elements.shape[:-1], self._k))

    @property
    def ndim(self) -> int:
        return self._elements.dim()

    @property
    def device(self) -> torch.device:
        return self._elements.device

    @property
    def data(self) -> torch.Tensor:
        """(..., K) of fp8, or (..., K/2) of packed fp4."""
        element = FORMATS[self.format].element
        stored = self._elements[..., : ceil_div(self._k, formats.per_item(element))]
        return stored.contiguous().view(formats.dtype_of(element))

    @property
    def scales(self) -> torch.Tensor:
        """(..., K/block), in the plain layout."""
        return formats.viewed(scale_bytes(self), formats.dtype_of(FORMATS[self.format].blocking.scale))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        checks.one_of("dtype", dtype, WIDE_DTYPES)
        if self.global_scale is not None:
            gate.check_kind("global_scale", self.global_scale)
        values = ops.dequantize(self._elements, self._blocked_scales, self.global_scale, self.format, dtype)
        return gradients.refusing(
            values[..., : self._k].contiguous(), gradients.sources(input=self), "dequantize"
        )

    def to(self, device: torch.device | str | int) -> "BlockScaledTensor":
        checks.require(
            not isinstance(device, torch.dtype), "device", "a device (`dequantize` takes a dtype)", device
        )
        return self._moved(lambda part: part.to(device))

    def cpu(self) -> "BlockScaledTensor":
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> "BlockScaledTensor":
        return self._moved(lambda part: part.cuda(device))

    def _moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "BlockScaledTensor":
        whole = None if self.global_scale is None else move(self.global_scale)
        parts = move(self._elements), move(self._blocked_scales), whole
        moved = BlockScaledTensor(*parts, self.format, self._k, self.dtype)
        return gradients.refusing(moved, gradients.sources(input=self), "to")

    def __getitem__(self, index: Any) -> "BlockScaledTensor":
        """A copy of the part that integers, slices and `...` choose. K may be cut only between blocks."""
        format = FORMATS[self.format]
        rows, start, stop = indexing.resolve(index, self.shape, format)
        per_item, blocking = formats.per_item(format.element), format.blocking
        # Blocked scales have no views. Were the rest shared, loading into a layer made of the result would
        # overwrite this tensor's elements and not its scales.
        elements = self._elements[(*rows, slice(start // per_item, ceil_div(stop, per_item)))]
        elements = elements.clone(memory_format=torch.contiguous_format)
        first = start // blocking.size * blocking.scale_bytes(1)
        codes = scale_bytes(self)[(*rows, slice(first, blocking.scale_bytes(stop)))]
        whole = indexing.select_global_scale(
            as_global_scale(self.global_scale, self.shape, self.device), rows
        )
        whole = None if whole is None else whole.clone()
        part = assemble(elements, codes, whole, self.format, stop - start, self.dtype)
        return gradients.refusing(part, gradients.sources(input=self), "indexing")

    @classmethod
    def from_plain(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        global_scale: torch.Tensor | float | None = None,
    ) -> "BlockScaledTensor":
        """From elements and (..., rows, K/block) scales, in their dtypes or uint8. `data` may be shared.

        `global_scale` is one value, or a tensor that broadcasts to (..., rows, 1). In an MX format, a block
        of zeros gets the least scale of its row, which changes no value.
        """
        check_factor("global_scale", global_scale)
        sources = gradients.sources(data=data, scales=scales, global_scale=global_scale)
        return gradients.refusing(cls(*_taken_in(data, scales, format, global_scale)), sources, "from_plain")

    def __repr__(self) -> str:
        return f"BlockScaledTensor({self.format}, shape={tuple(self.shape)}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        parts = {"data": self.data.view(torch.uint8), "scales": scale_bytes(self)}
        others = {"format": self.format, "global_scale": self.global_scale, "k": self._k}
        return saving.write(parts | others, self.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments, k, dtype = saving.read(state)
        vars(self).update(vars(BlockScaledTensor(*_taken_in(*arguments))), _k=k, dtype=dtype)


# Saved files name the class by its public path.
BlockScaledTensor.__module__ = "gemm_amax"
torch.serialization.add_safe_globals([BlockScaledTensor])


def plain(q: BlockScaledTensor) -> BlockScaledTensor:
    """Over the same memory, and of no subclass: a layer's weight is a `torch.Tensor` too."""
    return BlockScaledTensor(q._elements, q._blocked_scales, q.global_scale, q.format, q._k, q.dtype)


def scale_bytes(q: BlockScaledTensor) -> torch.Tensor:
    """The bytes of `q.scales`."""
    leading, count = q._elements.shape[:-1], FORMATS[q.format].blocking.scale_bytes(q._k)
    plain = layouts.unblock(q._blocked_scales, 1, math.prod(leading), count)
    return plain.reshape(*leading, count).contiguous()


def _context(q: BlockScaledTensor) -> list[Any]:
    """torch.export writes it as JSON."""
    return [q.format, q._k, saving.DTYPE_NAMES[q.dtype]]


def register_with_pytree(cls: type[BlockScaledTensor], serialized_name: str) -> None:
    names = ("_elements", "_blocked_scales", "global_scale")

    def unflatten(parts: Iterable[Any], context: list[Any]) -> BlockScaledTensor:
        (elements, scales, whole), (format, k, dtype) = parts, context
        return cls(elements, scales, whole, format, k, saving.DTYPES[dtype])

    torch_compat.register_pytree_node(
        cls,
        lambda q: ([getattr(q, name) for name in names], _context(q)),
        unflatten,
        serialized_type_name=serialized_name,
        flatten_with_keys_fn=lambda q: (
            [(torch_compat.attribute_key(name), getattr(q, name)) for name in names],
            _context(q),
        ),
    )


register_with_pytree(BlockScaledTensor, "gemm_amax.BlockScaledTensor")


def _padded(elements: torch.Tensor, format: str) -> torch.Tensor:
    padding = -elements.shape[-1] % (K_GRANULE // formats.per_item(FORMATS[format].element))
    return formats.pad(elements, (padding,)) if padding else elements.contiguous()


def _taken_in(
    data: torch.Tensor, scales: torch.Tensor, format: str, global_scale: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, str, int]:
    """A tensor's fields, from plain parts that anyone may have made."""
    k = _check_parts(data, scales, check_format(format))
    elements = _padded(data.detach().view(torch.uint8), format)
    codes = formats.viewed(scales.detach(), torch.uint8)
    if FORMATS[format].blocking.scale == E8M0:
        codes = ops.lower_zero_scales(elements, codes, format)
    return *_stored_parts(elements, codes, global_scale, format), format, k


def _stored_parts(
    elements: torch.Tensor, codes: torch.Tensor, global_scale: Any, format: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """As the kernels read them, from the bytes of elements and of plain scales."""
    whole = as_global_scale(global_scale, elements.shape, elements.device)
    blocked = layouts.block(codes.reshape(1, math.prod(codes.shape[:-1]), codes.shape[-1]))
    return _padded(elements, format), blocked, whole


def assemble(
    elements: torch.Tensor, codes: torch.Tensor, whole: Any, format: str, k: int, dtype: torch.dtype
) -> BlockScaledTensor:
    """From bytes that are known to fit each other."""
    return BlockScaledTensor(*_stored_parts(elements, codes, whole, format), format, k, dtype)


def _check_parts(data: torch.Tensor, scales: torch.Tensor, format: Format) -> int:
    """Returns K."""
    check_tensor("data", data, (formats.dtype_of(format.element), torch.uint8))
    check_tensor("scales", scales, (formats.dtype_of(format.blocking.scale), torch.uint8))
    check_device("scales", scales, data.device)
    k = data.shape[-1] * formats.per_item(format.element)
    expected = (*data.shape[:-1], format.blocking.scale_bytes(k) // scales.dtype.itemsize)
    if scales.shape != expected:
        raise ValueError(
            f"scales: expected shape {expected} for {format.name} with K = {k}, got {tuple(scales.shape)}"
        )
    return k
