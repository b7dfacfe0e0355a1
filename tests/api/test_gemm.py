"""`gemm` on operands whose sums are exact, so that every bit of C and amax is known."""

import itertools
import random

import pytest
import torch

from gemm_amax import capabilities, gemm, quantize
from tests.support import quantized
from tests.support.calls import only_route
from tests.support.cases import BOUND, MAIN_FORMATS, POISON, UNPACKED_OUTPUTS, bits
from tests.support.quantized import (
    ALL_FORMATS,
    FLOATS,
    Plain,
    as_argument,
    check_result,
    check_within,
    exact_operand,
    exact_operands,
    label,
    normal,
    product,
    varied,
    with_global_scales,
)

SAME = [(format, format) for format in MAIN_FORMATS]
E5M2_PAIRS = [("mxfp8_e5m2", "mxfp8_e5m2"), ("mxfp8", "mxfp8_e5m2"), ("mxfp8_e5m2", "mxfp8")]
MIXED_WIDTHS = [("mxfp8", "mxfp4"), ("mxfp8_e5m2", "mxfp4")]
WEIGHT_ONLY = list(itertools.product([torch.bfloat16, torch.float16], ALL_FORMATS))
PAIRS = [*SAME, *E5M2_PAIRS, *MIXED_WIDTHS, *WEIGHT_ONLY]
FEW_PAIRS = [*SAME, ("mxfp8", "mxfp4"), (torch.bfloat16, "nvfp4"), (torch.float16, "mxfp8")]

all_pairs = pytest.mark.parametrize("pair", PAIRS, ids=label)
few_pairs = pytest.mark.parametrize("pair", FEW_PAIRS, ids=label)
# A few tokens and many take different kernels.
small_and_large_m = pytest.mark.parametrize("m", [9, 1100])


def check(a, b, out_dtype=torch.float32, precision="exact", **epilogue):
    result = gemm(as_argument(a), b.tensor(), out_dtype=out_dtype, precision=precision, **epilogue)
    assert result[0].is_contiguous()
    check_result(result, product(a, b, **epilogue), out_dtype)


def per_column(n, device):
    return {"bias": normal(n, seed=1, device=device), "alpha": normal(n, seed=2, device=device)}


@all_pairs
def test_defaults(pair, device):
    a, b = exact_operands(37, 136, 160, pair, device)
    check_result(gemm(as_argument(a), b.tensor()), product(a, b), torch.bfloat16)


@all_pairs
@pytest.mark.parametrize("m", [1, 7, 8, 9, 17, 33, 65, 129, 257, 1100, 2100])
def test_ragged_m(pair, m, device):
    n, k = (261, 1190) if device == "cuda" else (13, 38)
    check(*exact_operands(m, n, k, pair, device), **per_column(n, device))


@pytest.mark.gpu
@few_pairs
def test_every_m(pair):
    a, b = exact_operands(1025, 392, 640, pair, "cuda")
    weight, reference = b.tensor(), product(a, b)
    for m in [*range(1, 301), 319, 320, 383, 384, 385, 511, 512, 513, 767, 768, 1023, 1024, 1025]:
        rows = a.rows(m).tensor() if isinstance(a, Plain) else a[:m]
        check_result(gemm(rows, weight, out_dtype=torch.float32), reference[:m], torch.float32)


@few_pairs
@small_and_large_m
def test_ragged_n_and_k(pair, m, device):
    sizes = [(1, 2), (3, 16), (7, 30), (40, 96), (127, 126), (129, 130), (24, 464), (257, 34)]
    for n, k in sizes:
        check(*exact_operands(m, n, k, pair, device), torch.bfloat16, **per_column(n, device))


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("k", [1, 15, 33, 129])
@small_and_large_m
def test_odd_k(format, k, m, device):
    x, w = varied(m, k).to(device), quantize(varied(21, k, seed=2).to(device), format)
    for a in (x, quantize(x, format)):
        check_within(BOUND, gemm(a, w, out_dtype=torch.float32), product(a, w))


@few_pairs
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 16384), (16, 130, 8192), (70, 5, 4130)])
def test_long_k_with_few_columns(pair, m, n, k, device):
    check(*exact_operands(m, n, k, pair, device), **per_column(n, device))


@pytest.mark.gpu
@few_pairs
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 8192, 8192), (64, 4096, 14336), (200, 6144, 4096), (16, 28672, 512), (2100, 2300, 1056)],
)
def test_layer_sizes(pair, m, n, k):
    check(*exact_operands(m, n, k, pair, "cuda"), torch.bfloat16, **per_column(n, "cuda"))


@pytest.mark.parametrize("pair", [("nvfp4", "nvfp4"), (torch.bfloat16, "mxfp8")], ids=label)
def test_an_odd_vocabulary(pair, device):
    for m in (3, 600) if device == "cuda" else (3,):
        check(*exact_operands(m, 50257, 32, pair, device), torch.bfloat16)


