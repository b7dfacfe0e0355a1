"""`precision="invariant"`: a row's bits depend on that row and its weight alone."""

import pytest
import torch

from gemm_amax import Gated, gemm, grouped_gemm, quantize
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear
from tests.support import quantized
from tests.support.cases import BOUND
from tests.support.quantized import ALL_FORMATS, assert_same_bits, check_within, label, normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SOME_COUNTS = (1, 2, 8, 9, 16, 17, 32, 33, 48, 65, 97, 128, 129, 161, 333, 700, 1500)


def assert_invariant(call, rows, counts=SOME_COUNTS):
    """`call` takes a slice of the rows. Each count is tried at a place of its own."""
    whole = call(slice(rows))
    for count in (each for each in counts if each <= rows):
        start = count * 37 % (rows - count + 1)
        assert torch.equal(call(slice(start, start + count)), whole[start : start + count]), count


def test_it_is_exact(device):
    a, b = normal(9, 200).bfloat16(), quantized.quantize(normal(40, 200, seed=1), "nvfp4")
    c, amax = gemm(a.to(device), b.tensor(device), out_dtype=F32, precision="invariant")
    check_within(BOUND, (c.cpu(), amax.cpu()), quantized.product(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (4099, 2880), (17000, 1190), (24, 40)])
@pytest.mark.parametrize("kind", [BF16, F16, "mxfp8"], ids=label)
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_gemm_in_float32(format, kind, n, k):
    x, bias = quantized.varied(4096, k).cuda(), normal(n, seed=2, device="cuda")
    b = quantize(quantized.varied(n, k, seed=1).cuda() / 64, format)

    def call(rows, **options):
        a = x[rows].to(kind) if kind in quantized.FLOATS else quantize(x[rows], kind)
        return gemm(a, b, bias=bias, out_dtype=F32, precision="invariant", **options)[0]

    assert_invariant(call, len(x))
    assert_invariant(lambda rows: call(rows, activation="gelu"), 700)


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_a_linear_layer_at_every_m(activations):
    weight = quantize(normal(1536, 2048, device="cuda"), "nvfp4")
    layer = BlockScaledLinear(
        weight, normal(1536, device="cuda"), activations=activations, precision="invariant"
    )
    x = normal(4096, 2048, seed=1, device="cuda").half()
    assert_invariant(lambda rows: layer(x[rows]), len(x), range(1, len(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1024, 1440], ids=["rows of whole fetches", "rows that share a fetch"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_group_among_any_others(format, dtype, k):
    x, b = (
        normal(3000, k, device="cuda").to(dtype),
        quantize(normal(4, 264, k, seed=1, device="cuda"), format),
    )
    ends = torch.tensor([100, 1000, 1001, 3000], dtype=torch.int32, device="cuda")

    def call(rows):
        offs = (ends - (rows.start or 0)).clamp(0, len(x[rows]))
        return grouped_gemm(x[rows], b, offs, activation=Gated(), out_dtype=F32, precision="invariant")[0]

    assert_invariant(call, len(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activations", "counts"), [(None, range(1, 4096)), ("mxfp8", SOME_COUNTS)], ids=["plain", "mxfp8"]
)
def test_a_layer_of_experts_at_every_t(activations, counts):
    gate_up, down = (
        quantize(normal(16, n, k, device="cuda") / 16, "mxfp4") for n, k in ((768, 1024), (1024, 384))
    )
    layer = BlockScaledExperts(gate_up, down, activations=activations, precision="invariant")
    x = normal(4096, 1024, seed=1, device="cuda").half()
    weights, index = normal(4096, 16, seed=2, device="cuda").softmax(-1).topk(2)
    assert_invariant(lambda rows: layer(x[rows], index[rows], weights[rows]), len(x), counts)
    with torch.no_grad():
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(x[:3], index[:3], weights[:3]), layer(x, index, weights)[:3])
    torch.compiler.reset()
