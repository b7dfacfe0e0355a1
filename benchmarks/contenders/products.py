"""A model's dense products as one contender: all from one graph, over rotating copies of the weights."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders import oracle
from benchmarks.contenders.operands import Format, Operand, randn, random_operand, rounded
from benchmarks.harness import graphs
from benchmarks.harness.cases import Trial, kept
from benchmarks.shapes import Shape
from gemm_amax.nn import BlockScaledLinear

BFLOAT16 = "bfloat16"

Layer = Callable[[Any], Any]


@dataclass(frozen=True)
class Recipe:
    """A layer's formats and precision."""

    weights: Format
    activations: Format | None = None
    precision: str = "exact"

    @property
    def name(self) -> str:
        name = f"{self.activations.name} × {self.weights.name}" if self.activations else self.weights.name
        return name if self.precision == "exact" else f"{name}, {self.precision}"

    @property
    def options(self) -> dict[str, Any]:
        return {"activations": self.activations and self.activations.key, "precision": self.precision}

    @property
    def tolerance(self) -> float:
        return oracle.FAST_TOLERANCE if self.precision == "fast" else oracle.TOLERANCE

    def linear(self, weight: Operand, bias: Tensor | None = None) -> BlockScaledLinear:
        return BlockScaledLinear(weight.tensor(), bias, **self.options)


@kept
def weights(shapes: Sequence[Shape], format: Format, device: torch.device) -> list[Operand]:
    return [random_operand(shape, format, device) for shape in shapes]


def stored_bytes(shapes: Sequence[Shape], format: Format) -> int:
    return format.nbytes(sum(n * k for n, k in shapes))


def rotating(stored: Sequence[Operand], prepare: Callable[[Operand], Any]) -> list[list[Any]]:
    """For each copy, each weight in the form that a contender reads."""
    nbytes = sum(weight.format.nbytes(weight.values.numel()) for weight in stored)
    return graphs.copies(lambda: [prepare(w.clone()) for w in stored], nbytes, stored[0].values.device)


def in_turn(
    copies: Sequence[Sequence[Layer]],
    inputs: Sequence[Any],
    expected: Sequence[Tensor],
    bound: float = oracle.TOLERANCE,
) -> Trial:
    """Each layer on its input, after a kernel of torch's."""
    device = expected[0].device

    def multiply(layers: Sequence[Layer]) -> list[Any]:
        results = []
        for layer, x in zip(layers, inputs, strict=True):
            graphs.torch_kernel(device)
            results.append(layer(x))
        return results

    batch = graphs.replay(multiply, copies, device, rows=len(expected[0]))
    return Trial(batch, functools.partial(oracle.check_each, expected, bound=bound))


def on_plain_rows(
    copies: Sequence[Sequence[Layer]],
    values: Sequence[Tensor],
    m: int,
    bound: float = oracle.TOLERANCE,
    activations: Format | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Trial:
    """`values` are the (N, K) weights that the layers stand for."""
    xs = [torch.randn(m, weight.shape[1], dtype=dtype, device=weight.device) for weight in values]
    expected = [oracle.product(rounded(x, activations), weight) for x, weight in zip(xs, values, strict=True)]
    return in_turn(copies, xs, expected, bound)


def cublas_layers(values: Sequence[Tensor]) -> list[list[Layer]]:
    def copy() -> list[Layer]:
        return [functools.partial(functional.linear, weight=weight.clone()) for weight in values]

    return graphs.copies(copy, sum(weight.nbytes for weight in values), values[0].device)


def bfloat16(shapes: Sequence[Shape], m: int, device: torch.device) -> Trial:
    """On weights that were never quantized, as in the layers that ours replace."""
    values = [randn(*shape, device=device) for shape in shapes]
    return on_plain_rows(cublas_layers(values), values, m)


@kept
def _linears(shapes: Sequence[Shape], recipe: Recipe, device: torch.device) -> list[list[Layer]]:
    return rotating(weights(shapes, recipe.weights, device), recipe.linear)


def linears(
    shapes: Sequence[Shape], m: int, device: torch.device, recipe: Recipe, dtype: torch.dtype = torch.bfloat16
) -> Trial:
    values = [weight.values for weight in weights(shapes, recipe.weights, device)]
    copies = _linears(shapes, recipe, device)
    return on_plain_rows(copies, values, m, recipe.tolerance, recipe.activations, dtype)
