"""Tile choices and schedules, and which kernels they ask the cache for."""

import random
from unittest import mock

import pytest
import torch

from api_base import cache, device
from api_base.occupancy import resident_clusters
from gemm_amax import GemmAmax, _heuristics, capabilities
from gemm_amax._backends import BACKENDS
from gemm_amax._problem import Tiling
from gemm_amax_kernels.common.arguments import Sizes
from tests.calls import compiled
from tests.cases import TILES_AND_CLUSTERS, Case, support_table

GPU_ARCHS = [arch for arch in BACKENDS if arch != "cpu"]


@pytest.fixture(params=GPU_ARCHS)
def loaded(request, monkeypatch):
    """The kernels that operators load when they take CPU tensors for a GPU's, and all that `build` makes."""
    configs = set()
    gpu = device.Device(request.param, "a stand-in", sm_count=132)
    monkeypatch.setattr(device, "inspect", lambda where: gpu)
    monkeypatch.setattr(cache, "load", lambda config, arch: configs.add(config) or mock.Mock())
    return configs, set(BACKENDS[request.param].all_kernels())


def test_a_new_m_never_needs_another_kernel(loaded):
    configs, _ = loaded
    compiled(Case(m=1, n=4096, k=32).build("cpu"))
    first = set(configs)
    for m in [*range(2, 301), 1024, 4096]:
        problem = Case(m=m, n=256 if m < 301 else 4096, k=32).build("cpu")
        compiled(problem)
    assert configs == first
    assert len(first) <= 4


def test_build_makes_exactly_the_kernels_that_operators_load(loaded):
    configs, built = loaded
    tilings = dict(TILES_AND_CLUSTERS)
    for case in support_table(m=16, n=32, k=32):
        problem = case.build("cpu")
        for tile, cluster in tilings.items():
            compiled(problem, mma_tiler_mn=tile, cluster_shape_mn=cluster)
    assert configs == built


def test_a_schedule_covers_c_and_has_no_spare_patch():
    rng = random.Random(0)
    for _ in range(500):
        sizes = Sizes(*(rng.randint(1, 10 ** rng.randint(1, 5)) for _ in "mnk"), rng.randint(1, 4))
        request = Tiling(*rng.choice([(None, None), *TILES_AND_CLUSTERS]))
        tile, cluster = _heuristics.choose_sm90(sizes, request, 132)
        plan = _heuristics.schedule(sizes, tile, cluster, 66)
        for size, count, side, ctas in zip(
            sizes, (plan.patches_m, plan.patches_n), tile, cluster, strict=False
        ):
            assert (count - 1) * side * ctas < size <= count * side * ctas
        assert 1 <= plan.clusters <= min(66, plan.patches)
        assert cluster[0] * cluster[1] <= 2


@pytest.mark.parametrize(("side", "tile"), [(8192, (128, 256)), (4096, (128, 256)), (1024, (128, 128))])
def test_hopper_takes_the_wide_tile_once_it_fills_the_gpu(side, tile):
    assert _heuristics.choose_sm90(Sizes(side, side, side, 1), Tiling(), 132) == (tile, (2, 1))


def test_an_unsupported_gpu_is_refused_and_reported(monkeypatch):
    monkeypatch.setattr(device, "inspect", lambda where: device.Device("sm_80a", "NVIDIA A100", 108))
    with pytest.raises(RuntimeError, match=r"NVIDIA A100 \(sm_80\)"):
        GemmAmax(*Case().build("cpu").tensors).check_support()
    assert set(capabilities("cpu").formats.values()) == {"unsupported"}


def test_capabilities_of_the_cpu_and_of_a_gpu_that_is_not_there():
    assert (capabilities("cpu").backend, capabilities("cpu").formats["nvfp4"]) == ("reference", "decoded")
    with pytest.raises(RuntimeError, match="there is no cuda"):
        capabilities(torch.cuda.device_count())


@pytest.mark.parametrize(
    ("m", "n", "asked", "expected"),
    [
        (8192, 8192, Tiling(), ((256, 256), (2, 1))),
        (256, 8192, Tiling(), ((256, 128), (2, 1))),
        (128, 8192, Tiling(), ((128, 128), (1, 1))),
        (8192, 8192, Tiling(cluster=(1, 4)), ((128, 128), (1, 4))),
        (1, 8, Tiling(tile=(256, 256)), ((256, 256), (2, 1))),
        (1, 8, Tiling((128, 256), (4, 2)), ((128, 256), (4, 2))),
    ],
)
def test_blackwell_follows_a_request_and_completes_it(m, n, asked, expected):
    assert _heuristics.choose_sm100(Sizes(m, n, 4096, 1), asked) == expected


@pytest.mark.gpu
def test_the_driver_counts_resident_clusters():
    gpu = device.inspect(torch.device("cuda", 0))
    for cluster in [(2, 2), (4, 2), (4, 4)]:
        assert gpu.sm_count // 2 < resident_clusters(gpu, cluster) * cluster[0] * cluster[1] <= gpu.sm_count
