"""The operators that keep a weight block-scaled. They are those with which torch moves and shards parameters.

A rule returns None for arguments that it does not cover, and the operator then reads the weight's values.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from api_base import torch_compat
from gemm_amax._api.arguments import WIDE_DTYPES
from gemm_amax._tensor.tensor import BlockScaledTensor, plain
from gemm_amax.nn._weight import parts
from gemm_amax.nn._weight.tensor import BlockScaledWeight
from gemm_amax.nn._weight.values import FROZEN, Values, by_values
from gemm_amax_kernels.config.formats import FORMATS

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}


def dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Composite operators, such as `chunk` and `to`, come whole only in inference mode.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    name = op.name().partition(".")[0]
    if name in ("c10d::broadcast_", "c10d::scatter_") and (result := _send(op, *args)):
        return result
    if name in _RULES and isinstance(args[0], Values if name == "aten::copy_" else BlockScaledWeight):
        with torch.inference_mode(False):  # or a layer that took the result would be unfit for gradients
            if (result := _RULES[name](op, *args, **kwargs)) is not None:
                return result
    return by_values(op, args, kwargs)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({f"aten::{name}": rule for name in names})
        return rule

    return register


@_rule("clone", "_to_copy", "_pin_memory", "empty_like")
def _copy_of(op: Any, weight: BlockScaledWeight, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """A cast changes only the dtype that the weight stands for."""
    if dtype not in (None, *WIDE_DTYPES):
        return None
    copied = parts.mapped(weight, lambda part: op(part, *args, **kwargs))
    return BlockScaledWeight(dataclasses.replace(copied, dtype=dtype or weight.dtype))


@_rule("is_pinned")
def _is_pinned(op: Any, weight: BlockScaledWeight, *args: Any) -> bool:
    return op(weight._elements, *args)


def _cut(weight: BlockScaledWeight, dim: int, start: int, part: BlockScaledTensor) -> BlockScaledWeight:
    """Blocked scales have no views, so a slice is a copy that knows where it came from."""
    result = BlockScaledWeight(part)
    result.cut_from = weight, dim, start
    return result


def _starts_a_block(weight: BlockScaledWeight, dim: int, start: int) -> bool:
    return dim < weight.dim() - 1 or start % FORMATS[weight.format].blocking.size == 0


@_rule("slice")
def _slice(op: Any, weight: BlockScaledWeight, dim: int = 0, *bounds: Any) -> Any:
    dim %= weight.dim()
    chosen = range(weight.shape[dim])[slice(*(*bounds, None, None)[: max(len(bounds), 2)])]
    if len(chosen) == weight.shape[dim]:
        return BlockScaledWeight(weight)
    if dim < weight.dim() - 1:
        part = parts.rows_of(weight, (slice(None),) * dim + (slice(chosen.start, chosen.stop, chosen.step),))
    elif chosen.step == 1 and _starts_a_block(weight, dim, chosen.start):
        part = parts.resized(
            parts.rows_of(weight, (..., slice(chosen.start, None))), (*weight.shape[:-1], len(chosen))
        )
    else:
        return None
    return _cut(weight, dim if chosen.step == 1 else -1, chosen.start, part)


@_rule("select")
def _select(op: Any, weight: BlockScaledWeight, dim: int, index: int) -> Any:
    if (dim := dim % weight.dim()) == weight.dim() - 1:
        return None
    return _cut(weight, -1, index, plain(weight)[(slice(None),) * dim + (index,)])


@_rule("split")
def _split(op: Any, weight: BlockScaledWeight, size: int, dim: int = 0) -> Any:
    total, dim = weight.shape[dim], dim % weight.dim()
    if not (size > 0 and total and (size >= total or _starts_a_block(weight, dim, size))):
        return None
    return [_slice(op, weight, dim, start, start + size) for start in range(0, total, size)]


@_rule("constant_pad_nd")
def _pad(op: Any, weight: BlockScaledWeight, pads: list[int], value: float = 0) -> Any:
    if value or any(pads[::2]):
        return None
    after = [0] * weight.dim() + pads[::-2]
    shape = [size + pad for size, pad in zip(weight.shape, after[-weight.dim() :], strict=True)]
    return BlockScaledWeight(parts.resized(weight, shape))


@_rule("new_zeros")
def _new_zeros(op: Any, weight: BlockScaledWeight, size: list[int], **options: Any) -> Any:
    """FSDP2 makes a shard so, and then copies its rows in. Models use other shapes, for their states."""
    if any(options.values()) or len(size) != weight.dim() or tuple(size[1:]) != weight.shape[1:]:
        return None
    zeros = parts.resized(weight, size)
    for part in (zeros._elements, zeros._blocked_scales):
        part.zero_()
    return BlockScaledWeight(zeros)


@_rule("copy_")
def _copy(op: Any, target: Values, source: Tensor, non_blocking: bool = False) -> Any:
    """Another weight brings its bits. Dense values must be those that are there, as when DDP starts."""
    are_weights = isinstance(target, BlockScaledWeight) and isinstance(source, BlockScaledWeight)
    if are_weights and (target.format, target.shape) == (source.format, source.shape):  # type: ignore[attr-defined]
        _write(target, source)  # type: ignore[arg-type]
    elif not target.is_meta and not bool((target.dense() == source.to(target.device, target.dtype)).all()):
        raise ValueError(f"weight: {FROZEN} (in a copy of other values)")
    return target


def _write(target: BlockScaledWeight, source: BlockScaledTensor) -> None:
    if target.cut_from is not None:
        whole, dim, start = target.cut_from
        if dim != 0 or whole.dim() == 1:
            raise ValueError(
                "weight: of a block-scaled weight, only a run of its first dimension can be written"
            )
        old = plain(whole)
        _write(whole, parts.spliced(old, start, parts.mapped(source, lambda part: part.to(old.device))))
    parts.overwrite(target, source)


def _send(op: Any, *args: Any) -> Any:
    """A broadcast or a scatter, part by part. A lone tensor of DDP's comes as a flat view."""
    first = args[0][0]
    if not (isinstance(first, Values) and first.numel() == first.root().numel() and first.is_contiguous()):
        return None
    for index, part in enumerate(parts.of(first.root())):
        if part is not None:
            own = torch_compat.tree_map_only(Values, lambda each, i=index: parts.of(each.root())[i], args)
            if (work := op(*own)[1]) is not None:
                work.wait()
    return args[0], work
