"""Saving over a folder or a repository: the new model whole, or the old one whole."""

import copy
import gc
import inspect
import io
import itertools
import json
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from gemm_amax.nn import load_quantized, quantize_model
from tests.support.foreign import tiny
from tests.support.models import assert_same_state, layers, logits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

WHOLE, SHARDS = "1GB", "30KB"
plain_from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def quantized(format="mxfp4"):
    return quantize_model(tiny("llama"), format)


def comparable(content):
    """safetensors writes its metadata in any order."""
    if content[8:10] != b'{"' or content[7] != 0:
        return content
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def contents(folder):
    return {file.name: file.is_file() and comparable(file.read_bytes()) for file in folder.iterdir()}


def as_if_fresh(model, tmp_path, **options):
    model.save_pretrained(tmp_path / "fresh", **options)
    return contents(tmp_path / "fresh")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def before_each_call(monkeypatch, owner, name, action):
    """`action` gets the number of the call."""
    original, numbers = getattr(owner, name), itertools.count()

    def call(*arguments, **keywords):
        action(next(numbers))
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call)


def interrupt_at(step):
    def action(number):
        if number == step:
            raise KeyboardInterrupt

    return action


@pytest.mark.parametrize(("first", "second"), [(WHOLE, SHARDS), (SHARDS, WHOLE), (SHARDS, "60KB")])
def test_nothing_of_the_old_model_stays_and_all_else_does(first, second, folder, tmp_path):
    quantized("nvfp4").save_pretrained(folder, max_shard_size=first)
    for name in ("pytorch_model.bin", "hf_quant_config.json", "consolidated.safetensors", "tokenizer.json"):
        (folder / name).write_text("{}")
    (folder / "runs").mkdir()
    (model := quantized()).save_pretrained(folder, max_shard_size=second)
    kept = {"tokenizer.json": b"{}", "runs": False}
    assert contents(folder) == as_if_fresh(model, tmp_path, max_shard_size=second) | kept


def test_shards_of_any_name_go_with_their_index(folder, tmp_path):
    folder.mkdir()
    (folder / "layer_0.safetensors").touch()
    (outside := tmp_path / "outside.safetensors").touch()
    weight_map = {"a": "layer_0.safetensors", "b": "../outside.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (model := quantized()).save_pretrained(folder)
    assert contents(folder) == as_if_fresh(model, tmp_path)
    assert outside.exists()


def test_other_tensors_of_the_users_are_not_taken_for_the_model(folder):
    folder.mkdir()
    save_file(quantized("nvfp4").state_dict(), folder / "backup.safetensors")
    (model := quantized()).save_pretrained(folder)
    assert {name: each.format for name, each in load_quantized(folder).items()} == dict.fromkeys(
        layers(model), "mxfp4"
    )
    assert (folder / "backup.safetensors").exists()


@pytest.mark.parametrize("size", [WHOLE, SHARDS])
@pytest.mark.parametrize("entry", ["quantize_model", "BlockScaledConfig"])
def test_a_model_replaces_the_files_that_it_was_loaded_from(entry, size, folder, tmp_path):
    tiny("llama").save_pretrained(folder, max_shard_size=SHARDS)
    if entry == "quantize_model":
        model = quantize_model(plain_from_pretrained(folder), "mxfp4")
    else:
        model = plain_from_pretrained(folder, quantization_config=hf.BlockScaledConfig("mxfp4"))
    expected = logits(model)
    model.save_pretrained(folder, max_shard_size=size)
    assert contents(folder) == as_if_fresh(model, tmp_path, max_shard_size=size)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(hf.from_pretrained(folder)), expected)


@pytest.mark.parametrize("old", [lambda: tiny("llama"), lambda: quantized("nvfp4")], ids=["dense", "nvfp4"])
def test_an_interrupt_at_the_third_shard_leaves_the_old_model(old, folder, monkeypatch):
    old().save_pretrained(folder, max_shard_size=SHARDS)
    before = contents(folder)
    before_each_call(monkeypatch, transformers.modeling_utils, "safe_save_file", interrupt_at(2))
    with pytest.raises(KeyboardInterrupt):
        quantized().save_pretrained(folder, max_shard_size=SHARDS)
    assert contents(folder) == before


@pytest.mark.parametrize("first", [None, WHOLE, SHARDS])
def test_an_interrupt_at_any_move_leaves_the_old_model(first, folder, monkeypatch):
    folder.mkdir()
    if first:
        quantized("nvfp4").save_pretrained(folder, max_shard_size=first)
    before, model = contents(folder), quantized()
    for step in itertools.count():
        with monkeypatch.context() as patch:
            before_each_call(patch, os, "replace", interrupt_at(step))
            try:
                model.save_pretrained(folder, max_shard_size=SHARDS)
                break
            except KeyboardInterrupt:
                assert contents(folder) == before
    assert step >= len(contents(folder))
    assert_same_state(hf.from_pretrained(folder), model)