@few_pairs
@pytest.mark.parametrize("leading", [(), (2, 5), (3, 130), (2, 1, 3), (4, 300)], ids=label)
def test_leading_dimensions_of_a(pair, leading, device):
    a, b = exact_operand((*leading, 96), pair[0], device), exact_operand((40, 96), pair[1], device, seed=1)
    check(a, b, **per_column(40, device))


@few_pairs
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [
        ((1,), 5, 24, 64),
        ((3,), 9, 133, 1100),
        ((2, 3), 130, 21, 70),
        ((2,), 1100, 40, 96),
        ((150,), 2, 8, 32),
    ],
    ids=label,
)
def test_batches(pair, batch, m, n, k, device):
    check(*exact_operands(m, n, k, pair, device, batch), **per_column(n, device))


@few_pairs
@small_and_large_m
@pytest.mark.parametrize("out_dtype", UNPACKED_OUTPUTS, ids=label)
def test_output_types_round_once_and_amax_comes_before(pair, m, out_dtype, device):
    k = 1056 if device == "cuda" else 32
    for n in (48, 45):
        # From below fp8's smallest values to beyond float16's largest.
        alpha = torch.logspace(-6, 6, n, device=device)
        check(*exact_operands(m, n, k, pair, device), out_dtype, alpha=alpha, bias=alpha / 3)


@few_pairs
@small_and_large_m
def test_forms_of_bias_and_alpha(pair, m, device):
    n = 43
    a, b = exact_operands(m, n, 544 if device == "cuda" else 32, pair, device)
    vector = normal(2 * n + 1, device=device)
    vectors = [
        *(vector[:n].to(dtype) for dtype in FLOATS),
        vector[1::2],
        vector[1 : n + 1],
        vector[3].expand(n),
    ]
    for bias in vectors:
        check(a, b, bias=bias)
    for alpha in [0.3, -2, 0.0, vector[0], vector[1:2], vector[2].bfloat16(), *vectors]:
        check(a, b, alpha=alpha)
    check(a, b, alpha=-0.3, bias=vectors[2])


@small_and_large_m
def test_a_missing_global_scale_is_one(m, device):
    for missing in ("a", "b", "ab"):
        operands = dict(zip("ab", exact_operands(m, 24, 64, ("nvfp4", "nvfp4"), device), strict=True))
        for side in missing:
            operands[side].global_scale = None
        check(**operands, alpha=0.3)


def with_rows_scaled(sides, a, b, shapes=None):
    """Each of the `sides` gets global scales of its shape in `shapes`, or else one for each row."""
    operands = {"a": a, "b": b}
    for seed, side in enumerate(sides):
        shape = shapes[side] if shapes else (*operands[side].codes.shape[:-1], 1)
        operands[side] = with_global_scales(operands[side], shape, seed)
    return operands.values()


scaled_sides = pytest.mark.parametrize(
    ("pair", "sides"),
    [(pair, sides) for pair in FEW_PAIRS for sides in (["b"] if pair[0] in FLOATS else ["a", "b", "ab"])],
    ids=label,
)


@pytest.mark.every_route
@scaled_sides
@pytest.mark.parametrize("m", [1, 2, 9, 70, 257, 1100])
def test_a_global_scale_for_each_row(pair, sides, m, device):
    n, k = (261, 1190) if device == "cuda" else (13, 38)
    a, b = with_rows_scaled(sides, *exact_operands(m, n, k, pair, device))
    check(a, b)
    check(a, b, alpha=-0.3)
    check(a, b, torch.bfloat16, **per_column(n, device))


@pytest.mark.every_route
@scaled_sides
@pytest.mark.parametrize(("m", "n", "k"), [(9, 133, 70), (300, 21, 96), (128, 256, 64)])
def test_global_scales_in_a_batch(pair, sides, m, n, k, device):
    operands = exact_operands(m, n, k, pair, device, (2, 3))
    for shapes in (
        {"a": (2, 3, m, 1), "b": (2, 3, n, 1)},
        {"a": (2, 3, 1, 1), "b": (2, 3, 1, 1)},
        {"a": (m, 1), "b": (2, 1, 1, 1)},
        {"a": (3, 1, 1), "b": (n, 1)},
    ):
        check(*with_rows_scaled(sides, *operands, shapes), **per_column(n, device))


@pytest.mark.parametrize("shape", [(2, 70, 1), (2, 1, 1), (70, 1)], ids=label)
def test_global_scales_over_leading_dimensions_of_a(shape, device):
    a, b = exact_operand((2, 70, 96), "nvfp4", device), exact_operand((40, 96), "nvfp4", device, seed=1)
    check(with_global_scales(a, shape), b, **per_column(40, device))


