"""The backward pass of a product with a frozen weight, for the entries and the layers alike.

The caller computes the product beside autograd, in whichever way is quickest, and `attach` puts it in the
graph. The gradient is that of a dense product with the dequantized weight. It passes straight through any
rounding of x.
"""

from typing import Any

import torch
from torch import Tensor

from api_base import gate
from gemm_amax._api import batching, gradients, ops
from gemm_amax._tensor.tensor import BlockScaledTensor


def attach(
    product: Tensor,
    x: Tensor | None,
    weight: BlockScaledTensor,
    bias: Tensor | None,
    ends: Tensor | None = None,
    alpha: Tensor | float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`product`, a new tensor, as alpha · (x @ weight.mT) + bias, by groups if they have `ends`.

    With a `dtype`, the gradient is rounded to that before it meets the weight.
    """
    factor, columns = (1.0, alpha) if isinstance(alpha, Tensor) else (alpha, None)
    saved = (weight._elements, weight._blocked_scales, weight.global_scale, ends, columns)
    function = _Traceable if gate.is_watched() else _Product
    return function.apply(product, x, bias, *saved, weight.format, weight._k, factor, dtype)


def input_gradient(grad: Tensor, weight: BlockScaledTensor, ends: Tensor | None) -> Tensor:
    """grad @ weight, in grad's dtype. The op takes no batch of weights, and has no derivative of its own."""
    if ends is None and (weight.ndim > 2 or gradients.sources(grad=grad)):
        return grad @ weight.dequantize(grad.dtype)
    parts = (weight._elements, ends, weight._blocked_scales, weight.global_scale, weight.format)
    rows = ops.input_gradient(grad.unsqueeze(0).flatten(0, -2), *parts)
    return gradients.last(rows[:, : weight._k].reshape(*grad.shape[:-1], weight._k), grad)


def _bias_gradient(grad: Tensor, ends: Tensor | None) -> Tensor:
    """In float32. `segment_reduce` gives each sum to one thread, where `index_add` would use atomics."""
    if ends is None:
        return grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    if not (grad.numel() and ends.numel()):
        return grad.new_zeros(ends.shape[0], grad.shape[1])
    bounds = batching.sensible_ends(torch.cat([ends.new_zeros(1), ends]), grad.shape[0])
    return torch.segment_reduce(grad.float(), "sum", offsets=bounds, unsafe=True)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    ctx.save_for_backward(*inputs[3:8])
    ctx.format, ctx.k, ctx.factor, ctx.dtype = inputs[8:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    elements, scales, whole, ends, columns = ctx.saved_tensors
    x_grad, bias_grad = None, _bias_gradient(grad, ends) if ctx.needs_input_grad[2] else None
    if ctx.needs_input_grad[1]:
        scaled = grad if columns is None else grad * columns
        scaled = scaled if ctx.factor == 1 else scaled.float() * ctx.factor
        weight = BlockScaledTensor(elements, scales, whole, ctx.format, ctx.k)
        x_grad = input_gradient(scaled.to(ctx.dtype or scaled.dtype), weight, ends)
    return None, x_grad, bias_grad, *[None] * 9


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _keep(ctx, inputs)
        return gradients.anew(inputs[0])

    backward = staticmethod(_backward)


class _Traceable(torch.autograd.Function):
    """The form that `vmap` and `torch.func` need. torch inspects its signature in every call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return gradients.anew(inputs[0])

    setup_context = staticmethod(_keep)
    backward = staticmethod(_backward)
