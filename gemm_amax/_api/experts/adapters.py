"""What low-rank adapters add to the rows of a grouped product, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from api_base import checks, gate
from api_base.gate import Passed
from api_base.tensors import ALIGNMENT, aligned
from gemm_amax._api import gradients, ops
from gemm_amax._api.arguments import check_device
from gemm_amax._api.experts import low_rank
from gemm_amax._api.experts.layer import Adapter, Matrix

_LINE = ALIGNMENT // low_rank.DTYPE.itemsize


def check(name: str, matrix: Matrix) -> None:
    experts, n, k = matrix.weight.shape
    for a, b, _ in matrix.adapters:
        for factor in (a, b):
            gate.check_kind(name, factor)
            checks.require(factor.is_floating_point(), name, "floating-point factors", factor.dtype)
            check_device(name, factor, matrix.weight.device)
        if a.dim() != 3 or (a.shape, b.shape) != ((experts, a.shape[1], k), (experts, n, a.shape[1])):
            expected = f"factors of shapes ({experts}, r, {k}) and ({experts}, {n}, r)"
            raise ValueError(f"{name}: expected {expected}, got {tuple(a.shape)} and {tuple(b.shape)}")


def added(product: Tensor, x: Tensor, adapters: Sequence[Adapter], ends: Tensor) -> Tensor:
    """`product`, a new tensor from the rows `x`, is changed in place."""
    for a, b, scale in adapters:
        product = product.add_(_Term.apply(x, a, b, ends, float(scale)))
    return product


def _operand(tensor: Tensor) -> Tensor:
    """Rows or a factor, as `low_rank` takes them."""
    padding = [each for size in reversed(tensor.shape[1:]) for each in (0, -size % _LINE)]
    tensor = tensor.to(low_rank.DTYPE, memory_format=torch.contiguous_format)
    return aligned(functional.pad(tensor, padding) if any(padding) else tensor)


def _through(passed: Passed, scale: float) -> tuple[Tensor, Tensor]:
    """(x @ first[e].T · scale) @ second[e], and what is in the brackets, with its padding."""
    x, first, second, ends = passed[0]
    groups = low_rank.for_groups(ends, len(x))
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        low = groups.shrink(_operand(x), _operand(first)).mul_(scale)
        return groups.expand(low, _operand(second))[:, : second.shape[2]].contiguous(), low


def _fake_through(x: Tensor, first: Tensor, second: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rank = (first.shape[1] + _LINE - 1) // _LINE * _LINE
    wide, low = (x.new_empty((x.shape[0], n), dtype=low_rank.DTYPE) for n in (second.shape[2], rank))
    return wide, low


def _outer(passed: Passed, rank: int) -> Tensor:
    low, wide, ends = passed[0]
    with torch.no_grad(), torch.autocast(low.device.type, enabled=False):
        sums = low_rank.for_groups(ends, len(low)).outer(_operand(low), _operand(wide))
    return sums[:, :rank, : wide.shape[1]].contiguous()


_through_factors = ops.define(
    "through_factors(Tensor x, Tensor first, Tensor second, Tensor ends, float scale) -> (Tensor, Tensor)",
    _through,
    _fake_through,
)
_factor_gradient = ops.define(
    "factor_gradient(Tensor low, Tensor wide, Tensor ends, SymInt rank) -> Tensor",
    _outer,
    lambda low, wide, ends, rank: low.new_empty((ends.shape[0], rank, wide.shape[1])),
)


class _Term(torch.autograd.Function):
    """The backward pass goes through the same factors in the other order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, ends: Tensor, scale: float) -> Tensor:
        term, low = _through_factors(x, a, b.mT, ends, scale)
        ctx.save_for_backward(x, a, b, ends, low)
        ctx.scale = scale
        return term

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, a, b, ends, low), (_, needs_a, needs_b, *_) = ctx.saved_tensors, ctx.needs_input_grad
        x_grad, low_grad = _through_factors(grad, b.mT, a, ends, ctx.scale)
        a_grad = _factor_gradient(low_grad, x, ends, a.shape[1]) if needs_a else None
        b_grad = _factor_gradient(low, grad, ends, a.shape[1]).mT if needs_b else None
        grads = [
            None if each is None else gradients.last(each, grad, x, a, b) for each in (x_grad, a_grad, b_grad)
        ]
        return *grads, None, None
