"""The layers in the hands of other libraries' loaders, which go round `state_dict` and `load_state_dict`."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from gemm_amax.nn import BlockScaledLinear
from tests.nn import test_experts as test_nn_experts
from tests.nn import test_linear as test_nn_linear
from tests.support.quantized import assert_same_bits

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
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_distributed_checkpoint_loads_in_place(kind, mode, device, tmp_path):
    saved, model, call = Model(kind, device), Model(kind, device, seed=9), inputs(kind, device)
    for _ in range(3):  # so that it keeps a plan
        model(*call)
    dcp.async_save(saved.state_dict(), checkpoint_id=tmp_path, no_dist=True).result()
    with mode():
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_same_model(model, saved, call)


@pytest.mark.parametrize("order", [list, reversed])
def test_parts_may_be_written_in_any_order_over_a_weight_of_zeros(order):
    new, model = Model("linear-mxfp8"), Model("linear-mxfp8")
    model.state_dict()["layer.weight_elements"].zero_()
    state = model.state_dict()
    for key, tensor in order(new.state_dict().items()):
        state[key].copy_(tensor)
    assert_same_model(model, new, inputs("linear-mxfp8"))


WRITES = {
    "copy_": lambda own, new: own.copy_(new),
    "data": lambda own, new: own.data.copy_(new),
    "index": lambda own, new: own.__setitem__(..., new),
    "views": lambda own, new: [
        a.copy_(b) for a, b in zip(own.view(-1).chunk(2), new.view(-1).chunk(2), strict=True)
    ],
    "foreach": lambda own, new: torch._foreach_copy_([own], [new]),
}


@every_layer
@pytest.mark.parametrize("write", WRITES)
def test_writing_into_a_state_dict_changes_the_layer(kind, write, device):
    new, model = Model(kind, device, seed=9), Model(kind, device)
    state = model.state_dict()
    for key, tensor in new.state_dict().items():
        WRITES[write](state[key], tensor)
    assert_same_model(model, new, inputs(kind, device))


@every_layer
def test_a_state_keeps_its_weights_when_the_layer_loads_others(kind):
    model, state = (model := Model(kind)), model.state_dict()
    biases = {key: tensor.clone() for key, tensor in state.items() if "bias" in key}
    model.load_state_dict(Model(kind, seed=9).state_dict())
    model.load_state_dict(state | biases)
    assert_same_model(model, Model(kind), inputs(kind))


def test_copies_of_a_state_are_plain_tensors_that_change_nothing():
    model = Model("linear-nvfp4")
    torch.save(state := model.state_dict(), file := io.BytesIO())
    assert b"gemm_amax" not in file.getvalue()
    copies = (
        torch.load(io.BytesIO(file.getvalue())),
        copy.deepcopy(state),
        {k: v + 0 for k, v in state.items()},
    )
    for each in copies:
        assert_same_state(each, state)
        assert {type(tensor.zero_()) for tensor in each.values()} == {torch.Tensor}
    assert_same_model(model, Model("linear-nvfp4"), inputs("linear-nvfp4"))


def test_a_header_of_another_format_cannot_be_written_into_a_state():
    model, other = Model("linear-nvfp4"), test_nn_linear.make_scaled("mxfp4", ())
    with pytest.raises(ValueError, match=r"weight_format: expected nvfp4 .* got mxfp4"):
        model.state_dict()["layer.weight_format"].copy_(other.weight_format)


@every_layer
def test_accelerate_dispatches_a_model(kind, device):
    accelerate = pytest.importorskip("accelerate")  # in the `test` extra from Python 3.11 on
    place = 0 if device == "cuda" else device
    model = accelerate.dispatch_model(Model(kind), {"layer": place}, force_hooks=True)
    assert_same_model(model, Model(kind, device), inputs(kind, device))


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


def test_a_module_that_an_earlier_release_pickled_is_refused_with_the_way_round():
    state = Model("linear-nvfp4").layer.__getstate__()
    state["_parameters"] = {"bias": state["_parameters"]["bias"]}
    with pytest.raises(RuntimeError, match=r"an earlier gemm-amax pickled .* save its state_dict"):
        BlockScaledLinear.__new__(BlockScaledLinear).__setstate__(state)
