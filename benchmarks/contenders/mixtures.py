"""A layer of experts: its weights, its gate, our module, and the same layer from torch's operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders import oracle
from benchmarks.contenders.operands import Format, Operand, random_operand, rounded
from benchmarks.contenders.products import Recipe
from benchmarks.harness.cases import kept
from benchmarks.shapes import Model
from gemm_amax import Gated
from gemm_amax.nn import BlockScaledExperts

# Before its last rounding, a layer may round both products, the gate's result and the routing weights.
# Each costs a row about 0.4 · 2^-8, and they add up as squares.
TOLERANCE = oracle.TOLERANCE + 2**-8
ALPHA, LIMIT = 1.702, 7.0

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From (T, H) tokens, their (T, top) experts, and the weights of those."""
GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From sorted rows, (E, N, K) weights, and where each group ends."""


@dataclass(frozen=True)
class Gate:
    gated: Gated
    apply: Callable[[Tensor], Tensor]
    """To columns that alternate between gate and up."""


def _gpt_oss_gate(pairs: Tensor) -> Tensor:
    wide = pairs.to(torch.promote_types(pairs.dtype, torch.float32))
    g, u = wide[:, 0::2].clamp(max=LIMIT), wide[:, 1::2].clamp(-LIMIT, LIMIT)
    return ((u + 1) * g * torch.sigmoid(ALPHA * g)).to(pairs.dtype)


SWIGLU = Gate(Gated(), lambda pairs: functional.silu(pairs[:, 0::2]) * pairs[:, 1::2])
GPT_OSS = Gate(Gated(alpha=ALPHA, limit=LIMIT, up_offset=1.0), _gpt_oss_gate)


@kept
def weights(model: Model, format: Format, device: torch.device) -> list[Operand]:
    return [random_operand((model.experts, *shape), format, device) for shape in model.mlp]


def values(model: Model, format: Format, device: torch.device) -> list[Tensor]:
    return [weight.values for weight in weights(model, format, device)]


def tokens(model: Model, count: int, device: torch.device, size: float = 1.0) -> Tensor:
    """`size` is the standard deviation of their first product."""
    return (torch.randn(count, model.hidden, device=device) * size / model.hidden**0.5).bfloat16()


def ours(model: Model, recipe: Recipe, gate: Gate, device: torch.device) -> BlockScaledExperts:
    gate_up, down = (weight.tensor() for weight in weights(model, recipe.weights, device))
    return BlockScaledExperts(gate_up, down, activation=gate.gated, **recipe.options)


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return functional.grouped_mm(rows, matrices.mT, offs=ends)


def group_by_group(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """In the dtype of the rows."""
    groups = rows.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
    return torch.cat([each @ matrices[e].to(rows.dtype).T for e, each in enumerate(groups) if len(each)])


def unfused(matrices: Sequence[Tensor], gate: Gate, multiply: GroupedProduct = grouped_mm) -> Layer:
    gate_up, down = matrices
    numbers = torch.arange(len(down), device=down.device)

    def layer(x: Tensor, index: Tensor, shares: Tensor) -> Tensor:
        owners, order = index.flatten().sort()
        ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)
        inner = gate.apply(multiply(x[order // index.shape[1]], gate_up, ends))
        outer = multiply(inner, down, ends)
        by_token = torch.empty_like(outer).index_copy_(0, order, outer).unflatten(0, index.shape)
        return torch.bmm(shares[:, None], by_token)[:, 0]

    return layer


def reference(matrices: Sequence[Tensor], gate: Gate, activations: Format | None = None) -> Layer:
    """It computes in the dtype that it is given."""

    def multiply(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return group_by_group(rounded(rows, activations).to(rows.dtype), weight, ends)

    return unfused(matrices, gate, multiply)
