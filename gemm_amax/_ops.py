"""The torch custom ops, in `torch.ops.gemm_amax`. They take tensors by their parts (see `_quantizers`).

Each function here is called directly in eager mode, which spares it the dispatcher. Under a tracer, the op
of the same name stands in for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm_amax import _formats, _groupwise, _product, _quantizers
from gemm_amax._product import Side
from gemm_amax._terms import Terms
from gemm_amax_kernels.common.formats import FORMATS, Rounding


def is_traced(tensor: Tensor) -> bool:
    """Whether the tensor may have no data, or someone is recording what happens to it."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
    )


def custom_op(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function whose first argument is a tensor. `fake` gives its results' shapes."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        op = torch.library.custom_op(f"gemm_amax::{function.__name__}", function, mutates_args=())
        op.register_fake(fake)

        def call(first: Tensor, *others: Any) -> Any:
            return (op if is_traced(first) else function)(first, *others)

        return call

    return register


def _fake_quantize(values: Tensor, format: str, rounding: str, amax: Tensor | None) -> _quantizers.Parts:
    return _quantizers.empty_parts(values, FORMATS[format])


@custom_op(_fake_quantize)
def quantize(
    values: Tensor, format: str, rounding: str, amax: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return _quantizers.quantize(values, FORMATS[format], Rounding[rounding], amax)


def _fake_dequantize(
    elements: Tensor, scales: Tensor, whole: Tensor | None, format: str, dtype: torch.dtype
) -> Tensor:
    k = elements.shape[-1] * _formats.per_item(FORMATS[format].element)
    return elements.new_empty((*elements.shape[:-1], k), dtype=dtype)


@custom_op(_fake_dequantize)
def dequantize(
    elements: Tensor, scales: Tensor, whole: Tensor | None, format: str, dtype: torch.dtype
) -> Tensor:
    return _quantizers.dequantize(elements, scales, whole, FORMATS[format], dtype)


def _fake_gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype, *others: Any) -> tuple[Tensor, Tensor]:
    return b.new_empty((*a.shape[:-1], b.shape[-2]), dtype=out_dtype), b.new_empty((), dtype=torch.float32)


@custom_op(_fake_gemm)
def gemm(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype,
    fast: bool,
    a_scales: Tensor | None,
    a_format: str | None,
    b_scales: Tensor,
    b_format: str,
    a_global: Tensor | None,
    b_global: Tensor | None,
    factor: float,
    alpha: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    terms = Terms(a_global, b_global, factor, alpha, bias)
    return _product.multiply(Side(a, a_scales, a_format), Side(b, b_scales, b_format), terms, out_dtype, fast)


def _fake_matmul_fp8(inp: Tensor, weight: Tensor, scale: Tensor, group: int) -> Tensor:
    return inp.new_empty((inp.shape[0], weight.shape[1]))


@custom_op(_fake_matmul_fp8)
def matmul_fp8(inp: Tensor, weight: Tensor, scale: Tensor, group: int) -> Tensor:
    return _groupwise.multiply(inp, weight, scale, group)
