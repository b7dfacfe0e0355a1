"""Hopper's wide kernel with every token tile, and every way in which clusters can share a tile."""

import itertools
import random

import pytest
import torch

from api_base.device import Device
from gemm_amax import capabilities, gemm, quantize
from gemm_amax._core.problem import Amax, Epilogue, GemmProblem, Operand
from gemm_amax._routes import dense, stream_k, wide
from gemm_amax.nn import BlockScaledLinear
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import BF16, FORMATS
from gemm_amax_kernels.config.wide import BF16_TILE_TOKENS, TILE_TOKENS
from tests.support import quantized
from tests.support.calls import on_the_wide_kernel, preferring
from tests.support.quantized import (
    FAST_BOUND,
    FAST_PAIRS,
    as_argument,
    check_result,
    check_within,
    exact_operands,
    label,
    normal,
)

# A count of clusters for the 8 patches of 11 steps below, and which of the ways to share them is taken.
SHARINGS = {
    "whole_tiles": (3, 0),
    "a_share_spans_two_tiles": (5, -1),
    "seven_share_one_tile": (7, -1),
    "all_is_shared": (11, -1),
    "gangs_of_three": (25, 1),
    "one_or_two_steps_each": (66, -1),
}
EXACT_PAIRS = [
    *((torch.bfloat16, format) for format in quantized.ALL_FORMATS),
    ("nvfp4", "nvfp4"),
    ("mxfp8_e5m2", "mxfp4"),
]


@pytest.fixture
def hopper():
    if capabilities().backend != "sm90":
        pytest.skip("the wide kernel is Hopper's")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "pair", "precision"),
    [
        *itertools.product(BF16_TILE_TOKENS, EXACT_PAIRS, ["exact"]),
        *itertools.product(TILE_TOKENS, [(torch.float16, "nvfp4"), (torch.float16, "mxfp8")], ["exact"]),
        *itertools.product(TILE_TOKENS, FAST_PAIRS, ["fast"]),
    ],
    ids=label,
)
def test_every_tile_and_sharing(hopper, tile, pair, precision):
    m, n, k, batch = tile + 37, 389, 1350, (2,)
    a, b = exact_operands(m, n, k, pair, "cuda", batch)
    b = quantized.with_global_scales(b, (*batch, n, 1))
    if pair[0] == "nvfp4":
        a = quantized.with_global_scales(a, (*batch, m, 1), seed=1)
    bias = normal(n, seed=1, device="cuda")
    expected = quantized.product(a, b, bias)
    for clusters, way in SHARINGS.values():
        with on_the_wide_kernel(tile, clusters, way):
            for dtype in (torch.float32, torch.bfloat16):  # the second call finds the first one's workspace
                result = gemm(as_argument(a), as_argument(b), bias=bias, out_dtype=dtype, precision=precision)
                if precision == "exact":
                    check_result(result, expected, dtype)
                else:
                    check_within(FAST_BOUND, result, expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", quantized.FLOATS, ids=label)
@pytest.mark.parametrize(
    ("format", "activations", "precision"),
    [
        ("nvfp4", "nvfp4", "exact"),
        ("mxfp4", "mxfp4", "exact"),
        ("mxfp8", "mxfp8_e5m2", "exact"),
        ("mxfp8", "mxfp8", "fast"),
        ("mxfp4", "mxfp8", "fast"),
        ("mxfp4", "mxfp4", "fast"),
    ],
)
def test_one_pass_gives_the_tokens_that_quantize_would(hopper, format, activations, precision, dtype):
    for m, k in [(131, 1350), (3, 33000), (3301, 96), (2203, 2090)]:
        x = quantized.varied(m, k, dtype=dtype).cuda() / 64
        weight = quantized.exact_operand((133, k), format, "cuda").tensor()
        tokens = quantized.quantize_rows(x, activations).tensor("cuda")
        with on_the_wide_kernel(128, 4, -1):
            y = BlockScaledLinear(weight, activations=activations, precision=precision)(x)
            quantized.assert_same_bits(y, gemm(tokens, weight, out_dtype=dtype, precision=precision)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp4")], ids=label)
@pytest.mark.parametrize(("m", "n", "k"), [(2203, 1301, 96), (1101, 1103, 2090)])
def test_both_operands_are_folded_with_several_rows_to_a_cta(hopper, pair, m, n, k):
    a, b = quantized.exact_operands(m, n, k, pair, "cuda")
    with preferring("dense"):
        result = gemm(a.tensor(), b.tensor(), out_dtype=torch.float32, precision="fast")
    check_within(FAST_BOUND, result, quantized.product(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_a_weight_folded_in_slabs_gives_the_bits_of_the_whole(hopper, format, monkeypatch):
    weight = quantized.with_global_scales(quantized.exact_operand((1301, 710), format, "cuda"), (1301, 1))
    x, bias = quantized.varied(133, 710).cuda(), normal(1301, device="cuda").bfloat16()
    monkeypatch.setattr(dense, "SLAB_BYTES", 512 * 736)
    with preferring("dense"):
        y = BlockScaledLinear(weight.tensor(), bias, activations="mxfp8", precision="fast")(x)
        whole = gemm(quantize(x, "mxfp8"), weight.tensor(), bias=bias, precision="fast")
    quantized.assert_same_bits(y, whole[0])
    check_within(
        FAST_BOUND,
        whole,
        quantized.product(quantized.quantize(x, "mxfp8").tensor("cuda"), weight, bias),
        torch.bfloat16,
    )


def test_shares_cover_every_step_once_and_leave_no_sharer_idle():
    rng = random.Random(0)
    for _ in range(500):
        sizes = Sizes(*(rng.randint(1, 10 ** rng.randint(1, 5)) for _ in "mnk"), rng.randint(1, 3))
        sm_count, operand = rng.choice([2, 78, 114, 132]), Operand.of(FORMATS[rng.choice(["mxfp4", "mxfp8"])])
        problem = GemmProblem(sizes, None, operand, operand, Epilogue(BF16, Amax.UNWANTED), precision="fast")
        candidate = rng.choice(list(wide.candidates(problem)))
        option = rng.choice(candidate.cost(problem, Device("sm_90a", "a stand-in", sm_count)).options)
        tile, shares = candidate.tile, stream_k.share_out(*option.schedule)
        assert 0 <= shares.down * tile - sizes.m < tile
        assert 0 <= shares.across * 256 - sizes.n < 256
        assert 0 <= shares.k_tiles * 128 - sizes.k < 128
        assert shares.sharers <= shares.clusters <= sm_count // 2
        places = (divmod(cluster, shares.members) for cluster in range(shares.sharers + 1))
        starts = [
            gang * shares.span + each * shares.share + min(each, shares.longer) for gang, each in places
        ]
        assert starts == sorted(set(starts))
        assert starts[-1] == (shares.down * shares.across * sizes.l - shares.whole) * shares.k_tiles
