"""`gemm` on awkward numbers: every code, special values, the two error bounds and repeatability."""

import itertools
import math

import pytest
import torch

from gemm_amax import BlockScaledTensor, gemm, quantize
from tests.support import oracle
from tests.support.calls import LARGE_KERNELS, preferring
from tests.support.cases import BOUND, FORMATS, MAIN_FORMATS, UNPACKED_OUTPUTS, assert_identical
from tests.support.oracle import E8M0
from tests.support.quantized import (
    ALL_FORMATS,
    FAST_BOUND,
    FAST_PAIRS,
    FLOATS,
    Plain,
    as_argument,
    assert_same_bits,
    check_result,
    check_within,
    exact_operand,
    exact_operands,
    label,
    normal,
    product,
)

pytestmark = pytest.mark.every_route

BOUNDS = {"exact": BOUND, "fast": FAST_BOUND}
FLOAT16_LIMIT = 2.0**112  # on the sums of a float16 `a` and MXFP8, as numerics.md has it
SIXTEEN_BITS = (torch.bfloat16, torch.float16)

a_kinds = pytest.mark.parametrize("a_kind", ["scaled", *SIXTEEN_BITS], ids=label)
fast_formats = pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])


@pytest.fixture(params=LARGE_KERNELS)
def large_kernel(request):
    with preferring(request.param):
        yield


def pair_of(a_kind, format):
    return format if a_kind == "scaled" else a_kind, format


def run(a, b, **options):
    return gemm(as_argument(a), as_argument(b), **{"out_dtype": torch.float32} | options)


def with_unit_scales(values, kind):
    if kind in FLOATS:
        return values.to(kind)
    format = FORMATS[kind]
    ones = torch.ones(len(values), math.ceil(values.shape[1] / format.block), device=values.device)
    return Plain(kind, oracle.encode(values, format.a), oracle.encode(ones, format.scale))


def every_code_and_scale(kind, device, limit=2.0**128):
    """Row s holds every finite code under scale byte s, or zero outside bfloat16's range or past `limit`."""
    format = FORMATS[kind]
    rows, k = 256 if format.scale == E8M0 else 128, 256
    scales = torch.arange(rows, device=device).to(torch.uint8)[:, None].repeat(1, k // format.block)
    shifted = torch.arange(rows, device=device)[:, None] + torch.arange(k, device=device)
    weight = Plain(kind, (shifted % len(oracle.VALUES[format.a])).to(torch.uint8), scales)
    sizes = weight.values().abs()
    too_far = ((sizes < 2.0**-126) & (sizes > 0)) | (sizes >= limit)
    weight.codes[too_far | ~oracle.decode(weight.codes, format.a).isfinite()] = 0
    return weight


@pytest.mark.parametrize("format", ALL_FORMATS)
@a_kinds
@pytest.mark.parametrize("m", [16, 256])
def test_every_code_and_scale_of_the_weight(format, a_kind, m, device):
    is_limited = a_kind == torch.float16 and format.startswith("mxfp8")
    weight = every_code_and_scale(format, device, FLOAT16_LIMIT if is_limited else 2.0**128)
    for rows in torch.eye(256, device=device).split(m):
        a = with_unit_scales(rows, pair_of(a_kind, format)[0])
        # The last scale byte is NaN, which would mask every other row's part in amax.
        for b in (weight, weight.rows(-1)):
            check_result(run(a, b), product(a, b), torch.float32)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2"])
def test_past_float16s_limit_a_sum_is_right_or_infinite(format, device):
    a, b = torch.eye(256, device=device).half(), every_code_and_scale(format, device).rows(-1)
    c, expected = run(a, b)[0].double(), product(a, b)
    overflowed = c.isinf() & (c.sign() == expected.sign()) & (expected.abs() >= FLOAT16_LIMIT)
    assert ((c == expected) | overflowed).all()


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_code_and_scale_of_a(format, device):
    whole, b = every_code_and_scale(format, device), with_unit_scales(torch.eye(256, device=device), format)
    for codes, scales in zip(whole.codes.split(32), whole.scales.split(32), strict=True):
        a = Plain(format, codes, scales)
        check_result(run(a, b), product(a, b), torch.float32)


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=label)
@pytest.mark.parametrize("m", [16, 1100])
def test_every_bit_of_a_plain_a_counts(format, dtype, m, device):
    """The weight is diagonal, so each result is one product. Its scales go beyond float16's range."""
    k = 128
    sizes = torch.logspace(-24, 13, k, base=2, device=device)
    a = (normal(m, k, device=device).clamp(-4, 4) * sizes).to(dtype)
    b = exact_operand((k, k), format, device)
    b.codes *= torch.eye(k, dtype=torch.uint8, device=device)
    low, high = (127 - 50, 127 + 50) if FORMATS[format].scale == E8M0 else (1, 127)
    b.scales[:] = (low + torch.arange(k, device=device) * 37 % (high - low))[:, None]
    check_result(run(a, b), product(a, b), torch.float32)


