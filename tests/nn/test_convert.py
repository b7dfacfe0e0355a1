"""Which layers `quantize_model` swaps, and that the model works afterwards."""

import copy
import io
import sys

import pytest
import torch
from torch import nn

from gemm_amax import quantize
from gemm_amax.float8 import Float8LinearConfig, convert_to_float8_training
from gemm_amax.nn import BlockScaledLinear, quantize_model
from tests.support.quantized import assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("error:quantize_model")


def swapped(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, BlockScaledLinear)]


def stack(count=2):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))


def test_nested_layers_are_swapped_in_place(device):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.ModuleDict({"inner": stack()})).to(device).eval()
    first = model[0]
    assert quantize_model(model, "mxfp8", activations="mxfp8_e5m2") is model
    assert swapped(model) == ["0", "2.inner.0", "2.inner.1"]
    assert_same_bits(model[0].weight, quantize(first.weight, "mxfp8"))
    assert model[0].bias is first.bias
    assert (model[0].activations, model[0].training) == ("mxfp8_e5m2", False)


def test_a_root_linear_is_returned_swapped():
    assert swapped(quantize_model(nn.Linear(32, 8), "mxfp4")) == [""]


def test_the_filter_gets_each_layer_and_its_name():
    model = stack(3)
    last = model[2]
    quantize_model(model, "mxfp4", filter_fn=lambda layer, name: name != "0" and layer is not last)
    assert swapped(model) == ["1"]


def test_a_shared_layer_stays_shared():
    layer = nn.Linear(32, 32)
    model = quantize_model(nn.Sequential(layer, nn.Sequential(layer), layer), "mxfp4")
    assert swapped(model) == ["0", "1.0", "2"]
    assert model[0] is model[1][0] is model[2]


@pytest.mark.parametrize(
    ("where", "tie"), [("cpu", lambda p: p), ("meta", lambda p: p), ("cpu", nn.Parameter)]
)
def test_tied_weights_are_left_alone(where, tie):
    model = nn.Sequential(nn.Embedding(32, 32), *stack(4)).to(where)
    model[4].weight, model[3].weight = tie(model[0].weight), tie(model[2].weight)
    assert swapped(quantize_model(model, "nvfp4")) == ["1"]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.Linear(32, 32)
    layer.register_forward_hook(lambda module, inputs, output: -output)
    return layer


@pytest.mark.parametrize(
    ("special", "reason"),
    [
        (lambda: Doubling(32, 32), "Doubling is a subclass"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), "is a subclass"),
        (hooked, "it has hooks"),
        (lambda: nn.MultiheadAttention(32, 2), "MultiheadAttention reads its weight"),
    ],
)
def test_layers_that_would_lose_behaviour_are_left_with_a_warning(special, reason):
    with pytest.warns(UserWarning, match=reason):
        assert swapped(quantize_model(nn.Sequential(special(), nn.Linear(32, 32)), "mxfp4")) == ["1"]


def test_finding_nothing_is_a_warning():
    with pytest.warns(UserWarning, match=r"no nn\.Linear"):
        quantize_model(nn.Conv1d(2, 2, 1), "mxfp4")


@torch.no_grad()
def test_torch_encoders_run_the_quantized_layers(device):
    torch.manual_seed(0)
    dense = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).to(device).eval()
    )
    model = quantize_model(copy.deepcopy(dense), "mxfp4", filter_fn=lambda _, name: "linear" in name)
    assert len(swapped(model)) == 4
    for name in swapped(model):
        dense.get_submodule(name).weight.copy_(model.get_submodule(name).weight.dequantize())
    x, padding = normal(2, 5, 32).to(device), torch.arange(10, device=device).view(2, 5) > 7
    actual, expected = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, dense))
    assert (actual - expected).norm() <= 2**-8 * expected.norm()  # the layers' inputs become bfloat16


def test_mxfp4_weights_take_mxfp8_activations():
    model = quantize_model(stack(), "mxfp4", activations="mxfp8")
    assert (model[0].format, model[0].activations) == ("mxfp4", "mxfp8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4"}, "format: expected one of"),
        ({"format": "mxfp8", "activations": "mxfp4"}, "activations, for mxfp8 weights"),
        ({"format": "mxfp4", "filter_fn": ["0"]}, "filter_fn: expected a function"),
        ({"format": "mxfp4"}, r"1\.weight: expected dtype"),
    ],
)
def test_a_refusal_leaves_the_model_unchanged(options, message):
    model = stack()
    model[1].double()
    with pytest.raises(ValueError, match=message):
        quantize_model(model, **options)
    assert swapped(model) == []


def test_progress_shows_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    quantize_model(stack(3), "mxfp4")
    assert "3/3" in terminal.getvalue()


def test_precision_and_rounding_reach_the_layers():
    dense = stack()
    model = quantize_model(copy.deepcopy(dense), "nvfp4", precision="fast", rounding="mse")
    assert model[0].precision == "fast"
    assert_same_bits(model[0].weight, quantize(dense[0].weight, "nvfp4", rounding="mse"))


def test_a_second_call_converts_only_what_the_first_left():
    model = quantize_model(stack(), "mxfp4", filter_fn=lambda _, name: name == "0")
    assert [layer.format for layer in quantize_model(model, "mxfp8")] == ["mxfp4", "mxfp8"]


@pytest.mark.parametrize("gathers_in_float8", [False, True])
def test_layers_that_were_trained_in_float8_are_converted(gathers_in_float8):
    dense, config = stack(), Float8LinearConfig(enable_fsdp_float8_all_gather=gathers_in_float8)
    model = quantize_model(convert_to_float8_training(copy.deepcopy(dense), config=config), "mxfp8")
    assert swapped(model) == ["0", "1"]
    assert_same_bits(model[1].weight, quantize(dense[1].weight, "mxfp8"))
    assert swapped(convert_to_float8_training(model)) == ["0", "1"]
