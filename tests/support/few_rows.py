"""Checks of the GEMV kernel, of float16 and of `precision="invariant"`, for a GPU and for the interpreter."""

import itertools

import torch

from gemm_amax import gemm, grouped_gemm
from tests.support import quantized
from tests.support.calls import only_route
from tests.support.quantized import as_argument, check_result, exact_operands, normal, product


def check_gemv(device, pair, tile, slices, m, n, k, batch=(), dtype=torch.bfloat16):
    """Results are compared on the CPU, so that a sanitizer sees little but the kernel."""
    a, b = exact_operands(m, n, k, pair, "cpu", batch)
    b = quantized.with_global_scales(b, (*batch, n, 1))
    if pair[0] == "nvfp4":
        a = quantized.with_global_scales(a, (*batch, m, 1), seed=1)
    bias, alpha = normal(n, seed=1).bfloat16(), normal(n, seed=2)
    operands = (as_argument(each, device) for each in (a, b))
    with only_route("gemv", tile, slices):
        c, amax = gemm(*operands, bias=bias.to(device), alpha=alpha.to(device), out_dtype=dtype)
    check_result((c.cpu(), amax.cpu()), product(a, b, bias, alpha), dtype)


def with_outliers(shape, format):
    """Each row but the first few has a scale of its own, from byte 20 to 215, and one block 2^5 larger.

    The first has blocks of zeros under byte 0, the second a NaN scale, and the third blocks 2^60 apart.
    """
    plain = quantized.exact_operand(shape, format, "cpu", seed=1)
    rows = plain.scales.flatten(0, -2)
    rows += (torch.arange(len(rows)) * 7 % 192 - 103).to(torch.uint8)[:, None]
    rows[:, 1] += 5
    rows[0], rows[0, ::2], rows[1, -1], rows[2], rows[2, 0] = 110, 0, 255, 60, 120
    plain.codes.flatten(0, -2)[0].unflatten(0, (-1, 32))[::2] = 0
    return plain


def assert_each_column_close(c, expected):
    """Whatever its size. Sums are exact but for the third row's, whose small blocks may be lost."""
    c = c.cpu().double()
    assert torch.equal(c.isnan(), expected.isnan())
    errors = (c - expected).nan_to_num().norm(dim=-2)
    assert (errors <= 2.0**-22 * expected.nan_to_num().norm(dim=-2)).all()


def check_grouped_outliers(device, format, ends, n, k):
    a = quantized.exact_operand((ends[-1], k), torch.float16, "cpu")
    b, offs = with_outliers((len(ends), n, k), format), torch.tensor(ends, dtype=torch.int32, device=device)
    c, _ = grouped_gemm(a.to(device), b.tensor(device), offs, out_dtype=torch.float32)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        assert_each_column_close(c[start:end], product(a[start:end], b)[expert])


def check_outliers(device, format, m, n, k):
    a, b = quantized.exact_operand((m, k), torch.float16, "cpu"), with_outliers((n, k), format)
    c, _ = gemm(a.to(device), b.tensor(device), out_dtype=torch.float32)
    assert_each_column_close(c, product(a, b))
