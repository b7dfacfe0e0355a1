"""The kernels at the two ends of a layer of experts."""

import pytest
import torch

from tests.api import test_routing as routing
from tests.interpreted.edits import drop, editing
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
