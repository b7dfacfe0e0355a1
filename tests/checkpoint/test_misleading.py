"""Files whose tensors pass for plain weights, and are none: by their config, header or scales."""

import json
import re

import pytest
import torch

from gemm_amax import to_blocked
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear, load_quantized
from tests.support import quantized
from tests.support.quantized import normal, varied
from tests.support.stored_weights import (
    E4M3,
    EXPERTS,
    NVFP4,
    K,
    N,
    compressed,
    gpt_oss,
    modelopt,
    own,
    save,
    uint8,
)

MXFP4, MXFP8 = (quantized.quantize(varied(N, K), format) for format in ("mxfp4", "mxfp8"))
PACKED = {"up.weight_packed": MXFP4.data, "up.weight_scale": MXFP4.scales}
AUTO_ROUND = {"quant_method": "auto-round", "data_type": "mx_fp", "bits": 4, "group_size": 32}
HUGE = 2**28


def load_configured(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return load_quantized(save(PACKED, folder))["up"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotation_config": {"hadamard_type": "hadamard", "block_size": 32}}, "its rotation_config rotates"),
        ({"spinquant_config": {"r1": True, "r4": True}}, "its spinquant_config rotates"),
        ({"data_type": "mx_int"}, "data_type: expected .* got 'mx_int'"),
        ({"data_type": "mx_uint4"}, "data_type: expected .* got 'mx_uint4'"),
        ({"data_type": "nvfp4_v2"}, "data_type: expected .* got 'nvfp4_v2'"),
        ({"bits": 6}, "data_type: expected .* got 'mx_fp' with 6 bits"),
        ({"extra_config": {"up": {"data_type": "mx_int"}}}, "data_type of up in extra_config: .*'mx_int'"),
        ({"extra_config": ["up"]}, "extra_config: expected an object for each layer"),
        ({"quant_method": "fp8", "data_type": "mx_int"}, "data_type: expected .* got 'mx_int'"),
        *(
            ({"quant_method": name}, f"quant_method: .* got '{name}'")
            for name in ("quark", "fp_quant", "new")
        ),
        ({"quant_method": ["fp8"]}, "quant_method: expected one of"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int"}}}},
            "type of weights in config_groups: expected 'float', got 'int'",
        ),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_config_that_changes_the_meaning_is_refused_by_name(changes, message, is_nested, tmp_path):
    config = {"quantization_config": AUTO_ROUND | changes}
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        load_configured({"text_config": config} if is_nested else config, tmp_path)


def test_a_rotation_outside_the_quantization_config(tmp_path):
    with pytest.raises(ValueError, match="its spinquant_config rotates"):
        load_configured({"spinquant_config": {"r4": True}}, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"data_type": "mx_fp_rceil", "act_data_type": "mx_int", "rotation_config": None},
        {
            "extra_config": {
                "head": {"bits": 16, "data_type": "int"},
                "down": {"bits": 8},
                "gate": {"bits": 16},
            }
        },
    ],
)
def test_auto_rounds_plain_mxfp4_loads(changes, tmp_path):
    MXFP4.check(load_configured({"quantization_config": AUTO_ROUND | changes}, tmp_path))


def spoiled(scales, byte):
    codes = scales.view(torch.uint8).clone()
    codes.view(-1)[-1] = byte
    return codes.view(scales.dtype)


FP8 = MXFP8.data.view(E4M3)
OWN_MX = {"up.weight_elements": MXFP4.data, "up.weight_block_scales": MXFP4.scales}


