"""A layer of experts whose biases are trained, and its gradients by autograd in float64."""

import contextlib
import functools

import torch

from gemm_amax import Gated, quantize
from gemm_amax.nn import BlockScaledExperts
from tests.support import fp8_block, quantized
from tests.support.activations import GPT_OSS, activated
from tests.support.quantized import assert_same_bits, normal

E, H, INNER, IDLE = 5, 72, 40, 2


def make(device, activation=GPT_OSS, format="mxfp4", bias=True, hidden=H, inner=INNER, **options):
    shapes = {"gate_up": (inner * (1 + isinstance(activation, Gated)), hidden), "down": (hidden, inner)}
    for seed, (name, shape) in enumerate(shapes.items()):
        options[name] = quantize(normal(E, *shape, seed=seed).to(device) / 3, format)
        options[f"{name}_bias"] = (
            normal(E, shape[0], seed=seed + 2).to(device, torch.float32) if bias else None
        )
    layer = BlockScaledExperts(activation=activation, **options)
    for each in (layer.gate_up_bias, layer.down_bias) * bias:
        each.requires_grad_()
    return layer


def routed(device, dtype, tokens=23, k=3, hidden=H):
    """One expert is idle. Some choices are of no expert, and the first token has one expert k times."""
    weights, index = normal(tokens, E + 1, seed=5).float().softmax(-1).topk(k)
    index[index == IDLE], index[:1] = -1, 0
    x = normal(tokens, hidden, seed=6).bfloat16().to(device, dtype)
    return x.requires_grad_(), index.to(device), weights.to(device).requires_grad_()


def oracle(layer, x, index, weights):
    """Rounding may carry a value to a gate's limit, where the gradient jumps. So it rounds those too."""

    def linear(values, weight, bias):
        dense = (
            fp8_block.values(weight) if weight.format == "fp8_block" else quantized.read(weight).dequantize()
        )
        product = values @ dense.to(values).mT
        return product if bias is None else product + bias[:, None]

    values = linear(x.double(), layer.gate_up, layer.gate_up_bias)
    if x.dtype == torch.bfloat16 and layer.precision != "invariant":
        values = values + (values.bfloat16() - values).detach()
    outer = linear(activated(values, layer.activation), layer.down, layer.down_bias)
    chosen = index[None] == torch.arange(E, device=x.device)[:, None, None]
    return (outer * (weights * chosen).sum(-1, keepdim=True)).sum(0)


def results(function, layer, x, index, weights):
    y = function(x, index, weights)
    leaves = [each for each in (x, weights, *layer.parameters()) if each.requires_grad]
    return y.detach(), *torch.autograd.grad(y, leaves, normal(*y.shape, seed=9).bfloat16().to(y))


def check(layer, call, compiled=None):
    """At most six roundings to 16 bits lie on a path, each of about 0.2 eps, and they add up as squares."""
    function = layer if compiled is None else compiled
    got = results(function, layer, *call)
    bound = torch.finfo(torch.float16 if got[0].dtype == torch.float16 else torch.bfloat16).eps
    for actual, expected in zip(got, results(functools.partial(oracle, layer), layer, *call), strict=True):
        assert (actual.double() - expected).norm() <= bound * expected.double().norm()
    assert not any(bias_grad[IDLE].any() for bias_grad in got[3:])
    assert not got[2][(call[1] < 0) | (call[1] >= E)].any()
    assert_same_bits(results(function, layer, *call), got)
    return got


@contextlib.contextmanager
def nan_in_new_tensors():
    """torch then fills what `empty` gives."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
