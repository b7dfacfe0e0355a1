"""The steps of a layer of experts as ops on tensors, with their gradients. All sums have a fixed order."""

from typing import Any

import torch
from torch import Tensor

from gemm_amax._api import batching, ops
from gemm_amax._api.activation import Activation, activate, columns_after
from gemm_amax._api.experts import adapters, layer
from gemm_amax._api.experts.layer import Matrix, Settings, inner_form, operand_dtype
from gemm_amax._api.gemm import grouped_gemm
from gemm_amax._api.quantize import quantize
from gemm_amax._routes.reference.routing import of_choices
from gemm_amax._tensor.tensor import BlockScaledTensor, plain


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        rows, ends, positions = ops.scatter(x, index, experts)
        ctx.mark_non_differentiable(ends, positions)
        ctx.save_for_backward(positions)
        return rows, ends, positions

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor, None, None]:
        return of_choices(grad, *ctx.saved_tensors).sum(1), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, positions: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, positions, weights)
        return ops.combine(rows, positions, weights, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, positions, weights), grad = ctx.saved_tensors, grad.float()[:, None]
        rows_grad = weights_grad = None
        if ctx.needs_input_grad[0]:
            with_spare = rows.new_zeros(len(rows) + 1, rows.shape[1])  # for the position -1
            rows_grad = with_spare.index_put((positions,), (grad * weights[..., None]).to(rows.dtype))[:-1]
        if ctx.needs_input_grad[2]:
            weights_grad = (
                (of_choices(rows, positions) * grad).sum(-1).masked_fill(positions < 0, 0).to(weights.dtype)
            )
        return rows_grad, None, weights_grad, None


class _Product(torch.autograd.Function):
    """The gradient of dense experts with the dequantized weights. It passes straight through x's rounding."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Any, ends: Tensor, weight: BlockScaledTensor, steps: "Eager"
    ) -> Tensor:
        ctx.save_for_backward(ends, weight._elements, weight._blocked_scales, weight.global_scale)
        ctx.kind, ctx.dtype = (weight.format, tuple(weight.shape)), steps.dtype
        return steps.multiply(x, Matrix(weight, bias), ends, out_dtype=torch.float32)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, elements, scales, whole = ctx.saved_tensors
        (format, (experts, n, k)), x_grad, bias_grad = ctx.kind, None, None
        if ctx.needs_input_grad[0]:
            x_grad = ops.grouped_gradient(grad.to(ctx.dtype), elements, ends, scales, whole, format)[:, :k]
        if ctx.needs_input_grad[1]:
            rows = batching.expert_of_each_row(ends, len(grad))
            bias_grad = grad.new_zeros(experts + 1, n).index_put((rows,), grad, accumulate=True)[:experts]
        return x_grad, bias_grad, None, None, None


class Eager:
    """`layer.Steps` for an input of this `dtype`. `has_gradient` is whether any product needs one."""

    def __init__(self, settings: Settings, dtype: torch.dtype, has_gradient: bool) -> None:
        self._settings, self.dtype, self._has_gradient = settings, dtype, has_gradient

    def scatter(self, x: Tensor, index: Tensor, matrix: Matrix) -> tuple[Any, Any, Any]:
        return (_Scatter.apply if needs_gradient(x) else ops.scatter)(x, index, matrix.weight.shape[0])

    def up(
        self, rows: Tensor, matrix: Matrix, ends: Tensor, activation: Activation, dtype: torch.dtype
    ) -> Any:
        """A gradient needs the values before the activation. Otherwise the product applies it, and rounds."""
        if (own := self._settings.activate) is not None or self._has_gradient:
            values = self._product(rows, matrix, ends, torch.float32)
            return activate(values, activation) if own is None else own(values, self.dtype)
        output = inner_form(self._settings, columns_after(activation, matrix.weight.shape[1]), dtype)
        return self.multiply(rows, matrix, ends, activation=activation, **output)

    def down(self, inner: Any, matrix: Matrix, ends: Tensor, dtype: torch.dtype) -> Tensor:
        outer, own = self._product(inner, matrix, ends, dtype), self._settings.after_down
        return outer if own is None else own(outer, ends, self.dtype)

    def combine(self, rows: Tensor, positions: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        return (_Combine.apply if needs_gradient(rows, weights) else ops.combine)(
            rows, positions, weights, dtype
        )

    def _product(self, x: Any, matrix: Matrix, ends: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(x, Tensor) and needs_gradient(x, matrix.bias):
            product = _Product.apply(x, matrix.bias, ends, matrix.weight, self).to(dtype)
        else:
            product = self.multiply(x, matrix, ends, out_dtype=dtype)
        return adapters.added(product, x, matrix.adapters, ends)

    def multiply(self, x: Any, matrix: Matrix, ends: Tensor, **output: Any) -> Any:
        format, precision = self._settings.activations, self._settings.precision
        if isinstance(x, Tensor):
            x = quantize(x, format, per_row=True) if format else x.to(operand_dtype(self.dtype))
        return grouped_gemm(x, matrix.weight, ends, bias=matrix.bias, precision=precision, **output)[0]


def run(
    x: Tensor, index: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, settings: Settings
) -> Tensor:
    is_adapted = bool(gate_up.adapters or down.adapters)
    steps = Eager(settings, x.dtype, is_adapted or needs_gradient(x, gate_up.bias, down.bias))
    gate_up, down = [Matrix(plain(weight), bias, added) for weight, bias, added in (gate_up, down)]
    return layer.run(steps, x, index, weights, gate_up, down, settings.activation, x.dtype)
