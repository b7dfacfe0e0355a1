"""The configuration classes beside torchao's, and swapping a model's layers."""

import copy
import dataclasses
import enum
import io

import pytest
import torch
import torchao.float8.config as theirs
from torch import nn

from gemm_amax import float8
from gemm_amax.float8 import (
    CastConfig,
    Float8Linear,
    Float8LinearConfig,
    ScalingGranularity,
    ScalingType,
    convert_to_float8_training,
)
from tests.support.calls import python

GATHER = Float8LinearConfig(enable_fsdp_float8_all_gather=True)


def described(value):
    if dataclasses.is_dataclass(value):
        return [(field.name, described(getattr(value, field.name))) for field in dataclasses.fields(value)]
    return (value.name, value.value) if isinstance(value, enum.Enum) else value


@pytest.mark.parametrize("name", ["CastConfig", "Float8GemmConfig", "Float8LinearConfig"])
def test_fields_and_defaults_are_torchaos(name):
    assert described(getattr(float8, name)()) == described(getattr(theirs, name)())


@pytest.mark.parametrize("recipe", theirs.Float8LinearRecipeName, ids=lambda recipe: recipe.value)
def test_recipes_are_torchaos(recipe):
    ours = Float8LinearConfig.from_recipe_name(recipe.value)
    assert described(ours) == described(theirs.Float8LinearConfig.from_recipe_name(recipe))
    assert ours == Float8LinearConfig.from_recipe_name(float8.Float8LinearRecipeName[recipe.name])


@pytest.mark.parametrize(("architecture", "suffixes"), [("gfx942", ("fnuz", "fnuz")), ("gfx950", ("fn", ""))])
def test_default_types_follow_the_machine(architecture, suffixes, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: type("", (), {"gcnArchName": architecture})
    )
    config = Float8LinearConfig()
    assert config.cast_config_weight.target_dtype == getattr(torch, f"float8_e4m3{suffixes[0]}")
    assert config.cast_config_grad_output.target_dtype == getattr(torch, f"float8_e5m2{suffixes[1]}")


REFUSED_BY_BOTH = {
    "scaling_type": lambda m: m.CastConfig(m.ScalingType.DISABLED, m.ScalingGranularity.AXISWISE),
    "target_dtype": lambda m: m.CastConfig(target_dtype=torch.int8),
    "recipe_name": lambda m: m.Float8LinearConfig.from_recipe_name("columnwise"),
    "the product for grad_weight": lambda m: m.Float8LinearConfig(
        cast_config_input_for_grad_weight=m.CastConfig(m.ScalingType.DISABLED)
    ),
    "cast_config_weight_for_grad_input": lambda m: m.Float8LinearConfig(
        cast_config_weight_for_grad_input=m.CastConfig(target_dtype=torch.float8_e5m2)
    ),
    "enable_fsdp_float8_all_gather": lambda m: dataclasses.replace(
        m.Float8LinearConfig.from_recipe_name("rowwise"), enable_fsdp_float8_all_gather=True
    ),
}


@pytest.mark.parametrize("cause", REFUSED_BY_BOTH)
def test_torchaos_refusals(cause):
    with pytest.raises(AssertionError):
        REFUSED_BY_BOTH[cause](theirs)
    with pytest.raises(ValueError, match=f"^{cause}: expected"):
        REFUSED_BY_BOTH[cause](float8)


