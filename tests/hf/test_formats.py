"""`format` as a mapping, in both entries."""

import pytest
import torch

from gemm_amax.nn import quantize_model
from tests.support.foreign import tiny
from tests.support.models import assert_same_state, error, layers, logits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

MIXED = {"o_proj": None, "down_proj": "mxfp8", r"model\.layers\.\d+\.mlp": "mxfp4", ".*": "nvfp4"}


def formats(model):
    return {name: next(layer.parameters()).format for name, layer in layers(model).items()}


def as_it_loads(architecture, format, folder, **options):
    tiny(architecture).save_pretrained(folder)
    return hf.from_pretrained(folder, quantization_config=hf.BlockScaledConfig(format, **options))


def in_memory(architecture, format, folder, **options):
    return quantize_model(tiny(architecture), format, **options)


def test_each_layer_has_the_bits_of_its_first_pattern():
    model = quantize_model(tiny("llama"), MIXED)
    expected = tiny("llama")
    for format, ends in {"mxfp8": "down_proj", "mxfp4": ("gate_proj", "up_proj")}.items():
        quantize_model(expected, format, filter_fn=lambda _, name, ends=ends: name.endswith(ends))
    quantize_model(expected, "nvfp4", filter_fn=lambda _, name: "o_proj" not in name)
    assert set(formats(model).values()) == {"mxfp8", "mxfp4", "nvfp4"}
    assert_same_state(model, expected)


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_both_entries_give_the_same_bits(architecture, tmp_path):
    format = {"down_proj": "mxfp8", "o_proj": None, ".*": "nvfp4"}
    model = as_it_loads(architecture, format, tmp_path)
    assert set(formats(model).values()) == {"mxfp8", "nvfp4"}
    assert_same_state(model, quantize_model(tiny(architecture), format))


def test_a_whole_name_comes_first_and_what_nothing_matches_stays():
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(12)))
    quantize_model(model, {"0": "mxfp8", "10": "nvfp4"})
    assert formats(model) == {"0": "mxfp8", "10": "nvfp4"}


def test_a_mixed_model_is_saved_for_every_reader(tmp_path):
    (model := quantize_model(tiny("llama"), MIXED)).save_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path), model)
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 2.0**-6


@pytest.mark.parametrize("entry", [in_memory, as_it_loads])
@pytest.mark.parametrize(
    ("format", "message"),
    [
        ({"dwn_proj": "mxfp8", ".*": "nvfp4"}, "'dwn_proj' matches no module.*did you mean 'down_proj'"),
        ({"dwn_proj": None, ".*": "nvfp4"}, "'dwn_proj' matches no module"),
        ({".*": "nvfp4", "down_proj": None}, "other patterns take every layer that 'down_proj' matches"),
        ({"lm_head": "mxfp8", ".*": "nvfp4"}, "'lm_head' matches no layer that can be.*quantize_head"),
        ({"*": "nvfp4"}, "no regular expression"),
        ({"mlp": "int4"}, "format: expected.*int4"),
        ({"mlp": None}, "a format for at least one pattern"),
        ({0: "nvfp4"}, "names as keys"),
    ],
)
def test_a_mapping_that_would_not_do_what_it_says_is_refused(entry, format, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        entry("llama", format, tmp_path)


def test_activations_must_go_with_every_format():
    with pytest.raises(ValueError, match="activations, for mxfp8 weights"):
        quantize_model(tiny("llama"), MIXED, activations="nvfp4")


@pytest.mark.parametrize("entry", [in_memory, as_it_loads])
def test_joined_projections_in_two_formats_give_a_warning(entry, tmp_path):
    with pytest.warns(UserWarning, match="v_proj is mxfp8. Engines join"):
        entry("llama", {"v_proj": "mxfp8", ".*": "nvfp4"}, tmp_path)
