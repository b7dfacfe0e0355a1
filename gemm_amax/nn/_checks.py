"""What the layers ask of their options, weights and inputs."""

import math

import torch
from torch import Tensor

from api_base import checks
from gemm_amax._api.arguments import PRECISIONS, WIDE_DTYPES, check_format
from gemm_amax._api.gemm import PARTNERS
from gemm_amax._api.quantize import quantize
from gemm_amax._api.tensor import BlockScaledTensor


def check_options(format: str, activations: str | None, precision: str) -> None:
    check_format(format)
    if activations is not None:
        checks.one_of(f"activations, for {format} weights", activations, (None, *PARTNERS[format]))
    checks.one_of("precision", precision, PRECISIONS)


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
    return quantize(dense.detach(), format, rounding=rounding, amax=max(largest(name, dense), amax or 0))


def in_autocast_dtype(name: str, input: Tensor) -> Tensor:
    device_type = "cuda" if input.is_cuda else input.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return input
    checks.one_of(name, input.dtype, WIDE_DTYPES, "dtype ")
    return input.to(torch.get_autocast_dtype(device_type))
