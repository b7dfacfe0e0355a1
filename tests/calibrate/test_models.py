"""Calibrating, comparing and budgeting whole models."""

import copy
import functools

import pytest
import torch
from torch import nn

from gemm_amax.nn import choose_formats, compare_models, quantize_model
from tests.support.foreign import tiny
from tests.support.models import assert_same_state, dequantized, layers

transformers = pytest.importorskip("transformers")

# Of 16 words, so that the inputs span few directions, as a trained model's do.
SEEN, UNSEEN = torch.randint(3, 19, (2, 2, 8, 64), generator=torch.Generator().manual_seed(0))


def padded(tokens, filler):
    mask = torch.ones_like(tokens)
    mask[::2, 40:] = 0
    return {"input_ids": tokens.where(mask == 1, filler), "attention_mask": mask}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_oss", "qwen3_moe"])
def test_calibration_halves_the_loss(architecture, device):
    dense = tiny(architecture, num_hidden_layers=2)
    searched = quantize_model(copy.deepcopy(dense), "nvfp4", rounding="mse")
    model = quantize_model(copy.deepcopy(dense), "nvfp4", calibration=SEEN.to(device))
    assert layers(model).keys() == layers(searched).keys()
    assert {each.device.type for each in model.parameters()} == {"cpu"}
    ours, theirs = (compare_models(dense, each, UNSEEN.to(device)).kl for each in (model, searched))
    assert ours < 0.5 * theirs


@pytest.mark.parametrize("architecture", ["gpt_oss", "mixtral"])
def test_each_matrix_of_the_experts_gains(architecture):
    dense, calls = tiny(architecture).float(), []
    experts = dense.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda _, args: calls.append(args)):
        dense(UNSEEN[0])

    def losses(**options):
        twin = dequantized(quantize_model(copy.deepcopy(dense), {"experts": "mxfp4"}, **options), dense)
        for name in ("gate_up_proj", "down_proj"):
            weight = {name: twin.model.layers[0].mlp.experts.get_parameter(name)}
            yield (torch.func.functional_call(experts, weight, calls[0]) - experts(*calls[0])).square().sum()

    assert all(
        ours < 0.6 * theirs
        for ours, theirs in zip(losses(calibration=SEEN), losses(rounding="mse"), strict=True)
    )


def test_an_expert_that_is_seldom_reached_has_the_bits_of_mse(monkeypatch):
    dense = tiny("gpt_oss")
    dense.model.layers[0].mlp.router.bias.copy_(torch.tensor([0, -100, 0, -1.2]))
    counts = []
    with dense.model.layers[0].mlp.experts.register_forward_pre_hook(
        lambda _, args: counts.append(args[1].flatten().bincount())
    ):
        dense(SEEN[0])
    assert counts[0][1] == 0 < counts[0][3] < 64 < counts[0][2]
    monkeypatch.setattr("gemm_amax._calibrate.feedback._CHUNK", 3 * 384 * 128)
    ours, theirs = (
        quantize_model(copy.deepcopy(dense), "nvfp4", **options).model.layers[0].mlp.experts
        for options in ({"calibration": SEEN[:1]}, {"rounding": "mse"})
    )
    for stem in ("gate_up", "down"):
        are_equal = getattr(ours, stem).dequantize() == getattr(theirs, stem).dequantize()
        assert are_equal.flatten(1).all(1).tolist() == [False, True, False, True]


def test_padding_does_not_count():
    dense = tiny("mixtral")
    models = [
        quantize_model(copy.deepcopy(dense), "nvfp4", calibration=[padded(SEEN[0], filler)])
        for filler in (0, 50)
    ]
    assert_same_state(*models)
    assert len({compare_models(dense, models[0], [padded(UNSEEN[0], filler)]) for filler in (0, 50)}) == 1


def test_a_head_is_calibrated_on_request():
    dense, only_head = (
        tiny("llama"),
        functools.partial(quantize_model, format={"lm_head": "mxfp4"}, quantize_head=True),
    )
    model, searched = only_head(tiny("llama"), calibration=SEEN), only_head(tiny("llama"), rounding="mse")
    assert compare_models(dense, model, UNSEEN).kl < 0.7 * compare_models(dense, searched, UNSEEN).kl


def test_a_comparison_has_the_figures_of_torch_and_transformers():
    dense, batch = tiny("llama").float(), padded(UNSEEN[0], 0)
    model, is_real = quantize_model(copy.deepcopy(dense), "mxfp4"), batch["attention_mask"] == 1
    theirs, ours = (each(**batch, labels=batch["input_ids"].where(is_real, -100)) for each in (dense, model))
    p, q = (torch.distributions.Categorical(logits=each.logits[is_real].double()) for each in (theirs, ours))
    halves = [{name: each[rows] for name, each in batch.items()} for rows in (slice(3), slice(3, None))]
    assert vars(compare_models(dense, model, halves)) == pytest.approx(
        {
            "kl": torch.distributions.kl_divergence(p, q).mean().item(),
            "agreement": (p.mode == q.mode).double().mean().item(),
            "perplexity": ours.loss.exp().item(),
            "reference_perplexity": theirs.loss.exp().item(),
        },
        rel=1e-4,
    )


def test_a_model_that_sees_later_tokens_has_no_perplexity():
    config = transformers.BertConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    found = compare_models(model := transformers.BertForMaskedLM(config), model, UNSEEN)
    assert vars(found) == {"kl": 0, "agreement": 1, "perplexity": None, "reference_perplexity": None}
    with pytest.raises(ValueError, match="model: expected an output with logits"):
        compare_models(model.bert, model.bert, UNSEEN)


@pytest.mark.parametrize("loud", range(4))
def test_the_budget_goes_to_the_layer_that_matters(loud, device):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

        def forward(self, x):
            return sum(part(x) * (1 if index == loud else 0.2) for index, part in enumerate(self.parts))

    torch.manual_seed(0)
    formats = choose_formats(Sum(), [torch.randn(256, 32, device=device)], bits=5.3, format="mxfp4")
    assert formats == {f"parts.{index}": "mxfp8" if index == loud else "mxfp4" for index in range(4)}


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_budget_is_kept_with_joined_projections_together(architecture, device, recwarn):
    dense = tiny(architecture, num_hidden_layers=2).requires_grad_()
    with torch.inference_mode():
        formats = choose_formats(dense, SEEN.to(device).clone(), bits=6.5)
    assert_same_state(dense, tiny(architecture, num_hidden_layers=2))
    assert all(each.grad is None for each in dense.parameters())
    model = quantize_model(dense, formats)
    assert [each for each in recwarn if "Engines join" in str(each.message)] == []
    weights = [each for layer in layers(model).values() for each in layer.parameters()]
    bits = sum(8 * (each.view(torch.uint8).numel() + each.scales.numel()) for each in weights)
    assert 5 < bits / sum(each.numel() for each in weights) <= 6.5


def test_the_ends_of_a_budget():
    dense = tiny("llama")
    assert set(choose_formats(dense, SEEN, bits=4.5).values()) == {"nvfp4"}
    assert set(choose_formats(dense, SEEN, bits=8.25).values()) == {"mxfp8"}
    for bits in (4.4, float("nan"), "5"):
        with pytest.raises(ValueError, match=r"bits: expected at least the 4\.5 of nvfp4"):
            choose_formats(dense, SEEN, bits=bits)
    with pytest.raises(ValueError, match=r"format: .*got 'mxfp8'"):
        choose_formats(dense, SEEN, bits=9, format="mxfp8")