def plant_nan(operand, row, where):
    if not isinstance(operand, Plain):
        operand[row, -3] = math.nan
    elif where == "scale":
        operand.scales[row, -1] = 0x7F if operand.format == "nvfp4" else 0xFF
    else:
        operand.codes[row, -3] = 0xFF if row else 0x7F


NAN_PLACES = [*((format, "scale") for format in ALL_FORMATS), ("mxfp8", "element"), ("mxfp8_e5m2", "element")]


@pytest.mark.parametrize(("format", "where"), NAN_PLACES)
@a_kinds
@pytest.mark.parametrize("m", [9, 1100])
@pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])
def test_a_nan_reaches_its_row_or_column_and_amax(format, where, a_kind, m, side, device):
    operands = exact_operands(m, 24, 2080 if device == "cuda" else 64, pair_of(a_kind, format), device)
    for row in (0, -1):
        plant_nan(operands[side], row, where)
    c, amax = run(*operands, alpha=1000.0)
    check_result((c, amax), product(*operands, alpha=1000.0), torch.float32)
    assert amax.isnan()
    assert c.isnan().all(dim=1 - side).sum() == 2


@a_kinds
@pytest.mark.parametrize("m", [9, 1100])
@pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])
@pytest.mark.parametrize("other", [-1.5, 0.0])
def test_infinity_follows_ieee(a_kind, m, side, other, device):
    values = [torch.ones(rows, 544, device=device) for rows in (m, 21)]
    values[side][-1, 300], values[1 - side][:, 300] = math.inf, other
    a, b = map(with_unit_scales, values, pair_of(a_kind, "mxfp8_e5m2"))
    if a_kind == torch.float16:  # Outside its window of scales, an infinity may become NaN.
        c, expected = run(a, b)[0].double(), product(a, b)
        assert ((c == expected) | (c.isnan() & ~expected.isfinite())).all()
        b.scales -= 20
    c, amax = run(a, b)
    check_result((c, amax), product(a, b), torch.float32)
    assert amax.isinf() if other else amax.isnan()


@pytest.mark.parametrize("m", [9, 1100])
@pytest.mark.parametrize("name", ["bias", "alpha"])
@pytest.mark.parametrize("special", [math.nan, -math.inf])
def test_special_values_in_the_epilogue(m, name, special, device):
    a, b = (with_unit_scales(torch.ones(rows, 64, device=device), "mxfp4") for rows in (m, 21))
    vector = normal(21, device=device)
    vector[-1] = special
    check_result(run(a, b, **{name: vector}), product(a, b, **{name: vector}), torch.float32)


def data_set(name, m, n, k, device):
    x, w = normal(m, k, seed=1, device=device), normal(n, k, seed=2, device=device)
    if name == "outlier_columns":
        x[:, ::512] *= 1000
    elif name == "uneven_blocks":
        for seed, matrix in enumerate((x, w), 3):
            sizes = normal(len(matrix), math.ceil(k / 32), seed=seed, device=device).mul(3).exp2()
            matrix *= sizes.repeat_interleave(32, dim=1)[:, :k]
    elif name == "uniform":
        x, w = torch.special.ndtr(x), torch.special.ndtr(w)
    elif name == "softmax":
        x, w = x.softmax(1), w + 1
    return x, w


