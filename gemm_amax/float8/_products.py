"""A linear layer's three products, each with its operands cast along the dimension that it contracts."""

import math
from typing import Any

import torch
from torch import Tensor

from api_base import torch_compat
from gemm_amax._api import ops
from gemm_amax._api.gemm import gemm
from gemm_amax._api.quantize import quantize
from gemm_amax._routes.reference import quantize as reference
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.float8 import _scaled
from gemm_amax.float8._config import Cast, Float8LinearConfig, Product, products
from gemm_amax.float8._scaled import Scaled
from gemm_amax_kernels.config.formats import FORMATS, Rounding


def _has_tensor_cores(tensor: Tensor) -> bool:
    return tensor.device.type != "cpu"


def _float32_mm(a: Tensor, b: Tensor) -> Tensor:
    if a.is_meta:
        return a.mm(b.t())
    with torch.autocast(a.device.type, enabled=False):
        return a.mm(b.t())


def _rounded(values: Tensor, cast: Cast) -> Tensor:
    """In plain torch, which runs on any device."""
    format = FORMATS[cast.format]
    elements, scales = reference.quantize(values, format, Rounding.UP, rows_per_scale=cast.block[0])
    return reference.dequantize(elements, scales, None, format, torch.float32)[:, : values.shape[1]]


def _quantized(values: Tensor, cast: Cast) -> BlockScaledTensor:
    return quantize(values, cast.format, rows_per_scale=cast.block[0])


def _casts_of_the_gradient(
    dy: Tensor, for_input: Product, for_weight: Product
) -> tuple[BlockScaledTensor | None, BlockScaledTensor | None]:
    """For both products, in one pass over it. There are none unless both have the same blocks of one row."""
    cast = for_input.a
    if cast != for_weight.a or cast.kind != "blockwise" or cast.block[0] > 1 or for_input.emulate:
        return None, None
    parts, (tokens, features) = ops.quantize_both_ways(dy, cast.format), dy.shape
    return (
        BlockScaledTensor(parts[0], parts[1], None, cast.format, features, dy.dtype),
        BlockScaledTensor(parts[2], parts[3], None, cast.format, tokens, dy.dtype),
    )


def multiply(
    product: Product,
    a: Tensor,
    a_dim: int,
    b: Tensor | Scaled,
    b_dim: int,
    bias: Tensor | None = None,
    cast_a: BlockScaledTensor | None = None,
) -> Tensor:
    """Contract `a_dim` of one matrix with `b_dim` of another, into `a`'s dtype. Each may be cast already."""
    left = a if a_dim == 1 else a.t()
    right = b.data if isinstance(b, Scaled) else b
    right = right if b_dim == 1 else right.t()
    if left.numel() == 0 or right.numel() == 0:
        c = a.new_zeros((left.shape[0], right.shape[0]))
    elif product.a.kind == "disabled":
        c = left.mm(right.t().to(a.dtype))
    elif product.a.kind != "blockwise":
        operands = _scaled.cast_along(a, a_dim, product.a), _scaled.cast_along(b, b_dim, product.b)
        if _has_tensor_cores(a) and not product.emulate:
            c = _scaled.scaled_mm(*operands, product, a.dtype)
        else:
            c = _float32_mm(_scaled.decode(operands[0]), _scaled.decode(operands[1])).to(a.dtype)
    elif product.emulate:
        c = _float32_mm(_rounded(left, product.a), _rounded(right, product.b))
        return (c if bias is None else c + bias).to(a.dtype)
    else:
        blocks = _quantized(left, product.a) if cast_a is None else cast_a, _quantized(right, product.b)
        return gemm(*blocks, bias=bias, out_dtype=a.dtype, precision="fast" if product.fast else "exact")[0]
    return c if bias is None else c + bias


def _weight_operand(weight: Tensor, scale: Tensor | None) -> Tensor | Scaled:
    return weight if scale is None else Scaled(weight, scale)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _with_leading(matrix: Tensor, like: Tensor) -> Tensor:
    """A new tensor on the same memory, and no view to autograd, as matmul's result is.

    A view that is changed in place loses FSDP2's hooks. And compiled by torch 2.11, a Function gets a zero
    gradient if it returns a tensor that a call such as `to` has handed back unchanged.
    """
    return torch_compat.unsafe_view(matrix, [*like.shape[:-1], matrix.shape[1]])


class LinearFunction(torch.autograd.Function):
    """`x @ weight.T + bias`. Backward casts again from the tensors that forward was given.

    `data` and `scale` stand in for a weight that arrived in 8 bits, which then only receives the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        data: Tensor | None,
        scale: Tensor | None,
        config: Float8LinearConfig,
    ) -> Tensor:
        weight = weight if data is None else data
        for_input, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if for_weight else None, weight if for_input else None, scale)
        ctx.config = config
        y = multiply(products(config)[0], _as_matrix(x), 1, _weight_operand(weight, scale), 1, bias)
        return _with_leading(y, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise NotImplementedError(
                "Float8Linear has no second derivative, so it refuses create_graph=True"
            )
        x, weight, scale = ctx.saved_tensors
        _, for_input, for_weight = products(ctx.config)
        dy, dx, dw = _as_matrix(grad), None, None
        by_rows = by_columns = None
        if weight is not None and x is not None:
            by_rows, by_columns = _casts_of_the_gradient(dy, for_input, for_weight)
        if weight is not None:
            dx = multiply(for_input, dy, 1, _weight_operand(weight, scale), 0, cast_a=by_rows)
            dx = _with_leading(dx, grad)
        del by_rows  # so that the next product can have its memory
        if x is not None:
            dw = multiply(for_weight, dy, 0, _as_matrix(x), 0, cast_a=by_columns)
        return dx, dw, dy.sum(0) if ctx.needs_input_grad[2] else None, None, None, None
