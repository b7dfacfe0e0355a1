"""The same bits as torchao's eager quantizers on the CPU, and the few places where they differ on purpose."""

import pytest
import torch
from torchao.prototype.mx_formats import nvfp4_tensor, utils
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from gemm_amax import from_blocked, quantize, to_blocked
from tests.support.cases import FORMATS, assert_identical, bits
from tests.support.oracle import E4M3, E8M0
from tests.support.quantized import FLOATS, MX_FORMATS, assert_same_bits, every_finite, label, largest, varied

formats = pytest.mark.parametrize("format", MX_FORMATS)
roundings = pytest.mark.parametrize("rounding", ["rceil", "floor"])
dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=label)


def both(x, format, rounding, device):
    """Our scale and element bytes, then torchao's, which takes float16 only once it is widened."""
    q = quantize(x.to(device), format, rounding=rounding)
    source = x.float() if x.dtype == torch.float16 else x
    theirs = to_mx(source, FORMATS[format].a, 32, ScaleCalculationMode[rounding.upper()])
    return [bits(part).cpu() for part in (q.scales, q.data, *theirs)]


@formats
@roundings
@dtypes
def test_mx(format, rounding, dtype, device):
    scales, data, their_scales, their_data = both(varied(2, 130, 256, dtype=dtype), format, rounding, device)
    assert_identical(scales, their_scales)
    assert_identical(data, their_data)


@formats
@roundings
def test_mx_on_every_finite_bfloat16(format, rounding, device):
    x = every_finite(torch.bfloat16).view(-1, 4).repeat(1, 8)
    scales, data, their_scales, their_data = both(x, format, rounding, device)
    assert_identical(scales, their_scales)
    usual = scales.flatten() != 0
    assert_identical(data[usual], their_data[usual])


@dtypes
@pytest.mark.parametrize("amax", [None, 0.9, 77.0])
@pytest.mark.parametrize("data", ["varied", "every_value"])
def test_nvfp4(dtype, amax, data, device):
    every_value = every_finite(torch.float16 if dtype == torch.float16 else torch.bfloat16).view(-1, 64)
    x = varied(260, 256, dtype=dtype) if data == "varied" else every_value.to(dtype)
    global_scale = nvfp4_tensor.per_tensor_amax_to_scale(
        x.abs().max() if amax is None else torch.tensor(amax)
    )
    scales, elements = nvfp4_tensor.nvfp4_quantize(x.float(), 16, global_scale)
    q = quantize(x.to(device), "nvfp4", amax=amax)
    assert_same_bits((q.global_scale, q.scales, bits(q.data)), (global_scale, scales, elements))


@formats
@roundings
def test_a_block_with_scale_byte_0_keeps_its_values(format, rounding, device):
    """torchao divides such a block by 1 or by 2^-126, though the byte means 2^-127."""
    x = torch.full((1, 32), 2.0**-126, device=device)
    q = quantize(x, format, rounding=rounding)
    assert bits(q.scales).item() == 0
    assert torch.equal(q.dequantize(), x)


@formats
def test_a_quotient_just_above_a_power_of_two_is_rounded_up(format, device):
    """A float32 logarithm, which torchao takes, cannot tell it from the power itself."""
    x = torch.full((1, 32), largest(format) * 2.0**40 * (1 + 2.0**-22), device=device)
    assert bits(quantize(x, format).scales).item() == 127 + 41


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (129, 5), (40, 3), (300, 29), (512, 16)], ids=label)
@pytest.mark.parametrize("dtype", [torch.uint8, E8M0, E4M3], ids=label)
def test_blocked_layout(shape, dtype, device):
    plain = torch.randint(1, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    theirs = utils.to_blocked(plain)
    assert_same_bits(to_blocked(plain.to(device).view(dtype)), theirs.view(dtype))
    assert_same_bits(from_blocked(theirs.to(device).view(dtype), *shape), plain.view(dtype))
