"""FP8 with a float32 scale for each 128×128: it keeps its bits from a checkpoint, and back into one."""

import json

import pytest
import torch

from gemm_amax import quantize
from gemm_amax.nn import BlockScaledLinear, quantize_model
from tests.support import foreign
from tests.support.foreign import dense_model, stored, tiny
from tests.support.fp8_block import FORMAT
from tests.support.models import (
    SAME_WEIGHTS,
    assert_same_state,
    dense_matrices,
    error,
    layers,
    logits,
    weights,
)

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings(r"error:\d+ quantized weight")
SQUARE = (128, 128)
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 128, "head_dim": 128}
SIZES = {
    "qwen3": {},
    "qwen3_moe": {"moe_intermediate_size": 256},
    "deepseek_v3": {"moe_intermediate_size": 128, "qk_nope_head_dim": 64, **_LATENT},
}


def build(architecture, **sizes):
    model = tiny(architecture, **{"hidden_size": 256, "intermediate_size": 384} | SIZES[architecture] | sizes)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # as DeepSeek stores it, and every transformers loads it
            buffer.data = buffer.float()
    return model


def method_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"].get("quant_method")


def expanded_by_transformers(folder):
    """Without a GPU it does so by itself."""
    config = transformers.FineGrainedFP8Config(dequantize=True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(actual[name].float(), tensor.float()), name


@pytest.mark.parametrize("write", [foreign.write_block_fp8, foreign.write_transformers_fp8])
@pytest.mark.parametrize("architecture", SIZES)
def test_a_checkpoint_stays_quantized_and_is_saved_with_its_bits(architecture, write, device, tmp_path):
    expected = write(build(architecture), first := tmp_path / "first", block=SQUARE)
    model = hf.from_pretrained(first, device_map=device)
    assert {weight.format for weight in weights(model)} == {FORMAT}
    assert not {name for name in dense_matrices(model) if name.endswith(("_proj", "_proj.weight"))}
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert held <= 1.05 * (first / "model.safetensors").stat().st_size
    wide = hf.from_pretrained(first, dtype=torch.float32, device_map=device)
    assert error(logits(wide), logits(dense_model(first, expected))) < SAME_WEIGHTS

    model.save_pretrained(again := tmp_path / "again")
    assert method_in(again) == "fp8"
    assert_same_tensors(stored(again), with_a_scale_for_each_expert(stored(first)))
    assert_same_state(hf.from_pretrained(again, device_map=device), model)
    assert error(logits(expanded_by_transformers(again)), logits(wide)) < SAME_WEIGHTS


def with_a_scale_for_each_expert(tensors):
    """transformers writes the elements expert by expert, but may fuse or squeeze their scales."""
    for name in [name for name in tensors if name.endswith("_scale_inv") and tensors[name].dim() < 2]:
        tensors[name] = tensors[name].view(len(tensors[name.removesuffix("_scale_inv")]) // SQUARE[0], -1)
    for name in [name for name in tensors if name.endswith("_proj_scale_inv")]:
        experts, _, fused = name.removesuffix("_proj_scale_inv").rpartition(".")
        for expert, scales in enumerate(tensors.pop(name)):
            parts = zip(fused.split("_"), scales.chunk(len(fused.split("_"))), strict=True)
            tensors |= {f"{experts}.{expert}.{part}_proj.weight_scale_inv": each for part, each in parts}
    return tensors


def test_both_entries_make_a_checkpoint_that_transformers_reads(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "dense")
    formats = {"o_proj": None, ".*": FORMAT}
    model = hf.from_pretrained(tmp_path / "dense", quantization_config=hf.BlockScaledConfig(formats))
    assert_same_state(quantize_model(build("qwen3_moe"), formats), model)
    model.float().save_pretrained(tmp_path)
    dense = json.loads((tmp_path / "config.json").read_text())["quantization_config"][
        "modules_to_not_convert"
    ]
    assert {"lm_head", "model.layers.0.mlp.gate", "model.layers.0.self_attn.o_proj"} <= set(dense)
    assert error(logits(expanded_by_transformers(tmp_path)), logits(model)) < SAME_WEIGHTS
    skeleton = quantize_model(build("qwen3_moe").to("meta"), formats)
    skeleton.load_state_dict(model.state_dict(), assign=True)
    assert_same_state(skeleton, model)


def with_scales_by_row():
    model, dense = quantize_model(build("qwen3"), FORMAT), build("qwen3").model.layers[0].mlp.down_proj
    model.model.layers[0].mlp.down_proj = BlockScaledLinear(quantize(dense.weight, FORMAT))
    return model


@pytest.mark.parametrize(
    "make",
    [
        with_scales_by_row,
        lambda: quantize_model(build("qwen3"), {"down_proj": "nvfp4", ".*": FORMAT}),
        lambda: quantize_model(build("qwen3", intermediate_size=192), FORMAT),
        lambda: quantize_model(build("qwen3_moe", moe_intermediate_size=64), FORMAT),
    ],
    ids=["scales by row", "two formats", "two blocks of 96", "half a block of experts"],
)
def test_what_other_readers_would_get_wrong_is_saved_in_our_form(make, tmp_path):
    (model := make()).save_pretrained(tmp_path)
    assert method_in(tmp_path) is None
    assert_same_state(hf.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_a_config_converts_it(scales, tmp_path):
    expected = foreign.write_block_fp8(build("qwen3_moe"), tmp_path, scales, block=SQUARE)
    model = hf.from_pretrained(tmp_path, quantization_config=hf.BlockScaledConfig("nvfp4"))
    assert_same_state(model, quantize_model(dense_model(tmp_path, expected).bfloat16(), "nvfp4"))


def test_scales_that_are_powers_of_two_keep_their_values_when_the_format_is_asked_for(tmp_path):
    foreign.write_block_fp8(build("qwen3"), tmp_path, "ue8m0", block=SQUARE)
    expected = [weight.dequantize() for weight in weights(hf.from_pretrained(tmp_path))]
    for asked in ({"quantization_config": hf.BlockScaledConfig(FORMAT)}, {"activations": FORMAT}):
        model = hf.from_pretrained(tmp_path, **asked)
        for weight, values in zip(weights(model), expected, strict=True):
            assert weight.format == FORMAT
            assert torch.equal(weight.dequantize(), values)
    model.save_pretrained(tmp_path)
    assert {(each.format, each.activations) for each in layers(hf.from_pretrained(tmp_path)).values()} == {
        (FORMAT, FORMAT)
    }
