"""What a caller may ask of C: an activation, and then a plain or a block-scaled result.

No kernel quantizes in its epilogue. That is a pass of its own over a float32 C.
"""

import dataclasses
from typing import Any, NamedTuple

import torch

from api_base import checks
from api_base.tensors import TensorDesc
from gemm_amax._api.activation import Activation, columns_after
from gemm_amax._api.arguments import WIDE_DTYPES, as_scalar, check_device, check_tensor
from gemm_amax._api.quantize import quantize
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax_kernels.common.formats import FORMATS

DTYPES = (*WIDE_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2)


class Output(NamedTuple):
    activation: Activation
    dtype: torch.dtype
    format: str | None
    bound: torch.Tensor | float | None  # `out_amax`
    out: torch.Tensor | None

    @property
    def plain_dtype(self) -> torch.dtype:
        return self.dtype if self.format is None else torch.float32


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
        bound = as_scalar("out_amax", bound, device)
    elif FORMATS[format].has_global_scale:
        raise ValueError(f"out_amax: expected a bound on |C|, which {format} needs beforehand, got None")
    return Output(activation, dtype, format, bound, None)


def check_out(out: Any, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor("out", out, DTYPES)
    check_device("out", out, device)
    if out.shape != shape:
        raise ValueError(f"out: expected shape {shape}, got {tuple(out.shape)}")
    checks.require(not out.requires_grad, "out", "a tensor that does not require grad", "one that does")
    if not out.is_contiguous():
        checks.distinct_elements("out", TensorDesc(shape, out.stride(), out.dtype, device))


def deliver(c: torch.Tensor, output: Output) -> torch.Tensor | BlockScaledTensor:
    """From an activated C in `output.plain_dtype`."""
    if output.format is not None:
        return dataclasses.replace(quantize(c, output.format, amax=output.bound), dtype=output.dtype)
    return c if output.out is None else output.out.copy_(c)
