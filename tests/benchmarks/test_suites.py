"""Every class of cases, on tiny models on the CPU."""

import dataclasses

import pytest
import torch

import gemm_amax
from benchmarks.contenders import decoders
from benchmarks.harness.bench import Bench
from benchmarks.harness.cases import OURS, TORCH, Case, forget
from benchmarks.shapes import DENSE, MIXTURES, MODELS, named
from benchmarks.suites import SUITES, models
from gemm_amax._api.experts import adapters
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear

CPU = torch.device("cpu")
KINDS = [(suite.name, kind) for suite in SUITES.values() for kind in suite.kinds]


def tiny(model):
    experts = {"experts": 6, "top": 2} if model.experts else {}
    return dataclasses.replace(
        model, hidden=128, inner=128, heads=4, kv_heads=2, head_dim=32, ranks=1, **experts
    )


def tiny_case(suite, kind, model=None):
    """The host's suite needs a supply of sizes that it has not met."""
    return Case(kind, tiny(model or kind.models[0]), min(kind.sizes[0], 48 if suite == "host" else 16))


def faults(case, sources=(OURS, TORCH)):
    return {outcome.contender: outcome.fault for outcome in Bench(CPU, sources).prepare(case)}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr("benchmarks.harness.bench.gc.collect", lambda generation: 0)
    monkeypatch.setattr("benchmarks.suites.host.CALLS", 2)
    monkeypatch.setattr("benchmarks.contenders.lora.BLOCKS", 2)
    monkeypatch.setattr("benchmarks.contenders.lora.VOCABULARY", 64)
    yield
    forget()


def test_shapes_are_those_of_one_rank():
    (whole, shard) = named("Llama-3-8B", "Llama-3-70B/8")
    assert whole.projections == ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
    assert shard.projections == ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584))
    assert all(k % 32 == 0 for model in MODELS for _, k in model.projections)
    assert all(any(model.ranks > 1 for model in group) for group in (DENSE, MIXTURES))


@pytest.mark.parametrize(("suite", "kind"), KINDS, ids=[f"{suite}: {kind.name}" for suite, kind in KINDS])
def test_right_contenders_pass_and_have_a_rival(suite, kind):
    if suite == "models":
        pytest.importorskip("transformers")
    if "LoRA" in kind.name:
        pytest.importorskip("peft")
    outcomes = Bench(CPU, (OURS, TORCH)).prepare(tiny_case(suite, kind))
    assert [(each.contender, each.fault) for each in outcomes if each.fault] == []
    assert {each.contender for each in outcomes} & set(outcomes[0].rivals)


@pytest.mark.parametrize("model", models.MODELS[1:], ids=lambda model: model.name)
@pytest.mark.parametrize("kind", models.SUITE.kinds[1:3], ids=lambda kind: kind.name)
def test_the_other_decoders_pass(kind, model):
    pytest.importorskip("transformers")
    assert list(faults(tiny_case("models", kind, model)).values()) == [None, None]


@pytest.mark.parametrize("model", models.MODELS, ids=lambda model: model.name)
def test_a_decoder_has_the_tables_weights(model):
    pytest.importorskip("transformers")
    block = decoders.dense(model, torch.device("meta")).layers[0]
    in_table = sum(n * k for n, k in (*model.attention, *model.mlp * max(model.experts, 1)))
    assert sum(each.numel() for each in block.parameters()) == pytest.approx(in_table, rel=1e-3)


@pytest.mark.parametrize(("suite", "name"), [("operator", "`quantize`"), ("training", "A compiled Linear")])
def test_torchao_passes(suite, name):
    pytest.importorskip("torchao")
    kinds = [kind for kind in SUITES[suite].kinds if kind.name.startswith(name)]
    assert [faults(tiny_case(suite, kind), ["torchao"]) for kind in kinds] == [{"torchao": None}] * 3


@pytest.mark.parametrize(
    ("suite", "place", "owner"),
    [
        ("layers", 0, BlockScaledLinear),
        ("experts", 0, BlockScaledExperts),
        ("models", 1, BlockScaledLinear),
        ("host", 1, BlockScaledLinear),
        ("training", 1, BlockScaledExperts),
    ],
)
def test_a_layer_that_is_a_tenth_off_is_refused(suite, place, owner, monkeypatch):
    if suite == "models":
        pytest.importorskip("transformers")
    right = owner.forward
    monkeypatch.setattr(owner, "forward", lambda *arguments: 1.1 * right(*arguments))
    found = faults(tiny_case(suite, SUITES[suite].kinds[place]))
    assert "WrongResultError: a row has relative error" in next(iter(found.values()))
    assert found["bfloat16"] is None


def test_a_lora_step_whose_experts_drop_an_adapter_is_refused(monkeypatch):
    pytest.importorskip("peft")
    right = adapters.added
    monkeypatch.setattr(
        adapters,
        "added",
        lambda y, x, added, ends: right(y, x, [each._replace(scale=0) for each in added], ends),
    )
    (kind,) = (kind for kind in SUITES["training"].kinds if "LoRA" in kind.name)
    found = faults(tiny_case("training", kind))
    assert "a factor's gradient has relative error" in found["MXFP4 experts"]
    assert found["bfloat16"] is None


def test_a_quantizer_with_another_rounding_is_refused(monkeypatch):
    right = gemm_amax.quantize
    monkeypatch.setattr(gemm_amax, "quantize", lambda x, format, amax: right(x, format, rounding="floor"))
    kind = [kind for kind in SUITES["operator"].kinds if kind.name.startswith("`quantize`")][-1]
    assert "bytes of the elements are wrong" in faults(tiny_case("operator", kind))["MXFP8"]
