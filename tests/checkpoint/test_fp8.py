"""FP8 with floating-point scales, and DeepSeek's names, on files built here: every shape, and refusals."""

import contextlib
import json
import math
import re

import pytest
import torch

from gemm_amax._checkpoint.checkpoint import Checkpoint
from gemm_amax._checkpoint.sources import find_sources
from gemm_amax.nn import BlockScaledLinear, load_quantized
from tests.support import quantized
from tests.support.quantized import normal, varied
from tests.support.stored_weights import E4M3, save, uint8

N, K = 136, 300  # no multiples of any block
E8M0 = torch.float8_e8m0fnu
FP8 = (50 * normal(N, K)).to(E4M3)


def positive(*shape):
    return normal(*shape, seed=1).exp2()


def powers_of_two(*shape):
    return (4 * normal(*shape, seed=2)).round().exp2()


def configure(folder, settings):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))


def by_block(elements, scales, block):
    factors = torch.kron(scales.float(), torch.ones(block))
    return elements.float() * factors[..., : elements.shape[-2], : elements.shape[-1]]


@pytest.mark.parametrize("dtype", [*quantized.FLOATS, torch.float64], ids=quantized.label)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (N,), (N, 1)], ids=str)
def test_by_tensor_or_channel(shape, dtype, tmp_path):
    scales = positive(*shape).to(dtype)
    weight = load_quantized(save({"up.weight": FP8, "up.weight_scale": scales}, tmp_path))["up"]
    whole = scales.float().reshape(N, 1) if N in shape else scales.item()
    quantized.Plain("mxfp8", FP8.view(torch.uint8), 127 * uint8(N, math.ceil(K / 32)), whole).check(weight)


@pytest.mark.parametrize(("dtype", "format"), [(E4M3, "mxfp8"), (torch.float8_e5m2, "mxfp8_e5m2")])
def test_a_layer_multiplies_by_each_channels_scale(dtype, format, tmp_path, device):
    elements, scales = FP8.float().to(dtype), positive(N, 1)
    weight = load_quantized(save({"up.weight": elements, "up.weight_scale": scales}, tmp_path))["up"]
    x = normal(3, K).bfloat16()
    expected = x.double() @ (elements.double() * scales).T
    assert weight.format == format
    actual = BlockScaledLinear(weight).to(device)(x.float().to(device))
    assert (actual.cpu() - expected).norm() <= 5e-5 * expected.norm()


def compressed_tensors(**weights):
    return {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}}


@pytest.mark.parametrize(
    ("name", "dtype", "block", "settings"),
    [
        ("weight_scale_inv", torch.float32, (128, 128), None),
        ("weight_scale_inv", torch.bfloat16, (96, 160), {"weight_block_size": [96, 160]}),
        ("weight_scale_inv", torch.uint8, (1, 32), {"weight_block_size": [1, 32]}),
        ("scale", E8M0, (128, 128), {"weight_block_size": [128, 128]}),
        ("qscale_weight", torch.float32, (128, 128), None),
        ("weight_scale", torch.float32, (64, 128), compressed_tensors(block_structure=[64, 128])),
        ("weight_scale", torch.float16, (1, 64), compressed_tensors(strategy="group", group_size=64)),
    ],
    ids=str,
)
def test_powers_of_two_become_mxfp8(name, dtype, block, settings, tmp_path):
    scales = powers_of_two(math.ceil(N / block[0]), math.ceil(K / block[1])).clamp(2**-14, 2**14)
    stored = scales.to(E8M0).view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
    configure(tmp_path, settings)
    weight = load_quantized(save({"up.weight": FP8, f"up.{name}": stored}, tmp_path))["up"]
    assert (weight.format, weight.global_scale) == ("mxfp8", None)
    assert torch.equal(weight.dequantize(), by_block(FP8, scales, block))


