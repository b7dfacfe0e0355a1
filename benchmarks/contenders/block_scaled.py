"""Products of two block-scaled operands. All of them write bfloat16."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gemm_amax
from benchmarks.contenders import oracle, products
from benchmarks.contenders.operands import MXFP4, Format, Operand, random_operand
from benchmarks.harness.cases import Trial
from benchmarks.shapes import Shape


@dataclass(frozen=True)
class Entry:
    prepare: Callable[[Operand], Any]
    """Gives either operand the form that `multiply` takes."""
    multiply: Callable[[Any, Any], Any]
    bound: float = oracle.TOLERANCE


def wrapper(a: Sequence[Tensor], b: Sequence[Tensor], call: Any = gemm_amax.gemm_amax_wrapper) -> Any:
    block = 32 if a[1].dtype == torch.float8_e8m0fnu else 16
    return call(a[0], b[0], a[1], b[1], c_dtype=torch.bfloat16, sf_vec_size=block)


def _cudnn_frontend(a: Sequence[Tensor], b: Sequence[Tensor]) -> Any:
    """It has no heuristic, and runs with its default tile and cluster."""
    from cudnn import gemm_amax_wrapper_sm100

    return wrapper(a, b, gemm_amax_wrapper_sm100)


def _for_cublaslt(x: Operand) -> tuple[Tensor, Tensor, Format]:
    scales = x.blocked_scales().flatten().view(x.format.scale_dtype)
    return x.element_bytes.view(x.format.element_dtype), scales, x.format


def _cublaslt(a: tuple[Tensor, Tensor, Format], b: tuple[Tensor, Tensor, Format]) -> Tensor:
    (left, sfa, format), (right, sfb, _) = a, b
    if format != MXFP4:
        return torch._scaled_mm(left, right.T, sfa, sfb, out_dtype=torch.bfloat16)
    recipe, swizzle = functional.ScalingType.BlockWise1x32, functional.SwizzleType.SWIZZLE_32_4_4
    return functional.scaled_mm(
        left, right.T, sfa, recipe, sfb, recipe, swizzle, swizzle, output_dtype=torch.bfloat16
    )


OPERATOR = Entry(Operand.for_operator, wrapper)
GEMM = Entry(Operand.tensor, gemm_amax.gemm)
FAST_GEMM = Entry(Operand.tensor, functools.partial(gemm_amax.gemm, precision="fast"), oracle.FAST_TOLERANCE)
CUDNN_FRONTEND = Entry(Operand.for_operator, _cudnn_frontend)
CUBLASLT = Entry(_for_cublaslt, _cublaslt)


def trial(
    shapes: Sequence[Shape], m: int, format: Format, device: torch.device, entry: Entry | None
) -> Trial:
    """With no `entry`, cuBLAS multiplies the same values in bfloat16, decoded beforehand."""
    stored = products.weights(shapes, format, device)
    rows = [random_operand((m, k), format, device) for _, k in shapes]
    expected = [oracle.product(a.values, b.values) for a, b in zip(rows, stored, strict=True)]
    if entry is None:
        decoded = products.cublas_layers([b.values for b in stored])
        return products.in_turn(decoded, [a.values for a in rows], expected)

    def layer(weight: Operand) -> products.Layer:
        b = entry.prepare(weight)
        return lambda a: entry.multiply(a, b)

    inputs = [entry.prepare(a) for a in rows]
    return products.in_turn(products.rotating(stored, layer), inputs, expected, entry.bound)
