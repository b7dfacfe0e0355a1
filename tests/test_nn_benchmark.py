"""The benchmark's decoder is a Llama, and its check tells right logits from wrong ones."""

import dataclasses

import pytest
import torch

from benchmarks.harness import run_case
from benchmarks.suites import generate, model
from gemm_amax.nn import BlockScaledLinear

SMALL = model.Shape(layers=3, heads=4, kv_heads=2, head_size=32, hidden=192, vocabulary=320, context=8)


@pytest.fixture
def statuses(monkeypatch, device):
    torch.manual_seed(0)
    monkeypatch.setattr(model, "SHAPE", SMALL)
    suite = dataclasses.replace(model.SUITE, timer=lambda calls: {name: [1.0, 2.0] for name in calls})
    return lambda: [row.status for case in suite.cases(torch.device(device)) for row in run_case(case, suite)]


def test_every_contender_passes_its_check(statuses):
    assert statuses() == ["timed"] * 4


def test_products_that_are_a_twentieth_too_large_are_refused(statuses, monkeypatch):
    honest = BlockScaledLinear.forward
    monkeypatch.setattr(BlockScaledLinear, "forward", lambda layer, x: honest(layer, x) * 1.05)
    assert statuses() == ["timed", "refused", "refused", "refused"]


@torch.no_grad()
def test_the_decoder_gives_the_logits_of_transformers_llama():
    from transformers import LlamaForCausalLM

    config = generate.llama_config(SMALL)
    ours, theirs = model.Decoder(SMALL, torch.device("cpu")).float(), LlamaForCausalLM(config)
    theirs.model.embed_tokens.weight.data, theirs.lm_head.weight.data = ours.embedding, ours.head.weight
    for block, layer in zip(ours.blocks, theirs.model.layers, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        block.qkv.weight.data = torch.cat([getattr(attention, f"{part}_proj").weight for part in "qkv"])
        block.gate_up.weight.data = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        block.out.weight.data, block.down.weight.data = attention.o_proj.weight, mlp.down_proj.weight
    tokens = torch.randint(SMALL.vocabulary, (SMALL.context,))
    cache = torch.randn(SMALL.layers, 2, SMALL.kv_heads, SMALL.context, SMALL.head_size)
    logits = [ours(token[None], torch.tensor([place]), cache) for place, token in enumerate(tokens)]
    torch.testing.assert_close(torch.cat(logits), theirs(tokens[None]).logits[0])
