"""From layers back to the model's own modules, and opening an adapter's folder."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gemm_amax import quantize
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear, dequantize_model, quantize_model
from tests.support.foreign import tiny
from tests.support.models import (
    ARCHITECTURES,
    SAME_WEIGHTS,
    TOKENS,
    assert_same_state,
    dequantized,
    error,
    layers,
    logits,
    trainable,
)

peft = pytest.importorskip("peft")
import transformers  # noqa: E402

from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
PARTS = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
PARTLY_ON_DISK = dict.fromkeys(PARTS, "cpu") | {"model.layers.1": "disk"}


@pytest.mark.parametrize("way", ["quantize_model", "loaded"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_model_is_transformers_own_again_and_saves_so(architecture, way, device, tmp_path):
    dense = tiny(architecture)
    model = quantize_model(copy.deepcopy(dense).to(device), "nvfp4")
    expected = copy.deepcopy(dense)
    expected.load_state_dict(dequantized(model, dense).state_dict())
    model.save_pretrained(tmp_path / "quantized")
    if way == "loaded":
        model = hf.from_pretrained(tmp_path / "quantized", device_map=device)

    assert (model.dequantize() if way == "loaded" else dequantize_model(model)) is model
    assert repr(model) == repr(dense)
    assert list(dict(model.named_parameters())) == list(dict(dense.named_parameters()))
    assert all(vars(each).get("config", model.config) is model.config for each in model.modules())
    assert_same_state(model, expected)
    assert torch.equal(logits(model.cpu()), logits(expected))
    for name, each in (("ours", model), ("theirs", expected)):
        each.save_pretrained(tmp_path / name)
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert (ours / "config.json").read_text() == (theirs / "config.json").read_text()
    files = (load_file(each / "model.safetensors") for each in (ours, theirs))
    torch.testing.assert_close(*files, rtol=0, atol=0, check_dtype=False)  # a load keeps some in float32


def test_float32_has_the_exact_values_and_the_whole_model_follows():
    model = quantize_model(tiny("gpt_oss"), "nvfp4")
    twin = dequantized(model, tiny("gpt_oss"))
    assert {each.dtype for each in model.dequantize(torch.float32).parameters()} == {torch.float32}
    assert_same_state(model, twin)


def test_the_result_trains_and_can_be_quantized_again(tmp_path):
    model = quantize_model(tiny("qwen3_moe").requires_grad_(), "mxfp4")
    before = logits(model)
    with torch.inference_mode():
        dequantize_model(model)
    transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad is not None for each in model.parameters())

    quantize_model(model, "mxfp4").save_pretrained(tmp_path)
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), before)


def test_a_layer_that_is_put_in_afterwards_is_saved(tmp_path):
    model = dequantize_model(quantize_model(tiny("llama"), "mxfp4"))
    mlp = model.model.layers[0].mlp
    mlp.down_proj = BlockScaledLinear.from_linear(mlp.down_proj, "mxfp8")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(model))


def test_hooks_and_sharing_stay():
    from accelerate.hooks import ModelHook, add_hook_to_module

    layer = BlockScaledLinear.from_linear(nn.Linear(32, 32), "mxfp8")
    weight, bias, x = layer.weight.dequantize(), layer.bias, torch.randn(3, 32)
    add_hook_to_module(layer, ModelHook()).register_forward_hook(lambda *call: -call[-1])
    model = dequantize_model(nn.Sequential(layer, layer))
    assert type(model[0]) is nn.Linear
    assert model[0] is model[1]
    assert model[0].bias is bias
    assert torch.equal(model[0](x), -nn.functional.linear(x, weight, bias))


def test_what_cannot_be_dequantized_changes_nothing(tmp_path):
    experts = BlockScaledExperts(*(quantize(torch.randn(2, rows, 32), "mxfp8") for rows in (64, 32)))
    model = nn.Sequential(quantize_model(nn.Linear(32, 32), "mxfp8"), experts)
    with pytest.raises(ValueError, match="1: these experts have replaced no dense module"):
        dequantize_model(model)
    with pytest.raises(ValueError, match="dtype: expected"):
        dequantize_model(model[0], torch.int8)
    assert len(layers(model)) == 2

    quantize_model(tiny("llama", num_hidden_layers=2), "mxfp8").save_pretrained(tmp_path)
    model = hf.from_pretrained(tmp_path, device_map=PARTLY_ON_DISK, offload_folder=tmp_path / "disk")
    with pytest.raises(ValueError, match=r"layers\.1\..*: is offloaded"):
        model.dequantize()
    assert len(layers(model)) == 14


CONFIGS = {
    "lora": lambda: peft.LoraConfig(target_modules=["c_proj"], init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(target_modules=["c_proj"], init_lora_weights=False, use_dora=True),
    "ia3": lambda: peft.IA3Config(target_modules=["c_proj"], feedforward_modules=[], init_ia3_weights=False),
}


@pytest.mark.parametrize("tuner", CONFIGS)
def test_an_adapter_merges_into_a_transposed_weight(tuner):
    """One of the two is square, so no shape would give a mistake away."""
    model = peft.get_peft_model(quantize_model(tiny("gpt2").float(), "mxfp8"), CONFIGS[tuner]()).eval()
    expected, adapters = logits(model), trainable(model).keys()
    assert trainable(dequantize_model(model)).keys() == adapters
    assert error(logits(model), expected) < SAME_WEIGHTS
    assert error(logits(model.merge_and_unload()), expected) < SAME_WEIGHTS


def test_a_tuner_that_knows_no_transposed_weight_is_refused():
    model = peft.get_peft_model(
        quantize_model(tiny("gpt2"), "mxfp8"), peft.LoHaConfig(target_modules=["c_proj"])
    )
    with pytest.raises(ValueError, match="c_proj: would be a Conv1D again"):
        dequantize_model(model)
    assert len(layers(model)) == 4


def with_lora(model, **options):
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    )


def test_an_adapters_folder_whose_base_is_dense_is_quantized_as_it_loads(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path / "base")
    options = {"quantization_config": hf.BlockScaledConfig("nvfp4")}
    (model := with_lora(hf.from_pretrained(tmp_path / "base", **options))).save_pretrained(tmp_path / "lora")
    assert torch.equal(logits(hf.from_pretrained(tmp_path / "lora", **options)), logits(model))
    with pytest.raises(ValueError, match="If it is dense, pass quantization_config"):
        hf.from_pretrained(tmp_path / "lora")


def test_an_adapters_folder_gets_the_head_of_its_task(tmp_path):
    quantize_model(tiny("llama").float(), "mxfp4").save_pretrained(tmp_path / "base")
    base = hf.from_pretrained(tmp_path / "base", auto_class=transformers.AutoModelForSequenceClassification)
    (model := with_lora(base, task_type="SEQ_CLS")).save_pretrained(tmp_path / "lora")
    assert torch.equal(logits(hf.from_pretrained(tmp_path / "lora")), logits(model))


def test_an_adapter_beside_its_base_or_with_none(tmp_path):
    (base := quantize_model(tiny("qwen3_moe").float(), "mxfp4")).save_pretrained(tmp_path / "both")
    model = with_lora(base)
    for name in ("both", "alone"):
        model.save_pretrained(tmp_path / name)
    assert torch.equal(logits(hf.from_pretrained(tmp_path / "both")), logits(model))
    with pytest.raises(ValueError, match=r"adapter_config\.json: names no base model"):
        hf.from_pretrained(tmp_path / "alone")


def test_keywords_reach_the_adapter_or_its_base(tmp_path):
    quantize_model(tiny("qwen3_moe"), "mxfp4").save_pretrained(tmp_path / "base")
    options = {"dtype": torch.float32, "activations": "mxfp8"}
    (model := with_lora(hf.from_pretrained(tmp_path / "base", **options))).save_pretrained(
        tmp_path / "a" / "b"
    )
    again, report = hf.from_pretrained(
        tmp_path / "a", subfolder="b", adapter_name="mine", output_loading_info=True, **options
    )
    assert (again.active_adapter, list(report["missing_keys"])) == ("mine", [])
    assert torch.equal(logits(again), logits(model))


def test_a_saved_adapter_is_refused_on_a_model_with_layers_on_disk(tmp_path):
    quantize_model(tiny("qwen3_moe", num_hidden_layers=2), "mxfp4").save_pretrained(tmp_path / "base")
    with_lora(hf.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "lora")
    options = {"device_map": PARTLY_ON_DISK, "offload_folder": tmp_path / "disk"}
    with pytest.raises(ValueError, match='has layers on "disk"'):
        hf.from_pretrained(tmp_path / "lora", **options)
    for trains in (False, True):
        with pytest.raises(ValueError, match='has layers on "disk"'):
            hf.from_pretrained(tmp_path / "base", **options).load_adapter(
                tmp_path / "lora", is_trainable=trains
            )
