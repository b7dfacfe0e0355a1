"""Tile choices and schedules, and which kernels they ask the cache for."""

import itertools
import random
from unittest import mock

import pytest
import torch

from api_base import cache, device, streams
from api_base.occupancy import resident_clusters
from gemm_amax import GemmAmax, _heuristics, _product, capabilities, gemm, quantize
from gemm_amax._build import ARCHS, all_kernels
from gemm_amax._problem import Tiling
from gemm_amax.fp8_gemm import matmul_fp8
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.formats import FORMATS
from tests.calls import compiled
from tests.cases import TILES_AND_CLUSTERS, UNPACKED_OUTPUTS, Case, support_table


@pytest.fixture(params=ARCHS)
def loaded(request, monkeypatch):
    """The kernels that get loaded when CPU tensors are taken for a GPU's, and its architecture."""
    configs = set()
    gpu = device.Device(request.param, f"a stand-in for {request.node.name}", sm_count=132)
    monkeypatch.setattr(device, "inspect", lambda where: gpu)
    monkeypatch.setattr(cache, "load", lambda config, arch: configs.add(config) or mock.Mock())
    monkeypatch.setattr(streams, "run_on", lambda *arguments: None)
    return configs, request.param


def test_a_new_m_never_needs_another_kernel(loaded):
    configs, _ = loaded
    compiled(Case(m=1, n=4096, k=32).build("cpu"))
    first = set(configs)
    for m in [*range(2, 301), 1024, 4096]:
        compiled(Case(m=m, n=256 if m < 301 else 4096, k=32).build("cpu"))
    assert configs == first
    assert len(first) <= 9


def test_build_makes_exactly_the_kernels_that_get_loaded(loaded):
    configs, arch = loaded
    for case in support_table(m=16, n=32, k=32):
        problem = case.build("cpu")
        for tile, cluster in [(None, None), *dict(TILES_AND_CLUSTERS).items()]:
            compiled(problem, mma_tiler_mn=tile, cluster_shape_mn=cluster)
    for format, dtype in itertools.product(FORMATS, (torch.float32, torch.float16, torch.bfloat16)):
        x = torch.ones(32, 32, dtype=dtype)
        q = quantize(x, format)
        quantize(x.T, format).dequantize(dtype)
        for out_dtype in UNPACKED_OUTPUTS:
            gemm(q, q, out_dtype=out_dtype, precision="fast")
        if arch == "sm_90a" and dtype != torch.float32:
            gemm(x, q)
            for weight in (torch.uint8, torch.float8_e4m3fn):
                matmul_fp8(x, x.to(weight), torch.ones(32), 32)
    assert configs == set(all_kernels(arch))


@pytest.mark.parametrize(
    ("m", "precision", "kernel"),
    [
        (1, "exact", "stream_mxfp8_e4m3_bf16_8"),
        (1, "fast", "stream_mxfp8_e4m3_bf16_8"),
        (64, "exact", "stream_mxfp8_e4m3_bf16_64"),
        (256, "exact", "stream_mxfp8_e4m3_bf16_128"),
        (4096, "exact", "gemm_bf16_128x256_bf16"),
        (4096, "fast", "gemm_e4m3_128x256_bf16"),
    ],
)
def test_hopper_picks_the_route_by_size(monkeypatch, m, precision, kernel):
    bound = []

    def load(config, arch):
        return mock.Mock(bind=lambda *settings: bound.append(config.name))

    monkeypatch.setattr(cache, "load", load)
    gpu = device.Device("sm_90a", "a stand-in", sm_count=132)
    _product._plan.__wrapped__(
        gpu, (m, 8192), "mxfp8", (8192, 8192), "mxfp8", torch.bfloat16, precision == "fast"
    )
    assert bound[-1] == kernel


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


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        (device.Device("sm_80a", "NVIDIA A100", 108), r"NVIDIA A100 \(sm_80\)"),
        (device.Device("sm_90a", "NVIDIA H100", 132, can_load_kernels=False), r"CUDA 12\.8 or later"),
    ],
)
def test_an_unsupported_gpu_is_refused_and_reported(monkeypatch, gpu, message):
    monkeypatch.setattr(device, "inspect", lambda where: gpu)
    with pytest.raises(RuntimeError, match=message):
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
