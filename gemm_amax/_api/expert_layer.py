"""A weight-only layer of experts as its four plans in a row, with no tensor and no check between them.

Its tensors are the input, the router's indices and weights, and then for each product the elements, the
scales, the global scale and the bias. The layer has checked them.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from api_base import torch_compat
from api_base.gate import Passed, Signature
from api_base.launches import Launches
from api_base.tensors import TensorDesc, contiguous_strides, describe
from gemm_amax._api import grouped_product, routing
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax
from gemm_amax_kernels.config.arguments import Activation

_APART = 256  # bytes: each intermediate result starts a line of L2


class Chain:
    def __init__(self, plans: Sequence[Plan], x: TensorDesc, between: Sequence[TensorDesc]) -> None:
        sizes = (each.numel * each.dtype.itemsize for each in between)
        *self._offsets, total = itertools.accumulate((size + -size % _APART for size in sizes), initial=0)
        self._plans, place = plans, (x.device, x.device.index)
        self._y = (x.shape, contiguous_strides(x.shape), x.dtype, *place)
        self._scratch = ((total,), (1,), torch.uint8, *place)

    def run(self, passed: Passed) -> Tensor:
        given, _, (x, index, weights, *parts) = passed
        y, scratch = torch_compat.empty(*self._y), torch_compat.empty(*self._scratch)
        start, tensors = scratch.data_ptr(), (*given, y, scratch)
        rows, ends, positions, inner, outer = (start + offset for offset in self._offsets)
        scatter, gate_up, down, combine = self._plans
        scatter.run(tensors, 1.0, (x, index, rows, ends, positions))
        gate_up.run(tensors, 1.0, _buffers(inner, rows, ends, *parts[:4]))
        down.run(tensors, 1.0, _buffers(outer, inner, ends, *parts[4:]))
        combine.run(tensors, 1.0, (outer, positions, weights, y.data_ptr()))
        return y


def _buffers(c: int, a: int, ends: int, b: int, sfb: int, whole: int, bias: int) -> Sequence[int]:
    """`Buffers`, and the first of `GroupedBuffers`. Nobody wants amax."""
    return c, 0, a, b, 0, sfb, 0, whole, 0, bias, ends


def plan(signature: Signature, formats: Sequence[str], activations: Sequence[Activation], fast: bool) -> Any:
    """A `Chain`, or None if a step would need a copy, or is not all kernels."""
    x, index, weights, *parts = given = list(map(describe, signature))
    is_dense = all(each.is_contiguous and each.numel for each in given if each)
    if not is_dense or any(each.misalignment for each in (x, *parts[:2], *parts[4:6])):
        return None

    def fresh(dtype: torch.dtype, *shape: int) -> TensorDesc:
        return TensorDesc(shape, contiguous_strides(shape), dtype, x.device)

    rows, ends = fresh(x.dtype, index.numel, x.shape[1]), fresh(torch.int32, parts[0].shape[0])
    plans, values = [routing.plan_scatter((x, index), ends.numel)], [rows]
    dtypes = (x.dtype, routing.result_dtype(x.dtype))
    steps = zip((parts[:4], parts[4:]), formats, activations, dtypes, strict=True)
    for (b, sfb, whole, bias), format, activation, dtype in steps:
        options = grouped_product.Options(None, format, False, dtype, None, fast, activation, Amax.UNWANTED)
        options = options._replace(follows_a_product=values[-1] is not rows)
        found = grouped_product.plan((values[-1], b, ends, None, sfb, None, whole, None, bias, None), options)
        if found is None or found[0].sizes.k != values[-1].shape[1]:
            return None
        plans.append(found[1])
        values.append(fresh(dtype, index.numel, b.shape[1] >> activation.is_gated))
    positions = fresh(torch.int32, *index.shape)
    plans.append(routing.plan_combine((values[-1], positions, weights), x.dtype, follows_a_product=True))
    between = (rows, ends, positions, *values[1:])
    return Chain(plans, x, between) if all(isinstance(each, Launches) for each in plans) else None
