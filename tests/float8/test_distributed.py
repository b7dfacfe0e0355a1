"""Two ranks over gloo, each with half of the batch, beside one process with all of it.

Each rank runs this file as a script, through every scenario, and the tests read its record.
"""

import dataclasses
import datetime
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gemm_amax.float8 import Float8LinearConfig, convert_to_float8_training
from tests.support.calls import python

RANKS, ROWS, STEPS = 2, 64, 3
FEATURES = (64, 33, 48, 1)  # 33 rows split unevenly, and 1 row leaves a rank with none
RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp", "mxfp8")

# Relative errors in the change of each parameter, after STEPS steps.
SAME_CASTS = 1e-5  # only the order of float32 sums differs
OTHER_SCALES = 0.1  # each rank has its own tensorwise scales, and they are no powers of two


class Scenario(NamedTuple):
    wrapper: str
    recipe: str = "tensorwise"
    gather: bool = False
    variant: str = ""

    def __str__(self):
        return "-".join(filter(None, (self.wrapper, self.recipe, "gather" * self.gather, self.variant)))


VARIANTS = ("", "meta", "assign", "checkpoint", "compile", "power_of_2", "columns", "adamw", "bfloat16")
SCENARIOS = [
    *(Scenario(wrapper, recipe) for wrapper in ("ddp", "fsdp") for recipe in RECIPES),
    Scenario("ddp", gather=True),
    *(Scenario("fsdp", gather=True, variant=variant) for variant in VARIANTS),
]


class Model(nn.Sequential):
    def __init__(self, scenario):
        torch.manual_seed(0)
        a, b, c, d = FEATURES
        super().__init__(nn.Linear(a, b), nn.Tanh(), nn.Linear(b, c), nn.Tanh(), nn.Linear(c, d))
        self.variant = scenario.variant
        config = Float8LinearConfig.from_recipe_name(scenario.recipe)
        config = dataclasses.replace(
            config,
            enable_fsdp_float8_all_gather=scenario.gather,
            round_scales_to_power_of_2=config.round_scales_to_power_of_2 or self.variant == "power_of_2",
        )
        convert_to_float8_training(self, config=config)

    def forward(self, x):
        x = x.bfloat16() if self.variant == "bfloat16" else x
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False) if self.variant == "checkpoint" else layer(x)
        return x


def train(model, scenario, parts):
    """Each step averages the gradients of the given slices of a batch."""
    if scenario.variant == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, foreach=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for x in torch.randn(STEPS, RANKS * ROWS, FEATURES[0], generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        for part in parts:
            loss = (model(x[part]) - x[part, :4].sum(1, keepdim=True)).square().mean()
            (loss / len(parts)).backward()
        optimizer.step()


def share(rank):
    return slice(rank * ROWS, (rank + 1) * ROWS)


def shard(model, scenario):
    options = {"mesh": init_device_mesh("cpu", (RANKS,))}
    if scenario.variant == "bfloat16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if scenario.variant == "compile":
        model[2].forward = torch.compile(model[2].forward, fullgraph=True, backend="aot_eager")
    by_columns = scenario.variant == "columns"
    fully_shard(model[0], shard_placement_fn=lambda p: Shard(p.dim() - 1 if by_columns else 0), **options)
    fully_shard(model[2], **options)
    return fully_shard(model, **options)


def sharded_model(scenario):
    model = shard(Model(scenario), scenario)
    if scenario.variant not in ("meta", "assign"):
        return model
    with torch.device("meta"):
        empty = Model(scenario)
    shard(empty, scenario)
    if scenario.variant == "meta":
        empty.to_empty(device="cpu")[2].reset_parameters()
    empty.load_state_dict(model.state_dict(), assign=scenario.variant == "assign")
    return empty


def run_rank(scenario, rank):
    if scenario.wrapper == "ddp":
        model = Model(scenario)
        train(DistributedDataParallel(model), scenario, [share(rank)])
        return {"state": model.state_dict()}
    model = sharded_model(scenario)
    train(model, scenario, [share(rank)])
    state = model.state_dict()
    plain = all(type(each) is DTensor and type(each.to_local()) is torch.Tensor for each in state.values())
    model[2].unshard()
    gathered = getattr(model[2].weight, "elements", model[2].weight).dtype
    whole = {name: each.full_tensor() for name, each in state.items()}
    return {"state": whole, "plain": plain, "gathered": gathered}


def main(folder, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(0, 120)
    )
    torch.save({str(each): run_rank(each, rank) for each in SCENARIOS}, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(lambda rank: python("-m", __name__, folder, rank, **environment), range(RANKS)))
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def error_in_updates(state, scenario, parts):
    model = Model(scenario._replace(gather=False))
    start = {name: each.clone() for name, each in model.state_dict().items()}
    train(model, scenario, parts)
    return max(
        ((state[name] - end).norm() / (end - start[name]).norm()).item()
        for name, end in model.state_dict().items()
    )


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_ranks_match_one_process_that_accumulates_their_batches(records, scenario):
    first, second = (record[str(scenario)]["state"] for record in records)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert error_in_updates(first, scenario, [share(rank) for rank in range(RANKS)]) <= SAME_CASTS


@pytest.mark.parametrize("scenario", [each for each in SCENARIOS if not each.variant], ids=str)
def test_ranks_match_one_process_with_the_whole_batch(records, scenario):
    error = error_in_updates(records[0][str(scenario)]["state"], scenario, [slice(None)])
    assert error <= (OTHER_SCALES if scenario.recipe == "tensorwise" else SAME_CASTS)


@pytest.mark.parametrize("scenario", [each for each in SCENARIOS if each.wrapper == "fsdp"], ids=str)
def test_fsdp_gathers_what_was_asked_and_saves_high_precision(records, scenario):
    for record in (each[str(scenario)] for each in records):
        assert record["gathered"] == (torch.float8_e4m3fn if scenario.gather else torch.float32)
        assert record["plain"]
        assert {each.dtype for each in record["state"].values()} == {torch.float32}


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
