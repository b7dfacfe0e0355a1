"""Where a model goes as it loads, how much memory that takes, and bad arguments."""

import copy
import pickle
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gemm_amax.nn import quantize_model
from tests.support.calls import python
from tests.support.foreign import tiny, write_block_fp8
from tests.support.models import assert_same_state, layers, logits, weights

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

plain_from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def loader(how, dense, folder):
    """It takes the keywords of `from_pretrained`."""
    if how == "dense":
        dense.save_pretrained(folder)
        config = hf.BlockScaledConfig("nvfp4")
        return lambda **options: plain_from_pretrained(folder, quantization_config=config, **options)
    if how == "expanded":
        write_block_fp8(dense, folder)
    else:
        quantize_model(dense, "nvfp4").save_pretrained(folder)
    return lambda **options: hf.from_pretrained(folder, **options)


def size(model):
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


class Peak(TorchDispatchMode):
    """Of the bytes that torch's operators have returned and that are still held."""

    def __init__(self):
        super().__init__()
        self.held, self.most = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for each in tree_leaves(result):
            if (
                isinstance(each, torch.Tensor)
                and not each.is_meta
                and function is not torch.ops.aten.set_.source_Storage
            ):
                storage = each.untyped_storage()
                if id(storage) not in self.held and storage.resizable():  # not a mapped file
                    self.held[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.held.pop, id(storage))
        self.most = max(self.most, sum(self.held.values()))
        return result


@pytest.mark.parametrize("how", ["dense", "stored"])
def test_the_peak_is_the_quantized_model_and_one_layer(how, tmp_path):
    dense = tiny("qwen3_moe", num_hidden_layers=12)
    one_layer, load = size(dense.model.layers[0]), loader(how, dense, tmp_path)
    with Peak() as peak:
        model = load()
    assert 0.9 * size(layers(model)["model.layers.0.mlp.experts"]) * 12 < peak.most
    assert peak.most < size(model) + 1.5 * one_layer < 6 * one_layer


@pytest.mark.filterwarnings(r"ignore:\d+ quantized weight", "ignore:Attempting to save")
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize(
    ("architecture", "how"),
    [("gpt_oss", "dense"), ("gpt_oss", "stored"), ("mixtral", "stored"), ("qwen3_moe", "expanded")],
)
def test_offloading(architecture, how, place, device, tmp_path):
    load = loader(how, tiny(architecture, num_hidden_layers=2), tmp_path / "model")
    expected = load(device_map=device)
    others = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(others, 0 if device == "cuda" else "cpu") | {"model.layers.1": place}
    model = load(device_map=device_map, offload_folder=tmp_path / "offload")
    for _ in range(2):
        assert torch.equal(logits(model), logits(expected))
    for name, layer in layers(model).items():
        is_offloaded = name.startswith("model.layers.1")
        for part in (
            part for weight in weights(layer) for part in (weight._elements, weight._blocked_scales)
        ):
            assert part.device.type == ("cpu" if is_offloaded else device)
            assert part.untyped_storage().resizable() != (is_offloaded and place == "disk")
    if layers(model):
        model.save_pretrained(tmp_path / "again")
        assert_same_state(hf.from_pretrained(tmp_path / "again"), expected)


def test_an_automatic_device_map_counts_the_quantized_size(tmp_path):
    dense = tiny("qwen3_moe", num_hidden_layers=8)
    half, load = size(dense) // 2, loader("dense", dense, tmp_path / "model")
    options = {"device_map": "auto", "offload_folder": tmp_path / "offload"}
    whole = load(max_memory={"cpu": half}, **options)
    partly = load(max_memory={"cpu": half // 3}, **options)
    assert "disk" not in getattr(whole, "hf_device_map", {}).values()
    assert set(partly.hf_device_map.values()) == {"cpu", "disk"}
    assert torch.equal(logits(partly), logits(whole))


def test_the_disk_needs_a_folder(tmp_path):
    with pytest.raises(ValueError, match=r"^offload_folder: expected a folder"):
        loader("stored", tiny("llama"), tmp_path)(device_map={"": "disk"})


def test_a_pickled_dense_checkpoint(tmp_path):
    dense = tiny("llama")
    dense.config.save_pretrained(tmp_path)
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    config = hf.BlockScaledConfig("mxfp4", modules_to_not_convert=[])
    assert_same_state(
        plain_from_pretrained(tmp_path, quantization_config=config), quantize_model(dense, "mxfp4")
    )


def test_a_loaded_model_can_be_copied_and_pickled_and_trains_after_inference_mode(tmp_path):
    with torch.inference_mode():
        model = loader("stored", tiny("gpt_oss"), tmp_path / "first")()
    assert not any(each.is_inference() or each._elements.is_inference() for each in weights(model))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))


def test_the_config_is_a_value():
    config = hf.BlockScaledConfig("mxfp4", activations="mxfp8", modules_to_not_convert=["a"])
    assert hf.BlockScaledConfig.from_dict(config.to_dict()) == config != hf.BlockScaledConfig("mxfp4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4"}, "format"),
        ({"format": "nvfp4", "activations": "mxfp8"}, "activations"),
        ({"format": "nvfp4", "precision": "high"}, "precision"),
        ({"format": "nvfp4", "rounding": "up"}, "rounding"),
        ({"format": "nvfp4", "modules_to_not_convert": "lm_head"}, "modules_to_not_convert"),
        ({"format": "nvfp4", "modules_to_not_convert": ["*.mlp"]}, "modules_to_not_convert"),
    ],
)
def test_a_bad_config_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        hf.BlockScaledConfig(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "If it is dense, pass quantization_config"),
        ({"activations": "fp8"}, "^activations"),
        ({"precision": None}, "^precision"),
        ({"quantization_config": {"format": "nvfp4"}}, "^quantization_config"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(tmp_path, **options)


def test_without_transformers_only_hf_is_missing():
    script = """
import sys, torch
sys.modules["transformers"] = None
from gemm_amax.nn import quantize_model
print(type(quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), "nvfp4")[0]).__name__)
try:
    import gemm_amax.hf
except ImportError as error:
    print(error)
"""
    first, second = python("-c", script).splitlines()
    assert first == "BlockScaledLinear"
    folder, extra = re.fullmatch(r".*pip install '(.*)\[(\w+)\]'", second).groups()
    project = (Path(__file__).parents[2] / folder / "pyproject.toml").read_text()
    assert re.search(rf'^{extra} = \[[^]]*"transformers', project, re.MULTILINE)
