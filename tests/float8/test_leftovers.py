"""Converting a model says, once, which weights stay in high precision."""

import warnings

import pytest
import torch
from torch import nn

from gemm_amax._api.leftovers import warn_of_leftovers
from gemm_amax.float8 import Float8Linear, convert_to_float8_training
from tests.float8.test_config import Doubling

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "gpt_oss": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32},
    "phimoe": EXPERTS,  # Its router is a subclass of Linear.
    "gpt2": SIZES,
    "llama": DECODER,
    "mamba": SIZES,
}
IN_EXPERTS = 2 * 4 * 3 * 32 * 64  # layers × experts × matrices × their size


def tiny(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config)


def messages(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert_to_float8_training(model, **options)
    assert all((each.category, each.filename) == (UserWarning, __file__) for each in caught)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("kind", "listed", "count"),
    [
        (
            "gpt_oss",
            "2 layer(s) as they are: model.layers.0.mlp.experts and 1 more (GptOssExperts",
            IN_EXPERTS,
        ),
        ("qwen3_moe", "2 layer(s) as they are: model.layers.0.mlp.experts and 1 more (Qwen3Moe", IN_EXPERTS),
        (
            "phimoe",
            "2 layer(s) as they are: model.layers.0.mlp.experts and 1 more (PhimoeExperts",
            IN_EXPERTS,
        ),
        ("gpt2", "8 layer(s) as they are: transformer.h.0.attn.c_attn and 7 more (Conv1D", 2 * 12 * 64 * 64),
    ],
    ids=["gpt_oss", "qwen3_moe", "phimoe", "gpt2"],
)
def test_one_warning_says_what_stays_and_how_large_it_is(kind, listed, count):
    model = tiny(kind)
    (message,) = messages(model)
    assert listed in message
    share = count / model.num_parameters()
    assert f"{count:,} parameters ({share:.1%} of the model, {count * 4 / 1000:.1f} kB)" in message
    assert isinstance(model.lm_head, Float8Linear)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_a_model_whose_products_are_all_converted_is_silent_also_the_second_time(kind):
    model = tiny(kind)
    assert messages(model) == messages(model) == []


def test_what_the_filter_rejects_is_not_reported():
    assert messages(tiny("gpt_oss"), module_filter_fn=lambda _, name: "mlp" not in name) == []
    (message,) = messages(tiny("gpt2"), module_filter_fn=lambda _, name: "attn" in name)
    assert "leaves 4 layer(s)" in message


def test_a_filter_for_linear_layers_alone_still_works():
    model = tiny("qwen3_moe")
    (message,) = messages(model, module_filter_fn=lambda layer, _: layer.out_features != 96)
    assert "Qwen3MoeExperts" in message
    assert type(model.lm_head) is nn.Linear


def test_subclasses_and_attention_are_reported_and_a_shared_weight_counts_once():
    with torch.device("meta"):
        model = nn.Sequential(
            Doubling(8, 8, False), Doubling(8, 8, False), nn.MultiheadAttention(8, 2, 0, False)
        )
    model[1].weight = model[0].weight
    assert messages(model.bfloat16()) == [
        "convert_to_float8_training leaves 4 layer(s) as they are: "
        "0 and 1 more (Doubling is a subclass of nn.Linear), 2 (MultiheadAttention is not an nn.Linear), "
        "2.out_proj (NonDynamicallyQuantizableLinear is a subclass of nn.Linear). "
        "320 parameters (100.0% of the model, 640 bytes) stay in high precision."
    ]


def test_torchs_other_layers_are_not_reported():
    others = nn.Embedding(8, 8), nn.LayerNorm((8, 8)), nn.Conv1d(8, 8, 3), nn.Conv2d(8, 8, 3)
    parametrized = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    assert messages(nn.Sequential(*others, parametrized, nn.LazyConv1d(8, 3), nn.Linear(8, 8))) == []


def test_a_warning_made_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), Doubling(8, 8))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="Doubling"):
            convert_to_float8_training(model)
    assert type(model[0]) is nn.Linear


def test_a_caller_can_give_the_reason():
    model = nn.Sequential(nn.Linear(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))
    with pytest.warns(UserWarning, match=r"^f leaves 1 layer\(s\) as they are: 1 \(why\)\. 64 parameters"):
        assert warn_of_leftovers(model, "f", [model[0]], reasons={model[1]: "why"})
    assert not warn_of_leftovers(model, "f", list(model))
