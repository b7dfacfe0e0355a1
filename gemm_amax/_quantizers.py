"""Quantizing and dequantizing on whatever device the tensors are on.

A quantized tensor is three parts here. `elements` is contiguous uint8, with rows padded by zeros to a
multiple of `K_GRANULE` elements. `scales` is flat uint8: the blocked layout of one matrix that has the rows
of all leading dimensions. `whole` is NVFP4's global scale.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from api_base import cache, streams
from api_base.checks import ALIGNMENT
from api_base.device import CPU, Device
from api_base.kernel import KernelConfig
from api_base.tensors import DLPACK_HAS_NARROW_FLOATS, aligned
from gemm_amax import _backends, _formats, _reference_quantize, _scales
from gemm_amax_kernels.common.arguments import Bytes, Strides
from gemm_amax_kernels.common.formats import E8M0, FORMATS, K_GRANULE, WIDE, Format, Rounding, ceil_div
from gemm_amax_kernels.quantize.config import DequantizeConfig, QuantizeConfig, ScaleRule, Source

Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_CACHED_LAUNCHES = 1024


def _has_fp4_conversion(arch: str) -> bool:
    return _backends.BACKENDS[arch].SUPPORT == "native"


def all_kernels(arch: str) -> list[KernelConfig]:
    pairs = [(format, number) for format in FORMATS.values() for number in WIDE]
    native = _has_fp4_conversion(arch)
    quantizers = [QuantizeConfig(*pair, transposed, native) for pair in pairs for transposed in (False, True)]
    return [*quantizers, *(DequantizeConfig(*pair) for pair in pairs)]


def empty_parts(values: torch.Tensor, format: Format) -> Parts:
    """Formats with no global scale leave the last part without elements."""
    *leading, k = values.shape
    row_bytes = ceil_div(k, K_GRANULE) * (K_GRANULE * format.blocking.bits // 8)
    scale_bytes = math.prod(_scales.blocked_shape(1, math.prod(leading), ceil_div(k, format.blocking.size)))
    return (
        values.new_empty((*leading, row_bytes), dtype=torch.uint8),
        values.new_empty(scale_bytes, dtype=torch.uint8),
        values.new_empty(0 if format.blocking.scale == E8M0 else (), dtype=torch.float32),
    )


def quantize(values: torch.Tensor, format: Format, rounding: Rounding, amax: torch.Tensor | None) -> Parts:
    device = _backends.supported_device(values.device, "quantize")
    if format.blocking.scale == E8M0:
        amax = None
    elif amax is None:
        amax = (
            torch.linalg.vector_norm(values, torch.inf).float()
            if values.numel()
            else values.new_zeros(()).float()
        )
    if device.arch == CPU or not values.numel():
        whole = None if amax is None else _reference_quantize.global_scale(amax)
        elements, codes = _reference_quantize.quantize(values, format, rounding, whole)
        scales = _scales.block(codes.reshape(1, math.prod(codes.shape[:-1]), codes.shape[-1]))
        return elements, scales, values.new_empty(0, dtype=torch.float32) if whole is None else whole
    parts = empty_parts(values, format)
    layout = (
        None if values.data_ptr() % ALIGNMENT else _in_place(values.shape, values.stride(), values.itemsize)
    )
    if layout is None:
        k = values.shape[-1]
        values = aligned(pad(values, (0, -k % K_GRANULE)))
        layout = (
            Source(values.numel() // values.shape[-1], k, 1, _strides(values.shape[-1], 0, values.itemsize)),
            False,
        )
    streams.run_on(
        device, None, _quantizer(device, format, rounding, values.dtype, *layout), (values, amax, *parts)
    )
    return parts


def _strides(line: int, batch: int, itemsize: int) -> Strides:
    return Strides(Bytes(line * itemsize), Bytes(batch * itemsize))


def _one_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these dimensions taken as one, if they can be."""
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    merged = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(steps))
    return (steps[-1][1] if steps else 0) if merged else None


@functools.lru_cache(_CACHED_LAUNCHES)
def _in_place(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[Source, bool] | None:
    """How the kernel reads such a tensor, and whether as a transposed one. None if its loads do not fit."""
    rows, k = math.prod(shape[:-1]), shape[-1]
    batch: int | None
    if strides[-1] == 1:
        line, batch, rows_per_batch = _one_stride(shape[:-1], strides[:-1]), 0, 1
        extent, per_load = k, ALIGNMENT // itemsize
    elif len(shape) > 1 and strides[-2] == 1:
        line, batch, rows_per_batch = strides[-1], _one_stride(shape[:-2], strides[:-2]), shape[-2]
        extent, per_load = rows_per_batch, QuantizeConfig.thread_rows
    else:
        return None
    if line is None or batch is None or extent % per_load or line % per_load or batch % per_load:
        return None
    return Source(rows, k, rows_per_batch, _strides(line, batch, itemsize)), strides[-1] != 1


@functools.lru_cache(_CACHED_LAUNCHES)
def _quantizer(
    device: Device, format: Format, rounding: Rounding, dtype: torch.dtype, source: Source, transposed: bool
) -> Callable[[Sequence[Any], int], None]:
    config = QuantizeConfig(format, _formats.OUTPUTS[dtype], transposed, _has_fp4_conversion(device.arch))
    element = format.element
    rule = ScaleRule(
        rounding.offset(element), rounding.largest_for_byte_zero(element), rounding.infinity_byte(element)
    )
    return cache.load(config, device.arch).bind(DLPACK_HAS_NARROW_FLOATS, source, rule)


def dequantize(
    elements: torch.Tensor,
    scales: torch.Tensor,
    whole: torch.Tensor | None,
    format: Format,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The rows keep their padding."""
    device = _backends.supported_device(elements.device, "dequantize")
    rows, k = math.prod(elements.shape[:-1]), elements.shape[-1] * _formats.per_item(format.element)
    if device.arch == CPU or not elements.numel():
        blocks = k // format.blocking.size
        codes = _scales.unblock(scales, 1, rows, blocks).reshape(*elements.shape[:-1], blocks)
        return _reference_quantize.dequantize(elements, codes, whole, format, dtype)
    values = elements.new_empty((*elements.shape[:-1], k), dtype=dtype)
    kernel = cache.load(DequantizeConfig(format, _formats.OUTPUTS[dtype]), device.arch)
    launch = kernel.bind(DLPACK_HAS_NARROW_FLOATS, rows, k)
    streams.run_on(device, None, launch, (aligned(elements), scales, whole, values))
    return values
