"""LoRA with peft, attached before or after quantizing."""

import copy

import pytest
import torch

from gemm_amax.nn import BlockScaledLinear, quantize_model
from tests.foreign import tiny
from tests.models import SAME_WEIGHTS, TOKENS, dequantized, error, layers, logits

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


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def loss(model):
    tokens = TOKENS.to(model.device)
    return model(tokens, labels=tokens, use_cache=False).loss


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
    with pytest.raises(ValueError, match="merge it into the dense model and quantize that"):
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