@pytest.mark.every_route
@pytest.mark.parametrize("pair", [*SAME[:2], *MIXED_WIDTHS], ids=label)
@small_and_large_m
def test_one_global_scale_in_an_mx_format(pair, m, device):
    operands = exact_operands(m, 45, 96, pair, device)
    check(*with_rows_scaled("ab", *operands, {"a": (), "b": ()}), **per_column(45, device))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (5, 0, 32), (5, 9, 0)])
def test_empty_sizes_with_a_global_scale_for_each_row(m, n, k, device):
    check(*with_rows_scaled("ab", *exact_operands(m, n, k, SAME[0], device)), **per_column(n, device))


@small_and_large_m
def test_joined_weights_keep_their_global_scales_through_alpha(m, device):
    a = exact_operand((m, 96), "nvfp4", device)
    first, second = (exact_operand((40, 96), "nvfp4", device, seed) for seed in (1, 2))
    first.global_scale, second.global_scale = 1.0, 2.0
    joined = Plain("nvfp4", torch.cat([first.codes, second.codes]), torch.cat([first.scales, second.scales]))
    alpha = torch.tensor([1.0, 2.0], device=device).repeat_interleave(40)
    expected = torch.cat([product(a, first), product(a, second)], dim=1)
    check_result(gemm(a.tensor(), joined.tensor(), alpha=alpha), expected)


@few_pairs
@small_and_large_m
def test_amax_leaves_out_the_bias_of_rows_that_do_not_exist(pair, m, device):
    """Every real sum cancels the bias, which a padded row of zeros would not."""
    ones = [torch.ones(rows, 32, device=device) for rows in (m, 21)]
    a = ones[0].to(pair[0]) if pair[0] in FLOATS else quantize(ones[0], pair[0])
    b = quantize(ones[1], pair[1])
    bias = torch.full((21,), -32.5, device=device)
    check_result(gemm(a, b, bias=bias), product(a, b, bias))


@few_pairs
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (5, 0, 32), (0, 0, 0), (5, 9, 0), (1100, 9, 0)])
def test_empty_sizes(pair, m, n, k, device):
    a, b = exact_operands(m, n, k, pair, device)
    check(a, b)
    check(a, b, **per_column(n, device))


@few_pairs
def test_no_batches(pair, device):
    check(*exact_operands(4, 8, 32, pair, device, batch=(0,)))


@small_and_large_m
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_a_plain_a_may_be_any_view(m, dtype, device):
    a, b = exact_operands(m, 24, 72, (dtype, "mxfp4"), device)
    check(a.T.contiguous().T, b)
    check(a[:1].expand(m, -1), b)
    check(torch.stack([a, -a]).transpose(0, 1), b)
    for columns in (slice(0, 72), slice(3, 75), slice(0, 144, 2)):
        view = torch.full((m, 160), torch.nan, dtype=dtype, device=device)[:, columns]
        check(view.copy_(a), b)


OUT_VIEWS = {
    "contiguous": lambda buffer, m, n: buffer.flatten()[64 : 64 + m * n].view(m, n),
    "misaligned": lambda buffer, m, n: buffer.flatten()[1 : 1 + m * n].view(m, n),
    "pitched": lambda buffer, m, n: buffer[1 : m + 1, 16 : n + 16],
    "strided": lambda buffer, m, n: buffer[:m, : 2 * n : 2],
    "transposed": lambda buffer, m, n: buffer.view(-1, len(buffer))[:n, :m].T,
}


@small_and_large_m
@pytest.mark.parametrize("view", OUT_VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn], ids=label)
@pytest.mark.parametrize("n", [48, 45])
def test_out_is_filled_and_returned_and_nothing_around_it_is_written(m, view, dtype, n, device):
    a, b = exact_operands(m, n, 64, ("nvfp4", "nvfp4"), device)
    poison = torch.full((m + 32 - m % 16, 128 * dtype.itemsize), POISON, dtype=torch.uint8, device=device)
    buffer = poison.clone().view(dtype)
    out, epilogue = OUT_VIEWS[view](buffer, m, n), per_column(n, device)
    result = gemm(a.tensor(), b.tensor(), out=out, **epilogue)
    assert result[0] is out
    check_result(result, product(a, b, **epilogue), dtype)
    bits(out).copy_(bits(OUT_VIEWS[view](poison.view(dtype), m, n)))
    assert torch.equal(buffer.view(torch.uint8), poison)


@pytest.mark.parametrize("batched", [False, True])
def test_out_with_leading_dimensions_that_do_not_merge(batched, device):
    a = exact_operand((2, 3, 5, 64), "mxfp8", device)
    b = exact_operand((2, 3, 16, 64) if batched else (16, 64), "mxfp8", device, seed=1)
    out = torch.full((3, 2, 5, 16), torch.nan, device=device).transpose(0, 1)
    _, amax = gemm(a.tensor(), b.tensor(), out=out)
    check_result((out, amax), product(a, b), torch.float32)


