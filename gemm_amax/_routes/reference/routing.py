"""Routing in PyTorch. On a GPU it serves rows that are no multiple of 16 bytes, with no host sync."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_amax._core.plan import InPyTorch
from gemm_amax._core.problem import ActivateProblem, CombineProblem, ScatterProblem
from gemm_amax._core.route import REFERENCE, Untimed
from gemm_amax._routes.reference import activation as functions
from gemm_amax_kernels.config.arguments import Activation


def _of_choices(rows: Tensor, positions: Tensor) -> Tensor:
    """(T, k, H): the row at each position, or zeros for -1."""
    return rows[positions].masked_fill((positions < 0)[..., None], 0)


def _scatter(tensors: Sequence[Any], _: float) -> None:
    x, index, rows, ends, positions = tensors
    is_absent = (index < 0) | (index >= len(ends))
    experts, order = index.masked_fill(is_absent, len(ends)).flatten().sort(stable=True)
    each = torch.arange(len(ends), device=x.device, dtype=experts.dtype)
    ends.copy_(torch.searchsorted(experts, each, right=True))
    rows.copy_(x[order // max(index.shape[1], 1)])
    positions.view(-1)[order] = torch.arange(len(order), device=x.device, dtype=positions.dtype)
    positions.masked_fill_(is_absent, -1)


def _combine(tensors: Sequence[Any], _: float) -> None:
    rows, positions, weights, sums = tensors
    sums.copy_(
        (_of_choices(rows, positions) * weights.float().masked_fill(positions < 0, 0)[..., None]).sum(1)
    )


def _activate(activation: Activation, tensors: Sequence[Any], _: float) -> None:
    values, positions, weights, results, *gradients = tensors
    with_spare = values.new_zeros(len(values) + 1, 1, dtype=torch.float32)  # for the position -1
    factors = with_spare.index_put_((positions,), weights.float()[..., None])[:-1]
    activated = functions.activate(values.float(), activation)
    if not gradients:
        results.copy_(factors * activated)
        return
    values_grad, weights_grad = gradients
    values_grad.copy_(functions.backward(factors * results, values.float(), activation))
    weights_grad.copy_(_of_choices((activated * results).sum(1, keepdim=True), positions)[..., 0])


def scatters(kind: ScatterProblem) -> list[Untimed]:
    return [Untimed("reference scatter", lambda *_: InPyTorch(_scatter), rank=REFERENCE)]


def combines(kind: CombineProblem) -> list[Untimed]:
    return [Untimed("reference combine", lambda *_: InPyTorch(_combine), rank=REFERENCE)]


def activations(kind: ActivateProblem) -> list[Untimed]:
    plan = InPyTorch(functools.partial(_activate, kind.activation))
    return [Untimed("reference activate", lambda *_: plan, rank=REFERENCE)]
