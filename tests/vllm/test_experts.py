"""A layer of vLLM's experts with each of its activations, beside float64 formulas of what they mean."""

import pytest
import torch
from torch.nn import functional

from tests.support import quantized
from tests.support.models import error
from tests.support.serving import in_a_process

EXPERTS, HIDDEN, INNER, TOKENS = 3, 64, 96, 5


def _clamped(gate, up, limit, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _gelu_tanh(x):
    return functional.gelu(x, approximate="tanh")


# vLLM's name and numbers, and the function of the gate and up, or of up alone.
CASES = [
    ("silu", {}, lambda gate, up: functional.silu(gate) * up),
    ("silu", {"swiglu_limit": 0.5}, lambda gate, up: _clamped(gate, up, 0.5)),
    ("silu", {"apply_router_weight_on_input": True}, lambda gate, up: functional.silu(gate) * up),
    ("gelu", {}, lambda gate, up: functional.gelu(gate) * up),
    ("gelu_tanh", {}, lambda gate, up: _gelu_tanh(gate) * up),
    ("relu2", {}, lambda gate, up: gate.relu().square() * up),
    (
        "swigluoai_uninterleave",
        {"swiglu_limit": 1.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        lambda gate, up: _clamped(gate, up, 1.5, 1.702, 1.0),
    ),
    ("silu_no_mul", {}, functional.silu),
    ("gelu_no_mul", {}, functional.gelu),
    ("gelu_tanh_no_mul", {}, _gelu_tanh),
    ("relu2_no_mul", {}, lambda up: up.relu().square()),
]
_WEIGHTS = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
MIXED = {
    "format": "mixed-precision",
    "config_groups": {
        "first": {"targets": ["re:.*(gate|up)_proj"], "weights": _WEIGHTS | {"num_bits": 4}},
        "second": {"targets": ["re:.*down_proj"], "weights": _WEIGHTS | {"num_bits": 8}},
    },
}


def _layer(prefix, activation, names, **numbers):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    from gemm_amax.vllm._configs import CompressedTensors

    config = CompressedTensors.from_config(MIXED)
    options = {
        "activation": activation,
        "has_bias": True,
        "ckpt_names": names,
        "params_dtype": torch.bfloat16,
    }
    top = 1 if "apply_router_weight_on_input" in numbers else 2
    return FusedMoEFactory(
        EXPERTS, top, HIDDEN, INNER, quant_config=config, prefix=prefix, **options, **numbers
    ).routed_experts


def _error(index):
    activation, numbers, function = CASES[index]
    names = (
        ("up_proj", "down_proj", None) if "no_mul" in activation else ("gate_proj", "down_proj", "up_proj")
    )
    layer, products = _layer(f"model.layers.{index + 1}.experts", activation, names, **numbers), {}
    for seed, name in enumerate(filter(None, names)):
        is_down = name == "down_proj"
        shape = (EXPERTS, HIDDEN, INNER) if is_down else (EXPERTS, INNER, HIDDEN)
        weight = quantized.quantize(quantized.normal(*shape, seed=seed) / 8, "mxfp8" if is_down else "mxfp4")
        bias = quantized.normal(*shape[:2], seed=seed + 3).bfloat16()
        elements = (
            {"weight": weight.data.view(torch.float8_e4m3fn)} if is_down else {"weight_packed": weight.data}
        )
        tensors = elements | {"weight_scale": weight.scales, "bias": bias}
        assert list(
            layer.load_weights(
                (f"{e}.{name}.{key}", each[e]) for key, each in tensors.items() for e in range(EXPERTS)
            )
        )
        products[name] = weight.values(), bias.double()
    layer.quant_method.process_weights_after_loading(layer)

    x, shares = (
        quantized.normal(TOKENS, HIDDEN, seed=9).bfloat16(),
        quantized.normal(TOKENS, layer.top_k, seed=8),
    )
    chosen = torch.tensor([[0, 1], [2, 0], [1, 2], [2, -1], [-1, -1]], dtype=torch.int32)[:, : layer.top_k]
    ones = torch.ones_like(shares)
    before, after = (shares, ones) if layer.apply_router_weight_on_input else (ones, shares)

    def product(rows, weight, bias):
        return torch.einsum("tkh,tknh->tkn", rows, weight[chosen]) + bias[chosen]

    down = products.pop("down_proj")
    inner = function(*(product(x.double()[:, None] * before[..., None], *each) for each in products.values()))
    expected = (product(inner, *down) * (after * (chosen >= 0))[..., None]).sum(1)
    return error(layer.forward_modular(x, shares, chosen), expected)


def _in_a_model(engine, folder):
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(engine.start(folder).llm_engine.vllm_config):
        with pytest.raises(ValueError, match="same quantization scheme"):  # vLLM's own
            _layer("model.layers.0.experts", "swiglustep", ("gate_proj", "down_proj", "up_proj"))
        return [_error(index) for index in range(len(CASES))], engine.lines


def test_every_activation_with_biases_and_two_formats(checkpoint):
    errors, lines = in_a_process(_in_a_model, checkpoint("saved nvfp4"))
    assert max(errors) < 2.0**-7, errors  # up to five roundings to bfloat16
    assert len(lines) == 1
    assert "to vLLM's own method: we have no activation swiglustep" in lines[0]
