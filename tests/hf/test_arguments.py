"""What `save_pretrained` is given is used or refused, and the trainers that call it work."""

import pytest
import torch
from safetensors.torch import load_file

from gemm_amax.nn import quantize_model
from tests.support.foreign import stored, tiny
from tests.support.models import TOKENS, assert_same_state, logits

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from gemm_amax import hf  # noqa: E402

UP = "model.layers.0.mlp.up_proj.weight"


def quantized(architecture="llama", format="mxfp4", **options):
    return quantize_model(tiny(architecture), format, **options)


def lora():
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2"])
def test_the_state_that_is_given_is_saved(architecture, tmp_path):
    other = tiny(architecture)
    for each in other.parameters():
        each.mul_(1.5)
    state = quantize_model(other, "nvfp4").state_dict() | {"value_head.weight": torch.ones(3)}
    keys, model = list(state), quantized(architecture, "nvfp4")
    model.save_pretrained(tmp_path, state_dict=state)
    assert_same_state(hf.from_pretrained(tmp_path), other)
    assert "value_head.weight" in stored(tmp_path)
    assert list(state) == keys
    assert_same_state(model, quantized(architecture, "nvfp4"))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: tiny("llama").state_dict(), "state_dict: has no .*weight_format"),
        (lambda: quantized(format="mxfp8").state_dict(), "expected mxfp4 .*, got mxfp8"),
        (lambda: {k: v for k, v in quantized().state_dict().items() if k != f"{UP}_elements"}, UP),
        (list, "state_dict: expected a mapping"),
    ],
    ids=["dense", "another format", "part of a layer", "no mapping"],
)
def test_a_state_that_the_config_would_not_describe_is_refused(state, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        quantized().save_pretrained(tmp_path, state_dict=state())
    assert list(tmp_path.iterdir()) == []


def test_ways_round_the_saver_are_refused(tmp_path):
    model = quantized()
    with pytest.raises(ValueError, match="distributed_checkpoint: expected False"):
        model.save_pretrained(tmp_path, distributed_checkpoint=True)
    with pytest.raises(ValueError, match=r"only by model\.save_pretrained"):
        type(model).save_pretrained(model, tmp_path, state_dict={})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_the_models_own_names_can_be_asked_for(architecture, tmp_path):
    (model := quantized(architecture)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.gate.weight" in stored(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path), model)


def test_the_state_that_is_given_for_an_adapter_is_saved(tmp_path):
    (model := quantized()).add_adapter(lora())
    state = {name: torch.ones_like(each) for name, each in model.state_dict().items() if "lora_" in name}
    model.save_pretrained(tmp_path, state_dict=state)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert [bool((each == 1).all()) for each in saved.values()] == [True] * 4


def test_a_base_model_is_saved_only_without_pefts_layers(tmp_path):
    adapted = peft.get_peft_model(base := quantized(), lora())
    with pytest.raises(ValueError, match="has an adapter of peft's"):
        base.save_pretrained(tmp_path)
    adapted.unload().save_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path), quantized())


def trainer(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, learning_rate=0.01, save_steps=1, use_cpu=True, report_to=[], **options
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(model, arguments, train_dataset=rows)


def test_trainer_refuses_a_model_with_no_adapter(tmp_path):
    with pytest.raises(ValueError, match="purely quantized models"):
        trainer(quantized(), tmp_path)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("way", ["get_peft_model", "add_adapter", "adapter first"])
def test_trainer_trains_and_saves_an_adapter(way, checkpointing, tmp_path):
    if way == "get_peft_model":
        model = peft.get_peft_model(quantized(), lora())
    elif way == "add_adapter":
        (model := quantized()).add_adapter(lora())
    else:
        model = quantize_model(peft.get_peft_model(tiny("llama"), lora()), "mxfp4")
    trainer(model, tmp_path, gradient_checkpointing=checkpointing).train()
    again = peft.PeftModel.from_pretrained(
        quantized(), tmp_path / "checkpoint-2", autocast_adapter_dtype=way != "add_adapter"
    )
    assert torch.equal(logits(again), logits(model.eval()))
    assert not torch.equal(logits(again), logits(quantized()))


@pytest.mark.parametrize(("cast", "dtype"), [("half", torch.float16), ("float", torch.float32)])
def test_a_model_that_says_it_is_quantized_can_still_be_cast(cast, dtype, tmp_path):
    cast_of_a_dropped_model = getattr(quantized(), cast)
    model = cast_of_a_dropped_model()
    assert (model.is_quantized, model.dtype) == (True, dtype)
    model.save_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path), model)
