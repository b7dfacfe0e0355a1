"""`grouped_gemm`, on operands whose sums are exact."""

import functools
import itertools
import random

import pytest
import torch

from gemm_amax import Gated, GemmAmaxSm90, grouped_gemm, quantize
from tests.api.test_gemm import FEW_PAIRS, PAIRS
from tests.kernels import test_fused
from tests.support import quantized
from tests.support.activations import GPT_OSS, activated
from tests.support.calls import (
    hoppers_grouped_kernels,
    native_class,
    only_route,
)
from tests.support.quantized import (
    Plain,
    as_argument,
    assert_same_bits,
    check_result,
    check_within,
    exact_operand,
    label,
    normal,
    product,
    with_global_scales,
)

WEIGHT_ONLY = (torch.bfloat16, "nvfp4")


@pytest.fixture
def device(grouping_device):
    return grouping_device


def expert(b, e):
    whole = b.global_scale
    whole = whole.expand(*b.codes.shape[:-1], 1)[e] if torch.is_tensor(whole) else whole
    return Plain(b.format, b.codes[e], b.scales[e], whole)


def reference(a, b, ends, bias=None, alpha=None):
    rows = len(a.codes if isinstance(a, Plain) else a)
    c = torch.zeros(rows, b.codes.shape[1], dtype=torch.float64, device=b.codes.device)
    for e, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if start < end:
            c[start:end] = product(a, expert(b, e), None if bias is None else bias[e], alpha)[start:end]
    return c


def operands(sizes, device, pair=WEIGHT_ONLY, n=40, k=96, unused=0):
    ends = list(itertools.accumulate(sizes))
    a = exact_operand((sum(sizes) + unused, k), pair[0], device, seed=len(sizes))
    return a, exact_operand((len(sizes), n, k), pair[1], device, seed=n), ends


def run(a, b, ends, out_dtype=torch.float32, **options):
    offs = torch.tensor(ends, dtype=torch.int32, device=b.codes.device)
    return grouped_gemm(as_argument(a), b.tensor(), offs, out_dtype=out_dtype, **options)


def check(a, b, ends):
    check_result(run(a, b, ends), reference(a, b, ends), torch.float32)


@pytest.mark.parametrize("n", [40, 128])
@pytest.mark.parametrize("pair", PAIRS, ids=label)
def test_every_pair(pair, n, device):
    a, b, ends = operands([3, 0, 140, 1, 17], device, pair, n, k=170, unused=2)
    check_result(run(a, b, ends, torch.bfloat16), reference(a, b, ends))


GROUPS = {
    "all in the first": [70, 0, 0],
    "all in the last": [0, 0, 70],
    "single rows": [1] * 9,
    "one row": [0, 1, 0],
    "one expert": [33],
    "a row over each tile": [17] * 6,
    "512 experts": [e % 7 == 3 for e in range(512)],
}


@pytest.mark.parametrize("pair", [WEIGHT_ONLY, ("mxfp8", "mxfp4")], ids=label)
@pytest.mark.parametrize("name", GROUPS)
def test_shapes_of_groups(name, pair, device):
    check(*operands(GROUPS[name], device, pair, n=8))


@pytest.mark.parametrize("seed", range(20))
def test_random_groups(seed, device):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, rng.randrange(40), rng.randrange(300)]) for _ in range(rng.randrange(1, 9))]
    n, k = rng.choice([1, 24, 129]), 2 * rng.randrange(1, 70)
    check(*operands(sizes, device, rng.choice(FEW_PAIRS), n, k, unused=rng.choice([1, 50])))


def test_the_sizes_of_gpt_oss(device):
    check(*operands([2, 1], device, (torch.bfloat16, "mxfp4"), n=2880, k=2880))


@pytest.mark.parametrize("b_scales", [(), (4, 1, 1), (4, 40, 1), (40, 1)], ids=str)
@pytest.mark.parametrize("a_scales", [(), (45, 1)], ids=str)
def test_terms(a_scales, b_scales, device):
    a, b, ends = operands([20, 0, 2, 21], device, ("nvfp4", "nvfp4"), unused=2)
    a, b = with_global_scales(a, a_scales), with_global_scales(b, b_scales, seed=1)
    terms = {"bias": normal(4, 40, device=device).bfloat16(), "alpha": normal(40, seed=2, device=device)}
    check(a, b, ends)
    check_result(run(a, b, ends, **terms), reference(a, b, ends, **terms), torch.float32)
    check_result(run(a, b, ends, alpha=0.3), reference(a, b, ends, alpha=0.3), torch.float32)


@pytest.mark.parametrize("pair", quantized.FAST_PAIRS, ids=label)
def test_fast(pair, device):
    a, b, ends = operands([300, 0, 140], device, pair, n=256, k=512)
    check_within(quantized.FAST_BOUND, run(a, b, ends, precision="fast"), reference(a, b, ends))


