"""The GEMV kernel in every tile, and under each of its schedulers."""

import pytest
import torch

from gemm_amax import Gated, gemm, quantize
from gemm_amax._api.linear import Linear
from gemm_amax.nn import BlockScaledLinear
from tests.api.test_grouped import SENSELESS, operands, reference, run
from tests.nn import test_experts as layers
from tests.support import quantized
from tests.support.activations import ACTIVATIONS, activated
from tests.support.calls import choosing_experts, only_route
from tests.support.few_rows import check_gemv
from tests.support.quantized import ALL_FORMATS, assert_same_bits, check_result, check_within, label, normal

pytestmark = pytest.mark.gpu
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TILES = [
    *(((a, b), (8, 16)) for a in (BF16, F16) for b in ALL_FORMATS),
    *(((BF16, b), (8, 32)) for b in ALL_FORMATS),
    *(((a, b), (16, 32)) for a, b in ((BF16, "mxfp4"), (BF16, "nvfp4"), (F16, "nvfp4"))),
    ((F16, "mxfp4"), (8, 32)),
    (("mxfp8", "mxfp4"), (8, 32)),
]


@pytest.mark.parametrize(("pair", "tile"), TILES, ids=label)
def test_every_tile_and_count_of_slices(pair, tile):
    for slices, m, n, k, batch, dtype in [
        (1, 1, 21, 40, (), F32),
        (3, 7, 133, 1190, (3,), BF16),
        (6, 19, 1029, 2090, (), F16),
        (16, 32, 264, 4130, (), torch.float8_e4m3fn),
    ]:
        check_gemv("cuda", pair, tile, slices, m, n, k, batch, dtype)


@pytest.mark.parametrize("pair", [(BF16, "mxfp4"), (F16, "mxfp8"), ("nvfp4", "nvfp4")], ids=label)
@pytest.mark.parametrize("sizes", [[3, 0, 11, 1, 20], [e % 37 == 5 for e in range(400)], [0, 0]], ids=len)
def test_sorted_rows(pair, sizes):
    a, b, ends = operands(sizes, "cuda", pair, n=72, k=330, unused=10)
    bias = normal(len(sizes), 72, device="cuda")
    with only_route("grouped gemv", splits=2):
        check_result(run(a, b, ends, bias=bias), reference(a, b, ends, bias), F32)
        for activation in ACTIVATIONS if any(sizes) else ():
            result = run(a, b, ends, bias=bias, activation=activation)
            check_within(1e-6, result, activated(reference(a, b, ends, bias), activation))


@pytest.mark.parametrize("given", SENSELESS, ids=str)
def test_senseless_ends_are_clamped(given):
    a, b, _ = operands([10, 0, 0], "cuda", n=8, k=32)
    with only_route("grouped gemv"):
        check_result(run(a, b, given), reference(a, b, SENSELESS[given]), F32)


@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (3, 5), (4, 16)])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_layer_of_experts_in_two_launches(format, dtype, tokens, k):
    sizes = {"experts": 17, "hidden": 288}
    layer = layers.make(format, "cuda", activation=Gated(), inner=160, **sizes)
    x, index, weights = layers.routed("cuda", tokens, k, dtype=dtype, **sizes)
    index[-1, 1:2], index[0, 2:3] = -1, 2**40
    expected = layers.reference(layer, x, index, weights, dtype)
    weights[-1, 1:2] = torch.nan  # of an absent expert
    with choosing_experts():
        y = layer(x, index, weights)
        assert_same_bits(layer(x, index.clamp(max=99).int(), weights), y)
    layers.assert_close(y, expected, layers.BOUND + torch.finfo(dtype).eps)


@pytest.mark.parametrize("m", [1, 40, 700])
def test_a_weight_that_the_launch_before_has_written_is_read_rightly(m):
    """Our own quantizer lets the next kernel start before it has written anything."""
    x, values = normal(m, 4096, device="cuda").bfloat16(), normal(9, 2048, 4096, device="cuda").bfloat16()
    expected = []
    for each in values:
        weight = quantize(each, "mxfp4")
        torch.cuda.synchronize()
        expected.append(BlockScaledLinear(weight)(x))
    del weight
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [Linear().run(x, quantize(each, "mxfp4")) for each in values]
    graph.replay()
    assert_same_bits(tuple(results), tuple(expected))


def test_large_scales_of_mxfp4_take_the_other_branch():
    a, b = quantized.exact_operands(5, 72, 1190, (BF16, "mxfp4"), "cuda")
    b.scales[::5, 3::8] += 8
    with only_route("gemv"):
        check_result(gemm(a, b.tensor(), out_dtype=F32), quantized.product(a, b), F32)
