"""A GPU on which large clusters do not fit, as a MIG slice, still takes every product."""

import itertools

import pytest
import torch

from api_base import cache, device, occupancy, torch_compat
from api_base.kernel import Kernel
from api_base.launches import Launches
from gemm_amax import gemm, grouped_gemm, quantize, stack
from gemm_amax._build import ARCHS
from gemm_amax._core.plan import InPyTorch
from gemm_amax.fp8_gemm import matmul_fp8
from gemm_amax.nn import BlockScaledLinear
from tests.support.calls import compiled, forget_plans
from tests.support.cases import Case

SMS, N, K = 16, 128, 8192


@pytest.fixture
def small_gpu(monkeypatch):
    """Takes CPU tensors for those of such a GPU, and gives the list of its launches. None runs."""

    def install(arch, largest):
        launches, gpu = [], device.Device(arch, f"a slice for clusters of {largest}", SMS, ordinal=0)
        monkeypatch.setattr(device, "inspect", lambda where: gpu)
        monkeypatch.setattr(occupancy, "_ask_driver", lambda _, ctas, __: SMS // ctas * (ctas <= largest))
        monkeypatch.setattr(torch_compat, "current_device", lambda: None)
        monkeypatch.setattr(cache, "load", lambda config, arch: Kernel(0, 0, 0))
        monkeypatch.setattr(Launches, "run", lambda plan, *_: launches.extend(plan.launches))
        monkeypatch.setattr(InPyTorch, "run", lambda *_: None)
        return launches

    forget_plans()
    yield install
    forget_plans()


@pytest.mark.parametrize("largest", [2, 3, 7])
@pytest.mark.parametrize("arch", ARCHS)
def test_splits_that_do_not_fit_are_left_out(arch, largest, small_gpu):
    launches = small_gpu(arch, largest)
    weight = quantize(torch.ones(N, K), "mxfp8")
    for m, precision in itertools.product((1, 40, 300), ("exact", "fast")):
        x = torch.ones(m, K, dtype=torch.bfloat16)
        for a in (x, quantize(x, "mxfp8")):
            gemm(a, weight, precision=precision)
            gemm(a, weight, precision=precision, activation="relu")
            grouped_gemm(a, stack([weight]), torch.tensor([m], dtype=torch.int32), precision=precision)
        BlockScaledLinear(weight, precision=precision)(x)
        matmul_fp8(x, torch.ones(K, N, dtype=torch.uint8), torch.ones(K), N)
    problem = Case(16, N, K, exact=False).build("cpu")
    compiled(problem).execute(*problem.tensors)
    splits = {each.splits for launch in launches for each in launch if hasattr(each, "splits")}
    assert 1 < max(splits) <= largest


def test_a_cluster_that_is_asked_for_and_does_not_fit_is_refused(small_gpu):
    small_gpu("sm_100a", 4)
    with pytest.raises(RuntimeError, match="smaller cluster_shape_mn"):
        compiled(Case().build("cpu"), cluster_shape_mn=(4, 2))
