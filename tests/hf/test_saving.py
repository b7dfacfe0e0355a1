"""What `save_pretrained` writes: every reader gets the same logits, or an exception."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from gemm_amax.nn import BlockScaledLinear, load_quantized, quantize_model
from tests.support.calls import ROOT
from tests.support.foreign import stored, tiny, write_block_fp8, write_compressed_tensors
from tests.support.models import TOKENS, assert_same_state, error, layers, logits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402
from tests.support import architectures  # noqa: E402

plain_from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
# Plain transformers rounds NVFP4 weights, and each step inside an expert, to bfloat16.
IN_BFLOAT16 = 2.0**-6


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def quantized(architecture, format, attention=None, **options):
    model = tiny(architecture)
    if attention:
        quantize_model(model, attention, filter_fn=lambda _, name: "attn" in name)
    return quantize_model(model, format, **options)


@pytest.mark.parametrize(
    ("architecture", "format", "attention"),
    [
        *(("llama", format, None) for format in ("nvfp4", "mxfp4", "mxfp8")),
        *((architecture, "mxfp4", None) for architecture in ("qwen3_moe", "mixtral", "deepseek_v3")),
        ("llama", "nvfp4", "mxfp8"),
        ("mixtral", "mxfp4", "nvfp4"),
    ],
)
def test_plain_transformers_reads_it(architecture, format, attention, tmp_path):
    model = quantized(architecture, format, attention)
    model.save_pretrained(tmp_path)
    plain, report = plain_from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert error(logits(plain), logits(model)) < IN_BFLOAT16


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_it_has_the_tensors_and_schemes_that_compressed_tensors_writes(architecture, scheme, tmp_path):
    from compressed_tensors.quantization import QuantizationConfig

    dense = tiny(architecture)
    for weight in dense.parameters():  # one largest value, as llm-compressor gives to joined projections
        if weight.dim() > 1:
            weight[..., (0, -1), 0] = 2
    write_compressed_tensors(dense, tmp_path / "theirs", scheme)
    hf.from_pretrained(tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    ours, theirs = stored(tmp_path / "ours"), stored(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        rounding = 2.0**-23 if name.endswith("global_scale") else 0  # inverted twice
        torch.testing.assert_close(ours[name].float(), expected.float(), rtol=rounding, atol=0)
        assert ours[name].dtype == expected.dtype or scheme == "FP8_DYNAMIC"
    configs = [QuantizationConfig.model_validate(config_in(tmp_path / side)) for side in ("ours", "theirs")]
    ours, theirs = (
        next(group for group in each.config_groups.values() if "Linear" in group.targets) for each in configs
    )
    assert (ours.weights, ours.format, ours.targets) == (theirs.weights, theirs.format, theirs.targets)
    if architecture == "mixtral":
        assert {"model.layers.0.block_sparse_moe.gate", "lm_head"} <= set(configs[0].ignore)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_plain_transformers_raises_on_experts_that_it_would_misread(format, tmp_path):
    quantized("qwen3_moe", format).save_pretrained(tmp_path)
    assert config_in(tmp_path)["quant_method"] == "compressed-tensors"
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        plain_from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "build",
    [
        lambda: quantized("gpt2", "nvfp4"),
        lambda: quantized("gpt_oss", "mxfp4"),
        lambda: quantized("mixtral", "mxfp8_e5m2"),
        lambda: quantize_model(tiny("llama", intermediate_size=72), "mxfp4"),
    ],
    ids=["Conv1D", "biased experts", "e5m2", "part of a block"],
)
def test_what_has_no_such_form_is_saved_in_ours(build, tmp_path):
    (model := build()).save_pretrained(tmp_path)
    assert config_in(tmp_path)["load_with"] == "gemm_amax.hf.from_pretrained"
    with pytest.raises(ValueError, match="no `quant_method`"):
        plain_from_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp"])
def test_a_model_of_which_a_part_was_quantized_does_not_come_back_random(part, tmp_path):
    model = tiny("llama")
    quantize_model(model.get_submodule(part), "nvfp4")
    model.save_pretrained(tmp_path)
    assert error(logits(plain_from_pretrained(tmp_path)), logits(model)) < IN_BFLOAT16
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(model))


def test_a_dense_model_built_from_the_same_config_is_untouched(tmp_path):
    dense = tiny("llama")
    quantize_model(type(dense)(dense.config), "nvfp4").save_pretrained(tmp_path / "quantized")
    dense.save_pretrained(tmp_path)
    assert torch.equal(logits(plain_from_pretrained(tmp_path)), logits(dense))


def test_activations_and_precision_come_back_unless_the_user_chooses(tmp_path):
    model = quantized("qwen3_moe", "mxfp4", "nvfp4", activations="mxfp8", precision="fast")
    model.save_pretrained(tmp_path)

    def options(model):
        return {name: (layer.activations, layer.precision) for name, layer in layers(model).items()}

    assert set(options(model).values()) == {(None, "exact"), ("mxfp8", "fast")}
    assert options(hf.from_pretrained(tmp_path)) == options(model)
    assert set(options(hf.from_pretrained(tmp_path, activations=None, precision="fast")).values()) == {
        (None, "fast")
    }
    base = hf.from_pretrained(tmp_path, auto_class=transformers.AutoModel)
    assert options(base) == options(model.model)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_a_skeleton_and_load_quantized_still_read_the_files(format, tmp_path):
    (model := quantized("llama", format)).save_pretrained(tmp_path)
    skeleton = quantize_model(tiny("llama").to("meta"), format)
    skeleton.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    weights = load_quantized(tmp_path)
    for name, layer in layers(model).items():
        expected = layer.weight.dequantize()
        assert torch.equal(weights[name].dequantize(), expected)
        # A state has no metadata, so NVFP4's global scale is inverted twice.
        actual = skeleton.get_submodule(name).weight.dequantize()
        torch.testing.assert_close(actual, expected, rtol=2.0**-22 if format == "nvfp4" else 0, atol=0)


@pytest.mark.parametrize("name", ["first_release", "compressed_v1", "own_v1"])
def test_saved_models_keep_opening(name):
    folder = ROOT / "tests" / "data" / "saved_models" / name
    expected = json.loads((folder / "logits.json").read_text())
    model = hf.from_pretrained(folder, dtype=torch.float32)
    assert [(each.activations, each.precision) for each in layers(model).values()][-1] == tuple(
        expected["options"]
    )
    assert error(logits(model)[0, -1], torch.tensor(expected["logits"])) < 1e-4


def test_modules_that_transformers_would_swap_and_draw_at_random_make_it_raise(tmp_path):
    with pytest.warns(UserWarning, match="Llama4TextExperts"):
        (model := quantized("llama4_text", "mxfp4")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no `quant_method`"):
        plain_from_pretrained(tmp_path)
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_model_whose_weights_were_all_expanded_is_saved_dense(architecture, tmp_path):
    write_block_fp8(tiny(architecture), tmp_path)
    with pytest.warns(UserWarning, match="are expanded"):
        model = hf.from_pretrained(tmp_path)
    assert not layers(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    for reader in (plain_from_pretrained, hf.from_pretrained):
        assert torch.equal(logits(reader(tmp_path)), logits(model))


def test_a_config_that_is_saved_again_still_describes_the_files(tmp_path):
    (model := quantized("llama", "mxfp4")).save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert error(logits(plain_from_pretrained(tmp_path)), logits(model)) < IN_BFLOAT16


@pytest.mark.parametrize("options", [{}, {"quantize_head": True}], ids=str)
def test_a_t5_whose_head_is_its_own_opens(options, tmp_path):
    """As in flan-t5, whose config declares a tie all the same."""
    dense = architectures.build("seq2seq/t5/T5ForConditionalGeneration")
    dense.lm_head.weight = torch.nn.Parameter(torch.randn_like(dense.lm_head.weight))
    dense.save_pretrained(tmp_path)
    model = quantize_model(type(dense).from_pretrained(tmp_path), "mxfp4", **options)
    assert ("lm_head" in layers(model)) == bool(options)
    model.save_pretrained(tmp_path)
    again = hf.from_pretrained(tmp_path, auto_class=type(dense))
    assert torch.equal(architectures.logits(again), architectures.logits(model))


def test_a_head_that_was_untied_by_hand_comes_back_so(tmp_path):
    model = quantized("llama", "mxfp8")
    model.config.tie_word_embeddings = True
    model.lm_head = BlockScaledLinear.from_linear(tiny("llama").lm_head, "mxfp8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no `quant_method`"):
        plain_from_pretrained(tmp_path)
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(model))


def test_names_that_a_readers_rules_would_spoil_are_left_as_in_the_model(tmp_path):
    """As in Inkling 2, the dense files call one weight by its layer's name."""
    rules = {r"^blocks\.": "model.layers.", r"\.down_proj": ".down_proj.weight"}
    tiny("llama").save_pretrained(tmp_path)
    renamed = {
        name.replace("model.layers", "blocks").replace("down_proj.weight", "down_proj"): tensor
        for name, tensor in stored(tmp_path).items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    model = quantize_model(plain_from_pretrained(tmp_path, key_mapping=rules), "mxfp8_e5m2")
    model.save_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path, key_mapping=rules), model)


def test_experts_whose_rule_looks_up_the_dense_weight_are_saved(tmp_path):
    dense = architectures.build("multimodal/qwen3_vl_moe/Qwen3VLMoeForConditionalGeneration")
    (model := quantize_model(dense, "mxfp4")).save_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path), model)


def test_a_model_whose_code_asks_if_it_is_quantized_comes_back_the_same(tmp_path):
    model = quantize_model(architectures.build("causal/jamba/JambaForCausalLM"), "mxfp4")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("attention", [None, "nvfp4", "mxfp4"])
@pytest.mark.parametrize("direction", ["with a head", "without"])
def test_plain_transformers_reads_it_into_another_class(direction, attention, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    quantize_model(model, "mxfp4", filter_fn=lambda _, name: "mlp" in name)
    if attention:
        quantize_model(model, attention)
    if direction == "with a head":
        model.model.save_pretrained(tmp_path)
        actual, expected = logits(plain_from_pretrained(tmp_path)), logits(model)
    else:
        model.save_pretrained(tmp_path)
        actual, expected = (
            each(TOKENS)[0] for each in (transformers.AutoModel.from_pretrained(tmp_path), model.model)
        )
    assert error(actual, expected) < IN_BFLOAT16