BOTH_SIGNS, ONE_SIGNED = ["normal", "outlier_columns", "uneven_blocks"], ["uniform", "softmax"]


@pytest.mark.parametrize("format", ALL_FORMATS)
@a_kinds
@pytest.mark.parametrize("data", BOTH_SIGNS + ONE_SIGNED)
def test_exact_bound(format, a_kind, data, device):
    sizes = (
        [(1, 1024, 16384), (100, 520, 16384), (1100, 1032, 16384)] if device == "cuda" else [(5, 8, 16384)]
    )
    for m, n, k in sizes:
        x, w = data_set(data, m, n, k, device)
        a = quantize(x, format) if a_kind == "scaled" else x.clamp(-6e4, 6e4).to(a_kind)
        b = quantize(w, format)
        check_within(BOUND, gemm(a, b, out_dtype=torch.float32), product(a, b))


@pytest.mark.parametrize("pair", FAST_PAIRS, ids=label)
@pytest.mark.parametrize("data", BOTH_SIGNS)
def test_fast_bound(pair, data, device):
    sizes = (
        [(4096, 4096, 4096), (1024, 1024, 16384), (1100, 2100, 550)] if device == "cuda" else [(9, 8, 4096)]
    )
    for m, n, k in sizes:
        a, b = map(quantize, data_set(data, m, n, k, device), pair)
        check_within(FAST_BOUND, gemm(a, b, out_dtype=torch.float32, precision="fast"), product(a, b))


@pytest.mark.parametrize("pair", FAST_PAIRS, ids=label)
@pytest.mark.parametrize("data", ONE_SIGNED)
def test_fast_bound_where_errors_do_not_cancel(pair, data, device):
    """The tensor cores cut sums off towards zero. One element of C, such as the largest, may lose more."""
    for m, n, k in [(1024, 1024, 16384), (1100, 2100, 550)] if device == "cuda" else [(9, 8, 4096)]:
        a, b = map(quantize, data_set(data, m, n, k, device), pair)
        (c, amax), expected = gemm(a, b, out_dtype=torch.float32, precision="fast"), product(a, b)
        assert (c - expected).norm() <= FAST_BOUND * expected.norm()
        assert amax == c.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["normal", *ONE_SIGNED])
@pytest.mark.parametrize(("kernel", "precision"), list(itertools.product(LARGE_KERNELS, BOUNDS)))
def test_sums_are_as_accurate_as_those_of_cublas(data, kernel, precision):
    """With unit scales it can multiply the very same elements. C is so large that it does not split K."""
    matrices = data_set(data, 4096, 4096, 16384, "cuda")
    x, w = ((matrix * 448 / matrix.abs().max()).to(torch.float8_e4m3fn) for matrix in matrices)
    unit, one = torch.full((4096, 512), 127, dtype=torch.uint8, device="cuda"), torch.ones((), device="cuda")
    with preferring(kernel):
        ours, _ = gemm(
            *(BlockScaledTensor.from_plain(each, unit, "mxfp8") for each in (x, w)),
            out_dtype=torch.float32,
            precision=precision,
        )
    if precision == "fast":
        theirs = torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32, use_fast_accum=False)
    else:
        theirs = torch.mm(x.bfloat16(), w.bfloat16().T, out_dtype=torch.float32)
    expected = x.double() @ w.double().T
    assert (ours - expected).norm() <= 1.05 * (theirs - expected).norm()


@pytest.mark.parametrize("format", ALL_FORMATS)
@a_kinds
def test_fast_is_accepted_everywhere(format, a_kind, device):
    for m, n, k in [(1, 40, 96), (70, 133, 200), *([(1100, 1030, 544)] if device == "cuda" else [])]:
        a, b = exact_operands(m, n, k, pair_of(a_kind, format), device)
        check_within(FAST_BOUND, run(a, b, precision="fast"), product(a, b))


