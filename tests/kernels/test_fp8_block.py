"""Each of Hopper's kernels for "fp8_block", under each of its schedules."""

import pytest
import torch

from gemm_amax import Gated, gemm
from tests.support.calls import on_the_scaled_kernel, on_the_wide_kernel, only_route
from tests.support.fp8_block import FORMAT, check_product, check_the_range_of_scales, operand, tokens
from tests.support.quantized import label, normal

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
    ),
]

BF16, F16 = torch.bfloat16, torch.float16
SHARING = [{"rows_per_scale": 128}, {"rows_per_scale": 128, "interleaved": True}, {}]
EPILOGUES = [
    {"activation": "gelu"},
    {"activation": Gated(), "out_dtype": torch.bfloat16},
    {"activation": Gated(), "out_format": "mxfp8"},
    {"out_format": "nvfp4", "out_amax": 100.0},
]


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=label)
@pytest.mark.parametrize("tile", [64, 128, 256])
def test_scaled(tile, cluster):
    """There are more tiles than SMs, and the last ones are ragged."""
    a, bias = tokens((1300, 1000), FORMAT, "cuda"), normal(3402).cuda()
    with on_the_scaled_kernel(tile, cluster):
        for sharing, dtype in zip(SHARING, (torch.bfloat16, torch.float16, torch.float32), strict=True):
            b = operand((3402, 1000), "cuda", **sharing)
            check_product(a, b, precision="fast")
            check_product(a, b, precision="fast", out_dtype=dtype, bias=bias)


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=label)
@pytest.mark.parametrize("tile", [160, 192])
def test_tiles_that_start_inside_an_atom(tile, cluster):
    a, bias = tokens((1300, 1000), FORMAT, "cuda"), normal(3402).cuda()
    with on_the_scaled_kernel(tile, cluster):
        for sharing in SHARING:
            b = operand((3402, 1000), "cuda", **sharing)
            check_product(a, b, precision="fast", out_dtype=BF16)
            check_product(a, b, precision="fast", out_dtype=BF16, bias=bias)


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=label)
@pytest.mark.parametrize("tile", [64, 128, 160, 192, 256])
def test_k_is_shared_out(tile, cluster, way):
    """With no whole wave, after one, and in a batch. A second call has the same bits."""
    dtype = BF16 if tile in (160, 192) else torch.float32
    with on_the_scaled_kernel(tile, cluster, way):
        for batch, m, n, k in (((), 150, 700, 9000), ((), 1300, 3302, 2600), ((3,), 60, 200, 6000)):
            a, bias = tokens((*batch, m, k), FORMAT, "cuda"), normal(n).cuda()
            for sharing in SHARING[::2]:
                b, options = operand((*batch, n, k), "cuda", **sharing), {"out_dtype": dtype, "bias": bias}
                c = check_product(a, b, precision="fast", **options)
                assert torch.equal(c, gemm(a, b, precision="fast", **options)[0])


