"""The product of 16-bit activations and a (K, N) weight in DeepSpeed's format."""

import torch
from torch.nn.functional import pad

from api_base.gate import Passed, Signature
from api_base.tensors import ALIGNMENT, aligned, describe, padded_line
from gemm_amax import _routes
from gemm_amax._core import formats, validation
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import Amax, DeepSpeed, Epilogue, GemmProblem, Operand, ProductStrides
from gemm_amax_kernels.config.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.config.formats import E4M3, WeightByte


def weight_byte(dtype: torch.dtype, subnormals: bool) -> WeightByte:
    if dtype != torch.uint8:
        return WeightByte.E4M3
    return WeightByte.SUBNORMALS if subnormals else WeightByte.NO_SUBNORMALS


def _plan(signature: Signature, group: int, subnormals: bool) -> Plan:
    inp, weight, _ = map(describe, signature)
    (m, k), n = inp.shape, weight.shape[1]
    sizes = Sizes(m, n, k, 1)
    validation.check_limits(sizes)
    lines = (Bytes(padded_line(size)) for size in (2 * k, n, 2 * n))
    strides = ProductStrides(*(Strides(line, line) for line in lines))
    number, byte = formats.number_of(inp.dtype), weight_byte(weight.dtype, subnormals)
    device = _routes.supported_device(inp.device, "matmul_fp8")
    b = Operand(E4M3, k_major=False, deepspeed=DeepSpeed(byte, group))
    return _routes.plan(
        GemmProblem(sizes, strides, Operand(number), b, Epilogue(number, Amax.UNWANTED)), device
    )


def multiply(passed: Passed, group: int, subnormals: bool) -> torch.Tensor:
    """(M, K) × (K, N)."""
    (inp, weight, scale), signature, _ = passed
    plan = remember(_plan, signature, group, subnormals)
    c = inp.new_empty((inp.shape[0], weight.shape[1]))
    if padding := -inp.shape[1] % (ALIGNMENT // 2):
        inp = pad(inp, (0, padding))
    plan.run((c, None, aligned(inp), aligned(weight), None, scale.contiguous()))
    return c