@pytest.mark.gpu
@pytest.mark.parametrize(("route", "tile", "pair"), list(hoppers_grouped_kernels()))
@pytest.mark.parametrize("k", [1190, 1536], ids=["rows that share a fetch", "rows of whole fetches"])
def test_each_of_hoppers_kernels_over_many_tiles(route, tile, pair, k):
    if native_class() is not GemmAmaxSm90:
        pytest.skip("needs Hopper")
    sizes = [random.Random(e).choice([0, 1, tile - 1, tile, 3 * tile + 1]) for e in range(40)]
    sizes[:18] = [tile + tile * parts // 18 for parts in range(18)]  # a last tile of every width
    a, b, ends = operands(sizes, "cuda", pair, n=1344, k=k, unused=5)
    bias = normal(40, 1344, device="cuda")
    with only_route(route, tile):
        first, second = (run(a, b, ends, bias=bias, precision="fast") for _ in range(2))
        offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
        multiply = functools.partial(
            grouped_gemm, as_argument(a), b.tensor(), offs, bias=bias, precision="fast"
        )
        for outputs in test_fused.OUTPUTS[:2]:
            bound = 2 * quantized.FAST_BOUND if "fast" in route else 1e-6
            test_fused.check_outputs(multiply, reference(a, b, ends, bias), bound, *outputs)
    assert_same_bits(first, second)
    if "fast" in route:
        check_within(quantized.FAST_BOUND, first, reference(a, b, ends, bias))
    else:
        check_result(first, reference(a, b, ends, bias), torch.float32)


def check_a_large_scale_in_each_block(device, tile, format, n, k):
    """Each weight has one, in another block than its neighbour. In the second expert, some are NaN."""
    a, b, ends = operands([2, 1], device, ("mxfp8", format), n, k)
    weights = torch.arange(n, device=device)
    blocks = (7 * weights) % b.scales.shape[-1]
    b.scales[0, weights, blocks] += 8 if format == "mxfp4" else 4  # Small e4m3 elements bear no more.
    b.scales[1, weights[::3], blocks[::3]] = 255
    with only_route("grouped narrow fast" if tile == 64 else "grouped wide fast", tile):
        c, amax = run(a, b, ends, precision="fast")
    expected = reference(a, b, ends)
    assert torch.equal(c.isnan(), expected.isnan())
    assert amax.isnan()
    assert (c - expected).nan_to_num().norm() <= quantized.FAST_BOUND * expected.nan_to_num().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("tile", [64, 288])
def test_folding_finds_a_weights_largest_scale_wherever_it_lies(tile, format):
    if native_class() is not GemmAmaxSm90:
        pytest.skip("needs Hopper")
    check_a_large_scale_in_each_block("cuda", tile, format, n=328, k=2880)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "route", ["grouped narrow in place", "grouped narrow in place paired"], ids=["single", "paired"]
)
@pytest.mark.parametrize("experts", [1, 415, 416, 671, 672, 900])
def test_each_cta_clamps_the_ends_of_more_experts_than_it_has_threads(route, experts):
    if native_class() is not GemmAmaxSm90:
        pytest.skip("needs Hopper")
    rng, rows = random.Random(experts), 1000
    a, b, _ = operands([0] * experts, "cuda", n=8, unused=rows)
    ends = [e + rng.choice([0, 0, 9, -40, -(2**31)]) for e in range(experts)]
    ends[-1] = rng.choice([rows - 3, 2**31 - 1])
    clamped = [min(max(end, 0), rows) for end in itertools.accumulate(ends, max)]
    with only_route(route):
        check_result(run(a, b, ends), reference(a, b, clamped), torch.float32)


def test_a_gate_and_a_block_scaled_output(device):
    a, b, ends = operands([20, 0, 2], device, n=128, unused=3)
    options = {"bias": normal(3, 128, device=device), "activation": GPT_OSS}
    wide, amax = run(a, b, ends, **options)
    check_within(1e-6, (wide, amax), activated(reference(a, b, ends, options["bias"]), GPT_OSS))
    assert not wide[22:].any()
    c, again = run(a, b, ends, **options, out_format="nvfp4", out_amax=amax)
    quantized.quantize(wide, "nvfp4").check(c)
    assert again == amax


@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_nan_in_unused_rows_and_idle_experts_reaches_nothing(format, device):
    x, w, bias = (normal(*shape, device=device).bfloat16() for shape in [(30, 64), (4, 16, 64), (4, 16)])
    offs = torch.tensor([0, 5, 22, 22], dtype=torch.int32, device=device)

    def multiply():
        out = torch.full((30, 16), torch.nan, device=device)
        a = quantize(x, format) if format else x
        return grouped_gemm(a, quantize(w, "mxfp8"), offs, bias=bias, out=out)

    clean = multiply()
    x[22:] = w[0] = w[3] = bias[0] = bias[3] = torch.nan
    assert_same_bits(multiply(), clean)
    assert clean[0][:22].all()
    assert not clean[0][22:].any()


