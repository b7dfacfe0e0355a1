"""A weight-only FP8 product, with the call and the byte format of DeepSpeed's `fp_quantizer`."""

import math
from typing import Any

import torch

from api_base import checks
from gemm_amax._api import gradients, ops
from gemm_amax._api.arguments import WIDE_DTYPES, check_device, check_tensor
from gemm_amax._api.deepspeed import weight_byte
from gemm_amax._routes.reference.deepspeed import LARGEST, encode

__all__ = ["matmul_fp8", "quantize_weight"]

_GROUP_GRANULE = 16


def _count_groups(name: str, group: int, weight: torch.Tensor) -> int:
    if weight.dim() != 2:
        raise ValueError(f"weight: expected shape (K, N), got {tuple(weight.shape)}")
    valid = isinstance(group, int) and 0 < group < 2**31 and group % _GROUP_GRANULE == 0
    checks.require(valid, name, "a positive multiple of 16", group)
    if weight.numel() % group:
        raise ValueError(f"{name}: expected a divisor of the weight's {weight.numel()} elements, got {group}")
    return weight.numel() // group


def matmul_fp8(
    inp: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    quantization_group_size: int,
    quantizer: Any = None,
    *,
    subnormals: bool = False,
) -> torch.Tensor:
    """`inp` (..., K) times a (K, N) weight, in `inp`'s dtype, which is bfloat16 or float16.

    Element (k, n) is multiplied by `scale[(k·N + n) // quantization_group_size]` and rounded to that dtype.
    Sums are float32. A uint8 weight is in DeepSpeed's code, and a `torch.float8_e4m3fn` one is what it says.
    `subnormals` selects the code of DeepSpeed 0.20 and later. `quantizer` is DeepSpeed's, and is not needed.
    """
    checks.one_of("subnormals", subnormals, (False, True))
    check_tensor("inp", inp, (torch.bfloat16, torch.float16))
    check_tensor("weight", weight, (torch.uint8, torch.float8_e4m3fn))
    check_tensor("scale", scale, (torch.float32,))
    check_device("weight", weight, inp.device)
    check_device("scale", scale, inp.device)
    groups = _count_groups("quantization_group_size", quantization_group_size, weight)
    if scale.numel() != groups:
        raise ValueError(f"scale: expected {groups} values, one for each group, got {scale.numel()}")
    *leading, k = inp.shape
    if k != weight.shape[0]:
        raise ValueError(f"inp: expected the K of the weight, {weight.shape[0]}, got K = {k}")
    rows = inp.reshape(math.prod(leading), k)
    product = ops.matmul_fp8(rows, weight, scale, quantization_group_size, bool(subnormals))
    sources = gradients.sources(inp=inp, weight=weight, scale=scale)
    return gradients.refusing(product.view(*leading, weight.shape[1]), sources, "matmul_fp8")


def quantize_weight(
    weight: torch.Tensor, group_size: int, *, subnormals: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The uint8 weight and the flat float32 scales that `matmul_fp8` takes, from a plain (K, N) weight.

    They are a frozen copy, to which the weight's gradient does not apply.
    """
    check_tensor("weight", weight, WIDE_DTYPES)
    checks.one_of("subnormals", subnormals, (False, True))
    groups = weight.detach().float().reshape(_count_groups("group_size", group_size, weight), group_size)
    scale = groups.abs().amax(1, keepdim=True) / groups.new_full((), LARGEST)
    # The default code has no zero, but a group of zeros gets a scale of zero.
    values = (groups / scale.masked_fill(scale == 0, 1)).copysign(groups)
    return encode(values, weight_byte(torch.uint8, subnormals)).view(weight.shape), scale.flatten()
