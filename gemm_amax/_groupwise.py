"""The product of 16-bit activations and (K, N) fp8 weights that are scaled in groups, on any device."""

import torch
from torch.nn.functional import pad

from api_base import streams
from api_base.device import CPU
from api_base.tensors import ALIGNMENT, aligned
from gemm_amax import _backends, _formats, _validation
from gemm_amax._backends.sm90 import groupwise
from gemm_amax_kernels.common.arguments import Sizes

MANTISSA_BITS = 3
SMALLEST, LARGEST = 2.0**-7, 480.0  # of DeepSpeed's byte, whose codes 0 and 127 they are
_SMALLEST_AS_FLOAT32 = (127 - 7) << MANTISSA_BITS  # its exponent and mantissa fields, less the last 20 bits
_DROPPED_BITS = 23 - MANTISSA_BITS


def decode(weight: torch.Tensor) -> torch.Tensor:
    """As float32. A uint8 is ±2^(e − 7) · (1 + m/8), with no zero, subnormal or NaN."""
    if weight.dtype != torch.uint8:
        return weight.float()
    magnitudes = (((weight & 0x7F).int() + _SMALLEST_AS_FLOAT32) << _DROPPED_BITS).view(torch.float32)
    return torch.where(weight >= 0x80, -magnitudes, magnitudes)


def encode(values: torch.Tensor) -> torch.Tensor:
    """The nearest byte to each float32, ties to even."""
    bits = values.abs().nan_to_num(LARGEST).clamp(SMALLEST, LARGEST).view(torch.int32)
    rounded = (bits + (2 ** (_DROPPED_BITS - 1) - 1) + ((bits >> _DROPPED_BITS) & 1)) >> _DROPPED_BITS
    return (rounded - _SMALLEST_AS_FLOAT32).to(torch.uint8) | (values.signbit().to(torch.uint8) << 7)


def _in_pytorch(inp: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, group: int) -> torch.Tensor:
    scaled = (decode(weight).reshape(-1, group) * scale.reshape(-1, 1)).to(inp.dtype).reshape(weight.shape)
    if inp.device.type == CPU:
        return (inp.double() @ scaled.double()).float().to(inp.dtype)
    return torch.mm(inp, scaled, out_dtype=torch.float32).to(inp.dtype)


def multiply(inp: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, group: int) -> torch.Tensor:
    """(M, K) × (K, N). The kernel is Hopper's, and needs rows of the weight to be whole sixteens."""
    device = _backends.supported_device(inp.device, "matmul_fp8")
    (m, k), n = inp.shape, weight.shape[1]
    sizes = Sizes(m, n, k, 1)
    _validation.check_limits(sizes)
    if device.arch != "sm_90a" or not groupwise.serves(sizes):
        return _in_pytorch(inp, weight, scale, group)
    launch = groupwise.prepare(device, sizes, _formats.OUTPUTS[inp.dtype], weight.dtype != torch.uint8, group)
    if padding := -k % (ALIGNMENT // 2):
        inp = pad(inp, (0, padding))
    c = inp.new_empty((m, n))
    streams.run_on(device, None, launch, (aligned(inp), aligned(weight), scale.contiguous(), c))
    return c
