"""Quantized layers under DDP, FSDP2 and `torch.distributed.checkpoint`: two ranks, beside one process."""

import io
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from gemm_amax import cat, quantize, stack
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear, quantize_model
from tests.support.models import weights
from tests.support.quantized import assert_same_bits, normal
from tests.support.ranks import on_two_ranks

WIDTH = 128
# Each rank's state, as plain tensors. Never write this file again: it stands for those that users have saved.
SHARDS = Path(__file__).parents[1] / "data" / "saved_shards_v1.safetensors"


class Model(nn.Module):
    """Frozen layers between trained ones. Global scales have every shape, and some sizes split unevenly."""

    def __init__(self, seed=0):
        super().__init__()

        def matrix(rows, columns, format, index):
            return quantize(normal(rows, columns, seed=seed + index) / 11, format)

        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)
        up = cat([matrix(200, WIDTH, "nvfp4", 0), matrix(55, WIDTH, "nvfp4", 1)])
        self.up = BlockScaledLinear(up, normal(255, seed=seed))
        self.down = BlockScaledLinear(matrix(WIDTH, 255, "nvfp4", 2))
        gate_up = stack([matrix(256, WIDTH, "nvfp4", index) for index in range(3)])
        self.experts = BlockScaledExperts(
            gate_up, stack([matrix(WIDTH, 128, "mxfp8", index) for index in range(3)])
        )

    def forward(self, x):
        x = self.down(self.up(self.first(x)))
        return self.last(self.experts(x, torch.arange(len(x))[:, None] % 3, x.new_ones(len(x), 1)))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def steps(model):
    """Two, since FSDP2 makes a gathered weight in the first and refills it in the second."""
    for _ in range(2):
        model.zero_grad()
        (y := model(normal(6, WIDTH))).square().sum().backward()
    return [whole(each) for each in (y, *(each.grad for each in model.parameters() if each.requires_grad))]


def held_by(model):
    return [each._elements.numel() for each in weights(model)]


def by_tensors(model, mesh):
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def fully(model, mesh, **options):
    for module in (model.up, model.experts, model):
        fully_shard(module, mesh=mesh, **options)
    return model


SHARDINGS = {"tensors": by_tensors, "fsdp": fully}


def stored_shards(mesh):
    model = quantize_model(
        nn.Sequential(nn.Linear(32, 64, bias=False), nn.Linear(64, 8, bias=False)), "nvfp4"
    )
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    own = f"rank{mesh.get_rank()}."
    model.load_state_dict(
        {key.removeprefix(own): part for key, part in load_file(SHARDS).items() if own in key}
    )
    return [whole(layer.weight) for layer in model]


def record(mesh, folder):
    model, results = DistributedDataParallel(Model()), {}
    with mock.patch.object(dist, "_broadcast_coalesced") as broadcast:
        results["ddp"] = steps(model), broadcast.call_count
    model = fully(Model(), mesh)
    results["fsdp"] = steps(model), held_by(model)
    policy = MixedPrecisionPolicy(torch.bfloat16)
    results["mixed"] = whole(fully(Model(), mesh, mp_policy=policy)(normal(6, WIDTH)))
    results["stored"] = stored_shards(mesh)
    full = StateDictOptions(full_state_dict=True)
    for name, shard in SHARDINGS.items():
        saved, loaded = shard(Model(), mesh), [shard(Model(seed=9), mesh) for _ in range(3)]
        dcp.save(saved.state_dict(), checkpoint_id=folder / name)
        dcp.load(loaded[0].state_dict(), checkpoint_id=folder / name)
        torch.save(saved.state_dict(), file := io.BytesIO())
        loaded[1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        set_model_state_dict(loaded[2], gathered := get_model_state_dict(saved, options=full), options=full)
        results[name, "loaded"] = [steps(each) for each in (saved, *loaded)]
        results[name, "gathered"] = {key: whole(gathered[key]) for key in saved.state_dict()}
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def records(folder):
    return on_two_ranks(record, folder)


def test_ddp_sends_no_weight_once_it_has_started(records):
    for results, broadcasts in (each["ddp"] for each in records):
        assert_same_bits(tuple(results), tuple(steps(Model())))
        assert broadcasts == 0


def test_fsdp_shards_the_quantized_bytes(records):
    for each in records:
        assert_same_bits(tuple(each["fsdp"][0]), tuple(steps(Model())))
        assert_same_bits(each["mixed"], Model().bfloat16()(normal(6, WIDTH).bfloat16()).detach())
    for whole_bytes, *shares in zip(held_by(Model()), *(each["fsdp"][1] for each in records), strict=True):
        assert sum(shares) == whole_bytes > max(shares)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_every_ranks_part_is_saved_and_loaded(records, sharding):
    for saved, *loaded in (each[sharding, "loaded"] for each in records):
        for results in loaded:
            assert_same_bits(tuple(results), tuple(saved))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_one_process_opens_what_the_ranks_have_saved(records, folder, sharding):
    from_files, from_memory = Model(seed=9), Model(seed=9)
    dcp.load(from_files.state_dict(), checkpoint_id=folder / sharding)
    from_memory.load_state_dict(records[1][sharding, "gathered"])
    for model in (from_files, from_memory):
        assert_same_bits(tuple(model.parameters()), tuple(Model().parameters()))


def test_stored_states_of_single_ranks_keep_opening(records):
    values = torch.tensor([6, -4, 3, -2, 1.5, -1, 0.5, 0, 1]).repeat(256)
    for weight in (weight for each in records for weight in each["stored"]):
        torch.testing.assert_close(weight.flatten(), values[: weight.numel()], rtol=2**-22, atol=0)
