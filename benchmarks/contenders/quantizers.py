"""Quantizers, which are held to the reference's bytes. NVFP4's amax is given."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gemm_amax
from benchmarks.contenders import oracle
from benchmarks.contenders.compiling import compile_apart
from benchmarks.contenders.operands import NVFP4, Format, Operand, encode_rows, global_scale, randn
from benchmarks.harness import graphs
from benchmarks.harness.cases import Trial, WrongResultError

# Compiled code divides approximately, which moves some values across a tie.
TORCHAO_MISMATCHES = 0.01


def _trial(
    quantize: Callable[[Tensor, Tensor], Any],
    check: Callable[[Operand, Tensor, Any], None],
    x: Tensor,
    format: Format,
) -> Trial:
    amax = x.abs().max().float()
    scale = global_scale(amax, format)
    expected = Operand(format, *encode_rows(x, format, scale))
    copies = graphs.copies(x.clone, x.nbytes, x.device)
    batch = graphs.replay(lambda copy: quantize(copy, amax), copies, x.device, len(x))
    return Trial(batch, functools.partial(check, expected, scale))


def _check_ours(expected: Operand, scale: Tensor, q: gemm_amax.BlockScaledTensor) -> None:
    if expected.format == NVFP4 and q.global_scale != scale:
        raise WrongResultError(f"the global scale is {q.global_scale}, expected {scale}")
    oracle.check_bytes("elements", q.data, expected.element_bytes)
    oracle.check_bytes("scales", q.scales, expected.scale_bytes)


def ours(rows: int, k: int, format: Format, device: torch.device, transposed: bool) -> Trial:
    x = randn(k, rows, device=device).T if transposed else randn(rows, k, device=device)
    return _trial(lambda x, amax: gemm_amax.quantize(x, format.key, amax=amax), _check_ours, x, format)


def _check_torchao(expected: Operand, _: Tensor, result: tuple[Tensor, Tensor]) -> None:
    oracle.check_bytes("elements", result[0], expected.element_bytes, TORCHAO_MISMATCHES)
    oracle.check_bytes("scales", result[1], expected.blocked_scales(), TORCHAO_MISMATCHES)


def torchao(rows: int, k: int, format: Format, device: torch.device) -> Trial:
    """The same job under torch.compile, blocked scales included."""
    from torchao.prototype.mx_formats import config, mx_tensor, nvfp4_tensor, utils

    def to_nvfp4(x: Tensor, amax: Tensor) -> Any:
        scale = nvfp4_tensor.per_tensor_amax_to_scale(amax)
        scales, elements = nvfp4_tensor.nvfp4_quantize(x, format.block, scale)
        return elements, utils.to_blocked(scales)

    def to_mx(x: Tensor, _: Tensor) -> Any:
        mode = config.ScaleCalculationMode.RCEIL
        scales, elements = mx_tensor.to_mx(x, format.element_dtype, format.block, mode)
        return elements, utils.to_blocked(scales.view(torch.uint8))

    compiled = compile_apart(to_nvfp4 if format == NVFP4 else to_mx)
    return _trial(compiled, _check_torchao, randn(rows, k, device=device), format)