@pytest.mark.gpu
@fast_formats
@pytest.mark.parametrize("out_dtype", UNPACKED_OUTPUTS, ids=label)
@pytest.mark.parametrize(("batch", "n", "k"), [((), 1296, 1024), ((2,), 1029, 646)], ids=label)
def test_fast_epilogue(format, out_dtype, batch, n, k, large_kernel):
    a, b = exact_operands(1100, n, k, (format, format), "cuda", batch)
    epilogue = {"bias": normal(n, seed=1, device="cuda"), "alpha": normal(n, seed=2, device="cuda")}
    result = run(a, b, out_dtype=out_dtype, precision="fast", **epilogue)
    check_within(FAST_BOUND, result, product(a, b, **epilogue), out_dtype)


@pytest.mark.gpu
@fast_formats
def test_fast_with_rows_of_very_different_sizes(format, large_kernel):
    x, w = data_set("normal", 1100, 1030, 1024, "cuda")
    x_sizes, w_sizes = (torch.linspace(-40, 40, len(t), device="cuda").round().exp2() for t in (x, w))
    x[5], w[7], x[9, :512] = 0, 0, 0
    a, b = quantize(x * x_sizes[:, None], format), quantize(w * w_sizes[:, None], format)
    c, _ = gemm(a, b, out_dtype=torch.float32, precision="fast")
    sizes = x_sizes.double()[:, None] * w_sizes.double()
    actual, expected = c / sizes, product(a, b) / sizes
    for dim in (0, 1):
        assert ((actual - expected).norm(dim=dim) <= FAST_BOUND * expected.norm(dim=dim)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "where"), [("mxfp8", "element"), ("mxfp8", "scale"), ("mxfp4", "scale")])
@pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])
def test_fast_keeps_nans(format, where, side, large_kernel):
    operands = exact_operands(1100, 1030, 1056, (format, format), "cuda")
    for row in (0, -1):
        plant_nan(operands[side], row, where)
    if where == "element":
        # Far below the rest of its row, where folding the scale in flushes a finite element to zero.
        operands[side].scales[0, -1] = 60
    (c, amax), expected = run(*operands, precision="fast"), product(*operands)
    assert amax.isnan()
    assert_identical(c.isnan(), expected.isnan())
    assert (c - expected).nan_to_num().norm() <= FAST_BOUND * expected.nan_to_num().norm()


def repeatable_call(format, a_kind, m, precision):
    x, w = data_set("uneven_blocks", m, 1032, 8192, "cuda")
    a = quantize(x, format) if a_kind == "scaled" else x.clamp(-6e4, 6e4).to(a_kind)
    b = quantize(w, format)
    return lambda: gemm(a, b, out_dtype=torch.float32, precision=precision), product(a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("format", MAIN_FORMATS)
@a_kinds
@pytest.mark.parametrize(("m", "precision"), [(1, "exact"), (40, "exact"), (1100, "exact"), (1100, "fast")])
def test_the_same_bits_on_every_run(format, a_kind, m, precision):
    call, reference = repeatable_call(format, a_kind, m, precision)
    (first, first_amax), *others = (call() for _ in range(20))
    check_within(BOUNDS[precision], (first, first_amax), reference)
    assert all(torch.equal(c, first) and torch.equal(amax, first_amax) for c, amax in others)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "precision"), [(16, "exact"), (1100, "exact"), (1100, "fast")])
def test_two_streams_at_once_share_no_scratch_memory(m, precision):
    calls = [repeatable_call(format, "scaled", m, precision)[0] for format in ("mxfp8", "mxfp4")]
    expected = [call() for call in calls]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
    results = []
    for _ in range(5):
        for call, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(call())
    torch.cuda.synchronize()
    assert_same_bits(tuple(results), tuple(expected * 5))
