"""What both ways to quantize a model leave dense, and which weights share a global scale."""

import pytest
import torch
from torch import nn

from gemm_amax import quantize
from gemm_amax.nn import BlockScaledLinear, quantize_model
from tests.support.foreign import tiny
from tests.support.models import assert_same_state, layers
from tests.support.quantized import assert_same_bits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

SMALL = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
T5 = {"vocab_size": 64, "num_layers": 1, "num_heads": 2, "d_model": 64, "d_ff": 96, "d_kv": 32}


def build(name, **settings):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**settings)).eval()


def by_both_entries(dense, folder, dtype=torch.bfloat16, **options):
    dense.save_pretrained(folder)
    config = hf.BlockScaledConfig("nvfp4", **options)
    loaded = type(dense).from_pretrained(folder, quantization_config=config, dtype=dtype)
    model = quantize_model(type(dense).from_pretrained(folder, dtype=dtype), "nvfp4", **options)
    assert_same_state(loaded, model)
    return model


def dense_layers(model):
    return {name for name, module in model.named_modules() if type(module) is nn.Linear}


@pytest.mark.parametrize(
    ("name", "settings", "heads"),
    [
        ("LlamaForCausalLM", SMALL, {"lm_head"}),
        ("LlamaForSequenceClassification", SMALL, {"score"}),
        ("LlamaForQuestionAnswering", SMALL, {"qa_outputs"}),
        ("RobertaForSequenceClassification", SMALL, {"classifier.dense", "classifier.out_proj"}),
        ("T5ForSequenceClassification", T5, {"classification_head.dense", "classification_head.out_proj"}),
        ("LlamaModel", SMALL, set()),
    ],
)
def test_heads_stay_dense_unless_asked(name, settings, heads, tmp_path):
    assert dense_layers(by_both_entries(build(name, **settings), tmp_path)) == heads
    assert not dense_layers(by_both_entries(build(name, **settings), tmp_path, quantize_head=True))


def test_what_transformers_keeps_in_float32_stays_in_both_entries(tmp_path):
    model = by_both_entries(build("T5EncoderModel", **T5), tmp_path, torch.float16)
    assert {name.rpartition(".")[2] for name in dense_layers(model)} == {"wo"}


@pytest.mark.parametrize(
    ("dense", "sets"),
    [
        (lambda: tiny("llama"), [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]),
        (lambda: tiny("deepseek_v3"), [("q_a_proj", "kv_a_proj_with_mqa"), ("gate_proj", "up_proj")]),
        (lambda: build("BertModel", **SMALL), [("query", "key", "value")]),
        (
            lambda: build("T5EncoderModel", feed_forward_proj="gated-gelu", **T5),
            [("q", "k", "v"), ("wi_0", "wi_1")],
        ),
    ],
    ids=["llama", "deepseek", "bert", "t5"],
)
def test_projections_that_engines_join_share_one_global_scale(dense, sets, tmp_path):
    dense = dense().bfloat16()
    model = by_both_entries(dense, tmp_path)
    for children in sets:
        parents = [name.rpartition(".")[0] for name in layers(model) if name.endswith(f".{children[0]}")]
        assert parents
        for names in ([f"{parent}.{child}" for child in children] for parent in parents):
            joined = quantize(torch.cat([dense.get_submodule(name).weight for name in names]), "nvfp4")
            ours = torch.cat([model.get_submodule(name).weight.dequantize() for name in names])
            assert torch.equal(ours, joined.dequantize())


def test_a_weight_far_smaller_than_its_siblings_keeps_its_precision():
    dense = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("a", "b", "tiny")})
    weight = dense["tiny"].weight.detach().mul_(1e-6)
    model = quantize_model(dense, "nvfp4")
    assert model["a"].weight.global_scale == model["b"].weight.global_scale
    assert_same_bits(model["tiny"].weight, quantize(weight, "nvfp4"))


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("name", ["self_attn.k_proj.weight", "mlp.experts.down_proj"])
def test_a_value_that_is_not_finite_is_refused_with_its_weights_name(name, format, value, tmp_path):
    dense = tiny("qwen3_moe")
    dense.get_parameter(f"model.layers.0.{name}").view(-1)[-3] = value
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"^model.layers.0.{name}: expected finite values"):
        quantize_model(dense, format)
    assert not layers(dense)
    with pytest.raises(ValueError, match=f"^model.layers.0.{name}: expected finite values"):
        type(dense).from_pretrained(tmp_path, quantization_config=hf.BlockScaledConfig(format))


def test_from_linear_refuses_it_too():
    linear = nn.Linear(32, 8).requires_grad_(False)
    linear.weight[1, 2] = torch.inf
    with pytest.raises(ValueError, match=r"^linear\.weight: expected finite values, got inf"):
        BlockScaledLinear.from_linear(linear, "nvfp4")