BLOCKS = CastConfig(scaling_granularity=ScalingGranularity.BLOCKWISE)
ROWS = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)
REFUSED = {
    "scaling_granularity": lambda: CastConfig(scaling_granularity="axiswise"),
    "target_dtype": lambda: dataclasses.replace(BLOCKS, target_dtype=torch.float8_e4m3fnuz),
    "cast_config_input": lambda: Float8LinearConfig(cast_config_input=None),
    "gemm_config_output": lambda: Float8LinearConfig(gemm_config_output=True),
    "the product for output": lambda: Float8LinearConfig(cast_config_input=BLOCKS),
    "enable_fsdp_float8_all_gather": lambda: dataclasses.replace(
        GATHER, cast_config_weight_for_grad_input=ROWS
    ),
    "config": lambda: convert_to_float8_training(nn.Linear(4, 4), config="rowwise"),
    "module": lambda: convert_to_float8_training([nn.Linear(4, 4)]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_further_refusals(cause):
    with pytest.raises(ValueError, match=f"^{cause}: expected"):
        REFUSED[cause]()


def test_e5m2_by_e5m2_is_refused_on_tensor_cores():
    e5m2 = CastConfig(target_dtype=torch.float8_e5m2)
    layer = Float8Linear(16, 16, device="meta", config=Float8LinearConfig(e5m2, cast_config_weight=e5m2))
    with pytest.raises(ValueError, match="e5m2 by e5m2"):
        layer(torch.ones(16, 16, device="meta"))


def test_one_cast_config_serves_tensors_of_different_default_types():
    config = Float8LinearConfig(cast_config_input=ROWS, cast_config_grad_output=ROWS)
    dtypes = [each.target_dtype for each in (ROWS, config.cast_config_input, config.cast_config_grad_output)]
    assert dtypes == [None, torch.float8_e4m3fn, torch.float8_e5m2]


def test_the_field_without_effect_says_so():
    with pytest.warns(FutureWarning, match="has no effect"):
        Float8LinearConfig(force_recompute_fp8_weight_in_bwd=True)


def test_with_every_cast_disabled_it_is_a_linear():
    uncast = CastConfig(ScalingType.DISABLED)
    linear, x = nn.Linear(8, 4), torch.randn(3, 8)
    layer = Float8Linear.from_float(linear, Float8LinearConfig(uncast, None, uncast, None, uncast))
    torch.testing.assert_close(layer(x), linear(x))


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_conversion_swaps_the_chosen_layers_and_shares_their_parameters():
    twice = nn.Linear(8, 8)
    inner = nn.Sequential(twice, nn.Linear(8, 8))
    model = nn.Sequential(twice, inner, Doubling(8, 8), nn.MultiheadAttention(8, 2)).eval()
    parameters = dict(model.named_parameters())
    with pytest.warns(UserWarning, match="leaves 3 layer"):
        assert convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "1.1") is model
    modules = model.named_modules(remove_duplicate=False)
    assert [name for name, each in modules if isinstance(each, Float8Linear)] == ["0", "1.0"]
    assert model[0] is inner[0]
    assert not model[0].training
    assert all(each is parameters[name] for name, each in model.named_parameters())


def test_a_layer_that_cannot_be_converted_is_named_and_nothing_is_swapped():
    model = nn.Sequential(nn.Linear(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
    with pytest.raises(ValueError, match=r"^1: expected a Linear with"):
        convert_to_float8_training(model)
    assert type(model[0]) is nn.Linear


def test_a_tied_weight_stays_tied_under_float8_all_gather():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    convert_to_float8_training(model, config=GATHER)
    assert isinstance(model[1], Float8Linear)
    assert model[1].weight is model[0].weight


def test_a_weight_for_float8_all_gather_survives_copies_and_saves_as_a_plain_tensor():
    linear = nn.Linear(8, 8).requires_grad_(False)
    layer = copy.deepcopy(Float8Linear.from_float(linear, GATHER)).bfloat16()
    assert hasattr(layer.weight, "fsdp_pre_all_gather")
    assert not layer.weight.requires_grad
    torch.save(layer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    assert type(state["weight"]) is torch.Tensor
    torch.testing.assert_close(state, linear.bfloat16().state_dict(), rtol=0, atol=0)


def test_import_is_light():
    script = """
import sys, torch, gemm_amax.float8
print([name for name in ("torch._dynamo", "torch.distributed.tensor", "torchao") if name in sys.modules])
print(torch.cuda.is_initialized())
"""
    assert python("-c", script).split() == ["[]", "False"]
