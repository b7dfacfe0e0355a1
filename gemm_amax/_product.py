"""`gemm` on the parts of its operands (see `_quantizers`), on whatever device they are on."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from api_base import streams
from api_base.device import Device
from api_base.tensors import DLPACK_HAS_NARROW_FLOATS, aligned, is_aligned, padded_line
from gemm_amax import _backends, _formats, _quantizers, _scales, _validation
from gemm_amax._backends.interface import Launch
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms
from gemm_amax_kernels.common.arguments import Bytes, Layout, Sizes, Strides
from gemm_amax_kernels.common.formats import ATOM_ROWS, E5M2, FORMATS, Format

_CACHED_PLANS = 1024


class Side(NamedTuple):
    """One operand. A plain tensor has neither scales nor a format."""

    elements: torch.Tensor
    scales: torch.Tensor | None
    format: str | None


class _Plan(NamedTuple):
    sizes: Sizes
    padded_n: int  # TMA stores whole rows only if each starts on a multiple of 16 bytes
    launch: Launch


def _layout(rows: int, row_bytes: int, format: Format | None) -> Layout:
    is_e5m2 = format is not None and format.element == E5M2
    return Layout(Strides(Bytes(row_bytes), Bytes(rows * row_bytes)), k_major=1, is_e5m2=int(is_e5m2))


@functools.lru_cache(_CACHED_PLANS)
def _plan(
    device: Device,
    a_shape: Sequence[int],
    a_type: str | torch.dtype,
    b_shape: Sequence[int],
    b_type: str,
    out_dtype: torch.dtype,
    fast: bool,
) -> _Plan:
    b_format, l, n = FORMATS[b_type], math.prod(b_shape[:-2]), b_shape[-2]
    m = math.prod(a_shape[len(b_shape) - 2 : -1])
    sizes = Sizes(m, n, b_shape[-1] * _formats.per_item(b_format.element), l)
    _validation.check_limits(sizes)
    if isinstance(a_type, str):
        plain_a, a_layout = None, _layout(m, a_shape[-1], FORMATS[a_type])
    else:
        plain_a, a_layout = _formats.OUTPUTS[a_type], _layout(m, sizes.k * a_type.itemsize, None)
    c_line = padded_line(n * out_dtype.itemsize)
    problem = Problem(
        sizes,
        b_format.blocking,
        a_layout,
        _layout(n, b_shape[-1], b_format),
        _formats.OUTPUTS[out_dtype],
        Strides(Bytes(c_line), Bytes(m * c_line)),
        plain_a=plain_a,
        fast=fast,
    )
    launch = _backends.prepare(problem, Tiling(), device, DLPACK_HAS_NARROW_FLOATS, fresh_amax=True)
    return _Plan(sizes, c_line // out_dtype.itemsize, launch)


def _scales_by_batch(side: Side, rows: int, sizes: Sizes) -> torch.Tensor | None:
    """The kernels want each matrix of a batch to start a new atom."""
    if side.scales is None or side.format is None:
        return None
    if sizes.l == 1 or rows % ATOM_ROWS == 0:
        return aligned(side.scales)
    blocks = sizes.k // FORMATS[side.format].blocking.size
    return _scales.block(
        _scales.unblock(side.scales, 1, sizes.l * rows, blocks).reshape(sizes.l, rows, blocks)
    )


def multiply(
    a: Side, b: Side, terms: Terms | None, out_dtype: torch.dtype, fast: bool, out: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """C is `out` if the kernel can write there. Otherwise it is new and contiguous."""
    left, right = a.elements, b.elements
    device = _backends.supported_device(right.device, "gemm")
    if a.format is None and not _backends.BACKENDS[device.arch].TAKES_PLAIN_A:
        return _by_dequantizing(left, b, terms, out_dtype)
    plan = _plan(device, left.shape, a.format or left.dtype, right.shape, b.format, out_dtype, fast)
    m, n, k, _ = sizes = plan.sizes
    if a.format is None and left.shape[-1] != k:
        left = pad(left, (0, k - left.shape[-1]))
    operands = (aligned(left), aligned(right), _scales_by_batch(a, m, sizes), _scales_by_batch(b, n, sizes))
    if out is not None and plan.padded_n == n and _is_free_for_c(out, (*operands, *(terms or ()))):
        c = out
    else:
        c = right.new_empty((*left.shape[:-1], plan.padded_n), dtype=out_dtype)
    amax = right.new_empty((), dtype=torch.float32)
    streams.run_on(device, None, functools.partial(plan.launch, terms=terms), (*operands, c, amax))
    return (c if plan.padded_n == n else c[..., :n].clone(memory_format=torch.contiguous_format)), amax


def _is_free_for_c(out: torch.Tensor, inputs: Sequence[object]) -> bool:
    storages = [each.untyped_storage().data_ptr() for each in inputs if isinstance(each, torch.Tensor)]
    return is_aligned(out) and out.untyped_storage().data_ptr() not in storages


def _by_dequantizing(
    a: torch.Tensor, b: Side, terms: Terms | None, out_dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """For tensor cores that multiply block-scaled operands only by each other: decode B, and call cuBLAS."""
    assert b.scales is not None
    assert b.format is not None
    weights = _quantizers.dequantize(b.elements, b.scales, None, FORMATS[b.format], torch.bfloat16)
    l, n, k = math.prod(weights.shape[:-2]), weights.shape[-2], a.shape[-1]
    weights = weights[..., :k].reshape(l, n, k).mT
    tokens = a.reshape(l, math.prod(a.shape[b.elements.dim() - 2 : -1]), k)
    high = tokens.bfloat16()
    sums = torch.bmm(high, weights, out_dtype=torch.float32)
    if a.dtype != torch.bfloat16:  # a float16 is the sum of two bfloat16
        low = (tokens.float() - high).nan_to_num(0.0).bfloat16()
        sums = torch.where(sums.isinf(), sums, sums + torch.bmm(low, weights, out_dtype=torch.float32))
    result = (terms.apply(sums) if terms else sums).reshape(*a.shape[:-1], n)
    amax = result.abs().max() if result.numel() else result.new_zeros(())
    return _formats.narrow(result, _formats.OUTPUTS[out_dtype]), amax
