"""Tile choices and schedules, and which kernels they ask the cache for."""

import itertools
import random

import pytest
import torch

from api_base import cache, device, gate
from api_base.kernel import Kernel
from api_base.launches import Launches
from api_base.occupancy import resident_clusters
from gemm_amax import GemmAmax, _routes, capabilities, gemm, grouped_gemm, quantize, stack
from gemm_amax._api import ops
from gemm_amax._api.experts import routed
from gemm_amax._api.product import for_a_layer
from gemm_amax._api.quantizers import empty_parts, part_shapes
from gemm_amax._build import ARCHS, all_kernels
from gemm_amax._core import cost
from gemm_amax._core.formats import PARTNERS
from gemm_amax._core.plan import InPyTorch
from gemm_amax._core.problem import Amax, Epilogue, GemmProblem, Grouping, Operand, ProductStrides, Tiling
from gemm_amax._routes import dense, static, tcgen05
from gemm_amax._routes.table import kinds
from gemm_amax.fp8_gemm import matmul_fp8
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear
from gemm_amax_kernels.config.arguments import Activation, Sizes, Strides
from gemm_amax_kernels.config.formats import BF16, E4M3, F16, F32, FORMATS, MXFP8
from tests.support import both_ways
from tests.support.calls import compiled, forget_plans
from tests.support.cases import TILES_AND_CLUSTERS, UNPACKED_OUTPUTS, Case, support_table
from tests.support.quantized import FLOATS


@pytest.fixture
def configs(monkeypatch):
    """The kernels that get loaded. None is built, and none runs."""
    loaded = set()
    monkeypatch.setattr(cache, "load", lambda config, arch: loaded.add(config) or Kernel(0, 0, 0))
    for plan in (Launches, InPyTorch):
        monkeypatch.setattr(plan, "run", lambda *arguments: None)
    forget_plans()
    yield loaded
    forget_plans()


@pytest.fixture(params=ARCHS)
def loaded(request, configs, monkeypatch):
    """Those kernels when CPU tensors are taken for a GPU's, and its architecture."""
    monkeypatch.setattr(device, "inspect", lambda where: device.Device(request.param, "a stand-in", 132))
    return configs, request.param


def test_a_new_m_never_needs_another_kernel(loaded):
    configs, _ = loaded
    compiled(Case(m=1, n=4096, k=32).build("cpu"))
    first = set(configs)
    for m in [*range(2, 301), 1024, 4096]:
        compiled(Case(m=m, n=256 if m < 301 else 4096, k=32).build("cpu"))
    assert configs == first
    assert len(first) <= 20


def run_experts(weight, x, **options):
    layer = BlockScaledExperts(weight, weight, activation="relu", **options)
    layer(x, torch.zeros(len(x), 1).long(), torch.ones(len(x), 1))


def run_the_steps_of_training(wide, narrow):
    """Those between the experts' products."""
    values = torch.ones(32, 32, dtype=wide, requires_grad=True)
    _, order = routed.scatter(values.detach(), torch.zeros(32, 1).long(), 1)
    rows = routed.activate(values, order, None, "relu", narrow)
    routed.combine(rows.detach(), order, None, narrow)
    rows.backward(torch.ones_like(rows))


