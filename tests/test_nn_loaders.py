"""The layers in the hands of other libraries' loaders, which go round `state_dict` and `load_state_dict`."""

import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from gemm_amax.nn import BlockScaledLinear
from tests import test_nn_experts, test_nn_linear
from tests.quantized import ALL_FORMATS, assert_same_bits

# Written by the first release. Never write it again: it stands for the modules that users have pickled.
PICKLED = Path(__file__).with_name("saved_modules_v1.pt")
# Each K needs padding, so the elements in memory differ from the stored ones, as the scales always do.
LAYERS = {
    "linear-nvfp4": lambda **named: test_nn_linear.make("nvfp4", **named),
    "linear-mxfp8": lambda **named: test_nn_linear.make("mxfp8", **named),
    "linear-row-scales": lambda **named: test_nn_linear.make_scaled("mxfp4", (test_nn_linear.N, 1), **named),
    "experts-nvfp4": lambda **named: test_nn_experts.make("nvfp4", **named),
    "experts-mxfp4": lambda **named: test_nn_experts.make("mxfp4", **named),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


class Model(nn.Module):
    """So that the layer's keys have a prefix."""

    def __init__(self, kind, device="cpu", seed=0):
        super().__init__()
        self.layer = LAYERS[kind](device=device, seed=seed)

    def forward(self, *inputs):
        return self.layer(*inputs)


def inputs(kind, device="cpu", tokens=5, seed=0):
    if kind.startswith("experts"):
        return test_nn_experts.routed(device, tokens, seed=seed)
    return (test_nn_linear.tokens(device, tokens, test_nn_linear.K, dtype=torch.float32, seed=seed),)


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    assert_same_bits(tuple(state[key] for key in expected), tuple(expected.values()))


def assert_same_model(model, expected, call):
    assert_same_bits(model(*call), expected(*call))
    assert_same_state(model.state_dict(), expected.state_dict())


@every_layer
@pytest.mark.parametrize("full", [False, True])
def test_get_and_set_model_state_dict(kind, full, device):
    saved, model = Model(kind, device), Model(kind, device, seed=9)
    options = StateDictOptions(full_state_dict=full, cpu_offload=full)
    state = get_model_state_dict(saved, options=options)
    assert_same_state(state, saved.state_dict())
    assert set_model_state_dict(model, state, options=options) == ([], [])
    assert_same_model(model, saved, inputs(kind, device))


@every_layer
def test_round_trip_through_a_distributed_checkpoint(kind, device, tmp_path):
    saved, model, call = Model(kind, device), Model(kind, device, seed=9), inputs(kind, device)
    model(*call)
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(model), checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    assert_same_model(model, saved, call)


@every_layer
def test_writing_into_a_state_dict_leaves_the_old_weight_whole(kind, device):
    """Biases are parameters, so they do change. New elements under old scales would be neither weight."""
    new, model, expected = Model(kind, device, seed=9), Model(kind, device), Model(kind, device)
    state = model.state_dict()
    for key, tensor in new.state_dict().items():
        state[key].copy_(tensor)
    expected.load_state_dict(dict(new.named_parameters()), strict=False)
    assert_same_model(model, expected, inputs(kind, device))
    model.load_state_dict(state)
    assert_same_model(model, new, inputs(kind, device))


def dispatched(kind, folder, place, start="meta", **options):
    save_file(Model(kind).state_dict(), file := folder / "model.safetensors")
    model = Model(kind, start, seed=9)
    accelerate = pytest.importorskip("accelerate")  # in the `test` extra from Python 3.11 on
    return accelerate.load_checkpoint_and_dispatch(model, str(file), device_map={"layer": place}, **options)


@every_layer
@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_accelerate_loads_a_checkpoint(kind, start, device, tmp_path):
    model = dispatched(kind, tmp_path, 0 if device == "cuda" else device, start)
    assert_same_model(model, Model(kind, device), inputs(kind, device))


@every_layer
@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_offloads_to_disk(kind, offload_buffers, tmp_path):
    options = {"offload_folder": tmp_path / "offloaded", "offload_buffers": offload_buffers}
    model, expected = dispatched(kind, tmp_path, "disk", force_hooks=True, **options), Model(kind)
    for seed in (0, 1):
        assert_same_bits(model(*inputs(kind, seed=seed)), expected(*inputs(kind, seed=seed)))
        assert all(each.is_meta for each in model.parameters())
        assert {each.is_meta for each in model.buffers()} == {offload_buffers}


@every_layer
@pytest.mark.parametrize(("strict", "dynamic"), [(False, False), (False, True), (True, True)])
def test_an_exported_layer_is_right_and_can_be_saved(kind, strict, dynamic, device):
    model, call = Model(kind, device), inputs(kind, device)
    shapes = (({0: torch.export.Dim("tokens", max=4096)},) * len(call),) if dynamic else None
    program = torch.export.export(model, call, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    call = inputs(kind, device, tokens=11 if dynamic else 5, seed=1)
    for each in (program, torch.export.load(io.BytesIO(file.getvalue()))):
        assert_same_bits(each.module()(*call), Model(kind, device)(*call))
    assert_same_model(model, Model(kind, device), call)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_module_pickled_by_the_first_release_still_runs(format, device):
    """Each layer holds these values, which all four formats can."""
    row = torch.tensor([6, -4, 3, -2, 1.5, -1, 0.5, 0], device=device).repeat(5)[:39]
    values = torch.stack([row, -row / 4, 2 * row])
    with torch.serialization.safe_globals([nn.ModuleDict, BlockScaledLinear]):
        layer = torch.load(PICKLED)[format].to(device)
    assert torch.equal(layer.weight.dequantize(), values)
    assert (layer.activations, layer.precision) == (
        ("mxfp8", "fast") if format == "mxfp8" else (None, "exact")
    )

    x = torch.eye(39, device=device, requires_grad=True)
    bias = 0 if format == "mxfp8_e5m2" else torch.tensor([1.0, 2, 3], device=device)
    (y := layer(x)).sum().backward()
    torch.testing.assert_close(y, values.T + bias)
    assert torch.equal(x.grad, values.sum(0).expand(39, 39))
    assert_same_state(layer.state_dict(), BlockScaledLinear(layer.weight, layer.bias).state_dict())