def test_arguments_may_require_grad(device):
    a, b = exact_operands(5, 8, 32, (torch.bfloat16, "nvfp4"), device)
    epilogue = {name: value.requires_grad_() for name, value in per_column(8, device).items()}
    c, amax = gemm(a.requires_grad_(), b.tensor(), **epilogue)
    with torch.no_grad():
        check_result((c, amax), product(a, b, **epilogue))


@pytest.mark.parametrize("context", [torch.inference_mode, torch.autocast], ids=["inference", "autocast"])
def test_torchs_modes_change_nothing(context, device):
    a, b = exact_operands(5, 24, 256, ("nvfp4", "nvfp4"), device)
    with context(device) if context is torch.autocast else context():
        result = gemm(a.tensor(), b.tensor(), out_dtype=torch.float32)
    check_result(result, product(a, b), torch.float32)


@small_and_large_m
def test_each_call_has_its_own_amax(m, device):
    a, b = exact_operands(m, 24, 1024 if device == "cuda" else 32, ("mxfp4", "mxfp4"), device)
    operands, alphas = (a.tensor(), b.tensor()), (100.0, 1.0, 0.01)
    results = [gemm(*operands, alpha=alpha) for alpha in alphas]
    for result, alpha in zip(results, alphas, strict=True):
        check_result(result, product(a, b, alpha=alpha))


@pytest.mark.parametrize("seed", range(40))
def test_random_problem(seed, device):
    rng = random.Random(seed)
    limits = (rng.choice([16, 300, 1500]), 1500, 1500) if device == "cuda" else (140, 140, 140)
    m, n, half_k = (rng.randint(1, limit) for limit in limits)
    a, b = exact_operands(m, n, 2 * half_k, rng.choice(PAIRS), device, rng.choice([(), (), (2,)]))
    epilogue = {name: value for name, value in per_column(n, device).items() if rng.random() < 0.5}
    check(a, b, rng.choice(UNPACKED_OUTPUTS), **epilogue)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_two_layers(format, device):
    x, w, bias = (varied(*shape, seed=len(shape) + shape[0]) for shape in [(33, 208), (80, 208), (80,)])
    a, b = quantize(x.to(device), format), quantize(w.to(device), format)
    c, amax = gemm(a, b, bias=bias.to(device))
    reference = product(quantized.quantize(x, format), quantized.quantize(w, format), bias)
    check_within(BOUND, (c, amax), reference.to(device), torch.bfloat16)
    quantized.quantize(c, format, amax=amax.item()).check(quantize(c, format, amax=amax))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_plain_a_the_way_blackwell_takes_it(dtype, format, batch):
    a, b = exact_operands(37, 133, 210, (dtype, format), "cuda", batch)
    a, bias = a * (1 + 2**-9), normal(133, device="cuda").float()
    with only_route("dequantizing"):
        result = gemm(a, as_argument(b), bias=bias, alpha=0.3, out_dtype=torch.float32)
    check_within(5e-5, result, product(a, b, bias, 0.3))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("sides", ["", "ab"])
@pytest.mark.parametrize("pair", MIXED_WIDTHS, ids=label)
def test_mixed_widths_the_way_blackwell_takes_them(pair, sides, batch):
    a, b = with_rows_scaled(sides, *exact_operands(37, 133, 210, pair, "cuda", batch))
    with only_route("dequantizing"):
        check(a, b, **per_column(133, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 8, 9, 17, 32])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("portable", [False, True], ids=["own", "portable"])
def test_few_bfloat16_rows_in_one_launch(portable, format, m):
    for n, k, batch in ((136, 416, (3,)), (1029, 2090, ()), (17000, 3000, ())):
        a, b = exact_operands(m, n, k, (torch.bfloat16, format), "cuda", batch)
        with only_route("narrow in place" + ", mma.sync" * (portable or capabilities().backend != "sm90")):
            check(a, b, **per_column(n, "cuda"))


def check_the_portable_kernel(pair, m, n, k, device):
    a, b = exact_operands(m, n, k, pair, device)
    with only_route("narrow, mma.sync"):
        check_result(gemm(as_argument(a), as_argument(b)), product(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 9, 33, 128])
@pytest.mark.parametrize("pair", FEW_PAIRS, ids=label)
def test_blackwells_kernel_for_few_rows_runs_on_any_gpu(pair, m):
    """The interpreter runs the same PTX on the smaller of these, and must give the same bits."""
    for n, k in ((136, 416), (1029, 2090)):
        check_the_portable_kernel(pair, m, n, k, "cuda")
