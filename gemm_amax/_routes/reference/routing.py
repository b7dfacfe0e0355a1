"""Routing in PyTorch. On a GPU it serves rows that are no multiple of 16 bytes, with no host sync."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemm_amax._core.plan import InPyTorch
from gemm_amax._core.problem import CombineProblem, ScatterProblem
from gemm_amax._core.route import REFERENCE, Untimed


def of_choices(rows: Tensor, positions: Tensor) -> Tensor:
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
        (of_choices(rows, positions) * weights.float().masked_fill(positions < 0, 0)[..., None]).sum(1)
    )


def scatters(kind: ScatterProblem) -> list[Untimed]:
    return [Untimed("reference scatter", lambda *_: InPyTorch(_scatter), rank=REFERENCE)]


def combines(kind: CombineProblem) -> list[Untimed]:
    return [Untimed("reference combine", lambda *_: InPyTorch(_combine), rank=REFERENCE)]
