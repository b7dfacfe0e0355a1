"""What a caller may ask of C: an activation, and then a plain or a block-scaled result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from api_base import checks
from api_base.tensors import TensorDesc
from gemm_amax._api import gradients
from gemm_amax._api.activation import Activation, columns_after
from gemm_amax._api.arguments import WIDE_DTYPES, as_scalar, check_amax, check_device, check_tensor
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax_kernels.config.formats import FORMATS

DTYPES = (*WIDE_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2)


class Output(NamedTuple):
    activation: Activation
    dtype: torch.dtype
    format: str | None
    bound: Any  # `out_amax`
    out: torch.Tensor | None


def check(wanted: Output, shape: tuple[int, ...], device: torch.device) -> Output:
    """Of a caller's arguments, for a product whose `shape` is that before the activation."""
    activation, dtype, format, bound, out = wanted
    shape = (*shape[:-1], columns_after(activation, shape[-1]))
    checks.one_of("out_dtype", dtype, DTYPES)
    if format is None:
        checks.require(bound is None, "out_amax", "None without an out_format", "a value")
        if out is not None:
            check_out(out, shape, device)
        return Output(activation, dtype if out is None else out.dtype, None, None, out)
    checks.one_of("out_format", format, FORMATS)
    checks.one_of("out_dtype", dtype, WIDE_DTYPES, "with an out_format ")
    checks.require(out is None, "out", "None with an out_format", "a value")
    if bound is not None:
        check_amax("out_amax", bound)
        bound = as_scalar("out_amax", bound, device)
    elif FORMATS[format].has_global_scale:
        raise ValueError(f"out_amax: expected a bound on |C|, which {format} needs beforehand, got None")
    return Output(activation, dtype, format, bound, None)


def check_out(out: Any, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor("out", out, DTYPES)
    check_device("out", out, device)
    if out.shape != shape:
        raise ValueError(f"out: expected shape {shape}, got {tuple(out.shape)}")
    gradients.check_target("out", out)
    if not out.is_contiguous():
        checks.distinct_elements("out", TensorDesc(shape, out.stride(), out.dtype, device))


def from_parts(results: Sequence[torch.Tensor], output: Output, n: int) -> tuple[Any, torch.Tensor]:
    """C and amax, from what the fused op returns for a product with `n` columns."""
    c, scales, whole, amax = results
    if output.format is None:
        return c, amax
    kept = whole if FORMATS[output.format].has_global_scale else None
    return BlockScaledTensor(
        c, scales, kept, output.format, columns_after(output.activation, n), output.dtype
    ), amax


def deliver(results: tuple[Any, torch.Tensor], out: torch.Tensor | None) -> tuple[Any, torch.Tensor]:
    """C and amax as the caller gets them. C goes to any `out` that it is not in yet."""
    c, amax = results
    return (c if out is None or c is out else out.copy_(c)), amax
