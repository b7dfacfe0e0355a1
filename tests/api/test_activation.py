"""What follows `gemm`'s sums: an activation or a gate, and a block-scaled output."""

import pickle

import pytest
import torch

from gemm_amax import Gated, gemm, quantize
from tests.support import oracle, quantized
from tests.support.activations import ACTIVATIONS, GPT_OSS, activated
from tests.support.quantized import (
    ALL_FORMATS,
    as_argument,
    assert_same_bits,
    check_within,
    exact_operands,
    label,
    normal,
    product,
)

# A few roundings of float32, in the terms and in the function.
BOUND = 1e-6


def case(device, pair=(torch.bfloat16, "nvfp4"), m=37, n=132, batch=()):
    a, b = exact_operands(m, n, 160, pair, device, batch)
    terms = {"bias": normal(n, seed=1, device=device), "alpha": 3.0}
    return (as_argument(a), b.tensor()), terms, product(a, b, **terms)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation(activation, device):
    operands, terms, linear = case(device)
    assert linear.max() > 7 > -7 > linear.min()
    result = gemm(*operands, **terms, activation=activation, out_dtype=torch.float32)
    check_within(BOUND, result, activated(linear, activation))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=label)
@pytest.mark.parametrize("pair", [("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")], ids=label)
def test_c_is_rounded_once_after_amax(pair, dtype, device):
    operands, terms, _ = case(device, pair, batch=(2,))
    terms |= {"alpha": 100.0, "activation": "relu2"}
    wide, amax = gemm(*operands, **terms, out_dtype=torch.float32)
    assert amax > 448
    quantized.check_result(gemm(*operands, **terms, out_dtype=dtype), wide.double(), dtype)


def test_out_has_the_columns_that_a_gate_leaves(device):
    operands, terms, linear = case(device)
    out = torch.full((66, 37), torch.nan, device=device).T
    c, amax = gemm(*operands, **terms, activation=GPT_OSS, out=out)
    assert c is out
    check_within(BOUND, (c, amax), activated(linear, GPT_OSS))


@pytest.mark.parametrize("activation", [None, Gated()], ids=str)
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_block_scaled_output_is_the_float32_one_quantized(format, activation, device):
    operands, terms, _ = case(device)
    wide, amax = gemm(*operands, **terms, activation=activation, out_dtype=torch.float32)
    bound = amax / 2  # so that NVFP4 saturates
    c, true_amax = gemm(*operands, **terms, activation=activation, out_format=format, out_amax=bound)
    quantized.quantize(wide, format, amax=bound.item()).check(c)
    assert (c.dtype, true_amax.item()) == (torch.bfloat16, oracle.amax(wide))
    down = quantize(normal(8, wide.shape[-1], device=device), format)
    assert_same_bits(gemm(c, down), gemm(quantize(wide, format, amax=bound), down))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_nan_stays_in_its_row_and_reaches_amax(activation, device):
    (a, b), terms, _ = case(device)
    a[3, 5] = torch.nan
    c, amax = gemm(a, b, **terms, activation=activation)
    assert c.isnan().all(1).tolist() == c.isnan().any(1).tolist() == [row == 3 for row in range(37)]
    assert amax.isnan()


def test_no_rows(device):
    (a, b), _, _ = case(device)
    c, amax = gemm(a[:0], b, activation=Gated(), out_format="mxfp8")
    assert (c.shape, amax.item()) == ((0, 66), 0)


def test_compiled_with_dynamic_sizes(device):
    def mlp(x, up, down, bound):
        h, amax = gemm(x, up, activation=GPT_OSS, out_format="nvfp4", out_amax=bound)
        return gemm(h, down, activation=Gated("gelu", limit=3.0))[0], amax

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    down = quantize(normal(8, 66, device=device), "nvfp4")
    for m in (5, 9, 130):
        operands, _, _ = case(device, m=m)
        assert_same_bits(compiled(*operands, down, 20.0 + m), mlp(*operands, down, 20.0 + m))
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swish"}, "activation: expected None, 'relu'"),
        ({"activation": Gated}, "activation: expected None"),
        ({"activation": Gated()}, "activation: .* even N.* 7"),
        ({"out_format": "fp4"}, "out_format: expected one of"),
        ({"out_format": "nvfp4"}, "out_amax: expected a bound"),
        ({"out_format": "nvfp4", "out_amax": torch.ones(2)}, "out_amax: expected a number"),
        ({"out_amax": 1.0}, "out_amax: expected None without"),
        ({"out_format": "mxfp8", "out": torch.ones(3, 7)}, "out: expected None with"),
        ({"out_format": "mxfp8", "out_dtype": torch.float8_e4m3fn}, "out_dtype: expected with an out_format"),
        ({"activation": "relu", "out": torch.ones(3, 8)}, r"out: expected shape \(3, 7\)"),
        ({"activation": "relu", "out_dtype": torch.int8}, "out_dtype: expected"),
        ({"activation": "relu", "precision": "quick"}, "precision: expected"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        gemm(normal(3, 32).bfloat16(), quantize(normal(7, 32), "mxfp8"), **options)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"function": "tanh"}, "function"),
        ({"alpha": float("nan")}, "alpha"),
        ({"alpha": "1"}, "alpha"),
        ({"function": "gelu", "alpha": 2}, "alpha"),
        ({"limit": 0}, "limit"),
        ({"limit": float("nan")}, "limit"),
        ({"up_offset": float("inf")}, "up_offset"),
    ],
)
def test_bad_gates(fields, name):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        Gated(**fields)


def test_a_gate_is_a_value():
    assert {pickle.loads(pickle.dumps(GPT_OSS)), GPT_OSS} == {GPT_OSS}
