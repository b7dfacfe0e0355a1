"""The functions that may follow a product, and their derivatives, in PyTorch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from gemm_amax_kernels.config import arguments
from gemm_amax_kernels.config.arguments import Activation

# Each is 0 at 0, which keeps the unused rows of a grouped product at 0.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
# From the result's gradient and x, to x's gradient.
_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "": lambda grad, x: grad,
    "relu": lambda grad, x: grad.masked_fill(x <= 0, 0),
    "relu2": lambda grad, x: 2 * grad * torch.relu(x),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}


def _function(x: Tensor, activation: Activation) -> Tensor:
    if activation.alpha != 1:
        return x * torch.sigmoid(x * activation.alpha)
    return FUNCTIONS[arguments.FUNCTIONS[activation.function]](x) if activation.function else x


def _pairs(values: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    gate, up, limit = values[..., 0::2], values[..., 1::2], activation.limit
    if limit < math.inf:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate, up + activation.up_offset if activation.up_offset != 0 else up


def activate(values: Tensor, activation: Activation) -> Tensor:
    if not activation.is_gated:
        return _function(values, activation)
    gate, up = _pairs(values, activation)
    return up * _function(gate, activation)


def backward(grad: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """The values' gradient. The derivative of x · σ(alpha · x) is silu's at alpha · x."""
    through = _BACKWARD[arguments.FUNCTIONS[activation.function]]
    if not activation.is_gated:
        return through(grad, values)
    gate, up = _pairs(values, activation)
    of_gate = through(grad * up, gate * activation.alpha).masked_fill(values[..., 0::2] > activation.limit, 0)
    of_up = (grad * _function(gate, activation)).masked_fill(values[..., 1::2].abs() > activation.limit, 0)
    return torch.stack([of_gate, of_up], -1).flatten(-2)
