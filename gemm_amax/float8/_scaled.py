"""Casts and products with a scale for each tensor or each row. Plain torch, so that inductor fuses them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from api_base import torch_compat
from gemm_amax.float8._config import Cast, Product

_GRANULE = 16  # cuBLAS reads 8-bit matrices 16 bytes at a time


class Scaled(NamedTuple):
    """A matrix that equals `data / scale`. The scale is 0-d, or has one entry for each row or column."""

    data: Tensor
    scale: Tensor


def _clamp(values: Tensor, low: float, high: float | None = None) -> Tensor:
    if not torch.compiler.is_compiling():
        return values.clamp(low, high)
    # Newer inductors lower clamp to min.NaN and max.NaN, beside which Triton miscompiles a transposed fp8
    # store. A select gives the same values.
    values = torch.where(values < low, low, values)
    return values if high is None else torch.where(values > high, high, values)


def cast_with_amax(values: Tensor, amax: Tensor, cast: Cast) -> Scaled:
    # Not a global: dynamic=True makes a float symbolic if it is read from a module or an object, and
    # torch.compile cannot share such a symbol between two calls of an autograd.Function.
    smallest_amax = 1e-12
    largest = torch.finfo(cast.dtype).max
    # In float32, eager and compiled divisions differ in the last bit.
    scale = (largest / _clamp(amax.double(), smallest_amax)).float()
    if cast.power_of_2:
        scale = scale.log2().floor().exp2()
    return Scaled(_clamp(values.float() * scale, -largest, largest).to(cast.dtype), scale)


def cast_along(values: Tensor | Scaled, dim: int, cast: Cast) -> Scaled:
    """Cast for a product that contracts `dim`, and put that dimension last.

    The transpose comes after the cast, so that a compiler sees a tensor's two tensorwise casts as one.
    """
    if isinstance(values, Tensor):
        amax = values.abs().amax(dim, keepdim=True) if cast.kind == "axiswise" else values.abs().max()
        values = cast_with_amax(values, amax, cast)
    return values if dim == 1 else Scaled(values.data.t(), values.scale.t())


def decode(operand: Scaled) -> Tensor:
    return operand.data.float() / operand.scale


def scaled_mm(a: Scaled, b: Scaled, product: Product, dtype: torch.dtype) -> Tensor:
    """`a @ b.T` on FP8 tensor cores."""
    n, k = b.data.shape
    if a.data.dtype == b.data.dtype == torch.float8_e5m2:
        raise ValueError(f"the product for {product.name}: tensor cores do not multiply e5m2 by e5m2")
    if n % _GRANULE == 0 and k % _GRANULE == 0:
        return _aligned_mm(a, b, product.fast, dtype)
    if not product.pad:
        raise ValueError(
            f"the product for {product.name}: expected multiples of {_GRANULE}, got a contracted size of {k} "
            f"and {n} columns. Set pad_inner_dim=True, or leave this layer out with module_filter_fn."
        )
    a, b = _padded(a, 0, -k % _GRANULE), _padded(b, -n % _GRANULE, -k % _GRANULE)
    c = _aligned_mm(a, b, product.fast, dtype)
    return c if n % _GRANULE == 0 else c[:, :n].clone(memory_format=torch.contiguous_format)


def _padded(operand: Scaled, rows: int, columns: int) -> Scaled:
    data, scale = operand
    data = pad(data.view(torch.uint8), (0, columns, 0, rows)).view(data.dtype)
    return Scaled(data, pad(scale, (0, 0, 0, rows), value=1.0) if scale.dim() else scale)


def _row_major(matrix: Tensor) -> Tensor:
    matrix = matrix.contiguous()
    # A single row is contiguous whatever its first stride, but _scaled_mm looks at that stride.
    return matrix.view(-1).unsqueeze(0) if matrix.shape[0] == 1 else matrix


def _aligned_mm(a: Scaled, b: Scaled, fast: bool, dtype: torch.dtype) -> Tensor:
    left, right = _row_major(a.data), _row_major(b.data).t()
    rows, columns = a.scale.reciprocal(), b.scale.t().reciprocal()
    if rows.dim() == 0 and columns.dim() == 0:
        return torch_compat.scaled_mm(left, right, rows, columns, out_dtype=dtype, use_fast_accum=fast)

    # torch's kernel for row scales writes only bfloat16, takes no e5m2 on the right, and is slow without
    # fast accumulation. The other route scales afterwards, and bfloat16 has the range for its raw sums.
    if fast and right.dtype != torch.float8_e5m2:
        rows = rows.expand(left.shape[0], 1).contiguous()
        columns = columns.expand(1, right.shape[1]).contiguous()
        c = torch_compat.scaled_mm(left, right, rows, columns, out_dtype=torch.bfloat16, use_fast_accum=True)
    else:
        one = rows.new_ones(())
        c = torch_compat.scaled_mm(left, right, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast)
        c = c * (rows * columns)
    return c.to(dtype)
