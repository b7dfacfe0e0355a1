"""The entry that makes a block-scaled tensor from a plain one."""

import torch

from api_base import checks
from gemm_amax._api import gradients, ops
from gemm_amax._api.arguments import (
    WIDE_DTYPES,
    as_row_values,
    as_scalar,
    check_amax,
    check_format,
    check_tensor,
)
from gemm_amax._api.quantizers import SQUARES
from gemm_amax._core import formats
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax_kernels.config.formats import ATOM_ROWS, FORMATS, FP8_BLOCK

ROUNDINGS = {"rceil": "UP", "floor": "FLOOR", "mse": "MSE"}


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    rounding: str = "rceil",
    amax: torch.Tensor | float | None = None,
    per_row: bool = False,
    rows_per_scale: int = 1,
) -> BlockScaledTensor:
    """Quantize float32, float16 or bfloat16 along the last dimension.

    `format` is "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4" or "fp8_block". `rounding` chooses an MX block's
    scale: "rceil" never saturates, and "floor" is the OCP rule. "mse", also for NVFP4, tries several scales
    for each block and keeps the one of least squared error; it is far slower, and meant for weights.

    "fp8_block" has one rule for every `rounding`. With `rows_per_scale=128`, each 128×128 block of a matrix
    has one scale, as in FP8 checkpoints.

    `amax` is max|x| if you have it, as from `gemm`, and saves NVFP4 a pass over `x`. `per_row` gives NVFP4 a
    global scale for each row, as if each were quantized alone; `amax` then has one value for each row.

    It has no derivative: a backward pass through what is made of the result raises if `x` requires grad.
    """
    check_tensor("x", x, WIDE_DTYPES)
    has_global_scale = check_format(format).has_global_scale
    checks.one_of("rounding", rounding, ROUNDINGS)
    checks.one_of("per_row", per_row, (False, True))
    has_wide_scales = FORMATS[format].blocking == FP8_BLOCK
    counts = (1, ATOM_ROWS) if has_wide_scales and x.dim() > 1 else (1,)
    checks.one_of("rows_per_scale", rows_per_scale, counts, f"for {format} in {x.dim()} dimensions ")
    if rows_per_scale > 1 and x.dim() > 2 and (missing := -x.shape[-2] % rows_per_scale):
        whole_blocks = formats.pad(x, (missing, 0))  # so that each matrix starts a block
        return quantize(whole_blocks, format, rows_per_scale=rows_per_scale)[..., : x.shape[-2], :]
    rule = SQUARES if rows_per_scale > 1 else "UP" if has_wide_scales else ROUNDINGS[rounding]
    sources = gradients.sources(x=x, amax=amax if has_global_scale else None)
    if amax is not None:
        check_amax("amax", amax)
        amax = as_row_values("amax", amax, x) if per_row else as_scalar("amax", amax, x.device)
    elements, scales, whole = ops.quantize(x, format, rule, amax, bool(per_row))
    q = BlockScaledTensor(elements, scales, whole if has_global_scale else None, format, x.shape[-1], x.dtype)
    return gradients.refusing(q, sources, "quantize")
