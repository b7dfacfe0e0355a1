"""transformers' models through quantize, generate, save and load."""

import copy

import pytest
import torch

from gemm_amax import Gated, quantize
from gemm_amax.nn import BlockScaledExperts, quantize_model
from tests.support.foreign import stored, tiny
from tests.support.models import (
    ARCHITECTURES,
    SAME_WEIGHTS,
    TOKENS,
    assert_same_state,
    dense_matrices,
    dequantized,
    error,
    layers,
    logits,
    weights,
)

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:quantize_model", "error:BlockScaledConfig")
FORMATS = ("nvfp4", "mxfp4", "mxfp8")
LOOKUPS_AND_ROUTERS = {"embed_tokens.weight", "wte.weight", "wpe.weight", "gate.weight", "router.weight"}
plain_from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantize_generate_save_and_load(architecture, format, device, tmp_path):
    dense = tiny(architecture).to(device)
    model = quantize_model(copy.deepcopy(dense), format)
    assert dense_matrices(model) - LOOKUPS_AND_ROUTERS == {"lm_head.weight"}
    assert error(logits(copy.deepcopy(model).float()), logits(dequantized(model, dense))) < SAME_WEIGHTS

    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    loaded, report = hf.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert_same_state(loaded, model)
    assert torch.equal(logits(loaded), logits(model))
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(TOKENS).to(device)}
    assert torch.equal(*(each.generate(TOKENS.to(device), **options) for each in (loaded, model)))

    loaded.save_pretrained(tmp_path / "again")
    first, second = stored(tmp_path), stored(tmp_path / "again")
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name].float(), second[name].float()) for name in first)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("head", [{}, {"quantize_head": True}])
def test_quantizing_while_loading_gives_the_same_model(architecture, head, device, tmp_path):
    tiny(architecture).save_pretrained(tmp_path)
    options = {"activations": "nvfp4", "precision": "fast", "rounding": "mse"} | head
    config = hf.BlockScaledConfig("nvfp4", **options)
    model, report = plain_from_pretrained(
        tmp_path, quantization_config=config, device_map=device, output_loading_info=True
    )
    expected = quantize_model(plain_from_pretrained(tmp_path).to(device), "nvfp4", **options)
    assert not any(report.values())
    assert_same_state(model, expected)
    assert torch.equal(logits(model), logits(expected))
    assert {(each.activations, each.precision) for each in layers(model).values()} == {("nvfp4", "fast")}


def test_the_head_stays_dense_by_default_and_named_modules_on_request(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)

    def left(**options):
        config = hf.BlockScaledConfig("mxfp4", **options)
        return (
            dense_matrices(plain_from_pretrained(tmp_path, quantization_config=config)) - LOOKUPS_AND_ROUTERS
        )

    assert left() == {"lm_head.weight"}
    assert left(quantize_head=True) == set()
    assert left(modules_to_not_convert=["o_proj", r"model\.layers\.\d+\.mlp"]) == {
        *("lm_head.weight", "o_proj.weight", "experts.gate_up_proj", "experts.down_proj")
    }


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_tied_head_stays_tied(architecture, tmp_path):
    tiny(architecture, tie_word_embeddings=True).save_pretrained(tmp_path / "dense")
    config = hf.BlockScaledConfig("nvfp4", quantize_head=True)
    model = plain_from_pretrained(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path)
    assert all(each.lm_head.weight is each.get_input_embeddings().weight for each in (model, loaded))
    assert torch.equal(logits(loaded), logits(model))


SMALL = {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("architecture", "settings", "activation"),
    [
        ("gpt_oss", {}, Gated("silu", alpha=1.702, limit=7.0, up_offset=1.0)),
        ("qwen3_moe", {"hidden_act": "gelu"}, Gated("gelu")),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, Gated("gelu_tanh")),
        ("qwen3_moe", {"hidden_act": "mish"}, None),
        ("qwen3_moe", {"hidden_act": "prelu"}, None),
        ("granitemoe", {"num_local_experts": 4}, Gated()),
        ("aria_text", {"moe_num_experts": 4}, Gated()),  # transposed
        (
            "nemotron_h",
            SMALL | {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 64},
            "relu2",
        ),
        (
            "jamba",
            SMALL | {"expert_layer_offset": 0, "use_mamba_kernels": False},
            Gated(),
        ),  # reads dt_proj.weight
    ],
)
def test_other_architectures_keep_their_own_activation(architecture, settings, activation, tmp_path):
    dense = tiny(architecture, **settings).float()
    model = quantize_model(copy.deepcopy(dense), "nvfp4")
    (experts,) = (each for each in model.modules() if isinstance(each, BlockScaledExperts))
    assert experts.activation == activation
    assert error(logits(model), logits(dequantized(model, dense))) < SAME_WEIGHTS
    model.save_pretrained(tmp_path)
    assert_same_state(loaded := hf.from_pretrained(tmp_path), model)
    assert error(logits(loaded), logits(model)) < SAME_WEIGHTS  # Jamba has another path for a loaded model


