"""Quantized layers under torch's column-wise and row-wise plans: two ranks, beside one process."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gemm_amax.nn import quantize_model
from tests.support.models import weights
from tests.support.quantized import normal
from tests.support.ranks import RANKS, on_two_ranks

WIDTH, HIDDEN = 128, 256
ORDERS = ("quantize_first", "parallelize_first")
LAYOUTS = {
    "plain": ({}, {}),
    "sequence": ({"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}),
    "gathered": ({"output_layouts": Replicate()}, {"input_layouts": Replicate()}),
}
CASES = [
    *itertools.product(ORDERS, LAYOUTS, ["nvfp4"], [""]),
    *itertools.product(ORDERS, ["plain"], ["mxfp4"], ["no_bias", "uneven", "activations", "meta", "compile"]),
]
SAME_PRODUCTS = 1e-5  # only the order of float32 sums differs


def build(variant="", hidden=HIDDEN):
    torch.manual_seed(0)
    hidden, bias = 255 if variant == "uneven" else hidden, variant != "no_bias"
    return nn.Sequential(nn.Linear(WIDTH, hidden, bias), nn.ReLU(), nn.Linear(hidden, WIDTH, bias))


def quantized(model, format, variant=""):
    return quantize_model(model, format, activations="mxfp8" if variant == "activations" else None)


def sharded(model, mesh, order, layout, format, variant=""):
    first, second = LAYOUTS[layout]
    plan = {
        "0": ColwiseParallel(**first, use_local_output=variant != "uneven"),
        "2": RowwiseParallel(**second),
    }
    if order == "quantize_first":
        return parallelize_module(quantized(model, format, variant), mesh, plan)
    return quantized(parallelize_module(model, mesh, plan), format, variant)


def step(model, own=lambda tensor: tensor):
    x = own(normal(2, 6, WIDTH)).requires_grad_()
    (y := model(x)).backward(own(normal(2, 6, WIDTH, seed=1)))
    results = {"output": y.detach(), "input": x.grad} | {
        name: each.grad for name, each in model.named_parameters() if each.requires_grad
    }
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).clone()
        for name, each in results.items()
    }


def own_tokens(layout, rank):
    return lambda tensor: (tensor.chunk(RANKS, 1)[rank] if layout == "sequence" else tensor).clone()


def quantized_bytes(model):
    return sum(each.nbytes for each in weights(model))


def run_case(mesh, order, layout, format, variant):
    model = build(variant)
    if mesh.get_rank():  # As for dense layers, the first rank's weights count.
        nn.utils.vector_to_parameters(
            2 * nn.utils.parameters_to_vector(model.parameters()), model.parameters()
        )
    model = sharded(model, mesh, order, layout, format, variant)
    if variant == "compile":
        model.compile(fullgraph=True, backend="aot_eager")
    if variant == "meta":
        state, model = model.state_dict(), sharded(build().to("meta"), mesh, order, layout, format)
        model.load_state_dict(state, assign=True)
    return step(model, own_tokens(layout, mesh.get_rank())), quantized_bytes(model)


def message_of(mistake):
    try:
        mistake()
    except (ValueError, RuntimeError) as error:
        return str(error)


def record(mesh, folder):
    model = sharded(build(), mesh, "quantize_first", "plain", "nvfp4")
    states = [None] * RANKS
    torch.distributed.all_gather_object(
        states, {k: v for k, v in model.state_dict().items() if "weight" in k}
    )
    mistakes = {
        **{
            order: lambda order=order: sharded(build(hidden=96), mesh, order, "plain", "mxfp4")
            for order in ORDERS
        },
        "another rank's state": lambda: model.load_state_dict(states[1 - mesh.get_rank()], strict=False),
        "local input": lambda: model[0].forward(normal(2, WIDTH)),
    }
    return {case: run_case(mesh, *case) for case in CASES} | {
        name: message_of(each) for name, each in mistakes.items()
    }


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return on_two_ranks(record, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_ranks_match_one_process_and_hold_half_of_the_bytes(records, case):
    _, layout, format, variant = case
    model = quantized(build(variant), format, variant)
    alone = step(model)
    for rank, (results, held) in enumerate(each[case] for each in records):
        assert results.keys() == alone.keys()
        for name, whole in alone.items():
            expected = own_tokens(layout, rank)(whole) if name in ("output", "input") else whole
            assert (results[name] - expected).norm() <= SAME_PRODUCTS * expected.norm(), name
        assert held == pytest.approx(quantized_bytes(model) / RANKS, rel=0.01)


CUT = "in_features: 96 over 2 ranks gives shards of 48, which cut through a block of 32"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("quantize_first", CUT),
        ("parallelize_first", f"2: {CUT}"),
        ("another rank's state", "the shard of rank"),
        ("local input", "input: expected a DTensor"),
    ],
)
def test_every_rank_refuses_with_the_cause(records, mistake, message):
    assert all(message in each[mistake] for each in records)
