"""The kernels around the products of a layer of experts."""

import pytest
import torch

from tests.api import test_routing as routing
from tests.interpreted.edits import drop, editing
from tests.support import activated_rows, trained_experts
from tests.support.activations import ACTIVATIONS, GPT_OSS
from tools.ptx_interpreter import Fault, Kind, Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]


@routing.every_case
def test_there_and_back(hopper, tokens, k, h, experts, dtype, index_dtype, weight_dtype):
    hopper.relaxed = Relaxed.NOTHING
    routing.check("cpu", tokens, k, h, experts, dtype, index_dtype, weight_dtype)
    jobs = ["deal", "combine"] if tokens * k <= 128 else ["sort", "scatter", "combine"]
    assert [config.job for config in hopper.configs] == (jobs if h % 4 == 0 else [])


def test_views(sm120):
    routing.test_views("cpu")
    assert len(sm120.configs) == 4


@pytest.mark.parametrize(
    ("kernel", "instruction"),
    [
        ("sort", "bar.sync"),
        *((kernel, "griddepcontrol.wait") for kernel in ("sort", "scatter", "deal", "combine")),
    ],
)
def test_planted_faults_are_caught(hopper, kernel, instruction):
    hopper.edit = editing(drop(instruction), f"routing_{kernel}")
    with pytest.raises(Fault) as caught:
        routing.check(
            "cpu", 7 if kernel == "deal" else 67, 5, 8, 2, torch.bfloat16, torch.int64, torch.float32
        )
    assert caught.value.kind in (Kind.RACE, Kind.UNWRITTEN)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS], ids=str)
def test_each_activation_and_its_backward_pass(hopper, activation):
    hopper.relaxed = Relaxed.NOTHING
    activated_rows.check("cpu", activation=activation)
    assert [config.is_backward for config in hopper.configs] == [False, True]


@pytest.mark.parametrize("activation", [None, GPT_OSS], ids=["plain", "gated"])
@pytest.mark.parametrize("shape", activated_rows.SHAPES, ids=str)
def test_activated_rows(hopper, shape, activation):
    hopper.relaxed = Relaxed.NOTHING
    activated_rows.check("cpu", *shape, activation)
    assert len(hopper.configs) == (0 if shape[2] % 4 else 2)


def test_an_activation_that_does_not_wait_is_caught(hopper):
    hopper.edit = editing(drop("griddepcontrol.wait"), "routing_activate")
    with pytest.raises(Fault) as caught:
        activated_rows.check("cpu")
    assert caught.value.kind in (Kind.RACE, Kind.UNWRITTEN)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_training_step_takes_nothing_from_unused_rows(hopper, dtype):
    layer = trained_experts.make("cpu", hidden=64, inner=32)
    with trained_experts.nan_in_new_tensors():
        trained_experts.check(layer, trained_experts.routed("cpu", dtype, 5, hidden=64))