def test_build_makes_exactly_the_kernels_that_get_loaded(loaded):
    configs, arch = loaded
    for case in support_table(m=16, n=32, k=32):
        problem = case.build("cpu")
        for tile, cluster in [(None, None), *dict(TILES_AND_CLUSTERS).items()]:
            compiled(problem, mma_tiler_mn=tile, cluster_shape_mn=cluster)
    for format, dtype in itertools.product(FORMATS, (torch.float32, torch.float16, torch.bfloat16)):
        x = torch.ones(32, 32, dtype=dtype)
        q = quantize(x, format)
        if q.global_scale is not None:
            q.global_scale.fill_(1)  # No kernel has run, and a layer checks it.
        quantize(x.T, format).dequantize(dtype)
        for view in (x, x.T):
            quantize(view, format, per_row=True)
        if format in both_ways.FORMATS:
            ops.quantize_both_ways(x, format)
        for activations, precision in itertools.product(PARTNERS[format], ("exact", "fast")):
            BlockScaledLinear(q, activations=activations, precision=precision)(x)
            gemm(quantize(x, activations), q)
            gemm(quantize(x, activations), q, precision="invariant")
            tokens, weights = (quantize(torch.ones(64, 128), each) for each in (activations, format))
            gemm(tokens, weights, activation="relu", precision=precision)
            grouped_gemm(tokens, stack([weights]), torch.tensor([64]).int(), precision=precision)
            for given in (x.half(), x.bfloat16()):
                run_experts(stack([q]), given, activations=activations, precision=precision)
        for out_dtype, activations in itertools.product(UNPACKED_OUTPUTS, PARTNERS[format]):
            gemm(quantize(x, activations), q, out_dtype=out_dtype, precision="fast")
        if dtype != torch.float32:
            gemm(x, q)
            gemm(x, q, activation="relu")
            gemm(x, q, precision="invariant")
            run_experts(stack([q]), x)
            trained = x.clone().requires_grad_()
            for c, _ in (gemm(trained, q), grouped_gemm(trained, stack([q]), torch.tensor([32]).int())):
                c.backward(torch.ones_like(c))
            for weight, subnormals in itertools.product((torch.uint8, torch.float8_e4m3fn), (False, True)):
                matmul_fp8(x, x.to(weight), torch.ones(32), 32, subnormals=subnormals)
    for wide, narrow in [*((torch.float32, each) for each in FLOATS), (torch.bfloat16, torch.bfloat16)]:
        run_the_steps_of_training(wide, narrow)
    assert configs == set(all_kernels(arch))


@pytest.mark.parametrize(
    ("m", "precision", "kernel"),
    [
        (1, "exact", "narrow_mxfp8_e4m3_bf16_16"),
        (1, "fast", "narrow_mxfp8_e4m3_bf16_16"),
        (64, "exact", "narrow_mxfp8_e4m3_bf16_64"),
        (512, "exact", "wide_mxfp8_e4m3_bf16_256"),
        (300, "fast", "wide_mxfp8_e4m3_e4m3_160"),
        (4096, "fast", "dense_e4m3_128x256_bf16"),
    ],
)
def test_hopper_picks_the_route_by_size(configs, m, precision, kernel):
    operand, strides = Operand(E4M3, MXFP8), ProductStrides(*[Strides(8192, 0)] * 3)
    problem = GemmProblem(
        Sizes(m, 8192, 8192, 1), strides, operand, operand, Epilogue(BF16, Amax.FRESH), precision
    )
    plan = _routes.plan(problem, device.Device("sm_90a", "a stand-in", 132))
    assert plan.launches[-1][0].name == kernel


@pytest.mark.parametrize(
    ("experts", "each", "k", "kernel"),
    [
        (128, 2, 768, "grouped_narrow_mxfp4_e2m1_bf16_8"),
        (128, 16, 768, "grouped_narrow_mxfp4_e2m1_e4m3_64"),
        (128, 16, 4096, "grouped_narrow_mxfp4_e2m1_e4m3_64"),
        (8, 16, 4096, "grouped_narrow_mxfp4_e2m1_e4m3_64_paired"),
        (128, 48, 768, "grouped_narrow_mxfp4_e2m1_e4m3_64"),
        (128, 256, 768, "grouped_wide_mxfp4_e2m1_e4m3_288"),
    ],
)
def test_the_kernel_of_fast_groups_follows_their_sizes(configs, experts, each, k, kernel):
    assert kernel_of_fast_groups(Sizes(experts * each, 2048, k, experts)) == kernel


@pytest.mark.parametrize(
    ("format", "memory_rate", "has_two_consumer_groups"),
    [("mxfp4", 3.35e6, True), ("mxfp4", 4.8e6, False), ("mxfp8", 4.8e6, True), ("mxfp8", 0, False)],
)
def test_fast_groups_that_wait_for_memory_get_two_consumer_groups(
    configs, format, memory_rate, has_two_consumer_groups
):
    """gpt-oss's first product at 256 tokens, on an H100, an H200 and a card that names no rate."""
    kernel = kernel_of_fast_groups(Sizes(1024, 5760, 2880, 32), format, memory_rate)
    assert kernel.endswith("e4m3_64_paired" if has_two_consumer_groups else "e4m3_64")


