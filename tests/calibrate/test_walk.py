"""A block at a time, each layer gets the inputs that a plain call gives it."""

import collections

import pytest
import torch
from torch import nn

from gemm_amax._calibrate import batches, blocks
from gemm_amax.nn import quantize_model
from tests.support.foreign import tiny
from tests.support.models import layers
from tests.support.walks import plain_inputs, walked_inputs

TOKENS = torch.randint(3, 64, (3, 1, 12), generator=torch.Generator().manual_seed(0))


class Stack(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.blocks, self.last = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 8)
        self.between = between

    def forward(self, x):
        outputs = []
        for block in self.blocks:
            outputs.append(block(x))
            x = self.between(outputs)
        return self.last(x)


BETWEEN = {
    "chain": lambda outputs: outputs[-1],
    "skips": lambda outputs: outputs[-1] + outputs[0],
    "late skip": lambda outputs: outputs[-1] * (outputs[1] if len(outputs) == 6 else 2),
    "in place": lambda outputs: outputs[-1].add_(1),
}


def assert_same_inputs(model, given):
    data = batches.read("batches", given)
    torch.testing.assert_close(walked_inputs(model, data), plain_inputs(model, data), rtol=0, atol=0)


@pytest.mark.parametrize("between", BETWEEN)
def test_whatever_the_model_does_between_blocks(between):
    assert_same_inputs(Stack(BETWEEN[between]), torch.randn(3, 4, 8))


def test_a_chain_runs_each_block_once_for_each_batch():
    model, calls = tiny("llama", num_hidden_layers=4), collections.Counter()
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda module, *_: calls.update([module]))
    walked_inputs(model, batches.read("batches", TOKENS))
    assert list(calls.values()) == [len(TOKENS)] * 4


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt_oss", {"num_hidden_layers": 3, "sliding_window": 4}),
        (
            "gemma4_text",
            {
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
        ),
    ],
    ids=["a mask for each layer", "shared keys and values"],
)
def test_language_models(architecture, settings):
    assert_same_inputs(tiny(architecture, **settings), TOKENS)


def test_a_block_visits_the_device_and_keeps_its_own_tensors():
    block = quantize_model(tiny("mixtral"), {"experts": "nvfp4", "o_proj": "mxfp8"}).model.layers[0]
    before = list(block.parameters())
    with blocks.visiting(block, torch.device("meta")):
        assert {each.device.type for each in block.parameters()} == {"meta"}
        assert {
            each._local(stem).scales.device.type for each in layers(block).values() for stem in each._BIASES
        } == {"meta"}
    assert all(new is old for new, old in zip(block.parameters(), before, strict=True))


def test_torchs_encoder_calls_its_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    assert len(walked_inputs(model, batches.read("batches", [torch.randn(2, 5, 16)]))) == 4
    assert torch.backends.mha.get_fastpath_enabled()


def test_an_encoder_and_a_decoder():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=3, num_heads=2)
    given = [{"input_ids": each, "decoder_input_ids": each[:, :5]} for each in TOKENS]
    assert_same_inputs(transformers.T5ForConditionalGeneration(config), given)
