"""`load_quantized` on files that other libraries' own code writes, against their own dequantization.

The libraries are imported inside the tests, so that a machine without them can collect this module.
"""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from gemm_amax.nn import load_quantized
from tests import quantized
from tests.quantized import normal, varied

LAYERS_IN_A_BLOCK = 7


def llama():
    """As in trained weights, rows and columns differ in size."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        architectures=["LlamaForCausalLM"],
    )
    model = LlamaForCausalLM(config).bfloat16().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight *= (torch.randn(len(weight), 1) / 4 + torch.randn(weight.shape[1]) / 4).exp2()
    return model


def write_with_compressed_tensors(scheme, folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama()
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    # Calibration, which that library leaves to its callers.
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        arguments, whole = layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = generate_gparam(*layer.weight.aminmax())
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(1)
        groups = layer.weight.unflatten(1, (-1, arguments.group_size or layer.in_features))
        scales, _ = calculate_qparams(*groups.aminmax(dim=2), arguments, whole)
        layer.weight_scale.data = scales.to(layer.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="20KB")
    compressor.update_config(folder)
    return model, compressor


@pytest.mark.parametrize(
    ("scheme", "format"), [("NVFP4", "nvfp4"), ("NVFP4A16", "nvfp4"), ("MXFP4", "mxfp4"), ("MXFP8", "mxfp8")]
)
def test_compressed_tensors(scheme, format, tmp_path):
    model, compressor = write_with_compressed_tensors(scheme, tmp_path)
    weights = load_quantized(tmp_path)
    compressor.decompress_model(model)
    assert [weight.format for weight in weights.values()] == [format] * LAYERS_IN_A_BLOCK
    for name, weight in weights.items():
        expected = model.get_submodule(name).weight
        # Theirs is rounded to bfloat16, which holds MX values exactly.
        bound = 2**-8 if format == "nvfp4" else 0
        torch.testing.assert_close(expected.float(), weight.dequantize(), rtol=bound, atol=0)


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8"])
def test_other_schemes_of_compressed_tensors_are_refused(scheme, tmp_path):
    write_with_compressed_tensors(scheme, tmp_path)
    with pytest.raises(ValueError, match=r"_proj\.weight\w*: unknown convention"):
        load_quantized(tmp_path)


def write_with_modelopt(recipe, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, recipe))
    model = llama()
    dense = {name: weight.clone() for name, weight in model.named_parameters()}
    mtq.quantize(model, config, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    return dense


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_modelopt(format, tmp_path):
    from modelopt.torch.quantization import qtensor

    dense = write_with_modelopt(f"{format.upper()}_DEFAULT_CFG", tmp_path)
    weights, stored = load_quantized(tmp_path), load_file(tmp_path / "model.safetensors")
    assert [weight.format for weight in weights.values()] == [format] * LAYERS_IN_A_BLOCK
    for name, weight in weights.items():
        shape, scales = dense[f"{name}.weight"].shape, stored[f"{name}.weight_scale"]
        theirs = getattr(qtensor, f"{format.upper()}QTensor")(shape, torch.float32, stored[f"{name}.weight"])
        expected = theirs.dequantize(
            scale=scales.reshape(-1, 1) if format == "mxfp4" else scales,
            double_scale=stored.get(f"{name}.weight_scale_2"),
            block_sizes={-1: 16 if format == "nvfp4" else 32},
        )
        # They multiply the two scales first: two float32 roundings, to our one.
        bound = 3 * 2**-24 if format == "nvfp4" else 0
        torch.testing.assert_close(weight.dequantize(), expected, rtol=bound, atol=0)


@pytest.mark.parametrize("recipe", ["INT8_DEFAULT_CFG", "INT4_AWQ_CFG"])
def test_other_schemes_of_modelopt_are_refused(recipe, tmp_path):
    write_with_modelopt(recipe, tmp_path)
    with pytest.raises(ValueError, match=r"_proj\.\w+: unknown convention"):
        load_quantized(tmp_path)


def test_modelopts_swizzled_scales_are_refused_though_they_have_the_plain_shape(tmp_path):
    from modelopt.torch.export.diffusers_utils import swizzle_nvfp4_scales

    write_with_modelopt("NVFP4_DEFAULT_CFG", tmp_path)
    swizzled = swizzle_nvfp4_scales(load_file(tmp_path / "model.safetensors"))
    save_file(swizzled, file := tmp_path / "swizzled.safetensors")
    with pytest.raises(ValueError, match=r"weight_scale: .* pattern is that of swizzled"):
        load_quantized(file)


def test_gpt_oss_against_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = quantized.quantize(varied(3, 24, 96), "mxfp4")
    blocks, scales = plain.data.unflatten(-1, (-1, 16)), plain.scales
    tensors = {"experts.up_blocks": blocks, "experts.up_scales": scales, "experts.up_bias": normal(3, 24)}
    save_file(tensors, tmp_path / "model.safetensors")
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(load_quantized(tmp_path)["experts.up"].dequantize(), expected.mT)
