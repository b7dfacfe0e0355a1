"""`quantize(per_row=True)` gives each row the bytes that it would get alone."""

import math

import pytest
import torch

from gemm_amax import quantize
from tests.api.test_quantize import VIEWS
from tests.support import quantized
from tests.support.cases import assert_identical, bits
from tests.support.quantized import FLOATS, MX_FORMATS, assert_same_bits, label, normal, varied


def check(x, amax=None):
    q, expected = quantize(x, "nvfp4", amax=amax, per_row=True), quantized.quantize_rows(x, "nvfp4", amax)
    assert q.global_scale.shape == (*x.shape[:-1], 1)
    expected.check(q)
    assert_identical(q.dequantize().double().cpu(), expected.dequantize())


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("shape", [(77,), (1, 32), (5, 1), (132, 288), (131, 33), (2, 3, 4, 70)], ids=label)
def test_any_shape(shape, dtype, device):
    x = varied(*shape, dtype=dtype).to(device)
    check(x)
    if x.dim() > 1:
        check(x.mT.contiguous().mT)


@pytest.mark.parametrize("view", VIEWS)
def test_any_view(view, device):
    check(VIEWS[view](varied(2, 136, 160).to(device)))


@pytest.mark.parametrize("shape", [(0,), (0, 64), (5, 0), (2, 0, 33)], ids=label)
def test_empty(shape, device):
    q = quantize(torch.empty(shape, device=device), "nvfp4", per_row=True)
    assert q.dequantize().shape == shape
    assert_same_bits(q.global_scale, torch.full((*shape[:-1], 1), quantized.SMALLEST_GLOBAL_SCALE))


def test_rows_of_every_size(device):
    sizes = torch.tensor([0, 1e-44, 1e-38, 1e-33, 1e-20, 1, 1e20, 3e38], dtype=torch.float64)
    x = varied(8, 128, dtype=torch.float64)
    check((x / x.abs().amax(1, keepdim=True) * sizes[:, None]).float().to(device))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("special", [math.nan, math.inf, 1e6])
def test_a_special_value_stays_in_its_row(special, transposed, device):
    x = varied(8, 160).to(device)
    x = x.T.contiguous().T if transposed else x
    before, others = quantize(x, "nvfp4", per_row=True), torch.arange(8, device=device) != 2
    x[2, 17] = special
    after, alone = quantize(x, "nvfp4", per_row=True), quantize(x[2].cpu(), "nvfp4")
    for part in ("data", "scales", "global_scale"):
        assert_same_bits(*(bits(getattr(q, part))[others] for q in (after, before)))
    assert_same_bits((bits(after.data)[2], bits(after.scales)[2]), (bits(alone.data), bits(alone.scales)))
    assert_identical(after.dequantize()[2].cpu(), alone.dequantize())


def test_it_takes_an_amax_for_each_row(device):
    x, amax = varied(2, 20, 96).to(device), normal(20, 2, device=device).mul(4).exp2().T
    for given in (amax, amax[..., None], amax.bfloat16(), amax[:1, :1].expand(2, 20)):
        check(x, given)
    check(x[0, 0], amax[0, 0])


@pytest.mark.parametrize("format", MX_FORMATS)
def test_it_changes_nothing_for_a_format_with_no_global_scale(format, device):
    x = varied(8, 64).to(device)
    for amax in (None, torch.ones(8, device=device)):
        quantized.quantize(x, format).check(quantize(x, format, amax=amax, per_row=True))


@pytest.mark.parametrize("amax", [1.0, (), (1,), (4,), (2, 1, 1), (4, 2), (8,), (2, 4, 32)], ids=str)
def test_an_amax_of_another_shape_is_refused(amax, device):
    x = torch.ones(2, 4, 32, device=device)
    amax = torch.ones(amax, device=device) if isinstance(amax, tuple) else amax
    with pytest.raises(ValueError, match=r"^amax: .*\(2, 4\) or \(2, 4, 1\)"):
        quantize(x, "nvfp4", amax=amax, per_row=True)


def test_per_row_is_true_or_false():
    with pytest.raises(ValueError, match=r"^per_row: .*'yes'"):
        quantize(torch.ones(4, 32), "nvfp4", per_row="yes")


def test_the_op_checks_amax(device):
    x, op = varied(4, 32).to(device), torch.ops.gemm_amax.quantize
    with pytest.raises(ValueError, match=r"^amax: .*each row"):
        op(x, "nvfp4", "UP", torch.ones((), device=device), True)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1100, 2080), (4, 70001), (70004, 24)], ids=label)
def test_many_tiles_give_the_bits_of_the_cpu(shape):
    x = varied(*shape)
    expected = quantize(x, "nvfp4", per_row=True)
    for view in (x.cuda(), x.cuda().T.contiguous().T):
        q = quantize(view, "nvfp4", per_row=True)
        assert_same_bits((q, q.dequantize()), (expected, expected.dequantize()))
