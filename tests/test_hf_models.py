"""transformers' models through quantize, generate, save and load."""

import copy
import json

import pytest
import torch

from gemm_amax import Gated
from gemm_amax.nn import BlockScaledExperts, quantize_model
from tests.foreign import stored, tiny
from tests.models import (
    ARCHITECTURES,
    SAME_WEIGHTS,
    TOKENS,
    assert_same_state,
    dense_matrices,
    dequantized,
    error,
    layers,
    logits,
)

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:quantize_model", "error:BlockScaledConfig")
FORMATS = ("nvfp4", "mxfp4", "mxfp8")
LOOKUPS_AND_ROUTERS = {"embed_tokens.weight", "wte.weight", "wpe.weight", "gate.weight", "router.weight"}
plain_from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantize_generate_save_and_load(architecture, format, device, tmp_path):
    dense = tiny(architecture).to(device)
    model = quantize_model(copy.deepcopy(dense), format)
    assert dense_matrices(model) <= LOOKUPS_AND_ROUTERS
    assert error(logits(copy.deepcopy(model).float()), logits(dequantized(model, dense))) < SAME_WEIGHTS

    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    loaded, report = hf.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert_same_state(loaded, model)
    assert torch.equal(logits(loaded), logits(model))
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(TOKENS).to(device)}
    assert torch.equal(*(each.generate(TOKENS.to(device), **options) for each in (loaded, model)))

    loaded.save_pretrained(tmp_path / "again")
    first, second = stored(tmp_path), stored(tmp_path / "again")
    assert first.keys() == second.keys()
    assert all(
        torch.equal(first[name].view(torch.uint8), second[name].view(torch.uint8))
        for name in first
        if first[name].dim()
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantizing_while_loading_gives_the_same_model(architecture, device, tmp_path):
    tiny(architecture).save_pretrained(tmp_path)
    options = {"activations": "nvfp4", "precision": "fast", "rounding": "mse"}
    config = hf.BlockScaledConfig("nvfp4", modules_to_not_convert=[], **options)
    model, report = plain_from_pretrained(
        tmp_path, quantization_config=config, device_map=device, output_loading_info=True
    )
    expected = quantize_model(plain_from_pretrained(tmp_path).to(device), "nvfp4", **options)
    assert not any(report.values())
    assert_same_state(model, expected)
    assert torch.equal(logits(model), logits(expected))
    assert {(each.activations, each.precision) for each in layers(model).values()} == {("nvfp4", "fast")}
