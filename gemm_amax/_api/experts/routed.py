"""The steps around a layer's products, in autograd's graph. Every sum has a fixed order.

Scattering and summing are each other's backward pass. Rows past the last end may hold anything, and so may
their gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_amax._api import gradients, ops, routing
from gemm_amax._api.activation import Activation, as_numbers

_ACTIVATION = "int function, int is_gated, float slope, float limit, float up_offset"
activate_rows = ops.define(
    f"activate_rows(Tensor values, Tensor positions, Tensor weights, ScalarType dtype, {_ACTIVATION}) "
    "-> Tensor",
    routing.activate,
    routing.empty_activated,
)
activate_rows_backward = ops.define(
    f"activate_rows_backward(Tensor values, Tensor positions, Tensor weights, Tensor grad, {_ACTIVATION}) "
    "-> (Tensor, Tensor)",
    routing.activate_backward,
    routing.empty_gradients,
)


class Order(NamedTuple):
    """The router's indices, and what sorting has made of them."""

    experts: Tensor
    ends: Tensor
    positions: Tensor


def scatter(x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Order]:
    rows, ends, positions = (_Scatter.apply if gradients.are_needed(x) else ops.scatter)(x, index, experts)
    return rows, Order(index, ends, positions)


def activate(
    values: Tensor, order: Order, weights: Tensor | None, activation: Activation, dtype: torch.dtype
) -> Tensor:
    """Each row's activation, times its routing weight if there are any."""
    weights = _or_ones(weights, order.positions)
    return _Activate.apply(values, weights, order.positions, dtype, *as_numbers(activation))


def combine(rows: Tensor, order: Order, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """With no weights, the backward pass needs none of the rows."""
    if gradients.are_needed(rows, weights):
        return _Combine.apply(rows, weights, *order, dtype)
    return _combine(rows, order.positions, weights, dtype)


def _or_ones(weights: Tensor | None, positions: Tensor) -> Tensor:
    return torch.ones_like(positions, dtype=torch.float32) if weights is None else weights


def _combine(rows: Tensor, positions: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    return ops.combine(rows, positions, _or_ones(weights, positions), dtype)


def _activate_backward(
    values: Tensor, positions: Tensor, weights: Tensor, grad: Tensor, numbers: Sequence[Any]
) -> list[Tensor]:
    both = activate_rows_backward(values, positions, weights, grad, *numbers)
    return [gradients.last(each, values, weights, grad) for each in both]


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        rows, ends, positions = ops.scatter(x, index, experts)
        ctx.mark_non_differentiable(ends, positions)
        ctx.save_for_backward(positions)
        return rows, ends, positions

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor, None, None]:
        (positions,) = ctx.saved_tensors
        return gradients.last(_combine(grad, positions, None, grad.dtype), grad), None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weights: Tensor, positions: Tensor, dtype: torch.dtype, *numbers: Any
    ) -> Tensor:
        ctx.save_for_backward(values, positions, weights)
        ctx.numbers = numbers
        return activate_rows(values, positions, weights, dtype, *numbers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, positions, weights = ctx.saved_tensors
        return (
            *_activate_backward(values, positions, weights, grad, ctx.numbers),
            None,
            None,
            *[None] * len(ctx.numbers),
        )


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Any,
        index: Tensor,
        ends: Tensor,
        positions: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(index, ends, positions, weights, None if weights is None else rows)
        return _combine(rows, positions, weights, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, ends, positions, weights, rows = ctx.saved_tensors
        copies = gradients.last(ops.scatter(grad, index, ends.shape[0])[0], grad)
        if weights is None:
            return copies, None, None, None, None, None
        return *_activate_backward(rows, positions, weights, copies, as_numbers(None)), None, None, None, None
