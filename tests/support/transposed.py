"""dY·W from a stored weight: operands whose sums are exact, and a check against float64."""

import itertools

import torch

from tests.support import fp8_block, oracle, quantized
from tests.support.quantized import exact_operand, with_global_scales

FORMATS = (*quantized.ALL_FORMATS, fp8_block.FORMAT)
HALF_A_BIT = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-24}


def grouped_kernels(format):
    """The names and tiles of those that run on Hopper."""
    tiles = {"narrow": (64,) if format == fp8_block.FORMAT else (32, 64), "wide": (288,)}
    tiles |= {"narrow, mma.sync": (32,), "stacked": (128,)}
    return [(f"grouped {name}, transposed", tile) for name in tiles for tile in tiles[name]]


def weight(shape, format, device, global_scales=None):
    if format == fp8_block.FORMAT:
        return fp8_block.operand(shape, device)
    plain = exact_operand(shape, format, device, seed=shape[-1])
    return (plain if global_scales is None else with_global_scales(plain, global_scales)).tensor()


def values(b):
    if b.format == fp8_block.FORMAT:
        return fp8_block.values(b)
    plain = quantized.read(b)
    return plain.values() * plain.factor()


def multiply(grad, b, ends=None):
    offs = None if ends is None else torch.tensor(ends, dtype=torch.int32, device=grad.device)
    parts = (b._elements, offs, b._blocked_scales, b.global_scale, b.format)
    c = torch.ops.gemm_amax.input_gradient(grad, *parts)
    assert (c.dtype, c.shape) == (grad.dtype, (len(grad), b.shape[-1] + -b.shape[-1] % 32))
    return c[:, : b.shape[-1]]


def reference(grad, weights, ends=None):
    if ends is None:
        return grad.double() @ weights
    c = weights.new_zeros(len(grad), weights.shape[-1])
    for each, (start, end) in zip(weights, itertools.pairwise([0, *ends]), strict=True):
        c[start:end] = grad[start:end].double() @ each
    return c


def check(grad, b, ends=None, each_term=2.0**-22, given_ends=None):
    """The result is rounded once, from a sum whose terms may each be off by `each_term` of their size."""
    c, weights = oracle.read(multiply(grad, b, given_ends or ends)), values(b)
    exact, terms = reference(grad, weights, ends), reference(grad.abs(), weights.abs(), ends)
    assert (
        (c - exact).abs() <= HALF_A_BIT[grad.dtype] * exact.abs() + 1.01 * each_term * terms + 2.0**-25
    ).all()


def check_groups(device, sizes, format, n, k, each_term=2.0**-22, dtype=torch.bfloat16, global_scales=None):
    """`sizes` is a count of rows for one matrix. `fp8_block`'s weights are rounded to bfloat16."""
    is_one = isinstance(sizes, int)
    ends = None if is_one else list(itertools.accumulate(sizes))
    b = weight((n, k) if is_one else (len(sizes), n, k), format, device, global_scales)
    grad = exact_operand((sizes if is_one else ends[-1] + 2, n), dtype, device)
    if dtype != torch.bfloat16:  # so that every bit counts
        grad = quantized.normal(*grad.shape, device=device).to(dtype)
    check(grad, b, ends, max(each_term, 2.0**-8 * (format == fp8_block.FORMAT)))


def check_extreme_scales(device, sizes, format, n=72, k=96):
    """An idle neighbour is all NaN, and so are the unused rows. A NaN scale spoils its own columns alone."""
    ends = list(itertools.accumulate(sizes))
    plain = exact_operand((len(sizes), n, k), format, device)
    nan = 0x7F if format == "nvfp4" else 0xFF
    if format != "nvfp4":
        plain.scales[:, :, 0] += 100
        plain.scales[:, :, 1] -= 90
        plain.scales[:, n // 2, 2] += 5
    grad = exact_operand((ends[-1] + 2, n), torch.bfloat16, device)
    clean = multiply(grad, plain.tensor(), ends)
    exact = reference(grad, plain.values() * plain.factor(), ends)
    torch.testing.assert_close(clean.double(), exact, rtol=2.0**-8, atol=0)

    grad[ends[-1] :] = torch.nan
    for idle in (expert for expert, size in enumerate(sizes) if not size):
        plain.scales[idle], plain.codes[idle] = nan, 0x7F if "fp8" in format else 0x7
    plain.scales[0, n - 1, -1], block = nan, k // plain.scales.shape[-1]
    clean[: sizes[0], -block:] = torch.nan
    torch.testing.assert_close(multiply(grad, plain.tensor(), ends), clean, rtol=0, atol=0, equal_nan=True)
