"""What the layers ask of a dense weight."""

import math

import torch
from torch import Tensor

from api_base import checks
from gemm_amax._api.quantize import quantize
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax_kernels.config.formats import FP8_BLOCK


def largest(name: str, dense: Tensor) -> float:
    """max|dense|. One value that is not finite would turn its block into NaN, and all of an NVFP4 weight."""
    if dense.is_meta or not dense.numel():
        return 0.0
    least, most = dense.detach().aminmax()
    amax = torch.maximum(-least, most).item()
    checks.require(math.isfinite(amax), name, "finite values", amax)
    return amax


def quantize_weight(
    name: str, dense: Tensor, format: str, rounding: str = "rceil", amax: float | None = None
) -> BlockScaledTensor:
    """`amax` is that of the weights with which it shares its global scale."""
    amax, rows = max(largest(name, dense), amax or 0), FP8_BLOCK.size if format == FP8_BLOCK.name else 1
    return quantize(dense.detach(), format, rounding=rounding, amax=amax, rows_per_scale=rows)
