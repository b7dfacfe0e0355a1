"""What a whole model's logits are held to: the same model in float32, with its weights dequantized."""

import copy
import itertools
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness import WrongResultError
from gemm_amax.nn import BlockScaledLinear

Model = TypeVar("Model", bound=nn.Module)

# Two runs that round at the same places have errors of about one size, though not the same errors.
NOISE_MULTIPLE = 2
# Beyond this, rounding would hide a fault as large as the noise of four-bit weights.
LARGEST_NOISE = 0.05


def shallow_copy(model: Model) -> Model:
    """New modules over the same tensors, so that layers can be swapped in the copy alone."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared)


def by_dequantizing(layer: nn.Module, x: Tensor) -> Tensor:
    """In x's dtype. One weight at a time, so that the references take no memory to speak of."""
    bias = None if layer.bias is None else layer.get_parameter("bias").to(x.dtype)
    if isinstance(layer, BlockScaledLinear):
        return functional.linear(x, layer.weight.dequantize(x.dtype), bias)
    return functional.linear(x, layer.get_parameter("weight").to(x.dtype), bias)


class Reference:
    """How far 32 layers carry bfloat16's roundings is measured, by running the reference in bfloat16 too."""

    def __init__(self, in_float32: Tensor, in_bfloat16: Tensor) -> None:
        self._exact = in_float32
        self._bound = NOISE_MULTIPLE * min(self._error(in_bfloat16), LARGEST_NOISE)

    def _error(self, logits: Tensor) -> float:
        """That of the worst token."""
        return ((logits.float() - self._exact).norm(dim=-1) / self._exact.norm(dim=-1)).max().item()

    def check(self, logits: Tensor) -> None:
        found = self._error(logits)
        logits.fill_(torch.nan)
        if not found <= self._bound:
            raise WrongResultError(
                f"the logits have relative error {found:.1e}, expected at most {self._bound:.1e}"
            )
