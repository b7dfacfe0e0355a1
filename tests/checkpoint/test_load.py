"""`load_quantized` on files built from the oracle's bytes: conventions, shards and refusals."""

import contextlib
import json
import re

import pytest
import torch
from safetensors.torch import save_file

from gemm_amax import to_blocked
from gemm_amax._checkpoint.checkpoint import Checkpoint
from gemm_amax._checkpoint.sources import find_sources
from gemm_amax.nn import BlockScaledLinear, load_quantized
from tests.support import quantized
from tests.support.quantized import normal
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

INDEX = "model.safetensors.index.json"


def save_shards(folder, index):
    """Each tensor in a shard of its own."""
    tensors = modelopt()
    homes = {key: f"model-{i:05}-of-{len(tensors):05}.safetensors" for i, key in enumerate(tensors, 1)}
    if index:
        (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return [save({key: tensors[key]}, folder, name) for key, name in homes.items()]


def test_modelopt_weights_run_in_a_layer(tmp_path, device):
    others = {"norm.weight": normal(K), "attn.mask": uint8(4, 4), "layer_scales": normal(4)}
    weights = load_quantized(str(save(modelopt() | others, tmp_path)))
    assert list(weights) == ["up"]
    NVFP4.check(weights["up"])
    x = normal(3, K).to(device, torch.bfloat16)
    actual, expected = (
        BlockScaledLinear(weights["up"]).to(device)(x.float()),
        quantized.product(x.cpu(), NVFP4),
    )
    assert (actual.cpu() - expected).norm() <= 5e-5 * expected.norm()


def test_compressed_tensors_global_scale_divides(tmp_path):
    expected = quantized.Plain("nvfp4", NVFP4.codes, NVFP4.scales, 0.25)
    expected.check(load_quantized(save(compressed(), tmp_path))["up"])


@pytest.mark.parametrize("stem", ["experts.down_proj_", "mlp.mlp1_weight."])
def test_gpt_oss(stem, tmp_path):
    weights = load_quantized(save(gpt_oss(stem) | {stem + "bias": normal(3, N)}, tmp_path))
    EXPERTS.check(weights[stem[:-1]])


@pytest.mark.parametrize("index", [False, True])
def test_a_layer_across_shards(index, tmp_path):
    save_shards(tmp_path, index)
    (tmp_path / "._model.safetensors").write_bytes(b"resource fork")
    NVFP4.check(load_quantized(tmp_path)["up"])


def test_an_index_decides_which_files_count(tmp_path):
    save_shards(tmp_path, index=True)
    save(compressed(), tmp_path, "consolidated.safetensors")
    for path in (tmp_path, tmp_path / INDEX):
        NVFP4.check(load_quantized(path)["up"])
    (tmp_path / INDEX).unlink()
    with pytest.raises(ValueError, match=r"up\.weight_scale: found in both .*consolidated"):
        load_quantized(tmp_path)


def test_weights_outlive_their_file(tmp_path):
    file = save(modelopt(), tmp_path)
    weights = load_quantized(file)
    file.write_bytes(bytes(file.stat().st_size))
    NVFP4.check(weights["up"])


FP8 = normal(N, K).to(E4M3)
REFUSED = {
    "no scales": (modelopt() | {"up.weight_scale": None}, "up.weight_scale: missing"),
    "no global scale": (modelopt() | {"up.weight_scale_2": None}, "up.weight_scale_2: missing"),
    "no elements": (modelopt() | {"up.weight": None}, "up.weight: missing"),
    "only elements": ({"up.weight": NVFP4.data}, "up.weight_scale: missing"),
    "no inverse scale": (compressed() | {"up.weight_global_scale": None}, "up.weight_global_scale: missing"),
    "zero inverse scale": (compressed() | {"up.weight_global_scale": torch.zeros(1)}, "up.weight_global_"),
    "two global scales": (modelopt() | {"up.weight_scale_2": torch.ones(2)}, "up.weight_scale_2: expected"),
    "two conventions": (compressed() | {"up.weight_scale_2": torch.ones(())}, "up.weight_scale_2: unknown"),
    "blocks of 32": (modelopt() | {"up.weight_scale": FP8[:, :3]}, "up.weight_scale: expected shape (24, 6)"),
    "e4m3 as bytes": (modelopt() | {"up.weight_scale": NVFP4.scales}, "up.weight_scale: expected shape"),
    "MX with a global": (modelopt() | {"up.weight_scale": uint8(N, 3)}, "up.weight_scale_2: expected no"),
    "swizzled": (modelopt() | {"up.weight_scale": to_blocked(NVFP4.scales.view(E4M3))}, "not swizzled"),
    "AWQ": (modelopt() | {"up.pre_quant_scale": normal(K)}, "up.pre_quant_scale: unknown convention"),
    "SVDQuant": (modelopt() | {"up.svdquant_lora_a": normal(2, K)}, "up.svdquant_lora_a: unknown"),
    "reordered": (compressed() | {"up.weight_g_idx": torch.arange(K)}, "up.weight_g_idx: unknown"),
    "int4": ({"up.weight": NVFP4.data, "up.weight_scale": normal(N, 6)}, "up.weight_scale: unknown"),
    "GPTQ beside NVFP4": (modelopt() | {"down.qweight": uint8(4, 4).int()}, "down.qweight: unknown"),
    "no fused elements": (modelopt() | {"moe.down_proj_weight_scale": FP8}, "moe.down_proj: missing"),
    "no expert scales": (gpt_oss() | {"experts.down_proj_scales": None}, "experts.down_proj_scales: missing"),
    "no expert blocks": (gpt_oss() | {"experts.down_proj_blocks": None}, "experts.down_proj_blocks: missing"),
    "flat blocks": (gpt_oss() | {"experts.down_proj_blocks": EXPERTS.data}, "down_proj_blocks: expected"),
    "short scales": (gpt_oss() | {"experts.down_proj_scales": uint8(3, N, 2)}, "down_proj_scales: expected"),
    "ours, no header": ({"up.weight_elements": NVFP4.data}, "up.weight_format: expected"),
    "sparse": (
        modelopt() | {"down.compressed": normal(9), "down.bitmask": uint8(4, 4)},
        "down.bitmask: unknown convention; this weight is stored sparse",
    ),
    "zero points": (compressed() | {"up.weight_zero_point": uint8(N, 6)}, "up.weight_zero_point: unknown"),
    "cropped": (compressed() | {"up.weight_shape": torch.tensor([N, K - 2])}, "up.weight_shape: expected"),
    "one weight twice": (modelopt() | own("up."), "holds the same weight"),
    "dense": ({"up.weight": normal(N, K)}, "model.safetensors: has no MXFP8"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_tensor(case, tmp_path):
    tensors, message = REFUSED[case]
    with pytest.raises(ValueError, match=re.escape(message)):
        load_quantized(save(tensors, tmp_path))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -0.5])
@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        (modelopt(), "up.weight_scale_2"),
        (compressed(), "up.weight_global_scale"),
        (own("up."), "up.weight_tensor_scale"),
        ({"up.weight": FP8}, "up.weight_scale"),
    ],
)
def test_a_senseless_global_scale_is_named(tensors, name, value, tmp_path):
    with pytest.raises(
        ValueError, match=re.escape(f"{name}: expected a finite, positive scale, got {value}")
    ):
        load_quantized(save(tensors | {name: torch.tensor(value)}, tmp_path))


