"""Checkpoints that other libraries' own code writes, against their own dequantization."""

import contextlib
import re

import pytest
import torch
from safetensors.torch import save_file

from gemm_amax._checkpoint.checkpoint import Checkpoint
from gemm_amax._checkpoint.sources import find_sources
from gemm_amax.nn import load_quantized
from tests.support import foreign
from tests.support.foreign import tiny

# The matrices of a block's MLP: one set, a set for each of four experts, or two fused tensors.
IN_MLP = {"llama": 3, "qwen3_moe": 12, "mixtral": 12, "gpt_oss": 2, "llama4_text": 2 + 3}
IN_ATTENTION = 4
STORES_TRANSPOSED = ("gpt_oss", "llama4_text")
TWO_MORE_ROUNDINGS = 3 * 2**-24
BFLOAT16 = 2**-8


def check(folder, model, expected, formats, bound=0):
    """`formats` are the attention's and the MLP's. Returns the sources, which can no longer be read."""
    with contextlib.ExitStack() as stack:
        sources = find_sources(Checkpoint.from_files(sorted(folder.glob("*.safetensors")), stack))
        assert sorted(source.key for source in sources) == sorted(expected)
        for source in sources:
            weight, theirs = source.read(), expected[source.key]
            assert source.format == formats["self_attn" not in source.key] == getattr(weight, "format", None)
            assert source.shape == weight.shape
            if theirs.dim() == 3 and model.config.model_type in STORES_TRANSPOSED:
                theirs = theirs.mT
            values = weight.dequantize() if source.format else weight
            torch.testing.assert_close(values, theirs, rtol=bound, atol=0)
    if None not in formats:
        assert sorted(load_quantized(folder)) == sorted(key.removesuffix(".weight") for key in expected)
    # The oracle is sound too: it is the model that went in, but for the rounding of four bits.
    original = model.state_dict()
    for name, tensor in foreign.dense_model(folder, expected).state_dict().items():
        assert (tensor - original[name]).norm() <= 0.2 * tensor.norm(), name
    return sources


@pytest.mark.parametrize(
    ("model_type", "recipe", "format"),
    [
        *((model_type, "NVFP4_DEFAULT_CFG", "nvfp4") for model_type in IN_MLP),
        ("mixtral", "MXFP4_DEFAULT_CFG", "mxfp4"),
        ("llama", "MXFP8_DEFAULT_CFG", "mxfp8"),
        ("qwen3_moe", "FP8_DEFAULT_CFG", "mxfp8"),
        ("gpt_oss", "FP8_DEFAULT_CFG", "mxfp8"),
        ("mixtral", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "mxfp8"),
        ("llama4_text", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "mxfp8"),
    ],
)
def test_modelopt(model_type, recipe, format, tmp_path):
    expected = foreign.write_modelopt(model := tiny(model_type), tmp_path, recipe)
    assert len(expected) == IN_ATTENTION + IN_MLP[model_type]
    check(tmp_path, model, expected, (format, format), TWO_MORE_ROUNDINGS if format == "nvfp4" else 0)


@pytest.mark.parametrize("kv_cache", ["FP8_KV_CFG", "FP8_AFFINE_KV_CFG"])
def test_modelopt_mixed_in_shards_with_a_calibrated_cache(kv_cache, tmp_path):
    options = {"attention": "FP8_DEFAULT_CFG", "kv_cache": kv_cache, "max_shard_size": "50KB"}
    expected = foreign.write_modelopt(model := tiny("qwen3_moe"), tmp_path, "NVFP4_DEFAULT_CFG", **options)
    sources = check(tmp_path, model, expected, ("mxfp8", "nvfp4"), TWO_MORE_ROUNDINGS)
    claimed = {name for source in sources for name in source.names}
    assert "model.layers.0.self_attn.k_proj.k_scale" in claimed
    assert [name for name in foreign.stored(tmp_path) if "_proj." in name and name not in claimed] == []


