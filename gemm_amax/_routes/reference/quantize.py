"""Quantizing along the last axis. The kernels give the same bits."""

from collections.abc import Sequence
from typing import Any

import torch

from api_base.device import Device
from gemm_amax._core import formats, layouts
from gemm_amax._core.plan import InPyTorch, Plan
from gemm_amax._core.problem import DequantizeProblem, QuantizeProblem
from gemm_amax._core.route import REFERENCE, Untimed
from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.formats import (
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    F32,
    K_GRANULE,
    SMALLEST_E4M3_SCALE,
    SMALLEST_FLOAT32_SCALE,
    SMALLEST_GLOBAL_SCALE,
    Format,
    Number,
    Rounding,
    ceil_div,
)

_MANTISSA_BITS = 23
_GPU_NAN = 0x7FFFFFFF
# torch 2.11 cannot trace the methods of an enum.
_RULES = {
    (rounding.name, each.name): ScaleRule.of(rounding, each)
    for rounding in Rounding
    for each in (E4M3, E5M2, E2M1)
}


def _divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """On a GPU, torch would multiply by the inverse of a Python number, which rounds twice."""
    return values / values.new_full((), divisor)


def _as_bytes(values: torch.Tensor, number: Number) -> torch.Tensor:
    """A NaN's sign is left to chance on a CPU, and is always + on a GPU."""
    return formats.narrow(values.masked_fill(values.isnan(), torch.nan), number).view(torch.uint8)


def power_of_two(
    largest: torch.Tensor, element: Number, rounding: Rounding
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale bytes, and the factors that the values are multiplied by."""
    rule = _RULES[rounding.name, element.name]
    exponent = ((largest.view(torch.int32) + rule.offset) >> _MANTISSA_BITS).clamp(min=0)
    exponent = exponent.masked_fill(largest <= rule.largest_for_byte_zero, 0)
    exponent = exponent.masked_fill(largest.isinf(), rule.infinity_byte)
    codes = exponent.masked_fill(largest.isnan(), 255).to(torch.uint8)
    return codes, 1 / formats.widen(codes, E8M0, torch.float32)


def global_scale(amax: torch.Tensor, top_scale: float = E4M3.largest) -> torch.Tensor:
    """Under it, amax is the largest element times `top_scale`."""
    return _divide(amax, top_scale * E2M1.largest).clamp(min=SMALLEST_GLOBAL_SCALE)


def two_level(
    largest: torch.Tensor, whole: torch.Tensor, target: float = E2M1.largest
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale bytes and the factors that bring each block's largest magnitude near `target`."""
    codes = _as_bytes((_divide(largest, target) / whole).clamp(min=SMALLEST_E4M3_SCALE), E4M3)
    return codes, (1 / whole) / formats.widen(codes, E4M3, torch.float32)


def float32_scales(largest: torch.Tensor, rows_per_scale: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for scales that put it at e4m3's largest. Rows are counted through all matrices."""
    if rows_per_scale > 1 and largest.numel():
        rows = largest.flatten(0, -2)
        bands = formats.pad(rows, (-len(rows) % rows_per_scale, 0)).unflatten(0, (-1, rows_per_scale))
        largest = bands.amax(1).repeat_interleave(rows_per_scale, 0)[: len(rows)].view(largest.shape)
    scales = _divide(largest, E4M3.largest).clamp(min=SMALLEST_FLOAT32_SCALE)
    bits = scales.view(torch.int32).masked_fill(scales.isnan(), _GPU_NAN)
    return formats.viewed(bits, torch.uint8), 1 / scales


def as_blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    """A float32 copy of shape (..., blocks, size), with zeros to fill the last block."""
    k = values.shape[-1]
    count = ceil_div(k, size)
    return formats.pad(values.float(), (count * size - k,)).unflatten(-1, (count, size))


def element_bytes(blocks: torch.Tensor, factors: torch.Tensor, k: int, element: Number) -> torch.Tensor:
    scaled = (blocks * factors[..., None]).flatten(-2)[..., :k]
    return _as_bytes(formats.pad(scaled, (-k % K_GRANULE,)), element).contiguous()


def quantize(
    values: torch.Tensor,
    format: Format,
    rounding: Rounding,
    whole: torch.Tensor | None = None,
    rows_per_scale: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Element bytes, padded with zeros to a multiple of `K_GRANULE` elements, and scale bytes."""
    blocks = as_blocks(values, format.blocking.size)
    largest = blocks.abs().amax(-1)
    if format.blocking.scale == F32:
        codes, factors = float32_scales(largest, rows_per_scale)
    elif whole is None:
        codes, factors = power_of_two(largest, format.element, rounding)
    else:
        codes, factors = two_level(largest, whole)
    return element_bytes(blocks, factors, values.shape[-1], format.element), codes


def dequantize(
    elements: torch.Tensor,
    codes: torch.Tensor,
    whole: torch.Tensor | None,
    format: Format,
    dtype: torch.dtype,
) -> torch.Tensor:
    values = formats.widen(elements, format.element, torch.float32)
    scales = formats.widen(codes, format.blocking.scale, torch.float32)
    values = values * scales.repeat_interleave(format.blocking.size, dim=-1)[..., : values.shape[-1]]
    return (values if whole is None else values * whole).to(dtype)


def _plan_quantize(problem: QuantizeProblem, device: Device) -> Plan:
    rows, k, _ = problem.sizes

    def run(tensors: Sequence[Any], _: float) -> None:
        values, amax, elements, blocked, whole = tensors
        whole = whole.copy_(global_scale(amax).view_as(whole)) if problem.format.has_global_scale else None
        stored, codes = quantize(
            values[..., :k], problem.format, problem.rounding, whole, problem.rows_per_scale
        )
        elements.copy_(stored)
        blocked.copy_(layouts.block(codes.reshape(1, rows, codes.shape[-1])))

    return InPyTorch(run)


def _plan_dequantize(problem: DequantizeProblem, device: Device) -> Plan:
    rows, k = problem.sizes
    blocks = problem.format.blocking.scale_bytes(k)

    def run(tensors: Sequence[Any], _: float) -> None:
        elements, blocked, whole, values = tensors
        codes = layouts.unblock(blocked, 1, rows, blocks).reshape(*elements.shape[:-1], blocks)
        values.copy_(dequantize(elements, codes, whole, problem.format, values.dtype))

    return InPyTorch(run)


def quantizers(kind: QuantizeProblem) -> list[Untimed]:
    return [Untimed("reference quantize", _plan_quantize, rank=REFERENCE)]


def dequantizers(kind: DequantizeProblem) -> list[Untimed]:
    return [Untimed("reference dequantize", _plan_dequantize, rank=REFERENCE)]