def test_a_weight_of_zeros_may_have_a_global_scale_of_zero(tmp_path):
    weight = load_quantized(save(modelopt() | {"up.weight_scale_2": torch.zeros(())}, tmp_path))["up"]
    assert torch.equal(weight.dequantize(), torch.zeros(N, K))


def test_a_recorded_global_scale_counts_while_its_inverse_is_the_stored_one(tmp_path):
    candidates = normal(100).exp2()
    exact = candidates[1 / (1 / candidates) != candidates][0]

    def loaded(stored, record):
        tensors = compressed() | {"up.weight_global_scale": stored.reshape(1)}
        file = save(tensors, tmp_path, metadata={"gemm_amax.global_scales": record})
        return load_quantized(file)["up"].global_scale

    record = json.dumps({"up.weight_global_scale": exact.item()})
    assert loaded(1 / exact, record) == exact
    assert loaded(1 / exact, "{}") == 1 / (1 / exact)
    assert loaded(torch.tensor(4.0), record) == 0.25
    for senseless in ("{", "[1]", '{"up.weight_global_scale": null}'):
        with pytest.raises(ValueError, match=r"model\.safetensors: expected its metadata gemm_amax\.global"):
            loaded(1 / exact, senseless)


def test_a_source_claims_what_is_harmless_and_reads_onto_the_cpu(tmp_path):
    harmless = {
        "up.weight_shape": torch.tensor([N, K]),
        "up.weight_zero_point": torch.zeros(N, 6).to(E4M3),
        "up.k_scale": torch.ones(()),
    }
    others = {"up.bias": normal(N), "attn.v_scale": torch.ones(()), "attn.k_bmm_quantizer._amax": normal(1)}
    files = [
        save(compressed() | harmless, tmp_path, "a.safetensors"),
        save(others, tmp_path, "b.safetensors"),
    ]
    save(modelopt(), tmp_path, "not-asked-for.safetensors")
    with contextlib.ExitStack() as stack, torch.device("meta"):
        [source] = find_sources(Checkpoint.from_files(files, stack))
        weight = source.read()
        assert find_sources(Checkpoint.from_files(files[1:], stack)) == []
    assert (source.key, source.format, source.shape) == ("up.weight", "nvfp4", (N, K))
    assert sorted(source.names) == sorted(compressed() | harmless)
    quantized.Plain("nvfp4", NVFP4.codes, NVFP4.scales, 0.25).check(weight)


