"""The readers on tensors in memory, as an engine hands them over, with no file."""

import json
import re

import pytest
import torch

from gemm_amax._checkpoint.checkpoint import Checkpoint
from gemm_amax._checkpoint.sources import find_sources
from tests.support import quantized
from tests.support.quantized import normal
from tests.support.stored_weights import E4M3, EXPERTS, NVFP4, K, N, compressed, gpt_oss, modelopt, own, uint8


def read(*arguments):
    [source] = find_sources(Checkpoint(*arguments))
    return source.read()


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        (modelopt(), NVFP4),
        (modelopt() | {"up.weight": NVFP4.data.view(torch.float4_e2m1fn_x2)}, NVFP4),
        (modelopt() | {"up.weight": NVFP4.data.T.contiguous().T}, NVFP4),
        (compressed(), quantized.Plain("nvfp4", NVFP4.codes, NVFP4.scales, 0.25)),
        (gpt_oss(), EXPERTS),
        (gpt_oss() | {"experts.down_proj_scales": EXPERTS.scales.view(torch.float8_e8m0fnu)}, EXPERTS),
        (own("up."), NVFP4),
    ],
)
def test_each_convention_from_a_dict_on_any_device(tensors, expected, device):
    weight = read({name: tensor.to(device) for name, tensor in tensors.items()})
    assert weight.device.type == "cpu"
    expected.check(weight)


def test_a_weight_shares_no_memory_with_the_dict():
    tensors = {name: tensor.clone() for name, tensor in modelopt().items()}
    weight = read(tensors)
    for tensor in tensors.values():
        tensor.zero_()
    NVFP4.check(weight)


@pytest.mark.parametrize("element", [E4M3, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_config_gives_the_size_of_blocks(element, dtype):
    elements, scales = normal(N, K).to(element), normal(N // 8, K // 32).round().exp2()
    tensors = {"up.weight": elements, "up.weight_scale_inv": torch.nn.Parameter(scales.to(dtype))}
    section = {"quant_method": "fp8", "weight_block_size": (8, 32)}
    for config in (section, {"text_config": {"quantization_config": section}}):
        expected = elements.float() * scales.repeat_interleave(8, 0).repeat_interleave(32, 1)
        assert torch.equal(read(tensors, config).dequantize(), expected)
    with pytest.raises(ValueError, match=r"up\.weight_scale_inv: expected one scale"):
        read(tensors)


def test_the_metadata_gives_exact_global_scales():
    candidates = normal(100).exp2()
    exact = candidates[1 / (1 / candidates) != candidates][0]
    tensors = compressed() | {"up.weight_global_scale": 1 / exact}
    metadata = {"gemm_amax.global_scales": json.dumps({"up.weight_global_scale": exact.item()})}
    assert read(tensors, None, metadata).global_scale == exact


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((modelopt(), {"quant_method": "quark"}), "config: quant_method"),
        ((modelopt(), None, {"_quantization_metadata": "{}"}), "metadata: was exported for ComfyUI"),
        ((modelopt() | {"up.weight": [1, 2]},), "up.weight: expected a tensor, got list"),
        ((modelopt() | {"up.weight_scale_2": torch.ones((), device="meta")},), "a tensor with values"),
        (({"up.weight": uint8(N, K).char(), "up.weight_scale": normal(N)},), "up.weight_scale: unknown"),
        (({"up.weight": normal(N, K).to(torch.float8_e4m3fnuz)},), "up.weight: unknown convention"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(*arguments)


def test_a_lazy_mapping_is_not_asked_for_elements_until_they_are_read():
    class Counting(dict):
        def describe(self, name):
            return "U8", tuple(self.get(name).shape)

        def __getitem__(self, name):
            asked.append(name)
            return self.get(name)

    asked = []
    [source] = find_sources(Checkpoint(Counting(gpt_oss())))
    assert asked == ["experts.down_proj_scales"]
    EXPERTS.check(source.read())
