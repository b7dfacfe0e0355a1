"""The "mxfp8" recipe under tensor parallelism: two ranks over gloo, beside one process.

Each rank runs through every case, and the tests read its record.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from gemm_amax.float8 import Float8Linear, Float8LinearConfig, convert_to_float8_training
from tests.support.quantized import normal, varied
from tests.support.ranks import RANKS, on_two_ranks

WIDTH = 80
TOKENS = (3, 22)  # A rank's part of the sequence ends inside a block of the weight gradient's casts.
ORDERS = ("convert_first", "parallelize_first")

# Relative errors. Casts that differed from one process's would give about 0.03.
SAME_CASTS = 1e-6  # only the order of float32 sums differs
ROUNDED_PARTS = 2.0**-7  # the ranks' two parts and their sum are each rounded to bfloat16


class Case(NamedTuple):
    layout: str = "plain"
    order: str = "convert_first"
    variant: str = ""

    def __str__(self):
        return "-".join(filter(None, self))


# Keywords for the first layer's ColwiseParallel and the second's RowwiseParallel.
LAYOUTS = {
    "plain": ({}, {}),
    "sequence": ({"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}),
    "gathered": ({"output_layouts": Replicate()}, {"input_layouts": Replicate()}),
    "dtensors": ({"use_local_output": False}, {}),
    # As after SequenceParallel: the input is a DTensor, and the plan's hook leaves it sharded.
    "sequence_dtensors": ({}, {"output_layouts": Shard(1), "use_local_output": False}),
}
VARIANTS = ("no_bias", "frozen", "emulate", "autocast", "checkpoint", "compile", "fsdp", "meta")
CASES = [
    *(Case(layout, order) for layout in LAYOUTS for order in ORDERS),
    *(Case("sequence", variant=variant) for variant in VARIANTS),
    Case("plain", "parallelize_first", "compile"),
    Case("dtensors", variant="uneven"),
]


class Model(nn.Sequential):
    def __init__(self, variant="", hidden=192):
        torch.manual_seed(0)
        hidden, bias = 127 if variant == "uneven" else hidden, variant != "no_bias"
        super().__init__(nn.Linear(WIDTH, hidden, bias), nn.ReLU(), nn.Linear(hidden, WIDTH, bias))
        self[0].weight.requires_grad_(variant != "frozen")
        self.variant = variant

    def forward(self, x):
        if self.variant == "checkpoint":
            return checkpoint(super().forward, x, use_reentrant=False)
        return super().forward(x)


def convert(model, recipe="mxfp8", emulate=False):
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    return convert_to_float8_training(model, config=config)


def prepare(model, mesh, plan, order, **options):
    if order == "convert_first":
        return parallelize_module(convert(model, **options), mesh, plan)
    return convert(parallelize_module(model, mesh, plan), **options)


def sharded_model(case, mesh):
    first, second = LAYOUTS[case.layout]
    plan = {"0": ColwiseParallel(**first), "2": RowwiseParallel(**second)}
    if case.variant == "fsdp":
        both = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("dp", "tp"))
        return fully_shard(prepare(Model(), both["tp"], plan, case.order), mesh=both["dp"])
    model = prepare(Model(case.variant), mesh, plan, case.order, emulate=case.variant == "emulate")
    if case.variant == "compile":
        model.compile(fullgraph=True, backend="aot_eager")
    if case.variant != "meta":
        return model
    with torch.device("meta"):
        empty = Model()
    prepare(empty, mesh, plan, case.order).to_empty(device="cpu").load_state_dict(model.state_dict())
    return empty


def batch():
    """An input and the output's gradient."""
    return varied(*TOKENS, WIDTH, dtype=torch.float32), normal(*TOKENS, WIDTH, seed=5)


def step(model, x, dy, variant):
    with torch.autocast("cpu", enabled=variant == "autocast"):
        y = model(x.requires_grad_())
    y.backward(dy.to(y.dtype))
    gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return {"output": y.detach(), "input": x.grad, **gradients}


def own_tokens(tensor, rank):
    return tensor.chunk(RANKS, 1)[rank].clone()


