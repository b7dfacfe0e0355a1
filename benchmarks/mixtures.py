"""The mixtures of experts that the suites run: their shapes, their weights, and what they should compute."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.operands import Format, Stack, random_stack

# gpt-oss's gate
ALPHA, LIMIT = 1.702, 7.0


@dataclass(frozen=True)
class Shape:
    experts: int
    top: int
    hidden: int
    inner: int


MODELS = {
    "gpt-oss-20b": Shape(experts=32, top=4, hidden=2880, inner=2880),
    "Qwen3-30B-A3B": Shape(experts=128, top=8, hidden=2048, inner=768),
}
TOKENS = (1, 16, 256, 4096)


class Experts:
    """One layer's weights. The rows of `gate_up` alternate between gate and up."""

    def __init__(self, shape: Shape, format: Format, device: torch.device) -> None:
        self.shape, self.format, self.device = shape, format, device
        self.gate_up = random_stack(shape.experts, 2 * shape.inner, shape.hidden, format, device)
        self.down = random_stack(shape.experts, shape.hidden, shape.inner, format, device)

    @property
    def weights(self) -> tuple[Stack, Stack]:
        return self.gate_up, self.down


def gate(pairs: Tensor) -> Tensor:
    g, u = pairs[:, 0::2].clamp(max=LIMIT), pairs[:, 1::2].clamp(-LIMIT, LIMIT)
    return (u + 1) * g * torch.sigmoid(ALPHA * g)


def mix(expert: Callable[[int, Tensor], Tensor], x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum, in x's dtype. `expert` takes an expert's number and its rows."""
    y = torch.zeros_like(x)
    for number in index.unique().tolist():
        tokens, choices = torch.where(index == number)
        y[tokens] += weights[tokens, choices, None] * expert(number, x[tokens])
    return y
