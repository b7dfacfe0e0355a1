"""Scales that no quantizer gives to a finite weight. Each check raises a ValueError that names the tensor."""

import torch

from gemm_amax._core import formats
from gemm_amax_kernels.config.formats import FORMATS

# The lowest byte that is NaN. Those above it in e4m3 have the sign set.
_FIRST_NAN = {torch.float8_e4m3fn: 0x7F, torch.float8_e8m0fnu: 0xFF}


def check_scales(name: str, scales: torch.Tensor) -> torch.Tensor:
    """Zero passes: writers give it to weights that are all zeros."""
    wrong = scales[~((scales >= 0) & (scales < torch.inf))]
    if wrong.numel():
        raise ValueError(f"{name}: expected a finite, positive scale, got {wrong[0].item()}")
    return scales


def check_block_scales(name: str, codes: torch.Tensor, format: str) -> None:
    """`codes` are bytes, or of the dtype that `format` has for its scales."""
    dtype = formats.dtype_of(FORMATS[format].blocking.scale)
    if dtype == torch.float32:
        check_scales(name, formats.viewed(codes, dtype))
    elif codes.numel() and codes.view(torch.uint8).max() >= _FIRST_NAN[dtype]:
        check_scales(name, codes.cpu().view(dtype).float())