def test_a_gate_and_a_norm_of_the_models_own_are_kept():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    class Unusual(Qwen3MoeExperts):
        def _apply_gate(self, gate_up):
            gate, up = gate_up.chunk(2, -1)
            return self.act_fn(gate).clamp(max=0.2) * up

        def _apply_post_expert_norm(self, values, experts):
            return self.norm(values) * (1 + experts[:, None])

    dense = tiny("qwen3_moe").float()
    dense.set_experts_implementation("batched_mm")
    experts = dense.model.layers[0].mlp.experts
    experts.__class__, experts.has_post_expert_norm, experts.norm = Unusual, True, torch.nn.RMSNorm(128)
    model = quantize_model(copy.deepcopy(dense), "mxfp8")
    assert error(logits(model), logits(dequantized(model, dense))) < SAME_WEIGHTS
    assert dense.state_dict().keys() & model.state_dict().keys() >= {"model.layers.0.mlp.experts.norm.weight"}


def test_experts_outside_the_interface_are_a_warning_with_their_size():
    with pytest.warns(UserWarning, match=r"feed_forward\.experts \(Llama4TextExperts .* 294,912 parameters"):
        quantize_model(tiny("llama4_text"), "mxfp4", filter_fn=lambda _, name: "router" not in name)


def test_an_error_of_the_filter_reaches_the_caller_and_changes_nothing():
    model = tiny("qwen3_moe")
    with pytest.raises(AttributeError, match="in_features"):
        quantize_model(model, "mxfp4", filter_fn=lambda layer, _: layer.in_features > 8)
    assert not layers(model)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_moe"])
def test_compiled_decoding_with_a_static_cache(architecture, device):
    model = quantize_model(tiny(architecture).to(device), "nvfp4")
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    prompt = TOKENS[:1].to(device)
    expected = model.generate(prompt, disable_compile=True, **options)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(model.generate(prompt, disable_compile=True, **options), expected)


def test_a_checkpoint_whose_tensors_the_model_splits(tmp_path):
    """Fused q, k and v, as some vision models store them."""
    from safetensors.torch import save_file
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Split, WeightConverter

    class Fused(transformers.LlamaForCausalLM):
        pass

    targets = [f"self_attn.{each}_proj" for each in "qkv"]
    register_checkpoint_conversion_mapping(
        "Fused", [WeightConverter("self_attn.qkv", targets, [Split(0)])], overwrite=True
    )
    dense = tiny("llama", num_key_value_heads=1, attention_bias=True)
    dense.__class__ = Fused
    dense.save_pretrained(tmp_path / "dense")
    tensors = stored(tmp_path / "dense")
    fused = quantize(tensors.pop("model.layers.0.self_attn.qkv.weight"), "mxfp8")
    tensors |= {
        "model.layers.0.self_attn.qkv.weight": fused.data,
        "model.layers.0.self_attn.qkv.weight_scale": fused.scales,
    }
    dense.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")

    expected = quantize_model(dense, "mxfp8", filter_fn=lambda _, name: name.endswith(tuple(targets)))
    assert_same_state(model := hf.from_pretrained(tmp_path, auto_class=Fused), expected)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(hf.from_pretrained(tmp_path / "again", auto_class=Fused), expected)
    config = hf.BlockScaledConfig("mxfp8", modules_to_not_convert=["lm_head", "q_proj"])
    partly = Fused.from_pretrained(tmp_path / "dense", quantization_config=config)
    assert dense_matrices(partly) - LOOKUPS_AND_ROUTERS == {"lm_head.weight", "q_proj.weight"}
    assert torch.equal(
        partly.model.layers[0].self_attn.q_proj.weight,
        stored(tmp_path / "dense")["model.layers.0.self_attn.qkv.weight"][:128],
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("quantize_head", [False, True])
def test_adding_tokens_keeps_the_logits_of_the_others(format, quantize_head):
    model = quantize_model(tiny("llama").float(), format, quantize_head=quantize_head)
    before = logits(model)
    model.resize_token_embeddings(72)
    assert error(logits(model)[..., :64], before) < SAME_WEIGHTS


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_weights_count_as_frozen_parameters_with_the_bytes_that_they_take(architecture):
    dense = tiny(architecture).requires_grad_()
    model = quantize_model(copy.deepcopy(dense), "mxfp4")
    frozen = sum(weight.numel() for weight in weights(model))
    assert model.num_parameters() == dense.num_parameters()
    assert model.num_parameters(only_trainable=True) == dense.num_parameters() - frozen
    saved = dense.get_memory_footprint() - model.get_memory_footprint()
    assert saved == pytest.approx(frozen * (16 - 4.25) / 8, rel=0.01)
