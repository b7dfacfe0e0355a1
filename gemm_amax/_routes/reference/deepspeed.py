"""`matmul_fp8`, and the bytes of its weights."""

from collections.abc import Sequence
from typing import Any

import torch

from api_base.device import CPU
from gemm_amax._core.plan import InPyTorch
from gemm_amax._core.problem import GemmProblem
from gemm_amax._core.route import LIBRARY, Untimed
from gemm_amax_kernels.config.formats import WeightByte

MANTISSA_BITS = 3
LARGEST = 480.0  # of DeepSpeed's bytes, whose code 127 it is
_CODE_0, _CODE_8 = 2.0**-7, 2.0**-6  # with no subnormals
_SUBNORMAL_STEP = _CODE_8 / 2**MANTISSA_BITS
_CODE_0_AS_FLOAT32 = (127 - 7) << MANTISSA_BITS  # its exponent and mantissa fields, less the last 20 bits
_DROPPED_BITS = 23 - MANTISSA_BITS


def decode(weight: torch.Tensor, byte: WeightByte) -> torch.Tensor:
    """As float32."""
    if byte == WeightByte.E4M3:
        return weight.float()
    codes = (weight & 0x7F).int()
    magnitudes = ((codes + _CODE_0_AS_FLOAT32) << _DROPPED_BITS).view(torch.float32)
    if byte == WeightByte.SUBNORMALS:
        magnitudes = torch.where(magnitudes < _CODE_8, codes.float() * _SUBNORMAL_STEP, magnitudes)
    return torch.where(weight >= 0x80, -magnitudes, magnitudes)


def encode(values: torch.Tensor, byte: WeightByte) -> torch.Tensor:
    """The nearest of DeepSpeed's bytes to each float32, ties to even."""
    magnitudes = values.abs().nan_to_num(LARGEST)
    bits = magnitudes.clamp(_CODE_0, LARGEST).view(torch.int32)
    rounded = (bits + (2 ** (_DROPPED_BITS - 1) - 1) + ((bits >> _DROPPED_BITS) & 1)) >> _DROPPED_BITS
    codes = rounded - _CODE_0_AS_FLOAT32
    if byte == WeightByte.SUBNORMALS:
        codes = torch.where(magnitudes < _CODE_8, (magnitudes / _SUBNORMAL_STEP).round().int(), codes)
    return codes.to(torch.uint8) | (values.signbit().to(torch.uint8) << 7)


def candidates(kind: GemmProblem) -> list[Untimed]:
    """On a GPU this takes what no kernel does, and there cuBLAS multiplies."""
    if not kind.b.deepspeed:
        return []
    byte, run = kind.b.deepspeed

    def multiply(tensors: Sequence[Any], factor: float) -> None:
        c, _, padded, weight, _, scale = tensors
        runs = decode(weight, byte).reshape(-1, run) * scale.reshape(-1, 1)
        a, scaled = padded[:, : len(weight)], runs.to(c.dtype).reshape(weight.shape)
        if c.device.type == CPU:
            c.copy_((a.double() @ scaled.double()).float())
        else:
            c.copy_(torch.mm(a, scaled, out_dtype=torch.float32))

    return [Untimed("reference deepspeed", lambda *_: InPyTorch(multiply), rank=LIBRARY)]