def header(format, *shape):
    text = json.dumps({"version": 1, "format": format, "shape": shape})
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("tensors", "name", "byte", "value"),
    [
        *(
            (tensors, name, byte, value)
            for tensors, name in [
                (modelopt(), "up.weight_scale"),
                (compressed(), "up.weight_scale"),
                (own("up."), "up.weight_block_scales"),
            ]
            for byte, value in [(0x7F, "nan"), (0xFF, "nan"), (0xB8, "-1.0")]
        ),
        (PACKED, "up.weight_scale", 0xFF, "nan"),
        (OWN_MX | {"up.weight_format": header("mxfp4", N, K)}, "up.weight_block_scales", 0xFF, "nan"),
        (gpt_oss(), "experts.down_proj_scales", 0xFF, "nan"),
        ({"up.weight": FP8, "up.weight_scale": MXFP8.scales}, "up.weight_scale", 0xFF, "nan"),
        ({"up.weight": FP8, "up.weight_scale_inv": uint8(1, 1)}, "up.weight_scale_inv", 0xFF, "nan"),
    ],
)
def test_a_senseless_block_scale_is_named(tensors, name, byte, value, tmp_path):
    with pytest.raises(
        ValueError, match=re.escape(f"{name}: expected a finite, positive scale, got {value}")
    ):
        load_quantized(save(tensors | {name: spoiled(tensors[name], byte)}, tmp_path))


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        (OWN_MX | {"up.weight_format": uint8(2**20, 0)}, "up.weight_format: expected the bytes"),
        (compressed() | {"up.weight_shape": uint8(2**20, 0)}, "up.weight_shape: expected a tensor with"),
        ({"up.weight_packed": uint8(HUGE, 0), "up.weight_scale": uint8(HUGE, 0)}, "up.weight_packed"),
        ({"up.weight": uint8(HUGE, 0).view(E4M3), "up.weight_scale": torch.ones(())}, "up.weight"),
        ({"moe.up_blocks": uint8(4, HUGE, 0, 16), "moe.up_scales": uint8(4, HUGE, 0)}, "moe.up_blocks"),
        ({"moe.0.w2.weight": FP8, "moe.down_proj_scale_inv": uint8(2**20, 0, 1)}, "moe.down_proj_scale_inv"),
    ],
)
def test_a_shape_that_takes_no_room_in_the_file_is_not_believed(tensors, name, tmp_path):
    with pytest.raises(ValueError, match=f"^{re.escape(name)}"):
        load_quantized(save(tensors, tmp_path))


@pytest.mark.parametrize(
    "weight",
    [normal(128, 128), normal(256, 64) * normal(256, 64, seed=1), torch.eye(256)],
    ids=["normal", "long tails", "diagonal"],
)
def test_swizzled_scales_are_told_from_plain_ones_with_no_pattern_along_rows(weight, tmp_path):
    plain = quantized.quantize(weight, "nvfp4")
    plain.check(load_quantized(save(modelopt(plain), tmp_path))["up"])
    swizzled = to_blocked(plain.scales.view(E4M3)).reshape(plain.scales.shape)
    with pytest.raises(ValueError, match=r"up\.weight_scale: .* that of swizzled"):
        load_quantized(save(modelopt(plain) | {"up.weight_scale": swizzled}, tmp_path))


def test_fused_experts_under_modelopts_names_but_turned_the_other_way(tmp_path):
    tensors = {"moe.gate_up_proj": normal(3, 2 * K, 64).to(E4M3), "moe.down_proj": normal(3, 64, K).to(E4M3)}
    tensors |= {f"{name}_weight_scale": torch.ones(()) for name in tensors}
    with pytest.raises(ValueError, match=re.escape("_proj: expected fused experts of shape (E, K, N), got")):
        load_quantized(save(tensors, tmp_path))


def test_an_infinite_inverse_does_not_load_into_a_layer_as_zeros():
    layer = BlockScaledLinear(NVFP4.tensor())
    state = {name.removeprefix("up."): each for name, each in compressed().items() if "input" not in name}
    with pytest.raises((ValueError, RuntimeError), match="weight_global_scale: expected a finite"):
        layer.load_state_dict(state | {"weight_global_scale": torch.tensor([torch.inf])})
    assert torch.equal(layer.weight.dequantize(), NVFP4.tensor().dequantize())


@pytest.mark.parametrize("dtype", [torch.uint8, E4M3, torch.int8, torch.bfloat16])
def test_an_empty_tensor_may_guard_a_weight_in_our_format(dtype, tmp_path):
    down = quantized.quantize(varied(3, K, N // 2), "mxfp4")
    experts = BlockScaledExperts(EXPERTS.tensor(), down.tensor()).state_dict(prefix="moe.")
    guards = dict.fromkeys(("up.weight", "moe.gate_up_proj", "moe.down_proj"), torch.empty(0, dtype=dtype))
    weights = load_quantized(save(own("up.") | experts | guards, tmp_path))
    assert sorted(weights) == ["moe.down", "moe.gate_up", "up"]
    NVFP4.check(weights["up"])
    with pytest.raises(ValueError, match=r"up\.weight"):
        load_quantized(save(own("up.") | {"up.weight": torch.ones(N, K, dtype=dtype)}, tmp_path))
