"""The serve suite on tiny models on the CPU."""

import dataclasses
import functools
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import compiled_models, graphs, random_models, report
from benchmarks.__main__ import run_suite
from benchmarks.suites import serve
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear
from tests.test_benchmarks import CPU, fake_timer

SUITE = dataclasses.replace(serve.SUITE, timer=fake_timer)
REAL = serve.MODELS
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LLAMA = REAL["Llama-3-8B"] | SIZES | HEADS
GPT_OSS = REAL["gpt-oss-20b"] | SIZES | HEADS | {"num_local_experts": 6, "sliding_window": 2}
COMPILE = torch.compile


@pytest.fixture(autouse=True)
def small(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(serve, "MODELS", {"llama": LLAMA, "gpt-oss": GPT_OSS})
    monkeypatch.setattr(serve, "NEW_TOKENS", 3)
    monkeypatch.setattr(serve, "PREFILL_TOKENS", 20)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    with torch.no_grad():
        yield


def run():
    return run_suite(SUITE, CPU)


def test_the_models_have_their_real_sizes():
    models = [random_models.build(options, torch.device("meta")) for options in REAL.values()]
    assert [round(model.num_parameters() / 1e9, 2) for model in models] == [8.03, 20.91]


def test_right_models_are_timed_and_their_memory_is_reported(tmp_path):
    rows = run()
    assert [row.status for row in rows] == ["timed"] * 16
    peaks = {(row.case, row.contender): row.peak_bytes for row in rows}
    assert {case for (case, _), peak in peaks.items() if peak is None} == {
        f"{model}, decoding, compiled" for model in serve.MODELS
    }
    dense, quantized = (peaks["gpt-oss, prefill, eager", name] for name in ("bfloat16", "MXFP8 × MXFP4"))
    assert 4.25 / 16 < quantized / dense < 0.4
    rows = [dataclasses.replace(rows[0], peak_bytes=41_830_000_000), rows[1]]
    text = report.write(SUITE, rows, report.Environment("Some card", "2000-01-01", {}), tmp_path)
    assert all(part in text for part in ("| vs bfloat16 | Peak, GB |", "| 1.00× | 41.83 |", "| 0.50× |  |"))


@pytest.mark.parametrize(
    ("options", "kind", "spoil"),
    [
        (LLAMA, BlockScaledLinear, lambda honest, layer, x: honest(layer, x) * 1.1),
        (GPT_OSS, BlockScaledExperts, lambda honest, layer, x, i, w: honest(layer, x, i, w.flip(1))),
    ],
    ids=["a tenth too large", "routing weights swapped"],
)
def test_a_wrong_layer_is_refused_in_every_case(options, kind, spoil, monkeypatch):
    monkeypatch.setattr(kind, "forward", functools.partialmethod(lambda *a, f: spoil(f, *a), f=kind.forward))
    monkeypatch.setattr(serve, "MODELS", {"model": options})
    assert [row.reason[:15] for row in run()] == ["", "the logits have"] * 4


def test_routers_choose_all_experts_and_the_same_ones_after_quantizing():
    dense, choices = random_models.build(GPT_OSS, CPU), []
    for model in (serve._quantized(dense, serve.PREFILL), dense):
        last = model.model.layers[-1].mlp.router
        last.register_forward_hook(lambda module, inputs, outputs: choices.append(outputs[2]))
        model(torch.arange(128)[None])
    assert torch.equal(*choices)
    assert choices[0].flatten().bincount().min() > 0.8 * 128 * 4 / 6


def test_one_model_and_one_quantized_copy_exist_at_a_time(monkeypatch):
    heads, counts = [], []

    def counting(make, *arguments):
        counts.append(sum(head() is not None for head in heads))
        model = make(*arguments)
        heads.append(weakref.ref(model.lm_head.weight))
        return model

    monkeypatch.setattr(random_models, "build", functools.partial(counting, random_models.build))
    monkeypatch.setattr(serve, "_quantized", functools.partial(counting, serve._quantized))
    run()
    assert counts == [0, 1, 1] * 2


def test_layers_of_one_kind_share_one_graph_for_every_step(monkeypatch):
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(COMPILE, backend=backend))
    model = serve._quantized(random_models.build(GPT_OSS | {"num_hidden_layers": 3}, CPU), serve.DECODING)
    compiled_models.Decoding(model, torch.tensor([[5]]), 3)()
    assert len(traced) == 1


class WithoutTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert operator.__name__.split(".")[0] not in ("_local_scalar_dense", "lift_fresh", "nonzero")
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("options", [LLAMA, GPT_OSS], ids=["llama", "gpt-oss"])
def test_a_step_of_transformers_neither_reads_a_tensor_nor_sends_one(options, monkeypatch):
    """A CUDA graph could capture neither."""
    steps = []

    def replay(call, weights, device):
        def step():
            steps.append(device)
            with WithoutTheHost():
                return call(*weights)

        return step

    monkeypatch.setattr(graphs, "replay", replay)
    compiled_models.Decoding(random_models.build(options, CPU), torch.tensor([[5]]), 3)()
    assert len(steps) == 1 + 3


def test_without_transformers_every_model_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert [row.status for row in run()] == ["absent"] * 6
