"""LoRA on experts. The oracle is peft's own code, on a dense model with the same values."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from gemm_amax import quantize
from gemm_amax.nn import BlockScaledExperts, dequantize_model, quantize_model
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

pytestmark = pytest.mark.filterwarnings("error:quantize_model", "error:target_")
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOTH = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TARGETS = {
    "both": BOTH,
    "down": {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.down_proj"]},
    "seven": {"target_modules": SEVEN},
    "all": {"target_modules": "all-linear"},
    "regex": {"target_modules": r".*\.(o|gate|up)_proj"},
    "scaled": BOTH
    | {"use_rslora": True, "rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 3}},
}
MIXTURES = ("qwen3_moe", "gpt_oss", "deepseek_v3")
# peft translates no names for gpt-oss, whose experts were never modules.
CASES = [(each, targets) for each in MIXTURES for targets in ("both", "down", "scaled")]
CASES += [(each, targets) for each in ("qwen3_moe", "deepseek_v3") for targets in ("seven", "all", "regex")]
CASES += [("mixtral", "all")]


def lora(**options):
    """With both factors drawn, so that it matters from the start."""
    torch.manual_seed(1)
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 8, "init_lora_weights": False} | options)


def twins(architecture="qwen3_moe", format="mxfp4"):
    dense = tiny(architecture).float()
    model = quantize_model(copy.deepcopy(dense), format)
    return model, dequantized(model, dense)


def adapted_twins(architecture="qwen3_moe", **options):
    return [peft.get_peft_model(each, lora(**BOTH | options)) for each in twins(architecture)]


def assert_alike(model, twin):
    assert error(logits(model), logits(twin)) < SAME_WEIGHTS


def saved(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    unordered = {name: sorted(each) if isinstance(each, list) else each for name, each in config.items()}
    return unordered, {name: each.tolist() for name, each in tensors.items()}


@pytest.mark.parametrize(("architecture", "targets"), CASES)
def test_logits_gradients_and_files_are_those_of_the_dense_twin(architecture, targets, device, tmp_path):
    model, twin = (peft.get_peft_model(each, lora(**TARGETS[targets])) for each in twins(architecture))
    assert_alike(model.to(device), twin)
    for name, each in (("ours", model), ("twin", twin)):
        loss(each).backward()
        each.save_pretrained(tmp_path / name)
    assert saved(tmp_path / "ours") == saved(tmp_path / "twin")
    ours, theirs = trainable(model), trainable(twin)
    assert list(ours) == list(theirs)
    for name in ours:
        # Forward and backward. A router's is a difference of experts' terms, and keeps the errors of both.
        bound = (4 if ".gate." in name else 2) * SAME_WEIGHTS
        assert error(ours[name].grad.cpu(), theirs[name].grad) < bound, name

    for name in (name for name in ours if ".experts." in name):
        ours[name].detach().zero_()
    assert error(logits(model), logits(twin)) > 4 * SAME_WEIGHTS


@pytest.mark.parametrize("architecture", MIXTURES)
def test_every_way_to_load_a_dense_models_adapter(architecture, tmp_path):
    model, twin = twins(architecture)
    model.save_pretrained(base := tmp_path / "base")
    twin.name_or_path = str(base)
    (twin := peft.get_peft_model(twin, lora(**TARGETS["scaled"]))).save_pretrained(
        folder := tmp_path / "lora"
    )

    assert_alike(first := peft.PeftModel.from_pretrained(hf.from_pretrained(base), folder), twin)
    model.load_adapter(folder)
    lazily = peft.PeftModel.from_pretrained(hf.from_pretrained(base), folder, low_cpu_mem_usage=True)
    for each in (
        model,
        lazily,
        hf.from_pretrained(folder),
        copy.deepcopy(first),
        pickle.loads(pickle.dumps(first)),
    ):
        assert torch.equal(logits(each), logits(first))


def test_an_adapter_with_factors_for_each_expert_as_transformers_4_saved_them(tmp_path):
    lora(target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(tmp_path)
    shapes = {"gate": (192, 128), "up": (192, 128), "down": (128, 192)}
    experts = "base_model.model.model.layers.0.mlp.experts"
    factors = {
        f"{experts}.{expert}.{name}_proj.lora_{factor}.weight": torch.randn(shape) / 9
        for expert in range(4)
        for name, (n, k) in shapes.items()
        for factor, shape in (("A", (2, k)), ("B", (n, 2)))
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    model, twin = (peft.PeftModel.from_pretrained(each, tmp_path) for each in twins())
    assert_alike(model, twin)
    assert error(logits(model.unload()), logits(twin)) > 4 * SAME_WEIGHTS


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_the_adapter_may_come_before_quantizing(architecture):
    after, before = (
        peft.get_peft_model(each, lora(**BOTH))
        for each in (twins(architecture)[0], tiny(architecture).float())
    )
    assert layers(quantize_model(before, "mxfp4")).keys() == layers(after).keys()
    assert torch.equal(logits(before), logits(after))
    for each in (before, after):
        each.add_adapter("second", lora(r=3, **BOTH))
        each.set_adapter("second")
    assert torch.equal(logits(before), logits(after))


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_several_adapters_are_switched_added_up_disabled_and_removed(architecture):
    bare = twins(architecture)[0]
    model, twin = pair = adapted_twins(architecture)
    for each in pair:
        each.add_adapter("second", lora(r=3, lora_alpha=5, **BOTH))
        each.add_adapter("attention", lora(target_modules=["o_proj"]))
    seen = [logits(bare)]
    for active in (["default"], ["second"], ["attention"], ["default", "second"]):
        for each in pair:
            each.base_model.set_adapter(active)
        assert_alike(model, twin)
        assert trainable(model).keys() == trainable(twin).keys()
        assert all(error(logits(model), other) > 4 * SAME_WEIGHTS for other in seen)
        seen.append(logits(model))

    model.set_adapter("second")
    with model.disable_adapter():
        assert torch.equal(logits(model), seen[0])
    model.delete_adapter("default")
    assert torch.equal(logits(model), seen[2])
    assert_same_state(unloaded := model.unload(), bare)
    assert torch.equal(logits(unloaded), seen[0])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(use_reentrant):
    plain, checkpointed = (adapted_twins()[0].train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    checkpointed.enable_input_require_grads()
    for each in (plain, checkpointed):
        loss(each).backward()
    for ours, theirs in zip(*(trainable(each).values() for each in (plain, checkpointed)), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize("way", ["quantize_first", "peft_first", "compiled"])
def test_torch_can_leave_the_frozen_weights_out_of_a_state(way, tmp_path):
    if way == "peft_first":
        model = quantize_model(peft.get_peft_model(tiny("gpt_oss"), lora(**BOTH)), "nvfp4")
    else:
        model = adapted_twins("gpt_oss")[0]
    outermost = torch.compile(model) if way == "compiled" else model
    state = get_model_state_dict(outermost, options=StateDictOptions(ignore_frozen_params=True))
    assert state.keys() == trainable(model).keys()

    torch.save(model.state_dict(), tmp_path / "state")
    model.load_state_dict(torch.load(tmp_path / "state", weights_only=True))


def test_it_traces_as_one_graph():
    model = adapted_twins()[0]
    experts = model.base_model.model.model.layers[0].mlp.experts
    call = torch.randn(5, 128), torch.randint(4, (5, 2)), torch.rand(5, 2)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(*call), experts(*call))


def test_experts_that_replaced_no_module_are_named_by_their_own_weights():
    torch.manual_seed(0)
    gate_up, down = (
        quantize(torch.randn(3, 128, 64) / 8, "mxfp8"),
        quantize(torch.randn(3, 64, 64) / 8, "mxfp8"),
    )
    model = torch.nn.ModuleDict({"experts": BlockScaledExperts(gate_up, down)})
    peft.inject_adapter_in_model(lora(target_modules=[], target_parameters=["gate_up", "down"]), model)

    def adapted(weight, wrapper):
        a, b = wrapper.lora_A.default.weight.view(3, 2, -1), wrapper.lora_B.default.weight.view(-1, 2, 3)
        return weight.dequantize() + 4 * torch.einsum("nre,erk->enk", b, a)

    x, index = torch.randn(7, 64), torch.arange(7) % 3
    pairs = torch.einsum("tnk,tk->tn", adapted(gate_up, model.experts.base_layer)[index], x)
    inner = torch.nn.functional.silu(pairs[:, 0::2]) * pairs[:, 1::2]
    expected = torch.einsum("tnk,tk->tn", adapted(down, model.experts)[index], inner)
    assert error(model.experts(x, index[:, None], torch.ones(7, 1)), expected) < SAME_WEIGHTS


@pytest.mark.parametrize("architecture", MIXTURES)
def test_dequantizing_lets_the_adapter_merge(architecture):
    model, twin = adapted_twins(architecture, target_modules=["o_proj"])
    before = logits(model)
    with pytest.raises(ValueError, match=r"dequantize_model\(model\)\.merge_and_unload\(\)"):
        model.merge_and_unload()
    with pytest.raises(ValueError, match="down_proj: an adapter cannot be merged"):
        model.base_model.model.model.layers[-1].mlp.experts.merge()
    assert torch.equal(logits(model), before)

    assert trainable(dequantize_model(model)).keys() == trainable(twin).keys()
    assert_alike(model, twin)
    assert_same_state(model.merge_and_unload(), twin.merge_and_unload())


def only(*parameters):
    return {"target_modules": ["q_proj"], "target_parameters": list(parameters)}


REFUSED = {
    "use_dora": lambda: lora(use_dora=True, **BOTH),
    "lora_dropout": lambda: lora(lora_dropout=0.1, **BOTH),
    "lora_bias": lambda: lora(lora_bias=True, init_lora_weights=True, **BOTH),
    "init_lora_weights.*pissa": lambda: lora(init_lora_weights="pissa", **BOTH),
    "AdaLoraConfig cannot": lambda: peft.AdaLoraConfig(total_step=9, **only("experts.down_proj")),
    "LoHaConfig cannot": lambda: peft.LoHaConfig(target_modules=SEVEN),
    "experts.down: .* only gate_up_proj and down_proj": lambda: lora(**only("experts.down")),
    "down_proj_bias: .* only gate_up_proj and down_proj": lambda: lora(**only("down_proj_bias")),
    "k_proj.weight: .* by target_modules": lambda: lora(**only("k_proj.weight")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_done_is_refused_by_name_and_changes_nothing(cause):
    model = quantize_model(tiny("gpt_oss"), "mxfp4")
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=cause):
        peft.get_peft_model(model, REFUSED[cause]())
    assert_same_state(model, before)
    assert torch.equal(logits(model), logits(before))


def test_experts_cannot_be_trained_whole_or_mixed_in_a_batch():
    with pytest.raises(ValueError, match="a block-scaled weight cannot be trained"):
        peft.get_peft_model(twins()[0], lora(target_modules=["q_proj"], modules_to_save=["experts"]))
    with pytest.raises(ValueError, match="adapter_names: "):
        adapted_twins()[0].eval()(TOKENS, adapter_names=["default", "__base__"])


def test_names_that_peft_does_not_translate_are_pointed_out():
    with pytest.warns(
        UserWarning, match=r"pass target_parameters=\['experts.gate_up_proj', 'experts.down_proj'\]"
    ):
        peft.get_peft_model(twins("gpt_oss")[0], lora(target_modules=SEVEN))
