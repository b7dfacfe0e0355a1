"""Making and overwriting the parts of a plain `BlockScaledTensor`. No function here changes a value."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from api_base import gate
from api_base.tensors import ALIGNMENT
from gemm_amax._api.arguments import as_global_scale
from gemm_amax._core import formats
from gemm_amax._tensor.tensor import BlockScaledTensor, assemble, plain, scale_bytes
from gemm_amax_kernels.config.formats import FORMATS, ceil_div

Parts = tuple[Tensor, Tensor, Tensor | None]


def of(q: BlockScaledTensor) -> Parts:
    return q._elements, q._blocked_scales, q.global_scale


def mapped(q: BlockScaledTensor, change: Callable[[Tensor], Tensor]) -> BlockScaledTensor:
    elements, scales, whole = (part if part is None else change(part) for part in of(q))
    assert elements is not None
    assert scales is not None
    return BlockScaledTensor(elements, scales, whole, q.format, q._k, q.dtype)


def with_dimensions_of(whole: Tensor | None, q: BlockScaledTensor) -> BlockScaledTensor:
    """A global scale of one element becomes 0-d elsewhere, which in a shard means that all ranks have it."""
    if whole is None or q.global_scale is None or whole.dim() != q.ndim or q.global_scale.dim():
        return q
    return dataclasses.replace(q, global_scale=q.global_scale.reshape((1,) * q.ndim))


def rows_of(q: BlockScaledTensor, index: Any) -> BlockScaledTensor:
    """A copy."""
    return with_dimensions_of(q.global_scale, plain(q)[index])


def for_a_layer(q: BlockScaledTensor) -> BlockScaledTensor:
    """In the form that the kernels read with no copy, which `gemm` would make on every call."""
    elements, whole = q._elements, as_global_scale(q.global_scale, q.shape, q.device)
    if not gate.is_watched() and gate.inspect([elements]) and elements.data_ptr() % ALIGNMENT:
        elements = elements.clone()
    if whole is None and FORMATS[q.format].has_global_scale:
        whole = elements.new_ones((), dtype=torch.float32)
    if whole is not None and whole.dim():
        whole = whole.expand(*q.shape[:-2], -1, 1).contiguous()
    return with_dimensions_of(
        q.global_scale, dataclasses.replace(plain(q), _elements=elements, global_scale=whole)
    )


def resized(q: BlockScaledTensor, shape: Sequence[int]) -> BlockScaledTensor:
    """A copy that is cut off, or padded with zeros, at the end of each dimension."""
    format, (*rows, k) = FORMATS[q.format], shape
    per_item = formats.per_item(format.element)

    def to(part: Tensor, *sizes: int) -> Tensor:
        result = part.new_zeros(sizes)
        common = tuple(slice(min(pair)) for pair in zip(sizes, part.shape, strict=True))
        result[common] = part[common]
        return result

    elements = to(q._elements, *rows, ceil_div(k, per_item))
    if k % per_item:
        elements[..., -1] &= 0x0F  # the high half of the last byte lies beyond K
    codes, whole = to(scale_bytes(q), *rows, format.blocking.scale_bytes(k)), q.global_scale
    if whole is not None:
        sizes = (new if own == old else 1 for own, old, new in zip(whole.shape, q.shape, rows, strict=False))
        whole = to(whole, *sizes, 1) if whole.dim() else whole.clone()
    return with_dimensions_of(whole, assemble(elements, codes, whole, q.format, k, q.dtype))


def fitted_global_scale(own: Tensor | None, new: Tensor | None) -> Tensor | None:
    """`new` in a shape that broadcasts to that of `own`. Raises if its values need more room."""
    new = torch.ones((), dtype=torch.float32) if new is None else new
    if new.is_meta or (own is not None and own.is_meta):
        return None
    room = () if own is None else own.shape
    fitted = new[tuple(slice(size) for size in room)] if room and new.dim() else new.flatten()[:1].reshape(())
    if new.shape != fitted.shape or own is None:
        fitted = torch.ones_like(fitted) if own is None else fitted
        if not bool((fitted == new).all()):
            has = "none" if own is None else f"one of shape {tuple(room)}"
            raise ValueError(
                f"a global scale of shape {tuple(new.shape)} does not fit a weight that has {has}"
            )
    return None if own is None else fitted


def overwrite(own: BlockScaledTensor, new: BlockScaledTensor) -> None:
    """In place, so that captured graphs see it. They have one format and shape. An error changes nothing."""
    whole = fitted_global_scale(own.global_scale, new.global_scale)
    for part, source in zip(of(own), (new._elements, new._blocked_scales, whole), strict=True):
        if part is not None and source is not None:
            part.copy_(source)


def rows_as_bytes(q: BlockScaledTensor) -> Tensor:
    """Each row's elements and plain scales, and its global scale if the rows have their own."""
    pieces, whole = [q._elements, scale_bytes(q)], q.global_scale
    if whole is not None and whole.dim():
        pieces.append(whole.expand(*q.shape[:-1], 1).contiguous().view(torch.uint8))
    return torch.cat(pieces, -1)


def from_bytes(rows: Tensor, like: BlockScaledTensor) -> BlockScaledTensor:
    """The reverse, for any number of rows. Bytes that follow a row's are ignored."""
    start, whole = like._elements.shape[-1], like.global_scale
    end = start + FORMATS[like.format].blocking.scale_bytes(like._k)
    if whole is not None:
        whole = rows[..., end : end + 4].contiguous().view(torch.float32) if whole.dim() else whole.clone()
    elements = rows[..., :start].clone(memory_format=torch.contiguous_format)
    return with_dimensions_of(
        whole, assemble(elements, rows[..., start:end], whole, like.format, like._k, like.dtype)
    )


def spliced(q: BlockScaledTensor, start: int, new: BlockScaledTensor) -> BlockScaledTensor:
    """A copy of `q`, with `new` from `start` on along the first dimension."""
    place = slice(start, start + new.shape[0])
    old, rows = rows_of(q, place), rows_as_bytes(q)
    overwrite(old, new)
    if (whole := q.global_scale) is not None and not (
        whole.dim() or whole.is_meta or whole == old.global_scale
    ):
        raise ValueError("weight: rows cannot take a global scale of their own, where all share one")
    rows[place] = rows_as_bytes(old)
    return from_bytes(rows, q)