SENSELESS = {
    (5, 3, 9): [5, 5, 9],
    (-4, 2, 6): [0, 2, 6],
    (2, 2**31 - 1, 4): [2, 10, 10],
    (4, 8, 11): [4, 8, 10],
}


@pytest.mark.parametrize("given", SENSELESS, ids=str)
def test_senseless_ends(given, device):
    a, b, _ = operands([10, 0, 0], device)
    if device == "cuda":
        check_result(run(a, b, given), reference(a, b, SENSELESS[given]), torch.float32)
    else:
        with pytest.raises(ValueError, match=r"^offs: expected ends that never fall and stay in \[0, 10\]"):
            run(a, b, given)


@pytest.mark.parametrize("shape", [(0, 3, 8, 32), (5, 0, 8, 32), (5, 3, 0, 32), (5, 3, 8, 0)], ids=str)
def test_empty(shape, device):
    rows, experts, n, k = shape
    offs = torch.full((experts,), rows, dtype=torch.int32, device=device)
    a, b = (quantize(normal(*each, device=device), "mxfp4") for each in [(rows, k), (experts, n, k)])
    c, amax = grouped_gemm(a, b, offs)
    assert (c.shape, c.count_nonzero(), amax) == ((rows, n), 0, 0)


def test_strided_arguments(device):
    a, b, ends = operands([20, 0, 2], device)
    offs = torch.tensor(ends, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    bias = normal(40, 3, device=device).T
    result = grouped_gemm(a.T.contiguous().T, b.tensor(), offs, bias=bias, out_dtype=torch.float32)
    check_result(result, reference(a, b, ends, bias), torch.float32)


def test_compiled_with_dynamic_sizes(device):
    def layer(a, b, offs):
        return grouped_gemm(quantize(a, "mxfp8"), b, offs, activation=Gated(), alpha=0.5)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in ([3, 0, 9], [40, 7, 1, 5]):
        a, b, ends = operands(sizes, device, (torch.bfloat16, "mxfp4"))
        arguments = a, b.tensor(), torch.tensor(ends, dtype=torch.int32, device=device)
        assert_same_bits(compiled(*arguments), layer(*arguments))
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(2, 3, 32).bfloat16()}, r"a: expected shape \(T, 32\)"),
        ({"a": torch.ones(6, 64).bfloat16()}, r"a: expected shape \(T, 32\)"),
        ({"a": torch.ones(6, 32)}, "a: expected dtype"),
        ({"a": quantize(torch.ones(6, 32), "nvfp4")}, "a: expected a format"),
        ({"b": quantize(torch.ones(8, 32), "mxfp8")}, r"b: expected shape \(E, N, K\)"),
        ({"b": torch.ones(2, 8, 32)}, "b: expected a BlockScaledTensor"),
        ({"offs": [3, 6]}, "offs: expected a torch.Tensor"),
        ({"offs": torch.tensor([3, 6])}, "offs: expected dtype torch.int32"),
        ({"offs": torch.tensor([0, 3, 6]).int()}, r"offs: expected shape \(2,\)"),
        ({"offs": torch.ones(2, device="meta").int()}, "offs: expected the device"),
        ({"bias": torch.ones(8)}, r"bias: expected shape \(2, 8\)"),
        ({"alpha": torch.ones(2)}, "alpha: expected one element"),
        ({"precision": "quick"}, "precision: expected"),
        ({"out": torch.ones(5, 8)}, "out: expected shape"),
        ({"out_format": "nvfp4"}, "out_amax: expected"),
    ],
)
def test_bad_arguments(change, message):
    a, b = torch.ones(6, 32).bfloat16(), quantize(torch.ones(2, 8, 32), "mxfp8")
    with pytest.raises(ValueError, match=message):
        grouped_gemm(**{"a": a, "b": b, "offs": torch.tensor([3, 6]).int(), **change})


def check_the_common_epilogues(device, tile, route, pair, n, sizes):
    """They are done in registers, and must round the very values that a float32 C gets."""
    a, b, ends = operands(sizes, device, pair, n, 160, unused=2)
    with only_route(route, tile):
        for activation in (None, GPT_OSS):
            options = {
                "bias": normal(len(sizes), n).to(device),
                "activation": activation,
                "precision": "fast",
            }
            wide, amax = run(a, b, ends, **options)
            assert_same_bits(run(a, b, ends, torch.bfloat16, **options), (wide.bfloat16(), amax))
        if n % 64 == 0:
            c, again = run(a, b, ends, **options, out_format="mxfp8")
            assert_same_bits((c, again), (quantize(wide, "mxfp8"), amax))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [136, 208, 320])
def test_the_common_epilogues_with_whole_and_partial_boxes(n):
    if native_class() is not GemmAmaxSm90:
        pytest.skip("needs Hopper")
    for route, tile, pair in hoppers_grouped_kernels():
        check_the_common_epilogues("cuda", tile, route, pair, n, [3, 0, 2 * tile + 33, 20, 32, 37])
