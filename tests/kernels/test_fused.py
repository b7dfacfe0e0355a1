"""Hopper's dense kernels with the ragged epilogue, in each case that has code of its own."""

import pytest
import torch

from gemm_amax import Gated, capabilities, gemm
from gemm_amax_kernels.config.wide import TILE_TOKENS
from tests.api.test_activation import BOUND
from tests.kernels.test_wide import SHARINGS
from tests.support import quantized
from tests.support.activations import GPT_OSS, activated
from tests.support.calls import on_the_wide_kernel, only_route
from tests.support.quantized import FAST_BOUND, as_argument, assert_same_bits, check_within, label, normal

pytestmark = pytest.mark.gpu
WIDE = [
    ("fused wide", (torch.bfloat16, "nvfp4")),
    ("fused wide", ("mxfp8", "mxfp4")),
    ("fused wide", (torch.bfloat16, "mxfp8")),
    ("fused wide fast", ("mxfp8", "mxfp4")),
    ("fused wide fast", ("mxfp8", "mxfp8")),
]
OUTPUTS = [(None, None), (GPT_OSS, "mxfp8"), (Gated(), "mxfp8"), (Gated("gelu"), "nvfp4"), ("relu2", "mxfp4")]


@pytest.fixture(autouse=True)
def hopper():
    if capabilities().backend != "sm90":
        pytest.skip("these kernels are Hopper's")


def check_outputs(multiply, linear, bound, activation, format):
    """The float32 result is near the oracle's, and every other one is its rounding."""
    wide, amax = multiply(activation=activation, out_dtype=torch.float32)
    check_within(bound, (wide.cpu(), amax.cpu()), activated(linear, activation).cpu())
    assert_same_bits(multiply(activation=activation), (wide.bfloat16(), amax))
    if format:
        c, again = multiply(activation=activation, out_format=format, out_amax=amax)
        quantized.quantize(wide, format).check(c.to(wide.device))
        assert_same_bits(again, amax)


def check(route, pair, m, n, k, device, outputs=OUTPUTS[1:]):
    a, b = quantized.exact_operands(m, n, k, pair, device)
    terms = {"bias": normal(n, seed=1, device=device), "alpha": normal(n, seed=2, device=device)}
    bound = BOUND if route == "fused wide" else 2 * FAST_BOUND  # a gate multiplies two sums

    def multiply(**options):
        return gemm(as_argument(a), b.tensor(), **terms, **options, precision="fast")

    with only_route(route):
        for activation, format in outputs:
            check_outputs(multiply, quantized.product(a, b, **terms), bound, activation, format)


@pytest.mark.parametrize("tile", TILE_TOKENS)
@pytest.mark.parametrize(
    ("route", "pair"),
    WIDE,
    ids=label,
)
def test_every_tile_of_the_wide_kernel(route, pair, tile):
    for clusters, way in (
        SHARINGS["whole_tiles"],
        SHARINGS["a_share_spans_two_tiles"],
        SHARINGS["gangs_of_three"],
    ):
        with on_the_wide_kernel(tile, clusters, way):
            check(route, pair, tile + 37, 832, 1350, "cuda")


@pytest.mark.parametrize(("m", "n"), [(1, 64), (133, 448), (1500, 3136)])
@pytest.mark.parametrize("pair", [("mxfp8", "mxfp4"), ("mxfp8", "mxfp8")], ids=label)
def test_the_dense_kernel_on_folded_operands(pair, m, n):
    check("fused dense fast", pair, m, n, 710, "cuda")


@pytest.mark.parametrize("route", ["fused wide fast", "fused dense fast"])
def test_a_gates_limit_offset_and_alpha_each_count_alone(route):
    outputs = [(Gated(limit=0.5), "mxfp8"), (Gated(up_offset=1.0), "mxfp8"), (Gated(alpha=1.702), "mxfp8")]
    check(route, ("mxfp8", "mxfp4"), 133, 448, 710, "cuda", outputs)
