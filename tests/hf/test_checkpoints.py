"""`hf.from_pretrained` on what other libraries write, beside those libraries' own dequantized models."""

import pytest
import torch

from tests.support import foreign
from tests.support.foreign import dense_model, stored, tiny
from tests.support.models import SAME_WEIGHTS, dense_matrices, error, layers, logits, weights

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings(r"error:\d+ quantized weight")
NEVER_QUANTIZED = {"embed_tokens.weight", "lm_head.weight", "gate.weight", "router.weight"}
IN_SHARDS = {"max_shard_size": "60KB"}


def case(architecture, write, *arguments, formats, **options):
    words = [architecture, write.__name__.removeprefix("write_"), *arguments, *map(str, options.values())]
    return pytest.param(
        architecture, lambda *first: write(*first, *arguments, **options), formats, id="-".join(words)
    )


def formats_of(model):
    return {weight.format for weight in weights(model)}


def load_beside_oracle(folder, weights, **options):
    model, report = hf.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not any(report.values())
    assert error(logits(model), logits(dense_model(folder, weights))) < SAME_WEIGHTS
    return model


MODELOPT, COMPRESSED = foreign.write_modelopt, foreign.write_compressed_tensors
MIXED = {"nvfp4", "mxfp8"}


@pytest.mark.parametrize(
    ("architecture", "write", "formats"),
    [
        case("llama", MODELOPT, "NVFP4_DEFAULT_CFG", formats={"nvfp4"}, kv_cache="FP8_KV_CFG", **IN_SHARDS),
        case("llama", MODELOPT, "MXFP8_DEFAULT_CFG", formats={"mxfp8"}),
        *(
            case(architecture, MODELOPT, "NVFP4_DEFAULT_CFG", attention="FP8_DEFAULT_CFG", formats=MIXED)
            for architecture in ("qwen3_moe", "mixtral", "gpt_oss")
        ),
        case("qwen3_moe", COMPRESSED, "NVFP4", attention="FP8_DYNAMIC", formats=MIXED, **IN_SHARDS),
        case("mixtral", COMPRESSED, "MXFP4A16", attention="FP8", formats={"mxfp4", "mxfp8"}),
        case("deepseek_v3", COMPRESSED, "NVFP4A16", formats={"nvfp4"}),
        case("qwen3_moe", foreign.write_block_fp8, "ue8m0", formats={"mxfp8"}),
        case("mixtral", foreign.write_transformers_fp8, "ue8m0", formats={"mxfp8"}),
    ],
)
def test_every_layer_runs_quantized_and_matches_the_librarys_own(
    architecture, write, formats, device, tmp_path
):
    model = load_beside_oracle(tmp_path, write(tiny(architecture), tmp_path), device_map=device)
    assert formats_of(model) == formats
    assert dense_matrices(model) <= NEVER_QUANTIZED
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(hf.from_pretrained(tmp_path / "again", device_map=device)), logits(model))


def test_gpt_oss_keeps_its_bytes_and_may_have_its_attention_quantized_too(tmp_path):
    model = load_beside_oracle(tmp_path, foreign.write_gpt_oss(tiny("gpt_oss"), tmp_path, **IN_SHARDS))
    ((name, experts),) = layers(model).items()
    tensors = stored(tmp_path)
    assert torch.equal(
        experts.gate_up.data.view(torch.uint8), tensors[f"{name}.gate_up_proj_blocks"].flatten(2)
    )
    assert torch.equal(experts.down.scales.view(torch.uint8), tensors[f"{name}.down_proj_scales"])
    model = hf.from_pretrained(tmp_path, quantization_config=hf.BlockScaledConfig("mxfp8"))
    assert (formats_of(model), len(layers(model))) == ({"mxfp4", "mxfp8"}, 5)


@pytest.mark.parametrize(
    ("architecture", "write", "message"),
    [
        ("qwen3_moe", foreign.write_block_fp8, "^6 quantized .* no powers of two"),
        ("mixtral", foreign.write_transformers_fp8, "^6 quantized .* no powers of two"),
        (
            "llama4_text",
            lambda *first: MODELOPT(*first, "NVFP4_DEFAULT_CFG"),
            "^2 quantized .* no block-scaled layer",
        ),
    ],
)
def test_what_no_layer_can_hold_is_expanded_with_one_warning(architecture, write, message, tmp_path):
    weights = write(tiny(architecture), tmp_path)
    with pytest.warns(UserWarning, match=message) as caught:
        load_beside_oracle(tmp_path, weights)
    assert sum("expanded" in str(each.message) for each in caught) == 1


def test_activations_go_to_the_layers_that_can_take_them(tmp_path):
    COMPRESSED(tiny("llama"), tmp_path, "NVFP4", attention="FP8")
    with pytest.warns(UserWarning, match=r"4 layer\(s\) take their input as it is"):
        model = hf.from_pretrained(tmp_path, activations="nvfp4")
    assert {(each.format, each.activations) for each in layers(model).values()} == {
        ("nvfp4", "nvfp4"),
        ("mxfp8", None),
    }
    with pytest.raises(ValueError, match=r"^activations: mxfp4 activations do not go with"):
        hf.from_pretrained(tmp_path, activations="mxfp4")


def test_another_head_and_changes_to_the_config(tmp_path):
    COMPRESSED(tiny("llama"), tmp_path, "NVFP4A16")
    auto_class = transformers.AutoModelForSequenceClassification
    model = hf.from_pretrained(tmp_path, auto_class=auto_class, num_labels=3, attn_implementation="eager")
    assert (model.score.weight.shape, model.config._attn_implementation, len(layers(model))) == (
        (3, 128),
        "eager",
        7,
    )


def edit_tensors(change):
    return lambda folder: foreign.rewrite(folder, change)


def without(part):
    return edit_tensors(lambda tensors: foreign.without(tensors, part))


def edit_config(**changes):
    return lambda folder: foreign.reconfigure(folder, **changes)


ROTATING = {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}
FAULTS = {
    "a layer is missing": (without("o_proj"), r"o_proj\.weight: the checkpoint has no tensor"),
    "an expert is missing": (
        without("experts.2."),
        r"gate_up_proj the shape \(4, 384, 128\), got \(3, 384, 128\)",
    ),
    "a projection is missing": (without("experts.2.up_proj"), "gate_up_proj"),
    "a scale is missing": (without("q_proj.weight_scale"), r"q_proj\.weight_scale: missing"),
    "another size": (edit_config(moe_intermediate_size=64), "expected to give .* the shape"),
    "other names": (
        edit_tensors(lambda tensors: {name.replace("o_proj", "out"): each for name, each in tensors.items()}),
        r"no place for the quantized .*\.out\.weight",
    ),
    "rotated inputs": (edit_config(compression_config=ROTATING), "rotates activations"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_cannot_be_right_is_refused_by_name(fault, tmp_path):
    COMPRESSED(tiny("qwen3_moe"), tmp_path, "NVFP4A16")
    edit, message = FAULTS[fault]
    edit(tmp_path)
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(tmp_path)


def test_experts_that_are_stored_one_by_one_under_unknown_names_are_refused(tmp_path):
    COMPRESSED(tiny("mixtral"), tmp_path, "NVFP4A16")
    edit_tensors(lambda tensors: {name.replace(".w2.", ".out."): each for name, each in tensors.items()})(
        tmp_path
    )
    with pytest.raises(ValueError, match=r"experts\.down_proj: the checkpoint has no tensor"):
        hf.from_pretrained(tmp_path)
