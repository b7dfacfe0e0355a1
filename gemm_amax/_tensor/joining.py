"""Joining block-scaled tensors. Elements and scales are copied as they are, so no value changes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from api_base import checks
from gemm_amax._api import gradients
from gemm_amax._api.arguments import as_global_scale, check_device
from gemm_amax._tensor.tensor import BlockScaledTensor, assemble, scale_bytes

Join = Callable[[list[torch.Tensor]], torch.Tensor]


def cat(tensors: Sequence[BlockScaledTensor]) -> BlockScaledTensor:
    """Join (..., rows, K) tensors of one format along their rows. Each row keeps its global scale."""
    _check_alike(_names(tensors), tensors, needs_rows=True, same_rows=False)
    return _join(lambda parts: torch.cat(parts, -2), tensors, _row_scales(tensors))


def stack(tensors: Sequence[BlockScaledTensor]) -> BlockScaledTensor:
    """Join tensors of one format and shape along a new first dimension. Each keeps its global scale."""
    _check_alike(_names(tensors), tensors, needs_rows=False, same_rows=True)
    wholes = _global_scales(tensors)
    return _join(torch.stack, tensors, wholes and list(torch.broadcast_tensors(*wholes)))


def interleave(gate: BlockScaledTensor, up: BlockScaledTensor) -> BlockScaledTensor:
    """Row 2j is row j of `gate`, and row 2j + 1 is row j of `up`. Each keeps its global scale."""
    tensors = [gate, up]
    _check_alike(["gate", "up"], tensors, needs_rows=True, same_rows=True)
    return _join(lambda parts: torch.stack(parts, -2).flatten(-3, -2), tensors, _row_scales(tensors))


def _names(tensors: Any) -> list[str]:
    checks.require(isinstance(tensors, Sequence), "tensors", "a list or a tuple", type(tensors))
    checks.require(len(tensors) > 0, "tensors", "at least one BlockScaledTensor", "none")
    return [f"tensors[{index}]" for index in range(len(tensors))]


def _check_alike(names: list[str], tensors: Sequence[Any], needs_rows: bool, same_rows: bool) -> None:
    first = tensors[0]
    for name, q in zip(names, tensors, strict=True):
        checks.require(isinstance(q, BlockScaledTensor), name, "a BlockScaledTensor", type(q))
        checks.require(q.format == first.format, name, f"the format of {names[0]}, {first.format}", q.format)
        check_device(name, q, first.device)
        checks.require(q.ndim > 1 or not needs_rows, name, "at least 2 dimensions", q.ndim)
        expected = first.shape if same_rows else (*first.shape[:-2], q.shape[-2], first.shape[-1])
        if q.shape != expected:
            got = tuple(q.shape)
            raise ValueError(f"{name}: expected shape {tuple(expected)}, to go with {names[0]}, got {got}")


def _global_scales(tensors: Sequence[BlockScaledTensor]) -> list[torch.Tensor]:
    """Each with as many dimensions as its tensor. A missing one is 1, unless all are missing."""
    if all(q.global_scale is None for q in tensors):
        return []
    wholes = []
    for q in tensors:
        whole = as_global_scale(q.global_scale, q.shape, q.device)
        whole = q._elements.new_ones((), dtype=torch.float32) if whole is None else whole
        wholes.append(whole.reshape((1,) * (q.ndim - whole.dim()) + tuple(whole.shape)))
    return wholes


def _row_scales(tensors: Sequence[BlockScaledTensor]) -> list[torch.Tensor]:
    """Even if they are equal: comparing them would wait for the device."""
    return [
        whole.expand(*q.shape[:-1], 1) for whole, q in zip(_global_scales(tensors), tensors, strict=False)
    ]


def _join(join: Join, tensors: Sequence[BlockScaledTensor], wholes: list[torch.Tensor]) -> BlockScaledTensor:
    elements = join([q._elements for q in tensors])
    codes = join([scale_bytes(q) for q in tensors])
    dtype = functools.reduce(torch.promote_types, [q.dtype for q in tensors])
    joined = assemble(
        elements, codes, join(wholes) if wholes else None, tensors[0].format, tensors[0]._k, dtype
    )
    sources = [source for q in tensors for source in gradients.sources(tensors=q)]
    return gradients.refusing(joined, sources, "joining")
