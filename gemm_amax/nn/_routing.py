"""The two ends of a layer of experts, with their gradients. Both add a token's parts in a fixed order."""

from typing import Any

import torch
from torch import Tensor

from gemm_amax._api import ops
from gemm_amax._routes.reference.routing import of_choices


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


def scatter(x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    return (_Scatter.apply if needs_gradient(x) else ops.scatter)(x, index, experts)


def combine(rows: Tensor, positions: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    return (_Combine.apply if needs_gradient(rows, weights) else ops.combine)(rows, positions, weights, dtype)