@pytest.mark.parametrize(("n", "k"), [(1536, 2048), (2048, 768), (1536, 2304)])
def test_rows_of_whole_fetches_keep_two_ctas_where_memory_is_slow(configs, n, k):
    assert kernel_of_fast_groups(Sizes(2048, n, k, 128), memory_rate=3.35e6).endswith("e4m3_64")


def kernel_of_fast_groups(sizes, format="mxfp4", memory_rate=0):
    a, b = Operand.of(FORMATS["mxfp8"]), Operand.of(FORMATS[format])
    lines = (sizes.k, sizes.k * b.number.bits // 8, 2 * sizes.n)
    kind = (a, b, Epilogue(BF16, Amax.FRESH), "fast", False, Grouping())
    problem = GemmProblem(sizes, ProductStrides(*(Strides(line, 0) for line in lines)), *kind)
    plan = _routes.plan(problem, device.Device("sm_90a", "a stand-in", 132, memory_rate=memory_rate))
    return plan.launches[-1][0].name


@pytest.mark.gpu
def test_the_memory_rate_is_that_of_a_graphics_card():
    """From 100 GB/s to 30 TB/s, which a wrong attribute or unit would miss."""
    assert 1e5 < device.inspect(torch.device("cuda", 0)).memory_rate < 3e7


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize(("activations", "fast"), [(None, False), ("mxfp8", False), ("mxfp8", True)])
@pytest.mark.parametrize("m", [1, 128, 1024, 16384])
def test_a_layers_workspace_does_not_grow_with_its_weight(configs, monkeypatch, format, activations, fast, m):
    monkeypatch.setattr(device, "inspect", lambda where: device.Device("sm_90a", "a stand-in", 132))
    x = torch.empty(m, 4096, dtype=torch.bfloat16, device="meta")
    for n in (4096, 128256, 1000000):
        parts = empty_parts(x, part_shapes((n, 4096), FORMATS[format]))[:2]
        signature = (*map(gate.describe_sample, (x, *parts)), None, None)
        plan = for_a_layer(signature, format, activations, "fast" if fast else "exact").plan
        assert plan.workspace_bytes <= x.nbytes + (65 if fast and m > 1024 else 17) * 2**20


def test_row_counts_with_as_many_tiles_share_a_plan(configs, monkeypatch):
    monkeypatch.setattr(device, "inspect", lambda where: device.Device("sm_90a", "a stand-in", 132))
    x = torch.empty(4096, 1024, dtype=torch.bfloat16, device="meta")
    parts = empty_parts(x, part_shapes((1024, 1024), FORMATS["mxfp4"]))[:2]
    plans = set()
    for m in range(1, len(x) + 1):
        bound = _routes.bound_of_rows(m)
        assert all(m <= bound and -m // tile == -bound // tile for tile in (128, 160, 208, 256))
        signature = (*map(gate.describe_sample, (x[:m], *parts)), None, None)
        plans.add(for_a_layer(signature, "mxfp4", None, "exact").plan)
    assert len(plans) < 100


def dense_tiling(sizes, request):
    """The tile and the cluster that Hopper's dense kernel gets."""
    operand, gpu = Operand(E4M3, MXFP8), device.Device("sm_90a", "a stand-in", 132)
    problem = GemmProblem(sizes, None, operand, operand, Epilogue(BF16, Amax.MERGED), tiling=request)
    best = min(dense.candidates(problem), key=lambda candidate: candidate.cost(problem, gpu).time)
    return (128, best.tile), best.cost(problem, gpu).options[0].schedule


def test_the_table_of_costs_has_exactly_the_rows_that_candidates_ask_for(monkeypatch):
    asked, honest = set(), cost.microseconds

    def noting(efforts, gpu):
        asked.update(effort.row for effort in efforts)
        return honest(efforts, gpu)

    monkeypatch.setattr(cost, "microseconds", noting)
    products = [kind for kind in kinds() if isinstance(kind, GemmProblem) and kind.tiling == Tiling()]
    for arch, kind, k in itertools.product(("sm_90a", "sm_100a"), products, (2880, 4096)):
        gpu = device.Device(arch, "a stand-in whose costs are not cached", 132)
        problem = kind._replace(sizes=Sizes(8, 4096, k, 1), strides=ProductStrides(*[Strides(k, 0)] * 3))
        for candidate in _routes.candidates(arch, kind):
            candidate.cost(problem, gpu)
    assert asked == set(cost.CONSTANTS)


def test_a_schedule_covers_c_and_has_no_spare_patch():
    rng = random.Random(0)
    for _ in range(500):
        sizes = Sizes(*(rng.randint(1, 10 ** rng.randint(1, 5)) for _ in "mnk"), rng.randint(1, 4))
        request = Tiling(*rng.choice([(None, None), *TILES_AND_CLUSTERS]))
        tile, cluster = dense_tiling(sizes, request)
        plan = static.schedule(sizes, tile, cluster, 66)
        for size, count, side, ctas in zip(
            sizes, (plan.cluster_tiles_m, plan.cluster_tiles_n), tile, cluster, strict=False
        ):
            assert (count - 1) * side * ctas < size <= count * side * ctas
        assert 1 <= plan.clusters <= min(66, plan.cluster_tiles)
        assert cluster[0] * cluster[1] <= 2


@pytest.mark.parametrize(("side", "tile"), [(8192, (128, 256)), (4096, (128, 256)), (1024, (128, 128))])
def test_hopper_takes_the_wide_tile_once_it_fills_the_gpu(side, tile):
    assert dense_tiling(Sizes(side, side, side, 1), Tiling()) == (tile, (2, 1))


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
    assert tcgen05.choose_tiling(Sizes(m, n, 4096, 1), asked) == expected


@pytest.mark.gpu
def test_the_driver_counts_resident_clusters():
    gpu = device.inspect(torch.device("cuda", 0))
    for cluster in [(2, 2), (4, 2), (4, 4)]:
        assert gpu.sm_count // 2 < resident_clusters(gpu, cluster) * cluster[0] * cluster[1] <= gpu.sm_count


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_on_blackwell_only_experts_take_mma_sync_at_any_size(arch):
    """One large matrix under an activation is left to cuBLAS and a pass."""
    sizes, strides = Sizes(4096, 4096, 4096, 1), ProductStrides(*[Strides(8192, 2**25)] * 3)
    gated = Epilogue(BF16, Amax.FRESH, activation=Activation(1))
    for groups in (None, Grouping()):
        problem = GemmProblem(
            sizes, strides, Operand(BF16), Operand.of(FORMATS["mxfp8"]), gated, groups=groups
        )
        chosen = _routes.planner(arch, problem).choose(problem, device.Device(arch, "a stand-in", 132))
        assert bool(chosen) == bool(groups)


@pytest.mark.parametrize("precision", ["exact", "fast", "invariant"])
def test_a_kernel_takes_experts_of_every_kind_and_size(loaded, precision):
    """Nothing else would, on a GPU."""
    _, arch = loaded
    gpu, epilogue = device.Device(arch, "a stand-in", 132), Epilogue(F32, Amax.FRESH)
    for name, format in FORMATS.items():
        rows = [Operand(BF16), Operand(F16), *(Operand.of(FORMATS[each]) for each in PARTNERS[name])]
        for a, m, n, k in itertools.product(rows, (1, 65, 10**6), (4, 2880), (32, 1440, 8192)):
            lines = (k * a.number.bits // 8, k * format.element.bits // 8, 4 * n)
            strides = ProductStrides(*(Strides(line, 2**40) for line in lines))
            sizes, b = Sizes(m, n, k, 7), Operand.of(format)
            problem = GemmProblem(sizes, strides, a, b, epilogue, precision, groups=Grouping())
            assert _routes.planner(arch, problem).choose(problem, gpu), problem


@pytest.mark.parametrize("sizes", [(1, 1024, 2048), (16, 1024, 3072), (16, 6144, 4096), (32, 4096, 14336)])
def test_few_rows_of_fast_block_fp8_stay_on_the_fp8_tensor_cores(configs, sizes):
    stored, strides = Operand.of(FORMATS["fp8_block"]), ProductStrides(*[Strides(sizes[2], 0)] * 3)
    problem = GemmProblem(Sizes(*sizes, 1), strides, stored, stored, Epilogue(BF16, Amax.UNWANTED), "fast")
    chosen = _routes.cheapest(
        _routes.candidates("sm_90a", problem), problem, device.Device("sm_90a", "", 132)
    )
    assert chosen.candidate.gemm.operand == E4M3
