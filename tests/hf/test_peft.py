"""LoRA with peft, attached before or after quantizing."""

import copy
import functools

import pytest
import torch

from gemm_amax.nn import BlockScaledLinear, quantize_model
from tests.support.foreign import tiny
from tests.support.models import (
    SAME_WEIGHTS,
    TOKENS,
    assert_same_state,
    dequantized,
    error,
    layers,
    logits,
    loss,
    trainable,
)

peft = pytest.importorskip("peft")
from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:quantize_model", "ignore:fan_in_fan_out")
TARGETS = {
    "llama": "all-linear",
    "gpt2": ["c_attn", "c_fc"],
    "gpt_oss": ["q_proj", "o_proj"],
    "qwen3_moe": ["q_proj", "o_proj"],
}


def with_lora(model, architecture="llama", **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=TARGETS[architecture], **options))


@pytest.mark.parametrize("order", ["quantize_first", "peft_first", "loaded"])
@pytest.mark.parametrize("architecture", TARGETS)
def test_lora_trains_saves_and_reloads(architecture, order, device, tmp_path):
    quantize_model(tiny(architecture), "nvfp4").save_pretrained(tmp_path / "base")
    if order == "peft_first":
        model = quantize_model(with_lora(tiny(architecture).to(device), architecture), "nvfp4")
    elif order == "quantize_first":
        model = with_lora(quantize_model(tiny(architecture).to(device), "nvfp4"), architecture)
    else:
        model = with_lora(hf.from_pretrained(tmp_path / "base", device_map=device), architecture)
    adapters = trainable(model)
    assert adapters.keys() == trainable(with_lora(tiny(architecture), architecture)).keys()
    assert not [name for name in layers(model) if "lora" in name]

    optimizer, first = torch.optim.Adam(adapters.values(), 1e-2), loss(model).item()
    for _ in range(5):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    assert loss(model).item() < 0.9 * first

    model.save_pretrained(tmp_path / "adapter")
    base = hf.from_pretrained(tmp_path / "base", device_map=device)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_gradients_are_those_of_the_dequantized_model_with_checkpointing(architecture):
    # With every expert chosen, no rounding can change a token's route.
    dense = tiny(architecture, num_hidden_layers=2, num_experts_per_tok=4).float()
    model = quantize_model(copy.deepcopy(dense), "mxfp8")
    gradients = []
    for each in (dequantized(model, dense), model):
        each.gradient_checkpointing_enable()
        adapted = with_lora(each, architecture, init_lora_weights=False).train()
        loss(adapted).backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in trainable(adapted).values()]))
    assert error(*gradients) < 2 * SAME_WEIGHTS  # forward and backward


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_merging_is_refused_with_the_way_round_and_changes_nothing(format, safe_merge):
    model = with_lora(quantize_model(tiny("llama"), format), init_lora_weights=False)
    before = logits(model)
    with pytest.raises(ValueError, match=r"dequantize_model\(model\)\.merge_and_unload\(\)"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)


def test_the_way_round(tmp_path):
    model = with_lora(quantize_model(tiny("llama").float(), "mxfp8"), init_lora_weights=False)
    model.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(tiny("llama").float(), tmp_path).merge_and_unload()
    with model.disable_adapter():
        without = logits(model)
    assert error(logits(quantize_model(merged, "mxfp8")), logits(model)) < error(without, logits(model)) / 4


def test_modules_that_peft_trains_whole_stay_dense():
    model = quantize_model(with_lora(tiny("llama"), modules_to_save=["lm_head"]), "mxfp4")
    assert any("modules_to_save" in name for name in trainable(model))
    assert not [name for name in layers(model) if "lm_head" in name]
    loss(model).backward()


def test_adapters_that_read_the_weight_keep_it_dense_with_a_warning():
    with pytest.warns(UserWarning, match="reads its weight"):
        model = quantize_model(with_lora(tiny("gpt_oss"), "gpt_oss", use_dora=True), "mxfp4")
    assert not isinstance(
        model.base_model.model.model.layers[0].self_attn.q_proj.base_layer, BlockScaledLinear
    )
    loss(model).backward()


def test_transformers_own_adapters_and_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    quantize_model(tiny("llama"), "nvfp4").save_pretrained(tmp_path / "base")
    model = hf.from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    before = loss(model).item()
    settings = {"max_steps": 4, "learning_rate": 1e-2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    Trainer(model, TrainingArguments(tmp_path / "run", **settings), train_dataset=data).train()
    assert loss(model.eval()).item() < before
    again = hf.from_pretrained(tmp_path / "base")
    again.load_adapter(tmp_path / "run" / "checkpoint-4")
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
@pytest.mark.parametrize("order", ["quantize_first", "peft_first", "copied"])
def test_merging_a_partly_quantized_model_changes_nothing(order, merge):
    def quantized(model):
        return quantize_model(model, "mxfp8", filter_fn=lambda _, name: "mlp" in name)

    adapted = functools.partial(with_lora, init_lora_weights=False)
    model = quantized(adapted(tiny("llama"))) if order == "peft_first" else adapted(quantized(tiny("llama")))
    model = copy.deepcopy(model) if order == "copied" else model
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"mlp\.gate_proj: an adapter cannot be merged"):
        getattr(model, merge)()
    assert_same_state(model, before)
    assert not trainable(model.unload())


def test_adapters_on_the_dense_layers_of_a_quantized_model_merge():
    model = quantize_model(tiny("qwen3_moe").float(), "mxfp8", filter_fn=lambda _, name: "experts" in name)
    expected = logits(model := with_lora(model, "qwen3_moe", init_lora_weights=False))
    assert error(logits(model.merge_and_unload()), expected) < SAME_WEIGHTS


def test_factors_for_experts_in_a_state_are_refused_without_an_adapter():
    model, key = (
        quantize_model(tiny("qwen3_moe"), "mxfp4"),
        "model.layers.0.mlp.experts.0.up_proj.lora_A.weight",
    )
    with pytest.raises(RuntimeError, match="this layer has no adapter"):
        model.load_state_dict({key: torch.ones(4, 128)}, strict=False)


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_a_head_that_is_asked_to_train_trains_or_raises(task):
    from transformers import LlamaForSequenceClassification

    def build(**options):
        dense = tiny("llama") if task == "CAUSAL_LM" else LlamaForSequenceClassification(tiny("llama").config)
        return with_lora(
            quantize_model(dense.float(), "nvfp4", **options), task_type=task, modules_to_save=["lm_head"]
        )

    (model := build())(TOKENS).logits.square().sum().backward()
    (head,) = (each for name, each in trainable(model).items() if "modules_to_save" in name)
    assert head.grad.any()
    with pytest.raises(ValueError, match="a block-scaled weight cannot be trained"):
        build(quantize_head=True)


def test_preparing_for_kbit_training_keeps_the_weights_quantized():
    model = peft.prepare_model_for_kbit_training(quantize_model(tiny("qwen3_moe"), "nvfp4"))
    assert_same_state(model, quantize_model(tiny("qwen3_moe"), "nvfp4").float())
    loss(with_lora(model, "qwen3_moe")).backward()