def test_modelopts_block_size_from_its_own_file(tmp_path):
    settings = {"quantized_layers": {"up": {"quant_algo": "FP8_PB_WO", "group_size": 64}}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    scales = powers_of_two(3, 5)
    file = save({"up.weight": FP8, "up.weight_scale": scales.view(3, 1, 5, 1)}, tmp_path)
    assert torch.equal(load_quantized(file)["up"].dequantize(), by_block(FP8, scales, (64, 64)))


@pytest.mark.parametrize(
    ("block", "scales"),
    [
        ((128, 128), positive(2, 3)),
        ((128, 128), positive(2, 3).bfloat16()),
        ((128, 128), torch.tensor([[1, 2, 4], [8, 1 + 2**-23, 2]])),
        ((128, 128), torch.tensor([[1, 2, 4], [8, 2.0**-128, 2]])),
        ((1, 256), positive(N, 2)),
    ],
    ids=["any", "bfloat16", "one bit off", "below E8M0", "longer blocks"],
)
def test_other_scales_for_128_elements_become_fp8_block(block, scales, tmp_path):
    """So does a weight beside them that MXFP8 could hold."""
    configure(tmp_path, {"weight_block_size": block})
    stored = {"up": scales, "down": torch.ones_like(scales)}
    tensors = {f"{name}.weight_scale_inv": each for name, each in stored.items()}
    weights = load_quantized(save(tensors | {f"{name}.weight": FP8.clone() for name in stored}, tmp_path))
    for name, weight in weights.items():
        assert weight.format == "fp8_block"
        quantized.assert_same_bits(weight.data, FP8)
        assert torch.equal(weight.dequantize(), by_block(FP8, stored[name], block))


@pytest.mark.parametrize(
    ("block", "scales"),
    [
        ((128, 64), positive(2, 5)),
        ((128, 112), powers_of_two(2, 3)),
        ((128, 112), powers_of_two(2, 3).to(E8M0)),
    ],
    ids=["cut inside 128", "cut inside 32", "E8M0 cut inside 32"],
)
def test_other_block_scales_can_only_be_expanded(block, scales, tmp_path):
    configure(tmp_path, {"weight_block_size": block})
    file = save({"up.weight": FP8, "up.weight_scale_inv": scales}, tmp_path)
    with contextlib.ExitStack() as stack:
        [source] = find_sources(Checkpoint.from_path(file, stack))
        assert (source.format, source.shape) == (None, (N, K))
        quantized.assert_same_bits(source.read(), by_block(FP8, scales, block))
    with pytest.raises(ValueError, match=r"up\.weight: no format holds .*gemm_amax\.hf\.from_pretrained"):
        load_quantized(file)


def test_minimaxs_mxfp8(tmp_path):
    plain = quantized.quantize(varied(24, 96), "mxfp8")
    tensors = {"experts.0.w1.weight": plain.data.view(E4M3), "experts.0.w1.weight_scale_inv": plain.scales}
    plain.check(load_quantized(save(tensors, tmp_path))["experts.0.w1"])


@pytest.mark.parametrize(
    ("layer", "elements", "scales", "dtype"),
    [
        ("experts.0.w1", ".weight", ".scale", E8M0),
        ("experts.0.w1", ".weight", ".weight_scale_inv", torch.float32),
        ("experts.down_proj", "", "_scale_inv", E8M0),
    ],
)
def test_deepseeks_fp4_in_int8(layer, elements, scales, dtype, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    plain = quantized.quantize(varied(*([] if elements else [3]), 24, 96), "mxfp4")
    parts = plain.data.view(torch.int8), plain.scales.view(E8M0).to(dtype)
    configure(tmp_path, {"weight_block_size": [128, 128]})
    tensors = {layer + elements: parts[0], layer + scales: parts[1], "norm.scale": normal(96)}
    [weight] = load_quantized(save(tensors, tmp_path)).values()
    plain.check(weight)
    assert torch.equal(weight.dequantize(), Fp8Dequantize(None)._dequantize_one(*parts, torch.float32))


EXPERTS = (50 * normal(3, 64, 96)).to(E4M3)


def test_fused_experts_with_a_scale_for_gate_and_one_for_up(tmp_path):
    scales = positive(3, 2, 1)
    tensors = {"gate_up_proj": EXPERTS, "gate_up_proj_scale_inv": scales}
    weights = load_quantized(save(tensors | {"gate_up_proj_activation_scale": positive(3)}, tmp_path))
    assert torch.equal(weights["gate_up_proj"].dequantize(), by_block(EXPERTS, scales, (1, 32, 96)))


def test_modelopts_fused_experts_with_a_scale_for_each_output(tmp_path):
    scales = positive(3, 96)
    weights = load_quantized(save({"down_proj": EXPERTS, "down_proj_weight_scale": scales}, tmp_path))
    assert torch.equal(weights["down_proj"].dequantize(), EXPERTS.float().mT * scales[..., None])


def with_scales(scales, name="weight_scale", elements=FP8):
    return {"up.weight": elements, f"up.{name}": scales}


ONE_BY_ONE = {f"moe.{e}.w2.weight": FP8 for e in range(3)} | {
    "moe.down_proj_scale_inv": powers_of_two(3, 2, 3)
}
FUSED = {"moe.down_proj": EXPERTS, "moe.down_proj_weight_scale": torch.ones(())}
INT8 = FP8.view(torch.int8)[:, :288]
REFUSED = {
    "a scale for each column": (with_scales(positive(1, K)), "up.weight_scale: expected one scale"),
    "unknown blocks": (with_scales(positive(3, 5)), "128×128 (as no config.json gives another size)"),
    "one bad row": (with_scales(positive(N).index_fill(0, torch.tensor(7), torch.nan)), "got nan"),
    "negative blocks": (with_scales(-powers_of_two(2, 3)), "up.weight_scale: expected a finite, positive"),
    "integer scales": (with_scales(torch.ones(N, dtype=torch.int32)), "up.weight_scale: unknown"),
    "two scales": (with_scales(positive(1)) | {"up.scale": positive(1)}, "up.scale: unknown"),
    "with a global scale": (with_scales(positive(1)) | {"up.weight_scale_2": positive(1)}, "_2: expected no"),
    "never compressed": (with_scales(positive(N, 1), elements=normal(N, K)), "up.weight_scale: unknown"),
    "a convolution": (with_scales(positive(1), elements=FP8.view(N, 3, 10, 10)), "up.weight_scale: unknown"),
    "int8 in blocks": (with_scales(positive(2, 3), "weight_scale_inv", INT8), "weight_scale_inv: unknown"),
    "int8 in groups": (with_scales(powers_of_two(N, 18), elements=INT8), "up.weight_scale: unknown"),
    "fp4, other scales": (with_scales(positive(N, 18), "scale", INT8), "up.scale: unknown"),
    "an expert is missing": (ONE_BY_ONE | {"moe.1.w2.weight": None}, "moe.1.w2.weight: missing"),
    "an expert too many": (ONE_BY_ONE | {"moe.3.w2.weight": FP8}, "moe.3.w2.weight_scale: missing"),
    "an expert differs": (ONE_BY_ONE | {"moe.2.w2.weight": FP8[:-1]}, "moe.2.w2.weight: expected F8_E4M3"),
    "beside fused experts": (FUSED | {"moe.down_proj_lora_a": normal(2, 2)}, "down_proj_lora_a: unknown"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_tensor(case, tmp_path):
    tensors, message = REFUSED[case]
    with pytest.raises(ValueError, match=re.escape(message)):
        load_quantized(save(tensors, tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_block_size": [64, 64]}, "block of 64×64 (as configured)"),
        ({"weight_block_size": [128, 128]} | compressed_tensors(block_structure=[96, 128]), "one block size"),
        ({"weight_block_size": "128x128"}, "config.json: the size of FP8 blocks"),
        ({"weight_block_size": [128, 0]}, "config.json: the size of FP8 blocks"),
    ],
)
def test_a_block_size_is_never_guessed_against_the_config(settings, message, tmp_path):
    configure(tmp_path, settings)
    with pytest.raises(ValueError, match=re.escape(message)):
        load_quantized(save(with_scales(powers_of_two(2, 3)), tmp_path))


@pytest.mark.parametrize("shape", [(N, 128), (128, K)], ids=str)
def test_a_grid_of_scales_may_have_lost_a_side_of_one_block(shape, tmp_path):
    """As transformers 5.17 saves experts."""
    configure(tmp_path, {"weight_block_size": [128, 128]})
    elements = FP8[: shape[0], : shape[1]].contiguous()
    scales = positive(*(math.ceil(each / 128) for each in shape))
    file = save({"up.weight": elements, "up.weight_scale_inv": scales.squeeze()}, tmp_path)
    assert torch.equal(load_quantized(file)["up"].dequantize(), by_block(elements, scales, (128, 128)))
