"""States that an earlier release stored, and that today's default skeleton does not fit."""

import functools
import json
import re

import pytest
import torch
from safetensors.torch import load_file

from gemm_amax.nn import quantize_model
from tests.support.calls import ROOT
from tests.support.foreign import tiny
from tests.support.models import assert_same_state, error, layers, logits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model")


def opened_as_the_error_says(build, format, state, **options):
    """Each error has a call that fits better than the one before. Returns the model, and how many it took."""
    model, calls = quantize_model(build(), format), 0
    while True:
        try:
            model.load_state_dict(state, **options)
        except RuntimeError as failure:
            call = max(re.findall(r"`(quantize_model\(.*?)`", str(failure)), key=len)
            model, calls = (
                eval(call, {"quantize_model": quantize_model, "model": build(), "torch": torch}),
                calls + 1,
            )
            assert calls <= 2
        else:
            return model, calls


@pytest.mark.parametrize("name", ["first_release", "own_v1"])
def test_stored_states_with_a_quantized_head_open_as_the_error_says(name):
    folder = ROOT / "tests" / "data" / "saved_models" / name
    config, state = transformers.AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    vars(config).pop("quantization_config", None)
    build = functools.partial(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.float32)
    if name == "first_release":  # The files have a matrix for each expert, and its state_dict had them fused.
        loaded = hf.from_pretrained(folder, dtype=torch.float32).state_dict()
        state = {key: state.get(key, tensor) for key, tensor in loaded.items()}
    model, calls = opened_as_the_error_says(lambda: build().eval(), "nvfp4", state)
    expected = json.loads((folder / "logits.json").read_text())
    for layer in layers(model).values():
        layer.activations, layer.precision = expected["options"]
    assert calls == 1
    assert error(logits(model)[0, -1], torch.tensor(expected["logits"])) < 1e-4


@pytest.mark.parametrize("options", [{}, {"assign": True}, {"strict": False}], ids=str)
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_oss", "qwen3_moe"])
def test_a_state_with_dense_experts_or_conv1d_opens_as_the_error_says(architecture, options):
    """As version 0.1 left them."""
    choice = {"quantize_head": True, "filter_fn": lambda layer, _: type(layer) is torch.nn.Linear}
    old = quantize_model(tiny(architecture), "nvfp4", **choice)
    model, calls = opened_as_the_error_says(lambda: tiny(architecture), "nvfp4", old.state_dict(), **options)
    assert calls == 1
    assert_same_state(model, old)


def test_a_state_with_quantized_layers_that_transformers_keeps_in_float32_opens_as_the_error_says():
    def build():
        return transformers.T5EncoderModel(
            transformers.T5Config(vocab_size=64, d_model=64, d_ff=96, num_layers=1)
        ).half()

    old = quantize_model(build().float(), "mxfp8").half()
    model, calls = opened_as_the_error_says(build, "mxfp8", old.state_dict())
    assert calls == 1
    assert_same_state(model.half(), old)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_a_dense_head_takes_no_elements_for_its_values(format, tmp_path):
    quantize_model(tiny("llama"), format, quantize_head=True).save_pretrained(tmp_path)
    model = quantize_model(tiny("llama"), format)
    with pytest.raises(RuntimeError, match=r"lm_head\.weight_.*quantize_head=True"):
        model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(model.lm_head.weight, tiny("llama").lm_head.weight)