def test_modelopts_blocks_that_overhang_the_weight(tmp_path):
    model = tiny("llama", hidden_size=160, head_dim=80, intermediate_size=288)
    expected = foreign.write_modelopt(model, tmp_path, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG")
    check(tmp_path, model, expected, ("fp8_block", "fp8_block"))


@pytest.mark.parametrize(
    ("model_type", "recipe", "message"),
    [
        ("llama", "INT8_WEIGHT_ONLY_CFG", r"_proj\.\w+: unknown convention"),
        ("llama", "INT4_AWQ_CFG", r"_proj\.\w+: unknown convention"),
        ("gpt_oss", "MXFP4_DEFAULT_CFG", "proj_weight_scale: its blocks run along the outputs"),
        ("llama4_text", "MXFP8_DEFAULT_CFG", "proj_weight_scale: its blocks run along the outputs"),
        ("gpt_oss", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "proj_weight_scale: .* block scales of fused"),
    ],
)
def test_other_schemes_of_modelopt_are_refused(model_type, recipe, message, tmp_path):
    foreign.export_modelopt(tiny(model_type, intermediate_size=256), tmp_path, recipe)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


def test_modelopts_swizzled_scales_are_refused_though_they_have_the_plain_shape(tmp_path):
    from modelopt.torch.export.diffusers_utils import swizzle_nvfp4_scales

    foreign.export_modelopt(tiny("llama", intermediate_size=256), tmp_path, "NVFP4_DEFAULT_CFG")
    save_file(swizzle_nvfp4_scales(foreign.stored(tmp_path)), file := tmp_path / "swizzled.safetensors")
    with (
        contextlib.ExitStack() as stack,
        pytest.raises(ValueError, match=r"weight_scale: .* that of swizzled"),
    ):
        find_sources(Checkpoint.from_path(file, stack))


@pytest.mark.parametrize(
    ("model_type", "attention", "scheme", "formats", "bound"),
    [
        ("llama", None, "NVFP4", ("nvfp4", "nvfp4"), BFLOAT16),
        ("mixtral", None, "NVFP4A16", ("nvfp4", "nvfp4"), BFLOAT16),
        ("qwen3_moe", None, "MXFP4", ("mxfp4", "mxfp4"), 0),
        ("llama", None, "MXFP8", ("mxfp8", "mxfp8"), 0),
        ("llama", None, "FP8", ("mxfp8", "mxfp8"), BFLOAT16),
        ("qwen3_moe", "FP8_DYNAMIC", "NVFP4", ("mxfp8", "nvfp4"), BFLOAT16),
        ("mixtral", "MXFP8", "FP8_BLOCK", ("mxfp8", "fp8_block"), BFLOAT16),
    ],
)
def test_compressed_tensors(model_type, attention, scheme, formats, bound, tmp_path):
    options = {"attention": attention, "max_shard_size": "50KB"}
    expected = foreign.write_compressed_tensors(model := tiny(model_type), tmp_path, scheme, **options)
    assert len(expected) == IN_ATTENTION + IN_MLP[model_type]
    check(tmp_path, model, expected, formats, bound)


def pack_experts(folder):
    """With compressed-tensors' converter, which stacks experts and joins gate and up."""
    from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker

    save_file(
        MoEExpertPacker.from_pretrained(folder).process(foreign.stored(folder)), folder / "model.safetensors"
    )


@pytest.mark.parametrize("scheme", ["NVFP4", "FP8", "FP8_DYNAMIC"])
def test_experts_that_compressed_tensors_has_stacked(scheme, tmp_path):
    expected = foreign.write_compressed_tensors(tiny("qwen3_moe"), tmp_path, scheme)
    pack_experts(tmp_path)
    weights, experts = load_quantized(tmp_path), "model.layers.0.mlp.experts"
    for joined, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
        theirs = [
            torch.cat([expected[f"{experts}.{e}.{part}_proj.weight"] for part in parts]) for e in range(4)
        ]
        ours = weights[f"{experts}.{joined}_proj"].dequantize()
        torch.testing.assert_close(ours, torch.stack(theirs), rtol=BFLOAT16, atol=0)


def test_stacked_experts_whose_blocks_may_start_again_at_the_up_projection_are_refused(tmp_path):
    foreign.write_compressed_tensors(tiny("qwen3_moe", moe_intermediate_size=224), tmp_path, "FP8_BLOCK")
    pack_experts(tmp_path)
    with pytest.raises(ValueError, match=re.escape("gate_up_proj.weight_scale: the gate's 224 rows")):
        load_quantized(tmp_path)


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "MXFP6A16"])
def test_other_schemes_of_compressed_tensors_are_refused(scheme, tmp_path):
    foreign.write_compressed_tensors(tiny("llama", intermediate_size=256), tmp_path, scheme)
    with pytest.raises(ValueError, match=r"_proj\.weight\w*: unknown convention"):
        load_quantized(tmp_path)


@pytest.mark.parametrize(("scale_fmt", "format"), [("float", None), ("ue8m0", "mxfp8")])
@pytest.mark.parametrize("block", [(64, 64), (1, 32)])
def test_block_fp8(block, scale_fmt, format, tmp_path):
    expected = foreign.write_block_fp8(model := tiny("mixtral"), tmp_path, scale_fmt, block=block)
    assert len(expected) == IN_ATTENTION + IN_MLP["mixtral"]
    check(tmp_path, model, expected, (format, format))


@pytest.mark.parametrize(("scale_fmt", "format"), [("float", None), ("ue8m0", "mxfp8")])
@pytest.mark.parametrize(
    ("model_type", "fused"),
    [("mixtral", False), ("qwen3_moe", False), ("qwen3_moe", True), ("llama4_text", True)],
)
def test_fp8_that_transformers_saves(model_type, fused, scale_fmt, format, tmp_path):
    model = tiny(model_type)
    expected = foreign.write_transformers_fp8(model, tmp_path, scale_fmt, block=(32, 64), fused=fused)
    assert sum(".experts." in key for key in expected) == 2
    check(tmp_path, model, expected, (format, format))


def test_gpt_oss_against_transformers(tmp_path):
    expected = foreign.write_gpt_oss(model := tiny("gpt_oss"), tmp_path, max_shard_size="100KB")
    assert len(expected) == IN_MLP["gpt_oss"]
    check(tmp_path, model, expected, ("mxfp4", "mxfp4"))