@pytest.mark.parametrize("way", [0, 1])
def test_a_replayed_graph_starts_each_amax_afresh(way):
    """The kernel clears it, and leaves its workspace with every flag down."""
    a, b, alpha = (
        tokens((300, 2600), FORMAT, "cuda"),
        operand((2000, 2600), "cuda", 128),
        torch.ones(1).cuda(),
    )
    with on_the_scaled_kernel(64, (2, 1), way):
        first, graph = gemm(a, b, alpha=alpha, precision="fast"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            c, amax = gemm(a, b, alpha=alpha, precision="fast")
    for halvings in range(40):
        alpha.fill_(0.5**halvings)
        graph.replay()
        assert torch.equal(c, first[0] * 0.5**halvings)
        assert amax == first[1] * 0.5**halvings


@pytest.mark.parametrize("tile", [64, 128, 160, 192, 256])
def test_one_scale_that_differs_is_seen(tile):
    dtype = BF16 if tile in (160, 192) else torch.float32  # Those two store nothing else.
    a, shared = tokens((100, 256), FORMAT, "cuda"), operand((250, 256), "cuda", 128)
    with only_route("scaled", tile):
        for row in (0, 1, 2, 31, 32, 64, 127, 128, 190, 249):
            scales = shared.scales
            scales[row, 1] *= 50
            b = type(a).from_plain(shared.data, scales, FORMAT)
            check_product(a, b, precision="fast", out_dtype=dtype)


@pytest.mark.parametrize("splits", [1, 3, 8])
@pytest.mark.parametrize("tile", [32, 64])
def test_narrow(tile, splits):
    with only_route("narrow fp8_block", tile, splits):
        for batch, m, k in (((), 1, 1024), ((), 300, 2600), ((2,), 45, 1000)):
            a, b = tokens((*batch, m, k), FORMAT, "cuda"), operand((*batch, 392, k), "cuda")
            check_product(a, b, precision="fast")
            check_product(a, b, precision="fast", bias=normal(392).cuda(), out_dtype=BF16)


@pytest.mark.parametrize("tile", [128, 256])
@pytest.mark.parametrize("epilogue", EPILOGUES, ids=str)
@pytest.mark.parametrize("way", [0, 1])
def test_fused(tile, epilogue, way):
    a, b = tokens((300, 520), FORMAT, "cuda"), operand((576, 520), "cuda", 128, interleaved=True)
    with on_the_scaled_kernel(tile, (2, 1), way, "fused scaled"):
        check_product(a, b, precision="fast", bias=normal(576).cuda(), **epilogue)


@pytest.mark.parametrize("ctas", [1, 2])
@pytest.mark.parametrize("tile", [128, 256])
@pytest.mark.parametrize("n", [1024, 576, 100])
def test_grouped(n, tile, ctas):
    ends = [0, 1, 130, 130, 1500, 1564, 2900, 4000]
    a, b, bias = tokens((4200, 520), FORMAT, "cuda"), operand((8, n, 520), "cuda", 128), normal(8, n).cuda()
    with only_route("grouped scaled", tile, ctas):
        for epilogue in [{"out_dtype": torch.bfloat16}, *EPILOGUES][: 2 if n % 64 else None]:
            check_product(a, b, ends, precision="fast", **epilogue)
            check_product(a, b, ends, precision="fast", bias=bias, alpha=0.5, **epilogue)


def cases(route, tiles, *kinds):
    return [(route, tile, kind) for tile in tiles for kind in kinds]


@pytest.mark.parametrize(
    ("route", "tile", "kind"),
    [
        *cases("gemv", [(8, 16), (8, 32)], BF16, F16),
        *cases("narrow", [16, 32, 64], BF16, F16, FORMAT),
        *cases("narrow", [96], BF16),
        *cases("narrow in place", [16, 32], BF16),
        *cases("narrow, mma.sync", [16, 64], BF16, FORMAT),
        *cases("wide", [128, 208, 256], BF16),
        *cases("wide", [208], F16),
        *cases("dequantizing", [None], BF16, F16, FORMAT),
    ],
    ids=label,
)
def test_exact(route, tile, kind):
    m = 29 if route in ("gemv", "narrow in place") else 125 if "sync" in route else 530
    with only_route(route, tile):
        for batch, k in (((), 2600), ((2,), 130)):
            a, b = tokens((*batch, m, k), kind, "cuda"), operand((*batch, 392, k), "cuda")
            check_product(a, b)
            check_product(a, b, bias=normal(392).cuda(), out_dtype=BF16)
        check_the_range_of_scales(m, kind, "cuda")


@pytest.mark.parametrize(("tile", "kind"), [(128, BF16), (208, BF16), (256, BF16), (208, F16)], ids=label)
def test_wide_with_k_shared_out_and_every_epilogue(tile, kind):
    a, b = tokens((300, 1100), kind, "cuda"), operand((576, 1100), "cuda")
    with on_the_wide_kernel(tile, clusters=5, way=-1):
        for epilogue in [{}, *EPILOGUES]:
            check_product(a, b, bias=normal(576).cuda(), **epilogue)


@pytest.mark.parametrize(
    ("route", "tile", "kind"),
    [
        *cases("gemv", [(8, 32)], BF16, F16),
        *cases("narrow", [8], BF16),
        *cases("narrow", [16, 32, 64], BF16, F16, FORMAT),
        *cases("narrow paired", [8], BF16),
        *cases("narrow in place", [8], BF16),
        *cases("narrow in place paired", [8], BF16),
        *cases("narrow, mma.sync", [8, 32], BF16),
        *cases("narrow, mma.sync", [16], FORMAT),
        *cases("wide", [288], BF16, F16),
    ],
    ids=label,
)
def test_grouped_exact(route, tile, kind):
    ends = [0, 1, 20, 20, 55] if route == "gemv" else [1, 1, 130, 310, 540] + [1200] * (route == "wide")
    a, b = tokens((ends[-1] + 3, 900), kind, "cuda"), operand((len(ends), 1736, 900), "cuda")
    with only_route(f"grouped {route}", tile):
        check_product(a, b, ends)
        check_product(a, b, ends, bias=normal(len(ends), 1736).cuda(), **EPILOGUES[1])


@pytest.mark.parametrize("kind", [BF16, FORMAT], ids=label)
def test_an_invariant_row_has_the_same_bits_among_any_others(kind):
    a, b = tokens((700, 2600), kind, "cuda"), operand((392, 2600), "cuda", 128)
    whole = check_product(a, b, precision="invariant")
    for rows in (1, 20, 70):
        assert torch.equal(gemm(a[:rows], b, out_dtype=torch.float32, precision="invariant")[0], whole[:rows])