def run_case(case, mesh):
    model, tensors = sharded_model(case, mesh), batch()
    if case.layout.startswith("sequence"):
        tensors = [own_tokens(each, mesh.get_rank()) for each in tensors]
    if case.layout == "sequence_dtensors":
        tensors = [DTensor.from_local(each, mesh, [Shard(1)]) for each in tensors]
    results = step(model, *tensors, case.variant)
    layers = [model[0], model[2]]
    return {
        "results": {name: whole(each) for name, each in results.items()},
        "converted": all(isinstance(each, Float8Linear) for each in layers),
        "shards": [tuple(each.weight.to_local().shape) for each in layers],
        "in_place": all(
            each.grad is None or each.grad.placements == each.placements for each in model.parameters()
        ),
    }


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def refusals(mesh):
    """For each mistake, the message of its ValueError."""
    x, columns = torch.ones(4, WIDTH), {"0": ColwiseParallel(output_layouts=Replicate())}
    rows = {"2": RowwiseParallel(input_layouts=Replicate())}
    layer = prepare(Model(), mesh, columns, "parallelize_first")[0]
    mistakes = {
        "replicated": lambda: distribute_module(convert(Model()), mesh)(DTensor.from_local(x, mesh)),
        "local input": lambda: layer.forward(x),
        "features": lambda: layer(x[:, :64]),
        "dtype": lambda: layer(x.double()),
    }

    def run(hidden, plan, order, recipe="mxfp8"):
        prepare(Model(hidden=hidden), mesh, plan, order, recipe=recipe)(x)

    for order in ORDERS:
        mistakes[f"columns-{order}"] = partial(run, 96, columns, order)
        mistakes[f"rows-{order}"] = partial(run, 96, rows, order)
        mistakes[f"recipe-{order}"] = partial(run, 192, columns, order, "rowwise")
    messages = dict.fromkeys(mistakes, "no error")
    for name, mistake in mistakes.items():
        try:
            mistake()
        except ValueError as error:
            messages[name] = str(error)
    return messages


def record(mesh, folder):
    return {"refusals": refusals(mesh)} | {str(each): run_case(each, mesh) for each in CASES}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return on_two_ranks(record, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_ranks_match_one_process_in_the_output_and_every_gradient(records, case):
    model = convert(Model(case.variant), emulate=case.variant == "emulate")
    alone = step(model, *batch(), case.variant)
    for rank, record in enumerate(records):
        results = record[str(case)]["results"]
        assert results.keys() == alone.keys()
        for name, expected in alone.items():
            is_summed = name in ("output", "input")
            expected = own_tokens(expected, rank) if is_summed and case.layout == "sequence" else expected
            bound = ROUNDED_PARTS if is_summed and case.variant == "autocast" else SAME_CASTS
            assert (results[name].shape, results[name].dtype) == (expected.shape, expected.dtype), name
            assert (results[name] - expected).norm() <= bound * expected.norm(), name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_rank_holds_half_of_each_weight_and_of_its_gradient(records, case):
    for rank, record in enumerate(each[str(case)] for each in records):
        half = (64, 63)[rank] if case.variant == "uneven" else 96
        assert record["converted"]
        assert record["shards"] == [(half, WIDTH), (WIDTH, half)]
        assert record["in_place"]


CUT = "96 over 2 ranks gives shards of 48, which cut through a block of 32"
REFUSALS = {
    "columns-convert_first": f"out_features: {CUT}",
    "columns-parallelize_first": f"0: out_features: {CUT}",
    "rows-convert_first": f"in_features: {CUT}",
    "rows-parallelize_first": f"2: in_features: {CUT}",
    "recipe-convert_first": 'config: expected block scales, as in the "mxfp8" recipe',
    "recipe-parallelize_first": '0: config: expected block scales, as in the "mxfp8" recipe',
    "replicated": "weight: expected a DTensor that ColwiseParallel or RowwiseParallel has split",
    "local input": "input: expected a DTensor",
    "features": "input: expected 80 features",
    "dtype": "input: expected dtype",
}


@pytest.mark.parametrize("mistake", REFUSALS)
def test_every_rank_refuses_with_the_cause(records, mistake):
    for record in records:
        assert record["refusals"][mistake].startswith(REFUSALS[mistake])
