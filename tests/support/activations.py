"""The activations in float64, from their definitions."""

import math

import torch

from gemm_amax import Gated

FUNCTIONS = {
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x, alpha=1: x / (1 + torch.exp(-alpha * x)),
}
GPT_OSS = Gated("silu", alpha=1.702, limit=7.0, up_offset=1.0)
ACTIVATIONS = [*FUNCTIONS, *map(Gated, FUNCTIONS), GPT_OSS, Gated("gelu", limit=0.5, up_offset=-2)]


def activated(x, activation):
    if not isinstance(activation, Gated):
        return x if activation is None else FUNCTIONS[activation](x)
    limit = activation.limit or math.inf
    gate, up = x.unflatten(-1, (-1, 2)).unbind(-1)
    alpha = [activation.alpha] * (activation.function == "silu")
    function = FUNCTIONS[activation.function](gate.clamp(max=limit), *alpha)
    return (up.clamp(-limit, limit) + activation.up_offset) * function
