"""However a layer gets into another library's model, no reader of the saved files draws its weight anew."""

import copy
import gc
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from gemm_amax.nn import BlockScaledLinear, load_quantized, quantize_model
from tests.support.calls import ROOT
from tests.support.foreign import tiny
from tests.support.models import assert_same_state, error, logits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402
from tests.support import architectures  # noqa: E402

DOWN = "model.layers.0.mlp.down_proj"
KEYS = {"weight_format", "weight_elements", "weight_block_scales", "bias"}
plain_from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def put_in(model, name, **options):
    model.set_submodule(name, BlockScaledLinear.from_linear(model.get_submodule(name), "mxfp4", **options))
    return model


def keys_of(name, model):
    return {key.removeprefix(name + ".") for key in model.state_dict() if key.startswith(name + ".")}


@pytest.mark.parametrize("source", ["built", "loaded", "copied"])
def test_a_layer_that_is_put_in_by_hand_is_saved_like_any_other(source, tmp_path):
    (model := tiny("llama", mlp_bias=True)).save_pretrained(tmp_path)
    if source != "built":
        model = plain_from_pretrained(tmp_path) if source == "loaded" else copy.deepcopy(model)
    put_in(model, DOWN, precision="fast").save_pretrained(tmp_path)
    assert keys_of(DOWN, model) == KEYS
    assert error(logits(plain_from_pretrained(tmp_path)), logits(model)) < 2.0**-6
    assert_same_state(again := hf.from_pretrained(tmp_path), model)
    assert again.get_submodule(DOWN).precision == "fast"


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("masked/bert/BertForMaskedLM", "bert.encoder.layer.0.intermediate"),
        ("multimodal/llava/LlavaForConditionalGeneration", "model.vision_tower"),
        ("multimodal/llava/LlavaForConditionalGeneration", "model.multi_modal_projector"),
    ],
    ids=["no config", "a config of its own", "a projector"],
)
def test_a_model_of_which_a_part_is_quantized_saves_it(name, part, tmp_path):
    model = architectures.build(name)
    quantize_model(model.get_submodule(part), "mxfp4")
    model.save_pretrained(tmp_path)
    assert "quantization_config" in json.loads((tmp_path / "config.json").read_text())
    assert_same_state(hf.from_pretrained(tmp_path, auto_class=type(model)), model)
    assert not getattr(model, "is_quantized", False)  # Trainer may train the rest


def test_a_model_that_is_built_around_a_quantized_one_saves_it(tmp_path):
    encoder = quantize_model(architectures.build("masked/bert/BertForMaskedLM").bert, "mxfp4")
    config = copy.deepcopy(encoder.config)
    config.is_decoder = config.add_cross_attention = True
    decoder = transformers.BertLMHeadModel(config).bfloat16()
    transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder).save_pretrained(tmp_path)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert "decoder.bert.encoder.layer.0.output.dense" in ignored
    assert "encoder.encoder.layer.0.output.dense" not in ignored


def test_a_model_that_the_collector_hides_is_guarded(tmp_path):
    model = tiny("llama")
    gc.freeze()
    try:
        put_in(model, DOWN).save_pretrained(tmp_path)
    finally:
        gc.unfreeze()
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        plain_from_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path), put_in(tiny("llama"), DOWN))


class ModelMixin(nn.Module):
    """It saves and loads as diffusers' does, which raises on a wrong shape but not on a missing key."""

    def __init__(self):
        super().__init__()
        self.proj_in, self.to_out = nn.Linear(64, 64), nn.ModuleList([nn.Linear(64, 64), nn.Dropout()])

    def save_pretrained(self, folder):
        save_file(self.state_dict(), folder / "model.safetensors")

    @classmethod
    def from_pretrained(cls, folder):
        cls().load_state_dict(load_file(folder / "model.safetensors"), strict=False)


@pytest.fixture(params=["diffusers", "huggingface_hub"])
def model_class(request, monkeypatch):
    if request.param == "diffusers":
        monkeypatch.setitem(
            sys.modules, "diffusers.models.modeling_utils", SimpleNamespace(ModelMixin=ModelMixin)
        )
        return ModelMixin
    from huggingface_hub import PyTorchModelHubMixin

    class Model(nn.Module, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.to_out = ModelMixin().to_out

    return Model


@pytest.mark.parametrize(
    "change",
    [
        lambda model: quantize_model(model, "mxfp4"),
        lambda model: quantize_model(model.to_out, "mxfp4"),
        lambda model: put_in(model, "to_out.0"),
    ],
    ids=["whole", "a part", "by hand"],
)
def test_other_libraries_loaders_raise_and_ours_do_not(change, model_class, tmp_path):
    model, skeleton = model_class(), model_class()
    change(model), change(skeleton)
    copy.deepcopy(model).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"size mismatch for to_out\.0\.weight"):
        model_class.from_pretrained(tmp_path)
    skeleton.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same_state(skeleton, model)
    assert torch.equal(load_quantized(tmp_path)["to_out.0"].dequantize(), model.to_out[0].weight.dequantize())


def test_an_ordinary_model_keeps_its_keys(model_class):
    bystander = model_class()
    for model in (
        quantize_model(nn.Sequential(nn.Linear(64, 64)), "mxfp4"),
        put_in(nn.Sequential(nn.Linear(64, 64)), "0"),
    ):
        assert keys_of("0", model) == KEYS
    assert not bystander._state_dict_hooks


def test_importing_installs_no_hook():
    code = "import torch, gemm_amax.nn; assert not torch.nn.modules.module._global_module_registration_hooks"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
