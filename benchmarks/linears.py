"""The linear layers that the suites compare, and what each of them should multiply."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from benchmarks import ours
from benchmarks.operands import Format, Operand
from benchmarks.quantizers import Expected
from gemm_amax.nn import BlockScaledLinear

DENSE = "nn.Linear"


def dense(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


@dataclass(frozen=True)
class Recipe:
    """The options of a `BlockScaledLinear`."""

    weights: Format
    activations: Format | None = None
    precision: str = "exact"

    @property
    def name(self) -> str:
        return f"{self.activations.name if self.activations else 'bfloat16'} × {self.weights.name}"

    @property
    def options(self) -> dict[str, Any]:
        activations = self.activations.name.lower() if self.activations else None
        return {"activations": activations, "precision": self.precision}

    def layer(self, weight: Operand, bias: Tensor | None = None) -> BlockScaledLinear:
        return BlockScaledLinear(ours.as_tensor(weight), bias, **self.options)


def rounded(x: Tensor, activations: Format | None) -> Tensor:
    """The values of (M, K) activations as a layer multiplies them: each token has its own global scale."""
    return x if activations is None else Expected(x, activations, per_row=True).values
