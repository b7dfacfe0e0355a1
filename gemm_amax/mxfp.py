"""MX quantization along any axis, with the calls of triton_kernels' `mxfp` module.

Scales are plain uint8, one for every 32 elements, and the last block may be short. `torch.uint8` as an
element type means packed fp4, which halves the axis. The `_torch` forms give the same bits in plain PyTorch.
"""

import enum
from typing import Any

import torch

from api_base import checks
from gemm_amax._api import gradients, ops
from gemm_amax._api.arguments import WIDE_DTYPES, check_device, check_tensor
from gemm_amax._core import formats
from gemm_amax._routes.reference import quantize as reference
from gemm_amax._tensor.tensor import BlockScaledTensor, assemble
from gemm_amax_kernels.config.formats import FORMATS, MXFP8, Format, Rounding, ceil_div

__all__ = [
    "DequantScaleRoundingMode",
    "downcast_to_mxfp",
    "downcast_to_mxfp_torch",
    "upcast_from_mxfp",
    "upcast_from_mxfp_torch",
]


class DequantScaleRoundingMode(enum.Enum):
    """Which way a block's largest magnitude over the largest element is rounded to a power of two."""

    ROUND_UP = 0
    ROUND_DOWN = 1


_FORMAT_NAMES = {torch.uint8: "mxfp4", torch.float8_e4m3fn: "mxfp8", torch.float8_e5m2: "mxfp8_e5m2"}


def _check_axis(axis: Any, tensor: torch.Tensor) -> None:
    rank = tensor.dim()
    checks.require(
        isinstance(axis, int) and -rank <= axis < rank, "axis", f"a number from {-rank} to {rank - 1}", axis
    )


def _downcast(
    source: torch.Tensor, dtype: torch.dtype, axis: int, mode: DequantScaleRoundingMode, plain_torch: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensor("src_tensor", source, WIDE_DTYPES)
    checks.one_of("out_quant_type", dtype, _FORMAT_NAMES)
    is_mode = isinstance(mode, DequantScaleRoundingMode)
    checks.require(is_mode, "DEQUANT_SCALE_ROUNDING_MODE", "a DequantScaleRoundingMode", mode)
    _check_axis(axis, source)
    format, values = FORMATS[_FORMAT_NAMES[dtype]], source.detach().transpose(axis, -1)
    k, per_item = values.shape[-1], formats.per_item(format.element)
    checks.require(k % per_item == 0, "src_tensor", "an even length along the axis for fp4", k)
    rounding = Rounding.UP if mode == DequantScaleRoundingMode.ROUND_UP else Rounding.DOWN
    if plain_torch:
        elements, scales = reference.quantize(values, format, rounding)
    else:
        elements, blocked, _ = ops.quantize(values, format.name, rounding.name, None, False)
        scales = BlockScaledTensor(elements, blocked, None, format.name, k).scales.view(torch.uint8)
    elements = elements[..., : k // per_item].contiguous().view(dtype)
    sources = gradients.sources(src_tensor=source)
    return gradients.refusing(elements.transpose(axis, -1), sources, "downcast_to_mxfp"), scales.transpose(
        axis, -1
    )


def downcast_to_mxfp(
    src_tensor: torch.Tensor,
    out_quant_type: torch.dtype,
    axis: int,
    DEQUANT_SCALE_ROUNDING_MODE: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_UP,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Elements and scales, each contiguous along `axis`."""
    return _downcast(src_tensor, out_quant_type, axis, DEQUANT_SCALE_ROUNDING_MODE, plain_torch=False)


def downcast_to_mxfp_torch(
    src_tensor: torch.Tensor,
    out_quant_type: torch.dtype,
    axis: int,
    DEQUANT_SCALE_ROUNDING_MODE: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_UP,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _downcast(src_tensor, out_quant_type, axis, DEQUANT_SCALE_ROUNDING_MODE, plain_torch=True)


def _check_upcast(tensor: torch.Tensor, scale: torch.Tensor, target_dtype: torch.dtype, axis: int) -> Format:
    check_tensor("tensor", tensor, tuple(_FORMAT_NAMES))
    check_tensor("scale", scale, (torch.uint8, torch.float8_e8m0fnu))
    check_device("scale", scale, tensor.device)
    checks.one_of("target_dtype", target_dtype, WIDE_DTYPES)
    _check_axis(axis, tensor)
    format, shape = FORMATS[_FORMAT_NAMES[tensor.dtype]], list(tensor.shape)
    shape[axis] = ceil_div(shape[axis] * formats.per_item(format.element), MXFP8.size)
    if list(scale.shape) != shape:
        raise ValueError(f"scale: expected shape {tuple(shape)}, got {tuple(scale.shape)}")
    return format


def _as_rows(part: torch.Tensor, axis: int) -> torch.Tensor:
    return part.detach().view(torch.uint8).transpose(axis, -1)


def _from_rows(values: torch.Tensor, axis: int, tensor: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    sources = gradients.sources(tensor=tensor, scale=scale)
    return gradients.refusing(values.transpose(axis, -1).contiguous(), sources, "upcast_from_mxfp")


def upcast_from_mxfp(
    tensor: torch.Tensor, scale: torch.Tensor, target_dtype: torch.dtype, axis: int
) -> torch.Tensor:
    """Each element times its block's scale, as a contiguous tensor."""
    format = _check_upcast(tensor, scale, target_dtype, axis)
    elements, codes = _as_rows(tensor, axis), _as_rows(scale, axis)
    k = elements.shape[-1] * formats.per_item(format.element)
    values = assemble(elements, codes, None, format.name, k, target_dtype).dequantize(target_dtype)
    return _from_rows(values, axis, tensor, scale)


def upcast_from_mxfp_torch(
    tensor: torch.Tensor, scale: torch.Tensor, target_dtype: torch.dtype, axis: int
) -> torch.Tensor:
    format = _check_upcast(tensor, scale, target_dtype, axis)
    values = reference.dequantize(_as_rows(tensor, axis), _as_rows(scale, axis), None, format, target_dtype)
    return _from_rows(values, axis, tensor, scale)
