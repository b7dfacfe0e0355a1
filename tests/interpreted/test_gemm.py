"""`quantize`, `dequantize` and `gemm`, as they are compiled for Blackwell."""

import math

import pytest
import torch

from gemm_amax import gemm, quantize
from tests.support import quantized
from tests.support.cases import assert_identical
from tests.support.quantized import (
    as_argument,
    check_result,
    exact_operand,
    exact_operands,
    label,
    normal,
    product,
    with_global_scales,
)

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]

FORMATS = ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"]


@pytest.mark.parametrize(
    ("m", "n", "k", "format", "tile"),
    [
        (70, 700, 96, "nvfp4", (128, 128)),
        (200, 333, 128, "mxfp4", (256, 128)),
        (520, 517, 80, "nvfp4", (256, 256)),
        pytest.param(512, 300, 50, "mxfp8", (256, 256), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_bias_alpha_for_each_column_and_global_scales(blackwell, m, n, k, format, tile, bias_dtype):
    blackwell.sm_count = 2  # so that a CTA's table of terms is rewritten for several tiles
    a, b = exact_operands(m, n, k, (format, format), "cpu")
    terms = {"bias": normal(n, seed=1).to(bias_dtype), "alpha": normal(n, seed=2).float()}
    check_result(gemm(as_argument(a), as_argument(b), **terms), product(a, b, **terms))
    assert (blackwell.configs[-1].tile_m, blackwell.configs[-1].tile_n) == tile


@pytest.mark.parametrize("alpha", [None, -0.3, torch.tensor(1.7)], ids=str)
def test_one_alpha_in_a_batch(blackwell, alpha):
    a, b = exact_operands(40, 72, 64, ("nvfp4", "nvfp4"), "cpu", batch=(3,))
    check_result(gemm(as_argument(a), as_argument(b), alpha=alpha), product(a, b, alpha=alpha))
    assert len(blackwell.traces) == 1


@pytest.mark.parametrize(
    ("batch", "m", "n", "format", "tile"),
    [
        ((), 70, 300, "nvfp4", (128, 128)),
        ((3,), 41, 133, "mxfp8", (128, 128)),
        ((2,), 300, 133, "mxfp4", (256, 128)),
        ((2,), 520, 261, "nvfp4", (256, 256)),
    ],
    ids=label,
)
def test_a_global_scale_for_each_row_of_both(blackwell, batch, m, n, format, tile):
    blackwell.sm_count = 2
    a, b = exact_operands(m, n, 64, (format, format), "cpu", batch)
    a, b = with_global_scales(a, (*batch, m, 1)), with_global_scales(b, (*batch, n, 1), seed=1)
    terms = {"bias": normal(n, seed=1), "alpha": normal(n, seed=2)}
    check_result(gemm(a.tensor(), b.tensor(), **terms), product(a, b, **terms))
    assert (blackwell.configs[-1].tile_m, blackwell.configs[-1].tile_n) == tile


@pytest.mark.parametrize(
    "shapes", [((3, 1, 1), (3, 1, 1)), ((3, 40, 1), ()), ((), (72, 1))], ids=["matrices", "a", "b"]
)
def test_global_scales_that_broadcast(blackwell, shapes):
    operands = exact_operands(40, 72, 64, ("nvfp4", "nvfp4"), "cpu", batch=(3,))
    a, b = map(with_global_scales, operands, shapes, (0, 1))
    check_result(gemm(a.tensor(), b.tensor(), out_dtype=torch.float32), product(a, b), torch.float32)
    assert len(blackwell.traces) == 1


def test_the_bias_of_padding_does_not_reach_amax(blackwell):
    a, b = exact_operands(3, 5, 32, ("nvfp4", "nvfp4"), "cpu")
    bias = -product(a, b)[0].float()
    check_result(gemm(as_argument(a.rows(1)), as_argument(b), bias=bias), product(a.rows(1), b, bias=bias))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_quantize_and_dequantize(blackwell, format, transposed):
    x = quantized.varied(132, 168)
    if format != "nvfp4":
        x[1, 3], x[2, 40], x[3] = math.nan, -math.inf, 0
    expected = quantized.quantize(x, format)
    q = quantize(x.T.contiguous().T if transposed else x, format)
    expected.check(q)
    assert_identical(q.dequantize().double(), expected.dequantize())
    assert [config.name.split("_")[0] for config in blackwell.configs] == ["quantize", "dequantize"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_quantize_and_dequantize_each_row_by_itself(blackwell, dtype, transposed):
    x = quantized.varied(2, 68, 168, dtype=dtype) if transposed else quantized.varied(131, 168, dtype=dtype)
    x[..., 1, 3], x[..., 3, :] = 1e6, 0
    expected = quantized.quantize_rows(x, "nvfp4")
    q = quantize(x.mT.contiguous().mT if transposed else x, "nvfp4", per_row=True)
    expected.check(q)
    assert_identical(q.dequantize().double(), expected.dequantize())
    assert (blackwell.configs[0].per_row, blackwell.configs[0].transposed) == (True, transposed)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_dequantize_under_a_global_scale_for_each_matrix(blackwell, format):
    plain = with_global_scales(exact_operand((3, 13, 288), format, "cpu"), (3, 1, 1))
    assert_identical(plain.tensor().dequantize().double(), plain.dequantize())
    assert len(blackwell.traces) == 1
