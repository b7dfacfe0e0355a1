"""A weight made of the rows of others, with no value changed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_amax._tensor.tensor import BlockScaledTensor, assemble, scale_bytes


class Supply(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Any]  # gives a BlockScaledTensor


def numbered(supplies: Sequence[Supply]) -> list[Tensor]:
    """For each supply, the numbers of its rows among those of all, in the shape that it has without K."""
    counts = [math.prod(supply.shape[:-1]) for supply in supplies]
    numbers = torch.arange(sum(counts), device="cpu").split(counts)
    return [each.view(supply.shape[:-1]) for each, supply in zip(numbers, supplies, strict=True)]


def gather(supplies: Sequence[Supply], rows: Tensor) -> BlockScaledTensor:
    """Of supplies with one format and K. Each is read once, and only if `rows` has a number of its."""
    wanted, places = rows.flatten().sort()
    starts = torch.tensor([0, *(math.prod(supply.shape[:-1]) for supply in supplies)], device="cpu").cumsum(0)
    cuts = torch.searchsorted(wanted, starts).tolist()
    joined: list[Tensor] = []
    has_global_scale = False
    for supply, start, first, last in zip(supplies, starts, cuts, cuts[1:], strict=False):
        if first == last:
            continue
        weight = supply.read()
        parts = by_row(weight)
        joined = joined or [part.new_empty(len(wanted), part.shape[1]) for part in parts]
        for whole, part in zip(joined, parts, strict=True):
            whole[places[first:last]] = part[wanted[first:last] - start]
        has_global_scale |= weight.global_scale is not None
    return _from_rows([each.unflatten(0, rows.shape) for each in joined], weight, has_global_scale)


def split(weight: BlockScaledTensor, rows: Sequence[Tensor]) -> list[BlockScaledTensor]:
    """A weight for each list of row numbers."""
    parts, has_global_scale = by_row(weight), weight.global_scale is not None
    return [_from_rows([part[each] for part in parts], weight, has_global_scale) for each in rows]


def by_row(weight: BlockScaledTensor) -> list[Tensor]:
    """Elements, scales and global scales, each as a matrix."""
    whole = weight.global_scale
    whole = torch.ones((), dtype=torch.float32, device=weight.device) if whole is None else whole
    parts = weight._elements, scale_bytes(weight), whole.expand(*weight.shape[:-1], 1)
    return [part.flatten(0, -2) for part in parts]


def _from_rows(parts: list[Tensor], like: BlockScaledTensor, has_global_scale: bool) -> BlockScaledTensor:
    elements, codes, whole = parts
    fewest = _fewest(whole).clone() if has_global_scale else None
    return assemble(elements, codes, fewest, like.format, like.shape[-1], like.dtype)


def _fewest(whole: Tensor) -> Tensor:
    """One value if the rows agree, or else one for each expert if its rows do."""
    return next(
        few for few in (whole.flatten()[0], whole[..., :1, :], whole) if few is whole or (few == whole).all()
    )
