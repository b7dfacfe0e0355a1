"""The steps of a layer of experts, in their order and with their dtypes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from gemm_amax._api.activation import Activation
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax_kernels.config.formats import E8M0, FORMATS, K_GRANULE

Value = TypeVar("Value")  # a tensor, or what stands for one in a plan
Weights = TypeVar("Weights", contravariant=True)


class Adapter(NamedTuple):
    """It adds scale · (x @ a[e].T) @ b[e].T. `a` is (E, r, K), and `b` is (E, N, r), in stored order."""

    a: Tensor
    b: Tensor
    scale: float


class Matrix(NamedTuple):
    """(E, N, K), and (E, N)."""

    weight: BlockScaledTensor
    bias: Tensor | None = None
    adapters: Sequence[Adapter] = ()


class Settings(NamedTuple):
    """The first three are `BlockScaledExperts`'. The others are for a model's own code, and get x's dtype."""

    activation: Activation
    activations: str | None = None
    precision: str = "exact"
    activate: Callable[[Tensor, Any], Tensor] | None = None  # of float32, in place of `activation`
    after_down: Callable[[Tensor, Tensor, Any], Tensor] | None = None  # of the rows and the groups' ends


class Steps(Protocol[Value, Weights]):
    def scatter(self, x: Value, index: Value, matrix: Weights) -> tuple[Value, Value, Value]:
        """The rows in the order of the matrix's experts, the groups' ends, and each choice's position."""

    def up(
        self, rows: Value, matrix: Weights, ends: Value, activation: Activation, dtype: torch.dtype, /
    ) -> Value:
        """In any form that `down` takes as it would take `dtype`."""

    def down(self, inner: Value, matrix: Weights, ends: Value, dtype: torch.dtype, /) -> Value: ...

    def combine(self, rows: Value, positions: Value, weights: Value, dtype: torch.dtype, /) -> Value: ...


def is_adapted(gate_up: Matrix, down: Matrix) -> bool:
    return len(gate_up.adapters) + len(down.adapters) > 0


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float32 else dtype


def inner_form(settings: Settings, columns: int, dtype: torch.dtype) -> dict[str, Any]:
    """The first product quantizes for the second, if the scales are MX's and no last block is short."""
    format = FORMATS.get(settings.activations or "")
    if format and format.blocking.scale == E8M0 and columns % K_GRANULE == 0:
        return {"out_format": format.name}
    return {"out_dtype": torch.float32 if format else dtype}


def run(
    steps: Steps[Value, Weights],
    x: Value,
    index: Value,
    weights: Value,
    gate_up: Weights,
    down: Weights,
    activation: Activation,
    dtype: torch.dtype,
) -> Value:
    rows, ends, positions = steps.scatter(x, index, gate_up)
    inner = steps.up(rows, gate_up, ends, activation, operand_dtype(dtype))
    del rows  # They would add to the peak of memory.
    # float16 could overflow before the routing weights are applied.
    outer = steps.down(inner, down, ends, dtype if dtype == torch.bfloat16 else torch.float32)
    return steps.combine(outer, positions, weights, dtype)
