"""What a serving engine needs of a saved model, by the rules of vLLM 0.36. tests/vllm runs the engine."""

import json
import re

import pytest
import torch

from gemm_amax import quantize
from gemm_amax.nn import BlockScaledLinear, quantize_model
from tests.support.foreign import stored, tiny, write_compressed_tensors
from tests.support.models import assert_same_state, error, logits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

ATTENTION = "model.layers.0.self_attn"


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def group_of(name, config):
    """By its name alone, as for a module whose class is no Linear."""

    def matches(target):
        return re.match(target[3:], name) if target.startswith("re:") else target == name

    return next(
        (each for each in config["config_groups"].values() if any(map(matches, each["targets"]))), None
    )


def assert_only_we_read_it(model, folder):
    model.save_pretrained(folder)
    assert "quant_method" not in config_in(folder)
    assert_same_state(hf.from_pretrained(folder), model)


def test_joined_projections_are_saved_with_one_global_scale(tmp_path):
    quantize_model(tiny("llama"), "nvfp4").save_pretrained(tmp_path)
    scales = {name.split(".")[-2]: each.item() for name, each in stored(tmp_path).items() if "global" in name}
    assert (
        scales["q_proj"] == scales["k_proj"] == scales["v_proj"] != scales["gate_proj"] == scales["up_proj"]
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"], ids=["global scale", "scheme"])
@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("llama", f"{ATTENTION}.k_proj"),
        ("llama", "model.layers.0.mlp.up_proj"),
        ("deepseek_v3", f"{ATTENTION}.kv_a_proj_with_mqa"),
    ],
)
def test_joined_projections_that_differ_are_offered_to_no_engine(architecture, name, format, tmp_path):
    weight = tiny(architecture).get_submodule(name).weight
    model = quantize_model(tiny(architecture), "nvfp4")
    model.set_submodule(name, BlockScaledLinear(quantize(3 * weight, format)))
    assert_only_we_read_it(model, tmp_path)


def test_experts_whose_gate_and_up_differ_are_offered_to_no_engine(tmp_path):
    dense = tiny("mixtral")
    for name, weight in dense.named_parameters():
        if "attn" in name:
            weight[0, 0] = 2  # so that only the experts differ
    write_compressed_tensors(dense, tmp_path / "theirs", "NVFP4A16")
    assert_only_we_read_it(hf.from_pretrained(tmp_path / "theirs"), tmp_path / "ours")


def test_a_dense_projection_beside_fp8_ones_is_matched_by_no_class(tmp_path):
    model = quantize_model(tiny("llama"), "mxfp8", filter_fn=lambda _, name: "k_proj" not in name)
    model.save_pretrained(tmp_path)
    config = config_in(tmp_path)
    assert group_of("Linear", config) is None
    assert group_of(f"{ATTENTION}.q_proj", config)
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 2.0**-6


def test_a_quantized_head_is_named(tmp_path):
    model = quantize_model(tiny("llama"), "mxfp4")
    model.lm_head = BlockScaledLinear.from_linear(tiny("llama").lm_head, "mxfp4")
    model.save_pretrained(tmp_path)
    for name in ("lm_head", "language_model.lm_head"):
        assert group_of(name, config_in(tmp_path))["format"] == "mxfp4-pack-quantized"
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 2.0**-6


@pytest.mark.parametrize(
    ("scheme", "strategies"), [("FP8_DYNAMIC", ("channel", "token")), ("FP8", ("tensor", "tensor"))]
)
def test_fp8_experts_have_activations_that_need_no_calibration(scheme, strategies, tmp_path):
    from compressed_tensors.quantization import QuantizationScheme

    write_compressed_tensors(tiny("qwen3_moe"), tmp_path / "theirs", scheme)
    (model := hf.from_pretrained(tmp_path / "theirs")).save_pretrained(tmp_path)
    for projection in ("gate_proj", "up_proj", "down_proj"):
        group = group_of(f"model.layers.0.mlp.experts.0.{projection}", config_in(tmp_path))
        parsed = QuantizationScheme.model_validate(group)
        assert (parsed.weights.strategy, parsed.input_activations.strategy) == strategies
        assert parsed.input_activations.dynamic
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(model))
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 2.0**-6
