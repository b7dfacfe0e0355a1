"""Both layers with "fp8_block" weights, and their stored form."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gemm_amax import Gated, quantize
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear, load_quantized
from tests.support.activations import activated
from tests.support.cases import BOUND
from tests.support.fp8_block import FORMAT, operand, values
from tests.support.models import error
from tests.support.quantized import FAST_BOUND, label, normal

# Never write this file again: it stands for those that users have saved.
SAVED = Path(__file__).parents[1] / "data" / "saved_fp8_block_v1.safetensors"
OPTIONS = [{}, {"activations": FORMAT}, {"activations": FORMAT, "precision": "fast"}]


def as_multiplied(x, activations=None, **_):
    return values(quantize(x, activations) if activations else x.bfloat16())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("rows", [1, 13, 70, 300], ids=label)
def test_linear(device, rows, options):
    weight, bias, x = operand((200, 300), device, 128), normal(200).to(device), normal(rows, 300).to(device)
    y = BlockScaledLinear(weight, bias, **options)(x.requires_grad_())
    expected = as_multiplied(x.detach(), **options) @ values(weight).T + bias
    assert error(y, expected) < (FAST_BOUND if "precision" in options else BOUND)
    y.sum().backward()
    assert error(x.grad, values(weight).sum(0).expand_as(x)) < 2**-8


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("rows", [1, 200], ids=label)
def test_experts(device, rows, options):
    gate_up, down = operand((3, 320, 200), device, 128, interleaved=True), operand((3, 200, 160), device, 128)
    x, shares = normal(rows, 200).to(device), normal(rows, 2).abs().to(device)
    chosen = normal(rows, 3, seed=3).topk(2).indices.to(device)
    y = BlockScaledExperts(gate_up, down, **options)(x, chosen, shares)
    inner = activated(as_multiplied(x, **options) @ values(gate_up).mT, Gated()).float()
    outer = as_multiplied(inner, **options) @ values(down).mT
    expected = (outer[chosen, torch.arange(rows, device=device)[:, None]] * shares[..., None]).sum(1)
    assert error(y, expected) < (
        2**-6 if "precision" in options else 2**-9
    )  # a few values round the other way


@pytest.mark.parametrize("options", OPTIONS[::2], ids=str)
def test_compiled(device, options):
    layer = BlockScaledLinear.from_linear(nn.Linear(260, 136, device=device), FORMAT, **options)
    assert len(layer.weight.scales.unique()) == 2 * 3
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 140):
        assert torch.equal(compiled(x := normal(rows, 260).to(device)), layer(x))


def test_the_saved_state_still_loads():
    row = torch.tensor([448, -4, 3, -2, 1.5, -1, 0.5, 0]).repeat(17)[:130]
    scales = torch.tensor([[0.3, 1.7], [0.3, 1.7], [5e-4, 11.0]]).repeat_interleave(128, 1)[:, :130]
    layer = BlockScaledLinear.from_linear(nn.Linear(130, 3), FORMAT)
    layer.load_state_dict(saved := load_file(SAVED))
    for weight in (layer.weight, *load_quantized(SAVED).values()):
        assert torch.equal(weight.dequantize(), row * scales)
    assert layer.state_dict().keys() == saved.keys()
    assert all(torch.equal(tensor, saved[key]) for key, tensor in layer.state_dict().items())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1.0])
def test_a_state_with_a_bad_scale_is_refused(value):
    state = load_file(SAVED)
    state["weight_block_scales"].view(torch.float32)[2, 1] = value
    with pytest.raises((ValueError, RuntimeError), match="weight_block_scales"):
        BlockScaledLinear.from_linear(nn.Linear(130, 3), FORMAT).load_state_dict(state)
