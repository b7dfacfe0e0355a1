"""A matrix for each expert, as quantizers write it, in models whose dense files are fused."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file

from gemm_amax.nn import BlockScaledExperts
from tests.support import foreign, quantized
from tests.support.foreign import tiny
from tests.support.models import SAME_WEIGHTS, error, layers, logits
from tests.support.stored_weights import modelopt

pytest.importorskip("transformers")
from gemm_amax import hf

pytestmark = pytest.mark.filterwarnings(r"error:\d+ quantized weight")
HALVES, PAIRS = (lambda rows: rows.chunk(2)), (lambda rows: (rows[0::2], rows[1::2]))
# By model: whether its experts are (E, K, N), how their gate and up come apart, and its settings.
MODELS = {
    "gemma4_text": (False, HALVES, {}),
    "gpt_oss": (True, PAIRS, {}),
    "granitemoe": (False, HALVES, {"num_local_experts": 4, "attention_multiplier": 0.1}),
    "mixtral": (False, HALVES, {}),  # whose rule knows only w1, w2 and w3
    "llama4_text": (True, HALVES, {}),
}


def write_apart(model_type, folder, is_quantized=lambda layer: True, **settings):
    """Returns the dense model that has the same values."""
    is_transposed, cut, sizes = MODELS[model_type]
    dense = tiny(model_type, **sizes | settings).float()
    tensors = {}
    for name, parameter in dense.state_dict().items():
        match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)
        if not match:
            tensors[name] = parameter
            continue
        for number, expert in enumerate(parameter.mT if is_transposed and not match[3] else parameter):
            parts = (
                zip(("gate", "up"), cut(expert), strict=True) if match[2] == "gate_up" else [("down", expert)]
            )
            for projection, rows in parts:
                layer = f"{match[1]}.{number}.{projection}_proj"
                if match[3] or not is_quantized(layer):
                    tensors[f"{layer}.{'bias' if match[3] else 'weight'}"] = rows
                else:
                    rows.copy_((plain := quantized.quantize(rows, "nvfp4")).dequantize())
                    tensors |= foreign.without(modelopt(plain, layer), "bias")
    dense.config.save_pretrained(folder)
    tensors = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return dense


def load_beside(dense, folder, **options):
    model, report = hf.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not any(report.values())
    assert error(logits(model), logits(dense)) < SAME_WEIGHTS
    return model


@pytest.mark.parametrize("model_type", [name for name in MODELS if name != "llama4_text"])
def test_they_become_one_layer_and_can_be_saved_again(model_type, tmp_path):
    model = load_beside(write_apart(model_type, tmp_path), tmp_path)
    assert [isinstance(layer, BlockScaledExperts) for layer in layers(model).values()] == [True]
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(hf.from_pretrained(tmp_path / "again", dtype=torch.float32)), logits(model))


def test_gemma_4_as_modelopt_writes_it(tmp_path):
    dense = tiny("gemma4_text")
    weights = foreign.write_modelopt(dense, tmp_path, "NVFP4_DEFAULT_CFG")
    twin = copy.deepcopy(dense).float()
    for name, weight in weights.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            experts, number = twin.get_submodule(match[1]), int(match[2])
            gate, up = experts.gate_up_proj[number].chunk(2)
            {"gate": gate, "up": up, "down": experts.down_proj[number]}[match[3]].copy_(weight)
        else:
            twin.get_parameter(name).copy_(weight)
    assert isinstance(load_beside(twin, tmp_path).model.layers[0].experts, BlockScaledExperts)


@pytest.mark.parametrize(
    ("model_type", "is_quantized"),
    [("llama4_text", lambda layer: True), ("gpt_oss", lambda layer: ".experts.1." not in layer)],
)
def test_what_no_layer_can_hold_is_expanded(model_type, is_quantized, tmp_path):
    dense = write_apart(model_type, tmp_path, is_quantized)
    with pytest.warns(UserWarning, match="^2 quantized .* no block-scaled layer"):
        load_beside(dense, tmp_path)


@pytest.mark.parametrize("model_type", ["gemma4_text", "gpt_oss"])
def test_those_that_the_writer_left_dense_are_joined_too(model_type, tmp_path):
    dense = write_apart(model_type, tmp_path, lambda layer: ".layers.1." in layer, num_hidden_layers=2)
    assert len(layers(load_beside(dense, tmp_path))) == 1


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (r"experts\.\d\.up_proj", r"gate_up_proj: .* no tensor for its part .*\*\.up_proj\.weight"),
        (r"experts\.2\.", r"experts\.2\.gate_proj\.weight: the checkpoint has no such tensor"),
        (r"experts\.3\.up_proj\.bias", r"experts\.3\.up_proj\.bias: the checkpoint has no such tensor"),
        (r"down_proj\.bias", r"experts\.down_proj_bias: the checkpoint has no tensor"),
    ],
)
def test_a_missing_part_is_named(part, message, tmp_path):
    write_apart("gpt_oss", tmp_path)
    foreign.rewrite(tmp_path, lambda tensors: foreign.without(tensors, part))
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(tmp_path)


def test_an_expert_too_many_is_not_dropped(tmp_path):
    def with_a_fifth(tensors):
        fourth = {name: each for name, each in tensors.items() if ".experts.3." in name}
        return tensors | {name.replace(".3.", ".4."): each.clone() for name, each in fourth.items()}

    write_apart("gemma4_text", tmp_path)
    foreign.rewrite(tmp_path, with_a_fifth)
    with pytest.raises(ValueError, match=r"the shape \(4, 128, 128\), got \(5, 128, 128\)"):
        hf.from_pretrained(tmp_path)