def test_after_a_kill_no_reader_gets_a_mix_and_the_old_model_is_not_lost(folder, tmp_path, monkeypatch):
    quantized("nvfp4").save_pretrained(folder, max_shard_size=SHARDS)
    before, model = contents(folder), quantized()
    with monkeypatch.context() as patch:  # each copy is what a kill at that moment would leave
        before_each_call(patch, os, "replace", lambda step: shutil.copytree(folder, tmp_path / f"at {step}"))
        model.save_pretrained(folder, max_shard_size=SHARDS)
    killed = list(tmp_path.glob("at *"))
    assert len(killed) > len(before)
    for each in killed:
        if {name: file for name, file in contents(each).items() if file} != before:
            for reader in (hf.from_pretrained, plain_from_pretrained, load_quantized):
                with pytest.raises((OSError, ValueError)):
                    reader(each)
        with pytest.raises(ValueError, match="size"):  # even a save that fails has put things right
            model.save_pretrained(each, max_shard_size="no size")
        assert contents(each) == before


def test_two_saves_at_once_take_turns(folder, tmp_path):
    models = [quantized("nvfp4"), quantized()]
    expected = [as_if_fresh(each, tmp_path, max_shard_size=SHARDS) for each in models]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: each.save_pretrained(folder, max_shard_size=SHARDS), models))
    assert contents(folder) in expected


def test_a_variant_replaces_only_its_own_files(folder):
    (model := quantized()).save_pretrained(folder)
    other = quantize_model(tiny("llama"), "mxfp4", rounding="mse")
    model.save_pretrained(folder, variant="mse")
    other.save_pretrained(folder, variant="mse", max_shard_size=SHARDS)
    assert_same_state(hf.from_pretrained(folder, variant="mse"), other)
    assert_same_state(hf.from_pretrained(folder), model)


@pytest.mark.parametrize(("theirs", "ours"), [(None, "mxfp4"), ("bf16", None)])
def test_a_variant_that_the_new_config_would_spoil_is_refused(theirs, ours, folder):
    tiny("llama").save_pretrained(folder, variant=theirs)
    before = contents(folder)
    with pytest.raises(ValueError, match="another variant"):
        quantized().save_pretrained(folder, variant=ours)
    assert contents(folder) == before


def test_a_folder_whose_adapter_would_be_added_is_refused(folder):
    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="would add that adapter"):
        quantized().save_pretrained(folder)
    assert list(contents(folder)) == ["adapter_config.json"]


def test_a_file_is_no_folder(folder):
    folder.touch()
    with pytest.raises(NotADirectoryError, match="expected a folder"):
        quantized().save_pretrained(folder)


def test_other_processes_change_nothing(folder):
    tiny("llama").save_pretrained(folder, max_shard_size=SHARDS)
    before = contents(folder)
    quantized().save_pretrained(folder, False)
    assert contents(folder) == before


def unpickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_a_copy_saves_itself_in_the_same_way(duplicate, folder):
    (original := quantized()).save_pretrained(folder)
    model = duplicate(original)
    model.model.norm.weight.mul_(2)
    model.save_pretrained(folder, max_shard_size=SHARDS)
    assert_same_state(hf.from_pretrained(folder), model)


def test_a_model_is_freed_as_soon_as_it_is_dropped(folder):
    (model := quantized()).save_pretrained(folder)
    gc.collect()
    gc.disable()
    try:
        layer = weakref.ref(model.model.layers[0].mlp.up_proj)
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_the_signature_is_that_of_transformers():
    assert inspect.signature(quantized().save_pretrained) == inspect.signature(tiny("llama").save_pretrained)


@pytest.fixture
def hub(monkeypatch):
    """The files of one repository, by name. Nothing reaches the network."""
    import huggingface_hub

    files = {}

    def create_commit(_, repo_id, operations, **__):
        assert repo_id == "model"
        for each in operations:
            with each.as_file() as file:
                files[each.path_in_repo] = comparable(file.read())

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    api = huggingface_hub.HfApi
    monkeypatch.setattr(api, "create_repo", lambda _, repo_id, **__: SimpleNamespace(repo_id=repo_id))
    monkeypatch.setattr(api, "list_repo_files", lambda *_, **__: list(files))
    monkeypatch.setattr(api, "create_commit", create_commit)
    for module in (transformers.modeling_utils, transformers.utils.hub):
        card = huggingface_hub.ModelCard("A card")
        monkeypatch.setattr(module, "create_and_tag_model_card", lambda *_, card=card, **__: card)
    return files


def test_pushing_uploads_the_new_files_alone(hub, folder):
    tiny("llama").save_pretrained(folder, max_shard_size=SHARDS)
    (folder / "notes.txt").write_text("private")
    quantized().save_pretrained(folder, push_to_hub=True)
    assert hub.keys() == {"README.md", "config.json", "generation_config.json", "model.safetensors"}
    assert contents(folder) == hub | {"notes.txt": b"private"}


@pytest.mark.parametrize(("first", "second"), [(WHOLE, SHARDS), (SHARDS, WHOLE)])
def test_a_repository_whose_files_would_hide_the_new_ones_is_refused(first, second, hub, folder):
    for format in ("mxfp8", "nvfp4"):
        quantized(format).push_to_hub("model", max_shard_size=first)
    before, model = dict(hub), quantized()
    with pytest.raises(ValueError, match="readers would take in place"):
        model.push_to_hub("model", max_shard_size=second)
    with pytest.raises(ValueError, match="readers would take in place"):
        model.save_pretrained(folder, push_to_hub=True, max_shard_size=second)
    assert hub == before
    assert_same_state(hf.from_pretrained(folder), model)