def test_elements_in_torchs_own_fp4_dtype(tmp_path):
    tensors = modelopt() | {"up.weight": NVFP4.data.view(torch.float4_e2m1fn_x2)}
    save_file(tensors, tmp_path / "model.safetensors")
    NVFP4.check(load_quantized(tmp_path)["up"])


def test_a_file_for_comfyui_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"model\.safetensors: was exported for ComfyUI"):
        load_quantized(save(modelopt(), tmp_path, metadata={"_quantization_metadata": "{}"}))


def load_transformed(transforms, folder, place="quantization_config"):
    config = {"transform_config": transforms}
    for key in reversed(place.split(".")):
        config = {key: config}
    (folder / "config.json").write_text(json.dumps({"quantization_config": {}} | config))
    return load_quantized(save(compressed(), folder))


def rotation(location):
    return {"config_groups": {"v": {"type": "hadamard", "apply": [{"location": location}]}}}


@pytest.mark.parametrize(
    "place",
    [
        "quantization_config",
        "compression_config",
        "text_config.quantization_config",
        "thinker_config.text_config.quantization_config",
    ],
)
def test_rotated_activations_are_refused_wherever_the_config_is(place, tmp_path):
    for harmless in (None, {}, rotation("weight_input"), rotation("k_cache")):
        assert list(load_transformed(harmless, tmp_path, place)) == ["up"]
    for location in ("input", "output"):
        with pytest.raises(ValueError, match=r"config\.json: its transform_config rotates"):
            load_transformed(rotation(location), tmp_path, place)


@pytest.mark.parametrize(
    "transforms",
    [
        "hadamard",
        [rotation("input")],
        {"v": {"apply": [{"location": "input"}]}},
        {"config_groups": ["v"]},
        {"config_groups": {"v": "hadamard"}},
        {"config_groups": {"v": {"apply": {"location": "input"}}}},
        {"config_groups": {"v": {"apply": ["input"]}}},
        rotation(["input"]),
        rotation("somewhere"),
    ],
    ids=str,
)
def test_a_senseless_transform_config_is_named(transforms, tmp_path):
    with pytest.raises(ValueError, match=r"config\.json: .*transform_config: expected"):
        load_transformed(transforms, tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_shard_is_named(kept, tmp_path):
    shard = save_shards(tmp_path, index=True)[1]
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{shard.name}: truncated"):
        load_quantized(tmp_path)


@pytest.mark.parametrize(("index", "message"), [(True, "00005-of-00005"), (False, "only 4 of the shards")])
def test_a_missing_shard_is_named(index, message, tmp_path):
    save_shards(tmp_path, index)[-1].unlink()
    with pytest.raises(FileNotFoundError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {', f"{INDEX}: not valid JSON"),
        ("[]", f"{INDEX}: expected a JSON object"),
        ("{}", f"{INDEX}: expected a weight_map"),
        ('{"weight_map": {"down.weight": "model.safetensors"}}', "expected the tensor down.weight"),
    ],
)
def test_a_bad_index_is_named(text, message, tmp_path):
    save(modelopt(), tmp_path)
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize("name", ["", "absent"])
def test_nothing_to_read(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=re.escape(str(tmp_path / name))):
        load_quantized(tmp_path / name)
